"""What the segments of one direction say of their TCP connection. They come in any order."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.flows.sequence import SequenceSpace
from pktrace.flows.summary import PacketSummary
from pktrace.flows.timeline import Timeline
from pktrace.packets.headers import SEQUENCE_SPACE, ahead, tcp_header_size, tcp_mss
from pktrace.wire import ACK, FIN, RST, SYN

FULL_SIZE = 1200  # a segment of this payload or more may not fit a tunnel on its way
EARLY_TURNS = 4
_CLOSING_NS = 500_000_000
NEVER = 1 << 63
_LATEST_TURNS = 4
_MAX_RESENT = 16
_BURST_NS = 500_000_000  # retransmissions that follow each other so closely are one burst
_MIN_TIMEOUT_NS = 200_000_000  # Linux's shortest


class Turn:
    """The data that one end sent while the other sent none: a request, or a reply."""

    __slots__ = ("acknowledged_ns", "end", "first", "last")

    def __init__(self, segment: PacketSummary, end: int, acknowledged_ns: int) -> None:
        self.first = self.last = segment
        self.end = end  # the sequence number after it
        self.acknowledged_ns = acknowledged_ns  # when a bare ACK took the other's turn before it, or 0


class Burst(NamedTuple):
    """Of retransmissions."""

    first: PacketSummary
    last_ns: int
    segments: int


class TcpDirection:
    __slots__ = (
        *("acknowledged", "acknowledged_ns", "bursts", "closed_since", "closed_until", "data_ns", "fin"),
        *("first_ack_ns", "first_full", "is_past_handshake", "keepalives", "longest_closed"),
        *("longest_timeout_ns", "longest_unread", "may_be_unread", "resent", "reset", "sequence", "syn"),
        *("syn_arrived", "syns", "index", "timeline", "timeouts_ns", "turns", "unread", "window_ns"),
        *("bare_acks", "_other_syn"),
    )

    def __init__(self, timeline: Timeline, index: int) -> None:
        self.timeline, self.index = timeline, index  # the connection's, and its own place there
        self.syn: PacketSummary | None = None  # the first SYN or SYN-ACK
        self._other_syn: PacketSummary | None = None  # a listener that forgot its answer picks a new number
        self.fin: PacketSummary | None = None
        self.reset: PacketSummary | None = None
        self.syns = self.first_ack_ns = self.bare_acks = 0
        self.syn_arrived = self.is_past_handshake = False
        self.sequence: SequenceSpace | None = None
        self.acknowledged: int | None = None  # by this end, in a segment that was not lost
        self.acknowledged_ns = self.data_ns = self.window_ns = 0  # the latest of each
        self.turns: dict[int, Turn] = {}  # the first and the latest few, by what each acknowledges
        self.first_full: int | None = None  # the sequence number of the first full-size segment
        self.keepalives: tuple[PacketSummary, ...] = ()  # the latest few

        self.resent: dict[int, PacketSummary] = {}  # the first retransmission from each sequence number
        self.bursts: list[Burst] = []
        self.timeouts_ns = self.longest_timeout_ns = 0  # spent in silence until a retransmission

        self.unread = self.may_be_unread = False
        self.longest_unread = 0, 0  # from when to when some of its data lay on the receiver's socket
        self.closed_since: PacketSummary | None = None  # its window is 0, and has been since this one
        self.closed_until = 0  # when it last said so
        self.longest_closed: tuple[PacketSummary, int] | None = None  # of those that ended, and when it did

    @property
    def bytes(self) -> int:
        """Of data, each counted once."""
        return max(self.sequence.used - bool(self.syn) - bool(self.fin), 0) if self.sequence else 0

    def bytes_passed(self, peer: TcpDirection) -> int:
        """Without the holes that were never filled. One that was acknowledged is only the trace's."""
        holes = self.sequence.holes.items() if self.sequence else ()
        missing = sum(ahead(hole.end, start) for start, hole in holes if not peer.has_acknowledged(hole.end))
        return max(self.bytes - missing, 0)

    @property
    def closed_ns(self) -> int:
        """When this end first closed or reset the connection."""
        return min(self.fin.time_ns if self.fin else NEVER, self.reset_ns)

    @property
    def closing(self) -> PacketSummary | None:
        return self.fin if self.fin and self.fin.time_ns <= self.reset_ns else self.reset

    @property
    def reset_ns(self) -> int:
        return self.reset.time_ns if self.reset else NEVER

    def acknowledged_bytes(self, peer: TcpDirection) -> int:
        if not self.sequence or peer.acknowledged is None:
            return 0
        return max(self.bytes - max(ahead(self.sequence.next, peer.acknowledged), 0), 0)

    def has_acknowledged_unseen(self, peer: TcpDirection) -> bool:
        """Then what was seen of the peer is not all that it sent."""
        if self.acknowledged is None or not (sequence := peer.sequence):
            return self.acknowledged is not None
        is_beyond = ahead(self.acknowledged, sequence.next) > 1  # a keepalive is one behind
        return is_beyond or any(self.has_acknowledged(hole.end) for hole in sequence.holes.values())

    def has_acknowledged(self, end: int) -> bool:
        return self.acknowledged is not None and ahead(self.acknowledged, end) >= 0

    def add(self, segment: PacketSummary, peer: TcpDirection, is_seen_again: bool) -> int:
        """Returns how many segments it sends again. `is_seen_again`: it has come back into the host."""
        headers = segment.headers
        flags, seq, ack, size = headers.tcp_flags, headers.tcp_seq, headers.tcp_ack, headers.payload_length
        if seq is None or ack is None:
            return 0
        if self.syn and segment.time_ns < self.syn.time_ns and not flags & SYN:
            return 0  # of an earlier connection on these ports, and overtaken on its way to the reader
        if not is_seen_again:
            self.timeline.add(self.index, segment)
        if flags & RST:
            self.reset = _first_reset(self.reset, segment) if self.reset else segment
            return 0
        self.bare_acks += flags == ACK and not size
        if size == 1 and not flags & (SYN | FIN) and self._is_its_last_byte_again(seq, peer):
            size = 0
        if flags & SYN:
            is_other = self.syn and self.syn.headers.tcp_seq != seq
            self.syn, self.syns, size = _earlier(self.syn, segment), self.syns + 1, size + 1
            self.syn_arrived |= not segment.is_lost and segment.verdict.kind == "delivered"
            if is_other:
                other, self._other_syn = self._other_syn, segment
                is_again = other and other.headers.tcp_seq == seq and not is_seen_again
                return self._add_retransmission(segment, peer) if is_again else 0
        else:
            if self._other_syn and not self.is_past_handshake:
                self._start_at_the_nearer(self._other_syn, seq)
            if not self.is_past_handshake or segment.time_ns < self.first_ack_ns:
                self.is_past_handshake, self.first_ack_ns = True, segment.time_ns
            if size:
                self._add_data(segment, seq, ack, size)
            if not segment.is_lost and segment.time_ns >= self.window_ns:
                self._add_window(segment, peer)
        if (
            flags & ACK
            and ack != self.acknowledged
            and not segment.is_lost
            and not self.has_acknowledged(ack)
        ):
            self.acknowledged, self.acknowledged_ns = ack, segment.time_ns
        if flags & FIN:
            self.fin, size = _earlier(self.fin, segment), size + 1
        if not (sequence := self.sequence):
            self.sequence = SequenceSpace(segment, seq, size)
        elif is_seen_again or (not size and seq == sequence.next):
            return 0
        elif not size and not self.fin and ahead(sequence.next, seq) == 1:
            if not headers.payload_length or segment.verdict.kind != "dropped":  # as the duplicate that it is
                self.keepalives = (*self.keepalives[-2:], segment)
        elif again := sequence.add(segment, seq, size):
            return sum(self._add_retransmission(each, peer) for each in again)
        return 0

    def _start_at_the_nearer(self, syn: PacketSummary, seq: int) -> None:
        """Only the segment after the handshake shows which number the connection has taken."""
        start = syn.headers.tcp_seq or 0
        if self.sequence and abs(ahead(seq, start + 1)) < abs(ahead(seq, self.sequence.next)):
            self.sequence = SequenceSpace(syn, start, 1 + syn.headers.payload_length)

    def _is_its_last_byte_again(self, seq: int, peer: TcpDirection) -> bool:
        """The keepalives of Windows and others carry a byte that has long been acknowledged."""
        sequence = self.sequence
        return bool(
            sequence and ahead(sequence.next, seq) == 1 + bool(self.fin) and peer.has_acknowledged(seq + 1)
        )

    def _add_data(self, segment: PacketSummary, seq: int, ack: int, size: int) -> None:
        time_ns, verdict, end = segment.time_ns, segment.verdict, (seq + size) % SEQUENCE_SPACE
        self.data_ns = max(self.data_ns, time_ns)
        self.unread |= verdict.unread
        self.may_be_unread |= segment.may_be_unread
        until_ns, longest = NEVER if verdict.unread else segment.end_ns, self.longest_unread
        if until_ns - time_ns > longest[1] - longest[0] and verdict.kind == "delivered":
            self.longest_unread = time_ns, until_ns
        if size >= FULL_SIZE and (self.first_full is None or ahead(seq, self.first_full) < 0):
            self.first_full = seq
        if turn := self.turns.get(ack):
            turn.first = _earlier(turn.first, segment)
            if ahead(end, turn.end) > 0 or (end == turn.end and turn.last.is_lost):
                turn.last, turn.end = segment, end
            return
        was_acknowledged = ack == self.acknowledged and self.acknowledged_ns < time_ns
        self.turns[ack] = Turn(segment, end, self.acknowledged_ns if was_acknowledged else 0)
        if len(self.turns) > EARLY_TURNS + _LATEST_TURNS:
            del self.turns[list(self.turns)[EARLY_TURNS]]

    def _add_retransmission(self, segment: PacketSummary, peer: TcpDirection) -> int:
        """An offloaded packet counts as the segments that it is cut into, as in the kernel's counters."""
        mss = tcp_mss(peer.syn.headers) if peer.syn else None
        room = max(mss + 20 - tcp_header_size(segment.headers), 1) if mss else 0
        segments = max(-(-segment.headers.payload_length // room), 1) if room else 1
        seq = segment.headers.tcp_seq or 0
        self.resent[seq] = _earlier(self.resent.get(seq), segment)
        if len(self.resent) > _MAX_RESENT:
            del self.resent[next((each for each in self.resent if each != peer.acknowledged), seq)]
        last = self.bursts[-1] if self.bursts else None
        if last and (segment.time_ns - last.last_ns < _BURST_NS or len(self.bursts) >= _MAX_RESENT):
            self.bursts[-1] = Burst(last.first, max(last.last_ns, segment.time_ns), last.segments + segments)
        else:
            self.bursts.append(Burst(segment, segment.time_ns, segments))
        return segments

    def _add_window(self, segment: PacketSummary, peer: TcpDirection) -> None:
        time_ns = segment.time_ns
        if peer.bursts and self.window_ns:
            since_ns = self.window_ns
            if time_ns - since_ns >= _MIN_TIMEOUT_NS and since_ns < peer.bursts[-1].last_ns < time_ns:
                peer.timeouts_ns += time_ns - since_ns
                peer.longest_timeout_ns = max(peer.longest_timeout_ns, time_ns - since_ns)
        self.window_ns = time_ns
        if segment.headers.has_zero_window:
            self.closed_since, self.closed_until = self.closed_since or segment, time_ns
        elif since := self.closed_since:
            longest = self.longest_closed
            if not longest or time_ns - since.time_ns > longest[1] - longest[0].time_ns:
                self.longest_closed = since, time_ns
            self.closed_since = None


def _earlier(known: PacketSummary | None, other: PacketSummary) -> PacketSummary:
    return known if known and known.time_ns <= other.time_ns else other


def _first_reset(one: PacketSummary, other: PacketSummary) -> PacketSummary:
    """While a socket closes, the kernel's answer to a late segment may overtake the socket's own reset."""
    first, second = sorted((one, other), key=lambda each: each.time_ns)
    was_overtaken = first.is_answer and not second.is_answer and second.sender and first.netns == second.netns
    return second if was_overtaken and second.time_ns - first.time_ns < _CLOSING_NS else first
