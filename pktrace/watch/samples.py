"""Judges the first drop of each kind by the rules of a trace, from the little that its log has."""

from __future__ import annotations

import re
from dataclasses import replace

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.collect.queries.host import HostQueries
from pktrace.collect.queries.names import Lookups
from pktrace.collect.queries.thread import kind_of
from pktrace.model import Family, Header, Packet
from pktrace.packets.builder import Builder
from pktrace.packets.drops import Doubt
from pktrace.packets.families import Families
from pktrace.packets.gather import Gathered
from pktrace.packets.logs import Log, each_note
from pktrace.packets.tables import Recent
from pktrace.stream.records import Names, Start

# These blame lost events or the kernel for the lack of a path, which a sample never has.
_DOUBTS = re.compile(rf" ?({re.escape(Doubt({}, True).text())}|pktrace cannot tell more without).*")


class Samples:
    def __init__(self, start: Start) -> None:
        self._builder, self._lookups, self._families = Builder(0, 1), Lookups(), Families()
        self._queries = HostQueries(start, lambda _digest, _handle: False, Budget())
        header = self._builder.feed(start)[0]
        assert isinstance(header, Header)
        self.header = header
        self._logs: Recent[int, tuple[Log, bytes]] = Recent(4 * abi.MAX_KINDS)

    def learn(self, names: Names) -> None:
        self._builder.feed(names)
        self._queries.learn(names)

    def add(self, events: list[bytes]) -> None:
        if tables := self._lookups.resolve(events):
            self.learn(Names(**tables))
        for event in events:
            if event[0] == abi.EVENT_PACKET:
                if logs := self._families.add(Log(event, 0, len(event))):
                    self._logs.keep(logs[0].id, (logs[0], event))
                else:  # an early part of a log
                    self._queries.consider(event)

    def __contains__(self, number: int) -> bool:
        return number in self._logs

    def judge(self, number: int, *, asking: bool = False) -> Packet:
        """With `asking`, the rules may put their questions to the host."""
        log, event = self._logs[number]
        if asking and (answers := self._queries.consider(event, kind_of(event))):
            self._builder.feed(answers)
        family = self._builder.feed(Gathered([[log]]))[0]
        assert isinstance(family, Family)
        packet = family.packets[0]
        explanation = _DOUBTS.sub("", packet.verdict.explanation)
        return replace(packet, verdict=packet.verdict._replace(explanation=explanation, untraced=()))

    def is_from_a_card(self, number: int) -> bool:
        log, _ = self._logs[number]
        return any(kind == abi.NOTE_DRIVER for kind, _, _ in each_note(log.notes, log.first_hop))

    def discard(self, number: int) -> None:
        del self._logs[number]
