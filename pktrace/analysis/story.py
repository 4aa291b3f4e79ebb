"""A log's path and notes, with names. Packets that went the same way share one story."""

from __future__ import annotations

import socket
from typing import NamedTuple

from pktrace.analysis.logs import Log, each_note
from pktrace.analysis.returns import program_result
from pktrace.analysis.tables import Recent, Tables
from pktrace.model import Change, Leg, Process, Program, Socket, Verdict
from pktrace.stream import layout

_TCP_STATES = "established syn-sent syn-recv fin-wait1 fin-wait2 time-wait close close-wait last-ack listen"
_STATE_NAMES = dict(enumerate([*_TCP_STATES.split(), "closing", "syn-recv"], 1))
_SOCKET_PROTOCOLS = {1: "ping", 6: "tcp", 17: "udp", 58: "ping", 132: "sctp", 136: "udplite"}
_AF_INET, _AF_INET6, _AF_PACKET, _SOCK_RAW = 2, 10, 17, 3


class Place(NamedTuple):
    start: int  # the number of the first hop there
    netns: str | None
    netns_inode: int | None
    dev: str | None
    mark: int
    cpu: int
    length_high: int


class Drop(NamedTuple):
    reason: str | None
    function: str | None
    mtu: int
    route_error: int  # an errno, or 0
    forwards_ipv4: bool
    forwards_ipv6: bool


class Arrival(NamedTuple):
    """The packet reached a socket."""

    hop: int
    socket: Socket
    accept_queue_full: bool


NOWHERE = Place(0, None, None, None, 0, 0, 0)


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
        self.xtables: tuple[int, int, str] | None = None  # family, hook and table
        self.verdicts: dict[object, Verdict] = {}  # by what else they depend on
        for kind, hops, at in each_note(log.notes, log.first_hop):
            self._read_note(kind, min(hops, len(self.functions)), log.notes, at, tables)
        if not self.places or self.places[0].start:
            self.places.insert(0, NOWHERE)
        self.mark_changes = tuple(
            Change(after.start, "mark", before.mark, after.mark)
            for before, after in zip(self.places, self.places[1:])
            if before.mark != after.mark and before is not NOWHERE
        )
        self.legs = self._legs(paths)

    def _read_note(self, kind: int, hops: int, notes: bytes, at: int, tables: Tables) -> None:
        if kind == layout.NOTE_PLACE:
            inode, cookie, dev, mark, cpu, high = layout.PLACE.unpack_from(notes, at)
            netns = tables.namespaces.get(cookie) or (str(inode) if inode else None)
            if hops < len(self.functions) and (not self.places or hops >= self.places[-1].start):
                self.places.append(
                    Place(hops, netns, inode or None, layout.text(dev) or None, mark, cpu, high)
                )
        elif kind == layout.NOTE_SENDER:
            self.sender = _process(*layout.PROCESS.unpack_from(notes, at))
        elif kind == layout.NOTE_READER:
            self.reader = _process(*layout.PROCESS.unpack_from(notes, at))
        elif kind == layout.NOTE_SOCKET:
            self.arrival = _arrival(hops - 1, *layout.SOCKET.unpack_from(notes, at))
        elif kind == layout.NOTE_DROP:
            reason, location, mtu, error, forwarding = layout.DROP.unpack_from(notes, at)
            name = tables.reasons.get(reason) or (f"REASON_{reason:#x}" if tables.reasons else None)
            function = tables.function_at(location)
            self.drop = Drop(name, function, mtu, abs(error), bool(forwarding & 1), bool(forwarding & 2))
        elif kind == layout.NOTE_MERGE:
            self.merge = hops - 1, layout.LINK.unpack_from(notes, at)[0]
        elif kind in (layout.NOTE_ANSWERS, layout.NOTE_ANSWERED):
            word = "answers" if kind == layout.NOTE_ANSWERS else "answered-by"
            self.links.append((word, layout.LINK.unpack_from(notes, at)[0]))
        elif kind == layout.NOTE_PROGRAM and hops:
            traced = self.traced[hops - 1]
            hook, _, name = traced.name.partition(":")
            result = program_result(hook, layout.PROGRAM.unpack_from(notes, at)[0])
            self.programs[hops - 1] = Program(hook, name, traced.program_id, result)
        elif kind == layout.NOTE_XTABLES:
            family, hook_number, table = layout.XTABLES.unpack_from(notes, at)
            self.xtables = family, hook_number, layout.text(table)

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

    @property
    def netns(self) -> str | None:
        return self.places[-1].netns

    @property
    def dev(self) -> str | None:
        """The last device that it had in its last namespace."""
        return next(
            (place.dev for place in reversed(self.places) if place.dev and place.netns == self.netns), None
        )


def _process(pid: int, comm: bytes) -> Process | None:
    return Process(pid, layout.text(comm)) if pid else None


def _arrival(
    hop: int,
    inode: int,
    family: int,
    kind: int,
    protocol: int,
    port: int,
    address: bytes,
    state: int,
    accept_queue_full: int,
    pid: int,
    comm: bytes,
) -> Arrival:
    name = "raw" if kind == _SOCK_RAW else _SOCKET_PROTOCOLS.get(protocol, f"protocol-{protocol}")
    text = None
    if family == _AF_INET:
        text = socket.inet_ntoa(address[:4])
    elif family == _AF_INET6:
        text = socket.inet_ntop(socket.AF_INET6, address)
    else:
        name = "packet" if family == _AF_PACKET else f"family-{family}"
    found = Socket(
        name,
        text,
        port if text and name != "raw" else None,
        inode or None,
        _STATE_NAMES.get(state) if name == "tcp" else None,
        _process(pid, comm),
    )
    return Arrival(hop, found, bool(accept_queue_full))
