"""Findings from handshakes and ICMP errors that the filter did not pick. The kernel tests have real ones."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP

from pktrace.model import Link, Verdict
from tests.unit import builders as b
from tests.unit.test_conclusions import BACK, THERE, causes, conclude, sent, up

HANDSHAKE = THERE / UDP(sport=51820, dport=51820) / bytes(148)


def waiting(number, dev):
    verdict = Verdict("pending", "client", cause="awaiting-handshake", headline=f"waiting on {dev}", dev=dev)
    return sent(number, THERE / UDP(sport=number, dport=9), verdict=verdict)


def lost_handshake(number, waiter):
    links = (Link("shakes-hands-for", waiter),)
    return sent(number, HANDSHAKE, 0.1, b.FIREWALLED, matched=False, context="handshake", links=links)


def test_a_lost_handshake_explains_only_the_packets_of_its_own_tunnel():
    conclusion = conclude([waiting(1, "wg0"), waiting(2, "wg1"), lost_handshake(3, 2)], "udp port 9")

    by_cause = {each.cause: each for each in conclusion.findings}
    assert sorted(causes(conclusion)) == ["awaiting-handshake", "firewall-rule"]
    assert by_cause["awaiting-handshake"].examples == (1,)
    assert by_cause["firewall-rule"].headline.startswith("The WireGuard handshake with 10.0.2.2:51820")
    assert conclusion.conversation_count == 2


@pytest.mark.parametrize("follows_errors", [False, True])
def test_only_an_older_recording_may_have_hidden_an_error(follows_errors):
    conclusion = conclude([sent(1, up("S", 0))], "tcp port 80", header={"follows_errors": follows_errors})

    [finding] = conclusion.findings
    assert ("would not have matched" in finding.details) is not follows_errors


def test_an_error_that_quotes_eight_bytes_belongs_to_its_connection():
    error = IP(src="10.0.1.1", dst=BACK.dst) / ICMP(type=3, code=13) / bytes(up("S", 0))[:28]
    events = [sent(1, up("S", 0)), sent(2, error, 0.1, matched=False, context="error")]

    [finding] = conclude(events, "tcp port 80").findings

    assert finding.headline.endswith(
        ":80 got an ICMP error: 10.0.1.1 refused it as administratively prohibited"
    )
