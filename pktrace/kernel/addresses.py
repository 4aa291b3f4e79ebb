"""The addresses of a network namespace, and its numbers for others, from rtnetlink."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator

from pktrace.kernel import namespaces

_MESSAGE = struct.Struct("=IHHII")  # length, type, flags, sequence, port
_ADDRESS = struct.Struct("=BBBBI")  # family, prefix length, flags, scope, device
ATTRIBUTE = struct.Struct("=HH")  # length, type
_RTM_NEWADDR, _RTM_GETADDR, _DUMP_REQUEST = 20, 22, 0x301
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_SCOPE_LINK = 253
_RTM_GETNSID, _REQUEST, _NETNSA_FD = 90, 1, 3
_ID_MESSAGE = struct.Struct("=IHHII4xHHi")  # with one attribute


def addresses_in(directory: namespaces.Directory, inode: int, device: int = 0) -> list[str]:
    """Without loopback and link-local ones, which do not tell namespaces apart. Empty if it has gone."""
    try:
        with namespaces.entered(directory.path(inode) or "", inode):
            return sorted(set(own_addresses(device)))
    except OSError:
        return []


def own_addresses(device: int = 0) -> Iterator[str]:
    """Of the device with that index, or of all."""
    for message in dump(socket.NETLINK_ROUTE, _RTM_GETADDR, bytes(_ADDRESS.size), answer=_RTM_NEWADDR):
        family, _, _, scope, index = _ADDRESS.unpack_from(message)
        if family in (socket.AF_INET, socket.AF_INET6) and scope < _SCOPE_LINK and device in (0, index):
            attributes = dict(parts(message[_ADDRESS.size :], ATTRIBUTE))
            # On a point-to-point link, IFA_ADDRESS is the other end's.
            if packed := attributes.get(_IFA_LOCAL) or attributes.get(_IFA_ADDRESS):
                yield socket.inet_ntop(family, packed)


def namespace_id(link: socket.socket, descriptor: int) -> int:
    """The number by which the socket's namespace knows another, or -1."""
    link.send(_ID_MESSAGE.pack(_ID_MESSAGE.size, _RTM_GETNSID, _REQUEST, 1, 0, 8, _NETNSA_FD, descriptor))
    answer = link.recv(256)
    return int(_ID_MESSAGE.unpack(answer)[-1]) if len(answer) == _ID_MESSAGE.size else -1


def as_ipv6(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6, address if ":" in address else f"::ffff:{address}")


def dump(protocol: int, question: int, request: bytes, *, answer: int) -> Iterator[bytes]:
    """The messages of a netlink dump."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as link:
        link.send(_MESSAGE.pack(_MESSAGE.size + len(request), question, _DUMP_REQUEST, 1, 0) + request)
        while True:
            for kind, content in parts(link.recv(1 << 16), _MESSAGE):
                if kind != answer:  # the end, or an error
                    return
                yield content


def parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + header.size <= len(data):
        length, kind = header.unpack_from(data, at)[:2]
        yield kind, data[at + header.size : at + length]
        at += max(length, header.size) + 3 & ~3
