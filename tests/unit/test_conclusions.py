"""Conversations and findings, from packets that scapy builds. tests/kernel/test_findings.py has real ones."""

import random
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from pktrace import typed
from pktrace.filter.parse import parse
from pktrace.findings import engine as engine_module
from pktrace.findings.detectors import WITHOUT_A_DROP
from pktrace.findings.engine import Engine
from pktrace.flows.table import CROWD
from pktrace.model import Family, Link, Lost, Tick, Verdict
from pktrace.output.text.conversations import conversations_text
from pktrace.output.text.findings import findings_text
from pktrace.packets.headers import decode
from pktrace.session.events import read_events
from tests.unit import builders as b

SECOND = 1_000_000_000
LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
THERE, BACK = IP(src="10.0.1.2", dst="10.0.2.2"), IP(src="10.0.2.2", dst="10.0.1.2")
OUT = b.legs("client eth0: __ip_local_out ip_output net_dev_start_xmit")
IN = b.legs("client eth0: netif_receive_skb ip_rcv tcp_v4_do_rcv")


def sent(number, layers, seconds=0.0, verdict=None, **fields):
    frame, is_out = bytes(LINK / layers), layers.src == THERE.src
    return b.family(
        number,
        OUT if is_out else IN,
        verdict or (b.SENT if is_out else b.DELIVERED),
        headers=decode(frame, len(frame), True),
        time_ns=b.START_NS + int(seconds * SECOND),
        **fields,
    )


def up(flags, seq, ack=0, sport=40000):
    return THERE / TCP(sport=sport, dport=80, flags=flags, seq=seq, ack=ack)


def down(flags, seq, ack):
    return BACK / TCP(sport=80, dport=40000, flags=flags, seq=seq, ack=ack)


def conclude(events, text="", *, seconds=5, tick=None, header=None, **summary):
    tree = typed.plain(parse(text), tagged=True) if text else None
    engine = Engine()
    end = Tick(b.START_NS + int(seconds * SECOND), **(tick or {}))
    b.play(
        engine,
        [replace(b.header(), **{"filter": text, "filter_tree": tree, **(header or {})}), *events, end],
    )
    return engine.conclude(b.summary(**summary))


def causes(conclusion):
    return [finding.cause for finding in conclusion.findings]


SYNS = [sent(1, up("S", 1)), sent(2, up("S", 1), 1)]
PING = [sent(1, THERE / ICMP(id=7, seq=1))]
REQUEST = [up("S", 0), down("SA", 0, 1), up("A", 1, 1), up("PA", 1, 1) / "GET", down("A", 1, 4)]
RESPONSE = [down("PA", 1, 4) / "ok", down("FA", 3, 4), up("FA", 4, 4), down("A", 4, 5)]


@pytest.mark.parametrize("seed", range(30))
def test_a_healthy_connection_completes_in_whatever_order_its_packets_end(seed):
    families = [sent(n, layers, n / 100) for n, layers in enumerate(REQUEST + RESPONSE, 1)]
    random.Random(seed).shuffle(families)

    conclusion = conclude(families)

    [conversation] = conclusion.conversations
    assert (conversation.outcome, conversation.flow.dport, conversation.packets) == ("completed", 80, 9)
    assert [step.id for step in conversation.steps] == list(range(1, 10))
    assert not conclusion.findings


@pytest.mark.parametrize(
    "text", ["", "tcp port 80", "host 10.0.2.2", "tcp[tcpflags] & (tcp-syn|tcp-rst) != 0", "TCP()"]
)
def test_silence_is_a_finding_where_the_filter_shows_replies(text):
    conclusion = conclude(SYNS, text)

    assert causes(conclusion) == ["unanswered"]
    assert (conclusion.conversations[0].outcome, conclusion.conversations[0].retransmissions) == (
        "never-connected",
        1,
    )


