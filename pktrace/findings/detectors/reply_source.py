"""A reply over UDP that comes from another address than the one that was asked."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.facts import Endpoint
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.rules import annotates, detects
from pktrace.flows.state import Protocol, StrayReply

_HEADLINE = "The {request} went to {asked}, and the reply came from {source}"
_BIND = (
    "{server} left the reply's source to the route back. Bind it to {asked}, or have it answer from the "
    "address that was asked (IP_PKTINFO)."
)
_CHECK = "in there: ss -anup; in there: ip route get {client_address}"

FROM_ELSEWHERE = UNANSWERED.variant(
    "A connected socket, a NAT or a stateful firewall does not take that. " + _BIND,
    subcause="reply-source",
    headline=_HEADLINE,
    check=_CHECK,
    apart_by="there",
    root_cause="reply-source",
)
_OF_A_TRACED_SERVER = Sentence(_BIND, headline=_HEADLINE, root_cause="reply-source", check=_CHECK)
_OF_ANOTHER_HOST = Sentence(
    "Either the server has both addresses and should be bound to {asked}, or the reply missed a NAT on its "
    "way back. A trace on the server tells which.",
    headline=_HEADLINE,
    root_cause="reply-source",
)


def _facts(case: FlowCase, stray: StrayReply) -> dict[str, object]:
    return {
        "request": "query" if case.flow.protocol is Protocol.DNS else "request",
        "asked": Endpoint(stray.asked),
        "source": Endpoint(stray.packet.headers.flow.src),
        "server": case.party(case.server),
        "there": stray.packet.netns,
        "client_address": stray.packet.headers.flow.dst,
    }


@detects(Protocol.UDP, Protocol.DNS)
def where_no_drop_was_seen(case: FlowCase) -> Iterator[Observation]:
    """A socket that is not connected gets such a reply, and its program may well accept it."""
    stray = case.flow.stray_reply
    if (
        stray
        and not stray.packet.is_lost
        and (stray.packet.verdict.is_on_its_way or case.flow.retransmissions)
    ):
        yield case.observe(FROM_ELSEWHERE, stray.packet, stray.packet.netns, **_facts(case, stray))


@annotates(sets_apart=True)
def with_the_address_that_was_asked(incident: Incident, case: FlowCase) -> Remark | None:
    stray, root = case.flow.stray_reply, incident.root
    if not stray or not root.verdict or root.sender is not case.server or root.is_of_an_error:
        return None
    return (_OF_A_TRACED_SERVER if stray.is_from_its_receiver else _OF_ANOTHER_HOST)(**_facts(case, stray))
