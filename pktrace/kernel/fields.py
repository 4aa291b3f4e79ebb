"""Field paths such as skb.dev.mtu, resolved to the loads that reach them."""

from __future__ import annotations

import re
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.kernel.btf import ARRAY, ENUM, ENUM64, INT, PTR, STRUCT, UNION, Btf, Member, Type

MAX_POINTERS = 5
_STEP = re.compile(r"([A-Za-z_]\w*)((?:\[\d{1,6}\])*)", re.ASCII)
_INT_SIGNED = 1 << 24


class Field(NamedTuple):
    """Follow the pointer at each of `pointers` in turn, then read `size` bytes at `offset`."""

    pointers: tuple[int, ...]
    offset: int
    size: int
    shift: int  # a bit field is (value >> shift) & ((1 << bits) - 1)
    bits: int  # 0 unless it is a bit field
    signed: bool
    kind: str  # int, pointer or string
    big_endian: bool  # declared as __be16, __be32 or __be64
    names: dict[str, int]  # the values of an enum


def resolve_field(btf: Btf, path: str, root: str = "sk_buff") -> Field:
    """Resolve `path`, whose first word stands for a pointer to struct `root`."""
    start = btf.find(root, STRUCT)
    if start is None:
        raise UsageError(f"cannot read {path}: this kernel's BTF has no struct {root}.")
    seen, *steps = path.replace("->", ".").split(".")
    pointers: list[int] = []
    type_id, bit_offset, bits = start.id, 0, 0
    for step in steps:
        parsed = _STEP.fullmatch(step)
        if not parsed:
            raise UsageError(f"{path!r} is not a field path. Write it like skb.dev.mtu or skb.cb[0].")
        current = btf.resolve(type_id)
        if current.kind == PTR:
            pointers.append(bit_offset // 8)
            current, bit_offset = btf.resolve(current.size_or_type), 0
        member = _member(btf, current, seen, parsed[1])
        type_id, bit_offset, bits = member.type, bit_offset + member.bit_offset, member.bit_size
        for index in map(int, re.findall(r"\d+", parsed[2])):
            type_id, element_offset = _element(btf, type_id, index, f"{seen}.{parsed[1]}")
            bit_offset += 8 * element_offset
        seen += "." + step
    if len(pointers) > MAX_POINTERS:
        raise UsageError(f"{path} follows {len(pointers)} pointers; the limit is {MAX_POINTERS}.")
    return _leaf(btf, path, type_id, tuple(pointers), bit_offset, bits)


def _member(btf: Btf, composite: Type, seen: str, name: str) -> Member:
    if composite.kind not in (STRUCT, UNION):
        raise UsageError(f"{seen} is not a struct, so it has no field {name}.")
    members = {member.name: member for member in btf.members(composite)}
    if name in members:
        return members[name]
    # The kernel's sk_state, sk_family, ... are macros for fields of the common part.
    if "__sk_common" in members and name.startswith("sk_"):
        common = members["__sk_common"]
        for member in btf.members(btf.resolve(common.type)):
            if member.name == "skc_" + name[3:]:
                return member._replace(bit_offset=common.bit_offset + member.bit_offset)
    from difflib import get_close_matches

    close = get_close_matches(name, members, 1)
    advice = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(list(members)[:12])}, ..."
    raise UsageError(f"{seen} (struct {composite.name}) has no field {name} in this kernel. {advice}")


def _element(btf: Btf, type_id: int, index: int, seen: str) -> tuple[int, int]:
    found = btf.resolve(type_id)
    if found.kind != ARRAY:
        raise UsageError(f"{seen} is not an array, so it takes no index.")
    element, _, count = found.extra
    if count and index >= count:
        raise UsageError(f"{seen} has {count} elements, so the highest index is {count - 1}.")
    return element, index * btf.size(element)


def _leaf(btf: Btf, path: str, type_id: int, pointers: tuple[int, ...], bit_offset: int, bits: int) -> Field:
    found, size = btf.resolve(type_id), btf.size(type_id)
    if found.kind == ARRAY and btf.size(found.extra[0]) == 1:
        return Field(pointers, bit_offset // 8, size, 0, 0, False, "string", False, {})
    if found.kind not in (INT, PTR, ENUM, ENUM64) or size > 8:
        inside = [member.name for member in btf.members(found)] if found.kind in (STRUCT, UNION) else []
        advice = f"Name one of its fields, such as {path}.{inside[0]}." if inside else "Give an index."
        raise UsageError(f"{path} is not a number or a string. {advice}")
    shift = bit_offset % 8
    if bits:
        size = next(width for width in (1, 2, 4, 8) if 8 * width >= min(shift + bits, 64))
    is_enum = found.kind in (ENUM, ENUM64)
    return Field(
        pointers,
        bit_offset // 8,
        size,
        shift,
        bits,
        signed=found.flag if is_enum else found.kind == INT and bool(found.extra[0] & _INT_SIGNED),
        kind="pointer" if found.kind == PTR else "int",
        big_endian=btf[type_id].name.startswith("__be"),
        names=btf.enumerators(found) if is_enum else {},
    )
