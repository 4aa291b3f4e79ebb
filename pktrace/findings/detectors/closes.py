"""A server that closed a connection in good order, and so left a request without a reply."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.detectors.drops import ANY_DROP
from pktrace.findings.detectors.requests import CLOSES_WITHIN_NS, server_of, speaks_http, takes_turns
from pktrace.findings.detectors.resets import RESET, TOO_LATE
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.evidence import afterwards
from pktrace.findings.facts import Duration
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.rules import annotates, detects, harmless
from pktrace.flows.state import Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.transfer import Transfer
from pktrace.packets.headers import ahead, sequence_size

_SHORTEST_IDLE_NS = 200_000_000
_LARGEST_REQUEST = 1 << 16  # more is an upload, which need not get a reply

CLOSED_AFAR = UNANSWERED.variant(
    "It closed the connection {waited} after the request, in good order. Look into the log of that server, "
    "or of a proxy before it.",
    subcause="closed",
    headline="The server at {subjects} took a request, and closed the connection without a reply",
    apart_by="service",
)
CLOSED = CLOSED_AFAR.variant(
    "It closed the connection {waited} after it had read the request. Look into its log.",
    headline="A request to {subjects} was read by {server}, which closed the connection without a reply",
    root_cause="application",
)
_LONGER = "Make the server's keep-alive time-out longer than the client's"
CLOSED_BEFORE = UNANSWERED.variant(
    "It closed the connection after {idle} without traffic, and the client sent its next request {waited} "
    "later. " + _LONGER + ", or have the client check a connection before it uses it again.",
    subcause="idle-close",
    headline="An idle connection to {subjects} had been closed by {server} when the client used it again",
    apart_by="service",
    root_cause="keep-alive-timeout",
)
CROSSED = CLOSED_BEFORE.variant(
    "It closed the connection after {idle} without traffic, and its FIN crossed the client's next request. "
    + _LONGER
    + ".",
    headline="An idle connection to {subjects} was closed by {server} just as the client used it again",
)
_GOODBYE = Sentence("A client of {subjects} sent a few last bytes after the server had closed the connection")
_EXITED = Sentence("The process was exiting, with status {status}.", root_cause="process-exited")
_KILLED = Sentence("The process was being killed by {signal}.", root_cause="process-killed")
_MAY_BE_OOM = Sentence(
    _KILLED.template + " That is also how the kernel ends one for lack of memory: see dmesg.",
    root_cause=_KILLED.root_cause,
)


def _status(segment: PacketSummary | None) -> int | None:
    return segment.sending.exit_status if segment and segment.sending else None


@detects(Protocol.TCP)
def in_the_servers_fin(case: FlowCase) -> Iterator[Observation]:
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or not server.fin or server.data_ns >= client.data_ns:
        return
    asking, replying, fin = case.flow.transfer(case.client), case.flow.transfer(case.server), server.fin
    if not (request := asking.last) or not asking.awaits(replying) or server.reset_ns < fin.time_ns:
        return
    if ahead((request.headers.tcp_seq or 0) + request.headers.payload_length, fin.headers.tcp_ack or 0) > 0:
        found = _closed_before(case, request, fin, asking, replying)
    else:
        found = _closed_after(case, request, fin, asking, replying)
    if found and case.would_show_replies(case.client, request):
        yield found


def _has_seen(segment: PacketSummary, fin: PacketSummary) -> bool:
    return ahead(segment.headers.tcp_ack or 0, (fin.headers.tcp_seq or 0) + sequence_size(fin.headers)) >= 0


def _closed_before(
    case: FlowCase, request: PacketSummary, fin: PacketSummary, asking: Transfer, replying: Transfer
) -> Observation | None:
    """What a client says in closing, such as TLS's last alert, also meets a closed socket."""
    client, server = case.client.tcp, case.server.tcp
    assert client and server
    idle_ns = fin.time_ns - (replying.last.time_ns if replying.last else client.first_ack_ns)
    if not server.reset or idle_ns < _SHORTEST_IDLE_NS or asking.is_small_turn:
        return None
    return case.observe(
        CLOSED_BEFORE if _has_seen(request, fin) else CROSSED,
        request,
        fin.netns if fin.is_local else None,
        server=case.party(case.server),
        service=case.service,
        idle=Duration(idle_ns),
        waited=Duration(max(request.time_ns - fin.time_ns, 0)),
    )


def _closed_after(
    case: FlowCase, request: PacketSummary, fin: PacketSummary, asking: Transfer, replying: Transfer
) -> Observation | None:
    client, status = case.client.tcp, _status(fin)
    assert client
    closing, socket = client.closing, request.verdict.socket
    has_waited = not closing or (
        closing.time_ns > fin.time_ns and (closing is client.reset or _has_seen(closing, fin))
    )
    if not has_waited or request.verdict.unread or asking.turn_bytes > _LARGEST_REQUEST:
        return None
    taken_ns = request.end_ns if socket else request.time_ns
    if replying.last or not client.syn:  # the last words of many protocols get no reply
        has_lasted = (
            replying.replies.count and case.own_time(request, fin.time_ns, taken_ns) >= CLOSES_WITHIN_NS
        )
        was_killed = status is not None and os.WIFSIGNALED(status)
        is_owed = was_killed or speaks_http(case) or (has_lasted and not replying.replies.long_count)
        if not is_owed or not takes_turns(case, asking, replying):
            return None
    return case.observe(
        CLOSED if socket else CLOSED_AFAR,
        request,
        request.verdict.netns if socket else None,
        fin.time_ns,
        server=server_of(case, request, fin),
        service=case.service,
        waited=Duration(max(fin.time_ns - taken_ns, 0)),
    )


@annotates()
def if_the_process_had_exited(incident: Incident, case: FlowCase) -> Remark | None:
    root = incident.root
    if RESET.picks(root.kind):
        status = _status(root.sender.tcp.reset if root.sender and root.sender.tcp else None)
    else:
        is_closed = root.kind.symptom in (CLOSED, CLOSED_BEFORE, CROSSED)
        status = _status(case.server.tcp.fin if is_closed and case.server.tcp else None)
    return None if status is None else of_its_exit(status)


def of_its_exit(status: int) -> Remark:
    if not os.WIFSIGNALED(status):
        return _EXITED(status=os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    return (_MAY_BE_OOM if number == signal.SIGKILL else _KILLED)(signal=name)


@harmless(TOO_LATE | RESET)
def if_it_was_only_a_goodbye(found: Observation, case: FlowCase) -> Remark | None:
    client, server = case.client.tcp, case.server.tcp
    if (
        not client
        or not server
        or not server.fin
        or not server.data_ns
        or found.first_ns < server.fin.time_ns
    ):
        return None
    asking = case.flow.transfer(case.client)
    is_afterwards = asking.last is not None and _has_seen(asking.last, server.fin)
    return _GOODBYE() if is_afterwards and asking.is_small_turn and asking.turns > 1 else None


for _closed in (CLOSED_BEFORE, CROSSED):
    _closed.explains(ANY_DROP | RESET | RETRANSMISSIONS, afterwards)
