"""Tables of flows, verdicts, drop causes, paths and slow steps."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event


class StatsOutput:
    """Writes the tables at the end, and with `interval` (seconds) also for each period, on a Tick.

    `status_stream` gets the header, notices and summary; pass None if another output says those.
    """

    def __init__(
        self, stream: TextIO, status_stream: TextIO | None, *, interval: float | None = None, top: int = 10
    ) -> None:
        pass

    def handle(self, event: Event) -> None:
        raise NotImplementedError
