"""The measurements of speed and size. They run in a guest where a nanosecond of CPU time is one instruction.

Starting a tracer takes long under emulation, so each start serves as many measures as it can.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Callable

from bench import tracers
from bench.cgroup import wait_until
from bench.errors import Failure
from bench.results import Result, Store
from bench.scaling import packets_in
from bench.tracers import PWRU, Run
from bench.traffic import FOLLOWED_PACKETS, SCAPY_FILTER, Traffic, open_traffic
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.kernel.host import RETURN_ZERO

MEASURES = (
    *("unmatched", "followed", "tcp", "matched", "drops", "write", "scapy", "floor"),
    *("start", "idle", "burst", "memory", "functions"),
)
NO_TRACER = "none"
# Packets or writes in a round. pwru's queue holds 10,000 hops, which is about 150 matching packets.
ROUND_SIZES = {"unmatched": 300, "followed": 300, "tcp": 20, "matched": 100}
ROUNDS = 5
BURST_PACKETS = 5000
SETTLE_SECONDS = 1.0  # fprobe grows its table in a worker, which real-time traffic would starve
# The guest skips idle time, but has to emulate all of pwru's polling.
IDLE_SECONDS, PWRU_IDLE_SECONDS = 10.0, 0.2

Figures = Iterator[tuple[str, float]]


def _sender_cost(traffic: Traffic, workload: str, after_round: Callable[[], None] = lambda: None) -> float:
    """For one packet or write. The median leaves out the round that warms the kernel's caches."""
    costs = []
    for _ in range(ROUNDS):
        costs.append(traffic.send(workload, ROUND_SIZES[workload]) / ROUND_SIZES[workload])
        after_round()
    return median(costs)


