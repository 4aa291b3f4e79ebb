"""Display filters are answered with filters that pick what tshark picks."""

import subprocess
from itertools import product

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest, ICMPv6MLReport2, IPv6, IPv6ExtHdrHopByHop
from scapy.layers.l2 import ARP, Dot1Q, Ether
from scapy.layers.sctp import SCTP
from scapy.utils import wrpcap

from pktrace.filter.interpret import matcher
from pktrace.filter.parse import parse
from pktrace.filter.wireshark_fields import BY_PORT, FIELDS, PROTOCOLS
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
]
VALUES = {"port": "80", "flag": "1", "number": "7", "ipv4": "10.0.0.1", "ipv6": "fd00::1", "mac": A}
FILTERS = [
    *(f"{name} {test} {VALUES[field.kind]}" for name, field in FIELDS.items() for test in ("==", "!=")),
    *(f"tcp.port {test} 1024" for test in ("<", "<=", ">", "ge")),
    *(f"{name} {test}" for name in ("tcp.port", "udp.dstport") for test in ("=== 80", "!== 80")),
    *(f"{name} or ip.ttl<5" for name in PROTOCOLS),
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
    "vlan && tcp.port == 80 || udp.port == 81",
    "tcp.flags.syn == 1 && tcp.flags.ack == 0",
    "tcp.flags.reset == True",
    "tcp.flags.syn",
    "tcp.flags == 0x012",
    "tcp.flags & 0x05",
    "tcp.flags & 0x12 == 0x02",
    "eth.src == 02-00-00-00-00-02 or frame.len > 140",
    "eth.type == 0x86dd",
    "icmp.type == 8 or icmpv6.type == 143",
    "arp.opcode == 2",
    "!icmpv6",
]


def suggestion(text):
    message = refusal(text)
    assert "Wireshark display filter" in message
    return message.splitlines()[1].strip().strip("'")


def test_the_equivalent_picks_what_tshark_picks(tmp_path):
    """tshark starts slowly, so most filters are columns of one table, with a row for each packet."""
    frames = [bytes(packet) for packet in PACKETS]
    for second, packet in enumerate(PACKETS):
        packet.time = second and second + 0.5
    wrpcap(str(tmp_path / "pcap"), PACKETS)
    picked = {text: [] for text in FILTERS}
    # A comma would end the column.
    plain = [text for text in FILTERS if "," not in text]
    table = tshark(tmp_path / "pcap", "-q", "-z", ",".join(["io,stat,1", *plain]))
    rows = [line.split("|")[2:-1] for line in table.splitlines() if "<>" in line]
    assert len(rows) == len(frames)
    for second, row in enumerate(rows):
        for text, count in zip(plain, row[::2]):
            picked[text] += [second] * int(count)
    for text in FILTERS:
        if text not in plain:
            numbers = tshark(tmp_path / "pcap", "-Y", text, "-T", "fields", "-e", "frame.number")
            picked[text] = [int(number) - 1 for number in numbers.split()]

    assert sum(map(bool, picked.values())) > 0.8 * len(FILTERS)
    for text in FILTERS:
        matches = matcher(parse(suggestion(text)))
        assert [n for n, frame in enumerate(frames) if matches(recorded(frame))] == picked[text], text


def tshark(path, *arguments):
    command = ["tshark", "-n", "-r", path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("tcp.port == 80", "tcp port 80"),
        ("TCP.port == 80", "tcp port 80"),
        ("tcp.port = 80", "tcp port 80"),
        ("ip.addr == 10.0.0.1 && udp.dstport == 53", "ip host 10.0.0.1 and udp dst port 53"),
        ("tcp.flags.syn == 1", "TCP.flags.S"),
    ],
)
def test_the_equivalent_is_what_a_person_would_write(text, equivalent):
    assert suggestion(text) == equivalent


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
