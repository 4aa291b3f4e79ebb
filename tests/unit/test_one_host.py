"""What a host says of a fault beyond its card."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP

from tests.unit import builders as b
from tests.unit.test_conclusions import BACK, THERE, causes, conclude, down, sent, up

DATAGRAM = THERE / UDP(sport=40000, dport=9000)


def test_a_datagram_without_a_reply_is_no_finding_and_is_not_passed_over():
    request = sent(1, DATAGRAM, sender=b.CURL)

    alone = conclude([request])

    assert not alone.findings and not alone.doubt and "no reply was seen" in alone.caveats[0]
    assert not conclude([request, sent(2, BACK / UDP(sport=9000, dport=40000), 2)]).caveats
    assert not conclude([request], seconds=0.5).caveats


@pytest.mark.parametrize(
    ("waited", "missing", "traced", "expected"),
    [
        (3, 14480, 0.1, ["full-size-stall"]),
        (3, 14480, 5, ["full-size-stall"]),
        (3, 100, 0.1, ["stalled"]),
        (3, 0, 0.1, []),
        (0.1, 14480, 0.1, []),  # it has only closed its side, and the reply may be on its way
    ],
)
def test_the_answer_to_a_fin_shows_what_never_came(waited, missing, traced, expected):
    handshake = [sent(1, up("S", 0), 0.01), sent(2, down("SA", 0, 1), 0.02), sent(3, up("A", 1, 1), 0.03)]
    closing = [
        sent(4, up("FA", 1, 1), waited, sender=b.CURL),
        sent(5, down("A", 1 + missing, 2), waited + 0.01),
    ]

    conclusion = conclude(handshake + closing, seconds=waited + traced)

    assert causes(conclusion) == expected and all(each.packets == 1 for each in conclusion.findings)


@pytest.mark.parametrize(("source", "says"), [("10.0.1.1", "Its next hop"), (THERE.dst, "port forward")])
def test_a_host_that_calls_itself_unreachable_passes_the_traffic_on(source, says):
    error = IP(src=source, dst=THERE.src) / ICMP(type=3, code=1) / DATAGRAM

    [finding] = conclude([sent(1, DATAGRAM), sent(2, error, 0.1)]).findings

    assert says in finding.explanation


@pytest.mark.parametrize("taken", [1000, 16_000_000, None])
def test_a_second_answer_with_another_sequence_number_is_no_data(taken):
    events = [sent(1, up("S", 0)), sent(2, up("S", 0), 1)]
    events += [sent(3, down("SA", 1000, 1), 1.01), sent(4, down("SA", 16_000_000, 1), 1.02)]
    if taken:
        events += [
            sent(5, up("A", 1, taken + 1), 1.03),
            sent(6, down("PA", taken + 1, 1) / b"hello", 1.04),
            sent(7, up("FA", 1, taken + 6), 1.05),
        ]

    [conversation] = conclude(events).conversations

    assert conversation.bytes == (0, 5 if taken else 0)
    assert (conversation.closing and conversation.closing.by) == ("client" if taken else None)
