"""Packets that passed while the kernel skipped probes. tests/kernel/test_busy.py has real ones."""

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from pktrace import abi
from pktrace.expect.checker import Checker, parse_expectation
from pktrace.model import SKIPPED_HOPS, Lost, Verdict
from pktrace.subsystems.framework.declarations import DROP
from tests.unit import builders as b
from tests.unit.streams import verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="10.0.1.2", dst="10.0.2.2")
SEGMENT, DATAGRAM, PONG = (bytes(LINK / each) for each in (TCP(flags="A"), UDP() / "x", ICMP(type=0)))
ARRIVING = "netif_receive_skb raw_local_deliver"
QUEUED = f"{ARRIVING} tcp_v4_do_rcv tcp_queue_rcv"
UNSEEN_FREE = {"frame": SEGMENT, "ending": abi.END_REUSED, "skipped": None}
IN_GRO = "napi_gro_receive_entry dev_gro_receive tcp_gro_receive"
REASSEMBLING = "netif_receive_skb inet_frag_queue_insert inet_frag_reasm_prepare"
IN_GSO = "__dev_queue_xmit skb_segment"
IN_TIME_WAIT = f"{ARRIVING} tcp_timewait_state_process sk_skb_reason_drop"


def skipped_drop(reason):
    seen = {"sk_skb_reason_drop": {"stated_reason": 2}}
    return {"frame": SEGMENT, "skipped": 1, "ending": abi.END_FREED, "seen": seen, "stated_reason": reason}


@pytest.mark.parametrize(
    ("path", "drop", "more", "wanted"),
    [
        (ARRIVING, None, {"frame": SEGMENT}, ("delivered", "socket")),
        (ARRIVING, None, {"frame": DATAGRAM}, ("unknown", "not-traced")),
        (f"{ARRIVING} __udp_enqueue_schedule_skb", None, {"frame": DATAGRAM}, ("delivered", "socket")),
        (ARRIVING, ("TCP_RESET", "tcp_validate_incoming"), {"frame": SEGMENT}, ("unknown", "not-traced")),
        (ARRIVING, ("QUEUE_PURGE", "sk_stream_kill_queues"), {"frame": SEGMENT}, ("delivered", "socket")),
        (
            f"{ARRIVING} tcp_v4_do_rcv",
            ("QUEUE_PURGE", "sk_stream_kill_queues"),
            {"frame": SEGMENT, "skipped": None},
            ("delivered", "socket"),
        ),
        (ARRIVING, ("NOT_SPECIFIED", "tcp_rcv_state_process"), {"frame": SEGMENT}, ("delivered", "socket")),
        (f"{QUEUED} skb_free_head", None, UNSEEN_FREE, ("delivered", "socket")),
        (f"{QUEUED} sk_skb_reason_drop", None, UNSEEN_FREE, ("unknown", "end-lost")),
        (ARRIVING, ("NO_SOCKET", "udp_rcv"), {"frame": DATAGRAM}, ("dropped", "no-socket")),
        (
            ARRIVING,
            ("NO_SOCKET", "ping_rcv"),
            {"frame": PONG, "seen": {DROP: {"has_a_clone": 1}}},
            ("split", "raw-socket"),
        ),
        (
            f"{ARRIVING} sk_skb_reason_drop",
            None,
            {"frame": SEGMENT, "skipped": 1, "ending": abi.END_FREED},
            ("unknown", "end-lost"),
        ),
        (IN_TIME_WAIT, None, skipped_drop("NOT_SPECIFIED"), ("delivered", "socket")),
        (IN_TIME_WAIT, None, skipped_drop("TCP_CSUM"), ("dropped", "bad-checksum")),
        (
            f"{ARRIVING} tcp_v4_do_rcv sk_skb_reason_drop",
            None,
            skipped_drop("NOT_SPECIFIED"),
            ("unknown", "not-traced"),
        ),
        (f"{ARRIVING} sk_skb_reason_drop", None, skipped_drop("TCP_CSUM"), ("unknown", "end-lost")),
        (f"{IN_GRO} __napi_kfree_skb", None, {"ending": abi.END_FREED}, ("merged", "gro")),
        (IN_GRO, None, {"ending": abi.END_REUSED}, ("merged", "gro")),
        ("napi_gro_receive_entry", ("NOT_SPECIFIED", "skb_release_data"), {}, ("merged", "gro")),
        (f"{IN_GRO} netif_receive_skb", None, {}, ("unknown", "not-traced")),
        (IN_GRO, None, {"ending": abi.END_REUSED, "skipped": None}, ("unknown", "end-lost")),
        (IN_GRO, ("NOT_SPECIFIED", "gro_cleanup"), {}, ("dropped", "unspecified")),
        (
            f"{IN_GRO} sk_skb_reason_drop",
            None,
            {"skipped": 1, "ending": abi.END_FREED},
            ("unknown", "end-lost"),
        ),
        (f"{REASSEMBLING} kfree_skb_partial", None, {}, ("merged", "reassembled")),
        (
            f"{REASSEMBLING} raw_local_deliver",
            None,
            {"frame": SEGMENT},
            ("delivered", "socket"),
        ),
        (f"{IN_GSO} consume_skb", None, {}, ("split", "cut")),
        (IN_GSO, ("NOT_SPECIFIED", "validate_xmit_skb"), {}, ("dropped", "unspecified")),
    ],
)
def test_a_verdict_stands_only_on_what_was_seen(path, drop, more, wanted):
    verdict = verdict_of(path, drop, **{"skipped": 0, **more})

    assert (verdict.kind, verdict.cause) == wanted


@pytest.mark.parametrize(
    ("text", "verdict", "wanted"),
    [
        ("delivered", b.DELIVERED, "held"),
        ("no-drops", b.DELIVERED, "held"),
        ("no-findings", b.DELIVERED, "held"),
        ("delivered", b.FIREWALLED, "failed"),
        ("delivered", Verdict("split", cause="cut"), "undecided"),
        ("delivered", Verdict("merged", cause="gro"), "undecided"),
        ("through:ip_rcv", b.DELIVERED, "held"),
        ("through:ip_error", b.DELIVERED, "undecided"),
        ("not-through:ip_error", b.DELIVERED, "undecided"),
        ("<=1 through:ip_error", b.DELIVERED, "held"),
    ],
)
def test_missing_hops_leave_undecided_only_what_they_could_change(text, verdict, wanted):
    marked = b.family(1, verdict=verdict, complete=False, lacks_only_hops=True)
    lost = Lost(events=1, causes={SKIPPED_HOPS: 1})

    def outcome(**summary):
        events = b.trace(marked, complete=False, lost=lost, **summary)
        return b.play(Checker([parse_expectation(text)]), events).results()[0].outcome

    assert outcome() == wanted
    assert outcome(is_cut_off=True) == ("failed" if wanted == "failed" else "undecided")


@pytest.mark.parametrize(
    ("drop", "wanted"),
    [
        (("NOT_SPECIFIED", "tcp_v4_rcv"), "unknown"),  # as in TIME-WAIT
        (("TCP_RESET", "tcp_validate_incoming"), "unknown"),
        (("TCP_RFC7323_PAWS", "tcp_validate_incoming"), "unknown"),  # as a late ACK is
        (("NO_SOCKET", "tcp_v4_rcv"), "dropped"),
        (("NOT_SPECIFIED", "ip_forward"), "dropped"),
    ],
)
def test_a_segment_that_was_not_followed_is_no_drop_if_it_may_have_done_its_job(drop, wanted):
    assert verdict_of(DROP, drop, frame=SEGMENT, flags=abi.PACKET_INCOMPLETE).kind == wanted