class Bench:
    """Measures one tracer. A figure for traffic is an overhead: the cost above `baseline`."""

    def __init__(
        self, tracer: str, measures: Collection[str], traffic: Traffic, baseline: dict[str, float]
    ) -> None:
        self._tracer = tracer
        self._traffic = traffic
        self._baseline = baseline
        self._measures = set(measures)
        if "memory" in measures:  # the peak is that of all the work
            self._measures |= {"start", "matched", "burst"}
        if tracer == PWRU and self._measures & {"drops", "write"}:  # it has one way of printing
            self._measures.add("matched")
        if "scapy" in measures:
            self._measures.add("unmatched")

    def runs(self) -> list[Callable[[], Figures]]:
        """Each is one start of the tracer, and is there if a wanted measure needs it."""
        main = set(MEASURES) - {"drops", "write", "scapy", "floor"}
        if self._tracer == PWRU:
            plan = [(self._main, main - {"functions"}), (self._pwru_with_modules, {"functions"})]
        elif self._tracer == "kprobe":  # a start takes minutes
            plan = [(self._main, main)]
        else:
            plan = [
                (self._first_start, {"start", "scapy"}),
                (self._main, main),
                (self._without_cache, {"start"}),
                (self._drops_only, {"drops"}),
                (self._recording, {"write"}),
                (self._scapy_filter, {"scapy"}),
                (self._empty_programs, {"floor"}),
            ]
        return [run for run, needed_by in plan if needed_by & self._measures]

    def _first_start(self) -> Figures:
        """Fills the page cache and pktrace's own."""
        with tracers.start(self._tracer, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as run:
            run.wait_until_ready()
            yield "scapy_layers", run.status().count(" scapy.layers.")
            run.stop()

    def _main(self) -> Figures:
        """Default options, text to a file."""
        with tracers.start(self._tracer) as run:
            start = run.wait_until_ready()
            yield from self._under_traffic(run)
            if "memory" in self._measures:
                yield "memory", run.cgroup.peak_bytes()
            stop = run.stop()
            run.expect(0)
            if "start" in self._measures:
                yield "start", start.cpu_ns
                yield "exit", stop.cpu_ns
                yield "start_and_exit", start.cpu_ns + stop.cpu_ns
                yield "start_and_exit_elapsed", start.elapsed_ns + stop.elapsed_ns
            if self._tracer != PWRU:
                yield "functions", tracers.read_totals(run.status()).functions

    def _under_traffic(self, run: Run) -> Figures:
        # A tracer that rejects every packet would be cheap too.
        self._traffic.send("matched", 1)
        run.expect(1)
        for workload in ("unmatched", "tcp"):
            if workload in self._measures:
                yield workload, self._overhead(workload)
        if "followed" in self._measures:
            yield "followed", self._overhead("followed", lambda: run.expect(FOLLOWED_PACKETS))
        if "matched" in self._measures:
            kernel, reader = self._matching(run, lambda: run.expect(ROUND_SIZES["matched"]))
            yield "matched", kernel
            yield "text", kernel + reader
        if "idle" in self._measures:
            yield "idle", self._idle_share(run)
        if "burst" in self._measures:
            with run.cgroup.frozen():
                self._traffic.send("matched", BURST_PACKETS)
            yield "burst_lost", run.count_missing(BURST_PACKETS)

    def _without_cache(self) -> Figures:
        with tracers.start(self._tracer, ["--no-cache"]) as run:
            yield "start_uncached", run.wait_until_ready().cpu_ns
            if "memory" in self._measures:
                yield "memory_uncached", run.cgroup.peak_bytes()
            run.stop()

    def _drops_only(self) -> Figures:
        with tracers.start(self._tracer, ["--drops"]) as run:
            run.wait_until_ready()
            cost = sum(self._matching(run, run.wait_until_quiet))
            run.expect(0)
            self._traffic.send("dropped", 1)
            run.expect(1)
            run.stop()
            yield "drops", cost

    def _recording(self) -> Figures:
        with tempfile.TemporaryDirectory(dir=tracers.MEMORY_FOLDER) as folder:
            recording = Path(folder, "recording")
            with tracers.start(self._tracer, ["--quiet", "-w", str(recording)]) as run:
                run.wait_until_ready()
                cost = sum(self._matching(run, run.wait_until_quiet))
                run.stop()
            sent, kept = (ROUNDS + 1) * ROUND_SIZES["matched"], packets_in(recording)
        if kept != sent:
            raise Failure(f"the recording has {kept} packets, where {sent} matched")
        yield "write", cost

    def _scapy_filter(self) -> Figures:
        with tracers.start(self._tracer, expression=SCAPY_FILTER) as run:
            run.wait_until_ready()
            self._traffic.send("matched", 1)
            run.expect(1)
            yield "scapy", self._overhead("unmatched")
            run.stop()
            run.expect(0)

    def _empty_programs(self) -> Figures:
        """The same probes with programs that return at once: what the kernel charges for calling them."""
        with contextlib.ExitStack() as stack:
            tracer = Tracer(Request(backend=self._tracer), stack)
            templates = tracer.templates.object.templates
            templates.update(dict.fromkeys(templates.keys() - {"read_kernel"}, RETURN_ZERO))
            tracer.start(lambda _text: None, lambda: False)
            time.sleep(SETTLE_SECONDS)
            yield "floor", self._overhead("unmatched")

    def _pwru_with_modules(self) -> Figures:
        """With modules pwru attaches one kprobe at a time, which takes minutes, so it is not waited for."""
        with tracers.start(PWRU, ["--all-kmods"]) as run:

            def announced() -> int:
                run.check_alive()
                return tracers.pwru_functions(run.status()) or 0

            wait_until(announced, "pwru's count of functions")
            yield "functions", announced()

    def _overhead(self, workload: str, after_round: Callable[[], None] = lambda: None) -> float:
        return _sender_cost(self._traffic, workload, after_round) - self._baseline[workload]

    def _matching(self, run: Run, drain: Callable[[], None]) -> tuple[float, float]:
        """The overhead of a matching packet in the kernel, and in the reader."""
        self._traffic.send("matched", ROUND_SIZES["matched"])  # a reader's first packets pay for its imports
        drain()
        before_ns = run.cgroup.cpu_ns()
        kernel = self._overhead("matched", drain)
        return kernel, (run.cgroup.cpu_ns() - before_ns) / (ROUNDS * ROUND_SIZES["matched"])

    def _idle_share(self, run: Run) -> float:
        if self._tracer == PWRU:
            return run.cpu_share(PWRU_IDLE_SECONDS)
        run.wait_until_quiet()
        return run.cpu_share(IDLE_SECONDS)


def _open_result(store: Store, tracer: str) -> Result:
    """pwru does not change, so its earlier figures on this kernel stay."""
    if tracer != PWRU:
        return Result(tracer)
    result = Result(tracer, version=os.environ["PKTRACE_PWRU_VERSION"])
    earlier = store.load(tracer)
    if earlier and (earlier.kernel, earlier.version) == (result.kernel, result.version):
        result.figures = earlier.figures
    Path(os.environ["PKTRACE_PWRU"]).read_bytes()  # as pktrace, it starts from the page cache
    return result


def measure(store: Store, program: Path, names: Sequence[str], measures: Collection[str]) -> None:
    # This process must wake at once to see a tracer finish, or the tracer's idling would be counted.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    with open_traffic(program) as traffic:
        traffic.outrank_readers()
        baseline = {workload: _sender_cost(traffic, workload) for workload in ROUND_SIZES}
        store.save(Result(NO_TRACER, figures=baseline))
        for tracer in names:
            result = _open_result(store, tracer)
            with tracers.available(tracer):
                for run in Bench(tracer, measures, traffic, baseline).runs():
                    try:
                        for name, value in run():
                            result.figures[name] = value
                            print(f"{tracer}: {name} {value:,.6g}", file=sys.stderr, flush=True)
                    except Failure as failure:
                        result.failures.append(str(failure))
                        print(failure, file=sys.stderr, flush=True)
                    store.save(result)
