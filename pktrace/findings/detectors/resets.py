"""Who reset or refused a TCP connection, and whether that did any harm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.declarations import Remark, Sentence, Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH, ANY_DROP, LOSS
from pktrace.findings.detectors.queues import UNREAD
from pktrace.findings.detectors.requests import speaks_http, takes_turns
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.detectors.stalls import ANY_STALL
from pktrace.findings.evidence import afterwards, answers_it
from pktrace.findings.facts import Party
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects, harmless
from pktrace.flows.coverage import DROPS_ONLY
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.tcp import NEVER, TcpDirection
from pktrace.model import CAPTURED
from pktrace.subsystems.transport import sockets, tcp
from pktrace.wire import PSH

_IDLE_NS = 2_000_000_000
_GOODBYE_NS = 50_000_000  # a client that leaves so soon after its last words did not wait for a reply

RESET = Symptom("reset", "", outcome="reset")
REFUSED = Symptom("refused", "", outcome="refused")
_KERNEL = "the kernel in {netns}"
_AUTHORS = {  # by name: the subcause, who it is, and why
    "middlebox": (
        "middlebox",
        "something on the path, it seems",
        "The reset has TTL {ttl}, and the other packets from that address {usual_ttl}. Look for a "
        "firewall or a proxy.",
    ),
    "remote": (
        "remote",
        "{address} or in its name",
        "The reset came from beyond what was traced. Trace there to learn who sent it, and why.",
    ),
    "captured": (
        "remote",
        "{address} or in its name",
        "A capture does not show who sent the reset, or why. Trace there to learn that.",
    ),
    "no-connection": ("no-connection", _KERNEL, "It got a segment that fits none of its connections."),
    "keepalive": ("keepalive", _KERNEL, "The other end did not answer its keepalives."),
    "kernel": (
        "kernel",
        _KERNEL,
        "No process was seen to cause it. A firewall sent it, or the kernel gave the socket up.",
    ),
    "unread": ("unread", "{party}", "It closed its socket, or exited, without reading what it had received."),
    "closed": ("application", "{party}", "It closed its socket with data unread, or aborted the connection."),
    "aborted": (
        "application",
        "{party}",
        "It aborted the connection on purpose, as with SO_LINGER and a time of 0.",
    ),
}
BY_AUTHOR = {
    (base, name): base.variant(
        why, subcause=subcause, headline=f"The connection{{s}} to {{subjects}} {{was}} {how} by {who}"
    )
    for base, how in ((RESET, "reset"), (REFUSED, "refused"))
    for name, (subcause, who, why) in _AUTHORS.items()
}
BY_AUTHOR[REFUSED, "captured"] = BY_AUTHOR[REFUSED, "remote"]
BY_AUTHOR[
    REFUSED, "remote"
].explanation = "A reset answered the SYN: nothing listens there, or a firewall on the path rejects it."
TOO_LATE = verdicts(tcp.NO_CONNECTION, sockets.CLOSED, tcp.NEVER_IN_ORDER)  # for a connection that has ended
_HAD_ITS_REPLY = Sentence("A client of {subjects} left early or with a reset, after the server had replied")
_ONLY_CONNECTED = Sentence("A client of {subjects} only connected and left, as health checks do")
_CANCELLED = Sentence("A client of {subjects} cancelled its request at once")
_IDLE_RESET = Sentence("{subjects} ended an idle HTTP connection with a reset, after it had replied")
_AFTER_THE_END = Sentence("Segments of a connection to {subjects} came after both ends had closed it")


@detects(Protocol.TCP)
def by_its_first_reset(case: FlowCase) -> Iterator[Observation]:
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or not (client.reset or server.reset):
        return
    sender, receiver = case.directions[server.reset_ns < client.reset_ns]
    mine, theirs = (client, server) if sender is case.client else (server, client)
    assert mine.reset
    reset = mine.reset
    if reset.is_lost and not reset.is_local and reset.verdict.cause != "firewall-rule":
        return  # the connection did not take it
    if case.coverage.throughout is DROPS_ONLY and not reset.is_answer:
        return  # without the rest of the connection, it may well be a healthy end
    is_refusal = (
        mine is server and bool(client.syn) and not (server.syn or server.is_past_handshake or client.fin)
    )
    if is_refusal or not _only_cuts_the_closing_short(mine, theirs, is_the_clients=mine is client):
        author, facts = _author(case, reset, sender, receiver)
        found = case.observe(BY_AUTHOR[REFUSED if is_refusal else RESET, author], reset, reset.netns, **facts)
        found.sender, found.is_an_answer = sender, reset.is_answer
        yield found


def _only_cuts_the_closing_short(mine: TcpDirection, theirs: TcpDirection, *, is_the_clients: bool) -> bool:
    if mine.unread or theirs.unread:
        # What a server says in closing, such as TLS's last alert, is seldom read.
        return is_the_clients and theirs.unread and bool(theirs.fin)
    if any(each.fin and each.fin.time_ns <= mine.reset_ns for each in (mine, theirs)):
        # A client may close its half once it has sent its request, and is still owed the reply.
        return is_the_clients or not theirs.data_ns or bool(mine.data_ns or mine.fin)
    has_only_connected = bool(mine.syn) and not (mine.data_ns or theirs.data_ns or mine.keepalives)
    return is_the_clients and has_only_connected  # as health checks and port scans end


def _author(case: FlowCase, reset: PacketSummary, sender: Direction, receiver: Direction) -> tuple[str, Any]:
    assert sender.tcp and receiver.tcp
    if not reset.is_local:
        usual = sender.first.headers.ttl if sender.first and sender.first is not reset else None
        if usual is not None and usual != reset.headers.ttl:
            return "middlebox", {"ttl": reset.headers.ttl, "usual_ttl": usual}
        return "captured" if reset.fate == CAPTURED else "remote", {"address": case.address_of(sender)}
    if reset.is_answer:
        return "no-connection", {}
    if sender.tcp.keepalives and sender.tcp.keepalives[-1].time_ns > receiver.passed_ns:
        return "keepalive", {}
    if not reset.sender:
        return "kernel", {}
    party = {"party": Party(reset.sender.comm, reset.netns)}
    if receiver.tcp.unread:
        return "unread", party
    has_seen_all = receiver.packets and not receiver.tcp.may_be_unread and not case.coverage.throughout
    return "aborted" if has_seen_all else "closed", party


def _gave_up_for_it(cause: Observation, reset: Observation) -> bool:
    """The connection had been standing still when somebody ended it."""
    return not cause.is_over and reset.first_ns - cause.first_ns >= PATIENCE_NS // 2


def _it_was_never_read(wait: Observation, reset: Observation) -> bool:
    return wait.first_ns <= reset.first_ns <= wait.last_ns + _GOODBYE_NS and reset.sender is wait.sender


def _met_the_closing_socket(reset: Observation, drop: Observation) -> bool:
    """A socket stops taking segments a moment before its reset leaves."""
    is_its_own = not reset.is_an_answer and drop.sender is not reset.sender and drop.netns == reset.netns
    return is_its_own and 0 <= reset.first_ns - drop.first_ns < PATIENCE_NS // 2


_THEN = "Then the connection was reset."
ANY_DROP.explains(REFUSED, answers_it)
ANY_DROP.explains(RESET, answers_it)
(LOSS | ANY_STALL | UNANSWERED).explains(RESET | REFUSED, _gave_up_for_it, _THEN)
UNREAD.explains(RESET, _it_was_never_read, "Then the sender gave up, and reset the connection.")
(RESET | REFUSED).explains(AFTERMATH | RETRANSMISSIONS, afterwards)
RESET.explains(TOO_LATE, _met_the_closing_socket)


@harmless(RESET | TOO_LATE)
def if_the_client_had_what_it_wanted(found: Observation, case: FlowCase) -> Remark | None:
    """It chose to leave, with no request unanswered. What was still on its way is then dropped."""
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or (left_ns := client.closed_ns) == NEVER:
        return None
    was_closing = client.reset and not client.reset.is_answer and client.reset.netns == found.netns
    if found.first_ns < left_ns - (PATIENCE_NS // 2 if was_closing else 0):
        return None
    if RESET.picks(found.kind):
        is_its_choice = found.kind.subcause in ("unread", "application", "remote")
        if found.sender is not case.client or not is_its_choice:
            return None
    elif found.sender is case.client and client.acknowledged_bytes(server) < client.bytes:
        return None  # data of its own was lost
    if server.reset_ns < left_ns or case.coverage.is_partial:
        return None
    if not client.data_ns:
        return (_HAD_ITS_REPLY() if server.data_ns else _ONLY_CONNECTED()) if client.syn else None
    return _HAD_ITS_REPLY() if _was_answered(case, client, server, left_ns) else None


def _was_answered(case: FlowCase, client: TcpDirection, server: TcpDirection, left_ns: int) -> bool:
    *earlier, last = sorted(client.turns.values(), key=lambda turn: turn.first.time_ns)

    def has_reply(request_end: int) -> bool:
        reply = server.turns.get(request_end)
        if not reply or reply.first.time_ns > left_ns:
            return False
        return not reply.first.is_lost or tcp.is_aftermath(reply.first.verdict)

    if has_reply(last.end):
        return True
    is_a_goodbye = case.own_time(last.last, left_ns) < _GOODBYE_NS  # such as QUIT, or TLS's close_notify
    return is_a_goodbye and bool(earlier) and has_reply(earlier[-1].end)


@harmless(RESET)
def if_nobody_was_waiting(found: Observation, case: FlowCase) -> Remark | None:
    """Browsers cancel requests, and load balancers end keep-alive connections so."""
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or found.kind.subcause != "remote" or case.coverage.is_partial:
        return None
    if found.sender is case.client:
        return _CANCELLED() if 0 <= found.first_ns - client.data_ns < _GOODBYE_NS else None
    replying = case.flow.transfer(case.server)
    if not replying.last or replying.in_flight or not speaks_http(case):
        return None
    is_whole = replying.last.headers.tcp_flags & PSH and client.data_ns < server.data_ns
    is_idle = found.first_ns - server.data_ns >= _IDLE_NS and takes_turns(
        case, case.flow.transfer(case.client), replying
    )
    return _IDLE_RESET() if is_whole and is_idle else None


@harmless(TOO_LATE)
def if_both_had_closed(drop: Observation, case: FlowCase) -> Remark | None:
    client, server = case.client.tcp, case.server.tcp
    if (
        not client
        or not server
        or not client.fin
        or not server.fin
        or not client.sequence
        or not server.sequence
    ):
        return None
    has_all = server.has_acknowledged(client.sequence.next - 1) and client.has_acknowledged(
        server.sequence.next - 1
    )
    closing_ns = max(client.fin.time_ns, server.fin.time_ns) - PATIENCE_NS // 2
    return _AFTER_THE_END() if has_all and drop.first_ns >= closing_ns else None
