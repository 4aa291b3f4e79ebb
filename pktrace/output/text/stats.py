"""Tables of flows, verdicts, drop causes, failed calls, paths and slow steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TextIO

from pktrace.errors import UsageError
from pktrace.findings.scope import Scope
from pktrace.model import CAPTURED, Call, Event, Family, Header, Summary, Tick, Verdict
from pktrace.output import phrases
from pktrace.output.safe import printable
from pktrace.output.text.console import Console
from pktrace.output.text.landmarks import outline
from pktrace.output.text.layout import fill
from pktrace.output.text.tally import MAX_STEPS, Tally, TopCounter
from pktrace.output.times import SECOND_NS, duration, time_of_day
from pktrace.words import counted

_PATH_WIDTH = 56
_PERCENTILES = (50, 90, 99)


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The first `numbers` columns are aligned to the right."""
    if not rows:
        return []
    from tabulate import tabulate

    alignment = ["right"] * numbers + ["left"] * (len(headings) - numbers)
    text = tabulate(rows, headings, "simple", disable_numparse=True, colalign=alignment)
    return ["", title, *(line.rstrip() for line in text.split("\n"))]


def _rest(counter: TopCounter[Any], shown: int) -> list[str]:
    lines = []
    if counter.total > shown:
        lines.append(f"and {counted(counter.total - shown, 'packet')} more")
    if not counter.exact:
        lines.append("There were too many to count each: these counts are lower bounds.")
    return lines


def _is_of_a_capture(tally: Tally) -> bool:
    """That has no drops to count, and no paths."""
    return set(tally.verdicts.counts) == {CAPTURED}


def _flows(tally: Tally, top: int) -> list[str]:
    # Flows with drops come first, or a flood of healthy traffic would hide them.
    counts, drops = tally.flows.counts, tally.dropped_flows.counts
    flows = sorted({**counts, **drops}, key=lambda flow: (-drops[flow], -counts[flow]))[:top]
    numbers = [max(counts[flow], drops[flow]) for flow in flows]
    rows = [(f"{n:,}", f"{drops[flow]:,}", phrases.flow_text(flow)) for flow, n in zip(flows, numbers)]
    if _is_of_a_capture(tally):
        table = _table("Flows", ("packets", "flow"), [row[::2] for row in rows], 1)
    else:
        table = _table("Flows", ("packets", "dropped", "flow"), rows, 2)
    return table + _rest(tally.flows, sum(numbers))


def _verdicts(tally: Tally) -> list[str]:
    rows = [
        (f"{number:,}", f"{number / tally.verdicts.total:.1%}", printable(kind))
        for kind, number in tally.verdicts.counts.most_common()
    ]
    return _table("Verdicts", ("packets", "share", "verdict"), rows, 2)


def _cause(verdict: Verdict) -> str:
    lines = [printable(verdict.cause or "-") + (f" ({printable(verdict.reason)})" if verdict.reason else "")]
    if verdict.rule:
        lines += phrases.rule_parts(verdict.rule)
    if verdict.program:
        lines.append(phrases.program_text(verdict.program))
    return "\n".join(lines)


def _drops(tally: Tally, top: int) -> list[str]:
    common = tally.drops.counts.most_common(top)
    rows = [(f"{number:,}", phrases.place_text(drop.netns), _cause(drop)) for drop, number in common]
    table = _table("Drop causes", ("packets", "netns", "cause"), rows, 1)
    return table + _rest(tally.drops, sum(number for _, number in common))


def _calls(tally: Tally, top: int) -> list[str]:
    common = tally.calls.most_common()[:top]
    rows = []
    for each in common:
        verdict = each.first.verdict
        cause = _cause(verdict) + (" (routine)" if verdict.routine else "")
        rows.append(
            (
                f"{each.count:,}",
                phrases.place_text(verdict.netns),
                f"{cause}\n{phrases.call_text(each.first)}",
            )
        )
    more = tally.calls.total - sum(each.count for each in common)
    table = _table("Failed calls", ("calls", "netns", "cause, and the first call"), rows, 1)
    return [*table, f"and {counted(more, 'call')} more"] if more else table


