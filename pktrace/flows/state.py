"""The state of a flow that is still open.

Packets are reported when they end, which is not the order in which they were sent. So little here depends on
their order, and which end is the client is decided only when that is asked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from pktrace.flows.account import Account
from pktrace.flows.paths import Path, Route, Routing
from pktrace.flows.pings import Pings
from pktrace.flows.summary import PacketSummary, is_request
from pktrace.flows.tcp import NEVER, TcpDirection
from pktrace.flows.timeline import Timeline
from pktrace.flows.transfer import Transfer
from pktrace.model import Dns, Flow, Headers, Leg, Packet, Process, Verdict, reply_to

MAX_STEPS = 24
FEW_STEPS = 4
MAX_ROUTES = 6
_CODES_ALIKE, _MAX_CODES = 4, 32
SHORTEST_PAUSE_NS = 1_000_000_000


class Protocol(Enum):
    TCP = "tcp"
    UDP = "udp"
    DNS = "dns"
    PING = "ping"
    OTHER = "other"  # is not listed as a conversation

    __hash__ = object.__hash__  # an Enum's own runs Python code


class RouteUse:
    """Those packets of a direction that took one route, and were all lost or all not."""

    __slots__ = ("fate", "first_ns", "packets", "role")

    def __init__(self, role: str, fate: str) -> None:
        self.role, self.fate, self.packets, self.first_ns = role, fate, 0, NEVER


_UNUSED = RouteUse("", "")


class Direction:
    """What one end has sent."""

    __slots__ = (
        *(
            "alive",
            "codes",
            "error",
            "first",
            "last",
            "last_ns",
            "legs",
            "lineage",
            "lost",
            "packets",
            "passed_ns",
        ),
        *("path", "payload", "quoted", "receiver", "routes", "routing", "sender", "tcp", "use", "verdict"),
        "views",
    )

    def __init__(self, tcp: TcpDirection | None) -> None:
        self.packets = self.lost = self.payload = self.last_ns = 0
        self.passed_ns = 0  # when the latest that was not lost was sent
        self.first: PacketSummary | None = None
        self.lineage: Sequence[Packet] = ()  # of that first one, unless the table was crowded
        self.last: PacketSummary | None = None  # not kept up for plain datagrams
        self.alive: dict[int, Sequence[Packet]] = {}  # families that have not ended, by their first id
        self.views: tuple[Headers, ...] = ()  # of a packet that the filter picked, before and after NAT
        self.codes: tuple[PacketSummary, ...] = ()  # the latest few with each code
        self.sender: Process | None = None
        self.receiver: Verdict | None = None  # of a packet that reached its socket
        self.error: PacketSummary | None = None  # the first ICMP error about one of its packets
        self.quoted: Flow | None = None  # by that error
        self.routes: dict[tuple[Route, bool], RouteUse] = {}
        self.path: Path | None = None  # of the latest packet that was not lost
        self.routing: Routing | None = None
        self.tcp = tcp
        # The latest healthy packet's, so that one like it only has to be counted.
        self.legs: tuple[Leg, ...] | None = None
        self.verdict: Verdict | None = None
        self.use = _UNUSED

    @property
    def sent_ns(self) -> int:
        """When it last sent a packet. `last_ns` also counts the ICMP errors about those."""
        return max(self.passed_ns, self.last.time_ns if self.last else 0)

    @property
    def bytes(self) -> int:
        return self.tcp.bytes if self.tcp else self.payload

    def add_code(self, packet: PacketSummary) -> None:
        alike = [each for each in self.codes if each.code == packet.code]
        spare = alike[0] if len(alike) >= _CODES_ALIKE else None
        self.codes = (*(each for each in self.codes[-_MAX_CODES:] if each is not spare), packet)

    def process(self, peer: Direction) -> Process | None:
        """The one at this end, if it is on a traced host."""
        socket = peer.receiver and peer.receiver.socket
        return self.sender or (socket.process if socket else None)

    def netns(self, peer: Direction) -> str | None:
        """This end's, if it is on a traced host."""
        if self.first and self.first.is_local:
            return self.first.netns
        return peer.receiver.netns if peer.receiver else None


