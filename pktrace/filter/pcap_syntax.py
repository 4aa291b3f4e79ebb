"""Filters in pcap syntax: compiled by libpcap, then checked for what the kernel cannot run."""

from __future__ import annotations

import re

from pktrace.errors import UsageError
from pktrace.filter import classic, ebpf
from pktrace.filter.libpcap import PcapSyntaxError
from pktrace.filter.pcap_lists import compile_in_pieces, count_terms
from pktrace.filter.protocols import ETHER_SIZE, ETHER_TYPE_AT
from pktrace.filter.source import excerpt
from pktrace.filter.tree import ClassicCode, Pcap
from pktrace.filter.view import FRAME_MAX

MAX_TERMS = 1024

# The bytes that a router, a qdisc or checksum offload can rewrite between two gates.
_MUTABLE_BYTES = {
    "ip": {1, 8, 10, 11},  # tos, ttl, checksum
    "ip6": {0, 1, 2, 3, 7},  # traffic class, flow label, hop limit
    "tcp": {16, 17},
    "udp": {6, 7},
    "sctp": {8, 9, 10, 11},
    "icmp": {2, 3},
    "icmp6": {2, 3},
}
_LINK_NAMES = ("ether", "link")
_BYTE_ACCESS = r"(\w+)\s*\[(?:\s*(0x[0-9a-f]+|[1-9]\d{0,9}|0)\s*(?::\s*([124])\s*)?\])?"
_NAMES_VLAN = r"(?<![\w.-])(vlan|0x8100|0x88a8|0x9100)(?![\w.-])"

# What to add to libpcap's reason, by a pattern that the reason or the filter contains.
_ADVICE = (
    ("netmask not known", "Name the address instead, such as 'dst host 10.0.1.255'."),
    ("rejects all packets", "Its parts contradict each other; perhaps an 'and' should be an 'or'."),
    ("unknown host", "Check the name, or give an address."),
    (r"\b(port|host|net)\s*=", "pcap syntax has no '=' there: write 'port 80'."),
    (",", "pcap syntax has no lists: write 'port 80 or 443'."),
    ("[\"']", "pcap syntax has no quotes: remove those inside the filter."),
    ("", "Write it like 'tcp port 80 and host 10.0.0.1' (see man pcap-filter), or like TCP(dport=80)."),
)


def parse_pcap(text: str) -> Pcap:
    # libpcap knows its keywords in lower case only, and host names have no case.
    text = " ".join(text.lower().split())
    terms = count_terms(text)
    if terms > MAX_TERMS:
        raise UsageError(
            f"the filter has {terms:,} terms, and the limit in pcap syntax is {MAX_TERMS:,}. "
            'Use networks, or a list such as IP.src in ["10.0.0.1", "10.0.0.7"].'
        )
    try:
        code = compile_in_pieces(text)
    except PcapSyntaxError as error:
        reason = str(error).replace("can't parse filter expression: ", "")
        subject = text if reason == "syntax error" else reason
        advice = next(advice for pattern, advice in _ADVICE if re.search(pattern, subject))
        raise UsageError(f"bad filter {excerpt(text)}: libpcap says: {reason}. {advice}") from None
    _refuse_unrunnable(text, code)
    accesses = _byte_accesses(text)
    return Pcap(
        text=text,
        code=code,
        reads_vlan=bool(re.search(_NAMES_VLAN, text)),
        reads_link=_reads_link(code, accesses),
        mutable=any(_is_mutable(*access) for access in accesses),
    )


def _refuse_unrunnable(text: str, code: ClassicCode) -> None:
    if any(opcode == ebpf.JMP | ebpf.JA and distance >= 2**31 for opcode, _, _, distance in code):
        raise UsageError(
            f"cannot run {excerpt(text)} in the kernel: 'protochain' needs a loop. "
            "A scapy-style filter such as IPv6()/TCP() steps over extension headers."
        )
    for mode, offset, size in classic.packet_loads(code):
        if offset + size > FRAME_MAX and not (mode == classic.ABSOLUTE and offset in classic.ANCILLARY):
            raise UsageError(
                f"cannot run {excerpt(text)} in the kernel: it reads byte {offset + size - 1:,} of the "
                f"frame, and a filter sees only the first {FRAME_MAX:,}. Test an earlier byte."
            )


def _byte_accesses(text: str) -> list[tuple[str, range | None]]:
    """Each `proto[offset:size]` with the bytes that it reads, or None if the offset is computed."""
    return [
        (protocol, range(int(offset, 0), int(offset, 0) + int(size or 1)) if offset else None)
        for protocol, offset, size in re.findall(_BYTE_ACCESS, text)
    ]


def _reads_link(code: ClassicCode, accesses: list[tuple[str, range | None]]) -> bool:
    loads = classic.packet_loads(code)
    return any(mode == classic.ABSOLUTE and offset < ETHER_TYPE_AT for mode, offset, _ in loads) or any(
        protocol in _LINK_NAMES and read is None for protocol, read in accesses
    )


def _is_mutable(protocol: str, read: range | None) -> bool:
    if protocol in _LINK_NAMES:
        return read is None or read.stop > ETHER_SIZE
    if read is None:
        # In a transport header, such an offset is a name like tcpflags, or leads into the payload.
        return protocol in ("ip", "ip6")
    return not _MUTABLE_BYTES.get(protocol, set()).isdisjoint(read)
