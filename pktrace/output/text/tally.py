"""The counts behind --stats, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from operator import sub
from typing import Generic, NamedTuple, TypeVar

from pktrace.model import Flow, Leg, Packet, Verdict
from pktrace.output.calls import CallCounter
from pktrace.output.phrases import outcome_text

MAX_KEYS = 4096
MAX_STEPS = 2048
_MAX_CALLS = 256
_BATCH = 1024
_SIGNIFICANT_BITS = 5  # the middle of a bucket is within 1/32 of every value in it

_Key = TypeVar("_Key", bound=Hashable)


class TopCounter(Generic[_Key]):
    """Counts by key. When it is full it forgets the rarer half; then the counts are lower bounds."""

    def __init__(self) -> None:
        self.counts: Counter[_Key] = Counter()
        self.total = 0
        self.exact = True

    def add(self, key: _Key, number: int = 1) -> None:
        if len(self.counts) >= MAX_KEYS and key not in self.counts:
            self.counts = Counter(dict(self.counts.most_common(MAX_KEYS // 2)))
            self.exact = False
        self.counts[key] += number
        self.total += number


class Histogram:
    def __init__(self) -> None:
        self.count = 0
        self.largest = 0
        self._buckets: Counter[int] = Counter()

    def add(self, values: Sequence[int]) -> None:
        self.count += len(values)
        self.largest = max(self.largest, *values)
        for value, number in Counter(values).items():
            shift = value.bit_length() - _SIGNIFICANT_BITS
            self._buckets[(value >> shift << shift) + (1 << shift - 1) if shift > 0 else value] += number

    def percentile(self, percent: int) -> int:
        """The smallest value that `percent` of all values do not exceed."""
        missing = self.count * percent / 100
        for value in sorted(self._buckets):
            missing -= self._buckets[value]
            if missing <= 0:
                return min(value, self.largest)
        return self.largest


class Step(NamedTuple):
    """From one hop to the next. `netns` is that of the first."""

    netns: str | None
    function: str
    next_function: str


class _Alike(NamedTuple):
    """Packets with one path and one verdict, not yet counted."""

    legs: tuple[Leg, ...]
    verdict: Verdict
    offsets: list[Sequence[int]]  # of the complete ones
    ids: list[int]


class Tally:
    """Call `settle` before reading the counts."""

    def __init__(self) -> None:
        self.flows: TopCounter[Flow | None] = TopCounter()
        self.dropped_flows: TopCounter[Flow | None] = TopCounter()
        self.verdicts: TopCounter[str] = TopCounter()
        self.drops: TopCounter[Verdict] = TopCounter()
        self.paths: TopCounter[tuple[tuple[Leg, ...], str]] = TopCounter()
        self.steps: dict[Step, Histogram] = {}
        self.steps_exact = True
        self.calls = CallCounter(_MAX_CALLS)
        self._batch: dict[tuple[int, int], _Alike] = {}
        self._batched = 0

    def add(self, packet: Packet) -> None:
        self.flows.add(packet.flow)
        if packet.verdict.kind == "dropped" and not packet.verdict.is_expected:
            self.dropped_flows.add(packet.flow)
        key = (id(packet.legs), id(packet.verdict))
        alike = self._batch.get(key)
        if alike is None:
            alike = self._batch[key] = _Alike(packet.legs, packet.verdict, [], [])
        alike.ids.append(packet.id)
        if packet.complete:  # a gap in the hops would look like a slow step
            alike.offsets.append(packet.offsets_ns)
        self._batched += 1
        if self._batched >= _BATCH:
            self.settle()

    def settle(self) -> None:
        for legs, verdict, offsets, ids in self._batch.values():
            self.verdicts.add(outcome_text(verdict), len(ids))
            self.paths.add((legs, outcome_text(verdict)), len(ids))
            if verdict.kind == "dropped" and not verdict.is_expected:
                cause = Verdict("dropped", verdict.netns, None, verdict.reason, verdict.cause)
                self.drops.add(cause._replace(rule=verdict.rule, program=verdict.program), len(ids))
            self._time(legs, offsets)
        self._batch.clear()
        self._batched = 0

    def _time(self, legs: tuple[Leg, ...], offsets: list[Sequence[int]]) -> None:
        hops = [(leg.netns, function) for leg in legs for function in leg.functions]
        columns = list(zip(*offsets))
        for (netns, function), (_, following), starts, ends in zip(hops, hops[1:], columns, columns[1:]):
            step = Step(netns, function, following)
            if step not in self.steps:
                if len(self.steps) >= MAX_STEPS:
                    self.steps_exact = False
                    continue
                self.steps[step] = Histogram()
            self.steps[step].add(list(map(sub, ends, starts)))
