"""IPVS's services, from /proc/net/ip_vs. They print as `ipvsadm -Ln` has them."""

from __future__ import annotations

from ipaddress import ip_address
from typing import NamedTuple

from pktrace.model import Flow
from pktrace.words import endpoint


class Server(NamedTuple):
    address: str
    port: int
    method: str
    weight: int


class Service(NamedTuple):
    proto: str
    address: str
    port: int
    servers: list[Server]

    def __str__(self) -> str:
        return f"{self.proto.upper()} {endpoint(self.address, self.port)}"

    def line_of(self, server: Server) -> str:
        return f"{self} -> {endpoint(server.address, server.port)} {server.method} weight {server.weight}"

    def misses(self, flow: Flow) -> list[str]:
        pairs = {"protocol": (self.proto, flow.proto), "address": (self.address, flow.dst)}
        missed = [name for name, (mine, its) in pairs.items() if mine != its]
        return missed + ["port"] * (self.port not in (0, flow.dport))


def _endpoint(text: str) -> tuple[str, int]:
    address, _, port = text.rpartition(":")
    return str(ip_address(address.strip("[]") if "[" in address else int(address, 16))), int(port, 16)


def parse(listing: str) -> list[Service]:
    """Those that go by a mark are left out."""
    services: list[Service] = []
    servers: list[Server] = []
    for words in map(str.split, listing.splitlines()[3:]):
        if words[0] == "->":
            servers.append(Server(*_endpoint(words[1]), words[2], int(words[3])))
        else:
            servers = []
            services += [Service(words[0].lower(), *_endpoint(words[1]), servers)] if ":" in words[1] else []
    return services
