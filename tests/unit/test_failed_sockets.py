"""The judgement of sockets' failures. The kernel tests have real ones."""

import random
import socket
from dataclasses import replace

import pytest

from pktrace import abi
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.findings.detectors.failures import judge_socket
from pktrace.findings.wording import finding_of
from pktrace.flows.coverage import Coverage
from pktrace.model import Flow
from pktrace.packets.failures import failure_of
from pktrace.packets.tables import Tables
from pktrace.session.selection import Selection

WHATS = [value for name, value in vars(abi).items() if name.startswith("FAILURE_") and type(value) is int]
_SHAPES = [value for name, value in vars(abi).items() if name.startswith("SHAPE_")]


def any_failure(rng, **fields):
    event = abi.FAILURE_EVENT.read(rng.randbytes(abi.FAILURE_EVENT.size))
    times = {
        name: rng.randrange(10**12) for name in ("waited", "since_sent", "since_received", "since_heard")
    }
    family = rng.choice((socket.AF_INET, socket.AF_INET6))
    event = event._replace(time=10**15, family=family, protocol=socket.IPPROTO_TCP, **times)
    return failure_of(event._replace(**fields), "here", 0, Tables())


def any_shape(rng):
    return sum(bit for bit in _SHAPES if rng.random() < 0.3)


def test_the_kind_alone_says_whether_a_failure_is_harmless():
    """A watch has the kernel send no more of a kind whose first one was."""
    rng, answers = random.Random(1), set()
    for _ in range(2000):
        kind = {"what": rng.choice(WHATS), "shape": any_shape(rng)}
        [is_harmless] = {judge_socket([any_failure(rng, **kind)], lambda _: ()) is None for _ in range(3)}
        answers.add(is_harmless)
    assert answers == {True, False}


def test_any_failures_of_a_socket_can_be_put_into_words():
    rng, causes = random.Random(2), set()
    for _ in range(3000):
        whats = rng.choices([*WHATS, 200], k=rng.randint(1, 3))  # a damaged recording may have any
        failures = [any_failure(rng, what=what, shape=any_shape(rng)) for what in whats]
        if incident := judge_socket(failures, lambda _: ()):
            causes.add(finding_of(incident, 1, Coverage(())).cause)
    assert causes == {
        *("refused", "reset", "icmp-error", "no-free-port", "unanswered", "stalled", "full-size-stall"),
        *("unseen-loss", "zero-window", "no-route", "unreachable-route", "no-socket"),
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcp dst port 5432", ["10.0.2.2", "fd00::2"]),
        ("src host 10.0.2.2", ["10.0.2.2", "10.0.2.2"]),
        ("ip6 and port 5432", ["fd00::2"]),
        ("UDP.dport == 53", ["10.0.2.2"]),
        ("port 80", []),
    ],
)
def test_a_filter_on_a_recording_picks_a_socket_by_either_direction(text, expected):
    flows = (
        Flow("tcp", "10.0.1.2", 40000, "10.0.2.2", 5432),
        Flow("udp", "10.0.1.2", 40000, "10.0.2.2", 53),
        Flow("tcp", "fd00::1", 40000, "fd00::2", 5432),
    )
    failures = [replace(any_failure(random.Random(3)), flow=flow) for flow in flows]

    picked = Selection(matches=matcher(parse(text))).over(failures)

    assert [each.flow.dst for each in picked] == expected
