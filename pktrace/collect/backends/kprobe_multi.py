"""The back end for kernels with fprobe."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace import abi
from pktrace.collect.backends.base import (
    Backend,
    fast_position,
    general_template,
    grouped,
    multi_link_obstacle,
)
from pktrace.collect.load.links import Links
from pktrace.collect.load.probes import Probe, role_mask
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf

PRECHECKED_POSITIONS = 5


class KprobeMulti(Backend):
    name = "kprobe-multi"
    description = "one kprobe link for many functions"

    def __init__(self, templates: Templates, btf: Btf, links: Links, skips: Skips) -> None:
        super().__init__(templates, btf, links, skips)
        self._multi_links: list[int] = []

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        attach_type = btf.enum("bpf_attach_type").get("BPF_TRACE_KPROBE_MULTI")
        if attach_type is None:
            return "it needs Linux 5.18"
        target = bpf.Target(bpf.PROG_KPROBE, attach_type)
        return multi_link_obstacle(target, bpf.link_kprobe_multi, "kprobe programs", "CONFIG_FPROBE")

    def attach(self, probes: Sequence[Probe]) -> None:
        self._attach_groups(grouped(self._put_on_fentry(probes), self._kind))

    def attach_few(self, probes: Sequence[Probe]) -> None:
        """With as few programs and links as can be."""
        self._attach_groups(grouped(probes, lambda probe: (None, False, probe.wants_return)))

    def _attach_groups(self, groups: dict[tuple[int | None, bool, bool], list[Probe]]) -> None:
        multi = self._attach_types["BPF_TRACE_KPROBE_MULTI"]
        session = self._attach_types.get("BPF_TRACE_KPROBE_SESSION")
        for (position, precheck, returns), group in groups.items():
            settings = {"ROLES": role_mask(group), "PRECHECK": precheck}
            if position is not None:
                self._link(group, f"kprobe_fast_{position}", multi)
            elif not returns:
                self._link(
                    group, "kprobe_any" if precheck else general_template("kprobe", group), multi, **settings
                )
            elif session:
                self._link(group, "kprobe_any", session, PHASE=abi.PHASE_SESSION, **settings)
            else:
                self._link(group, "kprobe_any", multi, PHASE=abi.PHASE_AFTER, **settings)
                self._link(group, "kprobe_any", multi, PHASE=abi.PHASE_BEFORE, **settings)

    def _kind(self, probe: Probe) -> tuple[int | None, bool, bool]:
        arguments = [at for at in (probe.position, probe.other) if at is not None]
        precheck = bool(arguments) and max(arguments) < PRECHECKED_POSITIONS and not probe.function.indirect
        precheck = (
            precheck and not probe.role.startswith("GATE") and not self._templates.settings["EXHAUSTIVE"]
        )
        position = fast_position(probe)
        return position, precheck and position is None, probe.wants_return

    def _link(self, probes: Sequence[Probe], template: str, attach_type: int, **settings: int) -> None:
        if template == "kprobe_any":
            template = self._smallest("kprobe", settings["ROLES"])
        program = self._skips.load(template, bpf.Target(bpf.PROG_KPROBE, attach_type), **settings)

        def link(part: Sequence[Probe]) -> None:
            cookies = {symbol.address: probe.cookie for probe in part for symbol in probe.function.symbols}
            at_return = settings.get("PHASE") == abi.PHASE_AFTER
            descriptor = bpf.link_kprobe_multi(
                program, attach_type, list(cookies), list(cookies.values()), at_return
            )
            self._multi_links.append(self._links.add(descriptor))

        # The kernel searches a link's addresses for the cookie, so the gates get a short list of their own.
        for part in grouped(probes, lambda probe: probe.role.startswith("GATE")).values():
            for probe, error in self._bisect(part, link):
                self._skip(probe, f"the kernel refused a kprobe on it ({error.strerror})")

    def misses(self) -> int:
        return sum(map(bpf.kprobe_multi_misses, self._multi_links))
