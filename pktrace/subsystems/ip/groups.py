"""Which addresses stand for more than one host."""

from __future__ import annotations

import re

_MULTICAST = re.compile(r"(22[4-9]|23[0-9])\.|ff..:")


def is_multicast(address: str | None) -> bool:
    return bool(_MULTICAST.match(address or ""))


def may_reach_many(address: str | None) -> bool:
    """Then no one host is expected to get it. A packet does not tell its subnet, so any .255 counts."""
    return is_multicast(address) or (address or "").endswith(".255")
