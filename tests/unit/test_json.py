"""JSON lines, read back with the standard parser."""

import io
import json
from dataclasses import replace

from pktrace.model import Change, Family, Link, Lost, Notice, Program
from pktrace.output.formats.json_lines import JsonOutput
from tests.unit import builders as b


def written(events, **options):
    stream = io.StringIO()
    b.play(JsonOutput(stream, **options), events)
    return stream.getvalue()


def records(events, **options):
    return [json.loads(line) for line in written(events, **options).splitlines()]


def picked(record, expected):
    return {name: record[name] for name in expected}


def test_the_documented_fields():
    header, packet, summary = records(b.trace(b.dropped(3), stop_reason="command", command_exit=0))

    for record, expected in [
        (
            header,
            {"type": "header", "schema": 1, "host": "node1", "kernel": "7.3.4", "filter": "tcp port 80"},
        ),
        (packet, {"type": "packet", "id": 3, "host": "node1", "time": "2026-12-25T14:02:07.113204118Z"}),
        (packet, {"matched": True, "complete": True, "parent": None, "relation": None, "links": []}),
        (packet["flow"], {"proto": "tcp", "src": "10.0.1.2", "sport": 40312, "dst": "10.0.2.2", "dport": 80}),
        (packet["hops"][0], {"offset_ns": 0, "function": "__ip_local_out", "netns": "client", "dev": None}),
        (packet["hops"][0], {"netns_inode": 4026532201, "cpu": 0, "len": 60, "mark": 0}),
        (packet["verdict"], {"kind": "dropped", "reason": "NETFILTER_DROP", "cause": "firewall-rule"}),
        (
            packet["verdict"]["rule"],
            {"table": "fw", "chain": "web", "handle": 7, "text": "tcp dport 80 drop"},
        ),
        (summary, {"type": "summary", "functions": {"found": 1853, "attached": 1716}, "packets": 1}),
        (summary, {"complete": True, "stop_reason": "command", "command_exit": 0}),
    ]:
        assert picked(record, expected) == expected


def test_headers_have_every_field_of_the_model():
    seen = b.headers(vlan=7, tunnel="vxlan", inner=b.DNS, tcp_ack=None)
    packet = records(b.trace(b.family(headers=seen, last_headers=None)))[1]

    flows = {"flow": b.WEB._asdict(), "inner": b.DNS._asdict()}
    internal = {"transport_at": 34, "message": None, "tcp_flags": 2, "fragment_at": None}
    assert {**packet["headers"], **internal} == {
        **seen._asdict(),
        **flows,
        "frame": seen.frame.hex(),
        "info": "S",
    }
    assert packet["last_headers"] is None


def test_a_hop_has_a_flow_and_a_return_value_only_where_there_is_one():
    family = b.family(links=(Link("answers", 2),), changes=(Change(1, "rewrite", b.WEB, b.DNS),))
    hop = family.packets[0].hops[1]
    hop.flow, hop.returned, hop.program = b.DNS, 0, Program("tc", "guard", 4, "TC_ACT_OK")

    packet = records(b.trace(family))[1]

    assert not {"flow", "return"} & set(packet["hops"][0])
    assert (packet["hops"][1]["flow"]["dport"], packet["hops"][1]["return"]) == (53, 0)
    assert packet["links"] == [{"kind": "answers", "id": 2}]
    assert packet["changes"][0]["after"] == b.DNS._asdict()


def test_the_header_is_first_and_the_summary_last_with_one_packet_per_id():
    events = [
        Notice("early"),
        *b.trace(b.header("node2"), b.family(waiting=True), b.family(), lost=Lost(2, 1)),
    ]

    lines = records(events)

    assert [line["type"] for line in lines] == ["header", "notice", "host", "update", "packet", "summary"]
    assert picked(lines[-1]["lost"], ["events", "packets"]) == {"events": 2, "packets": 1}


def test_a_function_filter_narrows_hops_and_not_packets():
    packet = records(b.trace(b.family()), functions="ip_forward".__eq__)[1]
    assert [hop["function"] for hop in packet["hops"]] == ["ip_forward"]


def test_packets_of_one_shape_are_written_the_same_without_their_hops():
    packets = [b.packet(number, step_ns=number * 7) for number in (1, 2, 3)]
    shape = object()
    shaped = [replace(each, shape=shape, hops=each.hops if each.id == 1 else None) for each in packets]

    assert written(b.trace(Family(shaped))) == written(b.trace(Family(packets)))


def test_hostile_names_come_back_unchanged_from_plain_ascii():
    text = written(b.trace(b.hostile_family()))

    packet = json.loads(text.splitlines()[1])
    assert text.isascii()
    assert b.controls(text) == set()
    assert {packet["host"], packet["sender"]["comm"], packet["hops"][0]["dev"]} == {b.HOSTILE}
