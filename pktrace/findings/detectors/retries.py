"""A process that tries a port until it opens, or goes on to the same name's other address family."""

from __future__ import annotations

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, verdicts
from pktrace.findings.detectors.drops import FAILED_CALL
from pktrace.findings.detectors.resets import REFUSED
from pktrace.findings.evidence import SECOND
from pktrace.findings.facts import Endpoint
from pktrace.findings.observation import Observation
from pktrace.findings.rules import NOT_YET, Undecided, harmless
from pktrace.flows.history import caller_of
from pktrace.subsystems.transport.sockets import NO_SOCKET

_WAITS_NS = 30 * SECOND
_FALLS_BACK_NS = SECOND

_WAITED = Sentence("{process} tried {subjects} until it was open, and then connected")
_FELL_BACK = Sentence("{process} could not connect to {subjects}, and used {other} at once")


@harmless(verdicts(NO_SOCKET) | REFUSED | FAILED_CALL, within_ns=_WAITS_NS)
def if_the_same_process_connected(failure: Observation, case: FlowCase) -> Remark | Undecided | None:
    """A port that was seen serving before has an outage."""
    addresses, caller = case.addresses, caller_of(case.client)
    name = case.client.sender.comm if case.client.sender else caller
    if addresses.proto != "tcp" or not addresses.dst or not caller:
        return None
    if not (case.outcome == "refused" or failure.calls) or case.history.was_open_before(
        addresses, failure.last_ns
    ):
        return None
    for address, span in case.history.connections_of(failure.host, caller, addresses.dport).items():
        if span.last_ns < failure.last_ns:
            continue
        if address == addresses.dst and span.first_ns <= failure.first_ns + _WAITS_NS:
            return _WAITED(process=name)
        if (":" in address) != (":" in addresses.dst) and span.first_ns <= failure.first_ns + _FALLS_BACK_NS:
            return _FELL_BACK(process=name, other=Endpoint(address))
    return NOT_YET
