"""Tests of the skb's fields, the place and the sender."""

import struct

import pytest

from pktrace.errors import CannotTrace
from pktrace.filter.ebpf import kernel_fields
from tests.unit.filter_support import machine, refusal

SKB, DEVICE, SOCK, CGROUP, NODES = (0xFFFF_8880_0000_0000 + 0x1000 * number for number in range(5))


def kernel(dev=DEVICE, cgroups=(30, 20, 1)):
    """The view's members and kernel memory for an skb laid out as in small_btf."""
    memory = {
        SKB: struct.pack("<QQIiq2sB5x16s", dev, SOCK, 0xA07, -2, -(2**40), b"\x86\xdd", 0b0100_1011, b"\1\2"),
        DEVICE: struct.pack("<16sII", b"eth0\0left over", 1400, 2),
        SOCK: struct.pack("<4s12xQ", bytes([10, 0, 2, 2]), CGROUP),
        CGROUP: struct.pack("<8xQ", NODES),
    }
    for level, number in enumerate(cgroups):
        parent = NODES + 16 * (level + 1) if level + 1 < len(cgroups) else 0
        memory[NODES + 16 * level] = struct.pack("<QQ", parent, number)
    return {"skb": SKB, "memory": memory}


def answer(text, **members):
    """True, False, or None if neither the filter nor its negation matches."""
    both = machine(text).matches(**members), machine(f"not ({text})").matches(**members)
    return {(True, False): True, (False, True): False, (False, False): None}[both]


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("skb.mark == 0xa07", "skb.mark != 0xa07"),
        ("skb.mark & 0xff == 7", "skb.mark & 0xf000"),
        ("skb->dev->mtu < 1500", "skb.dev.mtu < 1400"),
        ("skb.dev.mtu in [9000, (1300, 1400)]", "skb.dev.mtu in range(1300, 1400)"),
        ("skb.skb_iif == -2", "skb.skb_iif > 0"),
        ("-3 < skb.skb_iif < 3", "skb.skb_iif <= -3"),
        (f"skb.tstamp == {-(2**40)}", f"skb.tstamp > {-(2**40)}"),
        ("skb.protocol == 0x86dd", "skb.protocol == 0xdd86"),
        ("skb.pkt_type == 3 and skb.ip_summed == 2", "skb.pkt_type > 3 or skb.ip_summed == 3"),
        ("skb.cb[1] == 2", "skb.cb[2]"),
        ("skb.sk", "skb.sk == None"),
        ("skb.dev.state == DOWN", 'skb.dev.state == "UP"'),
        ('skb.dev.name == "eth0"', 'skb.dev.name in ["eth", "eth01"]'),
        ('skb.dev.name == "eth*"', 'skb.dev.name == "veth*"'),
        ('skb.sk.daddr in "10.0.2.0/24"', "skb.sk.daddr == 2.2.0.10"),
    ],
)
def test_fields_of_the_skb(holds, fails):
    assert answer(holds, **kernel()) is True
    assert answer(fails, **kernel()) is False
    assert machine(holds).compiled.needs.exhaustive


@pytest.mark.parametrize(
    "members", [kernel(dev=0), kernel(dev=0xBAD), {"skb": 0}], ids=["null", "wild", "xdp"]
)
def test_a_field_that_cannot_be_reached_decides_nothing(members):
    assert answer("skb.dev.mtu < 1500", **members) is None
    assert answer("skb.dev.mtu < 1500 or len > 1", **members) is True


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("skb.dev.mut > 1", "Did you mean mtu?"),
        ("skb.pkt_type == 8", "holds 0 to 7"),
        ("skb.dev.state == DWN", "Did you mean DOWN?"),
        ("skb.dev.name > 1", "is a string"),
        ('skb.dev.name == "seventeen-letters"', "16 bytes at most"),
        ("skb.cb[16] == 0", "highest index is 15"),
        ("skb.sk.sk_cgrp_data == 1", "not a number or a string"),
    ],
)
def test_a_path_that_does_not_fit_this_kernel_is_refused(text, advice):
    assert advice in refusal(text)


def test_devices_are_tested_by_name_prefix_and_number_once_there_is_one():
    texts = ['dev == "veth1"', "dev == veth", 'dev in ["lo", "veth*"]', "dev != lo", "ifindex == 4"]
    assert [answer(text, dev=b"veth1", ifindex=4) for text in texts] == [True, False, True, True, True]
    assert {answer(text) for text in texts} == {None}


