"""A packet's log as the kernel sent it, in one part or several."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.typed import Malformed

END_LOST = -1  # beside the kernel's endings: the record of the end was lost
_NEVER = 1 << 63  # the time of a log without hops
_LATEST_NS = 1 << 62
_unpack_head, _HEAD_SIZE, _HOP_SIZE = abi.PACKET_EVENT.unpack, abi.PACKET_EVENT.size, abi.HOP.size


def checked_time(time_ns: int) -> int:
    if not 0 <= time_ns < _LATEST_NS:
        raise Malformed("a time is out of range")
    return time_ns


class Extras(NamedTuple):
    """What arrives apart from a packet's log, by the number of the hop."""

    returns: dict[int, abi.ReturnEvent]
    details: dict[int, dict[int, bytes]]  # then by the kind of detail


class Log:
    __slots__ = (
        *("children", "ending", "extras", "first_hop", "flags", "headers", "id", "notes", "offsets"),
        *("parent", "parent_hop", "relation", "root", "steps", "time"),
    )
    id: int
    root: int
    parent: int
    parent_hop: int
    ending: int
    relation: int
    flags: int
    first_hop: int
    children: int

    def __init__(self, data: bytes, at: int, size: int) -> None:
        try:  # not through a PacketEvent, which would double the cost
            (
                _, self.ending, self.relation, self.flags, hops, notes_size, headers_size, self.first_hop,
                self.children, self.parent_hop, self.id, self.root, self.parent, time,
            ) = _unpack_head(data, at)  # fmt: skip
        except struct.error:
            raise Malformed("a PacketEvent is cut short") from None
        self.time: int = time if time < _NEVER else 0
        hops_at, end = at + _HEAD_SIZE, at + size
        notes_at = hops_at + _HOP_SIZE * hops
        headers_at = notes_at + notes_size
        if headers_at + headers_size != end:
            raise Malformed("a packet's parts do not add up to its size")
        words = array("I", data[hops_at:notes_at])
        self.steps: bytes = words[::2].tobytes()  # each hop's function and length
        self.offsets: Sequence[int] = words[1::2]
        self.notes, self.headers = data[notes_at:headers_at], data[headers_at:end]
        self.extras: Extras | None = None

    @property
    def is_complete(self) -> bool:
        return not (self.flags & abi.PACKET_INCOMPLETE or self.first_hop)

    def is_ordinary(self) -> bool:
        """It matched, is whole, is nobody's child, and came in one piece."""
        return self.flags == abi.PACKET_MATCHED and not (self.first_hop or self.parent or self.extras)

    def prepend(self, earlier: Sequence[Log]) -> None:
        """Puts the earlier parts before this one. Where some are missing, it keeps what joins up."""
        for part in reversed(earlier):
            if part.first_hop + len(part.offsets) != self.first_hop:
                continue
            if part.time:
                shift = self.time - part.time
                self.offsets = [*part.offsets, *(offset + shift for offset in self.offsets)]
                self.time = part.time
            self.first_hop = part.first_hop
            self.steps = part.steps + self.steps
            self.notes = part.notes + self.notes
            self.headers = part.headers + self.headers

    def functions(self) -> array[int]:
        return array("H", self.steps)[::2]

    def lengths(self) -> array[int]:
        return array("H", self.steps)[1::2]


def each_note(notes: bytes, first_hop: int) -> Iterator[tuple[int, int, int]]:
    """The kind, the number of hops before it, and its offset."""
    at = 0
    while at < len(notes):
        note = abi.NOTE.read(notes, at)
        if not note.words:
            raise Malformed("a note has no size")
        yield note.kind, max(note.hops - first_hop, 0), at
        at += 8 * note.words
