"""Runs a filter on recorded packets, for `pktrace report`.

As in the kernel, a packet is picked if the filter holds at some point of its path.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.filter import classic, protocols, ranges
from pktrace.filter.dissect import Frame, Missing, NotCaptured
from pktrace.filter.kernel_fields import number_ranges
from pktrace.filter.needs import needs_of, reads_link, view_members
from pktrace.filter.run_classic import run_classic
from pktrace.filter.tree import Node, Tree, leaves
from pktrace.kernel.fields import Field
from pktrace.model import Headers, Packet, Process

_MARK = Field((), 0, 4, 0, 0, False, "int", False, {})
_LOWEST_NETNS_INODE = 0xE0000000  # any pid is far below
_TAG_AT = protocols.PROTOCOLS["Ether"].number_at
_UNRECORDED = {"outbound": "the direction", "pkt_type": "the direction", "ifindex": "device numbers"}


class _Moment(NamedTuple):
    headers: Headers | None
    netns: str | None = None
    netns_inode: int | None = None
    dev: str | None = None
    mark: int = 0


def matcher(tree: Tree | None) -> Callable[[Packet], bool]:
    """Raises UsageError for what no recording holds. The result does if it needs bytes that were not kept."""
    if not tree:
        return lambda packet: True
    if tree["where_c"]:
        raise _refusal("what --where-c reads")
    tests = list(leaves(tree["test"]))
    for test in tests:
        if missing := _unrecorded(test):
            raise _refusal(missing)
    needs = needs_of(tree)
    by_hop = any(
        test["op"] == "skb" or (test["op"] == "namespace" and test["text"].isdigit()) for test in tests
    )

    def matches(packet: Packet) -> bool:
        kept = None
        for moment in dict.fromkeys(_moments(packet, by_hop=by_hop, by_leg=needs.place)):
            evaluation = _Evaluation(tree, moment, packet.sender, tagged=needs.vlan)
            answer = evaluation.answer(tree["test"])
            if answer:
                return True
            if answer is None and evaluation.needed_more and moment.headers:
                kept = len(moment.headers.frame)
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


def _unrecorded(test: Node) -> str | None:
    if test["op"] == "cgroup":
        return "cgroups"
    if test["op"] == "skb":
        if test["path"] != "skb.mark":
            return f"{test['path']} (of the skb's fields, only skb.mark)"
        number_ranges(test, _MARK)
    if test["op"] == "namespace":
        if test["kind"] != "netns":
            return f"the namespace of each {test['kind']}"
        name = _netns_name(test["text"])
        if "/" in name or (re.fullmatch("[0-9]{1,10}", name) and int(name) < _LOWEST_NETNS_INODE):
            return "the pids and paths of namespaces, only their names and inodes"
    return next((_UNRECORDED[member] for member in view_members(test) if member in _UNRECORDED), None)


def _netns_name(text: str) -> str:
    return re.sub("^(/var)?/run/netns/", "", text)


def _moments(packet: Packet, *, by_hop: bool, by_leg: bool) -> Iterator[_Moment]:
    """The first headers where the packet was before any rewrite, and the last where it was after all."""
    places = [_Moment(None)]
    starts = [0]
    if by_hop and packet.hops:
        places = [_Moment(None, hop.netns, hop.netns_inode, hop.dev, hop.mark) for hop in packet.hops]
        starts = list(range(len(places)))
    elif by_leg and packet.legs:
        places = [_Moment(None, leg.netns, None, leg.dev) for leg in packet.legs]
        starts = [leg.start for leg in packet.legs]
    rewrites = [change.hop for change in packet.changes if change.kind != "mark"]
    for place, start, end in zip(places, starts, [*starts[1:], float("inf")]):
        if not rewrites or start < rewrites[0] or start == 0:
            yield place._replace(headers=packet.headers)
        if not rewrites or end > rewrites[-1]:
            yield place._replace(headers=packet.last_headers or packet.headers)


def _as_the_kernel_shows(headers: Headers, *, tagged: bool) -> Frame:
    data = headers.frame
    while not tagged and int.from_bytes(data[_TAG_AT : _TAG_AT + 2], "big") in protocols.VLAN_TYPES:
        data = data[:_TAG_AT] + data[_TAG_AT + protocols.VLAN_TAG_SIZE :]
    has_tag = int.from_bytes(data[_TAG_AT : _TAG_AT + 2], "big") in protocols.VLAN_TYPES
    if tagged and headers.vlan is not None and not has_tag:
        data = data[:_TAG_AT] + b"\x81\x00" + headers.vlan.to_bytes(2, "big") + data[_TAG_AT:]
    return Frame(data, headers.length + len(data) - len(headers.frame))


class _Evaluation:
    """Three-valued: None is undecided."""

    def __init__(self, tree: Tree, moment: _Moment, sender: Process | None, *, tagged: bool) -> None:
        self._headers, self._moment, self._sender = tree["headers"], moment, sender
        self._frame = _as_the_kernel_shows(moment.headers, tagged=tagged) if moment.headers else None
        self.needed_more = False  # of the packet than was recorded

    def answer(self, node: Node) -> bool | None:
        if node["op"] == "not":
            answer = self.answer(node["arg"])
            return None if answer is None else not answer
        if node["op"] in ("and", "or"):
            deciding, undecided = node["op"] == "or", False
            for answer in map(self.answer, node["args"]):
                if answer is deciding:
                    return deciding
                undecided |= answer is None
            return None if undecided else not deciding
        if node["op"] not in ("pcap", "has", "field"):
            return self._metadata(node)
        if self._frame is None:
            return None
        try:
            return self._content(node, self._frame)
        except NotCaptured as error:
            self.needed_more |= error.end <= self._frame.length
            return None

    def _content(self, node: Node, frame: Frame) -> bool | None:
        if node["op"] == "pcap":
            return run_classic(node["code"], frame)
        start = frame.find(self._headers, node["header"])
        if start is Missing.TOO_DEEP or (reads_link(node) and not self._has_link()):
            return None
        if isinstance(start, Missing):
            return bool(start is Missing.IN_ANOTHER_FRAGMENT and node.get("fragments"))
        if node["op"] == "has":
            return True
        value = frame.number(start + node["offset"], node["size"]) >> node["shift"] & node["mask"]
        return ranges.contains(node["ranges"], value)

    def _has_link(self) -> bool:
        return bool(self._moment.headers and self._moment.headers.has_link)

    def _metadata(self, node: Node) -> bool | None:
        moment, sender = self._moment, self._sender
        if node["op"] == "namespace":
            names = (moment.netns, str(moment.netns_inode))
            return None if moment.netns is None else _netns_name(node["text"]) in names
        if node["op"] == "skb":
            mask = classic.WORD if node["mask"] is None else node["mask"]
            return ranges.contains(number_ranges(node, _MARK), moment.mark & mask)
        if node["op"] == "text":
            text = moment.dev if node["name"] == "dev" else sender and sender.comm
            prefixes = tuple(map(ranges.text_prefix, node["patterns"]))
            return None if text is None else (text.encode(errors="replace") + b"\0").startswith(prefixes)
        number = (sender and sender.pid) if node["name"] == "pid" else (self._frame and self._frame.length)
        return None if number is None else ranges.contains(node["ranges"], number & node["mask"])
