"""Running pktrace as a user does, and reading what it says."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

PKTRACE = [sys.executable, "-m", "pktrace"]
# For the scenarios' shared trace. Under emulation, hundreds of them would use up its time for questions.
# They look at verdicts, so it takes no surveys.
TIRELESS = [
    *(sys.executable, "-c"),
    "from pktrace.collect.queries import budget; "
    "budget.Budget.allows = lambda _, kind=None: kind != 'survey'; "
    "import pktrace.__main__",
]
SERIES = os.environ.get("PKTRACE_GUEST", "")
FLAVOUR = os.environ.get("PKTRACE_FLAVOUR", "")  # arm64, rt, cloud or lto
# The options of a light trace through each back end. A quick run has none of them.
LIGHT = [
    pytest.param(
        f"--light --backend {backend}",
        id=f"light-{backend}",
        marks=[pytest.mark.kernels(*kernels), pytest.mark.quick_on()],
    )
    for backend, *kernels in (
        ("tracing-multi", "7.3"),
        ("kprobe-multi", "6.12"),
        ("trampoline", "6.1"),
        ("kprobe", "6.1"),
    )
]
# Takes a CPU and a period. At a real-time priority it preempts other tasks there, also inside a probe.
WAKER = """
import os, sys, time
os.sched_setaffinity(0, [int(sys.argv[1])]); os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
while True: time.sleep(float(sys.argv[2]))
"""


def wait_until(condition, timeout=60, period=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(period)
    return result


@contextlib.contextmanager
def on_one_cpu():
    """A packet can overtake one that waits in another CPU's backlog, and then TCP really drops one."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def pktrace(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 180, **options}
    return subprocess.run([*PKTRACE, *map(str, arguments)], **options)


def functions(packet):
    return [hop["function"] for hop in packet["hops"]]


def places(packet):
    """The namespaces and devices that it passed, in order."""
    seen = [(hop["netns"], hop["dev"]) for hop in packet["hops"] if hop["dev"]]
    return [place for at, place in enumerate(seen) if at == 0 or place != seen[at - 1]]


def passes_through(packet, *names):
    remaining = iter(functions(packet))
    return all(name in remaining for name in names)


def brief(packet):
    verdict = {name: value for name, value in packet["verdict"].items() if value}
    return (
        f"#{packet['id']} {packet['relation'] or ''} {packet['parent'] or ''} {packet['flow']} "
        f"{packet['links']} "
        f"complete={packet['complete']} {verdict}\n    {' '.join(functions(packet)[-25:])}"
    )


class Trace:
    """A running `pktrace --json`."""

    def __init__(self, arguments, folder, command=None, program=PKTRACE):
        ready, self._errors = Path(folder, "ready"), Path(folder, "errors")
        self.records, self.packets, self.updates = [], [], []
        self._changed = threading.Condition()
        with self._errors.open("w") as errors:
            start = [*program, command] if command else program
            line = [*start, "--json", "--ready-file", ready, "--catch-up", "600", *map(str, arguments)]
            self.process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        wait_until(lambda: ready.exists() or self.process.poll() is not None, 600)
        assert ready.exists(), self.stderr

    def _read(self):
        for line in self.process.stdout:
            record = json.loads(line)
            with self._changed:
                self.records.append(record)
                {"packet": self.packets, "update": self.updates}.get(record["type"], []).append(record)
                self._changed.notify_all()

    def wait_for(self, condition, timeout=30):
        """`condition` gets the packets that have ended."""
        with self._changed:
            result = self._changed.wait_for(lambda: condition(self.packets), timeout)
        assert result, "\n".join([self.stderr, *map(brief, self.packets[-12:] + self.updates[-3:])])
        return result

    @contextlib.contextmanager
    def frozen(self):
        """So that pktrace learns of what happens meanwhile only afterwards."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        try:
            self.process.wait(120)
        finally:
            self.process.kill()
        self._reader.join()
        self.process.stdout.close()
        self._said = self.stderr

    @property
    def stderr(self):
        return self._errors.read_text() if self._errors.exists() else self._said

    @property
    def notices(self):
        return [record["text"] for record in self.records if record["type"] == "notice"]

    def is_whole(self, packet):
        """An interrupt during a probe can come in any test, and the packet may then lack hops."""
        return packet["verdict_complete"]

    @property
    def matched(self):
        return [packet for packet in self.packets if packet["matched"]]

    @property
    def header(self):
        self.wait_for(lambda _: self.records)
        return self.records[0]

    @property
    def summary(self):
        assert self.records[-1]["type"] == "summary", self.stderr
        return self.records[-1]


@contextlib.contextmanager
def tracing(*arguments, command=None, program=PKTRACE):
    with tempfile.TemporaryDirectory() as folder:
        trace = Trace(arguments, folder, command, program)
        try:
            yield trace
        finally:
            trace.stop()
        assert trace.process.returncode == 0, trace.stderr
