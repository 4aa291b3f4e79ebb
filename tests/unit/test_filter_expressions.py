"""Scapy-style expressions, against scapy's own dissection."""

import random
import socket
from importlib import import_module
from ipaddress import ip_address

import pytest
from scapy.contrib.geneve import GENEVE, GeneveOptions
from scapy.layers.dns import DNS
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import (
    ICMPv6EchoRequest,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
)
from scapy.layers.l2 import GRE, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN
from scapy.packet import Raw

from pktrace.errors import UsageError
from pktrace.filter import view
from pktrace.filter.explain import explain
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.filter.protocols import PROTOCOLS, protocol_of
from pktrace.filter.syntax.scapy_fields import icmpv6_messages, load_layer
from pktrace.filter.syntax.tokens import tokenize
from tests.unit.filter_cases import MACS, V4, V6, libpcap_oracle, random_expression
from tests.unit.filter_machine import without_tags
from tests.unit.filter_support import frames, machine, recorded, refusal

ETHER = Ether(src=MACS[0], dst=MACS[1])
IP4, IP6 = IP(src="10.0.1.2", dst="10.0.2.2", flags="DF"), IPv6(src=V6[0], dst=V6[1])
SYN = IP4 / TCP(sport=40000, dport=80, flags="S")
SYN_ACK = IP4 / TCP(sport=80, dport=40000, flags="SA")
PING = IP4 / ICMP(id=7)
INNER = ETHER / IP(src=V4[0], dst="192.168.5.2") / TCP(dport=80)
TUNNELLED = IP4 / UDP(sport=1, dport=4789) / VXLAN(vni=42) / INNER
LATER_FRAGMENT = IP(src=V4[0], dst=V4[1], frag=185, proto=17) / Raw(b"\0\x09" * 8)


def picks(text, packet):
    frame = packet if isinstance(packet, bytes) else bytes(ETHER / packet)
    answer = machine(text).matches(frame)
    assert matcher(parse(text))(recorded(frame)) == answer
    return answer


@pytest.mark.parametrize("seed", range(4))
def test_generated_expressions_agree_with_scapy(seed):
    rng, telling = random.Random(seed), 0
    for text, oracle in (random_expression(rng) for _ in range(80)):
        kernel, replay = machine(text), matcher(parse(text))
        yes, no = ([frame for frame in frames() if oracle(frame) == answer] for answer in (True, False))
        telling += bool(yes and no)
        for frame in rng.sample(yes, min(len(yes), 20)) + rng.sample(no, min(len(no), 30)):
            assert kernel.matches(frame) == replay(recorded(frame)) == (frame in yes), (text, frame.hex())
        assert explain(parse(text)).startswith("A packet matches")
    assert telling > 50


def test_damaged_frames_are_read_within_bounds_and_never_match_both_ways():
    rng = random.Random(7)
    for text, _ in (random_expression(rng) for _ in range(60)):
        kernel, negation = machine(text), machine(f"not ({text})")
        for frame in rng.sample(frames(), 30):
            damaged = bytearray(frame[: rng.randrange(22, len(frame) + 1)])
            damaged[rng.randrange(14, len(damaged))] = rng.choice([0, 4, 43, 44, 51, 255])
            assert not (kernel.matches(bytes(damaged)) and negation.matches(bytes(damaged)))


