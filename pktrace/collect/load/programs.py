"""Probes on the host's tc and XDP programs, as they come and go."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from pktrace.collect.load.links import Links
from pktrace.collect.load.probes import Numbering
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf
from pktrace.kernel.btf import Btf, BtfError
from pktrace.stream.records import Traced

DEFAULT_LIMIT = 32  # each takes its own trampoline, and the kernel makes those slowly
_KINDS = {bpf.PROG_SCHED_CLS: "tc", bpf.PROG_SCHED_ACT: "tc", bpf.PROG_XDP: "xdp"}
_PROBES = {
    "tc": (("after_tc_program", bpf.TRACE_FEXIT),),
    "xdp": (("after_xdp_program", bpf.TRACE_FEXIT), ("before_xdp_program", bpf.TRACE_FENTRY)),
}


class Programs:
    def __init__(
        self,
        templates: Templates,
        links: Links,
        numbering: Numbering,
        unlimited: bool,
        notify: Callable[[str], None],
    ) -> None:
        self._templates, self._links, self._numbering, self._notify = templates, links, numbering, notify
        self._unlimited = unlimited
        if unlimited:
            links.allow_many()
        self._last_id = 0
        self._probed: list[str] = []

    def attach_new(self) -> list[str]:
        """Returns their names."""
        known = len(self._probed)
        left_out: dict[str, list[str]] = {}
        for program, info in bpf.loaded_programs(self._last_id):
            self._last_id = info.id
            if info.type in _KINDS and (why := self._attach(program, info)):
                left_out.setdefault(why, []).append(f"{info.name or 'id'} ({info.id})")
        for why, names in left_out.items():
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            self._notify(f"Some tc or XDP programs are not shown: {listed}. {why}")
        return self._probed[known:]

    def _attach(self, program: int, info: bpf.ProgramInfo) -> str:
        if not info.btf_id:
            return "They were loaded without BTF: compile them with -g."
        if len(self._probed) >= DEFAULT_LIMIT and not self._unlimited:
            return f"Only {DEFAULT_LIMIT} are probed unless you give --filter-trace-tc or --filter-trace-xdp."
        kind = _KINDS[info.type]
        name = f"{kind}:{_full_name(info)}"
        cookie = self._numbering.cookie("PLAIN", Traced(name, "s32", info.id))
        try:
            for template, attach_type in _PROBES[kind]:
                target = bpf.Target(bpf.PROG_TRACING, attach_type, info.function_id, program)
                self._links.add(
                    bpf.link_trampoline(self._templates.load(template, target, COOKIE=cookie), attach_type)
                )
        except OSError as error:
            return f"The kernel refused a probe on them ({error.strerror})."
        self._probed.append(name)
        return ""


def _full_name(info: bpf.ProgramInfo) -> str:
    """The kernel keeps only 15 characters of a name, and BTF all."""
    with contextlib.suppress(OSError, BtfError, IndexError):
        descriptor = bpf.open_btf(info.btf_id)
        try:
            return Btf(bpf.btf_data(descriptor))[info.function_id].name
        finally:
            os.close(descriptor)
    return info.name
