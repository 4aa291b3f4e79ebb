"""The way of a packet and its relatives, as places."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.analysis.conversations.talk import Routing
from pktrace.model import Change, Flow, Packet, Stop
from pktrace.subsystems.routine import was_resent_in_vain
from pktrace.subsystems.routing import ROUTES_OUT, TAKES_IN
from pktrace.words import endpoint

_MAX_PLACES = 32


def _weight(packet: Packet) -> int:
    verdict = packet.verdict
    if verdict.kind == "dropped":
        is_spare = verdict.routine and not was_resent_in_vain(packet)
        return 1 if is_spare else 7 if packet.relation in ("segment", "fragment") else 4
    if verdict.kind in ("delivered", "merged"):
        is_a_bystander = verdict.cause == "packet-socket" or (
            packet.parent is not None and verdict.socket and verdict.socket.proto in ("raw", "packet")
        )
        return 2 if is_a_bystander and packet.flow and packet.flow.sport is not None else 6
    if verdict.kind == "sent":
        return 0 if any(link.kind == "continued-by" for link in packet.links) else 5
    return 3 if verdict.kind == "pending" else 0


def lineage(packets: Sequence[Packet]) -> list[Packet]:
    """The relative that says most of a family's fate, after those that it came from."""
    if len(packets) == 1:
        return [packets[0]]
    by_id = {packet.id: packet for packet in packets}
    line = [max(packets, key=_weight)]
    while True:
        earlier = next((link.id for link in line[-1].links if link.kind == "continues"), line[-1].parent)
        if (packet := by_id.pop(earlier or 0, None)) is None:
            return line[::-1]
        line.append(packet)


def _passed(line: Sequence[Packet]) -> list[tuple[Packet, int]]:
    """Each with the number of its hops before the next was born."""
    counts = [
        sum(packet.time_ns + at <= child.time_ns for at in packet.offsets_ns)
        if child.parent == packet.id
        else len(packet.offsets_ns)
        for packet, child in zip(line, line[1:])
    ]
    return list(zip(line, [*counts, len(line[-1].offsets_ns)]))


def _note(change: Change) -> str:
    before, after = change.before, change.after
    if not isinstance(before, Flow) or not isinstance(after, Flow):
        return ""
    if change.kind != "rewrite":
        return f"into a tunnel to {after.dst}" if change.kind == "encapsulate" else "out of its tunnel"
    source, destination = endpoint(after.src, after.sport), endpoint(after.dst, after.dport)
    notes = [f"DNAT to {destination}"] if before[3:] != after[3:] else []
    notes += [f"SNAT to {source}"] if before[1:3] != after[1:3] else []
    return ", ".join(notes)


def translated_back(stops: Sequence[Stop]) -> tuple[Stop, ...]:
    """On the way back, NAT only undoes what it did on the way there."""
    return tuple(
        each._replace(note=each.note.replace("DNAT to", "to").replace("SNAT to", "from")) for each in stops
    )


def places(line: Sequence[Packet]) -> tuple[Stop, ...]:
    stops: list[Stop] = []
    for packet, hops in _passed(line):
        for leg in packet.legs:
            if leg.start >= hops or leg.netns is None:
                continue
            stop, last = Stop(packet.host, leg.netns, leg.dev), stops[-1] if stops else None
            if not last or last[:2] != stop[:2] or (leg.dev and last.dev and leg.dev != last.dev):
                stops.append(stop)
            elif not last.dev:
                stops[-1] = last._replace(dev=leg.dev)
            for change in packet.changes:
                if leg.start <= change.hop < min(leg.start + len(leg.functions), hops):
                    notes = filter(None, (stops[-1].note, _note(change)))
                    stops[-1] = stops[-1]._replace(note=", ".join(notes))
    return tuple(stops[:_MAX_PLACES])


def routing(line: Sequence[Packet]) -> Routing | None:
    """None where a hop may be missing, or a program may have steered it past the routes."""
    found = Routing({}, {}, set())
    for packet, hops in _passed(line):
        if not packet.complete or packet.programs:
            return None
        for leg in packet.legs:
            passed = leg.functions[: max(hops - leg.start, 0)]
            found.passed.update([(packet.host, leg.netns)] if passed else ())
            for functions, devices in ((TAKES_IN, found.taken_in), (ROUTES_OUT, found.routed_out)):
                if leg.dev and functions.any_of(passed):
                    devices.setdefault((packet.host, leg.netns), set()).add(leg.dev)
    return found
