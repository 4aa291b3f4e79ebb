"""Links, notes, gaps and updates, from packets that scapy builds. The corpus has real ones."""

import random
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import ICMP, IP, TCP, UDP

from pktrace.diff.comparison import compare
from pktrace.diff.faults import fold
from pktrace.errors import UsageError
from pktrace.findings import declarations, rules
from pktrace.findings.engine import Engine
from pktrace.findings.ignore import parse_all
from pktrace.flows.state import Protocol
from pktrace.model import Call, Family, Flow, Link, Lost, Process, Tick, Verdict
from pktrace.stream.records import Order
from tests.unit import builders as b
from tests.unit.test_conclusions import BACK, REQUEST, SECOND, THERE, causes, down, sent, up

CURL, WGET = Process(1, "curl"), Process(2, "wget")
CLOSED_PORT = Verdict(
    "dropped", "server", cause="no-socket", subcause="no-listener", headline="for no socket"
)


def at(seconds, **counters):
    return Tick(b.START_NS + int(seconds * SECOND), **counters)


def run(*events, until=100, header=None, summary=None, **options):
    engine = Engine(**options)
    b.play(
        engine,
        [replace(b.header(), **{"filter": "", "filter_tree": None, **(header or {})}), *events, at(until)],
    )
    return engine.conclude(b.summary(**summary or {}))


def in_turn(layers, start=0.0, first=1, **fields):
    return [sent(n, each, start + (n - first) / 100, **fields) for n, each in enumerate(layers, first)]


def noted(conclusion):
    return [note.cause for note in conclusion.notes]


def test_a_harmless_duplicate_is_not_blamed_for_a_later_reset():
    duplicate = Verdict("dropped", "client", cause="tcp-duplicate", headline="as a duplicate")
    reply = down("PA", 1, 4) / "ok"
    early = [*in_turn([*REQUEST, reply, up("A", 4, 3)]), sent(9, reply, 0.2, duplicate)]

    conclusion = run(*early, sent(10, down("RA", 3, 4), 8))

    assert (causes(conclusion), noted(conclusion)) == (["reset"], ["tcp-duplicate"])
    assert not conclusion.findings[0].consequences


def test_retransmissions_go_to_the_drop_and_not_to_a_reset_half_a_minute_later():
    data = up("PA", 4, 1) / "more"
    events = [
        *in_turn(REQUEST),
        sent(6, data, 1, b.FIREWALLED),
        sent(7, data, 1.2),
        sent(8, down("A", 1, 8), 1.3),
    ]

    reset, drop = run(*events, sent(9, down("RA", 1, 8), 31)).findings

    assert (reset.cause, reset.consequences) == ("reset", "")
    assert (drop.cause, drop.consequences) == ("firewall-rule", "As a result 1 packet had to be sent again.")
    assert (drop.time_ns - b.START_NS, reset.time_ns - b.START_NS) == (SECOND, 31 * SECOND)


def test_packets_that_were_dropped_and_that_still_wait_are_one_finding():
    dropped = Verdict("dropped", "router", cause="neighbour-failed", headline="for no answer", dev="right")
    waiting = Verdict("pending", "router", cause="awaiting-neighbour", headline="waiting", dev="right")
    datagrams = [THERE / UDP(sport=port, dport=514) for port in (1, 2)]

    [finding] = run(sent(1, datagrams[0], 0, dropped), sent(2, datagrams[1], 3, waiting), until=4).findings

    assert (finding.cause, finding.packets) == ("neighbour-failed", 2)
    elsewhere = sent(2, datagrams[1], 3, waiting._replace(dev="left"))
    assert len(run(sent(1, datagrams[0], 0, dropped), elsewhere, until=4).findings) == 2


def test_a_gap_hides_only_the_silence_of_its_own_time():
    def syns(seconds, port):
        return [sent(port + n, up("S", 1, sport=port), seconds + n) for n in (0, 1)]

    missed = {"missed": 5, "overflowed": 5}
    events = [*syns(0, 100), at(0.5), at(1, **missed), at(2, **missed), at(3599, **missed), *syns(3600, 200)]

    conclusion = run(*events, until=3605, summary={"lost": Lost(packets=5)})

    assert [(each.cause, each.examples) for each in conclusion.findings] == [("unanswered", (200,))]
    assert "gap" in conclusion.caveats[0]


