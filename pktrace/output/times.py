"""Times as text. They are in UTC, so that a recording reads the same on every machine."""

from __future__ import annotations

import time
from functools import lru_cache

from pktrace.errors import UsageError

SECOND_NS = 1_000_000_000
TIMESTAMP_STYLES = ("absolute", "current", "relative", "none")
_END_OF_9999 = 253_402_300_799


def check_timestamp_style(style: str) -> str:
    if style not in TIMESTAMP_STYLES:
        raise UsageError(f"There is no timestamp style {style!r}. Use one of {', '.join(TIMESTAMP_STYLES)}.")
    return style


@lru_cache(maxsize=16)
def _date_and_time(seconds: int) -> str:
    # A damaged recording may hold any number, and gmtime refuses some.
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(min(max(seconds, 0), _END_OF_9999)))


def iso_time(time_ns: int) -> str:
    return f"{_date_and_time(time_ns // SECOND_NS)}.{time_ns % SECOND_NS:09}Z"


def date_of(time_ns: int) -> str:
    return _date_and_time(time_ns // SECOND_NS)[:10]


def period_text(first_ns: int, last_ns: int) -> str:
    """`2026-03-01 03:15:20 to 03:15:44 UTC`. A short one has milliseconds."""
    digits = 23 if last_ns - first_ns < 10 * SECOND_NS else 19
    first, last = (iso_time(each)[:digits].replace("T", " ") for each in (first_ns, last_ns))
    return f"{first} UTC" if first == last else f"{first} to {last.removeprefix(first[:11])} UTC"


def time_of_day(time_ns: int) -> str:
    return f"{_date_and_time(time_ns // SECOND_NS)[11:]}.{time_ns % SECOND_NS // 1000:06}"


def duration(span_ns: float, *, fine: bool = False) -> str:
    """A span in the unit that suits it. `fine` adds tenths of microseconds."""
    if abs(span_ns) < 999_500:
        return f"{span_ns / 1000:.{int(fine)}f} µs"
    if abs(span_ns) < 999_950_000:
        return f"{span_ns / 1_000_000:.1f} ms"
    return f"{span_ns / SECOND_NS:.2f} s"
