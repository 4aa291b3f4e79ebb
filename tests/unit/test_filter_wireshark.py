"""A display filter picks what tshark picks, or is refused."""

import json
import re
import subprocess
from itertools import product
from pathlib import Path
from random import Random

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_Router_Alert
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6MLReport2,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
)
from scapy.layers.l2 import ARP, GRE, LLC, STP, Dot1AD, Dot1Q, Dot3, Ether
from scapy.layers.sctp import SCTP
from scapy.utils import RawPcapWriter

from pktrace.cli.main import main
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.filter.syntax.pcap_syntax import parse_pcap
from pktrace.filter.syntax.wireshark_fields import BY_PORT, DIFFERENCES, FIELDS, PROTOCOLS
from tests.unit.filter_support import recorded, refusal

A, B = "02:00:00:00:00:01", "02:00:00:00:00:02"
NETWORKS = [
    IP(src="10.0.0.1", dst="10.0.1.2", ttl=3, flags="DF", id=7),
    IP(src="10.0.1.2", dst="10.0.0.1", tos=0xB8),
    IP(src="10.0.0.9", dst="10.0.0.1"),
    IP(src="192.0.2.1", dst="192.0.2.2"),
    IPv6(src="fd00::1", dst="fd01::2", hlim=3, fl=7),
    IPv6(src="fd01::2", dst="fd00::1", tc=7),
]
TRANSPORTS = [
    TCP(sport=40000, dport=80, flags="S", seq=7),
    TCP(sport=80, dport=40000, flags="SA", ack=7),
    TCP(sport=80, dport=80, flags="RA", window=0),
    TCP(sport=1024, dport=443, flags="FPUEC"),
    UDP(sport=40000, dport=80),
    UDP(sport=81, dport=1025) / bytes(100),
    SCTP(sport=80, dport=81),
]
PACKETS = [
    *(Ether(src=A, dst=B) / network / transport for network, transport in product(NETWORKS, TRANSPORTS)),
    Ether(src=B, dst=A) / NETWORKS[0] / ICMP(type=8),
    Ether(src=B, dst=B) / NETWORKS[1] / ICMP(type=0, code=7),
    Ether(src=B, dst=A) / NETWORKS[4] / ICMPv6EchoRequest(code=7),
    Ether(src=B, dst=A) / NETWORKS[4] / IPv6ExtHdrHopByHop() / ICMPv6MLReport2(),
    Ether(src=A, dst=B) / ARP(op=1, hwsrc=A, psrc="10.0.0.1", pdst="10.0.1.2"),
    Ether(src=B, dst=A) / ARP(op=2, hwsrc=B, psrc="10.0.1.2", pdst="10.0.0.1"),
    Ether(src=A, dst=B) / Dot1Q(vlan=7, prio=7) / NETWORKS[0] / TRANSPORTS[0],
    Ether(src=A, dst=B) / Dot1Q(vlan=8) / NETWORKS[4] / TRANSPORTS[4],
    Ether(src=A, dst=B, type=0x8035) / ARP(op=3, hwsrc=A, psrc="0.0.0.0", pdst="0.0.0.0"),
    Dot3(src=A, dst=B) / LLC() / STP(),
]
CARRIERS = [
    (Ether(src=A, dst=B) / outer, NETWORKS[0] / TRANSPORTS[0])
    for outer in (NETWORKS[3] / ICMP(type=3), NETWORKS[3] / GRE(), NETWORKS[5] / ICMPv6DestUnreach())
]
EXACT = {
    name: field for name, field in FIELDS.items() if DIFFERENCES.keys().isdisjoint((name, field.protocol))
}
VALUES = {"port": "80", "flag": "1", "number": "7", "ipv4": "10.0.0.1", "ipv6": "fd00::1", "mac": A}
FILTERS = [
    *(f"{name} {test} {VALUES[field.kind]}" for name, field in EXACT.items() for test in ("==", "!=")),
    *EXACT,
    *(f"tcp.flags {test} 0x12" for test in ("<", ">=", "!==")),
    *(f"tcp.port {test} 1024" for test in ("<", "<=", ">", "ge")),
    *(f"{name} {test}" for name in ("tcp.port", "udp.dstport") for test in ("=== 80", "!== 80")),
    *(f"{name} or ip.ttl<5" for name in PROTOCOLS if name not in (*DIFFERENCES, "gre")),
    "tcp.port==80",
    "tcp.port eq 0x50",
    "tcp.port == 0120",
    "!(tcp.port == 80)",
    "not tcp.port == 80 and not arp",
    "udp.port in {80, 1000..2000}",
    "tcp.dstport in {80,443} && ip.ttl in {1..5, 9}",
    "ip.addr == 10.0.0.1/24",
    "ip.addr != 10.0.0.0/24",
    "ip.addr === 10.0.0.0/24 && ip.ttl > 3",
    "ip.src in {10.0.1.0/24, 192.0.2.1}",
    "ipv6.dst == fd00::5/64 and tcp.flags.ack == 0",
    "ip.addr == 10.0.0.1 && ip.addr == 10.0.1.2",
    "arp || tcp.port == 80 && ip.src == 10.0.0.1",
    "(udp || tcp.port == 80) && ip.src == 10.0.0.1",
    "udp.port == 81 and ipv6 or icmp",
    "!udp && !ipv6",
    "tcp.flags.syn == 1 && tcp.flags.ack == 0",
    "tcp.flags.reset == True",
    "tcp.flags.syn",
    "tcp.flags == 0x012",
    "tcp.flags & 0x05",
    "tcp.flags & 0x12 == 0x02",
    "eth.src == 02-00-00-00-00-02 or udp.length > 100",
    "gre",
    "eth.type == 0x86dd",
    "icmp.type == 8 or icmpv6.type == 143",
    "!(arp || icmp) && eth.src != 02:00:00:00:00:02",
    "!icmpv6",
]