def test_a_dead_host_and_a_lossy_one_are_two_findings():
    dead, lossy = (IP(src=THERE.src, dst=each) for each in ("10.0.2.9", BACK.src))
    pings = [host / ICMP(id=7, seq=seq) for host in (dead, lossy) for seq in range(3)]

    reply = sent(9, BACK / ICMP(type=0, id=7, seq=1), 0.1, b.DELIVERED._replace(netns="client"))

    found = run(*in_turn(pings), reply).findings

    assert [(each.headline, each.packets) for each in found] == [
        ("Pings to 10.0.2.9 got no answer", 3),
        ("Some pings to 10.0.2.2 got no answer", 2),
    ]


def failed_call(process, seconds=0.0, address="fd00::2"):
    verdict = Verdict("failed", "client", cause="no-route", headline="for lack of a route")
    headers = b.headers(Flow("tcp", "::", 0, address, 80))
    return Call(
        "node1", b.START_NS + int(seconds * SECOND), "connect", "ENETUNREACH", process, headers, verdict
    )


def test_the_failed_calls_of_two_programs_are_each_their_own():
    found = run(failed_call(CURL), failed_call(WGET), failed_call(WGET)).findings

    assert [(each.headline.split()[2], each.calls) for each in found] == [("wget", 2), ("curl", 1)]


def test_a_call_that_falls_back_to_the_other_ip_version_is_a_note():
    connection = in_turn(REQUEST[:3], 0.1, sender=CURL)

    assert noted(run(failed_call(CURL), *connection)) == ["no-route"]
    assert causes(run(failed_call(WGET), *connection)) == ["no-route"]


def refusal(number, seconds, process=CURL):
    port = 100 + number
    reset = BACK / TCP(sport=80, dport=port, flags="RA", ack=2)
    return [
        sent(10 * number, up("S", 1, sport=port), seconds, CLOSED_PORT, sender=process),
        sent(10 * number + 1, reset, seconds, links=(Link("answers", 10 * number),)),
    ]


def success(seconds, process=CURL):
    return [sent(1, REQUEST[0], seconds, sender=process), *in_turn(REQUEST[1:3], seconds + 0.01, 2)]


@pytest.mark.parametrize(
    ("events", "is_a_note"),
    [
        ([*refusal(1, 0), *refusal(2, 1), *success(2)], True),
        ([*refusal(1, 0), *success(29)], True),
        ([*refusal(1, 0), *success(31)], False),
        ([*refusal(1, 0), *success(2, WGET)], False),
        ([*success(0), *refusal(1, 1)], False),
        (refusal(1, 0), False),
    ],
)
def test_waiting_for_a_port_is_a_note_unless_it_was_open_before_or_somebody_gave_up(events, is_a_note):
    conclusion = run(*events)

    assert (causes(conclusion), noted(conclusion)) == (
        ([], ["no-socket"]) if is_a_note else (["no-socket"], [])
    )


@pytest.mark.parametrize(("seconds", "is_a_difference"), [(2, False), (31, True)])
def test_what_is_only_a_note_is_no_difference_between_two_traces(seconds, is_a_difference):
    good, bad = b.trace(*success(2)), b.trace(*refusal(1, 0), *success(seconds))

    assert bool(fold(compare(good, bad)).faults) == is_a_difference


def test_thousands_of_tries_are_still_one_note():
    tries = [packet for number in range(1, 3000) for packet in refusal(number, number / 1000)]

    conclusion = run(*tries, *success(4))

    assert (causes(conclusion), [note.packets for note in conclusion.notes]) == ([], [2999])


def lookups(*names, process=CURL, gap=0.01):
    """Those that start with a dash do not exist."""
    events = []
    for n, name in enumerate(names):
        question = {"id": n, "qd": DNSQR(qname=name.lstrip("-"))}
        answer = DNS(qr=1, rcode=3 * name.startswith("-"), **question)
        events.append(
            sent(2 * n + 1, THERE / UDP(sport=9, dport=53) / DNS(**question), n * gap, sender=process)
        )
        events.append(sent(2 * n + 2, BACK / UDP(sport=53, dport=9) / answer, n * gap + 0.001))
    return events


