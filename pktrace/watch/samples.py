"""Judges the first drop of each kind by the rules of a trace, from the little that its log has."""

from __future__ import annotations

import re
from dataclasses import replace

from pktrace import abi
from pktrace.analysis.drops import Doubt
from pktrace.analysis.families import Families
from pktrace.analysis.gather import Gathered
from pktrace.analysis.logs import Log, each_note
from pktrace.analysis.packets import Builder
from pktrace.analysis.tables import Recent
from pktrace.collect.budget import Budget
from pktrace.collect.detour import kind_of
from pktrace.collect.inquiry import Inquiry
from pktrace.collect.names import Lookups
from pktrace.model import Family, Header, Packet
from pktrace.stream.records import Names, Start

# These blame lost events or the kernel for the lack of a path, which a sample never has.
_DOUBTS = re.compile(rf" ?({re.escape(Doubt({}, True).text())}|pktrace cannot tell more without).*")


class Samples:
    def __init__(self, start: Start) -> None:
        self._builder, self._lookups, self._families = Builder(0, 1), Lookups(), Families()
        self._inquiry = Inquiry(start, lambda _digest, _handle: False, Budget())
        header = self._builder.feed(start)[0]
        assert isinstance(header, Header)
        self.header = header
        self._logs: Recent[int, tuple[Log, bytes]] = Recent(4 * abi.MAX_KINDS)

    def learn(self, names: Names) -> None:
        self._builder.feed(names)
        self._inquiry.learn(names)

    def add(self, events: list[bytes]) -> None:
        if tables := self._lookups.resolve(events):
            self.learn(Names(**tables))
        for event in events:
            if event[0] == abi.EVENT_PACKET:
                if logs := self._families.add(Log(event, 0, len(event))):
                    self._logs.keep(logs[0].id, (logs[0], event))
                else:  # an early part of a log
                    self._inquiry.consider(event)

    def __contains__(self, number: int) -> bool:
        return number in self._logs

    def judge(self, number: int, *, asking: bool = False) -> Packet:
        """With `asking`, the rules may put their questions to the host."""
        log, event = self._logs[number]
        if asking and (answers := self._inquiry.consider(event, kind_of(event))):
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
