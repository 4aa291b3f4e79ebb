"""Recordings: a signature, then frames. docs/outputs.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import stat
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, Callable, NamedTuple, TypeVar

from pktrace import typed
from pktrace.errors import TraceBroke, UsageError
from pktrace.stream.files import create_file, reserve_file
from pktrace.stream.framing import MAX_SOURCES, Decoder, Envelope, Tagged, encode
from pktrace.stream.records import Kind, Outcome, Record, Settings
from pktrace.typed import Malformed

MAGIC = b"\x89PKTRACE\r\n\x1a\n"  # as in PNG, a transfer in text mode spoils it
FORMAT_VERSION = 3
# These names never stop coming on a busy host, so a new part repeats only their latest records.
# It repeats no survey, which is only about the faults before it.
_PASSING_TABLES = ("answers", "rules", "unread_rules", "sockets", "survey")
_RECENT_NAMES = 256
_SIGNATURE = MAGIC + FORMAT_VERSION.to_bytes(4, "little")
_CAPTURE_MAGICS = {"d4c3b2a1", "a1b2c3d4", "4d3cb2a1", "a1b23c4d", "0a0d0d0a"}
_GZIP_MAGIC = b"\x1f\x8b"
_UNPACKERS = {_GZIP_MAGIC: "zcat", b"\xfd7zXZ": "xzcat", b"\x28\xb5\x2f\xfd": "zstdcat", b"BZh": "bzcat"}
_READ_SIZE = 1 << 16
_LONGEST_PART_NUMBER = 5  # digits. A longer one is a date, which no rotation is likely to reach.
_Reader = TypeVar("_Reader", bound="RecordingReader")


class Rotation(NamedTuple):
    file_bytes: int
    total_bytes: int


class Preamble:
    """The records that a part must start with to be readable alone."""

    def __init__(self) -> None:
        self._lasting: list[Tagged] = []
        self._recent: dict[str, deque[Tagged]] = {
            table: deque(maxlen=0 if table == "survey" else _RECENT_NAMES) for table in _PASSING_TABLES
        }

    def remember(self, source: int, record: Record) -> bool:
        """For START and NAMES. Whether it is kept for good."""
        tables = _tables_in(record) if record.kind == Kind.NAMES else set()
        is_passing = bool(tables) and tables <= self._recent.keys()
        (self._recent[min(tables)] if is_passing else self._lasting).append((source, record))
        return not is_passing

    def records(self) -> Iterator[Tagged]:
        return chain(self._lasting, *self._recent.values())


def _tables_in(names: Record) -> set[str]:
    try:
        tables = json.loads(names.payload)
    except (ValueError, RecursionError):  # the analysis refuses it
        return set()
    return set(tables) if isinstance(tables, dict) else set()


class RecordingWriter:
    """Writes each record at once, so that a killed process leaves a file that can be read.

    An old recording at `path` stays until the first record of the trace, and then goes with all its parts.
    With rotation, `path` is the newest part, and the older ones are `path.1`, `path.2` and so on.
    """

    def __init__(self, path: str, settings: Settings, rotation: Rotation | None = None) -> None:
        self.path = path
        self.notices: list[str] = []  # for the caller to take
        self._rotation = rotation
        self._preamble = Preamble()
        self._preamble_size = 0
        self._settings = settings._replace(part=1)
        self._parts: deque[tuple[str, int]] = deque()
        self._descriptor: int | None = None
        self._closed = False
        if rotation and (path == "-" or (os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode))):
            raise UsageError(f"Cannot rotate {path}: it is not a plain file. Leave out --rotate-size.")
        if (descriptor := reserve_file(path)) is not None:
            self._begin(descriptor)
        elif rotation:
            _refuse_to_mix(path)

    def write(self, source: int, record: Record) -> None:
        """Raises TraceBroke once if the file fails, and does nothing from then on."""
        if self._closed or (self._descriptor is None and record.kind == Kind.ERROR):
            return
        if self._descriptor is None:
            self._remove_old_parts()
            self._begin(create_file(self.path, private=True))
        frame = encode(record, source)
        if self._rotation:
            full = self._size + len(frame) > self._rotation.file_bytes - len(_ROTATED)
            # A preamble that fills a part must give neither a part without START nor one part per record.
            if full and record.kind != Kind.START and self._size > 2 * self._preamble_size:
                self._rotate(self._rotation)
            if record.kind in (Kind.START, Kind.NAMES) and self._preamble.remember(source, record):
                self._preamble_size += len(frame)
        self._append(frame)

    def _remove_old_parts(self) -> None:
        parts = neighbours_of(self.path).parts
        try:
            for part in parts:
                os.unlink(part)
        except OSError as error:
            self.close()
            raise TraceBroke(
                f"Cannot replace the earlier recording's {error.filename}: {error.strerror}. "
                "Choose another path."
            ) from None
        if parts:
            which = f"parts {parts[0]} to {parts[-1]}" if len(parts) > 1 else f"part {parts[0]}"
            self.notices.append(f"Replaced the earlier recording {self.path}, and deleted its older {which}.")

    def finish(self, outcome: Outcome) -> None:
        if self._descriptor is not None:
            self._append(_envelope(Envelope.OUTCOME, outcome._asdict()))
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._closed = None, True

    def _begin(self, descriptor: int) -> None:
        self._descriptor, self._closed = descriptor, False
        self._size = 0
        preamble = b"".join(encode(record, source) for source, record in self._preamble.records())
        self._preamble_size = len(preamble)
        self._append(_SIGNATURE + _envelope(Envelope.SETTINGS, self._settings._asdict()) + preamble)

    def _append(self, data: bytes) -> None:
        assert self._descriptor is not None
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            self.close()
            raise TraceBroke(
                f"Cannot write {self.path}: {error.strerror}. It can be read up to its last whole record. "
                "Make room, or bound it with --rotate-size."
            ) from None
        self._size += len(data)

    def _rotate(self, rotation: Rotation) -> None:
        self._append(_ROTATED)
        self.close()
        part = f"{self.path}.{self._settings.part}"
        self._settings = self._settings._replace(part=self._settings.part + 1)
        self._parts.append((part, self._size))
        try:
            if os.path.lexists(part):
                raise UsageError(f"{part} is in the way. Record under another name.")
            os.replace(self.path, part)
            room = rotation.total_bytes - rotation.file_bytes
            while len(self._parts) > 1 and sum(size for _, size in self._parts) > room:
                with contextlib.suppress(FileNotFoundError):  # the user may have taken it away
                    os.unlink(self._parts.popleft()[0])
            self._begin(create_file(self.path, private=True))
        except (OSError, UsageError) as error:
            raise TraceBroke(f"Cannot rotate {self.path}: {error}") from None


def _refuse_to_mix(path: str) -> None:
    others = [
        each for each in neighbours_of(path).others if len(each) <= len(path) + 1 + _LONGEST_PART_NUMBER
    ]
    if others:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        raise UsageError(
            f"Cannot rotate {path}: its parts need the name of {others[0]}{more}, which is no part of a "
            f"recording now at {path}. Move or delete what is in the way, or record under another name."
        )


def _envelope(kind: Envelope, content: dict[str, Any]) -> bytes:
    return encode(Record(kind, json.dumps(content).encode()))


_ROTATED = _envelope(Envelope.OUTCOME, Outcome("rotated")._asdict())


class RecordingReader:
    """Reads a recording once, a piece at a time, gzipped or not. `-` is standard input.

    Of a pcap or pcapng file it gives only the bytes, as `capture`. A `descriptor` is read in place of `path`.
    """

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self.path = path
        self.outcome: Outcome | None = None  # after the last record, None means that the file was cut off
        self.size = 0  # 0 for a pipe
        self.consumed = 0  # of that size
        self.capture: Iterator[bytes] | None = None
        self._is_gzip = False
        self._decoder = Decoder()
        with self.refusing():
            source = os.dup(descriptor or 0) if descriptor is not None or path == "-" else path
            self._file: BinaryIO = open(source, "rb", buffering=0)  # noqa: SIM115
        try:
            with self.refusing():
                self.size = os.fstat(self._file.fileno()).st_size
                start, rest = _split(self._content(), 4)
                content: Iterator[bytes] = chain([start], rest)
                if start.hex() in _CAPTURE_MAGICS:
                    self.capture, content = content, iter([_SIGNATURE])
                self._frames = self._read_frames(self._after_signature(content))
                self.settings = Settings(1) if self.capture else self._read_settings()
        except UsageError:
            self.close()
            raise
        self.lacks: str | None = None  # in words, if what is read does not begin where the trace did
        if self.settings.part > 1:
            self.lacks = f"{path} is part {self.settings.part} of a trace. Earlier packets are not in it."

    @property
    def position(self) -> int:
        return self.consumed if self.capture else len(_SIGNATURE) + self._decoder.offset

    def records(self) -> Iterator[Tagged]:
        started = set()
        with self.refusing():
            for source, record in self._frames:
                if self.outcome:
                    raise Malformed("it goes on after its last record")
                if source >= self.settings.hosts:
                    raise Malformed("a record is from a host that it does not list")
                if record.kind == Envelope.OUTCOME:
                    self.outcome = typed.loads(Outcome, record.payload)
                elif record.kind < Envelope.SETTINGS:
                    if record.kind == Kind.START:
                        started.add(source)
                    yield source, record
        if not started:
            raise self._empty()

    def is_quiet(self, used: int, seconds: float) -> bool:
        """Whether `used` bytes are all that has come, and no more come in that time."""
        is_drained = not self._is_gzip and used >= self.consumed
        return is_drained and not select.select([self._file], [], [], seconds)[0]

    def stop_waiting(self) -> None:
        """Call from a signal handler: Python retries an interrupted read of a pipe, and finds its end."""
        if not self.size:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self._file.fileno(), inheritable=False)

    def close(self) -> None:
        self._file.close()

    def __enter__(self: _Reader) -> _Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self) -> Iterator[bytes]:
        while data := self._file.read(_READ_SIZE):
            self.consumed += len(data)
            yield data

    def _content(self) -> Iterator[bytes]:
        start, rest = _split(self._pieces(), len(_GZIP_MAGIC))
        self._is_gzip = start == _GZIP_MAGIC
        if not self._is_gzip:
            return chain([start], rest)
        from pktrace.stream.gunzip import gunzip

        return gunzip(chain([start], rest), _READ_SIZE)

    def _after_signature(self, content: Iterator[bytes]) -> Iterator[bytes]:
        start, rest = _split(content, len(_SIGNATURE))
        if len(start) < len(_SIGNATURE) and MAGIC.startswith(start[: len(MAGIC)]):
            raise self._empty()
        if not start.startswith(MAGIC):
            raise UsageError(f"{self.path} is not a pktrace recording. {_advice_for(start)}")
        version = int.from_bytes(start[len(MAGIC) :], "little")
        if not 1 <= version <= FORMAT_VERSION:
            raise UsageError(
                f"{self.path} is a recording of format {version}, and this pktrace reads up to format "
                f"{FORMAT_VERSION}. Read it with a newer pktrace."
            )
        return rest

    def _read_frames(self, pieces: Iterator[bytes]) -> Iterator[Tagged]:
        for data in pieces:
            self._decoder.feed(data)
            yield from self._decoder.frames()

    def _read_settings(self) -> Settings:
        first = next(self._frames, None)
        if first is None:
            raise self._empty()
        if first[1].kind != Envelope.SETTINGS:
            raise Malformed("it does not start with its settings")
        settings = typed.loads(Settings, first[1].payload)
        if settings.families is not None and settings.families < 1:
            raise Malformed(f"it was to stop after {settings.families} packets")
        if not 1 <= settings.hosts <= MAX_SOURCES:
            raise Malformed(f"it lists {settings.hosts} hosts")
        return settings

    def _empty(self) -> UsageError:
        return UsageError(f"{self.path} holds no trace: it ends before tracing began. Record it again.")

    def _damaged(self, damage: Malformed, at: int | None) -> UsageError:
        at = self.position if at is None else at
        head = f"head -c {at}"
        first_part = f"zcat FILE | {head}" if self._is_gzip else f"{head} FILE"
        return UsageError(
            f"{self.path} is damaged near byte {at:,}: {damage}. Copy it again, or read the "
            f"part before the damage: {first_part} | pktrace report -"
        )

    @contextlib.contextmanager
    def refusing(self, position: Callable[[], int] | None = None) -> Iterator[None]:
        try:
            yield
        except Malformed as damage:
            raise self._damaged(damage, position() if position else None) from None
        except PermissionError:
            raise UsageError(
                f"Cannot read {self.path}: permission denied. A recording is private to whoever made it; "
                "chown it to read it as another user."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None


class Neighbours(NamedTuple):
    """The files that are named like parts of a recording."""

    parts: list[str]  # those that are, oldest first
    others: list[str]


def neighbours_of(path: str) -> Neighbours:
    """A name proves nothing. A part has the number of its name, and begins as the newest part does."""
    folder, name = os.path.split(path)
    try:
        names = os.listdir(folder or ".")
    except OSError:
        names = []
    pattern = re.compile(re.escape(name) + r"\.([1-9][0-9]*)")
    numbers = sorted(int(match[1]) for match in map(pattern.fullmatch, names) if match)
    newest = beginning_of(path) if numbers else None
    found = Neighbours([], [])
    for number in numbers:
        part = f"{path}.{number}"
        is_part = newest and number < newest[0] and beginning_of(part) == (number, newest[1])
        (found.parts if is_part else found.others).append(part)
    return found


def beginning_of(path: str) -> tuple[int, Tagged] | None:
    """A recording's part number and its START, whose host and time tell one trace from another."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with RecordingReader(path) as reader:
            return reader.settings.part, next(reader.records())
    except (OSError, UsageError):
        return None


def _split(pieces: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, or all if there are fewer, and the rest."""
    start = b""
    while len(start) < size and (more := next(pieces, None)) is not None:
        start += more
    return start[:size], chain([start[size:]], pieces)


def _advice_for(start: bytes) -> str:
    for magic, tool in _UNPACKERS.items():
        if start.startswith(magic):
            return f"It is compressed; try: {tool} FILE | pktrace report -"
    if MAGIC[1:8] in start:
        return "It was one, but was changed as if it were text; copy it again in binary mode."
    return "Make one with pktrace -w FILE, or give a pcap or pcapng file."
