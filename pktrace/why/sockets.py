"""Single packets to the target with a chosen TTL or size, and what comes back. Only a ping may need root."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Callable, NamedTuple

_IP_MTU_DISCOVER, _IP_RECVERR, _IP_MTU = 10, 11, 14
_IPV6_MTU_DISCOVER, _IPV6_MTU, _IPV6_RECVERR, _IPV6_FLOWINFO_SEND = 23, 24, 25, 33
_PROBE_MTU = 3  # never fragment, and pass over what the kernel has learnt of the path
_EXTENDED_ERROR = struct.Struct("=IBBBxII")  # and then the address of whoever sent it
_FROM_ICMP, _FROM_ICMPV6 = 2, 3
_TIME_EXCEEDED = {_FROM_ICMP: 11, _FROM_ICMPV6: 3}
_ECHO = struct.Struct("!BBHHH")
_ABORT = struct.pack("ii", 1, 0)
FULL_TTL = 64

CONNECTED, REFUSED, EXPIRED, TOO_BIG, ERROR, SILENT = (
    "connected",
    "refused",
    "expired",
    "too-big",
    "error",
    "silent",
)
ANSWERED = "answered"
Opener = Callable[[int, int, int], socket.socket]


class Answer(NamedTuple):
    kind: str
    sender: str | None = None  # of an ICMP error
    text: str = ""  # what an error says
    mtu: int = 0
    took_ns: int = 0


class Address(NamedTuple):
    host: str  # with its scope, if it has one

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def family(self) -> int:
        return socket.AF_INET6 if self.is_ipv6 else socket.AF_INET

    def option(self, sock: socket.socket, ipv4: int, ipv6: int, value: int) -> None:
        sock.setsockopt(*((socket.IPPROTO_IPV6, ipv6) if self.is_ipv6 else (socket.IPPROTO_IP, ipv4)), value)

    def prepare(self, sock: socket.socket, ttl: int) -> None:
        sock.setblocking(False)
        self.option(sock, _IP_RECVERR, _IPV6_RECVERR, 1)
        self.option(sock, socket.IP_TTL, socket.IPV6_UNICAST_HOPS, ttl)

    def connect(self, sock: socket.socket, port: int, label: int = 0) -> int:
        if not self.is_ipv6:
            return sock.connect_ex((self.host, port))
        address, _, device = self.host.partition("%")
        return sock.connect_ex((address, port, label, int(device) if device.isdigit() else 0))


def _queued_error(sock: socket.socket) -> tuple[Answer, bytes] | None:
    """With the start of the packet that it is about."""
    try:
        quoted, messages, _, _ = sock.recvmsg(_ECHO.size, 512, socket.MSG_ERRQUEUE)
    except OSError:
        return None
    data = messages[-1][2]
    number, origin, kind, _, info, _ = _EXTENDED_ERROR.unpack_from(data)
    sender, offender = None, data[_EXTENDED_ERROR.size :]
    if origin == _FROM_ICMP:
        sender = socket.inet_ntoa(offender[4:8])
    elif origin == _FROM_ICMPV6:
        sender = socket.inet_ntop(socket.AF_INET6, offender[8:24])
    if kind == _TIME_EXCEEDED.get(origin):
        return Answer(EXPIRED, sender), quoted
    if number == errno.EMSGSIZE:
        return Answer(TOO_BIG, sender, mtu=info), quoted
    return Answer(ERROR, sender, os.strerror(number)), quoted


class Knocker:
    """SYNs from one source port. Routers choose among equal paths by the ports, and in IPv6 by the label."""

    def __init__(self, opener: Opener, address: Address, port: int) -> None:
        self._open, self._address, self._port = opener, address, port
        self.source_port = 0

    def knock(self, ttl: int, seconds: float) -> Answer:
        address = self._address
        with self._open(address.family, socket.SOCK_STREAM, 0) as sock:
            address.prepare(sock, ttl)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT)  # so that the port is free at once
            sock.bind(("", self.source_port))
            self.source_port = sock.getsockname()[1]
            if address.is_ipv6:
                sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_FLOWINFO_SEND, 1)
            started_ns = time.monotonic_ns()
            number = address.connect(sock, self._port, self.source_port)
            if number == errno.EINPROGRESS:
                if not select.select([], [sock], [], seconds)[1]:
                    return Answer(SILENT)
                number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if queued := _queued_error(sock):
                answer = queued[0]
            elif number in (0, errno.ECONNREFUSED):
                answer = Answer(REFUSED if number else CONNECTED)
            else:
                answer = Answer(ERROR, None, os.strerror(number))
            return answer._replace(took_ns=time.monotonic_ns() - started_ns)


class Pinger:
    """Raises OSError if this user may not ping, or there is no route."""

    def __init__(self, opener: Opener, address: Address) -> None:
        protocol = socket.IPPROTO_ICMPV6 if address.is_ipv6 else socket.IPPROTO_ICMP
        try:
            self._sock = opener(address.family, socket.SOCK_DGRAM, protocol)
        except PermissionError:  # net.ipv4.ping_group_range leaves even root out by default
            self._sock = opener(address.family, socket.SOCK_RAW, protocol)
        self._address, self._number = address, 0
        self._id = int.from_bytes(os.urandom(2), "big")
        self.smallest = (40 if address.is_ipv6 else 20) + _ECHO.size
        address.option(self._sock, _IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PROBE_MTU)
        if number := address.connect(self._sock, 0):
            self.close()
            raise OSError(number, os.strerror(number))

    def close(self) -> None:
        self._sock.close()

    @property
    def mtu(self) -> int:
        where = (socket.IPPROTO_IPV6, _IPV6_MTU) if self._address.is_ipv6 else (socket.IPPROTO_IP, _IP_MTU)
        return self._sock.getsockopt(*where)

    def ping(self, sizes: Sequence[int], seconds: float, ttl: int = FULL_TTL) -> list[Answer]:
        """One of each size, with its IP header, all at once."""
        self._address.prepare(self._sock, ttl)
        first, started_ns = self._number + 1, time.monotonic_ns()
        answers: dict[int, Answer] = {}
        for size in sizes:
            self._number += 1
            self._receive(answers, started_ns)  # an error that is not read would fail the next send
            try:
                self._sock.send(self._request(size))
            except OSError as error:
                answers[self._number] = Answer(ERROR, None, error.strerror or "")
        wanted = range(first, self._number + 1)
        while not answers.keys() >= set(wanted):
            left = seconds - (time.monotonic_ns() - started_ns) / 1e9
            if left <= 0 or not select.select([self._sock], [], [], left)[0]:
                break
            self._receive(answers, started_ns)
        return [answers.get(number, Answer(SILENT)) for number in wanted]

    def _request(self, size: int) -> bytes:
        """Its payload is zeros. The kernel sums up an ICMPv6 message itself."""
        kind = 128 if self._address.is_ipv6 else 8
        checksum = -((kind << 8) + self._id + self._number) % 0xFFFF
        return _ECHO.pack(kind, 0, checksum, self._id, self._number) + bytes(max(size - self.smallest, 0))

    def _receive(self, answers: dict[int, Answer], started_ns: int) -> None:
        def keep(message: bytes, answer: Answer) -> None:
            if len(message) >= _ECHO.size:
                _, _, _, its_id, number = _ECHO.unpack_from(message)
                if (
                    its_id == self._id or self._sock.type != socket.SOCK_RAW
                ):  # else the kernel has sorted them
                    answers.setdefault(number, answer._replace(took_ns=time.monotonic_ns() - started_ns))

        while queued := _queued_error(self._sock):
            keep(queued[1], queued[0])
        with contextlib.suppress(OSError):
            data = self._sock.recv(128)
            if self._sock.type == socket.SOCK_RAW and not self._address.is_ipv6:
                data = data[4 * (data[0] & 15) :]
            if data[:1] == (b"\x81" if self._address.is_ipv6 else b"\0"):
                keep(data, Answer(ANSWERED))
