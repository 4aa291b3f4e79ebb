"""Hears the kernel's notifications about many network namespaces, and keeps none of them alive.

A socket holds on to its namespace, but it may also listen to each that has an id there, and an id holds on to
nothing. So the sockets are in an empty namespace of pktrace's own. It goes with the process, ids and all.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pktrace.kernel import namespaces
from pktrace.kernel.addresses import ATTRIBUTE, parts
from pktrace.kernel.host import read_text

NETFILTER = 12
NEW_ID, DELETE_ID, _GET_ID = 88, 89, 90
OWN = -1  # in place of the id of the outpost itself
BUFFER_BYTES = 4 << 20
Attributes = dict[int, bytes]

_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port
_NUMBER = struct.Struct("=HHi")  # an attribute
_SOL_NETLINK, _JOIN, _LEAVE, _LISTEN_TO_ALL, _FORCE_BUFFER = 270, 1, 2, 8, 33
_REQUEST, _ACKNOWLEDGE, _ERROR = 1, 4, 2
_ID, _DESCRIPTOR = 1, 3
_CLONE_NEWNET = 0x40000000
_PID_BITS = (1 << 22) - 1  # libnl numbers a process's sockets in the bits above


class Message(NamedTuple):
    kind: int
    flags: int
    port: int  # of the socket that asked for the change, or 0
    body: bytes


def attribute_list(data: bytes) -> Iterator[tuple[int, bytes]]:
    return ((kind & 0x3FFF, value) for kind, value in parts(data, ATTRIBUTE))


def attributes(data: bytes) -> Attributes:
    return dict(attribute_list(data))


def big(value: bytes) -> int:
    return int.from_bytes(value, "big")


def native(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def string(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="backslashreplace")


def id_in(message: Message) -> int:
    return native(attributes(message.body[4:]).get(_ID, b"\xff" * 4))


class Outpost:
    """The empty namespace. Its methods raise OSError."""

    def __enter__(self) -> Outpost:
        with contextlib.ExitStack() as stack:
            with namespaces.entered(namespaces.OWN, namespaces.own_inode()):  # for the way back
                if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                self._file = stack.enter_context(open(namespaces.OWN, "rb"))
                self._link = stack.enter_context(_socket(socket.NETLINK_ROUTE))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def listener(self, protocol: int) -> socket.socket:
        descriptor = self._file.fileno()
        with namespaces.entered(f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_ino):
            link = self._stack.enter_context(_socket(protocol))
        link.bind((0, 0))
        link.setblocking(False)
        link.setsockopt(_SOL_NETLINK, _LISTEN_TO_ALL, 1)
        try:
            link.setsockopt(socket.SOL_SOCKET, _FORCE_BUFFER, BUFFER_BYTES)
        except PermissionError:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        return link

    def adopt_current(self, number: int) -> None:
        """Gives the calling thread's namespace that id."""
        with open(namespaces.OWN, "rb") as there:
            error = self._ask(NEW_ID, _ACKNOWLEDGE, {_ID: number, _DESCRIPTOR: there.fileno()})
        if error:
            raise OSError(error, os.strerror(error))

    def knows(self, number: int) -> bool:
        """Whether the namespace with that id is still there."""
        return self._ask(_GET_ID, 0, {_ID: number}) != errno.ENOENT

    def _ask(self, kind: int, flags: int, numbers: dict[int, int]) -> int:
        body = bytes(4) + b"".join(_NUMBER.pack(_NUMBER.size, *each) for each in numbers.items())
        self._link.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
        answer = next(_messages(self._link.recv(4096)))
        return -int(struct.unpack_from("=i", answer.body)[0]) if answer.kind == _ERROR else 0


def _socket(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def _messages(data: bytes) -> Iterator[Message]:
    at = 0
    while at + _HEADER.size <= len(data):
        size, kind, flags, _, port = _HEADER.unpack_from(data, at)
        yield Message(kind, flags, port, data[at + _HEADER.size : at + size])
        at += max(size, _HEADER.size) + 3 & ~3


def set_groups(link: socket.socket, groups: Iterable[int], *, is_member: bool) -> None:
    for group in groups:
        link.setsockopt(_SOL_NETLINK, _JOIN if is_member else _LEAVE, group)


def receive(link: socket.socket) -> tuple[int, Iterable[Message]]:
    """With the id of their namespace. Raises BlockingIOError, or ENOBUFS once some have been lost."""
    data, extras, _, (sender, _) = link.recvmsg(1 << 16, socket.CMSG_SPACE(4))
    numbers = (native(value) for _, kind, value in extras if kind == _LISTEN_TO_ALL)
    return next(numbers, OWN), () if sender else _messages(data)  # a process can send to a group too


def discard_all(link: socket.socket) -> None:
    while True:
        try:
            link.recv(1)
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise


def owner_of(port: int, netns_inode: int, netns_path: str) -> tuple[int, str] | None:
    """A port of rtnetlink is mostly its process's pid, but it is only believed of one that has the socket.

    A container's runtime has its socket there, and itself stays elsewhere.
    """
    folder = f"/proc/{port & _PID_BITS}"
    with contextlib.suppress(OSError):
        name, its = read_text(f"{folder}/comm").rstrip("\n"), f"{folder}/ns/net"
        with namespaces.entered(its if os.stat(its).st_ino == netns_inode else netns_path, netns_inode):
            rows = map(str.split, read_text("/proc/thread-self/net/netlink").splitlines())
        wanted = {f"socket:[{row[-1]}]" for row in rows if row[1:3] == ["0", str(port)]}
        for each in os.listdir(f"{folder}/fd") if wanted else ():
            with contextlib.suppress(OSError):
                if os.readlink(f"{folder}/fd/{each}") in wanted:
                    return port & _PID_BITS, name
    return None
