"""What a program's resolver is set to do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.kernel import namespaces
from pktrace.subsystems.framework.declarations import question

_MAX_BYTES = 1 << 14


class Search(NamedTuple):
    domains: list[str]


def _settings_files(pid: int, directory: namespaces.Directory) -> Iterator[str]:
    """A lookup's process is often gone by now. Then those of its namespace stand in."""
    here = os.stat("/proc/thread-self/ns/net").st_ino
    with contextlib.suppress(OSError):
        if os.stat(f"/proc/{pid}/ns/net").st_ino == here:
            yield f"/proc/{pid}/root/etc/resolv.conf"
    yield f"/etc/netns/{directory.name(here)}/resolv.conf"
    process, is_a_process, _ = (directory.path(here) or "").partition("/ns/net")
    yield f"{process}/root/etc/resolv.conf" if is_a_process else "/etc/resolv.conf"


def _settings(pid: int, directory: namespaces.Directory) -> list[list[str]] | None:
    for path in _settings_files(pid, directory):
        # A container may have put anything there.
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            lines = (file.read(_MAX_BYTES) or b"").decode(errors="replace").splitlines()
            return [words for words in map(str.split, lines) if words]
    return None


@question(Search)
def search_domains(pid: int) -> Search | None:
    if (lines := _settings(int(pid), namespaces.Directory())) is None:
        return None
    lists = [words[1:] for words in lines if words[0] in ("search", "domain")]
    return Search([domain.lower().strip(".") for domain in (lists[-1] if lists else ())])


def name_servers(directory: namespaces.Directory) -> list[str]:
    """Of this namespace. The resolver takes the first three."""
    return [
        each for words in _settings(0, directory) or () if words[0] == "nameserver" for each in words[1:2]
    ][:3]
