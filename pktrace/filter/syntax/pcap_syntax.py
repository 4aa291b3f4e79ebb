"""Filters in pcap syntax: compiled by libpcap, then checked for what the kernel cannot run."""

from __future__ import annotations

import contextlib
import re

from pktrace.errors import UsageError
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf import classic
from pktrace.filter.protocols import ETHER_SIZE, ETHER_TYPE_AT
from pktrace.filter.syntax.libpcap import PcapSyntaxError
from pktrace.filter.syntax.pcap_lists import compile_in_pieces, count_terms
from pktrace.filter.syntax.source import excerpt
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

# What to add to libpcap's reason, by a pattern that it contains.
_ADVICE_ON_REASON = (
    ("netmask not known", "Name the address instead, such as 'dst host 10.0.1.255'."),
    ("rejects all packets", "Its parts contradict each other; perhaps an 'and' should be an 'or'."),
    ("unknown (ether )?(host|network)", "Check the name, or give an address."),
    ("unknown port", "Check the name, or give a number."),
    ("[Mm]ask syntax for networks only", "Write 'net' instead of 'host'."),
    ("non-network bits", "Give the network's first address, or write 'host' without the mask."),
)
# A syntax error names nothing, so these patterns are for the filter.
_ADVICE_ON_TEXT = (
    (r"\b(port|host|net)\s*=", "pcap syntax has no '=' there: write 'port 80'."),
    (",", "pcap syntax has no lists: write 'port 80 or 443'."),
    ("[\"']", "pcap syntax has no quotes: remove those inside the filter."),
)
_EXAMPLES = "Write it like 'tcp port 80 and host 10.0.0.1' (see man pcap-filter), or like TCP(dport=80)."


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
        advice = _advice(text, reason)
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


def _advice(text: str, reason: str) -> str:
    if found := re.fullmatch('non-network bits set in "(.*)"', reason):
        from ipaddress import ip_interface

        with contextlib.suppress(ValueError):
            meant = ip_interface(found[1].replace(" mask ", "/"))
            return f"Write 'net {meant.network}' for the network, or 'host {meant.ip}' for that address."
    is_vague = reason.startswith(("syntax error", "illegal token", "illegal char"))
    subject, table = (text, _ADVICE_ON_TEXT) if is_vague else (reason, _ADVICE_ON_REASON)
    return next((advice for pattern, advice in table if re.search(pattern, subject)), _EXAMPLES)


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
