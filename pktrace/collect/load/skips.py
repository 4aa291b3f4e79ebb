"""Shows the programs the kernel's own flags that say when it skips them. bpf/skips.h reads those."""

from __future__ import annotations

from pktrace import abi
from pktrace.collect.discover.layout import Layout
from pktrace.collect.load.memory import Shared
from pktrace.collect.load.templates import Templates
from pktrace.kernel import bpf

_KPROBE_FLAGS = ("bpf_prog_active", "current_kprobe")  # per-CPU variables, shared by all kprobes


class Skips:
    """Programs that record hops are loaded through it. `watched` has those whose skips packets notice."""

    def __init__(self, templates: Templates, shared: Shared, layout: Layout) -> None:
        self._templates, self._shared, self._layout = templates, shared, layout
        self.watched: set[int] = set()
        self.kprobes_are_unwatched = False
        self._counts = [0, 0]  # of the flags on the way, and of those for the end
        self._miss_counters = 0
        self._kprobe_flags: int | None = None

    def load(self, template: str, target: bpf.Target, *, ends: int = False, **settings: int) -> int:
        """`ends` is for a program that only ends packets. That of the drops must be the first."""
        if target.program_type == bpf.PROG_KPROBE:
            return self._load_kprobe(template, target, settings)
        if not self._has_room(ends, 1):
            return self._templates.load(template, target, **settings)
        program = self._templates.load(template, target, OWN_FLAG=self._next(ends), OWN_FLAGS=1, **settings)
        if flag := self._layout.busy_flag(program):
            self._add(ends, flag)
            self.watched.add(program)
            if self._templates.settings["SWITCHES"] and (counter := self._layout.miss_counter(program)):
                self._shared.set_item("miss_counters", self._miss_counters, counter.to_bytes(8, "little"))
                self._miss_counters += 1
        return program

    def _load_kprobe(self, template: str, target: bpf.Target, settings: dict[str, int]) -> int:
        if self._kprobe_flags is None and not self.kprobes_are_unwatched:
            flags = [*map(self._layout.per_cpu, _KPROBE_FLAGS)]
            self.kprobes_are_unwatched = not (all(flags) and self._has_room(False, len(flags)))
            if not self.kprobes_are_unwatched:
                self._kprobe_flags = self._next(False)
                for flag in flags:
                    self._add(False, flag)
        if self._kprobe_flags is None:
            return self._templates.load(template, target, **settings)
        program = self._templates.load(
            template, target, OWN_FLAG=self._kprobe_flags, OWN_FLAGS=len(_KPROBE_FLAGS), **settings
        )
        self.watched.add(program)
        return program

    def _has_room(self, ends: int, count: int) -> bool:
        return self._counts[ends] + count <= abi.MAX_BUSY_FLAGS

    def _next(self, ends: int) -> int:
        return self._counts[ends] + abi.MAX_BUSY_FLAGS * ends

    def _add(self, ends: int, flag: int) -> None:
        self._shared.set_item("busy_flags", self._next(ends), flag.to_bytes(8, "little"))
        self._counts[ends] += 1
