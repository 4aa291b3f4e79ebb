"""The rule and the route that a visit took, and those that were meant to be taken instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from pktrace.config.addresses import common_bits, covers
from pktrace.config.namespace import Link, Namespace
from pktrace.findings.decisions import addresses, firewall
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Step, line, lists, missing
from pktrace.findings.decisions.visits import Visit
from pktrace.model import Decision
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import may_reach_many

_BEATEN = "comes second"


def _is_default(rule: fib.RoutingRule) -> bool:
    return rule in fib.DEFAULT_RULES or (rule.action == "lookup" and not rule.target)


class Routed:
    """One visit's lookup. `exits` are the devices through which it should have led, if those are known."""

    def __init__(
        self,
        attempt: Attempt,
        visit: Visit,
        config: Namespace,
        routing: fib.Decision,
        exits: Sequence[Link] = (),
    ) -> None:
        self._attempt, self._visit, self._config, self._routing, self.exits = (
            attempt,
            visit,
            config,
            routing,
            exits,
        )
        self._lookup, self._dst = attempt.lookup(visit), str(visit.routed.dst)

    def _rule(self, rule: fib.RoutingRule, remark: str | None = None) -> Decision:
        return line("routing-rule", self._visit, f"{rule.priority}: {rule}", remark)

    def _route(self, route: fib.Route, remark: str | None = None) -> Decision:
        """A connected route is the work of an address."""
        is_direct = len(route.devices) == 1 and not route.next_hops[0][0]
        link = self._config.links.get(route.devices[0]) if is_direct else None
        own = (each for each in (link.addresses if link else ()) if each.length == route.length)
        if address := next((each for each in own if covers(route.dst, each.address)), None):
            return line("address", self._visit, address, remark or f"the route {route.dst}")
        return line("route", self._visit, route.line, remark)

    @property
    def taken(self) -> list[Decision]:
        """The route, and the rule that led to it."""
        rule, route = self._routing.rule, self._routing.route
        lines = [self._route(route)] if route else []
        return lines + ([self._rule(rule)] if rule and not _is_default(rule) else [])

    def vrfs(self, others: Sequence[str] = ()) -> list[Decision]:
        """Of the device that it came in on, and of those. Nothing unless one of them is in a VRF."""
        lines = []
        for dev in dict.fromkeys(filter(None, (self._lookup.vrf_member, *others))):
            if not (vrf := self._config.vrf_of(dev)).name:
                lines.append(missing("device", self._visit, f"{dev} has no master VRF"))
            else:
                member = f"{dev} master " * (dev != vrf.name)
                lines.append(line("device", self._visit, f"{member}{vrf.name} type vrf table {vrf.table}"))
        return [] if all(each.missing for each in lines) else sorted(lines, key=lambda each: not each.missing)

    @cached_property
    def down(self) -> list[Link]:
        """The kernel has removed their routes."""
        idle = (link for link in self._config.links.values() if not link.is_up)
        return [link for link in idle if link in self.exits or link.holds_prefix_of(self._dst)]

    @cached_property
    def unconsulted(self) -> fib.Route | None:
        routing, names = self._routing, {each.name for each in self.exits}
        consulted = {*routing.searched, "local", routing.route and routing.route.table}
        others = (each for each in self._config.routes_to(self._dst) if each.table not in consulted)
        usable = (
            each for each in others if each.type == "unicast" and (not names or names & {*each.devices})
        )
        return max(usable, key=lambda each: each.length, default=None)

    @cached_property
    def near_misses(self) -> list[Decision]:
        """The likeliest first, and then that a route is missing, unless one of them has said so."""
        found = [line("device", link, f"{link.name} state DOWN") for link in self.down]
        found += self._why_not_consulted(self.unconsulted) if self.unconsulted else []
        found += self._searched_in_vain()
        for link in self.exits:
            found += self._along(link)
        names_a_route = any(each.kind == "route" or each.remark == _BEATEN for each in found)
        if self._lacks_a_route and not self.down and not names_a_route:
            through = f" through {self.exits[0].name}" if self.exits else ""
            found.append(missing("route", self._visit, f"no route to {self._dst}{through}"))
        return found

    @property
    def _lacks_a_route(self) -> bool:
        if not (route := self._routing.route) or self._routing.error:
            return not self._routing.error_is_meant
        return bool(self.exits) and not any(each.name in route.devices for each in self.exits)

    def _searched_in_vain(self) -> Iterator[Decision]:
        tables = {each.table for each in self._config.routes_to(self._dst)}
        for rule in self._config.rules(self._dst):
            is_in_vain = rule.target in self._routing.searched and rule.target not in tables
            if is_in_vain and not _is_default(rule) and self._failing(rule) == []:
                yield self._rule(rule, "that table has no route")
                near = [
                    each
                    for link in self.exits
                    for each in self._uncovering(link)
                    if each.table == rule.target
                ]
                if not self.unconsulted and not near:
                    yield missing("route", self._visit, f"no route to {self._dst} in table {rule.target}")

    def _routes_through(self, link: Link) -> list[fib.Route]:
        routes = (each for each in self._config.routes_like(self._dst) or () if each.type == "unicast")
        return [each for each in routes if link.name in each.devices and each != self._routing.route]

    def _along(self, link: Link) -> list[Decision]:
        """A route or an address of that device that almost serves."""
        dst, taken, beyond = self._dst, self._routing.route, self._attempt.network.neighbours(link)
        if covering := [
            each for each in self._routes_through(link) if not each.length or covers(each.dst, dst)
        ]:
            beaten = [each for each in covering if taken and each.table == taken.table]
            return [self._route(each, _BEATEN) for each in beaten[:1]]
        is_on_the_link = any(each.has(dst) for each in beyond)
        hops = (
            [dst] if is_on_the_link else [own.address for each in beyond for own in each.addresses_like(dst)]
        )
        if link.uses_arp and link.is_up and (is_on_the_link or not any(map(link.holds_prefix_of, hops))):
            return self._out_of_its_prefix(link, [] if is_on_the_link else beyond, hops[0] if hops else dst)
        nearest = sorted(self._uncovering(link), key=lambda each: -common_bits(each.dst, dst))
        lines = [self._route(each, f"does not cover {dst}") for each in nearest[:1]]
        return lines + (addresses.lines_of(link, dst)[:1] if is_on_the_link else [])

    def _out_of_its_prefix(self, link: Link, beyond: Sequence[Link], hop: str) -> list[Decision]:
        """Either end's address may be the wrong one, or the right one may be on another device."""
        others = [
            each for each in self._config.links.values() if each.holds_prefix_of(hop) and each is not link
        ]
        ends = (link, *beyond[: bool(link.addresses_like(hop))], *others[:1])
        return [addresses.lines_of(each, hop)[0] for each in ends]

    def _uncovering(self, link: Link) -> list[fib.Route]:
        """Those that somebody has added, and that lead to no address of the surveyed namespaces."""
        every = [own.address for each in self._attempt.network.links() for own in each.addresses]
        added = (
            each for each in self._routes_through(link) if each.length and self._route(each).kind == "route"
        )
        return [each for each in added if not any(covers(each.dst, one) for one in (*every, "fe80::"))]

    def _failing(self, rule: fib.RoutingRule) -> list[str] | None:
        """The selectors that keep the rule from applying. None if that cannot be told."""
        tests = fib.conditions(rule, self._lookup, self._config.vrf_of(self._lookup.vrf_member))
        if None in tests.values():
            return None
        failing = [name for name, fits in tests.items() if not fits]
        if rule.inverted:
            return [] if failing else ["fwmark" if rule.mark else "not"]
        return failing

    def _why_not_consulted(self, route: fib.Route) -> list[Decision]:
        found, flow = [self._route(route, "not consulted")], self._lookup.flow
        if vrfs := self.vrfs(route.devices):
            return [*vrfs, *found]
        if vrf := next(
            (each for each in map(self._config.vrf_of, self._config.links) if each.table == route.table), None
        ):
            dev = self._lookup.vrf_member or route.devices[0]
            return [missing("device", self._visit, f"{dev} has no master {vrf.name}"), *found]
        rules = [each for each in self._config.rules(self._dst) if each.target == route.table]
        if not rules:
            return [missing("routing-rule", self._visit, f"no rule with lookup {route.table}"), *found]
        near = [
            (each, names) for each in rules if (names := self._failing(each)) is not None and len(names) < 2
        ]
        if not near or _is_default(near[0][0]):
            return found
        rule, names = near[0]
        if not names:
            return [self._rule(rule, "comes too late"), *found]
        actual = {"from": flow.src, "to": flow.dst, "fwmark": hex(self._lookup.mark), "iif": self._lookup.iif}
        lines = [self._rule(rule, f"unmatched: {names[0]} {actual.get(names[0], '')}".strip())]
        lines += firewall.lacking_mark(self._attempt, self._visit) if names == ["fwmark"] else []
        lines += addresses.original_source(self._attempt, flow.src) if names == ["from"] else []
        return lines + found


@lists
def rule_and_route(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    routing, config, dst = attempt.routing(visit), attempt.config(visit), visit.routed.dst
    if not routing or not config or (may_reach_many(dst) and (not visit.is_origin or attempt.has_waited)):
        return
    routed, route = Routed(attempt, visit, config, routing), routing.route
    others = (each for each in config.routes_to(dst) if each.table != "local")
    rivals = [each for each in others if route and each.devices != route.devices]
    for decision in routed.taken if not config.link_with(dst) else ():
        if decision.kind == "address":
            yield from [Step(decision)] if any(each.length for each in rivals) else ()
        elif decision.kind == "routing-rule" or rivals or (route and route.type != "unicast"):
            yield Step(decision)
        elif attempt.is_astray and (visit is attempt.end or (route and route.length) or not visit.is_origin):
            yield Step(decision, False)
    yield from map(Step, routed.vrfs())
