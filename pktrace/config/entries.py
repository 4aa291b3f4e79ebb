"""Single lines of a namespace's configuration. Each prints much as its tool does."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.words import endpoint


class Address(NamedTuple):
    address: str
    length: int
    dev: str

    @property
    def prefix(self) -> str:
        return f"{self.address}/{self.length}"

    def __str__(self) -> str:
        return f"{self.prefix} dev {self.dev}"


class Vlan(NamedTuple):
    first: int
    last: int
    is_pvid: bool
    is_untagged: bool

    def __str__(self) -> str:
        numbers = str(self.first) if self.first == self.last else f"{self.first}-{self.last}"
        return f"vid {numbers}{' pvid' * self.is_pvid}{' untagged' * self.is_untagged}"


class Neighbour(NamedTuple):
    address: str
    dev: str
    mac: str  # empty until it is resolved
    is_permanent: bool

    def __str__(self) -> str:
        return f"{self.address} dev {self.dev} lladdr {self.mac}{' PERMANENT' * self.is_permanent}"


class Forwarding(NamedTuple):
    """An entry of a bridge or a VXLAN device that somebody has configured."""

    mac: str
    dev: str
    remote: str
    more: str

    def __str__(self) -> str:
        return " ".join(
            filter(None, (self.mac, "dev", self.dev, self.remote and f"dst {self.remote}", self.more))
        )


class Listener(NamedTuple):
    proto: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"{self.proto} {endpoint(self.address, self.port)}"
