"""Filters as people type, paste and save them, and how they are explained."""

import pytest

from pktrace.errors import UsageError
from pktrace.filter.explain import explain
from pktrace.filter.parse import parse
from pktrace.filter.syntax.dialect import is_scapy_style
from pktrace.filter.syntax.source import read_filter_file
from tests.unit.filter_support import refusal


@pytest.mark.parametrize(
    "text",
    [
        "TCP port 80",
        "port 80 and not UDP",
        "TCP[13] & 2 != 0",
        "ip proto \\tcp",
        "not(len = 5)",
        "host dev",
        "host pkt.example or host skb.example.test",
        "src IP.example",
        "host a.example or pid.example or my-pod.example",
        "ifindex 2",
        "inbound",
    ],
)
def test_this_is_pcap_syntax(text):
    assert not is_scapy_style(text)


@pytest.mark.parametrize(
    "text",
    [
        "not ARP",
        "IPv6",
        "DNS and outbound",
        "IP/TCP",
        "not dev == lo",
        "len > 5 and pid == 1",
        "ifindex == 2",
    ],
)
def test_this_is_scapy_style(text):
    assert is_scapy_style(text)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("TCP Port 80 AND NOT Host 10.0.0.1", "tcp port 80 and not host 10.0.0.1"),
        ("\u201ctcp port 80\u201d", "tcp port 80"),
        ("portrange\u00a01\u20139\u200b", "portrange 1-9"),
        ("IP(dst=\u201c10.0.0.1\u201d)/TCP(flags=\u2018S\u2019)", 'IP(dst="10.0.0.1")/TCP(flags="S")'),
        ('dev == "a#b"  # it\'s a comment\r\n or UDP', "dev == 'a#b' or UDP"),
    ],
)
def test_a_filter_may_be_typed_loosely(typed, meant):
    assert parse(typed) == parse(meant)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("tcp p\u043ert 80", "CYRILLIC SMALL LETTER O"),
        ("tcp\0 port 80", "U+0000"),
        ('dev == "\x1b[2J"', "U+001B"),
        ("tcp \udc80", "U+DC80"),
    ],
    ids=ascii,
)
def test_a_stray_character_is_named_and_never_printed_raw(text, named):
    message = refusal(text)
    assert named in message
    assert message.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_comments_crlf_and_a_byte_order_mark(tmp_path, encoding):
    path = tmp_path / "filter"
    path.write_bytes("# caf\u00e9's web\r\ntcp port 80  # plain\r\n\r\nor udp\r\n".encode(encoding))
    assert parse(read_filter_file(str(path))) == parse("tcp port 80 or udp")


def test_a_mistake_in_a_file_names_its_line(tmp_path):
    path = tmp_path / "filter"
    path.write_text("# web\nIP.ttl < 5 and\nTCP.dprot == 80\n")
    assert refusal(read_filter_file(str(path))).startswith("bad filter, line 3:")


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (None, "No such file"),
        (b"# nothing\n", "holds no filter"),
        (b"\xd4\xc3", "not text"),
        (bytes(10**6), "too large"),
    ],
    ids=["missing", "empty", "binary", "huge"],
)
def test_a_file_without_a_filter_is_refused(tmp_path, content, advice):
    path = tmp_path / "filter"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=advice):
        read_filter_file(str(path))


def test_an_explanation_shows_grouping_values_and_places():
    assert explain(
        parse('IP(dst="10.0.2.0/24")/TCP(dport=[80, 81, 443]) or UDP.sport != 53 and not IP.ttl > 4')
    ) == (
        "A packet matches if, at some point of its path:\n"
        "  any of:\n"
        "    all of:\n"
        "      IP.dst is 10.0.2.0/24  (bytes 16-19 of IP)\n"
        "      TCP.dport is 80 to 81, 443  (bytes 2-3 of IP / TCP)\n"
        "    all of:\n"
        "      UDP.sport is not 53  (bytes 0-1 of IP|IPv6 / UDP)\n"
        "      not:\n"
        "        IP.ttl is 5 to 255  (byte 8 of IP)\n"
        "VLAN tags are skipped: tagged and untagged packets match alike.\n"
        "It tests something that changes along the path, so it runs at every function (--exhaustive)."
    )


def test_an_explanation_covers_the_options_too():
    text = explain(parse("VLAN 7", ifname="eth0", netns="a\x1b", mark="1/3", where_c="skb->len > 9"))
    for part in (
        "pcap syntax: vlan 7",
        "dev is 'eth0'",
        "netns 'a\\x1b'",
        "skb.mark & 0x3 is 1",
        "C: skb->len",
    ):
        assert part in text
    assert "every network packet" in explain(None)
