"""A flood of one kind of drop leaves the queue and the time to the others."""

import contextlib
import random
import threading
from types import SimpleNamespace

import pytest

from pktrace import abi, typed
from pktrace.collect.queries import budget, rules
from pktrace.collect.queries import host as inquiry
from pktrace.collect.queries import thread as detour
from pktrace.collect.queries.budget import BURST_SECONDS, SHARE, Budget
from pktrace.collect.queries.thread import MAX_WAITING, ROUND, QueryThread
from pktrace.stream.records import Kind, Names, Start, Traced, events_in
from tests.unit.streams import analyse, batch, end, event, note, packed, start
from tests.unit.test_repeats import records_of

NAMES = {
    "functions": {1: Traced("nft_do_chain")},
    "reasons": {8: "NETFILTER_DROP", 3: "NO_SOCKET"},
    "symbols": {100: "nf_hook_slow+0x1/0x9", 200: "tcp_v4_rcv+0x1/0x9"},
}
FIREWALL, CLOSED_PORT = {"reason": 8, "location": 100}, {"reason": 3, "location": 200}
TEXT = "tcp dport 5432 drop"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def spend(shared, clock, kind, seconds):
    if is_allowed := shared.allows(kind):
        with shared.spending(kind):
            clock.now += seconds
    return seconds * is_allowed


@pytest.mark.parametrize("floods", [1, 2, 8])
def test_floods_share_the_time_and_leave_some_for_a_newcomer(clock, floods):
    rng, shared, began = random.Random(floods), Budget(), clock.now
    spent = dict.fromkeys(range(floods), 0.0)
    for turn in range(20_000):
        kind = rng.randrange(floods)
        spent[kind] += spend(shared, clock, kind, 0.01 * (1 + kind))
        clock.now += 0.02
        assert shared.allows(("new", turn))
    earned = SHARE * (clock.now - began)

    assert earned + BURST_SECONDS - 0.1 < sum(spent.values()) < earned + 2 * BURST_SECONDS
    assert max(spent.values()) < 1.5 * min(spent.values())


def test_no_number_of_kinds_gets_more_than_twice_the_burst(clock):
    shared = Budget()
    spent = sum(spend(shared, clock, kind, 0.05) for kind in range(2000))
    assert spent * (1 - SHARE) == pytest.approx(2 * BURST_SECONDS, abs=0.1)


def dropped(number, where, cookie=1):
    notes = note(abi.NOTE_PLACE, 0, abi.PLACE_NOTE, netns=cookie, netns_cookie=cookie)
    notes += note(abi.NOTE_DROP, 1, abi.DROP_NOTE, **where)
    return event(number, ending=abi.END_DROPPED, notes=notes, flags=abi.PACKET_MATCHED | abi.PACKET_ASKS)


def rule_met(number, handle):
    fields = {"id": number, "family": 1, "netns_cookie": 1, "handle": handle, "generation": handle}
    return packed(abi.RULE_EVENT, kind=abi.EVENT_RULE, **fields) + b"fw\0f\0"


class Collector:
    """Uses a detour. The inquiry stands still until `packets`, as behind a slow lookup."""

    def __init__(self, monkeypatch):
        self.stream, self._may_go = [start(NAMES)], threading.Event()
        consider = inquiry.HostQueries.consider
        monkeypatch.setattr(
            inquiry.HostQueries, "consider", lambda *each: self._may_go.wait() and consider(*each)
        )
        monkeypatch.setattr(inquiry, "_inside", lambda _inode: contextlib.nullcontext())
        monkeypatch.setattr(rules.Listings, "_listed", lambda *_: TEXT)
        self.position = 1
        self.detour = QueryThread(
            typed.loads(Start, self.stream[0].payload), lambda *_: self.position, lambda: None
        )

    def drop(self, number, where, handle=0, cookie=1):
        if handle:
            self.stream.append(batch(rule_met(number, handle)))
            self.detour.tell(rule_met(number, handle))
        if not (is_held := self.detour.hold(log := dropped(number, where, cookie), number)):
            self.stream.append(batch(log))
        return is_held

    def packets(self):
        self._may_go.set()
        self.released = list(self.detour.records(patient=True))
        self.detour.close()
        return analyse(*self.stream, *self.released, end())[0]

    def order(self):
        records = (each.payload for each in self.released if each.kind == Kind.EVENTS)
        return [abi.PACKET_EVENT.read(data, at).id for data in records for at, _ in events_in(data)]


