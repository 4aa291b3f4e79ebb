"""A log's path and notes, with names. Packets that went the same way share one story.

Each connection has other sockets, and each answer another id. Stories that differ only in such particulars
are copies of the first of them, and share its `conclusions`.
"""

from __future__ import annotations

import socket
from array import array
from functools import lru_cache
from struct import Struct

from pktrace import abi
from pktrace.forms import text
from pktrace.model import Change, Code, Flow, Leg, Process, Program, Sampled, Sending, Socket, Verdict
from pktrace.packets import returns
from pktrace.packets.details import decode_value
from pktrace.packets.logs import Log, each_note
from pktrace.packets.tables import Recent, Tables
from pktrace.subsystems.framework.case import Arrival, Drop, Place, Sighting
from pktrace.subsystems.netfilter.xtables import XTABLES

_TCP_STATES = "established syn-sent syn-recv fin-wait1 fin-wait2 time-wait close close-wait last-ack listen"
_STATE_NAMES = dict(enumerate([*_TCP_STATES.split(), "closing", "syn-recv"], 1))
_SOCKET_PROTOCOLS = {1: "ping", 6: "tcp", 17: "udp", 58: "ping", 132: "sctp", 136: "udplite"}
_LINKS = {abi.NOTE_ANSWERS: "answers", abi.NOTE_ANSWERED: "answered-by", abi.NOTE_SOLICITS: "solicits-for"}
_CODES = {abi.CODE_HTTP_STATUS: "http-status", abi.CODE_TLS_ALERT: "tls-alert", abi.CODE_DHCP: "dhcp"}
_TRACKING = {0: "invalid", 1: "established", 2: "related", 3: "new", 4: "established", 5: "related"}
_AF_INET, _AF_INET6, _AF_PACKET, _SOCK_RAW = 2, 10, 17, 3
_IS_FULL_AT = 33  # in a socket's note
_SOCKET_FIELD = Verdict._fields.index("socket")
# By the kind of note: from which byte to which it names a process, a socket or other packets.
_PARTICULARS = {
    **dict.fromkeys((abi.NOTE_SENDER, abi.NOTE_READER), ((4, 24),)),
    **dict.fromkeys((*_LINKS, abi.NOTE_MERGE), ((8, 16),)),
    abi.NOTE_RUN: ((4, 20),),
    abi.NOTE_SOCKET: ((4, 8), (14, 32), (36, 56)),  # all but its type and its state
}

NOWHERE = Place(start=0, netns=None, netns_inode=None, netns_cookie=0, dev=None, mark=0, cpu=0, length_high=0)


class SharedVerdict:
    """One that rests on nothing but the story. If it names a socket, each packet has its own."""

    def __init__(self, verdict: Verdict, names_socket: bool) -> None:
        self.verdict, self.names_socket = verdict, names_socket
        self._fields = list(verdict)

    def at(self, socket: Socket | None) -> Verdict:
        self._fields[_SOCKET_FIELD] = socket
        return tuple.__new__(Verdict, self._fields)


class Conclusions:
    """What the judge has found to hold for all copies of a story, each by what else it depends on."""

    def __init__(self) -> None:
        self.verdicts: Recent[object, SharedVerdict] = Recent(16)
        self.ruled_out: Recent[object, set[object]] = Recent(16)  # as in a Case


