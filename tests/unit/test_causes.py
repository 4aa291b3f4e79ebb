"""The table of causes, and verdicts on paths that need a physical card or an overload."""

import errno
from collections import Counter

import pytest

from pktrace.analysis import drops
from pktrace.analysis.causes import BY_FUNCTION, BY_REASON, CAUSES
from pktrace.analysis.story import Story
from pktrace.analysis.tables import Recent, Tables
from pktrace.model import Flow
from pktrace.stream import layout
from tests.unit.builders import WEB
from tests.unit.streams import log, note, verdict_of

FLOWS = [None, WEB, Flow("icmpv6", "fd00::1", None, "fd00::2")]


def story(dev):
    notes = note(layout.NOTE_PLACE, 0, layout.PLACE.pack(7, 1, dev, 0, 0, 0))
    notes += note(layout.NOTE_DROP, 1, layout.DROP.pack(2, 0, 1400, 0, 0))
    return Story(log(1, notes=notes), Tables(), Recent(8))


@pytest.mark.parametrize("name", CAUSES)
def test_a_causes_texts_are_filled_in_whatever_is_known(name):
    for flow in FLOWS:
        for dev in (b"eth0", b""):
            verdict = drops.verdict_for(name, False, story(dev), flow, None, None)
            text = f"{verdict.headline} {verdict.explanation} {verdict.check or ''}"
            assert (verdict.kind, verdict.cause) == ("dropped", name)
            assert not any(leftover in text for leftover in ("{", "}", "None"))
            assert verdict.explanation[-1:] in ("", ".")


def test_a_devices_name_is_not_taken_for_a_format():
    verdict = drops.verdict_for("device-down", False, story(b"{dst}{"), WEB, None, None)
    assert verdict.headline == "because {dst}{ is down"


def test_no_reason_has_two_causes():
    counts = Counter(reason for cause in CAUSES.values() for reason in cause.reasons.split())
    assert set(counts.values()) == {1}


def test_a_reason_states_its_cause_and_a_function_only_suggests_it():
    for reason, cause in BY_REASON.items():
        verdict = verdict_of("ip_rcv", (reason, "somewhere"))
        assert (verdict.cause, verdict.reason, verdict.inferred) == (cause, reason, False)
    for function, cause in BY_FUNCTION.items():
        verdict = verdict_of("ip_rcv", ("NOT_SPECIFIED", function))
        assert (verdict.cause, verdict.function, verdict.inferred) == (cause, function, True)


def test_a_reason_of_a_future_kernel_is_passed_on():
    verdict = verdict_of("ip_rcv", ("BRAND_NEW", "somewhere"))
    assert (verdict.kind, verdict.cause, verdict.reason) == ("dropped", "other", "BRAND_NEW")


@pytest.mark.parametrize(
    ("error", "forwarding", "cause"),
    [
        (errno.ENETUNREACH, 1, "no-route"),
        (errno.EINVAL, 1, "blackhole-route"),
        (errno.EACCES, 1, "unreachable-route"),
        (errno.EHOSTUNREACH, 0, "forwarding-off"),
    ],
)
def test_the_route_tells_apart_what_the_kernel_gives_no_reason_for(error, forwarding, cause):
    verdict = verdict_of(
        "ip_rcv ip_error", ("NOT_SPECIFIED", "ip_error"), route_error=error, forwarding=forwarding
    )
    assert (verdict.cause, verdict.inferred) == (cause, True)


def test_a_piece_that_gro_chained_is_no_drop_when_its_head_is_freed():
    assert verdict_of("dev_gro_receive", ("NOT_SPECIFIED", "skb_release_data")).kind != "dropped"


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        ("icmpv6_echo_reply", "delivered"),
        ("icmpv6_notify", "delivered"),
        ("ndisc_rcv", "delivered"),
        ("", "dropped"),
    ],
)
def test_an_icmpv6_message_that_was_handled_is_no_drop_though_6_1_frees_it_as_one(handler, kind):
    assert verdict_of(f"ipv6_rcv icmpv6_rcv {handler}", ("NOT_SPECIFIED", "icmpv6_rcv")).kind == kind


def test_nor_is_it_when_an_overload_kept_it_from_being_followed():
    verdict = verdict_of("kfree_skb", ("NOT_SPECIFIED", "skb_release_data"), flags=layout.PACKET_INCOMPLETE)
    assert verdict.kind != "dropped"


@pytest.mark.parametrize("function", ["wg_prev_queue_enqueue", "pneigh_enqueue", "macvlan_broadcast_enqueue"])
def test_not_every_queue_is_a_qdisc(function):
    assert verdict_of(f"ip_rcv {function}", ("NOT_SPECIFIED", function)).cause != "qdisc"


def test_a_packet_is_sent_once_a_driver_has_it():
    path = "__dev_queue_xmit fq_codel_enqueue"
    assert verdict_of(path, ending=layout.END_REUSED).kind == "unknown"
    assert verdict_of(f"{path} dev_hard_start_xmit ixgbe_xmit_frame napi_consume_skb").kind == "sent"
