"""Ties between packets that only their headers show: retransmissions, stragglers, and fragments."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from pktrace.model import Event, Family, Flow, Headers, Link, Packet, Summary, Tick
from pktrace.packets.headers import SEQUENCE_SPACE, ahead, sequence_size
from pktrace.packets.tables import Recent
from pktrace.subsystems.ip.fragments import MADE_WHOLE
from pktrace.subsystems.transport.tcp import found_its_connection_ended
from pktrace.wire import FIN, SYN

_REMEMBERED = 256  # segments of each flow
_BEFORE_THE_FIN = 1 << 16  # bytes. A new connection on the same ports hardly begins so near.


class _Sent:
    __slots__ = ("highest", "segments")

    def __init__(self, start: int) -> None:
        self.highest = start
        self.segments: deque[tuple[int, int, int]] = deque(maxlen=_REMEMBERED)  # start, size, id


class Retransmissions:
    def __init__(self) -> None:
        self._flows: Recent[tuple[Flow, str | None], _Sent] = Recent(1024)

    def first_attempt(self, number: int, headers: Headers, netns: str | None) -> int | None:
        """Remembers a TCP segment. Returns the earliest packet that carried its first byte before."""
        start, size = headers.tcp_seq, sequence_size(headers)
        if start is None or not size:
            return None
        key = (headers.flow, netns)
        sent = self._flows.get(key) or self._flows.keep(key, _Sent(start))
        earlier = None
        if (start - sent.highest) % SEQUENCE_SPACE >= SEQUENCE_SPACE // 2:
            carriers = (
                other for at, length, other in sent.segments if (start - at) % SEQUENCE_SPACE < length
            )
            earlier = min(carriers, default=None)
        has_news = 0 < (start + size - sent.highest) % SEQUENCE_SPACE < SEQUENCE_SPACE // 2
        if has_news:
            sent.highest = (start + size) % SEQUENCE_SPACE
        if has_news or earlier is None or earlier > number:
            sent.segments.append((start, size, number))
        return earlier if earlier is not None and earlier < number else None


class Stragglers:
    """A FIN that is sent twice, or the second ACK that it gets, may come when the socket has gone."""

    def __init__(self) -> None:
        # The number after a FIN that arrived, by the hash of its flow and place. A drop waits for the host's
        # answers, so all that the ring holds may overtake it.
        self._ends: Recent[int, int] = Recent(1 << 15)

    def review(self, packet: Packet) -> None:
        """Marks a segment as routine if its connection had received all of it, and has ended."""
        headers, verdict = packet.last_headers, packet.verdict
        if not headers or headers.tcp_seq is None:
            return
        has_fin = bool(headers.tcp_flags & FIN)
        if not has_fin and verdict.kind != "dropped":
            return
        key, end = hash((headers.flow, verdict.netns)), headers.tcp_seq + headers.payload_length + has_fin
        if verdict.kind in ("delivered", "merged") and verdict.socket and verdict.socket.proto == "tcp":
            self._ends.keep(key, end)
        elif found_its_connection_ended(verdict) and key in self._ends and not headers.tcp_flags & SYN:
            had_arrived = 0 <= ahead(self._ends[key], end) < _BEFORE_THE_FIN
            packet.verdict = verdict._replace(routine=True) if had_arrived else verdict


class Datagrams:
    """The stage that ties fragments to the packet that they became, which ends later or in another family."""

    def __init__(self) -> None:
        self._held: list[Family] = []
        self._wholes: Recent[object, int] = Recent(1024)

    def feed(self, event: Event) -> Sequence[Event]:
        if not isinstance(event, Family):
            return [*self._release(), event] if isinstance(event, (Tick, Summary)) else [event]
        has_fragments = False
        for packet in event.packets:
            has_fragments = has_fragments or packet.verdict.cause == "reassembled"
            if packet.last_headers is not packet.headers or event.waiting:  # the whole has new headers
                for leg in packet.legs:
                    if MADE_WHOLE.any_of(leg.functions):
                        self._wholes.keep(_datagram_of(packet.headers, leg.netns), packet.id)
        if has_fragments and not event.waiting:
            self._held.append(event)
            return ()
        return (event,)

    def _release(self) -> list[Family]:
        held, self._held = self._held, []
        for packet in (packet for family in held for packet in family.packets):
            whole = self._wholes.get(_datagram_of(packet.last_headers, packet.verdict.netns))
            if packet.verdict.cause == "reassembled" and whole and whole != packet.id:
                packet.links += (Link("merged-into", whole),)
        return held


def _datagram_of(headers: Headers | None, netns: str | None) -> object:
    """What the fragments of one datagram have in common where they are put together."""
    return headers and (netns, headers.flow.src, headers.flow.dst, headers.ip_id)
