"""A live trace, here or on other hosts, as a stream of events."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from pktrace.collect.request import Request
from pktrace.errors import PktraceError, TraceBroke, UsageError
from pktrace.kernel.host import kernel_version, may_trace, require_kernel
from pktrace.model import Event, Notice, Tick
from pktrace.session.events import Analysis, error_in
from pktrace.session.source import Host, InProcess, Progress
from pktrace.stream.framing import Tagged, error_record
from pktrace.stream.records import Kind, Order, Record
from pktrace.typed import Malformed

if TYPE_CHECKING:
    from pktrace.session.children import Children
    from pktrace.session.kube.source import Nodes, Pods


class Recorder(Protocol):
    """As RecordingWriter."""

    notices: list[str]

    def write(self, source: int, record: Record, /) -> None: ...


class Session:
    """Entering one switches tracing on, or raises; leaving it frees everything.

        with Session(Request(filter=parse("udp"))) as session:
            for event in session.events():
                ...

    Without `hosts` or `nodes` it traces this machine, through sudo if need be. The collector runs in a child
    process unless `in_process` is set. `stop`, `hurry` and `sync` are safe from a signal handler or a thread.
    """

    def __init__(
        self,
        request: Request,
        hosts: Sequence[Host] = (),
        *,
        nodes: Nodes | None = None,
        in_process: bool = False,
        progress: Progress = lambda _text: None,
        recording: Recorder | None = None,
    ) -> None:
        self.hosts = len(nodes or hosts) or 1
        self.error: PktraceError | None = None  # why the trace broke off
        if self.hosts > 1:  # joining waits for every host's clock to move on
            request = replace(request, heartbeat=True)
        if recording:
            request = replace(request, list_containers=True)
        self._open = partial(_open_source, request, hosts, nodes, in_process, progress)
        self._recording = recording
        self._source: InProcess | Children | Pods | None = None
        self._stop_reason: str | None = None
        self._syncs = [0] * self.hosts
        self._hurried_at, self._seconds_left = math.inf, math.inf

    def __enter__(self) -> Session:
        self._source = self._open().__enter__()
        if self._stop_reason:
            self._source.stop()
        return self

    def __exit__(self, *exception: object) -> None:
        source, self._source = self._source, None
        if source:
            source.__exit__(*exception)

    @property
    def is_stopping(self) -> bool:
        return self._stop_reason is not None

    def stop(self, reason: str = "command", *, grace: bool = False) -> None:
        """Makes `events` end. With `grace`, packets in flight get a moment. The first reason counts."""
        if self._stop_reason is None:
            self._stop_reason = reason
            if source := self._source:
                source.stop(grace)

    def hurry(self, seconds: float) -> None:
        """After `stop`: the host's answers get so long, and so does the work on records that have piled up.

        What remains is still recorded, which is quick. Waiting for a collector does not count.
        """
        if self._hurried_at == math.inf:
            self._hurried_at, self._seconds_left = time.monotonic(), seconds
            if source := self._source:
                source.hurry(seconds)

    def sync(self) -> int:
        """Returns a number. A Tick whose `sync` is at least that comes after all that has happened so far."""
        if self._source is None:
            raise UsageError("The session is not running. Call sync inside its with block.")
        return self._source.sync()

    def ask(self, host: int, order: Order) -> None:
        """The answer comes in the stream, unless the trace ends first."""
        if source := self._source:
            source.ask(host, order)

    def events(self, *, runs: bool = False) -> Iterator[Event]:
        """A Header per host first, and a Summary last, also if the trace breaks off: see `error` then.

        `runs` is for a caller that only counts packets: see packets/repeats.py.
        """
        analysis = Analysis(self.hosts, runs=runs)
        for host, record in self._records():
            arrived_at = time.monotonic()
            if self._recording:
                self._record(self._recording, host, record)
            if record.kind == Kind.ERROR:
                self._break_off(error_in(record))
                continue
            try:
                events = analysis.feed(host, record)
            except Malformed as error:
                self._break_off(TraceBroke(f"The collector sent what pktrace cannot read: {error}."))
                break
            if record.kind == Kind.TICK and self.hosts > 1:
                self._share_sync(host, events)
            yield from events
            if record.kind == Kind.TICK and self._source and any(map(_is_last_tick, events)):
                self._source.release(host)
            while self._recording and self._recording.notices:
                yield Notice(self._recording.notices.pop(0))
            self._seconds_left -= max(time.monotonic() - max(arrived_at, self._hurried_at), 0)
            if self._seconds_left <= 0:
                analysis.stop_reading()
        events, summary = analysis.finish()
        summary.stop_reason = "error" if self.error else self._stop_reason or "signal"
        yield from events
        yield summary

    def _records(self) -> Iterator[Tagged]:
        if self._source is None:
            raise UsageError("The session is not running. Read its events inside its with block.")
        try:
            yield from self._source.records()
        except Exception as error:  # what has been seen so far is still worth its summary
            yield 0, error_record(error)

    def _record(self, recording: Recorder, host: int, record: Record) -> None:
        try:
            recording.write(host, record)
        except TraceBroke as error:
            self._break_off(error)

    def _break_off(self, error: PktraceError) -> None:
        self.error = self.error or error
        self.stop("error")

    def _share_sync(self, host: int, events: list[Event]) -> None:
        """A sync is answered only when every host has answered it."""
        for tick in (event for event in events if isinstance(event, Tick)):
            before = min(self._syncs)
            self._syncs[host] = max(self._syncs[host], tick.sync)
            tick.sync = min(self._syncs) if min(self._syncs) > before else 0


def _is_last_tick(event: Event) -> bool:
    return isinstance(event, Tick) and event.is_last


def _open_source(
    request: Request, hosts: Sequence[Host], nodes: Nodes | None, in_process: bool, progress: Progress
) -> InProcess | Children | Pods:
    if nodes:
        from pktrace.session.kube.source import Pods

        return Pods(nodes, request, progress)

    sudo = not hosts and _needs_sudo()
    # Before sudo asks for a password. For a newer kernel, reading the BTF twice would only cost time.
    if sudo and kernel_version() < (6, 1):
        require_kernel(request.kernel_btf)
    if in_process and not hosts and not sudo:
        return InProcess(request, progress)

    from pktrace.session.children import Children
    from pktrace.session.launch import local_launch, remote_launch

    # Only ssh names its connection. A fault must also spare a host that is the way to another.
    is_unnamed = not all(host.is_ssh for host in hosts) or (request.fault and len(hosts) > 1)
    if is_unnamed and not request.keep_ssh:
        request = replace(request, fellow_streams=len(hosts))
    return Children(request, [remote_launch(host) for host in hosts] or [local_launch(sudo)], progress)


def _needs_sudo() -> bool:
    """False also where there is no sudo: the collector then reports what it lacks."""
    if os.geteuid() == 0 or may_trace(in_child=True):
        return False
    import shutil

    return shutil.which("sudo") is not None
