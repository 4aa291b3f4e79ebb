"""Where a TCP connection's time went, from its segments in the order of their times.

The end that sent data last is the speaker. Each gap until the next data is given to what held that up.
"""

from __future__ import annotations

from copy import copy

from pktrace.abi import TcpDetail
from pktrace.flows.exchanges import LONG_NS
from pktrace.flows.summary import PacketSummary
from pktrace.flows.transfer import Transfer
from pktrace.model import Progress, Spent
from pktrace.packets.headers import (
    SEQUENCE_SPACE,
    ahead,
    tcp_header_size,
    tcp_mss,
    tcp_window,
    tcp_window_scale,
)
from pktrace.wire import ACK, FIN, RST, SYN

_MS = 1_000_000
_PROMPT_NS = 50 * _MS
_AT_ONCE_NS = 5 * _MS  # and a quarter of the way
_DELAYED_ACK_NS = 30 * _MS  # Linux waits 40 ms at least
_SHORTEST_ROUND_NS = 10 * _MS
_QUEUED_NS = 5 * _MS
_FULL_WINDOW = 0.7
_FIRST_WINDOW = 10  # segments; with fewer on their way, no congestion window holds a sender
_MOMENTS = 64
_NO_DELAY = 1  # in a socket's `nagle`
_NO_RTT = 0xFFFFFFFF


