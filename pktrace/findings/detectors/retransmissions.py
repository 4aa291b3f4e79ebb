"""What is sent again, and the duplicates that come of it."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH, LOSS
from pktrace.findings.evidence import until_the_next_retry
from pktrace.findings.observation import Observation
from pktrace.findings.rules import NOT_YET, Undecided, detects, harmless
from pktrace.flows.state import Protocol
from pktrace.subsystems.transport import tcp

_FREQUENT, _FREQUENT_SHARE = 3, 0.02  # so many duplicates, and such a share of the packets, cost time

# It is only counted into what explains it, and never stands by itself.
RETRANSMISSIONS = Symptom("", "", severity=Severity.SECONDARY)
_FEW_DUPLICATES = Sentence("A few segments of the connection to {subjects} arrived twice")
_MTU_DISCOVERY = Sentence("Path MTU discovery lowered the packets to {subjects} to {mtu} bytes")


@detects(Protocol.TCP)
def in_bursts(case: FlowCase) -> Iterator[Observation]:
    for sender, _ in case.directions if case.flow.retransmissions else ():
        for first, last_ns, segments in sender.tcp.bursts if sender.tcp else ():
            found = case.observe(RETRANSMISSIONS, first, None, last_ns)
            found.packets, found.key = segments, (found.key, first.id)
            yield found


@detects(Protocol.DNS)
def of_a_query(case: FlowCase) -> Iterator[Observation]:
    if case.flow.retransmissions and (first := case.client.first):
        found = case.observe(RETRANSMISSIONS, first, None, case.client.last_ns)
        found.packets = case.flow.retransmissions
        yield found


LOSS.explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)


@harmless(verdicts(tcp.DUPLICATE))
def if_duplicates_are_few(duplicates: Observation, case: FlowCase) -> Remark | None:
    packets = case.client.packets + case.server.packets
    is_few = duplicates.packets < max(_FREQUENT, _FREQUENT_SHARE * packets)
    return _FEW_DUPLICATES() if is_few and AFTERMATH.picks(duplicates.kind) else None


@harmless(verdicts("too-big"), within_ns=3_000_000_000)
def if_the_sender_adapted(drop: Observation, case: FlowCase) -> Remark | Undecided | None:
    """The sender was told, and the other end has since acknowledged what was too large."""
    sender = drop.sender
    if not sender or not sender.tcp or not drop.verdict:
        return None
    if not drop.is_over or not sender.error or sender.error.is_lost:
        return NOT_YET
    return _MTU_DISCOVERY(mtu=drop.verdict.mtu or sender.error.headers.mtu)
