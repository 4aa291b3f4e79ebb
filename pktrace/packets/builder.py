"""The stage that turns a family's logs into the model's packets."""

from __future__ import annotations

import errno
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pktrace import abi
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
    Link,
    Notice,
    Packet,
    Sending,
    Summary,
    Tick,
    Verdict,
    path_of,
)
from pktrace.packets.details import Details
from pktrace.packets.failures import failure_of
from pktrace.packets.fates import is_stuck
from pktrace.packets.gather import Alive, Gathered, Item, RuleMet
from pktrace.packets.headers import decode, is_same_packet
from pktrace.packets.hops import Hops
from pktrace.packets.invocations import Invocations
from pktrace.packets.judge import Judge
from pktrace.packets.logs import Log, checked_time
from pktrace.packets.lookalikes import Lookalike, Lookalikes
from pktrace.packets.relevance import went_astray
from pktrace.packets.repeats import Pattern, Repeats, Run, run_length
from pktrace.packets.story import Stories, Story
from pktrace.packets.surroundings import Recorded
from pktrace.packets.tables import Recent, Tables
from pktrace.packets.ties import Retransmissions, Stragglers
from pktrace.stream.records import Names, Start
from pktrace.subsystems.core import skb
from pktrace.subsystems.core.routine import has_no_source_address
from pktrace.subsystems.framework.case import last_stage
from pktrace.subsystems.framework.declarations import UNWRAPS, WRAPS
from pktrace.subsystems.framework.light import runs_for_each_rule
from pktrace.subsystems.framework.rules import REVIEWERS
from pktrace.subsystems.transport import calls, tcp
from pktrace.subsystems.tunnels import wireguard
from pktrace.typed import Malformed
from pktrace.wire import FIN

