"""Comparing two traces."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.analysis import diff
from pktrace.analysis.diff import compare
from pktrace.model import Family, Flow, Verdict
from pktrace.output.diff import write_diff, write_diff_json
from tests.unit import builders as b

ARP = Flow("arp", "10.0.1.2", None, "10.0.1.1", None)
ELSEWHERE = f"{b.TO_ROUTER} ip_forward_finish | router spare: ip_output | {b.ARRIVING}"


def compared(good, bad, **summary):
    return compare(b.trace(*good), b.trace(*bad, **summary))


def written(comparison, write=write_diff):
    stream = io.StringIO()
    write(stream, comparison)
    return stream.getvalue()


def run(kinds, first_port):
    """Requests to three services, each of which has its own fate."""
    made = [(b.WEB, b.DELIVERED_PATH, b.DELIVERED), (b.DNS, ELSEWHERE, b.DELIVERED)]
    made.append((b.WEB._replace(dport=23), b.DROPPED_PATH, b.FIREWALLED))
    return [
        b.family(number, made[kind][1], made[kind][2], flow=made[kind][0]._replace(sport=first_port + number))
        for number, kind in enumerate(kinds)
    ]


ORDERS = st.lists(st.integers(0, 2), max_size=8).flatmap(lambda more: st.permutations([0, 1, 2, *more]))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(ORDERS, ORDERS, st.integers(1024, 60000))
def test_other_ports_order_and_counts_are_no_difference(one, other, port):
    comparison = compared(run(one, 40000), run(other, port))
    assert (comparison.differences, comparison.alike) == ([], 3)


def test_a_new_drop_is_shown_with_the_place_and_the_cause():
    comparison = compared(run([0, 1, 2], 40000), [*run([1, 2], 50000), b.dropped(8), b.dropped(9)])

    assert written(comparison).splitlines() == [
        "The paths part in router left, after ip_forward",
        "  good  #0 TCP 10.0.1.2:40000 > 10.0.2.2:80 [S]",
        "        ip_forward_finish > router right: ip_output > ip_finish_output2 >",
        "        __dev_queue_xmit > ...",
        "        DELIVERED in server to tcp 10.0.2.2:80, nginx[7]",
        "  bad   #8 TCP 10.0.1.2:40312 > 10.0.2.2:80 [S], and 1 like it",
        "        nf_hook_slow",
        "        DROPPED in router by the firewall (NETFILTER_DROP)",
        "          inet fw, chain forward > web, handle 7: tcp dport 80 drop",
        "          A firewall rule dropped it.",
        "          check: nft -a list chain inet fw web",
        "",
        "1 difference. 2 sorts of packet went the same way in both.",
    ]


def test_another_device_is_a_difference_though_the_packet_arrives():
    header, difference, summary = map(
        json.loads, written(compared([b.family()], [b.family(1, ELSEWHERE)]), write_diff_json).splitlines()
    )

    assert (header["type"], summary["differences"]) == ("header", 1)
    assert difference["after"] == {"netns": "router", "dev": "left", "function": "ip_forward_finish"}
    assert [difference[side]["next"][0]["dev"] for side in ("good", "bad")] == ["right", "spare"]


def test_a_cold_cache_is_neither_a_difference_nor_the_place_of_one():
    def cold(path):
        return path.replace("ip_finish_output2", "ip_finish_output2 neigh_resolve_output eth_header")

    assert not compared([b.family()], [b.family(1, cold(b.DELIVERED_PATH)), b.family(2, flow=ARP)]).differs
    (difference,) = compared([b.family()], [b.family(1, cold(b.DROPPED_PATH), b.FIREWALLED)]).differences
    assert difference.parting.last_common.function == "ip_forward"


def test_names_that_change_with_each_boot_are_no_difference():
    def boot(inode, dev):
        return [b.family(1, f"{inode} eth0: ip_output | host {dev}: ip_rcv", Verdict("delivered", "host"))]

    assert not compared(boot(4026532201, "veth1a2b3c4"), boot(4026532999, "vethffe0d12")).differs
    assert compared(boot(4026532201, "eth1"), boot(4026532201, "eth2")).differs


@pytest.mark.parametrize("flow", [b.WEB._replace(dport=8080), b.WEB._replace(dst="10.0.2.9")])
def test_a_server_on_another_port_or_address_is_still_paired(flow):
    assert [each.kind for each in compared([b.family()], [b.dropped(flow=flow)]).differences] == ["parted"]


def test_a_clone_is_compared_with_its_parents_path_up_to_the_cloning():
    def cloned(later):
        parent = b.packet(1, f"client -: __ip_local_out ip_local_out {later}", b.SPLIT)
        rest = b.DELIVERED_PATH.partition("|")[2]
        return [Family([parent, b.packet(2, rest, parent=1, time_ns=b.START_NS + 600)])]

    assert not compared(cloned("nf_hook_slow"), [b.family()]).differs


def test_packets_of_one_trace_only_are_differences_and_come_after_the_parting():
    answer = b.family(2, headers=b.headers(Flow("tcp", "10.0.2.2", 80, "10.0.1.2", 40312), "SA"))
    comparison = compared([answer, b.family(1)], [b.family(3, flow=b.DNS), b.dropped()])
    assert [each.kind for each in comparison.differences] == ["parted", "only-good", "only-bad"]


def test_a_packet_in_flight_at_the_end_counts_only_if_all_got_stuck():
    stuck = b.family(2, b.LEAVING, b.PENDING)
    assert not compared([b.family()], [b.family(), stuck]).differs
    assert compared([b.family()], [stuck]).differs


def test_lost_events_are_said_and_invent_no_parting():
    cut = b.family(2, "server eth0: tcp_v4_rcv", complete=False)
    text = written(compared([b.family()], [b.family(), cut], complete=False))
    assert "The bad trace is INCOMPLETE" in text
    assert "Not compared: 1 packet of the bad trace" in text
    assert "No difference." in text

    (drop,) = compared([b.family()], [b.family(), b.dropped(2, complete=False)]).differences
    assert (drop.bad.route.verdict.kind, drop.parting) == ("dropped", None)


def test_memory_is_bounded_and_a_late_drop_still_found(monkeypatch):
    monkeypatch.setattr(diff, "MAX_ROUTES", 20)
    scan = [b.family(port, "a b: c", flow=b.DNS._replace(dport=port)) for port in range(100)]

    comparison = compared([b.family(), *scan], [*scan, b.dropped()])

    assert (len(comparison.bad.sorts), comparison.bad.unusable) == (11, 90)
    assert comparison.differences[0].bad.route.verdict.kind == "dropped"


@pytest.mark.parametrize("write", [write_diff, write_diff_json])
def test_hostile_names_stay_text(write):
    hostile, healthy = b.hostile_family(), b.hostile_family()
    healthy.packets[0].verdict = b.DELIVERED
    text = written(compared([healthy], [hostile]), write)
    assert "onerror" in text
    assert b.controls(text) == set()