def test_the_sender_is_tested_where_there_is_one():
    texts = ["pid == 812", "pid > 812", 'comm == "systemd-resolved"', 'comm == "systemd"']
    assert [answer(text, pid=812, comm=b"systemd-resolve") for text in texts] == [True, False, True, False]
    assert {answer(text) for text in texts} == {None}


def test_each_namespace_gets_one_bit():
    text = 'netns in ["a", 4026531840] and not (pod == "web" or netns == "a")'
    assert machine(text).compiled.needs.namespaces == [
        ("netns", "a"),
        ("netns", "4026531840"),
        ("pod", "web"),
    ]
    assert [bits for bits in range(8) if answer(text, netns=1, netns_sets=bits)] == [0b010]
    assert answer(text, netns=0) is None


def test_direction():
    assert [answer("outbound and len(pkt) > 1", outbound=value) for value in (0, 1)] == [False, True]
    assert [answer("inbound and len(pkt) > 1", outbound=value) for value in (0, 1)] == [True, False]


def test_a_cgroup_takes_in_those_below_it_on_the_way_out():
    sent = {**kernel(), "outbound": 1}
    assert [answer(f"cgroup == {number}", **sent) for number in (30, 20, 1, 21)] == [True, True, True, False]
    assert answer("cgroup == 30", **kernel()) is None


def test_a_cgroup_is_found_by_its_path_with_or_without_the_mount_point(tmp_path, monkeypatch):
    (tmp_path / "web.slice").mkdir()
    mounts = tmp_path / "mounts"
    mounts.write_text(f"proc /proc proc rw 0 0\ncgroup2 {tmp_path} cgroup2 rw 0 0\n")
    monkeypatch.setattr(kernel_fields.roots, "read_text", lambda _path: mounts.read_text())
    monkeypatch.setattr(kernel_fields.roots, "is_host_elsewhere", lambda: False)
    sent = {**kernel(cgroups=[(tmp_path / "web.slice").stat().st_ino]), "outbound": 1}
    for path in ("/web.slice", "web.slice", tmp_path / "web.slice"):
        assert answer(f'cgroup == "{path}"', **sent)
    assert "there is no cgroup" in refusal('cgroup == "/db.slice"')
    mounts.write_text("")
    with pytest.raises(CannotTrace, match="no cgroup2 file system"):
        machine('cgroup == "/web.slice"')


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ifname": "eth0"}, 'dev == "eth0"'),
        ({"netns": "/run/netns/a"}, 'netns == "/run/netns/a"'),
        ({"container": "web"}, 'container == "web"'),
        ({"pod": "web"}, 'pod == "web"'),
        ({"mark": "7"}, "skb.mark == 7"),
        ({"mark": "0xA00/0xf00"}, "skb.mark & 0xf00 == 0xa00"),
        ({"ifname": "lo", "mark": 7}, 'dev == "lo" and skb.mark == 7'),
    ],
)
def test_each_option_works_alone_and_means_the_same_as_its_expression(options, text):
    assert machine("", **options).compiled == machine(text).compiled


def test_options_narrow_a_pcap_filter():
    narrowed = machine("greater 14", ifname="eth0")
    assert narrowed.matches(bytes(20), dev=b"eth0", ifindex=2)
    assert not narrowed.matches(bytes(20), dev=b"eth1", ifindex=3)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"mark": "seven"}, "like 7 or 0xa00/0xf00"),
        ({"mark": "4294967296"}, "32-bit"),
        ({"mark": "0x1/0xf0"}, "can never match"),
        ({"ifname": "a" * 16}, "1 to 15"),
        ({"ifname": "\udc80"}, "1 to 15"),
        ({"netns": ""}, "is empty"),
        ({"where_c": " "}, "not a C condition"),
    ],
)
def test_a_bad_option_is_refused(options, advice):
    assert advice in refusal("", **options)


def elf_section(path, wanted):
    data = path.read_bytes()
    (table,), (entry_size, count, names_index) = (
        struct.unpack_from("<Q", data, 40),
        struct.unpack_from("<3H", data, 58),
    )
    sections = [struct.unpack_from("<I20xQQ", data, table + entry_size * index) for index in range(count)]
    names = data[sections[names_index][1] :]
    return next(
        data[start : start + size] for name, start, size in sections if names.startswith(wanted, name)
    )
