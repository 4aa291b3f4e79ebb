"""Cuts a path of some hundred hops down to the few that say where the packet went."""

from __future__ import annotations

from functools import lru_cache
from itertools import groupby
from typing import Callable, NamedTuple

from pktrace.model import Leg, Verdict
from pktrace.output.base import FunctionFilter
from pktrace.subsystems.core.skb import BUFFER_WORK
from pktrace.subsystems.framework.declarations import HELPERS, INCIDENTAL, LANDMARKS, ROLES

_FINAL_HOPS = 2  # before a drop, which are shown even if they are helpers


@lru_cache(maxsize=8192)
def is_landmark(function: str) -> bool:
    """A function that no subsystem knows is one, so that an unusual path never looks ordinary."""
    if function.startswith(("tc:", "xdp:")):
        return True
    return function.lstrip("_").partition(".")[0] not in HELPERS


@lru_cache(maxsize=8192)
def _is_steady(function: str) -> bool:
    name = function.lstrip("_").partition(".")[0]
    is_program = function.startswith(("tc:", "xdp:"))
    return is_program or (is_landmark(function) and (name in LANDMARKS or name not in INCIDENTAL))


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


def outline(legs: tuple[Leg, ...], functions: FunctionFilter | None = None) -> Outline:
    """The hops that `functions` picks; without it, those that caches and timing do not change."""
    return _outline(legs, lambda _number, name: (functions or _is_steady)(name), keeps_legs=not functions)


def outline_to(verdict: Verdict, legs: tuple[Leg, ...], functions: FunctionFilter | None = None) -> Outline:
    """As `outline`, and for a packet that was dropped or got stuck, the functions that led to that."""
    if functions or not legs or not is_cut_short(verdict):
        return outline(legs, functions)
    run_up = _run_up(verdict, join_unplaced(legs)[-1])
    return _outline(legs, lambda number, name: number in run_up or _is_steady(name), keeps_legs=True)


def is_cut_short(verdict: Verdict) -> bool:
    return verdict.kind in ("dropped", "pending", "unknown") and not verdict.routine


def _run_up(verdict: Verdict, last: Leg) -> set[int]:
    """The numbers of the hops in the last leg that led to the verdict."""
    hops = list(enumerate(last.functions, last.start))
    named = {fact.function for fact in verdict.evidence}
    is_drop = verdict.kind == "dropped"
    if is_drop and verdict.function:
        named.add(verdict.function)
    decisive = {number for number, name in hops if name in named}
    # What follows the start of an ICMP error or a reset is about that, unless the packet went on.
    answers = [number for number, name in hops if name in ROLES and ROLES[name].name == "ANSWER"]
    if answers and max(decisive, default=0) <= answers[-1]:
        hops = hops[: answers[-1] - last.start + 1]
    final = [number for number, name in hops if name not in BUFFER_WORK][-_FINAL_HOPS:] if is_drop else []
    first = next((number for number, name in hops if _is_steady(name)), 0) if last.start else 0
    return {*decisive, *final, *(number for number, name in hops if number >= first and is_landmark(name))}


def _without_detours(legs: list[Leg]) -> list[Leg]:
    """A bridge lends a packet its own device while netfilter looks at it, and then gives the port back."""
    joined: list[Leg] = []
    for leg in legs:
        if len(joined) > 1 and joined[-2][:2] == leg[:2] and not any(map(_is_steady, joined[-1].functions)):
            detour, before = joined.pop(), joined.pop()
            joined.append(before._replace(functions=before.functions + detour.functions + leg.functions))
        else:
            joined.append(leg)
    return joined


def _outline(legs: tuple[Leg, ...], is_shown: Callable[[int, str], bool], *, keeps_legs: bool) -> Outline:
    """Each leg starts at its first hop that is shown, so that a row has the time of a hop that it names."""
    shown = []
    hidden = 0
    for leg in _without_detours(join_unplaced(legs)) if keeps_legs else join_unplaced(legs):
        hops = list(enumerate(leg.functions, leg.start))
        kept = [hop for hop in hops if is_shown(*hop)]
        if keeps_legs and not kept:  # the packet was there
            kept = [hop for hop in hops if is_landmark(hop[1])][:1] or hops[:1]
        hidden += len(hops) - len(kept)
        if kept:
            runs = ((name, len(list(run))) for name, run in groupby(name for _, name in kept))
            names = tuple(name if n == 1 else f"{name} ×{n}" for name, n in runs)
            shown.append(leg._replace(start=kept[0][0], functions=names))
    return Outline(tuple(shown), hidden)
