"""What `pktrace watch` costs at rest, and how it fares under a flood of ever-new kinds of drop or reset."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from bench import tracers
from bench.errors import Failure
from bench.markdown import megabytes, outcome, table
from bench.results import Result
from bench.soak import ALLOWED_GROWTH, MEMORY_LIMIT
from bench.traffic import Traffic, open_traffic
from pktrace.kernel.namespaces import entered
from pktrace.watch.kinds import MAX_WINDOW_SECONDS
from pktrace.watch.watcher import BURST_SECONDS

MAX_HEALTHY_COST = 100  # instructions
MAX_CONNECTION_SHARE = 0.05  # above no tracer
MAX_FAILURE_COST = 3000
MAX_IDLE_SHARE = 0.001  # of a CPU
IDLE_SECONDS = 60.0
TIME_WAIT_SECONDS = 70.0  # until the sockets of earlier connections have gone
BUDGET = 0.1  # the default
ROUNDS, ROUND_SIZE = 7, 300
TIMEOUT_ROUNDS = 3  # each spins for a fifth of a second
FLOOD = 1000  # resets of one kind, in each round of the soak
ADDRESSES, PORTS = 40, 10  # that are scanned in each round of the soak


def _cost(traffic: Traffic, workload: str) -> float:
    rounds = TIMEOUT_ROUNDS if workload == "timeouts" else ROUNDS
    return median(traffic.send(workload, ROUND_SIZE) / ROUND_SIZE for _ in range(rounds))


def measure_cost(program: Path) -> Result:
    """In a guest where a nanosecond of CPU time is one instruction."""
    workloads = ("unmatched", "dropped", "resets", "timeouts", "connections")  # the last leaves sockets
    with open_traffic(program) as traffic:
        traffic.outrank_readers()
        traffic.add_sink()
        with tracers.start(tracers.WATCH, ["--budget", "0"], expression="") as run:
            figures: dict[str, float] = {"start": run.wait_until_ready().cpu_ns}
            run.wait_until_quiet()
            figures |= {"idle": run.cpu_share(IDLE_SECONDS), "memory": run.cgroup.held_bytes()}
            watched = {name: _cost(traffic, name) for name in workloads}
            run.stop()
            # While its cgroup stands: the first with a memory controller makes every socket dearer.
            time.sleep(TIME_WAIT_SECONDS)
            untraced = {name: _cost(traffic, name) for name in workloads}
            figures |= {name: watched[name] - untraced[name] for name in workloads}
            summary = _summary(run.status())
    for name, rounds in (("drops", ROUNDS), ("failures", ROUNDS + TIMEOUT_ROUNDS)):
        if summary[name] != rounds * ROUND_SIZE:
            raise Failure(f"watch counted {summary[name]:.0f} {name} of {rounds * ROUND_SIZE}")
    return Result("watch", figures=figures | {"untraced_connection": untraced["connections"]})


def _summary(status: str) -> dict[str, float]:
    patterns = {
        "drops": r"([\d,]+) drops?,",
        "unclassified": r"([\d,]+) unclassified",
        "failures": r"([\d,]+) connection failure",
        "findings": r"([\d,]+) findings?,",
        "traces": r"([\d,]+) traces? took",
        "traced": r"took ([\d.]+) s",
    }
    found = {name: re.search(pattern, status.splitlines()[-1]) for name, pattern in patterns.items()}
    return {name: float(match[1].replace(",", "")) if match else 0.0 for name, match in found.items()}


def _scan(netns: str) -> None:
    """Of its own loopback addresses."""
    path = f"/run/netns/{netns}"
    subprocess.run(["ip", "-n", netns, "link", "set", "lo", "up"], check=True)
    with entered(path, os.stat(path).st_ino), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for address in range(1, ADDRESSES + 1):
            for port in range(1, PORTS + 1):
                sender.sendto(b"", (f"127.0.0.{address}", port))


def _reset_many(netns: str) -> None:
    """A server on its own loopback addresses closes each connection with the request unread."""
    path = f"/run/netns/{netns}"
    subprocess.run(["ip", "-n", netns, "link", "set", "lo", "up"], check=True)
    with entered(path, os.stat(path).st_ino):
        for port in range(1, PORTS + 1):
            with socket.create_server(("", port)) as listener:
                for address in range(1, ADDRESSES + 1):
                    with socket.create_connection((f"127.0.0.{address}", port)) as client:
                        client.sendall(b"?")
                        with listener.accept()[0] as server:
                            server.recv(1, socket.MSG_PEEK)


def measure_soak(program: Path, seconds: float, *, of_resets: bool = False) -> Result:
    workload, count, spread = ("resets", FLOOD, _reset_many) if of_resets else ("dropped", 1, _scan)
    rounds = 0
    at_rest: list[int] = []
    with tracers.start(tracers.WATCH, expression="", memory_limit=MEMORY_LIMIT, keep_output=False) as run:
        run.wait_until_ready()
        started, cpu_ns = time.monotonic(), run.cgroup.cpu_ns()
        while time.monotonic() - started < seconds:
            with open_traffic(program, f"visitor{rounds}") as visitor:
                visitor.send(workload, count)
                spread(f"visitor{rounds}-client")
            rounds += 1
            run.check_alive()
            if run.cgroup.process_count() == 1:  # no trace is running
                at_rest.append(run.cgroup.held_bytes())
                print(f"watch: round {rounds}, {megabytes(at_rest[-1])}", file=sys.stderr, flush=True)
        peak, cpu_ns = run.cgroup.peak_bytes(), run.cgroup.cpu_ns() - cpu_ns
        run.stop()
        figures = {**_summary(run.status()), "seconds": time.monotonic() - started}
    if len(at_rest) < 10:
        raise Failure("the soak was too short to see watch at rest. Give it more --seconds.")
    middle = len(at_rest) // 2
    figures |= {"rounds": rounds, "sent": rounds * (count + ADDRESSES * PORTS), "peak": peak}
    figures["cpu"] = cpu_ns / 1e9 / figures["seconds"]
    figures |= {"early": median(at_rest[middle - 2 : middle + 3]), "late": median(at_rest[-5:])}
    return Result("watch-resets" if of_resets else "watch-soak", figures=figures)


def render_cost(result: Result) -> str:
    figure = result.figures
    healthy, idle = figure["unmatched"], figure["idle"]
    rows = [
        [
            "A healthy packet",
            f"{healthy:,.0f}",
            f"≤ {MAX_HEALTHY_COST}",
            outcome(healthy <= MAX_HEALTHY_COST),
        ],
        [
            f"A healthy short connection, of {figure['untraced_connection']:,.0f}",
            f"{figure['connections']:,.0f}",
            f"≤ {MAX_CONNECTION_SHARE:.0%}",
            outcome(figure["connections"] <= MAX_CONNECTION_SHARE * figure["untraced_connection"]),
        ],
        *(
            [
                title,
                f"{figure[name]:,.0f}",
                f"≤ {MAX_FAILURE_COST:,}",
                outcome(figure[name] <= MAX_FAILURE_COST),
            ]
            for name, title in (
                ("resets", "A reset of a known kind, at both ends"),
                ("timeouts", "A retransmission time-out of a known kind"),
            )
        ),
        ["A drop of a known kind", f"{figure['dropped']:,.0f}", "", ""],
        ["Start", f"{figure['start'] / 1e9:.2f} G", "", ""],
        ["CPU when idle", f"{idle:.3%}", f"≤ {MAX_IDLE_SHARE:.1%}", outcome(idle <= MAX_IDLE_SHARE)],
        ["Memory at rest", megabytes(figure["memory"]), "", ""],
    ]
    note = f"Linux {result.kernel}, {result.date}: instructions above no tracer."
    return table(("Measure", "watch", "Target", ""), rows) + "\n\n" + note


def render_soak(result: Result) -> str:
    figure = result.figures
    # The last trace may begin just before the budget is spent.
    allowed = BUDGET * figure["seconds"] + BURST_SECONDS + MAX_WINDOW_SECONDS
    of_resets = result.tracer == "watch-resets"
    counted = figure["failures" if of_resets else "drops"]
    is_flat = figure["late"] <= ALLOWED_GROWTH * figure["early"]
    rows = [
        ["Memory at rest, half way", megabytes(figure["early"]), "", ""],
        ["At the end", megabytes(figure["late"]), f"≤ {ALLOWED_GROWTH} times that", outcome(is_flat)],
        ["Peak memory, with a trace", megabytes(figure["peak"]), "", ""],
        ["CPU, with its traces", f"{figure['cpu']:.1%}", "", ""],
        [
            f"Time in traces ({figure['traces']:.0f})",
            f"{figure['traced']:.0f} s",
            f"≤ {allowed:.0f} s",
            outcome(figure["traced"] <= allowed),
        ],
        [
            f"{'Resets' if of_resets else 'Drops'} counted + unclassified",
            f"{counted:,.0f} + {figure['unclassified']:,.0f}",
            f"≥ {figure['sent']:,.0f}",
            outcome(counted + figure["unclassified"] >= figure["sent"]),
        ],
    ]
    note = (
        f"Linux {result.kernel}, {result.date}: {figure['seconds']:.0f} s. Each of {figure['rounds']:.0f}"
        f" rounds made two namespaces, {'reset connections to' if of_resets else 'scanned'}"
        f" {ADDRESSES * PORTS} new services in one, and removed them."
    )
    return table(("Measure", "watch", "Target", ""), rows) + "\n\n" + note
