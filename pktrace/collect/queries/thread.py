"""The thread in which inquiry.py runs, and the logs that wait for it.

The queue and the time are shared between the kinds of drop, so that a flood of one starves no other.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from queue import PriorityQueue
from typing import TYPE_CHECKING, Callable, NamedTuple

from pktrace import abi
from pktrace.collect.queries.budget import Budget, has_room
from pktrace.packets.tables import Recent
from pktrace.stream.records import RING_HEADER, Kind, Message, Names, Order, Record, Start

if TYPE_CHECKING:
    from pktrace.collect.queries.host import RuleCheck
    from pktrace.config.changes.history import History

MAX_WAITING = 2048  # of one kind alone
ROUND = 64  # so many of one kind keep their order among the others; the rest of a flood lets those pass
PATIENCE_SECONDS = 20.0  # for the answers, when the trace ends or is asked to catch up
_POLL_SECONDS = 0.2
_HURRIED = (
    "The signal left no time to ask the host about the last drops ({:,}), so they may lack a rule's text or "
    "other details. Give it more time with --catch-up SECONDS."
)
_AT_ONCE = -1  # the round of what logs refer to
_NOT_A_PACKETS_ID = 1 << 63  # in the event of a rule that has translated or queued
_PARTICULAR_NOTES = (abi.NOTE_SENDER, abi.NOTE_SOCKET, abi.NOTE_READER, abi.NOTE_RUN)
_UNASKED = (
    "Some types of drop come faster than the host can be asked about them, so those may lack a rule's text "
    "or other details. Narrow the filter."
)


class _Item(NamedTuple):
    round: int
    serial: int
    contents: tuple[Names | Order | bytes, ...] = ()  # none ends the thread
    kind: Hashable = None
    log: bytes = b""  # the last of the contents, if it is not in the stream yet
    time: int = 0


@dataclass
class _Line:
    """The items of one kind that wait."""

    length: int = 0
    turn: int = 0  # of the next one; there are ROUND turns in a round


def kind_of(log: bytes) -> Hashable:
    """What logs with like questions share: the namespace, the place and reason of a drop, the NAT rules."""
    head = abi.PACKET_EVENT.read(log)
    at = abi.PACKET_EVENT.size + abi.HOP.size * head.hops
    end, place_at, marks = at + head.notes_size, 0, list[object]()
    while at < end and log[at + 1]:  # by hand, since every drop of a flood comes here
        if log[at] == abi.NOTE_PLACE:
            place_at = at
        elif log[at] == abi.NOTE_DROP:
            drop = abi.DROP_NOTE.read(log, at)
            marks += drop.location, drop.reason
        elif log[at] == abi.NOTE_RULE:
            marks.append(abi.LINK_NOTE.read(log, at).id)
        at += 8 * log[at + 1]
    return head.ending, place_at and abi.PLACE_NOTE.read(log, place_at).netns_cookie, *marks


def _look_of(log: bytes) -> Hashable:
    """Its functions and its notes, without whose socket and process it had."""
    head = abi.PACKET_EVENT.read(log)
    start = abi.PACKET_EVENT.size
    at = start + abi.HOP.size * head.hops
    end, parts = at + head.notes_size, [log[start : at : abi.HOP.size], log[start + 1 : at : abi.HOP.size]]
    while at < end and (size := 8 * log[at + 1]):
        if log[at] not in _PARTICULAR_NOTES:
            parts.append(log[at : at + size])
        at += size
    return head.first_hop, *parts


def _is_rule(event: bytes) -> bool:
    return event[0] in (abi.EVENT_RULE, abi.EVENT_NEW_RULE)


def _id_in(event: bytes) -> int:
    return (abi.RULE_EVENT.read(event) if _is_rule(event) else abi.PACKET_EVENT.read(event)).id


def _which_rule(event: bytes) -> Hashable:
    rule = abi.RULE_EVENT.read(event)
    return rule.netns_cookie, rule.generation


class QueryThread:
    """`wake` is called from the thread when `records` has something."""

    def __init__(
        self, start: Start, position: RuleCheck, wake: Callable[[], None], history: History | None = None
    ) -> None:
        self._start, self._position, self._wake, self._history = start, position, wake, history
        self._budget = Budget()
        self._inbox: PriorityQueue[_Item] = PriorityQueue()
        self._serials, self._round = itertools.count(), 0
        self._lines: dict[Hashable, _Line] = {}
        self._length = 0  # of all the lines
        self._waiting: dict[int, _Item] = {}  # the held logs by their serials, oldest first
        self._earlier: Recent[int, list[bytes]] = Recent(1024)  # by packet: its log's parts, and its rule
        # The kernel frees the last segment of most connections as a drop. These looks have proved to be that.
        self._harmless: Recent[Hashable, None] = Recent(256)
        self._outbox: deque[Names | _Item | Exception] = deque()
        self._progress = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_complained = False
        self._is_overloaded = False

    @property
    def oldest_time(self) -> int | None:
        return next((item.time for item in self._waiting.values()), None)

    def tell(self, content: Names | bytes) -> None:
        """Names, or an event that is in the stream already."""
        if isinstance(content, Names) or content[0] == abi.EVENT_NAMESPACE:
            self._inbox.put(_Item(_AT_ONCE, next(self._serials), (content,)))
        elif (number := _id_in(content)) & _NOT_A_PACKETS_ID == 0:
            (self._earlier.get(number) or self._earlier.keep(number, [])).append(content)
        elif self._join_line(kind := _which_rule(content)) is not None:
            self._inbox.put(_Item(_AT_ONCE, next(self._serials), (content,), kind))
        if self._inbox.qsize() > MAX_WAITING // 8:
            self._run_in_thread()

    def hold(self, log: bytes, time: int) -> bool:
        """False if it needs no answers, or cannot wait and has to make do with those that there are."""
        earlier = self._earlier.pop(_id_in(log), [])
        if self._harmless and not earlier and _look_of(log) in self._harmless:
            return False
        kind = kind_of(log), *map(_which_rule, filter(_is_rule, earlier))
        if not self._budget.allows(kind) or (its_round := self._join_line(kind)) is None:
            self._is_overloaded = True
            return False
        item = _Item(its_round, next(self._serials), (*earlier, log), kind, log, time)
        self._waiting[item.serial] = item
        self._inbox.put(item)
        self._run_in_thread()
        return True

    def ask(self, order: Order, time: int) -> None:
        """The end of the trace waits for its answer as for a log's."""
        if self._budget.allows(order.question) and (its_round := self._join_line(order.question)) is not None:
            item = _Item(its_round, next(self._serials), (order,), order.question, b"", time)
            self._waiting[item.serial] = item
            self._inbox.put(item)
            self._run_in_thread()

    def renew_budget(self) -> None:
        """For the last orders, when nothing is traced that they could hold up."""
        self._budget.renew()

    def _join_line(self, kind: Hashable) -> int | None:
        """The round in which its turn comes. None if that kind has its share of the queue."""
        line = self._lines.get(kind) or _Line()
        if not has_room(line.length, self._length, MAX_WAITING):
            return None
        turn = max(line.turn, self._round * ROUND)
        self._lines[kind], line.turn = line, turn + 1
        line.length += 1
        self._length += 1
        return turn // ROUND

    def _leave_line(self, item: _Item) -> None:
        self._round = max(self._round, item.round)
        self._length -= 1
        self._lines[item.kind].length -= 1
        if not self._lines[item.kind].length:
            del self._lines[item.kind]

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
                if is_hurried and (drops := sum(bool(item.log) for item in self._waiting.values())):
                    yield Record.of(Kind.NOTICE, Message(_HURRIED.format(drops)))
                unanswered, self._waiting = list(self._waiting.values()), {}
                yield _events(unanswered)
        if self._is_overloaded and not self._has_complained:
            self._has_complained = True
            yield Record.of(Kind.NOTICE, Message(_UNASKED))

    def close(self) -> None:
        self._inbox.put(_Item(_AT_ONCE, next(self._serials)))

    def _finished(self) -> Iterator[Record]:
        logs: list[_Item] = []
        for item in (self._outbox.popleft() for _ in range(len(self._outbox))):
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Names):
                yield from [_events(logs)] if logs else []  # they go with the earlier answers
                yield Record.of(Kind.NAMES, item)
                logs = []
            else:
                self._leave_line(item)
                logs += [item] if self._waiting.pop(item.serial, None) else []
        yield from [_events(logs)] if logs else []

    def _run_in_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="pktrace-inquiry", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            from pktrace.collect.queries.host import (
                HostQueries,
            )  # only now: a trace without drops never needs it

            inquiry = HostQueries(self._start, self._position, self._budget, self._history)
            while (item := self._inbox.get()).contents:
                for content in item.contents:
                    if isinstance(content, Names):
                        inquiry.learn(content)
                    elif isinstance(content, Order):
                        self._outbox += filter(None, [inquiry.obey(content)])
                    elif names := inquiry.consider(content, item.kind):
                        self._outbox.append(names)
                if item.log and inquiry.was_delivered:
                    self._harmless.keep(_look_of(item.log), None)
                if inquiry.has_lacked_time:
                    self._is_overloaded = True
                if item.kind is not None:
                    self._outbox.append(item)
                if item.serial in self._waiting:
                    self._progress.set()
                    self._wake()
        except Exception as error:
            self._outbox.append(error)
            self._progress.set()
            self._wake()


def _events(items: list[_Item]) -> Record:
    logs = (item.log for item in items if item.log)
    return Record(
        Kind.EVENTS, b"".join(RING_HEADER.pack(len(log), 0) + log + bytes(-len(log) % 8) for log in logs)
    )
