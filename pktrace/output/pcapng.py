"""The trace as a capture file for Wireshark.

Written here because scapy's writer has no nanoseconds. The format: draft-ietf-opsawg-pcapng.
"""

from __future__ import annotations

import struct
from typing import BinaryIO

from pktrace.model import Event, Family, Header, Headers, Leg, Packet, Summary, Tick
from pktrace.output import phrases
from pktrace.output.base import Cache
from pktrace.output.landmarks import join_unplaced, outline_to
from pktrace.output.safe import printable
from pktrace.version import VERSION
from pktrace.words import counted

_SECTION, _INTERFACE, _STATISTICS, _PACKET = 0x0A0D0D0A, 1, 5, 6
_BYTE_ORDER = 0x1A2B3C4D
_COMMENT, _INTERFACE_NAME, _APPLICATION, _RESOLUTION = 1, 2, 4, 9
_ETHERNET = 1
_NANOSECONDS = b"\x09"
_MAX_OPTION = 32768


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
    """A frame for each packet as it was first seen, and another as last seen if its addresses changed."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._interfaces: Cache[tuple[str, str | None, str | None], int] = Cache()
        self._described = 0
        self._hosts = 0
        self._without_headers = 0
        self._time_ns = 0
        self._stories: Cache[tuple[int, int], tuple[object, str, list[Leg]]] = Cache()
        section = struct.pack("<IHHq", _BYTE_ORDER, 1, 0, -1)
        stream.write(_block(_SECTION, section, _text(_APPLICATION, f"pktrace {VERSION}")))

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                self._family(event)
        elif isinstance(event, (Header, Tick)):
            self._hosts += isinstance(event, Header)
            self._time_ns = event.time_ns
            self._stream.flush()
        elif isinstance(event, Summary):
            self._summary(event)
            self._stream.flush()

    def _family(self, family: Family) -> None:
        # A packet that goes on as its children would look to Wireshark like their earlier transmission.
        parents = {packet.parent for packet in family.packets if packet.headers}
        for packet in family.packets:
            if packet.verdict.kind == "split" and packet.id in parents and not packet.changes:
                continue
            if packet.headers is None:
                self._without_headers += 1
            else:
                self._packet(packet, packet.headers)

    def _packet(self, packet: Packet, headers: Headers) -> None:
        key = (id(packet.legs), id(packet.verdict))
        _, story, legs = self._stories.get(key) or self._stories.keep(
            key, ((packet.legs, packet.verdict), _story(packet), join_unplaced(packet.legs))
        )
        legs = legs or [Leg(packet.verdict.netns, packet.verdict.dev, 0, ())]
        changes = "".join(f"\n{phrases.change_text(each)}" for each in packet.changes)
        self._frame(packet, legs[0], headers, 0, f"{_identity(packet)}: {story}{changes}")
        last = packet.last_headers
        if last and last.flow != headers.flow:
            offset_ns = packet.offsets_ns[-1] if packet.offsets_ns else 0
            self._frame(packet, legs[-1], last, offset_ns, f"#{packet.id} as last seen: {story}{changes}")

    def _frame(self, packet: Packet, leg: Leg, headers: Headers, offset_ns: int, comment: str) -> None:
        captured = len(headers.frame)
        body = (
            struct.pack("<I", self._interface(packet.host, leg.netns, leg.dev))
            + _time(packet.time_ns + offset_ns)
            + struct.pack("<II", captured, min(max(headers.length, captured), 2**31 - 1))
            + headers.frame
        )
        self._stream.write(_block(_PACKET, body, _text(_COMMENT, comment)))

    def _interface(self, host: str, netns: str | None, dev: str | None) -> int:
        number = self._interfaces.get((host, netns, dev))
        if number is None:
            name = "/".join(filter(None, (host if self._hosts > 1 else None, netns, dev))) or "-"
            options = _text(_INTERFACE_NAME, printable(name)) + _option(_RESOLUTION, _NANOSECONDS)
            self._stream.write(_block(_INTERFACE, struct.pack("<HxxI", _ETHERNET, 0), options))
            number = self._interfaces.keep((host, netns, dev), self._described)
            self._described += 1
        return number

    def _summary(self, summary: Summary) -> None:
        lines = [phrases.summary_text(summary), *phrases.summary_remarks(summary)]
        if self._without_headers:
            lines.append(f"Left out for lack of headers: {counted(self._without_headers, 'packet')}.")
        if not self._described:
            self._interface("", None, None)
        body = struct.pack("<I", 0) + _time(self._time_ns)
        self._stream.write(_block(_STATISTICS, body, _text(_COMMENT, "\n".join(lines))))
