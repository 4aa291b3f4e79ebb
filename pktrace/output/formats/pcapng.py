"""The trace as a capture file for Wireshark.

Written here because scapy's writer has no nanoseconds. The format: draft-ietf-opsawg-pcapng.
"""

from __future__ import annotations

import math
import struct
from typing import BinaryIO

from pktrace.model import Event, Family, Header, Leg, Packet, Summary, Tick
from pktrace.output import phrases
from pktrace.output.base import Cache
from pktrace.output.formats.frames import Frame, Held, TimeOrder, frames_of
from pktrace.output.safe import printable
from pktrace.output.text.landmarks import join_unplaced, outline_to
from pktrace.version import VERSION
from pktrace.words import counted

_SECTION, _INTERFACE, _STATISTICS, _PACKET = 0x0A0D0D0A, 1, 5, 6
_BYTE_ORDER = 0x1A2B3C4D
_COMMENT, _INTERFACE_NAME, _APPLICATION, _RESOLUTION = 1, 2, 4, 9
_ETHERNET = 1
_NANOSECONDS = b"\x09"
_MAX_OPTION = 32768
_MOVE_BYTES = 1 << 20
_ANNOUNCED_NS = 1_500_000_000  # by then a packet has ended, or has been reported as waiting
_DELAY_NS = 5_000_000_000  # or has come back from an upcall, or was given up
_JOINED_NS = 4_000_000_000  # more, for which a family may wait for another host
_PATIENCE_NS = 65_000_000_000  # a fragment waits for up to a minute


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _option(code: int, value: bytes) -> bytes:
    return struct.pack("<HH", code, len(value)) + _padded(value)


def _text(code: int, text: str) -> bytes:
    data = text.encode()
    if len(data) > _MAX_OPTION:
        data = data[:_MAX_OPTION].decode(errors="ignore").encode() + b"... (cut)"
    return _option(code, data)


def _block(kind: int, body: bytes, options: bytes) -> bytes:
    content = _padded(body) + options + _option(0, b"")
    length = struct.pack("<I", len(content) + 12)
    return struct.pack("<I", kind) + length + content + length


def _time(time_ns: int) -> bytes:
    return struct.pack("<II", *divmod(min(max(time_ns, 0), 2**63 - 1), 2**32))


def _move_up(file: BinaryIO, start: int, end: int, shift: int) -> None:
    while end > start:
        size = min(end - start, _MOVE_BYTES)
        end -= size
        file.seek(end)
        data = file.read(size)
        file.seek(end + shift)
        file.write(data)


def _identity(packet: Packet) -> str:
    notes = [f"#{packet.id}"]
    if packet.parent is not None:
        notes.append(phrases.relation_text(packet))
    if packet.sender:
        notes.append(f"from {phrases.process_text(packet.sender)}")
    notes += map(phrases.link_text, packet.links)
    if why := phrases.context_text(packet):
        notes.append(why)
    if not packet.verdict_complete:
        notes.append("INCOMPLETE")
    return ", ".join(notes)


def _story(packet: Packet) -> str:
    lines = [phrases.verdict_text(packet.verdict), *phrases.verdict_details(packet.verdict)]
    lines += [
        f"{phrases.place_text(leg.netns, leg.dev)}: {printable(' > '.join(leg.functions))}"
        for leg in outline_to(packet.verdict, packet.legs).legs
    ]
    return "\n".join(lines)


