"""Files as another process sees them: the host's from inside a container, and a container runtime's."""

from __future__ import annotations

import contextlib
import os
import re
import stat

from pktrace.kernel.host import read_text

HOST_ROOT = "/proc/1/root"
_MAX_LINKS = 16
_MAX_BYTES = 8 << 20


def is_host_elsewhere() -> bool:
    """Whether process 1 has other files than this one, as in a container that shares the host's pids."""
    try:
        return not os.path.samestat(os.stat(HOST_ROOT), os.stat("/"))
    except OSError:
        return False


def pids() -> list[int]:
    """The lowest first."""
    return sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())


def link(path: str) -> str:
    """Where it points; empty if it is no link."""
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return ""


def under(root: str, path: str) -> str:
    """A path that leads there from here. The kernel would follow a link such as /var/run from our root."""
    done: list[str] = []
    left, links = path.split("/")[::-1], 0
    while left:
        part = left.pop()
        if part == "..":
            del done[-1:]
        elif part not in ("", "."):
            if not (target := link("/".join([root, *done, part]))):
                done.append(part)
                continue
            if (links := links + 1) > _MAX_LINKS:
                return ""
            done = [] if target.startswith("/") else done
            left += target.split("/")[::-1]
    return "/".join([root, *done])


def views(path: str) -> list[str]:
    """Where to look for a file of the host's. It may also have been mounted into this container."""
    return [under(HOST_ROOT, path), path] if path.startswith("/") and is_host_elsewhere() else [path]


def listing(folder: str) -> dict[str, str]:
    """The names in a folder of the host's, each with a path that leads there."""
    found = {}
    for view in reversed(views(folder)):
        with contextlib.suppress(OSError):
            found.update({name: f"{view}/{name}" for name in os.listdir(view)})
    return found


def open_plain(path: str, *, follow: bool = False) -> int | None:
    """None unless it is a plain file. Opening a device can change it, and opening a pipe can hang."""
    with contextlib.suppress(OSError, ValueError):
        held = os.open(path, os.O_PATH | os.O_NOFOLLOW * (not follow))
        try:
            if stat.S_ISREG(os.fstat(held).st_mode):
                return os.open(f"/proc/self/fd/{held}", os.O_RDONLY)
        finally:
            os.close(held)
    return None


def read_file(path: str, owner: int = 0) -> bytes:
    """Empty unless it is a plain file. A user who is not root chose the path, and must be its `owner`."""
    if (descriptor := open_plain(path)) is not None:
        with contextlib.suppress(OSError), open(descriptor, "rb") as file:
            status = os.fstat(descriptor)
            if owner in (0, status.st_uid) and status.st_size <= _MAX_BYTES:
                return file.read(status.st_size)
    return b""


def cgroup_mounts() -> list[tuple[str, str]]:
    """Each cgroup2 mount of the host's, and the root that it is under. A container's has only its part."""
    root, process = (HOST_ROOT, "1") if is_host_elsewhere() else ("", "self")
    mounts = re.findall(r"(?m)^\S+ (\S+) cgroup2 ", read_text(f"/proc/{process}/mounts"))
    return [(re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), each), root) for each in mounts]
