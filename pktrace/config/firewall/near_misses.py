"""The rules that were probably meant for a packet. Each is tried: the walk is repeated with it mended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pktrace.config.firewall.closeness import SPECIFIC, actual, fields_of, nearest_row, specificity
from pktrace.config.firewall.connection import DNAT_HOOKS
from pktrace.config.firewall.matching import Condition
from pktrace.config.firewall.outcome import DIVERGE, NAT_HOOKS, Outcome, has_effect, is_mark, since_diverging
from pktrace.config.firewall.packet import STATES, Packet
from pktrace.config.firewall.ruleset import (
    Action,
    Chain,
    Choose,
    Rule,
    SetField,
    Step,
    Translate,
    Verdict,
    reach,
)
from pktrace.config.firewall.walking import Event, TooComplex, Walker, Way, shared_events

_MOST_FOUND, _MOST_TRIED, _MOST_LOOKED_AT, _MOST_WORK = 5, 40, 400, 60_000
_PROTOCOL = ("protocol", "next_header")
_OF_A_SERVICE = (*_PROTOCOL, "sport", "dport")


class NearMiss(NamedTuple):
    step: Step  # the rule that would have had the effect
    condition: str  # that failed; for the last two kinds, where the rule is, such as `hook input`
    actual: str  # what the packet had instead
    via: Step | None = None  # the jump to `step`, if the condition is that jump's
    kind: str = "condition"  # or other-hook, or unused-chain
    score: float = 0  # how much else speaks for it. Below 1, nothing does


class _Miss(NamedTuple):
    score: float
    rule: Rule
    failed: list[Condition]
    packet: Packet


def _one_failure(rule: Rule, packet: Packet) -> list[Condition]:
    """The condition that alone keeps the rule from matching. A protocol with its ports is one."""
    failed = []
    for condition in rule.conditions:
        if (truth := condition.test(packet)) is False:
            failed.append(condition)
        elif truth is None and fields_of(condition) not in (["sport"], ["dport"]):
            return []
    operands = [operand for condition in failed for operand in condition.operands]
    is_other_protocol = any(each.field in _PROTOCOL or each.exists(packet) is False for each in operands)
    is_one_service = is_other_protocol and all(
        each.protocol or each.field in _OF_A_SERVICE for each in operands
    )
    if len(failed) > 1 and not is_one_service:
        return []
    undecided = [condition for condition in rule.conditions if condition.test(packet) is None]
    return (
        [each for each in rule.conditions if each in failed or each in undecided]
        if is_one_service
        else failed
    )


def _is_boilerplate(failed: Sequence[Condition], packet: Packet) -> bool:
    """The rules for replies and for loopback were never meant for a new packet from outside."""
    fields = fields_of(failed[0])
    if fields == ["state"]:
        return packet.state == STATES["new"]
    return fields in (["iif"], ["oif"]) and [list(row) for row in failed[0].rows] == [["lo"]]


class _Search:
    def __init__(self, outcome: Outcome, wanted: str) -> None:
        self._outcome, self._wanted = outcome, wanted
        self._last = outcome.ways[0]
        self._misses: dict[Rule, _Miss] = {}
        # A chain is the more surely meant for the packet, the more the jumps to it say.
        self._context: dict[Chain, float] = {}
        for event in outcome.events:
            if event.rule and isinstance(event.action, Verdict) and event.action.chain:
                before = self._context.get(event.rule.chain, 0) + specificity(
                    event.rule.conditions, outcome.packet
                )
                self._context.setdefault(event.rule.chain.table.chains[event.action.chain], before)

    def by_one_condition(self) -> Iterator[NearMiss]:
        outcome = self._outcome
        Walker(outcome.passage, outcome.base_chains, on_miss=self._note).walk(outcome.packet)
        misses = sorted(self._misses.values(), key=lambda miss: (not self._is_on_the_spot(miss), -miss.score))
        most_work, found = outcome.work + _MOST_WORK, 0
        for miss in islice(filter(self._may_help, misses[:_MOST_LOOKED_AT]), _MOST_TRIED):
            if near := self._try(miss):
                found += 1
                yield near
            if outcome.work > most_work or found == 2 * _MOST_FOUND:
                return

    def _note(self, rule: Rule, packet: Packet) -> None:
        if (
            rule in self._misses
            or not (failed := _one_failure(rule, packet))
            or _is_boilerplate(failed, packet)
        ):
            return
        score = specificity((each for each in rule.conditions if each not in failed), packet)
        score += sum(nearest_row(each, packet)[0] for each in failed) + self._context.get(rule.chain, 0) / 2
        if fields_of(failed[0]) in (["mark"], ["ct_mark"]):  # the rule that should have set it says more
            score = score / 2 - 1
        self._misses[rule] = _Miss(score, rule, failed, packet)

    def _is_on_the_spot(self, miss: _Miss) -> bool:
        """Whether it is where a verdict, and not only a mark, can help."""
        if self._wanted != "accept":
            return miss.packet.hook in NAT_HOOKS.get(self._wanted, ())
        end = self._last.step
        return (
            end is not None
            and miss.rule.chain.table.holds(end)
            and miss.packet.hook == self._last.packet.hook
        )

    def _may_help(self, miss: _Miss) -> bool:
        actions = list(miss.rule.possible_actions())
        chains = miss.rule.chain.table.chains
        inside = reach(
            [chains[each.chain] for each in actions if isinstance(each, Verdict) and each.chain in chains]
        )
        leaves = any(isinstance(each, Verdict) and each.kind in ("return", "goto") for each in actions)
        actions += [action for chain in inside for rule in chain.rules for action in rule.possible_actions()]
        self._outcome.work += len(actions) // 8
        if any(isinstance(action, SetField) for action in actions):
            return True
        if not self._is_on_the_spot(miss):
            return False
        if self._wanted == "accept":
            return leaves or Verdict("accept") in actions
        return any(isinstance(action, Translate) for action in actions)

    def _try(self, miss: _Miss) -> NearMiss | None:
        rule, failed, packet = miss.rule, miss.failed, miss.packet
        for actions in _with_the_element(rule, failed[0], packet):
            holding = [condition for condition in rule.conditions if condition not in failed]
            mended = Rule(rule.chain, rule.step, holding, [DIVERGE, *actions])
            ways = self._outcome.suppose(
                {rule.chain: [mended if each is rule else each for each in rule.chain.rules]}
            )
            if self._outcome.is_bettered_by(ways, self._wanted):
                text = " ".join(condition.text for condition in failed)
                near = NearMiss(rule.step, text, actual(failed, packet), score=miss.score)
                if inner := self._behind(actions[-1], rule, since_diverging(shared_events(ways))):
                    score = miss.score + specificity(inner.conditions, packet)
                    return near._replace(step=inner.step, via=rule.step, score=score)
                return near
        return None

    def _behind(self, action: Action, jump: Rule, events: Sequence[Event]) -> Rule | None:
        """The rule that has the effect, in the chains that a jump leads to."""
        if not isinstance(action, Verdict) or action.chain not in jump.chain.table.chains:
            return None
        inside = set(reach([jump.chain.table.chains[action.chain]]))
        events = [event for event in events if event.chain in inside]
        deciding = [event for event in events if has_effect(event, self._wanted)]
        marking = [
            event
            for event in reversed(events)
            if is_mark(event.action) and event.rule and event.rule.conditions
        ]
        return next((event.rule for event in (*deciding, *marking)), None)

    def out_of_the_way(self) -> Iterator[NearMiss]:
        """Rules that match, in chains that the packet does not come to."""
        outcome, wanted = self._outcome, self._wanted
        hooks: Sequence[str]
        if wanted == "accept":
            packet, hooks = self._last.packet, ("input", "forward", "output")
            end = self._last.step
            tables = [each for each in outcome.tables if end and each.holds(end)]
            if not self._only_that_chain_drops():
                return
        elif wanted == "mark":
            packet, hooks, tables = self._last.packet, DNAT_HOOKS, list(outcome.tables)
            packet = packet._replace(mark=outcome.packet.mark, iif=outcome.passage.iif)
        else:
            hooks, tables = NAT_HOOKS[wanted], list(outcome.tables)
            packets = [outcome.walker.at_nat[hook] for hook in hooks if hook in outcome.walker.at_nat]
            if not packets or packets[0].state != STATES["new"]:
                return
            packet = packets[0]
        walker = Walker(outcome.passage, outcome.base_chains)
        for table in tables:
            used = {target for chain in table.chains.values() for target in chain.targets}
            for chain in table.chains.values():
                is_unused = chain.hook is None and chain not in used
                if is_unused or (chain.hook in hooks and chain.hook not in outcome.passage.hooks):
                    yield from self._in(chain, walker.run(chain, packet), packet)

    def _only_that_chain_drops(self) -> bool:
        events = reversed(self._outcome.events)
        base = next(
            (event.chain for event in events if event.chain and event.chain.hook and not event.rule), None
        )
        if base is None:
            return False
        accept = Rule(base, base.step(""), (), (DIVERGE, Verdict("accept")))
        return self._outcome.is_bettered_by(self._outcome.suppose({base: [accept]}), "accept")

    def _in(self, chain: Chain, ways: Sequence[Way], packet: Packet) -> Iterator[NearMiss]:
        events = [event for event in shared_events(ways) if event.rule]
        wanted = self._wanted
        effect = next((event.rule for event in events if has_effect(event, wanted)), None)
        if effect is None or any(event.rule is effect for event in self._outcome.events):
            return
        if wanted in NAT_HOOKS and not _is_of_kind(effect, wanted):
            return
        leading = {event.rule for event in events if isinstance(event.action, Verdict) and event.action.chain}
        score = sum(specificity(rule.conditions, packet) for rule in {*leading, effect} if rule)
        if chain.hook is None and score >= SPECIFIC:
            yield NearMiss(
                effect.step, f"chain {chain.name}", "nothing jumps to it", None, "unused-chain", score
            )
        elif score > SPECIFIC:
            yield NearMiss(
                effect.step, f"hook {chain.hook}", f"hook {self._hook(packet)}", None, "other-hook", score
            )

    def _hook(self, packet: Packet) -> str:
        return self._outcome.passage.hooks[0] if self._wanted == "mark" else packet.hook


def _is_of_kind(rule: Rule, wanted: str) -> bool:
    kinds = ("dnat", "redirect", "netmap") if wanted == "dnat" else ("snat", "masquerade", "netmap")
    return any(isinstance(action, Translate) and action.kind in kinds for action in rule.possible_actions())


def _with_the_element(rule: Rule, failed: Condition, packet: Packet) -> Iterator[Sequence[Action]]:
    """The rule's actions. If its map lacks the packet: with the nearest element's value, then with others."""
    for at, action in enumerate(rule.actions):
        if isinstance(action, Choose) and action.lookup.rows is failed.rows:
            nearest = action.actions[nearest_row(failed, packet)[1] :][:1]
            for value in islice(dict.fromkeys((*nearest, *action.actions)), 3):
                yield (*rule.actions[:at], value, *rule.actions[at + 1 :])
            return
    yield rule.actions


def near_misses(outcome: Outcome, wanted: str) -> list[NearMiss]:
    if not outcome.ends_as_seen or (wanted == "accept" and not outcome.is_dropped):
        return []
    search = _Search(outcome, wanted)
    found: list[NearMiss] = []
    with suppress(TooComplex):
        found += search.by_one_condition()
        found += search.out_of_the_way()
    return sorted(found, key=lambda near: -near.score)[:_MOST_FOUND]
