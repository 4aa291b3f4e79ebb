"""From the records of one or more hosts to one stream of events."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable

from pktrace import typed
from pktrace.errors import CannotTrace, PktraceError, TraceBroke, UsageError
from pktrace.model import Event, Notice, Summary
from pktrace.stream.parts import JoinedReader
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Kind, Message, Outcome, Record
from pktrace.typed import Malformed


class Analysis:
    """A pipeline for each host, joined if there are several."""

    def __init__(self, hosts: int, *, runs: bool = False) -> None:
        from pktrace.packets.pipeline import Pipeline

        self._pipelines = [Pipeline(runs=runs)]
        if hosts > 1:
            from pktrace.packets.join import Inlet, Joiner

            joiner = Joiner(hosts)
            self._pipelines = [Pipeline(number, hosts, [Inlet(joiner, number)]) for number in range(hosts)]

    def feed(self, source: int, record: Record) -> list[Event]:
        return self._pipelines[source].feed(record)

    def stop_reading(self) -> None:
        for pipeline in self._pipelines:
            pipeline.stop_reading()

    def finish(self) -> tuple[list[Event], Summary]:
        *events, summary = (event for pipeline in self._pipelines for event in pipeline.finish())
        assert isinstance(summary, Summary)
        return events, summary


def error_in(record: Record) -> PktraceError:
    """What an ERROR record reports."""
    try:
        text, code = typed.loads(Message, record.payload)
    except Malformed:
        text, code = Message("The collector failed and gave no reason.")
    return next((kind for kind in (UsageError, CannotTrace) if kind.exit_code == code), TraceBroke)(
        text[:4000]
    )


def recorded_events(
    reader: RecordingReader,
    stopped: Callable[[], str | None] = lambda: None,
    on_record: Callable[[int, Record], None] = lambda _source, _record: None,
) -> Iterator[Event]:
    """The events that the live run showed, ending in a Summary. A reason from `stopped` ends them early."""
    from pktrace.session.selection import Selection

    if reader.capture:
        from pktrace.capture.events import Capture

        return Capture(reader).events(stopped)
    events = _all_recorded_events(reader, stopped, on_record)
    if reader.settings.probe:
        from pktrace.packets.probing import Probing

        events = Probing(*reader.settings.probe).over(events)
    count, skips_routine = reader.settings.families, reader.settings.skips_routine
    return Selection(count=count, skips_routine=skips_routine).over(events) if count else events


def read_events(path: str) -> Iterator[Event]:
    with JoinedReader(path) as reader:
        yield from recorded_events(reader)


def _percent(part: int, whole: int) -> int:
    """Rounded up, so that a little is not called nothing."""
    return min(-(-100 * part // whole), 100)


def _all_recorded_events(
    reader: RecordingReader, stopped: Callable[[], str | None], on_record: Callable[[int, Record], None]
) -> Iterator[Event]:
    from pktrace.session.format1 import Converter

    analysis = Analysis(reader.settings.hosts)
    converters = [Converter(is_of_a_probe=bool(reader.settings.probe)) for _ in range(reader.settings.hosts)]
    if reader.lacks:
        yield Notice(reader.lacks)
    early, unread_bytes = None, 0
    for source, record in reader.records():
        if early := stopped():
            unread_bytes = len(record.payload)
            break
        if record.kind == Kind.ERROR:
            yield Notice(f"The recorded trace broke off. {error_in(record)}")
            continue
        events: list[Event] = []
        with reader.refusing():
            for converted in converters[source].convert(record):
                on_record(source, converted)
                events += analysis.feed(source, converted)
        yield from events
    with reader.refusing():
        events, summary = analysis.finish()
    yield from events
    if reader.lacks:
        summary.complete, summary.is_cut_off = False, True
        summary.remarks = [*summary.remarks, reader.lacks]  # the notice has scrolled away by now
    if "signal" in (early, reader.outcome is None and stopped()):  # which also ends a wait for a pipe
        early, summary.complete, summary.is_cut_off = "signal", False, True
        summary.unread_bytes = max(reader.size - reader.consumed, 0) + unread_bytes or 1
        rest = f"the last {_percent(summary.unread_bytes, reader.size)}%" if reader.size else "the rest"
        summary.remarks = [*summary.remarks, f"The signal left {rest} of {reader.path} unread."]
    if early:
        summary.stop_reason = early
        yield summary
        return
    if reader.outcome is None:
        summary.complete, summary.is_cut_off = False, True
        yield Notice(f"{reader.path} was cut off. It was read up to its last whole record.")
    elif reader.outcome.stop_reason == "rotated":
        yield Notice(f"{reader.path} is one part of a rotated recording. The trace goes on in the next.")
    summary.stop_reason, summary.command_exit = reader.outcome or Outcome("truncated")
    yield summary
