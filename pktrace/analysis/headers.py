"""The few header fields that every packet needs. scapy is too slow for this; a test keeps the two agreed."""

from __future__ import annotations

import socket
from functools import lru_cache
from struct import Struct

from pktrace.analysis import dns
from pktrace.model import Flow, Headers

SEQUENCE_SPACE = 1 << 32  # of TCP

_IPV4 = Struct(">BxHHHBB2x8s")
_IPV6 = Struct(">4xHBB32s")
_TCP = Struct(">HHIIBB")
_PORTS = Struct(">HH")
_ETHERNET, _IP, _ARP, _IP6, _TAGS = 0x6558, 0x0800, 0x0806, 0x86DD, (0x8100, 0x88A8)
_EXTENSIONS, _FRAGMENT = (0, 43, 60), 44
_VXLAN_HAS_VNI, _VXLAN_REMOTE_CHECKSUM, _VXLAN_EXTENSIONS = 0x0800, 0x0020, 0x8468
_GENEVE_MUST_BE_ZERO = 0xC03F

_PROTOCOLS = {
    1: "icmp",
    2: "igmp",
    4: "ipip",
    6: "tcp",
    17: "udp",
    41: "ipv6",
    47: "gre",
    50: "esp",
    51: "ah",
}
_PROTOCOLS |= {58: "icmpv6", 89: "ospf", 103: "pim", 112: "vrrp", 132: "sctp", 136: "udplite"}
_ETHER_TYPES = {
    0x8809: "lacp",
    0x8847: "mpls",
    0x8863: "pppoe",
    0x8864: "pppoe",
    0x888E: "eapol",
    0x88CC: "lldp",
}
_ICMP = {0: "echo-reply", 3: "dest-unreach", 5: "redirect", 8: "echo-request", 11: "time-exceeded"}
_ICMP |= {12: "parameter-problem", 13: "timestamp-request", 14: "timestamp-reply"}
_UNREACHABLE = {
    0: "network-unreachable",
    1: "host-unreachable",
    2: "protocol-unreachable",
    3: "port-unreachable",
}
_UNREACHABLE |= {4: "fragmentation-needed", 9: "network-prohibited", 10: "host-prohibited"}
_UNREACHABLE |= {13: "communication-prohibited"}
_ICMP6 = {
    1: "dest-unreach",
    2: "packet-too-big",
    3: "time-exceeded",
    4: "parameter-problem",
    128: "echo-request",
}
_ICMP6 |= {
    129: "echo-reply",
    130: "mld-query",
    131: "mld-report",
    132: "mld-done",
    133: "router-solicitation",
}
_ICMP6 |= {134: "router-advertisement", 135: "neighbour-solicitation", 136: "neighbour-advertisement"}
_ICMP6 |= {137: "redirect", 143: "mld-report"}
_UNREACHABLE6 = {0: "network-unreachable", 1: "communication-prohibited", 3: "host-unreachable"}
_UNREACHABLE6 |= {4: "port-unreachable"}
_ERRORS = {*_UNREACHABLE.values(), "dest-unreach", "time-exceeded", "parameter-problem", "packet-too-big"}
_TCP_FLAGS = ["".join(flag for bit, flag in enumerate("FSRPAUEC") if byte >> bit & 1) for byte in range(256)]


@lru_cache(maxsize=4096)
def _flow(protocol: int, addresses: bytes, sport: int | None = None, dport: int | None = None) -> Flow:
    half = len(addresses) // 2
    family = socket.AF_INET if half == 4 else socket.AF_INET6
    source, destination = (
        socket.inet_ntop(family, addresses[:half]),
        socket.inet_ntop(family, addresses[half:]),
    )
    return Flow(_PROTOCOLS.get(protocol) or f"ip-{protocol}", source, sport, destination, dport)


def _word(frame: bytes, at: int) -> int:
    return int.from_bytes(frame[at : at + 2], "big")


def decode(frame: bytes, length: int, has_link: bool) -> Headers:
    """`frame` is the start of an Ethernet frame of `length` bytes. Any bytes will do."""
    return _decode(frame, length, has_link, 0, _ETHERNET, outermost=True)


def inner(outer: Headers) -> Headers:
    """Those of the packet inside its tunnel, in the same frame."""
    protocol = next((number for number, name in _PROTOCOLS.items() if name == outer.flow.proto), 0)
    found = _tunnel(outer.frame, outer.transport_at, protocol, outer.flow.dport)
    return (
        _decode(outer.frame, outer.length, outer.has_link, found[1], found[2], outermost=False)
        if found
        else outer
    )