class Account:
    start_ns = until_ns = handshake_ns = 0
    is_shaking_hands = False
    speaker: int | None = None
    moments: tuple[Progress, ...] = ()  # with the times of the packets
    _moment_ns = _MS

    def __init__(self) -> None:
        self.transfers = Transfer(), Transfer()

    def copy(self) -> Account:
        other = copy(self)
        other.transfers = self.transfers[0].copy(), self.transfers[1].copy()
        return other

    @property
    def round_trip_ns(self) -> int | None:
        """The shortest: that of the path while nothing waits on it."""
        one, other = self.transfers
        socket = one.socket or other.socket
        if socket and 0 < socket.min_rtt_us < _NO_RTT:
            return 1000 * socket.min_rtt_us
        if any(each.far_ns is None and not each.is_local for each in self.transfers):
            return None
        return one.way_ns + other.way_ns + (one.transit_ns or 0) + (other.transit_ns or 0)

    def add(self, index: int, segment: PacketSummary) -> None:
        mine, theirs, headers = self.transfers[index], self.transfers[1 - index], segment.headers
        flags, seq, size = headers.tcp_flags, headers.tcp_seq or 0, headers.payload_length
        time_ns, transit_ns = segment.time_ns, segment.arrived_ns - segment.time_ns
        if not self.start_ns:
            self.start_ns = self.until_ns = time_ns
        if segment.sending and segment.sending.socket:
            mine.add_sample(segment.sending.socket, time_ns, theirs)
        if flags & RST:
            return
        mine.is_local |= segment.is_local
        if not segment.is_lost and (mine.transit_ns is None or transit_ns < mine.transit_ns):
            mine.transit_ns = transit_ns
        if flags & SYN or self.is_shaking_hands:
            self._shake_hands(mine, theirs, segment)
        if flags & ACK and not segment.is_lost:
            self._acknowledge(theirs, mine, segment)
        if flags & SYN or not (size or flags & FIN):
            return
        size += flags & FIN
        if mine.next is None or ahead(seq + size, mine.next) > 0:
            self._add_new(index, segment, seq, size)
        elif segment.run or (size == 1 and not mine.in_flight):  # a keepalive may have a byte
            return
        elif mine.add_old(segment, seq, size) and mine.recovery_end is not None:
            self._spend(mine, Spent.LOSS_RECOVERY, time_ns)
        if time_ns - (self.moments[-1].time_ns if self.moments else self.start_ns) >= self._moment_ns:
            self._keep_moment(time_ns)

    def close(self, time_ns: int) -> None:
        """Gives away the time since the last data. Nothing can be added after that."""
        if self.is_shaking_hands:
            self.handshake_ns += max(time_ns - self.until_ns, 0)
        elif self.speaker is None:
            self._spend(self.transfers[0], Spent.NOT_SENDING, time_ns)
        else:
            speaker, listener = self.transfers[self.speaker], self.transfers[1 - self.speaker]
            if not self._was_held_up(speaker, time_ns):
                acknowledged_ns = speaker.last_ack.arrived_ns if speaker.last_ack else time_ns
                self._spend(speaker, Spent.NETWORK, min(acknowledged_ns, time_ns))
                self._wait_for_turn(listener, time_ns, speaker.awaits(listener))
            self._end_round(speaker)
        if self.moments:
            self._keep_moment(time_ns)

    def _spend(self, transfer: Transfer, kind: Spent, until_ns: int) -> None:
        if until_ns > self.until_ns:
            transfer.spent[kind] = transfer.spent.get(kind, 0) + until_ns - self.until_ns
            self.until_ns = until_ns

    def _wait_for_turn(self, transfer: Transfer, until_ns: int, is_awaited: bool) -> None:
        if not is_awaited:
            self._spend(transfer, Spent.NOT_SENDING, until_ns)
        elif until_ns > self.until_ns:
            transfer.turn_wait_ns += until_ns - self.until_ns
            self.until_ns = until_ns

    def _shake_hands(self, mine: Transfer, theirs: Transfer, segment: PacketSummary) -> None:
        headers = segment.headers
        if self.speaker is not None:
            return
        if segment.time_ns > self.until_ns:
            self.handshake_ns += segment.time_ns - self.until_ns
            self.until_ns = segment.time_ns
        self.is_shaking_hands = bool(headers.tcp_flags & SYN)
        if not self.is_shaking_hands:
            # A segment has less room than the MSS, by the options that all of them carry.
            for each in (mine, theirs):
                each.mss = each.socket.mss if each.socket else each.mss + 20 - tcp_header_size(headers)
                each.mss = max(each.mss, 1)
            return
        mine.next = ((headers.tcp_seq or 0) + 1) % SEQUENCE_SPACE
        mine.timed = None if mine.has_syn else (mine.next, segment.arrived_ns)
        mine.has_syn, mine.offered_scale = True, tcp_window_scale(headers)
        if mss := tcp_mss(headers):
            mine.mss = theirs.mss = min(mss, theirs.mss) if theirs.has_syn else mss
        if theirs.has_syn:
            is_scaled = mine.offered_scale is not None and theirs.offered_scale is not None
            mine.scale, theirs.scale = (theirs.offered_scale, mine.offered_scale) if is_scaled else (0, 0)

    def _acknowledge(self, sender: Transfer, receiver: Transfer, ack: PacketSummary) -> None:
        number, was_blocked = ack.headers.tcp_ack or 0, sender.is_blocked
        if sender.acknowledged is not None and ahead(number, sender.acknowledged) < 0:
            return
        sender.add_ack(ack, number, receiver)
        if not ack.headers.tcp_flags & SYN:
            sender.add_window(tcp_window(ack.headers), ack.time_ns)
        if sender.recovery_end is not None and ahead(number, sender.recovery_end) >= 0:
            self._spend(sender, Spent.LOSS_RECOVERY, ack.time_ns)
            sender.recovery_end = None
        if was_blocked and not sender.is_blocked:
            self._spend(sender, Spent.NOT_READING, ack.time_ns)
            sender.last_ack = ack

    def _add_new(self, index: int, segment: PacketSummary, seq: int, size: int) -> None:
        mine, theirs = self.transfers[index], self.transfers[1 - index]
        is_beyond_a_hole = mine.next is not None and ahead(seq, mine.next) > 0 and mine.misses(segment)
        if is_beyond_a_hole and (self.speaker == index or not segment.headers.payload_length):
            self._spend(mine, Spent.LOSS_RECOVERY, segment.time_ns)
        counted = max(ahead(seq, mine.next), 0) if segment.run and mine.next is not None else 0
        mine.round_bytes += counted  # they were sent within the gap before it
        if self.speaker == index:
            self._go_on(mine, theirs, segment)
        else:
            self._take_turn(mine, theirs, segment)
            self.speaker = index
        advance = mine.add_new(segment, seq, size) - (segment.headers.tcp_flags & FIN)
        if advance and segment.headers.payload_length:
            if not mine.last or (theirs.last and theirs.last.time_ns >= mine.last.time_ns):
                mine.turns, mine.turn_bytes = mine.turns + 1, 0
            mine.first, mine.last = mine.first or segment, segment
        mine.bytes += advance
        mine.turn_bytes += advance
        mine.round_bytes += advance - counted
        mine.segments += -(-advance // mine.mss)

    def _was_held_up(self, speaker: Transfer, time_ns: int) -> bool:
        """By what the ACKs have shown."""
        if speaker.recovery_end is not None or speaker.is_blocked:
            self._spend(speaker, Spent.NOT_READING if speaker.is_blocked else Spent.LOSS_RECOVERY, time_ns)
            return True
        return False

    def _take_turn(self, mine: Transfer, theirs: Transfer, segment: PacketSummary) -> None:
        time_ns, last = segment.time_ns, theirs.last
        if last and not self._was_held_up(theirs, time_ns):
            self._spend(
                theirs, Spent.QUEUE if _was_queued(last) else Spent.NETWORK, min(last.arrived_ns, time_ns)
            )
            self._spend(theirs, Spent.NETWORK, min(last.arrived_ns + mine.way_ns, time_ns))
            if last.verdict.socket:
                read_ns = time_ns if last.verdict.unread else min(last.end_ns, time_ns)
                self._spend(theirs, Spent.NOT_READING, read_ns)
        self._end_round(theirs)
        waited_ns = time_ns - self.until_ns
        self._wait_for_turn(mine, time_ns, bool(segment.headers.payload_length) or theirs.awaits(mine))
        if not segment.headers.payload_length:
            return
        if last and (not mine.last or mine.last.time_ns <= last.time_ns):
            ack = theirs.last_ack
            acknowledged_ns = ack.time_ns if ack and ack is not segment else 0
            mine.replies.add(
                last, segment, last.end_ns if last.verdict.socket else acknowledged_ns, theirs.is_reacting
            )
            theirs.held_turns += theirs.is_held
        mine.is_held, mine.was_prompt = False, bool(last) and waited_ns < _PROMPT_NS

    def _go_on(self, mine: Transfer, theirs: Transfer, segment: PacketSummary) -> None:
        time_ns, ack, last = segment.time_ns, mine.last_ack, mine.last
        if self._was_held_up(mine, time_ns):
            return
        # When the first segment could be seen here that was sent after that ACK had come.
        free_ns = ack.arrived_ns + mine.way_ns if ack and not segment.run else time_ns
        if ack and last and not segment.run and _was_held_by_nagle(mine, theirs, last, ack, segment):
            self._spend(mine, Spent.NAGLE, time_ns)
            mine.is_held, mine.first_held = True, mine.first_held or segment
        elif time_ns - free_ns > _AT_ONCE_NS + mine.way_ns // 4:
            if last:  # the wait for a delayed ACK held nothing up
                self._send_until(mine, min(free_ns, last.time_ns + (self.round_trip_ns or 0)), last)
            self._end_round(mine)
            self._spend(mine, Spent.NOT_SENDING, time_ns)
            if time_ns - free_ns >= LONG_NS and segment.headers.payload_length:
                mine.unprompted, mine.turn_bytes, mine.was_prompt = mine.unprompted + 1, 0, False
        else:
            self._send_until(mine, time_ns, last)

    def _send_until(self, mine: Transfer, time_ns: int, last: PacketSummary | None) -> None:
        if (gap_ns := time_ns - self.until_ns) <= 0:
            return
        self.until_ns = time_ns
        mine.round_ns += gap_ns
        if last and _was_queued(last):
            mine.round_queued_ns += gap_ns
        if mine.round_ns >= _SHORTEST_ROUND_NS and mine.round_ns >= (self.round_trip_ns or 0):
            self._end_round(mine)

    def _end_round(self, mine: Transfer) -> None:
        if mine.round_ns:
            kind = _limit_of_round(mine, self.round_trip_ns or 0)
            mine.spent[kind] = mine.spent.get(kind, 0) + mine.round_ns
        mine.round_ns = mine.round_bytes = mine.round_queued_ns = 0

    def _keep_moment(self, time_ns: int) -> None:
        if len(self.moments) >= _MOMENTS:
            self.moments = self.moments[1::2]
            self._moment_ns = max(2 * self._moment_ns, 2 * (time_ns - self.start_ns) // _MOMENTS)
        one, other = self.transfers
        again = (each.losses.resent + each.losses.missing for each in self.transfers)
        self.moments = (
            *self.moments,
            Progress(time_ns, (one.bytes, other.bytes), (next(again), next(again))),
        )


def _was_queued(segment: PacketSummary) -> bool:
    return segment.arrived_ns - segment.time_ns >= _QUEUED_NS


def _limit_of_round(mine: Transfer, round_trip_ns: int) -> Spent:
    """By the rate, which is the same wherever on the path it is seen."""
    in_flight = mine.round_bytes * min(round_trip_ns, mine.round_ns) // mine.round_ns
    if mine.window and 2 * in_flight >= mine.mss and in_flight + mine.mss >= _FULL_WINDOW * mine.window:
        return Spent.NOT_READING if 3 * mine.window < mine.largest_window else Spent.RECEIVE_WINDOW
    if mine.socket and _fills_its_buffer(mine.socket, in_flight):
        return Spent.SEND_BUFFER
    if 2 * mine.round_queued_ns > mine.round_ns:
        return Spent.QUEUE
    if mine.round_bytes < mine.mss:
        return Spent.NOT_SENDING if mine.round_ns > 2 * round_trip_ns else Spent.NETWORK
    return Spent.SENDER_OR_PATH


def _fills_its_buffer(socket: TcpDetail, in_flight: int) -> bool:
    """The kernel counts only a part of that time. It wakes a writer when a third of the buffer is free."""
    was_full = bool(socket.buffer_limited) or 3 * socket.queued >= 2 * socket.send_buffer
    has_room_on_the_path = in_flight < _FULL_WINDOW * socket.congestion_window * socket.mss
    return was_full and 3 * in_flight >= socket.send_buffer and has_room_on_the_path


def _was_held_by_nagle(
    mine: Transfer, theirs: Transfer, last: PacketSummary, ack: PacketSummary, segment: PacketSummary
) -> bool:
    """A short segment left just when the short one before it was acknowledged."""
    size = segment.headers.payload_length
    if not size % mine.mss or not last.headers.payload_length % mine.mss:
        return False
    if mine.socket and mine.socket.nagle & _NO_DELAY:
        return False
    if mine.is_local and mine.turn_bytes < _FIRST_WINDOW * mine.mss:
        is_released_by_it = ack.arrived_ns <= segment.time_ns <= ack.end_ns
        if is_released_by_it and ack.arrived_ns - last.time_ns >= _AT_ONCE_NS:
            return True
    was_delayed = ack.time_ns - last.arrived_ns - theirs.way_ns >= _DELAYED_ACK_NS
    late_ns = segment.time_ns - ack.arrived_ns - mine.way_ns
    return was_delayed and size < mine.mss and abs(late_ns) <= _AT_ONCE_NS + mine.way_ns // 4
