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
from bench.traffic import open_traffic

EMPTY, SMALL, LARGE = SIZES = (0, 10_000, 100_000)
BATCH_PACKETS = 2500
VIEWS = {"text": (), "`--json`": ("--json",), "`--stats`": ("--stats",)}
TRIES = 3
ALLOWED_TIME = 1.2 * LARGE / SMALL
ALLOWED_MEMORY = 1.1


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def recording_path(folder: Path, packets: int) -> Path:
    return folder / f"{packets}.pktrace"


def packets_in(recording: Path) -> int:
    command = [tracers.PKTRACE, "report", str(recording), "--quiet"]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return tracers.read_totals(report.stdout).packets


def record(program: Path, backend: str, folder: Path) -> None:
    with (
        open_traffic(program) as traffic,
        tracers.available(backend),
        tempfile.TemporaryDirectory(dir=tracers.MEMORY_FOLDER) as scratch,
    ):
        for packets in SIZES:
            recording = recording_path(Path(scratch), packets)
            with tracers.start(backend, ["--quiet", "-w", str(recording)]) as run:
                run.wait_until_ready()
                for _ in range(packets // BATCH_PACKETS):
                    traffic.send("matched", BATCH_PACKETS)
                    run.wait_until_quiet()
                run.stop()
            shutil.move(recording, recording_path(folder, packets))
            print(f"{backend}: recorded {packets:,} packets", file=sys.stderr, flush=True)


def _usage(recording: Path, options: Sequence[str]) -> Usage:
    command = [tracers.PKTRACE, "report", str(recording), *options]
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


def render(folder: Path) -> str:
    paths = {packets: recording_path(folder, packets) for packets in SIZES}
    # The least of several tries is the one that other work on this machine disturbed least.
    usages = {
        view: {packets: min(_usage(path, options) for _ in range(TRIES)) for packets, path in paths.items()}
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
