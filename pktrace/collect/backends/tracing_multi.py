"""The back end for kernels that attach trampolines in batches."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from pktrace import abi
from pktrace.collect.backends.base import (
    Backend,
    fast_position,
    general_template,
    grouped,
    multi_link_obstacle,
)
from pktrace.collect.backends.kprobe_multi import KprobeMulti
from pktrace.collect.links import Links
from pktrace.collect.probes import Probe, role_mask
from pktrace.collect.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf
from pktrace.kernel.symbols import VMLINUX

FREES = -1  # in place of a position: the group of the functions that free


class TracingMulti(Backend):
    name = "tracing-multi"
    description = "the kernel's own trampolines, attached in batches"

    def __init__(self, templates: Templates, btf: Btf, links: Links) -> None:
        super().__init__(templates, btf, links)
        self._side = None if KprobeMulti.obstacle(btf) else KprobeMulti(templates, btf, links)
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
        refused = [probe for probe in probes if not probe.function.fits_trampoline]
        groups = grouped((probe for probe in probes if probe.function.fits_trampoline), self._kind)
        btf_ids = bpf.module_btf_ids() if any(module != VMLINUX for module, _, _ in groups) else {}
        for (module, position, returns), group in groups.items():
            try:
                owner = 0 if module == VMLINUX else bpf.open_btf(btf_ids[module])
            except (KeyError, OSError):
                refused += group
                continue
            try:
                refused += self._link(group, position, returns, owner)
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
        self._links.add(bpf.link_tracing_multi(program, attach_type, list(cookies), list(cookies.values())))

    def _kind(self, probe: Probe) -> tuple[str, int | None, bool]:
        """A program serves one BTF, and a module has too few functions for one program per position."""
        module = probe.function.module
        if probe.role == "FREE" and not self._templates.settings["DETAILS"]:
            return module, FREES, False
        return module, fast_position(probe) if module == VMLINUX else None, probe.wants_return

    def _link(self, probes: Sequence[Probe], position: int | None, returns: bool, owner: int) -> list[Probe]:
        attach_type = self._attach_types["BPF_TRACE_FSESSION_MULTI" if returns else "BPF_TRACE_FENTRY_MULTI"]
        target = bpf.Target(bpf.PROG_TRACING, attach_type, owner_fd=owner)
        if position is None:
            template = general_template("tracing", probes)
            if template == "tracing_any" and self._fits_small_program(probes):
                template = "tracing_small"
            program = self._templates.load(
                template, target, ROLES=role_mask(probes), PHASE=abi.PHASE_SESSION * returns
            )
        else:
            program = self._templates.load(
                "tracing_free" if position == FREES else "tracing_fast", target, POSITION=position
            )

        def link(part: Sequence[Probe]) -> None:
            ids, cookies = [probe.function.btf_id for probe in part], [probe.cookie for probe in part]
            self._links.add(bpf.link_tracing_multi(program, attach_type, ids, cookies))

        return [probe for probe, _ in self._bisect(probes, link)]

    def _fits_small_program(self, probes: Sequence[Probe]) -> bool:
        settings = self._templates.settings
        return (
            not (settings["EXHAUSTIVE"] or settings["DETAILS"]) and not role_mask(probes) & ~abi.SMALL_ROLES
        )

    def misses(self) -> int:
        return self._side.misses() if self._side else 0
