"""Recognises a packet on another host by the header fields that a network leaves alone."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.model import Flow, Headers
from pktrace.packets.headers import SEQUENCE_SPACE, ahead, tcp_timestamp

_BLOCK_BITS = 16
_MAX_SEGMENT = 1 << 19  # BIG TCP's limit
_TRANSPORTS = ("tcp", "icmp", "icmpv6", "esp")


class Fingerprint(NamedTuple):
    """A TCP packet covers `size` sequence numbers from `start`, since offloads cut and join segments."""

    keys: tuple[object, ...]  # the same packet elsewhere shares one of these
    flow: Flow
    ip_id: int | None
    ttl: int
    start: int = 0
    size: int = 1

    def overlap(self, other: Fingerprint) -> int:
        """How much of one packet the other is, given a shared key."""
        mine, theirs = self.flow, other.flow
        # NAT between the hosts rewrites one end, and leaves the other.
        if mine[1:3] != theirs[1:3] and mine[3:5] != theirs[3:5]:
            return 0
        lead = ahead(other.start, self.start)
        if lead == 0 and self.ip_id != other.ip_id:
            return 0  # a retransmission
        return max(min(self.size, lead + other.size) - max(lead, 0), 0)


def _transport_header(headers: Headers) -> bytes:
    """Empty for a later fragment, and for a protocol that numbers nothing."""
    has_one = headers.flow.proto in _TRANSPORTS and not headers.fragment_at
    return headers.frame[headers.transport_at :] if has_one else b""


def fingerprint(headers: Headers) -> Fingerprint:
    flow, start = headers.flow, headers.tcp_seq
    if start is not None:
        size = min(max(headers.payload_length, 1), _MAX_SEGMENT)
        flags = None if headers.payload_length else headers.tcp_flags  # segmenting moves PSH and FIN
        # The timestamp tells a retransmission from the first attempt where there is no IP id.
        common = (headers.tcp_ack, flags, tcp_timestamp(headers), None if start else flow)
        blocks = range(start >> _BLOCK_BITS, (start + size - 1 >> _BLOCK_BITS) + 1)
        keys = tuple((block % (SEQUENCE_SPACE >> _BLOCK_BITS), *common) for block in blocks)
        return Fingerprint(keys, flow, headers.ip_id, headers.ttl or 0, start, size)
    # An echo's and ESP's sequence number. Without an IP id too little is left to see through NAT.
    serial = _transport_header(headers)[6:8]
    rest = (headers.ip_id, headers.message, headers.fragment_at, headers.payload_length, serial)
    return Fingerprint(
        ((flow.proto if headers.ip_id else flow, *rest),), flow, headers.ip_id, headers.ttl or 0
    )
