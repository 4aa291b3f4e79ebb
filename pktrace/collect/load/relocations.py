"""Keeps the templates as libbpf has relocated them: it searches all the kernel's types for each struct."""

from __future__ import annotations

import json
from binascii import crc32
from collections.abc import Collection, Mapping
from typing import NamedTuple

from pktrace.collect.discover import cache
from pktrace.kernel import libbpf
from pktrace.kernel.bpf import Code

_CACHE_FILE = "templates"
# Without this section, libbpf has no field to find, and does not read the kernel's BTF.
_FIELDS_SECTION, _IGNORED_SECTION = b".BTF.ext\0", b".BTF.off\0"


class _Kept(NamedTuple):
    unused: list[str]
    map_fds: list[int]
    templates: dict[str, Code]


def open_object(
    image: bytes, sizes: Mapping[str, int], unused: Collection[str]
) -> tuple[libbpf.Object, dict[int, int]]:
    """Also returns each map's descriptor, by the number that the templates have for it. Raises OSError."""
    identity = [len(image), crc32(image), *libbpf.version()]
    kept = _read(identity)
    if kept and set(kept.unused) <= set(unused):
        without_fields = image.replace(_FIELDS_SECTION, _IGNORED_SECTION)
        opened = libbpf.Object(without_fields, sizes, unused={*kept.unused, *kept.templates})
        btf_fd = opened.btf_fd()
        opened.templates = {name: code._replace(btf_fd=btf_fd) for name, code in kept.templates.items()}
        return opened, dict(zip(kept.map_fds, opened.map_fds()))
    # So that traces of two kinds do not keep replacing each other's.
    still_unused = [name for name in unused if not kept or name in kept.unused]
    opened = libbpf.Object(image, sizes, unused=still_unused)
    _write(identity, _Kept(still_unused, opened.map_fds(), opened.templates))
    return opened, {}


def _write(identity: list[int], kept: _Kept) -> None:
    shapes = {name: (len(code.instructions), code.functions) for name, code in kept.templates.items()}
    listing = json.dumps([identity, kept.unused, kept.map_fds, shapes]).encode()
    cache.write(_CACHE_FILE, b"".join([listing, b"\n", *(c.instructions for c in kept.templates.values())]))


def _read(identity: list[int]) -> _Kept | None:
    content = cache.read(_CACHE_FILE)
    try:
        at = content.index(b"\n") + 1
        then, unused, map_fds, shapes = json.loads(content[:at])
        templates = {}
        for name, (size, functions) in shapes.items():
            templates[name] = Code(content[at : at + size], functions=tuple(map(tuple, functions)))
            at += size
    except (ValueError, TypeError, AttributeError):
        return None
    return _Kept(unused, map_fds, templates) if then == identity and at == len(content) else None
