"""The back end of last resort."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace import abi
from pktrace.collect.backends.base import Backend, fast_position
from pktrace.collect.load.probes import Probe, role_mask
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf
from pktrace.subsystems.framework.declarations import URGENT


class Kprobe(Backend):
    name = "kprobe"
    description = "one kprobe for each function: slow to start and to remove"

    @classmethod
    def obstacle(cls, btf: Btf) -> str:
        try:
            bpf.event_type("kprobe")
        except OSError:
            return "the kernel was built without CONFIG_KPROBE_EVENTS"
        return ""

    def attach(self, probes: Sequence[Probe]) -> None:
        self._links.allow_many()
        event_type, mask = bpf.event_type("kprobe"), role_mask(probes)
        programs: dict[tuple[str, int], int] = {}
        ordered = sorted(self._put_on_fentry(probes), key=self._urgency)
        for done, probe in enumerate(ordered):
            if self.interrupted():
                self._skip(probe, "attaching was interrupted")
                continue
            if done % 25 == 0:
                self.progress(f"attaching kprobes: {done:,} of {len(ordered):,}")
            position = fast_position(probe)
            template = "kprobe_any" if position is None else f"kprobe_fast_{position}"
            for phase in (abi.PHASE_AFTER, abi.PHASE_BEFORE) if probe.wants_return else (abi.PHASE_ENTRY,):
                if (template, phase) not in programs:
                    target = bpf.Target(bpf.PROG_KPROBE)
                    programs[template, phase] = self._skips.load(template, target, ROLES=mask, PHASE=phase)
                try:
                    for symbol in probe.function.symbols:
                        program = programs[template, phase]
                        self._links.add(
                            bpf.link_kprobe(
                                program, event_type, symbol.address, probe.cookie, phase == abi.PHASE_AFTER
                            )
                        )
                except OSError as error:
                    self._skip(probe, f"the kernel refused a kprobe on it ({error.strerror})")

    @staticmethod
    def _urgency(probe: Probe) -> tuple[bool, bool]:
        return probe.is_plain, probe.function.name not in URGENT

    def close(self) -> None:
        self._links.close_in_background()
