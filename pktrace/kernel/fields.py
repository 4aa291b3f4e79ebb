"""Field paths such as skb.dev.mtu, resolved to the loads that reach them."""

from __future__ import annotations

import re
from typing import NamedTuple

from pktrace.abi import MAX_PATH_POINTERS, POINTER_HAS_FLAGS
from pktrace.errors import UsageError
from pktrace.kernel.btf import ARRAY, ENUM, ENUM64, FWD, INT, PTR, STRUCT, UNION, Btf, Member, Type

_STEP = re.compile(r"([A-Za-z_]\w*)((?:\[\d{1,6}\])*)(?:\((\w+)(?:@([\w\[\]]+))?\))?", re.ASCII)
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


def resolve_field(btf: Btf, path: str) -> Field:
    """For a user's path, whose first word stands for the skb."""
    if "(" in path:
        raise UsageError(f"{path!r} is not a field path. Write it like skb.dev.mtu or skb.cb[0].")
    return resolve_from(btf, path, _struct(btf, "sk_buff").id)


def resolve_from(btf: Btf, path: str, type_id: int, *, is_argument: bool = False, size: int = 0) -> Field:
    """`type_id` is the struct that the first word points to, or the type of the argument that it names.

    A word may have a cast, `cb(tcp_skb_cb)`, also to what contains it, `h(nf_conn@tuplehash[1])`. With
    `size`, the field is that many bytes, whatever its type.
    """
    seen, pointers, bit_offset, bits = "", list[int](), 0, 0

    def follow(has_flags: bool = False) -> None:
        nonlocal bit_offset, is_argument
        if not is_argument:  # which is an address already
            pointers.append(bit_offset // 8 | POINTER_HAS_FLAGS * has_flags)
        bit_offset, is_argument = 0, False

    for step in path.replace("->", ".").split("."):
        parsed = _STEP.fullmatch(step)
        if not parsed:
            raise UsageError(f"{path!r} is not a field path. Write it like skb.dev.mtu or skb.cb[0].")
        name, indexes, cast, within = parsed.groups()
        if seen:
            current = btf.resolve(type_id)
            if current.kind == PTR:
                follow()
                current = btf.resolve(current.size_or_type)
                current = _struct(btf, current.name) if current.kind == FWD else current
            member = _member(btf, current, seen, name)
            type_id, bit_offset, bits = member.type, bit_offset + member.bit_offset, member.bit_size
        seen += f".{name}" if seen else name
        for index in map(int, re.findall(r"\d+", indexes)):
            type_id, element_offset = _element(btf, type_id, index, seen)
            bit_offset += 8 * element_offset
        seen += indexes
        if cast:
            if (kind := btf.resolve(type_id).kind) in (PTR, INT):
                follow(has_flags=kind == INT)
            type_id = _struct(btf, cast).id
            if within:
                bit_offset -= 8 * resolve_from(btf, f"{cast}.{within}", type_id, size=1).offset
    if size and btf.resolve(type_id).kind == PTR:
        follow()
    if len(pointers) > MAX_PATH_POINTERS:
        raise UsageError(f"{path} follows {len(pointers)} pointers; the limit is {MAX_PATH_POINTERS}.")
    if size:
        return Field(tuple(pointers), bit_offset // 8, size, 0, 0, False, "string", False, {})
    return _leaf(btf, path, type_id, tuple(pointers), bit_offset, bits)


def _struct(btf: Btf, name: str) -> Type:
    if (found := btf.find(name, STRUCT)) is None:
        raise UsageError(f"This kernel's BTF has no struct {name}.")
    return found


def _member(btf: Btf, composite: Type, seen: str, name: str) -> Member:
    if composite.kind not in (STRUCT, UNION):
        raise UsageError(f"{seen} is not a struct, so it has no field {name}.")
    members = btf.members_by_name(composite)
    if name in members:
        return members[name]
    # The kernel's sk_state, sk_family, ... are macros for fields of the common part.
    if "__sk_common" in members and name.startswith("sk_"):
        common = members["__sk_common"]
        for member in btf.members(btf.resolve(common.type)):
            if member.name == "skc_" + name[3:]:
                return member._replace(bit_offset=common.bit_offset + member.bit_offset)
    if (composite.name, name) == ("net_device", "priv"):  # before 6.11, a driver's data has no member
        return members["name"]._replace(bit_offset=8 * (composite.size_or_type + 31 & ~31))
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
