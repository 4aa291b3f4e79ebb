"""`pktrace.trace`, `pktrace.fault` and `pktrace.read`."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from pktrace.api.feed import Feed
from pktrace.api.log import DEFAULT_LIMIT, Log
from pktrace.api.view import Trace
from pktrace.collect.request import SEEDS, Fault, Limit, Request
from pktrace.errors import UsageError
from pktrace.filter.parse import parse
from pktrace.findings.ignore import parse_all
from pktrace.model import Notice
from pktrace.output.safe import printable
from pktrace.session.events import read_events, recorded_events
from pktrace.session.scoping import scope_of
from pktrace.session.window import when_of
from pktrace.stream.recording import RecordingWriter
from pktrace.stream.records import Settings
from pktrace.stream.rereading import rereadable


@contextlib.contextmanager
def trace(
    filter: str | None = None,
    *,
    netns: str | None = None,
    pids: Iterable[int] = (),
    drops: bool = False,
    all_drops: bool = False,
    light: bool = False,
    returns: bool = False,
    snaplen: int = 0,
    dns_names: bool = True,
    write: str | os.PathLike[str] | None = None,
    limit: int = DEFAULT_LIMIT,
    uprobes: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> Iterator[Trace]:
    """Traces this machine for the length of a `with` block. The Trace can still be used after it.

    `filter` is in pcap syntax or scapy-style. The other arguments mean what the options --filter-netns,
    --pid, --drops, --all-drops, --light, --returns, --snaplen, --write, --uprobe and --ignore do. With
    `dns_names=False` no DNS question is recorded. The latest `limit` families are kept in memory.

    Raises UsageError for a bad argument, CannotTrace if this host cannot, and TraceBroke if it breaks off.
    """
    request = replace(
        _request(filter, netns),
        pids=[pids] if isinstance(pids, int) else list(pids),
        drops_only=bool(drops),
        light=bool(light),
        returns=bool(returns),
        snaplen=int(snaplen),
        payload=bool(dns_names),
        uprobes=[uprobes] if isinstance(uprobes, str) else list(uprobes),
    )
    yield from _tracing(request, all_drops, write, limit, ignore)


@contextlib.contextmanager
def fault(
    filter: str,
    *,
    drop: int | str,
    seed: int = 0,
    netns: str | None = None,
    light: bool = False,
    write: str | os.PathLike[str] | None = None,
    limit: int = DEFAULT_LIMIT,
    ignore: Iterable[str] = (),
) -> Iterator[Trace]:
    """As `trace`, and meanwhile drops matching packets as they reach a socket of this machine.

    `drop` is how many of the first, or a share such as "20%", which `seed` picks. See `Trace.injected`.
    """
    SEEDS.check("seed", seed)
    try:
        planned = Fault.of(str(drop), seed)
    except ValueError as wanted:
        raise UsageError(f"drop takes {wanted}, not {drop!r}.") from None
    yield from _tracing(
        replace(_request(filter, netns), light=bool(light), fault=planned), False, write, limit, ignore
    )


def _request(filter: str | None, netns: str | None) -> Request:
    words = [" ".join((filter or "").split()), f"filter-netns {netns}" if netns else ""]
    return Request(filter=parse(filter, netns=netns), filter_text=", ".join(part for part in words if part))


def _tracing(
    request: Request, all_drops: bool, write: str | os.PathLike[str] | None, limit: int, ignore: Iterable[str]
) -> Iterator[Trace]:
    ignored = parse_all(ignore)
    Limit(1, sys.maxsize).check("limit", limit)
    recording = None if write is None else RecordingWriter(os.fspath(write), Settings(1))
    feed = Feed(request, limit, recording=recording)
    feed.start()
    try:
        yield Trace(feed.snapshot, feed.wait, all_drops=bool(all_drops), ignored=ignored)
    finally:
        feed.stop()
    _warn(feed.take_notices(), stacklevel=5)
    if feed.error:
        raise feed.error


def read(
    path: str | os.PathLike[str],
    *,
    all_drops: bool = False,
    ignore: Iterable[str] = (),
    since: str | datetime | timedelta | None = None,
    until: str | datetime | timedelta | None = None,
    packet: int | None = None,
) -> Trace:
    """A whole recording or capture, in memory. It needs no root. Raises UsageError for any other file.

    `since`, `until` and `packet` show a part of it, as the options of `report` do.
    """
    ignored, log, notices, scope = parse_all(ignore), Log(None), [], None
    first, last = when_of("since", since), when_of("until", until)
    if packet is not None:
        Limit(0, sys.maxsize).check("packet", packet)
    with contextlib.ExitStack() as stack:
        if first or last or packet is not None:
            opened = stack.enter_context(rereadable(os.fspath(path)))
            scope = scope_of(opened, first, last, packet)
            events = recorded_events(stack.enter_context(opened()))
        else:
            events = read_events(os.fspath(path))
        for event in events:
            log.handle(event)
            if isinstance(event, Notice):
                notices.append(event.text)
    _warn(notices, stacklevel=3)
    seen = log.snapshot()._replace(scope=scope)
    return Trace(lambda: seen, all_drops=bool(all_drops), ignored=ignored)


def _warn(notices: Iterable[str], stacklevel: int) -> None:
    for text in notices:
        warnings.warn(f"pktrace: {printable(text)}", RuntimeWarning, stacklevel=stacklevel)
