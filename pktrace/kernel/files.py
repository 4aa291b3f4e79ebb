"""Finds a program or a library by its path or its short name, on the host or inside a container."""

from __future__ import annotations

import contextlib
import os
import re

from pktrace.kernel import roots

_LOADERS_CACHE = "/etc/ld.so.cache"
_PROGRAM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_LIBRARY_FOLDERS = (
    "/usr/local/lib",
    "/usr/lib64",
    "/usr/lib",
    "/lib64",
    "/lib",
    "/usr/lib/{0}-linux-gnu",
    "/lib/{0}-linux-gnu",
)
_MAX_CACHE = 1 << 24


class Root:
    """A file system as the processes below `path` see it."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _reached(self, path: str) -> str:
        return path if self._path == "/" else roots.under(self._path, path)

    def open(self, path: str) -> int | None:
        return roots.open_plain(self._reached(path), follow=self._path == "/")

    def listing(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError, ValueError):
            return [os.path.join(folder, name) for name in sorted(os.listdir(self._reached(folder)))]
        return []

    def installed(self) -> list[str]:
        """The paths of its libraries and programs, in the order in which a name is looked up."""
        cached = []
        if (descriptor := self.open(_LOADERS_CACHE)) is not None:
            with open(descriptor, "rb") as file:
                cached = [*map(os.fsdecode, re.findall(rb"\0(/[^\0]+)", file.read(_MAX_CACHE)))]
        folders = (*(folder.format(os.uname().machine) for folder in _LIBRARY_FOLDERS), *_PROGRAM_FOLDERS)
        return cached + [path for folder in folders for path in self.listing(folder)]


def short_name(path: str) -> str:
    """`libssl` for /usr/lib/libssl.so.3. musl's C library goes by another name."""
    name = os.path.basename(path).partition(".so")[0]
    return "libc" if name.startswith(("ld-musl-", "libc.musl-")) else name
