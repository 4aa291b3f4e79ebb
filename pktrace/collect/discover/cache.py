"""Files that make the next start quicker. They are good for one boot and one version."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from array import array

from pktrace.kernel import host
from pktrace.kernel.btf import Btf, Index
from pktrace.version import VERSION

FOLDER = "/run/pktrace"  # under /run, because addresses change with every boot
LAYOUT = 4
_TYPES = "types"


def _key() -> bytes:
    return f"{LAYOUT} {VERSION} {host.read_text('/proc/sys/kernel/random/boot_id').strip()}\n".encode()


def _open_folder() -> int:
    """Only one that nobody else can have written to."""
    descriptor = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        os.close(descriptor)
        raise PermissionError(FOLDER)
    return descriptor


def read(name: str) -> bytes:
    """Empty if there is none that may be used."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        stack.callback(os.close, folder := _open_folder())
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
            key, size, content = file.readline(), file.readline(), file.read()
        if key == _key() and size == b"%d\n" % len(content):
            return content
    return b""


def write(name: str, content: bytes) -> None:
    """The file gets its name only when it is whole, so not even SIGKILL leaves a part of it."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        os.makedirs(FOLDER, 0o700, exist_ok=True)
        stack.callback(os.close, folder := _open_folder())
        with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder), "wb") as file:
            file.write(_key() + b"%d\n" % len(content) + content)
            file.flush()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=folder, follow_symlinks=True)


def read_index() -> Index | None:
    found, _, offsets = read(_TYPES).partition(b"\n")
    try:
        return Index(array("I", offsets), {key: int(type_id) for key, type_id in json.loads(found).items()})
    except (ValueError, TypeError, AttributeError):
        return None


def write_index(btf: Btf) -> None:
    write(_TYPES, json.dumps(btf.index.found).encode() + b"\n" + btf.index.offsets.tobytes())
