"""Asks the subsystems why a packet was dropped, and puts their answer into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple, TypeVar

from pktrace.model import Socket, Verdict
from pktrace.packets.tables import Tables
from pktrace.subsystems.core.reasons import SENTENCES
from pktrace.subsystems.core.skb import OTHER, UNSPECIFIED
from pktrace.subsystems.framework.case import Case, Unproven
from pktrace.subsystems.framework.declarations import CAUSES, NO_REASON, STAGES, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import NOT_DROPS, ROUTINES, RULES, DropRule, Need
from pktrace.subsystems.link.programs import DROPPING_RESULTS

T = TypeVar("T")

_NOT_IN_KERNEL = "this kernel has it in no form that can be probed"
_LOST_EVENTS = "pktrace missed events of this packet, so it cannot tell more."


class Doubt(NamedTuple):
    """What kept a rule from being asked, or from answering."""

    untraced: dict[str, str]  # why, by function
    lost_events: bool

    def text(self) -> str:
        sentences = [_LOST_EVENTS] if self.lost_events else []
        for why in dict.fromkeys(self.untraced.values()):
            name = next(name for name, its_reason in self.untraced.items() if its_reason == why)
            sentences.append(f"pktrace cannot tell more without {name}: {why}.")
        return " ".join(sentences[:3])


def _unmet(needs: Sequence[Need], tables: Tables) -> dict[str, str]:
    unmet = {}
    for need in needs:
        names, known = (
            (need.functions.exact, tables.with_evidence.keys())
            if isinstance(need, Evidence)
            else (need.exact, tables.names)
        )
        if untraced := tables.untraced.keys() & names:
            unmet.update({name: tables.untraced[name] for name in sorted(untraced)})
        elif known.isdisjoint(names):
            unmet[min(names)] = tables.why_absent or _NOT_IN_KERNEL
    return unmet


def _is_near(rule: DropRule, case: Case) -> bool:
    return bool(rule.near and (case.place in rule.near or rule.near.any_of(case.tail)))


def _may_matter(rule: DropRule, case: Case, tables: Tables) -> bool:
    applies = rule.calls if case.error else not rule.calls and (case.drop or rule.silent)
    if not applies or (rule.reasons and case.reason not in rule.reasons):
        return False
    return not rule.near or _is_near(rule, case) or bool(tables.untraced and _unmet(rule.needs, tables))


def _ask(test: Callable[[Case], T], case: Case) -> T:
    """A rule that declines on the story alone would do so again for each packet that shares it."""
    used = case.used_headers, case.used_surroundings
    case.used_headers = case.used_surroundings = False
    try:
        found = test(case)
        if not (found or case.used_headers or case.used_surroundings):
            case.ruled_out.add(test)
        return found
    finally:
        case.used_headers |= used[0]
        case.used_surroundings |= used[1]


def is_excused(case: Case) -> bool:
    return any(_ask(test, case) for test in NOT_DROPS if test not in case.ruled_out)


def diagnose(case: Case, tables: Tables) -> tuple[Diagnosis | None, Doubt]:
    """For a packet that the kernel did not drop, there may be no diagnosis."""
    near: dict[str, str] = {}  # what the rules for this very place lack
    anywhere = {} if case.drop else {name: why for name, why in tables.untraced.items() if name in STAGES}
    lost_events, found = False, None
    ruled_out = case.ruled_out
    for rule in [rule for rule in RULES if rule.test not in ruled_out]:
        if not _may_matter(rule, case, tables):
            ruled_out.add(rule.test)
            continue
        is_near = _is_near(rule, case)
        if unmet := _unmet(rule.needs, tables):
            anywhere.update({name: why for name, why in unmet.items() if name in tables.untraced})
            near.update(unmet if is_near else {})
        elif is_near or not rule.near:
            case.consulted.clear()
            try:
                if found := _ask(rule.test, case):
                    break
            except Unproven:
                lost_events = True
    if found and not found.cause.vague:
        return found, Doubt({}, False)
    case.consulted.clear()
    found = found or (_by_reason_or_place(case) if case.drop else None)
    is_vague = found is None or found.cause.vague
    return found, Doubt(near or (anywhere if is_vague else {}), lost_events)


def _by_reason_or_place(case: Case) -> Diagnosis:
    if case.reason != NO_REASON:
        cause = next((cause for cause in CAUSES if case.reason in cause.reasons), OTHER)
        is_only_for_it = cause.explanation and cause.reasons.exact == {case.reason}
        return cause(inferred=False)._replace(lead="" if is_only_for_it else SENTENCES.get(case.reason, ""))
    cause = next((cause for cause in CAUSES if case.place in cause.places), UNSPECIFIED)
    return cause(inferred=cause is not UNSPECIFIED)


def verdict_for(case: Case, diagnosis: Diagnosis, doubt: Doubt, socket: Socket | None) -> Verdict:
    cause, words, drop = diagnosis.cause, diagnosis.words, case.drop
    evidence = tuple(dict.fromkeys(case.consulted))
    if case.trail.sampled:  # neither lost events nor the kernel are why it has no path
        doubt = Doubt({}, False)
    sentences = (diagnosis.lead, case.say(cause.explanation, **words), diagnosis.more, doubt.text())
    return Verdict(
        kind="failed" if case.error else "dropped",
        netns=case.netns,
        function=case.place or (case.functions[-1] if case.functions else None),
        reason=drop.reason if drop else None,
        cause=cause.name,
        subcause=cause.subcause,
        inferred=diagnosis.inferred,
        headline=case.say(cause.headline, **words),
        explanation=" ".join(filter(None, sentences)),
        check=cause.check and case.command(cause.check, **words),
        dev=case.dev,
        rule=diagnosis.rule,
        socket=socket,
        program=case.program if case.program and case.program.result in DROPPING_RESULTS else None,
        mtu=diagnosis.mtu or (drop.mtu if drop and cause.name == "too-big" else None),
        evidence=evidence,
        untraced=tuple(doubt.untraced),
        routine=not case.trail.is_injected and any(is_routine(case, diagnosis) for is_routine in ROUTINES),
    )
