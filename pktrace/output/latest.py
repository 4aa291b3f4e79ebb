"""Keeps the latest drops and failed calls, for --on-failure."""

from __future__ import annotations

from collections import deque

from pktrace.model import Call, Event, Family, Header, Summary
from pktrace.output import phrases
from pktrace.output.narrator import Narrator


class LatestDrops:
    """Packets that never arrived or were left waiting explain a failure too, but never push out a drop."""

    def __init__(self, limit: int = 10) -> None:
        self._drops: deque[Family] = deque(maxlen=limit)
        self._stuck: deque[Family] = deque(maxlen=limit)
        self._calls: deque[Call] = deque(maxlen=limit)
        self._call_count = 0
        self._drop_count = 0
        self._stuck_count = 0
        self._hosts = 0
        self._summary: Summary | None = None

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                self._consider(event)
        elif isinstance(event, Call):
            if not event.verdict.routine:
                self._calls.append(event)
                self._call_count += 1
        elif isinstance(event, Header):
            self._hosts += 1
        elif isinstance(event, Summary):
            self._summary = event

    def _consider(self, family: Family) -> None:
        troubles = [packet.verdict.kind for packet in family.packets if phrases.is_trouble(packet.verdict)]
        if "dropped" in troubles:
            self._drops.append(family)
            self._drop_count += 1
        elif troubles:
            self._stuck.append(family)
            self._stuck_count += 1

    def report(self) -> str:
        """The drops as text, or that there were none, and the summary. It ends in a newline."""
        narrator = Narrator()
        narrator.name_hosts = self._hosts > 1
        text = "" if self._drop_count else "No drop was seen.\n"
        for title, kept, count in (
            ("Drops", [*map(narrator.tell, self._drops)], self._drop_count),
            ("Failed calls", [*map(narrator.tell_call, self._calls)], self._call_count),
            ("Packets that were not seen to arrive", [*map(narrator.tell, self._stuck)], self._stuck_count),
        ):
            if count:
                cut = f", the latest {len(kept):,} of {count:,}" if count > len(kept) else ""
                text += f"{title}{cut}:\n" + "".join(kept)
        if self._summary:
            lines = [*phrases.summary_remarks(self._summary), phrases.summary_text(self._summary)]
            text += "\n".join(lines) + "\n"
        return text
