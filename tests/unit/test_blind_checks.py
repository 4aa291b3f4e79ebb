"""A check that could not see must not pass. The recordings are from lab/topology on 7.3."""

from dataclasses import replace
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP

import pktrace
from pktrace import typed
from pktrace.api.log import Snapshot
from pktrace.cli.main import main
from pktrace.errors import UsageError
from pktrace.expect.checker import parse_expectation
from pktrace.filter.parse import parse
from pktrace.model import Family, Tick, Verdict
from pktrace.packets.verdicts import OUTCOMES
from pktrace.subsystems.framework.declarations import CAUSES
from tests.unit import builders as b
from tests.unit.test_conclusions import (
    PING,
    REQUEST,
    RESPONSE,
    SECOND,
    SYNS,
    THERE,
    causes,
    conclude,
    sent,
)
from tests.unit.test_expect import outcome, results

SAMPLES = Path(__file__).with_name("samples")
FIREWALLED = SAMPLES / "pair-firewalled.pktrace"
STUCK = SAMPLES / "stuck-datagram.pktrace.gz"  # to an address on the link that nobody has
# One datagram to a closed port. The namespace `idle` and its device `spare` were there all the time,
# and `brief` and `brief0` only for a second in the middle.
PLACES = SAMPLES / "places.pktrace.gz"


@pytest.fixture
def run(capfd):
    def run(*arguments):
        return main(list(map(str, arguments))), " ".join("".join(capfd.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("firewal-rule", "firewall-rule"),
        ("firewall_rule", "firewall-rule"),
        ("firewal", "firewall"),
        ("NETFILTER_DORP", "NETFILTER_DROP"),
        ("closed-port", "no-socket/closed-port"),
        ("no-socket/closed", "no-socket/closed-port"),
        ("fierwall-*", "firewall"),
        ("never-arrived", ""),
    ],
)
def test_an_unknown_cause_or_reason_is_refused_with_a_suggestion(run, name, suggestion):
    code, text = run("report", FIREWALLED, "--expect", f"0 dropped:{name}")
    assert code == 2 and suggestion in text.partition("no reason of the kernel")[2]
    with pytest.raises(UsageError, match="names no cause"):
        pktrace.read(FIREWALLED).expect(f"0 dropped:{name}")


def test_every_cause_and_subcause_can_be_expected():
    for cause in CAUSES:
        name = "/".join(filter(None, (cause.name, cause.subcause)))
        drop = b.family(verdict=Verdict("dropped", cause=cause.name, subcause=cause.subcause))
        assert (outcome(f"dropped:{name}", drop), outcome(f"dropped:{name}", b.family())) == (
            "held",
            "failed",
        )


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("firewall", 1),
        ("fire*", 1),
        ("*-rule", 1),
        ("NETFILTER_*", 1),
        ("firewall-policy", 0),
        ("qdisc/*", 0),
    ],
)
def test_a_wider_name_takes_in_a_rules_drop(run, name, code):
    assert run("report", FIREWALLED, "--expect", f"0 dropped:{name}")[0] == code


def test_a_drop_that_may_have_the_cause_leaves_it_open():
    vague = b.family(verdict=b.FIREWALLED._replace(cause="firewall", rule=None))
    names = ("firewall-rule", "firewall", "no-route")
    assert [outcome(f"0 dropped:{name}", vague) for name in names] == ["undecided", "failed", "held"]


def test_a_reason_counts_if_one_traced_kernel_has_it():
    def checked(name):
        hosts = [b.header(host, hosts=2, reasons={2: host.upper()}) for host in ("no_socket", "brand_new")]
        return results([*hosts, b.family(), b.summary()], f"0 dropped:{name}")[0].outcome

    assert [checked("BRAND_NEW"), checked("NO_SOCKET")] == ["held", "held"]
    # Of another kernel, and of a module that might have been loaded later.
    assert [checked("TCP_LISTEN_OVERFLOW"), checked("RX_DROP_U_REPLAY")] == ["undecided", "undecided"]
    assert parse_expectation("dropped:BRAND_NWE")
    with pytest.raises(UsageError, match="BRAND_NEW"):
        checked("BRAND_NWE")


@pytest.mark.parametrize(
    ("place", "code"),
    [
        *(
            (each, 0)
            for each in ("netns:idle", "netns:id*", "netns:brief", "netns:host", "dev:spare", "dev:brief0")
        ),
        *((each, 4) for each in ("netns:ruoter", "netns:x*", "dev:lfet")),
        *((each, 1) for each in ("netns:router", "dev:left")),
    ],
)
def test_only_a_place_that_existed_can_have_seen_no_packet(run, place, code):
    assert run("report", PLACES, "--expect", f"0 {place}")[0] == code


@pytest.mark.parametrize(
    ("narrowing", "code"),
    [
        (("--filter-netns", "idle"), 0),
        (("--filter-netns", "/run/netns/idle"), 0),
        (("-i", "spa*"), 0),
        (("--filter-netns", "server"), 1),
        (('not netns == "ruoter"',), 1),
        (('netns == "server" or netns == "ruoter"',), 1),
        (('netns == "idle" or netns == "ruoter"',), 4),
        (("--filter-netns", "ruoter"), 4),
        (("--filter-netns", "4026539999"), 4),
        (("-i", "lfet"), 4),
        (("--container", "web"), 4),
        (("--pod", "shop/web"), 4),
    ],
)
def test_a_filter_on_a_place_that_never_existed_upholds_nothing(run, narrowing, code):
    assert run("report", PLACES, "--drops", *narrowing, "--expect", "no-drops")[0] == code


