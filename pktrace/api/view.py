"""`pktrace.Trace`: what a program sees of a trace."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Callable, TypeVar

from pktrace.api.judgement import conclude, settled
from pktrace.api.log import Snapshot
from pktrace.api.selection import by_filter
from pktrace.api.telling import SHOWN_ON_FAILURE, as_counted, tell, tell_briefly
from pktrace.errors import UsageError
from pktrace.expect.checker import Checker, exit_code, parse_expectation
from pktrace.findings.ignore import Ignored
from pktrace.model import Call, Conversation, Event, Family, Finding, Packet, Summary
from pktrace.output.text.expectations import results_text
from pktrace.output.text.findings import findings_text
from pktrace.packets.fates import QUEUED_NS, STUCK_NS, Clock

# A packet that stays alive is reported only when asked for.
_POLL_SECONDS = 0.25
_Awaited = TypeVar("_Awaited")


def _in_flight(seen: Snapshot) -> set[int]:
    clock = Clock()
    events: list[Event] = [*seen.headers, *seen.ticks]
    for event in events:
        clock.handle(event)
    return {each.id for each in seen.packets() if each.verdict.kind == "pending" and not clock.is_stuck(each)}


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
        ignored: Sequence[Ignored] = (),
    ) -> None:
        self._snapshot = snapshot
        self._wait = wait
        self._all_drops, self._ignored = all_drops, ignored

    @property
    def packets(self) -> list[Packet]:
        """The matched packets, with their relatives, answers and context. Oldest first, by family."""
        return self._checked_snapshot().packets()

    @property
    def calls(self) -> list[Call]:
        """The connect and send calls that failed before there was a packet. Oldest first."""
        return list(self._checked_snapshot().shown().calls)

    @property
    def findings(self) -> list[Finding]:
        """The distinct causes of trouble, the root cause first."""
        return list(conclude(self._counted_snapshot()).findings)

    @property
    def notes(self) -> list[Finding]:
        """What was seen to have done no harm, or is ignored."""
        return list(conclude(self._counted_snapshot()).notes)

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
        return not seen.doubt and not seen.error and all(packet.complete for packet in seen.packets())

    def select(self, filter: str | None = None, *, netns: str | None = None) -> Trace:
        """The part of this trace that a further filter picks. It goes on growing as this one does."""
        from pktrace.filter.parse import parse

        pick = by_filter(parse(filter, netns=netns))
        return Trace(
            lambda: pick(self._snapshot()), self._wait, all_drops=self._all_drops, ignored=self._ignored
        )

    def story(self) -> str:
        """The packets as the command line prints them."""
        return tell(as_counted(self._snapshot(), self._all_drops))

    def expect(self, *expectations: str) -> None:
        """Raises AssertionError unless each holds. They are written as for --expect."""
        __tracebackhide__ = True
        if not expectations:
            raise UsageError('expect needs an expectation, as in expect("delivered").')
        checker = Checker([parse_expectation(text) for text in expectations])
        seen = self._settled_snapshot()
        events: list[Event] = [*seen.headers, *seen.ticks]
        for event in events:
            checker.handle(event)
        for family in seen.shown().families:
            checker.handle(Family(family.packets))
        conclusion = conclude(seen)
        checker.handle(Summary("", 0, 0, complete=not seen.doubt, conclusion=conclusion))
        results = checker.results()
        if exit_code(results):
            text = results_text([result for result in results if result.outcome != "held"])
            calls = [call for call in seen.shown().calls if not call.verdict.routine][-SHOWN_ON_FAILURE:]
            text += tell(seen._replace(families=[], calls=calls))
            if conclusion.findings:
                text += findings_text(conclusion, name_hosts=len(seen.headers) > 1)
            raise AssertionError(text.rstrip())

    def wait_for(self, condition: Callable[[Packet], object], timeout: float = 5.0) -> Packet:
        """The first packet for which `condition` is true, as soon as there is one. Raises TimeoutError."""
        __tracebackhide__ = True
        return self._await(lambda seen: filter(condition, seen.packets()), "No such packet was seen", timeout)

    def wait_for_finding(self, timeout: float = 5.0) -> Finding:
        """The first finding that is settled, as --stop-on finding waits for it. Raises TimeoutError."""
        __tracebackhide__ = True
        return self._await(
            lambda seen: settled(as_counted(seen, self._all_drops, self._ignored)),
            "No finding was settled",
            timeout,
        )

    def _await(
        self, find: Callable[[Snapshot], Iterable[_Awaited]], failure: str, timeout: float
    ) -> _Awaited:
        __tracebackhide__ = True
        deadline, live = time.monotonic() + timeout, True
        while True:
            seen = self._checked_snapshot()
            for found in find(seen):
                return found
            left = deadline - time.monotonic()
            if left <= 0 or not live:
                when = f"in {timeout:g} seconds" if live else "before the trace ended"
                told = tell_briefly(as_counted(seen, self._all_drops, self._ignored))
                raise TimeoutError(f"{failure} {when}.\n{told}".rstrip())
            live = self._wait(min(left, _POLL_SECONDS))

    def _settled_snapshot(self) -> Snapshot:
        """What is in flight now gets the time to end, or to show that it is stuck."""
        __tracebackhide__ = True
        seen = self._counted_snapshot()
        awaited, deadline = _in_flight(seen), time.monotonic() + QUEUED_NS / 1e9
        while awaited and time.monotonic() < deadline and self._wait(STUCK_NS / 1e9):
            seen = self._counted_snapshot()
            awaited &= _in_flight(seen)
        return seen

    def _counted_snapshot(self) -> Snapshot:
        __tracebackhide__ = True
        return as_counted(self._checked_snapshot(), self._all_drops, self._ignored)

    def _checked_snapshot(self) -> Snapshot:
        __tracebackhide__ = True
        seen = self._snapshot()
        if seen.error:
            raise seen.error
        return seen
