"""What to offer in place of a name that does not exist."""

from __future__ import annotations

from collections.abc import Iterable

MAX_LISTED = 20
_COMPARED = 100  # characters


def listing(wanted: str, names: Iterable[str]) -> str:
    """Of too many, those that are most like the wanted one."""
    from difflib import SequenceMatcher

    every = sorted(set(names))
    if len(every) <= MAX_LISTED:
        return ", ".join(every)
    every.sort(key=lambda name: -SequenceMatcher(None, wanted[:_COMPARED], name[:_COMPARED]).ratio())
    return f"{', '.join(every[:MAX_LISTED])} and {len(every) - MAX_LISTED:,} more"
