"""Ties between packets that only their headers show: retransmissions, and fragments of one datagram."""

from __future__ import annotations

from collections import deque

from pktrace.analysis.tables import Recent
from pktrace.model import Flow, Headers

_SEQUENCE = 1 << 32
_REMEMBERED = 256  # segments of each flow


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
        start, size = headers.tcp_seq, headers.payload_length + ("S" in headers.info) + ("F" in headers.info)
        if start is None or not size:
            return None
        key = (headers.flow, netns)
        sent = self._flows.get(key) or self._flows.keep(key, _Sent(start))
        earlier = None
        if (start - sent.highest) % _SEQUENCE >= _SEQUENCE // 2:
            carriers = (other for at, length, other in sent.segments if (start - at) % _SEQUENCE < length)
            earlier = min(carriers, default=None)
        has_news = 0 < (start + size - sent.highest) % _SEQUENCE < _SEQUENCE // 2
        if has_news:
            sent.highest = (start + size) % _SEQUENCE
        if has_news or earlier is None or earlier > number:
            sent.segments.append((start, size, number))
        return earlier if earlier is not None and earlier < number else None


def datagram_of(headers: Headers | None, netns: str | None) -> object:
    """What the fragments of one datagram have in common where they are put together."""
    return headers and (netns, headers.flow.src, headers.flow.dst, headers.ip_id)