_RELATIONS = {abi.RELATION_FRAGMENT: "fragment", abi.RELATION_SEGMENT: "segment"}
_CONTEXTS = {
    abi.PACKET_REPLY: "reply",
    abi.PACKET_SOLICITATION: "solicitation",
    abi.PACKET_HANDSHAKE: "handshake",
}
_CAPPED = (
    f"A packet met so many firewall rules that its hops for them end at the {abi.LONG_PATH}th. "
    "Its verdict is not affected. A new trace would leave them out; --exhaustive keeps every hop."
)
_PATH_LIFE_NS = 60_000_000_000
_CONTEXT_FLAGS = abi.PACKET_REPLY | abi.PACKET_SOLICITATION
_unpack_sight, _SIGHT_SIZE = struct.Struct("<xBHIH?x").unpack_from, abi.HEADERS_NOTE.size  # with its Note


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
        self._stories = Stories(self._tables)
        self._latest: Recent[object, Story] = Recent(512)  # by their logs' steps and notes
        self._retransmissions = Retransmissions()
        self._stragglers = Stragglers()
        self._repeats, self._forget_at_ns = Repeats(), 0
        self._lookalikes = Lookalikes(self._judge)
        self._invocations = Invocations()
        self._has_to_mention_cap = self._counts = False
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
        if isinstance(item, abi.FailureEvent):
            return [failure_of(item, self._host, self._clock_offset, self._tables)]
        if isinstance(item, Names):
            version = self._tables.version
            self._tables.add(item)
            if self._tables.version != version:
                self._lookalikes = Lookalikes(self._judge)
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
        self._lookalikes = Lookalikes(self._judge)
        self._latest.clear()
        self._stories.forget()

    def _start(self, start: Start) -> Header:
        self._host, self._clock_offset, self._drops_only = start.host, start.clock_offset, start.drops_only
        self._has_to_mention_cap, self._counts = start.caps_hops, start.counts
        self._invocations.clock_offset = start.clock_offset
        self._tables.add(start.names)
        self._tables.why_absent = start.why_absent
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
            follows_errors=start.follows_errors,
            left_out=frozenset(start.left_out or ()),
            functions=frozenset(self._tables.names),
            filter_tree=start.filter_tree,
            way_in=self._surroundings.way_in,
            number=self._first + self._stride - 1,
            answers=self._tables.answers,
            surveys=self._tables.surveys if start.takes_surveys else None,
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
            is_ordinary = len(logs) == 1 and log.is_ordinary()
            if is_ordinary and (found := self._lookalikes.find(log)):
                events.append(self._lookalike(found, log))
                continue
            story = is_ordinary and self._latest.get((log.steps, log.notes, 0))
            if story and (pattern := self._repeats.find(log, story)):
                family = self._repeat(story, pattern, log)
                if self._runs and pattern.is_datagram and (length := run_length(families, at, story)):
                    rest = [each[0] for each in families[at : at + length]]
                    family, at = Run(family, rest, partial(self._repeat, story, pattern)), at + length
                events.append(family)
            elif event := self._event(logs, False):
                events.append(event)
                if story and isinstance(event, Family) and self._repeats.has_recurred(log, story):
                    self._learn(log, story, event.packets[0])
                elif is_ordinary and isinstance(event, Family):
                    self._learn_look(log, event.packets[0])
        return events

    def _lookalike(self, found: Lookalike, log: Log) -> Family:
        """Exactly what `_event` would give."""
        story, headers, verdict, sender = found
        number, time_ns = log.id * self._stride + self._first, checked_time(log.time + self._clock_offset)
        hops, legs = Hops(log, story, None, self._details), story.legs
        packet = Packet(
            number, self._host, time_ns, True, True, verdict, legs, hops, log.offsets, headers, headers
        )
        packet.sender, packet.is_owned = sender, story.is_owned
        packet.shape = story.shapes.get(log.steps) or story.shapes.keep(log.steps, object())
        if headers.tcp_flags & FIN:
            self._stragglers.review(packet)
        if not self._counts:
            packet.links = self._links(log, story, number, headers, verdict)
        if packet.links or has_no_source_address(packet):
            self._review([packet])
        return Family([packet])

    def _learn_look(self, log: Log, packet: Packet) -> None:
        headers = packet.headers
        if not headers or headers.tcp_seq is None or packet.verdict.kind not in ("delivered", "sent"):
            return
        is_plain = _is_plain(packet) and not (packet.code or packet.programs or headers.is_fragment)
        if is_plain and headers is packet.last_headers:
            story = self._story(log)
            if shared := self._judge.shared(log, story, headers):
                self._lookalikes.learn(log, story, headers, shared)

    def _repeat(self, story: Story, pattern: Pattern, log: Log) -> Family:
        """Exactly what `_event` would give."""
        verdict, shape, first_sight, last_sight, is_datagram = pattern
        first, number = first_sight.headers_in(log.headers), log.id * self._stride + self._first
        last = last_sight.headers_in(log.headers) if last_sight else first
        time_ns, hops = checked_time(log.time + self._clock_offset), Hops(log, story, None, self._details)
        # By position, since keywords would cost a tenth of the reader's time.
        packet = Packet(
            number, self._host, time_ns, True, True, verdict, story.legs, hops, log.offsets, first, last
        )
        packet.sender, packet.shape, packet.run = story.sender, shape, story.run
        packet.is_owned = story.is_owned
        if story.code:
            packet.code, packet.unfinished_checksum_at = story.code, story.unfinished_checksum_at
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
        if _is_plain(packet) and self._judge.is_settled(log, story, packet.last_headers):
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
        packet, story = self._packet(log, None), self._story(log)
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
            netns_inode=story.places[-1].netns_inode,
            mark=story.places[-1].mark,
            is_owned=story.is_owned,
        )

    def _story(self, log: Log) -> Story:
        story = self._latest.get(key := (log.steps, log.notes, log.first_hop))
        if story is None:
            story = self._latest.keep(key, self._stories.of(log))
            if self._has_to_mention_cap and _is_capped(story):
                self._has_to_mention_cap = False
                self._notices.append(Notice(_CAPPED))
        return story

    def _packet(self, log: Log, parent: Packet | None) -> Packet:
        story, seen = self._story(log), _headers_of(log)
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
        in_tap = bool(birthplace) and last_stage(birthplace)[0] == "tap"
        verdict = self._judge.verdict(log, story, last, changes, in_tap)
        number, matched = log.id * self._stride + self._first, log.flags & abi.PACKET_MATCHED != 0
        time_ns = checked_time(log.time + self._clock_offset) if log.time or not parent else parent.time_ns
        is_sure, hops = log.is_complete and verdict.kind != "unknown", Hops(log, story, flows, self._details)
        # By position, and only what is not the default: keywords would cost a tenth of the reader's time.
        packet = Packet(
            number, self._host, time_ns, matched, is_sure, verdict, story.legs, hops, log.offsets, first, last
        )
        packet.links, packet.changes = self._links(log, story, number, first, verdict), changes
        packet.sender, packet.is_alive, packet.run = story.sender, log.ending == abi.END_NOT_YET, story.run
        if not flows and not log.extras:
            packet.shape = story.shapes.get(log.steps) or story.shapes.keep(log.steps, object())
        if story.may_lack_hops:
            packet.complete, packet.lacks_only_hops = False, is_sure
        if story.is_owned:
            packet.is_owned = True
        if story.sampled:
            packet.sampled = story.sampled
        if story.programs:
            packet.programs = tuple(story.programs.values())
        if story.within:
            packet.within = self._within(story)
        if story.code:
            packet.code, packet.unfinished_checksum_at = story.code, story.unfinished_checksum_at
        if story.sending or log.extras:
            packet.sending = _sending(log, story)
        if log.flags != abi.PACKET_MATCHED:
            is_bound = story.is_bound and not matched
            packet.context = _CONTEXTS.get(log.flags & _CONTEXT_FLAGS) or ("container" if is_bound else None)
            if packet.context == "reply" and first and first.message and first.message.is_error:
                packet.context = "error"
            elif packet.context == "handshake":
                packet.links = tuple(map(_as_of_a_handshake, packet.links))
        if log.parent:
            packet.parent = self._public_id(log.parent)
            packet.relation = _RELATIONS.get(log.relation) or skb.kind_of_copy(birthplace)
        # Fragments that were built in advance each get their metadata from the one before.
        if parent and parent.relation == "fragment" and last_stage(birthplace)[0] is None:
            packet.parent = parent.parent
        return packet

    def _links(
        self, log: Log, story: Story, number: int, first: Headers | None, verdict: Verdict
    ) -> tuple[Link, ...]:
        links = (
            tuple([Link(kind, self._public_id(other)) for kind, other in story.links]) if story.links else ()
        )
        if self._counts:  # the other packet may never be reported, and nothing would show these
            return links
        if story.merge and story.merge[1] and verdict.kind == "merged" and verdict.cause != "reassembled":
            links += (Link("merged-into", self._public_id(story.merge[1])),)
        if first and first.tcp_seq is not None and not log.parent and not log.flags & abi.PACKET_INHERITED:
            earlier = self._retransmissions.first_attempt(number, first, story.places[0].netns)
            links += (Link("retransmits", earlier),) if earlier else ()
        return links


