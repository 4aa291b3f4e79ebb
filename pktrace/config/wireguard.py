"""WireGuard's devices and peers, from `wg show all dump` without its secrets."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.config.addresses import covers, network_of

_NONE = "(none)"


def short(key: str) -> str:
    return f"{key[:8]}..." if key else "none"


class Peer(NamedTuple):
    dev: str
    key: str
    has_preshared_key: bool
    address: str  # of its endpoint, or empty
    port: str
    allowed: tuple[str, ...]

    def __str__(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        endpoint = f" endpoint {host}:{self.port}" if self.address else ""
        allowed = ",".join(self.allowed[:4]) + ",..." * (len(self.allowed) > 4)
        return f"{self.dev} peer {short(self.key)}{endpoint} allowed-ips {allowed or 'none'}"

    def length_for(self, address: str | None) -> int:
        """Of the longest of its AllowedIPs that covers the address, or -1."""
        networks = (network_of(each) for each in self.allowed if covers(each, address))
        return max((each.prefixlen for each in networks if each), default=-1)


class WireGuard(NamedTuple):
    dev: str
    key: str  # the public one
    port: str
    mark: int
    peers: list[Peer]

    def __str__(self) -> str:
        mark = f" fwmark {self.mark:#x}" if self.mark else ""
        return f"{self.dev} public-key {short(self.key)} listen-port {self.port}{mark}"

    def peer_for(self, address: str | None) -> Peer | None:
        best = max(self.peers, key=lambda peer: peer.length_for(address), default=None)
        return best if best and best.length_for(address) >= 0 else None

    def peer_with(self, key: str) -> Peer | None:
        return next((each for each in self.peers if each.key == key), None)


def parse(listing: str) -> dict[str, WireGuard]:
    """Raises ValueError or KeyError for what `wg` cannot have printed."""
    devices = {}
    for line in listing.splitlines():
        dev, *row = ("" if word == _NONE else word for word in line.split("\t"))
        if len(row) == 4:
            devices[dev] = WireGuard(dev, row[1], row[2], 0 if row[3] == "off" else int(row[3], 0), [])
        else:
            key, preshared, endpoint, allowed, *_ = row
            address, _, port = endpoint.rpartition(":")
            prefixes = tuple(filter(None, allowed.split(",")))
            devices[dev].peers.append(Peer(dev, key, bool(preshared), address.strip("[]"), port, prefixes))
    return devices
