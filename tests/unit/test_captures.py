"""pcap and pcapng files as input.

samples/captures has tcpdump's captures of a POST that gets a 502, a refused connection and a ping. They were
taken at the client (ethernet), the server (vlan, and loopback for its own attempt), and with `-i any` on a
router that has a bridge on one side, and a VLAN without segmentation offload on the other (sll, sll2).
"""

import gzip
import json
import os
import random
import select
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from scapy.layers.dhcp import BOOTP, DHCP
from scapy.layers.dns import DNS, DNSQR, DNSRR
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.utils import RawPcapReader

import pktrace
from pktrace.cli.main import main
from pktrace.errors import CannotTrace
from pktrace.output.formats.pcapng import PcapngOutput
from pktrace.session.events import read_events
from pktrace.session.status import complain
from tests.corpus import archives
from tests.corpus.replay import replay

SAMPLES = Path(__file__).with_name("samples") / "captures"
FORMS = ["ethernet", "vlan", "sll", "sll2", "loopback"]
FOUND = ["http-error/bad-gateway", "refused/remote"]
RAW, LONG_AGO = 101, 1_600_000_000
CLIENT, SERVER = "10.0.1.2", "10.0.2.2"


def pcap(records, link_type=RAW, order="<", snap=65535):
    """Each record is a time in seconds, a packet, and perhaps its whole length."""
    content = struct.pack(order + "IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, snap, link_type)
    for seconds, packet, *length in records:
        data, when = bytes(packet), divmod(round(seconds * 1e6), 10**6)
        content += (
            struct.pack(order + "IIII", *when, len(data[:snap]), *(length or [len(data)])) + data[:snap]
        )
    return content


def records_of(path):
    with RawPcapReader(str(path)) as reader:
        unit = 1e9 if reader.nano else 1e6
        return [(about.sec + about.usec / unit, data, about.wirelen) for data, about in reader]


def causes(findings):
    return sorted({"/".join(filter(None, (each.cause, each.subcause))) for each in findings})


def up(flags, seq, ack, data=b""):
    return IP(src=CLIENT, dst=SERVER, id=0) / TCP(sport=40000, dport=80, flags=flags, seq=seq, ack=ack) / data


def down(flags, seq, ack, data=b""):
    return IP(src=SERVER, dst=CLIENT, id=0) / TCP(sport=80, dport=40000, flags=flags, seq=seq, ack=ack) / data


HANDSHAKE = [(0, up("S", 0, 0)), (0.01, down("SA", 0, 1)), (0.011, up("A", 1, 1))]
REQUEST = [*HANDSHAKE, (0.02, up("PA", 1, 1, b"q" * 100))]
EXCHANGE = [*REQUEST, (0.03, down("PA", 1, 101, b"HTTP/1.1 200 ".ljust(100))), (0.04, up("A", 101, 101))]
MUCH_LATER = (30, IP(src="10.9.9.9", dst="10.9.9.8") / UDP(sport=9, dport=9))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="capture"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else pcap(content))
        return tmp_path / name

    return save


@pytest.fixture
def run(capfd):
    return lambda *words: (main(list(map(str, words))), *capfd.readouterr())


@pytest.mark.parametrize("form", FORMS)
def test_each_link_type_gives_the_same_findings_and_counts_each_packet_once(form):
    trace = pktrace.read(SAMPLES / f"{form}.pcap")
    post = trace.conversations[0]
    assert causes(trace.findings) == FOUND and not trace.notes and trace.complete
    assert (post.outcome, post.bytes, post.retransmissions) == ("completed", (8000, 34), 0)
    assert [each.packets for each in trace.conversations[1:]] == [2] * (1 if form == "loopback" else 2)
    assert not any(b"secret" in each.headers.frame or b"xx" in each.headers.frame for each in trace.packets)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("link_type", "before"), [(RAW, b""), (0, b"\2\0\0\0"), (108, b"\0\0\0\2")])
