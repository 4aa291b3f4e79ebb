"""The loop of `pktrace watch`: reads the kernel's tallies, decides what to trace, and yields what is new."""

from __future__ import annotations

import contextlib
import math
import os
import select
import time
from collections.abc import Collection, Iterator
from typing import Union

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.collect.request import Request
from pktrace.config.changes.history import History
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.incident import Incident
from pktrace.model import Header, Notice
from pktrace.stream.records import Names
from pktrace.subsystems.core._pathless import Nature
from pktrace.watch import short_trace as look
from pktrace.watch.census import Census
from pktrace.watch.counter import DropCounter
from pktrace.watch.devices import Devices, Rise
from pktrace.watch.excerpts import Excerpts
from pktrace.watch.failures import Failures
from pktrace.watch.keeping import Keeper
from pktrace.watch.kinds import Kind, TraceResult
from pktrace.watch.ledger import Ledger, Report, Sighting
from pktrace.watch.samples import Samples
from pktrace.watch.teller import NOISE_PART, Teller
from pktrace.watch.totals import Totals

BURST_SECONDS = 30.0  # of tracing, before the budget applies
GATHER_SECONDS = 0.2  # the least between two rounds, so that kinds that come together share a trace
POLL_SECONDS = 5.0  # between readings of the tallies, while there are any
REST_SECONDS = 10.0
LEAST_QUIET_SECONDS = 10.0  # before a finding has ended
_NOT_AGAIN = Sentence("It did not recur while it was traced, so its path is not known.")()
_NOT_TRACED = Sentence("It was not traced, so its path is not known.")()

Event = Union[Header, Notice, Report]


