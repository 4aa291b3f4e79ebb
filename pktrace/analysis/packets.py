"""Turns a family's logs into the model's packets."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from pktrace.analysis import headers as header_bytes
from pktrace.analysis.hops import Extras, Hops
from pktrace.analysis.logs import Log, each_note
from pktrace.analysis.stages import last_stage
from pktrace.analysis.story import Story
from pktrace.analysis.tables import Recent, Tables
from pktrace.analysis.ties import Retransmissions
from pktrace.analysis.verdicts import Circumstances, judge
from pktrace.model import Change, Flow, Headers, Leg, Link, Packet, Process, Rule, Socket, Verdict
from pktrace.stream import layout

_RELATIONS = {layout.RELATION_FRAGMENT: "fragment", layout.RELATION_SEGMENT: "segment"}
_WRAPPING = ("encap", "tunnel_xmit", "xmit_skb", "xfrm_output", "wg_xmit", "vxlan_xmit", "geneve_xmit")
_UNWRAPPING = (
    "xfrm_input",
    "wg_packet_receive",
    "wg_receive",
    "tunnel_rcv",
    "vxlan_rcv",
    "encap_recv",
    "gro_cells",
)


class Builder:
    def __init__(self, tables: Tables, host_number: int, hosts: int) -> None:
        self.host = ""
        self.clock_offset = 0
        self.extras: dict[int, Extras] = {}  # by the low half of the id
        self.rules: Recent[int, Rule] = Recent(1 << 14)  # by id
        self.gaps: list[tuple[int, int]] = []  # when the kernel skipped probes
        self._tables = tables
        self._stride, self._first = hosts, host_number + 1 - hosts
        self._shapes: Recent[object, tuple[Story]] = Recent(512)  # a fresh tuple is the packets' `shape`
        self._stories: Recent[object, Story] = Recent(512)
        self._paths: Recent[object, tuple[Leg, ...]] = Recent(512)
        self._verdicts: Recent[Verdict, Verdict] = Recent(1024)
        self._listeners: Recent[tuple[str | None, str, int | None], Socket] = Recent(4096)
        self._retransmissions = Retransmissions()

    def public_id(self, number: int) -> int:
        """Several hosts take turns, so that an id is known before its packet is."""
        return number * self._stride + self._first

    def family(self, logs: Sequence[Log], final: bool = True) -> list[Packet]:
        if len(logs) == 1:
            return [self._packet(logs[0], None, final)]
        built: dict[int, Packet] = {}
        for log in logs:
            built[log.id] = self._packet(log, built.get(log.parent), final)
        return list(built.values())

    def _shape(self, log: Log) -> tuple[Story]:
        shape = self._shapes.get(key := (log.steps, log.notes, log.first_hop))
        if shape is None:
            story = self._stories.get(path := (log.functions().tobytes(), log.notes, log.first_hop))
            story = story or self._stories.keep(path, Story(log, self._tables, self._paths))
            shape = self._shapes.keep(key, (story,))
        return shape

    def _packet(self, log: Log, parent: Packet | None, final: bool) -> Packet:
        shape = self._shape(log)
        story = shape[0]
        extras = None
        if self.extras:
            extras = (
                self.extras.pop(log.id & 0xFFFFFFFF, None) if final else self.extras.get(log.id & 0xFFFFFFFF)
            )
        seen = _headers_of(log, extras)
        inherited = parent.last_headers if parent else None
        first, last = (seen[0][1], seen[-1][1]) if seen else (inherited, inherited)
        flows, changes = None, story.mark_changes
        if len(seen) > 1:
            first, flows, rewrites = _compare(seen, story)
            changes = tuple(sorted((*changes, *rewrites), key=lambda change: change.hop))
        birthplace = _path_before(parent, log.parent_hop) if parent else ()
        verdict = self._verdict(log, story, last, bool(birthplace) and last_stage(birthplace)[0] == "tap")
        parent_id = self.public_id(log.parent) if log.parent else None
        # Fragments that were built in advance each get their metadata from the one before.
        if parent and parent.relation == "fragment" and last_stage(birthplace)[0] is None:
            parent_id = parent.parent
        number = self.public_id(log.id)
        return Packet(
            number,
            self.host,
            log.time + self.clock_offset if log.time or not parent else parent.time_ns,
            bool(log.flags & layout.PACKET_MATCHED),
            not (
                log.flags & layout.PACKET_INCOMPLETE
                or log.first_hop
                or verdict.kind == "unknown"
                or self._in_gap(log)
            ),
            verdict,
            story.legs,
            Hops(log, story, flows, extras, self._tables),
            log.offsets,
            first,
            last,
            parent_id,
            _relation(log, birthplace) if log.parent else None,
            self._links(log, story, number, first, verdict),
            changes,
            story.sender,
            tuple(story.programs.values()) if story.programs else (),
            None if flows or extras else shape,
        )

    def _in_gap(self, log: Log) -> bool:
        if not self.gaps or log.time > self.gaps[-1][1]:
            return False
        end = log.time + (log.offsets[-1] if log.offsets and log.ending != layout.END_NOT_YET else 1 << 62)
        return (
            next(until for since, until in chain(reversed(self.gaps), [(0, -1)]) if since <= end) >= log.time
        )

    def _links(
        self, log: Log, story: Story, number: int, first: Headers | None, verdict: Verdict
    ) -> tuple[Link, ...]:
        links = [Link(kind, self.public_id(other)) for kind, other in story.links]
        if story.merge and story.merge[1] and verdict.kind == "merged" and verdict.cause != "reassembled":
            links.append(Link("merged-into", self.public_id(story.merge[1])))
        if first and first.tcp_seq is not None and not log.parent and not log.flags & layout.PACKET_INHERITED:
            earlier = self._retransmissions.first_attempt(number, first, story.places[0].netns)
            links += [Link("retransmits", earlier)] if earlier else []
        return tuple(links)

    def _verdict(self, log: Log, story: Story, last: Headers | None, born_in_tap: bool) -> Verdict:
        troubled = story.drop or story.programs or (story.arrival and story.arrival.accept_queue_full)
        facts = Circumstances(
            log.ending,
            last.flow if last and troubled else None,
            not last or bool(last.payload_length) or last.tcp_seq is None,
            self._socket(story) if story.arrival else None,
            self.rules.pop(log.id, None) if story.drop else None,
            born_in_tap,
        )
        verdict = story.verdicts.get(facts)
        if verdict is None:
            verdict = self._with_known_socket(judge(story, facts), last)
            verdict = self._verdicts.get(verdict) or self._verdicts.keep(verdict, verdict)
            if len(story.verdicts) < 16:
                story.verdicts[facts] = verdict
        return verdict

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


def _headers_of(log: Log, extras: Extras | None) -> list[tuple[int, Headers]]:
    """Each sight of the headers, with its hop."""
    seen = []
    for _, hops, at in each_note(log.headers, log.first_hop):
        length, captured, has_link, _ = layout.HEADERS.unpack_from(log.headers, at)
        at += layout.HEADERS.size
        frame = log.headers[at : at + captured]
        if extras:
            frame = max(frame, extras.frames.get(log.first_hop + hops - 1, b""), key=len)
        seen.append((max(hops - 1, 0), header_bytes.decode(frame, length, bool(has_link))))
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
    if after.length > before.length and any(word in name for name in between for word in _WRAPPING):
        return "encapsulate"
    if after.length < before.length and any(word in name for name in between for word in _UNWRAPPING):
        return "decapsulate"
    return "rewrite"


def _path_before(parent: Packet, birth_hop: int) -> list[str]:
    return [function for leg in parent.legs for function in leg.functions][: max(birth_hop - 1, 0)]


def _relation(log: Log, path: Sequence[str]) -> str:
    """One hook sees clones, copies and GSO segments. What the parent was doing tells them apart."""
    if log.relation in _RELATIONS:
        return _RELATIONS[log.relation]
    if path and path[-1] in ("skb_clone", "__skb_clone"):
        return "clone"
    if path and path[-1] != "skb_copy_header" and ("skb_segment" in path or "skb_segment_list" in path):
        return "segment"
    return "copy"
