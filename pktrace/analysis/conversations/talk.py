"""A conversation that is still going on.

Packets are reported when they end, which is not the order in which they were sent. So nothing here depends
on their order, and it is only at the end that one side is known to be the client.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from pktrace.analysis.conversations.segments import Segments
from pktrace.analysis.conversations.sent import Sent, is_request
from pktrace.analysis.conversations.troubles import Trouble, Wait
from pktrace.model import Flow, Headers, Leg, Process, Stop, Verdict

MAX_STEPS = 24
FEW_STEPS = 4
MAX_WAYS = 6
MAX_TROUBLES = 16
MAX_PINGS = 256  # that await their replies
NEVER = 1 << 63


class Route:
    """Those of a side's packets that went one way."""

    __slots__ = ("fate", "first_ns", "packets", "what")

    def __init__(self, what: str, fate: str) -> None:
        self.what, self.fate, self.packets, self.first_ns = what, fate, 0, NEVER


class Routing(NamedTuple):
    """The devices by which a packet was taken in and routed out, by host and namespace."""

    taken_in: dict[tuple[str, str | None], set[str]]
    routed_out: dict[tuple[str, str | None], set[str]]
    passed: set[tuple[str, str | None]]  # also where it was only bridged


class Side:
    """What one end has sent."""

    __slots__ = (
        *("error", "first", "last", "last_ns", "legs", "lost", "other", "packets", "receiver", "route"),
        *("routes", "routing", "sender", "talk", "tcp", "troubles", "verdict", "views", "waits", "quoted"),
    )
    other: Side

    def __init__(self, talk: Talk, is_tcp: bool) -> None:
        self.talk = talk
        self.packets = self.lost = self.last_ns = 0
        self.first: Sent | None = None
        self.last: Sent | None = None  # not kept up for plain datagrams
        self.views: tuple[Headers, ...] = ()  # of a packet that the filter picked, before and after NAT
        self.sender: Process | None = None
        self.receiver: Verdict | None = None  # of a packet that reached its socket
        self.error: Sent | None = None  # the first ICMP error about one of its packets
        self.quoted: Flow | None = None  # by that error
        self.waits: dict[object, Wait] = {}
        self.routes: dict[tuple[tuple[Stop, ...], bool], Route] = {}
        self.routing: Routing | None = None
        self.troubles: dict[object, Trouble] = {}
        self.tcp = Segments() if is_tcp else None
        # The latest healthy packet's, so that one like it only has to be counted.
        self.legs: tuple[Leg, ...] | None = None
        self.verdict: Verdict | None = None
        self.route = _NO_ROUTE

    def suffer(self, trouble: Trouble) -> None:
        if known := self.troubles.get(trouble.key):
            known.absorb(trouble)
        elif len(self.troubles) < MAX_TROUBLES:
            self.troubles[trouble.key] = trouble
        else:
            self.talk.overflow(trouble)

    def wait(self, wait: Wait) -> None:
        if known := self.waits.get(wait.trouble.key):
            known.trouble.absorb(wait.trouble)
            wait = max(known, wait, key=lambda each: each.until_ns - each.since_ns)._replace(
                trouble=known.trouble
            )
        if known or len(self.waits) < MAX_TROUBLES:
            self.waits[wait.trouble.key] = wait


_NO_ROUTE = Route("", "")


class Talk:
    __slots__ = (
        "id",
        "keys",
        "kind",
        "max_steps",
        "overflow",
        "pings",
        "retransmissions",
        "round_trip_ns",
        "sides",
        "steps",
    )

    def __init__(self, kind: str, overflow: Callable[[Trouble], None], is_crowded: bool = False) -> None:
        """`kind` is tcp, udp, dns, ping, or other for what is not listed as a conversation."""
        self.id = 0  # given with its first packet
        self.kind, self.overflow = kind, overflow
        self.sides = one, other = Side(self, kind == "tcp"), Side(self, kind == "tcp")
        one.other, other.other = other, one
        self.keys: list[tuple[Any, ...]] = []
        self.retransmissions = self.round_trip_ns = 0
        self.steps: list[tuple[Side, Sent]] = []
        # Steps are most of its memory. Exchanges over UDP never end, and need theirs only for the ladder.
        self.max_steps = FEW_STEPS if is_crowded and kind not in ("tcp", "dns") else MAX_STEPS
        self.pings: dict[bytes, Sent | None] = {}  # by sequence number; None for a reply before its request

    @property
    def last_ns(self) -> int:
        return max(self.sides[0].last_ns, self.sides[1].last_ns)

    def client(self) -> Side:
        """The side that began it. It may have sent nothing that was seen."""
        return min(self.sides, key=_lateness)

    def has_ended(self) -> bool:
        """Whether nothing more is to be expected of it."""
        one, other = self.sides
        if one.tcp and other.tcp:
            return bool(one.tcp.reset or other.tcp.reset or (one.tcp.fin_ns and other.tcp.fin_ns))
        return self.kind == "dns" and bool(one.packets and other.packets)

    def dissolve(self) -> None:
        """Breaks its cycles, as the cycle collector seldom runs during a trace."""
        for side in self.sides:
            del side.talk, side.other
        self.steps.clear()


def _lateness(side: Side) -> tuple[int, int]:
    for first, sign in ((side.first, -1), (side.other.first, 1)):
        if first and (asks := is_request(first.headers)) is not None:
            return (sign if asks else -sign), 0
    if side.tcp and (first := side.first or side.other.first):
        # A connection that was already open: a client's port is nearly always the higher one.
        flow = first.headers.flow
        return (0 if ((flow.sport or 0) > (flow.dport or 0)) == bool(side.first) else 1), 0
    return 0, side.first.time_ns if side.first else NEVER
