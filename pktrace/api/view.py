"""`pktrace.Trace`: what a program sees of a trace."""

from __future__ import annotations

import time
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Callable

from pktrace.analysis.expect import Checker, exit_code, parse_expectation
from pktrace.analysis.relevance import (
    causes,
    context_of,
    flows,
    has_drop,
    is_quiet_solicitation,
    request_flows,
    without_routine,
)
from pktrace.api.judgement import conclude
from pktrace.api.log import Snapshot
from pktrace.errors import UsageError
from pktrace.filter.tree import Tree
from pktrace.model import Call, Conversation, Family, Finding, Flow, Packet, Summary
from pktrace.output import phrases
from pktrace.output.expectations import results_text
from pktrace.output.findings import findings_text
from pktrace.output.narrator import Narrator
from pktrace.output.order import Told, time_of
from pktrace.session.selection import matches_call
from pktrace.words import counted

Selector = Callable[[Snapshot], Snapshot]

_SHOWN_ON_FAILURE = 20
# A packet that stays alive is reported only when asked for.
_POLL_SECONDS = 0.25


class Trace:
    """The packets of a live trace, of a recording or of one test.

    While tracing is on, each use first catches up with the kernel, so it sees all that happened before it.
    """

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        wait: Callable[[float], bool] = lambda _seconds: False,
        *,
        all_drops: bool = False,
    ) -> None:
        self._snapshot = snapshot
        self._wait = wait
        self._all_drops = all_drops

    @property
    def packets(self) -> list[Packet]:
        """The matched packets, with their relatives, answers and context. Oldest first, by family."""
        return _packets(self._checked_snapshot())

    @property
    def calls(self) -> list[Call]:
        """The connect and send calls that failed before there was a packet. Oldest first."""
        return list(self._checked_snapshot().calls)

    @property
    def findings(self) -> list[Finding]:
        """The distinct causes of trouble, the root cause first."""
        return list(conclude(self._counted_snapshot()).findings)

    @property
    def conversations(self) -> list[Conversation]:
        """Every connection, exchange over UDP, ping and DNS query. Oldest first."""
        found: list[Conversation] = []
        conclude(self._counted_snapshot(), found.append)
        return sorted(found, key=lambda conversation: conversation.time_ns)

    @property
    def injected(self) -> int:
        """How many packets `pktrace.fault` has dropped, by the kernel's count."""
        return sum({tick.host: tick.injected for tick in self._checked_snapshot().ticks}.values())

    @property
    def complete(self) -> bool:
        """Whether nothing was lost or left out."""
        seen = self._snapshot()
        return not seen.doubt and not seen.error and all(packet.complete for packet in _packets(seen))

    def select(self, filter: str | None = None, *, netns: str | None = None) -> Trace:
        """The part of this trace that a further filter picks. It goes on growing as this one does."""
        from pktrace.filter.parse import parse

        pick = by_filter(parse(filter, netns=netns))
        return Trace(lambda: pick(self._snapshot()), self._wait, all_drops=self._all_drops)

    def story(self) -> str:
        """The packets as the command line prints them."""
        return tell(as_counted(self._snapshot(), self._all_drops))

    def expect(self, *expectations: str) -> None:
        """Raises AssertionError unless each holds. They are written as for --expect."""
        __tracebackhide__ = True
        if not expectations:
            raise UsageError('expect needs an expectation, as in expect("delivered").')
        checker = Checker([parse_expectation(text) for text in expectations])
        seen = self._counted_snapshot()
        for header in seen.headers:
            checker.handle(header)
        for family in seen.families:
            checker.handle(Family(family.packets))
        conclusion = conclude(seen)
        checker.handle(Summary("", 0, 0, complete=not seen.doubt, conclusion=conclusion))
        results = checker.results()
        if exit_code(results):
            text = results_text([result for result in results if result.outcome != "held"])
            calls = [call for call in seen.calls if not call.verdict.routine][-_SHOWN_ON_FAILURE:]
            text += tell(seen._replace(families=[], calls=calls))
            if conclusion.findings:
                text += findings_text(conclusion, name_hosts=len(seen.headers) > 1)
            raise AssertionError(text.rstrip())

    def wait_for(self, condition: Callable[[Packet], object], timeout: float = 5.0) -> Packet:
        """The first packet for which `condition` is true, as soon as there is one. Raises TimeoutError."""
        __tracebackhide__ = True
        deadline, live = time.monotonic() + timeout, True
        while True:
            seen = self._checked_snapshot()
            for packet in _packets(seen):
                if condition(packet):
                    return packet
            left = deadline - time.monotonic()
            if left <= 0 or not live:
                when = f"in {timeout:g} seconds" if live else "before the trace ended"
                told = tell_briefly(as_counted(seen, self._all_drops))
                raise TimeoutError(f"No such packet was seen {when}.\n{told}".rstrip())
            live = self._wait(min(left, _POLL_SECONDS))

    def _counted_snapshot(self) -> Snapshot:
        __tracebackhide__ = True
        return as_counted(self._checked_snapshot(), self._all_drops)

    def _checked_snapshot(self) -> Snapshot:
        __tracebackhide__ = True
        seen = self._snapshot()
        if seen.error:
            raise seen.error
        return seen


