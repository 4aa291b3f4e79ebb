"""How headers follow one another. The fields inside each come from scapy (see scapy_fields.py)."""

from __future__ import annotations

from typing import Any, NamedTuple

ETHER_TYPE, IP_PROTOCOL, UDP_PORT, TCP_PORT, VXLAN_PAYLOAD = "ether", "ip", "udp", "tcp", "vxlan"

VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
VLAN_TAG_SIZE = 4
MAX_VLAN_TAGS = 2

FRAGMENT_HEADER, AUTHENTICATION_HEADER = 44, 51
EXTENSION_HEADERS = (0, 43, FRAGMENT_HEADER, AUTHENTICATION_HEADER, 60)
MAX_EXTENSION_HEADERS = 6
EXTENSION_BYTES = 128  # copied at every gate in case they are there, so no more than is likely

DNS_HEADER_SIZE = 12
DNS_LENGTH_OVER_TCP = 2

# {"layer": a key of PROTOCOLS, "after": the indexes of the headers that may carry it, "any_port": bool}
Header = dict[str, Any]
OUTER_ETHER = 0


class LengthBits(NamedTuple):
    """Adds `(byte & mask) << shift` to a header's length. A negative shift goes right."""

    offset: int
    mask: int
    shift: int

    def of(self, byte: int) -> int:
        return (byte & self.mask) << self.shift if self.shift > 0 else (byte & self.mask) >> -self.shift


class Protocol(NamedTuple):
    module: str  # of scapy
    numbers: dict[str, tuple[int, ...]]  # by which each kind of carrier announces it
    usually_after: tuple[str, ...]  # the carriers to look in when a filter names none
    announces: str | None = None  # the kind of number by which it names its payload
    number_at: int = 0
    size: int = 0
    size_bits: tuple[LengthBits, ...] = ()


_L2, _INET, _INET6 = "scapy.layers.l2", "scapy.layers.inet", "scapy.layers.inet6"
_ON_ETHER, _ON_IP = ("Ether",), ("IP", "IPv6")
_GRE_OPTIONS = (LengthBits(0, 0x80, -5), LengthBits(0, 0x20, -3), LengthBits(0, 0x10, -2))

PROTOCOLS = {
    "Ether": Protocol(_L2, {ETHER_TYPE: (0x6558,), VXLAN_PAYLOAD: ()}, (), ETHER_TYPE, 12, 14),
    "Dot1Q": Protocol(_L2, {ETHER_TYPE: (0x8100,)}, _ON_ETHER, ETHER_TYPE, 2, 4),
    "Dot1AD": Protocol(_L2, {ETHER_TYPE: (0x88A8,)}, _ON_ETHER, ETHER_TYPE, 2, 4),
    "ARP": Protocol(_L2, {ETHER_TYPE: (0x0806,)}, _ON_ETHER),
    "IP": Protocol(
        _INET,
        {ETHER_TYPE: (0x0800,), IP_PROTOCOL: (4,)},
        _ON_ETHER,
        IP_PROTOCOL,
        9,
        0,
        (LengthBits(0, 15, 2),),
    ),
    "IPv6": Protocol(_INET6, {ETHER_TYPE: (0x86DD,), IP_PROTOCOL: (41,)}, _ON_ETHER, IP_PROTOCOL, 6, 40),
    "IPv6ExtHdrHopByHop": Protocol(_INET6, {IP_PROTOCOL: (0,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrRouting": Protocol(_INET6, {IP_PROTOCOL: (43,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrFragment": Protocol(_INET6, {IP_PROTOCOL: (44,)}, ("IPv6",), IP_PROTOCOL),
    "IPv6ExtHdrDestOpt": Protocol(_INET6, {IP_PROTOCOL: (60,)}, ("IPv6",), IP_PROTOCOL),
    "TCP": Protocol(
        _INET, {IP_PROTOCOL: (6,)}, _ON_IP, TCP_PORT, 2, DNS_LENGTH_OVER_TCP, (LengthBits(12, 0xF0, -2),)
    ),
    "UDP": Protocol(_INET, {IP_PROTOCOL: (17,)}, _ON_IP, UDP_PORT, 2, 8),
    "ICMP": Protocol(_INET, {IP_PROTOCOL: (1,)}, ("IP",)),
    "ICMPv6": Protocol(_INET6, {IP_PROTOCOL: (58,)}, ("IPv6",)),
    "SCTP": Protocol("scapy.layers.sctp", {IP_PROTOCOL: (132,)}, _ON_IP),
    "ESP": Protocol("scapy.layers.ipsec", {IP_PROTOCOL: (50,)}, _ON_IP),
    "GRE": Protocol(_L2, {IP_PROTOCOL: (47,)}, _ON_IP, ETHER_TYPE, 2, 4, _GRE_OPTIONS),
    "DNS": Protocol("scapy.layers.dns", {UDP_PORT: (53, 5353), TCP_PORT: (53,)}, ("UDP", "TCP")),
    "VXLAN": Protocol("scapy.layers.vxlan", {UDP_PORT: (4789, 8472)}, ("UDP",), VXLAN_PAYLOAD, 0, 8),
    "GENEVE": Protocol(
        "scapy.contrib.geneve", {UDP_PORT: (6081,)}, ("UDP",), ETHER_TYPE, 2, 8, (LengthBits(0, 0x3F, 2),)
    ),
}


def protocol_of(layer: str) -> str | None:
    """The key in PROTOCOLS for a layer's name. scapy has a layer for each ICMPv6 message."""
    if layer.startswith("ICMPv6"):
        return "ICMPv6"
    return "GENEVE" if layer == "Geneve" else layer if layer in PROTOCOLS else None


def is_extension(layer: str) -> bool:
    return layer.startswith("IPv6ExtHdr")


def can_carry(carrier: str, layer: str) -> bool:
    if PROTOCOLS[layer].usually_after == ("IPv6",) and carrier == "IP":
        return False
    return PROTOCOLS[carrier].announces in PROTOCOLS[layer].numbers


def numbers(carrier: str, layer: str) -> tuple[int, ...]:
    return PROTOCOLS[layer].numbers[PROTOCOLS[carrier].announces or ""]


class HeaderTable:
    """The headers that one filter looks for, each listed once and after its carriers."""

    def __init__(self) -> None:
        self.headers: list[Header] = [{"layer": "Ether", "after": [], "any_port": False}]

    def outermost(self, layer: str) -> int:
        if layer == "Ether":
            return OUTER_ETHER
        return self._add(layer, [self.outermost(carrier) for carrier in PROTOCOLS[layer].usually_after])

    def inside(self, outer: int, layer: str, *, any_port: bool = False) -> int | None:
        """`layer` within the header `outer`, with the usual ones between. None if it cannot be there."""
        carrier = self.headers[outer]["layer"]
        if can_carry(carrier, layer):
            return self._add(layer, [outer], any_port)
        between = PROTOCOLS[layer].usually_after
        if PROTOCOLS[carrier].announces == IP_PROTOCOL:
            between = tuple(name for name in between if name not in _ON_IP)  # a tunnel is never implied
        carriers = [index for name in between if (index := self.inside(outer, name)) is not None]
        return self._add(layer, carriers) if carriers else None

    def _add(self, layer: str, after: list[int], any_port: bool = False) -> int:
        header = {"layer": layer, "after": after, "any_port": any_port}
        if header not in self.headers:
            self.headers.append(header)
        return self.headers.index(header)
