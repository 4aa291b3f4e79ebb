"""The collector's counters of what it missed, each with its remedy.

To a reader, "lost" is what the network does to a packet. So no sentence calls a trace's own gaps that.
"""

from __future__ import annotations

from typing import NamedTuple

from pktrace.model import SKIPPED_HOPS, Lost, Summary
from pktrace.stream.records import Status
from pktrace.words import counted

_REMARKS = {
    "ring-full": "pktrace did not record {:,} matching packets, which came faster than it could read. "
    "Narrow the filter, or use --drops, --sample N or a larger --ring-size.",
    "table-full": "pktrace did not follow {:,} matching packets, because too many were in flight at once. "
    "Raise --max-packets, or narrow the filter.",
    "events": "pktrace had no room for {:,} events, and their packets are marked incomplete. "
    "Narrow the filter, or raise --ring-size.",
    "recursion": "The kernel skipped {:,} probe hits, of any packets, because an interrupt came while a "
    "probe ran. Packets of those moments are marked incomplete. `pktrace doctor` shows whether a back end "
    "that skips fewer is at hand.",
}


class Counters(NamedTuple):
    ring_full: int = 0
    table_full: int = 0
    events: int = 0
    misses: int = 0
    skipped: int = 0
    unsampled: int = 0

    @classmethod
    def of(cls, status: Status) -> Counters:
        return cls(*(max(getattr(status, name), 0) for name in cls._fields))

    def lost(self) -> Lost:
        causes = {name: count for name, count in zip((*_REMARKS, SKIPPED_HOPS), self) if count}
        return Lost(self.events + self.misses + self.skipped, self.ring_full + self.table_full, causes)

    def remarks(self) -> list[str]:
        return self.news(Counters())

    def news(self, before: Counters) -> list[str]:
        """The first gap of each kind is said at once, and the totals at the end."""
        return [
            text.format(now)
            for text, now, earlier in zip(_REMARKS.values(), self, before)
            if now and not earlier
        ]


def unread_remark(packets: int) -> str:
    return (
        f"pktrace was behind at the signal, and left {counted(packets, 'packet')} unread. "
        "A recording made with -w has them, or give it more time with --catch-up SECONDS."
    )


def skipped_hops_remarks(summary: Summary) -> list[str]:
    """Apart from the other remarks, because it matters only to those who look at hops."""
    if not (packets := summary.lost.causes.get(SKIPPED_HOPS)):
        return []
    return [
        f"The path of {counted(packets, 'packet')} may lack hops, because the kernel skips a probe that "
        "it has interrupted. A verdict that needs such a hop is unknown. --light makes that rarer."
    ]
