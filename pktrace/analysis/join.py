"""Joins the events of several hosts into one trace."""

from __future__ import annotations

from pktrace.model import Event


class Joiner:
    """`source` numbers the hosts from 0. Feed it each host's Summary too: `finish` ends in their sum."""

    def __init__(self, hosts: int) -> None:
        pass

    def feed(self, source: int, event: Event) -> list[Event]:
        raise NotImplementedError

    def finish(self) -> list[Event]:
        raise NotImplementedError
