"""A route against the way there, and against the way to whoever has the packet's destination."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.addresses import version_of
from pktrace.config.namespace import TUNNELS, Link, Namespace
from pktrace.findings.decisions import addresses, nat, tunnels
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, compares, line
from pktrace.findings.decisions.route_lines import Routed
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.subsystems.ip import fib

_MAX_BLAMED = 3

_OVERLAPS = Sentence(
    "{place} routes {address} into {dev}, whose prefix covers it, and not back out of {there}, where its "
    "packets came in. Renumber {dev}.",
    root_cause="overlapping-prefix",
)
_COVERS_THE_CLIENT = Sentence(
    "{address} is in {owner}, which {place} reaches through {better}, and the prefix of {dev} covers it too. "
    "Renumber {dev}.",
    root_cause="overlapping-prefix",
)
_ANOTHER_WAY_BACK = Sentence(
    "{place} routes {address} out of {dev}, and not back out of {there}, where its packets came in.",
    root_cause="way-back",
)
_UNTRANSLATED = Sentence(
    "The request left {router} with its source {address} untranslated, and {place} has no route back to that "
    "through {router}: masquerade there, or give {place} a route.",
    root_cause="way-back",
)
_LEADS_AWAY = Sentence(
    "{address} is in {owner}, which {place} reaches through {better}, and its route leads {worse}.",
    root_cause="wrong-route",
)
_NOT_ON_THE_LINK = Sentence(
    "{address} is in {owner}, beyond a router on {better}, and {place} takes it for a neighbour there.",
    root_cause="wrong-route",
)
_NONE_LEADS_THERE = Sentence(
    "{address} is in {owner}, which {place} would reach through {better}.", root_cause="missing-route"
)
_MUST_FORWARD = Sentence(
    "{address} is in {owner}, beyond it. Turn forwarding on, or use another route.",
    root_cause="not-forwarding",
    headline="{traffic} needs {place} to route it, and forwarding is off there",
)
_IS_DOWN = Sentence("{dev} in {place} would lead to {address}, and is down.", root_cause="device-down")
_NOT_CONSULTED = Sentence(
    "Table {table} in {place} has a route to {address}, and was not consulted for this packet.",
    root_cause="table-not-consulted",
)
_IGNORES_ROUTERS = Sentence(
    "{dev} in {place} gets router advertisements. While it forwards, it takes them only with accept_ra=2. "
    "To change that: `in place: sysctl -w {setting}=2`.",
    root_cause="ra-ignored",
)


@compares(Rank.MISMATCH)
def with_the_routers_that_advertise(attempt: Attempt) -> Iterator[Contrast]:
    """They do so only every few minutes, so a trace seldom sees one."""
    end, config = attempt.end, attempt.config(attempt.end)
    deaf = config.listings.get("deaf to routers", "").splitlines() if config else []
    if not config or not deaf or attempt.cause != "no-route" or ":" not in str(end.routed.dst):
        return
    routing = attempt.routing(end)
    has_a_default = any(not each.length for each in config.routes_to(end.routed.dst))
    if not routing or routing.route or routing.error_is_meant or has_a_default:
        return
    exits = [each.name for each in _exits_to(attempt, end, config)]
    for dev in deaf:
        if dev in exits or not exits:
            setting = f"net.ipv6.conf.{dev.replace('.', '/')}.accept_ra"
            says = _IGNORES_ROUTERS(dev=dev, place=end.netns, setting=setting)
            yield Contrast(says, [line("setting", end, f"{setting}=1")])


@compares(Rank.DETOUR)
def with_the_way_there(attempt: Attempt) -> Iterator[Contrast]:
    """The first namespace that sends the reply elsewhere than the request came from."""
    presumed = attempt.presumed_reply
    back, there = ([presumed], attempt.way) if presumed else (attempt.back, attempt.there)
    for visit, config in attempt.configured(back if presumed or attempt.is_reply else []):
        requests = (each for each in there if each.inode == visit.inode and each.iif)
        request = next((each for each in requests if each.arrived.src == visit.routed.dst), None)
        routing, came_by = attempt.routing(visit), request and attempt.link(request, request.iif)
        if not request or not came_by or not routing or config.link_with(visit.routed.dst):
            continue
        if not routing.route or came_by.name not in routing.route.devices:
            found = _about_the_way_back(
                attempt, visit, config, routing, came_by, there[: there.index(request)]
            )
            yield found if attempt.is_astray else found._replace(says=None)
            return


def _about_the_way_back(
    attempt: Attempt,
    visit: Visit,
    config: Namespace,
    routing: fib.Decision,
    came_by: Link,
    earlier: list[Visit],
) -> Contrast:
    routed, route, dst = Routed(attempt, visit, config, routing, [came_by]), routing.route, visit.routed.dst
    taken, near, source = routed.taken, routed.near_misses, addresses.original_source(attempt, dst)
    words = {"place": visit.netns, "address": dst, "there": came_by.name}
    if routing.error_is_meant:
        return Contrast(None, taken, near)
    if route and route.devices and (route.length or len(taken) > 1):
        sentence = _OVERLAPS if taken[0].kind == "address" else _ANOTHER_WAY_BACK
        return Contrast(sentence(**words, dev=route.devices[0]), taken, [*near, *source])
    routers = [each for each in earlier if each.is_forwarded and each.arrived.src == each.left.src == dst]
    rules = nat.lacking_source_nat(attempt, routers)
    # A host without any route lacks one. A router, or a host with its own gateway, may not be meant to know.
    if rules and (route or config.forwards(dst) or not rules[0].missing) and not routed.unconsulted:
        says = _UNTRANSLATED(**words, router=rules[0].netns)
        return Contrast(says, [rules[0], *near[:2]], [*taken, *near[2:], *rules[1:], *source])
    if route and route.devices:
        says = _ANOTHER_WAY_BACK(**words, dev=route.devices[0])
        return Contrast(says, [*near[:2], *taken], [*source, *near[2:]])
    return Contrast(None, [each for each in source if each.kind == "nat"], [*near, *source])


@compares(Rank.DETOUR)
def with_the_way_to_the_owner(attempt: Attempt) -> Iterator[Contrast]:
    """Each namespace whose route does not bring the packet nearer to whoever has its destination."""
    presumed = attempt.presumed_reply or tunnels.presumed_outer(attempt)
    visits = [presumed] if presumed else attempt.way if attempt.is_astray else []
    for visit, config in attempt.configured(visits):
        routing = attempt.routing(visit)
        if (
            not routing
            or config.link_with(visit.routed.dst)
            or bool(visit.carried) > bool(visits[-1].carried)
        ):
            continue
        exits = _exits_to(attempt, visit, config)
        routed = Routed(attempt, visit, config, routing, list(exits))
        if exits and not _leads_nearer(attempt, visit, routing, exits):
            yield _about_the_detour(attempt, visit, routing, routed)
        elif not exits and (routed.down or routed.unconsulted or routing.error):
            is_certain = routing.error and not routing.error_is_meant
            yield (_by_its_near_miss(visit, routed) if is_certain else Contrast(None, (), routed.near_misses))


@compares(Rank.ABSENCE)
def with_who_lies_beyond(attempt: Attempt) -> Iterator[Contrast]:
    """A host that does not forward was meant to, if the way to the owner leads through it."""
    end, config, dst = attempt.end, attempt.config(attempt.end), attempt.end.routed.dst
    exits = _exits_to(attempt, end, config) if config and attempt.cause == "forwarding-off" else {}
    if config and exits and end.iif and config.links.get(end.iif) not in exits:
        is_one_device = config.forwards(dst) and ":" not in str(dst)
        scope = end.iif.replace(".", "/") if is_one_device else "all"
        setting = line("setting", end, f"net.ipv{version_of(dst)}.conf.{scope}.forwarding=0")
        owner = attempt.network.owners(dst)[0].namespace
        yield Contrast(_MUST_FORWARD(address=dst, owner=owner.name, place=end.netns), [setting])


def _exits_to(attempt: Attempt, visit: Visit, config: Namespace) -> dict[Link, list[Link]]:
    """The devices on the shortest ways to an owner, each with the devices there that are nearer."""
    dst, network = visit.routed.dst, attempt.network

    def allows(link: Link) -> bool:
        return link.kind not in TUNNELS or (not visit.carried and tunnels.may_be_meant(attempt, link, dst))

    def is_nearer(link: Link) -> bool:
        return link.namespace in distances and distances[link.namespace] < distances.get(config, 0)

    # A balanced or anycast address is on many hosts' loopback, and need not be meant to be reached here.
    if network.is_open and all(each.kind in ("loopback", "dummy") for each in network.owners(dst)):
        return {}
    distances = network.distances(dst, allows)
    exits = (link for link in config.links.values() if not link.is_port and allows(link))
    return {link: nearer for link in exits if (nearer := list(filter(is_nearer, network.neighbours(link))))}


def _leads_nearer(
    attempt: Attempt, visit: Visit, routing: fib.Decision, exits: dict[Link, list[Link]]
) -> bool:
    """Or may. A next hop that nobody has is for links.py."""
    if not (way_on := attempt.exit_of(visit)):
        return not routing.error
    link, address = way_on
    if link not in exits:
        is_tunnelled = any(each.wrapped is visit for each in attempt.way) or link.kind in TUNNELS
        return is_tunnelled and not visit.carried and not any(each.kind in TUNNELS for each in exits)
    owners = {
        each.namespace for each in attempt.network.neighbours(link) if each.namespace.link_with(address)
    }
    if address == visit.routed.dst and link.uses_arp:
        return bool(owners)
    return not owners or any(each.namespace in owners for each in exits[link])


def _about_the_detour(attempt: Attempt, visit: Visit, routing: fib.Decision, routed: Routed) -> Contrast:
    way_on, dst, taken, near = attempt.exit_of(visit), visit.routed.dst, routed.taken, routed.near_misses
    owner = attempt.network.owners(dst)[0].namespace
    words = {"address": dst, "owner": owner.name, "place": visit.netns, "better": routed.exits[0].name}
    if routing.error_is_meant:
        return Contrast(None, taken, near)
    if routing.route and way_on and (routing.route.length or len(taken) > 1):
        worse = f"out of {way_on[0].name}" if way_on[1] == dst else f"to {way_on[1]}"
        is_too_near = way_on[1] == dst and way_on[0] in routed.exits
        if visit.sampled and visit.is_reply and taken[0].kind == "address" and not is_too_near:
            return Contrast(_COVERS_THE_CLIENT(**words, dev=way_on[0].name), taken, near)
        return Contrast((_NOT_ON_THE_LINK if is_too_near else _LEADS_AWAY)(**words, worse=worse), taken, near)
    if (found := _by_its_near_miss(visit, routed)).says:
        return found
    # Where its way here was not seen, it may as well have missed a translation or a tunnel on that.
    says = None if visit.sampled and not visit.is_origin else _NONE_LEADS_THERE(**words)
    return Contrast(says, near[:_MAX_BLAMED], [*routed.vrfs(), *taken, *near[_MAX_BLAMED:]])


def _by_its_near_miss(visit: Visit, routed: Routed) -> Contrast:
    near, words = routed.near_misses, {"place": visit.netns, "address": visit.routed.dst}
    if routed.down:
        return Contrast(_IS_DOWN(**words, dev=routed.down[0].name), near[:1], [*near[1:], *routed.taken])
    if routed.unconsulted:
        says = _NOT_CONSULTED(**words, table=routed.unconsulted.table)
        return Contrast(says, near[:_MAX_BLAMED], [*near[_MAX_BLAMED:], *routed.taken])
    return Contrast(None, (), near)