@pytest.fixture
def collector(monkeypatch):
    return Collector(monkeypatch)


@pytest.mark.parametrize(
    "flood", [(CLOSED_PORT,), (FIREWALL, 7), (FIREWALL, 0, 2)], ids=["scan", "another rule", "elsewhere"]
)
def test_a_rule_is_read_at_once_behind_a_flood_that_fills_the_queue(collector, monkeypatch, flood):
    monkeypatch.setattr(detour, "MAX_WAITING", limit := MAX_WAITING // 8)
    held = [collector.drop(number, *flood) for number in range(1, 5 * limit)]
    assert collector.drop(last := 5 * limit, FIREWALL, handle=2)
    assert collector.detour.oldest_time == 1
    packets = collector.packets()

    assert sum(held) == limit and len(packets) == last
    assert [each.verdict.rule.text for each in packets if each.id == last] == [TEXT]
    assert collector.order() == [*range(1, ROUND + 1), last, *range(ROUND + 1, limit + 1)]
    assert [each.kind for each in collector.released].count(Kind.NOTICE) == 1


def test_a_rule_is_read_after_a_flood_has_used_up_its_time(collector, clock):
    kind = (detour.kind_of(dropped(1, CLOSED_PORT)),)
    while spend(collector.detour._budget, clock, kind, 0.1):
        pass

    assert not collector.drop(1, CLOSED_PORT) and collector.drop(2, FIREWALL, handle=2)
    assert collector.packets()[-1].verdict.rule.text == TEXT


def test_a_few_drops_of_several_kinds_keep_their_order(collector):
    rng = random.Random(1)
    for number in range(1, ROUND):
        collector.drop(number, rng.choice([FIREWALL, CLOSED_PORT]), cookie=rng.randint(1, 3))
    collector.packets()

    assert collector.order() == list(range(1, ROUND))
    assert Kind.NOTICE not in [each.kind for each in collector.released]


def test_a_rule_without_a_text_has_its_one_reason(collector):
    collector.position = 0
    collector.drop(1, FIREWALL, handle=2)
    [packet] = collector.packets()

    assert (packet.verdict.subcause, packet.verdict.rule.why_no_text) == ("text-unknown", "changed")
    assert packet.verdict.explanation == "The rule was replaced or deleted before its text could be read."


def test_a_recording_that_gives_no_reason_gets_none():
    [packet], _ = analyse(start(NAMES), batch(rule_met(1, 2), dropped(1, FIREWALL)), end())
    assert (packet.verdict.subcause, packet.verdict.explanation) == ("text-unknown", "")


def test_a_segment_that_tcp_frees_as_a_drop_makes_the_detour_only_once(collector):
    first, *records = records_of("probe")
    thread = QueryThread(typed.loads(Start, first.payload), lambda *_: 1, lambda: None)
    for record in records:
        if record.kind == Kind.NAMES:
            thread.tell(typed.loads(Names, record.payload))
    data = b"".join(record.payload for record in records if record.kind == Kind.EVENTS)
    logs = [data[at : at + size] for at, size in events_in(data) if data[at] == abi.EVENT_PACKET]
    packets = analyse(first, *records)[0]
    number = next(
        p.id for p in packets if p.verdict.kind == "delivered" and p.hops._log.ending == abi.END_DROPPED
    )
    freed = next(log for log in logs if abi.PACKET_EVENT.read(log).id == number)
    assert thread.hold(freed, 1) and collector.drop(1, CLOSED_PORT)
    collector._may_go.set()
    for each in (thread, collector.detour):
        assert list(each.records(patient=True))
    assert not thread.hold(freed, 2) and collector.drop(2, CLOSED_PORT)
    thread.close()
