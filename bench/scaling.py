"""How `pktrace report` scales. A guest makes the recordings; they are read outside it, at full speed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import tracers
from bench.cgroup import POLL_SECONDS
from bench.errors import Failure
from bench.markdown import megabytes, outcome, table
from bench.targets import SHARE_OF_TSHARK
from bench.tracers import packets_in
from bench.traffic import PCAP_FILTER, open_traffic

EMPTY, SMALL, LARGE = SIZES = (0, 10_000, 100_000)
VIEWS = {"text": (), "`--json`": ("--json",), "`--stats`": ("--stats",)}
TRIES = 3
TSHARK = ("tshark", "-n", "-q", "-z", "expert", "-z", "conv,tcp", "-r")
ALLOWED_TIME = 1.2 * LARGE / SMALL
ALLOWED_MEMORY = 1.1


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


class Load(NamedTuple):
    """One of traffic.c's workloads. It is sent in batches that fit the ring."""

    workload: str
    size: int
    batch: int
    filter: str

    def path(self, folder: Path) -> Path:
        return folder / f"{self.workload}-{self.size}.pktrace"


DATAGRAMS = {packets: Load("matched", packets, 2500, PCAP_FILTER) for packets in SIZES}
CONNECTIONS, SCAN = Load("connections", 2000, 400, "tcp"), Load("scan", 5000, 1250, "tcp")
LOADS = (*DATAGRAMS.values(), CONNECTIONS, SCAN)


def record(program: Path, backend: str, folder: Path, loads: Sequence[Load] = LOADS) -> None:
    with (
        open_traffic(program) as traffic,
        tracers.available(backend),
        tempfile.TemporaryDirectory(dir=tracers.MEMORY_FOLDER) as scratch,
    ):
        for load in loads:
            recording = load.path(Path(scratch))
            with tracers.start(backend, ["--quiet", "-w", str(recording)], expression=load.filter) as run:
                run.wait_until_ready()
                for _ in range(load.size // load.batch):
                    traffic.send(load.workload, load.batch)
                    run.wait_until_quiet()
                run.stop()
            shutil.move(recording, load.path(folder))
            print(f"{backend}: recorded '{load.workload} {load.size}'", file=sys.stderr, flush=True)


def _report(recording: Path, *options: str) -> list[str]:
    return [tracers.PKTRACE, "report", str(recording), *options]


def _usage(command: Sequence[str]) -> Usage:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    # Not ru_maxrss, which starts from the size of this process and would hide a smaller child's.
    peak_bytes = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak_bytes = int(found[1]) * 1024
        time.sleep(POLL_SECONDS)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Failure(f"'{' '.join(command)}' ended with {process.returncode}")
    return Usage(usage.ru_utime + usage.ru_stime, peak_bytes)


def rows(view: str, usage: Mapping[int, Usage]) -> list[list[str]]:
    """Start-up is taken off the times, where it would hide a growth that is worse than linear."""
    small, large = (usage[packets].seconds - usage[EMPTY].seconds for packets in (SMALL, LARGE))
    sizes = usage[SMALL].peak_bytes, usage[LARGE].peak_bytes
    return [
        [f"{view}, {measure}", *cells, f"{ratio:.2f}", f"≤ {limit:g}", outcome(ratio <= limit)]
        for measure, cells, ratio, limit in (
            ("CPU time", (f"{small:.2f} s", f"{large:.2f} s"), large / small, ALLOWED_TIME),
            ("peak memory", map(megabytes, sizes), sizes[1] / sizes[0], ALLOWED_MEMORY),
        )
    ]


def _growth(folder: Path) -> str:
    paths = {packets: load.path(folder) for packets, load in DATAGRAMS.items()}
    # The least of several tries is the one that other work on this machine disturbed least.
    usages = {
        view: {
            packets: min(_usage(_report(path, *options)) for _ in range(TRIES))
            for packets, path in paths.items()
        }
        for view, options in VIEWS.items()
    }
    for packets, path in paths.items():
        if (kept := packets_in(path)) != packets:
            raise Failure(f"{path} has {kept} packets, where {packets} matched")
    lines = [row for view, usage in usages.items() for row in rows(view, usage)]
    lines.append(
        ["file", *(megabytes(paths[packets].stat().st_size) for packets in (SMALL, LARGE)), "", "", ""]
    )
    return table(
        ("`pktrace report`", f"{SMALL:,} packets", f"{LARGE:,} packets", "Ratio", "Target", ""), lines
    )


class Race(NamedTuple):
    """CPU seconds for the same packets."""

    pktrace: float
    tshark: float


def _race(recording: Path) -> Race:
    """They take turns, so that other work on this machine disturbs both alike."""
    capture = recording.with_suffix(".pcapng")
    _usage(_report(recording, "--quiet", "--pcapng", str(capture)))
    listing = subprocess.run(
        ["capinfos", "-cMrT", str(capture)], stdout=subprocess.PIPE, text=True, check=True
    )
    if (frames := int(listing.stdout.split()[-1])) != (packets := packets_in(recording)):
        raise Failure(f"{capture} has {frames} frames, where the recording has {packets} packets")
    commands = _report(recording, "--brief"), [*TSHARK, str(capture)]
    tries = [[_usage(command).seconds for command in commands] for _ in range(TRIES)]
    return Race(*map(min, zip(*tries)))


def race_rows(title: str, packets: int, whole: Race, empty: Race) -> list[list[str]]:
    ratio = whole.pktrace / whole.tshark
    ours, theirs = ((all_of_it - start) / packets * 1e6 for all_of_it, start in zip(whole, empty))
    return [
        [
            f"{title}, {packets:,} packets",
            *(f"{seconds:.2f} s" for seconds in whole),
            f"{ratio:.2f}",
            f"≤ {SHARE_OF_TSHARK:g}",
            outcome(ratio <= SHARE_OF_TSHARK, is_aim=True),
        ],
        ["For each, without start-up", f"{ours:.0f} µs", f"{theirs:.0f} µs", f"{ours / theirs:.2f}", "", ""],
    ]


def beside_tshark(folder: Path) -> str:
    empty = _race(DATAGRAMS[EMPTY].path(folder))
    lines = [
        ["Start-up", *(f"{each:.2f} s" for each in empty), f"{empty.pktrace / empty.tshark:.2f}", "", ""]
    ]
    loads = {f"{CONNECTIONS.size:,} short connections": CONNECTIONS, f"A scan of {SCAN.size:,} ports": SCAN}
    for title, load in loads.items():
        lines += race_rows(title, packets_in(load.path(folder)), _race(load.path(folder)), empty)
    return table(("CPU time", "`report --brief`", "tshark", "Ratio", "Target", ""), lines)


def render(folder: Path) -> str:
    return f"{_growth(folder)}\n\n{beside_tshark(folder)}"
