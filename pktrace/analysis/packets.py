"""The stage that turns a family's logs into the model's packets."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace import abi
from pktrace.analysis import headers as header_bytes
from pktrace.analysis.details import Details, drops_place
from pktrace.analysis.gather import Gathered, Item
from pktrace.analysis.hops import Hops
from pktrace.analysis.logs import Log, checked_time, each_note
from pktrace.analysis.story import Story
from pktrace.analysis.tables import Recent, Tables
from pktrace.analysis.ties import Retransmissions
from pktrace.analysis.verdicts import Circumstances, judge
from pktrace.model import (
    Change,
    Event,
    Family,
    Flow,
    Header,
    Headers,
    Leg,
    Link,
    Packet,
    Process,
    Rule,
    Socket,
    Verdict,
)
from pktrace.stream.records import Names, Start, read_rule, rule_key
from pktrace.subsystems import netfilter, skb
from pktrace.subsystems.case import last_stage
from pktrace.subsystems.declarations import UNWRAPS, WRAPS
from pktrace.subsystems.tracing import RETURN_HOOKS

_RELATIONS = {abi.RELATION_FRAGMENT: "fragment", abi.RELATION_SEGMENT: "segment"}
_VERDICTS_PER_STORY = 16


class Builder:
    def __init__(self, host_number: int, hosts: int) -> None:
        self._host, self._clock_offset, self._drops_only = "", 0, False
        self._tables = Tables()
        self._details = Details((), (), self._tables)
        # Several hosts take turns with the ids, so that an id is known before its packet is.
        self._stride, self._first = hosts, host_number + 1 - hosts
        self._shapes: Recent[object, tuple[Story]] = Recent(512)  # a fresh tuple is the packets' `shape`
        self._stories: Recent[object, Story] = Recent(512)
        self._paths: Recent[object, tuple[Leg, ...]] = Recent(512)
        self._verdicts: Recent[Verdict, Verdict] = Recent(1024)
        self._listeners: Recent[tuple[str | None, str, int | None], Socket] = Recent(4096)
        self._retransmissions = Retransmissions()

    def feed(self, item: Item) -> Sequence[Event]:
        if isinstance(item, Gathered):
            families = [Family(self._packets(logs), item.waiting) for logs in item.families]
            if self._drops_only:
                return [each for each in families if any(p.verdict.kind == "dropped" for p in each.packets)]
            return families
        if isinstance(item, Names):
            self._tables.add(item)
            return []
        return [self._start(item) if isinstance(item, Start) else item]

    def _start(self, start: Start) -> Header:
        self._host, self._clock_offset, self._drops_only = start.host, start.clock_offset, start.drops_only
        self._tables.add(start.names)
        self._tables.has_evidence = start.has_evidence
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
            functions=frozenset(self._tables.names),
        )

    def _public_id(self, number: int) -> int:
        return number * self._stride + self._first

    def _packets(self, logs: Sequence[Log]) -> list[Packet]:
        if len(logs) == 1:
            return [self._packet(logs[0], None)]
        built: dict[int, Packet] = {}
        for log in logs:
            built[log.id] = self._packet(log, built.get(log.parent))
        return list(built.values())

    def _shape(self, log: Log) -> tuple[Story]:
        shape = self._shapes.get(key := (log.steps, log.notes, log.first_hop))
        if shape is None:
            story = self._stories.get(path := (log.functions().tobytes(), log.notes, log.first_hop))
            story = story or self._stories.keep(path, Story(log, self._tables, self._paths))
            shape = self._shapes.keep(key, (story,))
        return shape

    def _packet(self, log: Log, parent: Packet | None) -> Packet:
        shape = self._shape(log)
        story, seen = shape[0], _headers_of(log)
        inherited = parent.last_headers if parent else None
        first, last = (seen[0][1], seen[-1][1]) if seen else (inherited, inherited)
        flows, changes = None, story.mark_changes
        if len(seen) > 1:
            first, flows, rewrites = _compare(seen, story)
            changes = tuple(sorted((*changes, *rewrites), key=lambda change: change.hop))
        birthplace = _path_before(parent, log.parent_hop) if parent else ()
        complete = not (log.flags & abi.PACKET_INCOMPLETE or log.first_hop)
        verdict = self._verdict(
            log, story, last, complete, bool(birthplace) and last_stage(birthplace)[0] == "tap"
        )
        parent_id = self._public_id(log.parent) if log.parent else None
        # Fragments that were built in advance each get their metadata from the one before.
        if parent and parent.relation == "fragment" and last_stage(birthplace)[0] is None:
            parent_id = parent.parent
        number = self._public_id(log.id)
        return Packet(
            id=number,
            host=self._host,
            time_ns=checked_time(log.time + self._clock_offset) if log.time or not parent else parent.time_ns,
            matched=bool(log.flags & abi.PACKET_MATCHED),
            complete=complete and verdict.kind != "unknown",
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
            shape=None if flows or log.extras else shape,
        )

    def _links(
        self, log: Log, story: Story, number: int, first: Headers | None, verdict: Verdict
    ) -> tuple[Link, ...]:
        links = [Link(kind, self._public_id(other)) for kind, other in story.links]
        if story.merge and story.merge[1] and verdict.kind == "merged" and verdict.cause != "reassembled":
            links.append(Link("merged-into", self._public_id(story.merge[1])))
        if first and first.tcp_seq is not None and not log.parent and not log.flags & abi.PACKET_INHERITED:
            earlier = self._retransmissions.first_attempt(number, first, story.places[0].netns)
            links += [Link("retransmits", earlier)] if earlier else []
        return tuple(links)

    def _verdict(
        self, log: Log, story: Story, last: Headers | None, complete: bool, born_in_tap: bool
    ) -> Verdict:
        facts = Circumstances(
            log.ending,
            complete,
            not last or bool(last.payload_length) or last.tcp_seq is None,
            self._socket(story) if story.arrival else None,
            self._rule(log.rule) if log.rule else None,
            born_in_tap,
            self._hidden_place(log, story) if story.drop and story.drop.function in RETURN_HOOKS else None,
        )
        # Only a drop's words depend on its headers, so healthy packets of all flows share a verdict.
        verdict = None if story.drop else story.verdicts.get(facts)
        key = verdict or (facts, last and (last.flow, last.info, last.length, last.vlan, last.frame[:12]))
        if verdict is None and (verdict := story.verdicts.get(key)) is None:
            verdict = self._with_known_socket(judge(story, facts, last, self._tables), last)
            verdict = self._verdicts.get(verdict) or self._verdicts.keep(verdict, verdict)
            if len(story.verdicts) < _VERDICTS_PER_STORY:
                story.verdicts[key if story.drop or verdict.kind == "dropped" else facts] = verdict
        return verdict

    def _rule(self, event: bytes) -> Rule:
        found, table, chains = read_rule(event)
        family = netfilter.FAMILIES.get(found.family, str(found.family))
        return Rule(
            family=family,
            table=table,
            chain=chains[-1],
            handle=found.handle or None,
            text=self._tables.rules.get(rule_key(found, table)),
            policy=bool(found.policy),
            jumps=tuple(chains),
            hook=netfilter.hook_name(family, found.hook),
        )

    def _hidden_place(self, log: Log, story: Story) -> str | None:
        """Format 1 has no stack. There the function that made the tail call is the nearest that is known."""
        details = log.extras.details.values() if log.extras else ()
        stack = next((each[abi.DETAIL_DROP_STACK] for each in details if abi.DETAIL_DROP_STACK in each), b"")
        callers = (name for name in reversed(story.functions) if name not in skb.REPORTING_FREES)
        return drops_place(stack, self._tables) or next(callers, None)

    def _socket(self, story: Story) -> Socket | None:
        assert story.arrival
        socket = story.arrival.socket
        process: Process | None = story.reader or socket.process or self._tables.owners.get(socket.inode or 0)
        key = (story.netns, socket.proto, socket.port)
        # A connection that is not accepted yet, or is already closed, still belongs to its listener.
        if process is None and (listener := self._listeners.get(key)):
            process = listener.process
        if process != socket.process:
            socket = Socket(*socket[:-1], process)
        if process and socket.state in ("listen", None) and self._listeners.get(key) != socket:
            self._listeners.keep(key, socket)
        return socket

    def _with_known_socket(self, verdict: Verdict, last: Headers | None) -> Verdict:
        """A checksum may be checked before the socket is looked up."""
        if verdict.cause == "bad-checksum" and verdict.socket is None and last:
            return verdict._replace(
                socket=self._listeners.get((verdict.netns, last.flow.proto, last.flow.dport))
            )
        return verdict


def _headers_of(log: Log) -> list[tuple[int, Headers]]:
    """Each sight of the headers, with its hop."""
    seen = []
    for _, hops, at in each_note(log.headers, log.first_hop):
        note, at = abi.HEADERS_NOTE.read(log.headers, at), at + abi.HEADERS_NOTE.size
        frame = log.headers[at : at + note.captured]
        if log.extras:
            snapped = log.extras.details.get(log.first_hop + hops - 1, {}).get(abi.DETAIL_FRAME, b"")
            frame = max(frame, snapped, key=len)
        seen.append((max(hops - 1, 0), header_bytes.decode(frame, note.length, bool(note.has_link))))
    return seen


def _compare(seen: list[tuple[int, Headers]], story: Story) -> tuple[Headers, dict[int, Flow], list[Change]]:
    """The first headers, with their link header if that came next; the flows that changed; the changes."""
    since, first = seen[0]
    before, flows, changes = first, {}, []
    for hop, after in seen[1:]:
        if after.flow != before.flow:
            flows[hop] = after.flow
            cut = "fragment" in before.info or "fragment" in after.info
            if not (cut and (before.flow.src, before.flow.dst) == (after.flow.src, after.flow.dst)):
                kind = _change_kind(before, after, story.functions[since : hop + 1])
                changes.append(Change(hop, kind, before.flow, after.flow))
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
    return [function for leg in parent.legs for function in leg.functions][: max(birth_hop - 1, 0)]
