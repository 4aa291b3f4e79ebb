"""The stage that turns a family's logs into the model's packets."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pktrace import abi
from pktrace.analysis import headers as header_bytes
from pktrace.analysis.details import Details
from pktrace.analysis.fates import is_stuck
from pktrace.analysis.gather import Alive, Gathered, Item, RuleMet
from pktrace.analysis.hops import Hops
from pktrace.analysis.invocations import Invocations
from pktrace.analysis.judge import Judge
from pktrace.analysis.logs import Log, checked_time, each_note
from pktrace.analysis.relevance import went_astray
from pktrace.analysis.repeats import Pattern, Repeats, Run, run_length
from pktrace.analysis.story import Story
from pktrace.analysis.surroundings import Recorded
from pktrace.analysis.tables import Recent, Tables
from pktrace.analysis.ties import Retransmissions, Stragglers
from pktrace.model import (
    HOST,
    INJECTED,
    Call,
    Change,
    Event,
    Family,
    Flow,
    Header,
    Headers,
    Invocation,
    Leg,
    Link,
    Notice,
    Packet,
    Summary,
    Tick,
    Verdict,
    path_of,
)
from pktrace.stream.records import Names, Start
from pktrace.subsystems import calls, skb, tcp
from pktrace.subsystems.case import last_stage
from pktrace.subsystems.declarations import UNWRAPS, WRAPS
from pktrace.subsystems.light import runs_for_each_rule
from pktrace.subsystems.rules import REVIEWERS

_RELATIONS = {abi.RELATION_FRAGMENT: "fragment", abi.RELATION_SEGMENT: "segment"}
_CONTEXTS = {abi.PACKET_REPLY: "reply", abi.PACKET_SOLICITATION: "solicitation"}
_CAPPED = (
    f"A packet met so many firewall rules that its hops for them end at the {abi.LONG_PATH}th. "
    "Its verdict is not affected. A new trace would leave them out; --exhaustive keeps every hop."
)
_PATH_LIFE_NS = 60_000_000_000
_CONTEXT_FLAGS = sum(_CONTEXTS)


class Builder:
    """With `runs`, it gives a Run for datagrams that repeat each other."""

    def __init__(
        self,
        host_number: int,
        hosts: int,
        tables: Tables | None = None,
        surroundings: Recorded | None = None,
        *,
        runs: bool = False,
    ) -> None:
        self._runs = runs
        self._host, self._clock_offset, self._drops_only = "", 0, False
        self._tables = tables or Tables()
        self._surroundings = surroundings or Recorded(self._tables)
        self._judge = Judge(self._tables, self._surroundings)
        self._details = Details((), (), self._tables)
        # Several hosts take turns with the ids, so that an id is known before its packet is.
        self._stride, self._first = hosts, host_number + 1 - hosts
        self._shapes: Recent[object, tuple[Story]] = Recent(512)  # a fresh tuple is the packets' `shape`
        self._stories: Recent[object, Story] = Recent(512)
        self._paths: Recent[object, tuple[Leg, ...]] = Recent(512)
        self._retransmissions = Retransmissions()
        self._stragglers = Stragglers()
        self._repeats, self._forget_at_ns = Repeats(), 0
        self._invocations = Invocations()
        self._has_to_mention_cap = False
        self._notices: list[Notice] = []
        self._alive: list[Packet] | None = None  # under --drops, until the next tick
        self._stuck = 0

    def feed(self, item: Item) -> Sequence[Event]:
        if isinstance(item, Gathered):
            events: Sequence[Event]
            if item.waiting or self._drops_only:
                events = [event for logs in item.families if (event := self._event(logs, item.waiting))]
            else:
                events = self._ended(item.families)
            if self._notices:
                notices, self._notices = self._notices, []
                events = [*notices, *events]
            return [*events, *self._returned()] if self._invocations.due else events
        if isinstance(item, abi.InvocationEvent):
            self._invocations.returned(self._public_id(item.id), item)
            return self._returned()
        if isinstance(item, Names):
            self._tables.add(item)
        elif isinstance(item, Alive):
            self._alive = [self._packet(log, None) for log in item.logs if log.flags & abi.PACKET_MATCHED]
        elif isinstance(item, Tick):
            if item.time_ns >= self._forget_at_ns:
                self._forget_paths(item.time_ns)
            if self._alive is not None:
                self._stuck, self._alive = sum(is_stuck(each, item.time_ns) for each in self._alive), None
            item.stuck = self._stuck
            return [item]
        elif isinstance(item, RuleMet):
            self._judge.learn_rule(item.event)
        elif isinstance(item, Summary) and self._tables.host_netns and not self._tables.is_host_name_taken:
            return [replace(item, host_namespaces=frozenset([self._tables.host_netns]))]
        else:
            return [self._start(item) if isinstance(item, Start) else item]
        return []

    def _returned(self) -> list[Invocation]:
        due, self._invocations.due = self._invocations.due, []
        return due

    def _within(self, story: Story) -> Invocation | None:
        if not story.within or not (function := self._tables.uprobes.get(story.within.function)):
            return None
        return self._invocations.named(self._public_id(story.within.id), self._host, function, story.sender)

    def _forget_paths(self, now_ns: int) -> None:
        """Those through namespaces that are gone would fill the caches. The others soon come back."""
        self._forget_at_ns, self._repeats = now_ns + _PATH_LIFE_NS, Repeats()
        self._shapes.clear()
        self._stories.clear()

    def _start(self, start: Start) -> Header:
        self._host, self._clock_offset, self._drops_only = start.host, start.clock_offset, start.drops_only
        self._has_to_mention_cap = start.caps_hops
        self._invocations.clock_offset = start.clock_offset
        self._tables.add(start.names)
        self._tables.has_evidence = start.has_evidence
        self._tables.host_netns = start.host_netns
        self._tables.is_host_name_taken |= start.is_host_name_taken
        self._tables.places.note("netns", start.host_netns, start.host_netns and HOST)
        self._details = Details(start.details, start.fields, self._tables)
        return Header(
            host=start.host,
            kernel=start.kernel,
            filter=start.filter,
            backend=start.backend,
            functions_found=start.functions.found,
            functions_attached=start.functions.attached,
            time_ns=checked_time(start.time + start.clock_offset),
            returns=start.returns,
            drops_only=start.drops_only,
            light=start.light,
            caps_hops=start.caps_hops,
            left_out=frozenset(start.left_out or ()),
            functions=frozenset(self._tables.names),
            filter_tree=start.filter_tree,
            way_in=self._surroundings.way_in,
            owners=self._tables.cluster.owners,
            services=self._tables.cluster.services,
            hosts=self._stride,
            reasons=self._tables.reasons,
            places=self._tables.places,
        )

    def _public_id(self, number: int) -> int:
        return number * self._stride + self._first

    def _ended(self, families: list[list[Log]]) -> list[Event]:
        events: list[Event] = []
        at = 0
        while at < len(families):
            logs = families[at]
            log, at = logs[0], at + 1
            shape = len(logs) == 1 and log.is_ordinary() and self._shapes.get((log.steps, log.notes, 0))
            if shape and (pattern := self._repeats.find(log, shape[0])):
                family = self._repeat(shape, pattern, log)
                if self._runs and pattern.is_datagram and (length := run_length(families, at, shape[0])):
                    rest = [each[0] for each in families[at : at + length]]
                    family, at = Run(family, rest, partial(self._repeat, shape, pattern)), at + length
                events.append(family)
            elif event := self._event(logs, False):
                events.append(event)
                if shape and isinstance(event, Family) and self._repeats.has_recurred(log, shape[0]):
                    self._learn(log, shape[0], event.packets[0])
        return events

    def _repeat(self, shape: tuple[Story], pattern: Pattern, log: Log) -> Family:
        """Exactly what `_event` would give."""
        story = shape[0]
        verdict, first_sight, last_sight, is_datagram = pattern
        first, number = first_sight.headers_in(log.headers), log.id * self._stride + self._first
        last = last_sight.headers_in(log.headers) if last_sight else first
        time_ns, hops = checked_time(log.time + self._clock_offset), Hops(log, story, None, self._details)
        # By position, since keywords would cost a tenth of the reader's time.
        packet = Packet(
            number, self._host, time_ns, True, True, verdict, story.legs, hops, log.offsets, first, last
        )
        packet.sender, packet.shape = story.sender, shape
        if not is_datagram:
            self._stragglers.review(packet)
            if links := self._links(log, story, number, first, verdict):
                packet.links = links
                self._review([packet])
        return Family([packet])

    def _review(self, packets: list[Packet]) -> None:
        for review in REVIEWERS:
            review(packets, self._surroundings)

    def _learn(self, log: Log, story: Story, packet: Packet) -> None:
        is_plain = (
            packet.complete
            and packet.shape
            and not (packet.context or packet.within)
            and not _needs_review(packet)
        )
        if is_plain and self._judge.is_settled(log, story, packet.last_headers):
            self._repeats.learn(log, story, packet)

    def _event(self, logs: Sequence[Log], waiting: bool) -> Family | Call | None:
        log = logs[0]
        if log.ending == abi.END_CALL:
            return self._call(log)
        packets = [first := self._packet(log, None)]
        if len(logs) > 1:
            built = {log.id: first}
            for each in logs[1:]:
                built[each.id] = self._packet(each, built.get(each.parent))
            packets = list(built.values())
        for packet in packets:
            self._stragglers.review(packet)
        if len(logs) > 1 or waiting or log.flags > abi.PACKET_MATCHED or _needs_review(first):
            self._review(packets)
        if first.context == "container" and not _is_worth_showing(packets, waiting):
            return None
        if self._drops_only and not any(
            packet.verdict.kind == "dropped" or packet.verdict.cause == "upcall" for packet in packets
        ):
            return None
        return Family(packets, waiting)

    def _call(self, log: Log) -> Call | None:
        packet, story = self._packet(log, None), self._shape(log)[0]
        case = self._judge.case(log, story, packet.headers)
        if not case.error or not (name := calls.name_of(case)):
            return None
        code = errno.errorcode.get(case.error, str(case.error))
        return Call(
            host=self._host,
            time_ns=packet.time_ns,
            call=name,
            errno=code,
            process=story.sender,
            headers=packet.headers,
            verdict=packet.verdict,
        )

    def _shape(self, log: Log) -> tuple[Story]:
        shape = self._shapes.get(key := (log.steps, log.notes, log.first_hop))
        if shape is None:
            story = self._stories.get(path := (log.functions().tobytes(), log.notes, log.first_hop))
            if story is None:
                story = self._stories.keep(path, Story(log, self._tables, self._paths))
                self._tables.places.see(story.legs)
            shape = self._shapes.keep(key, (story,))
            if self._has_to_mention_cap and _is_capped(story):
                self._has_to_mention_cap = False
                self._notices.append(Notice(_CAPPED))
        return shape

    def _packet(self, log: Log, parent: Packet | None) -> Packet:
        shape = self._shape(log)
        story, seen = shape[0], _headers_of(log)
        inherited = parent.last_headers if parent else None
        first, last = (seen[0][1], seen[-1][1]) if seen else (inherited, inherited)
        flows, changes = None, story.mark_changes
        if len(seen) > 1:
            first, flows, found = _compare(seen, story)
            found_changes = (
                self._judge.attributed(log, story, change, since) if change.kind == "rewrite" else change
                for since, change in found
            )
            changes = tuple(sorted((*changes, *found_changes), key=lambda change: change.hop))
        birthplace = _path_before(parent, log.parent_hop) if parent else ()
        verdict = self._judge.verdict(
            log, story, last, changes, bool(birthplace) and last_stage(birthplace)[0] == "tap"
        )
        parent_id = self._public_id(log.parent) if log.parent else None
        # Fragments that were built in advance each get their metadata from the one before.
        if parent and parent.relation == "fragment" and last_stage(birthplace)[0] is None:
            parent_id = parent.parent
        number, is_sure = self._public_id(log.id), log.is_complete and verdict.kind != "unknown"
        return Packet(
            id=number,
            host=self._host,
            time_ns=checked_time(log.time + self._clock_offset) if log.time or not parent else parent.time_ns,
            matched=bool(log.flags & abi.PACKET_MATCHED),
            complete=is_sure and not story.may_lack_hops,
            lacks_only_hops=is_sure and story.may_lack_hops,
            verdict=verdict,
            legs=story.legs,
            hops=Hops(log, story, flows, self._details),
            offsets_ns=log.offsets,
            headers=first,
            last_headers=last,
            parent=parent_id,
            relation=(_RELATIONS.get(log.relation) or skb.kind_of_copy(birthplace)) if log.parent else None,
            links=self._links(log, story, number, first, verdict),
            changes=changes,
            sender=story.sender,
            programs=tuple(story.programs.values()) if story.programs else (),
            context=_CONTEXTS.get(log.flags & _CONTEXT_FLAGS)
            or ("container" if story.is_bound and not log.flags & abi.PACKET_MATCHED else None),
            shape=None if flows or log.extras else shape,
            within=self._within(story) if story.within else None,
        )

    def _links(
        self, log: Log, story: Story, number: int, first: Headers | None, verdict: Verdict
    ) -> tuple[Link, ...]:
        if not story.links and not story.merge and (not first or first.tcp_seq is None):
            return ()
        links = [Link(kind, self._public_id(other)) for kind, other in story.links]
        if story.merge and story.merge[1] and verdict.kind == "merged" and verdict.cause != "reassembled":
            links.append(Link("merged-into", self._public_id(story.merge[1])))
        if first and first.tcp_seq is not None and not log.parent and not log.flags & abi.PACKET_INHERITED:
            earlier = self._retransmissions.first_attempt(number, first, story.places[0].netns)
            links += [Link("retransmits", earlier)] if earlier else []
        return tuple(links)


def _is_capped(story: Story) -> bool:
    return any(map(runs_for_each_rule, story.functions[abi.LONG_PATH - 1 : abi.LONG_PATH]))


def _needs_review(packet: Packet) -> bool:
    verdict = packet.verdict
    if packet.changes or packet.links or verdict.subcause or verdict.evidence:
        return True
    return verdict.kind == "dropped" and (verdict.cause == INJECTED or tcp.is_aftermath(verdict))


def _is_worth_showing(bound: list[Packet], waiting: bool) -> bool:
    """Of a family that was followed on its way to a container."""
    goes_on = any(packet.matched or packet.verdict.cause == "upcall" for packet in bound)
    return goes_on or (not waiting and went_astray(bound))


def _headers_of(log: Log) -> list[tuple[int, Headers]]:
    """Each sight of the headers, with its hop."""
    sights: list[tuple[int, bytes, abi.HeadersNote]] = []
    for _, hops, at in each_note(log.headers, log.first_hop):
        note, at = abi.HEADERS_NOTE.read(log.headers, at), at + abi.HEADERS_NOTE.size
        frame, hop = log.headers[at : at + note.captured], max(hops - 1, 0)
        if log.extras:
            snapped = log.extras.details.get(log.first_hop + hops - 1, {}).get(abi.DETAIL_FRAME, b"")
            frame = max(frame, snapped, key=len)
        # Mostly the second sight only adds the link header, and then the first need not be decoded.
        if (
            len(sights) == 1
            and not sights[0][2].has_link
            and sights[0][2].length == note.length
            and header_bytes.is_same_packet(sights[0][1], frame)
        ):
            hop = sights.pop()[0]
        sights.append((hop, frame, note))
    return [
        (hop, header_bytes.decode(frame, note.length, bool(note.has_link))) for hop, frame, note in sights
    ]


def _compare(
    seen: list[tuple[int, Headers]], story: Story
) -> tuple[Headers, dict[int, Flow], list[tuple[int, Change]]]:
    """The first headers, with their link header if that came next; the flows that changed; the changes,
    each with the hop of the sight before it.
    """
    since, first = seen[0]
    before, flows, changes = first, {}, []
    for hop, after in seen[1:]:
        if after.flow != before.flow:
            flows[hop] = after.flow
            cut = "fragment" in before.info or "fragment" in after.info
            if not (cut and (before.flow.src, before.flow.dst) == (after.flow.src, after.flow.dst)):
                kind = _change_kind(before, after, story.functions[since : hop + 1])
                changes.append((since, Change(hop, kind, before.flow, after.flow)))
            since = hop
        elif before is first and not first.has_link and after.length == first.length:
            first = after
        before = after
    return first, flows, changes


def _change_kind(before: Headers, after: Headers, between: Sequence[str]) -> str:
    if after.inner == before.flow:
        return "encapsulate"
    if before.inner == after.flow:
        return "decapsulate"
    if after.length > before.length and WRAPS.any_of(between):
        return "encapsulate"
    if after.length < before.length and UNWRAPS.any_of(between):
        return "decapsulate"
    return "rewrite"


def _path_before(parent: Packet, birth_hop: int) -> list[str]:
    return path_of(parent)[: max(birth_hop - 1, 0)]
