"""Which frames stand for a family in a capture, and in which order.

Wireshark takes a capture for one wire. To it, a second frame with the same segment is a retransmission, and
one that comes late is a loss.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pktrace.model import Family, Flow, Headers, Packet
from pktrace.packets.headers import SEQUENCE_SPACE

MAX_HELD_BYTES = 32 << 20
_BOOKKEEPING_BYTES = 400  # for each frame that is held


class Frame(NamedTuple):
    packet: Packet
    headers: Headers
    is_last: bool  # as last seen, with other addresses
    copies: list[Packet]  # relatives that would be the same frame

    @property
    def key(self) -> tuple[int, bool]:
        return self.packet.id, self.is_last

    @property
    def time_ns(self) -> int:
        """A changed packet's is that of the change. By its last hop it may have been answered."""
        packet = self.packet
        if not (self.is_last and packet.offsets_ns):
            return packet.time_ns
        last = len(packet.offsets_ns) - 1
        hop = max((each.hop for each in packet.changes if each.kind != "mark"), default=last)
        return packet.time_ns + packet.offsets_ns[min(hop, last)]

    @property
    def drops(self) -> list[Packet]:
        return [each for each in (self.packet, *self.copies) if each.verdict.kind == "dropped"]


def frames_of(family: Family, written: Container[tuple[int, bool]]) -> list[Frame]:
    """`written` has the keys of those that were written while the family waited."""
    frames: list[Frame] = []
    for packet in family.packets:
        for headers, is_last in _views(packet):
            frame = Frame(packet, headers, is_last, [])
            if packet.verdict.kind == "split" and frame.key not in written and _goes_on(frame, family):
                continue
            is_resent = any(link.kind == "retransmits" for link in packet.links)
            same = (
                None if is_resent else next((each for each in frames if _holds(each.headers, headers)), None)
            )
            if same is None:
                frames.append(frame)
            elif same.packet is not packet:
                same.copies.append(packet)
    return frames


def _flow(headers: Headers) -> Flow:
    """Wireshark looks into tunnels."""
    return headers.inner or headers.flow


def _views(packet: Packet) -> list[tuple[Headers, bool]]:
    first, last = packet.headers, packet.last_headers
    if first is None:
        return []
    if last is None or last.flow == first.flow:
        return [(first, False)]
    if _flow(last) != _flow(first):
        return [(first, False), (last, True)]
    return [(first, False)] if first.inner else [(last, True)]  # the one with the tunnel's header has both


def _goes_on(frame: Frame, family: Family) -> bool:
    """As its children. One that was rewritten before it was cut keeps its first frame."""
    packet = frame.packet
    is_rewritten_later = not frame.is_last and len(_views(packet)) > 1
    return not is_rewritten_later and any(
        each.parent == packet.id and each.headers for each in family.packets
    )


def _holds(one: Headers, other: Headers) -> bool:
    """Whether a relative's frame has nothing that Wireshark has not seen in `one`."""
    if _flow(one) != _flow(other):
        return False
    if one.tcp_seq is not None and other.tcp_seq is not None:
        return (other.tcp_seq - one.tcp_seq) % SEQUENCE_SPACE < max(one.payload_length, 1)
    if bool(one.inner) != bool(other.inner):  # one packet, in a tunnel and out of it
        return True
    return (
        len(
            {
                (each.ip_id, each.tcp_flags, each.message, each.fragment_at, each.length)
                for each in (one, other)
            }
        )
        == 1
    )


@dataclass
class Held:
    block: bytes
    is_final: bool
    has_drop: bool
    key: tuple[int, bool]
    is_withdrawn: bool = False


class TimeOrder:
    """Holds encoded frames until no earlier one can come, in bounded memory.

    A packet is reported when it ends, or as waiting if it lives long. The frame of one that waits keeps the
    others back for a while, in the hope of a verdict, and is then written as it stands.
    """

    def __init__(self) -> None:
        self.written: dict[tuple[int, bool], bool] = {}  # of waiting families: whether it told of a drop
        self._heap: list[tuple[int, int, Held]] = []
        self._waiting: dict[tuple[int, bool], Held] = {}
        self._serial = self._bytes = 0

    def add(self, time_ns: int, frame: Held) -> None:
        self._serial += 1
        self._bytes += len(frame.block) + _BOOKKEEPING_BYTES
        heapq.heappush(self._heap, (time_ns, self._serial, frame))
        if not frame.is_final:
            self._waiting[frame.key] = frame

    def withdraw(self, family: Family) -> None:
        """Its frames that are held, as newer ones follow."""
        for key in _keys(family) if self._waiting else ():
            if frame := self._waiting.pop(key, None):
                frame.is_withdrawn = True

    def forget(self, family: Family) -> None:
        for key in _keys(family) if self.written else ():
            self.written.pop(key, None)

    def release(self, final_until_ns: float, waiting_until_ns: float) -> Iterator[bytes]:
        """Those that are due, and as many more as are too many."""
        heap = self._heap
        while heap:
            time_ns, _, frame = heap[0]
            until_ns = final_until_ns if frame.is_final or frame.is_withdrawn else waiting_until_ns
            if time_ns > until_ns and self._bytes <= MAX_HELD_BYTES:
                return
            heapq.heappop(heap)
            self._bytes -= len(frame.block) + _BOOKKEEPING_BYTES
            if not frame.is_withdrawn:
                if not frame.is_final:
                    del self._waiting[frame.key]
                    self.written[frame.key] = frame.has_drop
                yield frame.block


def _keys(family: Family) -> Iterator[tuple[int, bool]]:
    return ((packet.id, is_last) for packet in family.packets for is_last in (False, True))