@pytest.mark.parametrize(
    ("names", "gap", "is_a_finding"),
    [
        (["-api.bad.example", "api.good.example"], 0.01, True),
        (["api.good.example", "-api.bad.example"], 0.01, True),
        (["-db.shop.svc.cluster.local", "db.svc.cluster.local"], 0.01, False),
        (["-example.com.shop.svc.cluster.local", "-example.com.cluster.local", "example.com"], 0.01, False),
        (["-db.prod", "db.prod.corp.example"], 0.01, False),
        (["-db.corp.example", "db"], 10, True),
    ],
)
def test_nxdomain_is_harmless_only_on_the_way_through_the_search_domains(names, gap, is_a_finding):
    assert causes(run(*lookups(*names, gap=gap))) == ["dns-error"] * is_a_finding


def test_a_detector_asks_the_host_once_and_a_replay_without_the_answer_says_so():
    events, orders = lookups("-wiki.lab.one", "wiki.office.two"), []
    order = Order("client", "search_domains", [CURL.pid])

    [finding] = run(*events, at(0.1), at(0.3), ask=lambda *each: orders.append(each)).findings

    assert orders == [(0, order)] and "which the trace does not have" in finding.explanation
    for domains, expected in ((["lab.one", "office.two"], []), (["lab.one"], ["dns-error"])):
        conclusion = run(*events, header={"answers": {order.key: {"domains": domains}}})
        assert causes(conclusion) == expected
        assert not any("does not have" in each.explanation for each in conclusion.findings)


def transfer(verdict, path, stall=0.0):
    """A hundred segments at 100 a second, of which the qdisc drops one."""
    events = in_turn(REQUEST[:3])
    for n in range(100):
        seconds, segment = 0.1 + n / 100 + stall * (n >= 50), up("A", 1 + 1400 * n, 1) / bytes(1400)
        if n == 50:
            [packet] = sent(500, segment, 0.595, verdict).packets
            events.append(Family([replace(packet, legs=b.legs(f"router right: __dev_queue_xmit {path}"))]))
        events += [
            sent(10 + 2 * n, segment, seconds),
            sent(11 + 2 * n, down("A", 1, 1401 + 1400 * n), seconds + 0.002),
        ]
    return [*events, sent(400, down("PA", 1, 140_001) / "ok", 1.2 + stall)]


def test_a_shaper_is_a_note_with_its_rate_unless_the_transfer_stalls_or_others_suffer():
    full = Verdict("dropped", "router", cause="qdisc", subcause="limit", headline="by a qdisc", dev="right")

    [note] = run(*transfer(full, "tbf_enqueue")).notes

    assert note.headline.endswith("held the transfer with 10.0.2.2:80 to 1.1 Mbit/s")
    assert causes(run(*transfer(full, "tbf_enqueue", stall=2))) == ["qdisc"]
    assert causes(run(*transfer(full, "netem_enqueue"))) == ["qdisc"]
    assert causes(
        run(*transfer(full, "tbf_enqueue"), sent(900, THERE / UDP(sport=9, dport=514), 1, full))
    ) == ["qdisc"]


@pytest.mark.parametrize("seed", range(20))
def test_retransmissions_are_counted_behind_the_loss_and_reordering_is_none(seed):
    draw, wire, lost, ip_ids = random.Random(seed), [], [], iter(range(1, 999))

    def segment(number):
        return (
            IP(src=BACK.src, dst=BACK.dst, id=next(ip_ids)) / down("A", 1 + 100 * number, 1)[TCP] / bytes(100)
        )

    for number in range(60):
        made = segment(number)
        if 0 < number < 55 and draw.random() < 0.2:
            lost.append(number)
        else:
            wire.append(made)
        wire += [segment(number - 3)] if number - 3 in lost else []
    for n in draw.sample(range(len(wire) - 1), 5):
        if wire[n].seq + 100 == wire[n + 1].seq and wire[n].id + 1 == wire[n + 1].id:
            wire[n : n + 2] = wire[n + 1], wire[n]
    families = in_turn(wire)
    families.sort(key=lambda family: family.packets[0].id + 6 * draw.random())  # as they end

    [conversation] = run(*families).conversations

    assert (conversation.retransmissions, sum(conversation.bytes)) == (len(lost), 6000)


