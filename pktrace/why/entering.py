"""Moves a process into a network namespace, with the resolver's files that programs there have."""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_BIND, _MS_RECURSIVE_SLAVE = 0x1000, 0x84000
_FILES = ("resolv.conf", "hosts")


def enter_for_good(path: str, etc: str | None) -> None:
    """`etc` is the folder with that namespace's own files. The mounts for them end with this process."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    own = {}
    for name in _FILES if etc else ():
        with contextlib.suppress(OSError):
            if (file := Path(etc or "", name)).is_file() and Path("/etc", name).exists():
                own[name] = file.read_bytes()
    with open(path, "rb") as namespace:
        check(libc.setns(namespace.fileno(), _CLONE_NEWNET))
    if not own:
        return
    # A file of another mount namespace cannot be bound, so these are copies.
    folder = tempfile.gettempdir()
    check(libc.unshare(_CLONE_NEWNS))
    check(libc.mount(None, b"/", None, _MS_RECURSIVE_SLAVE, None))
    check(libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, None))
    for name, content in own.items():
        (copy := Path(folder, name)).write_bytes(content)
        check(libc.mount(bytes(copy), f"/etc/{name}".encode(), None, _MS_BIND, None))
    check(libc.umount2(os.fsencode(folder), 2))  # MNT_DETACH: what it hides may hold a certificate
