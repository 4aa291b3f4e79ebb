"""How decisions and comparisons are declared. A file that has some is listed in explanation.py."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Callable, NamedTuple

from pktrace.config.namespace import Link, Namespace
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Remark
from pktrace.model import Decision


class Step(NamedTuple):
    """A decision that steered the packet. One that is not `is_notable` is shown only if there is room."""

    decision: Decision
    is_notable: bool = True


class Contrast(NamedTuple):
    """What a comparison has found. Without a sentence, it only shows what may matter."""

    says: Remark | None
    blamed: Sequence[Decision] = ()
    shown: Sequence[Decision] = ()


class Rank(IntEnum):
    """Only the first comparison that has a sentence gets to blame."""

    SEEN = 0  # the trace has shown that very decision to fail
    MISMATCH = 1  # two lines of configuration cannot both be right
    DETOUR = 2  # the way is not the one that there should be
    ABSENCE = 3  # nothing was found for the packet


Lister = Callable[[Attempt, Visit], Iterable[Step]]
Comparison = Callable[[Attempt], Iterable[Contrast]]
LISTERS: list[Lister] = []
COMPARISONS: list[tuple[Rank, Comparison]] = []


def lists(lister: Lister) -> Lister:
    """For a function that yields what steered the packet during one visit."""
    LISTERS.append(lister)
    return lister


def compares(rank: Rank) -> Callable[[Comparison], Comparison]:
    """For a function that holds the attempt against something else. It never overrules the trace."""

    def register(comparison: Comparison) -> Comparison:
        COMPARISONS.append((rank, comparison))
        return comparison

    return register


def unless(is_said: object, remark: Remark) -> Remark:
    """For a sentence that the verdict's own may have said. The root cause stays."""
    return remark._replace(template="") if is_said else remark


def _netns(place: Namespace | Link | Visit) -> str | None:
    if isinstance(place, Visit):
        return place.netns
    return place.name if isinstance(place, Namespace) else place.namespace.name


def line(kind: str, place: Namespace | Link | Visit, text: object, remark: str | None = None) -> Decision:
    return Decision(kind, _netns(place), str(text), remark=remark)


def missing(kind: str, place: Namespace | Link | Visit, text: str, remark: str | None = None) -> Decision:
    return Decision(kind, _netns(place), text, missing=True, remark=remark)
