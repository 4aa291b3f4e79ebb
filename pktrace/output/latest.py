"""Keeps the latest drops, for --on-failure."""

from __future__ import annotations

from collections import deque

from pktrace.model import Event, Family, Header, Summary
from pktrace.output import phrases
from pktrace.output.narrator import Narrator


class LatestDrops:
    """Packets that never arrived or were left waiting explain a failure too, but never push out a drop."""

    def __init__(self, limit: int = 10) -> None:
        self._drops: deque[Family] = deque(maxlen=limit)
        self._stuck: deque[Family] = deque(maxlen=limit)
        self._drop_count = 0
        self._stuck_count = 0
        self._hosts = 0
        self._summary: Summary | None = None

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                self._consider(event)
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
            ("Drops", self._drops, self._drop_count),
            ("Packets that were not seen to arrive", self._stuck, self._stuck_count),
        ):
            if count:
                cut = f", the latest {len(kept):,} of {count:,}" if count > len(kept) else ""
                text += f"{title}{cut}:\n" + "".join(map(narrator.tell, kept))
        if self._summary:
            lines = [*phrases.summary_remarks(self._summary), phrases.summary_text(self._summary)]
            text += "\n".join(lines) + "\n"
        return text
