"""Replies that take another way than the requests."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, verdicts
from pktrace.findings.detectors.silence import ANSWERED_ELSEWHERE
from pktrace.findings.evidence import SECOND, within
from pktrace.findings.observation import Observation
from pktrace.findings.rules import NOT_YET, Undecided, detects, harmless
from pktrace.flows.paths import Routing
from pktrace.flows.state import Protocol
from pktrace.flows.summary import PacketSummary

_BREAKS = " That can break NAT, stateful firewalls and strict rp_filter along the path."
ASYMMETRIC = Symptom(
    "asymmetric-route",
    "The replies from {subjects} took another path back",
    check="ip route get {client_address}; ip route get {server_address}",
    severity=Severity.DELAY,
)
_OUT_ELSEWHERE = ASYMMETRIC.variant(
    "In {netns} the requests came in on {there}, and the replies left through {back}." + _BREAKS
)
_IN_ELSEWHERE = ASYMMETRIC.variant(
    "In {netns} the requests left through {there}, and the replies came in on {back}." + _BREAKS
)
_NOT_FORWARDED = ASYMMETRIC.variant("{netns} forwarded the requests, and not the replies." + _BREAKS)
_NOT_SEEN = ASYMMETRIC.variant("The client got its replies, and none passed {netns}." + _BREAKS)
_ARRIVED = Sentence("The replies from {subjects} took another path back at {netns}, and arrived")


@detects(Protocol.TCP, Protocol.UDP, Protocol.DNS, Protocol.PING)
def in_the_devices(case: FlowCase) -> Iterator[Observation]:
    first, there, back = case.client.first, case.client.routing, case.server.routing
    if not first or not there:
        return
    if not back:
        if _is_answered_unseen(case, first):
            yield _observe(case, _NOT_SEEN, first, first.verdict.netns)
        return
    if not (difference := _difference(there, back)):
        return
    symptom, netns, devices = difference
    is_whole = len(case.coverage) == 1 and case.server.first and case.server.first.is_local
    if symptom is not _NOT_FORWARDED or is_whole:
        yield _observe(case, symptom, first, netns, *devices)


def _difference(there: Routing, back: Routing) -> tuple[Symptom, str | None, tuple[str, ...]] | None:
    for symptom, mine, theirs in (
        (_OUT_ELSEWHERE, there.taken_in, back.routed_out),
        (_IN_ELSEWHERE, there.routed_out, back.taken_in),
    ):
        for place, devices in mine.items():
            others = theirs.get(place)
            if others and devices != others and devices - others and others - devices:
                return symptom, place[1], (min(devices - others), min(others - devices))
    for place in there.taken_in if back.routed_out and back.taken_in else ():
        if place in there.routed_out and place not in back.passed:
            return _NOT_FORWARDED, place[1], ()
    return None


def _is_answered_unseen(case: FlowCase, first: PacketSummary) -> bool:
    """A client goes on with its handshake, which this router forwards, though no reply has passed."""
    tcp = case.client.tcp
    if not tcp or not tcp.syn or not tcp.is_past_handshake or case.server.packets or first.is_local:
        return False
    return first.verdict.kind == "sent" and case.would_show_replies(case.client, first)


def _observe(
    case: FlowCase, symptom: Symptom, first: PacketSummary, netns: str | None, *devices: str
) -> Observation:
    facts = dict(zip(("there", "back"), devices))
    addresses = {"client_address": case.addresses.src, "server_address": case.addresses.dst}
    return case.observe(symptom, first, netns, case.flow.last_ns, **facts, **addresses)


_SAYS = "The replies took another path than the requests, at {netns}."
(verdicts("rp-filter", "no-socket", "tcp-invalid", "conntrack") | ANSWERED_ELSEWHERE).explains(
    ASYMMETRIC, within(SECOND), _SAYS
)


@harmless(ASYMMETRIC, within_ns=3 * SECOND)
def if_the_replies_arrive(_: Observation, case: FlowCase) -> Remark | Undecided:
    client, server, pings = case.client, case.server, case.flow.pings
    if client.tcp:
        have_arrived = client.tcp.is_past_handshake and case.outcome != "stalled"
    elif pings:
        have_arrived = bool(pings.answered and client.first and client.first.is_local)
    else:
        have_arrived = bool(server.receiver) and not server.lost
    return _ARRIVED() if have_arrived else NOT_YET
