"""The two streams of an output for people: data, written in batches, and status."""

from __future__ import annotations

from typing import TextIO

from pktrace.model import Event, Header, Notice, Summary
from pktrace.output import phrases
from pktrace.output.base import Output
from pktrace.output.safe import printable

BATCH = 256


class Console:
    """`ending` writes what stands between the data and the summary."""

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO | None,
        ending: Output | None = None,
        *,
        shows_hops: bool = False,
    ) -> None:
        self._shows_hops = shows_hops
        self._ending = ending
        self.pending: list[str] = []
        self.hosts = 0
        self._stream = stream
        self._status_stream = status_stream

    def write(self, text: str) -> None:
        self.pending.append(text)
        if len(self.pending) >= BATCH:
            self.drain()

    def drain(self) -> None:
        if self.pending:
            text = "".join(self.pending)
            self.pending.clear()
            self._stream.write(text)

    def flush(self) -> None:
        self.drain()
        self._stream.flush()

    def handle(self, event: Event) -> None:
        """Flushes, and says what an event other than a Family has to say."""
        try:
            self.flush()  # first, which keeps the order where both streams are one terminal
            if self._ending:
                self._ending.handle(event)
        finally:
            if isinstance(event, Header):
                self.hosts += 1
                self.say(phrases.header_text(event))
            elif isinstance(event, Notice):
                self.say(printable(event.text))
            elif isinstance(event, Summary):
                remarks = phrases.summary_remarks(event, shows_hops=self._shows_hops)
                self.say("\n".join(["", *remarks, phrases.summary_text(event)]))

    def say(self, text: str) -> None:
        if self._status_stream:
            self._status_stream.write(text + "\n")
            self._status_stream.flush()
