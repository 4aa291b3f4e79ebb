"""Pairing upcalls with what comes back, in the orders and overloads that a guest does not produce at will."""

import pytest

from pktrace.model import Family, Flow, Leg, Link, Packet, Summary, Tick, Verdict
from pktrace.packets import upcalls
from pktrace.packets.tables import Tables
from pktrace.subsystems.link.openvswitch import COMES_BACK, GOES_UP, MISS, WANTED
from tests.unit.builders import headers

SECOND = 10**9
PING, PONG = Flow("icmp", "10.0.0.1", None, "10.0.0.2"), Flow("icmp", "10.0.0.2", None, "10.0.0.1")


def family(number, function, verdict, seen, *, matched=True, waiting=False):
    legs = (Leg("host", "eth0", 0, (function,)),)
    packet = Packet(number, "node", number, matched, True, verdict, legs, (), (0,), seen, seen)
    return Family([packet], waiting)


def up(number, seen=None, subcause=MISS):
    return family(number, GOES_UP, Verdict("consumed", cause="upcall", subcause=subcause), seen or headers())


def back(number, seen=None, **more):
    return family(number, COMES_BACK, Verdict("delivered"), seen or headers(), **more)


def run(*events, watched=True):
    tables = Tables()
    tables.names.add(COMES_BACK)
    tables.with_evidence.update({COMES_BACK: None} if watched else {})
    stage = upcalls.Upcalls(tables)
    out = [each for event in (*events, Summary("x", 1, 1)) for each in stage.feed(event)]
    return [each.packets for each in out if isinstance(each, Family) and not each.waiting]


def kinds(families):
    return [[(packet.id, packet.verdict.kind) for packet in packets] for packets in families]


@pytest.mark.parametrize("order", [1, -1])
def test_the_two_become_one_family_whichever_ends_first(order):
    [(first, second)] = run(*[up(1), back(2)][::order], Tick(9 * SECOND))
    assert (first.links, second.links) == ((Link("continued-by", 2),), (Link("continues", 1),))


def test_of_two_alike_only_the_one_that_did_not_come_back_is_dropped():
    found = run(up(1), up(2, headers(ip_id=2)), back(3, headers(ip_id=2)), Tick(9 * SECOND))
    assert kinds(found) == [[(2, "consumed"), (3, "delivered")], [(1, "dropped")]]


def test_one_that_is_back_and_waits_somewhere_is_no_drop():
    [first], [second] = run(up(1), back(2, waiting=True), Tick(9 * SECOND), back(2))
    assert (first.verdict.kind, second.links) == ("consumed", (Link("continues", 1),))


def test_a_request_that_the_daemon_turns_into_its_reply_is_no_drop():
    request, reply = headers(PING, "echo-request"), headers(PONG, "echo-reply")
    found = run(up(1, request), back(2, reply, matched=False), Tick(9 * SECOND))
    assert kinds(found) == [[(1, "consumed"), (2, "delivered")]]


def test_a_request_is_not_paired_with_a_reply_that_is_reported_before_its_own_return():
    request, reply = headers(PING, "echo-request"), headers(PONG, "echo-reply")
    found = run(up(1, request), back(3, reply, matched=False), back(2, request), Tick(9 * SECOND))
    assert kinds(found) == [[(1, "consumed"), (2, "delivered")]]


def test_a_stranger_that_was_followed_for_its_likeness_is_not_shown():
    assert run(back(2, matched=False)) == []


def test_no_drop_is_claimed_without_grounds():
    assert kinds(run(up(1), Tick(SECOND // 10))) == [[(1, "pending")]]
    assert kinds(run(up(1), Tick(9 * SECOND, overflowed=1))) == [[(1, "consumed")]]
    assert kinds(run(up(1), Tick(9 * SECOND), watched=False)) == [[(1, "consumed")]]
    assert kinds(run(up(1, subcause=WANTED), Tick(9 * SECOND))) == [[(1, "consumed")]]


def test_a_storm_of_upcalls_is_held_in_bounded_memory_and_none_is_lost(monkeypatch):
    monkeypatch.setattr(upcalls, "MAX_HELD", 4)
    found = run(*(up(number) for number in range(1, 11)), Tick(9 * SECOND))
    assert [packets[0].verdict.kind for packets in found] == ["consumed"] * 6 + ["dropped"] * 4
