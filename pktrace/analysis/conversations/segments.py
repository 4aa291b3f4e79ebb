"""What the TCP segments of one direction say of their connection. They come in any order."""

from __future__ import annotations

from pktrace.analysis.conversations.sent import Sent
from pktrace.analysis.headers import SEQUENCE_SPACE, ahead

FULL_SIZE = 1200  # a segment of this payload or more may not fit a tunnel on its way
_NEVER = 1 << 63
_REMEMBERED = 16  # of the retransmissions, and of the gaps


class Segments:
    __slots__ = (
        *("acknowledged", "closed_since", "closed_until", "data_ns", "fin_ns", "first_full", "gaps"),
        *("is_past_handshake", "longest_closed", "next", "probes", "resent", "reset", "syn", "syn_arrived"),
        *("syns", "unread", "longest_unread", "window_ns", "may_lack_hops"),
    )

    def __init__(self) -> None:
        self.syn: Sent | None = None  # the first SYN or SYN-ACK
        self.syns = 0
        self.syn_arrived = self.is_past_handshake = self.unread = self.may_lack_hops = False
        self.next: int | None = None  # the sequence number after all that was seen
        self.acknowledged: int | None = None  # by this side, in a segment that was not lost
        self.first_full: int | None = None  # the sequence number of the first full-size segment
        self.resent: dict[int, list[Sent]] = {}  # by sequence number: its first few retransmissions
        self.gaps: dict[int, Sent] = {}  # by where each starts: the segment after it
        self.probes: list[int] = []  # when the latest keepalives were sent
        self.data_ns = self.fin_ns = self.window_ns = 0
        self.reset: Sent | None = None
        self.closed_since: Sent | None = None  # the window is 0, and has been since this one
        self.closed_until = 0  # when it last said so
        self.longest_unread = 0, 0  # from when to when some of its data lay on the receiver's socket
        self.longest_closed: tuple[Sent, int] | None = None  # of those that ended, and when it did

    def add(self, sent: Sent, is_resent: bool) -> None:
        headers = sent.headers
        flags, seq, size, is_lost = headers.info, headers.tcp_seq, headers.payload_length, sent.is_lost
        if seq is None or headers.tcp_ack is None:
            return
        if self.syn and sent.time_ns < self.syn.time_ns and "S" not in flags:
            return  # of an earlier connection on these ports, and overtaken on its way to the reader
        if "R" in flags:
            if not self.reset or sent.time_ns < self.reset.time_ns:
                self.reset = sent
            return
        is_further = self.acknowledged is None or ahead(headers.tcp_ack, self.acknowledged) > 0
        if is_further and "A" in flags and not is_lost:
            self.acknowledged = headers.tcp_ack
        if "S" in flags:
            self._add_syn(sent)
            seq += 1
        else:
            self.is_past_handshake = True
            if not is_lost:
                self._add_window(sent)
        if size:
            self.data_ns = max(self.data_ns, sent.time_ns)
            self.unread |= sent.verdict.unread
            until_ns, longest = _NEVER if sent.verdict.unread else sent.end_ns, self.longest_unread
            if until_ns - sent.time_ns > longest[1] - longest[0] and sent.verdict.kind == "delivered":
                self.longest_unread = sent.time_ns, until_ns
            self.may_lack_hops |= not sent.is_complete
            if size >= FULL_SIZE and (self.first_full is None or ahead(seq, self.first_full) < 0):
                self.first_full = seq
        if "F" in flags:
            self.fin_ns, size = self.fin_ns or sent.time_ns, size + 1
        if is_resent and size:
            if len(repeats := self.resent.setdefault(seq, [])) < 3:
                repeats.append(sent)
            _forget_oldest(self.resent)
        self._advance(sent, seq, size)

    def _add_syn(self, sent: Sent) -> None:
        self.syns += 1
        self.syn_arrived |= not sent.is_lost and sent.verdict.kind == "delivered"
        if not self.syn or sent.time_ns < self.syn.time_ns:
            self.syn = sent

    def _advance(self, sent: Sent, seq: int, size: int) -> None:
        beyond = 0 if self.next is None else ahead(seq, self.next)
        if size and self.gaps:
            self.gaps.pop(seq, None)
        if beyond > 0 and self.next is not None:
            self.gaps[self.next] = sent
            _forget_oldest(self.gaps)
        elif beyond == -1 and not size and not self.fin_ns and "S" not in sent.headers.info:
            self.probes[:] = [*self.probes[-1:], sent.time_ns]
        if beyond + size > 0 or self.next is None:
            self.next = (seq + size) % SEQUENCE_SPACE

    def _add_window(self, sent: Sent) -> None:
        if sent.time_ns < self.window_ns:
            return
        self.window_ns, at = sent.time_ns, sent.headers.transport_at + 14
        if sent.headers.frame[at : at + 2] == b"\0\0":
            self.closed_since, self.closed_until = self.closed_since or sent, sent.time_ns
        elif since := self.closed_since:
            longest = self.longest_closed
            if not longest or sent.time_ns - since.time_ns > longest[1] - longest[0].time_ns:
                self.longest_closed = since, sent.time_ns
            self.closed_since = None


def _forget_oldest(remembered: dict[int, list[Sent]] | dict[int, Sent]) -> None:
    if len(remembered) > _REMEMBERED:
        del remembered[next(iter(remembered))]
