"""`watch --keep DIR`: a small recording for each finding, of which the oldest make room."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence

from pktrace import typed
from pktrace.errors import PktraceError, UsageError
from pktrace.model import Finding
from pktrace.stream.recording import RecordingWriter
from pktrace.stream.records import Kind, Names, Outcome, Record, Settings, Start, Status, Survey

DEFAULT_BYTES = 100 << 20
_OURS = re.compile(r"\d{8}T\d{6}Z-\d+-[a-z0-9-]+\.pktrace")
_BLOCK = 4096  # a file takes whole ones
_ENVELOPE_BYTES = 1024  # at most, around a recording's records


class Keeper:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self.notices: list[str] = []  # for the caller to take
        self._has_failed = False
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
        except OSError as error:
            why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"--keep cannot create the folder {folder}: {why}. Choose another.") from None
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"--keep cannot write to {folder}. Choose another folder, or run as root.")

    def keep(self, finding: Finding, records: Sequence[Record], survey: Survey | None) -> str | None:
        """`records` go from a START to an END. Returns the file, or None after a notice."""
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(finding.time_ns // 1_000_000_000))
        path = os.path.join(self._folder, f"{when}-{finding.id}-{finding.cause}.pktrace")
        if survey and _size(whole := _with(survey, records)) <= self._limit:
            records = whole
        try:
            if (size := _size(records)) > self._limit:
                raise UsageError(f"It takes {size:,} bytes. Raise --keep-size.")
            self._make_room(size)
            writer = RecordingWriter(path, Settings())
            for record in records:
                writer.write(0, record)
            writer.finish(Outcome("finding"))
        except (PktraceError, OSError) as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            if not self._has_failed:
                self.notices.append(f"No recording of finding {finding.id} is kept. {error}")
            self._has_failed = True
            return None
        self._has_failed = False
        return path

    def _make_room(self, size: int) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with os.scandir(self._folder) as entries:
            ours = [each for each in entries if _OURS.fullmatch(each.name) and each.is_file()]
        for entry in sorted(ours, key=lambda each: (each.stat().st_mtime_ns, each.name), reverse=True):
            size += _in_blocks(entry.stat().st_size)
            if size > self._limit:
                os.unlink(entry)


def _with(survey: Survey, records: Sequence[Record]) -> list[Record]:
    """A trace's packets came after the first drop and its survey, and a replay looks only for a later one."""
    end_ns = (
        typed.loads(Status, records[-1].payload).time + typed.loads(Start, records[0].payload).clock_offset
    )
    names = Names(survey=survey._replace(time=max(survey.time, end_ns)))
    return [records[0], Record.of(Kind.NAMES, names), *records[1:]]


def _size(records: Sequence[Record]) -> int:
    return _in_blocks(_ENVELOPE_BYTES + sum(len(each.payload) + 16 for each in records))


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