@pytest.mark.parametrize(
    ("text", "yes", "no"),
    [
        ('IP(dst="10.0.2.0/24")/TCP(dport=80, flags="S")', SYN, SYN_ACK),
        ("TCP(dport=[80, 443])", SYN, SYN_ACK),
        ("TCP(dport=(79, 81))", SYN, SYN_ACK),
        ("TCP.dport in (80, 50000)", SYN, SYN_ACK),
        ("TCP.dport in range(80, 40000)", SYN, SYN_ACK),
        ("TCP.dport not in {80, 81}", SYN_ACK, SYN),
        ("79 < TCP.dport <= 80", SYN, SYN_ACK),
        ('TCP.dport == "http"', SYN, SYN_ACK),
        ('pkt[TCP].flags & "A"', SYN_ACK, SYN),
        ('(TCP.flags & "SA") == "S"', SYN, SYN_ACK),
        ('"SA" in TCP.flags', SYN_ACK, SYN),
        ("TCP.flags.S && !TCP.flags.A", SYN, SYN_ACK),
        ("TCP.flags.A == False", SYN, SYN_ACK),
        ('IP.flags == "DF"', SYN, LATER_FRAGMENT),
        ("IP.src in 10.0.0.0/8 AND IP.proto == tcp", SYN, PING),
        ("IPv6.dst == fd00:2::2", IP6, SYN),
        ('ICMP.type == "echo-request" and ICMP.id == 7', PING, IP4 / ICMP(type=0, id=7)),
        ("ICMP.nexthopmtu == 1400", IP4 / ICMP(type=3, code=4, nexthopmtu=1400), IP4 / ICMP(seq=1400)),
        ('ICMP(type=3, code="port-unreachable")', IP4 / ICMP(type=3, code=3), IP4 / ICMP(type=3)),
        ('ICMPv6.type == "echo-request"', IP6 / ICMPv6EchoRequest(), PING),
        ("ICMP not in pkt", SYN, PING),
        ('pkt.haslayer("ICMP")', PING, SYN),
        ("len(pkt) > 50", SYN, PING),
        ("Ether.type == 0x8100", Dot1Q() / SYN, SYN),
        ("Dot1Q()/Dot1Q(vlan=8)", Dot1Q(vlan=7) / Dot1Q(vlan=8), Dot1Q(vlan=8) / Dot1Q(vlan=7)),
        ('pcap("tcp port 80") and not pcap("tcp[13] = 2") and IP.ttl > 1', SYN_ACK, SYN),
        ("DNS in pkt", IP4 / TCP(dport=53) / DNS(), IP4 / TCP(dport=53) / Raw(bytes(6))),
        ("ESP.spi == 9", IP(dst=V4[0], src=V4[1], proto=50) / Raw(b"\0\0\0\x09"), SYN),
        ("IPv6ExtHdrFragment.m", IP6 / IPv6ExtHdrHopByHop() / IPv6ExtHdrFragment(m=1), IP6 / UDP()),
        ("IPv6()/IPv6ExtHdrHopByHop()/UDP()", IP6 / IPv6ExtHdrHopByHop() / UDP(), IP6 / UDP()),
        ('UDP()/VXLAN(vni=42)/Ether()/IP(dst="192.168.5.2")', TUNNELLED, INNER.payload),
        ("VXLAN()/TCP(dport=80)", TUNNELLED, SYN),
        ("TCP.dport == 80", SYN, TUNNELLED),
        ("UDP(dport=9999)/VXLAN(vni=42)", IP4 / UDP(dport=9999) / VXLAN(vni=42), TUNNELLED),
        ("Geneve()/Ether()/TCP()", IP4 / UDP() / GENEVE(options=[GeneveOptions(data=b"abcd")]) / INNER, SYN),
        ("GRE()/Ether()/TCP()", IP4 / GRE(key_present=1) / INNER, IP4 / GRE() / SYN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_picks_what_it_says(text, yes, no):
    assert picks(text, yes)
    assert not picks(text, no)


def test_an_authentication_header_is_stepped_over():
    header = Raw(bytes([17, 4]) + bytes(22))
    assert picks("UDP.dport == 9", IPv6(src=V6[0], dst=V6[1], nh=51) / header / Raw(b"\0\x01\0\x09"))


def test_a_comparison_needs_its_layer_and_not_turns_that_round():
    assert not picks("TCP.dport != 80", PING)
    assert picks("not TCP.dport == 80", PING)


def test_a_later_fragment_is_udp_as_in_pcap_but_has_no_udp_header():
    answers = {text: picks(text, LATER_FRAGMENT) for text in ("udp", "UDP", "UDP in pkt", "UDP.dport == 9")}
    assert answers == {"udp": True, "UDP": True, "UDP in pkt": False, "UDP.dport == 9": False}


def test_what_cannot_be_read_matches_neither_way_but_leaves_the_rest_to_decide():
    too_deep = IP6
    for _ in range(7):
        too_deep /= IPv6ExtHdrDestOpt()
    for packet in (bytes(ETHER / SYN)[:36], too_deep / TCP(dport=80)):
        assert not picks("TCP.dport == 80", packet)
        assert not picks("not TCP.dport == 80", packet)
        assert picks("TCP.dport == 80 or not ARP", packet)
        assert picks("not (TCP.dport == 80 and ARP)", packet)


def test_ethernet_addresses_decide_nothing_before_they_are_chosen():
    frame = bytes(12) + bytes(ETHER / SYN)[12:]
    for text in ('Ether.dst == "0:0:0:0:0:0"', f'not Ether.dst == "{MACS[0]}"'):
        assert machine(text).matches(frame)
        assert not machine(text).matches(frame, has_link=0)
        assert machine(text).compiled.needs.link


@pytest.mark.parametrize("text", ["not ARP", "TCP or UDP", "IP and not (ICMP or SCTP)", "IP and TCP or ARP"])
def test_where_both_languages_can_read_a_filter_they_agree(text):
    kernel, oracle = machine(text), libpcap_oracle(text.lower())
    plain = [
        frame for frame in map(without_tags, frames()) if frame[12:14] != b"\x86\xdd" or frame[20] in (6, 17)
    ]
    assert [kernel.matches(frame) for frame in plain] == [oracle(frame) for frame in plain]


def test_a_host_name_stands_for_all_its_addresses(monkeypatch):
    def resolve(host, port, family):
        if host != "db.test":
            raise socket.gaierror("Name or service not known")
        return [(family, 0, 0, "", (address, 0)) for address in ("10.9.9.9", "10.0.2.2")]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert picks('IP(dst="db.test")', SYN)
    assert not picks('IP(src="db.test")', SYN)
    assert "cannot resolve 'other.test'" in refusal('IP(dst="other.test")')


def test_every_field_of_every_layer_compiles_or_is_refused_by_name():
    for name in [*PROTOCOLS, *icmpv6_messages()]:
        for field_name, field in load_layer(name).fields.items():
            if field.placements:
                assert machine(f"{name}.{field_name} == 1").compiled.reach
                assert all(at + bits <= 8 * view.FRAME_SLACK for at, bits, _ in field.placements)
            else:
                assert f"{name}.{field_name} cannot be tested" in refusal(f"{name}.{field_name} == 1")


@pytest.mark.parametrize("name", [*PROTOCOLS, *icmpv6_messages()])
def test_every_field_lies_in_the_bits_that_scapy_reads_it_from(name):
    module = import_module(PROTOCOLS[protocol_of(name)].module)
    scapy_class, rng = getattr(module, "ICMPv6Unknown" if name == "ICMPv6" else name), random.Random(3)
    assumed = bytes.fromhex("000108000604") if name == "ARP" else b""
    for field_name, field in load_layer(name).fields.items():
        for offset, bits, first_bytes in field.placements:
            if offset < 8 * len(assumed):
                continue
            start = assumed or bytes([first_bytes[0][0] if first_bytes else 8])
            data = start + rng.randbytes(64 - len(start))
            packet, rest = scapy_class(), data
            for each in packet.fields_desc:
                rest, packet.fields[each.name] = each.getfield(packet, rest)
                if each.name == field_name:
                    break
            value = packet.fields[field_name]
            if field.domain.format in ("ip", "ipv6", "mac"):
                value = int(value.replace(":", ""), 16) if field.domain.format == "mac" else ip_address(value)
            assert int(value) == int.from_bytes(data, "big") >> 512 - offset - bits & (1 << bits) - 1


@pytest.mark.parametrize(
    ("layer", "port", "start"),
    [
        ("VXLAN", 4789, "08000000"),
        ("VXLAN", 4789, "88000007"),  # with a group policy
        ("VXLAN", 4789, "0c000003"),  # with a next protocol
        ("GENEVE", 6081, "00006558"),
    ],
)
def test_a_vni_is_bytes_4_to_6_as_in_the_rfcs(layer, port, start):
    packet = IP4 / UDP(dport=port) / Raw(bytes.fromhex(start + "00002a00") + bytes(INNER))
    assert picks(f"{layer}(vni=42)", packet)
    assert not picks(f"{layer}(vni=0x2a00)", packet)
    assert "0 to 16777215" in refusal(f"{layer}(vni=0x1000000)")


@pytest.mark.parametrize(("layer", "address"), [(IP, "10.{}.{}.1"), (IPv6, "fd00:{}::{}:1")])
def test_500_hosts_cost_little_more_than_one(layer, address):
    hosts = [address.format(*divmod(number, 100)) for number in range(520)]
    listed = machine(f"{layer.__name__}.src in {hosts[:500]}")
    assert (
        listed.compiled == machine(" or ".join(f'{layer.__name__}(src="{h}")' for h in hosts[:500])).compiled
    )
    for number in range(0, 520, 7):
        assert listed.matches(bytes(ETHER / layer(src=hosts[number], dst=hosts[0]))) == (number < 500)
        assert listed.steps < 50


def test_rejecting_a_packet_costs_about_the_same_as_in_pcap_syntax():
    scapy_style, pcap = machine("TCP.dport == 80"), machine("tcp dst port 80")
    for packet in (IP4 / UDP(), SYN_ACK):
        assert not scapy_style.matches(bytes(ETHER / packet))
        assert not pcap.matches(bytes(ETHER / packet))
        assert scapy_style.steps <= pcap.steps + 12


@pytest.mark.parametrize(
    ("text", "exhaustive"),
    [("IP.ttl < 5", True), ("IPv6(tc=4)", True), ("UDP.chksum == 0", True), ("IP()/TCP(dport=80)", False)],
)
def test_a_field_that_changes_between_gates_makes_the_filter_exhaustive(text, exhaustive):
    assert machine(text).compiled.needs.exhaustive == exhaustive


@pytest.mark.parametrize(
    ("marked", "advice"),
    [
        ("TCP.^dprot == 80", "Did you mean dport?"),
        ("IP()/TCP(^dprot=80)", "Did you mean dport?"),
        ("^Tcp(dport=80)", "Did you mean TCP?"),
        ("^tcp.dport == 80", "Did you mean TCP?"),
        ("^ICMPv6EchoRequst()", "Did you mean ICMPv6EchoRequest?"),
        ("^Raw in pkt", "not a layer that the kernel can test"),
        ('ICMP.type == ^"echo-reqest"', "Did you mean echo-request?"),
        ("TCP.^options == 1", "TCP.options cannot be tested in the kernel"),
        ("TCP.dport ^= 80", "write =="),
        ("TCP(dport^==80)", "TCP(dport=...)"),
        ("TCP.dport == ^70000", "0 to 65535"),
        ("TCP.dport == ^080", "not a number"),
        ("TCP.dport == ^TCP.sport", "only be compared with a constant"),
        ("TCP(dport=^(90, 80))", "range is empty"),
        ("TCP(dport=^(1, 2, 3))", "two ends"),
        ("TCP(dport=^[])", "list is empty"),
        ('TCP(flags=^"SX")', "no flag 'X'"),
        ('IP(dst=^"10.0.0.256")', "not an address"),
        ('IP(dst=^"fd00::1")', "Use the IPv6 layer"),
        ('Ether(dst=^"02:00")', "not an Ethernet address"),
        ('IP(dst=^"10.0.0.1)', "quote is not closed"),
        ("TCP(dport=80^", "the filter ends"),
        ("TCP()/^IP()", "from the outside in"),
        ("IP()/^ICMPv6()", "cannot be looked for inside IP"),
        ("TCP or UDP ^and IP", "Add parentheses"),
        ("skb.mark == 7 and ^tcp port 80", 'pcap("tcp port 80")'),
        ('pcap(^"tcp prot 80")', "libpcap says: syntax error"),
        ('TCP and ^__import__("os").system("id") == IP.ttl', "not a layer"),
        ("dev == veth^-a", "in quotes"),
        ('^dev < "a"', "==, != or in"),
        ('dev == ^"sixteen-letters-"', "15 bytes"),
    ],
)
def test_a_mistake_gets_a_caret_and_advice(marked, advice):
    problem, line, caret = refusal(marked.replace("^", "")).split("\n")
    assert advice in problem
    assert (line, caret) == ("    " + marked.replace("^", ""), " " * (4 + marked.index("^")) + "^")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("(" * 33 + "TCP" + ")" * 33, "32 deep"),
        ("TCP " * 30_000, "100,000"),
        (f"TCP.dport in {list(range(4097))}", "4,096 values"),
        ("/".join(["IP()"] * 30), "24 headers"),
        (" or ".join(f"netns == {n}" for n in range(33)), "32 namespaces"),
        (" or ".join(f"TCP(sport={n}, dport={n})" for n in range(1300)), "too large for the kernel"),
    ],
    ids=lambda value: value[:20],
)
def test_past_a_limit_the_refusal_names_it_briefly(text, limit):
    message = refusal(text)
    assert limit in message
    assert len(message) < 400


def test_up_to_the_limits_a_filter_works():
    assert picks("(not " * 32 + "TCP" + ")" * 32, SYN)
    assert picks("not " * 20_000 + "TCP", SYN)
    assert picks(f"TCP.dport in {list(range(0, 8192, 2))}", SYN)
    assert not picks("/".join(["IP()"] * 23), SYN)


def test_shuffled_words_get_an_answer_or_a_refusal_and_never_a_traceback(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", ("10.0.0.1", 0))])
    rng = random.Random(9)
    samples = [random_expression(rng, 1)[0] for _ in range(30)]
    samples += ['skb.dev.name in ["a*"]', "skb.cb[1] & 3 < -1", "1 < len(pkt) < 9", '"S" not in TCP.flags']
    samples += [
        "TCP.flags.S == True",
        "netns != (1, 2)",
        "pid in range(1, 5)",
        "skb.dev.state >= UP",
        "inbound",
    ]
    vocabulary = [token.text for text in samples for token in tokenize(text)] + ['""', "9" * 5000]
    refused = 0
    for _ in range(2500):
        words = [token.text for token in tokenize(rng.choice(samples[rng.choice([0, 30]) :]))]
        start = rng.randrange(len(words))
        words[start : start + rng.randrange(3)] = rng.choices(vocabulary, k=rng.randrange(3))
        text = "IP in pkt and " + " ".join(words)  # which keeps it from libpcap, and so from name servers
        try:
            machine(text)
            explain(parse(text))
        except UsageError:
            refused += 1
    assert 1000 < refused < 2400
