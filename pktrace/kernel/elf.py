"""The functions of a program or a library. The collector has only the standard library to read them with."""

from __future__ import annotations

import mmap
import struct
from typing import NamedTuple

_HEADER = struct.Struct("<6s12xH12xQQ6xHHHHH")
_SEGMENT = struct.Struct("<I4xQQ8xQ")  # its type, its place in the file and in memory, and its size
_SECTION = struct.Struct("<II16xQQI")  # its name, type, place, size, and the section of its names
_SYMBOL = struct.Struct("<IBxHQQ")
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_LOADED, _SYMBOL_TABLES = 1, (2, 11)
_FUNCTION, _CHOSEN_AT_RUN_TIME = 2, 10


class Elf(NamedTuple):
    machine: int
    # Their sizes, by offset in the file: a name may have several versions.
    functions: dict[str, dict[int, int]]
    indirect: set[str]  # the loader picks their code
    imported: set[str]
    sections: set[str]


def read_elf(descriptor: int) -> Elf:
    """Raises ValueError for any other file."""
    try:
        with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
            return _parse(data)
    except (OSError, struct.error, IndexError, OverflowError) as error:
        raise ValueError(error) from None


def _parse(data: mmap.mmap) -> Elf:
    magic, machine, segments_at, sections_at, segment_size, segments, section_size, count, of_names = (
        _HEADER.unpack_from(data)
    )
    if magic != _MAGIC:
        raise ValueError(magic)
    every = (_SEGMENT.unpack_from(data, segments_at + segment_size * index) for index in range(segments))
    loaded = [segment[1:] for segment in every if segment[0] == _LOADED]
    sections = [_SECTION.unpack_from(data, sections_at + section_size * index) for index in range(count)]

    def text(section: int, at: int) -> str:
        at += sections[section][2]
        return data[at : data.find(b"\0", at)].decode(errors="replace").partition("@")[0]

    found = Elf(machine, {}, set(), set(), {text(of_names, section[0]) for section in sections})
    for _, kind, at, size, names in sections:
        for name, info, home, address, extent in _SYMBOL.iter_unpack(
            data[at : at + size] if kind in _SYMBOL_TABLES else b""
        ):
            if not home:
                found.imported.add(text(names, name))
            elif info & 15 == _CHOSEN_AT_RUN_TIME:
                found.indirect.add(text(names, name))
            elif info & 15 == _FUNCTION:
                offsets = (
                    address - start + place
                    for place, start, length in loaded
                    if 0 <= address - start < length
                )
                found.functions.setdefault(text(names, name), {}).update(dict.fromkeys(offsets, extent))
    return found
