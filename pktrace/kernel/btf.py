"""A reader for BTF, the kernel's description of its own types.

vmlinux has some 150,000 types, so only their offsets are indexed; a type is decoded when asked for.
libbpf has a reader too, but one foreign call per type costs several times this loop.
"""

from __future__ import annotations

import contextlib
import mmap
import struct
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import compress, count
from typing import NamedTuple

INT, PTR, ARRAY, STRUCT, UNION, ENUM, FWD, TYPEDEF, VOLATILE, CONST = range(1, 11)
RESTRICT, FUNC, FUNC_PROTO, VAR, DATASEC, FLOAT, DECL_TAG, TYPE_TAG, ENUM64 = range(11, 20)
QUALIFIERS = (TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG)
POINTER_SIZE = 8
VMLINUX_BTF = "/sys/kernel/btf/vmlinux"

_FIXED_WORDS = {INT: 1, ARRAY: 3, VAR: 1, DECL_TAG: 1}
_WORDS_PER_ITEM = {STRUCT: 3, UNION: 3, ENUM: 2, FUNC_PROTO: 2, DATASEC: 3, ENUM64: 3}
_HEADER = struct.Struct("<HBBIIIII")
_MAGIC = 0xEB9F
_QUICK_SEARCH = (3, 11)  # older Pythons search a mapping byte by byte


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


class Index(NamedTuple):
    """What takes long to work out, and can be kept for the same data."""

    offsets: array[int]  # of each type, in words
    found: dict[str, int]  # the answers of find(), and the offsets of names; 0 for none


class _Lengths(dict[int, int]):
    """A type's length in words, by its info word."""

    def __missing__(self, info: int) -> int:
        kind = info >> 24 & 0x1F
        if not INT <= kind <= ENUM64:
            raise BtfError(f"it has a kind of type ({kind}) that this version of pktrace does not know")
        self[info] = 3 + _FIXED_WORDS.get(kind, 0) + _WORDS_PER_ITEM.get(kind, 0) * (info & 0xFFFF)
        return self[info]


def _aligned_places(data: bytes | mmap.mmap, pattern: bytes, within: range) -> Iterator[int]:
    """In words, from the start of `within`."""
    position = data.find(pattern, within.start, within.stop)
    while position >= 0:
        if (position - within.start) % 4 == 0:
            yield (position - within.start) // 4
        position = data.find(pattern, position + 1, within.stop)


