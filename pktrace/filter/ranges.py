"""Sets of numbers, as sorted lists of [lowest, highest] pairs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Ranges = list[list[int]]


def normalize(pairs: Iterable[Sequence[int]]) -> Ranges:
    """The same set, sorted, with no pair that is empty or touches another."""
    result: Ranges = []
    for low, high in sorted((low, high) for low, high in pairs if low <= high):
        if result and low <= result[-1][1] + 1:
            result[-1][1] = max(result[-1][1], high)
        else:
            result.append([low, high])
    return result


def complement(ranges: Ranges, highest: int) -> Ranges:
    """The numbers from 0 to `highest` that are not in `ranges`."""
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), highest]
    return normalize(zip(starts, ends))


def contains(ranges: Ranges, value: int) -> bool:
    return any(low <= value <= high for low, high in ranges)
