"""What the back ends share."""

from __future__ import annotations

import errno
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Callable, TypeVar

from pktrace.collect.links import Links
from pktrace.collect.probes import Probe, role_mask
from pktrace.collect.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf
from pktrace.kernel.host import RETURN_ZERO
from pktrace.subsystems.skb import SILENT_FREES

Key = TypeVar("Key", bound=Hashable)
Progress = Callable[[str], None]
FAST_POSITIONS = 3  # each takes a program and a link of its own, and few functions have their skb later


def grouped(probes: Iterable[Probe], key: Callable[[Probe], Key]) -> dict[Key, list[Probe]]:
    groups: dict[Key, list[Probe]] = {}
    for probe in probes:
        groups.setdefault(key(probe), []).append(probe)
    return groups


def fast_position(probe: Probe) -> int | None:
    simple = probe.is_plain and not probe.needs_every_call
    return probe.position if simple and (probe.position or 0) < FAST_POSITIONS else None


def general_template(entry: str, probes: Sequence[Probe]) -> str:
    """The small one loads several times faster."""
    return f"{entry}_plain" if all(probe.is_plain for probe in probes) else f"{entry}_any"


def multi_link_obstacle(
    target: bpf.Target, link: Callable[[int, int, list[int], list[int]], int], programs: str, option: str
) -> str:
    """Tries an empty link, which is merely invalid where such links exist at all."""
    try:
        program = bpf.load_program("pktrace_check", RETURN_ZERO, target)
    except OSError as error:
        return f"the kernel refuses {programs} ({error.strerror})"
    try:
        link(program, target.attach_type, [], [])
    except OSError as error:
        if error.errno != errno.EINVAL:
            return f"the kernel was built without {option}"
    finally:
        os.close(program)
    return ""


class Backend:
    name = ""
    description = ""

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        self._templates, self._btf, self._links = templates, btf, links
        self._attach_types = btf.enum("bpf_attach_type")
        self.progress: Progress = lambda _text: None
        self.interrupted: Callable[[], bool] = lambda: False
        self.skipped: dict[tuple[str, str], str] = {}  # by module and name
        self.without_returns: set[str] = set()  # attached, but another tool's trampoline holds them

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        """Why this host cannot use it; empty if it can."""
        raise NotImplementedError

    def attach(self, probes: Sequence[Probe]) -> None:
        raise NotImplementedError

    def attach_exits(self, template: str, cookies: Mapping[int, int]) -> None:
        """For a program that needs the arguments at the return. `cookies` are by the BTF ids of vmlinux."""
        for btf_id, cookie in cookies.items():
            target = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_FEXIT, btf_id)
            program = self._templates.load(
                template, target, COOKIE=cookie & 0xFFFFFFFF, EVIDENCE=cookie >> 32
            )
            self._links.add(bpf.link_trampoline(program, bpf.TRACE_FEXIT))

    def misses(self) -> int:
        return 0

    def close(self) -> None:
        self._links.close()

    def _skip(self, probe: Probe, why: str) -> None:
        self.skipped[probe.function.module, probe.function.name] = why

    def _bisect(
        self, probes: Sequence[Probe], link: Callable[[Sequence[Probe]], None]
    ) -> list[tuple[Probe, OSError]]:
        """One bad entry fails a whole link, unnamed. Returns those that fail alone."""
        try:
            link(probes)
        except OSError as error:
            if len(probes) == 1 or error.errno in (errno.EPERM, errno.ENOMEM, errno.EMFILE):
                return [(probe, error) for probe in probes]
            middle = len(probes) // 2
            return self._bisect(probes[:middle], link) + self._bisect(probes[middle:], link)
        return []

    def _without_silent_frees(self, probes: Sequence[Probe]) -> list[Probe]:
        """Puts those on fentry: one kprobe program that is interrupted hides all others on its CPU."""
        rest = []
        for probe in probes:
            function = probe.function
            if function.name not in SILENT_FREES.exact or not function.fits_trampoline:
                rest.append(probe)
                continue
            target = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_FENTRY, function.btf_id)
            try:
                if self._templates.settings["DETAILS"]:
                    program = self._templates.load(
                        "tracing_any", target, COOKIE=probe.cookie, ROLES=role_mask([probe])
                    )
                else:
                    program = self._templates.load("tracing_free", target, COOKIE=probe.cookie)
                self._links.add(bpf.link_trampoline(program, bpf.TRACE_FENTRY))
            except OSError:
                rest.append(probe)
        return rest