class Story:
    def __init__(self, log: Log, tables: Tables, paths: Recent[object, tuple[Leg, ...]]) -> None:
        self.traced = [tables.function(number) for number in log.functions()]
        self.functions = tuple(traced.name for traced in self.traced)
        self.places: list[Place] = []
        self.sender: Process | None = None
        self.reader: Process | None = None
        self.arrival: Arrival | None = None
        self.drop: Drop | None = None
        self.merge: tuple[int, int] | None = None  # the hop of the last attempt, and the other packet or 0
        self.links: list[tuple[str, int]] = []
        self.programs: dict[int, Program] = {}  # by hop
        self.sightings: list[Sighting] = []
        self.rules: list[tuple[int, int]] = []  # the hop and the id of each that translated or queued it
        self.is_bound = False  # followed on its way to the filter's container
        self.is_owned = False
        self.may_lack_hops = self.may_lack_its_drop = False  # the kernel was skipping probes
        self.driver = abi.DRIVER_NONE
        self.is_injected = False
        self.within: abi.WithinNote | None = None
        self.code: Code | None = None
        self.unfinished_checksum_at: int | None = None
        self.sending: Sending | None = None
        self.sampled: Sampled | None = None
        self.run: abi.RunNote | None = None
        self.result = 0  # of a failed call
        self._first_hop = log.first_hop
        self.conclusions = Conclusions()
        self.shapes: Recent[bytes, object] = Recent(32)  # each Packet.shape, by its log's steps
        self.particulars: list[tuple[int, int, int]] = []  # as each_note gives them
        self.steady_bits = 0  # of its packets' headers, once repeats.py has learnt them
        for kind, hops, at in each_note(log.notes, log.first_hop):
            hops = min(hops, len(self.functions))
            if kind in _PARTICULARS:
                self.particulars.append((kind, hops, at))
            else:
                self._read_note(kind, hops, log.notes, at, tables)
        self._read_particulars(log.notes)
        if not self.places or self.places[0].start:
            self.places.insert(0, NOWHERE)
        self.mark_changes = tuple(
            Change(after.start, "mark", before.mark, after.mark)
            for before, after in zip(self.places, self.places[1:])
            if before.mark != after.mark and before is not NOWHERE
        )
        self.legs = self._legs(paths)

    def with_particulars(self, notes: bytes) -> Story:
        """For notes that agree with this story's in their `common_part`."""
        other = Story.__new__(Story)
        other.__dict__ = self.__dict__.copy()
        other.steady_bits = 0
        other._read_particulars(notes)
        return other

    def common_part(self, notes: bytes) -> Struct:
        """Unpacks all of such notes but their particulars."""
        spans = [
            (at + start, at + end)
            for kind, _, at in self.particulars
            for start, end in _PARTICULARS[kind]
            if end <= min(8 * notes[at + 1], len(notes) - at)
        ]
        form, done = "<", 0
        for start, end in spans:
            form, done = f"{form}{start - done}s{end - start}x", end
        return Struct(f"{form}{len(notes) - done}s")

    def _read_particulars(self, notes: bytes) -> None:
        self.links = []
        for kind, hops, at in self.particulars:
            if kind == abi.NOTE_SOCKET:
                self.arrival = _arrival(hops - 1, notes[at : at + abi.SOCKET_NOTE.size])
            elif kind == abi.NOTE_SENDER:
                self.sender = process_in(notes[at : at + abi.PROCESS_NOTE.size])
            elif kind == abi.NOTE_READER:
                self.reader = process_in(notes[at : at + abi.PROCESS_NOTE.size])
            elif kind == abi.NOTE_RUN:
                self.run = abi.RUN_NOTE.read(notes, at)
            elif kind in _LINKS:
                self.links.append((_LINKS[kind], abi.LINK_NOTE.read(notes, at).id))
            elif hops:
                self.merge = hops - 1, abi.LINK_NOTE.read(notes, at).id

    def _read_note(self, kind: int, hops: int, notes: bytes, at: int, tables: Tables) -> None:
        if kind == abi.NOTE_PLACE:
            if hops < len(self.functions) and (not self.places or hops >= self.places[-1].start):
                self.places.append(_place(hops, abi.PLACE_NOTE.read(notes, at), tables))
        elif kind == abi.NOTE_DROP:
            self.drop = _drop(abi.DROP_NOTE.read(notes, at), tables)
        elif kind == abi.NOTE_PROGRESS:
            self.sampled = _sampled(abi.PROGRESS_NOTE.read(notes, at))
        elif kind == abi.NOTE_SKIPPED:
            self.may_lack_hops = True
            self.may_lack_its_drop |= bool(abi.LINK_NOTE.read(notes, at).id)
        elif kind == abi.NOTE_EVIDENCE:
            self._read_evidence(hops - 1, notes, at, tables)
        elif kind == abi.NOTE_RESULT:
            self._read_result(abi.RESULT_NOTE.read(notes, at), tables)
        elif kind == abi.NOTE_DRIVER:
            self.driver = abi.LINK_NOTE.read(notes, at).id
        elif kind == abi.NOTE_INJECTED:
            self.is_injected = True
        elif kind == abi.NOTE_WITHIN:
            self.within = abi.WITHIN_NOTE.read(notes, at)
        elif kind == abi.NOTE_CODE:
            note = abi.CODE_NOTE.read(notes, at)
            self.code = Code(_CODES.get(note.kind, "unknown"), note.value)
        elif kind == abi.NOTE_UNFINISHED:
            self.unfinished_checksum_at = hops - 1
        elif kind == abi.NOTE_EXITING:
            self.sending = Sending(exit_status=abi.LINK_NOTE.read(notes, at).id)
        elif kind == abi.NOTE_THROTTLED:
            self.sending = Sending(throttled=abi.THROTTLED_NOTE.read(notes, at))
        elif kind == abi.NOTE_BOUND:
            self.is_bound = True
        elif kind == abi.NOTE_OWNED:
            self.is_owned = True
        elif hops:
            self._read_note_on_hop(kind, hops - 1, notes, at)

    def _read_note_on_hop(self, kind: int, hop: int, notes: bytes, at: int) -> None:
        if kind == abi.NOTE_PROGRAM:
            hook, _, name = self.functions[hop].partition(":")
            result = returns.program_result(hook, abi.PROGRAM_NOTE.read(notes, at).result)
            self.programs[hop] = Program(hook, name, self.traced[hop].program_id, result)
        elif kind == abi.NOTE_RULE:
            self.rules.append((hop, abi.LINK_NOTE.read(notes, at).id))
        elif kind == abi.NOTE_ENTRIES:
            self._read_entries(hop, abi.ENTRIES_NOTE.read(notes, at))

    def _read_entries(self, hop: int, note: abi.EntriesNote) -> None:
        """They come when the table returns, and belong with the evidence from its entry."""
        tables = (each for each in reversed(self.sightings) if each.hop <= hop and each.function in XTABLES)
        if (table := next(tables, None)) and note.hit_count <= len(note.hits) // 2:
            hits = " ".join(map(str, array("H", note.hits)[: note.hit_count]))
            table.values.update(hits=hits, entries=note.entries, size=note.size, translated=note.translated)

    def _seen_at(self, hop: int, function: str) -> dict[str, int | str]:
        for sighting in reversed(self.sightings):
            if (sighting.hop, sighting.function) == (hop, function):
                return sighting.values
        self.sightings.append(Sighting(hop, function, {}))
        return self.sightings[-1].values

    def _read_evidence(self, hop: int, notes: bytes, at: int, tables: Tables) -> None:
        note = abi.EVIDENCE_NOTE.read(notes, at)
        if (layout := tables.evidence.get(note.number)) is None:
            return
        values, at = self._seen_at(hop, layout.function), at + abi.EVIDENCE_NOTE.size
        for index, field in enumerate(layout.values):
            if note.readable >> index & 1:
                values[field.path] = decode_value(field, notes[at : at + field.size])
            at += field.size

    def _read_result(self, note: abi.ResultNote, tables: Tables) -> None:
        hop = note.hop - self._first_hop
        if 0 <= hop < len(self.traced):
            function, kind, _ = self.traced[hop]
            number, _ = returns.decode(function, kind, note.value, {})
            self.result = number or 0
            if number is not None and (name := tables.with_evidence.get(function)):
                # A pointer's value says nothing, and is the kernel's secret.
                self._seen_at(hop, function)[name] = min(number, 1) if kind == "pointer" else number

    def _legs(self, paths: Recent[object, tuple[Leg, ...]]) -> tuple[Leg, ...]:
        starts: list[Place] = []
        for place in self.places:
            if not starts or (place.netns, place.dev) != (starts[-1].netns, starts[-1].dev):
                starts.append(place)
        ends = [place.start for place in starts[1:]] + [len(self.functions)]
        legs = tuple(
            Leg(place.netns, place.dev, place.start, self.functions[place.start : end])
            for place, end in zip(starts, ends)
            if place.start < end
        )
        return paths.get(legs) or paths.keep(legs, legs)