def _packets(seen: Snapshot) -> list[Packet]:
    return [packet for family in seen.families for packet in family.packets]


def by_filter(tree: Tree | None) -> Selector:
    """Raises UsageError for a filter that only the kernel can run."""
    if tree is None:
        return lambda seen: seen
    from pktrace.filter.interpret import matcher

    matches = matcher(tree)

    def pick(seen: Snapshot) -> Snapshot:
        # Copies, because the same packet may be matched in one view and an answer in another.
        marked = [
            Family([_marked(packet, matches(packet)) for packet in family.packets], family.waiting)
            for family in seen.families
        ]
        replies = {family.packets[0].id for family in seen.families if context_of(family) == "reply"}
        return seen._replace(
            families=with_answers(marked, lambda family: family.matched, replies),
            calls=[call for call in seen.calls if matches_call(matches, call)],
            filters=(*seen.filters, tree),
        )

    return pick


def _marked(packet: Packet, matched: bool) -> Packet:
    return packet if packet.matched == matched else replace(packet, matched=matched)


def with_answers(
    families: Iterable[Family], wanted: Callable[[Family], bool], replies: Container[int] = ()
) -> list[Family]:
    """The wanted families, with those that answer them or solicit for them. They must come oldest first.

    `replies` has the first ids of those that were followed as replies, which go with their requests' flows.
    """
    chosen, ids, requests = [], set[int](), set[Flow]()
    for family in families:
        if wanted(family):
            requests.update(flows(family) if replies else ())
        elif ids.isdisjoint(causes(family)) and (
            family.packets[0].id not in replies or requests.isdisjoint(request_flows(family))
        ):
            continue
        chosen.append(family)
        ids.update(packet.id for packet in family.packets)
    return chosen


def as_counted(seen: Snapshot, all_drops: bool) -> Snapshot:
    if not all_drops:
        return seen
    return seen._replace(
        families=list(map(without_routine, seen.families)), calls=list(map(without_routine, seen.calls))
    )


def _worth_telling(seen: Snapshot) -> Snapshot:
    """What the command line's text would print."""
    if any(header.drops_only for header in seen.headers):
        calls = [call for call in seen.calls if not call.verdict.routine]
        return seen._replace(families=list(filter(has_drop, seen.families)), calls=calls)
    return seen._replace(families=[each for each in seen.families if not is_quiet_solicitation(each)])


def tell(seen: Snapshot) -> str:
    narrator = Narrator()
    narrator.name_hosts = len(seen.headers) > 1
    seen = _worth_telling(seen)
    returned = {
        each.id: each for packet in _packets(seen) if (each := packet.within) and each.duration_ns is not None
    }
    events: list[Told] = [*seen.families, *seen.calls, *returned.values()]
    return "".join(map(narrator.tell_any, sorted(events, key=time_of))) + _warning(seen)


def tell_briefly(seen: Snapshot) -> str:
    """For a failure: the latest families and calls, and then the findings.

    The findings' first examples are the last to be left out, and before them others in trouble.
    """
    conclusion = conclude(seen)
    examples = {finding.examples[0] for finding in conclusion.findings if finding.examples}

    def weight(family: Family) -> tuple[bool, bool, bool]:
        is_example = any(packet.id in examples for packet in family.packets)
        return is_example, has_drop(family), any(phrases.is_trouble(each.verdict) for each in family.packets)

    all_families, seen = seen.families, _worth_telling(seen)
    families = seen.families
    ranked = sorted(range(len(families)), key=lambda index: weight(families[index]))
    shown = [families[index] for index in sorted(ranked[-_SHOWN_ON_FAILURE:])]
    calls = sorted(seen.calls, key=lambda call: not call.verdict.routine)[-_SHOWN_ON_FAILURE:]
    text = tell(seen._replace(families=shown, calls=calls))
    if not all_families:
        text = f"No packet was seen.\n{text}"
    more = [phrases.families(len(families) - len(shown))] if len(families) > len(shown) else []
    more += [counted(len(seen.calls) - len(calls), "call")] if len(seen.calls) > len(calls) else []
    if more:
        text += f"Not shown: {' and '.join(more)}.\n"
    if all_families or conclusion.findings:
        text += "\n" + findings_text(conclusion, name_hosts=len(seen.headers) > 1)
    return text


def _warning(seen: Snapshot) -> str:
    if seen.error:
        return f"The trace broke off. {seen.error}\n"
    return f"Packets may be missing: {seen.doubt}.\n" if seen.doubt else ""
