"""Where two traces part ways. pktrace/output/diff.py writes the result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pktrace.model import Event


class Comparison(NamedTuple):
    differs: bool  # exit code 1


def compare(good: Iterable[Event], bad: Iterable[Event]) -> Comparison:
    raise NotImplementedError
