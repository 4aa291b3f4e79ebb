"""Keeps the latest drops, for --on-failure."""

from __future__ import annotations

from pktrace.model import Event


class LatestDrops:
    def __init__(self, limit: int = 10) -> None:
        pass

    def handle(self, event: Event) -> None:
        raise NotImplementedError

    def report(self) -> str:
        """The drops as text, or that there were none, and the summary. It ends in a newline."""
        raise NotImplementedError
