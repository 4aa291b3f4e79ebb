"""Lists the host's containers, namespaces and devices, for `report` and for expectations."""

from __future__ import annotations

from collections.abc import Iterable

from pktrace.collect.queries.budget import Budget
from pktrace.kernel import namespaces
from pktrace.kernel.containers import Identity
from pktrace.stream.records import Tenants

_MAX_TOLD = 1 << 16


class Census:
    """Tells a place that saw no packet from one that never existed."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str]] = set()
        self._budget = Budget()  # nobody reads the ring meanwhile

    def news(self, found: Iterable[tuple[str, str]], thorough: bool) -> dict[str, list[str]]:
        """By kind. Only a `thorough` look goes through the processes, for namespaces without a name."""
        now = set(found)
        if self._budget.allows():
            with self._budget.spending():
                directory = namespaces.Directory()
                inodes = directory.inodes() if thorough else {*directory.named, namespaces.own_inode()}
                now.update(("netns", name) for name in (*map(str, inodes), *directory.named.values()))
                now.update(("device", name) for name in directory.devices(inodes))
        news: dict[str, list[str]] = {}
        for kind, name in sorted(now - self._told):
            news.setdefault(kind, []).append(name)
        self._told = now | self._told if len(self._told) < _MAX_TOLD else now
        return news


class Inventory:
    """So that `report` can take --container and --pod."""

    def __init__(self) -> None:
        self._told: dict[int, Tenants] = {}
        self._budget = Budget()  # nobody reads the ring meanwhile

    def changes(self) -> dict[int, Tenants]:
        """By a namespace's inode. One that has gone is left with no tenants."""
        if not self._budget.allows():
            return {}
        with self._budget.spending():
            directory = namespaces.Directory()
            now = {
                inode: _tenants(directory, inode, identities)
                for inode, identities in directory.containers().items()
            }
        before, self._told = self._told, now
        gone = dict.fromkeys(before.keys() - now.keys(), Tenants("", [], []))
        return gone | {inode: tenants for inode, tenants in now.items() if before.get(inode) != tenants}


def _tenants(directory: namespaces.Directory, inode: int, identities: set[Identity]) -> Tenants:
    from pktrace.kernel.addresses import addresses_in

    addresses = [] if inode == namespaces.host_inode() else addresses_in(directory, inode)
    return Tenants(directory.name(inode) or str(inode), sorted(identities), addresses)
