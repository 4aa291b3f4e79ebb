"""When a survey is ordered and used, and what it keeps. tests/unit/test_named_mistakes.py has real ones."""

import json
from dataclasses import replace

import pytest

from pktrace.config import survey, wireguard
from pktrace.findings.engine import Engine
from pktrace.model import Decision, Finding
from pktrace.output.text.findings import MAX_LINES, finding_text
from pktrace.packets.tables import Tables
from pktrace.stream.records import SURVEY, Names, Survey, Surveyed
from tests.unit import builders as b
from tests.unit.test_conclusions import SECOND, sent, up
from tests.unit.test_findings import at


class Host:
    """Takes orders, and answers when it is told to."""

    def __init__(self):
        self.orders, self.surveys, self.updates = [], [], []
        self.engine = Engine(
            ask=lambda _host, order: self.orders.append(order), on_update=self.updates.append
        )
        self.play(replace(b.header(), surveys=self.surveys))

    def play(self, *events):
        b.play(self.engine, events)

    def answer(self, order):
        since, *inodes = (each for each in order.arguments if isinstance(each, int))
        links = json.dumps([{"ifname": "lo", "ifindex": 1}])
        self.surveys.append(
            Survey(since + 1, inodes, {inodes[0]: Surveyed("router", False, {}, {"addresses": links})})
        )


def syn(number, seconds, verdict=b.FIREWALLED):
    segment = up("S", 0)
    segment.sport = 40_000 + number
    return sent(number, segment, seconds, verdict)


def test_a_fault_gets_one_survey_however_many_packets_it_hits_and_another_fault_its_own():
    host = Host()

    host.play(*(event for n in range(1, 200) for event in (syn(n, n / 10), at(n / 10 + 0.05))))
    [order] = host.orders
    host.answer(order)
    host.play(syn(300, 30, b.NO_ROUTE), at(30.1), at(30.2), at(31, is_last=True))

    assert order.question == SURVEY and {"10.0.1.2", "10.0.2.2"} <= set(order.arguments)
    assert [each.arguments[0] - b.START_NS for each in host.orders[1:]] == [
        30 * SECOND
    ] * 2  # again at the end


def test_a_fault_at_the_very_end_is_asked_about_at_the_last_tick():
    host = Host()

    host.play(syn(1, 0), at(0.001, is_last=True))

    assert len(host.orders) == 1


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_finding_waits_for_its_survey_but_not_for_ever_and_says_if_it_lacks_one(is_answered):
    host = Host()
    host.play(syn(1, 0), at(0.1), at(1))
    assert not host.updates

    if is_answered:
        host.answer(host.orders[0])
    host.play(at(1.1 if is_answered else 3.2))

    assert len(host.updates) == 1
    caveats = host.engine.conclude(b.summary()).caveats
    assert any("configuration behind 1 finding could not be read" in each for each in caveats) != is_answered


def test_a_long_trace_keeps_a_bounded_amount_of_surveys():
    tables = Tables()

    for number in range(1000):
        tables.add(Names(survey=Survey(number, [1], {1: Surveyed("a", False, {}, {"nft": "x" * 1_000_000})})))

    assert tables.surveys[-1].time == 999 and len(tables.surveys) < 20


def test_wireguards_secrets_are_not_kept():
    listing = "wg0\tPRIVATE=\tPUBLIC=\t51820\t0x5\n"
    listing += "wg0\tPEER=\tPRESHARED=\t[fd00::1]:9\t10.0.0.0/8,::/0\t0\t0\t0\toff\n"
    listing += "wg0\tof a later version\tPRIVATE=\n"

    kept = survey._without_secrets(listing)

    assert "PRIVATE" not in kept and "PRESHARED" not in kept
    peer = wireguard.Peer("wg0", "PEER=", True, "fd00::1", "9", ("10.0.0.0/8", "::/0"))
    assert wireguard.parse(kept) == {"wg0": wireguard.WireGuard("wg0", "PUBLIC=", "51820", 5, [peer])}


@pytest.mark.parametrize("length", [10, 60, 100, 200])
def test_the_first_decisions_are_shown_that_fit_and_their_text_stays_text(length):
    decisions = tuple(
        Decision("nat", "router", f"{n}{b.HOSTILE[:6]}".ljust(length, "x"), not n) for n in range(6)
    )
    finding = Finding("firewall-rule", "router", "word " * 30, "word " * 50, "ip route", decisions=decisions)
    finding.consequences = "word " * 20

    text = finding_text(finding)

    shown = [line.partition("router: ")[2][0] for line in text.splitlines() if "router: " in line]
    assert shown == list("012345")[: len(shown)] and len(shown) >= 2 and "    ! nat  router: 0" in text
    assert sum(-(-len(line) // 80) for line in text.splitlines()) <= MAX_LINES and not b.controls(text)