def test_what_is_ignored_is_a_note_with_all_that_followed_from_it():
    drops = [
        sent(n, THERE / UDP(sport=9, dport=port), 0, b.FIREWALLED) for n, port in enumerate((514, 8125), 1)
    ]

    conclusion = run(*drops, ignore=parse_all(["firewall-rule:udp port 8125", "delay"]))

    [finding], [note] = conclusion.findings, conclusion.notes
    assert "10.0.2.2:514 was" in finding.headline and note.headline.startswith(
        "Ignored: UDP traffic to 10.0.2.2:8125"
    )
    assert not run(*drops, ignore=parse_all("firewall-rule")).findings
    assert [each.troubled for each in conclusion.conversations] == [True, False]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("firewal-rule", "firewall-rule"),
        ("delay/qdsc", "delay/qdisc"),
        ("", "no cause"),
        ("delay:", "no filter"),
    ],
)
def test_an_unknown_cause_is_not_ignored_silently(text, said):
    with pytest.raises(UsageError, match=said):
        parse_all([text])


def test_a_finding_is_sent_when_it_is_settled_and_keeps_its_id():
    updates = []
    engine = Engine(on_update=updates.append)
    scan = [sent(n, up("S", 1, sport=n), 10, b.FIREWALLED) for n in (1, 2)]
    b.play(engine, [b.header(), at(0), *refusal(1, 0), at(2), at(9), *scan, at(12)])
    assert [(each.finding.id, each.finding.cause) for each in updates] == [(1, "firewall-rule")]

    b.play(engine, map(at, range(13, 40)))
    assert [each.finding.cause for each in updates] == ["firewall-rule", "no-socket"]

    conclusion = engine.conclude(b.summary())
    assert [(each.id, each.packets) for each in conclusion.findings] == [(1, 2), (2, 1)] and len(updates) == 2


def test_a_finding_that_turns_out_to_follow_from_another_is_superseded():
    updates = []
    syns = [sent(n, up("S", 1), n) for n in (1, 2)]

    [finding] = run(
        *syns, at(4), at(5), sent(3, down("SA", 0, 2), 2.5, b.FIREWALLED), on_update=updates.append
    ).findings

    assert [(each.finding.cause, each.superseded_by) for each in updates] == [
        ("unanswered", None),
        ("firewall-rule", None),
        ("unanswered", finding.id),
    ]


@pytest.mark.parametrize(("seconds", "is_announced"), [(1.5, False), (2.5, True)])
def test_a_packet_that_waits_only_a_moment_is_not_announced_as_stuck(seconds, is_announced):
    waiting = Verdict("pending", "router", cause="awaiting-neighbour", headline="waiting", dev="right")
    datagram, updates = THERE / UDP(sport=1, dport=514), []
    stuck = replace(sent(1, datagram, 0, waiting), waiting=True)

    run(at(0), stuck, at(seconds), sent(1, datagram, 0), on_update=updates.append)

    assert bool(updates) == is_announced


def test_the_manuals_recipe_makes_a_finding(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/development.md").read_text()
    recipe = textwrap.dedent(re.search(r"\n( +LOW_TTL = .*?)\n\n   \w", manual, re.DOTALL)[1])
    monkeypatch.setattr(declarations, "SYMPTOMS", [])
    for protocol, detectors in rules.FLOW_DETECTORS.items():
        monkeypatch.setitem(rules.FLOW_DETECTORS, protocol, list(detectors))
    names = {"Symptom": declarations.Symptom, "detects": rules.detects, "Protocol": Protocol}
    exec(f"from __future__ import annotations\n{recipe}", names)

    [finding] = run(sent(1, IP(src=THERE.src, dst=THERE.dst, ttl=1) / UDP(sport=9, dport=514))).findings

    assert (finding.cause, finding.headline) == (
        "low-ttl",
        "UDP traffic to 10.0.2.2:514 left client with a TTL of 1",
    )
