"""The attempt itself, as an ordinary client makes it. It runs in a process of its own, which is traced."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from pktrace.why.sockets import ANSWERED, SILENT, Address, Pinger
from pktrace.why.target import Target
from pktrace.words import counted, endpoint

_MAX_ADDRESSES = 8
_CONNECT_SECONDS, _LEAST_SECONDS = 3.5, 1.2  # two retries of the SYN; and one
_PINGS = 3
_AUTHORITIES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL, Fedora
    "/etc/ssl/ca-bundle.pem",  # SUSE
)
_MAX_BODY = 1 << 16  # enough to need full-size packets
_SERVER_ERROR = 500
TIMED_OUT = "timed-out"


class Step(NamedTuple):
    step: str  # name, connect, ping, tls or request
    subject: str
    ok: bool
    text: str
    duration_ns: int
    address: str | None = None
    error: str | None = None  # timed-out, or the name of an errno or of another error


class _Failed(Exception):
    def __init__(self, text: str, error: str) -> None:
        super().__init__(text)
        self.error = error


class _Attempt:
    def __init__(self, target: Target, seconds: float, out: TextIO) -> None:
        self._target, self._out, self._deadline = target, out, time.monotonic() + seconds
        self._address: str | None = None
        self._has_worked = True

    @property
    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.01)

    @contextlib.contextmanager
    def _step(self, name: str, subject: str) -> Iterator[list[str]]:
        """The block appends what it has found. A failure ends only the block."""
        said: list[str] = []
        started_ns, error = time.monotonic_ns(), None
        try:
            yield said
        except _Failed as failure:
            error = failure.error
            said.append(str(failure))
        except OSError as failure:
            error, text = _described(failure)
            said.append(text)
        self._has_worked = not error
        took_ns = time.monotonic_ns() - started_ns
        step = Step(name, subject, not error, ", then ".join(said), took_ns, self._address, error)
        print(json.dumps(step), file=self._out, flush=True)

    def run(self) -> bool:
        addresses = self._resolve()[:_MAX_ADDRESSES]
        for number, address in enumerate(addresses):
            if number and self._left < _LEAST_SECONDS:
                break
            self._address = address
            share = max(self._left / (len(addresses) - number), _LEAST_SECONDS)
            if self._reach(Address(address), min(share, _CONNECT_SECONDS, self._left)):
                break
        return self._has_worked

    def _resolve(self) -> list[str]:
        host = self._target.host
        with contextlib.suppress(OSError):
            return _addresses(host, socket.AI_NUMERICHOST)
        results: list[list[str] | OSError] = []

        def look_up() -> None:
            try:
                results.append(_addresses(host, 0))
            except OSError as error:
                results.append(error)

        with self._step("name", host) as said:
            # The resolver cannot be told when to give up.
            thread = threading.Thread(target=look_up, daemon=True)
            thread.start()
            thread.join(self._left)
            found = results[0] if results else socket.timeout()
            if isinstance(found, OSError):
                raise found
            said.append(", ".join(found[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else ""))
            return found
        return []

    def _reach(self, address: Address, seconds: float) -> bool:
        """Whether that address has answered, so that a client would try no other."""
        if self._target.port is None:
            with self._step("ping", address.host) as said:
                said.append(_ping(address, seconds))
            return self._has_worked
        with contextlib.ExitStack() as stack:
            with self._step("connect", endpoint(address.host, self._target.port)) as said:
                sock = stack.enter_context(
                    socket.create_connection((address.host, self._target.port), seconds)
                )
                said.append("connected")
            if not self._has_worked:
                return False
            if self._target.has_tls:
                with self._step("tls", self._target.host) as said:
                    sock = stack.enter_context(self._shake_hands(sock, said))
            if self._has_worked and self._target.path:
                with self._step("request", f"GET {self._target.path.partition('?')[0]}") as said:
                    self._request(sock, said)
        return True

    def _shake_hands(self, sock: socket.socket, said: list[str]) -> socket.socket:
        import ssl

        # The one file's OpenSSL knows no place for the host's authorities.
        known = ssl.get_default_verify_paths()
        bundle = None if known.cafile or known.capath else next(filter(os.path.isfile, _AUTHORITIES), None)
        context = ssl.create_default_context(cafile=bundle)
        sock.settimeout(min(self._left, _CONNECT_SECONDS + _LEAST_SECONDS))
        try:
            wrapped = context.wrap_socket(sock, server_hostname=self._target.host)
        except ssl.SSLCertVerificationError as error:
            raise _Failed(f"the certificate is not accepted: {error.verify_message}", "certificate") from None
        except ssl.SSLError as error:
            raise _Failed((error.reason or "failed").lower().replace("_", " "), "tls") from None
        said.append(f"{wrapped.version()}, and the certificate is valid")
        return wrapped

    def _request(self, sock: socket.socket, said: list[str]) -> None:
        """It follows no redirect, which would lead to another target."""
        import http.client

        target = self._target
        connection = http.client.HTTPConnection(target.host, target.port)
        connection.default_port, connection.sock = 443 if target.has_tls else 80, sock
        sock.settimeout(self._left)
        try:
            connection.request(
                "GET", target.path or "/", headers={"User-Agent": "pktrace", "Connection": "close"}
            )
            response, size = connection.getresponse(), 0
            said.append(f"{response.status} {response.reason}".strip()[:80])
            while (
                size < _MAX_BODY and time.monotonic() < self._deadline and (part := response.read1(_MAX_BODY))
            ):
                size += len(part)
        except http.client.RemoteDisconnected:
            raise _Failed("closed without a reply", "closed") from None
        except http.client.HTTPException:
            raise _Failed("the reply is not HTTP, or is cut short", "protocol") from None
        if response.length and size < _MAX_BODY and time.monotonic() < self._deadline:
            raise _Failed("closed before the end of the body", "closed")
        said[-1] += f", {counted(size, 'byte')}{' or more' * (size >= _MAX_BODY)}"
        if response.status >= _SERVER_ERROR:
            raise _Failed(said.pop(), "http-status")


def _addresses(host: str, flags: int) -> list[str]:
    found: list[Any] = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    places = (each[4] for each in found)
    return list(dict.fromkeys(f"{at[0]}%{at[3]}" if at[2:] and at[3] else at[0] for at in places))


def _described(error: OSError) -> tuple[str, str]:
    if isinstance(error, socket.timeout):
        return TIMED_OUT, "timed out"
    text = error.strerror or str(error)
    name = (
        "resolver" if isinstance(error, socket.gaierror) else errno.errorcode.get(error.errno or 0, "error")
    )
    return name, text[:1].lower() + text[1:]


def _ping(address: Address, seconds: float) -> str:
    try:
        pinger = Pinger(socket.socket, address)
    except PermissionError:
        raise _Failed("this user may not ping. Give a port, or use sudo", "not-allowed") from None
    with contextlib.closing(pinger):
        for number in range(1, _PINGS + 1):
            [answer] = pinger.ping([pinger.smallest + 56], max(seconds / _PINGS, 1.1))
            if answer.kind == ANSWERED:
                return "answered" if number == 1 else f"answered at try {number}"
            if answer.kind != SILENT:
                sender = f"{answer.sender} says: " if answer.sender else ""
                raise _Failed(sender + (answer.text.lower() or "the TTL ran out"), "unreachable")
    raise socket.timeout


def main() -> None:
    """Its last argument has, as JSON, a descriptor for the steps, the time, a namespace and the target."""
    descriptor, seconds, place, target = json.loads(sys.argv[-1])
    with open(descriptor, "w") as out:
        if place:
            from pktrace.why.entering import enter_for_good

            enter_for_good(*place)
        sys.exit(not _Attempt(Target(*target), seconds, out).run())
