"""Reduces a packet's path to what two healthy runs have in common, for diff.py."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.diff.names import steady_chain, steady_device, steady_namespace
from pktrace.model import Family, Finding, Headers, Leg, Packet, Verdict, path_of
from pktrace.packets.fates import without_captures
from pktrace.packets.tables import Recent
from pktrace.subsystems.framework.declarations import MILESTONES
from pktrace.subsystems.ip.fragments import MAKES_FRAGMENT

_MAX_ANCESTORS = 32
_MAX_CACHED = 1024


class Step(NamedTuple):
    netns: str | None
    dev: str | None
    function: str


class Mark(NamedTuple):
    """A place that the packet entered (`function` is empty), or a milestone that it passed there."""

    netns: str | None
    dev: str | None
    function: str


class Course(NamedTuple):
    """A path, with its marks and the number of the step at which each was reached."""

    steps: tuple[Step, ...]
    marks: tuple[Mark, ...]
    positions: tuple[int, ...]


class Route(NamedTuple):
    """The way from a family's first packet to the end of one of its members."""

    course: Course
    packet_id: int
    headers: Headers | None
    verdict: Verdict
    complete: bool
    is_reply: bool = False  # followed before it matched, so its path begins sooner than the filter has it
    lacks_only_hops: bool = False  # it is not complete, but its end is sure

    @property
    def fate(self) -> tuple[object, ...]:
        verdict = self.verdict
        if verdict.kind != "dropped":
            return (verdict.kind, steady_namespace(verdict.netns), verdict.cause == "never-arrived")
        return (verdict.kind, verdict.cause or verdict.reason, *site_of(verdict))


def site_of(fault: Verdict | Finding) -> tuple[object, ...]:
    """The namespace and the firewall chain, as another run would have them too."""
    rule = fault.rule
    return (steady_namespace(fault.netns), rule and (rule.family, rule.table, steady_chain(rule.chain)))


def _course(steps: list[Step]) -> Course:
    marks: dict[tuple[int, Mark], int] = {}  # a milestone counts once in each stay at a place
    stay, netns, dev = 0, None, None
    for position, step in enumerate(steps):
        # A hop without a device or namespace is still where the packet last was.
        moved = step.netns is not None and step.netns != netns
        if moved or (step.dev is not None and step.dev != dev):
            stay, netns, dev = stay + 1, step.netns or netns, step.dev
            marks[stay, Mark(steady_namespace(netns), steady_device(dev), "")] = position
        function = step.function.partition(".")[0]
        if function in MILESTONES:
            marks.setdefault((stay, Mark(steady_namespace(netns), steady_device(dev), function)), position)
    return Course(tuple(steps), tuple(mark for _, mark in marks), tuple(marks.values()))


def _is_ending(packet: Packet, parents: set[int | None]) -> bool:
    """Whether it ends a route, rather than going on as another packet."""
    if packet.verdict.kind in ("split", "merged") or any(
        link.kind == "continued-by" for link in packet.links
    ):
        return False
    if packet.verdict.cause == "solicited":  # a clone that is there only while the neighbour cache is cold
        return False
    return packet.id not in parents or packet.verdict.kind in ("delivered", "sent", "dropped")


def _until_cut(parent: Packet, hops: int) -> int:
    """The first fragment is the parent itself, and may be far ahead when the next one sets out."""
    path = path_of(parent)[:hops]
    return max((at + 1 for at, function in enumerate(path) if function in MAKES_FRAGMENT), default=hops)


class RouteFinder:
    def __init__(self) -> None:
        self._courses: Recent[tuple[tuple[int, int], ...], tuple[Course, object]] = Recent(_MAX_CACHED)

    def routes(self, family: Family) -> Iterator[Route]:
        packets = {packet.id: packet for packet in family.packets}
        members = without_captures(family.packets)
        parents = {packet.parent for packet in members}
        for packet in members:
            if _is_ending(packet, parents) and not packet.verdict.routine:
                line = self._ancestry(packet, packets)
                headers = next((each.headers for each, _ in line if each.headers), None)
                if is_reply := packet.context == "reply":
                    headers = packet.last_headers  # as translated back
                complete = all(each.complete for each, _ in line)
                course = self._course([(each.legs, hops) for each, hops in line])
                lacks_hops = not complete and all(each.complete or each.lacks_only_hops for each, _ in line)
                yield Route(course, packet.id, headers, packet.verdict, complete, is_reply, lacks_hops)

    @staticmethod
    def _ancestry(packet: Packet, packets: dict[int, Packet]) -> list[tuple[Packet, int]]:
        """Oldest first, each with the number of hops that it had made when the next one came of it."""
        line = [(packet, len(packet.offsets_ns))]
        while len(line) < _MAX_ANCESTORS:
            sent = [
                packets[link.id] for link in packet.links if link.kind == "continues" and link.id in packets
            ]
            if sent:
                packet, hops = sent[0], len(sent[0].offsets_ns)
            elif packet.parent is not None and packet.parent in packets:
                parent = packets[packet.parent]
                hops = bisect_right(parent.offsets_ns, packet.time_ns - parent.time_ns)
                packet, hops = parent, _until_cut(parent, hops) if packet.relation == "fragment" else hops
            else:
                break
            line.append((packet, hops))
        return line[::-1]

    def _course(self, parts: list[tuple[tuple[Leg, ...], int]]) -> Course:
        key = tuple((id(legs), hops) for legs, hops in parts)
        if key not in self._courses:
            steps = []
            for legs, hops in parts:
                steps += [Step(leg.netns, leg.dev, name) for leg in legs for name in leg.functions][:hops]
            self._courses.keep(key, (_course(steps), parts))  # holding the legs keeps their ids taken
        return self._courses[key][0]
