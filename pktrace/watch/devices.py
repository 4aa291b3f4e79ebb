"""Drops that never reach the tracepoint, from the devices' own counters."""

from __future__ import annotations

import time
from typing import NamedTuple

from pktrace.collect.queries.names import device_counters
from pktrace.findings.detectors.devices import COUNTED
from pktrace.findings.observation import Observation
from pktrace.kernel import namespaces
from pktrace.model import HostNamespace

INTERVAL_SECONDS = 10.0
SHARE = 0.001  # of a CPU: with many namespaces or processes, the interval grows
QUIET_SECONDS = 600.0  # after which a counter that rises again is reported again


class Rise(NamedTuple):
    counter: str
    netns: str
    dev: str
    packets: int
    observation: Observation | None  # None while it goes on rising
    way_in: list[str] | None


class Devices:
    def __init__(self, host: str) -> None:
        self._host = host
        self._values: dict[tuple[int, str], int] = {}
        self._rose_at: dict[tuple[int, str], float] = {}
        self._directory = namespaces.Directory()
        self._rises: dict[tuple[int, str], int] = {}
        self._seen_before = self._seen = 0
        self.due_at = 0.0
        self.read()

    def read(self) -> None:
        """The kernel's tallies are to be read after this, so that they have every drop that it has."""
        started, self._directory = time.thread_time(), namespaces.Directory()
        values = {
            (inode, name): value
            for inode in self._directory.inodes()
            for name, value in device_counters(self._directory, inode).items()
        }
        # A device that is new here may have brought its counts from another namespace.
        rises = ((key, value - self._values.get(key, value)) for key, value in values.items())
        self._rises, self._values = {key: rise for key, rise in rises if rise > 0}, values
        self._rose_at = {key: at for key, at in self._rose_at.items() if key in values}
        self.due_at = time.monotonic() + max(INTERVAL_SECONDS, (time.thread_time() - started) / SHARE)

    def note_drops(self, count: int) -> None:
        """Of the tracepoint, which a device may have counted too, even one in another namespace."""
        self._seen += count

    def unexplained(self, now: float) -> list[Rise]:
        """What the last reading found, less all that the tracepoint's drops could account for."""
        # Those that came between the last reading and its tallies were noted one interval early.
        seen, self._seen_before, self._seen = self._seen + self._seen_before, self._seen, 0
        found = []
        for (inode, name), rise in self._rises.items():
            if rise > seen:
                dev, _, counter = name.rpartition(" ")
                netns = self._directory.spoken(inode)
                is_news = now - self._rose_at.get((inode, name), now - QUIET_SECONDS) >= QUIET_SECONDS
                self._rose_at[inode, name] = now
                observation = self._observe(inode, dev, counter, rise - seen) if is_news else None
                found.append(
                    Rise(counter, netns, dev, rise - seen, observation, self._directory.way_in(inode))
                )
        return found

    def _observe(self, inode: int, dev: str, counter: str, packets: int) -> Observation:
        name, now_ns = self._directory.name(inode) or str(inode), time.time_ns()
        netns = HostNamespace(name) if self._directory.spoken(inode) != name else name
        found = Observation(
            COUNTED[counter], self._host, netns, now_ns, now_ns, {"dev": dev, "counter": counter}
        )
        found.packets = packets
        return found
