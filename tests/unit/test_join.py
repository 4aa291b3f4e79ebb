"""Joining packets across hosts."""

import itertools
import struct
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.expect.checker import Checker, parse_expectation
from pktrace.model import Change, Family, Flow, Lost, Notice, Tick
from pktrace.packets import join
from pktrace.packets.join import Joiner
from tests.unit import builders as b

SECOND = 10**9
OUT, IN = "host eth0: __ip_local_out dev_hard_start_xmit", "host eth0: netif_receive_skb ip_rcv"


class Hosts:
    """Feeds a joiner. Times are true seconds since the start, to which each host adds its skew."""

    def __init__(self, *skews):
        self.joiner = Joiner(len(skews))
        self.events = []
        self._skews = skews
        self._ids = itertools.count(1)
        for host in range(len(skews)):
            self.feed(host, replace(b.header(f"node{host}"), time_ns=self.clock(host, 0)))

    def clock(self, host, seconds):
        return b.START_NS + int((self._skews[host] + seconds) * SECOND)

    def feed(self, host, event):
        self.events += self.joiner.feed(host, event)

    def report(self, host, path, verdict, headers, at=0, number=None, **fields):
        number = number or next(self._ids)
        fields.update(host=f"node{host}", time_ns=self.clock(host, at))
        self.feed(host, b.family(number, path, verdict, headers=headers, **fields))
        return number

    def leave(self, headers, host=0, **fields):
        return self.report(host, OUT, b.SENT, headers, **fields)

    def arrive(self, headers, host=1, verdict=b.DELIVERED, **fields):
        return self.report(host, IN, verdict, headers, **fields)

    def tick(self, *times, hosts=None, **fields):
        for seconds in times:
            for host in hosts or range(len(self._skews)):
                self.feed(host, Tick(self.clock(host, seconds), **fields))

    def finish(self, **last_summary):
        for host in range(len(self._skews)):
            self.feed(host, b.summary(packets=1, **(last_summary if host else {})))
        self.events += self.joiner.finish()
        return self.events[-1]

    @property
    def families(self):
        return [event for event in self.events if isinstance(event, Family) and not event.waiting]

    @property
    def stories(self):
        return sorted([packet.id for packet in family.packets] for family in self.families)

    @property
    def packets(self):
        return [packet for family in self.families for packet in family.packets]

    @property
    def lost(self):
        return sorted(packet.id for packet in self.packets if packet.verdict.cause == "never-arrived")

    def outcome(self, text):
        return b.play(Checker([parse_expectation(text)]), self.events).results()[0].outcome


def test_a_packet_that_crosses_is_one_story_at_once():
    hosts = Hosts(0, -86400)
    hosts.arrive(b.headers(ttl=60))
    hosts.leave(b.headers())

    assert hosts.stories == [[2, 1]]
    heads = " ".join(b.story(hosts.families[0]).split())
    assert "node0 TCP 10.0.1.2:40312 > 10.0.2.2:80 [S], arrived as #1" in heads
    assert "node1 TCP 10.0.1.2:40312 > 10.0.2.2:80 [S], continues #2" in heads
    hosts.finish()
    assert hosts.outcome("1 delivered") == "held"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.booleans(), max_size=12), st.integers(-(10**8), 10**8), st.randoms(use_true_random=False))
def test_any_skew_and_any_order_give_the_true_pairs_and_the_true_losses(arrivals, skew, random):
    reports = [(n, False) for n in range(len(arrivals))] + [
        (n, True) for n, came in enumerate(arrivals) if came
    ]
    random.shuffle(reports)
    hosts = Hosts(0, skew)
    for n, arrives in reports:
        act = hosts.arrive if arrives else hosts.leave
        act(b.headers(b.DNS, ip_id=n + 1), at=n / 100, number=n + 1 + 100 * arrives)
    hosts.tick(1, 5)

    assert hosts.stories == [[n, n + 100] if came else [n] for n, came in enumerate(arrivals, 1)]
    assert hosts.lost == [n for n, came in enumerate(arrivals, 1) if not came]


def test_a_loss_is_said_only_once_the_other_host_has_had_time_on_its_own_clock():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers(), at=60)
    hosts.tick(61, 99, hosts=[0])
    hosts.tick(61, hosts=[1])
    assert hosts.families == []

    hosts.tick(65, hosts=[1])
    assert "NEVER ARRIVED" in b.story(hosts.families[0])


def test_a_host_whose_stream_lags_is_waited_for():
    hosts = Hosts(0, 500)
    hosts.leave(b.headers(ip_id=1))
    hosts.arrive(b.headers(ip_id=1))
    hosts.leave(b.headers(ip_id=2), at=30)
    hosts.tick(1, 10, 20, 30, hosts=[1])
    hosts.arrive(b.headers(ip_id=2), at=30)
    assert hosts.stories == [[1, 2], [3, 4]]


def test_the_retransmission_arrived_and_not_the_first_attempt():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers(ip_id=1))
    hosts.leave(b.headers(ip_id=2), at=1)
    hosts.arrive(b.headers(ip_id=2), at=1)
    hosts.tick(2)
    hosts.finish()
    assert (hosts.stories, hosts.lost) == ([[1], [2, 3]], [1])


def ipv6(proto, number, transport, **fields):
    frame = bytes(12) + b"\x86\xdd" + struct.pack("!IHBB32x", 6 << 28, len(transport), number, 64) + transport
    return b.headers(
        Flow(proto, "fd00::1", None, "fd00::2"), frame=frame, transport_at=54, ip_id=None, **fields
    )


