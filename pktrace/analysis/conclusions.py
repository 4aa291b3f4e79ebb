"""From a trace's packets to its conversations and findings, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Callable

from pktrace.analysis import headers as header_bytes
from pktrace.analysis.conversations import closing, losses
from pktrace.analysis.conversations.hosts import DROPS_ONLY, Hosts
from pktrace.analysis.conversations.index import Index
from pktrace.analysis.conversations.ledger import Ledger
from pktrace.analysis.conversations.talk import MAX_STEPS, Talk
from pktrace.analysis.conversations.troubles import Trouble
from pktrace.analysis.conversations.waits import SHORTEST_NS
from pktrace.analysis.places import absent_from_filters
from pktrace.analysis.repeats import Run
from pktrace.analysis.tables import Recent
from pktrace.model import (
    INJECTED,
    Call,
    Conclusion,
    Conversation,
    Event,
    Family,
    Header,
    Invocation,
    Packet,
    Summary,
    Tick,
)
from pktrace.words import counted

if TYPE_CHECKING:
    from pktrace.analysis.conversations.services import Naming
    from pktrace.filter.tree import Tree

MAX_OPEN = 8192  # conversations
MAX_KEPT = 100  # of the troubled ones, and of the others
IDLE_NS = 60_000_000_000  # then anything but an open TCP connection is over
_FIRST_SWEEP = 1024
_MAX_HELD = 4096
_MAX_HARMLESS = 2


class Concluder:
    """`filters` have narrowed the trace further. `on_conversation` gets each conversation once."""

    def __init__(
        self,
        *,
        all_drops: bool = False,
        filters: Sequence[Tree] = (),
        on_conversation: Callable[[Conversation], None] | None = None,
    ) -> None:
        self._hosts, self._ledger = Hosts(filters), Ledger()
        self._index = Index(self._hosts, self._close, self._add_unplaced)
        self._index.all_drops = self._all_drops = all_drops
        self._sides, self._talks = self._index.sides, self._index.talks
        self._on_conversation, self._is_narrowed = on_conversation, bool(filters)
        self._filters = filters
        # An ICMP error ends before the packet that caused it, and one that is alive needs the clock.
        self._held: list[list[Packet]] = []
        self._troubled: list[Conversation] = []
        self._healthy: list[Conversation] = []
        self._harmless: dict[object, Trouble] = {}
        self._count = self._forgotten = self._idle_check_ns = 0
        self._next_sweep = _FIRST_SWEEP
        self._first: Header | None = None
        self._names: Naming | None = None
        self._within: Recent[int, Invocation] = Recent(8 * MAX_OPEN)  # by packet

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if event.waiting:
                return
            packets = event.packets
            packet = packets[0]
            headers = packet.headers
            # Most packets of a busy trace are datagrams like the one before, and are only counted.
            if (
                headers
                and (side := self._sides.get(headers.flow))
                and packet.verdict is side.verdict
                and packet.legs is side.legs
                and side.packets > MAX_STEPS
                and not side.tcp
                and len(packets) == 1
                and not headers.info
                and packet.offsets_ns[-1] < SHORTEST_NS
            ):
                side.packets += 1
                side.route.packets += 1
                side.last_ns = packet.time_ns
                if type(event) is Run and all(log.offsets[-1] < SHORTEST_NS for log in event.logs):
                    side.packets += len(event.logs)
                    side.route.packets += len(event.logs)
                    side.last_ns = event.build(event.logs[-1]).packets[0].time_ns
                    return
            elif _must_wait(packets) and len(self._held) < _MAX_HELD:
                self._held.append(packets)
            else:
                self._add(packets)
            if type(event) is Run:
                for log in event.logs:
                    self.handle(event.build(log))
        elif isinstance(event, Tick):
            self._hosts.tick(event)
            held, self._held = self._held, []
            for packets in held:
                if packets[0].time_ns < self._hosts[packets[0].host].now_ns:
                    self._add(packets)
                else:
                    self._held.append(packets)
            if event.time_ns >= self._idle_check_ns:
                self._idle_check_ns = event.time_ns + IDLE_NS // 4
                self._close_idle()
        elif isinstance(event, Call):
            if self._all_drops or not event.verdict.routine:
                self._ledger.add(losses.of_call(event))
        elif isinstance(event, Header):
            self._hosts.start(event)
            self._first = self._first or event

    def conclude(self, summary: Summary, *, cut_short: bool = False) -> Conclusion:
        """With `cut_short`, later packets were kept from it."""
        self._hosts.end(summary, cut_short)
        while self._held:
            self._add(self._held.pop(0))
        for talk in list(self._talks):
            self._close(talk)
        # What follows from a drop on purpose has been folded into it, and is no finding either.
        findings = [each for each in self._ledger.findings() if each.cause != INJECTED]
        if self._within:
            from pktrace.analysis.conversations.within import with_calls

            findings = [with_calls(each, self._within, self._troubled) for each in findings]
        if not (findings or cut_short or self._is_narrowed):
            findings = list(summary.conclusion.findings)  # a probe's silence, where nothing accounts for it
        if naming := self._naming():
            findings = list(map(naming.with_names, findings))
        kept = self._troubled + self._healthy
        # A name that a later search domain resolved troubles nobody.
        named = {number for finding in findings for number in finding.conversations}
        kept = [replace(each, troubled=each.id in named) if _is_unknown_name(each) else each for each in kept]
        ranks = {
            number: rank
            for rank, finding in reversed(list(enumerate(findings)))
            for number in finding.conversations
        }
        kept.sort(key=lambda each: (not each.troubled, ranks.get(each.id, len(findings)), each.time_ns))
        absent = absent_from_filters([host.header for host in self._hosts.values()], self._filters)
        caveats = [f"The filter asks for what was not there: {each}." for each in absent] + self._caveats()
        doubt = "too many conversations were open at once" if self._forgotten else self._hosts.doubt
        return Conclusion(findings, kept, self._count, caveats, doubt, tuple(map(str, absent)))

    def _add(self, packets: Sequence[Packet]) -> None:
        if packets[0].within:
            self._within.keep(packets[0].id, packets[0].within)
        headers = packets[0].headers
        if headers and headers.flow.sport is None and (quoted := header_bytes.quoted(headers)):
            self._index.add_error(packets, quoted)
        else:
            self._index.add(packets)
        if len(self._talks) >= self._next_sweep:
            self._sweep()

    def _add_unplaced(self, trouble: Trouble) -> None:
        losses.name_subject(trouble, None, is_reply=False)
        self._ledger.add(trouble)

    def _close_idle(self) -> None:
        for talk in list(self._talks):
            last = talk.sides[0].last or talk.sides[1].last or talk.sides[0].error
            is_idle = last and self._hosts[last.host].now_ns - talk.last_ns > IDLE_NS
            if is_idle and (talk.kind != "tcp" or talk.has_ended()):
                self._close(talk)

    def _sweep(self) -> None:
        """Closes those that have ended, and if that makes too little room, those that are idle longest."""
        talks = sorted(self._talks, key=lambda talk: talk.last_ns)
        for talk in talks[: len(talks) * 3 // 4]:  # the last ACKs of the newest may still come
            if talk.has_ended():
                self._close(talk)
        if len(self._talks) > MAX_OPEN * 3 // 4:
            for talk in [each for each in talks if each in self._talks][: len(self._talks) - MAX_OPEN // 2]:
                self._forgotten += bool(talk.id)
                self._close(talk, judges_silence=False)
        self._next_sweep = min(max(2 * len(self._talks), _FIRST_SWEEP), MAX_OPEN)

    def _close(self, talk: Talk, judges_silence: bool = True) -> None:
        self._index.remove(talk)
        self._hosts.look_for_replies(talk)
        conversation, troubles, harmless = closing.close(talk, self._hosts, judges_silence=judges_silence)
        if conversation and (naming := self._naming()):
            naming.add_names(conversation, troubles)
        talk.dissolve()
        for trouble in troubles:
            if conversation and trouble.subcause == "nxdomain":
                self._ledger.add_unknown_name(trouble, conversation)
            else:
                self._ledger.add(trouble)
        for trouble in harmless:
            if known := self._harmless.get(trouble.key):
                known.absorb(trouble)
            elif len(self._harmless) < _MAX_HARMLESS:
                self._harmless[trouble.key] = trouble
        if conversation:
            self._count += 1
            if self._within:
                from pktrace.analysis.conversations.within import first_call

                conversation.within = first_call(conversation, self._within)
            self._ledger.learn_of_lookup(conversation)
            kept = self._troubled if conversation.troubled else self._healthy
            if len(kept) < MAX_KEPT:
                kept.append(conversation)
            if self._on_conversation:
                self._on_conversation(conversation)

    def _naming(self) -> Naming | None:
        """None until a cluster has been listed."""
        if not self._names and self._first and self._first.owners:
            from pktrace.analysis.conversations.services import Naming

            self._names = Naming(self._first, self._hosts)
        return self._names

    def _caveats(self) -> list[str]:
        caveats = [DROPS_ONLY] if self._hosts.blindness == DROPS_ONLY else list(self._hosts.caveats)
        caveats += [
            f"No finding, as TCP got over it: {each.headline} ({counted(each.packets, 'packet')})."
            for each in self._harmless.values()
        ]
        caveats += self._names.caveats() if self._names else ()
        if self._forgotten:
            caveats.append(
                f"More than {MAX_OPEN:,} conversations were open at once, so {self._forgotten:,} were "
                "forgotten before they ended. Their drops count, but not their silence. Narrow the filter."
            )
        if self._ledger.left_out:
            caveats.append(
                f"{self._ledger.left_out:,} packets and calls had still other causes. Narrow the filter."
            )
        return caveats


def _must_wait(packets: Sequence[Packet]) -> bool:
    headers = packets[0].headers
    if headers and headers.flow.sport is None and header_bytes.is_error(headers):
        return True
    return any(packet.verdict.unread or packet.verdict.kind == "pending" for packet in packets)


def _is_unknown_name(conversation: Conversation) -> bool:
    return bool(conversation.troubled and conversation.dns and conversation.dns.result == "NXDOMAIN")
