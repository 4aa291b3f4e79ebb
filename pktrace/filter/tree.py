"""A parsed filter: a tree of tests. It travels to the collector through typed.py.

A test holds, fails or is undecided, as when its bytes were not captured. If it is undecided, neither it
nor its negation holds.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Optional, Union

from pktrace.filter.ranges import Ranges, normalize

ClassicCode = list[tuple[int, int, int, int]]  # opcode, jump if true, jump if false, constant
Connection = tuple[str, int, str, int]  # an address and a port at each end


class Header(NamedTuple):
    """How to find one header in a packet. Tests refer to it by its index in `Tree.headers`."""

    layer: str  # a key of PROTOCOLS
    parents: list[int]  # the headers whose payload it may be
    any_port: bool = False


class Group(NamedTuple):
    op: Literal["and", "or"]
    args: "list[Node]"


class Not(NamedTuple):
    arg: "Node"


class Pcap(NamedTuple):
    text: str
    code: ClassicCode
    reads_vlan: bool
    reads_link: bool
    mutable: bool  # it reads bytes that can be rewritten between two gates


class HasHeader(NamedTuple):
    header: int
    fragments: bool  # whether a later fragment counts


class HeaderField(NamedTuple):
    """Holds if `(big-endian bytes >> shift) & mask` lies in one of the ranges."""

    name: str
    header: int
    offset: int
    size: int
    bits: int
    mask: int
    ranges: Ranges
    shift: int = 0
    format: str = "number"
    mutable: bool = False


class ViewNumber(NamedTuple):
    name: str  # the member of struct view: length, outbound, ifindex or pid
    mask: int
    ranges: Ranges


class ViewText(NamedTuple):
    name: str  # dev or comm
    patterns: list[str]


class Namespace(NamedTuple):
    kind: str  # netns, container or pod
    text: str


class Cgroup(NamedTuple):
    text: str


class SkbField(NamedTuple):
    """The values stay as they were written, because only the traced host knows the field's type."""

    path: str
    mask: Optional[int]
    operator: str
    values: list[Union[tuple[int, int], str]]


Leaf = Union[Pcap, HasHeader, HeaderField, ViewNumber, ViewText, Namespace, Cgroup, SkbField]
Node = Union[Group, Not, Leaf]


class Tree(NamedTuple):
    test: Optional[Node]
    headers: list[Header]
    where_c: Optional[str] = None


def whole_bytes(
    name: str, *, header: int, offset: int, size: int, value: Union[int, Ranges], format: str = "number"
) -> HeaderField:
    """A test that `size` bytes of a header have that value, or one in those ranges."""
    ranges, bits = [(value, value)] if isinstance(value, int) else value, 8 * size
    return HeaderField(name, header, offset, size, bits=bits, mask=2**bits - 1, ranges=ranges, format=format)


def all_of(nodes: Iterable[Node]) -> Node:
    args = _flatten("and", nodes)
    return args[0] if len(args) == 1 else Group("and", args)


def any_of(nodes: Iterable[Node]) -> Node:
    """Tests of one field become a single test, which the kernel answers by a binary search."""
    merged: dict[object, Node] = {}
    values: dict[object, Ranges] = {}
    for index, node in enumerate(_flatten("or", nodes)):
        key: object = index
        if isinstance(node, (HeaderField, ViewNumber)):
            key = (type(node), *(item for item in node if item is not node.ranges))
            values.setdefault(key, []).extend(node.ranges)
        merged[key] = node
    args = [
        node._replace(ranges=normalize(values[key])) if isinstance(node, (HeaderField, ViewNumber)) else node
        for key, node in merged.items()
    ]
    return args[0] if len(args) == 1 else Group("or", args)


def negation(node: Node) -> Node:
    return node.arg if isinstance(node, Not) else Not(node)


def leaves(node: Optional[Node]) -> Iterator[Leaf]:
    if isinstance(node, (Group, Not)):
        for arg in node.args if isinstance(node, Group) else [node.arg]:
            yield from leaves(arg)
    elif node is not None:
        yield node


def _flatten(op: str, nodes: Iterable[Node]) -> list[Node]:
    groups = (node.args if isinstance(node, Group) and node.op == op else [node] for node in nodes)
    return [node for group in groups for node in group]
