"""When it happened: the trace's period, its packets over time, and each finding's marks, for the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pktrace.findings.scope import FOREVER, Scope
from pktrace.model import Finding
from pktrace.output.times import SECOND_NS, date_of, iso_time, period_text

_MAX_COLUMNS = 240
_MAX_LABELS = 8
_DAY_NS = 86_400 * SECOND_NS
_STEPS_NS = (
    *(digit * 10**power for power in range(6, 10) for digit in (1, 2, 5)),
    *(count * unit * SECOND_NS for unit in (1, 60) for count in (1, 2, 5, 10, 15, 30)),
    *(hours * 3600 * SECOND_NS for hours in (1, 2, 3, 6, 12)),
)


class Timeline:
    """In bounded memory: its columns double in width as the trace goes on."""

    def __init__(self, scope: Scope | None = None) -> None:
        self._scope = scope or Scope("")
        self._first_ns, self._last_ns = FOREVER, -FOREVER
        self._width_ns = 100_000
        self._packets: Counter[int] = Counter()
        self._drops: Counter[int] = Counter()

    def reach(self, time_ns: int) -> None:
        """The trace was on at that time."""
        self._stretch(min(max(time_ns, self._scope.since_ns), self._scope.until_ns))

    def count(self, time_ns: int, *, is_drop: bool) -> None:
        self._stretch(time_ns)
        self._packets[time_ns // self._width_ns] += 1
        if is_drop:
            self._drops[time_ns // self._width_ns] += 1

    @property
    def has_several_days(self) -> bool:
        return self._first_ns // _DAY_NS < self._last_ns // _DAY_NS

    def data(self, findings: Sequence[Finding]) -> dict[str, object]:
        """Places are in percent of the width."""
        is_empty = self._first_ns > self._last_ns
        period = "" if is_empty else period_text(self._first_ns, self._last_ns)
        for finding in findings:  # a cause may lie before the part that is shown
            self._stretch(finding.time_ns)
            self._stretch(finding.last_time_ns)
        width_ns = self._width_ns
        columns = [
            [*self._extent(number * width_ns, (number + 1) * width_ns), count, self._drops[number]]
            for number, count in sorted(self._packets.items())
        ]
        return {
            "period": period,
            "labels": [] if is_empty else self._labels(),
            "columns": columns,
            "marks": list(map(self._marks, findings)),
        }

    def _stretch(self, time_ns: int) -> None:
        if self._first_ns <= time_ns <= self._last_ns:
            return
        self._first_ns, self._last_ns = min(self._first_ns, time_ns), max(self._last_ns, time_ns)
        while self._last_ns - self._first_ns > _MAX_COLUMNS * self._width_ns:
            self._width_ns *= 2
            self._packets, self._drops = _halved(self._packets), _halved(self._drops)

    def _place(self, time_ns: int) -> float:
        share = (time_ns - self._first_ns) / max(self._last_ns - self._first_ns, 1)
        return round(100 * min(max(share, 0), 1), 3)

    def _extent(self, first_ns: int, last_ns: int) -> tuple[float, float]:
        return self._place(first_ns), self._place(last_ns)

    def _marks(self, finding: Finding) -> list[tuple[float, float, str]]:
        edges = [finding.time_ns, *(edge for pause in finding.pauses for edge in pause), finding.last_time_ns]
        return [(*self._extent(*span), period_text(*span)) for span in zip(edges[::2], edges[1::2])]

    def _labels(self) -> list[tuple[float, str, str]]:
        """At round times. The first has its date, and so has the first of each day."""
        least_ns = (self._last_ns - self._first_ns) / _MAX_LABELS
        step_ns = min((each for each in _STEPS_NS if each >= least_ns), default=0)
        step_ns = step_ns or _DAY_NS * (int(least_ns // _DAY_NS) + 1)
        digits = 23 if step_ns < SECOND_NS // 10 else 21 if step_ns < SECOND_NS else 19
        digits = 16 if step_ns >= 60 * SECOND_NS else digits
        labels, day = [], ""
        for time_ns in range(-(-self._first_ns // step_ns) * step_ns, self._last_ns + 1, step_ns):
            before, day = day, date_of(time_ns)
            labels.append((self._place(time_ns), iso_time(time_ns)[11:digits], day if day != before else ""))
        return labels


def _halved(counts: Counter[int]) -> Counter[int]:
    halved: Counter[int] = Counter()
    for number, count in counts.items():
        halved[number // 2] += count
    return halved
