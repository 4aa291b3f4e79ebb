"""HTTP/1 responses with an error. A gateway's are about the network; the others are the application's own."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Selector, Sentence, Severity, Symptom
from pktrace.findings.detectors.queues import DELAY
from pktrace.findings.evidence import SECOND
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects, harmless
from pktrace.flows.state import Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.packets.codes import HTTP_STATUS

_FIRST_ERROR = 400
_SLACK_NS = SECOND // 10  # the last request may have taken a little longer than the first
_HEADLINE = "Requests to {subjects} were answered with HTTP {status}"
_TRACE_IT = "To see why, trace there with a filter that takes its connections to that server too."

GATEWAY_ERROR = Symptom("http-error", _HEADLINE, apart_by="server service")
_OF_A_GATEWAY = {
    502: GATEWAY_ERROR.variant(
        "By that, {server} says that the server behind it refused, broke off or gave no valid response. "
        + _TRACE_IT,
        subcause="bad-gateway",
    ),
    504: GATEWAY_ERROR.variant(
        "By that, {server} says that the server behind it did not respond in time. " + _TRACE_IT,
        subcause="gateway-timeout",
    ),
}
APPLICATION_ERROR = Symptom(
    "http-error",
    _HEADLINE,
    "That is the answer of {server}, and no fault of the network.",
    subcause="application",
)
_ITS_OWN = Sentence("{headline}")


@detects(Protocol.TCP)
def in_a_status_line(case: FlowCase) -> Iterator[Observation]:
    """Each lasts from the request to the response."""
    by_status: dict[int, Observation] = {}
    for response in case.server.codes:
        code = response.code
        if not code or code.kind != HTTP_STATUS or code.value < _FIRST_ERROR:
            continue
        server, process = case.party(case.server), response.sender or case.server.process(case.client)
        asked_ns = _asked_ns(case, response)
        found = case.observe(
            _OF_A_GATEWAY.get(code.value, APPLICATION_ERROR),
            response,
            server.netns,
            status=code.value,
            server=server,
            service=case.service,
            pid=process.pid if process and response.is_local else None,
            responded_ns=response.time_ns,
            took_ns=response.time_ns - asked_ns,
        )
        found.first_ns = asked_ns
        if by_status.setdefault(code.value, found) is not found:
            by_status[code.value].add(found)
    yield from by_status.values()


def _asked_ns(case: FlowCase, response: PacketSummary) -> int:
    """When its request began. If that was not seen, no wait is known."""
    turns = case.client.tcp.turns if case.client.tcp else {}
    request = turns.get(response.headers.tcp_seq or 0)
    if not request or request.first.host != response.host:
        return response.time_ns
    return min(request.first.time_ns, response.time_ns)


@harmless(APPLICATION_ERROR)
def as_the_applications_own(_error: Observation, _case: FlowCase) -> Remark:
    return _ITS_OWN()


def _client_of(failure: Observation) -> int | None:
    """The pid of the process whose call or connection it befell."""
    if failure.call:
        return failure.call.process.pid if failure.call.process else None
    request = failure.ways.there[0] if failure.ways and failure.ways.there else None
    return request.sender.pid if request and request.sender and request.host == failure.host else None


def _befell_the_gateway_meanwhile(failure: Observation, error: Observation) -> bool:
    """Either may be the sum of many, of which only the ends are known. So one pair of ends must fit."""
    pid, took_ns = error.facts["pid"], error.facts["took_ns"]
    if pid is None or failure.host != error.host or _client_of(failure) != pid:
        return False
    has_begun = failure.first_ns <= error.facts["responded_ns"]
    has_lasted = failure.last_ns >= max(error.last_ns - took_ns - _SLACK_NS, error.first_ns)
    began_with_it = failure.first_ns >= error.first_ns
    ended_with_it = error.last_ns - took_ns <= failure.last_ns <= error.last_ns
    return has_begun and has_lasted and (began_with_it or ended_with_it)


def _ended_the_wait(error: Observation, wait: Observation) -> bool:
    return error.first_ns <= wait.first_ns and wait.last_ns == error.facts["responded_ns"]


_ANY_FAULT = Selector(lambda kind: kind.severity is not Severity.SECONDARY)
_IN_THE_APPLICATION = Selector(lambda kind: DELAY.picks(kind) and kind.subcause == "application")

_ANY_FAULT.explains(
    GATEWAY_ERROR,
    _befell_the_gateway_meanwhile,
    "Meanwhile {server} answered requests to {subjects} with HTTP {status}.",
    across_flows=True,
)
GATEWAY_ERROR.explains(_IN_THE_APPLICATION, _ended_the_wait)
