"""Shortcuts for the filter tests."""

import random
import struct
from functools import cache
from typing import Optional

import pytest

from pktrace.errors import UsageError
from pktrace.filter.ebpf.compile import compile_filter
from pktrace.filter.parse import parse
from pktrace.filter.tree import Tree
from pktrace.kernel import btf
from pktrace.model import Flow, Headers, Packet, Verdict
from pktrace.typed import dumps, loads
from tests.unit.filter_cases import random_frame
from tests.unit.filter_machine import Machine


@cache
def frames():
    rng = random.Random(1)
    return [random_frame(rng) for _ in range(160)]


def machine(text, *, exclude=(), **options):
    """The tree goes through JSON, as it does on its way to another host."""
    tree = loads(Optional[Tree], dumps(parse(text, **options), tagged=True))
    return Machine(compile_filter(tree, small_btf(), exclude=exclude))


def refusal(text, **options):
    with pytest.raises(UsageError) as caught:
        machine(text, **options)
    return str(caught.value)


def recorded(frame, *, length=None, has_link=True, vlan=None, **more):
    headers = Headers(Flow("ip"), frame, has_link, length or len(frame), vlan=vlan)
    members = {"legs": (), "hops": [], "offsets_ns": [], "headers": headers, **more}
    return Packet(1, "host", 0, True, True, Verdict("sent"), **members)


@cache
def small_btf():
    """A kernel with one field of each kind. Members are (name, type, byte offset, bit offset, bits)."""
    strings, words = bytearray(b"\0"), []

    def name(text):
        if text and f"\0{text}\0".encode() not in strings:
            strings.extend(text.encode() + b"\0")
        return strings.index(f"\0{text}\0".encode()) + 1 if text else 0

    def add(text, kind, size_or_type, extra=(), count=0, flag=0):
        words.append([name(text), flag << 31 | kind << 24 | count, size_or_type, *extra])
        return len(words)

    def add_struct(text, *members):
        extra = []
        for member, type_id, offset, *bit_field in members:
            shift, bits = bit_field or (0, 0)
            extra += [name(member), type_id, bits << 24 | 8 * offset + shift]
        return add(text, btf.STRUCT, 64, extra, len(members), flag=1)

    u8, u16, u32, u64 = (add(f"u{8 * size}", btf.INT, size, [8 * size]) for size in (1, 2, 4, 8))
    s32, s64 = (add(f"s{8 * size}", btf.INT, size, [1 << 24 | 8 * size]) for size in (4, 8))
    text = add("", btf.ARRAY, 0, [u8, u32, 16])
    state = add("state", btf.ENUM, 4, [name("UP"), 1, name("DOWN"), 2], 2)
    device = add_struct("net_device", ("name", text, 0), ("mtu", u32, 16), ("state", state, 20))
    node_pointer = add("", btf.PTR, len(words) + 2)
    add_struct("kernfs_node", ("parent", node_pointer, 0), ("id", u64, 8))
    cgroup = add_struct("cgroup", ("kn", node_pointer, 8))
    cgroup_data = add_struct("sock_cgroup_data", ("cgroup", add("", btf.PTR, cgroup), 0))
    sock = add_struct(
        "sock", ("sk_cgrp_data", cgroup_data, 16), ("daddr", add("__be32", btf.TYPEDEF, u32), 0)
    )
    add_struct(
        "sk_buff",
        ("dev", add("", btf.PTR, device), 0),
        ("sk", add("", btf.PTR, sock), 8),
        ("mark", u32, 16),
        ("skb_iif", s32, 20),
        ("tstamp", s64, 24),
        ("protocol", add("__be16", btf.TYPEDEF, u16), 32),
        ("pkt_type", u8, 34, 0, 3),
        ("ip_summed", u8, 34, 5, 2),
        ("cb", text, 40),
    )
    types = b"".join(struct.pack(f"<{len(each)}I", *each) for each in words)
    header = struct.pack("<HBBIIIII", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(strings))
    return btf.Btf(header + types + bytes(strings))
