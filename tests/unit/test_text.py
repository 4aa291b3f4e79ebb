"""The text for people."""

import io
import subprocess
import sys
import unicodedata
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.errors import UsageError
from pktrace.model import Change, Dns, Family, Link, Lost, Notice, Process, Program, Tick
from pktrace.output.safe import printable
from pktrace.output.text.narrator import Narrator
from pktrace.output.text.output import TextOutput
from tests.unit import builders as b

SHORT = "client eth0: ip_output skb_push veth_xmit | router left: ip_rcv nf_hook_slow kfree_skbmem"


def shown(events, **options):
    data, status = io.StringIO(), io.StringIO()
    b.play(TextOutput(data, status, **options), events)
    return data.getvalue(), status.getvalue()


def text(*families, **options):
    return shown(b.trace(*families), **options)[0]


def test_a_drop_is_told_once_and_then_referred_to():
    first = b.family(3, SHORT, b.FIREWALLED, sender=b.CURL, step_ns=4000)
    again = b.family(4, SHORT, b.FIREWALLED, sender=b.CURL, time_ns=b.START_NS + 1_007_347_000)

    data, status = shown(b.trace(first, again))

    assert data.splitlines() == [
        "#3  14:02:07.113204  TCP 10.0.1.2:40312 > 10.0.2.2:80 [S], from curl[812]",
        "    client eth0    +0 µs  ip_output > veth_xmit",
        "    router left   +12 µs  ip_rcv > nf_hook_slow (2 hops hidden)",
        "    DROPPED in router by the firewall (NETFILTER_DROP)",
        "      inet fw, chain forward > web, handle 7: tcp dport 80 drop",
        "      A firewall rule dropped it.",
        "      check: nft -a list chain inet fw web",
        "#4  14:02:08.120551  TCP 10.0.1.2:40312 > 10.0.2.2:80 [S]  as #3, DROPPED",
    ]
    assert status.endswith("2 packets, 2 dropped. 1,716 functions through tracing-multi.\n")


def test_another_rule_on_the_same_path_is_never_hidden_behind_the_first():
    path = b.legs(SHORT)
    other = b.FIREWALLED._replace(rule=b.FIREWALLED.rule._replace(handle=9))

    last = text(b.family(1, path, b.FIREWALLED), b.family(2, path, b.FIREWALLED), b.family(3, path, other))

    assert "path as #1" in last.partition("#3")[2]
    assert "handle 9" in last


def test_a_family_is_a_tree_with_its_rewrites_and_links():
    nat = Change(3, "rewrite", b.WEB._replace(dst="10.96.0.1"), b.WEB)
    told = b.story(
        Family(
            [
                b.packet(1, "client -: tcp_connect", b.SPLIT),
                b.packet(2, SHORT, b.FIREWALLED, parent=1, relation="clone", changes=(nat,)),
                b.packet(3, parent=1, relation="clone", links=(Link("retransmits", 2),)),
            ]
        )
    )

    heads = [line for line in told.splitlines() if "#" in line]
    assert heads[1:] == ["├─ #2  clone of #1 [S]", "└─ #3  clone of #1 [S], retransmits #2"]
    assert "rewritten in router: TCP 10.0.1.2:40312 > 10.96.0.1:80" in told
    assert max(map(len, told.splitlines())) <= 80


def test_a_waiting_packet_is_told_early_and_then_only_what_is_new():
    waiting = "client eth0: ip_output neigh_resolve_output"
    early = b.family(1, waiting, b.PENDING, waiting=True)

    data = text(early, early, b.family(1, f"{waiting} arp_error_report", b.NO_ROUTE))

    assert (data.count("PENDING"), data.count("ip_output"), data.count("continued")) == (1, 1, 1)
    assert "arp_error_report" in data.partition("continued")[2]


def test_an_unread_packet_is_not_told_again_when_the_trace_ends():
    unread = b.DELIVERED._replace(unread=True)
    assert text(b.family(1, verdict=unread, waiting=True), b.family(1, verdict=unread)).count("#1") == 1


def test_losses_are_said_for_the_packet_and_for_the_trace():
    events = b.trace(b.dropped(complete=False), lost=Lost(3, 1), complete=False, remarks=["Raise --ring."])

    data, status = shown(events)

    assert "INCOMPLETE" in data
    assert "Raise --ring." in status
    assert status.endswith("The trace is INCOMPLETE: pktrace did not record 1 packet and 3 events.\n")


def test_verbose_has_every_hop_with_its_result_and_the_decoded_headers():
    family = b.family(1, SHORT, b.FIREWALLED)
    hop = family.packets[0].hops[4]
    hop.returned, hop.return_name, hop.duration_ns, hop.detail = -1, "-EPERM", 1500, {"stack": ["ip_forward"]}

    lines = text(family, verbose=True).splitlines()

    assert "IP / TCP 10.0.1.2:40312 > 10.0.2.2:" in lines[1]
    assert sum("cpu0" in line for line in lines) == 6
    assert lines[7].endswith("nf_hook_slow = -EPERM (1.5 µs)")
    assert [line.strip() for line in lines[8:10]] == ["stack:", "ip_forward"]


