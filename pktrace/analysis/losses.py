"""The collector's counters as losses, each with its remedy."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.model import SKIPPED_HOPS, Lost
from pktrace.stream.records import Status

_REMARKS = {
    "ring-full": "{:,} matching packets were not shown, because they came faster than they could be read. "
    "Narrow the filter, or use --drops, --sample N or a larger --ring-size.",
    "table-full": "{:,} matching packets were not followed, because too many were in flight at once. "
    "Raise --max-packets, or narrow the filter.",
    "events": "{:,} events found no room, and their packets are marked incomplete. "
    "Narrow the filter, or raise --ring-size.",
    "recursion": "The kernel skipped {:,} probe hits, of any packets, because an interrupt came while a "
    "probe ran. Packets of those moments are marked incomplete. `pktrace doctor` shows whether a back end "
    "that skips fewer is at hand.",
    SKIPPED_HOPS: "{:,} packets may lack hops, and are marked incomplete: they passed while the kernel had "
    "interrupted a probe, and so skipped it. --light makes that rarer.",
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
        causes = {name: count for name, count in zip(_REMARKS, self) if count}
        return Lost(self.events + self.misses + self.skipped, self.ring_full + self.table_full, causes)

    def remarks(self) -> list[str]:
        return [_REMARKS[cause].format(count) for cause, count in self.lost().causes.items()]

    def news(self, before: Counters) -> list[str]:
        """The first loss of each kind is said at once, and the totals at the end."""
        return [
            text.format(now)
            for (cause, text), now, earlier in zip(_REMARKS.items(), self, before)
            if now and not earlier and cause != SKIPPED_HOPS  # each such packet says so itself
        ]
