"""Keeps the kernel up to date on the namespaces, containers and pods that the filter names."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator

from pktrace.filter.needs import Needs
from pktrace.filter.ranges import text_prefix
from pktrace.filter.syntax.unknown import listing
from pktrace.kernel import bpf, containers, namespaces
from pktrace.model import HOST


class Places:
    """Bit N of a value in either map stands for the Nth of `needs.namespaces`."""

    def __init__(self, needs: Needs, map_fd: Callable[[str], int], *, drops: bool = False) -> None:
        """With `drops`, a container or pod never stands for the host's namespace."""
        self._needs, self._map_fd, self._drops = needs, map_fd, drops
        self._wanted = [namespaces.pinned(*wanted) for wanted in needs.namespaces]
        self._sets: dict[int, int] = {}
        self._written: dict[str, dict[bytes, int]] = {}
        self._said_to_share: set[str] = set()
        self.found: set[tuple[str, str]] = set()  # of the filter's names, as they were written

    @property
    def awaits_container(self) -> bool:
        """Some runtimes start the process after its network, and then no probe says that it is there."""
        return any(self._needs.destinations >> index & 1 for index in self._absent())

    def _absent(self) -> list[int]:
        indexes = range(len(self._wanted))
        return [index for index in indexes if not any(bits >> index & 1 for bits in self._sets.values())]

    def refresh(self) -> None:
        if not self._wanted:
            return
        directory = namespaces.Directory()
        self._sets = directory.sets(self._wanted)
        absent = self._absent()
        for index, (kind, text) in enumerate(self._needs.namespaces):
            if index not in absent and not (kind == "netns" and namespaces.is_inode(text)):
                self.found.add((kind, text))
        sets = dict(self._sets)
        if self._drops:
            for index in self._sharing():
                sets[namespaces.host_inode()] &= ~(1 << index)
        inodes = {struct.pack("I", inode): bits for inode, bits in sets.items() if inode < 2**32}
        self._write("netns_sets", inodes)
        if self._needs.destinations:
            self._write("destinations", self._destinations(directory))

    def _destinations(self, directory: namespaces.Directory) -> dict[bytes, int]:
        from pktrace.kernel.addresses import addresses_in, as_ipv6

        found: dict[bytes, int] = {}
        for inode, bits in self._sets.items():
            if bits & self._needs.destinations and inode != namespaces.host_inode():
                for key in map(as_ipv6, addresses_in(directory, inode)):
                    found[key] = found.get(key, 0) | bits & self._needs.destinations
        return found

    def _write(self, name: str, entries: dict[bytes, int]) -> None:
        for key in self._written.get(name, {}).keys() - entries.keys():
            with contextlib.suppress(OSError):
                bpf.delete_from_map(self._map_fd(name), key)
        for key, bits in entries.items():
            with contextlib.suppress(OSError):  # the map is full
                bpf.update_map(self._map_fd(name), key, struct.pack("I", bits))
        self._written[name] = entries

    def _sharing(self) -> dict[int, str]:
        bits, wanted = self._sets.get(namespaces.host_inode(), 0), enumerate(self._needs.namespaces)
        return {at: f"{kind} {text!r}" for at, (kind, text) in wanted if kind != "netns" and bits >> at & 1}

    def in_host_network(self) -> list[str]:
        """The containers and pods that have no network of their own."""
        return list(self._sharing().values())

    def new_in_host_network(self) -> Iterator[str]:
        """A notice for each, once."""
        so = (
            "its packets cannot be told from the host's, and none is dropped. Filter on its ports instead"
            if self._drops
            else "the host's packets match too"
        )
        for name in self.in_host_network():
            if name not in self._said_to_share:
                self._said_to_share.add(name)
                yield f"The {name} uses the host's network, so {so}."

    def notices(self) -> Iterator[str]:
        absent = self._absent()
        for index, (kind, text) in enumerate(self._needs.namespaces):
            if index in absent and (kind, text) == ("netns", HOST):
                yield (
                    "The host's own namespace cannot be seen from this container, so `host` matches nothing. "
                    "Start the container with --pid=host, or give the namespace's inode."
                )
            elif index in absent:
                yield _not_there(kind, text, _names_of(kind))
        yield from self.new_in_host_network()
        devices = namespaces.Directory().devices() if self._needs.devices else set()
        for pattern in self._needs.devices:
            if not any(
                f"{name}\0".encode(errors="replace").startswith(text_prefix(pattern)) for name in devices
            ):
                yield _not_there("device", pattern, devices)


def _names_of(kind: str) -> set[str]:
    directory = namespaces.Directory()
    identities = [identity for found in directory.containers().values() for identity in found]
    if kind == "netns":
        return {HOST, *directory.named.values(), *(identity.name() or "" for identity in identities)}
    return containers.names_of(kind, identities)


def _not_there(kind: str, text: str, names: set[str]) -> str:
    others = f"There are: {listing(text, names)}." if names else f"There is no {kind} at all."
    return f"There is no {kind} {text!r} now. It will be traced if it appears. {others}"
