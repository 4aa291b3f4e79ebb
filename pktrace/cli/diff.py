"""`pktrace diff GOOD BAD`: where two recordings part ways."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

from pktrace.cli.report import with_progress
from pktrace.cli.views import wants_color
from pktrace.diff.comparison import compare
from pktrace.diff.faults import fold
from pktrace.errors import UsageError
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.filter.tree import Tree
from pktrace.model import Event
from pktrace.output.diff import write_diff, write_diff_json
from pktrace.packets.relevance import without_routine
from pktrace.session.events import recorded_events
from pktrace.session.selection import Selection
from pktrace.session.status import discard_stdout
from pktrace.stream.parts import JoinedReader
from pktrace.stream.recording import RecordingReader


def main(options: argparse.Namespace) -> int:
    if options.good == options.bad == "-":
        raise UsageError("Only one recording can come from stdin. Give the other as a file.")

    tree = parse(options.filter) if options.filter else None
    with JoinedReader(options.good) as good, JoinedReader(options.bad) as bad:
        if bool(good.capture) != bool(bad.capture):
            raise UsageError(
                "A capture has no paths to compare with a recording's. Make one of the recording too: "
                "pktrace report FILE --pcapng CAPTURE"
            )
        if good.capture:
            from pktrace.capture.events import check_filter

            check_filter(tree)
        traces = (_events(reader, tree, options.all_drops) for reader in (good, bad))
        account = fold(compare(*traces, all_drops=options.all_drops, filters=[tree] if tree else []))
    try:
        if options.json:
            write_diff_json(sys.stdout, account)
        else:
            write_diff(sys.stdout, account, color=wants_color(options.color, sys.stdout))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` must not turn a difference into success
        discard_stdout()
    return 1 if account.differs else 4 if account.undecided_count else 0


def _events(reader: RecordingReader, tree: Tree | None, all_drops: bool) -> Iterator[Event]:
    events = with_progress(reader, recorded_events(reader))
    if all_drops:
        events = map(without_routine, events)
    return Selection(matches=matcher(tree)).over(events) if tree else events
