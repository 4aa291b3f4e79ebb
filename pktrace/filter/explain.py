"""How a filter was understood, in words, for --explain-filter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address

from pktrace.filter import ranges
from pktrace.filter.needs import needs_of
from pktrace.filter.parse import parse
from pktrace.filter.protocols import OUTER_ETHER, PROTOCOLS, TCP_PORT, UDP_PORT, Header
from pktrace.filter.tree import Node, Tree, leaves

_GROUPS = {"and": "all of:", "or": "any of:", "not": "not:"}
_VIEW_NAMES = {"length": "the frame's length", "pid": "the sender's pid", "comm": "the sender's command"}


def explain(source: str | Tree | None) -> str:
    """`source` is a filter's text, or its tree."""
    tree = parse(source) if isinstance(source, str) else source
    if not tree:
        return "No filter: every network packet matches."
    tests = list(_lines(tree["test"], tree["headers"])) if tree["test"] else []
    if tree["where_c"]:
        tests.append(f"{'and, ' if tests else ''}in C: {' '.join(tree['where_c'].split())}")
    lines = [
        "A packet matches if, at some point of its path:",
        *(f"  {line}" for line in tests),
        *_notes(tree),
    ]
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def _notes(tree: Tree) -> Iterator[str]:
    needs = needs_of(tree)
    kinds = {test["op"] for test in leaves(tree["test"])} if tree["test"] else set()
    if needs.vlan:
        yield "VLAN tags are part of the frame, offloaded or not."
    elif kinds & {"pcap", "has", "field"}:
        yield "VLAN tags are skipped: tagged and untagged packets match alike."
    if needs.link:
        yield "Ethernet addresses are known only once the packet has a link header."
    if kinds & {"skb", "cgroup", "namespace"} or tree["where_c"]:
        yield "Kernel fields, namespaces and cgroups are looked up on the traced host when tracing starts."
    if needs.exhaustive:
        yield "It tests something that changes on the way, so it runs at every function (--exhaustive)."


def _lines(node: Node, headers: Sequence[Header]) -> Iterator[str]:
    if node["op"] not in _GROUPS:
        yield _leaf(node, headers)
        return
    yield _GROUPS[node["op"]]
    for arg in node.get("args") or [node["arg"]]:
        yield from (f"  {line}" for line in _lines(arg, headers))


def _leaf(node: Node, headers: Sequence[Header]) -> str:
    op = node["op"]
    if op == "pcap":
        return f"pcap syntax: {node['text']}  ({len(node['code'])} classic BPF instructions)"
    if op == "has":
        later = ", or is a later fragment of one that has" if node["fragments"] else ""
        is_fragmentable = any(headers[carrier]["after"] for carrier in headers[node["header"]]["after"])
        return f"it has {_path(headers, node['header'])}{later if is_fragmentable else ''}"
    if op == "field":
        subject = _masked(node["name"], node["mask"], node["bits"])
        last = node["offset"] + node["size"] - 1
        place = f"bytes {node['offset']}-{last}" if node["size"] > 1 else f"byte {last}"
        values = _values(node["ranges"], node["bits"], node["format"])
        return f"{subject} {values}  ({place} of {_path(headers, node['header'])})"
    if op == "skb":
        values = ", ".join(
            repr(v) if isinstance(v, str) else _range(v[0], v[1], "number") for v in node["values"]
        )
        mask = "" if node["mask"] is None else f" & {node['mask']:#x}"
        return f"{node['path']}{mask} {'is' if node['operator'] == '==' else node['operator']} {values}"
    if op == "cgroup":
        return f"it is sent from cgroup {node['text']!r}, or from one below"
    if op == "namespace":
        return f"it is in {node['kind']} {node['text']!r}"
    name = _VIEW_NAMES.get(node["name"]) or node["name"]
    if op == "text":
        return f"{name} is {' or '.join(map(repr, node['patterns']))}"
    if name == "outbound":
        return "it is outbound" if ranges.contains(node["ranges"], 1) else "it is inbound"
    return f"{_masked(name, node['mask'], 32)} {_values(node['ranges'], 32, 'number')}"


def _masked(name: str, mask: int, bits: int) -> str:
    return name if mask == (1 << bits) - 1 else f"{name} & {mask:#x}"


def _path(headers: Sequence[Header], index: int) -> str:
    """Such as `IP|IPv6 / UDP / VXLAN [port 4789, 8472]`."""
    levels: list[str] = []
    current = [index]
    while current and (current != [OUTER_ETHER] or not levels):
        levels.append("|".join(dict.fromkeys(_layer(headers[each]) for each in current)))
        current = list(dict.fromkeys(carrier for each in current for carrier in headers[each]["after"]))
    return " / ".join(reversed(levels))


def _layer(header: Header) -> str:
    numbers = PROTOCOLS[header["layer"]].numbers
    ports = () if header["any_port"] else numbers.get(UDP_PORT, numbers.get(TCP_PORT, ()))
    return f"{header['layer']} [port {', '.join(map(str, ports))}]" if ports else str(header["layer"])


def _values(selected: ranges.Ranges, bits: int, format: str) -> str:
    others = ranges.complement(selected, (1 << bits) - 1)
    if not selected or not others:
        return "is anything" if selected else "can match nothing"
    is_simpler = (len(others), others[0][0] != others[0][1]) < (
        len(selected),
        selected[0][0] != selected[0][1],
    )
    verb, shown = ("is not", others) if is_simpler else ("is", selected)
    return f"{verb} {', '.join(_range(low, high, format) for low, high in shown)}"


def _range(low: int, high: int, format: str) -> str:
    if low == high:
        return _value(low, format)
    span = high - low
    if format in ("ip", "ipv6") and not span & (span + 1) and not low & span:
        return f"{_value(low, format)}/{(32 if format == 'ip' else 128) - span.bit_length()}"
    return f"{_value(low, format)} to {_value(high, format)}"


def _value(number: int, format: str) -> str:
    if format in ("ip", "ipv6"):
        return str(IPv4Address(number) if format == "ip" else IPv6Address(number))
    if format == "mac":
        return number.to_bytes(6, "big").hex(":")
    return hex(number) if format == "flags" else str(number)
