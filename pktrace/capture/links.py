"""Each link type's packets as Ethernet frames, which is what the analysis reads."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.capture.files import Captured

_ETHERNET, _SLL, _SLL2 = 1, 113, 276
# With the size of what comes before the IP header: BSD's loopback, and raw IP under its several numbers.
_BEFORE_IP = {0: 4, 108: 4, 12: 0, 14: 0, 101: 0, 228: 0, 229: 0}
_OUTGOING, _OTHER_HOST = 4, 3
_NO_ADDRESS = bytes(6)
_ENOUGH = 1024  # for any headers, and for DHCP's options


class Frame(NamedTuple):
    data: bytes
    length: int
    has_link: bool
    is_outgoing: bool | None  # of the capturing host
    interface: object  # its name or its number


def frame_of(record: Captured) -> Frame | None:
    """None for a link type that is not known."""
    data, kind = record.data[:_ENOUGH], record.link_type
    interface: object = record.interface
    if kind == _ETHERNET:
        return Frame(data, record.length, True, record.is_outgoing, interface)
    if kind == _SLL:
        size, way, source, protocol = 16, data[1:2], data[6:12], data[14:16]
    elif kind == _SLL2:
        size, way, source, protocol, interface = 20, data[10:11], data[12:18], data[:2], data[4:8]
    elif kind in _BEFORE_IP:
        size, way, source = _BEFORE_IP[kind], b"", _NO_ADDRESS
        protocol = b"\x86\xdd" if b"\x60" <= data[size : size + 1] < b"\x70" else b"\x08\x00"
    else:
        return None
    is_outgoing = way[0] == _OUTGOING if way and way[0] != _OTHER_HOST else record.is_outgoing
    frame = _NO_ADDRESS + source + protocol + data[size:]
    return Frame(frame, max(record.length - size + 14, len(frame)), False, is_outgoing, interface)
