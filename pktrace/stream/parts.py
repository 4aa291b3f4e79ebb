"""Reads the parts of a rotated recording as the one stream that the live run saw."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator

from pktrace.errors import UsageError
from pktrace.stream.framing import Tagged
from pktrace.stream.recording import Preamble, RecordingReader, beginning_of
from pktrace.stream.records import Kind
from pktrace.typed import Malformed


class JoinedReader(RecordingReader):
    """Given the newest part, it reads the older ones beside it first. Any other file is read alone.

    It goes back only as far as no part is missing: a reply in the gap would seem never to have come.
    """

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self._current: RecordingReader | None = None  # the older part that is being read
        super().__init__(path, descriptor)
        self.older: list[str] = []  # oldest first
        if self.settings.part > 1 and self.size and path != "-" and descriptor is None:
            self._find_older(os.path.realpath(path) if os.path.islink(path) else path)

    def records(self) -> Iterator[Tagged]:
        if not self.older:
            yield from super().records()
            return
        preamble, started = Preamble(), set()
        for part in self._parts():
            repeated = Counter(preamble.records())
            for tagged in part:
                source, record = tagged
                if record.kind not in (Kind.START, Kind.NAMES):
                    repeated.clear()
                elif repeated[tagged] > 0 or (record.kind == Kind.START and source in started):
                    repeated[tagged] -= 1
                    continue
                else:
                    started.add(source)
                    preamble.remember(source, record)
                yield tagged

    def _damaged(self, damage: Malformed, at: int | None) -> UsageError:
        return self._current._damaged(damage, at) if self._current else super()._damaged(damage, at)

    def close(self) -> None:
        if self._current:
            self._current.close()
        super().close()

    def _parts(self) -> Iterator[Iterator[Tagged]]:
        for path in self.older:
            with RecordingReader(path) as self._current:
                yield self._counted(self._current)
                outcome = self._current.outcome
            self._current = None
            if not outcome or outcome.stop_reason != "rotated":
                raise UsageError(
                    f"{path} was cut off, so the parts after it cannot be joined to it. Copy it again, or "
                    f"move it away to read only the later parts of {self.path}."
                )
        yield super().records()

    def _counted(self, part: RecordingReader) -> Iterator[Tagged]:
        before = self.consumed
        for tagged in part.records():
            self.consumed = before + part.consumed
            yield tagged

    def _find_older(self, path: str) -> None:
        newest, named = beginning_of(path), _named_like_parts(path)
        own: dict[int, str] = {}
        for number, name in named:
            if newest and number < self.settings.part and beginning_of(name) == (number, newest[1]):
                own.setdefault(number, name)
        first = self.settings.part
        while first - 1 in own:
            first -= 1
        self.older = [own[number] for number in range(first, self.settings.part)]
        with contextlib.suppress(OSError):  # reading it will say so
            self.size += sum(map(os.path.getsize, self.older))
        if first == 1:
            self.lacks = None
        elif named:
            stranger = next((name for number, name in named if number == first - 1), None)
            stranded = [name for number, name in own.items() if number < first]
            self.lacks = _what_is_lacking(self.path, first, stranger, stranded)


def _named_like_parts(path: str) -> list[tuple[int, str]]:
    """By number. Any of them may have been gzipped since."""
    stem = path.removesuffix(".gz")
    folder, name = os.path.split(stem)
    pattern = re.compile(re.escape(name) + r"(\.([1-9][0-9]*)(?:\.gz)?)")
    try:
        matches = filter(None, map(pattern.fullmatch, os.listdir(folder or ".")))
    except OSError:
        return []
    return sorted((int(match[2]), stem + match[1]) for match in matches)


def _what_is_lacking(path: str, first: int, stranger: str | None, stranded: list[str]) -> str:
    if stranger:
        why = f"{stranger} is not part {first - 1} of this trace, or cannot be read"
    elif stranded:
        why = f"part {first - 1} is missing"
    else:
        which = "part 1 is" if first == 2 else f"parts 1 to {first - 1} are"
        why = f"{which} gone, as rotation deletes the oldest. A larger --rotate-total keeps more"
    text = f"{path} is read from its part {first} on. Earlier packets are not in it: {why}."
    if stranded:
        names = stranded[0] if len(stranded) == 1 else f"{stranded[0]} to {stranded[-1]}"
        text += f" So {names} had to be left out. Put the part back, or read each of those by its name."
    return text
