"""Looks up what the kernel's events refer to, while it still exists, for the stream's tables of names."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pktrace import abi
from pktrace.collect import namespaces, processes
from pktrace.forms import text
from pktrace.kernel.host import read_text
from pktrace.stream.records import read_rule, rule_key

MAX_WATCHED = 256  # namespaces whose devices' counters are read
LOOKUP_SHARE = 0.1  # of the time, for each kind of slow lookup: nobody reads the ring meanwhile
LOOKUP_BURST_SECONDS = 10.0
Tables = dict[str, dict[Any, Any]]


class Budget:
    def __init__(self) -> None:
        self._rested_at = 0.0  # when the lookups so far will have been paid for

    def allows(self) -> bool:
        return (self._rested_at - time.monotonic()) * LOOKUP_SHARE < LOOKUP_BURST_SECONDS

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._rested_at = max(self._rested_at, started) + (time.monotonic() - started) / LOOKUP_SHARE


class Lookups:
    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}  # by cookie, which unlike an inode is never reused
        self._chains: dict[tuple[int, int, int, str, str], dict[int, str]] = {}
        self._sockets: set[int] = set()
        self._socket_budget, self._rule_budget = Budget(), Budget()
        # Remembered, so that a namespace that is deleted just after its packet keeps its name.
        self._directory = namespaces.Directory()
        self._counters: dict[int, tuple[str, dict[str, int]]] = {}
        self._backlog_drops = _backlog_drops()
        for inode in list(self._directory.named)[:MAX_WATCHED]:
            self._watch(self._directory, inode)
        self._watch(self._directory, namespaces.own_inode())

    def _watch(self, directory: namespaces.Directory, inode: int) -> None:
        if inode not in self._counters and len(self._counters) < MAX_WATCHED:
            self._counters[inode] = (directory.name(inode) or str(inode), _device_drops(directory, inode))

    def resolve(self, events: Iterable[bytes]) -> Tables:
        tables: Tables = {}
        directory = None
        for event in events:
            if event[0] == abi.EVENT_SYMBOL:
                symbol = abi.SYMBOL_EVENT.read(event)
                tables.setdefault("symbols", {})[symbol.address] = text(symbol.name)
            elif event[0] == abi.EVENT_SOCKET:
                self._sockets.add(abi.SOCKET_EVENT.read(event).inode)
            elif event[0] == abi.EVENT_NAMESPACE:
                directory = directory or namespaces.Directory()
                self._name_namespace(event, directory, tables)
            elif event[0] == abi.EVENT_NEW_RULE:
                directory = directory or namespaces.Directory()
                self._read_rule(event, directory, tables)
        if self._sockets and self._socket_budget.allows():
            with self._socket_budget.spending():
                tables["sockets"] = processes.socket_owners(self._sockets)
            self._sockets.clear()
        return tables

    def _name_namespace(self, event: bytes, directory: namespaces.Directory, tables: Tables) -> None:
        announced = abi.NAMESPACE_EVENT.read(event)
        inode, cookie = announced.inode, announced.cookie
        self._inodes[cookie] = inode
        if len(self._inodes) > 16 * MAX_WATCHED:
            del self._inodes[next(iter(self._inodes))]
        earlier = self._directory.named.pop(inode, None)
        if name := directory.name(inode) or (None if directory.path(inode) else earlier):
            tables.setdefault("namespaces", {})[cookie] = name
        self._watch(directory, inode)

    def _read_rule(self, event: bytes, directory: namespaces.Directory, tables: Tables) -> None:
        from pktrace.collect import rules

        rule, table, chains = read_rule(event)
        key = (rule.netns_cookie, rule.generation, rule.family, table, chains[-1])
        inode = self._inodes.get(rule.netns_cookie, 0)
        if key not in self._chains and self._rule_budget.allows() and (path := directory.path(inode)):
            if len(self._chains) > MAX_WATCHED:
                self._chains.clear()
            with contextlib.suppress(OSError), self._rule_budget.spending(), namespaces.entered(path, inode):
                self._chains[key] = rules.chain_texts(*key[1:])
        if found := self._chains.get(key, {}).get(rule.handle):
            tables.setdefault("rules", {})[rule_key(rule, table)] = found

    def device_drops(self) -> dict[str, int]:
        """How much the counters of frames that may never have become packets rose during the trace."""
        directory = namespaces.Directory()
        rises = {"backlog dropped": _backlog_drops() - self._backlog_drops}
        for inode, (name, before) in self._counters.items():
            for counter, value in _device_drops(directory, inode).items():
                rises[f"{name} {counter}"] = value - before.get(counter, 0)
        return {counter: rise for counter, rise in rises.items() if rise > 0}


def _backlog_drops() -> int:
    return sum(int(line.split()[1], 16) for line in read_text("/proc/net/softnet_stat").splitlines())


def _device_drops(directory: namespaces.Directory, inode: int) -> dict[str, int]:
    counters = {}
    if path := directory.path(inode):
        with contextlib.suppress(OSError), namespaces.entered(path, inode):
            for line in read_text("/proc/thread-self/net/dev").split("\n")[2:-1]:
                device, _, numbers = line.rpartition(":")
                values = numbers.split()
                for name, column in (
                    ("rx_errors", 2),
                    ("rx_dropped", 3),
                    ("tx_errors", 10),
                    ("tx_dropped", 11),
                ):
                    counters[f"{device.strip()} {name}"] = int(values[column])
    return counters
