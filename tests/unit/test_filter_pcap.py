"""pcap syntax, against libpcap's own interpreter."""

import random
import subprocess
import sys

import pytest
from scapy.contrib.geneve import GENEVE
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from pktrace.errors import CannotTrace
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.filter.syntax import libpcap, pcap_lists
from tests.unit.filter_cases import MACS, PORTS, V4, V6, libpcap_oracle, random_pcap_filters
from tests.unit.filter_machine import without_tags
from tests.unit.filter_support import frames, machine, recorded, refusal

ETHER = Ether(src=MACS[0], dst=MACS[1])


def assert_agrees(text, oracle, some_frames):
    kernel, replay = machine(text), matcher(parse(text))
    for frame in some_frames:
        expected = oracle(frame if "vlan" in text else without_tags(frame))
        assert kernel.matches(frame) == replay(recorded(frame)) == expected, (text, frame.hex())


@pytest.mark.parametrize("seed", range(4))
def test_generated_filters_agree_with_libpcap_on_whole_and_cut_frames(seed):
    rng = random.Random(seed)
    for text, oracle in random_pcap_filters(rng, 100):
        whole = rng.sample(frames(), 40)
        assert_agrees(text, oracle, whole + [frame[: rng.randrange(22, 80)] for frame in whole[:15]])


@pytest.mark.parametrize("text", ["geneve 42 and ip6", "geneve and tcp port 80", "ip[len - 15] != 0"])
def test_filters_with_computed_offsets_agree_with_libpcap(text):
    outer = ETHER / IP(src=V4[0], dst=V4[1]) / UDP() / GENEVE(vni=42)
    tunnelled = [bytes(outer / Ether(frame)) for frame in frames()]
    assert any(map(libpcap_oracle(text), tunnelled))
    assert_agrees(text, libpcap_oracle(text), tunnelled)


def random_list(rng, depth=1):
    """Terms with and without their qualifiers, in groups and not."""
    qualifiers, values = rng.choice([("host", V4 + V6), ("src host", V4), ("tcp dst port", PORTS)])
    if rng.random() < 0.2:
        return f"{qualifiers} ({' or '.join(map(str, rng.choices(values, k=5)))})"
    text = f"{qualifiers} {rng.choice(values)}"
    for _ in range(rng.randrange(3, 7)):
        value = rng.choice(values)
        terms = [value, value, f"not {value}", f"{qualifiers} {value}", f"not {qualifiers} {value}"]
        terms += [f"({random_list(rng, 0)})", f"not ({random_list(rng, 0)})"] if depth else []
        text += f" {rng.choice(['or', 'or', '||', 'and'])} {rng.choice(terms)}"
    return text + rng.choice(["", " or arp", " and ip"])


def test_a_filter_that_is_compiled_in_pieces_keeps_its_meaning(monkeypatch):
    monkeypatch.setattr(pcap_lists, "PIECE", 2)
    rng, cut = random.Random(5), 0
    for text in (random_list(rng) for _ in range(100)):
        try:
            oracle = libpcap_oracle(text)
        except libpcap.PcapSyntaxError:
            continue
        cut += parse(text).test.code != libpcap.compile_classic(text)
        assert_agrees(text, oracle, rng.sample(frames(), 40))
    assert cut > 40


@pytest.mark.parametrize("form", ["host {}", "tcp and (host {})", "host ({})", "host {} or arp"])
@pytest.mark.parametrize("address", ["10.{}.{}.1", "fd00:{}::{}"])
def test_500_hosts_fit_and_never_reach_the_optimizer_together(form, address, monkeypatch):
    texts = []
    monkeypatch.setattr(
        pcap_lists, "compile_classic", lambda text: texts.append(text) or libpcap.compile_classic(text)
    )
    hosts = [address.format(*divmod(number, 100)) for number in range(501)]
    kernel = machine(form.format(" or ".join(hosts[:500])))
    layer = IP if "." in address else IPv6
    picked = [
        kernel.matches(bytes(ETHER / layer(src=hosts[500], dst=hosts[n]) / TCP())) for n in (0, 499, 500)
    ]
    assert picked == [True, True, False]
    assert max(map(pcap_lists.count_terms, texts)) <= pcap_lists.PIECE


def test_no_filter_takes_every_packet_and_copies_nothing():
    assert parse("") is None
    assert machine(None).matches(frames()[0])
    assert machine(None).compiled.reach == 0


def test_a_null_view_matches_nothing():
    assert not machine("not tcp").run(b"", {})