def test_raw_ip_and_bsds_loopback_in_either_byte_order_and_gzipped(saved, link_type, before, order):
    frames = [each for each in records_of(SAMPLES / "ethernet.pcap") if each[1][12:14] == b"\x08\0"]
    records = [(when, before + data[14:], length - 14 + len(before)) for when, data, length in frames]
    trace = pktrace.read(saved(gzip.compress(pcap(records, link_type, order))))
    assert causes(trace.findings) == FOUND and trace.conversations[0].bytes == (8000, 34)


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_times_numbers_and_lengths_are_those_of_tshark():
    path, fields = SAMPLES / "ethernet.pcap", ["-eframe.number", "-eframe.time_epoch", "-eframe.len"]
    rows = subprocess.run(["tshark", "-r", path, "-Tfields", *fields], capture_output=True, text=True).stdout
    expected = [tuple(int(word.replace(".", "")) for word in row.split()) for row in rows.splitlines()]
    assert [(each.id, each.time_ns, each.headers.length) for each in pktrace.read(path).packets] == expected


def test_a_mirror_ports_copies_are_no_retransmissions_and_a_repeated_syn_is_one(saved):
    twice = [(when + late, packet) for when, packet in EXCHANGE for late in (0, 0.00001)]
    assert [(c.packets, c.retransmissions) for c in pktrace.read(saved(twice)).conversations] == [(6, 0)]
    trace = pktrace.read(saved([(0, up("S", 0, 0)), (1, up("S", 0, 0))]))
    assert causes(trace.findings) == ["unanswered"] and trace.conversations[0].retransmissions == 1


@pytest.mark.parametrize(("snap", "is_whole"), [(54, True), (40, False)])
def test_a_short_snap_length(saved, run, snap, is_whole):
    path = saved(pcap(records_of(SAMPLES / "ethernet.pcap"), 1, snap=snap))
    _, out, err = run("report", path, "--brief")
    assert ("was refused" in out, "snap length" in err, "INCOMPLETE" in err) == (
        is_whole,
        *[not is_whole] * 2,
    )