def _place(start: int, note: abi.PlaceNote, tables: Tables) -> Place:
    return Place(
        start=start,
        netns=tables.namespace(note.netns, note.netns_cookie),
        netns_inode=note.netns or None,
        netns_cookie=note.netns_cookie,
        dev=text(note.dev) or None,
        mark=note.mark,
        cpu=note.cpu,
        length_high=note.length_high,
    )


@lru_cache(maxsize=256)
def _process(pid: int, comm: bytes) -> Process | None:
    return Process(pid, text(comm)) if pid else None


@lru_cache(maxsize=256)
def process_in(note: bytes) -> Process | None:
    return _process(*abi.PROCESS_NOTE.read(note))


def _drop(note: abi.DropNote, tables: Tables) -> Drop:
    return Drop(
        reason=tables.reasons.get(note.reason) or (f"REASON_{note.reason:#x}" if tables.reasons else None),
        function=tables.function_at(note.location),
        mtu=note.mtu,
        route_error=abs(note.route_error),
        forwards_ipv4=bool(note.forwarding & 1),
        forwards_ipv6=bool(note.forwarding & 2),
    )


def _sampled(note: abi.ProgressNote) -> Sampled:
    source, destination = _address(note.family, note.source), _address(note.family, note.destination)
    return Sampled(
        iif=note.iif,
        is_on_its_input=bool(note.is_on_its_input),
        route_dev=text(note.route_dev) or None,
        state=_TRACKING.get(note.tracking, "untracked"),
        is_reply=bool(note.is_reply),
        arrived=Flow("", source, note.source_port, destination, note.destination_port) if source else None,
    )


