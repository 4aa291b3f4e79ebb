"""What the back ends share."""

from __future__ import annotations

import errno
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Callable, TypeVar

from pktrace import abi
from pktrace.collect.load.links import Links
from pktrace.collect.load.probes import Probe, role_mask
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf
from pktrace.kernel.host import RETURN_ZERO
from pktrace.kernel.symbols import VMLINUX
from pktrace.subsystems.core.skb import SILENT_FREES
from pktrace.subsystems.framework.declarations import ANCHORS, BUSY

Key = TypeVar("Key", bound=Hashable)
Progress = Callable[[str], None]
FREE_ROLES = ("FREE", "FREED")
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
    shares_preemptible_programs = False  # a task that is preempted in one blinds many functions

    def __init__(self, templates: Templates, btf: Btf, links: Links, skips: Skips) -> None:
        self._templates, self._btf, self._links, self._skips = templates, btf, links, skips
        self.call_programs: list[int] = []  # those that look at connects and sends
        self._attach_types = btf.enum("bpf_attach_type")
        self.progress: Progress = lambda _text: None
        self.is_light = False
        self.interrupted: Callable[[], bool] = lambda: False
        self.skipped: dict[tuple[str, str], str] = {}  # by module and name
        self.without_returns: set[str] = set()  # attached, but another tracer holds them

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
            self.call_programs.append(program)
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

    def _smallest(self, entry: str, roles: int) -> str:
        """Of the templates that act on roles."""
        options = self._templates.settings
        sizes = {"small": abi.SMALL_ROLES, **({"middle": abi.MIDDLE_ROLES} if entry == "tracing" else {})}
        fitting = (size for size, built in sizes.items() if not roles & ~built)
        return f"{entry}_{'any' if options['EXHAUSTIVE'] or options['DETAILS'] else next(fitting, 'any')}"

    def _load_for(self, probes: Sequence[Probe], target: bpf.Target, **settings: int) -> int:
        """The smallest tracing program that serves them all."""
        options, roles = self._templates.settings, role_mask(probes)
        template, ends = (
            general_template("tracing", probes),
            all(probe.role in FREE_ROLES for probe in probes),
        )
        positions = set(map(fast_position, probes))
        if len(positions) == 1 and (position := positions.pop()) is not None:
            template, settings = "tracing_fast", {**settings, "POSITION": position}
        elif ends and not options["DETAILS"]:
            template = "tracing_free"
        elif template == "tracing_any":
            template = self._smallest("tracing", roles)
        return self._skips.load(template, target, ends=ends, ROLES=roles, **settings)

    def _put_on_fentry(self, probes: Sequence[Probe]) -> list[Probe]:
        """Returns the rest. An interrupted kprobe hides all others on its CPU, a trampoline only itself."""
        rest = []
        for probe in probes:
            function = probe.function
            is_wanted = function.name in SILENT_FREES.exact or function.name in ANCHORS.exact
            # A program with a role is slow to load, which only a light trace has the time for.
            is_wanted |= function.name in BUSY.exact and (
                self.is_light or probe.is_plain or probe.role in FREE_ROLES
            )
            if (
                not is_wanted
                or not function.fits_trampoline
                or function.module != VMLINUX
                or probe.wants_return
            ):
                rest.append(probe)
                continue
            target = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_FENTRY, function.btf_id)
            try:
                program = self._load_for(
                    [probe], target, COOKIE=probe.cookie & 0xFFFFFFFF, EVIDENCE=probe.cookie >> 32
                )
                self._links.add(bpf.link_trampoline(program, bpf.TRACE_FENTRY))
            except OSError:
                rest.append(probe)
        return rest
