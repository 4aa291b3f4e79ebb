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


def _settings_files(pid: int) -> Iterator[str]:
    """A lookup's process is often gone by now. Then those of its namespace stand in."""
    here = os.stat("/proc/thread-self/ns/net").st_ino
    with contextlib.suppress(OSError):
        if os.stat(f"/proc/{pid}/ns/net").st_ino == here:
            yield f"/proc/{pid}/root/etc/resolv.conf"
    directory = namespaces.Directory()
    yield f"/etc/netns/{directory.name(here)}/resolv.conf"
    process, is_a_process, _ = (directory.path(here) or "").partition("/ns/net")
    yield f"{process}/root/etc/resolv.conf" if is_a_process else "/etc/resolv.conf"


@question(Search)
def search_domains(pid: int) -> Search | None:
    for path in _settings_files(int(pid)):
        # A container may have put anything there.
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            lines = [
                line.split() for line in (file.read(_MAX_BYTES) or b"").decode(errors="replace").splitlines()
            ]
            lists = [words[1:] for words in lines if words and words[0] in ("search", "domain")]
            return Search([domain.lower().strip(".") for domain in (lists[-1] if lists else ())])
    return None
