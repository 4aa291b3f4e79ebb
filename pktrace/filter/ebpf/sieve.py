"""What the first words of a plain IP packet must be for a filter to have a chance of matching it.

A gate compares these in the packet itself, which costs a third of copying the headers and running the filter.
A plain packet is IPv4 without options, or IPv6 with TCP, UDP or ICMPv6 as its next header. Only tests for
equality are used. Whatever else a filter asks is left out, which lets more packets through and never fewer.
"""

from __future__ import annotations

from functools import cache, reduce
from itertools import combinations
from typing import NamedTuple

from pktrace import abi
from pktrace.filter import tree
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf import classic
from pktrace.filter.protocols import ETHER_SIZE, ETHER_TYPE_AT, IP_PROTOCOL, OUTER_ETHER, PROTOCOLS

_MAX_CLASSIC = 200  # instructions, each of which takes a level of recursion


class Pattern(NamedTuple):
    """Bits of the packet from its IP header on, read as one little-endian number."""

    mask: int = 0
    value: int = 0


class Family(NamedTuple):
    layer: str
    ether_type: int
    header_size: int
    words: int


class _Field(NamedTuple):
    offset: int
    size: int
    mask: int


IPV4 = Family("IP", 0x0800, 20, abi.SIEVE_IPV4_WORDS)
IPV6 = Family("IPv6", 0x86DD, 40, abi.SIEVE_WORDS)
ANY = [Pattern()]


def patterns(parsed: tree.Tree | None, family: Family) -> list[Pattern]:
    """A packet that fits none of them does not match."""
    return _of_node(parsed.test, parsed.headers, family) if parsed and parsed.test else ANY


def is_fine(found: list[Pattern]) -> bool:
    """Whether each asks for as much as a protocol and a port."""
    return all(bin(pattern.mask).count("1") >= 8 + 16 for pattern in found)


def _equals(field: _Field, value: int, family: Family) -> list[Pattern]:
    if value & ~field.mask:
        return []
    if not 0 <= field.offset <= 8 * family.words - field.size:
        return ANY
    mask, value = (int.from_bytes(each.to_bytes(field.size, "big"), "little") for each in (field.mask, value))
    return [Pattern(mask << 8 * field.offset, value << 8 * field.offset)]


def _common(one: Pattern, other: Pattern) -> Pattern:
    mask = one.mask & other.mask & ~(one.value ^ other.value)
    return Pattern(mask, one.value & mask)


def _either(ones: list[Pattern], others: list[Pattern]) -> list[Pattern]:
    """Where there are too many, the two that are most alike become one."""
    kept: list[Pattern] = []
    for new in ones + others:
        if not any(_common(each, new) == each for each in kept):
            kept = [each for each in kept if _common(each, new) != new] + [new]
        if len(kept) > abi.SIEVE_PATTERNS:
            pair = max(combinations(kept, 2), key=lambda pair: bin(_common(*pair).mask).count("1"))
            kept = [each for each in kept if each not in pair] + [_common(*pair)]
    return kept


def _both(ones: list[Pattern], others: list[Pattern]) -> list[Pattern]:
    pairs = ((a, b) for a in ones for b in others if not (a.value ^ b.value) & a.mask & b.mask)
    return _either([], [Pattern(a.mask | b.mask, a.value | b.value) for a, b in pairs])


def _of_node(node: tree.Node, headers: list[tree.Header], family: Family) -> list[Pattern]:
    if isinstance(node, tree.Group):
        return reduce(
            _both if node.op == "and" else _either, (_of_node(arg, headers, family) for arg in node.args)
        )
    if isinstance(node, tree.Pcap):
        return _of_classic(node.code, family) if len(node.code) <= _MAX_CLASSIC else ANY
    if not isinstance(node, (tree.HasHeader, tree.HeaderField)):
        return ANY
    present, start = _place_of(node.header, headers, family)
    if isinstance(node, tree.HasHeader) or start is None or len(node.ranges) > _MAX_CLASSIC:
        return present
    values: list[Pattern] = []
    for low, high in node.ranges:
        shared = node.mask & -1 << (low ^ high).bit_length()  # the leading bits, which the whole range has
        field = _Field(start + node.offset, node.size, shared << node.shift & (1 << 8 * node.size) - 1)
        values = _either(values, _equals(field, (low & shared) << node.shift, family))
    return _both(present, values)


def _place_of(index: int, headers: list[tree.Header], family: Family) -> tuple[list[Pattern], int | None]:
    """What the packet must be to have that header, and where it starts, if that is fixed."""
    layer, parents = headers[index].layer, headers[index].parents
    if parents == [OUTER_ETHER]:
        return (ANY, 0) if layer == family.layer else ([], None)
    if parents and all(headers[each].parents == [OUTER_ETHER] for each in parents):
        if not any(headers[each].layer == family.layer for each in parents):
            return [], None
        protocol = _Field(PROTOCOLS[family.layer].next_at, 1, 0xFF)
        return _equals(protocol, PROTOCOLS[layer].numbers[IP_PROTOCOL][0], family), family.header_size
    return reduce(
        _either, (_place_of(each, headers, family)[0] for each in parents), [] if parents else ANY
    ), None


def _of_classic(code: tree.ClassicCode, family: Family) -> list[Pattern]:
    @cache
    def from_here(at: int, a: _Field | int | None, x: int | None) -> list[Pattern]:
        """A register is a number, a field of the packet, or None if it is not known."""
        opcode, if_true, if_false, constant = code[at]
        kind = opcode & 7
        if kind == classic.RET:
            return ANY if constant or opcode != classic.RET else []
        if opcode == ebpf.JMP | ebpf.JA:
            return from_here(at + 1 + constant, a, x)
        if kind == ebpf.JMP:
            yes, no = from_here(at + 1 + if_true, a, x), from_here(at + 1 + if_false, a, x)
            if opcode != ebpf.JMP | ebpf.JEQ or a is None:
                return _either(yes, no)
            if isinstance(a, int):
                return yes if a == constant else no
            return _either(_both(yes, _equals(a, constant, family)), no)
        if kind == ebpf.LD:
            a = _loaded(opcode, constant, x, family)
        elif kind == ebpf.LDX:
            is_header_size = (opcode & 0xE0, constant, family) == (classic.HEADER_LENGTH, ETHER_SIZE, IPV4)
            x = family.header_size if is_header_size else None
        elif opcode == ebpf.ALU | ebpf.AND and isinstance(a, _Field):
            a = a._replace(mask=a.mask & constant)
        elif kind in (ebpf.ALU, classic.MISC):
            a, x = None, x if kind == ebpf.ALU else None
        return from_here(at + 1, a, x)

    return from_here(0, None, None)


def _loaded(opcode: int, constant: int, x: int | None, family: Family) -> _Field | int | None:
    mode, size = opcode & 0xE0, classic.SIZES.get(opcode & 0x18, 4)
    if (mode, constant, size) == (classic.ABSOLUTE, ETHER_TYPE_AT, 2):
        return family.ether_type
    base = {classic.ABSOLUTE: 0, classic.INDEXED: x}.get(mode)
    return None if base is None else _Field(base + constant - ETHER_SIZE, size, (1 << 8 * size) - 1)
