"""The trace as text for people."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event, Family
from pktrace.output.base import FunctionFilter
from pktrace.output.console import Console
from pktrace.output.narrator import Narrator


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
        self._narrator = Narrator(
            verbose=verbose, color=color, width=width, functions=functions, timestamp=timestamp
        )

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            self._console.write(self._narrator.tell(event))
        else:
            self._console.handle(event)
            self._narrator.name_hosts = self._console.hosts > 1
