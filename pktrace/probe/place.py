"""The namespace that `--netns` names, in which sockets are to be made."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import namespaces


class Place:
    """Without `netns`, this process's own. `command` is named where root is missing."""

    def __init__(self, netns: str | None, command: str) -> None:
        self.where, self._command = f"in {netns}" if netns else "here", command
        self.file = _find(netns) if netns else None  # its path and its inode

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self.file:
                    stack.enter_context(namespaces.entered(*self.file))
            except PermissionError:
                raise CannotTrace(
                    f"Entering a namespace needs root. Run pktrace {self._command} with sudo."
                ) from None
            except OSError as error:
                why = os.strerror(error.errno or errno.ENOENT)
                raise UsageError(
                    f"Cannot start {self.where}: {why}. Check that it is a network namespace."
                ) from None
            yield

    def socket(self, family: int, kind: int, protocol: int) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def etc(self) -> str | None:
        """The folder with its own resolv.conf and hosts: that of `ip netns exec`, or of its first process."""
        if not self.file:
            return None
        inode = self.file[1]
        if (name := namespaces.named().get(inode)) and os.path.isdir(folder := f"/etc/netns/{name}"):
            return folder
        pid = namespaces.first_processes().get(inode)
        return f"/proc/{pid}/root/etc" if pid else None


def _find(text: str) -> tuple[str, int]:
    directory = namespaces.Directory()
    for inode in directory.find("netns", text):
        if path := text if "/" in text else directory.path(inode):
            return path, inode
    raise UsageError(f"There is no network namespace {text}. Give a name from `ip netns`, a path or a pid.")
