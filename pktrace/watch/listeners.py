"""Listeners that are full, or have no route for an answer. Only counters show that they drop SYNs."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.findings.detectors.drops import DROPPED, of_verdict
from pktrace.findings.detectors.failures import stated
from pktrace.findings.facts import Endpoint, Subject
from pktrace.findings.observation import Observation
from pktrace.kernel import namespaces
from pktrace.kernel.addresses import own_addresses
from pktrace.kernel.connections import listener_drops
from pktrace.kernel.host import read_text
from pktrace.model import Header, HostNamespace
from pktrace.subsystems.framework import wording
from pktrace.subsystems.framework.declarations import Cause
from pktrace.subsystems.ip.routing import NO_WAY_BACK
from pktrace.subsystems.transport.handshake import ACCEPT_QUEUE_FULL, SYN_QUEUE_FULL

INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 10.0, 60.0
SHARE = 0.0003  # of a CPU
_COUNTERS = {"ListenOverflows": ACCEPT_QUEUE_FULL, "TCPReqQFullDrop": SYN_QUEUE_FULL}
_NET = "/proc/thread-self/net"
_ALL_DROPS, _UNROUTED, _UNROUTED6 = "ListenDrops", "OutNoRoutes", "Ip6OutNoRoutes"
_BY_THE_COUNTERS = (
    "This is inferred: its listener dropped SYNs while it had room, and lookups of a route failed as often."
)


class Overflow(NamedTuple):
    cause: Cause
    netns: str
    way_in: list[str] | None
    listener: Endpoint | None  # None if it has gone
    inode: int  # of its socket
    packets: int
    since_ns: int  # it happened between these two
    until_ns: int
    addresses: frozenset[str]  # of its namespace

    def is_at(self, service: Endpoint) -> bool:
        if not self.listener or service.port != self.listener.port:
            return False
        is_any = self.listener.address in ("0.0.0.0", "::")
        return service.address in self.addresses if is_any else service.address == self.listener.address

    def observe(self, header: Header, since_ns: int) -> Observation:
        netns, way_in = self.netns, header.way_in
        if self.cause is NO_WAY_BACK:  # the counters do not name the client
            address = str(self.listener.address) if self.listener else ""
            ip = "ip -6" if ":" in address and address != "::" else "ip"
            verdict = stated(NO_WAY_BACK, netns, way_in, "dropped", ip=ip, src="", dst="")._replace(
                inferred=True,
                explanation=_BY_THE_COUNTERS,
                check=wording.commands(f"{ip} rule show; {ip} route show table all", {}, netns, way_in),
            )
        else:
            verdict = stated(self.cause, netns, way_in, "dropped")
        found = of_verdict(DROPPED, verdict, header.host, (since_ns, self.until_ns))
        found.packets, found.subjects = self.packets, {Subject(self.listener, "tcp"): None}
        return found


class _Reading(NamedTuple):
    counters: dict[str, int]
    drops: dict[int, int]  # by the inode of each listener, when a counter last rose


class Listeners:
    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}
        self._read_at = self._cost = 0.0
        self._read_ns = 0
        self.read()

    @property
    def due_at(self) -> float:
        return self._read_at + min(max(INTERVAL_SECONDS, self._cost / SHARE), MAX_INTERVAL_SECONDS)

    def read(self) -> list[Overflow]:
        started, directory, now_ns = time.thread_time(), namespaces.Directory(), time.time_ns()
        found: list[Overflow] = []
        inodes = directory.inodes()
        self._readings = {inode: each for inode, each in self._readings.items() if inode in inodes}
        for inode in inodes:
            with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
                found += self._read_here(directory, inode)
        self._read_at, self._read_ns, self._cost = time.monotonic(), now_ns, time.thread_time() - started
        return found

    def _read_here(self, directory: namespaces.Directory, inode: int) -> Iterator[Overflow]:
        before, counters = self._readings.get(inode, _Reading({}, {})), _counters()
        rises = {name: value - before.counters.get(name, 0) for name, value in counters.items()}
        if not any(rises.get(name) for name in (*_COUNTERS, _ALL_DROPS)):
            self._readings[inode] = before._replace(counters=counters)
            return
        listeners = list(listener_drops())
        self._readings[inode] = _Reading(counters, {each.inode: each.drops for each in listeners})
        name = directory.name(inode) or str(inode)
        netns = HostNamespace(name) if directory.spoken(inode) != name else name
        # A listener also counts stray segments, so the one that has dropped most is taken.
        risen = [each for each in listeners if each.drops > before.drops.get(each.inode, 0)]
        worst = max(risen, key=lambda e: (e.is_full, e.drops - before.drops.get(e.inode, 0)), default=None)
        addresses = list(own_addresses())
        by_cause = [(cause, rises.get(counter, 0)) for counter, cause in _COUNTERS.items()]
        if worst:
            by_cause.append((NO_WAY_BACK, _unrouted(rises, worst.address, addresses)))
        for cause, rise in by_cause if self._read_ns else ():
            if rise > 0:
                yield Overflow(
                    cause,
                    netns,
                    directory.way_in(inode),
                    Endpoint(worst.address, worst.port) if worst else None,
                    worst.inode if worst else 0,
                    rise,
                    self._read_ns,
                    time.time_ns(),
                    frozenset(("127.0.0.1", "::1", *addresses)),
                )


def _unrouted(rises: dict[str, int], listener: str, addresses: list[str]) -> int:
    """SYNs dropped although there was room, if as many lookups of a route have failed.

    An ICMP error for a SYN-ACK counts as such a drop too, and without IPv6 every lookup for that fails.
    """
    dropped = rises.get(_ALL_DROPS, 0) - sum(rises.get(name, 0) for name in _COUNTERS)
    failed = rises.get(_UNROUTED, 0) if ":" not in listener or listener == "::" else 0
    failed += rises.get(_UNROUTED6, 0) if ":" in listener and any(":" in each for each in addresses) else 0
    return dropped if failed >= dropped else 0


def _counters() -> dict[str, int]:
    wanted = (*_COUNTERS, _ALL_DROPS, _UNROUTED, _UNROUTED6)
    found: list[tuple[str, ...]] = []
    for table in ("netstat", "snmp"):
        found += zip(*map(str.split, read_text(f"{_NET}/{table}").splitlines()[:2]))
    found += re.findall(rf"({_UNROUTED6})\s+(\d+)", read_text(f"{_NET}/snmp6"))
    return {name: int(value) for name, value in found if name in wanted}
