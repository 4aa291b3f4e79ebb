"""How a filter was understood, in words, for --explain-filter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.filter import ranges, tree
from pktrace.filter.needs import needs_of
from pktrace.filter.protocols import OUTER_ETHER, PROTOCOLS, TCP_PORT, UDP_PORT
from pktrace.filter.syntax.source import printable
from pktrace.filter.syntax.values import to_text
from pktrace.filter.tree import Header, Leaf, Node, Tree

_VIEW_NAMES = {"length": "the frame's length", "pid": "the sender's pid", "comm": "the sender's command"}


def explain(parsed: Tree | None) -> str:
    if not parsed:
        return "No filter: every network packet matches."
    tests = list(_lines(parsed.test, parsed.headers)) if parsed.test else []
    if parsed.where_c:
        tests.append(f"{'and, ' if tests else ''}in C: {' '.join(parsed.where_c.split())}")
    lines = ["A packet matches if, at some point of its path:", *(f"  {line}" for line in tests)]
    return "\n".join(map(printable, [*lines, *_notes(parsed)]))


def _notes(parsed: Tree) -> Iterator[str]:
    needs = needs_of(parsed)
    kinds = set(map(type, tree.leaves(parsed.test)))
    if needs.vlan:
        yield "VLAN tags are part of the frame, offloaded or not."
    elif kinds & {tree.Pcap, tree.HasHeader, tree.HeaderField}:
        yield "VLAN tags are skipped: tagged and untagged packets match alike."
    if needs.link:
        yield "Ethernet addresses are known only once the packet has a link header."
    if kinds & {tree.SkbField, tree.Cgroup, tree.Namespace} or parsed.where_c:
        yield "Kernel fields, namespaces and cgroups are looked up on the traced host when tracing starts."
    if needs.exhaustive:
        yield "It tests something that changes along the path, so it runs at every function (--exhaustive)."


def _lines(node: Node, headers: Sequence[Header]) -> Iterator[str]:
    if isinstance(node, tree.Not):
        yield "not:"
        yield from (f"  {line}" for line in _lines(node.arg, headers))
    elif isinstance(node, tree.Group):
        yield "all of:" if node.op == "and" else "any of:"
        yield from (f"  {line}" for arg in node.args for line in _lines(arg, headers))
    else:
        yield _leaf(node, headers)


def _leaf(node: Leaf, headers: Sequence[Header]) -> str:
    if isinstance(node, tree.Pcap):
        return f"pcap syntax: {node.text}  ({len(node.code)} classic BPF instructions)"
    if isinstance(node, tree.HasHeader):
        later = ", or is a later fragment of one that has" if node.fragments else ""
        is_fragmentable = any(headers[parent].parents for parent in headers[node.header].parents)
        return f"it has {_path(headers, node.header)}{later if is_fragmentable else ''}"
    if isinstance(node, tree.HeaderField):
        subject = _masked(node.name, node.mask, node.bits)
        last = node.offset + node.size - 1
        place = f"bytes {node.offset}-{last}" if node.size > 1 else f"byte {last}"
        values = _values(node.ranges, node.bits, node.format)
        return f"{subject} {values}  ({place} of {_path(headers, node.header)})"
    if isinstance(node, tree.SkbField):
        values = ", ".join(repr(v) if isinstance(v, str) else _range(*v, "number") for v in node.values)
        mask = "" if node.mask is None else f" & {node.mask:#x}"
        return f"{node.path}{mask} {'is' if node.operator == '==' else node.operator} {values}"
    if isinstance(node, tree.Cgroup):
        return f"it is sent from cgroup {node.text!r}, or from one below"
    if isinstance(node, tree.Namespace):
        return f"it is in {node.kind} {node.text!r}"
    name = _VIEW_NAMES.get(node.name) or node.name
    if isinstance(node, tree.ViewText):
        return f"{name} is {' or '.join(map(repr, node.patterns))}"
    if name == "outbound":
        return "it is outbound" if ranges.contains(node.ranges, 1) else "it is inbound"
    return f"{_masked(name, node.mask, 32)} {_values(node.ranges, 32, 'number')}"


def _masked(name: str, mask: int, bits: int) -> str:
    return name if mask == (1 << bits) - 1 else f"{name} & {mask:#x}"


def _path(headers: Sequence[Header], index: int) -> str:
    """Such as `IP|IPv6 / UDP / VXLAN [port 4789, 8472]`."""
    levels: list[str] = []
    current = [index]
    while current and (current != [OUTER_ETHER] or not levels):
        levels.append("|".join(dict.fromkeys(_layer(headers[each]) for each in current)))
        current = list(dict.fromkeys(parent for each in current for parent in headers[each].parents))
    return " / ".join(reversed(levels))


def _layer(header: Header) -> str:
    numbers = PROTOCOLS[header.layer].numbers
    ports = () if header.any_port else numbers.get(UDP_PORT, numbers.get(TCP_PORT, ()))
    return f"{header.layer} [port {', '.join(map(str, ports))}]" if ports else header.layer


def _values(selected: ranges.Ranges, bits: int, format: str) -> str:
    others = ranges.complement(selected, (1 << bits) - 1)
    if not selected or not others:
        return "is anything" if selected else "can match nothing"
    # Whichever is shorter to read: fewer ranges, or a single value rather than a range.
    choices = [("is", selected), ("is not", others)]
    verb, shown = min(choices, key=lambda choice: (len(choice[1]), choice[1][0][0] != choice[1][0][1]))
    return f"{verb} {', '.join(_range(low, high, format) for low, high in shown)}"


def _range(low: int, high: int, format: str) -> str:
    if low == high:
        return to_text(low, format)
    span = high - low
    if format in ("ip", "ipv6") and not span & (span + 1) and not low & span:
        return f"{to_text(low, format)}/{(32 if format == 'ip' else 128) - span.bit_length()}"
    return f"{to_text(low, format)} to {to_text(high, format)}"
