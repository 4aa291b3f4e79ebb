"""`pktrace report FILE`: any output from a recording or a capture."""

from __future__ import annotations

import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Callable

from pktrace.cli import requests
from pktrace.cli.parser import destinations
from pktrace.cli.signals import Signals
from pktrace.cli.views import Views, collect_garbage_seldom, may_show_progress
from pktrace.errors import UsageError
from pktrace.model import OUTPUT_LIMIT, Event, Notice, Summary
from pktrace.session.events import recorded_events
from pktrace.session.status import PROGRESS, say
from pktrace.stream.parts import JoinedReader
from pktrace.stream.recording import RecordingReader

if TYPE_CHECKING:
    from pktrace.capture.events import Capture
    from pktrace.filter.interpret.recorded_places import RecordedPlaces
    from pktrace.filter.tree import Tree
    from pktrace.findings.scope import Scope

_PROGRESS_SECONDS = 0.25
Opener = Callable[[], JoinedReader]


def main(options: Namespace) -> int:
    if not options.words:
        raise UsageError("report needs a recording: pktrace report FILE. Make one with pktrace -w FILE.")
    path, *words = options.words
    if (far_path := vars(options)["with"]) == path == "-":
        raise UsageError("Only one file can come from stdin. Give the other by its name.")
    _spare(options, [path], "the recording itself")
    _spare(options, [far_path] if far_path else [], "the capture of --with")
    tree = requests.filter_tree(options, requests.filter_text(options, words))
    if not (options.since or options.until or options.packet is not None):
        return _report(
            options, tree, partial(JoinedReader, path), far_path and partial(JoinedReader, far_path)
        )
    from pktrace.stream.rereading import rereadable

    with rereadable(path) as opened, rereadable(far_path) if far_path else contextlib.nullcontext() as far:
        return _report(options, tree, opened, far, _scope(options, opened, far))


def _scope(options: Namespace, opened: Opener, far: Opener | None) -> Scope:
    from pktrace.session.scoping import scope_of, zone_notice

    def events(reader: RecordingReader) -> Iterator[Event]:
        read = with_progress(reader, recorded_events(reader))
        return _with_far_end(read, far) if far else read

    scope = scope_of(opened, options.since, options.until, options.packet, events)
    if notice := zone_notice(options.since, options.until):
        say(notice)
    return scope


def _report(
    options: Namespace, tree: Tree | None, opened: Opener, far: Opener | None, scope: Scope | None = None
) -> int:
    matches = is_bound = places = None
    if tree:
        from pktrace.filter.interpret.matcher import matcher
        from pktrace.filter.interpret.recorded_places import RecordedPlaces

        places = RecordedPlaces(tree)
        matches, is_bound = matcher(tree, places), matcher(tree, places, on_the_way=True)

    stops: set[str] = set()
    with opened() as reader:
        _spare(options, reader.older, "a part of the recording")
        capture = _capture_in(reader, options, tree)
        views = Views(
            options,
            stops.add,
            matches=matches,
            is_bound=is_bound,
            tree=tree,
            drops=options.drops,
            scope=scope,
            # With nobody to ask, this only has findings said as they are settled.
            ask=(lambda _host, _order: None) if capture and capture.is_live else None,
        )

        def stop_reading() -> None:
            """A second after the signal, in which a trace that writes to the pipe can end."""
            stops.add("signal")
            reader.stop_waiting()
            views.abandon_stuck()

        signals = Signals(None, lambda _reason: None, stop_reading)
        with signals, contextlib.closing(views):
            signals.arm()
            collect_garbage_seldom()
            try:
                summary = _replay(reader, capture, far, options, views, stops, places)
                return views.finish(summary) or (128 + (signals.received or 0) if summary.unread_bytes else 0)
            except UsageError as error:
                views.fail(str(error))
                raise


def _spare(options: Namespace, paths: list[str], what: str) -> None:
    for flag, destination in destinations(options).items():
        for path in paths:
            with contextlib.suppress(OSError):
                if os.path.samefile(destination, path):
                    raise UsageError(f"{flag} would overwrite {what}. Name another file.")


def _capture_in(reader: RecordingReader, options: Namespace, tree: Tree | None) -> Capture | None:
    if not reader.capture:
        return None
    from pktrace.capture.events import Capture, check_filter

    if options.drops:
        raise UsageError(f"{reader.path} is a capture, which shows no drops. Leave out --drops.")
    check_filter(tree)
    return Capture(reader)


def _with_far_end(events: Iterator[Event], far: Opener) -> Iterator[Event]:
    from pktrace.capture.far_end import beside

    with far() as reader:
        path = reader.path
        if not reader.capture:
            raise UsageError(
                f"--with takes a pcap or pcapng file, and {path} is a recording. "
                f"Make one of it: pktrace report {path} --pcapng FILE"
            )
        yield from beside(events, recorded_events(reader))


def _replay(
    reader: RecordingReader,
    capture: Capture | None,
    far: Opener | None,
    options: Namespace,
    views: Views,
    stops: set[str],
    places: RecordedPlaces | None,
) -> Summary:
    def stopped() -> str | None:
        """--count reads on, because the losses and the command's exit code are at the end."""
        return min(stops - {"count", OUTPUT_LIMIT}, default=None)

    if capture:
        events = capture.events(stopped)
    else:
        events = (
            recorded_events(reader, stopped, places.learn) if places else recorded_events(reader, stopped)
        )
    if may_show_progress(options) and not (capture and capture.is_live):
        events = with_progress(reader, events)
    if far:
        events = _with_far_end(events, far)
    for event in events:
        if isinstance(event, Summary):
            for text in places.notices() if places and not stopped() else ():
                views.handle(Notice(text))
            return event
        views.handle(event)
    raise AssertionError("a recording's events end with a summary")


def with_progress(reader: RecordingReader, events: Iterator[Event]) -> Iterator[Event]:
    due = time.monotonic() + _PROGRESS_SECONDS
    try:
        for event in events:
            if isinstance(event, Summary):
                PROGRESS.clear()
            elif time.monotonic() > due:
                due = time.monotonic() + _PROGRESS_SECONDS
                done = (
                    f"{reader.consumed / reader.size:.0%}" if reader.size else f"{reader.position >> 20} MiB"
                )
                PROGRESS.show(f"Reading, {done}: {reader.path}")
            yield event
    finally:
        PROGRESS.clear()
