"""pktrace probe, short of sending. scapy, used directly, is the oracle."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6ND_NA,
    IPv6,
)
from scapy.layers.l2 import ARP, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

from pktrace.cli import help
from pktrace.cli.main import main
from pktrace.errors import UsageError
from pktrace.filter.ebpf.compile import compile_filter
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.needs import needs_of
from pktrace.model import Family, Flow, Headers, Link, Notice, Verdict
from pktrace.probe.craft import craft
from pktrace.probe.exchange import Exchange
from pktrace.probe.signature import signature
from pktrace.probe.text import parse_packet
from tests.unit import builders as b
from tests.unit.filter_machine import Machine
from tests.unit.filter_support import small_btf

MAC, HERE, THERE, HERE6, THERE6 = "02:00:00:00:00:aa", "10.0.1.2", "10.0.2.2", "fd00:1::2", "fd00:2::2"
ZEROS = {"src": "00:00:00:00:00:00", "dst": "00:00:00:00:00:00"}
LINK = Ether(**ZEROS)
V4, V6 = f'IP(dst="{THERE}")', f'IPv6(dst="{THERE6}")'
BACK, BACK6 = IP(src=THERE, dst=HERE), IPv6(src=THERE6, dst=HERE6)


class Origin:
    def __init__(self, inbound=False):
        self.inbound = inbound

    def own_mac(self):
        return MAC

    def source_for(self, destination):
        return HERE6 if ":" in destination else HERE

    def free_port(self, layer, source):
        return 40000


def frame_of(text, inbound=False):
    return craft(parse_packet(text), Origin(inbound))


def in_the_kernel(wanted):
    machine = Machine(compile_filter(wanted.with_answers, small_btf()))
    return lambda frame: bool(machine.matches(bytes(frame)))


def seen(frame, number=1, verdict=b.DELIVERED, **fields):
    frame = bytes(frame)
    return b.packet(number, verdict=verdict, headers=Headers(Flow("ip"), frame, True, len(frame)), **fields)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            f'IP(dst="{THERE}", id=7, flags="DF")/TCP(dport="https", seq=1,flags="SA",options=[("MSS", 9)])',
            LINK
            / IP(src=HERE, dst=THERE, id=7, flags="DF")
            / TCP(sport=40000, dport=443, seq=1, flags="SA", options=[("MSS", 9)]),
        ),
        (
            f"IP(dst=“{THERE}”, id=7)\n / ICMP(type='echo-request', id=1) / ('ab' * 3) / Raw(b'\\0')",
            LINK / IP(src=HERE, dst=THERE, id=7) / ICMP(id=1) / b"ababab\0",
        ),
        (
            f'{V6}/UDP()/DNS(id=1, qd=DNSQR(qname="a.test"))',
            LINK / IPv6(src=HERE6, dst=THERE6) / UDP(sport=40000) / DNS(id=1, qd=DNSQR(qname="a.test")),
        ),
        (
            f"{V6}/ICMPv6EchoRequest(id=5, data='hi')",
            LINK / IPv6(src=HERE6, dst=THERE6) / ICMPv6EchoRequest(id=5, data="hi"),
        ),
        (
            f'Dot1Q(vlan=7)/ARP(pdst="{THERE}")',
            Ether(src=MAC, dst="ff:ff:ff:ff:ff:ff") / Dot1Q(vlan=7) / ARP(hwsrc=MAC, psrc=HERE, pdst=THERE),
        ),
        (
            f'IP(dst="{THERE}", id=7)/UDP()/VXLAN(vni=4)/Ether()/IP(src="{HERE}", dst="{THERE}", id=8)',
            LINK
            / IP(src=HERE, dst=THERE, id=7)
            / UDP(sport=40000)
            / VXLAN(vni=4)
            / Ether(src="02:00:00:00:00:01", dst="ff:ff:ff:ff:ff:ff")
            / IP(src=HERE, dst=THERE, id=8),
        ),
    ],
)
def test_the_bytes_are_those_that_scapy_builds(text, wanted):
    assert frame_of(text) == bytes(wanted)


@pytest.mark.parametrize("layer", ["VXLAN", "GENEVE"])
def test_a_vni_is_sent_in_bytes_4_to_6_of_an_eight_byte_header(layer):
    header = frame_of(f"{V4}/UDP()/{layer}(vni=0x123456)/Ether()")[42:-14]
    assert header[4:] == bytes.fromhex("12345600")


def test_an_injected_packet_is_addressed_to_the_device_and_may_be_malformed():
    frame = Ether(frame_of(f'IP(src="{HERE}", dst="{THERE}", chksum=1)', inbound=True))
    assert (frame.dst, frame[IP].chksum) == (MAC, 1)
    with pytest.raises(UsageError, match="injected packet needs its src"):
        frame_of(V4, inbound=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "Write it like"),
        ("IP(", "Write it like"),
        ("IP/TCP", "its parentheses"),
        ("Ip()", "Did you mean IP"),
        ("IP(dest=1)", "Did you mean dst"),
        ("IP()", "needs its dst"),
        ("IP('10.0.2.2')", "name the field"),
        ("TCP()", "cannot begin with TCP"),
        ('IP(dst="10.0.2.0/24")', "one packet"),
        (f"{V4}/TCP(dport=[1, 2])", "one packet"),
        (f"{V4}/UDP()/DNS(qd=DNSQR(qtype=[1, 2]))", "several packets"),
        (f"{V4}/TCP(dport=65536)", "0 to 65535"),
        (f"{V4}/UDP()/VXLAN(vni=0x1000000)", "0 to 16777215"),
        (f"{V4}/UDP()/GENEVE(vni=0x1000000)", "0 to 16777215"),
        (f"{V4}/TCP(flags='Q')", "no flag"),
        (f"{V4}/TCP(options=5)", "scapy cannot build"),
        (f"{V4}/5", "text or bytes"),
        (f"{V4}/('x' * 10000000000)", "bytes at most"),
        (f"{V4}/('x' * 65535)", "its size"),
        (f"{V4}/IP(dst='{THERE}')", "inside a tunnel needs its src"),
        (f"IP(dst='{THERE}', chksum=1)", "would replace"),
        (f"Ether()/{V4}", "needs its Ether"),
        ("IP()/" * 40 + "IP()", "layers at most"),
        ("IP()/" * 4000, "characters"),
        ("(" * 3000, "Write it like"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_packet_is_refused_with_advice(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        frame_of(text)


@pytest.mark.parametrize(
    "text", ["open('made', 'w')", "IP(dst=open('made', 'w'))", 'Raw(f\'{open("made", "w")}\')', "IP(**{})"]
)
def test_the_text_is_never_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="bad packet"):
        parse_packet(text)
    assert not list(tmp_path.iterdir())


PIECES = [
    V4,
    V6,
    "TCP()",
    "UDP(len=1)",
    "ICMP(type=3)",
    "'x'",
    "ICMPv6ND_NS()",
    "IPv6ExtHdrFragment(offset=9)",
]
PIECES += ["Dot1Q()", f"Ether(dst='{MAC}')", f"ARP(pdst='{THERE}', plen=0)", "GRE()", "DNS()", "SCTP()"]
PIECES += [f"IP(dst='{THERE}', proto=6, ihl=9)", f"IP(dst='{THERE}', frag=3)", "é", "Raw()"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4))
def test_any_stack_is_refused_or_found_by_its_own_filter_at_the_gates(pieces):
    try:
        frame = frame_of("/".join(pieces))
    except UsageError:
        return
    wanted = signature(frame)
    assert matcher(wanted.probe)(seen(frame))
    assert in_the_kernel(wanted)(frame)
    assert not needs_of(wanted.with_answers).exhaustive


@pytest.mark.parametrize(
    ("text", "answer", "stranger"),
    [
        (f"{V4}/TCP(dport=80)", BACK / TCP(sport=80, dport=40000), BACK / TCP(sport=80, dport=40001)),
        (f"{V6}/UDP(dport=9)", BACK6 / UDP(sport=9, dport=40000), BACK6 / TCP(sport=9, dport=40000)),
        (f"{V4}/ICMP(id=3)", BACK / ICMP(type=0, id=3), BACK / ICMP(type=0, id=4)),
        ('IP(dst="10.0.2.255")/ICMP(id=3)', BACK / ICMP(type=0, id=3), BACK / ICMP(type=8, id=3)),
        (
            f"{V6}/ICMPv6EchoRequest(id=3)",
            BACK6 / ICMPv6EchoReply(id=3),
            BACK6 / ICMPv6EchoReply(id=3, seq=1),
        ),
        (
            f'IPv6(dst="ff02::1:ff00:2")/ICMPv6ND_NS(tgt="{THERE6}")',
            BACK6 / ICMPv6ND_NA(tgt=THERE6),
            BACK6 / ICMPv6ND_NA(tgt=HERE6),
        ),
        (
            f'ARP(pdst="{THERE}")',
            ARP(op=2, hwsrc=MAC, psrc=THERE, pdst=HERE),
            ARP(op=2, hwsrc=MAC, psrc="10.0.2.3", pdst=HERE),
        ),
        (
            f'IP(dst="{THERE}", id=7)/UDP()',
            IP(src="10.0.1.1", dst=HERE) / ICMP(type=11) / IP(src=HERE, dst=THERE, id=7) / UDP(),
            IP(src="10.0.1.1", dst=HERE) / ICMP(type=11) / IP(src=HERE, dst=THERE, id=8) / UDP(),
        ),
        (
            f"{V6}/UDP()",
            BACK6 / ICMPv6DestUnreach() / IPv6(src=HERE6, dst=THERE6) / UDP(sport=40000),
            BACK6 / ICMPv6DestUnreach() / IPv6(src=HERE6, dst=THERE6) / UDP(sport=40001),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_filter_picks_the_answer_and_not_its_near_twin(text, answer, stranger):
    wanted = signature(frame_of(text))
    picks, is_probe = in_the_kernel(wanted), matcher(wanted.probe)

    assert wanted.expects_reply
    assert [picks(LINK / answer), picks(LINK / stranger)] == [True, False]
    assert not is_probe(seen(LINK / answer))


def test_the_same_text_twice_gives_probes_that_are_told_apart():
    first, second = (frame_of(f"{V4}/TCP(sport=1, dport=2)") for _ in range(2))
    assert not matcher(signature(first).with_answers)(seen(second))


SYN = frame_of(f"{V4}/TCP(dport=80)")
SYN_ACK = LINK / BACK / TCP(sport=80, dport=40000, flags="SA")


def test_an_answer_that_ends_first_comes_after_its_probe_unmatched_and_tied_to_it():
    exchange = Exchange(signature(SYN))
    answer = Family([seen(SYN_ACK, 2, Verdict("dropped", "client", reason="NO_SOCKET", routine=True))])

    assert (exchange.feed(answer), exchange.over) == ([], False)
    probe, answer, notice = exchange.feed(Family([seen(SYN)]))

    assert (probe.matched, answer.matched, exchange.over) == (True, False, True)
    assert answer.packets[0].links == (Link("answers", 1),)
    assert isinstance(notice, Notice)


def test_the_arp_that_a_probe_causes_is_not_its_answer():
    exchange, asking = Exchange(signature(SYN)), b.solicitation(2, 1)

    assert exchange.feed(asking) == [asking]
    exchange.feed(Family([seen(SYN)]))
    assert not exchange.over


def test_a_probe_is_known_also_where_its_header_was_recorded_only_in_part():
    cut = b.packet(headers=Headers(Flow("tcp"), SYN[:34], True, len(SYN)))
    [family] = Exchange(signature(SYN)).feed(Family([cut]))
    assert family.matched


def test_an_answer_whose_probe_was_lost_is_still_shown():
    exchange = Exchange(signature(SYN))
    exchange.feed(Family([seen(SYN_ACK, 2)]))
    answer, _summary = exchange.feed(b.summary())
    assert answer.packets[0].id == 2


@pytest.mark.parametrize(
    ("frame", "verdict", "waiting", "arrived", "over"),
    [
        (SYN, b.FIREWALLED, False, True, True),
        (SYN, b.ROUTINE, False, True, False),
        (SYN, b.DELIVERED, False, True, False),
        (SYN, b.DELIVERED._replace(unread=True), True, True, False),
        (SYN, b.PENDING, True, False, False),
        (frame_of(V4), b.DELIVERED, False, True, True),
        (frame_of(V4), b.SENT, False, True, False),
    ],
    ids=[
        "dropped",
        "another may answer",
        "a reply may come",
        "unread",
        "pending",
        "none can come",
        "an error may come",
    ],
)
def test_it_waits_only_while_something_may_come(frame, verdict, waiting, arrived, over):
    exchange = Exchange(signature(frame))
    exchange.feed(Family([seen(frame, 1, verdict)], waiting))
    assert (exchange.arrived, exchange.over) == (arrived, over)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "needs a packet"),
        ([V4, "--ssh", "node1"], "cannot take --ssh"),
        ([V4, "-f", "udp"], "cannot take -f"),
        ([V4, "--", "true"], "runs no command"),
        ([V4, "--dev", "a", "--inject", "b"], "Give one of them"),
        ([V4, "--netns", "no-such"], "no network namespace no-such"),
        ([V4, "--inject", "no-such"], "no device no-such"),
        ([f'ARP(pdst="{THERE}")'], "Add --dev"),
    ],
)
def test_a_bad_command_line_is_refused_before_anything_is_attached_or_sent(capfd, arguments, complaint):
    assert main(["probe", "--explain-filter", *arguments]) == 2
    assert complaint in capfd.readouterr().err


def test_the_help_has_the_probes_options_and_none_that_it_refuses():
    text = help.full("probe")
    assert max(map(len, text.splitlines())) <= 80
    assert [flag in text for flag in ("--inject", "--expect", "--ssh", "--sample")] == [
        True,
        True,
        False,
        False,
    ]
