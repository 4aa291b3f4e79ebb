"""Which drops are routine, for the packets and the places that no guest test has."""

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6MLReport2, ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6ND_RA, IPv6
from scapy.layers.l2 import ARP, LLC, STP, Dot3, Ether

from pktrace import abi
from tests.unit.streams import verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
UDP_FRAME = LINK / IP(src="10.0.1.2", dst="10.0.2.2") / UDP()
STREAM = LINK / IP(src="10.0.1.2", dst="239.1.1.1") / UDP()
MLD = LINK / IPv6(src="fe80::1", dst="ff02::16") / ICMPv6MLReport2()
SOLICITATION = LINK / IPv6(src="fd00::1", dst="ff02::1:ff00:2") / ICMPv6ND_NS()
ADVERTISEMENT = LINK / IPv6(src="fe80::1", dst="ff02::1") / ICMPv6ND_RA()
DEAD_PORT = ("NOT_SPECIFIED", "br_handle_frame")
FLOODED = "br_handle_frame br_flood maybe_deliver skb_clone __br_forward __dev_queue_xmit netif_receive_skb"


def is_routine(frame, drop=DEAD_PORT, path="netif_receive_skb", **more):
    verdict = verdict_of(path, drop, frame=bytes(frame), **more)
    assert verdict.kind == "dropped"
    return verdict.routine


def arp(source, target):
    return LINK / ARP(hwsrc=LINK.src, psrc=source, pdst=target)


def segment(flags="A", payload=b""):
    return LINK / IP(src="10.0.1.2", dst="10.0.2.2") / TCP(flags=flags) / payload


@pytest.mark.parametrize(
    "frame",
    [
        MLD,
        ADVERTISEMENT,
        LINK / IPv6(src="::", dst="ff02::1:ff00:2") / ICMPv6ND_NS(),
        LINK / IP(src="10.0.1.2", dst="224.0.0.22", proto=2) / bytes(8),
        arp("0.0.0.0", "10.0.1.2"),
        arp("10.0.1.2", "10.0.1.2"),
        Dot3(src=LINK.src, dst="01:80:c2:00:00:00") / LLC() / STP(),
        Ether(src=LINK.src, dst="01:80:c2:00:00:0e", type=0x88CC) / bytes(20),
    ],
    ids=lambda frame: frame.summary(),
)
def test_housekeeping_is_routine_unless_it_is_damaged_or_the_firewall_is_to_blame(frame):
    assert is_routine(frame)
    assert not is_routine(frame, ("ICMP_CSUM", "icmpv6_rcv"))
    assert not is_routine(frame, ("NETFILTER_DROP", "nf_hook_slow"))


@pytest.mark.parametrize(
    "frame",
    [
        UDP_FRAME,
        STREAM,
        SOLICITATION,
        arp("10.0.1.2", "10.0.1.1"),
        LINK / IPv6(src="fd00::2", dst="fd00::1") / ICMPv6ND_NA(),
        Dot3(src=LINK.src, dst=LINK.dst) / LLC() / bytes(20),
    ],
    ids=lambda frame: frame.summary(),
)
def test_the_only_copy_of_what_somebody_needs_is_a_loss(frame):
    assert not is_routine(frame)


def test_a_copy_that_comes_alone_is_judged_by_its_parents_path():
    elsewhere = ("OTHERHOST", "ip_rcv_core")
    assert is_routine(UDP_FRAME, elsewhere, FLOODED)
    assert not is_routine(UDP_FRAME, elsewhere, FLOODED.replace("skb_clone", "") + " skb_clone")
    assert not is_routine(UDP_FRAME, ("NO_SOCKET", "udp_rcv"), FLOODED)
    assert not is_routine(STREAM, ("NOT_SPECIFIED", "ip_rcv_finish_core"), FLOODED)
    assert is_routine(SOLICITATION, path=FLOODED)
    assert not is_routine(SOLICITATION, ("NETFILTER_DROP", "nf_hook_slow"), FLOODED)


def test_an_unanswered_solicitation_is_a_loss_only_if_no_other_copy_can_have_been_answered():
    unheard = {"drop": ("IPV6DISABLED", "ip6_rcv_core"), "flags": abi.PACKET_SOLICITATION}
    assert not is_routine(SOLICITATION, path="netif_receive_skb", **unheard)
    assert is_routine(SOLICITATION, path="netif_receive_skb skb_clone netif_receive_skb", **unheard)
    assert is_routine(SOLICITATION, unheard["drop"])


