"""The trace as text for people."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event, Family
from pktrace.output.base import FunctionFilter
from pktrace.output.console import BATCH, Console
from pktrace.output.narrator import Narrator
from pktrace.output.repeater import Repeater


def story(family: Family) -> str:
    """One family, told without reference to any other."""
    narrator = Narrator()
    narrator.name_hosts = len({packet.host for packet in family.packets}) > 1
    return narrator.tell(family)


class TextOutput:
    """Writes packets to `stream`, and everything about the trace itself to `status_stream`."""

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO | None,
        *,
        verbose: bool = False,
        color: bool = False,
        width: int = 80,
        functions: FunctionFilter | None = None,
        timestamp: str = "absolute",
    ) -> None:
        self._console = Console(stream, status_stream)
        self._pending = self._console.pending  # used directly, which saves a call for each packet
        self._narrator = Narrator(
            verbose=verbose, color=color, width=width, functions=functions, timestamp=timestamp
        )
        self._repeater = Repeater(self._narrator, width) if timestamp == "absolute" and not verbose else None

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            repeater, pending = self._repeater, self._pending
            pending.append((repeater is not None and repeater.tell(event)) or self._narrator.tell(event))
            if len(pending) >= BATCH:
                self._console.drain()
        else:
            self._console.handle(event)
            if self._console.hosts > 1:
                self._narrator.name_hosts = True
                self._repeater = None
