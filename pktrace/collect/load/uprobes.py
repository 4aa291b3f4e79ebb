"""--uprobe: finds the functions of applications, and attaches to them. bpf/application.h has the programs."""

from __future__ import annotations

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from pktrace import abi
from pktrace.collect.load.links import Links
from pktrace.collect.load.templates import Templates
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, containers
from pktrace.kernel.btf import Btf
from pktrace.kernel.elf import Elf, read_elf
from pktrace.kernel.files import Root, short_name
from pktrace.kernel.host import kernel_version
from pktrace.kernel.machines import HERE, X86_64
from pktrace.kernel.roots import HOST_ROOT, is_host_elsewhere, pids
from pktrace.stream.records import Uprobed
from pktrace.subsystems.framework.declarations import NameSet

MAX_FUNCTIONS = 2000
MAX_SINGLE = 100  # the kernel takes a tenth of a second to remove each
_GO_SECTIONS = {".gopclntab", ".go.buildinfo", ".note.go.buildid"}
# A return probe replaces the return address, which these would copy elsewhere or unwind through.
_MOVES_STACKS = NameSet("*swapcontext *jump_fcontext __morestack slp_switch caml_runstack stg_returnToSched")
_UNWINDS = NameSet("__cxa_throw _Unwind_RaiseException _Unwind_Resume")
# A function's rare part, where a return probe would overwrite one of its variables.
_JUMPED_TO = NameSet("*.cold *.cold.*")
# These keep their return address, or go by it.
_FRAGILE = NameSet("""*setjmp *longjmp* *context *vfork *clone clone3 dlopen dlmopen dl*sym
    _dl_* backtrace _start __libc_start_* *mcount* __fentry__ __restore_rt _Unwind_*""")


class Target(NamedTuple):
    path: str  # through a descriptor of ours
    offset: int
    size: int
    function: Uprobed


class Uprobes:
    """The constructor refuses what cannot be found, and attaches nothing."""

    def __init__(
        self, wanted: Sequence[str], inside: Sequence[tuple[str, str]], stack: contextlib.ExitStack
    ) -> None:
        self._stack = stack
        self.notices: list[str] = []
        roots = _roots(inside)
        found: dict[object, Target] = {}
        for text in wanted:
            name, _, pattern = text.rpartition(":")
            for key, target in self._targets(name, pattern, roots):
                found.setdefault(key, target)
        if len(found) > MAX_FUNCTIONS:
            raise UsageError(
                f"--uprobe names {len(found):,} functions, and takes {MAX_FUNCTIONS:,} at most. Narrow it."
            )
        self._numbered = dict(enumerate(found.values(), 1))
        self.functions = {number: target.function for number, target in self._numbered.items()}

    def _files(self, name: str, roots: dict[str, Root]) -> Iterator[tuple[str, int, Elf]]:
        """A short name stands for each version of that library."""
        seen = set()
        for root in roots.values():
            known = [] if "/" in name else root.installed()
            paths = [path for path in known if name in (short_name(path), os.path.basename(path))]
            for path in paths or [name]:
                if (descriptor := root.open(path)) is None:
                    continue
                self._stack.callback(os.close, descriptor)
                if (identity := os.fstat(descriptor)[1:3]) not in seen:
                    seen.add(identity)
                    with contextlib.suppress(ValueError):
                        if (elf := read_elf(descriptor)).machine == HERE.elf_number:
                            yield path, descriptor, elf
        if not seen:
            folder = os.path.dirname(name)
            every = (
                root.listing(folder) if folder else map(short_name, root.installed())
                for root in roots.values()
            )
            raise UsageError(
                f"--uprobe: there is no file {name} {' or '.join(roots)}. "
                + _suggestion(
                    name, {each for names in every for each in names} - {name}, "Give its whole path."
                )
            )

    def _targets(self, name: str, pattern: str, roots: dict[str, Root]) -> list[tuple[object, Target]]:
        files = list(self._files(name, roots))
        targets: list[tuple[object, Target]] = []
        if not files:
            raise UsageError(
                f"--uprobe: {name} is no 64-bit program or library for this machine. "
                "For a script, name its interpreter or a library that it calls."
            )
        for path, descriptor, elf in files:
            # Of several names for one function, the shortest is the known one.
            names = sorted((each for each in _callable(elf) if fnmatchcase(each, pattern)), key=len)
            danger = _danger_of_return_probes(path, elf)
            fragile = {at for each, offsets in elf.functions.items() if each in _FRAGILE for at in offsets}
            if names and danger:
                self.notices.append(
                    f"A return probe could crash {path}, because {danger}. So its calls are named "
                    "without their duration and result, and only where it keeps frame pointers."
                )
            for each in names:
                for at, size in elf.functions[each].items():
                    function = Uprobed(path, each, returns=not danger and at not in fragile)
                    target = Target(f"/proc/self/fd/{descriptor}", at, size, function)
                    targets.append(((os.fstat(descriptor)[1:3], at), target))
        if not targets:
            raise UsageError(
                f"--uprobe: {files[0][0]} has no function {pattern}. {_advice(pattern, files[0][2])}"
            )
        return targets

    def attach(self, templates: Templates, btf: Btf, links: Links) -> None:
        multi = btf.enum("bpf_attach_type").get("BPF_TRACE_UPROBE_MULTI", 0)
        if not multi and len(self._numbered) > MAX_SINGLE:
            raise UsageError(
                f"--uprobe names {len(self._numbered):,} functions. Before Linux 6.6 each is attached and "
                f"removed by itself, so it takes {MAX_SINGLE} at most. Narrow it."
            )
        # The returns come first, so that no call is begun that cannot be seen to end.
        for template, at_return in (("after_invocation", True), ("before_invocation", False)):
            files: dict[str, dict[int, int]] = {}
            for number, (path, offset, size, function) in self._numbered.items():
                if function.returns or not at_return:
                    cookie = number | function.returns << abi.COOKIE_RETURN | size << abi.COOKIE_EVIDENCE
                    files.setdefault(path, {})[offset] = cookie
            program = templates.load(template, bpf.Target(bpf.PROG_KPROBE, multi))
            try:
                for path, cookies in files.items():
                    if multi:
                        links.add(bpf.link_uprobe_multi(program, multi, path, cookies, at_return))
                    for offset, cookie in () if multi else cookies.items():
                        links.add(bpf.link_uprobe(program, path, offset, cookie, at_return))
            except OSError as error:
                raise CannotTrace(
                    f"The kernel refused a probe of --uprobe: {error.strerror}. It needs "
                    "CONFIG_UPROBE_EVENTS, and cannot probe a function that begins with certain "
                    "instructions. Name fewer functions."
                ) from None


