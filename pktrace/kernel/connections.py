"""From sock_diag: the bytes that each TCP connection has carried, and what listeners have dropped."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.kernel import namespaces
from pktrace.kernel.addresses import ATTRIBUTE, dump, parts
from pktrace.kernel.processes import Connection, address_text

_NETLINK_SOCK_DIAG, _BY_FAMILY, _INFO, _ESTABLISHED = 4, 20, 2, 1
_REQUEST = struct.Struct("=BBBxI48x")  # family, protocol, wanted attributes, states
_SOCKET = struct.Struct("!4xHH16s16s32x")  # the ports, then the addresses: local and remote
_COUNTERS = struct.Struct("=128xQ64xQQ")  # in tcp_info: bytes received, sent, and sent again
_MEMORY, _LISTEN = 7, 10
_LISTENER = struct.Struct("=56xII4xI")  # its queue, the limit of that, and its inode
_DROPS = struct.Struct("=32xI")  # among the counters of its memory


class Listener(NamedTuple):
    address: str
    port: int
    inode: int
    is_full: bool
    drops: int


def listener_drops() -> Iterator[Listener]:
    """In this namespace."""
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _MEMORY - 1, 1 << _LISTEN)
        for message in dump(_NETLINK_SOCK_DIAG, _BY_FAMILY, request, answer=_BY_FAMILY):
            port, _, address, _ = _SOCKET.unpack_from(message)
            queued, limit, inode = _LISTENER.unpack_from(message)
            memory = dict(parts(message[_SOCKET.size :], ATTRIBUTE)).get(_MEMORY, b"")
            if len(memory) >= _DROPS.size:
                [drops] = _DROPS.unpack_from(memory)
                yield Listener(address_text(address[:size]), port, inode, queued > limit, drops)


def bytes_carried() -> dict[Connection, tuple[int, int]]:
    """Received and sent, by the remote end and then the local one, in every namespace that can be entered."""
    directory = namespaces.Directory()
    found = dict(_in_this_namespace())
    for inode in directory.inodes() - {namespaces.own_inode()}:
        with contextlib.suppress(OSError), namespaces.entered(directory.path(inode) or "", inode):
            found.update(_in_this_namespace())
    return found


def _in_this_namespace() -> Iterator[tuple[Connection, tuple[int, int]]]:
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INFO - 1, 1 << _ESTABLISHED)
        for message in dump(_NETLINK_SOCK_DIAG, _BY_FAMILY, request, answer=_BY_FAMILY):
            port, peer_port, address, peer = _SOCKET.unpack_from(message)
            info = dict(parts(message[_SOCKET.size :], ATTRIBUTE)).get(_INFO, b"")
            if len(info) >= _COUNTERS.size:
                received, sent, again = _COUNTERS.unpack_from(info)
                ends = (address_text(peer[:size]), peer_port, address_text(address[:size]), port)
                yield ends, (received, sent - again)
