"""A comparison of two traces, as text and as JSON."""

from __future__ import annotations

from typing import TextIO

from pktrace.analysis.diff import Comparison


def write_diff(stream: TextIO, comparison: Comparison, *, color: bool = False) -> None:
    raise NotImplementedError


def write_diff_json(stream: TextIO, comparison: Comparison) -> None:
    raise NotImplementedError
