"""The ways of attaching one body to many functions, and the choice between them."""

from __future__ import annotations

from typing import Callable

from pktrace.collect.backends.base import Backend
from pktrace.collect.backends.kprobe import Kprobe
from pktrace.collect.backends.kprobe_multi import KprobeMulti
from pktrace.collect.backends.module import Module
from pktrace.collect.backends.tracing_multi import TracingMulti
from pktrace.collect.load.links import Links
from pktrace.collect.load.skips import Skips
from pktrace.collect.load.templates import Templates
from pktrace.collect.request import BACKENDS
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import trampoline
from pktrace.kernel.btf import Btf
from pktrace.kernel.host import read_text

# In the order of preference. The module is only ever there because somebody loaded it for this.
ALL: tuple[type[Backend], ...] = (Module, TracingMulti, KprobeMulti, Kprobe)


def choose(
    name: str, templates: Templates, btf: Btf, links: Links, skips: Skips, notify: Callable[[str], None]
) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise UsageError(f"There is no back end {name!r}. Choose auto, {', '.join(BACKENDS)}.")
    if read_text(trampoline.FTRACE_ENABLED).strip() == "0":
        raise CannotTrace(
            "ftrace is switched off, so no probe would run. Run `sysctl kernel.ftrace_enabled=1`."
        )
    obstacles = []
    for backend in (backend for backend in ALL if name in ("auto", backend.name)):
        if obstacle := backend.obstacle(btf):
            obstacles.append(f"{backend.name}: {obstacle}")
            continue
        try:
            return backend(templates, btf, links, skips)
        except CannotTrace as error:
            if name != "auto":
                raise
            notify(f"{error} Another back end is used.")
    raise CannotTrace(f"No back end can be used here ({'; '.join(obstacles)}). See `pktrace doctor`.")