def _sending(log: Log, story: Story) -> Sending | None:
    for details in log.extras.details.values() if log.extras else ():
        if sample := details.get(abi.DETAIL_TCP):
            return (story.sending or Sending())._replace(socket=abi.TCP_DETAIL.read(sample))
    return story.sending


def _as_of_a_handshake(link: Link) -> Link:
    """The kernel has one note for all that another packet waits for."""
    return link._replace(kind="shakes-hands-for") if link.kind == "solicits-for" else link


def _is_capped(story: Story) -> bool:
    return len(story.functions) >= abi.LONG_PATH and runs_for_each_rule(story.functions[abi.LONG_PATH - 1])


def _is_plain(packet: Packet) -> bool:
    """Whether a short cut may make others like it."""
    is_special = packet.context or packet.within or packet.sending or (packet.run and packet.run.packets)
    return bool(packet.complete and packet.shape and not is_special and not _needs_review(packet))


def _needs_review(packet: Packet) -> bool:
    verdict = packet.verdict
    if (
        packet.changes
        or packet.links
        or verdict.subcause
        or verdict.evidence
        or verdict.cause == wireguard.AWAITING
        or has_no_source_address(packet)
    ):
        return True
    return verdict.kind == "dropped" and (verdict.cause == INJECTED or tcp.is_aftermath(verdict))


def _is_worth_showing(bound: list[Packet], waiting: bool) -> bool:
    """Of a family that was followed on its way to a container."""
    goes_on = any(packet.matched or packet.verdict.cause == "upcall" for packet in bound)
    return goes_on or (not waiting and went_astray(bound))


def _headers_of(log: Log) -> list[tuple[int, Headers]]:
    """Each sight of the headers, with its hop."""
    notes, at = log.headers, 0
    sights: list[tuple[int, bytes, int, bool]] = []
    while at < len(notes):
        try:  # not through each_note and a HeadersNote, which would double the cost
            words, hops, length, captured, has_link = _unpack_sight(notes, at)
        except struct.error:
            raise Malformed("a HeadersNote is cut short") from None
        if not words:
            raise Malformed("a note has no size")
        start, at = at + _SIGHT_SIZE, at + 8 * words
        frame, hop = notes[start : start + captured], hops - log.first_hop - 1
        if log.extras:
            snapped = log.extras.details.get(log.first_hop + max(hop, -1), {}).get(abi.DETAIL_FRAME, b"")
            frame = max(frame, snapped, key=len)
        # Mostly the second sight only adds the link header, and then the first need not be decoded.
        if len(sights) == 1:
            first_hop, first_frame, first_length, first_has_link = sights[0]
            if not first_has_link and first_length == length and is_same_packet(first_frame, frame):
                sights[0] = first_hop, frame, length, has_link
                continue
        sights.append((hop if hop > 0 else 0, frame, length, has_link))
    return [(hop, decode(frame, length, has_link)) for hop, frame, length, has_link in sights]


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
            cut = before.is_fragment or after.is_fragment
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
