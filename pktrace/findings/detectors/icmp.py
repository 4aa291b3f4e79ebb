"""ICMP errors from outside. Where a traced kernel sent one, the drop says more."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Kind, Severity, Symptom
from pktrace.findings.detectors.drops import (
    AFTERMATH,
    FOR_A_HANDSHAKE,
    LOSS,
    WAITED_FOR_A_HANDSHAKE,
    was_its_handshake,
)
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.silence import UNANSWERED, tunnel_of
from pktrace.findings.detectors.stalls import STALLED
from pktrace.findings.evidence import SECOND, until_the_next_retry, while_it_lasted, within
from pktrace.findings.facts import Endpoint, Role, Subject
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.state import Protocol
from pktrace.model import Flow
from pktrace.wire import TOO_BIG, Message

ICMP_ERROR = Symptom(
    "icmp-error",
    "{traffic} got an ICMP error: {router} {deed}",
    "{meaning}",
    outcome="failed",
    apart_by="meaning",
)
_PROHIBITED = "refused it as administratively prohibited", "A firewall or a route there is set to reject it."
_OR_A_FIREWALL = "A firewall there that rejects it can say the same."
_MEANINGS = {
    Message.NETWORK_UNREACHABLE: ("said that it has no route to that network", _OR_A_FIREWALL),
    Message.HOST_UNREACHABLE: (
        "said that the host is unreachable",
        f"Its next hop did not answer, or its route says so. {_OR_A_FIREWALL}",
    ),
    Message.PROTOCOL_UNREACHABLE: ("said that nothing there takes that protocol", _OR_A_FIREWALL),
    Message.PORT_UNREACHABLE: (
        "said that the port is unreachable",
        f"Nothing is bound to it. {_OR_A_FIREWALL}",
    ),
    Message.NETWORK_PROHIBITED: _PROHIBITED,
    Message.HOST_PROHIBITED: _PROHIBITED,
    Message.PROHIBITED: _PROHIBITED,
    Message.TIME_EXCEEDED: (
        "said that its time was exceeded",
        "Its TTL ran out there, as in a routing loop or a traceroute, or a fragment of it never came.",
    ),
    Message.PARAMETER_PROBLEM: ("said that its headers have a problem", "Look there."),
}
_PASSES_IT_ON = (
    "That is the address that was asked. It may pass the traffic on, as a port forward or a load balancer "
    f"does, and fail to reach its back end. {_OR_A_FIREWALL}"
)
_UNDELIVERED = "could not or would not deliver it", "Look there."


def in_words(message: Message, router: str | None, quoted: Flow | None) -> dict[str, object]:
    deed, meaning = _MEANINGS.get(message, _UNDELIVERED)
    is_from_its_target = quoted and quoted.dst == router
    if is_from_its_target and message in (Message.HOST_UNREACHABLE, Message.NETWORK_UNREACHABLE):
        meaning = _PASSES_IT_ON
    return {"router": Endpoint(router), "deed": deed, "meaning": meaning}


@detects(Protocol.TCP, Protocol.UDP, Protocol.DNS, Protocol.PING, Protocol.OTHER)
def about_the_flow(case: FlowCase) -> Iterator[Observation]:
    for sender, receiver in case.directions:
        error = sender.error
        if (
            not error or error.is_answer or not (message := error.headers.message) or message in TOO_BIG
        ):  # the sender adapts to those
            continue
        facts = in_words(message, error.headers.flow.src, sender.quoted)
        found = case.observe(ICMP_ERROR, error, error.verdict.netns, **facts)
        found.tunnels = frozenset([tunnel_of(sender.quoted)] if sender.quoted else ())
        found.is_over = receiver.passed_ns > error.time_ns
        severity = Severity.RECOVERED if found.is_over else Severity.FAILURE
        found.kind = Kind(ICMP_ERROR, "icmp-error", message.value, severity)
        role = Role.TO if sender is case.client else Role.REPLY
        if sender.first and sender.first.waiter:
            role, found.waiters = Role.HANDSHAKE, frozenset([sender.first.waiter])
        found.subjects = {Subject(case.service, case.addresses.proto, role): None}
        yield found
        return


def _was_about_its_tunnel(error: Observation, silence: Observation) -> bool:
    is_its_tunnel = error.host == silence.host and not error.tunnels.isdisjoint(silence.tunnels)
    return is_its_tunnel and within(3 * SECOND)(error, silence)


ICMP_ERROR.explains(
    UNANSWERED,
    _was_about_its_tunnel,
    "{traffic} went through that tunnel, and got no answer.",
    across_flows=True,
)
LOSS.explains(ICMP_ERROR, within(SECOND))
ICMP_ERROR.explains(
    FOR_A_HANDSHAKE, was_its_handshake, WAITED_FOR_A_HANDSHAKE, across_flows=True, waited_for_it=True
)
ICMP_ERROR.explains(STALLED, while_it_lasted, "Then the connection stalled.")
ICMP_ERROR.explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)
