"""Reads a recording beforehand, to learn which part of it --since, --until and --packet mean."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Callable

from pktrace import typed
from pktrace.errors import UsageError
from pktrace.findings.engine import Engine
from pktrace.findings.scope import FOREVER, Scope, Search
from pktrace.model import Event, Summary
from pktrace.output.times import period_text
from pktrace.session.events import recorded_events
from pktrace.session.window import When, window
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Kind, Start, Status


def scope_of(
    opened: Callable[[], AbstractContextManager[RecordingReader]],
    since: When | None,
    until: When | None,
    packet: int | None,
    events: Callable[[RecordingReader], Iterable[Event]] = recorded_events,
) -> Scope:
    """Raises UsageError if the recording has no such part: showing nothing would read as "No findings"."""
    words, ids, (since_ns, until_ns) = [], None, (-FOREVER, FOREVER)
    if since or until:
        with opened() as reader:
            begin_ns, end_ns = _extent(reader)
        since_ns, until_ns = window(since, until, begin_ns, end_ns)
        words.append(f"from {period_text(max(since_ns, begin_ns), min(until_ns, end_ns))}")
    if packet is not None:
        with opened() as reader:
            ids = _conversation(reader, events(reader), packet)
        words.insert(0, f"in the conversation of #{packet}")
    return Scope(" ".join(words), since_ns, until_ns, ids)


def zone_notice(*times: When | None) -> str | None:
    """For one who may have typed the time on the wall."""
    offset = time.strftime("%z")
    if offset == "+0000" or not any(each and each.assumes_utc for each in times):
        return None
    return f"Times are in UTC, and this machine's zone is {offset}. For that, put `local` after the time."


def _extent(reader: RecordingReader) -> tuple[int, int]:
    begin_ns, end_ns = FOREVER, -FOREVER
    for time_ns in _capture_times(reader) if reader.capture else _recorded_times(reader):
        begin_ns, end_ns = min(begin_ns, time_ns), max(end_ns, time_ns)
    if begin_ns > end_ns:
        raise UsageError(f"{reader.path} holds no time to go by. Leave out --since and --until.")
    return begin_ns, end_ns


def _recorded_times(reader: RecordingReader) -> Iterator[int]:
    """A later part repeats the time at which the trace began, and its own is that of its first tick."""
    offsets: dict[int, int] = {}
    for source, record in reader.records():
        with reader.refusing():
            if record.kind == Kind.START:
                start = typed.loads(Start, record.payload)
                offsets[source] = start.clock_offset
                if not reader.lacks:
                    yield start.time + start.clock_offset
            elif record.kind in (Kind.TICK, Kind.END) and source in offsets:
                yield typed.loads(Status, record.payload).time + offsets[source]


def _capture_times(reader: RecordingReader) -> Iterator[int]:
    from pktrace.capture.files import CaptureFile

    assert reader.capture
    file = CaptureFile(reader.capture)
    with reader.refusing(lambda: file.whole_bytes):
        yield from (record.time_ns for record in file.records())


def _conversation(reader: RecordingReader, events: Iterable[Event], number: int) -> set[int]:
    search = Search(number)
    engine = Engine(narrowing=search)
    for event in events:
        if isinstance(event, Summary):
            engine.conclude(event)
        else:
            engine.handle(event)
    if not search.ids:
        has = f"Its packets have numbers from {search.lowest} to {search.highest}"
        if search.lowest < number < search.highest:
            has += ", and not every number is used"
        raise UsageError(
            f"{reader.path} has no packet #{number}. {has if search.highest else 'It has no packets'}."
            + (f" {reader.lacks}" if reader.lacks else "")
        )
    return search.ids
