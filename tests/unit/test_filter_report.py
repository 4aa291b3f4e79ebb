"""Filters on recorded packets. The generated tests of the two languages cover their headers."""

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from pktrace.errors import UsageError
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.parse import parse
from pktrace.model import Change, Flow, Hop, Leg, Process
from tests.unit.filter_support import recorded


def frame(dst):
    return bytes(Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2") / IP(src="10.0.1.2", dst=dst) / UDP(dport=9))


PLACES = [("client", None, 0), ("client", "eth0", 0), ("router", "left", 7), ("server", "eth0", 0)]
INODES = {"client": 4026532001, "router": 4026532002, "server": 4026532003}
TRANSLATED = recorded(
    frame("10.96.0.1"),
    last_headers=recorded(frame("10.0.2.2")).headers,
    legs=tuple(Leg(netns, dev, index, ("f",)) for index, (netns, dev, _) in enumerate(PLACES)),
    hops=[Hop(0, "f", netns, INODES[netns], dev, 0, mark=mark) for netns, dev, mark in PLACES],
    changes=(Change(2, "rewrite", Flow("udp"), Flow("udp")),),
    sender=Process(812, "curl"),
)


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("host 10.96.0.1", "host 10.96.0.2"),
        ("host 10.0.2.2", "dst host 10.0.2.2 and host 10.96.0.1"),
        ("netns == router and dev == left", "netns == router and dev == eth0"),
        ("netns == server and IP.dst == 10.0.2.2", "netns == server and IP.dst == 10.96.0.1"),
        ('netns == "/run/netns/client"', "netns == client and dev != eth0"),
        ("netns == 4026532002", "netns == 4026532009"),
        ("skb.mark == 7 and netns == router", "skb.mark == 7 and netns == server"),
        ('comm == "cu*" and pid == 812', "comm != curl"),
    ],
)
def test_a_filter_must_hold_at_one_point_of_the_path(holds, fails):
    assert matcher(parse(holds))(TRANSLATED)
    assert not matcher(parse(fails))(TRANSLATED)


def test_no_filter_takes_all():
    assert matcher(None)(TRANSLATED)


def test_a_packet_without_headers_or_sender_matches_no_test_of_them():
    bare = recorded(b"", headers=None)
    assert not any(
        matcher(parse(text))(bare) for text in ("not udp", "not UDP", "not pid == 1", "not len(pkt) > 1")
    )


def test_an_offloaded_tag_is_put_back():
    tagged = recorded(frame("10.0.2.2"), vlan=7)
    assert all(matcher(parse(text))(tagged) for text in ("vlan 7 and udp", "udp", "Dot1Q(vlan=7)/UDP()"))


def test_bytes_that_were_not_kept_are_an_error_only_where_they_would_decide():
    cut = recorded(frame("10.0.2.2"), length=200)
    assert not matcher(parse("tcp and ip[100] = 1"))(cut)
    assert not matcher(parse("ip[300] = 1"))(cut)
    with pytest.raises(UsageError, match=r"past the 42 bytes.*--snaplen"):
        matcher(parse("udp[8] = 1"))(cut)


@pytest.mark.parametrize(
    ("text", "options", "missing"),
    [
        ("skb.dev.mtu < 1500", {}, "skb.dev.mtu"),
        ("inbound", {}, "direction"),
        ("UDP and outbound", {}, "direction"),
        ("ifindex 2", {}, "device numbers"),
        ("cgroup == 1", {}, "cgroups"),
        ("netns == 812", {}, "pids and paths"),
        ("", {"pod": "web"}, "each pod"),
        ("", {"where_c": "skb->len"}, "--where-c"),
    ],
)
def test_what_a_recording_does_not_hold_is_refused(text, options, missing):
    with pytest.raises(UsageError, match=f"does not hold .*{missing}"):
        matcher(parse(text, **options))
