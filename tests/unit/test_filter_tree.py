"""A filter's tree on its way to the collector."""

from typing import get_args

import pytest

from pktrace.collect.request import Request
from pktrace.filter import tree
from pktrace.filter.parse import parse
from pktrace.typed import Malformed, dumps, loads

EVERY_KIND = (
    'not TCP or pcap("udp") and IP.ttl in (1, 9) and len > 60 and dev == "a*" and netns == "b" '
    'and cgroup == "c" and skb.dev.state in [UP, (3, 4)]'
)


def wire(text):
    return dumps(Request(filter=parse(text, where_c="skb->len"), modules=["veth"]), tagged=True)


def test_a_request_arrives_with_every_kind_of_test_as_its_own_class():
    sent = parse(EVERY_KIND, where_c="skb->len")
    arrived = loads(Request, wire(EVERY_KIND))

    assert set(map(type, tree.leaves(sent.test))) == set(get_args(tree.Leaf))
    # Tuples of different classes can be equal, but their reprs cannot.
    assert repr(arrived) == repr(Request(filter=sent, modules=["veth"]))


def test_the_deepest_filter_that_is_allowed_arrives():
    text = "TCP or UDP.sport == 1 and not (" * 32 + "ARP" + ")" * 32
    assert loads(Request, wire(text)).filter.test == parse(text).test


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (b'"op":"or"', b'"op":"xor"'),
        (b'"class":"Cgroup"', b'"class":"Header"'),
        (b'"class":"Cgroup",', b""),
        (b'"offset":8', b'"offset":"8"'),
        (b'"offset":8,', b""),
        (b"[9,9]", b"[9]"),
        (b"[3,4]", b"3"),
        (b'"parents":[]', b'"parents":null'),
        (b'"sample":1', b'"sample":true'),
    ],
)
def test_a_malformed_request_is_refused_where_it_enters(right, wrong):
    assert right in wire(EVERY_KIND)
    with pytest.raises(Malformed):
        loads(Request, wire(EVERY_KIND).replace(right, wrong))


def test_only_tests_of_the_same_field_are_merged():
    merged = parse("pid == 1 or len == 2 or pid == 2 or pid & 1 == 1").test
    assert [(test.name, test.ranges) for test in merged.args] == [
        ("pid", [(1, 2)]),
        ("length", [(2, 2)]),
        ("pid", [(1, 1)]),
    ]
