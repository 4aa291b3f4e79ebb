"""The analysis: a list of stages from one host's records to the model's events. It needs no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from pktrace.model import Event
from pktrace.packets.builder import Builder
from pktrace.packets.gather import END_OF_STREAM, Gatherer
from pktrace.packets.tables import Tables
from pktrace.packets.ties import Datagrams
from pktrace.packets.totals import Totals
from pktrace.packets.upcalls import Upcalls
from pktrace.stream.records import Record


class Stage(Protocol):
    """Takes what the stage before it gives. It may hold events back, in bounded memory, until the Summary."""

    def feed(self, event: Any) -> Sequence[Any]: ...


class Pipeline:
    """`later` are more stages, which take the model's events. With `runs`, a Family may be a Run."""

    def __init__(
        self, host_number: int = 0, hosts: int = 1, later: Sequence[Stage] = (), *, runs: bool = False
    ) -> None:
        tables = Tables()
        self._gatherer = Gatherer()
        self._stages: list[Stage] = [
            self._gatherer,
            Builder(host_number, hosts, tables, runs=runs),
            Upcalls(tables),
            Datagrams(),
            Totals(),
            *later,
        ]

    def feed(self, record: Record) -> list[Event]:
        """Raises Malformed for a record that no collector can have written."""
        events: list[Any] = [record]
        for stage in self._stages:
            feed = stage.feed
            events = [result for event in events for result in feed(event)]
        return events

    def stop_reading(self) -> None:
        """From the next packets on, records are only counted."""
        self._gatherer.is_out_of_time = True

    def finish(self) -> list[Event]:
        """The families that remain, then the summary."""
        return self.feed(END_OF_STREAM)
