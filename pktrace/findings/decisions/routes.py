"""Routing rules and routes: against the way there, against the way to the owner, and their near misses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.config.addresses import common_bits, covers
from pktrace.config.namespace import TUNNELS, Link, Namespace
from pktrace.findings.decisions import addresses, firewall, nat, tunnels
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, Step, compares, line, lists, missing
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import may_reach_many

_OVERLAPS = Sentence(
    "{place} routes {address} into {dev}, whose prefix covers it, and not back out of {there}, where the "
    "request came in. Renumber {dev}.",
    root_cause="overlapping-prefix",
)
_ANOTHER_WAY_BACK = Sentence(
    "{place} routes {address} out of {dev}, and not back out of {there}, where the request came in.",
    root_cause="way-back",
)
_UNTRANSLATED = Sentence(
    "The request left {router} with its source {address} untranslated, and {place} has no way back to that "
    "through {router}: masquerade there, or give {place} a route.",
    root_cause="way-back",
)
_LEADS_AWAY = Sentence(
    "{address} is in {owner}, which {place} reaches through {better}, and its route leads {worse}.",
    root_cause="wrong-route",
)
_NONE_LEADS_THERE = Sentence(
    "{address} is in {owner}, which {place} reaches through {better}, and it found no route that does.",
    root_cause="missing-route",
)
_HOLDER_IS_DOWN = Sentence(
    "{dev} in {place} has the prefix of {address}, and is down.", root_cause="device-down"
)
_NOT_CONSULTED = Sentence(
    "Table {table} in {place} has a route to {address}, and was not consulted for this packet.",
    root_cause="table-not-consulted",
)


def _is_default(rule: fib.RoutingRule) -> bool:
    return rule in fib.DEFAULT_RULES or (rule.action == "lookup" and not rule.target)


def _rule_line(visit: Visit, rule: fib.RoutingRule, remark: str | None = None) -> Decision:
    return line("routing-rule", visit, f"{rule.priority}: {rule}", remark)


def _route_line(visit: Visit, config: Namespace, route: fib.Route, remark: str | None = None) -> Decision:
    """A connected route is the work of an address."""
    link = (
        config.links.get(route.devices[0]) if len(route.devices) == 1 and not route.next_hops[0][0] else None
    )
    own = [each for each in link.addresses if each.length == route.length] if link else []
    if address := next((each for each in own if covers(route.dst, each.address)), None):
        return line("address", visit, address, remark or f"the route {route.dst}")
    return line("route", visit, route.line, remark)


def _taken(attempt: Attempt, visit: Visit) -> list[Decision]:
    """The route, and the rule or the VRF that led to it."""
    routing, config = attempt.routing(visit), attempt.config(visit)
    if not routing or not config or not routing.rule:
        return []
    lines = [_route_line(visit, config, routing.route)] if routing.route else []
    return lines + ([] if _is_default(routing.rule) else [_rule_line(visit, routing.rule)])


@lists
def rule_and_route(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    routing, config = attempt.routing(visit), attempt.config(visit)
    route = routing.route if routing else None
    if not routing or not config or (route and route.type == "local" and route.table == "local"):
        return
    if not visit.is_origin and may_reach_many(visit.routed.dst):
        return
    others = (each for each in config.routes_to(visit.routed.dst) if each.table != "local")
    rivals = [each for each in others if route and each.devices != route.devices]
    is_connected = bool(route and route.type == "unicast" and not route.next_hops[0][0])
    for decision in _taken(attempt, visit):
        if decision.kind != "address" or any(each.length for each in rivals):
            is_plain = decision.kind == "route" and not rivals and route and route.type == "unicast"
            yield Step(decision, not is_plain or is_connected)
    yield from map(Step, _vrf_lines(config, visit, [])[: bool(routing.vrf)])


@compares(Rank.DETOUR)
def with_the_way_there(attempt: Attempt) -> Iterator[Contrast]:
    """The first namespace that sends the reply elsewhere than the request came from."""
    presumed = attempt.presumed_reply
    back, there = ([presumed], attempt.way) if presumed else (attempt.back, attempt.there)
    for visit, config in attempt.configured(back if presumed or attempt.is_reply else []):
        requests = [each for each in there if each.inode == visit.inode and each.iif]
        request = next((each for each in requests if each.arrived.src == visit.routed.dst), None)
        routing, came_by = attempt.routing(visit), request and attempt.link(request, request.iif)
        if not request or not came_by or not routing or (routing.route and routing.route.type == "local"):
            continue
        if routing.route and came_by.name in routing.route.devices:
            continue
        found = _about_the_way_back(attempt, visit, config, request, came_by, there)
        yield found if attempt.is_astray else found._replace(says=None)
        return


def _about_the_way_back(
    attempt: Attempt, visit: Visit, config: Namespace, request: Visit, came_by: Link, there: list[Visit]
) -> Contrast:
    routing, taken, dst = attempt.routing(visit), _taken(attempt, visit), visit.routed.dst
    assert routing
    route, near = routing.route, _near_misses(attempt, visit, config, [came_by])
    words = {"place": visit.netns, "address": dst, "there": came_by.name}
    source = addresses.original_source(attempt, dst)
    if route and route.length and route.devices:
        sentence = _OVERLAPS if taken[0].kind == "address" else _ANOTHER_WAY_BACK
        return Contrast(sentence(**words, dev=route.devices[0]), taken, [*near, *source])
    earlier = there[: there.index(request)]
    routers = [each for each in earlier if each.is_forwarded and each.arrived.src == each.left.src == dst]
    lacks = [] if near and not near[0].missing else [_no_route(visit, came_by)]
    if routers and not routing.error_is_meant and not any(each.kind == "nat" for each in source):
        rules = nat.lacking_source_nat(attempt, routers)
        says = _UNTRANSLATED(**words, router=rules[0].netns)
        return Contrast(says, [*rules[:1], *near[:1], *lacks], [*taken, *near[1:], *rules[1:], *source])
    if route and route.devices:
        return Contrast(
            _ANOTHER_WAY_BACK(**words, dev=route.devices[0]),
            [*near[:2], *lacks, *taken],
            [*source, *near[2:]],
        )
    return Contrast(
        None, (), [*taken, *source[: source[0].kind == "nat" if source else 0], *near, *lacks, *source]
    )


def _no_route(visit: Visit, link: Link) -> Decision:
    return missing("route", visit, f"no route to {visit.routed.dst} through {link.name}")


@compares(Rank.DETOUR)
def with_the_way_to_the_owner(attempt: Attempt) -> Iterator[Contrast]:
    """Each namespace whose route does not bring the packet nearer to whoever has its destination."""
    presumed = attempt.presumed_reply
    visits = [presumed] if presumed else attempt.way
    for visit, config in attempt.configured(visits if attempt.is_astray else []):
        routing, dst = attempt.routing(visit), visit.routed.dst
        if not routing or config.link_with(dst) or bool(visit.carried) != bool(attempt.end.carried):
            continue
        if not (exits := _exits_to(attempt, visit, config)):
            if routing.error:
                yield Contrast(
                    None, (), [*_near_misses(attempt, visit, config, []), *_lacking(attempt, visit)]
                )
        elif not _leads_nearer(attempt, visit, exits):
            yield _about_the_detour(attempt, visit, config, list(exits))


def _lacking(attempt: Attempt, visit: Visit) -> list[Decision]:
    routing = attempt.routing(visit)
    return [] if routing and routing.rule else [missing("route", visit, f"no route to {visit.routed.dst}")]


def _exits_to(attempt: Attempt, visit: Visit, config: Namespace) -> dict[Link, list[Link]]:
    """The devices on the shortest ways to an owner, each with the devices there that are nearer."""
    dst, network = visit.routed.dst, attempt.network

    def allows(link: Link) -> bool:
        return link.kind not in TUNNELS or (not visit.carried and tunnels.may_be_meant(attempt, link, dst))

    distances = network.distances(dst, allows)
    exits = (link for link in config.links.values() if not link.is_port and allows(link))
    nearer = {
        link: [
            each
            for each in network.neighbours(link)
            if distances.get(each.namespace, 99) < distances.get(config, 0)
        ]
        for link in exits
    }
    return {link: others for link, others in nearer.items() if others}


def _leads_nearer(attempt: Attempt, visit: Visit, exits: dict[Link, list[Link]]) -> bool:
    """A next hop that nobody has is for links.py, and what lies beyond a card cannot be judged."""
    routing, way_on = attempt.routing(visit), attempt.exit_of(visit)
    if not way_on:
        return bool(routing and routing.route and routing.route.type in ("unicast", "local"))
    link, address = way_on
    if link not in exits:
        is_meant = (
            link.kind in TUNNELS and not visit.carried and not any(each.kind in TUNNELS for each in exits)
        )
        return is_meant or any(each.wrapped is visit and link.kind not in TUNNELS for each in attempt.way)
    owners = {each.namespace for each in attempt.network.neighbours(link) if each.has(address)}
    if address == visit.routed.dst and link.uses_arp:
        return bool(owners)
    return not owners or any(each.namespace in owners for each in exits[link])


def _about_the_detour(attempt: Attempt, visit: Visit, config: Namespace, exits: list[Link]) -> Contrast:
    routing, way_on, dst = attempt.routing(visit), attempt.exit_of(visit), visit.routed.dst
    assert routing
    taken, near = _taken(attempt, visit), _near_misses(attempt, visit, config, exits)
    words = {"address": dst, "owner": attempt.network.owners(dst)[0].namespace.name, "place": visit.netns}
    words["better"] = exits[0].name
    lacks = [] if near and not near[0].missing else [_no_route(visit, exits[0])]
    if routing.error_is_meant:
        return Contrast(None, (), [*taken, *near])
    if routing.route and way_on and (routing.route.length or len(taken) > 1):
        worse = f"out of {way_on[0].name}" if way_on[1] == dst else f"to {way_on[1]}"
        return Contrast(_LEADS_AWAY(**words, worse=worse), taken, [*near, *lacks])
    if near and near[0].kind == "device" and near[0].text.endswith("DOWN"):
        says = _HOLDER_IS_DOWN(**words, dev=near[0].text.split()[0])
        return Contrast(says if near[0].remark else _NONE_LEADS_THERE(**words), near[:1], [*near[1:], *taken])
    if other := _in_another_table(attempt, visit, config, exits):
        return Contrast(_NOT_CONSULTED(**words, table=other.table), near[:3], [*near[3:], *taken])
    return Contrast(_NONE_LEADS_THERE(**words), [*near[:1], *lacks], [*taken, *near[1:]])


def _in_another_table(
    attempt: Attempt, visit: Visit, config: Namespace, exits: Sequence[Link]
) -> fib.Route | None:
    routing, names = attempt.routing(visit), {each.name for each in exits}
    assert routing
    consulted = {*routing.searched, "local", routing.route and routing.route.table}
    others = (each for each in config.routes_to(visit.routed.dst) if each.table not in consulted)
    usable = (each for each in others if each.type == "unicast" and (not names or names & set(each.devices)))
    return max(usable, key=lambda each: each.length, default=None)


def _near_misses(attempt: Attempt, visit: Visit, config: Namespace, exits: Sequence[Link]) -> list[Decision]:
    """What was meant to lead through one of these devices, or anywhere if they are not known."""
    routing, dst = attempt.routing(visit), visit.routed.dst
    assert routing and dst
    found = []
    for link in config.links.values():
        if not link.is_up and (link in exits or link.holds_prefix_of(dst)):
            remark = "it has the prefix" if link.holds_prefix_of(dst) else None
            found.append(line("device", link, f"{link.name} state DOWN", remark))
    if other := _in_another_table(attempt, visit, config, exits):
        found += _why_not_consulted(attempt, visit, config, other)
    lookup = attempt.lookup(visit)
    for rule in config.rules(dst):
        if not _is_default(rule) and rule.target in routing.searched and not _failing(rule, lookup, config):
            has_one = any(each.table == rule.target for each in config.routes_to(dst))
            found += [] if has_one else [_rule_line(visit, rule, "that table has no route")]
            found += (
                []
                if has_one or other
                else [missing("route", visit, f"no route to {dst} in table {rule.target}")]
            )
    for link in exits:
        found += _along(attempt, visit, config, link)
    return found


def _along(attempt: Attempt, visit: Visit, config: Namespace, link: Link) -> list[Decision]:
    """A route or an address of that device that almost serves."""
    dst, routing = str(visit.routed.dst), attempt.routing(visit)
    beyond = attempt.network.neighbours(link)
    routes = [
        each for each in config.routes_like(dst) or () if link.name in each.devices and each.type == "unicast"
    ]
    routes = [each for each in routes if routing and each != routing.route]
    if beaten := [each for each in routes if not each.length or covers(each.dst, dst)]:
        consulted = routing and routing.route and routing.route.table
        return [
            _route_line(visit, config, each, "comes second") for each in beaten[:1] if each.table == consulted
        ]
    gateways = [own.address for each in beyond for own in each.addresses_like(dst)]
    is_on_the_link = any(each.has(dst) for each in beyond)
    if is_on_the_link or (link.uses_arp and not any(map(link.holds_prefix_of, gateways))):
        far = [
            each for other in beyond[:1] for each in addresses.lines_of(other, dst)[:1] if not is_on_the_link
        ]
        return [*addresses.lines_of(link, dst)[:1], *far]
    configured = [each for each in routes if _route_line(visit, config, each).kind == "route"]
    unused = [each for each in configured if not _serves_anybody(attempt, each)]
    nearest = sorted(unused, key=lambda each: -common_bits(each.dst, dst))[:1]
    return [line("route", visit, each.line, f"does not cover {dst}") for each in nearest]


def _serves_anybody(attempt: Attempt, route: fib.Route) -> bool:
    every = (own for link in attempt.network.links() for own in link.addresses)
    return route.dst.startswith("fe80:") or any(covers(route.dst, each.address) for each in every)


def _failing(rule: fib.RoutingRule, lookup: fib.Lookup, config: Namespace) -> list[str] | None:
    """The selectors that keep the rule from applying. None if that cannot be told."""
    tests = fib.conditions(rule, lookup, config.vrf_of(lookup.vrf_member))
    if None in tests.values():
        return None
    failing = [name for name, fits in tests.items() if not fits]
    if rule.inverted:
        return [] if failing else ["fwmark" if rule.mark else "not"]
    return failing


def _why_not_consulted(attempt: Attempt, visit: Visit, config: Namespace, route: fib.Route) -> list[Decision]:
    lookup, found = attempt.lookup(visit), [_route_line(visit, config, route, "not consulted")]
    vrfs = (config.vrf_of(each) for each in config.links)
    if config.vrf_of(lookup.vrf_member).name or any(each.table == route.table for each in vrfs):
        return [*_vrf_lines(config, visit, route.devices), *found]
    rules = [each for each in config.rules(visit.routed.dst) if each.target == route.table]
    failing = ((each, _failing(each, lookup, config)) for each in rules)
    rule, names = min(
        failing, key=lambda each: len(each[1]) if each[1] is not None else 9, default=(None, None)
    )
    if not rule:
        return [missing("routing-rule", visit, f"no rule with lookup {route.table}"), *found]
    if _is_default(rule) or names is None or len(names) > 1:
        return found
    flow = lookup.flow
    actual = {
        "from": f"is from {flow.src}",
        "to": f"is to {flow.dst}",
        "fwmark": f"has mark {lookup.mark:#x}",
    }
    actual["iif"] = f"came in on {lookup.iif}"
    remark = f"this {actual.get(names[0], f'has another {names[0]}')}" if names else "comes too late"
    more = firewall.lacking_mark(attempt, visit) if names == ["fwmark"] else []
    more = addresses.original_source(attempt, flow.src) if names == ["from"] else more
    return [_rule_line(visit, rule, remark), *more, *found]


def _vrf_lines(config: Namespace, visit: Visit, others: Sequence[str]) -> list[Decision]:
    """Of the device that it came in on, and of those."""
    lines = []
    for dev in dict.fromkeys(filter(None, (visit.iif or next(iter(visit.devices), None), *others))):
        vrf = config.vrf_of(dev)
        if vrf.name and vrf.name != dev:
            lines.append(line("device", visit, f"{dev} master {vrf.name}", f"table {vrf.table}"))
        elif not vrf.name:
            lines.insert(0, missing("device", visit, f"{dev} has no master VRF"))
    return lines
