"""From the records of one or more hosts to one stream of events."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable

from pktrace.errors import CannotTrace, PktraceError, TraceBroke, UsageError
from pktrace.model import Event, Notice, Summary
from pktrace.stream.framing import DamagedFrame, json_object
from pktrace.stream.recording import Outcome, RecordingReader
from pktrace.stream.records import Kind, Record


class Analysis:
    """An analyzer for each host, joined if there are several."""

    def __init__(self, hosts: int) -> None:
        from pktrace.analysis.analyzer import Analyzer

        self._analyzers = [Analyzer(number, hosts) for number in range(hosts)]
        self._joiner = None
        if hosts > 1:
            from pktrace.analysis.join import Joiner

            self._joiner = Joiner(hosts)

    def feed(self, source: int, record: Record) -> list[Event]:
        return self._joined(source, self._analyzers[source].feed(record))

    def finish(self) -> tuple[list[Event], Summary]:
        events = []
        for source, analyzer in enumerate(self._analyzers):
            events += self._joined(source, analyzer.finish())
        if self._joiner:
            events += self._joiner.finish()
        summary = events.pop()
        assert isinstance(summary, Summary)
        return events, summary

    def _joined(self, source: int, events: list[Event]) -> list[Event]:
        joiner = self._joiner
        return [joined for event in events for joined in joiner.feed(source, event)] if joiner else events


def error_in(record: Record) -> PktraceError:
    """What an ERROR record reports."""
    try:
        content = json_object(record)
    except DamagedFrame:
        content = {}
    code = content.get("exit_code")
    kind = next((kind for kind in (UsageError, CannotTrace) if kind.exit_code == code), TraceBroke)
    return kind(str(content.get("text", "The collector failed and gave no reason."))[:4000])


def recorded_events(
    reader: RecordingReader, stopped: Callable[[], str | None] = lambda: None
) -> Iterator[Event]:
    """The events that the live run showed, ending in a Summary. A reason from `stopped` ends them early."""
    from pktrace.session.selection import Selection

    events = _all_recorded_events(reader, stopped)
    count = reader.settings.families
    return Selection(count=count).over(events) if count else events


def read_events(path: str) -> Iterator[Event]:
    with RecordingReader(path) as reader:
        yield from recorded_events(reader)


def _all_recorded_events(reader: RecordingReader, stopped: Callable[[], str | None]) -> Iterator[Event]:
    analysis = Analysis(reader.settings.hosts)
    if reader.settings.part > 1:
        yield Notice(
            f"{reader.path} is part {reader.settings.part} of a trace. Earlier packets are not in it."
        )
    early = None
    for source, record in reader.records():
        if early := stopped():
            break
        if record.kind == Kind.ERROR:
            yield Notice(f"The recorded trace broke off. {error_in(record)}")
            continue
        try:
            yield from analysis.feed(source, record)
        except UsageError as error:
            raise UsageError(f"{reader.path} is damaged before byte {reader.position:,}. {error}") from None
    events, summary = analysis.finish()
    yield from events
    if early:
        summary.stop_reason = early
        yield summary
        return
    if reader.outcome is None:
        summary.complete = False
        yield Notice(f"{reader.path} was cut off. It was read up to its last whole record.")
    elif reader.outcome.stop_reason == "rotated":
        yield Notice(f"{reader.path} is one part of a rotated recording. The trace goes on in the next.")
    summary.stop_reason, summary.command_exit = reader.outcome or Outcome("truncated")
    yield summary
