"""An application that was slow to reply, or never did."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, of_severity
from pktrace.findings.detectors.queues import DELAY, UNREAD
from pktrace.findings.detectors.silence import UNANSWERED
from pktrace.findings.detectors.tiers import next_tier
from pktrace.findings.evidence import at_the_same_place, within
from pktrace.findings.facts import Count, Duration, Listed, Party
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects, harmless
from pktrace.flows.conversation import round_trip_ns
from pktrace.flows.exchanges import Exchange
from pktrace.flows.state import Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.tcp import EARLY_TURNS, NEVER
from pktrace.flows.transfer import Transfer
from pktrace.model import Code

_MS = 1_000_000
_SLOW_NS = 750 * _MS
_ROUND_TRIPS, _SURELY_SLOW_NS = 12, 3000 * _MS  # on a slow path or machine, it must also stand out
_STANDS_OUT, _SELDOM = 10, 4  # a later wait is so many times the usual, and one of at least so many
CLOSES_WITHIN_NS = 200 * _MS  # a program that is reading sees the end of its input sooner
_WEB = (80, 443)
_UPGRADED = Code("http-status", 101)

SLOW_REPLY = DELAY.variant(
    "The time passed in the application, after it had read the request, and not in the network.",
    subcause="application",
    headline="Requests to {subjects} waited {waited} for {server} to reply",
    apart_by="service",
)
SLOW_REPLY_AFAR = SLOW_REPLY.variant(
    "It had acknowledged the request before, so the time passed in its application, unless the reply "
    "was lost on its way and sent again.",
    headline="Requests to {subjects} waited {waited} for the server to reply",
)
MAY_BE_A_POLL = SLOW_REPLY.variant(
    "Trace the connection from its start, or for longer, to have its other requests to compare with.",
    headline="Requests to {subjects} waited {waited} for a reply",
)
NO_REPLY_AFAR = UNANSWERED.variant(
    "The request was acknowledged. Either no reply was sent, or it is lost on its way, as a large one is "
    "where the MTU is too small. A trace on the server tells which.",
    subcause="request",
    headline="Requests to {subjects} got no reply from {server} in {waited}",
    check="ss -tnp",
    apart_by="service",
)
NO_REPLY = NO_REPLY_AFAR.variant(
    "The request had reached its socket, and it sent nothing. Find out what that process waits for.",
    root_cause="application",
)
_LOOK_THERE = "Look there, and not at {server}."
SLOW_NEXT_TIER = SLOW_REPLY.variant(
    "{how} " + _LOOK_THERE,
    headline="Requests to {subjects} waited {waited}, because {server} waited for {next_tier}",
    root_cause="next-tier",
)
NO_REPLY_FROM_NEXT_TIER = NO_REPLY.variant(
    _LOOK_THERE,
    headline="Requests to {subjects} got no reply in {waited}, because {server} waited for {next_tier}",
    root_cause="next-tier",
)
_MEANWHILE = Sentence(
    "Meanwhile {server} also waited for {others}. Whether it did so for this request cannot be told."
)
_THROTTLED = Sentence(
    "Its cgroup ran out of CPU time {periods} times meanwhile: cpu.max gives it {quota} in every {period}.",
    root_cause="cpu-throttled",
)
_OTHERS_TOOK = Sentence("This was request {number} of its connection, where a reply usually took {usual}.")
_GAVE_UP = Sentence("The client had given up by then.")
_POLL = Sentence("A reply from {subjects} took {waited}, which may be a long poll")


def _is_slow(case: FlowCase, packet: PacketSummary, since_ns: int, until_ns: int) -> bool:
    """pktrace has slowed the handshake as it has the wait, so those two are compared as they were seen."""
    handshake_ns = round_trip_ns(case.flow, case.client, case.server) or 0
    stands_out = until_ns - since_ns >= min(_ROUND_TRIPS * handshake_ns, _SURELY_SLOW_NS)
    return stands_out and case.own_time(packet, until_ns, since_ns) >= _SLOW_NS


def server_of(case: FlowCase, request: PacketSummary, reply: PacketSummary | None = None) -> Party:
    """With a transparent proxy, that is not who the client has called."""
    if not (socket := request.verdict.socket):
        return Party(None, None, case.addresses.dst)
    process = socket.process or (reply and reply.sender) or case.server.process(case.client)
    return Party(process.comm if process else None, request.verdict.netns)


def takes_turns(case: FlowCase, asking: Transfer, replying: Transfer) -> bool:
    """On a websocket or a subscription, what the server sends need not be a reply."""
    is_upgraded = any(each.code == _UPGRADED for each in case.server.codes)
    return not (is_upgraded or asking.unprompted or replying.unprompted)


@detects(Protocol.TCP)
def in_each_turn(case: FlowCase) -> Iterator[Observation]:
    client, server, first = case.client.tcp, case.server.tcp, case.client.first
    if not client or not server or not first or server.data_ns - first.time_ns < _SLOW_NS:
        return
    totals: dict[object, Observation] = {}
    for exchange in case.flow.transfer(case.server).replies.longest:
        if (found := _slow_exchange(case, exchange)) and totals.setdefault(found.key, found) is not found:
            totals[found.key].add(found)
    yield from totals.values()


def _slow_exchange(case: FlowCase, exchange: Exchange) -> Observation | None:
    client, server = case.client.tcp, case.server.tcp
    assert client and server
    asking, replying = case.flow.transfer(case.client), case.flow.transfer(case.server)
    request, reply, taken_ns, number, is_a_reaction = exchange
    replies, remarks = replying.replies, list[Remark]()
    is_early = bool(client.syn) and number <= EARLY_TURNS and (number == 1 or not is_a_reaction)
    if any(each.code == _UPGRADED and each.time_ns < reply.time_ns for each in case.server.codes):
        return None
    if not is_early:
        is_a_goodbye = reply is replying.last and replying.is_small_turn
        if is_a_reaction or not takes_turns(case, asking, replying):
            return None
        if is_a_goodbye and server.closed_ns - reply.time_ns < CLOSES_WITHIN_NS:
            return None
    has_given_up = request.time_ns + _SLOW_NS <= client.closed_ns < reply.time_ns
    stands_out = (
        replies.count >= _SELDOM * replies.long_count and exchange.waited_ns >= _STANDS_OUT * replies.usual_ns
    )
    if stands_out:
        remarks.append(_OTHERS_TOOK(number=Count(number), usual=Duration(replies.usual_ns)))
    if has_given_up:
        remarks.append(_GAVE_UP())
    if found := _slow_reply(
        case, request, reply, taken_ns, is_a_fault=is_early or stands_out or has_given_up
    ):
        found.remarks = (*remarks, *found.remarks)
    return found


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
    case: FlowCase, request: PacketSummary, reply: PacketSummary, taken_ns: int, *, is_a_fault: bool = True
) -> Observation | None:
    """`taken_ns` is when the request was read, or acknowledged from afar."""
    socket = request.verdict.socket
    if not taken_ns or request.is_lost or (socket and reply.host != request.end_host):
        return None
    if not _is_slow(case, reply, taken_ns, reply.time_ns) or not case.would_show_replies(
        case.client, request
    ):
        return None
    if not is_a_fault:
        return _observe(case, MAY_BE_A_POLL, MAY_BE_A_POLL, request, reply, taken_ns, reply.time_ns)
    symptom = SLOW_REPLY if socket else SLOW_REPLY_AFAR
    found = _observe(case, symptom, SLOW_NEXT_TIER, request, reply, taken_ns, reply.time_ns)
    if reply.sending and (throttled := reply.sending.throttled):
        quota, period = Duration(1000 * throttled.quota_us), Duration(1000 * throttled.period_us)
        if _SELDOM * throttled.periods * period >= reply.time_ns - taken_ns:
            found.remarks += (_THROTTLED(periods=Count(throttled.periods), quota=quota, period=period),)
    return found


def _observe(
    case: FlowCase,
    by_itself: Symptom,
    for_another: Symptom,
    request: PacketSummary,
    reply: PacketSummary | None,
    since_ns: int,
    until_ns: int,
) -> Observation:
    tiers = next_tier(case, request, reply, since_ns, until_ns)
    found = case.observe(
        for_another if tiers.sure else by_itself,
        request,
        request.verdict.netns if request.verdict.socket else None,
        until_ns,
        server=server_of(case, request, reply),
        service=case.service,
        waited=Duration(until_ns - since_ns),
        next_tier=tiers.sure,
        how=_Asking(tiers.requests),
    )
    if tiers.possible:
        found.remarks = (_MEANWHILE(others=Listed(tiers.possible)),)
    return found


class _Asking(int):
    def __str__(self) -> str:
        if self == 1:
            return "It had passed the request on, and waited for most of that time."
        return f"It sent {int(self):,} requests there meanwhile, each when the one before had its reply."


@detects(Protocol.TCP)
def without_a_reply(case: FlowCase) -> Iterator[Observation]:
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or server.data_ns >= client.data_ns or case.server.alive:
        return
    if (
        server.closed_ns < client.closed_ns
        or server.closed_since
        or client.closed_ns - client.data_ns < _SLOW_NS
    ):
        return
    asking, replying = case.flow.transfer(case.client), case.flow.transfer(case.server)
    if (
        not (request := asking.last)
        or asking.in_flight > bool(client.fin)
        or not _is_owed_a_reply(case, request)
    ):
        return
    if replying.last and not (asking.awaits(replying) and takes_turns(case, asking, replying)):
        return
    until_ns = min(client.closed_ns, case.now_ns(request))
    if not _is_slow(case, request, request.time_ns, until_ns) or not case.would_show_replies(
        case.client, request
    ):
        return
    symptom = NO_REPLY if request.verdict.socket else NO_REPLY_AFAR
    yield _observe(case, symptom, NO_REPLY_FROM_NEXT_TIER, request, None, request.time_ns, until_ns)


def _is_owed_a_reply(case: FlowCase, request: PacketSummary) -> bool:
    """A client may also send without expecting any, as it does to syslog."""
    client, server = case.client.tcp, case.server.tcp
    assert client and server
    replies = case.flow.transfer(case.server).replies
    if not replies.count and not client.syn:
        return False
    if not server.data_ns and (case.addresses.dport in _WEB or client.reset):
        return True
    if client.closed_ns == NEVER:  # it may be the first long poll, but not after so many quick replies
        return replies.count >= _SELDOM and not replies.long_count and speaks_http(case)
    until_ns = min(server.closed_ns, case.now_ns(request))
    is_stuck = not client.reset and case.own_time(request, until_ns, client.closed_ns) >= CLOSES_WITHIN_NS
    return is_stuck or speaks_http(case) or (replies.count >= _SELDOM - 1 and not replies.long_count)


def speaks_http(case: FlowCase) -> bool:
    return any(each.code and each.code.kind == _UPGRADED.kind for each in case.server.codes)


@harmless(MAY_BE_A_POLL)
def if_nothing_marks_it_as_a_fault(_wait: Observation, _case: FlowCase) -> Remark:
    return _POLL()


def _is_what_it_waited_for(cause: Observation, effect: Observation) -> bool:
    return any(each.name == effect.facts["next_tier"] for each in cause.subjects) and within(0)(cause, effect)


def _kept_it_from_reading(wait: Observation, unread: Observation) -> bool:
    """A server that takes one request at a time."""
    is_there = at_the_same_place(wait, unread) and unread.subjects.keys() <= wait.subjects.keys()
    return is_there and wait.first_ns <= unread.first_ns <= wait.last_ns


_BEFORE_SECONDARY = of_severity(*(each for each in Severity if each is not Severity.SECONDARY))
_BEFORE_SECONDARY.explains(
    SLOW_NEXT_TIER,
    _is_what_it_waited_for,
    "{server} waited for {next_tier}, and so requests to {subjects} waited {waited}.",
    across_flows=True,
)
_BEFORE_SECONDARY.explains(
    NO_REPLY_FROM_NEXT_TIER,
    _is_what_it_waited_for,
    "{server} waited for {next_tier}, and so requests to {subjects} got no reply.",
    across_flows=True,
)
UNREAD.explains(NO_REPLY, within(0))
for _busy in (SLOW_REPLY, SLOW_NEXT_TIER, NO_REPLY, NO_REPLY_FROM_NEXT_TIER):
    _busy.explains(
        UNREAD, _kept_it_from_reading, "Others lay unread there for up to {waited}.", across_flows=True
    )
