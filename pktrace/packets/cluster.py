"""What a cluster's listings have said: whose each address is, and the state of each service."""

from __future__ import annotations

from pktrace.model import Owner
from pktrace.stream.records import Names, Service

_MAX_OWNERS = 3  # of one address
_MAX_STATES = 8  # of one service


class Cluster:
    """Listings are far apart, so all that was true at some time is kept."""

    def __init__(self) -> None:
        self.owners: dict[str, Owner] = {}
        self.services: dict[str, list[Service]] = {}  # the latest last
        self._history: dict[str, list[Owner]] = {}

    def add(self, names: Names) -> None:
        for address, owner in (names.owners or {}).items():
            self._history[address] = all_owners = [
                *(each for each in self._history.get(address, ()) if each.name != owner.name),
                owner,
            ][-_MAX_OWNERS:]
            if len(all_owners) > 1:
                owner = Owner(owner.kind, " or ".join(each.name for each in all_owners))
            self.owners[address] = owner
        for name, service in (names.services or {}).items():
            earlier = (each for each in self.services.get(name, ()) if each != service)
            self.services[name] = [*earlier, service][-_MAX_STATES:]
