"""The kernel's reason reaches the explanation, where the cause stands for several."""

from pktrace.subsystems.core.reasons import SENTENCES
from tests.unit.streams import verdict_of


def test_no_two_reasons_are_explained_alike():
    said = {reason: verdict_of("ip_rcv", (reason, "somewhere")) for reason in SENTENCES}
    alike = {}
    for reason, verdict in said.items():
        assert verdict.explanation.endswith("."), reason
        alike.setdefault((verdict.headline, verdict.explanation), []).append(reason)
    assert [reasons for reasons in alike.values() if len(reasons) > 1] == [
        ["QDISC_DROP", "QDISC_DROP_GENERIC"],
        ["OVS_DROP_LAST_ACTION", "OVS_DROP_EXPLICIT"],
    ]


def test_a_reason_keeps_its_cause_and_gains_its_sentence():
    verdict = verdict_of("ip_rcv", ("TCP_MD5UNEXPECTED", "tcp_v4_rcv"))
    assert verdict.cause == "tcp-authentication"
    assert verdict.explanation.startswith("It has a TCP-MD5 signature, and the socket has no key")

    verdict = verdict_of("ip_rcv", ("TAP_FILTER", "tun_net_xmit"))
    assert "filter of the tun or tap device" in verdict.explanation
