"""A packet's log as the kernel sent it, in one part or several."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

from pktrace.stream import layout

_NEVER = 1 << 63  # the time of a log without hops


class Log:
    __slots__ = (
        *("children", "ending", "first_hop", "flags", "headers", "id", "notes", "offsets"),
        *("parent", "parent_hop", "relation", "root", "steps", "time"),
    )

    def __init__(self, data: bytes, at: int, size: int) -> None:
        fields = layout.PACKET.unpack_from(data, at)
        _, self.ending, self.relation, self.flags, hops, notes, headers = fields[:7]
        self.first_hop, self.children, self.parent_hop, self.id, self.root, self.parent, time = fields[7:]
        self.time: int = time if time < _NEVER else 0
        notes_at = at + layout.PACKET.size + 8 * hops
        if notes_at + notes + headers != at + size:
            raise ValueError("a packet's parts do not add up to its size")
        words = array("I", data[at + layout.PACKET.size : notes_at])
        self.steps: bytes = words[::2].tobytes()  # each hop's function and length
        self.offsets: Sequence[int] = words[1::2]
        self.notes: bytes = data[notes_at : notes_at + notes]
        self.headers: bytes = data[notes_at + notes : at + size]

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
    """The kind, the number of hops before it, and the offset of its content."""
    at = 0
    while at < len(notes):
        kind, words, hops = layout.NOTE.unpack_from(notes, at)
        if not words:
            raise ValueError("a note has no size")
        yield kind, max(hops - first_hop, 0), at + layout.NOTE.size
        at += 8 * words
