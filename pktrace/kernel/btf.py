"""A reader for BTF, the kernel's description of its own types.

vmlinux has some 150,000 types, so only their offsets are indexed; a type is decoded when asked for.
libbpf has a reader too, but one foreign call per type costs several times this loop.
"""

from __future__ import annotations

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

INT, PTR, ARRAY, STRUCT, UNION, ENUM, FWD, TYPEDEF, VOLATILE, CONST = range(1, 11)
RESTRICT, FUNC, FUNC_PROTO, VAR, DATASEC, FLOAT, DECL_TAG, TYPE_TAG, ENUM64 = range(11, 20)
QUALIFIERS = (TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG)
POINTER_SIZE = 8

_FIXED_WORDS = {INT: 1, ARRAY: 3, VAR: 1, DECL_TAG: 1}
_WORDS_PER_ITEM = {STRUCT: 3, UNION: 3, ENUM: 2, FUNC_PROTO: 2, DATASEC: 3, ENUM64: 3}
_HEADER = struct.Struct("<HBBIIIII")
_MAGIC = 0xEB9F


class BtfError(ValueError):
    pass


class Type(NamedTuple):
    id: int
    kind: int
    name: str
    size_or_type: int
    flag: bool
    extra: array[int]  # the words after the common three


class Member(NamedTuple):
    name: str
    type: int
    bit_offset: int
    bit_size: int  # 0 unless it is a bit field


class _Lengths(dict[int, int]):
    """A type's length in words, by its info word."""

    def __missing__(self, info: int) -> int:
        kind = info >> 24 & 0x1F
        if not INT <= kind <= ENUM64:
            raise BtfError(f"it has a kind of type ({kind}) that this version of pktrace does not know")
        self[info] = 3 + _FIXED_WORDS.get(kind, 0) + _WORDS_PER_ITEM.get(kind, 0) * (info & 0xFFFF)
        return self[info]


