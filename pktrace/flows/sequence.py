"""The sequence numbers that one direction of a TCP connection has used. Segments come in any order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.flows.summary import PacketSummary
from pktrace.packets.headers import SEQUENCE_SPACE, ahead, tcp_timestamp

_MAX_HOLES = 64
_RECENT = 16
_REORDERING_NS = 3_000_000  # with nothing else to go by, a segment that is later than this was sent again
_ID_SPACE, _NEAR_IDS = 1 << 16, 1 << 12


class Hole(NamedTuple):
    end: int
    successor: PacketSummary  # the segment that was seen beyond it


class SequenceSpace:
    __slots__ = (
        *(
            "_forgot_holes",
            "_highest",
            "_inferred",
            "_latest_ns",
            "_lowest",
            "_recent",
            "holes",
            "next",
            "used",
        ),
    )

    def __init__(self, first: PacketSummary, seq: int, size: int) -> None:
        self.next = (seq + size) % SEQUENCE_SPACE  # the number after all that was seen
        self.used = size  # how many lie before it; this does not wrap
        self.holes: dict[int, Hole] = {}  # by where each starts
        self._lowest = self._highest = first
        self._forgot_holes, self._latest_ns = False, first.time_ns
        # Those that are not known to be retransmissions, and may yet turn out to be.
        self._recent = [first] if size and not first.is_local and not first.run else []
        self._inferred: tuple[PacketSummary, ...] = ()  # retransmissions whose originals were not seen
        if first.run:
            self.used = (self.next - first.run.since) % SEQUENCE_SPACE

    def add(self, segment: PacketSummary, seq: int, size: int) -> Sequence[PacketSummary]:
        """The retransmissions that it shows. `size` counts SYN and FIN."""
        if run := segment.run:
            seq, size = run.since, (seq + size - run.since) % SEQUENCE_SPACE
        beyond = 0 if seq == self.next else ahead(seq, self.next)
        found: Sequence[PacketSummary] = ()
        if run:
            found = self._add_run(segment, seq, size, -beyond) if beyond < 0 < size else ()
        elif beyond < 0 < size and self._inferred and self._is_a_late_original(segment, seq, size):
            self._add_old(segment, seq, size, -beyond)
        elif beyond < 0 < size and self._add_old(segment, seq, size, -beyond):
            # The original may end after its retransmission, as it does if it has waited for a neighbour.
            is_the_original = self._highest.headers.tcp_seq == seq and segment.time_ns < self._highest.time_ns
            found = (self._highest if is_the_original else segment,)
        elif size and not segment.is_local:
            found = self._compare_with_recent(segment, seq, is_behind=beyond < 0)
        elif size and segment.verdict.kind == "dropped":  # so soon that its original may still be on its way
            self._recent = [*self._recent[1 - _RECENT :], segment]
        if beyond > 0:
            self._add_hole(self.next, seq, segment)
        if beyond + size > 0:
            self.next, self._highest = (seq + size) % SEQUENCE_SPACE, segment
            self.used += beyond + size
        return found

    def _is_a_late_original(self, segment: PacketSummary, seq: int, size: int) -> bool:
        """A drop is reported once the host has answered, and by then its retransmission may have counted."""
        others = tuple(
            each
            for each in self._inferred
            if not (segment.time_ns < each.time_ns and 0 <= ahead(each.headers.tcp_seq or 0, seq) < size)
        )
        is_one, self._inferred = len(others) < len(self._inferred), others
        return is_one

    def _infer(self, segment: PacketSummary, successor: PacketSummary) -> bool:
        """For one that lies in a hole: whether it is a retransmission."""
        if is_one := was_sent_after(segment, successor):
            self._inferred = (*self._inferred[1 - _MAX_HOLES :], segment)
        return is_one

    def _add_run(self, segment: PacketSummary, seq: int, size: int, behind: int) -> list[PacketSummary]:
        """The kernel saw all of a run for the first time, so any other segment within it was sent again."""
        self._add_old(segment, seq, size, behind)
        if self.holes:  # it may reach from before the lowest into these
            self._add_old(segment, seq, size, behind)
        found = [each for each in self._recent if 0 <= ahead(each.headers.tcp_seq or 0, seq) < size]
        if found:
            self._recent = [each for each in self._recent if each not in found]
        return found

    def _compare_with_recent(
        self, segment: PacketSummary, seq: int, *, is_behind: bool
    ) -> list[PacketSummary]:
        """A segment that has waited for a retransmission ends after it, and only then shows it as one."""
        recent, found = self._recent, []
        if is_behind or segment.time_ns < self._latest_ns:
            leads = [(ahead(each.headers.tcp_seq or 0, seq), each) for each in recent]
            found = [each for lead, each in leads if lead < 0 and was_sent_after(each, segment)]
            found += [segment] * any(lead > 0 and was_sent_after(segment, each) for lead, each in leads)
            self._inferred = (*self._inferred, *found)[-_MAX_HOLES:]
        self._latest_ns = max(self._latest_ns, segment.time_ns)
        recent.append(segment)
        if found or len(recent) > _RECENT:
            self._recent = [each for each in recent[-_RECENT:] if each not in found]
        return found

    def _add_old(self, segment: PacketSummary, seq: int, size: int, behind: int) -> bool:
        """One that fills a hole is a retransmission too, if its original was lost before it got here."""
        if (earlier := behind - self.used) > 0:
            successor, self._lowest, self.used = self._lowest, segment, behind
            if earlier > size:
                self._add_hole((seq + size) % SEQUENCE_SPACE, (seq + earlier) % SEQUENCE_SPACE, successor)
            return earlier < size or self._infer(segment, successor)
        for start, (end, successor) in list(self.holes.items()):
            before, after = ahead(seq, start), ahead(end, seq + size)
            if before > -size and after > -size:
                del self.holes[start]
                if before > 0:
                    self._add_hole(start, seq, successor)
                if after > 0:
                    self._add_hole((seq + size) % SEQUENCE_SPACE, end, successor)
                if before >= 0 <= after:
                    return self._infer(segment, successor)
        return not self._forgot_holes or was_sent_after(segment, self._highest)

    def _add_hole(self, start: int, end: int, successor: PacketSummary) -> None:
        self.holes[start] = Hole(end, successor)
        if len(self.holes) > _MAX_HOLES:
            del self.holes[next(iter(self.holes))]
            self._forgot_holes = True


def was_sent_after(segment: PacketSummary, other: PacketSummary) -> bool:
    """And was not merely overtaken by it on its way here."""
    if segment.time_ns <= other.time_ns or segment.is_local:
        return segment.time_ns > other.time_ns
    mine, theirs = tcp_timestamp(segment.headers), tcp_timestamp(other.headers)
    if mine is not None and theirs is not None and mine != theirs:
        return ahead(mine, theirs) > 0
    mine, theirs = segment.headers.ip_id, other.headers.ip_id
    if mine and theirs and mine != theirs:  # most senders count them up, for each connection
        later = (mine - theirs + _ID_SPACE // 2) % _ID_SPACE - _ID_SPACE // 2
        if abs(later) < _NEAR_IDS:
            return later > 0
    return segment.time_ns - other.time_ns > _REORDERING_NS
