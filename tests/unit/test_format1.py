"""A recording of format 1 is converted as it is read, and then judged like any other."""

import socket
from pathlib import Path

import pytest

from pktrace import abi, typed
from pktrace.errors import CannotTrace
from pktrace.filter.parse import parse
from pktrace.filter.syntax import pcap_syntax
from pktrace.model import Family
from pktrace.session.events import read_events
from pktrace.session.format1 import WHY_ABSENT, Converter
from pktrace.stream.records import Kind, Names, Record, Start, Traced
from pktrace.subsystems.framework.rules import needed_functions
from tests.unit import streams as s

SAMPLES = Path(__file__).with_name("samples")
HOPS = {"udp": [100, 46], "v1": [108, 100, 101, 98, 101, 97, 100, 92, 47, 101, 87, 86, 78, 102]}
PLACE = s.note(abi.NOTE_PLACE, 0, abi.PLACE_NOTE, netns=7, netns_cookie=2, dev=b"eth0")


@pytest.mark.parametrize(("name", "rule"), [("udp", "udp dport 80 drop"), ("v1", "tcp dport 81 drop")])
def test_a_sample_opens_whole(name, rule):
    header, *events, summary = read_events(str(SAMPLES / f"{name}.pktrace"))
    packets = [p for each in events if isinstance(each, Family) and not each.waiting for p in each.packets]

    assert [len(packet.hops) for packet in packets] == HOPS[name] and summary.complete
    (verdict,) = (packet.verdict for packet in packets if packet.verdict.rule)
    assert (verdict.rule.text, verdict.check) == (rule, "nft --handle list table inet fw")
    assert "unknown" not in {packet.verdict.kind for packet in packets}
    assert header.filter_tree is not None


def verdict_of(path, notes=b"", reason=None, flags=0, namespaces=None):
    functions = path.split()
    attached = [*functions, *sorted(needed_functions() - set(functions))]
    names = {"functions": dict(enumerate(map(Traced, attached)))}
    if reason:
        names |= {"reasons": {2: reason}, "symbols": {4096: f"{functions[0]}+0x1f/0x90"}}
        notes += s.note(abi.NOTE_DROP, len(functions), abi.DROP_NOTE, reason=2, location=4096)
    ending = abi.END_DROPPED if reason else abi.END_CONSUMED
    records = [
        s.start(names, has_evidence=False),
        Record.of(Kind.NAMES, Names(namespaces=namespaces)),
        s.batch(s.event(1, range(len(functions)), ending=ending, notes=PLACE + notes, flags=flags)),
        s.end(),
    ]
    converter = Converter()
    (packet,), _ = s.analyse(*(each for record in records for each in converter.convert(record)))
    return packet.verdict


@pytest.mark.parametrize("namespaces", [None, {2: "router"}])
@pytest.mark.parametrize(
    ("function", "family", "tool"), [("ipt_do_table", 2, "iptables"), ("ip6t_do_table", 10, "ip6tables")]
)
def test_the_note_of_a_legacy_table_becomes_evidence(function, family, tool, namespaces):
    note = s.note(abi.NOTE_XTABLES, 2, abi.XTABLES_NOTE, family=family, hook=2, table=b"security")
    verdict = verdict_of(f"nf_hook_slow {function}", note, "NETFILTER_DROP", namespaces=namespaces)

    assert (verdict.cause, verdict.rule.table, verdict.rule.hook) == (
        "firewall-legacy",
        "security",
        "forward",
    )
    assert verdict.check == f"{tool}-legacy -t security -L -nv"
    assert {fact.function for fact in verdict.evidence} == {function}


def test_missing_evidence_is_laid_to_the_format_and_not_to_the_kernel():
    verdict = verdict_of("br_forward", reason="NOT_SPECIFIED")
    assert f"without br_forward: {WHY_ABSENT}." in verdict.explanation and "br_forward" in verdict.untraced


def test_a_packet_that_lost_events_is_not_said_to_be_consumed():
    assert verdict_of("ip_rcv").kind == "consumed"
    assert verdict_of("ip_rcv", flags=abi.PACKET_INCOMPLETE).cause == "not-traced"


def tree_of(text, **options):
    (record,) = Converter(**options).convert(s.start(filter=text, has_evidence=False))
    tree = typed.loads(Start, record.payload).filter_tree
    return tree and typed.load(type(parse("tcp")), tree)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("tcp port 80", {}),
        ("dst net 10.0.0.0/8 or (host fd00::1 and udp portrange 1-9)", {}),
        ("tcp[tcpflags] & tcp-syn != 0", {"ifname": "eth0", "netns": "router"}),
        ("", {"mark": "7"}),
    ],
)
def test_a_filter_gets_its_tree(text, options):
    recorded = ", ".join(filter(None, [text, *map(" ".join, options.items())]))
    assert tree_of(recorded) == parse(text, **options)


@pytest.mark.parametrize(
    "text", ["host localhost", 'IP(dst="localhost")', "port domain", "tcp, where-c skb->len > 9", "tcp port"]
)
def test_a_filter_that_may_mean_something_else_here_stays_text(text, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("a name was looked up"))
    assert tree_of(text) is None


def test_a_filter_stays_text_without_libpcap_and_for_a_probe(monkeypatch):
    def fail(_text):
        raise CannotTrace("libpcap is not installed")

    assert tree_of("udp", is_of_a_probe=True) is None
    monkeypatch.setattr(pcap_syntax, "compile_in_pieces", fail)
    assert tree_of("udp") is None


def test_the_records_of_today_pass_unchanged():
    converter = Converter()
    for record in (s.start(filter=""), s.batch(s.event(1, notes=PLACE)), s.end()):
        assert converter.convert(record) == [record]
