"""Finds a filter's headers in a recorded frame, as locate.py's code does in the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from pktrace.filter import protocols
from pktrace.filter.protocols import OUTER_ETHER, PROTOCOLS
from pktrace.filter.tree import Header


class Missing(Enum):
    ABSENT = auto()
    IN_ANOTHER_FRAGMENT = auto()
    TOO_DEEP = auto()  # behind more tags or extension headers than are stepped over


class NotCaptured(Exception):
    def __init__(self, end: int) -> None:
        self.end = end


class Frame:
    """The first bytes of a frame of `length` bytes."""

    def __init__(self, data: bytes, length: int) -> None:
        self.data, self.length = data, length

    def number(self, offset: int, size: int) -> int:
        if offset + size > len(self.data):
            raise NotCaptured(offset + size)
        return int.from_bytes(self.data[offset : offset + size], "big")

    def find(self, headers: Sequence[Header], index: int) -> int | Missing:
        """Where header `index` starts."""
        if index == OUTER_ETHER:
            return 0
        for parent in headers[index].parents:
            start = self.find(headers, parent)
            if start is Missing.TOO_DEEP:
                return start
            if isinstance(start, int):
                return self._step(headers[parent].layer, start, headers[index])
        return Missing.ABSENT

    def _step(self, parent: str, start: int, header: Header) -> int | Missing:
        protocol, wanted = PROTOCOLS[parent], protocols.numbers(parent, header.layer)
        if protocols.is_extension(parent):
            return self._past_extensions(protocols.numbers("IPv6", parent)[0], start, wanted[0], inside=True)
        number = self.number(start + protocol.next_at, protocol.next_size)
        options = sum(bits.of(self.number(start + bits.offset, 1)) for bits in protocol.size_bits)
        end = start + protocol.size + options
        if protocol.next_kind == protocols.ETHER_TYPE:
            return self._past_tags(number, end, wanted[0])
        if parent == "IPv6":
            return self._past_extensions(number, end, wanted[0], inside=False)
        if header.layer == "DNS":
            on_its_port = header.any_port or number in wanted or self.number(start, 2) in wanted
            return end if on_its_port and end + protocols.DNS_HEADER_SIZE <= self.length else Missing.ABSENT
        if wanted and number not in wanted and not header.any_port:
            return Missing.ABSENT
        return Missing.IN_ANOTHER_FRAGMENT if parent == "IP" and self.number(start + 6, 2) & 0x1FFF else end

    def _past_tags(self, number: int, offset: int, wanted: int) -> int | Missing:
        steps = 0
        while number != wanted:
            if number not in protocols.VLAN_TYPES:
                return Missing.ABSENT
            if steps == protocols.MAX_VLAN_TAGS:
                return Missing.TOO_DEEP
            number, offset, steps = self.number(offset + 2, 2), offset + protocols.VLAN_TAG_SIZE, steps + 1
        return offset

    def _past_extensions(self, number: int, offset: int, wanted: int, *, inside: bool) -> int | Missing:
        """With `inside`, the header at `offset` is the parent, and so not the one wanted."""
        steps = -1 if inside else 0
        while number != wanted or steps < 0:
            if number not in protocols.EXTENSION_HEADERS:
                return Missing.ABSENT
            if steps == protocols.MAX_EXTENSION_HEADERS:
                return Missing.TOO_DEEP
            following, length = self.number(offset, 1), self.number(offset + 1, 1)
            fragment = self.number(offset + 2, 2) >> 3
            if number == protocols.FRAGMENT_HEADER and fragment:
                return Missing.IN_ANOTHER_FRAGMENT if following == wanted else Missing.ABSENT
            unit = {protocols.FRAGMENT_HEADER: 0, protocols.AUTHENTICATION_HEADER: 4}.get(number, 8)
            number, offset, steps = following, offset + 8 + unit * length, steps + 1
        return offset
