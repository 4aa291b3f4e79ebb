"""A probe's findings: its artefacts are none, and its silence is one."""

import json
from pathlib import Path

import pytest

import pktrace
from pktrace.cli.main import main
from pktrace.findings.engine import Engine
from pktrace.model import Flow, Link, Tick, Verdict
from pktrace.packets.probing import Probing
from tests.unit import builders as b

OPEN_PORT = Path(__file__).parent / "samples/probe.pktrace"  # a SYN to a listener, on a real kernel
BACK = Flow("tcp", "10.0.2.2", 80, "10.0.1.2", 40312)
NO_SOCKET = Verdict("dropped", "client", reason="NO_SOCKET", cause="no-socket")
LATER = Tick(b.START_NS + 10**9)
PASSING = "router left: ip_rcv ip_forward | router right: ip_output"


def causes(*events, source=("10.0.1.2", 40312), **summary):
    *events, summary = Probing(*source).over(b.trace(*events, **summary))
    return [finding.cause for finding in b.play(Engine(), events).conclude(summary).findings]


def syn_ack(verdict=NO_SOCKET, flow=BACK):
    return b.family(2, verdict=verdict, headers=b.headers(flow, "SA"))


def test_a_probe_of_an_open_port_has_no_finding_also_in_its_recording(capfd):
    assert main(["report", str(OPEN_PORT), "--json", "--expect", "no-findings"]) == 0
    *_, conversation, summary = map(json.loads, capfd.readouterr().out.splitlines())
    assert (conversation["outcome"], summary["verdicts"]["dropped"], summary["routine_drops"]) == (
        "completed",
        1,
        1,
    )
    assert pktrace.read(OPEN_PORT).findings == []


def test_only_the_drops_that_come_of_having_no_socket_are_excused():
    reset = b.dropped(3, headers=b.headers(b.WEB, "R"), links=(Link("answers", 2),))
    assert causes(b.family(1), syn_ack(), reset) == []
    assert causes(b.family(1), syn_ack(b.FIREWALLED)) == ["firewall-rule"]
    assert "no-socket" in causes(b.family(1), syn_ack(flow=BACK._replace(dst="10.0.2.1")))
    assert causes(b.dropped(1, headers=b.headers(b.WEB, "R")))[0] == "firewall-rule"


def test_a_closed_port_is_a_finding_though_the_probe_came_from_it():
    itself = Flow("udp", "127.0.0.1", 9, "127.0.0.1", 9)
    assert causes(b.family(1, verdict=NO_SOCKET, flow=itself), source=("127.0.0.1", 9)) == ["no-socket"]


def arp(number, info, source="10.0.1.2", target="10.0.1.1"):
    return b.family(
        number, b.LEAVING, b.SENT, headers=b.headers(Flow("arp", source, None, target, None), info)
    )


@pytest.mark.parametrize(
    ("request_", "answer"),
    [
        (arp(1, "who-has"), arp(2, "is-at", "10.0.1.1", "10.0.1.2")),
        (
            b.family(1, PASSING, b.SENT),
            b.family(
                2,
                "router right: ip_rcv ip_forward | router left: ip_output",
                b.SENT,
                headers=b.headers(BACK, "SA"),
            ),
        ),
    ],
    ids=["arp", "injected"],
)
def test_silence_is_a_finding_once_it_is_overdue_in_a_whole_trace(request_, answer):
    assert causes(request_, LATER) == ["unanswered"]
    assert (
        causes(request_) == causes(answer, request_, LATER) == causes(request_, LATER, complete=False) == []
    )


def test_what_asks_for_no_answer_needs_none():
    assert causes(arp(1, "who-has", target="10.0.1.2"), LATER) == []
    assert causes(arp(1, "who-has", source="0.0.0.0"), LATER, source=("0.0.0.0", 0)) == []
    assert causes(b.family(1, PASSING, b.SENT, flow=b.DNS._replace(dport=514)), LATER) == []