@pytest.mark.parametrize(
    "numbered",
    [
        lambda n: ipv6("icmpv6", 58, struct.pack("!BBHHH", 128, 0, 0, 7, n)),
        lambda n: ipv6("tcp", 6, struct.pack("!12xB7x4BII", 0x80, 1, 1, 8, 10, n, 0)),
    ],
)
def test_without_an_ip_id_the_echo_number_or_the_tcp_timestamp_decides(numbered):
    hosts = Hosts(0, 0)
    hosts.leave(numbered(1))
    hosts.leave(numbered(2))
    hosts.arrive(numbered(2))
    assert hosts.stories == [[2, 3]]


@pytest.mark.parametrize("start", [1000, 65000, 2**32 - 1500])
def test_segments_cut_and_joined_by_offloads_are_one_story(start):
    def data(offset, size):
        return b.headers(info="A", seq=(start + offset) % 2**32, payload=size, ip_id=1 + offset // 1000)

    hosts = Hosts(0, 0)
    hosts.leave(data(0, 3000))
    hosts.arrive(data(0, 1000))
    hosts.arrive(data(1000, 3000))
    assert hosts.families == []
    hosts.leave(data(3000, 1000))
    assert [sorted(each) for each in hosts.stories] == [[1, 2, 3, 4]]


def test_nat_on_the_way_is_seen_through_and_a_stranger_is_not_joined():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers())
    hosts.arrive(b.headers(Flow("tcp", "10.9.9.9", 1, "10.8.8.8", 2)))
    hosts.arrive(b.headers(b.WEB._replace(src="10.0.2.1", sport=61000)))
    hosts.finish()
    assert hosts.stories == [[1, 3], [2]]


def test_a_packet_that_left_in_a_tunnel_is_joined_to_its_unwrapped_self():
    outer = b.headers(b.DNS._replace(dport=4789), ip_id=77)
    hosts = Hosts(0, 0)
    hosts.leave(b.headers(), last_headers=outer, changes=(Change(1, "encapsulate", b.WEB, outer.flow),))
    hosts.arrive(b.headers())
    assert hosts.stories == [[1, 2]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("decrement", [1, 0], ids=["router", "bridge"])
def test_a_traced_host_in_the_middle_is_in_the_middle_of_the_story(order, decrement):
    hosts, onward = Hosts(0, 50, -50), b.headers(ttl=64 - decrement)
    reports = [
        lambda: hosts.leave(b.headers(), 0, number=1),
        lambda: hosts.arrive(b.headers(), 1, b.SENT, number=2, last_headers=onward),
        lambda: hosts.arrive(onward, 2, number=3),
    ]
    for host in order:
        reports[host]()
    hosts.tick(1, 5)
    assert (hosts.stories, hosts.lost) == ([[1, 2, 3]], [])


def test_a_packet_that_lies_unread_on_the_other_host_did_arrive():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers())
    hosts.arrive(b.headers(), number=2, waiting=True)
    hosts.tick(1, 50)
    hosts.arrive(b.headers(), number=2)
    hosts.finish()

    assert [packet.links for packet in hosts.packets] == [(("continued-by", 2),), (("continues", 1),)]
    assert (hosts.lost, hosts.outcome("delivered")) == ([], "held")


def test_no_loss_is_claimed_for_a_broadcast_or_a_packet_still_in_flight():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers(b.DNS._replace(dst="224.0.0.251")))
    hosts.leave(b.headers(), at=0.99)
    hosts.tick(1)
    hosts.finish()
    assert (hosts.stories, hosts.lost) == ([[1], [2]], [])


def test_no_loss_is_claimed_if_the_other_host_missed_events_and_the_summary_says_so():
    hosts = Hosts(0, 0)
    hosts.leave(b.headers())
    hosts.tick(1, 5, missed=1)
    summary = hosts.finish(lost=Lost(1, 2, {"ring-full": 3}), complete=False, remarks=["Raise --ring."])

    assert hosts.lost == []
    assert (summary.packets, summary.complete, summary.lost) == (2, False, Lost(1, 2, {"ring-full": 3}))
    assert summary.remarks[0] == "node1: Raise --ring."
    assert "not known which never arrived" in summary.remarks[1]


def test_what_stays_on_one_host_is_not_held_and_ticks_come_on_one_clock():
    hosts = Hosts(0, 9000)
    hosts.report(0, b.DELIVERED_PATH, b.DELIVERED, b.headers())
    hosts.feed(1, Notice("A module was loaded."))
    hosts.tick(2, hosts=[1])
    assert (hosts.stories, hosts.events[-2:]) == (
        [[1]],
        [Notice("node1: A module was loaded."), Tick(hosts.clock(0, 2))],
    )


def test_a_sync_of_all_hosts_releases_what_is_held():
    hosts = Hosts(0, 0)
    hosts.arrive(b.headers())
    hosts.tick(0.1, hosts=[0], sync=1)
    assert hosts.stories == []
    hosts.tick(0.1, hosts=[1], sync=1)
    assert hosts.stories == [[1]]


def test_memory_is_bounded_when_a_host_falls_silent(monkeypatch):
    monkeypatch.setattr(join, "MAX_HELD", 10)
    hosts = Hosts(0, 0)
    for number in range(1, 101):
        hosts.leave(b.headers(ip_id=number))

    assert (len(hosts.families), hosts.lost) == (90, [])
    assert hosts.finish().remarks[0].startswith("90 packets were not joined")
    assert len(hosts.families) == 100
