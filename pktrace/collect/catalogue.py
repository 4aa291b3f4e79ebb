"""The skb functions of vmlinux and of each module, from a cache where it is still right."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from pktrace.collect import cache, roles
from pktrace.collect.discovery import Function, Signatures, locate, module_btf
from pktrace.errors import UsageError
from pktrace.kernel.btf import FUNC, Btf
from pktrace.kernel.symbols import VMLINUX, ReadMemory, Symbol

_CACHE_FILE = "functions"
_SIGNALS = (roles.PROGRAMS_CHANGED, roles.DEVICE_CAME_UP)


class Catalogue:
    def __init__(self, btf: Btf, read: ReadMemory, use_cache: bool) -> None:
        self._btf, self._read, self._use_cache = btf, read, use_cache
        self._known = _read_cache() if use_cache else {}
        self._base: Signatures | None = None
        self.without_btf: set[str] = set()

    def _signatures(self, module: str) -> Signatures | None:
        self._base = self._base or Signatures(self._btf, VMLINUX)
        if module == VMLINUX:
            return self._base
        btf = module_btf(module, self._btf)
        return Signatures(btf, module, self._base) if btf else None

    def functions(self, modules: Mapping[str, str]) -> list[Function]:
        """`modules` has each one's text from live_modules(). vmlinux counts as a module."""
        stale = [name for name, state in modules.items() if self._known.get(name, (None,))[0] != state]
        found: list[Function] = []
        for name in stale:
            if signatures := self._signatures(name):
                self._known[name] = (modules[name], [])
                found += signatures.skb_functions()
                if name == VMLINUX:
                    found += [
                        signatures.describe(f) for signal in _SIGNALS if (f := self._btf.find(signal, FUNC))
                    ]
            else:
                self._known.pop(name, None)
                self.without_btf.add(name)
        for function in locate(found, self._read):
            self._known[function.module][1].append(function)
        if self._use_cache and not self.without_btf.issuperset(stale):
            cache.write(_CACHE_FILE, json.dumps(self._known, separators=(",", ":")).encode())
        return [function for name in modules if name in self._known for function in self._known[name][1]]

    def named(self, names: Sequence[str], modules: Mapping[str, str]) -> list[Function]:
        """Functions that the user asked for by name, whatever their arguments."""
        found: dict[str, Function] = {}
        for module in modules if names else ():
            btf, signatures = module_btf(module, self._btf), self._signatures(module)
            for name in names:
                if btf and signatures and name not in found:
                    found.update((name, signatures.describe(f)) for f in btf.own_types_named(name, FUNC))
        if missing := [name for name in names if name not in found]:
            raise UsageError(
                f"This kernel's BTF has no function {missing[0]}. Check the name, or load its module."
            )
        return locate(found.values(), self._read)


Known = dict[str, tuple[str, list[Function]]]


def _read_cache() -> Known:
    try:
        return {
            name: (
                state,
                [Function._make([*row[:-2], [Symbol(*s) for s in row[-2]], row[-1]]) for row in rows],
            )
            for name, (state, rows) in json.loads(cache.read(_CACHE_FILE)).items()
        }
    except (ValueError, TypeError, LookupError, AttributeError):
        return {}
