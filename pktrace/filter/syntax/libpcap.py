"""libpcap's filter compiler, through ctypes."""

from __future__ import annotations

import ctypes
import struct
from functools import cache

from pktrace.errors import CannotTrace
from pktrace.filter.tree import ClassicCode

# Debian keeps an old name. ctypes.util.find_library would run ldconfig, which is slow.
_NAMES = ("libpcap.so.0.8", "libpcap.so.1", "libpcap.so", "libpcap.dylib")
_DLT_EN10MB = 1
_SNAPLEN = 262144
_OPTIMIZE = 1
_NETMASK_UNKNOWN = 0xFFFFFFFF
CLASSIC_INSTRUCTION = struct.Struct("=HBBI")


class PcapSyntaxError(ValueError):
    """libpcap's own words for what is wrong with a filter."""


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_uint), ("instructions", ctypes.c_void_p))


@cache
def library() -> ctypes.CDLL:
    for name in _NAMES:
        try:
            found = ctypes.CDLL(name)
        except OSError:
            continue
        found.pcap_open_dead.restype = ctypes.c_void_p
        found.pcap_geterr.restype = ctypes.c_char_p
        return found
    raise CannotTrace(
        "cannot compile a filter in pcap syntax: libpcap is not installed. Install it (apt install "
        "libpcap0.8, or dnf install libpcap), or write the filter scapy-style, such as TCP(dport=80)."
    )


def compile_classic(text: str) -> ClassicCode:
    """Classic BPF for Ethernet frames."""
    pcap = library()
    handle = ctypes.c_void_p(pcap.pcap_open_dead(_DLT_EN10MB, _SNAPLEN))
    if not handle:
        raise MemoryError
    program = Program()
    try:
        netmask = ctypes.c_uint32(_NETMASK_UNKNOWN)
        if pcap.pcap_compile(handle, ctypes.byref(program), text.encode(), _OPTIMIZE, netmask):
            raise PcapSyntaxError(pcap.pcap_geterr(handle).decode(errors="replace"))
        code = ctypes.string_at(program.instructions, program.length * CLASSIC_INSTRUCTION.size)
        pcap.pcap_freecode(ctypes.byref(program))
    finally:
        pcap.pcap_close(handle)
    return list(CLASSIC_INSTRUCTION.iter_unpack(code))