class Btf:
    """The types of vmlinux, or of a module on top of its `base`."""

    def __init__(self, data: bytes | mmap.mmap, base: Btf | None = None, index: Index | None = None) -> None:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[0] != _MAGIC:
            raise BtfError("it is not raw BTF")
        start, types_at, types_size, strings_at, strings_size = _HEADER.unpack_from(data)[3:]
        if start + max(types_at + types_size, strings_at + strings_size) > len(data) or types_size % 4:
            raise BtfError("it is cut short")
        self.base = base
        self._referrers: dict[tuple[int, int], list[int]] = {}
        self._members: dict[int, dict[str, Member]] = {}
        self.first_id: int = base.end_id if base else 1
        self._first_string = len(base._strings) if base else 0
        self._data = data
        self._strings: range = range(start + strings_at, start + strings_at + strings_size)
        self._types = range(start + types_at, start + types_at + types_size)
        self._words = memoryview(data)[self._types.start : self._types.stop].cast("I")
        self.index = index or Index(self._find_offsets(), {})
        self._offsets = self.index.offsets
        self.end_id: int = self.first_id + len(self._offsets)

    def _find_offsets(self) -> array[int]:
        offsets, infos = array("I"), self._words[1:]
        lengths, position, end, append = _Lengths(), 0, len(infos) - 1, offsets.append
        while position < end:
            append(position)
            position += lengths[infos[position]]
        return offsets

    @classmethod
    def load(cls, path: str, base: Btf | None = None, index: Index | None = None) -> Btf:
        with open(path, "rb") as file:
            # Since 6.16 the kernel shares its own copy. Another file could be cut short under a mapping.
            with contextlib.suppress(OSError):
                if path == VMLINUX_BTF and sys.version_info >= _QUICK_SEARCH:
                    return cls(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ), base, index)
            return cls(file.read(), base, index)

    def string(self, offset: int) -> str:
        if self.base and offset < self._first_string:
            return self.base.string(offset)
        start = self._strings.start + offset - self._first_string
        if (end := self._data.find(b"\0", start, self._strings.stop)) < 0:
            raise BtfError("a name lies outside it")
        return self._data[start:end].decode(errors="replace")

    def __getitem__(self, type_id: int) -> Type:
        if type_id < self.first_id:
            return self.base[type_id] if self.base else Type(0, 0, "void", 0, False, array("I"))
        index = type_id - self.first_id
        start = self._offsets[index]
        end = self._offsets[index + 1] if type_id + 1 < self.end_id else len(self._words)
        name, info, size_or_type = self._words[start : start + 3]
        extra = array("I", self._words[start + 3 : end].tobytes())
        return Type(type_id, info >> 24 & 0x1F, self.string(name), size_or_type, bool(info >> 31), extra)

    def _string_offsets(self, name: bytes) -> list[int]:
        inherited = self.base._string_offsets(name) if self.base else []
        start, end = self._strings.start, self._strings.stop
        if self._first_string and self._data[start : min(start + len(name) + 1, end)] == name + b"\0":
            return [*inherited, self._first_string]
        # It is kept with the index, since each module's types may have a name of vmlinux's.
        key, found = f"{name.decode()} string", self.index.found
        if key not in found:
            position = self._data.find(b"\0" + name + b"\0", start, end)
            found[key] = 0 if position < 0 else position + 1 - start
        return [*inherited, self._first_string + found[key]] if found[key] else inherited

    def _places_of(self, pattern: bytes) -> Iterator[int]:
        """In words. Searching the bytes is far quicker than looking at each type."""
        return _aligned_places(self._data, pattern, self._types)

    def _ids_starting_with(self, prefix: bytes) -> Iterator[int]:
        for position in self._places_of(prefix):
            index = bisect_left(self._offsets, position)
            if index < len(self._offsets) and self._offsets[index] == position:
                yield self.first_id + index

    def find(self, name: str, *kinds: int) -> Type | None:
        """The first type with that name and one of those kinds, here or in the base."""
        key, found = f"{name} {kinds}", self.index.found
        if key not in found:
            first = next(self.own_types_named(name, *kinds), None) or (
                self.base and self.base.find(name, *kinds)
            )
            found[key] = first.id if first else 0
        return self[found[key]] if found[key] else None

    def own_types_named(self, name: str, *kinds: int) -> Iterator[Type]:
        for offset in self._string_offsets(name.encode()):
            for index in _aligned_places(self._names, struct.pack("<I", offset), range(len(self._names))):
                if (found := self[self.first_id + index]).kind in kinds:
                    yield found

    @cached_property
    def _names(self) -> bytes:
        """Each type's first word. These are several times quicker to search than all words."""
        return array("I", map(self._words.__getitem__, self._offsets)).tobytes()

    def referrers(self, kind: int, target: int) -> list[int]:
        """This BTF's own nameless types of that kind (a pointer, a const) that refer to `target`."""
        if (kind, target) not in self._referrers:
            self._referrers[kind, target] = list(
                self._ids_starting_with(struct.pack("<III", 0, kind << 24, target))
            )
        return self._referrers[kind, target]

    def prototypes_taking(self, types: set[int]) -> set[int]:
        """This BTF's own prototypes that have a parameter of one of these types."""
        words, found = self._words, set()
        places = (at for type_id in types for at in self._places_of(struct.pack("<I", type_id)))
        for position in places:
            index = bisect_right(self._offsets, position) - 1
            start = self._offsets[index]
            if words[start + 1] >> 24 & 0x1F == FUNC_PROTO and position - start in range(4, 1 << 17, 2):
                found.add(self.first_id + index)
        return found

    def functions_of(self, prototypes: set[int]) -> Iterator[Type]:
        """This BTF's own functions that have one of these prototypes."""
        targets = map(self._words[2:].__getitem__, self._offsets)
        referrers = map(
            self.__getitem__, compress(count(self.first_id), map(prototypes.__contains__, targets))
        )
        return (found for found in referrers if found.kind == FUNC)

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

    def members_by_name(self, composite: Type) -> dict[str, Member]:
        if self.base and composite.id < self.first_id:
            return self.base.members_by_name(composite)
        if composite.id not in self._members:
            self._members[composite.id] = {member.name: member for member in self.members(composite)}
        return self._members[composite.id]

    def own_names(self) -> set[str]:
        return set(self._data[self._strings.start : self._strings.stop].decode(errors="replace").split("\0"))

    def member(self, struct_name: str, name: str) -> Member | None:
        composite = self.find(struct_name, STRUCT, UNION)
        return self.members_by_name(composite).get(name) if composite else None

    def offset(self, struct_name: str, name: str) -> int | None:
        """Of a member, in bytes."""
        found = self.member(struct_name, name)
        return found.bit_offset // 8 if found else None

    def place(self, path: str) -> tuple[int, int] | None:
        """The first bit and the width of struct.member.member. An array leads to its first element."""
        struct_name, *names = path.split(".")
        found, at, bits = self.find(struct_name, STRUCT), 0, 0
        for name in names:
            if found and found.kind == ARRAY:
                found = self.resolve(found.extra[0])
            member = (
                self.members_by_name(found).get(name) if found and found.kind in (STRUCT, UNION) else None
            )
            if not member:
                return None
            found, at = self.resolve(member.type), at + member.bit_offset
            bits = member.bit_size or 8 * self.size(member.type)
        return at, bits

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
