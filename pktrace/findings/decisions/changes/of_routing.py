"""Changes to devices, addresses, routes and routing rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.config.addresses import covers, version_of
from pktrace.config.changes.entries import (
    Change,
    Device,
    Subject,
)
from pktrace.config.entries import Address
from pktrace.findings.decisions.changes.place import Place, Touch
from pktrace.findings.decisions.visits import Visit
from pktrace.model import Decision
from pktrace.subsystems.ip import fib

_UNRESOLVED = ("neighbour-failed", "neighbour-queue-full", "awaiting-neighbour")


class RoutingChanges(Place):
    def of_lines(self, decisions: Sequence[Decision]) -> Iterator[Touch]:
        lines = [each for each in self._here(decisions) if not each.missing]
        for change in self._in_force if lines else ():
            if change.after and (shown := self._as_a_line(change.after, change.version, lines)):
                yield Touch(change, "added", shown, f"in {self._name}")

    def _as_a_line(self, subject: Subject, version: int, lines: Sequence[Decision]) -> str | None:
        def has(text: str | None, *kinds: str) -> bool:
            return any(each.text == text and each.kind in kinds for each in lines)

        is_its_family = any(version_of(each) == version for each in self._attempt.addresses)
        if isinstance(subject, fib.Route) and is_its_family and has(subject.line, "route"):
            return f"the route {subject.line}"
        if isinstance(subject, fib.RoutingRule) and is_its_family:
            text = f"{subject.priority}: {subject}"
            return f"the routing rule {text}" if has(text, "routing-rule") else None
        if isinstance(subject, Address) and has(str(subject), "address"):
            return f"the address {subject}"
        return None

    def of_devices(self) -> Iterator[Touch]:
        """A device is changed in many ways, so its latest change need not be the one that counts."""
        settled: set[tuple[str, str]] = set()
        found: list[Touch] = []
        for change in (*self._earlier, *self._lagging):
            old, new = change.before, change.after
            if not isinstance(old, Device):
                settled |= {(new.name, each) for each in Device._fields} if isinstance(new, Device) else set()
                continue
            for field in Device._fields[1:]:
                if (not new or getattr(old, field) != getattr(new, field)) and (
                    change.time > self._fault_ns or (old.name, field) not in settled
                ):
                    settled.add((old.name, field))
                    found += self._of_a_device(change, old, new if isinstance(new, Device) else None, field)
        # Its peer loses its carrier at the same moment, and says less.
        yield from sorted(found, key=lambda each: not each.verb)

    def _of_a_device(self, change: Change, old: Device, new: Device | None, field: str) -> Iterator[Touch]:
        attempt, what = self._attempt, f"{old.name} in {self._name}"
        exits = (way_on[0].name for each in self._visits if (way_on := attempt.exit_of(each)))
        is_used = old.name in exits or any(old.name in each.devices for each in self._visits)
        # A packet that is lost on a link tells nothing of a device that may have gone down only after it.
        was_before = change.time <= self._fault_ns or attempt.cause == "device-down"
        if field == "is_up" and not (new and new.is_up) and (not new or old.is_up):
            is_in_the_way = was_before and (self._is_shown_as_down(old.name) or self._ends_at(old.name))
            if is_in_the_way or self._took_its_route(change):
                yield Touch(change, "set", what, "down") if new else Touch(change, "deleted", what)
        elif new and field == "mtu":
            if is_used and attempt.verdict and attempt.verdict.mtu == new.mtu < old.mtu:
                yield Touch(change, "set", f"the MTU of {what}", f"from {old.mtu} to {new.mtu}")
        elif new and field == "master":
            lines = (each.text.split() for each in self._decisions if each.kind in ("device", "bridge"))
            if any(words[:1] == [old.name] and "master" in words for words in lines):
                words = (
                    ("put", what, f"into {new.master}")
                    if new.master
                    else ("removed", what, f"from {old.master}")
                )
                yield Touch(change, *words)
        elif new and field == "has_carrier" and new.is_up and not new.has_carrier and was_before:
            link = self._config.links.get(old.name)
            peer = link and attempt.network.lower(link)
            if self._ends_at(old.name) and not (peer and peer.namespace.changes.entries and not peer.is_up):
                yield Touch(change, "", f"{what} lost its carrier")

    def _is_shown_as_down(self, dev: str) -> bool:
        if any(each.text == f"{dev} state DOWN" for each in self._decisions):
            return True
        attempt, link = self._attempt, self._config.links.get(dev)
        peer = attempt.network.lower(link) if link and link.kind == "veth" and not link.is_up else None
        return bool(peer and peer.namespace is attempt.config(attempt.end) and self._is_the_exit(peer.name))

    def _ends_at(self, dev: str) -> bool:
        return self._is_the_end and self._is_the_exit(dev)

    def _is_the_exit(self, dev: str) -> bool:
        attempt = self._attempt
        way_on, verdict = attempt.exit_of(attempt.end), attempt.verdict
        exits = (
            attempt.end.oif,
            way_on and way_on[0].name,
            attempt.cause == "device-down" and verdict and verdict.dev,
        )
        return attempt.is_astray and dev in exits

    def of_what_is_gone(self) -> Iterator[Touch]:
        attempt, where = self._attempt, f"in {self._name}"
        # Routes that go with an address are told after it.
        for change in sorted(self._in_force, key=lambda each: not isinstance(each.before, Address)):
            old = change.before
            if not attempt.is_astray or change.after == old:
                continue
            if isinstance(old, Address) and (self._is_lacked(old, change) or self._took_its_route(change)):
                yield Touch(change, "deleted", f"the address {old}", where)
            elif isinstance(old, fib.Route) and self._would_decide(
                change.version, route=old, instead=change.after
            ):
                yield Touch(change, "replaced" if change.after else "deleted", f"the route {old.line}", where)
            elif isinstance(old, fib.RoutingRule) and self._would_decide(change.version, rule=old):
                yield Touch(change, "deleted", f"the routing rule {old.priority}: {old}", where)

    def _is_lacked(self, address: Address, change: Change) -> bool:
        """The packet was for it, or for a next hop that had it."""
        attempt = self._attempt
        if change.time > self._fault_ns or not (self._visits or attempt.cause in _UNRESOLVED):
            return False
        way_on, is_back = attempt.exit_of(attempt.end), any(each.after == address for each in self._later)
        is_wanted = address.address in (attempt.end.routed.dst, way_on and way_on[1])
        return is_wanted and (is_back or not attempt.network.owners(address.address))

    def _took_its_route(self, change: Change) -> bool:
        return self._attempt.is_astray and any(self._would_decide(v, route=route) for v, route in change.took)

    def _would_decide(
        self,
        version: int,
        *,
        route: fib.Route | None = None,
        rule: fib.RoutingRule | None = None,
        instead: Subject | None = None,
    ) -> bool:
        """Whether the packet would have taken another way through it."""
        for visit in self._visits:
            dst = visit.routed.dst
            if not visit.is_routed or version_of(dst) != version or not self._config.rules(dst):
                continue
            if route and route.length and not covers(route.dst, dst):
                continue
            lookup = self._attempt.lookup(visit)
            rules, routes = self._routing_at_the_fault(dst)
            rules, routes = (
                [each for each in rules if each != rule],
                [each for each in routes if each != route],
            )
            vrf = self._config.vrf_of(lookup.vrf_member)
            lacking = fib.walk(rules, routes, lookup, vrf)
            rules = sorted([*rules, *filter(None, [rule])], key=lambda each: each.priority)
            routes = [*filter(None, [route]), *(each for each in routes if each != instead)]
            having = fib.walk(rules, routes, lookup, vrf)
            if not lacking or not having or not having.route or having.error:
                continue
            is_its_work = having.route == route or having.rule == rule
            is_another_way = not lacking.route or lacking.route.next_hops != having.route.next_hops
            if is_its_work and is_another_way and self._agrees(lacking, visit):
                return True
        return False

    def _agrees(self, decision: fib.Decision, visit: Visit) -> bool:
        """Whether the trace has seen the packet go so."""
        if decision.error:
            return visit.is_presumed or (visit is self._attempt.end and not visit.oif)
        if visit.oif or visit.is_presumed:
            return bool(decision.route and (visit.is_presumed or visit.oif in decision.route.devices))
        return False

    def _routing_at_the_fault(self, dst: str | None) -> tuple[list[fib.RoutingRule], list[fib.Route]]:
        lines: list[Subject] = [*self._config.rules(dst), *self._config.routes_to(dst)]
        for change in reversed(self._later):
            if change.version == version_of(dst):
                lines = [each for each in lines if each != change.after]
                # One that went within the lag may well have gone before the fault.
                lines += [change.before] if change.before and change not in self._lagging else []
        rules = sorted(
            (each for each in lines if isinstance(each, fib.RoutingRule)), key=lambda r: r.priority
        )
        routes = (each for each in lines if isinstance(each, fib.Route))
        return rules, [each for each in routes if not each.length or covers(each.dst, dst)]
