"""The few header fields that every packet needs. scapy is too slow for this; a test keeps the two agreed."""

from __future__ import annotations

import socket
from functools import lru_cache
from struct import Struct, pack

from pktrace.model import Flow, Headers
from pktrace.packets import dns
from pktrace.wire import FIN, SYN, Message

SEQUENCE_SPACE = 1 << 32  # of TCP

_IPV4 = Struct(">BxHHHBB2x8s")
_IPV6 = Struct(">4xHBB32s")
_TCP = Struct(">HHIIBB")
_PORTS, _EDGES = Struct(">HH"), Struct(">II")
_PLAIN_TCP = Struct(">16xHHHB3x12sIIBB")  # from the start of the frame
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
_ICMP = {
    0: Message.ECHO_REPLY,
    3: Message.UNREACHABLE,
    5: Message.REDIRECT,
    8: Message.ECHO_REQUEST,
    11: Message.TIME_EXCEEDED,
    12: Message.PARAMETER_PROBLEM,
    13: Message.TIMESTAMP_REQUEST,
    14: Message.TIMESTAMP_REPLY,
}
_UNREACHABLE = {
    0: Message.NETWORK_UNREACHABLE,
    1: Message.HOST_UNREACHABLE,
    2: Message.PROTOCOL_UNREACHABLE,
    3: Message.PORT_UNREACHABLE,
    4: Message.FRAGMENTATION_NEEDED,
    9: Message.NETWORK_PROHIBITED,
    10: Message.HOST_PROHIBITED,
    13: Message.PROHIBITED,
}
_ICMP6 = {
    1: Message.UNREACHABLE,
    2: Message.PACKET_TOO_BIG,
    3: Message.TIME_EXCEEDED,
    4: Message.PARAMETER_PROBLEM,
    128: Message.ECHO_REQUEST,
    129: Message.ECHO_REPLY,
    130: Message.MLD_QUERY,
    131: Message.MLD_REPORT,
    132: Message.MLD_DONE,
    133: Message.ROUTER_SOLICITATION,
    134: Message.ROUTER_ADVERTISEMENT,
    135: Message.NEIGHBOUR_SOLICITATION,
    136: Message.NEIGHBOUR_ADVERTISEMENT,
    137: Message.REDIRECT,
    143: Message.MLD_REPORT,
    **dict.fromkeys((151, 152, 153), Message.MULTICAST_ROUTER_DISCOVERY),
}
_UNREACHABLE6 = {
    0: Message.NETWORK_UNREACHABLE,
    1: Message.PROHIBITED,
    3: Message.HOST_UNREACHABLE,
    4: Message.PORT_UNREACHABLE,
}
_ARP_MESSAGES = {1: Message.ARP_REQUEST, 2: Message.ARP_REPLY}
_TCP_END, _TCP_NOP, _TCP_MSS, _TCP_SCALE, _TCP_SACK, _TCP_TIMESTAMP = 0, 1, 2, 3, 5, 8
_LARGEST_SCALE = 14


@lru_cache(maxsize=1024)
def _addresses(both: bytes) -> tuple[str, str]:
    half = len(both) // 2
    family = socket.AF_INET if half == 4 else socket.AF_INET6
    return socket.inet_ntop(family, both[:half]), socket.inet_ntop(family, both[half:])


@lru_cache(maxsize=4096)
def _flow(protocol: int, addresses: bytes, sport: int | None = None, dport: int | None = None) -> Flow:
    source, destination = _addresses(addresses)
    return Flow(_PROTOCOLS.get(protocol) or f"ip-{protocol}", source, sport, destination, dport)


@lru_cache(maxsize=1024)
def _tcp_flow(ends: bytes) -> Flow:
    """From two IPv4 addresses and two ports."""
    (source, destination), (sport, dport) = _addresses(ends[:8]), _PORTS.unpack_from(ends, 8)
    return tuple.__new__(Flow, ("tcp", source, sport, destination, dport))


def _word(frame: bytes, at: int) -> int:
    return int.from_bytes(frame[at : at + 2], "big")


def decode(frame: bytes, length: int, has_link: bool) -> Headers:
    """`frame` is the start of an Ethernet frame of `length` bytes. Any bytes will do."""
    if len(frame) < _PLAIN_TCP.size or frame[23] != 6 or frame[12:15] != b"\x08\x00\x45":
        return _decode(frame, length, has_link, 0, _ETHERNET, outermost=True)
    # A short cut for TCP over IPv4 without tags or options.
    total, ip_id, fragment, ttl, ends, seq, ack, words, flags = _PLAIN_TCP.unpack_from(frame)
    if fragment & 0x3FFF:
        return _decode(frame, length, has_link, 0, _ETHERNET, outermost=True)
    payload = (total + 14 if 0 < total < length - 14 else length) - 34 - 4 * (words >> 4)
    fields = (
        _tcp_flow(ends), frame, has_link, length, None, None, ttl, ip_id, seq, ack,
        payload if payload > 0 else 0, None, None, 34, None, flags, None,
    )  # fmt: skip
    return tuple.__new__(Headers, fields)


