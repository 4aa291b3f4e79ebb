from __future__ import annotations

from collections.abc import Sequence

MET, MISSED = "met", "**missed**"
NOT_YET = "not yet"


def outcome(met: bool, *, is_aim: bool = False) -> str:
    """An aim has never been met, so it fails no run: that would hide the figures that have got worse."""
    return MET if met else NOT_YET if is_aim else MISSED


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heads, *rows)]
    lines = [heads, ["-" * width for width in widths], *rows]
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |" for line in lines
    )


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
