"""The patterns that turn packets away at a gate: never one that libpcap or scapy would pick."""

import random

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from pktrace import abi
from pktrace.filter.ebpf import sieve
from pktrace.filter.parse import parse
from tests.unit.filter_cases import random_expression, random_pcap_filters
from tests.unit.filter_support import frames


def passes(tree, packet):
    """As bpf/sieve.h has it; `packet` begins with its IP header."""
    family = sieve.IPV4 if packet[0] == 0x45 else sieve.IPV6
    patterns = sieve.patterns(tree, family)
    assert len(patterns) <= abi.SIEVE_PATTERNS
    words = int.from_bytes(packet[: 8 * family.words], "little")
    return any(words & mask == value for mask, value in patterns)


def is_plain(frame):
    is_ipv6 = (
        frame[12:14] == b"\x86\xdd" and len(frame) >= 62 and frame[20] in (6, 17, 58) and frame[14] >> 4 == 6
    )
    return is_ipv6 or (frame[12:15] == b"\x08\x00\x45" and len(frame) >= 38)


@pytest.mark.parametrize("seed", range(4))
def test_a_packet_that_matches_always_passes(seed):
    rng = random.Random(seed)
    filters = random_pcap_filters(rng, 60, vlan=False) + [random_expression(rng) for _ in range(40)]
    turned_away = 0
    for text, holds in filters:
        tree = parse(text)
        for frame in [*filter(is_plain, frames())][:40]:
            if not passes(tree, frame[14:]):
                turned_away += 1
                assert not holds(frame), (text, frame.hex())
    assert turned_away > 500


@pytest.mark.parametrize(
    "text",
    [
        "tcp port 80",
        "port 80",
        "TCP(dport=80)",
        "host 10.0.2.2 and port 80",
        "net 10.0.2.0/24",
        "TCP.dport in (80, 443)",
    ],
)
def test_the_usual_filters_turn_other_traffic_away(text):
    assert passes(parse(text), bytes(IP(src="10.0.1.2", dst="10.0.2.2") / TCP(sport=9, dport=80)))
    for network in (IP(src="10.0.1.2", dst="10.0.3.2"), IPv6(src="fd00::1", dst="fd00::2")):
        for transport in (TCP, UDP):
            assert not passes(parse(text), bytes(network / transport(sport=9, dport=81)))
