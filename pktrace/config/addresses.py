"""Addresses and prefixes as the tools print them. Whatever is neither covers nothing."""

from __future__ import annotations

from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network

_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")


@lru_cache(maxsize=4096)
def network_of(prefix: str | None) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(prefix or "", strict=False)
    except ValueError:
        return None


def version_of(address: str | None) -> int:
    return 6 if ":" in (address or "") else 4


def common_bits(prefix: str, address: str | None) -> int:
    """How many leading bits they share; -1 for another family."""
    one, other = network_of(prefix), network_of(address)
    if not one or not other or one.version != other.version:
        return -1
    return one.max_prefixlen - (int(one.network_address) ^ int(other.network_address)).bit_length()


def covers(prefix: str, address: str | None) -> bool:
    network = network_of(prefix)
    return network is not None and common_bits(prefix, address) >= network.prefixlen


def is_link_local(address: str) -> bool:
    return address.startswith("fe80:")


def is_private(address: str | None) -> bool:
    return any(covers(each, address) for each in _PRIVATE)


def is_specified(address: str | None) -> bool:
    return address not in (None, "0.0.0.0", "::")