class Btf:
    """The types of vmlinux, or of a module on top of its `base`."""

    def __init__(self, data: bytes, base: Btf | None = None) -> None:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[0] != _MAGIC:
            raise BtfError("it is not raw BTF")
        start, types_at, types_size, strings_at, strings_size = _HEADER.unpack_from(data)[3:]
        if start + max(types_at + types_size, strings_at + strings_size) > len(data) or types_size % 4:
            raise BtfError("it is cut short")
        self.base = base
        self._found: dict[tuple[str | int, ...], Type | None] = {}
        self.first_id: int = base.end_id if base else 1
        self._first_string = len(base._strings) if base else 0
        self._strings: bytes = data[start + strings_at : start + strings_at + strings_size]
        self._raw = data[start + types_at : start + types_at + types_size]
        self._words = words = memoryview(self._raw).cast("I")
        self._offsets = offsets = array("I")
        lengths, position, end, append = _Lengths(), 0, len(words) - 2, offsets.append
        while position < end:
            append(position)
            position += lengths[words[position + 1]]
        self.end_id: int = self.first_id + len(offsets)

    @classmethod
    def load(cls, path: str, base: Btf | None = None) -> Btf:
        with open(path, "rb") as file:
            return cls(file.read(), base)

    def string(self, offset: int) -> str:
        if self.base and offset < self._first_string:
            return self.base.string(offset)
        offset -= self._first_string
        return self._strings[offset : self._strings.index(0, offset)].decode(errors="replace")

    def __getitem__(self, type_id: int) -> Type:
        if type_id < self.first_id:
            return self.base[type_id] if self.base else Type(0, 0, "void", 0, False, array("I"))
        index = type_id - self.first_id
        start = self._offsets[index]
        end = self._offsets[index + 1] if type_id + 1 < self.end_id else len(self._words)
        name, info, size_or_type = self._words[start : start + 3]
        extra = array("I", self._raw[4 * start + 12 : 4 * end])
        return Type(type_id, info >> 24 & 0x1F, self.string(name), size_or_type, bool(info >> 31), extra)

    def _string_offsets(self, name: bytes) -> list[int]:
        inherited = self.base._string_offsets(name) if self.base else []
        if not self._first_string or not self._strings.startswith(name + b"\0"):
            position = self._strings.find(b"\0" + name + b"\0")
            return inherited if position < 0 else [*inherited, self._first_string + position + 1]
        return [*inherited, self._first_string]

    def _ids_starting_with(self, prefix: bytes) -> Iterator[int]:
        position = self._raw.find(prefix)
        while position >= 0:
            index = bisect_left(self._offsets, position // 4)
            if index < len(self._offsets) and self._offsets[index] * 4 == position:
                yield self.first_id + index
            position = self._raw.find(prefix, position + 1)

    def find(self, name: str, *kinds: int) -> Type | None:
        """The first type with that name and one of those kinds, here or in the base."""
        key = (name, *kinds)
        if key not in self._found:
            own = next(self.own_types_named(name, *kinds), None)
            self._found[key] = own or (self.base.find(name, *kinds) if self.base else None)
        return self._found[key]

    def own_types_named(self, name: str, *kinds: int) -> Iterator[Type]:
        for offset in self._string_offsets(name.encode()):
            for type_id in self._ids_starting_with(struct.pack("<I", offset)):
                if self[type_id].kind in kinds:
                    yield self[type_id]

    def referrers(self, kind: int, target: int) -> list[int]:
        """This BTF's own nameless types of that kind (a pointer, a const) that refer to `target`."""
        return list(self._ids_starting_with(struct.pack("<III", 0, kind << 24, target)))

    def functions_taking(self, types: set[int]) -> Iterator[Type]:
        """This BTF's own functions that have a parameter of one of these types."""
        takes: dict[int, bool] = {}
        words, kinds = self._words, self._raw[7::4]
        for index, position in [entry for entry in enumerate(self._offsets) if kinds[entry[1]] == FUNC]:
            prototype = words[position + 2]
            if prototype not in takes:
                takes[prototype] = not types.isdisjoint(self._parameter_types(prototype))
            if takes[prototype]:
                yield self[self.first_id + index]

    def _parameter_types(self, prototype: int) -> memoryview:
        if self.base and prototype < self.first_id:
            return self.base._parameter_types(prototype)
        position = self._offsets[prototype - self.first_id]
        return self._words[position + 4 : position + 4 + 2 * (self._words[position + 1] & 0xFFFF) : 2]

    def resolve(self, type_id: int) -> Type:
        """The type behind typedefs and qualifiers."""
        found = self[type_id]
        while found.kind in QUALIFIERS:
            found = self[found.size_or_type]
        return found

    def size(self, type_id: int) -> int:
        found = self.resolve(type_id)
        if found.kind == ARRAY:
            return found.extra[2] * self.size(found.extra[0])
        return POINTER_SIZE if found.kind == PTR else found.size_or_type

    def members(self, composite: Type) -> Iterator[Member]:
        """The members of a struct or union, those of its anonymous parts included."""
        words = composite.extra
        for name, type_id, place in zip(words[0::3], words[1::3], words[2::3]):
            offset, bits = (place & 0xFFFFFF, place >> 24) if composite.flag else (place, 0)
            if name:
                yield Member(self.string(name), type_id, offset, bits)
            elif self.resolve(type_id).kind in (STRUCT, UNION):
                for inner in self.members(self.resolve(type_id)):
                    yield inner._replace(bit_offset=offset + inner.bit_offset)

    def member(self, struct_name: str, name: str) -> Member | None:
        composite = self.find(struct_name, STRUCT, UNION)
        members = self.members(composite) if composite else ()
        return next((member for member in members if member.name == name), None)

    def enumerators(self, enum: Type) -> dict[str, int]:
        words = enum.extra
        if enum.kind == ENUM64:
            values = [low | high << 32 for low, high in zip(words[1::3], words[2::3])]
            return dict(zip(map(self.string, words[0::3]), values))
        values = list(array("i", words[1::2].tobytes()) if enum.flag else words[1::2])
        return dict(zip(map(self.string, words[0::2]), values))

    def enum(self, name: str) -> dict[str, int]:
        """The values of a named enum; empty if the kernel has none."""
        found = self.find(name, ENUM, ENUM64)
        return self.enumerators(found) if found else {}
