"""The trace as one self-contained page."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event
from pktrace.output.base import FunctionFilter


class HtmlOutput:
    """Writes the page, in ASCII, on the Summary. After that `left_out` counts the packets that did not fit."""

    def __init__(self, stream: TextIO, *, functions: FunctionFilter | None = None) -> None:
        self.left_out = 0

    def handle(self, event: Event) -> None:
        raise NotImplementedError
