"""Which of a packet's possible ways agree with the trace, under the real rules or under supposed ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pktrace import model
from pktrace.config.firewall.connection import DNAT_HOOKS, SNAT_HOOKS
from pktrace.config.firewall.packet import Packet, Passage
from pktrace.config.firewall.ruleset import Action, Chain, Rule, SetField, Step, Table, Translate, Verdict
from pktrace.config.firewall.walking import UNKNOWN, Event, TooComplex, Walker, Way, shared_events

NAT_HOOKS = {"dnat": DNAT_HOOKS, "snat": SNAT_HOOKS}
DIVERGE = SetField("has_diverged", lambda packet: True)


def is_mark(action: Action | None) -> bool:
    return isinstance(action, SetField) and action.field == "mark"


def has_effect(event: Event, wanted: str) -> bool:
    if wanted in NAT_HOOKS:
        return isinstance(event.action, Translate) and event.hook in NAT_HOOKS[wanted]
    if wanted == "mark":
        return is_mark(event.action)
    return event.rule is not None and event.action == Verdict("accept")


def since_diverging(events: Sequence[Event]) -> Sequence[Event]:
    start = next((at for at, event in enumerate(events) if event.action is DIVERGE), len(events))
    return events[start + 1 :]


def is_the_rule(step: Step, rule: model.Rule) -> bool:
    if (step.family, step.table) != (rule.family, rule.table or step.table):
        return False
    if rule.chain is None:  # the trace saw only a table of iptables-legacy
        return True
    is_legacy = step.tool.endswith("legacy")
    if (step.chain, step.policy) != (rule.chain, rule.policy):
        return False
    if rule.number is not None and not (is_legacy and rule.number == step.number):
        return False
    if rule.handle and not rule.policy and (is_legacy or step.handle not in (None, rule.handle)):
        return False
    is_comparable = rule.text and step.text and rule.text.startswith("-A ") == step.text.startswith("-A ")
    return not is_comparable or rule.text == step.text


class Outcome:
    """Raises TooComplex."""

    def __init__(
        self,
        tables: Sequence[Table],
        passage: Passage,
        packet: Packet,
        dropped_by: model.Rule | None,
        was_accepted: bool,
    ) -> None:
        self.tables, self.passage, self.packet = tables, passage, packet
        self.base_chains = [chain for table in tables for chain in table.chains.values() if chain.hook]
        self._dropped_by, self._was_accepted = dropped_by, was_accepted
        self.work = 0
        if passage.first_oif is None and "output" in passage.hooks:
            self.passage = passage._replace(first_oif=None if self._may_be_routed_anew() else passage.oif)
        self.walker = Walker(self.passage, self.base_chains)
        ways = self.walker.walk(packet)
        ending = [way for way in ways if self._ends_as_seen(way)]
        agreeing = [way for way in ending if not way.packet.is_at_odds]
        self.agrees, self.ends_as_seen = bool(agreeing), bool(ending)
        self.ways = agreeing or ending or [way for way in ways if not way.packet.is_at_odds] or ways
        self._is_at_odds = any(way.packet.is_at_odds for way in self.ways)
        self.events = shared_events(self.ways)

    def _may_be_routed_anew(self) -> bool:
        """Then the output hook saw another device than the packet left by."""
        first = self.passage._replace(hooks=("output",), first_oif=None)
        after = (
            way.packet for way in Walker(first, self.base_chains).walk(self.packet) if way.end == "accept"
        )
        known = [(packet.mark, packet.dst) for packet in after if not packet.is_at_odds]
        return any(each != (self.packet.mark, self.packet.dst) for each in known)

    def _ends_as_seen(self, way: Way) -> bool:
        if rule := self._dropped_by:
            return bool(way.step and is_the_rule(way.step, rule) and rule.hook in (None, way.packet.hook))
        return way.end == "accept" or not self._was_accepted

    def suppose(self, rules: Mapping[Chain, Sequence[Rule]]) -> list[Way]:
        """The ways under other rules, which DIVERGE where they differ. None, unless all ways get there."""
        walker = Walker(self.passage, self.base_chains, rules)
        try:
            ways = walker.walk(self.packet)
        except TooComplex:
            return []
        finally:
            self.work += walker.work
        ways = [
            way
            for way in ways
            if (self._is_at_odds or not way.packet.is_at_odds)
            and (way.packet.has_diverged or self._ends_as_seen(way))
        ]
        return ways if all(way.packet.has_diverged for way in ways) else []

    @property
    def is_dropped(self) -> bool:
        return self.ends_as_seen and all(
            way.step and (way.end != UNKNOWN or self._dropped_by) for way in self.ways
        )

    def is_bettered_by(self, ways: Sequence[Way], wanted: str) -> bool:
        """Whether each of those ways has the wanted effect, and by a rule that did not have it before."""
        if wanted == "accept":
            return bool(ways) and all(way.end == "accept" for way in ways)
        known = {(event.rule.step, event.action) for way in self.ways for event in way.events if event.rule}

        def is_new(event: Event) -> bool:
            return bool(
                event.rule and has_effect(event, wanted) and (event.rule.step, event.action) not in known
            )

        return bool(ways) and all(any(map(is_new, way.events)) for way in ways)
