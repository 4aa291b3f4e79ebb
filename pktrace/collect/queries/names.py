"""Looks up what the kernel's events refer to, while it still exists, for the stream's tables of names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, Callable

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.forms import text
from pktrace.kernel import namespaces, processes
from pktrace.kernel.host import read_text

MAX_WATCHED = 256  # namespaces whose devices' counters are read
Tables = dict[str, Any]  # fields of Names
Owner = tuple[int, str]  # a pid and a name


class Lookups:
    """`sender_of` gives the process that the kernel has seen sending on a socket."""

    def __init__(self, sender_of: Callable[[int], Owner | None] = lambda _inode: None) -> None:
        self._sender_of = sender_of
        self._sockets: set[int] = set()
        self._socket_budget = Budget()  # nobody reads the ring meanwhile
        # Remembered, so that a namespace that is deleted just after its packet keeps its name.
        self._directory = namespaces.Directory()
        self._counters: dict[int, tuple[str, dict[str, int]]] = {}
        self._backlog_drops = _backlog_drops()
        for inode in list(self._directory.named)[:MAX_WATCHED]:
            self._watch(self._directory, inode)
        self._watch(self._directory, namespaces.own_inode())

    def _watch(self, directory: namespaces.Directory, inode: int) -> None:
        if inode not in self._counters and len(self._counters) < MAX_WATCHED:
            self._counters[inode] = (directory.name(inode) or str(inode), device_counters(directory, inode))

    def resolve(self, events: Iterable[bytes]) -> Tables:
        tables: Tables = {}
        directory = None
        for event in events:
            if event[0] == abi.EVENT_SYMBOL:
                symbol = abi.SYMBOL_EVENT.read(event)
                tables.setdefault("symbols", {})[symbol.address] = text(symbol.name)
            elif event[0] == abi.EVENT_SOCKET:
                # Most have answered by now, which spares a search through every process's descriptors.
                if owner := self._sender_of(inode := abi.SOCKET_EVENT.read(event).inode):
                    tables.setdefault("sockets", {})[inode] = owner
                else:
                    self._sockets.add(inode)
            elif event[0] == abi.EVENT_NAMESPACE:
                directory = directory or namespaces.Directory()
                self._name_namespace(event, directory, tables)
        if self._sockets and self._socket_budget.allows():
            with self._socket_budget.spending():
                tables.setdefault("sockets", {}).update(processes.socket_owners(self._sockets))
            self._sockets.clear()
        return tables

    def _name_namespace(self, event: bytes, directory: namespaces.Directory, tables: Tables) -> None:
        announced = abi.NAMESPACE_EVENT.read(event)
        inode, cookie = announced.inode, announced.cookie
        earlier = self._directory.named.pop(inode, None)
        if name := directory.name(inode) or (None if directory.path(inode) else earlier):
            tables.setdefault("namespaces", {})[cookie] = name
        if (words := directory.way_in(inode)) is not None:
            tables.setdefault("ways_in", {})[name or str(inode)] = words
        self._watch(directory, inode)

    def device_drops(self) -> dict[str, int]:
        """How much the counters of frames that may never have become packets rose during the trace."""
        directory = namespaces.Directory()
        rises = {"backlog dropped": _backlog_drops() - self._backlog_drops}
        for inode, (name, before) in self._counters.items():
            for counter, value in device_counters(directory, inode).items():
                rises[f"{name} {counter}"] = value - before.get(counter, 0)
        return {counter: rise for counter, rise in rises.items() if rise > 0}


def _backlog_drops() -> int:
    return sum(int(line.split()[1], 16) for line in read_text("/proc/net/softnet_stat").splitlines())


def device_counters(directory: namespaces.Directory, inode: int) -> dict[str, int]:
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
