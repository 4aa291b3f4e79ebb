"""What the tracer has to provide for a filter. Each item costs time per packet."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.filter import classic
from pktrace.filter.protocols import OUTER_ETHER, PROTOCOLS
from pktrace.filter.tree import Node, Tree, leaves

MAX_NAMESPACES = 32  # the bits of view.netns_sets
_ETHER_TYPE_AT = PROTOCOLS["Ether"].number_at


class Needs(NamedTuple):
    vlan: bool
    place: bool
    sender: bool
    link: bool
    exhaustive: bool
    namespaces: list[tuple[str, str]]
    metadata: bool = False  # anything about the packet but its bytes and its length


def needs_of(tree: Tree | None) -> Needs:
    if not tree:
        return Needs(False, False, False, False, False, [])
    tests = list(leaves(tree["test"])) if tree["test"] else []
    members = {member for test in tests for member in view_members(test)}
    namespaces = [(test["kind"], test["text"]) for test in tests if test["op"] == "namespace"]
    names_tag = any(
        header["layer"] in ("Dot1Q", "Dot1AD") and header["after"] == [OUTER_ETHER]
        for header in tree["headers"]
    )
    return Needs(
        vlan=names_tag or any(test.get("vlan") or _reads_ether_type(test) for test in tests),
        place=bool(namespaces or members & {"dev", "ifindex"}),
        sender=bool(members & {"pid", "comm"}),
        link=any(map(reads_link, tests)),
        exhaustive=bool(tree["where_c"])
        or any(test.get("changing") or test["op"] == "skb" for test in tests),
        namespaces=list(dict.fromkeys(namespaces)),
        metadata=bool(members - {"length"}) or any(test["op"] == "cgroup" for test in tests),
    )


def view_members(test: Node) -> list[str]:
    """The metadata in struct view that a test reads."""
    if test["op"] == "pcap":
        offsets = [
            offset for mode, offset, _ in classic.packet_loads(test["code"]) if mode == classic.ABSOLUTE
        ]
        return [member for offset, member in classic.ANCILLARY.items() if offset in offsets]
    return [test["name"]] if test["op"] in ("view", "text") else []


def reads_link(test: Node) -> bool:
    return bool(test.get("link") or (_in_outer_ether(test) and test["offset"] < _ETHER_TYPE_AT))


def _reads_ether_type(test: Node) -> bool:
    return _in_outer_ether(test) and test["offset"] == _ETHER_TYPE_AT


def _in_outer_ether(test: Node) -> bool:
    return bool(test["op"] == "field" and test["header"] == OUTER_ETHER)