class PcapngOutput:
    """Frames in the order of their times. With `is_watched`, none is held for longer than it must be."""

    def __init__(self, stream: BinaryIO, *, is_watched: bool = False) -> None:
        self._stream = stream
        self._size = 0
        self._interfaces: Cache[tuple[str, str | None, str | None], int] = Cache()
        self._descriptions: list[tuple[int, bytes]] = []  # of the interfaces, each with its offset
        self._clocks: dict[str, int] = {}  # by host
        self._hosts = 0
        self._without_headers = 0
        self._time_ns = 0
        self._order = TimeOrder()
        self._delay_ns, self._patience_ns = (_ANNOUNCED_NS,) * 2 if is_watched else (_DELAY_NS, _PATIENCE_NS)
        self._stories: Cache[tuple[int, int], tuple[object, str, list[Leg]]] = Cache()
        section = struct.pack("<IHHq", _BYTE_ORDER, 1, 0, -1)
        self._write(_block(_SECTION, section, _text(_APPLICATION, f"pktrace {VERSION}")))

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            self._family(event)
            self._release(-math.inf, -math.inf)
        elif isinstance(event, Header):
            self._hosts += 1
            self._time_ns = event.time_ns
            if event.drops_only:  # no packet is reported as waiting
                self._delay_ns = self._patience_ns
            self._stream.flush()
        elif isinstance(event, Tick):
            self._time_ns = event.time_ns
            self._clocks[event.host] = event.host_time_ns or event.time_ns
            now_ns = min(self._clocks.values()) - (_JOINED_NS if self._hosts > 1 else 0)
            self._release(now_ns - self._delay_ns, now_ns - self._patience_ns)
            self._stream.flush()
        elif isinstance(event, Summary):
            self._release(math.inf, math.inf)
            self._summary(event)
            self._stream.flush()

    def put_interfaces_first(self, file: BinaryIO) -> None:
        """In the finished capture, which ends where `file` stands. reordercap knows only those at the start.

        Until then each precedes its first frame, so that the file can be read while it grows.
        """
        start, shift = file.tell() - self._size, 0
        for (earlier, block), (offset, moved) in reversed(
            list(zip(self._descriptions, self._descriptions[1:]))
        ):
            shift += len(moved)
            _move_up(file, start + earlier + len(block), start + offset, shift)
        file.seek(start + self._descriptions[0][0])
        file.write(b"".join(block for _, block in self._descriptions))

    def _write(self, block: bytes) -> None:
        self._size += len(block)
        self._stream.write(block)

    def _release(self, final_until_ns: float, waiting_until_ns: float) -> None:
        for block in self._order.release(final_until_ns, waiting_until_ns):
            self._write(block)

    def _family(self, family: Family) -> None:
        order = self._order
        order.withdraw(family)
        for frame in frames_of(family, order.written):
            drops, time_ns = frame.drops, frame.time_ns
            if frame.key in order.written:
                if family.waiting or not drops or order.written[frame.key]:
                    continue
                # It was written before its drop, which is worth another frame.
                time_ns = max(
                    each.time_ns + (each.offsets_ns[-1] if each.offsets_ns else 0) for each in drops
                )
            order.add(time_ns, Held(self._encode(frame, time_ns), not family.waiting, bool(drops), frame.key))
        if not family.waiting:
            order.forget(family)
            self._without_headers += sum(packet.headers is None for packet in family.packets)

    def _told(self, packet: Packet) -> tuple[str, list[Leg]]:
        key = (id(packet.legs), id(packet.verdict))
        _, story, legs = self._stories.get(key) or self._stories.keep(
            key, ((packet.legs, packet.verdict), _story(packet), join_unplaced(packet.legs))
        )
        changes = "".join(f"\n{phrases.change_text(each)}" for each in packet.changes)
        return story + changes, legs or [Leg(packet.verdict.netns, packet.verdict.dev, 0, ())]

    def _encode(self, frame: Frame, time_ns: int) -> bytes:
        packet, headers = frame.packet, frame.headers
        story, legs = self._told(packet)
        comments = [f"{_identity(packet)}{', as last seen' if frame.is_last else ''}: {story}"]
        # Drops first, because a long comment is cut.
        copies = sorted(frame.copies, key=lambda copy: copy.verdict.kind != "dropped")
        comments += [f"{_identity(copy)}: {self._told(copy)[0]}" for copy in copies]
        leg, captured = legs[-1 if frame.is_last else 0], len(headers.frame)
        body = (
            struct.pack("<I", self._interface(packet.host, leg.netns, leg.dev))
            + _time(time_ns)
            + struct.pack("<II", captured, min(max(headers.length, captured), 2**31 - 1))
            + headers.frame
        )
        return _block(_PACKET, body, _text(_COMMENT, "\n".join(comments)))

    def _interface(self, host: str, netns: str | None, dev: str | None) -> int:
        number = self._interfaces.get((host, netns, dev))
        if number is None:
            name = "/".join(filter(None, (host if self._hosts > 1 else None, netns, dev))) or "-"
            options = _text(_INTERFACE_NAME, printable(name)) + _option(_RESOLUTION, _NANOSECONDS)
            block = _block(_INTERFACE, struct.pack("<HxxI", _ETHERNET, 0), options)
            number = self._interfaces.keep((host, netns, dev), len(self._descriptions))
            self._descriptions.append((self._size, block))
            self._write(block)
        return number

    def _summary(self, summary: Summary) -> None:
        lines = [phrases.summary_text(summary), *phrases.summary_remarks(summary)]
        if self._without_headers:
            lines.append(f"Left out for lack of headers: {counted(self._without_headers, 'packet')}.")
        if not self._descriptions:
            self._interface("", None, None)
        body = struct.pack("<I", 0) + _time(self._time_ns)
        self._write(_block(_STATISTICS, body, _text(_COMMENT, "\n".join(lines))))
