"""What the tracer has to provide for a filter. Each item costs time per packet."""

from collections.abc import Iterator
from typing import NamedTuple, Optional

from pktrace.filter import tree
from pktrace.filter.ebpf import classic
from pktrace.filter.protocols import ETHER_TYPE_AT, OUTER_ETHER
from pktrace.filter.tree import HeaderField, Leaf, Namespace, Node, Pcap, Tree

MAX_NAMESPACES = 32  # the bits of view.netns_sets


class Needs(NamedTuple):
    """With none of these, a filter reads only the length, and the untagged frame from its type on."""

    vlan: bool  # VLAN tags left in the frame
    place: bool  # the device and the namespace
    sender: bool  # the pid and the command
    link: bool  # Ethernet addresses
    exhaustive: bool  # running at every function, because what it tests can change between two gates
    namespaces: list[Namespace]  # in the order of the bits of view.netns_sets
    metadata: bool  # anything about the packet but its bytes and its length
    destinations: int = 0  # those bits for the containers and pods whose packets are followed on their way in
    devices: tuple[str, ...] = ()  # the patterns of device names


def needs_of(parsed: Tree) -> Needs:
    tests = list(tree.leaves(parsed.test))
    members = {member for test in tests for member in view_members(test)}
    namespaces = list(dict.fromkeys(test for test in tests if isinstance(test, Namespace)))
    wanted = list(_unnegated(parsed.test))
    on_ether = {header.layer for header in parsed.headers if header.parents == [OUTER_ETHER]}
    return Needs(
        vlan=bool(on_ether & {"Dot1Q", "Dot1AD"}) or any(map(_reads_vlan, tests)),
        place=bool(namespaces or members & {"dev", "ifindex"}),
        sender=bool(members & {"pid", "comm"}),
        link=any(map(reads_link, tests)),
        exhaustive=bool(parsed.where_c) or any(map(_is_mutable, tests)),
        namespaces=namespaces,
        metadata=bool(members - {"length"}) or any(isinstance(test, tree.Cgroup) for test in tests),
        destinations=sum(
            1 << n for n, test in enumerate(namespaces) if test.kind != "netns" and test in wanted
        ),
        devices=tuple(dict.fromkeys(name for test in wanted for name in _device_patterns(test))),
    )


def wanted_places(parsed: Tree) -> Iterator[tuple[str, str]]:
    """The kind and the name of each place that it picks packets in, rather than leaves them out."""
    for test in _unnegated(parsed.test):
        if isinstance(test, Namespace):
            yield test
        yield from (("device", name) for name in _device_patterns(test))


def _unnegated(node: Optional[Node], negated: bool = False) -> Iterator[Leaf]:
    if isinstance(node, tree.Not):
        yield from _unnegated(node.arg, not negated)
    elif isinstance(node, tree.Group):
        for arg in node.args:
            yield from _unnegated(arg, negated)
    elif node is not None and not negated:
        yield node


def _device_patterns(test: Leaf) -> list[str]:
    return test.patterns if isinstance(test, tree.ViewText) and test.name == "dev" else []


def view_members(test: Leaf) -> list[str]:
    """The metadata in struct view that a test reads."""
    if isinstance(test, Pcap):
        offsets = [offset for mode, offset, _ in classic.packet_loads(test.code) if mode == classic.ABSOLUTE]
        return [member for offset, member in classic.ANCILLARY.items() if offset in offsets]
    return [test.name] if isinstance(test, (tree.ViewNumber, tree.ViewText)) else []


def reads_link(test: Leaf) -> bool:
    if isinstance(test, HeaderField):
        return test.header == OUTER_ETHER and test.offset < ETHER_TYPE_AT
    return isinstance(test, Pcap) and test.reads_link


def _reads_vlan(test: Leaf) -> bool:
    if isinstance(test, HeaderField):
        return test.header == OUTER_ETHER and test.offset == ETHER_TYPE_AT
    return isinstance(test, Pcap) and test.reads_vlan


def _is_mutable(test: Leaf) -> bool:
    return test.mutable if isinstance(test, (Pcap, HeaderField)) else isinstance(test, tree.SkbField)