@pytest.mark.parametrize(
    ("events", "text"),
    [
        (SYNS, "dst port 80"),
        (SYNS, "src host 10.0.1.2"),
        (SYNS, "tcp[tcpflags] == tcp-syn"),
        (SYNS, "less 100"),
        (SYNS, "TCP(dport=80)"),
        (PING, "icmp[icmptype] == icmp-echo"),
    ],
)
def test_silence_is_no_finding_under_a_filter_that_may_hide_the_reply(events, text):
    conclusion = conclude(events, text)

    assert (causes(conclusion), conclusion.conversations[0].outcome) == ([], "open")
    assert "filter" in conclusion.caveats[0]


@pytest.mark.parametrize(
    "blindness",
    [
        {"unsampled": 1},
        {"lost": Lost(packets=1)},
        {"lost": Lost(events=1), "tick": {"missed": 1}},
        {"stop_reason": "count"},
        {"header": {"drops_only": True}},
        {"header": {"filter": "dst port 80"}},  # as format 1 has it
    ],
)
def test_silence_is_no_finding_in_a_trace_that_may_lack_the_reply(blindness):
    conclusion = conclude(SYNS, **blindness)

    assert not conclusion.findings and len(conclusion.caveats) == 1


def test_silence_needs_time_and_a_protocol_that_replies():
    assert causes(conclude(PING)) == ["unanswered"]
    assert not causes(conclude(PING, seconds=0.5))
    assert not causes(conclude([sent(1, THERE / UDP(sport=9, dport=514))]))
    assert not causes(conclude([sent(1, IP(src=THERE.src, dst="224.0.0.1") / ICMP())]))


def test_time_that_pktrace_took_is_no_finding():
    families = [
        sent(n, layers, n / 100 + 2 * (n > len(REQUEST))) for n, layers in enumerate(REQUEST + RESPONSE, 1)
    ]

    assert causes(conclude(families)) == ["delay"]
    assert not causes(conclude(families, tick={"busy_ns": 2 * SECOND}))


def test_a_handshake_that_pktrace_slowed_does_not_hide_a_slow_reply():
    families = [
        sent(n, layers, n / 8 + 4 * (n > len(REQUEST))) for n, layers in enumerate(REQUEST + RESPONSE, 1)
    ]

    for busy_ns in (2 * SECOND, 9 * SECOND):  # however busy it is, it does not get all of a CPU
        assert causes(conclude(families, tick={"busy_ns": busy_ns})) == ["delay"]


def test_a_loss_that_a_connection_got_over_is_not_blamed_for_its_later_reset():
    lost = sent(1, up("S", 0), verdict=b.FIREWALLED)
    rest = [sent(n, layers, 1 + n / 100) for n, layers in enumerate([*REQUEST, down("R", 1, 4)], 2)]

    conclusion = conclude([lost, *rest])

    assert causes(conclusion) == ["reset", "firewall-rule"]
    assert "As a result the connection was reset" not in conclusion.findings[1].explanation


def test_one_rule_is_one_finding_and_outranks_what_is_only_slow():
    scan = [sent(n, up("S", 1, sport=n), verdict=b.FIREWALLED) for n in range(100, 400)]
    slow = [
        sent(n, layers, n / 100 + 2 * (n > len(REQUEST))) for n, layers in enumerate(REQUEST + RESPONSE, 1)
    ]

    conclusion = conclude(slow + scan)

    assert [(each.cause, each.packets) for each in conclusion.findings] == [
        ("firewall-rule", 300),
        ("delay", 1),
    ]
    assert "300 connections were never made" in conclusion.findings[0].explanation
    assert conversations_text(conclusion).endswith("And 291 more conversations. --json has them all.\n")


def test_an_error_that_ends_before_its_cause_joins_that_conversation():
    datagram = THERE / UDP(sport=9, dport=514)
    error = sent(2, BACK / ICMP(type=3, code=3) / datagram, 0.01, links=(Link("answers", 1),))

    conclusion = conclude([error, sent(1, datagram, verdict=b.FIREWALLED)])

    assert ([each.outcome for each in conclusion.conversations], causes(conclusion)) == (
        ["refused"],
        ["firewall-rule"],
    )


