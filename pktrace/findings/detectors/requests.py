"""An application that was slow to reply, or never did."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.detectors.queues import DELAY
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.facts import Duration, Party
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.conversation import round_trip_ns
from pktrace.flows.state import Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.tcp import EARLY_TURNS, NEVER

_MS = 1_000_000
_SLOW_NS = 750 * _MS
_ROUND_TRIPS, _SURELY_SLOW_NS = 12, 3000 * _MS  # on a slow path or machine, it must also stand out
_CLOSES_WITHIN_NS = 200 * _MS  # a program that is reading sees the end of its input sooner
_WEB = (80, 443)

SLOW_REPLY = DELAY.variant(
    "The time passed in the application, after it had read the request, and not on the way to it or back.",
    subcause="application",
    headline="Requests to {subjects} waited {waited} for {server} to reply",
    apart_by="service",
)
SLOW_REPLY_AFAR = SLOW_REPLY.variant(
    "It had acknowledged the request before, so the time passed in its application, unless the reply "
    "was lost on its way and sent again.",
    headline="Requests to {subjects} waited {waited} for the server to reply",
)
NO_REPLY = UNANSWERED.variant(
    "The request had reached its socket, and it sent nothing. Find out what that process waits for.",
    subcause="request",
    headline="Requests to {subjects} got no reply from {server} in {waited}",
    check="ss -tnp",
    apart_by="service",
)
NO_REPLY_AFAR = NO_REPLY.variant(
    "The request was acknowledged. Either no reply was sent, or it is lost on its way, as a large one is "
    "where the MTU is too small. A trace on the server tells which."
)


def _is_slow(case: FlowCase, packet: PacketSummary, since_ns: int, until_ns: int) -> bool:
    """pktrace has slowed the handshake as it has the wait, so those two are compared as they were seen."""
    handshake_ns = round_trip_ns(case.flow, case.client, case.server) or 0
    stands_out = until_ns - since_ns >= min(_ROUND_TRIPS * handshake_ns, _SURELY_SLOW_NS)
    return stands_out and case.own_time(packet, until_ns, since_ns) >= _SLOW_NS


def _server(case: FlowCase, request: PacketSummary, reply: PacketSummary | None = None) -> Party:
    """With a transparent proxy, that is not who the client has called."""
    if not (socket := request.verdict.socket):
        return Party(None, None, case.addresses.dst)
    process = socket.process or (reply and reply.sender) or case.server.process(case.client)
    return Party(process.comm if process else None, request.verdict.netns)


@detects(Protocol.TCP)
def in_the_first_turns(case: FlowCase) -> Iterator[Observation]:
    """Later in a connection, what the server sends need not be a reply."""
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or not client.syn or server.data_ns - client.syn.time_ns < _SLOW_NS:
        return
    for request in sorted(client.turns.values(), key=lambda turn: turn.first.time_ns)[:EARLY_TURNS]:
        if reply := server.turns.get(request.end) or server.turns.get(request.end + 1):  # after its FIN
            taken_ns = request.last.end_ns if request.last.verdict.socket else reply.acknowledged_ns
            if found := _slow_reply(case, request.last, reply.first, taken_ns):
                yield found
                return


@detects(Protocol.DNS)
def in_a_name_server(case: FlowCase) -> Iterator[Observation]:
    query, answer = case.client.last, case.server.first
    if (
        query
        and answer
        and query.verdict.socket
        and (found := _slow_reply(case, query, answer, query.end_ns))
    ):
        yield found


def _slow_reply(
    case: FlowCase, request: PacketSummary, reply: PacketSummary, taken_ns: int
) -> Observation | None:
    """`taken_ns` is when the request was read, or acknowledged from afar."""
    socket = request.verdict.socket
    if not taken_ns or request.is_lost or (socket and reply.host != request.end_host):
        return None
    if not _is_slow(case, reply, taken_ns, reply.time_ns):
        return None
    if not case.would_show_replies(case.client, request):
        return None
    return case.observe(
        SLOW_REPLY if socket else SLOW_REPLY_AFAR,
        request,
        request.verdict.netns if socket else None,
        reply.time_ns,
        server=_server(case, request, reply),
        service=case.service,
        waited=Duration(reply.time_ns - taken_ns),
    )


@detects(Protocol.TCP)
def without_a_reply(case: FlowCase) -> Iterator[Observation]:
    """Only the first request, of a server that has not said a word."""
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or server.data_ns or not client.turns or not client.syn or case.server.alive:
        return
    request = max(client.turns.values(), key=lambda turn: turn.last.time_ns)
    last, until_ns = request.last, min(client.closed_ns, server.closed_ns, case.now_ns(request.last))
    if not server.has_acknowledged(request.end) or server.closed_ns < client.closed_ns or server.closed_since:
        return
    if not _is_slow(case, last, last.time_ns, until_ns) or not _is_owed_a_reply(case, last):
        return
    if case.would_show_replies(case.client, last):
        netns = last.verdict.netns if last.verdict.socket else None
        facts = {
            "server": _server(case, last),
            "service": case.service,
            "waited": Duration(until_ns - last.time_ns),
        }
        yield case.observe(NO_REPLY if last.verdict.socket else NO_REPLY_AFAR, last, netns, until_ns, **facts)


def _is_owed_a_reply(case: FlowCase, request: PacketSummary) -> bool:
    """A client may also send without expecting any, as it does to syslog."""
    client, server = case.client.tcp, case.server.tcp
    assert client and server
    if case.addresses.dport in _WEB or client.reset:
        return True
    if client.closed_ns == NEVER:
        return False
    until_ns = min(server.closed_ns, case.now_ns(request))
    return case.own_time(request, until_ns, client.closed_ns) >= _CLOSES_WITHIN_NS
