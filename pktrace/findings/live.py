"""Findings while the trace goes on: when to look at an open flow, and what has been announced."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Callable

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Severity
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.table import MAX_FINDINGS, ranked
from pktrace.flows.state import FlowState, Protocol
from pktrace.model import Finding, FindingUpdate

_SECOND = 1_000_000_000
_QUIET_NS = 4 * _SECOND  # by then a flow's silence has shown
_RIPE_NS = 2 * _SECOND  # for what may yet turn out to follow from something else


class Reviews:
    def __init__(self) -> None:
        self._now_ns = 0
        self._queue: list[tuple[int, int, FlowState]] = []
        self._scheduled: set[FlowState] = set()
        self._order = itertools.count()

    def schedule(self, flow: FlowState, *, at_once: bool = False) -> None:
        """For a flow with a new packet. A lookup is short, and its detector has questions for the host."""
        if flow not in self._scheduled:
            self._push(flow, 0 if at_once or flow.protocol is Protocol.DNS else _SECOND)

    def _push(self, flow: FlowState, delay_ns: int) -> None:
        self._scheduled.add(flow)
        heapq.heappush(self._queue, (self._now_ns + delay_ns, next(self._order), flow))

    def schedule_again(self, flow: FlowState, now_ns: int, is_settled: bool) -> None:
        """Ever more seldom. `now_ns` is on the flow's own clock."""
        idle_ns = now_ns - flow.last_ns
        is_waiting = any(direction.alive for direction in flow.directions)
        if not is_settled or is_waiting or (idle_ns < _QUIET_NS and not flow.has_ended()):
            self._push(flow, min(max(idle_ns // 2, _SECOND // 10 if not is_settled else _SECOND), _QUIET_NS))

    def due(self, now_ns: int, *, everything: bool = False) -> list[FlowState]:
        self._now_ns, flows = now_ns, []
        while self._queue and (everything or self._queue[0][0] <= now_ns):
            flows.append(heapq.heappop(self._queue)[2])
        self._scheduled.difference_update(flows)
        return flows


class Announcer:
    """Numbers the findings, and sends each once it is settled."""

    def __init__(
        self, in_words: Callable[[Incident, int], Finding], send: Callable[[FindingUpdate], None] | None
    ) -> None:
        self._in_words, self._send = in_words, send
        self._numbers = itertools.count(1)
        self._sent: dict[object, tuple[Incident, Finding]] = {}
        self._known: set[object] = set()  # the keys of those, and of what they explain
        self._fresh: list[Incident] = []

    def knows_all(self, observations: Iterable[Observation]) -> bool:
        return all(each.key in self._known for each in observations)

    def offer(self, incident: Incident, case: FlowCase | None = None) -> bool:
        """For a finding that will not become a note. False if it is too early; `case` is of an open flow."""
        if incident.key in self._known or not self._send or len(self._sent) >= MAX_FINDINGS:
            return True
        root = incident.root
        may_go_on = root.verdict and root.verdict.kind == "pending"
        is_certain = not may_go_on and (incident.failures or root.kind.severity is Severity.LOSS)
        if case and not is_certain and case.coverage[root.host].now_ns - root.first_ns < _RIPE_NS:
            return False
        self._fresh.append(incident)
        return True

    def flush(self, must_wait: Callable[[Incident], bool]) -> None:
        """One that must wait holds up the others, which may be a part of it."""
        if not self._fresh or must_wait(self._fresh[0]):
            return
        fresh, self._fresh = self._fresh, []
        for incident in ranked([*(each for each, _ in self._sent.values()), *fresh]):
            if incident.key not in self._sent:
                self._announce(incident, is_at_the_end=False)
        self._known.update(key for each in fresh for key in (each.key, each.root.key))

    def finish(
        self, findings: Sequence[Incident], notes: Sequence[Incident]
    ) -> tuple[list[Finding], list[Finding]]:
        """In words. What was announced and does not stand by itself any more is sent again."""
        earlier = dict(self._sent)
        final = [
            self._in_words(each, earlier.pop(each.key)[1].id)
            if each.key in earlier
            else self._announce(each, is_at_the_end=True)
            for each in findings
        ]
        noted = [self._in_words(each, next(self._numbers)) for each in notes]
        for incident, sent in earlier.values() if self._send else ():
            heir = _heir(incident, zip([*findings, *notes], final + noted))
            assert self._send
            self._send(FindingUpdate(sent, is_at_the_end=True, is_withdrawn=not heir, superseded_by=heir))
        return final, noted

    def _announce(self, incident: Incident, *, is_at_the_end: bool) -> Finding:
        finding = self._in_words(incident, next(self._numbers))
        self._sent[incident.key] = incident, finding
        if self._send:
            self._send(FindingUpdate(finding, is_at_the_end))
        return finding


def _heir(announced: Incident, final: Iterable[tuple[Incident, Finding]]) -> int | None:
    """The one that explains it now, or else the first about the same conversation."""
    candidates = list(final)
    explaining = (each for one, each in candidates if announced.key in (one.key, *one.effects))
    nearby = (each for one, each in candidates if _share_a_conversation(one, announced))
    heir = next(explaining, None) or next(nearby, None)
    return heir.id if heir else None


def _share_a_conversation(one: Incident, other: Incident) -> bool:
    """A flow whose only packet still waits has no number yet."""
    return bool(set(one.conversations) & set(other.conversations) or set(one.flows) & set(other.flows))
