"""Where several ways lead to one place, a verdict names one only on evidence."""

import errno

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from pktrace.packets.headers import decode
from pktrace.subsystems.netfilter import conntrack
from pktrace.subsystems.netfilter.nfqueue import Listener, queue_listener
from tests.unit.streams import verdict_of
from tests.unit.test_conclusions import LINK, THERE

DATAGRAM = bytes(LINK / THERE / UDP())
OVER_IPV6 = bytes(LINK / IPv6(src="fd00::1", dst="fd00::2") / UDP())


@pytest.mark.parametrize(
    ("frame", "error", "expected"),
    [
        (OVER_IPV6, -errno.EINVAL, ("blackhole-route", None)),
        (OVER_IPV6, 0, ("no-route", "discarded")),
        (DATAGRAM, 0, ("no-route", "discarded")),
    ],
    ids=["blackhole", "ipv6", "ipv4"],
)
def test_a_route_that_discards_is_a_blackhole_only_with_its_error(frame, error, expected):
    verdict = verdict_of(
        "dst_discard_out", ("NOT_SPECIFIED", "dst_discard_out"), frame=frame, route_error=error
    )

    assert (verdict.cause, verdict.subcause) == expected


@pytest.mark.parametrize(
    ("drop", "check"),
    [
        (("IP_NOPROTO", "ip_protocol_deliver_rcu"), "ss -wanp"),
        (("UNHANDLED_PROTO", "icmp_rcv"), "ss -wanp"),
        (("UNHANDLED_PROTO", "__netif_receive_skb_core"), "cat /proc/net/ptype"),
    ],
)
def test_only_an_ethernet_type_is_looked_for_among_the_packet_types(drop, check):
    verdict = verdict_of("netif_receive_skb", drop, frame=bytes(LINK / IP(proto=253)))

    assert (verdict.cause, verdict.check) == ("no-protocol", check)


@pytest.mark.parametrize(
    ("segment", "why"),
    [
        (TCP(flags="FS"), "its flags (FS) are not a valid combination"),
        (TCP(flags="F"), "its flags (F) are not a valid combination"),
        (TCP(flags="PAE"), "its checksum is wrong"),
        (TCP(flags="S", dataofs=15), "its TCP header is cut short"),
        (UDP(), "its checksum or its UDP length is wrong"),
    ],
)
def test_the_check_that_made_a_packet_invalid_is_told_from_its_headers(segment, why):
    frame = bytes(LINK / THERE / segment)

    assert conntrack.fault_in(decode(frame, len(frame), True)) == why


@pytest.mark.parametrize(
    ("listener", "subcause", "words"),
    [
        (Listener(None), "no-listener", "Nobody listens"),
        (Listener("ids[7]"), None, "A moment later ids[7] listened"),
        (Listener("ids[7]", 1, True), "full", "owed 1 verdict."),
        (Listener("ids[7]", 2, True), "full", "owed 2 verdicts."),
    ],
)
def test_a_queue_is_not_said_to_lack_the_listener_that_it_has(listener, subcause, words):
    verdict = verdict_of(
        "ip_forward nf_hook_slow nf_queue",
        ("NOT_SPECIFIED", "nf_queue"),
        seen={"nf_queue": {"queue": 3}},
        answers={(queue_listener, 3): listener},
    )

    assert verdict.subcause == subcause and words in verdict.explanation
