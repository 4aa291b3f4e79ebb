"""What the user asked about: a host, a host and a port, or a URL."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from pktrace.errors import UsageError
from pktrace.words import endpoint

_WEB_PORTS = {"http": 80, "https": 443}
_FORMS = "Write it as db.example:5432, [fd00::2]:5432, https://db.example/health, or a bare host to ping."


class Target(NamedTuple):
    host: str
    port: int | None = None  # without one it is pinged
    path: str | None = None  # of an HTTP request
    has_tls: bool = False

    def __str__(self) -> str:
        return endpoint(self.host, self.port)


def parse_target(text: str) -> Target:
    """A URL's user and password are left out, and so never sent or shown."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        return Target(str(ipaddress.ip_address(text)))
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host, port = url.hostname or "", url.port
        if ":" not in host:
            host = host.encode("idna").decode()
    except ValueError as error:
        raise UsageError(f"Cannot read that target: {error}. {_FORMS}") from None
    if not host or not host.isprintable() or " " in host or port == 0:
        raise UsageError(f"That target names no host, or no port that can be reached. {_FORMS}")
    if url.scheme in _WEB_PORTS:
        path = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/:=&?~+!$,;'@()*[]")
        return Target(host, port or _WEB_PORTS[url.scheme], path, url.scheme == "https")
    if not url.scheme and url.path.strip("/"):
        raise UsageError("That target has a path and no scheme. Put http:// or https:// before it.")
    if url.scheme and not port:
        try:
            port = socket.getservbyname(url.scheme, "tcp")
        except OSError:
            raise UsageError(f"The usual port of {url.scheme}:// is not known here. Add :PORT.") from None
    return Target(host, port)
