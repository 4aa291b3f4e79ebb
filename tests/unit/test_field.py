"""The comparison behind `./check field selftests` can fail."""

import pytest

from tests.field.accounts import End, differences
from tests.field.hits import Run, read_hits, read_runs

TRACEFS = """# entries-in-buffer/entries-written: 7/7   #P:1
 13.5: tracing_mark_write: begin net/icmp.sh
 14.0: kfree_skb: skb protocol=2048 location=ip_error+0x7/0x1d0 reason: IP_INNOROUTES
 14.1: kfree_skb: skb protocol=0 location=nft_do_chain+0x4/0x6 [nf_tables] reason: NETFILTER_DROP
 14.2: kfree_skb: skb protocol=0 location=unix_stream_connect+0x2/0x8 reason: NOT_SPECIFIED
 14.3: kfree_skb: skb protocol=2048 location=ip_error.isra.0+0x7/0x1d0 reason: IP_INNOROUTES
 15.0: tracing_mark_write: end 4
 16.0: kfree_skb: skb protocol=34525 location=ip6_mc_input+0x1/0x2 reason: NOT_SPECIFIED
"""
NO_ROUTE, FIREWALL = ("ip_error", "IP_INNOROUTES"), ("nft_do_chain", "NETFILTER_DROP")


@pytest.mark.parametrize(
    ("recorded", "missing", "invented"),
    [
        ([NO_ROUTE, NO_ROUTE, FIREWALL], {}, {}),
        ([NO_ROUTE, NO_ROUTE, FIREWALL, ("ip6_mc_input", "NOT_SPECIFIED")], {}, {}),
        ([NO_ROUTE], {NO_ROUTE: 1, FIREWALL: 1}, {}),
        ([NO_ROUTE, FIREWALL, FIREWALL], {NO_ROUTE: 1}, {FIREWALL: 1}),
    ],
)
def test_hits_are_compared_by_place_and_reason(recorded, missing, invented):
    ends = [End(time=0, hit=hit, packet=None) for hit in recorded]
    assert differences(read_hits(TRACEFS), ends, until=15) == (missing, invented)


def test_a_selftests_status_is_read():
    assert read_runs(TRACEFS) == [Run("net/icmp.sh", 13.5, 15.0, 4)]


def test_a_list_with_gaps_is_refused():
    with pytest.raises(AssertionError, match="overflowed"):
        read_hits(TRACEFS.replace("7/7", "7/9"))