@lru_cache(maxsize=256)
def _arrival(hop: int, note: bytes) -> Arrival:
    return tuple.__new__(Arrival, (hop, socket_in(note), note[_IS_FULL_AT] != 0))


def socket_in(note: bytes) -> Socket:
    inode, family, kind, protocol, port, raw_address, state, _, pid, comm = abi.SOCKET_NOTE.read(note)
    proto = "raw" if kind == _SOCK_RAW else _SOCKET_PROTOCOLS.get(protocol) or f"protocol-{protocol}"
    if not (address := _address(family, raw_address)):
        proto = "packet" if family == _AF_PACKET else f"family-{family}"
    fields = (
        proto,
        address,
        port if address and proto != "raw" else None,
        inode or None,
        _STATE_NAMES.get(state) if proto == "tcp" else None,
        _process(pid, comm),
    )
    return tuple.__new__(Socket, fields)


@lru_cache(maxsize=256)
def _address(family: int, raw: bytes) -> str | None:
    if family == _AF_INET:
        return socket.inet_ntoa(raw[:4])
    return socket.inet_ntop(socket.AF_INET6, raw) if family == _AF_INET6 else None


class Stories:
    """Gives each log its story: a copy of an earlier one, if only the particulars differ."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._version = tables, tables.version
        self._paths: Recent[object, tuple[Leg, ...]] = Recent(512)
        self._masks: Recent[object, Struct] = Recent(512)  # the latest `common_part` on each path
        self._firsts: Recent[object, Story] = Recent(512)

    def forget(self) -> None:
        self._masks.clear()
        self._firsts.clear()

    def of(self, log: Log) -> Story:
        if self._version != self._tables.version:
            self._version = self._tables.version
            self.forget()
        key = log.steps[::4], log.steps[1::4], len(log.notes), log.first_hop
        mask = self._masks.get(key)
        if mask and (story := self._firsts.get((key, mask.format, mask.unpack(log.notes)))):
            return story.with_particulars(log.notes)
        story = Story(log, self._tables, self._paths)
        self._tables.places.see(story.legs)
        mask = self._masks.keep(key, story.common_part(log.notes))
        return self._firsts.keep((key, mask.format, mask.unpack(log.notes)), story)
