"""The drops that `pktrace fault` makes, as its own trace and as another sees them."""

from __future__ import annotations

import os

from pktrace.kernel import bpf
from pktrace.model import INJECTED
from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import Cause, Diagnosis, question
from pktrace.subsystems.rules import explains
from pktrace.subsystems.sockets import FILTERED

HOOK = "security_sock_rcv_skb"  # kernels let a program replace the result of security_* functions
_PROGRAM_PREFIX = "pktrace_f"

ON_PURPOSE = Cause(INJECTED, "on purpose: injected by pktrace fault")
PERHAPS_ON_PURPOSE = FILTERED.variant(
    "perhaps-injected",
    "pktrace fault is running on this host, and its own trace shows whether it dropped this packet. "
    "If not, a socket filter, a cgroup program or a security module refused it.",
    headline="at its socket, perhaps by pktrace fault",
)


def own_program_name() -> str:
    """A program's name has at most 15 characters."""
    return f"{_PROGRAM_PREFIX}{os.getpid() % 1_000_000}"


@question(bool)
def another_fault_runs() -> bool:
    names = {info.name for _, info in bpf.loaded_programs()} - {own_program_name()}
    return any(name.startswith(_PROGRAM_PREFIX) for name in names)


@explains(rank=-9)
def by_pktrace_fault(case: Case) -> Diagnosis | None:
    return ON_PURPOSE(inferred=False) if case.trail.is_injected else None


@explains(reasons="SOCKET_FILTER SECURITY_HOOK", rank=9)
def beside_pktrace_fault(case: Case) -> Diagnosis | None:
    return PERHAPS_ON_PURPOSE() if case.ask(another_fault_runs) else None
