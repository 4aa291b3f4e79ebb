"""The kinds of rule that a subsystem can have. Each decorator registers a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple, Optional, Protocol, Union

from pktrace.model import Change, Packet, Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import ROLES, STAGES, Consulted, Diagnosis, Evidence, NameSet

Need = Union[Consulted, Evidence]
Explainer = Callable[[Case], Optional[Diagnosis]]
Describer = Callable[[Case, Verdict], Optional[Verdict]]
Test = Callable[[Case], bool]
Attributor = Callable[[Case, Change, int], Optional[Change]]


class Memory(Protocol):
    def keep(self, key: object, value: object) -> None: ...

    def recall(self, key: object) -> object: ...


Reviewer = Callable[[Sequence[Packet], Memory], None]


class DropRule(NamedTuple):
    test: Explainer
    near: Consulted | None
    reasons: NameSet | None
    needs: Sequence[Need]
    silent: bool
    calls: bool
    rank: int


RULES: list[DropRule] = []
DESCRIBERS: list[tuple[Consulted, Describer]] = []
NOT_DROPS: list[Test] = []
ROUTINES: list[Callable[[Case, Diagnosis], bool]] = []
ATTRIBUTORS: list[Attributor] = []
REVIEWERS: list[Reviewer] = []


def explains(
    *,
    near: str = "",
    reasons: str = "",
    needs: Sequence[Need] = (),
    silent: bool = False,
    calls: bool = False,
    rank: int = 0,
) -> Callable[[Explainer], Explainer]:
    """For a function that names the cause of a drop, or returns None.

    It is asked about a packet that was dropped in, or in its last stage passed, one of the functions `near`,
    for one of the kernel's `reasons`. With `silent` it is also asked about one that was freed as if all were
    well, or is still alive. With `calls` it is asked about failed calls instead. It is not asked unless all
    that it `needs` was traced, and then the verdict says so. A lower `rank` is asked first.
    """

    def register(test: Explainer) -> Explainer:
        where, why = Consulted(near) if near else None, NameSet(reasons) if reasons else None
        RULES.append(DropRule(test, where, why, needs, silent, calls, rank))
        RULES.sort(key=lambda rule: rule.rank)
        return test

    return register


def describes(*, near: str) -> Callable[[Describer], Describer]:
    """For a function that says more in a verdict other than a drop, if the last stage passed `near`."""

    def register(describer: Describer) -> Describer:
        DESCRIBERS.append((Consulted(near), describer))
        return describer

    return register


def not_a_drop(test: Test) -> Test:
    """For a function that is true of a packet that the kernel frees as a drop after it has done its job."""
    NOT_DROPS.append(test)
    return test


def routine(test: Callable[[Case, Diagnosis], bool]) -> Callable[[Case, Diagnosis], bool]:
    """For a function that is true of a drop that healthy networks make all day, and that loses nothing."""
    ROUTINES.append(test)
    return test


def attributes(attributor: Attributor) -> Attributor:
    """For a function that gives a rewrite its author. It also gets the hop of the sight before it."""
    ATTRIBUTORS.append(attributor)
    return attributor


def reviews(reviewer: Reviewer) -> Reviewer:
    """For a function that sees each family that is more than one plain healthy packet, also while it waits.

    It may replace verdicts in the light of the relatives, and keep something for Case.recall.
    """
    REVIEWERS.append(reviewer)
    return reviewer


def needed_functions() -> set[str]:
    """Those without which some verdict would be weaker."""
    needs = (need if isinstance(need, Consulted) else need.functions for rule in RULES for need in rule.needs)
    return set(STAGES).union(ROLES, *(need.exact for need in needs))
