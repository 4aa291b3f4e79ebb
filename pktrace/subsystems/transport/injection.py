"""The drops that `pktrace fault` makes, as its own trace and as another sees them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pktrace.kernel import bpf
from pktrace.model import INJECTED, Packet
from pktrace.subsystems.core.routine import was_resent_in_vain
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import Cause, Diagnosis, question
from pktrace.subsystems.framework.rules import Memory, explains, reviews
from pktrace.subsystems.transport.sockets import FILTERED
from pktrace.subsystems.transport.tcp import is_aftermath

HOOK = "security_sock_rcv_skb"  # kernels let a program replace the result of security_* functions
_PROGRAM_PREFIX = "pktrace_f"

AFTER_INJECTED = "after-injected"  # the subcause of duplicates that are no finding, however many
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


def _connections(packet: Packet) -> list[object]:
    """As each end sees it, since NAT may lie between them."""
    flows = [each.flow for each in (packet.headers, packet.last_headers) if each]
    return [(INJECTED, frozenset([(flow.src, flow.sport), (flow.dst, flow.dport)])) for flow in flows]


@reviews
def as_tcp_recovers_from_it(packets: Sequence[Packet], memory: Memory) -> None:
    """After a lost ACK, say, the other end gets the same data twice."""
    for packet in packets:
        verdict = packet.verdict
        if verdict.cause == INJECTED:
            for key in _connections(packet):
                memory.keep(key, True)
        elif (
            verdict.kind == "dropped"
            and is_aftermath(verdict)
            and any(map(memory.recall, _connections(packet)))
        ):
            subcause = AFTER_INJECTED if was_resent_in_vain(packet) else verdict.subcause
            packet.verdict = verdict._replace(routine=True, subcause=subcause)
