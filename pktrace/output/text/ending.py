"""The last screen of a trace: its conversations and its findings."""

from __future__ import annotations

from typing import NamedTuple, TextIO

from pktrace.model import Event, Header, Summary, Tick
from pktrace.output.text.conversations import conversations_text
from pktrace.output.text.findings import findings_text
from pktrace.output.times import date_of


class Screen(NamedTuple):
    stream: TextIO
    width: int
    color: bool
    with_conversations: bool = False
    is_after_packets: bool = False


class Ending:
    def __init__(self, *screens: Screen) -> None:
        self._screens = screens
        self._hosts = 0
        self._drops_only = False
        self._first_ns = self._last_ns = 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Header):
            self._hosts += 1
            self._drops_only |= event.drops_only
            self._first_ns = self._last_ns = event.time_ns
        elif isinstance(event, Tick):
            self._last_ns = event.time_ns
        elif isinstance(event, Summary):
            for screen in self._screens:
                screen.stream.write(self._text(event, screen))
                screen.stream.flush()

    def _text(self, summary: Summary, screen: Screen) -> str:
        conclusion, width, color, name_hosts = summary.conclusion, screen.width, screen.color, self._hosts > 1
        text = "\n" if screen.is_after_packets and (summary.packets or summary.calls) else ""
        # Drops alone do not show how a conversation went.
        if screen.with_conversations and conclusion.conversations and not self._drops_only:
            text += conversations_text(conclusion, width=width, color=color, name_hosts=name_hosts)
            text += "\n" if conclusion.findings else ""
        dated = date_of(self._first_ns) < date_of(self._last_ns)
        return text + findings_text(conclusion, width=width, color=color, name_hosts=name_hosts, dated=dated)
