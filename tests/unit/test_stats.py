"""--stats and --interval."""

import io
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.errors import UsageError
from pktrace.model import Tick
from pktrace.output.text import tally
from pktrace.output.text.stats import StatsOutput
from tests.unit import builders as b

SECOND = 10**9


def written(events, **options):
    stream = io.StringIO()
    b.play(StatsOutput(stream, None, **options), events)
    return stream.getvalue()


def table(text, title):
    lines = text.partition(f"\n{title}\n")[2].partition("\n\n")[0].splitlines()
    return [re.split(r"\s{2,}", line.strip()) for line in lines[2:]]


def test_the_tables_count_each_packet_once():
    path = "client eth0: ip_output skb_push | server eth0: udp_rcv"
    healthy = [b.family(number, path, flow=b.DNS) for number in range(3)]
    text = written(b.trace(*healthy, b.dropped(4, waiting=True), b.dropped(4)))

    assert table(text, "Flows") == [
        ["1", "1", "TCP 10.0.1.2:40312 > 10.0.2.2:80"],
        ["3", "0", "UDP 10.0.1.2:40400 > 10.0.2.2:53"],
    ]
    assert table(text, "Verdicts") == [["3", "75.0%", "delivered"], ["1", "25.0%", "dropped"]]
    assert table(text, "Drop causes")[0] == ["1", "router", "firewall-rule (NETFILTER_DROP)"]
    assert table(text, "Paths")[:2] == [
        ["3", "delivered", "client eth0: ip_output"],
        ["server eth0: udp_rcv"],
    ]


def test_the_slowest_step_comes_first_and_incomplete_packets_are_not_timed():
    path = "router left: ip_rcv tbf_enqueue veth_xmit"
    families = [b.family(number, path, offsets_ns=[0, 10, 10 + 2_000_000]) for number in range(5)]
    gap = b.family(9, path, offsets_ns=[0, SECOND, SECOND], complete=False)

    rows = table(written(b.trace(*families, gap)), "Slowest steps")

    assert rows[:2] == [["5", *["2.0 ms"] * 4, "router: tbf_enqueue"], ["> veth_xmit"]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**12), min_size=1), st.sampled_from([50, 90, 99]))
def test_percentiles_are_within_a_thirtieth_of_the_sorted_values(values, percent):
    histogram = tally.Histogram()
    histogram.add(values)
    exact = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    assert abs(histogram.percentile(percent) - exact) <= exact / 30


def test_a_scan_is_held_in_bounded_memory_and_hides_neither_a_drop_nor_a_late_heavy_flow(monkeypatch):
    monkeypatch.setattr(tally, "MAX_KEYS", 16)
    scan = [b.family(port, "a b: c", flow=b.DNS._replace(dport=port)) for port in range(1000, 1200)]
    heavy = [b.family(2, "a b: c", flow=b.DNS)] * 50

    rows = table(written(b.trace(b.dropped(), *scan, *heavy), top=2), "Flows")

    assert [row[:2] for row in rows[:2]] == [["1", "1"], ["50", "0"]]
    assert rows[2] == ["and 200 packets more"]
    assert "lower bounds" in rows[3][0]


def test_periods_follow_the_ticks_without_drifting():
    def tick(seconds):
        return Tick(b.START_NS + int(seconds * SECOND))

    events = b.trace(
        b.family(1), tick(5), b.family(2), tick(11), b.dropped(3), tick(20), tick(95), b.family(4)
    )

    assert re.findall("== (.*) ==", written(events, interval=10)) == [
        "14:02:07.113204 to 14:02:18.113204: 2 packets",
        "14:02:18.113204 to 14:02:27.113204: 1 packet",
        "14:02:27.113204 to 14:03:42.113204: 0 packets",
        "Whole trace: 4 packets",
    ]


@pytest.mark.parametrize("interval", [0, -1, math.nan, math.inf])
def test_an_impossible_interval_is_refused(interval):
    with pytest.raises(UsageError, match="--interval"):
        written([], interval=interval)


def test_hostile_names_stay_text():
    text = written(b.trace(b.hostile_family()))
    assert "\\x1b" in text
    assert b.controls(text) == set()
