"""Tells a packet that was captured twice, on its way through a host or a switch, from one sent twice."""

from __future__ import annotations

from pktrace.capture.links import Frame
from pktrace.model import Flow, Headers
from pktrace.packets.headers import ahead, sequence_size, tcp_header_size
from pktrace.packets.tables import Recent

_QUEUED_NS = 900_000_000  # from one interface to the next; less than a client waits before it asks again
# At the same place, as a mirror port shows it. Without an IP id, a sender's next packet may look the same.
_MIRRORED_NS, _MIRRORED_WITHOUT_ID_NS = 10_000_000, 50_000
_COMPARED = 48  # bytes from the transport header on
_CHECKSUM_AT = {"tcp": 16, "udp": 6}  # a card may fill it in between


class Copies:
    def __init__(self) -> None:
        self._packets: Recent[object, tuple[int, int, list[object]]] = Recent(16384)  # time, TTL, places
        # Of each flow's data: the door, the latest time and segment there, and the sequence's end.
        self._streams: Recent[Flow, tuple[object, int, Headers, int]] = Recent(16384)

    def is_copy(self, time_ns: int, frame: Frame, headers: Headers) -> bool:
        door = frame.interface, frame.is_outgoing
        # The older cooked form does not tell a bridge from its port.
        is_blurred = frame.interface is None and frame.is_outgoing is not None and not frame.has_link
        if self._is_a_piece(time_ns, door, headers, is_blurred):
            return True
        return self._is_the_same(time_ns, door, headers, is_blurred)

    def _is_a_piece(self, time_ns: int, door: object, headers: Headers, is_blurred: bool) -> bool:
        """Offloads cut and join segments between two interfaces, so data counts only where it came first."""
        if headers.tcp_seq is None or not headers.payload_length:
            return False
        end = headers.tcp_seq + sequence_size(headers)
        first_door, last_ns, last, last_end = self._streams.get(headers.flow, (door, time_ns, headers, end))
        is_old = ahead(end, last_end) <= 0
        if is_old and door != first_door and time_ns - last_ns < _QUEUED_NS:
            return True
        is_within_it = (
            headers.payload_length < last.payload_length and ahead(headers.tcp_seq, last.tcp_seq or 0) >= 0
        )
        if is_old and is_blurred and is_within_it and time_ns - last_ns < _MIRRORED_NS:
            return True
        self._streams.keep(headers.flow, (door, time_ns, headers, last_end if is_old else end))
        return False

    def _is_the_same(self, time_ns: int, door: object, headers: Headers, is_blurred: bool) -> bool:
        key = headers.flow, headers.ip_id, headers.fragment_at, headers.payload_length, _content(headers)
        ttl = headers.ttl or 0
        place = door, headers.frame[:12], headers.vlan, ttl
        if known := self._packets.get(key):
            first_ns, first_ttl, places = known
            if place in places:
                limit_ns = _MIRRORED_NS if headers.ip_id or is_blurred else _MIRRORED_WITHOUT_ID_NS
                if abs(time_ns - first_ns) <= limit_ns:
                    return True
            elif abs(time_ns - first_ns) < _QUEUED_NS and ttl <= first_ttl:  # a traceroute's TTL rises
                places.append(place)
                del places[1:-8]
                return True
        self._packets.keep(key, (time_ns, ttl, [place]))
        return False


def _content(headers: Headers) -> bytes:
    """Without the padding that a short frame has at some places, and without the checksum."""
    frame, at = headers.frame, headers.transport_at
    if not at:
        return frame[14 + 4 * (headers.vlan is not None) :][:28]
    size = headers.payload_length
    if headers.tcp_seq is not None:
        size += tcp_header_size(headers)
    elif headers.message or headers.flow.sport is not None:
        size += 8
    content = frame[at : at + min(size, _COMPARED)]
    checksum_at = _CHECKSUM_AT.get(headers.flow.proto)
    return content[:checksum_at] + content[checksum_at + 2 :] if checksum_at else content
