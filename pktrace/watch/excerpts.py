"""Holds a short trace's records, so that those of a few packets can be kept."""

from __future__ import annotations

from collections.abc import Collection

from pktrace import abi, typed
from pktrace.stream.records import Kind, Record, Start, Status, events_in, events_record

_MAX_BYTES = 8 << 20  # of events; a trace that sends more has long shown what it was for


class Excerpts:
    def __init__(self) -> None:
        self.notices: list[str] = []
        self._head: list[Record] = []
        self._events: list[bytes] = []
        self._size = self._time = 0

    def write(self, _source: int, record: Record, /) -> None:
        if record.kind in (Kind.START, Kind.NAMES):
            self._head.append(record)
        elif record.kind in (Kind.TICK, Kind.END):
            self._time = typed.loads(Status, record.payload).time
        elif record.kind == Kind.EVENTS and self._size < _MAX_BYTES:
            self._events += (record.payload[at : at + size] for at, size in events_in(record.payload))
            self._size += len(record.payload)

    def of(self, packets: Collection[int]) -> list[Record]:
        """A recording of these packets and their relatives. Empty if they came too late."""
        logs = {
            at: abi.PACKET_EVENT.read(each)
            for at, each in enumerate(self._events)
            if each[0] == abi.EVENT_PACKET
        }
        if not (roots := {each.root for each in logs.values() if each.id in packets}):
            return []
        events = [each for at, each in enumerate(self._events) if at not in logs or logs[at].root in roots]
        latest = max(each.time for each in logs.values() if each.root in roots and each.time < 1 << 62)
        end = max(self._time, latest + 1_000_000, typed.loads(Start, self._head[0].payload).time)
        return [*self._head, events_record(events), Record.of(Kind.END, Status(end, 0, 0, 0, 0, 0))]
