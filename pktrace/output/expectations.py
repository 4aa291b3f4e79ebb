"""What became of the expectations, in words."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.analysis.expect import Result


def results_text(results: Sequence[Result]) -> str:
    """A line for each expectation, and under one that did not hold the packets that broke it."""
    raise NotImplementedError
