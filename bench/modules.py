"""Loads as many kernel modules as an ordinary server has."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from bench.errors import Failure

WANTED = 175
# These have functions that take an skb, so each is work for a tracer. That makes it a hard case.
_FOLDERS = ("net/netfilter", "net/sched", "net/ipv4/netfilter", "net/ipv6/netfilter")
_AT_ONCE = 20


def _loaded() -> int:
    return len(Path("/proc/modules").read_text().splitlines())


def load() -> None:
    root = Path("/lib/modules", os.uname().release, "kernel")
    names = [path.name.split(".")[0] for folder in _FOLDERS for path in sorted(root.glob(f"{folder}/*.ko*"))]
    while (missing := WANTED - _loaded()) > 0:
        if not names:
            raise Failure(f"only {_loaded()} modules could be loaded, of {WANTED}")
        count = min(missing, _AT_ONCE)
        subprocess.run(["modprobe", "-a", *names[:count]], check=True)
        del names[:count]