def test_a_port_that_is_used_again_begins_a_new_conversation():
    families = [sent(n, layers, n / 100) for n, layers in enumerate([*REQUEST, *RESPONSE, up("S", 9999)], 1)]

    assert [each.outcome for each in conclude(families, seconds=0.2).conversations] == ["completed", "open"]


def test_memory_is_bounded_and_it_says_what_it_forgot(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_OPEN", 1024)
    [packet] = sent(1, up("S", 1), verdict=b.FIREWALLED).packets
    engine, sizes = Engine(), []
    engine.handle(b.header())
    tracemalloc.start()
    for number in range(12_000):
        headers = packet.headers._replace(flow=packet.flow._replace(sport=number))
        engine.handle(Family([replace(packet, id=number, headers=headers, last_headers=headers)]))
        if number in (3_999, 11_999):
            sizes.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()

    conclusion = engine.conclude(b.summary())

    assert sizes[1] < 1.1 * sizes[0]
    assert (conclusion.conversation_count, conclusion.findings[0].packets) == (12_000, 12_000)
    assert "forgotten" in conclusion.caveats[0]


def test_in_a_crowd_a_new_exchange_keeps_few_steps_and_counts_every_packet():
    closed = []
    engine = Engine(on_conversation=closed.append)
    engine.handle(b.header())
    [packet] = sent(1, THERE / UDP(sport=1, dport=9000)).packets
    for port in range(CROWD + 1):
        headers = packet.headers._replace(flow=packet.flow._replace(sport=10_000 + port))
        for number in range(30):
            engine.handle(Family([replace(packet, id=number, headers=headers, last_headers=headers)]))
    engine.conclude(b.summary())
    assert [(each.packets, len(each.steps)) for each in closed[-2:]] == [(30, 24), (30, 4)]


def test_a_recording_of_format_1_has_findings():
    *events, summary = read_events(str(Path(__file__).with_name("samples") / "v1.pktrace"))
    drops = [
        p for each in events if isinstance(each, Family) for p in each.packets if p.verdict.kind == "dropped"
    ]

    conclusion = b.play(Engine(), events).conclude(summary)

    assert conclusion.conversations
    assert (
        {each.verdict.cause for each in drops if not each.verdict.routine} <= set(causes(conclusion)) != set()
    )


def test_text_from_the_host_stays_text():
    conclusion = conclude(
        [b.hostile_family(), sent(2, up("S", 1), verdict=b.hostile_family().packets[0].verdict)]
    )

    text = conversations_text(conclusion, name_hosts=True) + findings_text(conclusion, name_hosts=True)

    assert conclusion.findings and not b.controls(text)


def test_the_manual_has_every_cause_without_a_drop():
    manual = (Path(__file__).parents[2] / "docs/causes.md").read_text()

    assert [cause for cause in WITHOUT_A_DROP if f"| `{cause}` |" not in manual] == []


def test_an_idle_exchange_is_closed_during_the_trace_and_an_open_connection_is_not():
    closed = []
    events = [b.header(), sent(1, THERE / UDP(sport=9, dport=514)), sent(2, up("A", 1, 1))]
    engine = b.play(Engine(on_conversation=closed.append), [*events, Tick(b.START_NS + 50 * SECOND)])
    assert not closed

    engine.handle(Tick(b.START_NS + 70 * SECOND))

    assert [each.flow.proto for each in closed] == ["udp"]


@pytest.mark.parametrize("seq", [0, 1000])
@pytest.mark.parametrize("size", [3, 1400])
def test_a_segment_that_is_sent_in_vain_was_never_acknowledged_whatever_its_number(seq, size):
    handshake = [up("S", (seq - 1) % (1 << 32)), down("SA", 0, seq), up("A", seq, 1)]
    data = up("PA", seq, 1) / ("x" * size)
    families = [sent(n, layers, n / 100) for n, layers in enumerate([*handshake, data], 1)]
    families += [sent(n, data, n / 5, links=(Link("retransmits", 4),)) for n in (5, 6)]
    [finding] = conclude(families).findings
    assert "never acknowledged" in finding.explanation and "never came" not in finding.explanation


@pytest.mark.parametrize("copies", [1, 2])
def test_a_small_segment_that_is_repeated_behind_a_hole_does_not_hide_the_hole(copies):
    families = [sent(1, up("S", 0), 0.01), sent(2, down("SA", 0, 1), 0.02), sent(3, up("A", 1, 1), 0.03)]
    for n in range(1, copies + 1):
        families += [
            sent(2 + 2 * n, down("PA", 2897, 1) / bytes(104), n / 5),
            sent(3 + 2 * n, up("A", 1, 1), n / 5 + 0.01),
        ]
    [finding] = conclude(families).findings
    assert finding.cause == "full-size-stall" and "never came" in finding.explanation


@pytest.mark.parametrize(
    ("verdict", "step_ns", "is_blamed"),
    [
        (b.DELIVERED._replace(unread=True), 500, True),
        (b.DELIVERED, SECOND, True),  # read, but only after the window had been 0 for long
        (b.DELIVERED, 500, False),  # read at once, as under memory pressure
    ],
)
def test_a_closed_window_is_blamed_on_the_process_only_if_data_lay_unread(verdict, step_ns, is_blamed):
    closed = THERE / TCP(sport=40000, dport=80, flags="A", seq=1, ack=5, window=0)
    handshake = [sent(number, layers, number / 1000) for number, layers in enumerate(REQUEST[:3], 1)]
    data = sent(4, down("PA", 1, 1) / "data", 0.1, verdict, step_ns=step_ns)

    findings = conclude([*handshake, data, sent(5, closed, 0.2), sent(6, closed, 3)]).findings

    [found] = [finding for finding in findings if finding.cause == "zero-window"]
    assert ("did not read" in found.headline, "short of memory" in found.explanation) == (
        is_blamed,
        not is_blamed,
    )


DUPLICATE = Verdict("dropped", "client", cause="tcp-duplicate", headline="as a duplicate", routine=True)


def with_duplicates(count, *before, data=b"xx", verdict=DUPLICATE):
    segment = down("A", 501, 101) / data
    opening = [up("S", 100), down("SA", 500, 101), up("A", 101, 501), segment, up("A", 101, 501 + len(data))]
    again = [sent(20 + each, segment, 0.1, verdict) for each in range(count)]
    return conclude([*(sent(number, each) for number, each in enumerate(opening, 1)), *before, *again])


def test_routine_duplicates_are_a_finding_only_if_they_are_frequent():
    rare = with_duplicates(2)
    assert not rare.findings and [note.cause for note in rare.notes] == ["tcp-duplicate"]
    assert [(each.cause, each.packets) for each in with_duplicates(3).findings] == [("tcp-duplicate", 3)]
    assert not with_duplicates(3, data=b"x").findings, "other systems' keepalives"
    assert not with_duplicates(3, verdict=DUPLICATE._replace(subcause="after-injected")).findings


def test_routine_duplicates_are_told_with_the_loss_that_led_to_them():
    [finding] = with_duplicates(3, sent(10, up("A", 101, 503), 0.01, b.FIREWALLED)).findings
    assert (
        finding.cause == "firewall-rule"
        and finding.consequences == "As a result 3 packets had to be sent again."
    )


@pytest.mark.parametrize(("seconds", "causes"), [(0.5, []), (2, ["reset"])])
def test_a_reset_from_before_the_handshake_is_an_earlier_connections(seconds, causes):
    opening = [up("S", 100), down("SA", 500, 101), up("A", 101, 501) / "x", down("A", 501, 102) / "y"]
    events = [sent(number, each, 1 + number / 1000) for number, each in enumerate(opening, 2)]

    findings = conclude([*events, sent(1, down("R", 501, 0), seconds)]).findings

    assert [each.cause for each in findings] == causes
