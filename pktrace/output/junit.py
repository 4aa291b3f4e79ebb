"""Expectations as a JUnit XML report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TextIO

from pktrace.analysis.expect import Result
from pktrace.model import Summary


def write_junit(
    stream: TextIO,
    results: Sequence[Result],
    summary: Summary | None = None,
    *,
    drops: str = "",
    error: str | None = None,
    skipped: str | None = None,
) -> None:
    """One test case per expectation, one for the command if `summary` has its exit code, one for the trace.

    `drops` (LatestDrops.report) goes with a failed command. `error` says why the trace could not start or
    broke off, and `skipped` why --best-effort went without one.
    """
    raise NotImplementedError
