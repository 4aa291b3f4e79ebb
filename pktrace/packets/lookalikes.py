"""A short cut for the segments of ever-new connections, to which repeats.py does not apply.

Such a log is like an earlier one but for its socket, its processes and its headers. It has the earlier
one's story and verdict, and only those parts are read.
"""

from __future__ import annotations

from struct import Struct
from typing import NamedTuple

from pktrace import abi
from pktrace.model import Headers, Process, Verdict
from pktrace.packets.headers import decode, is_same_packet
from pktrace.packets.judge import Judge
from pktrace.packets.logs import Log, each_note
from pktrace.packets.story import SharedVerdict, Story, process_in, socket_in
from pktrace.packets.tables import Recent

# The notes that may differ, in the order in which `_Layout.particulars` gives them.
_VARYING = (abi.NOTE_SENDER, abi.NOTE_SOCKET, abi.NOTE_READER)


class _Layout(NamedTuple):
    """Of the logs that have one path, and notes and headers of one size."""

    steady: Struct  # all of the notes that copies of a story share
    particulars: tuple[slice | None, ...]
    sights: Struct  # of each: the start of its note, its length, the rest of the note, and the frame
    known: Recent[object, tuple[Story, SharedVerdict]]


class Lookalike(NamedTuple):
    story: Story  # the earlier packet's
    headers: Headers
    verdict: Verdict
    sender: Process | None


def _key(log: Log) -> object:
    """Of each hop only the function, and not the length."""
    return log.steps[::4], log.steps[1::4], len(log.notes), len(log.headers), log.ending


def _only_headers(layout: _Layout, log: Log) -> tuple[Headers, object] | None:
    """With what is steady in their notes. A second sight may only have added the link header."""
    fields = layout.sights.unpack(log.headers)
    length, rest, frame = fields[-3:]
    if len(fields) > 4 and not (fields[1] == length and is_same_packet(fields[3], frame)):
        return None
    return decode(frame, length, rest[2] != 0), fields[::2]


class Lookalikes:
    """Only for an ordinary log that is alone in its family."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._layouts: Recent[object, _Layout] = Recent(256)

    def find(self, log: Log) -> Lookalike | None:
        layout = self._layouts and self._layouts.get(_key(log))  # without TCP, the key is not worth making
        if not layout or not (seen := _only_headers(layout, log)):
            return None
        (headers, form), notes = seen, log.notes
        known = layout.known.get((layout.steady.unpack(notes), form, headers.payload_length > 0))
        if not known or headers.tcp_seq is None or headers.fragment_at is not None:
            return None
        (story, shared), (sender_at, socket_at, reader_at) = known, layout.particulars
        if (sender := sender_at and process_in(notes[sender_at])) is None and story.sender:
            return None
        verdict = shared.verdict
        if socket_at:
            reader = reader_at and process_in(notes[reader_at])
            socket = self._judge.owned(socket_in(notes[socket_at]), reader, story.places[-1].netns)
            verdict = self._judge.at(shared, socket) if shared.names_socket else verdict
        return tuple.__new__(Lookalike, (story, headers, verdict, sender))

    def learn(self, log: Log, story: Story, headers: Headers, shared: SharedVerdict) -> None:
        """From a TCP segment that was built the long way, and has nothing else that is particular."""
        if not (layout := _layout_of(log, story)) or not (seen := _only_headers(layout, log)):
            return
        if seen[0] != headers or (story.sender is None) != (layout.particulars[0] is None):
            return
        earlier = self._layouts.get(key := _key(log))
        if earlier and _shape(earlier) == _shape(layout):
            layout = earlier
        self._layouts.keep(key, layout)
        steady = layout.steady.unpack(log.notes), seen[1], headers.payload_length > 0
        layout.known.keep(steady, (story, shared))


def _shape(layout: _Layout) -> object:
    return layout.steady.format, layout.particulars, layout.sights.format


def _layout_of(log: Log, story: Story) -> _Layout | None:
    last: dict[int, slice] = {}  # as in a story, a later note of a kind replaces an earlier one
    for kind, _, at in story.particulars:
        if kind not in _VARYING:
            return None
        last[kind] = slice(at, at + 8 * log.notes[at + 1])
    sights, notes = "<", [abi.HEADERS_NOTE.read(log.headers, at) for _, _, at in each_note(log.headers, 0)]
    if not notes or len(notes) > 2 or (len(notes) == 2 and notes[0].has_link):
        return None
    for note in notes:
        sights += f"4sI4s{note.captured}s{-(abi.HEADERS_NOTE.size + note.captured) % 8}x"
    layout = _Layout(story.common_part(log.notes), tuple(map(last.get, _VARYING)), Struct(sights), Recent(64))
    return layout if layout.sights.size == len(log.headers) else None
