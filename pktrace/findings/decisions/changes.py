"""Says what changed before a fault, if that touches its rule or a decision. Nearness in time is never enough.

A line that the finding shows is matched with the change that made it. For one that is gone, the packet is
evaluated again with the line put back, and it must then be the one that decides.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from itertools import islice
from typing import NamedTuple

from pktrace.config.addresses import covers, version_of
from pktrace.config.changes import rewind
from pktrace.config.changes.entries import (
    DEVICES,
    FIREWALL,
    LAG_NS,
    ROUTES,
    BaseChain,
    Change,
    Device,
    Element,
    FirewallRule,
    Subject,
)
from pktrace.config.changes.expressions import range_text
from pktrace.config.entries import Address
from pktrace.config.firewall.evaluator import Walk
from pktrace.config.namespace import Namespace
from pktrace.findings.decisions import firewall
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Remark, Sentence
from pktrace.model import Decision, Rule, spoken
from pktrace.subsystems.ip import fib

_MAX_WALKS = 6  # each may take a fraction of a second
_RECENT_NS = 60_000_000_000  # changes that were missed longer before a fault are not mentioned
_UNRESOLVED = ("neighbour-failed", "neighbour-queue-full", "awaiting-neighbour")
_CHANGED = Sentence("{when}, {deed}.")
_MISSED = Sentence("Changes to {what} came too fast to follow, so one that caused this may not be named.")
_TOPICS = {FIREWALL: "the firewall", ROUTES: "routes", DEVICES: "devices and addresses"}
_UNITS = ((120, 1, "s"), (120, 60, "min"), (48, 3600, "h"), (float("inf"), 86400, "days"))


class _Touch(NamedTuple):
    change: Change
    verb: str  # its past tense is its participle
    what: str
    rest: str = ""
    undone: str = ""  # what is said if it has been taken back since


def what_changed(attempt: Attempt, decisions: Sequence[Decision]) -> Remark | None:
    fault_ns = attempt.time_ns
    surveyed = (attempt.config(each) for each in (*reversed(attempt.way), *attempt.visits))
    passed = list(dict.fromkeys(filter(None, surveyed)))
    every = dict.fromkeys([*passed, *attempt.network.namespaces.values()])
    places = [_Place(attempt, each, decisions, fault_ns) for each in every if each.changes.entries]
    blamed = [each for each in decisions if each.blamed]
    searches = (
        *(each.of_its_rule() for each in places),
        *(each.of_devices() for each in places),
        *(each.of_lines(blamed) for each in places),
        *(each.of_what_is_gone() for each in places),
        *(each.of_lines([line for line in decisions if not line.blamed]) for each in places),
    )
    if touch := next((touch for search in searches for touch in search), None):
        return _CHANGED(when=_when(fault_ns - touch.change.time), deed=_deed(touch))
    is_the_firewall = attempt.cause.startswith("firewall")
    for topic in (FIREWALL,) if is_the_firewall else (ROUTES, DEVICES) if attempt.is_astray else ():
        if any(each.changes.has_missed(topic, fault_ns - _RECENT_NS) for each in passed):
            return _MISSED(what=_TOPICS[topic])
    return None


def _span(span_ns: int) -> str:
    seconds = span_ns / 1e9
    if seconds < 9.95:
        return f"{seconds:.1f} s" if seconds >= 0.1 else f"{max(seconds * 1000, 1):.0f} ms"
    return next(f"{seconds / size:.0f} {unit}" for most, size, unit in _UNITS if seconds / size < most)


def _when(before_ns: int) -> str:
    return f"{_span(before_ns)} earlier" if before_ns > 0 else "At about that time"


def _deed(touch: _Touch) -> str:
    author = touch.change.author
    lead = f"{author} {touch.verb} {touch.what}" if author else f"{touch.what} was {touch.verb}"
    return " ".join(filter(None, (lead if touch.verb else touch.what, touch.rest))) + touch.undone


def _identity(change: Change) -> object:
    """What successive changes of one thing share."""
    subject = change.subject
    if isinstance(subject, (FirewallRule, BaseChain)):
        return type(subject), subject[: 4 if isinstance(subject, FirewallRule) else 3]
    return type(subject), change.version, subject.name if isinstance(subject, Device) else subject


class _Place:
    """One namespace's changes beside an attempt. Each search yields the nearest to the fault first."""

    def __init__(
        self, attempt: Attempt, config: Namespace, decisions: Sequence[Decision], fault_ns: int
    ) -> None:
        self._attempt, self._config, self._fault_ns = attempt, config, fault_ns
        self._name, self._decisions = spoken(config.name), self._here(decisions)
        self._entries = entries = config.changes.entries
        self._later = [each for each in entries if each.time > fault_ns]
        self._earlier = [each for each in reversed(entries) if each.time <= fault_ns]
        latest = {_identity(each): each for each in reversed(self._earlier)}
        self._lagging = [each for each in self._later if each.time <= fault_ns + LAG_NS]
        self._in_force = [each for each in self._earlier if latest[_identity(each)] is each] + self._lagging
        presumed = attempt.presumed_reply
        ways = (*reversed(attempt.way), *([presumed] if presumed else ()))
        self._visits = [each for each in ways if attempt.config(each) is config]
        self._is_the_end = attempt.config(attempt.end) is config

    def _here(self, decisions: Sequence[Decision]) -> list[Decision]:
        return [each for each in decisions if each.netns == self._config.name]

    def _undone(self, change: Change) -> str:
        same = (each for each in self._later if each is not change and _identity(each) == _identity(change))
        back = next((each for each in same if each.after is None and each.time >= change.time), None)
        return f". It stood for {_span(back.time - change.time)}" if back and change.after else ""

    # The rule that dropped it

    def of_its_rule(self) -> Iterator[_Touch]:
        rule = self._attempt.verdict.rule if self._attempt.verdict else None
        if not rule or not self._is_the_end or rule.number is not None:  # only iptables-legacy numbers them
            return
        found = [*self._of_the_rule_itself(rule), *self._of_its_sets(rule.text or "")]
        yield from sorted(found, key=lambda each: self._distance(each.change))
        if self._attempt.cause.startswith("firewall"):
            yield from self._that_kept_it_away(rule)

    def _distance(self, change: Change) -> tuple[bool, int]:
        return change.time > self._fault_ns, abs(change.time - self._fault_ns)

    def _of_the_rule_itself(self, rule: Rule) -> Iterator[_Touch]:
        for change in self._in_force:
            new = change.after
            if not isinstance(new, (FirewallRule, BaseChain)) or new[:3] != rule[:3]:
                continue
            if isinstance(new, BaseChain) and rule.policy and new.policy == "drop":
                what = f"the policy of {new.chain}" if change.before else f"the chain {new.chain}"
                words = ("set", what, "to drop") if change.before else ("added", what, "with this policy")
                yield _Touch(change, *words, self._undone(change))
            elif isinstance(new, FirewallRule) and not rule.policy and self._is_it(new, rule):
                text = "" if rule.text else f"({new.text})"
                yield _Touch(change, "added", "this rule", text, self._undone(change))

    def _is_it(self, added: FirewallRule, rule: Rule) -> bool:
        return added.handle == rule.handle if rule.handle else self._listed(added) == rule.text

    def _listed(self, rule: FirewallRule) -> str | None:
        config = self._config
        return rewind.listed_text(config.firewall, config.listings, config.changes, rule)

    def _of_its_sets(self, text: str) -> Iterator[_Touch]:
        tests = re.findall(r"\b([sd](?:addr|port)) (?:!= )?@(\S+)", text)
        for change in self._in_force if tests else ():
            element = change.subject
            if isinstance(element, Element) and any(
                name == element.set and self._holds(element, field) for field, name in tests
            ):
                # Of a rule that has matched, a positive test needs the element, and a negative one its lack.
                is_wanted = f"!= @{element.set}" not in text
                if bool(change.after) == (is_wanted == (not self._is_a_near_miss(text))):
                    verb, word = ("added", "to") if change.after else ("deleted", "from")
                    what = range_text(element.first, element.last, element.size)
                    yield _Touch(change, verb, what, f"{word} the set {element.set}", self._undone(change))

    def _is_a_near_miss(self, text: str) -> bool:
        return any(each.text == text and "unmatched" in (each.remark or "") for each in self._decisions)

    def _holds(self, element: Element, field: str) -> bool:
        for flow in (flow for each in self._visits for flow in (each.arrived, each.routed)):
            value = getattr(flow, {"saddr": "src", "daddr": "dst"}.get(field, field))
            if value is not None:
                packed = value.to_bytes(2, "big") if isinstance(value, int) else ip_address(value).packed
                if (
                    len(packed) == element.size
                    and element.first <= int.from_bytes(packed, "big") <= element.last
                ):
                    return True
        return False

    def _walk_without(self, change: Change, visit: Visit) -> Walk:
        config, undone = self._config, [each for each in self._later if each.time > self._fault_ns + LAG_NS]
        passage = firewall.passage_of(self._attempt, visit, config)
        is_a_rule = isinstance(change.subject, FirewallRule)
        # A table that was deleted whole has taken its base chains along.
        chains = [
            each
            for each in self._entries
            if is_a_rule
            and each.time == change.time
            and isinstance(each.before, BaseChain)
            and not each.after
        ]
        return rewind.without(config.listings, config.changes, [*chains, change, *undone]).walk(passage)

    def _may_match(self, rule: FirewallRule, visit: Visit) -> bool:
        return rewind.may_match(rule, firewall.passage_of(self._attempt, visit, self._config))

    def _that_kept_it_away(self, rule: Rule) -> Iterator[_Touch]:
        """The rule is old. Another that let the packet pass has gone, or one that leads to it is new."""

        def is_a_suspect(change: Change) -> bool:
            its = change.subject
            if not isinstance(its, FirewallRule) or its[:2] != rule[:2] or not self._may_match(its, end):
                return False
            ends = ("jump", "goto") if change.after else ("accept", "return", "jump", "goto")
            return any(word in ends for word in its.text.split()[-2:])

        end = self._attempt.end
        # Where an old rule stood is not told, so it may have come after one that was meant for this packet.
        is_last = rule.policy or bool((walk := firewall.walk_of(self._attempt, end)) and walk.fell_through)
        for change in islice(filter(is_a_suspect, self._in_force), _MAX_WALKS):
            its = change.subject
            assert isinstance(its, FirewallRule)
            if (is_last or its.follows is not None) and self._walk_without(change, end).verdict == "accept":
                if change.after:
                    yield _Touch(
                        change, "added", f"the rule '{self._listed(its) or its.text}'", "that leads there"
                    )
                else:
                    yield _Touch(change, "deleted", f"the rule '{its.text}'", "that let it pass")

    # The lines that are shown

    def of_lines(self, decisions: Sequence[Decision]) -> Iterator[_Touch]:
        lines = [each for each in self._here(decisions) if not each.missing]
        for change in self._in_force if lines else ():
            if change.after and (shown := self._as_a_line(change.after, change.version, lines)):
                yield _Touch(change, "added", shown, f"in {self._name}")
        for line in lines:
            yield from self._of_its_sets(line.text) if line.kind in ("firewall", "nat", "mark") else ()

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
        if isinstance(subject, FirewallRule):
            rules = [each for each in lines if each.kind in ("firewall", "nat", "mark")]
            here = [
                each.text
                for each in rules
                if each.text.startswith("-A ") or (each.remark or "").split(";")[0] == f"in {subject.chain}"
            ]
            if here and (listed := self._listed(subject)) in here:
                return f"the rule '{listed}'"
        return None

    # Devices

    def of_devices(self) -> Iterator[_Touch]:
        """A device is changed in many ways, so its latest change need not be the one that counts."""
        settled: set[tuple[str, str]] = set()
        found: list[_Touch] = []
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

    def _of_a_device(self, change: Change, old: Device, new: Device | None, field: str) -> Iterator[_Touch]:
        attempt, what = self._attempt, f"{old.name} in {self._name}"
        exits = (way_on[0].name for each in self._visits if (way_on := attempt.exit_of(each)))
        is_used = old.name in exits or any(old.name in each.devices for each in self._visits)
        # A packet that is lost on a link tells nothing of a device that may have gone down only after it.
        was_before = change.time <= self._fault_ns or attempt.cause == "device-down"
        if field == "is_up" and not (new and new.is_up) and (not new or old.is_up):
            is_in_the_way = was_before and (self._is_shown_as_down(old.name) or self._ends_at(old.name))
            if is_in_the_way or self._took_its_route(change):
                yield _Touch(change, "set", what, "down") if new else _Touch(change, "deleted", what)
        elif new and field == "mtu":
            if is_used and attempt.verdict and attempt.verdict.mtu == new.mtu < old.mtu:
                yield _Touch(change, "set", f"the MTU of {what}", f"from {old.mtu} to {new.mtu}")
        elif new and field == "master":
            lines = (each.text.split() for each in self._decisions if each.kind in ("device", "bridge"))
            if any(words[:1] == [old.name] and "master" in words for words in lines):
                words = (
                    ("put", what, f"into {new.master}")
                    if new.master
                    else ("removed", what, f"from {old.master}")
                )
                yield _Touch(change, *words)
        elif new and field == "has_carrier" and new.is_up and not new.has_carrier and was_before:
            link = self._config.links.get(old.name)
            peer = link and attempt.network.lower(link)
            if self._ends_at(old.name) and not (peer and peer.namespace.changes.entries and not peer.is_up):
                yield _Touch(change, "", f"{what} lost its carrier")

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

    # What is gone

    def of_what_is_gone(self) -> Iterator[_Touch]:
        attempt, where = self._attempt, f"in {self._name}"
        # Routes that go with an address are told after it.
        for change in sorted(self._in_force, key=lambda each: not isinstance(each.before, Address)):
            old = change.before
            if not attempt.is_astray or change.after == old:
                continue
            if isinstance(old, Address) and (self._is_lacked(old, change) or self._took_its_route(change)):
                yield _Touch(change, "deleted", f"the address {old}", where)
            elif isinstance(old, fib.Route) and self._would_decide(
                change.version, route=old, instead=change.after
            ):
                yield _Touch(
                    change, "replaced" if change.after else "deleted", f"the route {old.line}", where
                )
            elif isinstance(old, fib.RoutingRule) and self._would_decide(change.version, rule=old):
                yield _Touch(change, "deleted", f"the routing rule {old.priority}: {old}", where)
        yield from self._of_lost_translations_and_marks()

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

    def _of_lost_translations_and_marks(self) -> Iterator[_Touch]:
        attempt = self._attempt
        visits = [each for each in attempt.there if attempt.config(each) is self._config and each.is_routed]
        lacks_a_mark = any(each.kind == "mark" and each.missing for each in self._decisions)
        words = {"dnat", "snat", "masquerade", "redirect", *["set"] * lacks_a_mark}
        suspects = (
            (change, old, visit)
            for change in self._in_force
            if isinstance(old := change.before, FirewallRule) and not words.isdisjoint(old.text.split())
            for visit in visits
            if self._may_have_failed_for_lack_of(old, visit) and self._may_match(old, visit)
        )
        for change, old, visit in islice(suspects, _MAX_WALKS):
            walk = self._walk_without(change, visit)
            for steps, verb in ((walk.translations, "translated"), (walk.marks, "marked")):
                if any((each.step.chain, each.step.handle) == old[2:4] for each in steps):
                    yield _Touch(
                        change, "deleted", f"the rule '{old.text}'", f"in {self._name} that {verb} it"
                    )

    def _may_have_failed_for_lack_of(self, rule: FirewallRule, visit: Visit) -> bool:
        """Only a reply misses a new source. A new destination is missed by what then goes elsewhere."""
        attempt = self._attempt
        if {"snat", "masquerade"} & {*rule.text.split()}:
            is_lost_later = attempt.is_reply or attempt.presumed_reply or attempt.cause == "unanswered"
            return bool(is_lost_later and attempt.is_astray) and visit.arrived.src == visit.left.src
        return visit.arrived[3:] == visit.left[3:] and (visit is attempt.end or attempt.is_astray)
