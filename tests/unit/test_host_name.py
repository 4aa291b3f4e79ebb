"""The host's own namespace is `host` for people, and stays its inode for scripts."""

import io
import json

import pytest

from pktrace import abi
from pktrace.expect.checker import Checker, parse_expectation
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.model import Family, HostNamespace
from pktrace.output import phrases
from pktrace.output.formats.json_lines import JsonOutput
from pktrace.output.text.flat import FlatOutput
from pktrace.output.text.output import TextOutput
from pktrace.output.text.stats import StatsOutput
from pktrace.stream.records import Traced
from pktrace.subsystems.framework import wording
from tests.unit import builders as b
from tests.unit import streams as s

ON_6_1, ON_7_3 = (4026531840, 1), (4026531833, 7)  # the inode and the cookie


def traced(inode, cookie, namespaces=None, **start):
    """A packet that is dropped in that namespace, and the summary."""
    place = s.note(abi.NOTE_PLACE, 0, abi.PLACE_NOTE, netns=inode, netns_cookie=cookie, dev=b"eth0")
    notes = place + s.note(abi.NOTE_DROP, 1, abi.DROP_NOTE)
    (packet,), summary = s.analyse(
        s.start({"functions": {1: Traced("ip_rcv")}, "namespaces": namespaces}, **start),
        s.batch(s.event(1, notes=notes, ending=abi.END_DROPPED, flags=abi.PACKET_MATCHED)),
        s.end(device_drops={f"{inode} eth0 rx_dropped": 2}),
    )
    return packet, summary


def written(output, packet, summary, **options):
    stream = io.StringIO()
    made = JsonOutput(stream) if output is JsonOutput else output(stream, stream, **options)
    b.play(made, [b.header(), Family([packet]), summary])
    return stream.getvalue()


def answers_to(name, packet):
    checker = b.play(Checker([parse_expectation(f"netns:{name}")]), b.trace(Family([packet])))
    held = checker.results()[0].outcome == "held"
    assert matcher(parse("", netns=name))(packet) == held
    return held


@pytest.mark.parametrize(("inode", "cookie"), [ON_6_1, ON_7_3])
def test_people_read_host_and_scripts_the_inode(inode, cookie):
    packet, summary = traced(inode, cookie)

    for output, options in ((TextOutput, {}), (TextOutput, {"verbose": True}), (StatsOutput, {})):
        text = written(output, packet, summary, **options)
        assert "host eth0" in text and "host eth0 rx_dropped rose" in text and str(inode) not in text
    _, record, last = map(json.loads, written(JsonOutput, packet, summary).splitlines())
    assert record["verdict"]["netns"] == record["hops"][0]["netns"] == str(inode)
    assert last["device_drops"] == {f"{inode} eth0 rx_dropped": 2}
    (row,) = (line for line in written(FlatOutput, packet, summary).splitlines() if "ip_rcv" in line)
    assert row.count(str(inode)) == 2 and "host" not in row
    assert answers_to("host", packet) and answers_to(str(inode), packet)


def test_the_container_that_pktrace_runs_in_is_not_the_host():
    packet, _ = traced(4026532300, 4098)
    assert phrases.verdict_text(packet.verdict).startswith("DROPPED in 4026532300")
    assert not answers_to("host", packet)


@pytest.mark.parametrize("told", [{"is_host_name_taken": True}, {"namespaces": {9: "host"}}])
def test_a_namespace_that_is_called_host_keeps_the_name_to_itself(told):
    own, _ = traced(*ON_6_1, **told)
    assert phrases.verdict_text(own.verdict).startswith("DROPPED in 4026531840")
    assert not answers_to("host", own)
    assert answers_to("host", traced(4026532300, 9, {9: "host"})[0])


def test_the_host_answers_to_a_name_that_it_was_given_too():
    packet, _ = traced(*ON_6_1, {1: "root"})
    assert packet.verdict.netns == "root" and answers_to("root", packet) and answers_to("host", packet)


def test_a_sentence_says_host_and_its_command_finds_the_way_in():
    ways = {"4026531840": ["nsenter", "-t1", "-n"]}
    words = {"nat": HostNamespace("4026531840")}
    assert wording.sentence("In {nat}: `in nat: ss`", words, None, ways.get) == "In host: `nsenter -t1 -n ss`"