def ahead(one: int, other: int) -> int:
    """How far one sequence number is ahead of the other; negative if it is behind."""
    return (one - other + SEQUENCE_SPACE // 2) % SEQUENCE_SPACE - SEQUENCE_SPACE // 2


def is_error(headers: Headers) -> bool:
    return headers.flow.proto in ("icmp", "icmpv6") and headers.info.partition(",")[0] in _ERRORS


def quoted(error: Headers) -> Headers | None:
    """Those of the packet that an ICMP error is about; None for any other packet."""
    if not is_error(error):
        return None
    kind = _IP if error.flow.proto == "icmp" else _IP6
    found = _decode(error.frame, error.length, False, error.transport_at + 8, kind, outermost=False)
    return found if found.flow.dst else None


def is_same_packet(one: bytes, other: bytes) -> bool:
    """Whether two frames differ at most in their Ethernet addresses and an IPv4 header's checksum."""
    return (
        one[26:] == other[26:]
        and one[12:24] == other[12:24]
        and (one[24:26] == other[24:26] or one[12:14] == b"\x08\0")
    )


def _decode(frame: bytes, length: int, has_link: bool, at: int, kind: int, outermost: bool) -> Headers:
    vlan = None
    if kind == _ETHERNET:
        kind, at = _word(frame, at + 12), at + 14
    while kind in _TAGS:
        vlan = _word(frame, at) & 0xFFF if vlan is None else vlan
        kind, at = _word(frame, at + 2), at + 4

    size, ip_id, fragment = len(frame), None, 0
    if kind == _IP and size >= at + 20:
        first, total, ip_id, fragment, ttl, protocol, addresses = _IPV4.unpack_from(frame, at)
        end, at = at + total, at + 4 * (first & 15)
        offset, more = 8 * (fragment & 0x1FFF), fragment & 0x2000
    elif kind == _IP6 and size >= at + 40:
        total, protocol, ttl, addresses = _IPV6.unpack_from(frame, at)
        end, at = at + 40 + total, at + 40
        while (protocol in _EXTENSIONS or protocol == _FRAGMENT) and size >= at + 8 and fragment < 8:
            if protocol == _FRAGMENT:
                fragment, ip_id = _word(frame, at + 2), int.from_bytes(frame[at + 4 : at + 8], "big")
            protocol, at = frame[at], at + 8 + (0 if protocol == _FRAGMENT else 8 * frame[at + 1])
        offset, more = fragment & 0xFFF8, fragment & 1
    else:
        flow, info = _not_ip(frame, at, kind)
        return Headers(flow, frame, has_link, length, info, vlan)

    # An offloaded packet may be longer than its header can say, and a short frame is padded.
    payload = (end if total and end < length else length) - at
    flow, info, seq, ack, tunnel, inner = _flow(protocol, addresses), "", None, None, None, None
    if offset:
        info = f"fragment at {offset}"
    elif protocol == 6 and size >= at + 14:
        sport, dport, seq, ack, words, flags = _TCP.unpack_from(frame, at)
        flow, info = _flow(protocol, addresses, sport, dport), _TCP_FLAGS[flags]
        payload -= 4 * (words >> 4)
    elif protocol in (6, 17, 132, 136) and size >= at + 4:
        flow = _flow(protocol, addresses, *_PORTS.unpack_from(frame, at))
        payload -= 12 if protocol == 132 else 8
    elif protocol in (1, 58) and size >= at + 2:
        info, payload = _icmp_info(frame, at, protocol), payload - 8
    if more and not offset and protocol != 6:
        info = f"{info}, first fragment" if info else "first fragment"
    message = None
    if protocol == 17 and dns.PORT in (flow.sport, flow.dport):
        message = dns.decode(frame[at + 8 :])
    if outermost and not offset and (found := _tunnel(frame, at, protocol, flow.dport)):
        tunnel, inner = found[0], _decode(frame, length, has_link, found[1], found[2], outermost=False).flow
    return Headers(
        flow,
        frame,
        has_link,
        length,
        info,
        vlan,
        ttl,
        ip_id,
        seq,
        ack,
        max(payload, 0),
        tunnel,
        inner,
        at,
        message,
    )


def _not_ip(frame: bytes, at: int, kind: int) -> tuple[Flow, str]:
    if kind == _ARP and len(frame) >= at + 28:
        sender, target = (
            socket.inet_ntoa(frame[at + 14 : at + 18]),
            socket.inet_ntoa(frame[at + 24 : at + 28]),
        )
        return Flow("arp", sender, None, target), {1: "who-has", 2: "is-at"}.get(_word(frame, at + 6), "")
    known = {_IP: "ip", _IP6: "ipv6", _ARP: "arp", **_ETHER_TYPES}
    return Flow(known.get(kind) or ("llc" if kind < 0x600 else f"ether-{kind:04x}")), ""


def _icmp_info(frame: bytes, at: int, protocol: int) -> str:
    kind, code = frame[at], frame[at + 1]
    names, unreachable = (_ICMP, _UNREACHABLE) if protocol == 1 else (_ICMP6, _UNREACHABLE6)
    name = names.get(kind) or f"type-{kind}"
    name = unreachable.get(code, name) if name == "dest-unreach" else name
    if name in ("fragmentation-needed", "packet-too-big"):
        return f"{name}, mtu {_word(frame, at + 6)}"
    return name


def _is_vxlan(header: bytes) -> bool:
    """By its flags and reserved bits, as in bpf/headers.h. Any program can use a tunnel's port."""
    flags = _word(header, 0)
    is_clear = not _word(header, 7) or bool(flags & _VXLAN_REMOTE_CHECKSUM)
    return flags & ~_VXLAN_EXTENSIONS == _VXLAN_HAS_VNI and is_clear


def _is_geneve(header: bytes) -> bool:
    return len(header) == 8 and not _word(header, 0) & _GENEVE_MUST_BE_ZERO and not header[7]


def _tunnel(frame: bytes, at: int, protocol: int, port: int | None) -> tuple[str, int, int] | None:
    """Its name, and where the inner packet starts, with which type."""
    if protocol == 17 and port in (4789, 8472) and _is_vxlan(frame[at + 8 : at + 16]):
        found = "vxlan", at + 16, _ETHERNET
    elif protocol == 17 and port == 6081 and _is_geneve(frame[at + 8 : at + 16]):
        found = "geneve", at + 16 + 4 * (frame[at + 8] & 63), _word(frame, at + 10)
    elif protocol == 47 and len(frame) > at:
        found = "gre", at + 4 + 4 * bin(frame[at] & 0xB0).count("1"), _word(frame, at + 2)
    elif protocol in (4, 41):
        found = "ipip", at, _IP if protocol == 4 else _IP6
    else:
        return None
    return found if len(frame) >= found[1] + 14 else None
