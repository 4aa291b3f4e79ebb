"""A short cut for most packets of a busy trace: those whose line is an earlier one's, but for id and time.

Its cost decides how fast the reader is, so it calls and hashes as little as it can.
"""

from __future__ import annotations

from pktrace.model import Family, Packet
from pktrace.output.base import Cache
from pktrace.output.phrases import packet_text
from pktrace.output.text.layout import INDENT
from pktrace.output.text.narrator import First, Narrator
from pktrace.output.times import time_of_day

_MILLISECOND_NS = 1_000_000
_MINUTE_NS = 60_000 * _MILLISECOND_NS
_AROUND_THE_ID = len("#  14:02:07.113204  ")


class _Line:
    """What follows the time in the line of `like`."""

    __slots__ = ("like", "long", "room", "short")

    def __init__(self, like: Packet, first: First, width: int) -> None:
        text = packet_text(like.headers)
        self.like = like  # also keeps the ids of its legs and verdict taken
        self.short = f"  {text}  {first.painted}\n"
        self.long = f"  {text}\n{INDENT}{first.painted}\n"
        digits = width - _AROUND_THE_ID - len(text) - len(first.note) - 2
        self.room = 10 ** min(digits, 20) if digits > 0 else 0  # the line fits for ids below this


class Repeater:
    def __init__(self, narrator: Narrator, width: int) -> None:
        self._narrator = narrator
        self._announced = narrator.announced
        self._width = width
        self._lines: Cache[object, _Line] = Cache(1024)
        self._from_ns = self._until_ns = 0
        self._clock = ""
        self._digits: list[str] = []

    def tell(self, family: Family) -> str | None:
        """Exactly what the narrator would tell, or None."""
        packets = family.packets
        packet = packets[0]
        headers = packet.headers
        number = packet.id
        if len(packets) > 1 or family.waiting or headers is None or number in self._announced:
            return None
        if (
            packet.changes
            or packet.links
            or packet.context
            or packet.within
            or packet.code
            or packet.parent is not None
            or not packet.complete
        ):
            return None
        key = (
            id(packet.legs),
            headers.flow,
            headers.tcp_flags,
            headers.message,
            headers.fragment_at,
            headers.payload_length,
        )
        line = self._lines.get(key)
        if (
            line is None
            or packet.verdict is not (like := line.like).verdict
            or packet.sender != like.sender
            or packet.programs
            or headers.inner is not None
            or headers.vlan is not None
            or headers.dns
        ):
            line = self._learn(packet, key)
            if line is None:
                return None
        time_ns = packet.time_ns
        if not self._from_ns <= time_ns < self._until_ns:
            self._set_clock(time_ns)
        microseconds = self._digits[(time_ns - self._from_ns) // 1000]
        return f"#{number}{self._clock}{microseconds}{line.short if number < line.room else line.long}"

    def _learn(self, packet: Packet, key: object) -> _Line | None:
        first = self._narrator.first_alike(packet)
        if first is None or packet.sender not in (None, first.sender):
            return None
        line, headers = _Line(packet, first, self._width), packet.headers
        if headers and self._narrator.introduction(headers.flow):
            return None
        if headers and not (packet.programs or headers.inner or headers.dns) and headers.vlan is None:
            self._lines.keep(key, line)
        return line

    def _set_clock(self, time_ns: int) -> None:
        self._digits = self._digits or [f"{number:03}" for number in range(1000)]
        if time_ns // _MINUTE_NS > self._from_ns // _MINUTE_NS:  # each line keeps a whole packet alive
            self._lines.clear()
        self._from_ns = time_ns - time_ns % _MILLISECOND_NS
        self._until_ns = self._from_ns + _MILLISECOND_NS
        self._clock = f"  {time_of_day(time_ns)[:-3]}"
