"""--since and --until: times as people type them, and the span of a recording that they mean."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.findings.scope import FOREVER
from pktrace.output.times import SECOND_NS, date_of, period_text

WANTED = "a time of day such as 03:15, a date and time such as '2026-03-01 03:15:20', or a span such as 10m"
_MINUTE_NS, _DAY_NS = 60 * SECOND_NS, 86_400 * SECOND_NS
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_UNITS = {
    "ms|msecs?|milliseconds?": SECOND_NS // 1000,
    "s|secs?|seconds?": SECOND_NS,
    "m|mins?|minutes?": _MINUTE_NS,
    "h|hrs?|hours?": 60 * _MINUTE_NS,
    "d|days?": _DAY_NS,
    "w|weeks?": 7 * _DAY_NS,
}
_AMOUNT = re.compile(rf"(\d{{1,9}}(?:\.\d{{1,9}})?) ?({'|'.join(_UNITS)})(?![a-z]) ?")
_SPAN = re.compile(rf"-?((?:{_AMOUNT.pattern})+)(?:ago)?")
_SINCE_1970 = re.compile(r"(?:@|(?=\d{10}))(\d{1,10})(?:\.(\d{1,9}))?")
_CLOCK = re.compile(
    r"(?:^|(?<=\d)t| |(?<=\d{4})[:_])(?P<hour>\d\d?)(?=:\d\d| ?[ap]m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?(?: ?(?P<half>[ap]m))?"
    r"(?: ?(?P<zone>local|(?:utc|gmt)?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?|z|utc|gmt))?"
    r"(?= |$)"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]* ")
# None in which the day and the month could be taken for each other.
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d/%b/%Y", "%b %d %Y", "%B %d %Y", "%d %b %Y", "%d %B %Y")
_LEAP_YEAR = 2000


class When(NamedTuple):
    """Either `before_end_ns`, or a reading of a clock, whose day or year may be left to the recording."""

    text: str
    before_end_ns: int | None = None
    day: date | None = None
    has_year: bool = True
    clock_ns: int = 0  # since midnight
    length_ns: int = 1  # of its last digit: a finding "at 03:15:20" is within --until 03:15:20
    offset_ns: int | None = 0  # from UTC; None for this machine's zone
    assumes_utc: bool = False  # it names no zone

    @property
    def repeats(self) -> bool:
        return self.before_end_ns is None and not (self.day and self.has_year)

    def moments(self, begin_ns: int, end_ns: int) -> list[int]:
        """Oldest first, all that it can mean during that time, and at least the nearest on each side."""
        if self.before_end_ns is not None:
            return [end_ns - self.before_end_ns]
        first, last = (date.fromisoformat(date_of(each)) for each in (begin_ns, end_ns))
        days = []
        if not self.day:
            ordinals = range(first.toordinal() - 2, min(last.toordinal() + 3, date.max.toordinal()))
            days = list(map(date.fromordinal, ordinals[:1000]))
        for year in range(first.year - 4, last.year + 5) if self.day and not self.has_year else ():
            with suppress(ValueError):  # 29 February
                days.append((self.day or first).replace(year=year))
        return [self._on(day) for day in days or [self.day or first]]

    def _on(self, day: date) -> int:
        time_ns = (day - _EPOCH.date()).days * _DAY_NS + self.clock_ns
        if self.offset_ns is not None:
            return time_ns - self.offset_ns
        reading = _EPOCH.replace(tzinfo=None) + timedelta(seconds=time_ns // SECOND_NS)
        return int(reading.timestamp()) * SECOND_NS + time_ns % SECOND_NS


def parse_time(text: str) -> When:
    """Raises ValueError with what it wanted instead."""
    words = " ".join(re.sub(",(?![0-9])", " ", text.lower()).split()) if text.isascii() else ""
    if span := _SPAN.fullmatch(words):
        amounts = (Decimal(number) * _unit_ns(unit) for number, unit in _AMOUNT.findall(span[1]))
        return When(text, int(sum(amounts)))
    if stamp := _SINCE_1970.fullmatch(words):
        fraction_ns, length_ns = _fraction(stamp[2])
        return When(text, None, _EPOCH.date(), True, int(stamp[1]) * SECOND_NS + fraction_ns, length_ns)
    when = When(text, length_ns=_DAY_NS, assumes_utc=True)
    if clock := _CLOCK.search(words):
        when, words = _reading(text, clock), f"{words[: clock.start()]} {words[clock.end() :]}".strip()
        if not words:
            return when
    words = _WEEKDAY.sub("", words)
    for form in _DATES:
        for dated, has_year in ((words, True), (f"{words} {_LEAP_YEAR}", False)):
            with suppress(ValueError):
                if 1970 <= (day := datetime.strptime(dated, form).date()).year < 3000:
                    return when._replace(day=day, has_year=has_year)
    if re.search(r"\d ?[a-z]{3,4}( \d{4})?$", text.lower()) and clock and not clock["zone"]:
        raise ValueError("a time whose zone, if it has one, is UTC, local or an offset such as +02:00")
    raise ValueError(WANTED)


def _unit_ns(word: str) -> int:
    return next(size for names, size in _UNITS.items() if re.fullmatch(names, word))


def _fraction(digits: str | None) -> tuple[int, int]:
    """Of a second, and the worth of its last digit."""
    length_ns: int = 10 ** (9 - len(digits or ""))
    return int(digits or 0) * length_ns, length_ns


def _reading(text: str, clock: re.Match[str]) -> When:
    hour, minute, second = (int(clock[name] or 0) for name in ("hour", "minute", "second"))
    is_valid = 1 <= hour <= 12 if clock["half"] else hour < 24 or (hour, minute, second) == (24, 0, 0)
    if not is_valid or minute > 59 or second > 59 or int(clock["hours"] or 0) > 14:
        raise ValueError(WANTED)
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    offset_ns = (60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0)) * _MINUTE_NS
    fraction_ns, length_ns = _fraction(clock["fraction"])
    return When(
        text,
        clock_ns=(3600 * hour + 60 * minute + second) * SECOND_NS + fraction_ns,
        length_ns=length_ns,
        offset_ns=None if clock["zone"] == "local" else -offset_ns if clock["sign"] == "-" else offset_ns,
        assumes_utc=not clock["zone"],
    )


def when_of(name: str, value: str | datetime | timedelta | None) -> When | None:
    """For the API. A datetime without a zone is local, as everywhere in Python."""
    if isinstance(value, datetime):
        since_1970 = value.astimezone(timezone.utc) - _EPOCH
        return When(str(value), None, _EPOCH.date(), True, _nanoseconds(since_1970), 1000)
    if isinstance(value, timedelta):
        return When(str(value), abs(_nanoseconds(value)))
    try:
        return None if value is None else parse_time(str(value))
    except ValueError as wanted:
        raise UsageError(f"{name} takes {wanted}, not {value!r}.") from None


def _nanoseconds(span: timedelta) -> int:
    return span // timedelta(microseconds=1) * 1000


def window(since: When | None, until: When | None, begin_ns: int, end_ns: int) -> tuple[int, int]:
    """Its first and last nanosecond. Raises UsageError unless they mean one span of that recording."""
    asked = " ".join(f"--{name} {each.text!r}" for name, each in (("since", since), ("until", until)) if each)
    runs = f"The recording runs from {period_text(begin_ns, end_ns)}"
    firsts = since.moments(begin_ns, end_ns) if since else [-FOREVER]
    lasts = [each + until.length_ns - 1 for each in until.moments(begin_ns, end_ns)] if until else [FOREVER]
    if since and until and since[1:] == until[1:] and re.search(r"(?<![:\d])\d\d?:\d\d(?!:)", until.text):
        lasts = [max(last, first + _MINUTE_NS - 1) for first, last in zip(firsts, lasts)]  # that minute
    if since and until and since.repeats and until.repeats:
        spans = [(first, min(later)) for first in firsts if (later := [x for x in lasts if x >= first])]
        # --since 23:50 --until 00:10 goes across midnight, but --since 03:10 --until 03:00 is a slip.
        if since.clock_ns > until.clock_ns and not until.day and end_ns - begin_ns < _DAY_NS // 2:
            spans = [(first, last) for first, last in spans if last - first <= _DAY_NS // 2]
    else:
        firsts = _likeliest(firsts, begin_ns - since.length_ns + 1, end_ns) if since else firsts
        lasts = _likeliest(lasts, begin_ns, end_ns + until.length_ns - 1) if until else lasts
        spans = [(first, last) for first in firsts for last in lasts if first <= last]
    if not spans:
        raise UsageError(f"{asked} ends before it begins. {runs}, and a span counts back from its end.")
    spans = [(first, last) for first, last in spans if first <= end_ns and last >= begin_ns]
    if not spans:
        raise UsageError(
            f"{asked} is outside the recording. {runs}. A time is in UTC unless a zone follows it, as in "
            "'03:15 +02:00' or '03:15 local'."
        )
    if len(spans) > 1:
        raise UsageError(f"{asked} fits more than one day. {runs}. Put the date in front of the time.")
    return spans[0]


def _likeliest(moments: list[int], begin_ns: int, end_ns: int) -> list[int]:
    within = [each for each in moments if begin_ns <= each <= end_ns]
    return within or [min(moments, key=lambda each: max(begin_ns - each, each - end_ns))]