def _paths(tally: Tally, top: int) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()  # paths that differ only in hidden hops are one
    for (legs, kind), number in tally.paths.counts.items():
        lines = []
        for leg in outline(legs).legs:
            names = [printable(name) for name in leg.functions]
            names[0] = f"{phrases.place_text(leg.netns, leg.dev)}: {names[0]}"
            lines += fill(names, " > ", _PATH_WIDTH)
        counts[printable(kind), "\n".join(lines) or "-"] += number
    common = counts.most_common(top)
    rows = [(f"{number:,}", kind, path) for (kind, path), number in common]
    table = _table("Paths", ("packets", "verdict", "path"), rows, 1)
    return table + _rest(tally.paths, sum(number for _, number in common))


def _steps(tally: Tally, top: int) -> list[str]:
    slowest = sorted(tally.steps.items(), key=lambda item: -item[1].percentile(99))[:top]
    rows = []
    for step, times in slowest:
        spans = [duration(span, fine=True) for span in (*map(times.percentile, _PERCENTILES), times.largest)]
        name = f"{phrases.place_text(step.netns)}: {printable(step.function)}"
        rows.append((f"{times.count:,}", *spans, f"{name}\n> {printable(step.next_function)}"))
    headings = ("count", *(f"p{percent}" for percent in _PERCENTILES), "max", "step")
    cut = [] if tally.steps_exact else [f"Only the first {MAX_STEPS:,} different steps were timed."]
    return _table("Slowest steps", headings, rows, 5) + cut


class StatsOutput:
    """Writes the tables at the end, and with `interval` (seconds) also for each period, on a Tick.

    `status_stream` gets the header, notices and summary; pass None if another output says those.
    """

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO | None,
        *,
        interval: float | None = None,
        top: int = 10,
        scope: Scope | None = None,
    ) -> None:
        if interval is not None and not 0.001 <= interval <= 1e9:
            raise UsageError(f"An interval of {interval} seconds cannot be kept. Try --interval 10.")
        self._console = Console(stream, status_stream)
        self._top, self._scope = top, scope
        self._interval_ns = round(interval * SECOND_NS) if interval else 0
        self._whole = Tally()
        self._period = Tally()
        self._period_start_ns: int | None = None
        self._due_ns = 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            for packet in () if event.waiting else event.packets:
                self._whole.add(packet)
                if self._interval_ns:
                    self._period.add(packet)
            return
        if isinstance(event, Call):
            self._whole.calls.add(event)
            self._period.calls.add(event)
        elif isinstance(event, Summary):
            self._write(f"All {self._scope.words}" if self._scope else "Whole trace", self._whole)
        elif isinstance(event, (Header, Tick)) and self._interval_ns:
            self._advance(event.time_ns)
        self._console.handle(event)

    def _advance(self, now_ns: int) -> None:
        if self._period_start_ns is None:
            self._period_start_ns, self._due_ns = now_ns, now_ns + self._interval_ns
        elif now_ns >= self._due_ns:
            self._write_period(self._period_start_ns, now_ns)
            self._period = Tally()
            self._period_start_ns = now_ns
            # Late ticks must not make the periods drift.
            self._due_ns = now_ns + self._interval_ns - (now_ns - self._due_ns) % self._interval_ns

    def _write_period(self, first_ns: int, last_ns: int) -> None:
        """Outside the scope, "0 packets" would not be true."""
        if scope := self._scope:
            self._period.settle()
            if not (self._period.verdicts.total or scope.overlaps(first_ns, last_ns)):
                return
            first_ns, last_ns = (
                min(max(each, scope.since_ns), scope.until_ns) for each in (first_ns, last_ns)
            )
        self._write(f"{time_of_day(first_ns)} to {time_of_day(last_ns)}", self._period)
        self._console.write("\n")

    def _write(self, title: str, tally: Tally) -> None:
        tally.settle()
        lines = [f"== {title}: {counted(tally.verdicts.total, 'packet')} =="]
        lines += _flows(tally, self._top)
        if not _is_of_a_capture(tally):
            lines += _verdicts(tally) + _drops(tally, self._top)
            lines += _calls(tally, self._top) + _paths(tally, self._top) + _steps(tally, self._top)
        self._console.write("\n".join(lines) + "\n")
