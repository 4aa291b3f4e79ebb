"""Logs come in any order, in parts, or not at all. Each packet is still reported once."""

import random
from itertools import permutations

from pktrace import abi
from pktrace.packets.families import MAX_MEMBERS, PATIENCE_NS, Families
from pktrace.packets.gather import Gatherer
from pktrace.stream.records import Kind
from tests.unit.streams import analyse, batch, end, event, log, start, tick

ALIVE = abi.END_NOT_YET


def tree(parents):
    """The logs of a family, from each member's parent. The root comes first, and has 0."""
    root, counts = next(iter(parents)), list(parents.values())
    return [log(n, root=root, parent=parent, children=counts.count(n)) for n, parent in parents.items()]


def random_parents(rng, root):
    size = rng.randint(1, 9)
    return {root + at: root + rng.randrange(at) if at else 0 for at in range(size)}


def numbers(logs):
    return [each.id for each in logs]


def incomplete(logs):
    return [each.id for each in logs if each.flags & abi.PACKET_INCOMPLETE]


def abandoned_in_time(families):
    return [logs for step in range(1, 5) for logs in families.tick(step * PATIENCE_NS)[1]]


def test_every_order_of_arrival_ends_a_family_at_its_last_member():
    for order in permutations(tree({1: 0, 2: 1, 3: 1, 4: 2, 5: 4})):
        families = Families()
        *earlier, last = map(families.add, order)
        assert earlier == [None] * 4
        assert (numbers(last), incomplete(last), families.finish(set())) == ([1, 2, 3, 4, 5], [], [])


def test_interleaved_families_come_whole_and_once():
    rng = random.Random(1)
    shapes = [random_parents(rng, root) for root in range(1, 3000, 10)]
    logs = [each for parents in shapes for each in tree(parents)]
    rng.shuffle(logs)
    families = Families()
    assert sorted(map(numbers, filter(None, map(families.add, logs)))) == [list(shape) for shape in shapes]
    assert (abandoned_in_time(families), families.finish(set()), incomplete(logs)) == ([], [], [])


def test_a_lost_member_is_given_up_on_and_its_nearest_relatives_are_marked():
    rng = random.Random(2)
    for _ in range(200):
        parents = random_parents(rng, 1)
        lost = rng.choice(list(parents))
        logs, families = [each for each in tree(parents) if each.id != lost], Families()
        rng.shuffle(logs)
        assert not any(map(families.add, logs))
        reported = [each for family in abandoned_in_time(families) for each in family]
        assert numbers(reported) == [number for number in parents if number != lost]
        assert incomplete(reported) == [n for n in parents if lost == parents[n] or n == parents[lost]]
        assert families.finish(set()) == []


def test_one_jump_of_the_clock_does_not_give_a_family_up():
    families, (parent, child) = Families(), tree({1: 0, 2: 1})
    families.add(parent)
    assert [families.tick(1), families.tick(100 * PATIENCE_NS)] == [([], [])] * 2
    assert numbers(families.add(child)) == [1, 2]


def test_a_waiting_member_is_announced_once_and_waited_for():
    families, (parent, child) = Families(), tree({1: 0, 2: 1})
    families.add(parent)
    announced = []
    for step in range(1, 9):
        families.add_waiting(log(2, root=1, parent=1, ending=ALIVE))
        waiting, abandoned = families.tick(step * PATIENCE_NS)
        announced += map(numbers, waiting)
        assert not abandoned
    assert announced == [[1, 2]]
    assert families.add(child) == [parent, child]


def test_an_endless_family_is_cut():
    families = Families()
    results = [families.add(log(2 + at, root=1, parent=1)) for at in range(MAX_MEMBERS)]
    assert [len(logs) for logs in results if logs] == [MAX_MEMBERS]


def test_parts_join_into_one_path():
    rng = random.Random(3)
    for _ in range(50):
        families, functions, times, time = Families(), [], [], 1000
        for left in reversed(range(rng.randint(1, 5))):
            hops = [rng.randrange(1, 2000) for _ in range(rng.randint(1, 20))]
            ending = ALIVE if left else abi.END_FREED
            result = families.add(log(1, hops, first_hop=len(functions), time=time, ending=ending))
            functions += hops
            times += range(time, time + 10 * len(hops), 10)
            time += rng.choice([1000, 1 << 33])
        (whole,) = result
        assert (whole.first_hop, list(whole.functions())) == (0, functions)
        assert [whole.time + offset for offset in whole.offsets] == times


def test_a_path_with_a_missing_part_keeps_its_end_and_is_incomplete():
    parts = (
        event(1, [1, 2], ending=ALIVE),
        event(1, [5], first_hop=4, ending=ALIVE),
        event(1, [6], first_hop=5),
    )
    (packet,), _ = analyse(start(), batch(*parts), end())
    assert ([hop.function for hop in packet.hops], packet.complete) == (["function-5", "function-6"], False)


def test_at_the_end_a_waiting_packet_is_pending_only_if_it_is_still_alive():
    names = {"functions": {1: ["neigh_resolve_output", "s32"]}}
    waiting = batch(event(1, ending=ALIVE), event(2, ending=ALIVE), kind=Kind.WAITING)
    packets, summary = analyse(start(names), waiting, tick(1), end(alive=[1], ring_full=1))
    assert [(p.id, p.verdict.kind, p.complete) for p in packets] == [
        (1, "pending", True),
        (2, "unknown", False),
    ]
    assert (summary.lost.packets, summary.lost.events, summary.complete) == (0, 1, False)


def test_with_drops_only_a_healthy_packet_that_once_waited_hides_no_loss():
    """The kernel never sends the end of such a packet."""
    waiting = batch(*(event(number, ending=ALIVE) for number in range(1, 6)), kind=Kind.WAITING)
    _, summary = analyse(start(drops_only=True), waiting, tick(1), end(ring_full=3))
    assert (summary.lost.packets, summary.lost.events) == (3, 0)


def test_with_drops_only_the_details_of_healthy_packets_are_forgotten():
    pipeline, dump = Gatherer(), b"x" * 4000
    pipeline.feed(start(drops_only=True, details=["skb"]))
    for number in range(1, 200):
        heads = (abi.DETAIL_EVENT.pack((abi.EVENT_DETAIL, abi.DETAIL_SKB, hop, number)) for hop in range(66))
        pipeline.feed(batch(*(head + dump for head in heads)))
    kept = sum(len(extras.details) for extras in pipeline._extras.values()) * len(dump)
    assert kept < 32 << 20
