"""The quick header decoder, against scapy."""

import random

import pytest
from scapy.layers.dns import DNS, DNSQR, dnsqtypes
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, fragment, icmpcodes, icmptypes
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    ICMPv6PacketTooBig,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    PadN,
    fragment6,
)
from scapy.layers.l2 import ARP, GRE, Dot1AD, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

from pktrace.model import Dns, Flow
from pktrace.packets.headers import _ETHERNET, _decode, decode, quoted

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V4, V6 = IP(src="10.0.1.2", dst="10.0.2.2"), IPv6(src="fd00:1::2", dst="fd00:2::2")
INNER = IP(src="10.9.0.1", dst="10.9.0.2") / TCP(sport=7, dport=80)
GENEVE_WITH_AN_OPTION = bytes.fromhex("02006558 00002a00 01020301 00000000")
TUNNELS = [
    ("vxlan", V4 / UDP(dport=4789) / VXLAN() / LINK / INNER),
    ("vxlan", V6 / UDP(dport=8472) / VXLAN() / LINK / Dot1Q(vlan=3) / INNER),
    ("geneve", V4 / UDP(dport=6081) / (GENEVE_WITH_AN_OPTION + bytes(LINK / INNER))),
    ("gre", V4 / GRE() / INNER),
    ("gre", V4 / GRE(chksum_present=1, key_present=1, seqnum_present=1, proto=0x6558) / LINK / INNER),
    ("ipip", V4 / INNER),
    ("ipip", V6 / INNER),
]


def decoded(packet):
    frame = bytes(LINK / packet)
    return decode(frame, len(frame), True)


def random_packet(rng):
    """The frame, and the size of its payload."""
    packet = LINK.copy()
    for tag in rng.choice([(), (), (Dot1Q,), (Dot1AD, Dot1Q)]):
        packet /= tag(vlan=rng.randrange(4096), prio=rng.randrange(8))
    if rng.random() < 0.5:
        src, dst = (".".join(str(rng.randrange(256)) for _ in range(4)) for _ in range(2))
        options = [IPOption_NOP()] * rng.choice([0, 0, 4, 40])
        packet /= IP(src=src, dst=dst, ttl=rng.randrange(256), id=rng.getrandbits(16), options=options)
    else:
        src, dst = (f"2001:db8::{rng.getrandbits(16):x}:{rng.getrandbits(16):x}" for _ in range(2))
        packet /= IPv6(src=src, dst=dst, hlim=rng.randrange(256))
        extensions = [IPv6ExtHdrHopByHop(), IPv6ExtHdrDestOpt(options=[PadN(optdata=bytes(20))])]
        for extension in [*extensions, IPv6ExtHdrRouting()]:
            if rng.random() < 0.3:
                packet /= extension
    ports = {"sport": rng.randrange(20000, 65536), "dport": rng.randrange(20000, 65536)}
    if rng.random() < 0.6:
        numbers = {"seq": rng.getrandbits(32), "ack": rng.getrandbits(32), "flags": rng.randrange(256)}
        packet /= TCP(**ports, **numbers, options=[("MSS", 1460)] * rng.randrange(4))
    else:
        packet /= UDP(**ports)
    size = rng.choice([0, 1, 5, 1400])
    return bytes(packet / bytes(size)).ljust(60, b"\0"), size


def test_generated_packets_read_as_in_scapy():
    rng = random.Random(1)
    for _ in range(250):
        frame, size = random_packet(rng)
        theirs, ours = Ether(frame), decode(frame[: len(frame) - size + min(size, 5)], len(frame), True)
        network, tcp = theirs.getlayer(IP) or theirs[IPv6], theirs.getlayer(TCP)
        transport, tag = tcp or theirs[UDP], theirs.payload
        name = transport.name.lower()
        assert ours.flow == Flow(name, network.src, transport.sport, network.dst, transport.dport)
        assert (ours.ttl, ours.ip_id) == ((network.ttl, network.id) if IP in theirs else (network.hlim, None))
        assert (ours.tcp_seq, ours.tcp_ack) == ((tcp.seq, tcp.ack) if tcp else (None, None))
        assert ours.info == (str(tcp.flags) if tcp else "")
        assert ours.vlan == (tag.vlan if isinstance(tag, Dot1Q) else None)
        assert (ours.payload_length, ours.length, ours.tunnel) == (size, len(frame), None)


@pytest.mark.parametrize(("name", "packet"), TUNNELS, ids=[name for name, _ in TUNNELS])
def test_a_tunnel_shows_the_flow_inside(name, packet):
    headers = decoded(packet)
    assert (headers.tunnel, headers.inner) == (name, Flow("tcp", "10.9.0.1", 7, "10.9.0.2", 80))
    assert (headers.flow.src, headers.vlan) == (packet.src, None)


@pytest.mark.parametrize("port", [53, 4789, 6081, 8472])
def test_other_data_on_their_ports_is_no_tunnel_and_no_dns(port):
    rng = random.Random(port)
    for payload in (b"\0\0\0\0\0\1 is a count " * 9, *(rng.randbytes(200) for _ in range(100))):
        headers = decoded(V4 / UDP(sport=9, dport=port) / payload)
        assert (headers.tunnel, headers.inner, headers.dns) == (None, None, None)