def suggestion(text):
    message = refusal(text)
    assert "Wireshark display filter" in message
    return message.splitlines()[1].strip().strip("'")


def generated(count):
    """Frames with tags, options, extension headers and fragments, and often with the values of FILTERS."""
    random = Random(1)

    def some(*values):
        return random.choice(values)

    def ends(names, *values):
        return {name: some(*values) for name in names.split()}

    for _ in range(count):
        link = Ether(**ends("src dst", A, B))
        link = some(link, link, link / Dot1Q(vlan=7), link / Dot1AD() / Dot1Q())
        ports, is_ipv6 = ends("sport dport", 80, 81, 443, 1024, 40000), some(False, True)
        flags = {"flags": some(2, 7, 0x12, random.randrange(512)), "reserved": some(0, 0, 1)}
        transport = some(
            TCP(**ports, **flags, **ends("seq ack window", 0, 7)),
            UDP(**ports),
            SCTP(**ports),
            ICMPv6EchoRequest(code=some(0, 7)) if is_ipv6 else ICMP(type=some(0, 7, 8), code=some(0, 7)),
        )
        more, offset = some((0, 0), (0, 0), (0, 0), (1, 0), (1, 9), (0, 9))
        if is_ipv6:
            network = IPv6(**ends("src dst", "fd00::1", "fd00::9", "fd01::2"), **ends("hlim fl tc", 3, 7))
            network = some(network, network / IPv6ExtHdrHopByHop(), network / IPv6ExtHdrDestOpt())
            network = network / IPv6ExtHdrFragment(m=more, offset=offset) if more or offset else network
        else:
            network = IP(**ends("src dst", "10.0.0.1", "10.0.0.9", "10.0.1.2"), **ends("ttl id tos", 3, 7))
            network.flags, network.frag = more | some(0, 2), offset
            network.options = some([], [IPOption_Router_Alert()])
        yield bytes(link / network / transport / bytes(some(0, 96)))


def picked_by_tshark(path, frames, filters):
    """tshark starts slowly, so each filter is a column of one table, with a row for each frame."""
    with RawPcapWriter(str(path), linktype=1) as writer:
        writer.write_header(None)
        for second, frame in enumerate(frames):
            writer.write_packet(frame, sec=second, usec=second and 500_000)
    # A comma would end the column, so a set is asked for member by member.
    columns = [
        re.sub(
            r"(\S+) in {(.*?)}",
            lambda m: f"({' || '.join(f'{m[1]} in {{{v}}}' for v in m[2].split(','))})",
            text,
        )
        for text in filters
    ]
    options = ["-o", "ip.defragment:FALSE", "-o", "ipv6.defragment:FALSE"]
    command = ["tshark", "-n", "-r", path, *options, "-q", "-z", ",".join(["io,stat,1", *columns])]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split("|")[2:-1][::2] for line in table.splitlines() if "<>" in line]
    assert len(rows) == len(frames)
    return {text: [n for n, row in enumerate(rows) if int(row[at])] for at, text in enumerate(filters)}


