"""What a recording says of the containers and pods that a filter names."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pktrace import typed
from pktrace.filter.needs import needs_of
from pktrace.filter.tree import Namespace, Tree
from pktrace.kernel.containers import Identity
from pktrace.model import Packet
from pktrace.stream.records import Kind, Names, Record, Start, Tenants


def netns_name(text: str) -> str:
    return re.sub("^(/var)?/run/netns/", "", text)


class RecordedPlaces:
    """It must `learn` each record before the packets that follow it are matched."""

    def __init__(self, parsed: Tree) -> None:
        self._needs = needs_of(parsed)
        self._is_listed = False  # an older recording does not list containers
        self._tenants: dict[tuple[int, int], Tenants] = {}  # by host and inode
        self._names: dict[Namespace, set[str]] = {
            t: set() for t in self._needs.namespaces if t.kind != "netns"
        }
        self._inodes: dict[Namespace, set[str]] = {}
        self._destinations: dict[str | None, frozenset[Namespace]] = {}

    def learn(self, source: int, record: Record) -> None:
        if not self._names or record.kind not in (Kind.START, Kind.NAMES):
            return
        is_start = record.kind == Kind.START
        names = typed.loads(Start, record.payload).names if is_start else typed.loads(Names, record.payload)
        if names.containers is None:
            return
        self._is_listed = True
        for inode, tenants in names.containers.items():
            self._tenants.pop((source, inode), None)
            if tenants.identities:
                self._tenants[source, inode] = tenants
        self._index()

    def _index(self) -> None:
        """A name stays its container's for good. An inode or an address may pass to another."""
        self._inodes, self._destinations = {}, {}
        for (_, inode), tenants in self._tenants.items():
            for index, test in enumerate(self._needs.namespaces):
                if test in self._names and any(
                    Identity(*each).is_called(*test) for each in tenants.identities
                ):
                    self._names[test].update({tenants.netns} - {str(inode)})
                    self._inodes.setdefault(test, set()).add(str(inode))
                    for address in tenants.addresses if self._needs.destinations >> index & 1 else ():
                        self._destinations[address] = self._destinations.get(address, frozenset()) | {test}

    def is_home_of(self, test: Namespace, netns: str) -> bool:
        if self._is_listed:
            return netns in self._names[test] or netns in self._inodes.get(test, ())
        return identity_behind(netns).is_called(*test)

    def bound_for(self, packet: Packet) -> frozenset[Namespace]:
        """The containers and pods to whose address it was sent, before or after a rewrite."""
        ends = (headers.flow for headers in (packet.headers, packet.last_headers) if headers)
        found = (self._destinations.get(flow.dst, ()) for flow in ends if flow.proto != "arp")
        return frozenset(test for tests in found for test in tests)

    def notices(self) -> Iterator[str]:
        """Once all has been read."""
        if self._names and not self._is_listed:
            yield (
                "This recording does not list containers. One is known only by its namespace's name, and "
                "what was bound for it and did not arrive is left out. Record again for that."
            )


def identity_behind(netns: str) -> Identity:
    """A namespace is named after its pod, its container, or the start of that one's id."""
    if "/" in netns:
        return Identity(pod=netns)
    return Identity(container_id=netns if re.fullmatch("[0-9a-f]{12}", netns) else "", container=netns)
