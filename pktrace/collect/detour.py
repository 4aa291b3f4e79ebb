"""The thread in which inquiry.py runs, and the logs that wait for it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Callable, NamedTuple

from pktrace.collect.budget import Budget
from pktrace.stream.records import RING_HEADER, Kind, Message, Names, Record, Start

if TYPE_CHECKING:
    from pktrace.collect.inquiry import RuleCheck

MAX_WAITING = 2048
PATIENCE_SECONDS = 20.0  # for the answers, when the trace ends or is asked to catch up
_POLL_SECONDS = 0.2
_HURRIED = (
    "The signal left no time to ask the host about the last drops ({:,}), so they may lack a rule's text or "
    "other details. Give it more time with --catch-up SECONDS."
)
_UNASKED = (
    "Drops come faster than the host can be asked about them, so some lack a rule's text or other details. "
    "Narrow the filter."
)


class _Item(NamedTuple):
    content: Names | bytes
    is_held: bool = False  # a log that is not in the stream yet
    time: int = 0


class Detour:
    """`wake` is called from the thread when `records` has something."""

    def __init__(self, start: Start, position: RuleCheck, wake: Callable[[], None]) -> None:
        self._start, self._position, self._wake = start, position, wake
        self._budget = Budget()
        self._inbox: SimpleQueue[_Item | None] = SimpleQueue()
        self._waiting: deque[_Item] = deque()  # the held logs, oldest first
        self._outbox: deque[Names | _Item | Exception] = deque()
        self._progress = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_complained = False
        self._is_overloaded = False

    @property
    def oldest_time(self) -> int | None:
        return self._waiting[0].time if self._waiting else None

    def tell(self, content: Names | bytes) -> None:
        """Names, or an event that is in the stream already."""
        if isinstance(content, Names) or self._inbox.qsize() < 2 * MAX_WAITING:
            self._inbox.put(_Item(content))
        if self._inbox.qsize() > MAX_WAITING // 8:
            self._run_in_thread()

    def hold(self, log: bytes, time: int) -> bool:
        """False if it cannot wait for answers, and has to make do with those that there are."""
        if len(self._waiting) >= MAX_WAITING or not self._budget.allows():
            self._is_overloaded = True
            return False
        self._waiting.append(item := _Item(log, True, time))
        self._inbox.put(item)
        self._run_in_thread()
        return True

    def records(
        self, patient: bool = False, goes_on: Callable[[int], bool] = lambda _waiting: True
    ) -> Iterator[Record]:
        """The answers so far, and their logs. With `patient`, all logs: they wait while `goes_on`."""
        answered_at = time.monotonic()
        while True:
            self._progress.clear()
            yield from self._finished()
            if not (patient and self._waiting):
                break
            is_hurried = not goes_on(len(self._waiting))
            if not is_hurried and self._progress.wait(_POLL_SECONDS):
                answered_at = time.monotonic()
            elif is_hurried or time.monotonic() - answered_at > PATIENCE_SECONDS:
                if is_hurried:
                    yield Record.of(Kind.NOTICE, Message(_HURRIED.format(len(self._waiting))))
                yield _events([self._waiting.popleft() for _ in range(len(self._waiting))])
        if self._is_overloaded and not self._has_complained:
            self._has_complained = True
            yield Record.of(Kind.NOTICE, Message(_UNASKED))

    def close(self) -> None:
        self._inbox.put(None)

    def _finished(self) -> Iterator[Record]:
        logs: list[_Item] = []
        for item in (self._outbox.popleft() for _ in range(len(self._outbox))):
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Names):
                yield from [_events(logs)] if logs else []  # they go with the earlier answers
                yield Record.of(Kind.NAMES, item)
                logs = []
            elif self._waiting and item is self._waiting[0]:
                logs.append(self._waiting.popleft())
        yield from [_events(logs)] if logs else []

    def _run_in_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="pktrace-inquiry", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            from pktrace.collect.inquiry import Inquiry  # only now: a trace without drops never needs it

            inquiry = Inquiry(self._start, self._position, self._budget)
            while item := self._inbox.get():
                if isinstance(item.content, Names):
                    inquiry.learn(item.content)
                elif names := inquiry.consider(item.content):
                    self._outbox.append(names)
                if item.is_held:
                    self._outbox.append(item)
                    self._progress.set()
                    self._wake()
        except Exception as error:
            self._outbox.append(error)
            self._progress.set()
            self._wake()


def _events(items: list[_Item]) -> Record:
    logs = (item.content for item in items if isinstance(item.content, bytes))
    return Record(
        Kind.EVENTS, b"".join(RING_HEADER.pack(len(log), 0) + log + bytes(-len(log) % 8) for log in logs)
    )
