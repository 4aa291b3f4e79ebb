"""Findings from a status, an alert or DHCP's messages, in packets that scapy builds."""

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether
from scapy.layers.tls.record import _tls_alert_description

from pktrace.model import Code, Process, Verdict
from pktrace.packets.codes import Dhcp, name_of
from pktrace.packets.headers import decode
from tests.unit import builders as b
from tests.unit.test_conclusions import REQUEST, SECOND, causes, down, sent, up
from tests.unit.test_findings import CLOSED_PORT, failed_call, in_turn, noted, run

MAC, OTHER_MAC, ALL = "52:54:00:00:00:01", "52:54:00:00:00:02", "ff:ff:ff:ff:ff:ff"
PROXY, OTHER = Process(7, "nginx"), Process(8, "nginx")


def seen(number, layers, seconds, path, verdict, **fields):
    frame = bytes(layers if Ether in layers else Ether(src=MAC, dst=MAC) / layers)
    time_ns = b.START_NS + int(seconds * SECOND)
    return b.family(number, path, verdict, headers=decode(frame, len(frame), True), time_ns=time_ns, **fields)


def exchange(status, asked=1.0, answered=1.5, port=40000):
    request, response = up("PA", 1, 1, sport=port) / "GET", down("PA", 1, 4) / "no"
    response[TCP].dport = port
    return [
        sent(port, request, asked, b.DELIVERED),
        sent(port + 1, response, answered, code=Code("http-status", status), sender=PROXY),
    ]


def refused_upstream(seconds, process=PROXY, port=50000):
    syn = IP(src="10.0.2.2", dst="10.0.3.3") / TCP(sport=port, dport=8080, flags="S")
    return seen(port, syn, seconds, b.DELIVERED_PATH, CLOSED_PORT, sender=process)


@pytest.mark.parametrize(("status", "subcause"), [(502, "bad-gateway"), (504, "gateway-timeout")])
def test_a_gateways_error_is_a_finding(status, subcause):
    [finding] = run(*exchange(status)).findings

    assert (finding.cause, finding.subcause) == ("http-error", subcause)
    assert finding.headline == f"Requests to 10.0.2.2:80 were answered with HTTP {status}"


@pytest.mark.parametrize(("status", "notes"), [(200, 0), (304, 0), (404, 1), (500, 1), (503, 1)])
def test_any_other_error_is_a_note(status, notes):
    conclusion = run(*exchange(status), *exchange(status, port=40002))

    assert (causes(conclusion), noted(conclusion)) == ([], ["http-error"] * notes)
    assert all(f"HTTP {status}" in note.headline and note.packets == 2 for note in conclusion.notes)


@pytest.mark.parametrize("failure", [refused_upstream(1.2), failed_call(PROXY, 1.2)])
def test_it_joins_what_befell_the_same_process_meanwhile(failure):
    [finding] = run(*exchange(502), failure).findings

    assert finding.cause != "http-error" and "answered requests to 10.0.2.2:80 with HTTP 502" in (
        finding.consequences
    )


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([refused_upstream(1.2, OTHER)], id="another process"),
        pytest.param([refused_upstream(0.9)], id="before the request"),
        pytest.param([refused_upstream(1.6)], id="after the response"),
        pytest.param([refused_upstream(0.1), refused_upstream(9, port=50002)], id="before and after"),
        pytest.param([refused_upstream(1.2), *exchange(502, 1.6, 2.1, 40002)], id="only the first of two"),
    ],
)
def test_it_stands_alone_without_that_evidence(events):
    assert sorted(causes(run(*exchange(502), *events))) == ["http-error", "no-socket"]


def test_an_alert_names_its_sender_and_explains_the_reset_after_it():
    alert = sent(8, up("PA", 4, 3) / "7 bytes", 0.2, code=Code("tls-alert", 48), sender=b.CURL)
    events = [*in_turn([*REQUEST, down("PA", 1, 4) / "hi"]), alert, sent(9, down("RA", 3, 11), 0.3)]

    conclusion = run(*events)

    [finding] = conclusion.findings
    assert (finding.cause, finding.subcause, finding.netns) == ("tls-alert", "unknown-ca", "client")
    assert "the client ended the handshake with the alert unknown_ca" in finding.headline
    assert "curl in client" in finding.details and "signed the server's certificate" in finding.details


def test_the_alerts_have_the_names_that_scapy_gives_them():
    ours = {number: name_of(Code("tls-alert", number)) for number in _tls_alert_description}
    theirs = {number: name.removesuffix("_RESERVED") for number, name in _tls_alert_description.items()}
    named = {number: name for number, name in ours.items() if not name.isdigit()}

    assert len(named) > 20 and named.items() <= theirs.items()


