"""Keeps text from the traced host from acting on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` on one line, with escapes, controls, bidi marks and lone surrogates spelled out (`\\x1b`)."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """As `printable`, but its line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))
