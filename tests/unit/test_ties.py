"""Retransmissions, against a model that counts bytes without ever wrapping."""

import random

import pytest

from pktrace.model import Verdict
from pktrace.packets.ties import Retransmissions, Stragglers
from tests.unit import builders as b
from tests.unit.builders import WEB, headers

WRAP = 1 << 32


def segment(seq, size, flags="A", flow=WEB):
    return headers(flow, flags, seq=seq % WRAP, payload=size)


def attempts(*segments):
    seen = Retransmissions()
    return [seen.first_attempt(number, each, "client") for number, each in enumerate(segments, 1)]


@pytest.mark.parametrize("first", [0, WRAP // 2 - 3000, WRAP - 3000, WRAP - 1])
def test_a_repeat_is_tied_to_the_first_carrier_of_its_first_byte(first):
    rng = random.Random(first)
    segments, expected, carrier, top = [], [], {}, first
    for number in range(1, 200):
        if top > first and rng.random() < 0.3:
            start = rng.randrange(first, top)
            size = rng.randint(1, min(top - start, 200))
        else:
            start, size = top, rng.randint(1, 200)
            top += size
        segments.append(segment(start, size))
        expected.append(carrier.get(start))
        for byte in range(start, start + size):
            carrier.setdefault(byte, number)
    assert attempts(*segments) == expected


def test_new_bytes_in_a_repeat_count_as_sent():
    assert attempts(segment(0, 100), segment(0, 200), segment(100, 100)) == [None, 1, 2]


def test_syn_and_fin_take_a_number_and_a_bare_ack_does_not():
    syn, ack, fin = segment(WRAP - 1, 0, "S"), segment(0, 0), segment(0, 0, "FA")
    assert attempts(syn, syn, ack, ack, fin, fin) == [None, 1, None, None, None, 5]


def test_a_late_segment_that_fills_a_hole_is_no_repeat():
    late = segment(100, 100)
    assert attempts(segment(0, 100), segment(200, 100), late, late) == [None, None, None, 3]


def test_another_flow_or_namespace_is_no_repeat():
    seen = Retransmissions()
    assert seen.first_attempt(1, segment(0, 9), "client") is None
    assert seen.first_attempt(2, segment(0, 9), "server") is None
    assert seen.first_attempt(3, segment(0, 9, flow=WEB._replace(sport=1)), "client") is None


def test_a_packet_that_is_reported_twice_does_not_repeat_itself_or_a_later_one():
    seen = Retransmissions()
    assert [seen.first_attempt(n, segment(0, 9), None) for n in (5, 5, 3, 7)] == [None, None, None, 3]


@pytest.mark.parametrize(
    "drop",
    [
        Verdict("dropped", "server", cause="no-socket", subcause="no-connection"),
        Verdict("dropped", "server", reason="TCP_RFC7323_TW_PAWS", cause="tcp-invalid"),
    ],
)
def test_a_straggler_is_known_though_thousands_of_connections_have_ended_since(drop):
    stragglers, fin = Stragglers(), b.headers(info="FA")
    arrived = b.packet(headers=fin, last_headers=fin)
    for port in range(b.WEB.sport, b.WEB.sport + 10_000):
        arrived.last_headers = fin._replace(flow=b.WEB._replace(sport=port))
        stragglers.review(arrived)

    def is_routine(headers):
        stragglers.review(packet := b.packet(verdict=drop, headers=headers, last_headers=headers))
        return packet.verdict.routine

    assert is_routine(fin)
    assert not is_routine(fin._replace(payload_length=1))
    assert not is_routine(fin._replace(flow=b.WEB._replace(sport=1)))
