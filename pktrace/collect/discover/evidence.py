"""Resolves the evidence that subsystems declare against a kernel's types, and hands it to the programs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.collect.discover.discovery import Function
from pktrace.collect.load.memory import Shared
from pktrace.errors import UsageError
from pktrace.kernel.btf import STRUCT, Btf
from pktrace.kernel.fields import Field, resolve_from
from pktrace.stream.records import EvidenceLayout, Value
from pktrace.subsystems.framework.declarations import ASKING, DROP, EVIDENCE, RETURNED, SILENT

SKB = abi.MAX_EVIDENCE_ARGUMENTS  # as a root
_ADDRESS_SIZES = {"ipv4": 4, "ipv6": 16, "mac": 6, "string": 32}


class Located(NamedTuple):
    """A field of evidence on this kernel. One without a `root` is the function's result."""

    function: str
    name: str
    root: int | None
    is_root: bool  # the argument's own value
    field: Field


def locate_evidence(btf: Btf, module: str, functions: Sequence[Function]) -> Iterator[Located]:
    """What can be read at these functions of one module, and at a drop with this module's types."""
    from_skb, from_socket = (
        {root: (SKB, found.id if (found := btf.find(name, STRUCT)) else 0)}
        for root, name in (("skb", "sk_buff"), ("sock", "sock"))
    )
    for name, reading in EVIDENCE.get(DROP, {}).items():
        if module in (reading.module, "vmlinux"):
            yield from _locate(btf, DROP, name, reading.path, from_skb)
    for function in functions:
        # The compiler may have changed the arguments of its own copies.
        if function.name in EVIDENCE and function.symbols and function.is_trusted:
            parameters = btf[btf[function.btf_id].size_or_type].extra
            types = [type_id for type_id in parameters[1::2] if type_id]  # `...` has no type
            arguments = zip(range(SKB), map(btf.string, parameters[::2]), types)
            simple = function.slots == len(types)  # each takes one register
            roots = {name: (position, type_id) for position, name, type_id in arguments if simple}
            roots |= from_socket if function.position is None else from_skb
            for name, reading in EVIDENCE[function.name].items():
                yield from _locate(btf, function.name, name, reading.path, roots)


def _locate(
    btf: Btf, function: str, name: str, paths: str, roots: dict[str, tuple[int, int]]
) -> list[Located]:
    """The first of the paths that this kernel has, if any."""
    if paths == RETURNED:
        return [Located(function, name, None, False, Field((), 0, 0, 0, 0, False, "int", False, {}))]
    for alternative in paths.split(" | "):
        masked, _, kind = alternative.partition(" as ")
        path, _, mask = masked.partition(" & ")
        first = re.split(r"[.(]", path)[0]
        with contextlib.suppress(KeyError, UsageError):
            (root, type_id), size = roots[first], _ADDRESS_SIZES.get(kind, 0)
            is_root = path == first and not (size and btf.size(type_id) != size)
            field = resolve_from(btf, path, type_id, is_argument=root != SKB, size=size)
            if kind.startswith("enum "):
                if not (names := btf.enum(kind.removeprefix("enum "))):
                    continue
                field, kind = field._replace(names=names), ""
            if mask:
                bits = bin(int(mask, 0))
                field = field._replace(
                    shift=field.shift + len(bits) - len(bits.rstrip("0")), bits=bits.count("1"), signed=False
                )
            return [Located(function, name, root, is_root, field._replace(kind=kind or field.kind))]
    return []


def described(path: str, field: Field) -> Value:
    return Value(path, **{name: getattr(field, name) for name in Value._fields[1:]})


class EvidenceTable:
    """`unsent` collects what the stream has yet to describe."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._paths, self._count = abi.MAX_SHOWN_FIELDS, 0
        self._first: dict[str, int] = {}
        self._known: set[tuple[str, str]] = set()
        self.unsent: dict[int, EvidenceLayout] = {}
        self.results: set[str] = set()  # the functions whose result is wanted

    def first(self, function: str) -> int:
        return self._first.get(function, 0)

    def add(self, located: Sequence[Located]) -> None:
        batches: dict[str, list[list[Located]]] = {}
        for each in located:
            if (each.function, each.name) not in self._known:
                self._known.add((each.function, each.name))
                parts = batches.setdefault(each.function, [[]])
                size = sum(other.field.size for other in (*parts[-1], each))
                if len(parts[-1]) == abi.MAX_EVIDENCE_FIELDS or size > abi.MAX_EVIDENCE_SIZE:
                    parts.append([])
                parts[-1].append(each)
        for function, parts in batches.items():
            for part in parts:
                self._install(function, part)
        self._shared.set("drop_evidence", self.first(DROP))

    def _install(self, function: str, part: Sequence[Located]) -> None:
        fields = [each for each in part if each.root is not None]
        self._count += 1
        size = sum(each.field.size for each in fields) + 7 & ~7
        entry = abi.Evidence(
            first_path=self._paths,
            next=self.first(function),
            path_count=len(fields),
            size=size,
            asks=function in ASKING,
            silent=function in SILENT,
        )
        for each in fields:
            self._shared.set_path(self._paths, each.field, root=each.root or 0, is_root=each.is_root)
            self._paths += 1
        self._shared.set_evidence(self._count, entry)
        self._first[function] = self._count
        result = next((each.name for each in part if each.root is None), None)
        self.results.update([function] if result else [])
        self.unsent[self._count] = EvidenceLayout(
            function, [described(e.name, e.field) for e in fields], result
        )