def test_the_api_and_diff_know_of_such_a_place_too(run):
    trace = pktrace.read(PLACES)
    trace.select(netns="idle").expect("none")
    with pytest.raises(AssertionError, match=r"UNDECIDED.*no netns 'ruoter'\. It has: .*router"):
        trace.select(netns="ruoter").expect("none")
    assert run("diff", PLACES, PLACES, "-f", 'UDP() or netns == "ruoter"')[0] == 4


def test_a_datagram_that_waits_for_a_dead_neighbour_may_yet_be_dropped(run):
    with_drops_only = SAMPLES / "stuck-datagram-drops.pktrace.gz"
    for arguments in ([STUCK], [STUCK, "--drops"], [with_drops_only]):
        code, text = run("report", *arguments, "--expect", "no-drops")
        assert code == 4 and "may yet be dropped" in text
    with pytest.raises(AssertionError, match="may yet be dropped"):
        pktrace.read(STUCK).expect("no-drops")


@pytest.mark.parametrize("cause", OUTCOMES["pending"])
@pytest.mark.parametrize(
    ("text", "in_flight", "stuck"),
    [
        ("no-drops", "held", "undecided"),
        ("0 dropped", "held", "undecided"),
        ("0 dropped:no-route", "held", "undecided"),
        ("delivered", "held", "failed"),
        ("netns:server", "held", "failed"),
        ("2 delivered", "undecided", "failed"),
        ("3 delivered", "failed", "failed"),
    ],
)
def test_a_packet_that_is_alive_at_the_end_counts_by_how_long_it_has_waited(cause, text, in_flight, stuck):
    alive = b.family(2, b.LEAVING, b.PENDING._replace(cause=cause))
    ends = (Tick(b.START_NS + span) for span in (SECOND // 20, SECOND))
    assert [outcome(text, b.family(), alive, end) for end in ends] == [in_flight, stuck]


def test_a_live_check_waits_to_see_what_becomes_of_a_packet_in_flight():
    alive = b.family(1, b.LEAVING, b.PENDING._replace(cause="awaiting-neighbour"), waiting=True)
    views = iter(Snapshot([alive], [b.header()], ticks=[Tick(b.START_NS + span)]) for span in (0, SECOND))
    with pytest.raises(AssertionError, match="may yet be dropped"):
        pktrace.Trace(lambda: next(views), lambda _seconds: True).expect("no-drops")


def test_what_only_a_capture_received_is_not_delivered(run):
    syns = ("report", SAMPLES / "capture-running.pktrace.gz", "tcp port 7001", "--expect")
    assert [run(*syns, text)[0] for text in ("delivered", "0 delivered", "4 sent")] == [1, 0, 0]


def test_a_packet_socket_is_the_receiver_of_what_nothing_else_takes():
    taken = Verdict("delivered", "server", cause="packet-socket")

    def beside(original):
        return Family([b.packet(1, verdict=original), b.packet(2, verdict=taken, parent=1)])

    unclaimed = b.ROUTINE._replace(cause="no-protocol")
    families = (b.family(verdict=taken), beside(unclaimed), beside(Verdict("consumed", cause="freed")))
    assert [outcome("delivered", each) for each in families] == ["held", "held", "failed"]


def test_silence_is_judged_on_one_interface(run):
    code, text = run("report", SAMPLES / "one-interface-unanswered.pktrace.gz", "--expect", "no-findings")
    assert code == 1 and "SYNs to 10.5.0.2:81 got no answer" in text


ON_ETH0 = {"header": {"filter_tree": typed.plain(parse("tcp", ifname="eth0"), tagged=True)}}
HEALTHY = [sent(n, layers, n / 100) for n, layers in enumerate(REQUEST + RESPONSE, 1)]
THE_CLIENTS = [each for each in HEALTHY if each.packets[0].flow.dport == 80]
FORWARDED = [Family([replace(PING[0].packets[0], legs=b.legs("router left: ip_rcv ip_forward"))])]


@pytest.mark.parametrize(
    ("families", "how", "wanted"),
    [
        (SYNS, {"text": "dst port 80"}, "undecided"),
        (THE_CLIENTS, {"text": "dst port 80"}, "undecided"),
        ([sent(1, THERE / ICMP(), 4.9)], {"text": "icmp[icmptype] == icmp-echo"}, "undecided"),
        (THE_CLIENTS, ON_ETH0, "undecided"),  # the replies took another device
        (FORWARDED, {}, "undecided"),
        (SYNS, {"stop_reason": "count"}, "undecided"),
        (SYNS[:1], {"stop_reason": "count"}, "held"),
        (HEALTHY, {"stop_reason": "count"}, "held"),
        (HEALTHY, ON_ETH0, "held"),
        ([sent(1, THERE / ICMP(), 4.9)], {"text": "icmp"}, "held"),
    ],
)
def test_no_findings_is_undecided_where_silence_cannot_be_judged(families, how, wanted):
    conclusion = conclude(families, **how)
    assert not causes(conclusion)
    assert outcome("no-findings", *families, conclusion=conclusion) == wanted


def test_a_limit_on_the_output_hides_no_drop_from_a_check(run):
    limited = ("report", FIREWALLED, "--output-limit-lines", "1", "--expect", "no-drops")
    assert [run(*limited)[0], run(*limited, "--json")[0]] == [1, 4]


def test_a_comparison_of_nothing_is_undecided(run):
    code, text = run("diff", FIREWALLED, FIREWALLED, "-f", "port 1")
    assert code == 4 and text.endswith("The traces cannot be compared.")