def test_a_sender_need_not_hear_its_own_broadcast():
    broadcast = LINK / IP(src="10.0.1.2", dst="10.0.1.255") / UDP()
    looped, unheard = "ip_mc_output dev_loopback_xmit netif_rx", ("NO_SOCKET", "udp_rcv")
    assert is_routine(broadcast, unheard, looped)
    assert not is_routine(broadcast, unheard) and not is_routine(STREAM, unheard, looped)


@pytest.mark.parametrize(
    ("seq", "expected", "routine"), [(99, 100, True), (2**32 - 1, 0, True), (900, 100, False)]
)
def test_an_older_kernels_one_reason_is_told_apart_by_the_sequence_number(seq, expected, routine):
    seen = {"tcp_send_dupack": {"seq": seq, "expected": expected}}
    drop = ("TCP_INVALID_SEQUENCE", "tcp_validate_incoming")
    assert is_routine(segment(), drop, "tcp_v4_do_rcv tcp_send_dupack", seen=seen) == routine


def test_a_probe_has_one_byte_at_most():
    for reason in ("TCP_OLD_DATA", "TCP_ZEROWINDOW"):
        assert is_routine(segment(payload=b"x"), (reason, "tcp_data_queue"))
    assert not is_routine(segment(payload=b"xx"), ("TCP_ZEROWINDOW", "tcp_data_queue"))


def test_an_old_timestamp_in_time_wait_is_routine_only_on_a_bare_ack():
    arguments = ("TCP_RFC7323_TW_PAWS", "tcp_v4_rcv"), "tcp_timewait_state_process"
    assert is_routine(segment(), *arguments)
    assert not is_routine(segment("S"), *arguments) and not is_routine(segment(payload=b"xx"), *arguments)


@pytest.mark.parametrize("reason", ["TCP_OLD_DATA", "TCP_OFOMERGE", "TCP_OFO_DROP"])
def test_a_duplicate_that_tcp_has_compared_with_what_it_holds(reason):
    verdict = verdict_of("tcp_v4_do_rcv", (reason, "tcp_data_queue"), frame=bytes(segment("FA", b"xx")))
    assert (verdict.cause, verdict.routine) == ("tcp-duplicate", True)


@pytest.mark.parametrize("syn", [1000, 2**32 - 50])
@pytest.mark.parametrize(
    ("reason", "flags", "start", "end", "routine"),
    [
        ("TCP_OLD_SEQUENCE", "A", 1, 11, True),
        ("TCP_OLD_SEQUENCE", "A", -20, -10, False),
        ("TCP_OLD_SEQUENCE", "A", 0, 10, False),
        ("TCP_RFC7323_PAWS", "FA", 91, 101, True),
        ("TCP_RFC7323_PAWS", "FA", 91, 102, False),
        ("TCP_CLOSE", "FA", 91, 101, True),
        ("TCP_CLOSE", "A", 101, 111, False),
        ("TCP_CLOSE", "RA", 91, 101, False),
        ("TCP_TOO_OLD_ACK", "A", 101, 111, False),
        ("TCP_INVALID_SYN", "SA", 0, 1, True),
        ("TCP_INVALID_SYN", "S", 50, 51, False),
    ],
)
def test_any_other_must_lie_within_the_hundred_bytes_that_arrived(syn, reason, flags, start, end, routine):
    numbers = {"seq": start, "end_seq": end, "expected": 101}
    values = {name: (syn + each) % 2**32 for name, each in numbers.items()} | {"received": 100}
    frame = segment(flags, bytes(end - start - len(set(flags) & set("SF"))))
    arguments = frame, (reason, "tcp_validate_incoming"), "tcp_v4_do_rcv tcp_send_dupack tcp_drop_reason"

    assert is_routine(*arguments, seen={"tcp_send_dupack": values, "tcp_drop_reason": values}) == routine
    assert not is_routine(*arguments)


def test_an_error_that_finds_its_queue_full_is_lost():
    assert is_routine(UDP_FRAME, ("NOT_SPECIFIED", "inet_sock_destruct"), "sock_queue_err_skb")
    assert not is_routine(UDP_FRAME, ("NOT_SPECIFIED", "ip_icmp_error"), "sock_queue_err_skb")
