"""The path of a packet and its relatives, as namespaces and devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional

from pktrace.model import Change, Flow, Leg, Packet
from pktrace.packets.tables import Recent
from pktrace.subsystems.core.routine import was_resent_in_vain
from pktrace.subsystems.core.skb import ORIGINS
from pktrace.subsystems.ip.routing import ROUTES_OUT, TAKES_IN

_MAX_PLACES = 32
Namespace = tuple[str, Optional[str]]  # with its host first


class Place(NamedTuple):
    host: str
    netns: str | None
    dev: str | None
    changes: tuple[Change, ...] = ()  # of its addresses, without their hops and authors


class Routing(NamedTuple):
    """The devices by which a packet was taken in and routed out."""

    taken_in: dict[Namespace, set[str]]
    routed_out: dict[Namespace, set[str]]
    passed: set[Namespace]  # also where it was only bridged


class Route:
    """Places that packets passed. There is one object for equal places, so it is cheap to compare."""

    __slots__ = ("places",)

    def __init__(self, places: tuple[Place, ...]) -> None:
        self.places = places


class Part(NamedTuple):
    """One packet's share of a path."""

    host: str
    legs: tuple[Leg, ...]
    changes: tuple[Change, ...]
    hops: int
    is_wrapped: bool  # in a tunnel's packet, when it was first seen


class Path(NamedTuple):
    route: Route
    routing: Routing
    starts_locally: bool
    parts: Sequence[Part]  # holding their legs also keeps those ids taken


class Visit(NamedTuple):
    """What a packet went through in one namespace."""

    functions: list[str]
    rewrites: list[Change]  # with their authors
    left_by: str | None  # the device that it was routed out through


def visits(path: Path) -> dict[Namespace, Visit]:
    """In order, until it enters a tunnel. What a tunnel's packet meets is not about this flow."""
    found: dict[Namespace, Visit] = {}
    for host, legs, changes, hops, is_wrapped in path.parts:
        tunnel = next((each for each in changes if each.kind in ("encapsulate", "decapsulate")), None)
        if is_wrapped or (tunnel and tunnel.kind == "decapsulate"):
            break
        for leg in legs:
            passed = leg.functions[: max((min(hops, tunnel.hop) if tunnel else hops) - leg.start, 0)]
            if not passed:
                continue
            visit = found.setdefault((host, leg.netns), Visit([], [], None))
            visit.functions.extend(passed)
            # A rewrite is first seen at the hop after the one that made it.
            since = range(leg.start + 1, leg.start + len(passed) + 1)
            visit.rewrites.extend(each for each in changes if each.kind == "rewrite" and each.hop in since)
            if not visit.left_by and ROUTES_OUT.any_of(passed):
                found[host, leg.netns] = visit._replace(left_by=leg.dev)
        if tunnel:
            break
    return found


class Paths:
    """Works a path out once for all packets that share their legs."""

    def __init__(self) -> None:
        self._paths: Recent[object, Path] = Recent(1024)
        self._routes: Recent[tuple[Place, ...], Route] = Recent(4096)

    def of(self, lineage: Sequence[Packet]) -> Path:
        root = lineage[0]
        key: object
        if len(lineage) == 1:
            key = id(root.legs), root.host, root.changes
        else:
            key = tuple((id(each.legs), each.host, each.changes, hops) for each, hops in hops_passed(lineage))
        return self._paths.get(key) or self._paths.keep(key, self._path(lineage))

    def _path(self, lineage: Sequence[Packet]) -> Path:
        places, legs = _places(lineage), lineage[0].legs
        route = self._routes.get(places) or self._routes.keep(places, Route(places))
        starts_locally = bool(legs and legs[0].functions and legs[0].functions[0] in ORIGINS)
        parts = [
            Part(each.host, each.legs, each.changes, hops, bool(each.headers and each.headers.inner))
            for each, hops in hops_passed(lineage)
        ]
        return Path(route, _routing(lineage), starts_locally, parts)


def _significance(packet: Packet) -> int:
    verdict = packet.verdict
    if verdict.kind == "dropped":
        is_spare = verdict.routine and not was_resent_in_vain(packet)
        return 1 if is_spare else 7 if packet.relation in ("segment", "fragment") else 4
    if verdict.kind in ("delivered", "merged"):
        is_a_capture = verdict.cause == "packet-socket" or (
            packet.parent is not None and verdict.socket and verdict.socket.proto in ("raw", "packet")
        )
        return 2 if is_a_capture and packet.flow and packet.flow.sport is not None else 6
    if verdict.kind == "sent":
        return 0 if any(link.kind == "continued-by" for link in packet.links) else 5
    return 3 if verdict.kind == "pending" else 0


def lineage_of(packets: Sequence[Packet], last: Packet | None = None) -> Sequence[Packet]:
    """The chain from the root to that relative, or to the one with the most significant verdict."""
    if len(packets) == 1:
        return packets
    by_id = {packet.id: packet for packet in packets}
    chain = [last or max(packets, key=_significance)]
    while True:
        earlier = next((link.id for link in chain[-1].links if link.kind == "continues"), chain[-1].parent)
        if (packet := by_id.pop(earlier or 0, None)) is None:
            return chain[::-1]
        chain.append(packet)


def hops_passed(lineage: Sequence[Packet]) -> list[tuple[Packet, int]]:
    """Each with the number of its hops before the next was born."""
    counts = [
        sum(packet.time_ns + at <= child.time_ns for at in packet.offsets_ns)
        if child.parent == packet.id
        else len(packet.offsets_ns)
        for packet, child in zip(lineage, lineage[1:])
    ]
    return list(zip(lineage, [*counts, len(lineage[-1].offsets_ns)]))


def _places(lineage: Sequence[Packet]) -> tuple[Place, ...]:
    places: list[Place] = []
    for packet, hops in hops_passed(lineage):
        for leg in packet.legs:
            if leg.start >= hops or leg.netns is None:
                continue
            place, last = Place(packet.host, leg.netns, leg.dev), places[-1] if places else None
            if not last or last[:2] != place[:2] or (leg.dev and last.dev and leg.dev != last.dev):
                places.append(place)
            elif not last.dev:
                places[-1] = last._replace(dev=leg.dev)
            changes = (
                Change(0, each.kind, each.before, each.after)
                for each in packet.changes
                if leg.start <= each.hop < min(leg.start + len(leg.functions), hops)
                and isinstance(each.after, Flow)
            )
            places[-1] = places[-1]._replace(changes=(*places[-1].changes, *changes))
    return tuple(places[:_MAX_PLACES])


def _routing(lineage: Sequence[Packet]) -> Routing:
    found = Routing({}, {}, set())
    for packet, hops in hops_passed(lineage):
        for leg in packet.legs:
            passed = leg.functions[: max(hops - leg.start, 0)]
            found.passed.update([(packet.host, leg.netns)] if passed else ())
            for functions, devices in ((TAKES_IN, found.taken_in), (ROUTES_OUT, found.routed_out)):
                if leg.dev and functions.any_of(passed):
                    devices.setdefault((packet.host, leg.netns), set()).add(leg.dev)
    return found
