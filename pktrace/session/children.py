"""A source made of collectors in other processes: here, under sudo, or on remote hosts."""

from __future__ import annotations

import contextlib
import itertools
import select
import threading
from collections import deque
from collections.abc import Iterator, Sequence

from pktrace.collect.request import Request
from pktrace.errors import PktraceError, TraceBroke
from pktrace.session.child import REMOTE_TIMEOUT_SECONDS, Child
from pktrace.session.events import error_in
from pktrace.session.launch import Launch
from pktrace.session.source import Progress
from pktrace.stream.framing import Envelope, Tagged, error_record
from pktrace.stream.records import Kind, Message, Order, Record
from pktrace.typed import Malformed, loads

STOP_SECONDS = 30.0  # how long a collector that was told to stop may stay silent
_HEARTBEAT_SECONDS = REMOTE_TIMEOUT_SECONDS / 8


class Children:
    """Entering starts the collectors, or raises. `stop` and `sync` are safe from a signal handler or thread.

    Nothing is read ahead of the consumer, so a slow one gives counted loss and not growing memory.
    """

    def __init__(self, request: Request, launches: Sequence[Launch], progress: Progress) -> None:
        self._request = request
        self._launches = launches
        self._progress = progress
        self._children: list[Child] = []
        self._connected: list[Child] = []
        self._early: deque[Tagged] = deque()
        self._syncs = itertools.count(1)
        self._stopping = False
        self._closed = threading.Event()

    def __enter__(self) -> Children:
        try:
            if any(launch.remote for launch in self._launches):
                threading.Thread(target=self._send_heartbeats, daemon=True).start()
            # One at a time, so that prompts for passwords do not mix. They attach side by side.
            for launch in self._launches:
                self._children.append(Child(launch))
                self._children[-1].connect(launch.request or self._request)
                self._connected.append(self._children[-1])
            if any((launch.request or self._request).fellow_streams for launch in self._launches):
                self._lead_search_for_carriers()
            self._await_starts()
            for child in self._children if self._request.fault and len(self._children) > 1 else ():
                child.order(do="restart-fault-clock")
        except BaseException:
            self._close(wait_for_detach=False)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._close(wait_for_detach=True)

    def records(self) -> Iterator[Tagged]:
        """A host that fails gives an ERROR record, and the others go on."""
        while self._early:
            yield self._early.popleft()
        while live := [child for child in self._children if not child.ended]:
            yield from self._read(live)

    def stop(self, grace: bool = False) -> None:
        self._stopping = True
        for child in self._connected:
            child.order(do="stop", grace=grace)

    def ask(self, host: int, order: Order) -> None:
        if (child := self._children[host]) in self._connected:
            child.order(do="ask", order=order._asdict())

    def release(self, host: int) -> None:
        if (child := self._children[host]) in self._connected:
            child.order(do="release")

    def hurry(self, seconds: float) -> None:
        for child in self._connected:
            child.order(do="hurry", seconds=seconds)

    def sync(self) -> int:
        number = next(self._syncs)  # collectors count their syncs the same way
        for child in self._connected:
            child.order(do="sync")
        return number

    def _lead_search_for_carriers(self) -> None:
        """No collector takes a step before the padding of all has arrived."""
        from pktrace.collect.carriers import STEPS

        for _ in range(STEPS):
            waiting = list(self._children)
            while waiting:
                for number, record in self._read(waiting):
                    if record.kind == Kind.ERROR:
                        raise error_in(record)
                    waiting = [child for child in waiting if child is not self._children[number]]
            for child in self._children:
                child.order(do="step")

    def _await_starts(self) -> None:
        starts: dict[int, Record] = {}
        while waiting := [child for number, child in enumerate(self._children) if number not in starts]:
            for number, record in self._read(waiting):
                if record.kind == Kind.START:
                    starts[number] = record
                elif number in starts:
                    self._early.append((number, record))
                elif record.kind == Kind.ERROR:
                    raise error_in(record)
                else:
                    raise TraceBroke(f"{self._launches[number].label} sent records before tracing began.")
        self._early.extendleft(sorted(starts.items(), reverse=True))

    def _read(self, children: Sequence[Child]) -> Iterator[Tagged]:
        readable = self._wait(children)
        for number, child in enumerate(self._children):
            if child not in children:
                continue
            try:
                if not readable:
                    raise TraceBroke(
                        f"{child.launch.label} did not answer when told to stop. It was cut off."
                    )
                if not child.stderr.closed and child.stderr.fileno() in readable:
                    child.read_stderr()
                if child.stdout.fileno() in readable:
                    yield from ((number, record) for record in self._records_of(child))
            except PktraceError as error:
                child.ended = True
                child.close_pipes()
                yield number, error_record(error)

    def _wait(self, children: Sequence[Child]) -> set[int]:
        """The descriptors that can be read. There are none if a stop has gone unanswered for too long."""
        poller = select.poll()
        for child in children:
            for pipe in (child.stdout, child.stderr):
                if not pipe.closed:
                    poller.register(pipe, select.POLLIN)
        while True:
            stopping = self._stopping
            if events := poller.poll(STOP_SECONDS * 1000):
                return {descriptor for descriptor, _ in events}
            if stopping:
                return set()

    def _records_of(self, child: Child) -> Iterator[Record]:
        prefix = f"{child.launch.label}: " if child.launch.remote else ""
        for record in child.read_records():
            if record.kind == Kind.ERROR:
                error = error_in(record)
                raise type(error)(f"{prefix}{error}")
            if record.kind == Envelope.PROGRESS:
                with contextlib.suppress(Malformed):
                    self._progress(f"{prefix}{loads(Message, record.payload).text}")
            elif record.kind < Envelope.SETTINGS or record.kind == Envelope.PADDING:
                yield record
            if record.kind == Kind.END:
                child.ended = True
                return

    def _send_heartbeats(self) -> None:
        """In a thread, because the consumer may be blocked for as long as it likes."""
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            for child in self._connected:
                child.order(do="stay")

    def _close(self, *, wait_for_detach: bool) -> None:
        self._closed.set()
        for child in self._children:
            child.close_pipes()
        for child in self._children:
            child.close(wait_for_detach=wait_for_detach)
