"""Frames: how records lie in a file or a pipe. docs/outputs.md describes the layout.

The head has a checksum of its own, so that a damaged length is not taken for a stream that was cut off.
"""

from __future__ import annotations

import struct
from binascii import crc32
from collections.abc import Iterator
from enum import IntEnum

from pktrace.errors import PktraceError, TraceBroke
from pktrace.stream.records import Kind, Message, Record
from pktrace.typed import Malformed

MAX_PAYLOAD = 64 << 20
MAX_SOURCES = 256

_FIELDS = struct.Struct("<BBxxII")  # kind, source, the payload's length, the payload's checksum
_HEAD_SIZE = _FIELDS.size + 4

# A record with the number of the host that it came from.
Tagged = tuple[int, Record]


class Envelope(IntEnum):
    """Kinds of frame that are about a trace rather than part of it. All but PADDING hold JSON."""

    SETTINGS = 128  # first in a file: the number of hosts, and --count
    OUTCOME = 129  # last in a file: why the trace stopped, and the command's exit code
    PROGRESS = 130  # on a pipe only: how attaching is getting on
    PADDING = 131  # on a pipe only, before START: any bytes, to find the connections that carry them


def encode(record: Record, source: int = 0) -> bytes:
    kind, payload = record
    if len(payload) > MAX_PAYLOAD:
        raise TraceBroke(
            f"A record of {len(payload):,} bytes is past the limit of {MAX_PAYLOAD >> 20} MiB. "
            "Use a smaller --ring-size."
        )
    fields = _FIELDS.pack(kind, source, len(payload), crc32(payload))
    return b"".join((fields, crc32(fields).to_bytes(4, "little"), payload))


class Decoder:
    """Finds the frames in bytes that arrive in pieces of any size."""

    def __init__(self) -> None:
        self.offset = 0  # of the next frame, in the stream
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def frames(self) -> Iterator[Tagged]:
        """Takes out the frames that are whole so far."""
        buffer = self._buffer
        while len(buffer) >= _HEAD_SIZE:
            if crc32(buffer[: _FIELDS.size]) != int.from_bytes(buffer[_FIELDS.size : _HEAD_SIZE], "little"):
                raise Malformed("a record's head fails its checksum")
            kind, source, length, checksum = _FIELDS.unpack_from(buffer)
            if length > MAX_PAYLOAD:
                raise Malformed(f"a record claims {length:,} bytes, and the limit is {MAX_PAYLOAD:,}")
            end = _HEAD_SIZE + length
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:  # a slice of the buffer itself would be a second copy
                payload = bytes(view[_HEAD_SIZE:end])
            if crc32(payload) != checksum:
                raise Malformed("a record fails its checksum")
            del buffer[:end]
            self.offset += end
            yield source, Record(kind, payload)


def error_record(error: Exception) -> Record:
    """How a collector's failure travels. A bug names its place, as its traceback stays behind."""
    if isinstance(error, PktraceError):
        return Record.of(Kind.ERROR, Message(str(error), error.exit_code))
    import traceback

    frames = reversed(traceback.extract_tb(error.__traceback__))
    places = " < ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
    text = f"Internal error in the collector: {error!r} at {places}. This is a bug: please report it."
    return Record.of(Kind.ERROR, Message(text, TraceBroke.exit_code))
