"""Comparing two traces."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace import typed
from pktrace.cli.main import main
from pktrace.diff import profiles
from pktrace.diff.comparison import compare
from pktrace.diff.faults import fold
from pktrace.diff.names import steady_chain, steady_device, steady_namespace
from pktrace.filter.parse import parse
from pktrace.model import SKIPPED_HOPS, Dns, Family, Flow, HostNamespace, Leg, Link, Lost, Tick, Verdict
from pktrace.output.diff import write_diff, write_diff_json
from pktrace.output.text.findings import finding_text
from tests.unit import builders as b

ARP = Flow("arp", "10.0.1.2", None, "10.0.1.1", None)
ELSEWHERE = f"{b.TO_ROUTER} ip_forward_finish | router spare: ip_output | {b.ARRIVING}"


def compared(good, bad, **summary):
    return compare(b.trace(*good), b.trace(*bad, **summary))


def written(comparison, write=write_diff):
    stream = io.StringIO()
    write(stream, fold(comparison))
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

    (finding,) = comparison.bad.conclusion.findings
    assert (finding.rule, finding.check) == (b.FIREWALLED.rule, b.FIREWALLED.check)
    assert written(comparison).splitlines() == [
        "A fault of both traces hits other packets in the bad one",
        *finding_text(finding).splitlines(),
        "  The paths part in router left, after ip_forward",
        "    good  #0 TCP 10.0.1.2:40000 > 10.0.2.2:80 [S]",
        "          ip_forward_finish > router right: ip_output > ip_finish_output2 >",
        "          __dev_queue_xmit > ...",
        "          DELIVERED in server to tcp 10.0.2.2:80, nginx[7]",
        "    bad   #8 TCP 10.0.1.2:40312 > 10.0.2.2:80 [S], and 1 like it",
        "          nf_hook_slow",
        "          DROPPED in router by the firewall (NETFILTER_DROP)",
        "",
        "1 difference. 2 types of packet took the same path in both.",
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

    assert not compared(
        [b.family()], [b.family(1, cold(b.DELIVERED_PATH)), b.family(2, flow=ARP)]
    ).differences
    (difference,) = compared([b.family()], [b.family(1, cold(b.DROPPED_PATH), b.FIREWALLED)]).differences
    assert difference.parting.last_common.function == "ip_forward"


def test_names_that_change_with_each_boot_are_no_difference():
    def boot(inode, dev):
        return [b.family(1, f"{inode} eth0: ip_output | host {dev}: ip_rcv", Verdict("delivered", "host"))]

    assert not compared(boot(4026532201, "veth1a2b3c4"), boot(4026532999, "vethffe0d12")).differences
    assert compared(boot(4026532201, "eth1"), boot(4026532201, "eth2")).differences


@pytest.mark.parametrize("flow", [b.WEB._replace(dport=8080), b.WEB._replace(dst="10.0.2.9")])
def test_a_server_on_another_port_or_address_is_still_paired(flow):
    assert [each.kind for each in compared([b.family()], [b.dropped(flow=flow)]).differences] == ["parted"]


def test_a_clone_is_compared_with_its_parents_path_up_to_the_cloning():
    def cloned(later):
        parent = b.packet(1, f"client -: __ip_local_out ip_local_out {later}", b.SPLIT)
        rest = b.DELIVERED_PATH.partition("|")[2]
        return [Family([parent, b.packet(2, rest, parent=1, time_ns=b.START_NS + 600)])]

    assert not compared(cloned("nf_hook_slow"), [b.family()]).differences


def test_packets_of_one_trace_only_are_differences_and_come_after_the_parting():
    answer = b.family(2, headers=b.headers(Flow("tcp", "10.0.2.2", 80, "10.0.1.2", 40312), "SA"))
    comparison = compared([answer, b.family(1)], [b.family(3, flow=b.DNS), b.dropped()])
    assert [each.kind for each in comparison.differences] == ["parted", "only-good", "only-bad"]


def test_a_packet_in_flight_at_the_end_counts_only_if_it_is_stuck_or_all_are():
    alive = b.family(2, b.LEAVING, b.PENDING._replace(cause="awaiting-neighbour"))
    assert not compared([b.family()], [b.family(), alive]).differences
    assert compared([b.family()], [alive]).differences
    assert compared([b.family()], [b.family(), alive, Tick(b.START_NS + 10**9)]).differences


def test_lost_events_are_said_and_invent_no_parting():
    cut = b.family(2, "server eth0: tcp_v4_rcv", complete=False)
    text = written(compared([b.family()], [b.family(), cut], complete=False))
    assert "The bad trace is INCOMPLETE" in text
    assert "1 packet of the bad trace" in text.partition("Cannot compare")[2]
    assert "No difference in the rest." in text

    (drop,) = compared([b.family()], [b.family(), b.dropped(2, complete=False)]).differences
    assert (drop.bad.route.verdict.kind, drop.parting) == ("dropped", None)


def test_memory_is_bounded_and_a_late_drop_still_found(monkeypatch):
    monkeypatch.setattr(profiles, "MAX_ROUTES", 20)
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


GENERATED_DEVICES = [
    ("eni1a2b3c4d5e6", "eni09f8e7d6c5b"),
    ("cali1a2b3c4d5e6", "califfe0d12aa01"),
    ("lxc1a2b3c4d5e6f", "lxc00e0d12aa01b"),
    ("gke1a2b3c4d5e6", "gkeffe0d12aa01"),
    ("azv1a2b3c4d5e6", "azvffe0d12aa01"),
    ("br-1a2b3c4d5e6f", "br-ffe0d12aa01b"),
    ("tap1a2b3c4d-5e", "tapffe0d12a-a0"),
    ("qvo1a2b3c4d-5e", "qvoffe0d12a-a0"),
    ("vethK3XQ9A", "vethBW20PL"),
    ("1a2b3c4d5e6f_h", "ffe0d12aa01b_h"),
    ("coredns--3a2b1c", "coredns--90ffe1"),
]
GENERATED_NAMESPACES = [
    ("cni-0f8fad5b-d9cb-469f-a165-70867728950e", "cni-7c9e6679-7425-40de-944b-e07fc1f90ae7"),
    ("qrouter-0f8fad5b-d9cb-469f-a165-70867728950e", "qrouter-7c9e6679-7425-40de-944b-e07fc1f90ae7"),
    ("shop/web-7d4b9c6f5d-x2k9p", "shop/web-5c8f7b9d4-qwzbm"),
    ("kube-system/kube-proxy-x7k2p", "kube-system/kube-proxy-bqwzm"),
    ("shop/backup-29012345-x7k2p", "shop/backup-29012405-24567"),
    ("shop/train-3-x7k2p", "shop/train-3-bqwzm"),
    (f"shop/{'a' * 52}-7d4b9x2k9p", f"shop/{'a' * 52}-5c8f7qwzbm"),
    ("pod-0f8fad5b", "pod-7c9e6679"),
    ("1a2b3c4d5e6f", "ffe0d12aa01b"),
]
OTHER_DEVICES = [("eni1a2b3c4d5e6", "cali1a2b3c4d5e6"), ("veth0", "veth1"), ("br-int", "br-ex")]
OTHER_DEVICES += [("vlan100", "vlan200"), ("enp0s31f6", "enp0s31f7"), ("lxc_health", "lxcbr0")]
OTHER_NAMESPACES = [
    ("shop/db-0", "shop/db-1"),
    ("db-1234", "db-1235"),
    ("shop/db-24567", "shop/db-24568"),
    ("shop/web-front", "shop/web-cache"),
    ("shop/proxy-https", "shop/proxy-pgsql"),
    ("shop/web-7d4b9c6f5d-x2k9p", "shop/api-7d4b9c6f5d-x2k9p"),
    ("shop/web-7d4b9c6f5d-x2k9p", "test/web-7d4b9c6f5d-x2k9p"),
    ("shop/train-3-x7k2p", "shop/train-4-x7k2p"),
    ("kube-system/etcd-node1", "kube-system/etcd-node2"),
    ("shop-web-1", "shop-web-2"),
]


@pytest.mark.parametrize(
    ("steady", "same", "other"),
    [
        (steady_device, GENERATED_DEVICES, OTHER_DEVICES),
        (steady_namespace, GENERATED_NAMESPACES, OTHER_NAMESPACES),
        (
            steady_chain,
            [("cali-tw-cali1a2b3c4d5e6", "cali-tw-califfe0d12aa01")],
            [("cali-tw-cali1a2b3c4d5e6", "cali-fw-cali1a2b3c4d5e6")],
        ),
    ],
)
def test_only_the_generated_part_of_a_name_is_passed_over(steady, same, other):
    assert [pair for pair in same if steady(pair[0]) != steady(pair[1])] == []
    assert [pair for pair in other if steady(pair[0]) == steady(pair[1])] == []


def test_a_redeployed_pod_with_the_same_fault_is_no_difference():
    def deployed(pod, dev):
        rule = b.FIREWALLED.rule._replace(chain=f"cali-tw-{dev}")
        verdict = b.FIREWALLED._replace(netns=pod, rule=rule)
        return [b.family(1, f"node {dev}: ip_output | {pod} eth0: ip_rcv nf_hook_slow", verdict)]

    before = deployed("shop/web-7d4b9c6f5d-x2k9p", "cali1a2b3c4d5e6")
    account = fold(compared(before, deployed("shop/web-5c8f7b9d4-qwzbm", "califfe0d12aa01")))

    assert (account.faults, [each.cause for each in account.shared]) == ([], ["firewall-rule"])


def test_a_clone_that_only_asks_for_the_next_hop_is_no_difference():
    asked = Verdict("consumed", "client", cause="solicited")
    cold = Family([b.packet(1), b.packet(2, "client eth0: arp_solicit", asked, parent=1, relation="clone")])
    assert not compared([b.family()], [cold]).differences


HOME = "server eth0: ip_output | router right: ip_forward | client eth0: ip_local_deliver"
AT_CLIENT = Verdict("delivered", "client")


def answer(number, flow=b.WEB, info="SA", **more):
    back = Flow(flow.proto, flow.dst, flow.dport, flow.src, flow.sport)
    seen = b.headers(back, info, **more)
    return b.family(number, HOME, AT_CLIENT, headers=seen, time_ns=b.START_NS + number * 100_000)


def connection(first, flow=b.WEB):
    ack = b.family(first + 2, headers=b.headers(flow, "A", seq=1001), time_ns=b.START_NS + 10**6)
    return [b.family(first, flow=flow), answer(first + 1, flow, tcp_ack=1001), ack]


def lookup(result):
    query = Dns(7, "app.test", "A")
    asked = b.family(1, headers=b.headers(b.DNS, payload=26, dns=query))
    return [asked, answer(2, b.DNS, "", payload=26, dns=query._replace(result=result))]


def folded(good, bad, **summary):
    """Each fault's side, its finding's cause, and how many sorts it has changed."""
    faults = fold(compared(good, bad, **summary)).faults
    return [(f.side, f.finding and f.finding.cause, bool(f.lead) + len(f.others)) for f in faults]


@pytest.mark.parametrize("error_first", [True, False])
def test_missing_replies_and_an_icmp_error_are_part_of_the_drop(error_first):
    error = b.headers(Flow("icmp", "10.0.1.1", None, "10.0.1.2", None), "port-unreachable")
    told = b.family(2, HOME, AT_CLIENT, headers=error, links=(Link("answers", 1),))
    broken = [told, b.dropped(1)] if error_first else [b.dropped(1), told]

    assert folded(connection(1), broken) == [("bad", "firewall-rule", 4)]
    assert folded(broken, connection(1)) == [("good", "firewall-rule", 4)]
    _, *records, summary = map(
        json.loads, written(compared(connection(1), broken), write_diff_json).splitlines()
    )
    assert [(each["type"], each["fault"]) for each in records] == [*[("difference", 1)] * 4, ("finding", 1)]
    assert (summary["differences"], summary["faults"]) == (4, 1)


def test_two_rules_of_one_chain_are_two_differences():
    other = b.WEB._replace(dport=443)
    second = b.FIREWALLED._replace(rule=b.FIREWALLED.rule._replace(handle=8, text="tcp dport 443 drop"))
    broken = [b.dropped(1), b.family(2, b.DROPPED_PATH, second, flow=other)]

    assert folded([*connection(1), *connection(4, other)], broken) == [("bad", "firewall-rule", 3)] * 2


def test_the_hook_that_came_with_a_rule_is_part_of_its_drop_but_another_route_is_not():
    def others(path):
        return [b.family(port, path, flow=b.DNS._replace(dport=port)) for port in (514, 515)]

    good = [b.family(), *others(b.DELIVERED_PATH)]
    hooked = b.DELIVERED_PATH.replace("ip_forward ", "ip_forward nf_hook_slow ")

    assert folded(good, [b.dropped(), *others(hooked)]) == [("bad", "firewall-rule", 3)]
    assert folded(good, [b.dropped(), *others(ELSEWHERE)]) == [("bad", "firewall-rule", 1), ("bad", None, 2)]


def test_a_dns_error_is_a_difference_and_the_connection_that_it_prevented_is_part_of_it():
    assert folded(lookup("NOERROR"), lookup("REFUSED")) == [("bad", "dns-error", 0)]
    assert folded([*lookup("NOERROR"), *connection(3)], lookup("REFUSED")) == [("bad", "dns-error", 3)]
    assert folded(lookup("REFUSED"), lookup("REFUSED")) == []


def test_a_new_hook_is_no_part_of_a_dns_error():
    query, refusal = lookup("REFUSED")
    query.packets[0].legs = b.legs(b.DELIVERED_PATH.replace("ip_forward ", "ip_forward nf_hook_slow "))
    assert folded(lookup("NOERROR"), [query, refusal]) == [("bad", "dns-error", 0), ("bad", None, 1)]


def test_a_call_that_failed_explains_the_missing_connection():
    assert folded(connection(1), [b.call()]) == [("bad", "no-route", 3)]


def test_a_conversation_that_one_trace_lacks_is_one_difference():
    assert folded([*connection(1), b.family(4, flow=b.DNS)], [b.family(flow=b.DNS)]) == [("good", None, 3)]


VAGUE = b.FIREWALLED._replace(cause="firewall", rule=None)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("whole", "gapped"),
    [
        ([b.family()], b.trace(b.family(1, "server eth0: tcp_v4_rcv", complete=False))),
        ([b.family()], b.trace(complete=False)),
        ([b.family()], b.trace(unsampled=1)),
        ([b.family()], [b.header(drops_only=True), b.summary()]),
        ([b.dropped()], b.trace(b.family(1, "router left: nf_hook_slow", VAGUE, complete=False))),
        ([b.family(), b.family(2, ELSEWHERE)], b.trace(b.family(), b.family(2, b.LEAVING, complete=False))),
        (lookup("REFUSED"), b.trace(complete=False)),
    ],
)
def test_a_gap_in_a_trace_is_no_difference_and_no_proof_of_likeness(whole, gapped, swap):
    traces = [b.trace(*whole), gapped]
    comparison = compare(*(reversed(traces) if swap else traces))

    assert (comparison.differences, fold(comparison).faults) == ([], [])
    assert "Cannot compare" in written(comparison)
    assert written(comparison).endswith("The traces cannot be compared.\n")


def test_a_gap_elsewhere_hides_no_fault():
    good = b.trace(*lookup("NOERROR"), b.family(3, b.LEAVING, complete=False), complete=False)
    assert [each.finding.cause for each in fold(compare(good, b.trace(*lookup("REFUSED")))).faults] == [
        "dns-error"
    ]


SKIPPED = {"complete": False, "lost": Lost(1, 0, {SKIPPED_HOPS: 1})}


def with_a_skipped_hop(number, **fields):
    path = b.DELIVERED_PATH.replace("ip_forward ", "")
    return b.family(number, path, complete=False, lacks_only_hops=True, **fields)


@pytest.mark.parametrize("swap", [False, True])
def test_a_skipped_hop_that_changes_no_verdict_is_no_difference_no_doubt_and_no_cover(swap):
    def account(others):
        traces = [b.trace(b.family(), with_a_skipped_hop(2), **SKIPPED), b.trace(*others)]
        return fold(compare(*(reversed(traces) if swap else traces)))

    alike = account([b.family()])
    assert (alike.differs, alike.undecided_count) == (False, 0)
    assert account([b.family(), b.family(2, flow=b.DNS)]).differs
    assert account([b.family(), b.family(2, ELSEWHERE)]).differs
    assert account([b.family(), b.dropped(2)]).differs


def test_a_packet_with_an_unknown_end_casts_doubt_only_on_its_own_conversation():
    def good(flow):
        lost = b.family(3, b.LEAVING, Verdict("unknown"), flow=flow, complete=False)
        return b.trace(*lookup("NOERROR"), lost, **SKIPPED)

    bad = b.trace(*lookup("REFUSED"))
    assert fold(compare(good(b.DNS._replace(sport=50000)), bad)).differs
    for other in (bad, b.trace(*lookup("NOERROR"))):
        account = fold(compare(good(b.DNS), other))
        assert not account.differs and account.undecided_count


def test_what_a_filter_has_left_out_is_no_difference():
    def filtered(text, *families):
        _, *events = b.trace(*families)
        return [replace(b.header(), filter=text, filter_tree=typed.plain(parse(text), tagged=True)), *events]

    both = filtered("host 10.0.2.2", b.family(), b.family(2, flow=b.DNS))
    account = fold(compare(filtered("tcp", b.family()), both))
    assert not account.differs and account.undecided_count
    assert fold(compare(filtered("tcp or udp", b.family()), both)).differs


def test_a_capture_is_no_difference():
    copy = b.packet(2, b.LEAVING, Verdict("delivered", "client", cause="packet-socket"), parent=1)
    assert not compared([b.family()], [Family([b.packet(1), copy])]).differences


def test_text_calls_the_hosts_namespace_host_and_json_does_not():
    def through(dev):
        host = HostNamespace("4026531840")
        return [b.family(1, (Leg(host, "eth0", 0, ("ip_forward",)), Leg(host, dev, 1, ("ip_output",))))]

    comparison = compared(through("eth1"), through("eth2"))

    assert "part in host eth0" in written(comparison)
    assert "4026531840" not in written(comparison)
    assert '"netns": "4026531840"' in written(comparison, write_diff_json)


@pytest.mark.parametrize(
    ("good", "bad", "titles", "words"),
    [
        ("good", "firewalled", ["Only in the bad trace", "1 difference"], "--dport 80 -j DROP"),
        ("good", "delayed", ["Only in the bad trace", "1 difference"], "in netem on right"),
        ("delayed", "good", ["Only in the good trace", "1 difference"], "in netem on right"),
        ("delayed", "delayed", ["In both traces", "No difference"], "in netem on right"),
    ],
)
def test_one_fault_in_real_recordings_is_one_difference(good, bad, titles, words, capsys):
    """Pings, a lookup and a download across lab/topology on 7.3. The router got a rule, or a netem delay."""
    code = main(
        ["diff", *(str(Path(__file__).with_name("samples") / f"pair-{name}.pktrace") for name in (good, bad))]
    )

    text = capsys.readouterr().out
    assert [line.partition(".")[0] for line in text.splitlines() if line[:1].strip()] == titles
    assert words in " ".join(text.split())
    assert code == (good != bad)
