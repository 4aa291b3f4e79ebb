"""Runs a filter on recorded packets, for `pktrace report`.

As in the kernel, a packet is picked if the filter holds at some point of its path.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.filter import ranges, tree
from pktrace.filter.ebpf import classic
from pktrace.filter.ebpf.kernel_fields import number_ranges
from pktrace.filter.interpret.dissect import Frame, Missing, NotCaptured
from pktrace.filter.interpret.recorded_places import RecordedPlaces, netns_name
from pktrace.filter.interpret.run_classic import run_classic
from pktrace.filter.needs import needs_of, reads_link, view_members
from pktrace.filter.protocols import ETHER_TYPE_AT, VLAN_TAG_SIZE, VLAN_TYPES
from pktrace.filter.tree import Leaf, Node, Tree
from pktrace.kernel.fields import Field
from pktrace.model import Headers, Packet, Process, spoken

_MARK = Field(
    pointers=(), offset=0, size=4, shift=0, bits=0, signed=False, kind="int", big_endian=False, names={}
)
_LOWEST_NETNS_INODE = 0xE0000000  # any pid is far below
_NO_CONTAINERS: frozenset[tree.Namespace] = frozenset()
_UNRECORDED = {"outbound": "the direction", "pkt_type": "the direction", "ifindex": "device numbers"}


class _Snapshot(NamedTuple):
    """A packet at one point of its path."""

    netns: str | None = None
    netns_inode: int | None = None
    dev: str | None = None
    mark: int = 0
    headers: Headers | None = None


def matcher(
    parsed: Tree | None, places: RecordedPlaces | None = None, *, on_the_way: bool = False
) -> Callable[[Packet], bool]:
    """Raises UsageError if recordings lack what is tested. So does the result, past the snaplen.

    Containers and pods need `places`. With `on_the_way`, it picks only packets that are bound for one, as if
    they were in it.
    """
    if parsed and parsed.where_c:
        raise _refusal("what --where-c reads")
    if not parsed or not (root := parsed.test):
        return lambda packet: True
    tests = list(tree.leaves(root))
    for test in tests:
        if isinstance(test, tree.Namespace) and test.kind != "netns":
            if not places:
                raise _refusal(f"the namespace of each {test.kind}")
        elif missing := _unrecorded(test):
            raise _refusal(missing)
    needs = needs_of(parsed)
    by_hop = any(
        isinstance(test, tree.SkbField) or (isinstance(test, tree.Namespace) and test.text.isdigit())
        for test in tests
    )

    def matches(packet: Packet) -> bool:
        kept, bound_for = None, _NO_CONTAINERS
        if places and on_the_way and not (bound_for := places.bound_for(packet)):
            return False
        for snapshot in dict.fromkeys(_snapshots(packet, by_hop=by_hop, by_leg=needs.place)):
            evaluation = _Evaluation(parsed, snapshot, packet.sender, places, bound_for, tagged=needs.vlan)
            answer = evaluation.answer(root)
            if answer:
                return True
            if answer is None and evaluation.truncated and snapshot.headers:
                kept = len(snapshot.headers.frame)
        if kept is not None:
            raise UsageError(
                f"cannot run this filter on packet #{packet.id}: it reads past the {kept} bytes that were "
                "recorded. Record with a larger --snaplen, or give the filter when tracing."
            )
        return False

    return matches


def _refusal(missing: str) -> UsageError:
    return UsageError(
        f"cannot run this filter on a recording, which does not hold {missing}. Give the filter when tracing."
    )


def _unrecorded(test: Leaf) -> str | None:
    if isinstance(test, tree.Cgroup):
        return "cgroups"
    if isinstance(test, tree.SkbField):
        if test.path != "skb.mark":
            return f"{test.path} (of the skb's fields, only skb.mark)"
        number_ranges(test, _MARK)
    if isinstance(test, tree.Namespace):
        name = netns_name(test.text)
        if "/" in name or (re.fullmatch("[0-9]{1,10}", name) and int(name) < _LOWEST_NETNS_INODE):
            return "the pids and paths of namespaces, only their names and inodes"
    return next((_UNRECORDED[member] for member in view_members(test) if member in _UNRECORDED), None)


def _snapshots(packet: Packet, *, by_hop: bool, by_leg: bool) -> Iterator[_Snapshot]:
    """A packet has its first and last headers, which apply before the first rewrite and after the last."""
    places = [_Snapshot()]
    starts = [0]
    if by_hop and packet.hops:
        places = [_Snapshot(hop.netns, hop.netns_inode, dev=hop.dev, mark=hop.mark) for hop in packet.hops]
        starts = list(range(len(places)))
    elif by_leg and packet.legs:
        places = [_Snapshot(netns=leg.netns, dev=leg.dev) for leg in packet.legs]
        starts = [leg.start for leg in packet.legs]
    rewrites = [change.hop for change in packet.changes if change.kind != "mark"]
    for place, start, end in zip(places, starts, [*starts[1:], float("inf")]):
        if not rewrites or start < rewrites[0] or start == 0:
            yield place._replace(headers=packet.headers)
        if not rewrites or end > rewrites[-1]:
            yield place._replace(headers=packet.last_headers or packet.headers)


def _filter_frame(headers: Headers, *, tagged: bool) -> Frame:
    addresses, rest = headers.frame[:ETHER_TYPE_AT], headers.frame[ETHER_TYPE_AT:]
    while not tagged and int.from_bytes(rest[:2], "big") in VLAN_TYPES:
        rest = rest[VLAN_TAG_SIZE:]
    if tagged and headers.vlan is not None and int.from_bytes(rest[:2], "big") not in VLAN_TYPES:
        rest = b"\x81\x00" + headers.vlan.to_bytes(2, "big") + rest
    data = addresses + rest
    return Frame(data, headers.length + len(data) - len(headers.frame))


class _Evaluation:
    """Three-valued: None is undecided."""

    def __init__(
        self,
        parsed: Tree,
        snapshot: _Snapshot,
        sender: Process | None,
        places: RecordedPlaces | None,
        bound_for: frozenset[tree.Namespace],
        *,
        tagged: bool,
    ) -> None:
        self._places, self._bound_for = places, bound_for
        self._headers, self._snapshot, self._sender = parsed.headers, snapshot, sender
        self._frame = _filter_frame(snapshot.headers, tagged=tagged) if snapshot.headers else None
        self.truncated = False  # a test needed bytes of the packet that were not recorded

    def answer(self, node: Node) -> bool | None:
        if isinstance(node, tree.Not):
            answer = self.answer(node.arg)
            return None if answer is None else not answer
        if isinstance(node, tree.Group):
            deciding, undecided = node.op == "or", False
            for answer in map(self.answer, node.args):
                if answer is deciding:
                    return deciding
                undecided |= answer is None
            return None if undecided else not deciding
        if not isinstance(node, (tree.Pcap, tree.HasHeader, tree.HeaderField)):
            return self._metadata(node)
        if self._frame is None:
            return None
        try:
            return self._content(node, self._frame)
        except NotCaptured as error:
            self.truncated |= error.end <= self._frame.length
            return None

    def _content(self, node: tree.Pcap | tree.HasHeader | tree.HeaderField, frame: Frame) -> bool | None:
        if isinstance(node, tree.Pcap):
            return run_classic(node.code, frame)
        start = frame.find(self._headers, node.header)
        has_link = self._snapshot.headers and self._snapshot.headers.has_link
        if start is Missing.TOO_DEEP or (reads_link(node) and not has_link):
            return None
        if isinstance(node, tree.HasHeader):
            return isinstance(start, int) or (node.fragments and start is Missing.IN_ANOTHER_FRAGMENT)
        if isinstance(start, Missing):
            return False
        value = frame.number(start + node.offset, node.size) >> node.shift & node.mask
        return ranges.contains(node.ranges, value)

    def _metadata(self, node: Leaf) -> bool | None:
        snapshot, sender = self._snapshot, self._sender
        if isinstance(node, tree.Namespace):
            if self._places and node.kind != "netns" and snapshot.netns:
                return node in self._bound_for or self._places.is_home_of(node, snapshot.netns)
            names = (snapshot.netns, str(snapshot.netns_inode))
            is_named = netns_name(node.text) in names or node.text == spoken(snapshot.netns)
            return None if snapshot.netns is None else is_named
        if isinstance(node, tree.SkbField):
            mask = classic.WORD if node.mask is None else node.mask
            return ranges.contains(number_ranges(node, _MARK), snapshot.mark & mask)
        if isinstance(node, tree.ViewText):
            text = snapshot.dev if node.name == "dev" else sender and sender.comm
            prefixes = tuple(map(ranges.text_prefix, node.patterns))
            return None if text is None else (text.encode(errors="replace") + b"\0").startswith(prefixes)
        assert isinstance(node, tree.ViewNumber)  # matcher() has refused cgroups
        length = self._frame.length if self._frame else None
        number = (sender and sender.pid) if node.name == "pid" else length
        return None if number is None else ranges.contains(node.ranges, number & node.mask)
