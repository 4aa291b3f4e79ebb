"""Starts a tracer in a cgroup of its own, and reads what it prints."""

from __future__ import annotations

import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bench.cgroup import POLL_SECONDS, Cgroup, wait_until
from bench.errors import Failure
from bench.traffic import PCAP_FILTER

PWRU, TCPDUMP = PEERS = ("pwru", "tcpdump")
AUTO = "auto"
WATCH = "watch"
PKTRACE = str(Path(sys.executable).with_name("pktrace"))
MEMORY_FOLDER = "/dev/shm"  # a guest's other folders are on 9p or an overlay, which cost more than a disk
OUTPUT_ROOM = "16M"
STALL_SECONDS, PWRU_STALL_SECONDS = 20.0, 1.0  # a guest has to emulate all of pwru's polling
QUIET_SECONDS = 0.5
QUIET_SHARE = 0.02  # of a CPU

_PKTRACE_PACKET = re.compile(rb"^#(\d+) ", re.MULTILINE)
_PEERS_PACKET = {
    PWRU: re.compile(rb" udp_rcv\s"),  # pwru prints hops, and each packet makes this one once
    TCPDUMP: re.compile(rb": UDP, length "),
}
_cgroup_numbers = itertools.count()


class Cost(NamedTuple):
    cpu_ns: int
    elapsed_ns: int


class Totals(NamedTuple):
    """pktrace's summary."""

    packets: int
    lost_packets: int
    functions: int


def _number(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text, re.MULTILINE)
    return int(found[1].replace(",", "")) if found else None


def read_totals(status: str) -> Totals:
    packets = _number(r"^([\d,]+) packets?, ", status)
    functions = _number(r"([\d,]+) functions? through", status)
    if packets is None or functions is None:
        raise Failure(f"pktrace printed no summary: {_last_words(status)}")
    lost = _number(r"INCOMPLETE: pktrace did not record ([\d,]+) packet", status) or 0
    return Totals(packets, lost, functions)


def packets_in(recording: Path) -> int:
    command = [PKTRACE, "report", str(recording), "--quiet"]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return read_totals(report.stdout).packets


def pwru_functions(status: str) -> int | None:
    """The total of pwru's progress bar: what it sets out to attach, and so no fewer than it does."""
    return _number(r"\d+ / (\d+) \[", status)


def _last_words(status: str) -> str:
    return " | ".join(status.strip().splitlines()[-4:])[-600:]


class PacketCounter:
    """Counts the packets in a tracer's text, which arrives in pieces."""

    def __init__(self, tracer: str) -> None:
        self.count = 0
        self._tracer = tracer
        self._partial_line = b""
        self._ids: set[bytes] = set()  # a packet that waits is printed twice

    def feed(self, text: bytes) -> None:
        lines, newline, self._partial_line = (self._partial_line + text).rpartition(b"\n")
        if self._tracer in PEERS:
            self.count += len(_PEERS_PACKET[self._tracer].findall(lines + newline))
        else:
            self._ids.update(_PKTRACE_PACKET.findall(lines))
            self.count = len(self._ids)


