"""Asks the host which sockets are bound to a port."""

# typed.py evaluates the annotations of answers, also on Python 3.9.
# ruff: noqa: UP045
from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple, Optional

from pktrace.kernel import namespaces, processes
from pktrace.kernel.host import run_tool
from pktrace.subsystems.framework.declarations import question

_MAX_NAMESPACES = 128
_MAX_SOCKETS = 16


class Binding(NamedTuple):
    address: str
    port: int
    inode: int
    peer: Optional[tuple[str, int]] = None
    owner: str = "A socket"
    device: Optional[str] = None  # empty for any, and None if `ss` did not say
    ipv6_only: Optional[bool] = None
    netns: Optional[str] = None  # if it is another


class Bindings(NamedTuple):
    sockets: list[Binding]


class Ports(NamedTuple):
    ports: list[int]


def _bound(proto: str) -> Iterator[Binding]:
    for each in processes.sockets_here(proto, without_connections=True):
        yield Binding(*each.local, inode=each.inode, peer=each.peer if each.peer[1] else None)


def listening() -> list[tuple[str, str, int]]:
    """The protocol, address and port of each socket that takes packets from anybody."""
    found = ((proto, each) for proto in ("tcp", "udp") for each in _bound(proto) if not each.peer)
    return list(dict.fromkeys((proto, each.address, each.port) for proto, each in found))


def _bound_elsewhere(proto: str) -> Iterator[tuple[int, Binding]]:
    """Each with its namespace."""
    directory = namespaces.Directory()
    inodes = dict.fromkeys([namespaces.init_inode(), *directory.named, *namespaces.first_processes()])
    for inode in [each for each in inodes if each not in (0, namespaces.own_inode())][:_MAX_NAMESPACES]:
        found = []
        with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
            found = [(inode, binding) for binding in _bound(proto) if not binding.peer]
        yield from found


def _with_owners(sockets: list[Binding]) -> Bindings:
    owners = processes.socket_owners({each.inode for each in sockets})
    names = {inode: f"{comm}[{pid}]" for inode, (pid, comm) in owners.items()}
    return Bindings([each._replace(owner=names.get(each.inode, each.owner)) for each in sockets])


# The ports come first, so that a scan of closed ports costs two questions, and starts no process.


@question(Ports)
def bound_ports(proto: str) -> Ports:
    return Ports(sorted({each.port for each in _bound(proto)}))


@question(Ports)
def ports_bound_elsewhere(proto: str) -> Ports:
    return Ports(sorted({each.port for _, each in _bound_elsewhere(proto)}))


@question(Bindings)
def sockets_on_port(proto: str, port: int) -> Bindings:
    found = sorted((each for each in _bound(proto) if each.port == port), key=lambda each: bool(each.peer))
    # Before `ss`, whose first run is slow enough for a short-lived process to be gone.
    sockets = {each.inode: each for each in _with_owners(found[:_MAX_SOCKETS]).sockets}
    states = "--listening" if proto == "tcp" else "--all"
    listing = run_tool("ss", "-Hne", f"--{proto}", states, "sport", "=", f":{port}") or ""
    # Only `ss` knows the device, and whether a socket for IPv6 takes IPv4.
    for row in re.finditer(r"(?m)^\S+ +\d+ +\d+ +[^%\s]+(?:%(\S+))?:\d+ .*?\bino:(\d+)(.*)", listing):
        if known := sockets.get(int(row[2])):
            only = re.search(r" v6only:(\d)", row[3])
            sockets[known.inode] = known._replace(
                device=row[1] or "", ipv6_only=only[1] == "1" if only else None
            )
    return Bindings(list(sockets.values()))


@question(Bindings)
def sockets_elsewhere(proto: str, port: int) -> Bindings:
    directory = namespaces.Directory()
    found = [(inode, each) for inode, each in _bound_elsewhere(proto) if each.port == port][:_MAX_SOCKETS]
    return _with_owners([each._replace(netns=directory.spoken(inode)) for inode, each in found])
