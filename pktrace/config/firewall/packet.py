"""A packet as a trace saw it, and as a rule sees it."""

from __future__ import annotations

import socket
from typing import Callable, NamedTuple, Optional, Union

from pktrace.model import Flow

ALL_BITS = 0xFFFFFFFF
ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58
PROTOCOLS = {
    **{"icmp": ICMP, "igmp": 2, "ipencap": 4, "tcp": TCP, "udp": UDP, "dccp": 33, "ipv6": 41, "gre": 47},
    **{"esp": 50, "ah": 51, "icmpv6": ICMPV6, "ipv6-icmp": ICMPV6, "ospf": 89, "pim": 103, "vrrp": 112},
    **{"l2tp": 115, "sctp": 132, "udplite": 136},
}
WITH_PORTS = (TCP, UDP, 33, 132, 136)
STATES = {"invalid": 1, "established": 2, "related": 4, "new": 8, "untracked": 64}
SOURCE_NAT, DESTINATION_NAT = 16, 32  # in a connection's status


class Passage(NamedTuple):
    """One packet's way through one namespace. None is for what is not known."""

    arrived: Flow  # as it came in, or was made
    routed: Flow | None = None  # after any DNAT
    left: Flow | None = None  # after any SNAT
    hooks: tuple[str, ...] = ()  # prerouting, input, forward, output or postrouting, in order
    iif: str | None = None
    oif: str | None = None
    mark: int | None = None  # before the first hook
    state: str | None = None  # new, established, related, invalid or untracked
    tcp_flags: int | None = None
    icmp_type: int | None = None
    length: int | None = None  # from the IP header on
    uid: int | None = None
    address_type: Callable[[str], str | None] | None = None  # local, unicast, broadcast, ...
    ipsec_in: bool | None = None
    ipsec_out: bool | None = None
    icmp_code: int | None = None
    ct_mark: int | None = None  # before the first hook; 0 for a connection's first packet
    is_reply: bool | None = None
    first_oif: str | None = None  # in the output hook, after which a mark or DNAT may route it anew


class Bits(NamedTuple):
    """A number of which some bits are not known. Those are 0 in `value`."""

    value: int
    unknown: int


Number = Union[int, Bits]
ANY_NUMBER = Bits(0, ALL_BITS)


def bits(number: Number | None) -> Bits:
    return ANY_NUMBER if number is None else number if isinstance(number, Bits) else Bits(number, 0)


def combine(left: Number | None, operator: str, right: Number | None) -> Number:
    (a, a_unknown), (b, b_unknown) = bits(left), bits(right)
    unknown = a_unknown | b_unknown
    if operator == "&":
        value, unknown = a & b, unknown & (a | a_unknown) & (b | b_unknown)
    elif operator == "|":
        value, unknown = a | b, unknown & ~(a | b)
    elif operator == "^":
        value = (a ^ b) & ~unknown
    elif b_unknown or b > 31:
        return ANY_NUMBER
    elif operator == "<<":
        value, unknown = a << b & ALL_BITS, a_unknown << b & ALL_BITS
    else:
        value, unknown = a >> b, a_unknown >> b
    return Bits(value, unknown) if unknown else value


def address_number(text: str) -> int:
    """Raises ValueError."""
    try:
        return int.from_bytes(
            socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text), "big"
        )
    except OSError:
        raise ValueError(text) from None


def address_text(number: int, version: int) -> str:
    family, size = (socket.AF_INET, 4) if version == 4 else (socket.AF_INET6, 16)
    return socket.inet_ntop(family, number.to_bytes(size, "big"))


def known_address(text: str | None) -> int | None:
    try:
        return address_number(text) if text else None
    except ValueError:
        return None


class Packet(NamedTuple):
    """At one rule. Conditions name its fields."""

    version: int
    protocol: int | None
    src: int | None
    sport: int | None
    dst: int | None
    dport: int | None
    original_src: int | None
    original_sport: int | None
    original_dst: int | None
    original_dport: int | None
    mark: Number
    ct_mark: Number
    tcp_flags: int | None
    icmp_type: int | None
    icmp_code: int | None
    length: int | None
    uid: int | None
    ipsec_in: bool | None
    ipsec_out: bool | None
    is_reply: bool | None
    address_type: Callable[[str], str | None] | None
    hook: str = ""
    iif: str | None = None  # empty in a hook that has none
    oif: str | None = None
    state: int | None = None
    status: Number = ANY_NUMBER
    is_tracked: bool = True
    # The rest is the walk's own.
    translation: Target | None = None  # chosen by a rule, and not yet applied
    is_at_odds: bool = False  # with the translations that the trace saw
    has_diverged: bool = False  # from the real rules, in a walk that supposes others

    @property
    def src_type(self) -> str | None:
        return self._type_of(self.src)

    @property
    def dst_type(self) -> str | None:
        return self._type_of(self.dst)

    @property
    def next_header(self) -> int | None:
        """Multicast listeners' messages come behind an extension header."""
        may_be_of_listeners = self.protocol == ICMPV6 and self.icmp_type in (None, 130, 131, 132, 143)
        return None if may_be_of_listeners else self.protocol

    @property
    def unknown(self) -> None:
        """Stands for every field that is not evaluated."""

    def _type_of(self, address: int | None) -> str | None:
        if address is None or not self.address_type:
            return None
        return self.address_type(address_text(address, self.version))


class Target(NamedTuple):
    """Of NAT: the lowest and the highest that it may choose. None leaves the port as it is."""

    addresses: tuple[int, int]
    ports: tuple[int, int] | None


_Ends = tuple[Optional[int], Optional[int], Optional[int], Optional[int]]
ANY_ADDRESS, ANY_PORT = (0, (1 << 128) - 1), (0, 65535)


def first_packet(passage: Passage) -> Packet | None:
    """None if it is not one of IP."""
    flow = passage.arrived
    src, dst = known_address(flow.src), known_address(flow.dst)
    if src is None or dst is None or flow.proto == "arp":
        return None
    if (":" in str(flow.src)) != (":" in str(flow.dst)):
        return None
    name = flow.proto.removeprefix("ip-")
    protocol = int(name) if name.isdecimal() else PROTOCOLS.get(name)
    ends: _Ends = (src, flow.sport, dst, flow.dport) if protocol in WITH_PORTS else (src, None, dst, None)
    is_reply = False if passage.state == "new" else passage.is_reply
    is_as_it_began = is_reply is False and passage.state in ("new", "established")
    original: _Ends = ends if is_as_it_began else (None, None, None, None)
    return Packet(
        6 if ":" in str(flow.src) else 4,
        protocol,
        *ends,
        *original,
        ANY_NUMBER if passage.mark is None else passage.mark,
        ANY_NUMBER if passage.ct_mark is None else passage.ct_mark,
        passage.tcp_flags,
        passage.icmp_type,
        passage.icmp_code,
        passage.length,
        passage.uid,
        passage.ipsec_in,
        passage.ipsec_out,
        is_reply,
        passage.address_type,
    )