class Run:
    """One start of a tracer. `tracer` is a peer, or a back end of pktrace."""

    def __init__(
        self, tracer: str, process: subprocess.Popen[bytes], cgroup: Cgroup, folder: Path, output: BinaryIO
    ) -> None:
        self.tracer = tracer
        self.cgroup = cgroup
        self._process = process
        self._folder = folder
        self._output = output
        self._counter = PacketCounter(tracer)
        self._started_ns = time.monotonic_ns()

    def status(self) -> str:
        return (self._folder / "status").read_text(errors="replace")

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self._process.pid}/fd"))

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._ended()

    def wait_until_ready(self) -> Cost:
        def is_ready() -> bool:
            self.check_alive()
            if self.tracer == TCPDUMP:
                return "listening on" in self.status()
            return (self._folder / "ready").exists()

        wait_until(is_ready, f"{self.tracer} to be ready")
        return Cost(self.cgroup.cpu_ns(), time.monotonic_ns() - self._started_ns)

    def count_missing(self, packets: int) -> int:
        """Waits for `packets` more to be printed, or for the output to stop growing."""
        patience = PWRU_STALL_SECONDS if self.tracer == PWRU else STALL_SECONDS
        wanted, grew = self._counter.count + packets, time.monotonic()
        while True:
            if text := self._output.read():
                self._counter.feed(text)
                grew = time.monotonic()
            if self._counter.count >= wanted or time.monotonic() - grew > patience:
                return wanted - self._counter.count
            self.check_alive()
            time.sleep(POLL_SECONDS)

    def expect(self, packets: int) -> None:
        """A cost counts only if the tracer printed the packets that matched, and no others."""
        if missing := self.count_missing(packets):
            raise Failure(f"{self.tracer} printed {packets - missing} packets, where {packets} matched")

    def wait_until_quiet(self) -> None:
        """For pktrace when it prints nothing. pwru is never quiet."""

        def is_quiet() -> bool:
            self.check_alive()
            return self.cpu_share(QUIET_SECONDS) < QUIET_SHARE

        wait_until(is_quiet, f"{self.tracer} to go idle", seconds=60)

    def cpu_share(self, seconds: float) -> float:
        cpu_ns, started_ns = self.cgroup.cpu_ns(), time.monotonic_ns()
        time.sleep(seconds)
        return (self.cgroup.cpu_ns() - cpu_ns) / (time.monotonic_ns() - started_ns)

    def stop(self) -> Cost:
        """Ctrl-C. The cost runs until the last process is gone, so work left to a child counts."""
        self.check_alive()
        cpu_ns, started_ns = self.cgroup.cpu_ns(), time.monotonic_ns()
        self._process.send_signal(signal.SIGINT)
        if self._process.wait() != 0:
            raise self._ended()
        self.cgroup.wait_until_empty()
        return Cost(self.cgroup.cpu_ns() - cpu_ns, time.monotonic_ns() - started_ns)

    def _ended(self) -> Failure:
        return Failure(f"{self.tracer} ended with {self._process.returncode}: {_last_words(self.status())}")


def _command(tracer: str, ready_file: Path, netns: str | None, executable: str) -> list[str]:
    entry = ["nsenter", f"--net=/run/netns/{netns}"] if netns else []
    if tracer == TCPDUMP:
        return [*entry, "tcpdump", "-n", "-i", "eth0"]
    if tracer == WATCH:
        return [*entry, executable, WATCH, "--ready-file", str(ready_file)]
    ours = [executable, "--backend", tracer, "--catch-up", "600"]  # the work on every packet counts
    program = [os.environ["PKTRACE_PWRU"]] if tracer == PWRU else ours
    return [*entry, *program, "--ready-file", str(ready_file)]


@contextmanager
def start(
    tracer: str,
    options: Sequence[str] = (),
    *,
    expression: str = PCAP_FILTER,
    environment: Mapping[str, str] | None = None,
    memory_limit: int | None = None,
    keep_output: bool = True,
    netns: str | None = None,
    executable: str = PKTRACE,
) -> Iterator[Run]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=MEMORY_FOLDER)))
        output = folder / "output" if keep_output else Path(os.devnull)
        stdout = stack.enter_context(output.open("wb"))
        if keep_output:
            # The file's pages are charged to whoever allocates them, and are not the tracer's memory.
            subprocess.run(["fallocate", "--keep-size", "--length", OUTPUT_ROOM, str(output)], check=True)
        cgroup = Cgroup(f"bench-{os.getpid()}-{next(_cgroup_numbers)}", memory_limit)

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored
            cgroup.enter()

        process = subprocess.Popen(
            [*_command(tracer, folder / "ready", netns, executable), *options, expression],
            stdout=stdout,
            stderr=stack.enter_context((folder / "status").open("wb")),
            env={**os.environ, **(environment or {})},
            preexec_fn=prepare,
        )
        stack.callback(process.wait)
        stack.callback(cgroup.remove)
        yield Run(tracer, process, cgroup, folder, stack.enter_context(output.open("rb", buffering=0)))


@contextmanager
def available(tracer: str) -> Iterator[None]:
    """Loads the module for the back end that needs it."""
    if tracer != "trampoline":
        yield
        return
    module = Path(os.environ["PKTRACE_KMOD"])
    subprocess.run(["insmod", str(module)], check=True)
    try:
        yield
    finally:
        subprocess.run(["rmmod", module.stem], check=True)
