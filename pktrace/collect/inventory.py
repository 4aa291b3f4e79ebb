"""Lists the host's containers in a recording, so that `report` can take --container and --pod."""

from __future__ import annotations

from pktrace.collect.budget import Budget
from pktrace.kernel import namespaces
from pktrace.kernel.containers import Identity
from pktrace.stream.records import Tenants


class Inventory:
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
