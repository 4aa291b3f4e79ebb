"""One line per event, as pwru prints them."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event
from pktrace.output.base import FunctionFilter


class FlatOutput:
    """`meta`, `flow`, `tcp_flags` and `tunnel` are --output-meta, -tuple, -tcp-flags and -tunnel.

    `timestamp` is one of times.TIMESTAMP_STYLES. After `max_lines` events nothing more is written, and
    `full` is true.
    """

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO,
        *,
        timestamp: str = "none",
        meta: bool = False,
        flow: bool = True,
        tcp_flags: bool = False,
        tunnel: bool = False,
        functions: FunctionFilter | None = None,
        max_lines: int | None = None,
    ) -> None:
        self.full = False

    def handle(self, event: Event) -> None:
        raise NotImplementedError
