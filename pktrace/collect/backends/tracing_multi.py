"""The back end for kernels that attach trampolines in batches."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence

from pktrace import abi
from pktrace.collect.backends.base import (
    FREE_ROLES,
    Backend,
    fast_position,
    grouped,
    multi_link_obstacle,
)
from pktrace.collect.backends.kprobe_multi import KprobeMulti
from pktrace.collect.load.links import Links
from pktrace.collect.load.probes import Probe
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf
from pktrace.kernel.symbols import VMLINUX
from pktrace.subsystems.framework.declarations import ANCHORS
from pktrace.subsystems.framework.rules import needed_functions

# Each module takes a program and a link, which cost as much as a few hundred kprobes in one link.
MAX_MODULES = 8


class TracingMulti(Backend):
    name = "tracing-multi"
    description = "the kernel's own trampolines, attached in batches"
    shares_preemptible_programs = True

    def __init__(self, templates: Templates, btf: Btf, links: Links, skips: Skips) -> None:
        super().__init__(templates, btf, links, skips)
        self._side = None if KprobeMulti.obstacle(btf) else KprobeMulti(templates, btf, links, skips)
        self._needed = needed_functions()
        self._modules = {VMLINUX}  # those that have trampolines
        if self._side:
            self._side.skipped = self.skipped

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        attach_type = btf.enum("bpf_attach_type").get("BPF_TRACE_FENTRY_MULTI")
        if attach_type is None:
            return "it needs Linux 7.2"
        target = bpf.Target(bpf.PROG_TRACING, attach_type)
        return multi_link_obstacle(
            target, bpf.link_tracing_multi, "its programs", "direct calls for many functions"
        )

    def attach(self, probes: Sequence[Probe]) -> None:
        modules = self._choose_modules(probes)
        parts = grouped(
            probes, lambda probe: probe.function.fits_trampoline and probe.function.module in modules
        )
        refused, groups = parts.get(False, []), grouped(parts.get(True, []), self._kind)
        btf_ids = bpf.module_btf_ids() if modules - {VMLINUX} else {}
        for (module, _, returns), group in groups.items():
            try:
                owner = 0 if module == VMLINUX else bpf.open_btf(btf_ids[module])
            except (KeyError, OSError):
                refused += group
                continue
            try:
                refused += self._link(group, returns, owner)
            except bpf.Rejected:
                if module == VMLINUX:
                    raise
                refused += group  # the module is on its way out
            finally:
                if owner:
                    os.close(owner)
        if self._side:
            self._side.attach_few(refused)
        else:
            for probe in refused:
                self._skip(probe, "trampolines refuse it, and the kernel has no kprobe_multi")

    def attach_exits(self, template: str, cookies: Mapping[int, int]) -> None:
        attach_type = self._attach_types["BPF_TRACE_FEXIT_MULTI"]
        program = self._templates.load(template, bpf.Target(bpf.PROG_TRACING, attach_type))
        self.call_programs.append(program)
        self._links.add(bpf.link_tracing_multi(program, attach_type, list(cookies), list(cookies.values())))

    def _choose_modules(self, probes: Sequence[Probe]) -> set[str]:
        """Those that verdicts need most get trampolines, which are cheaper to call and are skipped less."""
        wanted = {probe.function.module for probe in probes}
        if self._side and not self.is_light and len(self._modules | wanted) > 1 + MAX_MODULES:
            return self._modules & wanted  # a full trace starts sooner, and a light one costs less
        weights: Counter[str] = Counter()
        for probe in probes:
            weights[probe.function.module] += 1 + 100 * (
                not probe.is_plain or probe.function.name in self._needed
            )
        for module, _ in weights.most_common():
            if len(self._modules) <= MAX_MODULES or not self._side:
                self._modules.add(module)
        return self._modules & wanted

    def _kind(self, probe: Probe) -> tuple[str, object, bool]:
        """A program serves one BTF, and a module has too few functions for several.

        An interrupted program is skipped at all its functions, so those that back each other up stay apart.
        """
        module, role = probe.function.module, probe.role
        kind: object = fast_position(probe)
        if self.is_light and kind is not None:
            kind = "plain"  # so few calls do not repay a program and a link for each position
        if module != VMLINUX:
            kind = None
        elif role in FREE_ROLES:
            kind = role
        elif role.startswith("GATE") or role in ("HEADERS", "RESCAN"):
            kind = "gates"
        elif probe.function.name in ANCHORS.exact and role != "COPY":  # any task may be preempted in a copy
            kind = "anchors", role == "PLAIN" and not probe.cookie >> abi.COOKIE_EVIDENCE
        return module, kind, probe.wants_return

    def _link(self, probes: Sequence[Probe], returns: bool, owner: int) -> list[Probe]:
        attach_type = self._attach_types["BPF_TRACE_FSESSION_MULTI" if returns else "BPF_TRACE_FENTRY_MULTI"]
        target = bpf.Target(bpf.PROG_TRACING, attach_type, owner_fd=owner)
        program = self._load_for(probes, target, PHASE=abi.PHASE_SESSION * returns)

        def link(part: Sequence[Probe]) -> None:
            ids, cookies = [probe.function.btf_id for probe in part], [probe.cookie for probe in part]
            self._links.add(bpf.link_tracing_multi(program, attach_type, ids, cookies))

        return [probe for probe, _ in self._bisect(probes, link)]

    def misses(self) -> int:
        return self._side.misses() if self._side else 0
