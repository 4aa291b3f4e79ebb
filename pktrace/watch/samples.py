"""Judges the first drop of each kind by the rules of a trace, from the little that its log has."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.collect.queries.host import HostQueries
from pktrace.collect.queries.names import Lookups
from pktrace.collect.queries.thread import kind_of
from pktrace.config.changes.history import History
from pktrace.kernel.host import monotonic_shift
from pktrace.model import Family, Header, Packet, SocketFailure
from pktrace.packets.builder import Builder
from pktrace.packets.families import Families
from pktrace.packets.gather import Gathered
from pktrace.packets.logs import Log, each_note
from pktrace.packets.tables import Recent, Tables
from pktrace.stream.records import Kind, Names, Order, Record, Start, Status, events_record

_CLOCK_STEP_NS = 1_000_000
_GONE_NAMESPACES = 256  # keep their names, for findings that are still to be told
_FEW = 16  # of the latest names, for a recording where it is not known which one it needs


class Samples:
    def __init__(self, start: Start, history: History | None = None) -> None:
        self._start, self._tables, self._shift = start, Tables(), monotonic_shift()
        self._builder, self._lookups, self._families = Builder(0, 1, self._tables), Lookups(), Families()
        self._queries = HostQueries(start, lambda _digest, _handle: False, Budget(burst_seconds=60), history)
        header = self._builder.feed(start)[0]
        assert isinstance(header, Header)
        self.header = header
        self._cookies: dict[int, int] = {}  # the latest of each inode
        self._gone: deque[int] = deque()
        self._logs: Recent[int, tuple[Log, bytes]] = Recent(4 * abi.MAX_KINDS)

    @property
    def clock_offset(self) -> int:
        return self._start.clock_offset

    def follow_the_clock(self) -> None:
        """A watch outlasts steps of the clock, and the host's sleep."""
        offset = time.time_ns() - time.monotonic_ns() + self._shift
        if abs(offset - self._start.clock_offset) > _CLOCK_STEP_NS:
            self._start = self._start._replace(clock_offset=offset)
            self._builder.feed(self._start)

    def learn(self, names: Names) -> None:
        self._builder.feed(names)
        self._queries.learn(names)

    def ask(self, order: Order) -> None:
        if answer := self._queries.obey(order):
            self._builder.feed(answer)

    def add(self, events: list[bytes]) -> None:
        if tables := self._lookups.resolve(events):
            self.learn(Names(**tables))
        for event in events:
            if event[0] == abi.EVENT_PACKET:
                if logs := self._families.add(Log(event, 0, len(event))):
                    self._logs.keep(logs[0].id, (logs[0], event))
                else:  # an early part of a log
                    self._queries.consider(event)
            elif event[0] == abi.EVENT_NAMESPACE:
                self._forget_its_forerunner(abi.NAMESPACE_EVENT.read(event))

    def _forget_its_forerunner(self, new: abi.NamespaceEvent) -> None:
        """The kernel reuses the inodes of namespaces that have gone. A busy host makes thousands a day."""
        if (earlier := self._cookies.get(new.inode, new.cookie)) != new.cookie:
            self._gone.append(earlier)
        self._cookies[new.inode] = new.cookie
        if len(self._gone) > _GONE_NAMESPACES:
            self._tables.forget_namespace(cookie := self._gone.popleft())
            self._queries.forget_namespace(cookie)

    def __contains__(self, number: int) -> bool:
        return number in self._logs

    def judge(self, number: int, *, asking: bool = False) -> Packet:
        """With `asking`, the rules may put their questions to the host."""
        log, event = self._logs[number]
        if asking and (answers := self._queries.consider(event, kind_of(event))):
            self._builder.feed(answers)
        family = self._builder.feed(Gathered([[log]]))[0]
        assert isinstance(family, Family)
        return family.packets[0]

    def failure(self, event: abi.FailureEvent) -> SocketFailure:
        [failure] = self._builder.feed(event)
        assert isinstance(failure, SocketFailure)
        return failure

    def event(self, number: int) -> bytes:
        return self._logs[number][1]

    def recording(
        self, events: Sequence[bytes], netns_cookie: int, time_ns: int, *others: int
    ) -> list[Record]:
        """Of events in one namespace that began at that time, with the names that they need.

        `others` are the cookies of namespaces that they only mention.
        """
        tables, since = self._tables, time_ns - self.clock_offset
        name, start = tables.namespaces.get(netns_cookie), self._start._replace(time=since, drops_only=True)
        unnamed = [each for each in tables.ways_in if each.isdecimal() or each == start.host_netns]
        names = Names(
            reasons=tables.reasons,
            symbols=tables.symbols,
            evidence=tables.evidence,
            namespaces={c: tables.namespaces[c] for c in (netns_cookie, *others) if c in tables.namespaces},
            sockets=dict(list(tables.owners.items())[-_FEW:]),
            ways_in={
                each: tables.ways_in[each]
                for each in ([name] if name else unnamed[-_FEW:])
                if each in tables.ways_in
            },
            answers=tables.answers_in(netns_cookie),
        )
        end = Status(max(time.time_ns() - self.clock_offset, since), 0, 0, 0, 0, 0)
        return [
            Record.of(Kind.START, start._replace(names=Names(functions=start.names.functions))),
            Record.of(Kind.NAMES, names),
            events_record(events),
            Record.of(Kind.END, end),
        ]

    def is_from_a_card(self, number: int) -> bool:
        log, _ = self._logs[number]
        return any(kind == abi.NOTE_DRIVER for kind, _, _ in each_note(log.notes, log.first_hop))

    def discard(self, number: int) -> None:
        self._logs.pop(number, None)