class Pause:
    """A flow's idle time, with the ways that its packets took before and after it.

    `packet` ended it: `sender` sent that to `receiver`, and it took `path`.
    """

    __slots__ = ("before", "ends", "is_complete", "packet", "path", "receiver", "sender", "since_ns")

    def __init__(
        self, sender: Direction, receiver: Direction, packet: PacketSummary, path: Path, is_complete: bool
    ) -> None:
        self.since_ns = max(sender.sent_ns, receiver.sent_ns)
        self.sender, self.receiver = sender, receiver
        self.packet, self.path, self.is_complete = packet, path, is_complete
        both = sender, receiver
        self.before: Mapping[Direction, Path] = {each: each.path for each in both if each.path}
        self.ends = {each: each.tcp.sequence.next for each in both if each.tcp and each.tcp.sequence}

    @property
    def idle_ns(self) -> int:
        return self.packet.time_ns - self.since_ns

    def narrow(
        self, sender: Direction, receiver: Direction, packet: PacketSummary, path: Path, is_complete: bool
    ) -> None:
        """For a packet that was sent within it, and reported late. The longer part remains."""
        if packet.time_ns - self.since_ns < self.packet.time_ns - packet.time_ns:
            self.since_ns = packet.time_ns
        else:
            self.sender, self.receiver = sender, receiver
            self.packet, self.path, self.is_complete = packet, path, is_complete

    @property
    def was_idle(self) -> bool:
        """A sender that waits for its retransmission timer is not idle, nor is one whose data still waits."""
        for one, other in ((self.sender, self.receiver), (self.receiver, self.sender)):
            if other.tcp and not (one in self.ends and other.tcp.has_acknowledged(self.ends[one])):
                return False
            if any(self.since_ns < each[0].time_ns < self.packet.time_ns for each in one.alive.values()):
                return False
        return self.idle_ns >= SHORTEST_PAUSE_NS

    @property
    def is_overcome(self) -> bool:
        """The other end has gone on since, with something other than a reset."""
        receiver = self.receiver
        return (receiver.tcp.window_ns if receiver.tcp else receiver.passed_ns) > self.packet.time_ns

    @property
    def may_be_replaced(self) -> bool:
        """Attempts that fail are further and further apart, and the pause before the first one counts."""
        return self.is_overcome or not (self.sender.tcp or self.packet.is_lost)


class StrayReply(NamedTuple):
    """A reply from another address than the one that was asked."""

    packet: PacketSummary
    asked: str
    is_from_its_receiver: bool  # it was sent in the namespace whose socket got the request


class FlowState:
    __slots__ = (
        *("directions", "id", "keys", "max_steps", "pause", "pings", "protocol", "retransmissions", "steps"),
        *("stray_reply", "timeline"),
    )

    def __init__(self, protocol: Protocol, is_crowded: bool = False) -> None:
        is_tcp = protocol is Protocol.TCP
        self.id = 0  # its conversation's, given with the first packet
        self.protocol = protocol
        self.timeline = timeline = Timeline() if is_tcp else None
        self.directions = (
            Direction(TcpDirection(timeline, 0) if timeline else None),
            Direction(TcpDirection(timeline, 1) if timeline else None),
        )
        self.keys: list[tuple[Any, ...]] = []
        self.retransmissions = 0
        self.pause: Pause | None = None
        self.stray_reply: StrayReply | None = None
        self.pings = Pings() if protocol is Protocol.PING else None
        self.steps: list[tuple[Direction, PacketSummary]] = []  # its first packets, for the ladder
        # Steps are most of its memory, and exchanges over UDP never end.
        self.max_steps = FEW_STEPS if is_crowded and not is_tcp else MAX_STEPS

    @property
    def last_ns(self) -> int:
        return max(self.directions[0].last_ns, self.directions[1].last_ns)

    @property
    def host(self) -> str | None:
        """One that has seen it."""
        one, other = self.directions
        packet = one.last or other.last or one.error or other.error
        return packet.host if packet else None

    def ends(self) -> tuple[Direction, Direction]:
        """The client's direction and the server's. Either may have sent nothing that was seen."""
        one, other = self.directions
        return (one, other) if _is_client(one, other) else (other, one)

    def account(self) -> Account:
        """Of a TCP connection's time."""
        assert self.timeline
        return self.timeline.account(self.last_ns)

    def transfer(self, sender: Direction) -> Transfer:
        return self.account().transfers[sender is self.directions[1]]

    def has_ended(self) -> bool:
        """Whether nothing more is to be expected of it."""
        one, other = self.directions
        if one.alive or other.alive:
            return False
        if one.tcp and other.tcp:
            return bool(one.tcp.reset or other.tcp.reset or (one.tcp.fin and other.tcp.fin))
        return self.protocol is Protocol.DNS and bool(one.packets and other.packets)


def _is_client(one: Direction, other: Direction) -> bool:
    for first, sends in ((one.first, True), (other.first, False)):
        if first and (asks := is_request(first.headers)) is not None:
            return asks == sends
    if not (first := one.first or other.first):
        return True
    if one.tcp:  # a connection that was already open: a client's port is nearly always the higher one
        flow = first.headers.flow
        return ((flow.sport or 0) > (flow.dport or 0)) == (first is one.first)
    return first is one.first and (not other.first or first.time_ns <= other.first.time_ns)


def addresses_of(client: Direction, server: Direction) -> Flow | None:
    """As the client sent them."""
    if client.first or client.quoted:
        return client.first.headers.flow if client.first else client.quoted
    flow = server.first.headers.flow if server.first else server.quoted
    return flow and reply_to(flow)


def lookup_of(client: Direction, server: Direction) -> Dns | None:
    query, answer = (each.last.headers.dns if each.last else None for each in (client, server))
    return answer._replace(name=query.name, type=query.type) if query and answer else query or answer
