"""ICMP errors from outside. Where a traced kernel sent one, the drop says more."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Kind, Severity, Symptom
from pktrace.findings.detectors.drops import AFTERMATH, LOSS
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.stalls import STALLED
from pktrace.findings.evidence import SECOND, until_the_next_retry, while_it_lasted, within
from pktrace.findings.facts import Endpoint, Role, Subject
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.state import Protocol
from pktrace.wire import TOO_BIG

ICMP_ERROR = Symptom(
    "icmp-error",
    "{traffic} was answered with ICMP {error} by {router}",
    "{router} could not or would not deliver it. Look there.",
    outcome="failed",
)


@detects(Protocol.TCP, Protocol.UDP, Protocol.DNS, Protocol.PING)
def about_the_flow(case: FlowCase) -> Iterator[Observation]:
    for sender, receiver in case.directions:
        error = sender.error
        if (
            not error or error.is_answer or not (message := error.headers.message) or message in TOO_BIG
        ):  # the sender adapts to those
            continue
        facts = {"error": message.value, "router": Endpoint(error.headers.flow.src)}
        found = case.observe(ICMP_ERROR, error, error.verdict.netns, **facts)
        found.is_over = receiver.passed_ns > error.time_ns
        severity = Severity.RECOVERED if found.is_over else Severity.FAILURE
        found.kind = Kind(ICMP_ERROR, "icmp-error", message.value, severity)
        role = Role.TO if sender is case.client else Role.REPLY
        found.subjects = {Subject(case.service, case.addresses.proto, role): None}
        yield found
        return


LOSS.explains(ICMP_ERROR, within(SECOND))
ICMP_ERROR.explains(STALLED, while_it_lasted, "Then the connection stalled.")
ICMP_ERROR.explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)
