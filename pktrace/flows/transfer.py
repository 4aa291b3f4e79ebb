"""One direction of a TCP connection, from its segments and the peer's ACKs in the order of their times."""

from __future__ import annotations

from copy import copy

from pktrace.abi import TcpDetail
from pktrace.flows.exchanges import Exchanges
from pktrace.flows.sequence import was_sent_after
from pktrace.flows.summary import PacketSummary
from pktrace.model import Spent
from pktrace.packets.headers import SEQUENCE_SPACE, ahead, tcp_duplicate_sack

_USUAL_MSS = 1448
_SMALL_TURN = 64  # bytes: a pong, a window update or a goodbye
_MAX_HOLES = 32
_GROWTH = 1.25  # a window that grows by less has reached its limit


class Losses:
    """In bytes. The first segment of each sort stands for all."""

    resent = needless = missing = late = episodes = 0
    acknowledged = 0  # of those resent: their ACK had been seen before
    first_resent: PacketSummary | None = None  # it passed here twice; `needless` of those had arrived
    first_missing: PacketSummary | None = None  # only its retransmission came here
    first_late: PacketSummary | None = None  # it had been overtaken
    last_ns = 0


class Transfer:
    # Most connections leave many of these as they are.
    is_local = has_syn = False
    first: PacketSummary | None = None  # with data
    last: PacketSummary | None = None
    next: int | None = None  # the sequence number after all that was sent
    bytes = segments = 0
    mss = _USUAL_MSS
    scale: int | None = None  # of the peer's window
    offered_scale: int | None = None  # in its own SYN

    far_ns: int | None = None  # the shortest round trip from where it is seen to its sender
    transit_ns: int | None = None  # the shortest way through the traced kernels
    timed: tuple[int, int] | None = None  # the end of a segment, and when it was last seen

    acknowledged: int | None = None
    last_ack: PacketSummary | None = None  # the first that took all that was sent, until more is
    window: int | None = None  # the peer's
    largest_window = window_grew_ns = grown_window = 0
    is_blocked = False  # all is acknowledged, and the window has no room
    recovery_end: int | None = None
    holes: tuple[tuple[int, int, PacketSummary], ...] = ()  # each with the segment that came beyond it

    round_ns = round_bytes = round_queued_ns = 0  # of sending whose limit is not yet known
    turns = turn_bytes = unprompted = 0  # `unprompted`: it spoke twice, with a long pause
    was_prompt = False  # its latest turn came at once
    is_held = False  # Nagle's algorithm held a part of its latest turn
    held_turns = 0  # that the peer has answered
    first_held: PacketSummary | None = None
    turn_wait_ns = 0  # before its turns

    socket: TcpDetail | None = None
    socket_at_first: TcpDetail | None = None  # if the connection is older than the trace
    sampled_ns = 0

    def __init__(self) -> None:
        self.spent: dict[Spent, int] = {}
        self.losses, self.replies = Losses(), Exchanges()

    def copy(self) -> Transfer:
        other = copy(self)
        other.spent, other.losses, other.replies = dict(self.spent), copy(self.losses), copy(self.replies)
        return other

    @property
    def way_ns(self) -> int:
        """From where it is seen to its sender and back."""
        return 0 if self.is_local else self.far_ns or 0

    @property
    def in_flight(self) -> int:
        return 0 if self.next is None or self.acknowledged is None else ahead(self.next, self.acknowledged)

    @property
    def is_small_turn(self) -> bool:
        """Of its latest turn, also beside its earlier ones."""
        earlier, turns = self.bytes - self.turn_bytes, self.turns + self.unprompted - 1
        return self.turn_bytes < _SMALL_TURN and (not turns or 3 * self.turn_bytes * turns < 2 * earlier)

    @property
    def is_reacting(self) -> bool:
        """Its latest turn answers the peer, and asks nothing."""
        return self.was_prompt and self.is_small_turn

    def awaits(self, peer: Transfer) -> bool:
        """Whether it had the last word, and that may be a request."""
        has_last_word = self.last is not None and (not peer.last or peer.last.time_ns < self.last.time_ns)
        return has_last_word and not self.is_reacting and not self.unprompted

    def misses(self, segment: PacketSummary) -> bool:
        """Whether a gap before that segment is of data that has not come, and not of counted data."""
        return not segment.run and not self.is_local

    def add_new(self, segment: PacketSummary, seq: int, size: int) -> int:
        """For data that goes beyond all before it. Returns by how much."""
        end = (seq + size) % SEQUENCE_SPACE
        advance = size if self.next is None else ahead(end, self.next)
        if advance > size and self.misses(segment) and self.next is not None:
            self.holes = (*self.holes[-_MAX_HOLES:], (self.next, seq, segment))
        elif not self.timed:
            self.timed = end, segment.arrived_ns
        self.next, self.last_ack, self.is_blocked = end, None, False
        return advance

    def add_old(self, segment: PacketSummary, seq: int, size: int) -> bool:
        """Whether it was sent again, and not merely overtaken."""
        losses, self.timed = self.losses, None  # an ACK may now be for either
        for hole in self.holes:
            start, end, successor = hole
            if ahead(seq, start) >= 0 and ahead(end, seq) > 0:
                rest = ((start, seq, successor), ((seq + size) % SEQUENCE_SPACE, end, successor))
                kept = (*(each for each in self.holes if each is not hole), *rest)
                self.holes = tuple(each for each in kept[-_MAX_HOLES:] if ahead(each[1], each[0]) > 0)
                size = min(size, ahead(end, seq))
                if not was_sent_after(segment, successor):
                    losses.late, losses.first_late = losses.late + size, losses.first_late or segment
                    return False
                losses.missing, losses.first_missing = losses.missing + size, losses.first_missing or segment
                break
        else:
            losses.resent, losses.first_resent = losses.resent + size, losses.first_resent or segment
        losses.last_ns = segment.time_ns
        is_outstanding = self.acknowledged is None or ahead(seq + size, self.acknowledged) > 0
        losses.acknowledged += 0 if is_outstanding or segment.is_local else size
        if self.recovery_end is None and is_outstanding:
            self.recovery_end, losses.episodes = self.next, losses.episodes + 1
        return True

    def add_ack(self, ack: PacketSummary, number: int, peer: Transfer) -> None:
        self.acknowledged = number
        if self.holes:
            self.holes = tuple(each for each in self.holes if ahead(each[1], number) > 0)
        if self.timed and ahead(number, self.timed[0]) >= 0:
            took_ns, self.timed = max(ack.time_ns - self.timed[1], 0), None
            peer.far_ns = took_ns if peer.far_ns is None else min(took_ns, peer.far_ns)
        if self.losses.resent:
            self.losses.needless += tcp_duplicate_sack(ack.headers)
        if not self.last_ack and self.next is not None and ahead(number, self.next) >= 0:
            self.last_ack = ack

    def add_window(self, unscaled: int, time_ns: int) -> None:
        self.window = window = None if unscaled and self.scale is None else unscaled << (self.scale or 0)
        if window and window > self.largest_window:
            self.largest_window = window
            if window > _GROWTH * self.grown_window:
                self.grown_window, self.window_grew_ns = window, time_ns
        is_full = window is not None and window < max(min(self.mss, self.largest_window // 2), 1)
        self.is_blocked = is_full and self.last_ack is not None

    def add_sample(self, socket: TcpDetail, time_ns: int, peer: Transfer) -> None:
        if not self.socket and not self.has_syn:
            self.socket_at_first = socket
        self.socket, self.sampled_ns, self.mss = socket, time_ns, socket.mss or self.mss
        self.scale, peer.scale = socket.send_scale & 15, socket.receive_scale & 15