def test_an_accepted_filter_picks_what_tshark_picks_by_the_packets_own_headers(tmp_path):
    plain = [*map(bytes, PACKETS), *generated(150)]
    # tshark gets a carrier without its load, and the filter gets it whole.
    frames = plain + [bytes(outer / inner) for outer, inner in CARRIERS]
    emptied = [bytes(outer / inner)[: -len(inner)] for outer, inner in CARRIERS]
    emptied = [
        each + b"\xff" * (len(whole) - len(each)) for each, whole in zip(emptied, frames[len(plain) :])
    ]
    picked = picked_by_tshark(tmp_path / "pcap", plain + emptied, FILTERS)

    assert sum(map(bool, picked.values())) > 0.8 * len(FILTERS)
    packets, wrong = list(map(recorded, frames)), {}
    for text in FILTERS:
        matches = matcher(parse(text))
        if differing := {n for n, packet in enumerate(packets) if matches(packet)} ^ set(picked[text]):
            wrong[text] = Ether(frames[min(differing)]).summary()
    assert not wrong


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("vlan.id == 7", "Dot1Q.vlan == 7"),
        ("vxlan.vni == 7", "VXLAN.vni == 7"),
        ("arp.src.proto_ipv4 == 10.0.0.1", "arp src host 10.0.0.1"),
        ("frame.len > 1500", "len(pkt) > 1500"),
        ("ip.len > 1500", "IP.len > 1500"),
        ("esp && ip.src == 10.0.0.1", "esp and ip src host 10.0.0.1"),
        ("gre && ip.src == 10.0.0.1", 'GRE in pkt and IP.src == "10.0.0.1"'),
        ("icmp && (udp.port == 53 || tcp) || arp", "(icmp and (udp port 53 or tcp)) or arp"),
        ("tcp.port not in {80}", "not tcp port 80"),
        ("dns && ip.src == 10.0.0.1", "(udp port 53 or tcp port 53) and ip src host 10.0.0.1"),
    ],
)
def test_one_that_is_not_exact_is_refused_with_the_nearest(text, nearest):
    assert "no exact equivalent" in refusal(text) and suggestion(text) == nearest


@pytest.mark.parametrize("text", ["TCP.port == 80", "tcp.port = 80"])
def test_one_that_wireshark_would_refuse_is_only_answered(text):
    assert suggestion(text) == "tcp port 80"


@pytest.mark.parametrize("text", ["udp", "tcp or udp and ip", "!arp", "vlan && tcp", "ip[8] == 3"])
def test_pcap_syntax_keeps_its_meaning(text):
    assert parse(text).test == parse_pcap(text)


def test_it_works_where_a_filter_is_taken(capfd):
    sample = str(Path(__file__).with_name("samples") / "v1.pktrace")

    def output(*arguments):
        assert main(list(arguments)) == 0
        return capfd.readouterr().out

    def ids(text):
        records = map(json.loads, output("report", sample, "--json", text).splitlines())
        return [record["id"] for record in records if record["type"] == "packet"]

    assert ids("tcp.port == 81") == ids("tcp port 81") != []
    assert "TCP.dport" in output("--explain-filter", "tcp.port == 81")
    output("diff", sample, sample, "-f", "tcp.port == 80")


@pytest.mark.parametrize("name", BY_PORT)
def test_a_protocol_that_is_known_by_its_content_gets_its_port_and_a_warning(name):
    assert "no exact equivalent" in refusal(name)
    assert parse(suggestion(name))


@pytest.mark.parametrize(
    "text",
    [
        "tcp.analysis.retransmission",
        'http.request.method == "GET"',
        'tcp.port == 80 and frame contains "x"',
        'dns.qry.name == "a.test"',
        "tcp.stream eq 3",
        "eth.src[0:3] == 02:00:00",
        "tcp.port == 80 xor udp",
    ],
)
def test_where_there_is_no_equivalent_none_is_offered(text):
    message = refusal(text)
    assert "no equivalent" in message and "--pcapng" in message and "\n" not in message


@pytest.mark.parametrize(
    "text",
    [
        "tcp.dport == 80",
        "TCP.dprt == 80",
        "IP.ttl == 300",
        'tcp.flags == "S"',
        "tcp port",
        "tcp[13] ==",
        "tcp and ip and udp",
    ],
)
def test_a_mistake_in_our_own_languages_is_not_blamed_on_wireshark(text):
    assert "Wireshark" not in refusal(text)


@pytest.mark.parametrize(
    ("text", "reason", "advice"),
    [
        ("net 10.0.0.1/24", "non-network bits", "'net 10.0.0.0/24'"),
        ("src net 10.0.0.1 mask 255.0.0.0", "non-network bits", "'net 10.0.0.0/8'"),
        ("net fd00::1/64", "non-network bits", "'net fd00::/64'"),
        ("host 10.0.0.0/24", "networks only", "'net'"),
        ("port nosuchservice", "unknown port", "a number"),
        ("ip proto nosuch", "unknown ip proto", "man pcap-filter"),
    ],
)
def test_quotes_in_libpcaps_reason_are_not_taken_for_the_users(text, reason, advice):
    message = refusal(text)
    assert reason in message and advice in message and "quotes" not in message


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("tcp.port == 99999", "a number from 0 to 65535"),
        ("ip.addr == fd00::1", "an IPv4 address"),
        ("TCP.port == 80 and skb.mark == 1", "TCP.sport == ... or TCP.dport == ..."),
    ],
)
def test_a_display_filter_with_a_mistake_is_not_given_another_meaning(text, advice):
    assert advice in refusal(text)
