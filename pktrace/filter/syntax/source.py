"""A filter's text as people type, paste and save it, and errors that point into it."""

from __future__ import annotations

import codecs
import re

from pktrace.errors import UsageError

MAX_LENGTH = 100_000
MAX_NESTING = 32
_SHOWN = 70

# What chat programs and word processors put in place of plain characters.
_PLAIN = {
    **dict.fromkeys(map(ord, "\u201c\u201d\u201e\u201f\u00ab\u00bb"), '"'),
    **dict.fromkeys(map(ord, "\u2018\u2019\u201a\u201b"), "'"),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-"),
    **dict.fromkeys(map(ord, "\t\u00a0\u2007\u2009\u202f\u3000"), " "),
    **dict.fromkeys(map(ord, "\u200b\u2060\ufeff"), ""),
}
STRING = r""""[^"\n]*"|'[^'\n]*'"""


def plain_characters(text: str) -> str:
    if len(text) > MAX_LENGTH:
        raise UsageError(
            f"the filter has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Use networks and port ranges."
        )
    return text.translate(_PLAIN).replace("\r\n", "\n").replace("\r", "\n")


def clean(text: str) -> str:
    """The filter in plain characters, without comments or quotes around the whole. Lines stay in place."""
    text = re.sub(f"({STRING})|#.*", lambda found: found[1] or "", plain_characters(text)).rstrip()
    # Typographic quotes around the filter reach us, because the shell does not remove them.
    quoted = re.fullmatch(r"""\s*(["'`])((?:(?!\1).)*)\1""", text, re.DOTALL)
    if quoted:
        text = quoted[2].rstrip()
    _check_characters(text)
    return text


def _check_characters(text: str) -> None:
    depth = 0
    for found in re.finditer(f"{STRING}|[^ -~\n]|[][()]", text):
        token = found[0]
        depth += (token in "([") - (token in ")]")
        if depth > MAX_NESTING:
            problem = f"brackets nest more than {MAX_NESTING} deep, which is the limit. Remove some."
            raise error_at(text, found.start(), problem)
        for index, char in enumerate(token):
            if not char.isprintable() or not (char.isascii() or len(token) > 1):
                from unicodedata import name

                what = f"U+{ord(char):04X} ({name(char, 'not a printable character')})"
                raise error_at(text, found.start() + index, f"{what} has no meaning here. Retype that part.")


def read_filter_file(path: str) -> str:
    """The filter that a file holds, in UTF-8 or, with a byte order mark, UTF-16."""
    try:
        with open(path, "rb") as file:
            data = file.read(4 * MAX_LENGTH + 1)
    except OSError as error:
        raise UsageError(f"cannot read the filter file {path!r}: {error.strerror}. Check the path.") from None
    if len(data) > 4 * MAX_LENGTH:
        raise UsageError(f"{path!r} is too large for a filter file: the limit is {MAX_LENGTH:,} characters.")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"the filter file {path!r} is not text: byte {error.start} is not valid. Save it as UTF-8."
        ) from None
    text = clean(text)
    if not text:
        raise UsageError(f"the filter file {path!r} holds no filter. To trace every packet, leave it out.")
    return text


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def excerpt(text: str) -> str:
    """The start of `text` in quotes, safe to print."""
    return "'" + printable(text[:_SHOWN]) + ("...'" if len(text) > _SHOWN else "'")


def error_at(text: str, position: int, problem: str, what: str = "filter") -> UsageError:
    """An error that shows the filter with a caret under `position`."""
    line_start = text.rfind("\n", 0, position) + 1
    line = text[line_start:].partition("\n")[0]
    column = position - line_start
    start = max(0, min(column - _SHOWN // 2, len(line) - _SHOWN))
    before, after = "..." if start else "", "..." if len(line) > start + _SHOWN else ""
    line_number = text.count("\n", 0, position) + 1
    where = f", line {line_number}" if "\n" in text else ""
    return UsageError(
        f"bad {what}{where}: {problem}\n"
        f"    {before}{printable(line[start : start + _SHOWN])}{after}\n"
        f"    {' ' * (len(before) + column - start)}^"
    )
