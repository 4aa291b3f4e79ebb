"""How headers follow one another. The fields inside each come from scapy (see scapy_fields.py)."""

from typing import NamedTuple, Optional

from pktrace.filter.tree import Header

ETHER_TYPE, IP_PROTOCOL, UDP_PORT, TCP_PORT, VXLAN_PAYLOAD = "ether", "ip", "udp", "tcp", "vxlan"

VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
VLAN_TAG_SIZE = 4
MAX_VLAN_TAGS = 2

FRAGMENT_HEADER, AUTHENTICATION_HEADER = 44, 51
EXTENSION_HEADERS = (0, 43, FRAGMENT_HEADER, AUTHENTICATION_HEADER, 60)
MAX_EXTENSION_HEADERS = 6
EXTENSION_BYTES = 128  # allowed for extension headers; kept small, because every gate copies them

DNS_HEADER_SIZE = 12
ETHER_TYPE_AT, ETHER_SIZE = 12, 14
OUTER_ETHER = 0  # the index of the frame's own Ethernet header, in every tree


class LengthBits(NamedTuple):
    """Adds `(byte & mask) << shift` to a header's length. A negative shift goes right."""

    offset: int
    mask: int
    shift: int

    def of(self, byte: int) -> int:
        return (byte & self.mask) << self.shift if self.shift > 0 else (byte & self.mask) >> -self.shift


class Protocol(NamedTuple):
    module: str  # where scapy defines it
    numbers: dict[str, tuple[int, ...]]  # by kind of next-protocol field, the values that name this protocol
    parents: tuple[str, ...]  # the headers to look in when a filter names none
    next_kind: str = ""  # the kind of its own next-protocol field
    next_at: int = 0
    size: int = 0
    size_bits: tuple[LengthBits, ...] = ()

    @property
    def next_size(self) -> int:
        return 1 if self.next_kind == IP_PROTOCOL else 2


_L2, _INET, _INET6 = "scapy.layers.l2", "scapy.layers.inet", "scapy.layers.inet6"
_ON_ETHER, _ON_IP = ("Ether",), ("IP", "IPv6")
_IHL = (LengthBits(0, 0x0F, 2),)
_DATA_OFFSET = (LengthBits(12, 0xF0, -2),)
_OPT_LEN = (LengthBits(0, 0x3F, 2),)
_GRE_OPTIONS = (LengthBits(0, 0x80, -5), LengthBits(0, 0x20, -3), LengthBits(0, 0x10, -2))

PROTOCOLS = {
    "Ether": Protocol(
        _L2,
        {ETHER_TYPE: (0x6558,), VXLAN_PAYLOAD: ()},
        (),
        ETHER_TYPE,
        next_at=ETHER_TYPE_AT,
        size=ETHER_SIZE,
    ),
    "Dot1Q": Protocol(_L2, {ETHER_TYPE: (0x8100,)}, _ON_ETHER, ETHER_TYPE, next_at=2, size=4),
    "Dot1AD": Protocol(_L2, {ETHER_TYPE: (0x88A8,)}, _ON_ETHER, ETHER_TYPE, next_at=2, size=4),
    "ARP": Protocol(_L2, {ETHER_TYPE: (0x0806,)}, _ON_ETHER),
    "IP": Protocol(
        _INET, {ETHER_TYPE: (0x0800,), IP_PROTOCOL: (4,)}, _ON_ETHER, IP_PROTOCOL, next_at=9, size_bits=_IHL
    ),
    "IPv6": Protocol(
        _INET6, {ETHER_TYPE: (0x86DD,), IP_PROTOCOL: (41,)}, _ON_ETHER, IP_PROTOCOL, next_at=6, size=40
    ),
    "IPv6ExtHdrHopByHop": Protocol(_INET6, {IP_PROTOCOL: (0,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrRouting": Protocol(_INET6, {IP_PROTOCOL: (43,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrFragment": Protocol(_INET6, {IP_PROTOCOL: (44,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrDestOpt": Protocol(_INET6, {IP_PROTOCOL: (60,)}, ("IPv6",), IP_PROTOCOL),
    # Only DNS is looked for in TCP, so the size takes in the two bytes of length that precede it there.
    "TCP": Protocol(_INET, {IP_PROTOCOL: (6,)}, _ON_IP, TCP_PORT, next_at=2, size=2, size_bits=_DATA_OFFSET),
    "UDP": Protocol(_INET, {IP_PROTOCOL: (17,)}, _ON_IP, UDP_PORT, next_at=2, size=8),
    "ICMP": Protocol(_INET, {IP_PROTOCOL: (1,)}, ("IP",)),
    "ICMPv6": Protocol(_INET6, {IP_PROTOCOL: (58,)}, ("IPv6",)),
    "SCTP": Protocol("scapy.layers.sctp", {IP_PROTOCOL: (132,)}, _ON_IP),
    "ESP": Protocol("scapy.layers.ipsec", {IP_PROTOCOL: (50,)}, _ON_IP),
    "GRE": Protocol(_L2, {IP_PROTOCOL: (47,)}, _ON_IP, ETHER_TYPE, next_at=2, size=4, size_bits=_GRE_OPTIONS),
    "DNS": Protocol("scapy.layers.dns", {UDP_PORT: (53, 5353), TCP_PORT: (53,)}, ("UDP", "TCP")),
    "VXLAN": Protocol("scapy.layers.vxlan", {UDP_PORT: (4789, 8472)}, ("UDP",), VXLAN_PAYLOAD, size=8),
    "GENEVE": Protocol(
        "scapy.contrib.geneve",
        {UDP_PORT: (6081,)},
        ("UDP",),
        ETHER_TYPE,
        next_at=2,
        size=8,
        size_bits=_OPT_LEN,
    ),
}


def protocol_of(layer: str) -> Optional[str]:
    """The key in PROTOCOLS for a layer's name. scapy has a layer for each ICMPv6 message."""
    if layer.startswith("ICMPv6"):
        return "ICMPv6"
    return "GENEVE" if layer == "Geneve" else layer if layer in PROTOCOLS else None


def is_extension(layer: str) -> bool:
    return layer.startswith("IPv6ExtHdr")


def numbers(parent: str, layer: str) -> tuple[int, ...]:
    return PROTOCOLS[layer].numbers[PROTOCOLS[parent].next_kind]


class HeaderTable:
    """The headers that one filter looks for, each listed once and after its parents."""

    def __init__(self) -> None:
        self.headers = [Header("Ether", parents=[])]

    def outermost(self, layer: str) -> int:
        if layer == "Ether":
            return OUTER_ETHER
        return self.add(Header(layer, [self.outermost(parent) for parent in PROTOCOLS[layer].parents]))

    def inside(self, outer: int, layer: str, *, any_port: bool = False) -> Optional[int]:
        """`layer` within the header `outer`, with the usual ones between. None if it cannot be there."""
        parent, between = self.headers[outer].layer, PROTOCOLS[layer].parents
        kind = PROTOCOLS[parent].next_kind
        if kind in PROTOCOLS[layer].numbers and not (parent == "IP" and between == ("IPv6",)):
            return self.add(Header(layer, [outer], any_port))
        if kind == IP_PROTOCOL:
            between = tuple(name for name in between if name not in _ON_IP)  # a tunnel is never implied
        parents = [index for name in between if (index := self.inside(outer, name)) is not None]
        return self.add(Header(layer, parents)) if parents else None

    def add(self, header: Header) -> int:
        if header not in self.headers:
            self.headers.append(header)
        return self.headers.index(header)
