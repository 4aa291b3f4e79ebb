"""The counts that the metrics and the summary show, in a bounded number of series."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

MAX_SERIES = 500  # of each counter, beside one for each cause that takes in the rest
IDLE_SECONDS = 3600.0  # after which a series may have to make room
OTHER = "(other)"
Labels = tuple[str, str, str]  # a cause or a counter, a namespace and a device


class Series:
    def __init__(self) -> None:
        self.values: dict[Labels, float] = {}
        self.by_cause: dict[str, float] = {}  # with those of the series that are gone
        self._raised_at: dict[Labels, float] = {}  # the longest idle first

    def add(self, labels: Labels, amount: float, now: float) -> None:
        self.by_cause[labels[0]] = self.by_cause.get(labels[0], 0) + amount
        if self._raised_at.pop(labels, None) is not None or self._make_room(now):
            self._raised_at[labels] = now
        else:
            labels = (labels[0], OTHER, OTHER)
        self.values[labels] = self.values.get(labels, 0) + amount

    def _make_room(self, now: float) -> bool:
        if len(self._raised_at) >= MAX_SERIES:
            oldest = next(iter(self._raised_at))
            if now - self._raised_at[oldest] < IDLE_SECONDS:
                return False
            del self._raised_at[oldest], self.values[oldest]
        return True


@dataclass
class Totals:
    drops: Series = field(default_factory=Series)
    device_drops: Series = field(default_factory=Series)
    harmless: float = 0  # routine drops, and packets that had done their job
    unclassified: int = 0  # the kernel's table had no room for their kind
    failures: Series = field(default_factory=Series)  # of connections; they have no device
    harmless_failures: int = 0
    unclassified_failures: int = 0
    kinds: int = 0  # now
    findings: Counter[str] = field(default_factory=Counter)  # by cause
    traces: int = 0
    failed_traces: int = 0
    trace_seconds: float = 0