def test_tags_are_seen_only_by_a_filter_that_names_them():
    tagged = bytes(ETHER / Dot1Q(vlan=7) / IP(src=V4[0], dst=V4[1]) / UDP())
    for text in ("udp", "vlan 7", "vlan and udp", "ether proto 0x8100"):
        assert machine(text).matches(tagged), text
    assert not machine("vlan 8").matches(tagged)


def test_direction_and_interface_come_from_the_view():
    assert [machine("outbound").matches(pkt_type=kind) for kind in (0, 1, 4)] == [False, False, True]
    assert [machine("inbound").matches(pkt_type=kind) for kind in (0, 1, 4)] == [True, True, False]
    assert [machine("not ifindex 3").matches(ifindex=index) for index in (0, 2, 3)] == [False, True, False]


def test_host_and_service_names_are_resolved():
    assert machine("host localhost and port http").matches(bytes(ETHER / IP(dst="127.0.0.1") / TCP(dport=80)))


@pytest.mark.parametrize(
    ("text", "reach"),
    [("arp", 14), ("host 10.0.0.1", 42), ("tcp port 80", 78), ("greater 100", 0), ("ip[len - 15] = 0", 2048)],
)
def test_only_the_bytes_that_can_matter_are_copied(text, reach):
    assert machine(text).compiled.reach == reach


@pytest.mark.parametrize(
    ("text", "exhaustive", "link"),
    [
        ("tcp port 80 and ip6 host ::1", False, False),
        ("tcp[tcpflags] & tcp-syn != 0 and ip[6:2] & 0x1fff = 0", False, False),
        ("ip[8] < 5", True, False),
        ("ip[0:2] = 0x45b8", True, False),
        ("ip6[7] = 1", True, False),
        ("udp[6:2] = 0", True, False),
        ("ether[22] = 1", True, False),
        ("ether host 2:0:0:0:0:1", False, True),
        ("multicast", False, True),
    ],
)
def test_a_filter_says_what_it_needs(text, exhaustive, link):
    compiled = machine(text).compiled
    assert (compiled.needs.exhaustive, compiled.needs.link) == (exhaustive, link)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("tcp prot 80", "libpcap says: syntax error"),
        ("port 70000", "70000"),
        ("tcp and udp", "contradict"),
        ("port 80, 443", "no lists"),
        ("port = 80", "no '='"),
        ("ip broadcast", "Name the address"),
        ("ip6 protochain 6", "needs a loop"),
        ("ether[2047:2] = 0", "only the first 2,048"),
        (" or ".join(["port 1"] * 1025), "limit in pcap syntax is 1,024"),
        (" or ".join(f"(host fd00::{n} and port {n})" for n in range(500)), "too large for the kernel"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_run_is_refused_with_the_reason(text, reason):
    assert reason in refusal(text)


def test_without_libpcap_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setattr(libpcap, "_NAMES", ("libpcap-is-missing.so",))
    with pytest.raises(CannotTrace, match=r"apt install libpcap0\.8"):
        libpcap.library.__wrapped__()


def imported_by(statements):
    program = f"import sys; {statements}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_a_pcap_filter_loads_nothing_slow():
    modules = imported_by(
        "from pktrace.filter import parse; from pktrace.filter.ebpf import compile; "
        "compile.compile_filter(parse.parse('TCP port 80'), None)"
    )
    assert not modules & {"scapy", "ctypes.util", "subprocess", "difflib", "ipaddress", "dataclasses"}
    assert "pktrace.filter.ebpf.locate" not in modules


def test_the_traced_host_needs_neither_scapy_nor_libpcap():
    modules = imported_by("from pktrace.filter.ebpf import bcc, compile, emit, kernel_fields, splice")
    assert not modules & {"scapy", "bcc", "pktrace.filter.syntax.libpcap"}


@pytest.mark.parametrize("text", [None, "tcp", "tcp or vlan", "TCP.dport > 0"])
@pytest.mark.parametrize(
    ("layer", "here", "there", "spelling"),
    [(IP, *V4[:2], "{}"), (IP, *V4[:2], "::ffff:{}"), (IPv6, *V6[:2], "{}%eth0")],
)
def test_an_excluded_connection_never_matches_and_its_neighbours_do(text, layer, here, there, spelling):
    kernel = machine(text, exclude=[(spelling.format(here), 22, spelling.format(there), 40000)])

    def matches(src, sport, dst, dport):
        packet = layer(src=src, dst=dst) / TCP(sport=sport, dport=dport)
        (answer,) = {kernel.matches(bytes(link / packet)) for link in (ETHER, ETHER / Dot1Q())}
        return answer

    assert not matches(here, 22, there, 40000)
    assert not matches(there, 40000, here, 22)
    assert matches(here, 22, there, 40001)
    assert matches(there, 22, here, 40000)
