"""The loop of `pktrace watch`: reads the kernel's tallies, decides what to trace, and yields what is new."""

from __future__ import annotations

import contextlib
import math
import os
import select
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Union

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.collect.request import Request
from pktrace.findings.declarations import Remark
from pktrace.findings.engine import findings_in
from pktrace.model import Header, Notice, spoken
from pktrace.subsystems.core._pathless import Nature, may_count_on_a_device, nature_of
from pktrace.watch import short_trace as look
from pktrace.watch.counter import DropCounter
from pktrace.watch.devices import Devices
from pktrace.watch.kinds import Kind, signature
from pktrace.watch.reports import NOT_AGAIN, NOT_TRACED, News, Report, reports
from pktrace.watch.samples import Samples
from pktrace.watch.totals import Totals

BURST_SECONDS = 30.0  # of tracing, before the budget applies
DOUBTS_PART = 0.2  # of the budget, for drops that may well be harmless
GATHER_SECONDS = 0.2  # the least between two rounds, so that kinds that come together share a trace
POLL_SECONDS = 5.0  # between readings of the tallies, while there are any
REST_SECONDS = 10.0
FORGET_SECONDS = 600.0  # a kind that has been idle for so long is new again
FOLD_SECONDS = 60.0  # the time within which many new ports or addresses become one kind
_CROWDED = abi.MAX_KINDS * 3 // 4
_FOR_MANY = (1, 2, 5)  # of skb.pkt_type: broadcast, multicast, and the sender's own copy of either

Event = Union[Header, Notice, Report]


