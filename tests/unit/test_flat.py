"""--flat, read by columns as a script would."""

import io

import pytest

from pktrace.model import Change, Flow, Process
from pktrace.output.text.flat import FlatOutput
from tests.unit import builders as b

PATH = "client -: ip_local_out | client eth0: ip_output | router left: ip_rcv"


def written(*families, **options):
    stream = io.StringIO()
    b.play(FlatOutput(stream, None, **options), b.trace(*families))
    return stream.getvalue()


def rows(*families, **options):
    heading, *lines = written(*families, **options).splitlines()
    names = heading.split()
    return [dict(zip(names, line.split(maxsplit=len(names) - 1))) for line in lines]


def test_a_line_for_each_hop_and_the_verdict_on_the_last():
    first, _, last = rows(b.family(7, PATH, b.FIREWALLED, sender=Process(5, "Web Content")))

    assert first == {
        "PACKET": "7",
        "CPU": "0",
        "PROCESS": "Web\\x20Content:5",
        "NETNS": "client",
        "IFACE": "-",
        "TUPLE": "10.0.1.2:40312->10.0.2.2:80(tcp)",
        "FUNC": "ip_local_out",
    }
    assert last["FUNC"] == "ip_rcv  DROPPED in router by the firewall (NETFILTER_DROP)"


@pytest.mark.parametrize(
    ("style", "third"),
    [("absolute", "2026-12-25T14:02:07.113205118Z"), ("current", "1798207327113205118"), ("relative", "500")],
)
def test_timestamps(style, third):
    assert rows(b.family(1, PATH), timestamp=style)[2]["TIMESTAMP"] == third


def test_the_optional_columns_follow_a_packet_into_a_tunnel():
    outer = Flow("udp", "fd00::1", 5000, "fd00::2", 4789)
    family = b.family(1, PATH, changes=(Change(1, "encapsulate", b.WEB, outer),))
    family.packets[0].hops[1].flow, family.packets[0].hops[1].mark = outer, 255

    before, inside, after = rows(family, meta=True, tcp_flags=True, tunnel=True)

    assert (before["TUPLE"], before["TUNNEL"]) == ("10.0.1.2:40312->10.0.2.2:80(tcp:S)", "-")
    assert (after["TUPLE"], after["TUNNEL"]) == ("[fd00::1]:5000->[fd00::2]:4789(udp)", before["TUPLE"])
    assert (inside["MARK"], inside["LEN"]) == ("0xff", "60")


def test_the_hops_of_a_waiting_packet_are_not_repeated():
    early = b.family(1, PATH, b.PENDING, waiting=True)
    lines = rows(early, early, b.family(1, f"{PATH} ip_error", b.NO_ROUTE))
    assert [row["FUNC"].split()[0] for row in lines] == ["ip_local_out", "ip_output", "ip_rcv", "ip_error"]


def test_a_drop_without_hops_still_gets_its_line():
    (row,) = rows(b.family(1, "", b.FIREWALLED, complete=False))
    assert row["FUNC"] == "nf_hook_slow  DROPPED in router by the firewall (NETFILTER_DROP), INCOMPLETE"


def test_the_limit_counts_the_lines_that_are_shown():
    stream = io.StringIO()
    output = FlatOutput(stream, None, max_lines=3, functions="ip_forward".__ne__)
    assert not b.play(output, [b.family(1, "a b: ip_rcv ip_forward ip_output")]).full

    assert b.play(output, [b.family(2), b.summary()]).full
    assert len(stream.getvalue().splitlines()) == 1 + 3


def test_hostile_names_stay_text():
    text = written(b.hostile_family(), meta=True, tunnel=True, tcp_flags=True)
    assert "\\x1b" in text
    assert b.controls(text) == set()
