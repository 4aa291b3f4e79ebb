"""The services that the host has or uses, in any of its namespaces. No scan may hide a drop of theirs."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from collections.abc import Iterator
from typing import Callable

from pktrace import abi
from pktrace.kernel import namespaces, processes
from pktrace.kernel.addresses import own_addresses
from pktrace.subsystems.transport.resolver import name_servers

SHARE, SHARE_IN_NOISE = 0.001, 0.01  # of a CPU
INTERVAL_SECONDS, INTERVAL_IN_NOISE_SECONDS = 30.0, 2.0
MEMORY_SECONDS = 3600.0  # a service that has died is the one that matters most
MAX_PEERS = 256  # of one namespace
MAX_ATTEMPTS = 32  # more that have not been answered are a scan from this host
_PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_Service = tuple[str, str, int]  # a protocol, an address and a port


class Services:
    """`publish` tells the kernel that a service has come or gone."""

    def __init__(self, publish: Callable[[bytes, bool], None]) -> None:
        self._publish = publish
        self._seen_at: dict[bytes, float] = {}  # the longest unseen first
        self._read_at = self._cost = 0.0
        self._read()

    def has(self, protocol: int, address: bytes, port: int) -> bool:
        """An IPv4 address is padded with zeros."""
        return abi.SERVICE_KEY.pack(abi.ServiceKey(address, port, protocol)) in self._seen_at

    def refresh(self, *, is_noisy: bool) -> None:
        least, share = (INTERVAL_IN_NOISE_SECONDS, SHARE_IN_NOISE) if is_noisy else (INTERVAL_SECONDS, SHARE)
        if time.monotonic() - self._read_at >= max(least, self._cost / share):
            self._read()

    def _read(self) -> None:
        started, directory, now = time.thread_time(), namespaces.Directory(), time.monotonic()
        own: dict[_Service, None] = {}
        used: dict[_Service, None] = {}
        for inode in directory.inodes():
            with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
                for service, is_own in _here(directory):
                    (own if is_own else used)[service] = None
        keys = list(filter(None, map(_key, {**own, **used})))[: abi.MAX_SERVICES]
        new = [key for key in keys if self._seen_at.pop(key, None) is None]
        for key, seen_at in list(self._seen_at.items()):
            if now - seen_at >= MEMORY_SECONDS or len(self._seen_at) + len(keys) > abi.MAX_SERVICES:
                del self._seen_at[key]
                self._publish(key, False)
        self._seen_at.update(dict.fromkeys(keys, now))
        for key in new:
            self._publish(key, True)
        self._read_at, self._cost = now, time.thread_time() - started


def _key(service: _Service) -> bytes | None:
    with contextlib.suppress(ValueError):  # resolv.conf may have anything
        packed = ipaddress.ip_address(service[1].partition("%")[0]).packed
        return abi.SERVICE_KEY.pack(abi.ServiceKey(packed, service[2], _PROTOCOLS[service[0]]))
    return None


def _here(directory: namespaces.Directory) -> Iterator[tuple[_Service, bool]]:
    """Each with whether it is this namespace's own."""
    addresses = ["127.0.0.1", "::1", *own_addresses()]
    for proto in _PROTOCOLS:
        rows = list(processes.sockets_here(proto))
        bound = {each.local for each in rows if not each.peer[1]}
        for address, port in bound:
            is_any = address in ("0.0.0.0", "::")
            for each in addresses if is_any else [address]:
                if ":" in address or ":" not in each:
                    yield (proto, each, port), True
        ports = {port for _, port in bound}
        calls = [(peer, state) for local, peer, state, _ in rows if peer[1] and local[1] not in ports]
        peers = list(dict.fromkeys(peer for peer, state in calls if state != processes.SYN_SENT))[:MAX_PEERS]
        attempts = {peer for peer, state in calls if state == processes.SYN_SENT}
        peers += attempts if len(attempts) <= MAX_ATTEMPTS else ()
        peers += ((address, 53) for address in name_servers(directory))
        yield from (((proto, *peer), False) for peer in peers)