@pytest.mark.parametrize("version", [4, 6])
def test_only_the_first_fragment_has_ports(version):
    datagram = UDP(sport=5, dport=9) / bytes(3000)
    if version == 4:
        pieces = fragment(IP(src=V4.src, dst=V4.dst, id=77) / datagram, 1232)
    else:
        pieces = fragment6(V6 / IPv6ExtHdrFragment(id=77) / datagram, 1280)
    assert [(h.flow.proto, h.flow.dport, h.ip_id, h.info) for h in map(decoded, pieces)] == [
        ("udp", 9, 77, "first fragment"),
        ("udp", None, 77, "fragment at 1232"),
        ("udp", None, 77, "fragment at 2464"),
    ]


def test_icmp_has_scapys_names():
    for kind in (0, 5, 8, 11, 12, 13, 14):
        assert decoded(V4 / ICMP(type=kind)).info == icmptypes[kind]
    for code in (0, 1, 2, 3, 9, 10, 13):
        assert decoded(V4 / ICMP(type=3, code=code)).info == icmpcodes[3][code]


@pytest.mark.parametrize(
    ("packet", "proto", "info"),
    [
        (V4 / ICMP(type=3, code=4, nexthopmtu=1400), "icmp", "fragmentation-needed, mtu 1400"),
        (V6 / ICMPv6PacketTooBig(mtu=1280), "icmpv6", "packet-too-big, mtu 1280"),
        (V6 / ICMPv6DestUnreach(code=4), "icmpv6", "port-unreachable"),
        (V6 / ICMPv6EchoRequest(), "icmpv6", "echo-request"),
        (V6 / ICMPv6ND_NS(), "icmpv6", "neighbour-solicitation"),
    ],
    ids=range(5),
)
def test_control_messages_are_named(packet, proto, info):
    assert (decoded(packet).flow, decoded(packet).info) == (Flow(proto, packet.src, None, packet.dst), info)


@pytest.mark.parametrize("operation", ["who-has", "is-at"])
def test_arp_shows_its_two_addresses(operation):
    headers = decoded(ARP(op=operation, hwsrc=LINK.src, psrc="10.0.1.2", pdst="10.0.1.1"))
    assert (headers.flow, headers.info) == (Flow("arp", "10.0.1.2", None, "10.0.1.1"), operation)


@pytest.mark.parametrize("network", [IP(src=V4.src, len=0), IPv6(src=V6.src, plen=0)], ids=["ip", "ipv6"])
def test_an_offloaded_packet_is_longer_than_its_header_can_say(network):
    frame = bytes(LINK / network / TCP(chksum=0))
    assert decode(frame, len(frame) + 180_000, True).payload_length == 180_000


def test_any_bytes_will_do():
    rng = random.Random(2)
    seeds = [random_packet(rng)[0][:184] for _ in range(30)] + [bytes(LINK / p) for _, p in TUNNELS]
    frames = [seed[:size] for seed in seeds for size in range(len(seed))]
    frames += [rng.randbytes(rng.randrange(100)) for _ in range(1000)]
    for _ in range(8000):
        damaged = bytearray(rng.choice(seeds))
        for _ in range(4):
            damaged[rng.randrange(12, len(damaged))] = rng.choice(
                [0, 1, 4, 41, 44, 47, 58, rng.randrange(256)]
            )
        frames.append(bytes(damaged[: rng.randrange(14, 200)]))
    for frame in frames:
        length = rng.choice([0, len(frame), 1 << 17])
        headers = decode(frame, length, False)
        assert headers.flow.proto
        assert 0 <= headers.payload_length <= length


@pytest.mark.parametrize("seed", range(20))
def test_a_dns_message_is_read_as_scapy_builds_it_and_may_be_cut_anywhere(seed):
    rng = random.Random(seed)
    name = ".".join("x" * rng.randint(1, 63) for _ in range(rng.randint(1, 3)))
    kind, result = (
        rng.choice([1, 2, 5, 6, 12, 15, 16, 28, 33, 35, 43, 48, 52, 257]),
        rng.choice([None, 0, 2, 3, 5]),
    )
    message = DNS(id=seed, qr=result is not None, rcode=result or 0, qd=DNSQR(qname=name, qtype=kind))
    frame = bytes(LINK / rng.choice([V4, V6]) / UDP(sport=53, dport=9) / message)
    results = {0: "NOERROR", 2: "SERVFAIL", 3: "NXDOMAIN", 5: "REFUSED"}

    assert decode(frame, len(frame), True).dns == Dns(seed, name, dnsqtypes[kind], results.get(result))
    for size in range(len(frame) - 2):
        cut = decode(frame[:size], len(frame), True).dns
        assert not cut or not cut.name or (cut.name.endswith("...") and name.startswith(cut.name.rstrip(".")))


@pytest.mark.parametrize(
    ("error", "network"), [(V4 / ICMP(type=3, code=3), V4), (V6 / ICMPv6DestUnreach(), V6)]
)
def test_an_error_quotes_the_flow_that_it_is_about(error, network):
    frame = bytes(LINK / error / network / UDP(sport=7, dport=9))

    assert quoted(decode(frame, len(frame), True)).flow == Flow("udp", network.src, 7, network.dst, 9)


def test_the_short_cut_for_plain_tcp_agrees_with_the_long_way():
    chance, plain = random.Random(22), bytes(LINK / V4 / TCP(options=[("MSS", 1460)]) / b"some data")
    for _ in range(3000):
        frame = bytearray(plain[: chance.choice((len(plain), chance.randrange(40, 60)))])
        for _ in range(chance.randrange(4)):
            frame[chance.randrange(12, len(frame))] = chance.choice((0, chance.randrange(256)))
        arguments = bytes(frame), chance.choice((len(plain), chance.randrange(100), 70_000)), True
        assert decode(*arguments) == _decode(*arguments, 0, _ETHERNET, outermost=True)
