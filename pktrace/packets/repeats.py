"""A short cut for most packets of a busy trace: those whose log repeats one, but for running numbers.

Such a packet has the earlier one's verdict, and its headers need no decoding.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from struct import Struct
from typing import Callable, NamedTuple

from pktrace import abi
from pktrace.model import Family, Headers, Packet, Verdict
from pktrace.packets.logs import Log, each_note
from pktrace.packets.story import Story
from pktrace.packets.tables import Recent
from pktrace.subsystems.ip.fragments import MADE_WHOLE
from pktrace.subsystems.link.openvswitch import COMES_BACK

_IP_ID, _SEQUENCES = Struct(">18xH"), Struct(">4xII")
_IPV4, _IPV6 = b"\x08\x00\x45", b"\x86\xdd"  # from the EtherType on; IPv4 without options
_TCP, _UDP = b"\x06", b"\x11"


class _Sight:
    """Makes headers like `like` from the frame at the same place in another log."""

    __slots__ = ("_end", "_fields", "_start", "_tcp_at")

    def __init__(self, like: Headers, start: int) -> None:
        self._fields = list(like)
        self._start, self._end = start, start + len(like.frame)
        self._tcp_at = 0 if like.tcp_seq is None else like.transport_at

    def headers_in(self, notes: bytes) -> Headers:
        fields = self._fields
        fields[_FRAME_FIELD] = frame = notes[self._start : self._end]
        if fields[_ID_FIELD] is not None:
            (fields[_ID_FIELD],) = _IP_ID.unpack_from(frame)
        if self._tcp_at:
            fields[_SEQ_FIELD], fields[_ACK_FIELD] = _SEQUENCES.unpack_from(frame, self._tcp_at)
        return tuple.__new__(Headers, fields)


_FRAME_FIELD, _ID_FIELD, _SEQ_FIELD, _ACK_FIELD = map(
    Headers._fields.index, ("frame", "ip_id", "tcp_seq", "tcp_ack")
)


class Pattern(NamedTuple):
    verdict: Verdict
    shape: object
    first: _Sight
    last: _Sight | None  # unless it is the first
    is_datagram: bool


class Run(Family):
    """A datagram, and the logs of those right after it that repeat it. Only for readers that just count."""

    def __init__(self, first: Family, logs: list[Log], build: Callable[[Log], Family]) -> None:
        super().__init__(first.packets)
        self.logs, self.build = logs, build


def run_length(families: Sequence[Sequence[Log]], start: int, story: Story) -> int:
    """How many families in a row repeat the one before `start`, which has a pattern with this story."""
    like, mask, end = families[start - 1][0], story.steady_bits, start
    steps, notes, ending, size = like.steps, like.notes, like.ending, len(like.headers)
    steady = None
    while end < len(families):
        logs = families[end]
        log = logs[0]
        if log.notes != notes or log.steps != steps or log.ending != ending or len(log.headers) != size:
            break
        steady = steady or int.from_bytes(like.headers, "little") & mask
        if len(logs) > 1 or not log.is_ordinary() or int.from_bytes(log.headers, "little") & mask != steady:
            break
        end += 1
    return end - start


class Repeats:
    """Only for an ordinary log that is alone in its family."""

    def __init__(self) -> None:
        self._patterns: Recent[object, Pattern] = Recent(1024)
        self._seen_once: Recent[int, None] = Recent(1024)

    def find(self, log: Log, story: Story) -> Pattern | None:
        if not (mask := story.steady_bits):
            return None
        notes = log.headers
        return self._patterns.get((story, log.ending, len(notes), int.from_bytes(notes, "little") & mask))

    def has_recurred(self, log: Log, story: Story) -> bool:
        """Learning costs too much for packets that are all different, as in a scan."""
        digest = hash(int.from_bytes(log.headers, "little") & story.steady_bits)
        if digest in self._seen_once:
            return True
        self._seen_once.keep(digest, None)
        return False

    def learn(self, log: Log, story: Story, packet: Packet) -> None:
        """From a packet that was built the long way, and whose verdict is that of all with its story."""
        first, last, notes = packet.headers, packet.last_headers, log.headers
        if not first or not last or first.flow.sport is None or first.dns or first.tunnel or last.tunnel:
            return
        if first.is_fragment or story.programs or story.merge or story.functions[:1] == (COMES_BACK,):
            return  # later stages tie these to other packets
        if last is not first and MADE_WHOLE.any_of(story.functions):
            return
        sights = [
            (at + abi.HEADERS_NOTE.size, abi.HEADERS_NOTE.read(notes, at)) for _, _, at in each_note(notes, 0)
        ]
        mask = -1
        for start, note in sights:
            frame = notes[start : start + note.captured]
            kind = frame[12:15] if frame[12:14] != _IPV6 else _IPV6
            running = _running_bits(kind, frame[20:21] if kind == _IPV6 else frame[23:24], len(frame))
            if not running or len(frame) != note.captured:
                return
            mask &= ~(running << 8 * start)
        story.steady_bits = story.steady_bits or mask
        if story.steady_bits != mask:
            return
        # The first headers are those that have the link header, if that came next.
        index = 0
        while index + 1 < len(sights):
            note, following = sights[index][1], sights[index + 1][1]
            if note.has_link or note.length != following.length:
                break
            index += 1
        pattern = Pattern(
            verdict=packet.verdict,
            shape=packet.shape,
            first=_Sight(first, sights[index][0]),
            last=None if last is first else _Sight(last, sights[-1][0]),
            is_datagram=first.tcp_seq is None,
        )
        self._patterns.keep((story, log.ending, len(notes), int.from_bytes(notes, "little") & mask), pattern)


@lru_cache(maxsize=64)
def _running_bits(kind: bytes, protocol: bytes, size: int) -> int:
    """The bits of a frame that differ between like packets, with its first byte lowest.

    0 unless it is plain TCP or UDP. _Sight reads those of them that Headers has.
    """
    if kind == _IPV4:
        at, spans = 34, [(18, 20), (24, 26)]  # the id and the checksum
    elif kind == _IPV6:
        at, spans = 54, []
    else:
        return 0
    if protocol == _UDP and size >= at + 8:
        spans.append((at + 6, at + 8))  # the checksum
    elif protocol == _TCP and size >= at + 14:
        spans += [(at + 4, at + 12), (at + 14, size)]  # all but the ports, the header's length and the flags
    else:
        return 0
    return sum((1 << 8 * end) - (1 << 8 * start) for start, end in spans)