TO_SERVER = b.DELIVERED._replace(netns="router")
INTO_THE_TAP = b.SENT._replace(netns="router", dev="vnet0")
FROM_THE_TAP = "router vnet0: netif_receive_skb | router virbr0: ip_rcv udp_rcv"
TO_THE_TAP = "router virbr0: __ip_local_out net_dev_start_xmit | router vnet0: net_dev_start_xmit"


def asks(kind, seconds, mac=MAC, verdict=TO_SERVER):
    layers = Ether(src=mac, dst=ALL) / IP(src="0.0.0.0", dst="255.255.255.255") / UDP(sport=68, dport=67)
    return seen(int(100 * seconds) + 1, layers, seconds, FROM_THE_TAP, verdict, code=Code("dhcp", kind))


def replies(kind, seconds, mac=ALL, verdict=INTO_THE_TAP, **fields):
    address = "255.255.255.255" if mac == ALL else "192.168.122.9"
    layers = Ether(src=OTHER_MAC, dst=mac) / IP(src="192.168.122.1", dst=address) / UDP(sport=67, dport=68)
    code = Code("dhcp", kind)
    return seen(int(100 * seconds) + 2, layers, seconds, TO_THE_TAP, verdict, code=code, **fields)


def judged(*events, until=10):
    conclusion = run(*sorted(events, key=lambda each: each.packets[0].time_ns), until=until)
    return [(each.subcause or each.cause, each.root_cause) for each in conclusion.findings]


DISCOVERS = [asks(Dhcp.DISCOVER, seconds) for seconds in (0, 2, 4)]


def offers(**fields):
    return [replies(Dhcp.OFFER, seconds + 0.1, **fields) for seconds in (0, 2, 4)]


def lease(seconds, mac=MAC):
    return [
        replies(Dhcp.OFFER, seconds),
        asks(Dhcp.REQUEST, seconds + 0.1, mac),
        replies(Dhcp.ACK, seconds + 0.2),
    ]


def test_a_lease_is_no_finding_even_if_the_server_took_its_time():
    assert judged(*DISCOVERS, *lease(4.5)) == []
    assert judged(*DISCOVERS[:2], until=3) == []


def test_one_discover_may_only_look_for_servers():
    assert judged(DISCOVERS[0], offers()[0]) == []


def test_discovers_without_an_offer_are_told_by_client():
    another = [asks(Dhcp.DISCOVER, 5, OTHER_MAC), *lease(5.1, OTHER_MAC)]

    [finding] = run(*DISCOVERS, *another, until=10).findings

    assert (finding.subcause, finding.packets) == ("no-offer", 3) and MAC in finding.headline


def test_an_offer_to_another_address_is_not_this_clients():
    assert judged(*DISCOVERS, *offers(mac=OTHER_MAC)) == [("no-offer", None)]


@pytest.mark.parametrize("mac", [MAC, ALL])
@pytest.mark.parametrize(("hop", "root_cause"), [(None, None), (2, "unfinished-checksum")])
def test_the_checksum_is_blamed_for_ignored_offers_only_where_it_was_seen(mac, hop, root_cause):
    found = judged(*DISCOVERS, *offers(mac=mac, unfinished_checksum_at=hop))

    assert found == [("offer-ignored", root_cause)]


def test_offers_or_discovers_that_are_dropped_are_one_finding():
    unheard = Verdict("dropped", "router", cause="no-socket", headline="for no socket")

    assert judged(*DISCOVERS, *offers(verdict=b.FIREWALLED)) == [("firewall-rule", None)]
    assert judged(*(asks(Dhcp.DISCOVER, at, verdict=unheard) for at in (0, 2, 4))) == [("no-socket", None)]


def test_the_dropped_offers_of_another_client_explain_nothing():
    found = judged(*DISCOVERS, *offers(mac=OTHER_MAC, verdict=b.FIREWALLED))

    assert found == [("firewall-rule", None), ("no-offer", None)]


def test_a_rapid_commit_is_no_lack_of_an_offer():
    assert judged(DISCOVERS[0], replies(Dhcp.ACK, 0.1)) == []
    assert judged(*DISCOVERS, replies(Dhcp.ACK, 4.1)) == [("at-first", None)]


def test_a_nak_is_a_note_if_the_client_starts_over_and_is_not_refused_again():
    refusal = [asks(Dhcp.REQUEST, 0), replies(Dhcp.NAK, 0.1)]
    anew = [asks(Dhcp.DISCOVER, 1), *lease(1.1)]

    assert judged(*refusal) == judged(*refusal, *anew[:3], replies(Dhcp.NAK, 1.3)) == [("nak", None)]
    conclusion = run(*refusal, *anew, until=10)
    assert (causes(conclusion), noted(conclusion)) == ([], ["dhcp"])
