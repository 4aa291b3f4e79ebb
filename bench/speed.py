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

from bench import modules, ruleset, tracers
from bench.cgroup import wait_until
from bench.errors import Failure
from bench.results import Result, Store
from bench.tracers import AUTO, PWRU, TCPDUMP, Run
from bench.traffic import FOLLOWED_PACKETS, SCAPY_FILTER, Traffic, open_traffic
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.kernel.host import RETURN_ZERO

MEASURES = (
    *("unmatched", "followed", "tcp", "matched", "drops", "write", "scapy", "floor", "light", "brief"),
    *("start", "idle", "burst", "memory", "functions", "rules", "modules"),
)
NO_TRACER = "none"
# Packets or writes in a round. pwru's queue holds 10,000 hops, which is about 150 matching packets.
ROUND_SIZES = {"unmatched": 300, "followed": 300, "tcp": 20, "matched": 100}
ROUNDS = 5
# Writes or connections in the one round of `brief`. It is long, since it ends with the reader's last ticks.
BRIEF_SIZES = {"transfer": 5000, "connections": 1000}
WARM_UP_SHARE = 10
BURST_PACKETS = 5000
SETTLE_SECONDS = 1.0  # fprobe grows its table in a worker, which real-time traffic would starve
IDLE_SECONDS = 10.0
CONCLUDED_SECONDS = 80.0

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
        if "scapy" in measures:
            self._measures.add("unmatched")

    def runs(self) -> list[Callable[[], Figures]]:
        """Each is one start of the tracer, and is there if a wanted measure needs it."""
        main = set(MEASURES) - {"drops", "write", "scapy", "floor", "light", "brief", "rules", "modules"}
        if self._tracer == PWRU:
            plan = [(self._main, main - {"functions", "idle"}), (self._pwru_with_modules, {"functions"})]
        elif self._tracer == TCPDUMP:
            plan = [(self._tcpdump, set(MEASURES) - {"brief"}), (self._tcpdump_on_tcp, {"brief"})]
        elif self._tracer == AUTO:
            plan = []
        elif self._tracer == "kprobe":  # a full start takes minutes
            plan = [(self._main, main), (self._light, {"light"}), (self._brief, {"brief"})]
        else:
            plan = [
                (self._first_start, {"start", "scapy"}),
                (self._main, main),
                (self._without_cache, {"start"}),
                (self._one_file, {"start"} if os.environ.get("PKTRACE_FILE") else set()),
                (self._drops_only, {"drops"}),
                (self._recording, {"write"}),
                (self._scapy_filter, {"scapy"}),
                (self._empty_programs, {"floor"}),
                (self._light, {"light"}),
                (self._brief, {"brief"}),
            ]
        return [run for run, needed_by in plan if needed_by & self._measures]

    def runs_among_rules(self) -> list[Callable[[], Figures]]:
        """These come after those above, because nftables stays loaded."""
        return [self._many_rules] if "rules" in self._measures and self._tracer in (AUTO, PWRU) else []

    def runs_among_modules(self) -> list[Callable[[], Figures]]:
        """These come after all others, because the modules stay."""
        return [self._many_modules] if "modules" in self._measures and self._tracer in (AUTO, PWRU) else []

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
            kernel, reader = self._matching([run], lambda: run.expect(ROUND_SIZES["matched"]))
            yield "matched", kernel
            if self._tracer != PWRU:  # its reader polls without pause, which is no cost of a packet
                yield "text", kernel + reader
        if "idle" in self._measures and self._tracer != PWRU:
            run.wait_until_quiet()
            yield "idle", run.cpu_share(IDLE_SECONDS)
        if "burst" in self._measures:
            with run.cgroup.frozen():
                self._traffic.send("matched", BURST_PACKETS)
            yield "burst_lost", run.count_missing(BURST_PACKETS)

    def _one_file(self) -> Figures:
        """The first start of each fills its caches. The two have different Pythons."""
        costs = []
        for executable in (tracers.PKTRACE, os.environ["PKTRACE_FILE"]):
            for _ in range(2):
                with tracers.start(self._tracer, executable=executable) as run:
                    cost = run.wait_until_ready().cpu_ns + run.stop().cpu_ns
            costs.append(cost)
        yield "file_start_and_exit", costs[1] - costs[0]

    def _light(self) -> Figures:
        with tracers.start(self._tracer, ["--light"]) as run:  # fills the caches
            run.wait_until_ready()
            run.stop()
        with tracers.start(self._tracer, ["--light"]) as run:
            start = run.wait_until_ready()
            for name, value in self._per_packet([run]):
                yield f"light_{name}", value
            yield "light_memory", run.cgroup.peak_bytes()
            stop = run.stop()
            run.expect(0)
            yield "light_start_and_exit", start.cpu_ns + stop.cpu_ns
            yield "light_functions", tracers.read_totals(run.status()).functions

    def _tcpdump(self) -> Figures:
        """One at each end, which is the least that tells whether a packet arrived."""
        with contextlib.ExitStack() as stack:
            runs = [
                stack.enter_context(tracers.start(TCPDUMP, ["-l"], netns=netns))
                for netns in self._traffic.namespaces
            ]
            start_ns = sum(run.wait_until_ready().cpu_ns for run in runs)
            yield from self._per_packet(runs)
            yield "idle", sum(run.cpu_share(IDLE_SECONDS) for run in runs)
            yield "memory", sum(run.cgroup.peak_bytes() for run in runs)
            yield "start_and_exit", start_ns + sum(run.stop().cpu_ns for run in runs)

    def _brief(self) -> Figures:
        """Every packet matches, and none is printed."""
        sent = self._traffic.segments_sent()
        with tracers.start(self._tracer, ["--brief"], expression="tcp") as run:
            run.wait_until_ready()
            figures = list(self._all_matching([run]))
            run.stop()
            totals, sent = (
                tracers.read_totals(run.status() + run.output()),
                self._traffic.segments_sent() - sent,
            )
        if totals.packets != sent or totals.lost_packets:
            raise Failure(f"pktrace counted {totals.packets:,} packets, and the kernel sent {sent:,}")
        yield from figures

    def _tcpdump_on_tcp(self) -> Figures:
        """It only writes the headers to a file, which is its cheapest, and concludes nothing."""
        options = ["-s", "128", "-B", "16384", "-w", "-"]
        with contextlib.ExitStack() as stack:
            runs = [
                stack.enter_context(tracers.start(TCPDUMP, options, expression="tcp", netns=netns))
                for netns in self._traffic.namespaces
            ]
            for run in runs:
                run.wait_until_ready()
            yield from self._all_matching(runs)

    def _all_matching(self, runs: Sequence[Run]) -> Figures:
        """With the readers, until they have caught up. A transfer's is a multiple of the untraced cost."""

        def cost(workload: str, count: int) -> float:
            before_ns = sum(run.cgroup.cpu_ns() for run in runs)
            kernel_ns = self._traffic.send(workload, count)
            if workload == "connections":  # pktrace concludes them at the first packet after a minute
                time.sleep(CONCLUDED_SECONDS)
                kernel_ns += self._traffic.send(workload, 1)
            for run in runs:
                run.wait_until_quiet()
            return (kernel_ns + sum(run.cgroup.cpu_ns() for run in runs) - before_ns) / count

        costs = {}
        for workload, count in BRIEF_SIZES.items():
            cost(workload, count // WARM_UP_SHARE)
            costs[workload] = cost(workload, count)
        yield "brief_transfer", costs["transfer"] / self._baseline["transfer"]
        yield "brief_connection", costs["connections"] - self._baseline["connections"]

    def _per_packet(self, runs: Sequence[Run]) -> Figures:
        def expect(packets: int) -> None:
            for run in runs:
                run.expect(packets)

        self._traffic.send("matched", 1)
        expect(1)
        for workload in ("unmatched", "tcp"):
            yield workload, self._overhead(workload)
        kernel, reader = self._matching(runs, lambda: expect(ROUND_SIZES["matched"]))
        yield "matched", kernel
        yield "text", kernel + reader

    def _many_modules(self) -> Figures:
        """pwru is left at its default, with which it traces no module."""
        modules.load()
        for is_warm in (False, True):
            with tracers.start(self._tracer) as run:
                start = run.wait_until_ready()
                descriptors = run.descriptors()
                self._traffic.send("matched", 1)
                run.expect(1)
                stop = run.stop()
            if is_warm:
                yield "modules_start_and_exit", start.cpu_ns + stop.cpu_ns
                yield "modules_descriptors", descriptors

    def _many_rules(self) -> Figures:
        """A cost is a share of the untraced one. pwru traces no module by default, and names no rule."""

        def cost() -> float:
            return median(self._traffic.send("unmatched", 10) for _ in range(ROUNDS))

        with ruleset.loaded(self._traffic.namespaces[1]):
            untraced = cost()
            depths = {"rules": ()} if self._tracer == PWRU else {"rules": (), "light_rules": ("--light",)}
            for name, options in depths.items():
                with tracers.start(self._tracer, options) as run:
                    run.wait_until_ready()
                    self._traffic.send("matched", 1)
                    run.expect(1)
                    yield f"{name}_unmatched", cost() / untraced - 1
                    if self._tracer != PWRU:
                        run.wait_until_quiet()
                        before_ns = run.cgroup.cpu_ns()
                        self._traffic.send("dropped", 1)
                        run.expect(1)
                        yield f"{name}_first_drop", run.cgroup.cpu_ns() - before_ns
                    run.stop()
                    if self._tracer != PWRU and ruleset.LAST_RULE not in run.output():
                        raise Failure(f"pktrace did not name the last of {ruleset.RULES:,} rules")

    def _without_cache(self) -> Figures:
        with tracers.start(self._tracer, ["--no-cache"]) as run:
            yield "start_uncached", run.wait_until_ready().cpu_ns
            if "memory" in self._measures:
                yield "memory_uncached", run.cgroup.peak_bytes()
            run.stop()

    def _drops_only(self) -> Figures:
        with tracers.start(self._tracer, ["--drops"]) as run:
            run.wait_until_ready()
            cost = sum(self._matching([run], run.wait_until_quiet))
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
                cost = sum(self._matching([run], run.wait_until_quiet))
                run.stop()
            sent, kept = (ROUNDS + 1) * ROUND_SIZES["matched"], tracers.packets_in(recording)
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

    def _matching(self, runs: Sequence[Run], drain: Callable[[], None]) -> tuple[float, float]:
        """The overhead of a matching packet in the kernel, and in the readers."""
        self._traffic.send("matched", ROUND_SIZES["matched"])  # a reader's first packets pay for its imports
        drain()
        before_ns = sum(run.cgroup.cpu_ns() for run in runs)
        kernel = self._overhead("matched", drain)
        spent_ns = sum(run.cgroup.cpu_ns() for run in runs) - before_ns
        return kernel, spent_ns / (ROUNDS * ROUND_SIZES["matched"])


def is_needed(tracer: str, measures: Collection[str]) -> bool:
    """`auto` is measured only among many rules or modules, and the back ends only without them."""
    if tracer == PWRU:
        return set(measures) != {"brief"}
    return any((name in ("rules", "modules")) == (tracer == AUTO) for name in measures)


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


def _collect(figures: Figures, result: Result) -> None:
    try:
        for name, value in figures:
            result.figures[name] = value
            print(f"{result.tracer}: {name} {value:,.6g}", file=sys.stderr, flush=True)
    except Failure as failure:
        result.failures.append(str(failure))
        print(failure, file=sys.stderr, flush=True)


def measure(store: Store, program: Path, names: Sequence[str], measures: Collection[str]) -> None:
    # This process must wake at once to see a tracer finish, or the tracer's idling would be counted.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    with open_traffic(program) as traffic:
        traffic.outrank_readers()
        # A write costs a tenth more until the stream has once been idle, as it is before every tracer's turn.
        _sender_cost(traffic, "tcp")
        time.sleep(IDLE_SECONDS)
        baseline = {workload: _sender_cost(traffic, workload) for workload in ROUND_SIZES}
        for workload, count in BRIEF_SIZES.items() if "brief" in measures else ():
            traffic.send(workload, count // WARM_UP_SHARE)
            baseline[workload] = traffic.send(workload, count) / count
        store.save(Result(NO_TRACER, figures=baseline))
        results = {tracer: _open_result(store, tracer) for tracer in names}
        for runs_of in (Bench.runs, Bench.runs_among_rules, Bench.runs_among_modules):
            for tracer, result in results.items():
                if runs := runs_of(Bench(tracer, measures, traffic, baseline)):
                    with tracers.available(tracer):
                        for run in runs:
                            _collect(run(), result)
                            store.save(result)