def imagined(flow: Flow) -> Headers:
    """Those of an empty packet of TCP or UDP, of which only the ends are known."""
    family = socket.AF_INET6 if ":" in str(flow.dst) else socket.AF_INET
    ends = b"".join(socket.inet_pton(family, str(each)) for each in (flow.src, flow.dst))
    protocol, rest = (6, bytes(8) + b"\x50" + bytes(7)) if flow.proto == "tcp" else (17, b"\0\x08\0\0")
    transport = pack("!HH", flow.sport or 0, flow.dport or 0) + rest
    if family == socket.AF_INET:
        network = pack("!HBxH4xBB2x", 0x0800, 0x45, 20 + len(transport), 64, protocol)
    else:
        network = pack("!HB3xHBB", 0x86DD, 0x60, len(transport), protocol, 64)
    frame = bytes(12) + network + ends + transport
    return decode(frame, len(frame), False)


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


def sequence_size(segment: Headers) -> int:
    """SYN and FIN take a number each."""
    flags = segment.tcp_flags
    return segment.payload_length + (flags & FIN) + (flags & SYN > 0)


def tcp_header_size(segment: Headers) -> int:
    return 4 * (segment.frame[segment.transport_at + 12] >> 4)


def _tcp_option(segment: Headers, kind: int) -> bytes:
    """Its value, or nothing."""
    options = segment.frame[segment.transport_at + 20 : segment.transport_at + tcp_header_size(segment)]
    while len(options) > 2 and options[0] != _TCP_END:
        if options[0] == kind:
            return options[2 : options[1]]
        options = options[1 if options[0] == _TCP_NOP else max(options[1], 2) :]
    return b""


def tcp_mss(syn: Headers) -> int | None:
    return _word(value, 0) if len(value := _tcp_option(syn, _TCP_MSS)) == 2 else None


def tcp_window_scale(syn: Headers) -> int | None:
    return min(value[0], _LARGEST_SCALE) if (value := _tcp_option(syn, _TCP_SCALE)) else None


def tcp_window(segment: Headers) -> int:
    """Not yet scaled."""
    return _word(segment.frame, segment.transport_at + 14)


def tcp_timestamp(segment: Headers) -> int | None:
    """The sender's own."""
    return (
        int.from_bytes(value[:4], "big") if len(value := _tcp_option(segment, _TCP_TIMESTAMP)) >= 4 else None
    )


def tcp_duplicate_sack(ack: Headers) -> int:
    """How many bytes it says have arrived twice: those of a first SACK block that tells nothing new."""
    if len(blocks := _tcp_option(ack, _TCP_SACK)) < _EDGES.size:
        return 0
    start, end = _EDGES.unpack_from(blocks)
    is_known = ahead(end, ack.tcp_ack or 0) <= 0
    if len(blocks) >= 2 * _EDGES.size:
        outer_start, outer_end = _EDGES.unpack_from(blocks, _EDGES.size)
        is_known |= ahead(start, outer_start) >= 0 and ahead(outer_end, end) >= 0
    return max(ahead(end, start), 0) if is_known else 0


def quoted(error: Headers) -> Headers | None:
    """Those of the packet that an ICMP error is about; None for any other packet."""
    if not error.message or not error.message.is_error:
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
        flow, message = _not_ip(frame, at, kind)
        return Headers(flow, frame, has_link, length, message, vlan)

    # An offloaded packet may be longer than its header can say, and a short frame is padded.
    payload = (end if total and end < length else length) - at
    message, seq, ack, flags, tunnel, inner, lookup = None, None, None, 0, None, None, None
    if offset:
        flow = _flow(protocol, addresses)
    elif protocol == 6 and size >= at + 14:
        sport, dport, seq, ack, words, flags = _TCP.unpack_from(frame, at)
        flow = _flow(protocol, addresses, sport, dport)
        payload -= 4 * (words >> 4)
    elif protocol in (6, 17, 132, 136) and size >= at + 4:
        flow = _flow(protocol, addresses, *_PORTS.unpack_from(frame, at))
        payload -= 12 if protocol == 132 else 8
        if protocol == 17 and dns.PORT in (flow.sport, flow.dport):
            lookup = dns.decode(frame[at + 8 :])
    else:
        flow = _flow(protocol, addresses)
        if protocol in (1, 58) and size >= at + 2:
            message, payload = icmp_message(frame[at], frame[at + 1], protocol), payload - 8
    if outermost and protocol != 6 and not offset and (found := _tunnel(frame, at, protocol, flow.dport)):
        tunnel, inner = found[0], _decode(frame, length, has_link, found[1], found[2], outermost=False).flow
    return Headers(
        flow,
        frame,
        has_link,
        length,
        message,
        vlan,
        ttl,
        ip_id,
        seq,
        ack,
        max(payload, 0),
        tunnel,
        inner,
        at,
        lookup,
        flags,
        offset if offset or more else None,
    )


def _not_ip(frame: bytes, at: int, kind: int) -> tuple[Flow, Message | None]:
    if kind == _ARP and len(frame) >= at + 28:
        sender, target = (
            socket.inet_ntoa(frame[at + 14 : at + 18]),
            socket.inet_ntoa(frame[at + 24 : at + 28]),
        )
        return Flow("arp", sender, None, target), _ARP_MESSAGES.get(_word(frame, at + 6))
    known = {_IP: "ip", _IP6: "ipv6", _ARP: "arp", **_ETHER_TYPES}
    return Flow(known.get(kind) or ("llc" if kind < 0x600 else f"ether-{kind:04x}")), None


def icmp_message(kind: int, code: int, protocol: int) -> Message:
    messages, unreachable = (_ICMP, _UNREACHABLE) if protocol == 1 else (_ICMP6, _UNREACHABLE6)
    message = messages.get(kind, Message.OTHER)
    return unreachable.get(code, message) if message is Message.UNREACHABLE else message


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
