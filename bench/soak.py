"""A long trace in a small memory cgroup, while namespaces, devices and modules come and go."""

from __future__ import annotations

import itertools
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import tracers
from bench.markdown import megabytes, outcome, table
from bench.results import Result
from bench.traffic import open_traffic

MEMORY_LIMIT = 256 << 20
ALLOWED_GROWTH = 1.05
STEADY_PACKETS, VISITOR_PACKETS = 1000, 50  # in each round
HOLD_MODULES = ("tracing-multi", "kprobe-multi")  # the kernel refuses to unload what these trace
MODULES = ("vxlan", "bridge", "dummy", "sch_netem")  # each has functions that take an skb


def memory_at(samples: Sequence[tuple[int, int]], packets: float) -> float:
    """The median of the three (packets, bytes) nearest to `packets`: one may catch a passing peak."""
    return median(size for _, size in sorted(samples, key=lambda sample: abs(sample[0] - packets))[:3])


def measure(program: Path, backend: str, seconds: float) -> Result:
    sent = 0
    samples: list[tuple[int, int]] = []
    actions: list[list[str]] = [[]] if backend in HOLD_MODULES else [[], ["-r"]]
    module_steps = itertools.cycle([[*flags, module] for flags in actions for module in MODULES])
    with (
        open_traffic(program) as steady,
        tracers.available(backend),
        tracers.start(backend, memory_limit=MEMORY_LIMIT, keep_output=False) as run,
    ):
        run.wait_until_ready()
        deadline = time.monotonic() + seconds
        while not samples or time.monotonic() < deadline:
            subprocess.run(["modprobe", *next(module_steps)], check=True)
            with open_traffic(program, f"visitor{len(samples)}") as visitor:
                visitor.send("matched", VISITOR_PACKETS)
                steady.send("matched", STEADY_PACKETS)
            sent += STEADY_PACKETS + VISITOR_PACKETS
            run.check_alive()
            samples.append((sent, run.cgroup.held_bytes()))
            if len(samples) % 10 == 0:
                parts = (f"{name} {megabytes(size)}" for name, size in run.cgroup.memory_parts().items())
                print(f"{backend}: {sent:,} packets, {', '.join(parts)}", file=sys.stderr, flush=True)
        peak = run.cgroup.peak_bytes()
        run.stop()
        totals = tracers.read_totals(run.status())
    figures = {
        "seconds": seconds,
        "rounds": len(samples),
        "sent": sent,
        "shown": totals.packets,
        "lost": totals.lost_packets,
        "early": memory_at(samples, sent / 10),
        "late": memory_at(samples, sent),
        "peak": peak,
    }
    return Result("soak", version=backend, figures=figures)


def render(result: Result) -> str:
    figure = result.figures
    growth = figure["late"] / figure["early"]
    rows = [
        [f"Memory after {figure['sent'] / 10:,.0f} packets", megabytes(figure["early"]), "", ""],
        [
            f"Memory after {figure['sent']:,.0f} packets",
            megabytes(figure["late"]),
            f"≤ {ALLOWED_GROWTH} times that",
            outcome(growth <= ALLOWED_GROWTH),
        ],
        ["Peak memory", megabytes(figure["peak"]), "", ""],
        [
            "Packets shown + counted as lost",
            f"{figure['shown']:,.0f} + {figure['lost']:,.0f}",
            f"= {figure['sent']:,.0f}",
            outcome(figure["shown"] + figure["lost"] == figure["sent"]),
        ],
    ]
    modules = "stayed" if result.version in HOLD_MODULES else "went"
    note = (
        f"Linux {result.kernel}, {result.version}, {result.date}: {figure['seconds']:.0f} s in a cgroup of"
        f" {MEMORY_LIMIT >> 20} MiB. Each of {figure['rounds']:.0f} rounds made and removed two namespaces"
        f" and a veth. Modules came and {modules}."
    )
    return table(("Measure", "pktrace", "Target", ""), rows) + "\n\n" + note
