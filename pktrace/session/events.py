"""From the records of one or more hosts to one stream of events."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pktrace.analysis.analyzer import Analyzer
from pktrace.errors import CannotTrace, PktraceError, TraceBroke, UsageError
from pktrace.model import Event, Notice, Summary, Tick
from pktrace.session.source import Source
from pktrace.stream.framing import DamagedFrame, json_object
from pktrace.stream.recording import Outcome, RecordingReader
from pktrace.stream.records import Kind, Record


class Synced(Tick):
    """Everything from before one call of `Source.sync` has been reported. There is one for each call."""


class Analysis:
    """An analyzer for each host, joined if there are several."""

    def __init__(self, hosts: int) -> None:
        ids = itertools.count(1)
        self._analyzers = [Analyzer(ids) for _ in range(hosts)]
        self._joiner = None
        if hosts > 1:
            from pktrace.analysis.join import Joiner

            self._joiner = Joiner()

    def feed(self, source: int, record: Record) -> list[Event]:
        return self._joined(self._analyzers[source].feed(record))

    def finish(self) -> tuple[list[Event], Summary]:
        events = [event for analyzer in self._analyzers for event in self._joined(analyzer.finish())]
        if self._joiner:
            events += self._joiner.finish()
        summary = events.pop()
        assert isinstance(summary, Summary)
        return events, summary

    def _joined(self, events: list[Event]) -> list[Event]:
        joiner = self._joiner
        return [joined for event in events for joined in joiner.feed(event)] if joiner else events


def error_in(record: Record) -> PktraceError:
    """What an ERROR record reports."""
    try:
        content = json_object(record)
    except DamagedFrame:
        content = {}
    code = content.get("exit_code")
    kind = next((kind for kind in (UsageError, CannotTrace) if kind.exit_code == code), TraceBroke)
    return kind(str(content.get("text", "The collector failed and gave no reason."))[:4000])


def conclude(summary: Summary, outcome: Outcome) -> None:
    summary.stop_reason, summary.command_exit = outcome


def live_events(source: Source, stop_reason: str = "command") -> Iterator[Event]:
    """The events of a source that has been entered, until it is stopped. Raises if the trace breaks off."""
    analysis = Analysis(source.hosts)
    syncs = [0] * source.hosts
    for number, record in source.records():
        if record.kind == Kind.ERROR:
            raise error_in(record)
        yield from analysis.feed(number, record)
        if record.kind == Kind.TICK:
            tick = record.json()
            before = min(syncs)
            syncs[number] = tick.get("sync", 0)
            for _ in range(before, min(syncs)):
                yield Synced(tick["time_ns"])
    events, summary = analysis.finish()
    conclude(summary, Outcome(stop_reason))
    yield from events
    yield summary


def recorded_events(reader: RecordingReader) -> Iterator[Event]:
    """The events that the live run showed, ending in a Summary."""
    from pktrace.session.selection import Selection

    events = _all_recorded_events(reader)
    count = reader.settings.families
    return Selection(count=count).over(events) if count else events


def read_events(path: str) -> Iterator[Event]:
    with RecordingReader(path) as reader:
        yield from recorded_events(reader)


def _all_recorded_events(reader: RecordingReader) -> Iterator[Event]:
    analysis = Analysis(reader.settings.hosts)
    for source, record in reader.records():
        if record.kind == Kind.ERROR:
            yield Notice(f"The recorded trace broke off. {error_in(record)}")
            continue
        try:
            yield from analysis.feed(source, record)
        except UsageError as error:
            raise UsageError(f"{reader.path} is damaged before byte {reader.position:,}. {error}") from None
    events, summary = analysis.finish()
    yield from events
    if reader.outcome is None:
        summary.complete = False
        yield Notice(f"{reader.path} was cut off. It was read up to its last whole record.")
    elif reader.outcome.stop_reason == "rotated":
        yield Notice(f"{reader.path} is one part of a rotated recording. The trace goes on in the next.")
    conclude(summary, reader.outcome or Outcome("truncated"))
    yield summary
