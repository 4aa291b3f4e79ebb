"""A failure beside what worked: the same flow earlier, its siblings, its request, an advertisement."""

import random
from dataclasses import replace

import pytest
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6ND_RA, IPv6

from pktrace.model import Change, Flow, Link, Lost, Verdict
from pktrace.packets.headers import decode
from pktrace.stream.records import Order
from pktrace.subsystems.link.ndisc import Standing, ndisc_standing
from tests.unit import builders as b
from tests.unit.streams import verdict_of
from tests.unit.test_conclusions import BACK, LINK, REQUEST, SECOND, THERE, causes, down, sent, up
from tests.unit.test_findings import CLOSED_PORT, CURL, at, failed_call, in_turn, run

MORE = up("PA", 4, 1) / "more"
TRACKS = "nf_conntrack_in nf_conntrack_tcp_packet"
FORWARDS = "ip_forward | router right: ip_finish_output2 net_dev_start_xmit"


def by(path, family, *changes):
    """As a router sees it."""
    is_there = family.packets[0].flow.src == THERE.src
    path = (
        f"router left: ip_rcv_core {path}" if is_there else f"router right: {path.replace('right', 'left')}"
    )
    family.packets[0] = b.packet(
        **{name: getattr(family.packets[0], name) for name in ("verdict", "headers", "time_ns")},
        number=family.packets[0].id,
        path=path,
        changes=changes,
    )
    return family


