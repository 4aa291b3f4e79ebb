"""The causes, what they need, and verdicts on paths that need a physical card or an overload."""

import errno
import re
from collections import Counter
from string import Formatter

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import ICMPv6EchoRequest, IPv6
from scapy.layers.l2 import Ether

from pktrace import abi
from pktrace.packets.verdicts import OUTCOMES
from pktrace.subsystems.framework.declarations import CAUSES
from scripts import generate_causes
from tests.unit.streams import packed, verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
FRAMES = [
    b"",
    bytes(LINK / IP(src="10.0.1.2", dst="10.0.2.2") / TCP()),
    bytes(LINK / IPv6(src="fd00::1", dst="fd00::2") / ICMPv6EchoRequest()),
]
BY_REASON = {reason: cause for cause in CAUSES for reason in sorted(cause.reasons.exact)}
BY_PLACE = {place: cause for cause in CAUSES for place in sorted(cause.places.exact)}
KMODS = "--kmods leaves out it"


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("dev", ["eth0", ""])
def test_a_causes_texts_are_filled_in_whatever_is_known(frame, dev):
    drops = [
        *((reason, "somewhere") for reason in BY_REASON),
        *(("NOT_SPECIFIED", place) for place in BY_PLACE),
    ]
    for drop in drops:
        verdict = verdict_of("ip_rcv", drop, frame=frame, dev=dev)
        text = f"{verdict.headline} {verdict.explanation} {verdict.check or ''}"
        assert verdict.kind == "dropped"
        assert not any(leftover in text for leftover in ("{", "}", "None")), text


def test_every_explanation_is_a_sentence_whose_words_have_names():
    for cause in CAUSES:
        assert cause.explanation[-1:] in ("", ".", "}"), cause.explanation
        for text in (cause.headline, cause.explanation, cause.check or ""):
            assert all(name is None or name.isidentifier() for _, name, _, _ in Formatter().parse(text)), text


def test_a_devices_name_is_not_taken_for_a_format():
    assert verdict_of("ip_rcv", ("DEV_READY", "somewhere"), dev="{dst}{").headline == "because {dst}{ is down"