def _roots(inside: Sequence[tuple[str, str]]) -> dict[str, Root]:
    """Those of the filter's containers and pods, or else the host's. By the words that say where that is."""
    roots: dict[str, Root] = {}
    for kind, text in (each for each in inside if each[0] != "netns"):
        mounts = {}
        for pid in containers.select(pids(), kind, text):
            with contextlib.suppress(OSError):
                mounts[os.stat(f"/proc/{pid}/ns/mnt").st_ino] = pid
        if not mounts:
            raise UsageError(
                f"--uprobe looks for its file in the {kind} {text!r}, which is not running. Start it first."
            )
        roots |= {f"in the {kind} {text!r} (pid {pid})": Root(f"/proc/{pid}/root") for pid in mounts.values()}
    own = {f"on {os.uname().nodename}": Root("/")}
    return roots or ({"on the host": Root(HOST_ROOT), **own} if is_host_elsewhere() else own)


def _callable(elf: Elf) -> list[str]:
    """Beside a function that the loader picks, one of the same name serves only old programs."""
    return [name for name in elf.functions if name not in elf.indirect and name not in _JUMPED_TO]


def _danger_of_return_probes(path: str, elf: Elf) -> str:
    if elf.sections & _GO_SECTIONS:
        return "Go moves its stacks"
    # The C library has such functions without being a user of them.
    used = elf.imported if short_name(path) == "libc" else {*elf.imported, *elf.functions}
    if any(name in _MOVES_STACKS for name in used):
        return "it switches stacks"
    if any(name in _UNWINDS for name in used):
        return "an exception could not get past one"
    version = kernel_version()
    if HERE is X86_64 and ((6, 11) <= version < (6, 12, 14) or (6, 13) <= version < (6, 13, 3)):
        return "this kernel's return probes make a system call that seccomp may forbid"
    return ""


def _advice(pattern: str, elf: Elf) -> str:
    if pattern in elf.indirect:
        return "Its code is chosen when a program starts, so it cannot be probed by that name. Name a caller."
    if pattern in elf.imported:
        return f"It calls one of that name in a library. Name that, as in libc:{pattern}."
    if not elf.functions:
        return "It is stripped of its symbols. Use a build that has them, or name a library that it calls."
    return _suggestion(pattern, _callable(elf), "`nm -D FILE` lists its functions.")


def _suggestion(wanted: str, names: Iterable[str], otherwise: str) -> str:
    names = sorted(names, key=len)
    containing = [name for name in names if wanted.strip("*").lower() in name.lower()]
    close = dict.fromkeys([*difflib.get_close_matches(wanted, names, 3, 0.7), *containing[:3]])
    return f"Did you mean {' or '.join(list(close)[:4])}?" if close else otherwise