def timeouts(seconds, name="tcp_timeout_established"):
    order = Order("router", "conntrack_timeouts", [b.START_NS // (60 * SECOND)])
    return {"answers": {order.key: {f"nf_conntrack_{name}": seconds}}}


def routed_connection(*changes):
    return [by(f"{TRACKS} {FORWARDS}", each, *changes) for each in in_turn(REQUEST)]


def forgotten(seconds, number=6):
    return by(f"{TRACKS} tcp_new nf_hook_slow", sent(number, MORE, seconds, b.FIREWALLED))


@pytest.mark.parametrize(
    ("header", "root_cause", "words"),
    [
        (timeouts(10), "state-expired", "idle for 20.0 s, and nf_conntrack_tcp_timeout_established is 10 s"),
        (timeouts(21), "state-lost", "is 21 s. So the entry was deleted or evicted"),
        ({}, "state-lost", "its timeout is not known"),
    ],
)
def test_an_entry_has_expired_only_if_the_flow_was_idle_for_longer_than_its_timeout(
    header, root_cause, words
):
    attempts = [forgotten(20.04 + wait, 6 + n) for n, wait in enumerate((0, 0.2, 0.6, 1.4, 3, 6.2))]

    [finding] = run(*routed_connection(), *attempts, header=header).findings

    assert (finding.cause, finding.root_cause, finding.rule) == (
        "firewall-rule",
        root_cause,
        b.FIREWALLED.rule,
    )
    assert words in finding.explanation and ("expired" in finding.headline) == (root_cause == "state-expired")


def test_a_late_datagram_is_compared_even_if_the_error_about_it_is_reported_first():
    tracks, late = TRACKS.replace("tcp", "udp"), BACK / UDP(sport=514, dport=40000)
    flow = Flow("udp", THERE.src, 40000, BACK.src, 514)
    masquerade = Change(4, "rewrite", flow, flow._replace(src="10.0.2.1"), "rule")
    request = by(f"{tracks} {FORWARDS}", sent(1, THERE / UDP(sport=40000, dport=514)), masquerade)
    error = sent(3, THERE / ICMP(type=3, code=3) / late, 40.001, links=(Link("answers", 2),))
    lost = Verdict("dropped", "router", cause="no-socket", headline="for no socket")
    reply = by(f"{tracks} __nf_conntrack_confirm", sent(2, late, 40, lost))

    [finding] = run(request, error, at(40.1), reply, header=timeouts(30, "udp_timeout")).findings

    assert finding.root_cause == "state-expired" and "nf_conntrack_udp_timeout is 30 s" in finding.explanation


def test_a_port_that_has_closed_is_not_blamed_on_an_entry_that_expired_too():
    path = "nf_conntrack_in nf_conntrack_udp_packet ip_local_deliver __nf_conntrack_confirm"
    datagram = THERE / UDP(sport=40000, dport=514)
    closed = Verdict("dropped", "router", cause="no-socket", subcause="closed-port", headline="for no socket")
    events = [by(path, sent(1, datagram, 0, b.DELIVERED)), by(path, sent(2, datagram, 40, closed))]

    [finding] = run(*events, header=timeouts(30, "udp_timeout")).findings

    assert finding.root_cause is None and "idle" not in finding.explanation


def test_the_timeouts_are_asked_for_before_the_flow_fails():
    orders = []

    run(*routed_connection(), at(0.5), at(1.1), at(2.2), until=3, ask=lambda _, order: orders.append(order))

    assert [(each.netns, each.question) for each in orders] == [("router", "conntrack_timeouts")]


def test_a_drop_after_a_pause_is_not_blamed_on_an_entry_that_is_still_there():
    dropped = by(f"{TRACKS} nf_hook_slow", sent(6, MORE, 20, b.FIREWALLED))

    [finding] = run(*routed_connection(), dropped, header=timeouts(10)).findings

    assert finding.root_cause is None and "or the configuration has changed" in finding.explanation


def test_no_idle_time_is_claimed_across_a_gap_in_the_trace():
    missed = {"missed": 5, "overflowed": 5}
    events = [*routed_connection(), at(5), at(6, **missed), at(7, **missed), forgotten(20)]

    [finding] = run(*events, header=timeouts(10), summary={"lost": Lost(packets=5)}).findings

    assert "idle" not in finding.headline + finding.explanation


def test_a_translation_that_a_program_no_longer_makes():
    flow = Flow("tcp", THERE.src, 40000, BACK.src, 80)
    rewrite = Change(2, "rewrite", flow, flow._replace(dst="10.0.3.3"), "bpf")
    there = [by(FORWARDS, each, *[rewrite] * (each.packets[0].flow == flow)) for each in in_turn(REQUEST)]
    lost = Verdict("dropped", "router", cause="no-socket", subcause="no-connection", headline="for no socket")

    [finding] = run(*there, by("ip_local_deliver", sent(6, MORE, 9.04, lost))).findings

    assert finding.headline == "The connection to 10.0.2.2:80 lost the translation in router while idle"
    assert "a BPF program had translated it to 10.0.3.3:80. It had been idle for 9.0 s" in finding.explanation


def test_a_flow_that_takes_another_device_after_its_pause():
    other_way = FORWARDS.replace("right", "wan")
    attempts = [by(f"{TRACKS} {other_way}", sent(6 + n, MORE, 9 + n)) for n in range(3)]

    [finding] = run(*routed_connection(), *attempts).findings

    assert (finding.cause, finding.root_cause) == ("stalled", "path-changed")
    assert "left router through right, and now it took wan" in finding.explanation


def new_connection(seconds):
    handshake = [up("S", 0, sport=40001), BACK / TCP(sport=80, dport=40001, flags="SA", ack=1)]
    return in_turn(handshake, seconds, 20)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ending", ["reset", "stalled"])
def test_one_end_concludes_that_state_was_lost_only_if_a_new_connection_works(ending, seed):
    after = [sent(7, down("R", 1, 0), 30.1)] if ending == "reset" else [sent(7, MORE, 31), sent(8, MORE, 33)]
    before, after = in_turn(REQUEST), [sent(6, MORE, 30.04), *after]
    for part in (before, after):
        random.Random(seed).shuffle(part)

    [alone] = run(*before, *after).findings
    [compared] = run(*before, *after, *new_connection(40)).findings

    assert (alone.cause, alone.root_cause, compared.root_cause) == (ending, None, "state-lost")
    assert all("idle for 30.0 s" in each.explanation for each in (alone, compared))
    assert "expired" not in compared.explanation


def test_waiting_to_retransmit_is_not_being_idle():
    attempts = [sent(6 + n, MORE, seconds) for n, seconds in enumerate((0.1, 0.3, 4, 12))]

    [finding] = run(*in_turn(REQUEST), *attempts).findings

    assert finding.cause == "stalled" and "idle" not in finding.explanation


def test_a_pause_that_the_connection_got_over_is_not_blamed_for_its_reset():
    events = [sent(6, MORE, 30), sent(7, down("A", 1, 8), 30.1), sent(8, down("R", 1, 0), 30.2)]

    [finding] = run(*in_turn(REQUEST), *events).findings

    assert finding.cause == "reset" and "idle" not in finding.explanation


def lookup(number, kind, name="shop.test", *, is_answered, verdict=None):
    question = DNSQR(qname=name, qtype=kind)
    query = sent(number, THERE / UDP(sport=4000, dport=53) / DNS(id=number, qd=question), 0, verdict)
    answer = sent(number + 1, BACK / UDP(sport=53, dport=4000) / DNS(id=number, qr=1, qd=question), 0.01)
    return [query, answer][: 1 + is_answered]


def test_a_type_of_query_is_blamed_on_the_server_only_if_that_was_seen_to_read_it():
    works = lookup(1, "A", is_answered=True)

    [afar] = run(*works, *lookup(3, "AAAA", is_answered=False)).findings
    [read] = run(*works, *lookup(3, "AAAA", is_answered=False, verdict=b.DELIVERED)).findings

    assert afar.root_cause is None and "answered the A query for shop.test, but not AAAA" in afar.explanation
    assert (read.cause, read.root_cause) == ("unanswered", "query-type-ignored")


def test_a_type_that_is_answered_at_other_times_is_not_blamed():
    others = [*lookup(1, "A", is_answered=True), *lookup(5, "AAAA", "other.test", is_answered=True)]

    [finding] = run(*others, *lookup(3, "AAAA", is_answered=False, verdict=b.DELIVERED)).findings

    assert finding.root_cause is None and "AAAA" not in finding.explanation


@pytest.mark.parametrize(("answered", "is_said"), [(56, True), (1400, False)])
def test_a_size_is_named_only_if_nothing_as_large_was_answered(answered, is_said):
    pings = [
        THERE / ICMP(id=1) / bytes(answered),
        BACK / ICMP(type=0, id=1),
        THERE / ICMP(id=2) / bytes(1400),
    ]
    events = in_turn(pings)
    events[1].packets[0].verdict = b.DELIVERED._replace(netns="client")

    [finding] = run(*events).findings

    assert ("One of 84 bytes was answered, and this had 1,428." in finding.explanation) == is_said


def to_backend(family, address):
    flow = family.packets[0].flow
    return by(FORWARDS, family, Change(2, "rewrite", flow, flow._replace(dst=address), "ipvs"))


@pytest.mark.parametrize(("failing", "is_said"), [("10.0.3.4", True), ("10.0.3.3", False)])
def test_a_back_end_is_named_only_if_it_has_never_answered(failing, is_said):
    syn, reply = new_connection(0)

    [finding] = run(
        to_backend(syn, "10.0.3.3"), reply, to_backend(sent(1, REQUEST[0], 1, CLOSED_PORT), failing)
    ).findings

    words = "Its back end was 10.0.3.4:80. Another one of 10.0.2.2:80, 10.0.3.3:80, answered."
    assert (words in finding.explanation, "back end" in finding.explanation) == (is_said, is_said)


NOT_TAKEN = Verdict("dropped", "client", cause="no-socket", subcause="other-peer", headline="for no socket")


def exchange(asked=BACK.src, ports=(40000, 1812), verdict=NOT_TAKEN):
    request = IP(src=THERE.src, dst=asked) / UDP(sport=ports[0], dport=ports[1])
    reply = IP(src="10.0.2.3", dst=THERE.src) / UDP(sport=ports[1], dport=ports[0])
    return [sent(1, request), sent(2, reply, 0.01, verdict)]


def test_a_client_cannot_tell_why_the_reply_has_another_source():
    [finding] = run(*exchange()).findings

    assert finding.headline == "The request went to 10.0.2.2, and the reply came from 10.0.2.3"
    assert (finding.cause, finding.root_cause) == ("no-socket", "reply-source")
    assert "Either the server has both addresses" in finding.explanation


def test_a_server_sees_its_reply_leave_with_another_source():
    request, reply = exchange(verdict=b.SENT._replace(netns="server"))
    request.packets[0] = replace(request.packets[0], verdict=b.DELIVERED, legs=b.legs("server eth0: ip_rcv"))
    reply.packets[0] = replace(reply.packets[0], legs=b.legs("server eth0: __ip_local_out"))

    [finding] = run(request, reply).findings

    assert (finding.cause, finding.subcause, finding.root_cause) == ("unanswered", *["reply-source"] * 2)
    assert "Bind it to 10.0.2.2" in finding.explanation


@pytest.mark.parametrize(
    "events",
    [exchange(asked="10.0.2.255"), exchange(ports=(4500, 4500)), exchange(ports=(5004, 6000))],
    ids=["broadcast", "peers", "server-that-sends-first"],
)
def test_not_every_datagram_that_mirrors_the_ports_is_a_reply(events):
    assert [each.root_cause for each in run(*events).findings] == [None]


def test_a_reply_from_another_source_that_the_client_takes_is_no_finding():
    assert not run(*exchange(verdict=b.DELIVERED._replace(netns="client"))).findings


ROUTER = "fe80::1"
DEFAULTS = {"forwarding": 0, "accept_ra": 1, "accept_ra_defrtr": 1, "accept_ra_from_local": 0}


def advertisement(source=ROUTER, lifetime=1800, owners=(), **settings):
    frame = bytes(LINK / IPv6(src=source, dst="ff02::1") / ICMPv6ND_RA(routerlifetime=lifetime))
    verdict = verdict_of(
        "ip6_mc_input icmpv6_rcv ndisc_rcv",
        frame=frame,
        seen={"ndisc_rcv": {**DEFAULTS, **settings}},
        answers={(ndisc_standing, "eth0", source): Standing(dict.fromkeys(owners, 0), False, False)},
    )
    path = "client eth0: netif_receive_skb ndisc_rcv"
    return b.family(1, path, verdict._replace(netns="client"), headers=decode(frame, len(frame), True))


@pytest.mark.parametrize(
    ("how", "subcause"),
    [
        ({}, None),
        ({"forwarding": 1, "accept_ra": 2}, None),
        ({"forwarding": 1}, "ra-forwarding"),
        ({"accept_ra": 0}, "ra-off"),
        ({"accept_ra_defrtr": 0}, "ra-no-default"),
        ({"accept_ra_min_lft": 1801}, "ra-short-lifetime"),
        ({"accept_ra_min_lft": 1800}, None),
        ({"owners": ["eth0"]}, "ra-own-source"),
        ({"owners": ["eth1"]}, None),
        ({"source": "fd00::1"}, "ra-not-link-local"),
    ],
)
def test_an_ignored_advertisement_is_a_finding_only_with_the_failure_after_it(how, subcause):
    family = advertisement(**how)

    [finding] = run(family, failed_call(CURL, 1)).findings

    assert family.packets[0].verdict.subcause == subcause
    assert finding.root_cause == (subcause and "ra-ignored")
    assert not causes(run(family))


def test_an_advertisement_is_not_blamed_for_a_route_that_it_would_not_have_given():
    offers_none, ignored = advertisement(lifetime=0, forwarding=1), advertisement(forwarding=1)

    assert run(offers_none, failed_call(CURL, 1)).findings[0].root_cause == "ra-no-router"
    assert run(ignored, failed_call(CURL, 1, "10.0.2.2")).findings[0].root_cause is None
    assert run(ignored, advertisement(), failed_call(CURL, 1)).findings[0].root_cause is None
