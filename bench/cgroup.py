"""A tracer's bill: the CPU time and memory of all its processes, and what the kernel holds for them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Callable

from bench.errors import Failure

ROOT = Path("/sys/fs/cgroup")
POLL_SECONDS = 0.005


def wait_until(condition: Callable[[], object], what: str, seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"gave up waiting for {what}")
        time.sleep(POLL_SECONDS)


def mapped_files(smaps: str) -> dict[tuple[str, str], int]:
    """The resident bytes of each mapped piece of a file, by path and offset. BPF maps have no path."""
    pieces: dict[tuple[str, str], int] = {}
    piece = None
    for line in smaps.splitlines():
        fields = line.split(maxsplit=5)
        if not fields[0].endswith(":"):
            piece = (fields[5], fields[2]) if fields[-1].startswith("/") else None
        elif piece and fields[0] == "Rss:":
            pieces[piece] = int(fields[1]) * 1024
        elif piece and fields[0] == "Anonymous:":  # private copies, which the cgroup is charged for
            pieces[piece] -= int(fields[1]) * 1024
    return pieces


class Cgroup:
    def __init__(self, name: str, memory_limit: int | None = None) -> None:
        (ROOT / "cgroup.subtree_control").write_text("+memory")
        self._path = ROOT / name
        self._path.mkdir()
        if memory_limit:
            (self._path / "memory.max").write_text(str(memory_limit))

    def enter(self) -> None:
        (self._path / "cgroup.procs").write_text(str(os.getpid()))

    def remove(self) -> None:
        (self._path / "cgroup.kill").write_text("1")
        self.wait_until_empty()
        self._path.rmdir()

    def wait_until_empty(self) -> None:
        wait_until(lambda: not self._counters("cgroup.events")["populated"], "the tracer to end")

    def process_count(self) -> int:
        return len((self._path / "cgroup.procs").read_text().split())

    def cpu_ns(self) -> int:
        return self._counters("cpu.stat")["usage_usec"] * 1000

    def memory_parts(self) -> dict[str, int]:
        counters = self._counters("memory.stat")
        return {name: counters[name] for name in ("anon", "shmem", "kernel", "slab_reclaimable")}

    def held_bytes(self) -> int:
        """Heaps, BPF maps and rings, without the page cache."""
        counters = self._counters("memory.stat")
        return counters["anon"] + counters["shmem"] + counters["kernel"]

    def peak_bytes(self) -> int:
        """The cgroup's peak, and the programs and libraries in use, which others were charged for.

        A resident size would leave out BPF maps, and count a ring twice because it is mapped twice.
        """
        files: dict[tuple[str, str], int] = {}
        for pid in (self._path / "cgroup.procs").read_text().split():
            for piece, size in mapped_files(Path("/proc", pid, "smaps").read_text()).items():
                files[piece] = max(size, files.get(piece, 0))
        return int((self._path / "memory.peak").read_text()) + sum(files.values())

    @contextmanager
    def frozen(self) -> Iterator[None]:
        (self._path / "cgroup.freeze").write_text("1")
        try:
            wait_until(lambda: self._counters("cgroup.events")["frozen"], "the tracer to freeze")
            yield
        finally:
            (self._path / "cgroup.freeze").write_text("0")

    def _counters(self, name: str) -> dict[str, int]:
        words = (self._path / name).read_text().split()
        return dict(zip(words[::2], map(int, words[1::2])))
