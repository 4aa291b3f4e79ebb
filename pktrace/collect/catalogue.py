"""The skb functions of vmlinux and of each module, from a cache where it is still right."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Mapping, Sequence

from pktrace.collect import roles
from pktrace.collect.discovery import Function, Signatures, locate, module_btf
from pktrace.errors import UsageError
from pktrace.kernel.btf import FUNC, Btf
from pktrace.kernel.host import read_text
from pktrace.kernel.symbols import VMLINUX, ReadMemory, Symbol
from pktrace.version import VERSION

# Under /run, because addresses change with every boot.
CACHE_FOLDER = "/run/pktrace"
CACHE_FILE = "functions.json"
CACHE_LAYOUT = 1
_SIGNALS = (roles.PROGRAMS_CHANGED, roles.DEVICE_CAME_UP)


class Catalogue:
    def __init__(self, btf: Btf, read: ReadMemory, use_cache: bool) -> None:
        self._btf, self._read, self._use_cache = btf, read, use_cache
        self._key = f"{CACHE_LAYOUT} {VERSION} {read_text('/proc/sys/kernel/random/boot_id').strip()}"
        self._known = _read_cache(self._key) if use_cache else {}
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
                    found += [signatures.describe(f) for signal in _SIGNALS if (f := self._btf.find(signal, FUNC))]
            else:
                self._known.pop(name, None)
                self.without_btf.add(name)
        for function in locate(found, self._read):
            self._known[function.module][1].append(function)
        if self._use_cache and not self.without_btf.issuperset(stale):
            _write_cache(self._key, self._known)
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
            raise UsageError(f"This kernel's BTF has no function {missing[0]}. Check the name, or load its module.")
        return locate(found.values(), self._read)


Known = dict[str, tuple[str, list[Function]]]


def _open_folder() -> int:
    """Only one that nobody else can have written to."""
    descriptor = os.open(CACHE_FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        os.close(descriptor)
        raise PermissionError(CACHE_FOLDER)
    return descriptor


def _read_cache(key: str) -> Known:
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        stack.callback(os.close, folder := _open_folder())
        with open(os.open(CACHE_FILE, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
            modules = json.load(file)[key]
        return {
            name: (state, [Function._make([*row[:-2], [Symbol(*s) for s in row[-2]], row[-1]]) for row in rows])
            for name, (state, rows) in modules.items()
        }
    return {}


def _write_cache(key: str, known: Known) -> None:
    """The file gets its name only when it is whole, so not even SIGKILL leaves a part of it."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        os.makedirs(CACHE_FOLDER, 0o700, exist_ok=True)
        stack.callback(os.close, folder := _open_folder())
        with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder), "w") as file:
            file.write(json.dumps({key: known}, separators=(",", ":")))
            file.flush()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(CACHE_FILE, dir_fd=folder)
            os.link(f"/proc/self/fd/{file.fileno()}", CACHE_FILE, dst_dir_fd=folder, follow_symlinks=True)