def test_a_function_filter_narrows_the_path_and_keeps_the_verdict():
    data = text(b.dropped(), functions=lambda name: name.startswith("skb_release"))
    assert ("skb_release_data" in data, "ip_rcv" in data, "DROPPED" in data) == (True, False, True)


@pytest.mark.parametrize(
    ("style", "start"),
    [("relative", "#2  +0.250000  TCP"), ("none", "#2  TCP"), ("current", "#2  1798207327363204118  TCP")],
)
def test_timestamp_styles(style, start):
    assert start in text(b.family(1), b.family(2, time_ns=b.START_NS + 250_000_000), timestamp=style)


def test_an_unknown_timestamp_style_is_refused():
    with pytest.raises(UsageError, match="absolute, current"):
        shown([], timestamp="local")


def test_colour_is_only_there_when_asked_for():
    assert "\x1b[1;31mDROPPED" in text(b.dropped(), color=True)
    assert "\x1b" not in text(b.dropped())


def test_a_tick_flushes_and_a_flood_without_one_is_not_held():
    stream = io.StringIO()
    output = b.play(TextOutput(stream, None), [b.family(1), Tick(b.START_NS)])
    assert stream.getvalue().startswith("#1 ")

    b.play(output, [b.family(2)] * 1000)
    assert stream.getvalue().count("#2 ") > 700


PATHS = [b.legs(SHORT), b.legs(b.DELIVERED_PATH)]
ODDITIES = [
    {},
    {},
    {},
    {"complete": False},
    {"sender": Process(9, "dig")},
    {"parent": 1, "relation": "clone"},
    {"links": (Link("answers", 1),)},
    {"changes": (Change(0, "mark", 0, 1),)},
    {"programs": (Program("tc", "guard", 4, "TC_ACT_OK"),)},
    {"headers": None},
    {"headers": b.headers(vlan=7)},
    {"headers": b.headers(dns=Dns(1, "a.example", "A"))},
    {"headers": b.headers(dns=Dns(2, "b.example", "A"))},
    {"sender": b.CURL},
    {"headers": b.headers(tunnel="vxlan", inner=b.DNS)},
    {"headers": b.headers(info="PA", payload=78)},
]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(PATHS),
            st.sampled_from([b.DELIVERED, b.FIREWALLED]),
            st.sampled_from(ODDITIES),
            st.integers(-(10**9), 10**9),
        ),
        min_size=15,
        max_size=40,
    ),
    st.integers(70, 82),
)
def test_the_short_cut_for_repeats_prints_what_the_narrator_would(choices, width):
    families = [
        b.family(number, path, verdict, time_ns=b.START_NS + gap_ns, **odd)
        for number, (path, verdict, odd, gap_ns) in enumerate(choices, start=90)
    ]
    narrator = Narrator(width=width, color=True)
    in_order = sorted(families, key=lambda family: family.packets[0].time_ns)
    assert text(*families, width=width, color=True) == "".join(map(narrator.tell, in_order))


def test_default_text_needs_neither_hops_nor_heavy_imports():
    assert "as #1" in text(*(b.family(number, hops=None) for number in (1, 2)))
    program = "import sys, pktrace.output.text.output; print({'scapy', 'tabulate'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("verbose", [False, True])
def test_names_from_the_traced_host_cannot_act_on_the_terminal(verbose):
    events = [
        replace(b.header(b.HOSTILE), filter=b.HOSTILE, kernel=b.HOSTILE),
        b.header(),
        Notice(b.HOSTILE),
        b.hostile_family(),
        b.summary(remarks=[b.HOSTILE], device_drops={b.HOSTILE: 1}),
    ]
    for output in shown(events, verbose=verbose):
        assert "\\x1b]0;x\\x07" in output
        assert b.controls(output) == set()


@settings(derandomize=True)
@given(st.text(st.characters()))
def test_printable_leaves_no_control_and_changes_nothing_else(name):
    assert not any(unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") for char in printable(name))
    assert printable(f"naïve 網 {name}").startswith("naïve 網 ")


@pytest.mark.parametrize(
    ("functions", "row"), [(None, "+2.00 s  udp_rcv"), (lambda name: name == "skb_pull", "+1.00 s  skb_pull")]
)
def test_a_row_has_the_time_of_the_first_hop_that_it_shows(functions, row):
    slow = b.family(1, "server -: skb_push | server eth0: skb_pull udp_rcv", step_ns=10**9)
    assert row in text(slow, functions=functions)
