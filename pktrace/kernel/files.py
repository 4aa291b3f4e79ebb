"""Finds a program or a library by its path or its short name, on the host or inside a container."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterator

_SYS_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10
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

    def _locate(self, path: str) -> int:
        """A link inside a container must not lead out of it."""
        if self._path == "/":
            return os.open(path, os.O_PATH)
        root = os.open(self._path, os.O_PATH)
        try:
            how = struct.pack("<QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
            syscall = ctypes.CDLL(None, use_errno=True).syscall
            if (found := syscall(_SYS_OPENAT2, root, os.fsencode(path), how, ctypes.c_size_t(len(how)))) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return int(found)
        finally:
            os.close(root)

    @contextlib.contextmanager
    def _reached(self, path: str) -> Iterator[str]:
        located = self._locate(path)
        try:
            yield f"/proc/self/fd/{located}"
        finally:
            os.close(located)

    def open(self, path: str) -> int | None:
        """Only a regular file: opening anything else may block, or do something."""
        with contextlib.suppress(OSError, ValueError), self._reached(path) as reached:
            return os.open(reached, os.O_RDONLY) if stat.S_ISREG(os.stat(reached).st_mode) else None
        return None

    def listing(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError, ValueError), self._reached(folder) as reached:
            return [os.path.join(folder, name) for name in sorted(os.listdir(reached))]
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
