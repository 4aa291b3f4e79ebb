"""A parsed filter. It holds only JSON values, so that it can travel to another host.

A tree is {"test": node, "headers": [...], "where_c": text or None}. Each entry of `headers` tells how
to find one header in a packet (see protocols.py). A node's "op" is one of:

    and, or     args
    not         arg
    pcap        text; code, in classic BPF; vlan, link, changing
    has         header, an index into `headers`; fragments: whether a later fragment counts
    field       name, header, offset, size, shift, mask, ranges; bits, format, changing
    view        name (length, outbound, ifindex, pid), mask, ranges
    text        name (dev, comm), patterns
    namespace   kind (netns, container, pod), text
    cgroup      text
    skb         path, mask, operator, values: only the traced host knows the field's type

A field holds when `(big-endian bytes >> shift) & mask` lies in one of its ranges. A test can also be
undecided, as when its bytes were not captured. Then neither it nor its negation holds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from pktrace.filter import ranges

Node = dict[str, Any]
Tree = dict[str, Any]


def field(name: str, header: int, offset: int, size: int, values: ranges.Ranges, **more: object) -> Node:
    """A test of whole bytes, unless `more` says otherwise."""
    place = {"header": header, "offset": offset, "size": size, "shift": 0, "mask": (1 << 8 * size) - 1}
    node = {
        "op": "field",
        "name": name,
        **place,
        "bits": 8 * size,
        "format": "number",
        "changing": False,
        **more,
    }
    return {**node, "ranges": values}


def all_of(nodes: Iterable[Node]) -> Node:
    return _join("and", _flatten("and", nodes))


def any_of(nodes: Iterable[Node]) -> Node:
    """Tests of one field become a single test, which the kernel answers by a binary search."""
    merged: dict[object, Node] = {}
    for index, node in enumerate(_flatten("or", nodes)):
        if "ranges" not in node:
            merged[index] = node
            continue
        subject = tuple(item for item in node.items() if item[0] != "ranges")
        merged.setdefault(subject, {**node, "ranges": []})["ranges"] += node["ranges"]
    for key, node in merged.items():
        if isinstance(key, tuple):
            node["ranges"] = ranges.normalize(node["ranges"])
    return _join("or", list(merged.values()))


def negation(node: Node) -> Node:
    return node["arg"] if node["op"] == "not" else {"op": "not", "arg": node}


def leaves(node: Node) -> Iterator[Node]:
    if node["op"] == "not":
        yield from leaves(node["arg"])
    elif node["op"] in ("and", "or"):
        for arg in node["args"]:
            yield from leaves(arg)
    else:
        yield node


def _flatten(op: str, nodes: Iterable[Node]) -> list[Node]:
    return [part for node in nodes for part in (node["args"] if node["op"] == op else [node])]


def _join(op: str, nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else {"op": op, "args": nodes}
