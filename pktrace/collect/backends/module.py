"""The back end that uses kmod/."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.collect.backends.base import Backend, grouped
from pktrace.collect.load.links import Links
from pktrace.collect.load.probes import Probe
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf, trampoline
from pktrace.kernel.btf import Btf
from pktrace.kernel.machines import HERE, X86_64


class Module(Backend):
    name = "trampoline"
    description = "pktrace's own module, one trampoline for all functions"

    def __init__(self, templates: Templates, btf: Btf, links: Links, skips: Skips) -> None:
        super().__init__(templates, btf, links, skips)
        self._module = trampoline.Trampoline()
        self._module.set_hints(templates.object.map_fd(".bss"))
        self._programs: dict[str, int] = {}

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        if HERE is not X86_64:
            return "the module is only for x86-64"
        return "" if trampoline.available() else "the module is not loaded: see `pktrace kmod --help`"

    def _program(self, template: str) -> int:
        if template not in self._programs:
            # With every role, since it will also serve the modules that are loaded later.
            target = bpf.Target(bpf.PROG_RAW_TRACEPOINT)
            self._programs[template] = self._templates.load(template, target, ROLES=0xFFFFFFFF)
        return self._programs[template]

    def attach(self, probes: Sequence[Probe]) -> None:
        for is_plain, group in grouped(
            probes, lambda probe: probe.is_plain and not probe.needs_every_call
        ).items():
            owners = {symbol.address: probe for probe in group for symbol in probe.function.symbols}
            targets = [
                trampoline.Target(
                    address, p.function.slots, p.position, p.cookie, p.needs_every_call, p.wants_return
                )
                for address, p in owners.items()
            ]
            entry = self._program("module_fast" if is_plain else "module_entry")
            leave = self._program("module_return") if any(target.exit for target in targets) else None
            for address, why in self._module.attach(entry, leave, targets).items():
                self._skip(owners[address], why)
            self.without_returns.update(
                owners[at].function.name for at in self._module.entry_only & owners.keys()
            )

    def misses(self) -> int:
        return self._module.misses()

    def close(self) -> None:
        self._module.close()
        super().close()