@pytest.mark.parametrize("as_pcapng", [False, True])
def test_a_file_that_was_cut_off_or_damaged_says_so(saved, run, tmp_path, as_pcapng):
    run("report", SAMPLES / "sll2.pcap", "--pcapng", tmp_path / "ng")
    whole, chance = (tmp_path / "ng" if as_pcapng else SAMPLES / "sll2.pcap").read_bytes(), random.Random(1)
    assert "cut off" not in run("report", saved(whole))[2]
    for size in (9, len(whole) // 2 | 1, len(whole) - 1):
        code, _, err = run("report", saved(whole[:size]), "--expect", "none", "udp")
        assert code == 4 and "was cut off" in err
    codes = set()
    for _ in range(60):
        damaged = bytearray(whole)
        for _ in range(8):
            damaged[chance.randrange(4, len(whole))] = chance.randrange(256)
        code, _, err = run("report", saved(bytes(damaged)))
        assert code == 0 or (code == 2 and ("is damaged near byte" in err or "link type" in err)), err
        codes.add(code)
    assert codes == {0, 2}


def test_another_link_type_is_refused(saved, run):
    code, _, err = run("report", saved(pcap([(0, bytes(40))], 127)))
    assert code == 2 and "link type 127" in err and "Wireshark" in err


def test_the_codes_and_the_dns_question_are_read_and_no_more_is_kept(saved):
    alert, question = b"\x15\x03\x03\0\2\2\x30", DNSQR(qname="db.example")
    packets = [
        up("PA", 1, 1, b"\x14\x03\x03\0\1\1" + alert),
        up("PA", 20, 1, alert + b"more"),
        down("PA", 1, 1, b"HTTP/1.0 404\r\n"),
        down("PA", 15, 1, b"HTTP/1.1 500 in a body"),
        IP(src=CLIENT, dst=SERVER) / UDP(sport=68, dport=67) / BOOTP() / DHCP(options=["pad", (53, b"\3")]),
        IPv6(src="fd00::1", dst="fd00::2") / UDP(sport=53, dport=999) / DNS(qr=1, qd=question, an=DNSRR()),
        IP(src=SERVER, dst=CLIENT)
        / ICMP(type=3, code=3)
        / IP(src=CLIENT, dst=SERVER)
        / UDP(sport=1, dport=2)
        / b"text",
    ]
    found = pktrace.read(saved(list(enumerate(packets)))).packets
    codes = [("tls-alert", 48), None, ("http-status", 404), None, ("dhcp", 3), None, None]
    assert [each.code for each in found] == codes
    assert [len(each.headers.frame) - 14 for each in found] == [40, 40, 40, 40, 28, 48 + 12 + 14, 56]
    assert found[5].headers.dns[1:3] == ("db.example", "A")


def test_every_output_works_and_says_nothing_of_a_kernel(run, tmp_path):
    path = SAMPLES / "sll2.pcap"
    for options in ([], ["-v"], ["--stats"], ["--flat"], ["--html", tmp_path / "page"], ["tcp port 81"]):
        code, out, err = run("report", path, *options)
        assert code == 0 and "was refused" in out + err and "in a capture" in err, options
        assert not [
            word for word in ("None", "function", "check:", "namespace", "dropped") if word in out + err
        ], options
    header, *records, summary = map(json.loads, run("report", path, "--json")[1].splitlines())
    assert (header["backend"], list(summary["verdicts"]), summary["stop_reason"]) == (
        "capture",
        ["captured"],
        "end",
    )
    assert [(each["netns"], each["check"]) for each in records if each["type"] == "finding"] == [
        (None, None)
    ] * 2


def test_what_needs_a_kernel_is_undecided_or_refused(run):
    path = SAMPLES / "ethernet.pcap"
    for expectation in ("no-drops", "delivered", "any dropped", "not-through:ip_rcv", "netns:host"):
        assert run("report", path, "--expect", expectation)[0] == 4
    assert [run("report", path, each, "--expect", "no-findings")[0] for each in ("icmp", "tcp")] == [0, 1]
    assert run("report", path, "--drops")[0] == run("report", path, "--filter-netns", "host")[0] == 2


def test_diff(saved, run):
    good, bad = saved(EXCHANGE, "good"), saved([HANDSHAKE[0], (0.01, down("RA", 0, 1))], "bad")
    code, out, _ = run("diff", good, bad)
    assert code == 1 and "was refused" in out and "None" not in out
    assert run("diff", good, good)[0] == 0
    assert run("diff", good, SAMPLES.with_name("udp.pktrace"))[0] == 2


QUERY = IP(src=CLIENT, dst=SERVER) / UDP(sport=999) / DNS(qd=DNSQR(qname="db.example"))
HEALTHY = {
    "keepalives with a byte": [
        *EXCHANGE,
        *(
            each
            for at in (10, 20)
            for each in ((at, up("A", 100, 101, b"\0")), (at + 0.01, down("A", 101, 101)))
        ),
    ],
    "a FIN for a server that has gone": [
        *EXCHANGE,
        (1, down("FA", 101, 101)),
        *((at, up("FA", 101, 102)) for at in (1.01, 1.3, 1.9, 3.1)),
    ],
    "an idle connection is reset": [*EXCHANGE, (9, down("RA", 101, 101))],
    "a request is cancelled": [*REQUEST, (0.03, up("RA", 101, 1))],
    "one direction": [HANDSHAKE[0], *REQUEST[2:], (0.04, up("A", 101, 101))],
    "a segment that the capture missed": [
        *EXCHANGE[:5],
        (0.031, down("PA", 1601, 101, b"r")),
        (0.04, up("PA", 101, 1602, b"q" * 100)),
        (0.05, down("PA", 3000, 201, b"r")),
    ],
    "only queries": [(0, QUERY)],
}
FAULTY = {
    "reset/remote": [*REQUEST, (0.03, down("A", 1, 101)), (9, down("RA", 1, 101))],
    "stalled": [(at, up("PA", 1, 1, b"q" * 100)) for at in (0, 0.3, 0.9, 2.1, 4.5, 9.3)],
    "unanswered": [(0, QUERY), (5, QUERY)],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_healthy_traffic_does_is_no_finding(saved, name):
    trace = pktrace.read(saved([*HEALTHY[name], MUCH_LATER]))
    assert trace.findings == []
    assert trace.conversations[0].retransmissions == (3 if "FIN" in name else 0)


@pytest.mark.parametrize("cause", FAULTY)
def test_its_faulty_twin_is_one(saved, cause):
    assert causes(pktrace.read(saved([*FAULTY[cause], MUCH_LATER])).findings) == [cause]


def test_a_request_at_the_very_end_leaves_no_findings_undecided(saved, run):
    code, out, _ = run("report", saved(HANDSHAKE[:1]), "--expect", "no-findings")
    assert code == 4 and "Capture for longer" in out


# Where a case's capture gives other findings than its recording. The rest need the kernel's word.
OTHERWISE = {
    **dict.fromkeys(("cgnat-reply", "cgroup-egress", "connect-no-route", "forwarding-ignores-ra"), ()),
    **dict.fromkeys(("bridge-vlan", "proxy-arp-no-route"), ("icmp-error/host-unreachable",)),
    **dict.fromkeys(("overlay-wrong-interface", "own-source"), ("unanswered",)),
    "fixed-send-buffer": (),
    "nat-loopback": ("reset/remote", "unanswered"),
    "udp-reply-source": ("icmp-error/port-unreachable", "unanswered/reply-source"),
    # The frames of a recording lack the payload that a code was read from.
    **dict.fromkeys(("slow-last-tier", "slow-redis"), ("delay/application",)),
    "tls-version": (),
    "healthy-http": ("delay/application",),  # 1.2 s, and only the recording knows pktrace's own share
}


def test_captures_of_the_cases_give_the_findings_of_their_recordings(tmp_path):
    cases = {name: path for name, path in archives.unpack("cases", tmp_path).items() if "+one-host" in name}
    assert len(cases) > 50
    for name, path in cases.items():
        with open(tmp_path / "capture", "wb") as file:
            output = PcapngOutput(file)
            for event in read_events(str(path)):
                output.handle(event)
        expected = OTHERWISE.get(name.partition("+")[0], causes(replay(path).conclusion.findings))
        assert causes(replay(tmp_path / "capture").conclusion.findings) == list(expected), name


@pytest.mark.parametrize("is_live", [True, False])
def test_time_moves_on_in_a_quiet_pipe_only_if_the_capture_is_live(is_live):
    command = [sys.executable, "-m", "pktrace", "report", "-", "--json", "--brief"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pcap([(time.time() if is_live else LONG_AGO, up("S", 0, 0))]))
        process.stdin.flush()
        out, deadline = b"", time.monotonic() + (30 if is_live else 4)
        while b"finding-update" not in out and time.monotonic() < deadline:
            if select.select([process.stdout], [], [], 0.1)[0]:
                out += os.read(process.stdout.fileno(), 1 << 16)
        assert (b"got no answer" in out) == is_live
        assert (b'"type": "finding"' in process.communicate(timeout=30)[0]) == is_live


def beside(run, far):
    """near.pktrace.gz and far.pcap are of one run. The router dropped full-size segments to port 7001, the
    replies from port 7002, and all to port 7003. The client's offloaded packets to port 7000 arrived."""
    _, out, _ = run("report", SAMPLES / "near.pktrace.gz", "--with", far, "--json")
    *records, summary = map(json.loads, out.splitlines())
    found = {
        (each["cause"], each["subcause"], each["packets"]): each
        for each in records
        if each["type"] == "finding"
    }
    assert summary["packets"] == sum(each["type"] == "packet" for each in records)
    return found, " ".join(summary["remarks"])


@pytest.mark.parametrize("skew", [0, -3600, 86400])
def test_the_far_ends_capture_says_what_arrived_whatever_its_clock(saved, run, skew):
    records = [(when + skew, *rest) for when, *rest in records_of(SAMPLES / "far.pcap")]
    found, remarks = beside(run, saved(pcap(records, 1)))
    ports = {key[:2]: each["headline"].partition("10.0.2.2:")[2][:4] for key, each in found.items()}
    assert ports == {
        ("never-arrived", "outbound"): "7001",
        ("never-arrived", "inbound"): "7002",
        ("unanswered", None): "7003",
    }
    assert "17 packets arrived, and 5 did not" in remarks and "ports of 3 other packets" in remarks


def test_what_the_far_end_joined_or_only_failed_to_capture_is_not_lost(saved, run):
    records = records_of(SAMPLES / "far.pcap")
    first, second, _, fourth, *_ = (each for each in records if each[2] > 1500)
    size = first[2] + second[2] - 66
    joined = (first[0], first[1][:16] + (size - 14).to_bytes(2, "big") + first[1][18:], size)
    records = [joined if each is first else each for each in records if each not in (second, fourth)]
    assert "17 packets arrived, and 5 did not" in beside(run, saved(pcap(records, 1)))[1]


def test_a_capture_of_other_traffic_or_of_a_shorter_time_blames_nothing(saved, run):
    early = saved(pcap(records_of(SAMPLES / "far.pcap")[:8], 1))
    for far, words in (
        (SAMPLES / "loopback.pcap", "has no packet of the recording"),
        (early, "after its last"),
    ):
        found, remarks = beside(run, far)
        assert words in remarks and "never-arrived" not in {key[0] for key in found}


def test_a_host_that_cannot_trace_is_told_of_captures(capfd):
    assert complain(CannotTrace("No BTF.")) == 3
    assert "-U -w - | pktrace report -" in capfd.readouterr().err