class Watcher:
    """Entering one attaches. `share` is the part of the time that it may trace. `stop` is safe anywhere."""

    def __init__(
        self, request: Request, totals: Totals, *, share: float, revisit: float, keeper: Keeper | None = None
    ) -> None:
        self._request, self._totals, self._share, self._revisit = request, totals, share, revisit
        self._keeper, self._ledger = keeper, Ledger(int(max(revisit, LEAST_QUIET_SECONDS) * 1e9))
        self._budget = Budget(share, BURST_SECONDS)
        # For scans, and for drops that may well be harmless.
        self._noise_budget = Budget(share * NOISE_PART, BURST_SECONDS * NOISE_PART)
        self._look: look.ShortTrace | None = None
        self._last_error = ""
        self._has_complained = self._is_stopped = False
        self._bell: int | None = None

    def __enter__(self) -> Watcher:
        with contextlib.ExitStack() as stack:
            self._rung, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            stack.callback(os.close, self._rung)
            stack.callback(os.close, bell)
            self._counter = DropCounter(self._request, stack)
            self._history = stack.enter_context(History())
            self._samples = Samples(self._counter.start, self._history)
            self._teller = Teller(self._samples, self._ledger, self._totals.findings, self._keeper)
            self._kinds = Census(
                self._counter,
                self._samples,
                self._teller,
                self._ledger,
                self._totals,
                has_filter=self._request.filter is not None,
            )
            self._failures = Failures(
                self._counter.hooks,
                self._samples,
                self._kinds,
                self._teller,
                self._ledger,
                self._totals,
                has_filter=self._request.filter is not None,
            )
            # A filter cannot be applied to a device's counters.
            self._devices = None if self._request.filter else Devices(self._counter.start.host)
            self._history.wait()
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
        poller.register(self._failures.descriptor, select.POLLIN)
        poller.register(self._rung, select.POLLIN)
        while not self._is_stopped:
            yield from self._round(is_last=False)
            rest = self._devices.due_at - time.monotonic() if self._devices else REST_SECONDS
            rest = min(rest, self._failures.due_at - time.monotonic())
            poller.poll(math.ceil(1000 * max(min(rest, POLL_SECONDS) if self._kinds else rest, 0)))
            with contextlib.suppress(BlockingIOError):
                os.read(self._rung, 4096)
            if not (self._counter.ring.is_empty() and self._counter.hooks.ring.is_empty()):
                self._read(time.monotonic())  # at once, while the configuration still stands
                time.sleep(GATHER_SECONDS)
        if self._look:
            self._look.cancel()
        yield from self._round(is_last=True)

    def _round(self, *, is_last: bool) -> Iterator[Event]:
        now, devices = time.monotonic(), self._devices
        reads_devices = devices is not None and (is_last or now >= devices.due_at)
        if devices and reads_devices:
            devices.read()
        self._read(now)
        fresh = self._failures.take(now)  # first, because they may excuse a drop
        yield from map(Notice, self._history.take_notices())
        if self._look and self._look.is_over:
            finished, self._look = self._look, None
            yield from self._conclude(finished, now)
        if not self._look and not is_last:
            self._start_look(now)
        if not self._look or self._kinds.excess > 0:  # a kind must be told before it can make room
            yield from self._tell_untraced(now, is_last)
        yield from self._failures.round(fresh, now, is_last=is_last)
        if is_last:  # those that a failure has just blamed
            yield from self._tell_untraced(now, is_last)
        yield from self._ledger.review(time.time_ns())
        self._kinds.count(now, self._traced, is_last)
        self._kinds.forget(now, self._traced)
        for rise in devices.unexplained(now) if devices and reads_devices else ():
            yield from self._tell_of(rise, now)

    def _read(self, now: float) -> None:
        self._failures.fetch()
        on_devices = self._kinds.read(now)
        if self._devices:
            self._devices.note_drops(on_devices)

    @property
    def _traced(self) -> Collection[Kind]:
        return self._look.catches if self._look else ()

    def _tell_of(self, rise: Rise, now: float) -> Iterator[Event]:
        self._totals.device_drops.add((rise.counter, rise.netns, rise.dev), rise.packets, now)
        if found := rise.observation:
            if found.netns and rise.way_in is not None:
                self._samples.learn(Names(ways_in={found.netns: rise.way_in}))
            yield from self._teller.tell([Sighting(Incident(found), is_real=True)])

    def _start_look(self, now: float) -> None:
        """Noise is not traced with a fault, which it could crowd out."""
        due = [kind for kind in self._kinds if kind.is_due(now)]
        is_for_a_fault = any(kind.nature is Nature.LOSS and not kind.is_noise for kind in due)
        budgets = [self._budget] if is_for_a_fault else [self._budget, self._noise_budget]
        if due and self._share and all(budget.allows() for budget in budgets):
            due = [
                k for k in self._kinds if k.is_due(now, early=True) and not (is_for_a_fault and k.is_noise)
            ]
            # Those that are yet to be explained come first, and of them those that are likeliest to recur.
            due.sort(key=lambda k: (k.nature is not Nature.LOSS, k.was_caught, not k.is_real, -k.count))
            excerpts = Excerpts() if self._keeper else None
            self._look = look.ShortTrace(
                due[: look.MAX_KINDS], self._request, budgets, self._ring_bell, excerpts
            )

    def _conclude(self, finished: look.ShortTrace, now: float) -> Iterator[Event]:
        totals = self._totals
        sightings: list[Sighting] = []
        totals.traces += 1
        totals.trace_seconds += finished.seconds
        totals.failed_traces += bool(finished.error)
        if finished.error and str(finished.error) != self._last_error and not self._is_stopped:
            self._last_error = str(finished.error)
            yield Notice(f"A trace failed, so drops are reported without their path. {finished.error}")
        was_whole = not (finished.error or finished.was_flooded or self._is_stopped)
        was_crowded_out = finished.was_flooded and any(each.counts for each in finished.catches.values())
        for kind, catch in finished.catches.items():
            if kind.nature is Nature.TOLERATED or (was_crowded_out and not catch.counts):
                continue
            sightings += self._from_trace(kind, catch, finished.excerpts)
            kind.looked(catch, now, self._revisit)
            if kind.is_untold:
                sightings += self._from_sample(kind, _NOT_AGAIN if was_whole else _NOT_TRACED)
        yield from self._tell(sightings)

    def _from_trace(self, kind: Kind, catch: TraceResult, excerpts: Excerpts | None) -> Iterator[Sighting]:
        seen = sum(catch.counts.values())
        for signature, lineage in catch.examples.items():
            incident, share = kind.incident(lineage), catch.counts[signature] / seen
            # Drops from before an earlier trace or report may have had another cause.
            is_first = kind.shares is None
            incident.root.packets = round(share * (max(kind.recent_drops, seen) if is_first else seen))
            incident.root.first_ns = kind.since_ns if is_first else incident.root.first_ns
            sighting = _sighting(kind, incident)._replace(is_traced=True, share=share)
            known = self._ledger.find(sighting)
            if not known or not known.report.traced:
                self._teller.examine(incident, is_noise=kind.is_noise)
                sighting = sighting._replace(records=excerpts.of([lineage[-1].id]) if excerpts else ())
            yield sighting

    def _from_sample(self, kind: Kind, remark: Remark) -> Iterator[Sighting]:
        assert kind.examined
        incident, records = kind.examined
        root = incident.root
        root.packets, root.last_ns, root.remarks = (
            max(kind.recent_drops, 1),
            kind.last_ns,
            (*root.remarks, remark),
        )
        kind.use_cause(root.kind.cause)
        yield _sighting(kind, incident)._replace(records=records)

    def _tell_untraced(self, now: float, is_last: bool) -> Iterator[Event]:
        untold = [kind for kind in self._kinds if kind.is_untold and kind not in self._traced]
        if untold and (is_last or now - min(kind.born_at for kind in untold) >= POLL_SECONDS / 2):
            is_starved = self._share and not is_last and any(k.is_due(now) and not k.is_noise for k in untold)
            if is_starved and not self._has_complained:
                self._has_complained = True
                yield Notice(
                    "New types of drop come faster than the budget for tracing allows, so some are reported "
                    "without their path. Narrow the filter, or raise --budget."
                )
            yield from self._tell([each for kind in untold for each in self._from_sample(kind, _NOT_TRACED)])

    def _tell(self, sightings: list[Sighting]) -> Iterator[Event]:
        """Where a scan of an address has the same cause, it stands for its single ports."""
        scans = {
            (each.source.key, each.incident.key): each.incident.root.subjects
            for each in sightings
            if isinstance(each.source, Kind) and each.source.key.breadth == abi.BREADTH_ADDRESS
        }
        for each in sightings:
            if isinstance(each.source, Kind) and not each.is_real:
                root = each.incident.root
                root.subjects = scans.get((each.source.wider()[0], each.incident.key), root.subjects)
        yield from self._teller.tell(sightings)


def _sighting(kind: Kind, incident: Incident) -> Sighting:
    return Sighting(incident, kind, is_real=kind.is_real, is_wide=bool(kind.key.breadth))
