"""--expect: assertions on a trace. pktrace/output/expectations.py and junit.py write the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pktrace.model import Event


class Expectation(NamedTuple):
    text: str


class Result(NamedTuple):
    expectation: Expectation
    outcome: str  # held, failed, undecided


def parse_expectation(text: str) -> Expectation:
    """Raises UsageError."""
    raise NotImplementedError


class Checker:
    """An output that checks the expectations. It raises UsageError, on the Header, for one that needs the
    healthy packets of a trace that has only drops."""

    def __init__(self, expectations: Iterable[Expectation]) -> None:
        pass

    def handle(self, event: Event) -> None:
        raise NotImplementedError

    def results(self) -> list[Result]:
        raise NotImplementedError


def check_drops_only(expectations: Iterable[Expectation]) -> None:
    """Raises UsageError for an expectation that --drops cannot decide. Call it before attaching."""
    raise NotImplementedError


def exit_code(results: Sequence[Result]) -> int:
    """0, 1 if one failed, else 4 if one is undecided."""
    raise NotImplementedError
