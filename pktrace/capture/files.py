"""The records of a pcap or pcapng file, through scapy's raw readers."""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from pktrace.typed import Malformed

_LARGEST_READ = 1 << 24
_LARGEST_PACKET = 1 << 20  # twice BIG TCP's
_SECOND = 1_000_000_000
_LINK_TYPE = 0xFFFF  # the bits above it tell of a frame check sequence
_STATISTICS, _DROP_COUNTS = 5, (5, 7)  # the block, and its isb_ifdrop and isb_osdrop
_IS_OUTGOING = {1: False, 2: True}


class Captured(NamedTuple):
    time_ns: int
    link_type: int
    data: bytes
    length: int  # before the snap length cut it
    interface: str | None = None
    is_outgoing: bool | None = None


class _Input:
    """What scapy reads from. It stops alike at the end, at a cut and at damage, which this tells apart."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.position = 0
        self.short_read: tuple[int, int] | None = None  # the first: how much was wanted, and how much came
        self._pieces, self._buffer, self._at = pieces, b"", 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_READ:
            raise Malformed(f"a record claims to have {size:,} bytes")
        while len(self._buffer) - self._at < size and (more := next(self._pieces, None)) is not None:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        data = self._buffer[self._at : self._at + size]
        self._at, self.position = self._at + len(data), self.position + len(data)
        if len(data) < size:
            self.short_read = self.short_read or (size, len(data))
        return data


class CaptureFile:
    """`records` raises Malformed for damage."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.is_cut_off = False
        self.whole_bytes = 0  # up to the end of the latest record
        self.end_ns = 0  # when capturing stopped, if the file tells
        self.missed: dict[int, int] = {}  # packets that the capturing program had no room for, by interface
        self._input = _Input(pieces)

    def records(self) -> Iterator[Captured]:
        from scapy.error import Scapy_Exception
        from scapy.utils import RawPcapNgReader, RawPcapReader

        logger = logging.getLogger("scapy.runtime")  # it would warn of what is said here in other words
        was_disabled, logger.disabled = logger.disabled, True
        try:
            reader: Any = RawPcapReader(self._input)  # type: ignore[arg-type]
            is_next_generation = isinstance(reader, RawPcapNgReader)
            if is_next_generation:
                _number_interfaces_by_section(reader)
                reader.blocktypes[_STATISTICS] = lambda block, _size: self._read_statistics(reader, block)
            for data, about in reader:
                record = _of_pcapng(data, about) if is_next_generation else _of_pcap(reader, data, about)
                if self._input.short_read:
                    self.is_cut_off = True
                    return
                self.whole_bytes = self._input.position
                yield record
            self.is_cut_off = self._input.short_read != (4 if is_next_generation else 16, 0)
        except (Scapy_Exception, EOFError, LookupError, struct.error):
            self.is_cut_off = True
        finally:
            logger.disabled = was_disabled
        if not self._input.short_read:
            raise Malformed("a block of the capture has the wrong form")

    def _read_statistics(self, reader: Any, block: bytes) -> None:
        interface, high, low = struct.unpack_from(reader.endian + "III", block)
        options = reader.interfaces[interface][2]
        resolution = options["tsresol"] if isinstance(options, dict) else options  # as an older scapy has it
        self.end_ns = (high << 32 | low) * _SECOND // resolution
        at = 12
        while at + 12 <= len(block):
            code, size, value = struct.unpack_from(reader.endian + "HHQ", block, at)
            if code in _DROP_COUNTS and size == 8:
                self.missed[interface] = max(self.missed.get(interface, 0), value)
            at += 4 + size + -size % 4


def _number_interfaces_by_section(reader: Any) -> None:
    """scapy goes on counting, which gives the packets of files that `cat` has joined the wrong ones."""
    read_section = getattr(reader, "_read_block_shb", None)

    def start_section() -> None:
        reader.interfaces.clear()
        if read_section:
            read_section()

    reader._read_block_shb = start_section


def _of_pcap(reader: Any, data: bytes, about: Any) -> Captured:
    if about.caplen > _LARGEST_PACKET or not about.wirelen:
        raise Malformed(f"a packet claims to have {about.caplen:,} of {about.wirelen:,} bytes")
    time_ns = about.sec * _SECOND + about.usec * (1 if reader.nano else 1000)
    return Captured(time_ns, reader.linktype & _LINK_TYPE, data, max(about.wirelen, len(data)))


def _of_pcapng(data: bytes, about: Any) -> Captured:
    if about.tshigh is None:
        raise Malformed("a packet has no time, as none has in a simple packet block")
    time_ns = (about.tshigh << 32 | about.tslow) * _SECOND // about.tsresol
    if time_ns >> 63:
        raise Malformed("a packet's time is centuries ahead")
    name = getattr(about, "ifname", None)  # an older scapy has neither of these
    return Captured(
        time_ns,
        about.linktype,
        data,
        max(about.wirelen, len(data)),
        name.rstrip(b"\0").decode(errors="replace") if name else None,
        _IS_OUTGOING.get(getattr(about, "direction", None) or 0),
    )
