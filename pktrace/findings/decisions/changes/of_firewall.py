"""Changes to the firewall: the rule that dropped a packet, those that are listed, and those that are gone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from itertools import islice

from pktrace.config.changes import rewind
from pktrace.config.changes.entries import (
    LAG_NS,
    BaseChain,
    Change,
    Element,
    FirewallRule,
)
from pktrace.config.changes.expressions import range_text
from pktrace.config.firewall.evaluator import Walk
from pktrace.findings.decisions import firewall
from pktrace.findings.decisions.changes.place import Place, Touch
from pktrace.findings.decisions.visits import Visit
from pktrace.model import Decision, Rule

_MAX_WALKS = 6  # each may take a fraction of a second
_KINDS = ("firewall", "nat", "mark")


class FirewallChanges(Place):
    def of_its_rule(self) -> Iterator[Touch]:
        rule = self._attempt.verdict.rule if self._attempt.verdict else None
        if not rule or not self._is_the_end or rule.number is not None:  # only iptables-legacy numbers them
            return
        found = [*self._of_the_rule_itself(rule), *self._of_its_sets(rule.text or "", rule[:2])]
        yield from sorted(found, key=lambda each: self._distance(each.change))
        if self._attempt.cause.startswith("firewall"):
            yield from self._that_kept_it_away(rule)

    def _distance(self, change: Change) -> tuple[bool, int]:
        return change.time > self._fault_ns, abs(change.time - self._fault_ns)

    def _of_the_rule_itself(self, rule: Rule) -> Iterator[Touch]:
        for change in self._in_force:
            new = change.after
            if not isinstance(new, (FirewallRule, BaseChain)) or new[:3] != rule[:3]:
                continue
            if isinstance(new, BaseChain) and rule.policy and new.policy == "drop":
                what = f"the policy of {new.chain}" if change.before else f"the chain {new.chain}"
                words = ("set", what, "to drop") if change.before else ("added", what, "with this policy")
                yield Touch(change, *words, self._undone(change))
            elif isinstance(new, FirewallRule) and not rule.policy and self._is_it(new, rule):
                text = "" if rule.text else f"({new.text})"
                yield Touch(change, "added", "this rule", text, self._undone(change))

    def _is_it(self, added: FirewallRule, rule: Rule) -> bool:
        return added.handle == rule.handle if rule.handle else self._listed(added) == rule.text

    def _listed(self, rule: FirewallRule) -> str | None:
        config = self._config
        return rewind.listed_text(config.firewall, config.listings, config.changes, rule)

    def _of_its_sets(self, text: str, table: tuple[object, ...] = ()) -> Iterator[Touch]:
        tests = re.findall(r"\b([sd](?:addr|port)) (?:!= )?@(\S+)", text)
        for change in self._in_force if tests else ():
            element = change.subject
            if (
                isinstance(element, Element)
                and table in ((), element[:2])
                and any(name == element.set and self._holds(element, field) for field, name in tests)
            ):
                helps_to_match = bool(change.after) != (f"!= @{element.set}" in text)
                if helps_to_match != self._is_a_near_miss(text):
                    verb, word = ("added", "to") if change.after else ("deleted", "from")
                    what = range_text(element.first, element.last, element.size)
                    yield Touch(change, verb, what, f"{word} the set {element.set}", self._undone(change))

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

    def _that_kept_it_away(self, rule: Rule) -> Iterator[Touch]:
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
                    yield Touch(
                        change, "added", f"the rule '{self._listed(its) or its.text}'", "that leads there"
                    )
                else:
                    yield Touch(change, "deleted", f"the rule '{its.text}'", "that let it pass")

    def of_lines(self, decisions: Sequence[Decision]) -> Iterator[Touch]:
        lines = [each for each in self._here(decisions) if each.kind in _KINDS and not each.missing]
        for change in self._in_force if lines else ():
            if isinstance(new := change.after, FirewallRule):
                here = [
                    each.text
                    for each in lines
                    if each.text.startswith(f"-A {new.chain} ")
                    or (each.remark or "").split(";")[0] == f"in {new.chain}"
                ]
                if here and (listed := self._listed(new)) in here:
                    yield Touch(change, "added", f"the rule '{listed}'", f"in {self._name}")
        for line in lines:
            yield from self._of_its_sets(line.text)

    def of_what_is_gone(self) -> Iterator[Touch]:
        """Translations and marks."""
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
                    yield Touch(
                        change, "deleted", f"the rule '{old.text}'", f"in {self._name} that {verb} it"
                    )

    def _may_have_failed_for_lack_of(self, rule: FirewallRule, visit: Visit) -> bool:
        """Only a reply misses a new source. A new destination is missed by what then goes elsewhere."""
        attempt = self._attempt
        if {"snat", "masquerade"} & {*rule.text.split()}:
            is_lost_later = attempt.is_reply or attempt.presumed_reply or attempt.cause == "unanswered"
            return bool(is_lost_later and attempt.is_astray) and visit.arrived.src == visit.left.src
        return visit.arrived[3:] == visit.left[3:] and (visit is attempt.end or attempt.is_astray)