def test_no_reason_or_place_has_two_causes_and_no_two_causes_one_name():
    counts = Counter(name for cause in CAUSES for name in (*cause.reasons.exact, *cause.places.exact))
    counts.update((cause.name, cause.subcause) for cause in CAUSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_manual_lists_exactly_the_causes_of_the_code():
    text = generate_causes.PAGE.read_text()
    assert text == generate_causes.page(), "run ./check format"
    rows = re.findall(r"(?m)^\| `(\w+)` \| (.*) \|$", text.partition("## Other verdicts")[2])[1:]
    assert {kind: set(re.findall("`([a-z-]+)`", causes)) for kind, causes in rows} == {
        kind: set(causes) for kind, causes in OUTCOMES.items()
    }


def test_a_reason_states_its_cause_and_a_function_only_suggests_it():
    for reason, cause in BY_REASON.items():
        verdict = verdict_of("ip_rcv", (reason, "somewhere"))
        assert (verdict.cause, verdict.reason, verdict.inferred) == (cause.name, reason, False)
    for function, cause in BY_PLACE.items():
        verdict = verdict_of("ip_rcv", ("NOT_SPECIFIED", function))
        assert (verdict.cause, verdict.function, verdict.inferred) == (cause.name, function, True)


def by_policy(policy=abi.POLICY_WITHOUT_COUNTER, family=1, names=b"fw\0forward\0", **more):
    rule = packed(abi.RULE_EVENT, kind=abi.EVENT_RULE, family=family, hook=2, policy=policy, id=1) + names
    return verdict_of(
        "ip_forward nf_hook_slow nft_do_chain", ("NETFILTER_DROP", "nft_do_chain"), before=[rule], **more
    )


def test_a_policy_is_only_ever_inferred():
    verdict = by_policy()
    assert (verdict.cause, verdict.inferred, verdict.rule.policy) == ("firewall-policy", True, True)


@pytest.mark.parametrize(
    ("policy", "left_out", "wanted"),
    [
        (abi.POLICY_COUNTED, "nft_match_eval", ("firewall-policy", None)),
        (abi.POLICY_NOT_REACHED, "nft_match_eval", ("firewall-rule", "unprobed-match")),
        (abi.POLICY_NOT_REACHED, "", ("firewall", None)),
        (abi.POLICY_WITHOUT_COUNTER, "nft_match_eval", ("firewall", "policy-or-match")),
        (abi.POLICY_WITHOUT_COUNTER, "nft_match_eval nft_target_eval_xt", ("firewall-policy", None)),
        (abi.POLICY_WITHOUT_COUNTER, "", ("firewall-policy", None)),
    ],
)
def test_where_matches_are_not_probed_only_its_counter_shows_a_policy(policy, left_out, wanted):
    verdict = by_policy(policy, 2, b"filter\0FORWARD\0", left_out=left_out.split())
    assert (verdict.cause, verdict.subcause) == wanted
    assert bool(verdict.rule) == (verdict.cause == "firewall-policy")


def test_a_policy_is_not_blamed_where_a_rule_may_have_gone_unseen():
    verdict = by_policy(untraced={"nft_reject_inet_eval": KMODS})
    assert (verdict.cause, verdict.rule, verdict.untraced) == ("firewall", None, ("nft_reject_inet_eval",))
    assert f"without nft_reject_inet_eval: {KMODS}." in verdict.explanation

    verdict = by_policy(flags=abi.PACKET_INCOMPLETE)
    assert (verdict.cause, verdict.rule) == ("firewall", None)
    assert "pktrace missed events of this packet" in verdict.explanation


def test_a_packet_is_called_consumed_only_if_all_that_could_say_otherwise_was_traced():
    assert verdict_of("ip_rcv").kind == "consumed"
    for more in ({"untraced": {"br_handle_frame": KMODS}}, {"flags": abi.PACKET_INCOMPLETE}):
        verdict = verdict_of("ip_rcv", **more)
        assert (verdict.kind, verdict.cause) == ("unknown", "not-traced")


def test_what_another_subsystem_lacks_does_not_weaken_a_clear_verdict():
    verdict = verdict_of("ip_rcv", ("IP_RPFILTER", "ip_rcv_finish"), untraced={"br_forward": KMODS})
    assert (verdict.cause, verdict.untraced) == ("rp-filter", ())


@pytest.mark.parametrize(
    "place", ["bpf_trampoline_6442", "before_it+0x10/0x10", "before_it+0x9/0x9 [module]"]
)
def test_a_return_probe_is_never_a_drops_place(place):
    verdict = verdict_of("ip_rcv dst_discard kfree_skb_reason", ("NOT_SPECIFIED", place))
    assert (verdict.function, verdict.cause) == ("dst_discard", "no-route")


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
    verdict = verdict_of("kfree_skb", ("NOT_SPECIFIED", "skb_release_data"), flags=abi.PACKET_INCOMPLETE)
    assert verdict.kind != "dropped"


@pytest.mark.parametrize("function", ["wg_prev_queue_enqueue", "pneigh_enqueue", "macvlan_broadcast_enqueue"])
def test_not_every_queue_is_a_qdisc(function):
    assert verdict_of(f"ip_rcv {function}", ("NOT_SPECIFIED", function)).cause != "qdisc"


def test_a_packet_is_sent_once_a_driver_has_it():
    path = "__dev_queue_xmit fq_codel_enqueue"
    assert verdict_of(path, ending=abi.END_REUSED).kind == "unknown"
    assert verdict_of(f"{path} dev_hard_start_xmit ixgbe_xmit_frame napi_consume_skb").kind == "sent"
