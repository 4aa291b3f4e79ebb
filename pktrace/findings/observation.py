"""What a detector reports: a symptom, a place, a span of time and typed facts. It holds no sentence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pktrace.findings.declarations import Kind, Remark, Symptom
from pktrace.findings.facts import Subject
from pktrace.flows.state import Direction
from pktrace.model import Call, Flow, Invocation, Packet, Verdict

MAX_EXAMPLES = 5
MAX_SUBJECTS = 64
_MAX_PAUSES = 32
_SHORTEST_PAUSE_NS = 2_000_000_000


class Ways(NamedTuple):
    """A request and a reply of a flow, each from its first packet to the relative that counts."""

    there: Sequence[Packet]
    back: Sequence[Packet]
    is_reply: bool  # it is the reply that has failed

    @property
    def verdict(self) -> Verdict | None:
        way = self.back if self.is_reply else self.there
        return way[-1].verdict if way else None


class Observation:
    """Also the sum of several with one `key`. Its `facts` are then the longest wait's, or the first."""

    # Most observations leave these as they are.
    packets = 1
    calls = 0
    examples: tuple[int, ...] = ()  # the ids of the first packets
    within: tuple[Invocation, ...] = ()  # the calls of --uprobe that sent those
    subjects: Mapping[Subject, None] = {}
    remarks: tuple[Remark, ...] = ()
    check: str | None = None  # a template, if not its symptom's
    verdict: Verdict | None = None  # if it is what a packet's verdict states
    next_hops: frozenset[str] = frozenset()  # that its packets waited for, or were to resolve
    waiters: frozenset[int] = frozenset()  # the ids of packets that waited for its packets, a handshake
    tunnels: frozenset[Flow] = frozenset()  # the outer flows of its packets, or those that an error quotes
    is_varied = False  # the facts in its explanation were not the same each time
    lineage: Sequence[Packet] = ()  # of its first packet, if it was observed in one
    ways: Ways | None = None
    call: Call | None = None  # its first
    pauses: tuple[tuple[int, int], ...] = ()  # the longest spans without it, oldest first
    # What it takes to judge it within its flow:
    sender: Direction | None = None  # of its packets
    is_of_an_error = False  # they were ICMP errors about the flow
    is_an_answer = False  # a traced kernel sent them for a packet that it could not deliver
    sequence_end: int | None = None  # of the latest TCP segment that was lost
    is_over = False  # the flow has made the loss good, or the condition has ended
    least_wait_ns = 0  # it counts only if `waited` is this long without pktrace's own time

    def __init__(
        self,
        symptom: Symptom,
        host: str,
        netns: str | None,
        first_ns: int,
        last_ns: int,
        facts: dict[str, Any],
        kind: Kind | None = None,
    ) -> None:
        self.kind = kind = kind or symptom.kind
        self.host, self.netns, self.first_ns, self.last_ns = host, netns, first_ns, last_ns
        self.facts = facts
        self.facts_ns = first_ns  # when those were observed
        self.key: tuple[object, ...] = (host, netns, *kind[:3], *[facts[name] for name in symptom.identity])

    def copy(self) -> Observation:
        other = Observation.__new__(Observation)
        other.__dict__.update(self.__dict__)
        return other

    def narrow_to(self, part: Observation) -> None:
        """Keeps its judgement, and takes the extent of a part of its packets."""
        self.first_ns, self.last_ns, self.pauses = part.first_ns, part.last_ns, part.pauses
        self.packets, self.examples, self.within = part.packets, part.examples, part.within
        if part.kind == self.kind:
            self.facts, self.facts_ns = part.facts, part.facts_ns

    def add(self, other: Observation) -> None:
        """Takes in more of the same. No container is changed in place, so a copy stays as it was."""
        if other.facts.get("waited", 0) > self.facts.get("waited", 0) and other.kind[:3] == self.kind[:3]:
            self.facts, self.facts_ns, self.remarks = other.facts, other.facts_ns, other.remarks
        elif not self.is_varied and "waited" not in self.facts:
            details = self.kind.symptom.details
            self.is_varied = other.is_varied or any(other.facts.get(n) != self.facts[n] for n in details)
        if len(self.subjects) < MAX_SUBJECTS and not other.subjects.keys() <= self.subjects.keys():
            self.subjects = {**self.subjects, **other.subjects}
        if len(self.next_hops) < MAX_SUBJECTS and other.next_hops:
            self.next_hops |= other.next_hops
        if len(self.waiters) < MAX_SUBJECTS and other.waiters:
            self.waiters |= other.waiters
        if len(self.tunnels) < MAX_SUBJECTS and other.tunnels:
            self.tunnels |= other.tunnels
        if other.examples and (len(self.examples) < MAX_EXAMPLES or other.examples[0] < self.examples[-1]):
            self.examples = tuple(sorted({*self.examples, *other.examples})[:MAX_EXAMPLES])
        if other.within and len(self.within) < MAX_EXAMPLES:
            self.within = tuple({each.id: each for each in self.within + other.within}.values())
        if other.sequence_end is not None and other.last_ns >= self.last_ns:
            self.sequence_end = other.sequence_end
        is_seamless = (self.pauses[-1][1] if self.pauses else self.first_ns) <= other.first_ns
        if other.pauses or not is_seamless or other.first_ns - self.last_ns >= _SHORTEST_PAUSE_NS:
            self.pauses = _pauses_in(self, other)
        self.first_ns, self.last_ns = min(self.first_ns, other.first_ns), max(self.last_ns, other.last_ns)
        self.packets += other.packets
        self.calls += other.calls
        self.is_over &= other.is_over


def _pauses_in(*observations: Observation) -> tuple[tuple[int, int], ...]:
    spans: list[tuple[int, int]] = []
    for each in observations:
        edges = [each.first_ns, *(edge for pause in each.pauses for edge in pause), each.last_ns]
        spans += zip(edges[::2], edges[1::2])
    pauses, reached_ns = [], min(spans)[0]
    for first_ns, last_ns in sorted(spans):
        if first_ns - reached_ns >= _SHORTEST_PAUSE_NS:
            pauses.append((reached_ns, first_ns))
        reached_ns = max(reached_ns, last_ns)
    return tuple(sorted(sorted(pauses, key=lambda each: each[0] - each[1])[:_MAX_PAUSES]))
