"""Sets of numbers, as sorted lists of (lowest, highest) pairs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Ranges = list[tuple[int, int]]


def normalize(pairs: Iterable[Sequence[int]]) -> Ranges:
    """The same set, sorted, with no pair that is empty or touches another."""
    result: Ranges = []
    for low, high in sorted((low, high) for low, high in pairs if low <= high):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(result[-1][1], high))
        else:
            result.append((low, high))
    return result


def complement(ranges: Ranges, highest: int) -> Ranges:
    """The numbers from 0 to `highest` that are not in `ranges`."""
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), highest]
    return normalize(zip(starts, ends))


def contains(ranges: Ranges, value: int) -> bool:
    return any(low <= value <= high for low, high in ranges)


def satisfying(operator: str, given: Ranges, lowest: int, highest: int) -> Ranges:
    """The numbers of a field for which `number OPERATOR given` holds. `==` is membership."""
    first, last = given[0][0], given[-1][1]
    pairs = {
        "<": [(lowest, first - 1)],
        "<=": [(lowest, last)],
        ">": [(last + 1, highest)],
        ">=": [(first, highest)],
    }
    return complement(given, highest) if operator == "!=" else normalize(pairs.get(operator, given))


def text_prefix(pattern: str) -> bytes:
    """What a C string starts with if it matches `pattern`, where a final `*` stands for anything."""
    return pattern[:-1].encode() if pattern.endswith("*") else pattern.encode() + b"\0"


def starting_with(prefixes: Iterable[bytes], size: int) -> Ranges:
    """The strings of `size` bytes with one of the prefixes, as big-endian numbers."""
    return normalize(
        [int.from_bytes(prefix[:size].ljust(size, filler), "big") for filler in (b"\0", b"\xff")]
        for prefix in prefixes
    )
