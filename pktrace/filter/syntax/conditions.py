"""What one comparison in a scapy-style expression means, as nodes of the tree."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from pktrace.filter import ranges, tree
from pktrace.filter.syntax.scapy_fields import Layer, LayerField, Placement
from pktrace.filter.syntax.tokens import ParseError, Token
from pktrace.filter.syntax.values import Domain, Value, suggestion, to_ranges
from pktrace.filter.tree import Node

# The member of struct view that each name in an expression stands for.
NUMBERS = {"len": "length", "pid": "pid", "ifindex": "ifindex"}
TEXTS = ("dev", "comm")
_EITHER_END = {"port": ("sport", "dport"), "addr": ("src", "dst")}  # Wireshark has these
NAMESPACES = ("netns", "container", "pod")
METADATA = (*NUMBERS, *TEXTS, *NAMESPACES, "cgroup")

# What a router, a qdisc or checksum offload can rewrite between two gates.
_MUTABLE = ("IP.tos", "IP.ttl", "IPv6.tc", "IPv6.fl", "IPv6.hlim", ".chksum", ".cksum")
_LONGEST_NAME = 15
_ARP_SIZES_AT, _ARP_ADDRESSES_AT, _ARP_IPV4 = 4, 8, 0x0604


class Comparison(NamedTuple):
    """`subject & mask OPERATOR values`. With several values, `==` means any of them and `!=` none."""

    operator: str
    values: list[Value]
    mask: Value | None = None


class PlacedLayer(NamedTuple):
    name: str
    layer: Layer
    header: int


def presence(placed: PlacedLayer, *, fragments: bool = False) -> Node:
    if (message_type := placed.layer.message_type) is not None:
        return tree.whole_bytes("ICMPv6.type", header=placed.header, offset=0, size=1, value=message_type)
    return tree.HasHeader(placed.header, fragments)


def find_field(placed: PlacedLayer, name: Token) -> LayerField:
    testable = [known for known, field in placed.layer.fields.items() if field.placements]
    listing = f"These can be tested: {', '.join(testable)}."
    if name.text not in placed.layer.fields:
        advice = suggestion(name.text, placed.layer.fields, listing)
        if (ends := _EITHER_END.get(name.text)) and ends[0] in testable:
            advice = (
                f"For either end, test both: {' or '.join(f'{placed.name}.{end} == ...' for end in ends)}."
            )
        raise ParseError(name.position, f"{placed.name} has no field {name.text[:40]}. {advice}")
    if name.text not in testable:
        why = "it has no fixed place and size in the header"
        raise ParseError(
            name.position, f"{placed.name}.{name.text} cannot be tested in the kernel: {why}. {listing}"
        )
    return placed.layer.fields[name.text]


def field_test(placed: PlacedLayer, name: Token, comparison: Comparison) -> Node:
    placements, domain = find_field(placed, name)
    mask, selected = _select(comparison, domain)
    alternatives = []
    for place in placements:
        offset, end = place.bit_offset // 8, (place.bit_offset + place.bits + 7) // 8
        highest = (1 << place.bits) - 1
        test = tree.HeaderField(
            name=domain.name,
            header=placed.header,
            offset=offset,
            size=end - offset,
            bits=place.bits,
            mask=mask & highest,
            ranges=ranges.normalize((low, min(high, highest)) for low, high in selected),
            shift=8 * end - place.bit_offset - place.bits,
            format=domain.format,
            mutable=domain.name.endswith(_MUTABLE),
        )
        alternatives.append(tree.all_of([*_guards(placed, place), test]))
    return tree.any_of(alternatives)


def flag_test(placed: PlacedLayer, name: Token, flag: Value, comparison: Comparison) -> Node:
    """`TCP.flags.S`, which is 1 or 0."""
    value = comparison.values[0]
    is_truth = len(comparison.values) == 1 and value.first in (0, 1) and value.last is None
    if comparison.mask or comparison.operator not in ("==", "!=") or not is_truth:
        raise ParseError(
            value.position, "a flag is either 1 or 0. Compare it with one of those, or with nothing."
        )
    is_set = (comparison.operator == "==") == bool(value.first)
    return field_test(placed, name, Comparison("==" if is_set else "!=", [flag], flag))


def _guards(placed: PlacedLayer, place: Placement) -> list[Node]:
    """What must hold for a field to be at that place."""
    if placed.layer.message_type is not None:
        return [presence(placed)]
    test = partial(tree.whole_bytes, header=placed.header)
    if place.first_bytes:
        return [test(f"{placed.name}'s first byte", offset=0, size=1, value=place.first_bytes)]
    if placed.name == "ARP" and place.bit_offset >= 8 * _ARP_ADDRESSES_AT:
        return [test("ARP's address sizes", offset=_ARP_SIZES_AT, size=2, value=_ARP_IPV4, format="flags")]
    return []


def _select(comparison: Comparison, domain: Domain) -> tuple[int, ranges.Ranges]:
    """The mask, and the masked values for which the comparison holds."""
    mask = domain.highest
    if comparison.mask:
        mask, last = to_ranges(comparison.mask, domain)[0]
        if mask != last:
            raise ParseError(comparison.mask.position, "a mask is one value. To test a network, use 'in'.")
    given = ranges.normalize(pair for value in comparison.values for pair in to_ranges(value, domain))
    return mask, ranges.satisfying(comparison.operator, given, 0, domain.highest)


def metadata_test(name: Token, comparison: Comparison) -> Node:
    if name.text in NUMBERS:
        mask, selected = _select(comparison, Domain(name.text, 32))
        return tree.ViewNumber(NUMBERS[name.text], mask=mask, ranges=selected)
    if comparison.mask or comparison.operator not in ("==", "!="):
        raise ParseError(name.position, f"{name.text} is a name: compare it with ==, != or in.")
    for value in comparison.values:
        if value.last is not None or value.first == "":
            raise ParseError(value.position, f'{name.text} takes a name, or a list such as ["a", "b"].')
    if name.text in TEXTS:
        test: Node = tree.ViewText(name.text, [_pattern(name.text, value) for value in comparison.values])
    else:
        make = tree.Cgroup if name.text == "cgroup" else partial(tree.Namespace, name.text)
        test = tree.any_of(make(str(value.first)) for value in comparison.values)
    return tree.negation(test) if comparison.operator == "!=" else test


def _pattern(name: str, value: Value) -> str:
    text = str(value.first)
    if "*" in text[:-1]:
        raise ParseError(value.position, 'a * can only end a name, as in "veth*".')
    stem = text.rstrip("*").encode()
    if len(stem) <= _LONGEST_NAME:
        return text
    if name == "dev":
        raise ParseError(value.position, f"a device's name has {_LONGEST_NAME} bytes at most. See `ip link`.")
    return stem[:_LONGEST_NAME].decode(errors="ignore") + "*"  # the kernel keeps no more of a command's name


def skb_test(path: str, comparison: Comparison) -> Node:
    position, mask, _ = comparison.mask or (0, None, None)
    if isinstance(mask, str):
        raise ParseError(position, f"a mask for {path} is a number, such as 0xff00.")
    values: list[tuple[int, int] | str] = []
    for position, first, last in comparison.values:
        if isinstance(first, str) and last is None:
            values.append(first)
            continue
        last = first if last is None else last
        if not (isinstance(first, int) and isinstance(last, int) and first <= last):
            raise ParseError(position, f"a range for {path} is two numbers, the lower one first.")
        values.append((first, last))
    operator = "==" if comparison.operator == "!=" else comparison.operator
    test = tree.SkbField(path, mask=mask, operator=operator, values=values)
    return tree.negation(test) if comparison.operator == "!=" else test
