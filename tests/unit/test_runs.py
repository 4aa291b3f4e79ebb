"""Sequence numbers that the kernel has counted, and of which the reader gets only some segments."""

import random
from types import SimpleNamespace

import pytest

from pktrace import abi
from pktrace.flows.sequence import SequenceSpace
from pktrace.packets.headers import SEQUENCE_SPACE

SIZE = 1000


class Segment:
    def __init__(self, seq, time_ns, since=None, kind="sent"):
        self.headers = SimpleNamespace(tcp_seq=seq % SEQUENCE_SPACE)
        self.time_ns, self.is_local, self.verdict = time_ns, True, SimpleNamespace(kind=kind)
        self.run = None if since is None else abi.RunNote(since % SEQUENCE_SPACE, 0, 0)


def enter(segments):
    """The space, and the retransmissions that it has found."""
    first, *others = segments
    space = SequenceSpace(first, first.headers.tcp_seq, SIZE)
    return space, [found for each in others for found in space.add(each, each.headers.tcp_seq, SIZE)]


@pytest.mark.parametrize("seed", range(100))
def test_runs_in_any_order_fill_the_space_and_are_no_retransmissions(seed):
    rng, reported = random.Random(seed), []
    start = since = rng.choice((0, SEQUENCE_SPACE - 50 * SIZE))
    for number in range(200):
        seq = start + number * SIZE
        if rng.random() < 0.05:
            reported += [Segment(seq - SIZE, number - 1, since)] * (since < seq) + [Segment(seq, number)]
            since = seq + SIZE
        elif rng.random() < 0.1 or number == 199:
            reported.append(Segment(seq, number, since))
    rng.shuffle(reported)
    again = [Segment(start + number * SIZE, 1000 + number) for number in rng.sample(range(200), 5)]

    space, found = enter(reported + again)
    assert (space.used, space.next, space.holes) == (200 * SIZE, (start + 200 * SIZE) % SEQUENCE_SPACE, {})
    assert found == again


def test_a_retransmission_that_is_dropped_while_its_original_waits_is_found_by_the_run():
    again = Segment(5 * SIZE, 20, kind="dropped")
    _, found = enter([Segment(0, 0), again, Segment(7 * SIZE, 7, SIZE), Segment(9 * SIZE, 9, SIZE)])
    assert found == [again]


def test_a_retransmission_counts_once_though_its_original_is_reported_after_it():
    again, twice = Segment(SIZE, 10), Segment(SIZE, 20)
    _, found = enter([Segment(0, 0), Segment(2 * SIZE, 2), again, Segment(SIZE, 1, kind="dropped"), twice])
    assert found == [again, twice]
