"""Wireshark's protocols and fields, each with its spelling in the two languages here."""

from __future__ import annotations

from typing import NamedTuple


class Spelling(NamedTuple):
    """One condition. pcap syntax is the more familiar, but cannot say everything."""

    pcap: str | None
    scapy: str


class Field(NamedTuple):
    protocol: str  # Wireshark's name
    kind: str  # port, number, flag, ipv4, ipv6 or mac
    scapy: tuple[str, ...]  # several for a field that a packet has twice
    bits: int = 0
    direction: str = ""  # pcap's, for ports and addresses


PROTOCOLS = {
    "eth": Spelling(None, "Ether"),
    "frame": Spelling(None, "Ether"),
    "vlan": Spelling(None, "Dot1Q"),  # pcap's vlan would change the meaning of what follows it
    "arp": Spelling("arp", "ARP"),
    "ip": Spelling("ip", "IP"),
    "ipv6": Spelling("ip6", "IPv6"),
    "icmp": Spelling("icmp", "ICMP"),
    "icmpv6": Spelling(None, "ICMPv6"),  # pcap's icmp6 misses MLD, which has an extension header
    "tcp": Spelling("tcp", "TCP"),
    "udp": Spelling("udp", "UDP"),
    "sctp": Spelling("sctp", "SCTP"),
    "esp": Spelling("esp", "ESP"),
    "gre": Spelling(None, "GRE"),
    "vxlan": Spelling(None, "VXLAN"),
    "geneve": Spelling(None, "GENEVE"),
}

# Where Wireshark picks other packets than the spelling here does. A protocol stands for its fields too.
DIFFERENCES = {
    "vlan": "Wireshark tests each of several VLAN tags.",
    "esp": "Wireshark also finds ESP inside UDP.",
    **dict.fromkeys(("vxlan", "geneve"), "Wireshark knows this tunnel on other ports, and looks into it."),
    "frame.len": "Wireshark counts VLAN tags in it.",
    "ip.len": "Wireshark makes up the length of a large GSO packet, whose header has 0.",
    **dict.fromkeys(
        ("arp.opcode", "arp.src.proto_ipv4", "arp.dst.proto_ipv4"), "Wireshark also tests it in RARP."
    ),
}
# A packet's own headers have at most one of each.
NETWORKS = ("ip", "ipv6")
TRANSPORTS = ("tcp", "udp", "sctp", "icmp", "icmpv6", "esp", "gre")

# Wireshark knows these by their content. Here there are only their usual ports.
BY_PORT = {
    "bgp": "tcp.port == 179",
    "bootp": "udp.port in {67..68}",
    "dhcp": "udp.port in {67..68}",
    "dhcpv6": "udp.port in {546..547}",
    "dns": "udp.port == 53 or tcp.port == 53",
    "http": "tcp.port == 80",
    "http2": "tcp.port == 443",
    "ldap": "tcp.port == 389",
    "mdns": "udp.port == 5353",
    "mysql": "tcp.port == 3306",
    "nfs": "tcp.port == 2049",
    "ntp": "udp.port == 123",
    "pgsql": "tcp.port == 5432",
    "quic": "udp.port == 443",
    "sip": "udp.port == 5060 or tcp.port == 5060",
    "smb2": "tcp.port == 445",
    "smtp": "tcp.port == 25",
    "snmp": "udp.port in {161..162}",
    "ssh": "tcp.port == 22",
    "ssl": "tcp.port == 443",
    "syslog": "udp.port == 514",
    "tls": "tcp.port == 443",
    "wg": "udp.port == 51820",
}

_NUMBERS = {
    "frame.len": ("len(pkt)", 32),
    "eth.type": ("Ether.type", 16),
    "vlan.id": ("Dot1Q.vlan", 12),
    "vlan.priority": ("Dot1Q.prio", 3),
    "arp.opcode": ("ARP.op", 16),
    "ip.dsfield": ("IP.tos", 8),
    "ip.id": ("IP.id", 16),
    "ip.len": ("IP.len", 16),
    "ip.proto": ("IP.proto", 8),
    "ip.ttl": ("IP.ttl", 8),
    "ipv6.flow": ("IPv6.fl", 20),
    "ipv6.hlim": ("IPv6.hlim", 8),
    "ipv6.nxt": ("IPv6.nh", 8),
    "ipv6.plen": ("IPv6.plen", 16),
    "ipv6.tclass": ("IPv6.tc", 8),
    "icmp.code": ("ICMP.code", 8),
    "icmp.type": ("ICMP.type", 8),
    "icmpv6.code": ("ICMPv6.code", 8),
    "icmpv6.type": ("ICMPv6.type", 8),
    "tcp.ack_raw": ("TCP.ack", 32),
    "tcp.flags": ("TCP.flags", 9),
    "tcp.seq_raw": ("TCP.seq", 32),
    "tcp.window_size_value": ("TCP.window", 16),
    "udp.length": ("UDP.len", 16),
    "vxlan.vni": ("VXLAN.vni", 24),
}
_TCP_FLAGS = dict(zip(("fin", "syn", "reset", "push", "ack", "urg", "ece", "cwr"), "FSRPAUEC"))
_FLAGS = {
    "ip.flags.df": "IP.flags.DF",
    "ip.flags.mf": "IP.flags.MF",
    **{f"tcp.flags.{name}": f"TCP.flags.{letter}" for name, letter in _TCP_FLAGS.items()},
}


def _ends(protocol: str, kind: str, names: str, scapy: str) -> dict[str, Field]:
    """`names` are those for either end, the source and the destination; `scapy` those for the last two."""
    source, destination = (f"{PROTOCOLS[protocol].scapy}.{name}" for name in scapy.split())
    sides = (((source, destination), ""), ((source,), "src "), ((destination,), "dst "))
    return {
        f"{protocol}.{name}": Field(protocol, kind, fields, 16 if kind == "port" else 0, direction)
        for name, (fields, direction) in zip(names.split(), sides)
    }


FIELDS = {
    **{name: Field(name.partition(".")[0], "number", (to,), bits) for name, (to, bits) in _NUMBERS.items()},
    **{name: Field(name.partition(".")[0], "flag", (to,), 1) for name, to in _FLAGS.items()},
    **_ends("eth", "mac", "addr src dst", "src dst"),
    **_ends("ip", "ipv4", "addr src dst", "src dst"),
    **_ends("ipv6", "ipv6", "addr src dst", "src dst"),
    **_ends("tcp", "port", "port srcport dstport", "sport dport"),
    **_ends("udp", "port", "port srcport dstport", "sport dport"),
    **_ends("sctp", "port", "port srcport dstport", "sport dport"),
    "arp.src.proto_ipv4": Field("arp", "ipv4", ("ARP.psrc",), direction="src "),
    "arp.dst.proto_ipv4": Field("arp", "ipv4", ("ARP.pdst",), direction="dst "),
}
