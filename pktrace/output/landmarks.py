"""Cuts a path of some hundred hops down to the few that say where the packet went."""

from __future__ import annotations

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pktrace.model import Leg
from pktrace.output.base import FunctionFilter
from pktrace.subsystems.declarations import HELPERS


@lru_cache(maxsize=8192)
def is_landmark(function: str) -> bool:
    """A function that no subsystem knows is one, so that an unusual path never looks ordinary."""
    if function.startswith(("tc:", "xdp:")):
        return True
    return function.lstrip("_").partition(".")[0] not in HELPERS


class Outline(NamedTuple):
    """The part of a path that is shown. Calls of one function in a row are one name with a count."""

    legs: tuple[Leg, ...]
    hidden: int


def join_unplaced(legs: tuple[Leg, ...]) -> list[Leg]:
    """Joins hops without a device to the leg beside them: a packet has none while a socket holds it."""
    joined: list[Leg] = []
    for leg in legs:
        last = joined[-1] if joined else None
        if last and _agree(last.netns, leg.netns) and _agree(last.dev, leg.dev):
            joined[-1] = Leg(
                last.netns or leg.netns, last.dev or leg.dev, last.start, last.functions + leg.functions
            )
        else:
            joined.append(leg)
    return joined


def _agree(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def outline(
    legs: tuple[Leg, ...], keep: str | None = None, functions: FunctionFilter | None = None
) -> Outline:
    """The hops that `functions` picks; without it, the landmarks and the function `keep`.

    Each leg starts at its first hop that is shown, so that a row has the time of a hop that it names.
    """
    shown = []
    hidden = 0
    for leg in join_unplaced(legs):
        hops = list(enumerate(leg.functions, leg.start))
        if functions:
            kept = [(number, name) for number, name in hops if functions(name)]
        else:
            kept = [(number, name) for number, name in hops if name == keep or is_landmark(name)]
            kept = kept or hops[:1]  # the packet was there, so the leg stays
        hidden += len(hops) - len(kept)
        if kept:
            runs = ((name, len(list(run))) for name, run in groupby(name for _, name in kept))
            names = tuple(name if n == 1 else f"{name} ×{n}" for name, n in runs)
            shown.append(leg._replace(start=kept[0][0], functions=names))
    return Outline(tuple(shown), hidden)
