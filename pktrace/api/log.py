"""The families and the failed calls of a trace, kept in memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pktrace.errors import PktraceError
from pktrace.filter.tree import Tree
from pktrace.findings.ignore import Ignored
from pktrace.findings.scope import Scope
from pktrace.model import Call, Event, Family, Header, Packet, Summary, Tick
from pktrace.packets.totals import MISSED_EVENTS, doubt_in

DEFAULT_LIMIT = 100_000
_MAX_TICKS = 4096  # without the older ones, fewer of the old waits count as findings


class Snapshot(NamedTuple):
    families: list[Family]  # oldest first; those that are still alive as they were last seen
    headers: list[Header]
    doubt: str | None = None  # why packets or hops may be missing
    error: PktraceError | None = None  # why the trace broke off
    calls: Sequence[Call] = ()  # oldest first
    ticks: Sequence[Tick] = ()  # oldest first; their losses count from the start of this log
    summary: Summary | None = None  # once the trace has ended
    has_forgotten: bool = False  # some families did not fit
    filters: tuple[Tree, ...] = ()  # that narrowed it afterwards
    ignored: Sequence[Ignored] = ()
    scope: Scope | None = None  # all is judged, and only this part is shown

    def shown(self) -> Snapshot:
        if not (scope := self.scope):
            return self
        families = [each for each in self.families if scope.has(each.packets)]
        return self._replace(families=families, calls=list(filter(scope.shows, self.calls)), scope=None)

    def packets(self) -> list[Packet]:
        return [packet for family in self.shown().families for packet in family.packets]


class Log:
    """Keeps the latest `limit` families and calls. With `after`, it ignores what began before that tick."""

    def __init__(self, limit: int | None, after: Tick | None = None) -> None:
        self._ended: deque[Family] = deque(maxlen=limit)
        self._alive: dict[int, Family] = {}  # by the id of the first packet
        self._calls: deque[Call] = deque(maxlen=limit)
        self._headers: list[Header] = []
        self._after = after or Tick(0)
        self._doubt: str | None = None
        self._ticks: deque[Tick] = deque(maxlen=limit and _MAX_TICKS)
        self._summary: Summary | None = None
        self._has_forgotten = False
        if after:
            self._keep_tick(after)

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            self._keep(event)
        elif isinstance(event, Call):
            self._keep_call(event)
        elif isinstance(event, Header):
            self._headers.append(event)
        elif isinstance(event, Tick):
            self._keep_tick(event)
            if event.missed > self._after.missed:
                self._doubt = self._doubt or MISSED_EVENTS
        elif isinstance(event, Summary):
            self._summary, self._doubt = event, self._doubt or doubt_in(event)

    def snapshot(self) -> Snapshot:
        families = [*self._ended, *self._alive.values()]
        families.sort(key=lambda family: family.packets[0].time_ns)
        return Snapshot(
            families=families,
            headers=list(self._headers),
            doubt=self._doubt,
            calls=list(self._calls),
            ticks=list(self._ticks),
            summary=self._summary,
            has_forgotten=self._has_forgotten,
        )

    def _keep_tick(self, tick: Tick) -> None:
        missed, overflowed = tick.missed - self._after.missed, tick.overflowed - self._after.overflowed
        self._ticks.append(replace(tick, missed=missed, overflowed=overflowed))

    def _keep_call(self, call: Call) -> None:
        if call.time_ns >= self._after.time_ns:
            if len(self._calls) == self._calls.maxlen:
                self._doubt = f"only the latest {len(self._calls):,} failed calls were kept"
            self._calls.append(call)

    def _keep(self, family: Family) -> None:
        if family.packets[0].time_ns < self._after.time_ns:
            return
        for packet in family.packets:
            self._alive.pop(packet.id, None)
        if family.waiting:
            self._alive[family.packets[0].id] = family
            return
        if len(self._ended) == self._ended.maxlen:
            self._doubt = f"only the latest {len(self._ended):,} packets were kept"
            self._has_forgotten = True
        self._ended.append(family)