class Watcher:
    """Entering one attaches. `share` is the part of the time that it may trace. `stop` is safe anywhere."""

    def __init__(self, request: Request, totals: Totals, *, share: float, revisit: float) -> None:
        self._request, self._totals, self._share, self._revisit = request, totals, share, revisit
        self._budget = Budget(share, BURST_SECONDS)
        self._doubts_budget = Budget(share * DOUBTS_PART, BURST_SECONDS * DOUBTS_PART)
        self._kinds: dict[bytes, Kind] = {}
        self._unsampled: dict[bytes, float] = {}  # since when; most only count the kinds below them
        self._look: look.ShortTrace | None = None
        self._last_error = ""
        self._has_complained = self._is_stopped = False
        self._overflow = 0
        self._bell: int | None = None

    def __enter__(self) -> Watcher:
        with contextlib.ExitStack() as stack:
            self._rung, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            stack.callback(os.close, self._rung)
            stack.callback(os.close, bell)
            self._counter = DropCounter(self._request, stack)
            self._samples = Samples(self._counter.start)
            # A filter cannot be applied to a device's counters.
            self._devices = None if self._request.filter else Devices(self._counter.start.host)
            self._bell, self._stack = bell, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._look:
            self._look.cancel()
        self._bell = None
        self._stack.close()

    def _ring_bell(self) -> None:
        if (bell := self._bell) is not None:
            with contextlib.suppress(OSError):
                os.write(bell, b"\0")

    def stop(self) -> None:
        self._is_stopped = True
        self._ring_bell()

    def events(self) -> Iterator[Event]:
        yield self._samples.header
        yield from map(Notice, self._counter.notices)
        poller = select.poll()
        poller.register(self._counter.ring.descriptor, select.POLLIN)
        poller.register(self._rung, select.POLLIN)
        while not self._is_stopped:
            yield from self._round(is_last=False)
            time.sleep(GATHER_SECONDS)
            rest = self._devices.due_at - time.monotonic() if self._devices else REST_SECONDS
            poller.poll(math.ceil(1000 * max(min(rest, POLL_SECONDS) if self._kinds else rest, 0)))
            with contextlib.suppress(BlockingIOError):
                os.read(self._rung, 4096)
            if not self._counter.ring.is_empty():
                self._samples.add(self._counter.events())  # at once, while their namespaces still have names
                time.sleep(GATHER_SECONDS)
        if self._look:
            self._look.cancel()
        yield from self._round(is_last=True)

    def _round(self, *, is_last: bool) -> Iterator[Event]:
        now, devices = time.monotonic(), self._devices
        reads_devices = devices is not None and (is_last or now >= devices.due_at)
        if devices and reads_devices:
            devices.read()
        self._read_tallies(now)
        if self._look and self._look.is_over:
            finished, self._look = self._look, None
            yield from self._conclude(finished, now)
        if not self._look and not is_last:
            self._start_look(now)
        if not self._look or self._excess() > 0:  # a kind must be told before it can make room
            yield from self._tell_untraced(now, is_last)
        self._count(now, is_last)
        self._forget(now)
        for rise in devices.unexplained(now) if devices and reads_devices else ():
            self._totals.device_drops.add((rise.counter, rise.netns, rise.dev), rise.packets, now)
            if rise.observation:
                header = replace(self._samples.header, way_in=rise.way_in)
                [(finding, _)] = findings_in([rise.observation], header, self._next_id)
                self._totals.findings[finding.cause] += 1
                yield Report(finding, rise.dev)

    @property
    def _next_id(self) -> int:
        return sum(self._totals.findings.values()) + 1

    def _read_tallies(self, now: float) -> None:
        self._samples.learn(self._counter.refresh())
        self._samples.add(self._counter.events())
        tallies = self._counter.tallies()
        on_devices = self._counter.overflow() - self._overflow
        self._overflow += on_devices
        self._totals.unclassified += on_devices
        for key, tally in tallies.items():
            if key not in self._kinds and tally.sample in self._samples:
                self._unsampled.pop(key, None)
                self._kinds[key] = self._new_kind(abi.DROP_KIND.read(key), tally.sample, now)
            if (kind := self._kinds.get(key)) is None:
                on_devices += tally.drops
                if now - self._unsampled.setdefault(key, now) >= FOLD_SECONDS:
                    self._totals.unclassified += tally.drops
                    self._counter.forget(key)
                    del self._unsampled[key]
            elif tally.drops > kind.drops:
                on_devices += (tally.drops - kind.drops) * may_count_on_a_device(kind.sample.verdict)
                kind.drops, kind.active_at = tally.drops, now
        if self._devices:
            self._devices.note_drops(on_devices)

    def _new_kind(self, key: abi.DropKind, number: int, now: float) -> Kind:
        sample = self._samples.judge(number)
        nature = nature_of(
            sample.verdict,
            sample.last_headers,
            is_broadcast=key.pkt_type in _FOR_MANY,
            is_asked_for=self._request.filter is not None,
        )
        if sample.verdict.kind != "dropped" and self._samples.is_from_a_card(number):
            self._counter.pass_over(key.location)
        if nature is Nature.LOSS:
            sample = self._samples.judge(number, asking=True)
        self._samples.discard(number)
        return Kind(key, sample, nature, now)

    def _start_look(self, now: float) -> None:
        natures = {kind.nature for kind in self._kinds.values() if kind.is_due(now)}
        budgets = [self._budget] if Nature.LOSS in natures else [self._budget, self._doubts_budget]
        if natures and self._share and all(budget.allows() for budget in budgets):
            due = [kind for kind in self._kinds.values() if kind.is_due(now, early=True)]
            # Those that are yet to be explained come first, and of them those that are likeliest to recur.
            due.sort(key=lambda kind: (kind.nature is not Nature.LOSS, kind.was_caught, -kind.drops))
            self._look = look.ShortTrace(due[: look.MAX_KINDS], self._request, budgets, self._ring_bell)

    def _conclude(self, finished: look.ShortTrace, now: float) -> Iterator[Event]:
        totals = self._totals
        news: list[News] = []
        totals.traces += 1
        totals.trace_seconds += finished.seconds
        totals.failed_traces += bool(finished.error)
        if finished.error and str(finished.error) != self._last_error and not self._is_stopped:
            self._last_error = str(finished.error)
            yield Notice(f"A trace failed, so drops are reported without their path. {finished.error}")
        was_whole = not (finished.error or finished.was_flooded or self._is_stopped)
        was_crowded_out = finished.was_flooded and any(each.counts for each in finished.catches.values())
        for kind, catch in finished.catches.items():
            if was_crowded_out and not catch.counts:
                continue
            seen, known = sum(catch.counts.values()), len(news)
            for its_signature, packet in catch.examples.items():
                if kind.is_news(its_signature):
                    # Drops from before an earlier trace may have had another cause.
                    drops = seen if kind.was_caught else max(kind.drops, seen)
                    news.append(News(kind, packet, drops * catch.counts[its_signature] / seen))
            kind.looked(catch, now, self._revisit, had_news=len(news) > known)
            if kind.is_untold:
                news.append(self._from_sample(kind, NOT_AGAIN if was_whole else NOT_TRACED))
        yield from self._reports(news)

    def _from_sample(self, kind: Kind, remark: Remark) -> News:
        kind.use_sample_cause()
        kind.is_news(signature(kind.sample))
        return News(kind, kind.sample, kind.drops, remark)

    def _tell_untraced(self, now: float, is_last: bool) -> Iterator[Event]:
        traced = self._look.catches if self._look else {}
        untold = [kind for kind in self._kinds.values() if kind.is_untold and kind not in traced]
        if untold and (is_last or now - min(kind.born_at for kind in untold) >= POLL_SECONDS / 2):
            if self._share and not is_last and not self._has_complained:
                self._has_complained = True
                yield Notice(
                    "New kinds of drop come faster than the budget for tracing allows, so some are reported "
                    "without their path. Narrow the filter, or raise --budget."
                )
            yield from self._reports([self._from_sample(kind, NOT_TRACED) for kind in untold])

    def _reports(self, news: Sequence[News]) -> Iterator[Report]:
        for report in reports(news, self._samples.header, self._next_id):
            self._totals.findings[report.finding.cause] += 1
            yield report

    def _count(self, now: float, is_last: bool) -> None:
        """A kind's drops wait until its cause is known, because a counter cannot be corrected."""
        for kind in self._kinds.values():
            is_settled = kind.shares is not None or is_last
            if not is_settled and kind.nature is Nature.DOUBTFUL:
                is_settled = not (self._look and kind in self._look.catches)
            if is_settled and (drops := kind.drops - kind.counted):
                kind.counted, verdict, shares = kind.drops, kind.sample.verdict, kind.shares or {}
                for cause, share in shares.items():
                    labels = (cause, spoken(verdict.netns) or "", verdict.dev or "")
                    self._totals.drops.add(labels, drops * share, now)
                self._totals.harmless += drops * max(1 - sum(shares.values()), 0)

    def _excess(self) -> int:
        return len(self._kinds) + len(self._unsampled) - _CROWDED

    def _forget(self, now: float) -> None:
        """Idle kinds, and where the kernel's table is crowded, those that are idle longest."""
        excess = self._excess()
        traced = self._look.catches if self._look else {}
        for key, kind in sorted(self._kinds.items(), key=lambda item: item[1].active_at):
            is_idle = now - kind.active_at >= (FOLD_SECONDS if kind.key.breadth else FORGET_SECONDS)
            if (is_idle or excess > 0) and kind.counted == kind.drops and kind not in traced:
                self._counter.forget(key)
                del self._kinds[key]
                excess -= 1
        self._totals.kinds = len(self._kinds)
