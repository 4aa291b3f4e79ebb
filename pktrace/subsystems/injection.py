"""The drops that `pktrace fault` makes."""

from __future__ import annotations

from pktrace.model import INJECTED
from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import Cause, Diagnosis
from pktrace.subsystems.rules import explains

HOOK = "security_sock_rcv_skb"  # kernels let a program replace the result of security_* functions

ON_PURPOSE = Cause(INJECTED, "on purpose: injected by pktrace fault")


@explains(rank=-9)
def by_pktrace_fault(case: Case) -> Diagnosis | None:
    return ON_PURPOSE(inferred=False) if case.trail.is_injected else None
