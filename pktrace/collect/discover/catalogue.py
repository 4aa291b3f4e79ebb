"""The skb functions of vmlinux and of each module, from a cache where it is still right."""

from __future__ import annotations

import json
from binascii import crc32
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pktrace.collect.discover import cache
from pktrace.collect.discover.discovery import Function, Signatures, locate, module_btf
from pktrace.collect.discover.evidence import Located, locate_evidence
from pktrace.errors import UsageError
from pktrace.kernel.btf import FUNC, Btf
from pktrace.kernel.fields import Field
from pktrace.kernel.symbols import VMLINUX, ReadMemory, Symbol, sources
from pktrace.subsystems.framework.declarations import EVIDENCE
from pktrace.subsystems.link import device, programs
from pktrace.subsystems.transport import calls

_CACHE_FILE = "functions"
_WITHOUT_SKB = (programs.LOADED_OR_UNLOADED, device.CAME_UP, *device.GOT_ADDRESS, *calls.SITES)


class Entry(NamedTuple):
    state: str  # the module's text from live_modules()
    functions: list[Function]
    evidence: list[Located]


class Catalogue:
    def __init__(self, btf: Btf, read: ReadMemory, use_cache: bool) -> None:
        self._btf, self._read, self._use_cache = btf, read, use_cache
        self._declared = crc32(repr((sorted(EVIDENCE.items()), _WITHOUT_SKB, sources())).encode())
        self._known = _read_cache(self._declared) if use_cache else {}
        self._base: Signatures | None = None
        self.without_btf: set[str] = set()

    def _signatures(self, module: str) -> Signatures | None:
        self._base = self._base or Signatures(self._btf, VMLINUX)
        if module == VMLINUX:
            return self._base
        btf = module_btf(module, self._btf)
        return Signatures(btf, module, self._base) if btf else None

    def entries(self, modules: Mapping[str, str]) -> list[Entry]:
        """`modules` has each one's state. vmlinux counts as a module."""
        stale = [
            name
            for name, state in modules.items()
            if name not in self._known or self._known[name].state != state
        ]
        found: list[Function] = []
        read: dict[str, Btf] = {}
        for name in stale:
            if signatures := self._signatures(name):
                self._known[name], read[name] = Entry(modules[name], [], []), signatures.btf
                found += signatures.skb_functions()
                if name == VMLINUX:
                    found += [
                        signatures.describe(f) for each in _WITHOUT_SKB if (f := self._btf.find(each, FUNC))
                    ]
            else:
                self._known.pop(name, None)
                self.without_btf.add(name)
        for function in locate(found, self._read):
            self._known[function.module].functions.append(function)
        for name, btf in read.items():
            self._known[name].evidence.extend(locate_evidence(btf, name, self._known[name].functions))
        if self._use_cache and read:
            cache.write(
                _CACHE_FILE, json.dumps([self._declared, self._known], separators=(",", ":")).encode()
            )
        return [self._known[name] for name in modules if name in self._known]

    def named(self, names: Sequence[str], modules: Mapping[str, str]) -> list[Function]:
        """Functions that the user asked for by name, whatever their arguments."""
        found: dict[str, Function] = {}
        for module in modules if names else ():
            signatures = self._signatures(module)
            for name in names:
                if signatures and name not in found:
                    found.update(
                        (name, signatures.describe(f)) for f in signatures.btf.own_types_named(name, FUNC)
                    )
        if missing := [name for name in names if name not in found]:
            raise UsageError(
                f"This kernel's BTF has no function {missing[0]}. Check the name, or load its module."
            )
        return locate(found.values(), self._read)


def _read_cache(declared: int) -> dict[str, Entry]:
    try:
        then_declared, entries = json.loads(cache.read(_CACHE_FILE))
        return {
            name: Entry(
                state,
                [Function._make([*row[:-3], [Symbol(*s) for s in row[-3]], *row[-2:]]) for row in functions],
                [Located._make([*row[:-1], Field(*row[-1])]) for row in evidence],
            )
            for name, (state, functions, evidence) in entries.items()
            if then_declared == declared
        }
    except (ValueError, TypeError, LookupError, AttributeError):
        return {}
