"""Requests that got no reply, where the protocol promises one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.declarations import Sentence, Severity, Symptom
from pktrace.findings.detectors.drops import AFTERMATH, LOSS
from pktrace.findings.detectors.queues import DELAY
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.evidence import until_the_next_retry, within
from pktrace.findings.facts import Duration, Endpoint, Subject
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.coverage import Doubt
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.summary import PacketSummary, is_request
from pktrace.model import ARRIVED, CAPTURED, INCOMING, OUTGOING, Flow, spoken
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.subsystems.link.neighbour import target_of
from pktrace.wire import Message

_NTP = 123
_NO_ADDRESS = ("0.0.0.0", "::")
_IN_TRANSIT = Doubt(
    None, "a request was forwarded, and no reply came back through this host. Trace where it was sent from"
)
_MAY_NEED_NO_REPLY = Doubt(
    "UDP datagrams left this host, and no reply was seen. That is no finding, because many protocols have "
    "none. If one was due, trace at the other end too.",
    None,
)
_MAY_BE_ONE_WAY = Doubt(
    "Requests without a reply are no finding where the capture has no packet to their sender: it may hold "
    "one direction only.",
    "a request got no reply, and the capture may hold one direction only",
)
_ENDS_TOO_SOON = Doubt(
    "A request had no reply yet when the capture ended, less than a second later. Capture for longer.",
    "the capture ends just after a request that had no reply yet",
)
_IN_A_CAPTURE = {
    OUTGOING: "They left the capturing host, and the capture does not see beyond that.",
    INCOMING: "They reached the capturing host, and the capture does not show what that did with them.",
    None: "They got as far as where the capture was taken, and it does not see beyond that.",
}
_NOUNS = {Protocol.TCP: "SYNs", Protocol.DNS: "DNS queries", Protocol.PING: "Pings", Protocol.UDP: "Requests"}


@dataclass(frozen=True)
class LastSeen:
    """Where packets ended that were not dropped."""

    kind: str
    netns: str | None
    dev: str | None
    reader: str | None
    is_unread: bool
    headline: str
    way: str | None = None  # what a capture adds

    def __str__(self) -> str:
        netns = spoken(self.netns)
        if self.kind == CAPTURED:
            return _IN_A_CAPTURE[self.way]
        if self.way == ARRIVED:
            return f"They left {netns} through {self.dev}, and the far end's capture has them."
        if self.kind == "sent":
            return f"They left {netns} through {self.dev}, and pktrace does not see beyond that."
        if self.reader:
            return (
                f"The packets reached {self.reader} in {netns}{', which did not read them' * self.is_unread}."
            )
        return f"The packets were last seen in {netns}, {self.kind} {self.headline}".strip() + "."


def last_seen(packet: PacketSummary) -> LastSeen:
    verdict = packet.verdict
    reader = verdict.socket and (verdict.socket.process.comm if verdict.socket.process else "a socket")
    way = verdict.subcause if verdict.subcause in (OUTGOING, INCOMING, ARRIVED) else None
    if verdict.kind == CAPTURED:
        return LastSeen(CAPTURED, None, None, None, False, "", way)
    return LastSeen(verdict.kind, verdict.netns, verdict.dev, reader, verdict.unread, verdict.headline, way)


UNANSWERED = Symptom(
    "unanswered",
    "{requests} to {subjects} got no answer",
    "{last_seen}",
    outcome="unanswered",
    apart_by="last_seen",
)
LEFT_UNANSWERED = UNANSWERED.variant("{last_seen}", check="ip route get {target_address}")
SOME_UNANSWERED = UNANSWERED.variant(
    "Others were answered. {last_seen}", subcause="some", headline="Some pings to {subjects} got no answer"
)
ANSWERED_ELSEWHERE = UNANSWERED.variant(
    "{last_seen} The return path leads elsewhere.",
    subcause="reply-astray",
    headline="The replies from {subjects} never reached {client}",
    check="ip route get {client_address}",
)
ANSWERED_LATE = Symptom(
    "unanswered",
    "{requests} to {subjects} had to be repeated, and were answered only after {waited}",
    "The first one left {netns} through {dev}. Beyond that, it or its reply was lost or late.",
    "ip route get {target_address}",
    subcause="at-first",
    severity=Severity.RECOVERED,
    apart_by="dev",
)
CAPTURED_LATE = ANSWERED_LATE.variant(
    "The first one got as far as where the capture was taken. Beyond that, it or its reply was lost or late."
)
PROBE_IN_TRANSIT = UNANSWERED.variant(
    "It left {netns} through {dev}. It or the answer was lost, unless answers take another path to {source}.",
    headline="The probe to {subjects} got no answer that passed this host",
)
UNRESOLVED = UNANSWERED.variant(
    "It was last seen in {netns}. Check that a host on that link has the address.",
    headline="The {request} for {subjects} got no answer",
)
IGNORED_BY_A_HOST = UNRESOLVED.variant("{explanation}")
_HIDDEN_ERROR = Sentence("An ICMP error about them would not have matched the filter.")
_HIDDEN_DIRECTION = Sentence("It has no packet to {source} at all, so check that it takes both directions.")
_HIDDEN_DEVICE = Sentence("A reply through another device would not have matched the filter.")


@detects(Protocol.TCP, Protocol.DNS, Protocol.UDP)
def without_any_reply(case: FlowCase) -> Iterator[Observation]:
    client, server, request = case.client, case.server, case.client.first
    if server.packets or not request or not _expects_a_reply(case):
        return
    if client.tcp and (not client.tcp.syn or client.tcp.is_past_handshake or client.tcp.reset):
        return
    if case.flow.protocol is not Protocol.UDP or case.addresses.dport == _NTP:
        yield from _unanswered(case, request, client.packets, PATIENCE_NS)
    elif request.sender and request.verdict.kind == "sent":
        case.doubts += [_MAY_NEED_NO_REPLY] * (case.now_ns(request) - request.time_ns >= PATIENCE_NS)


@detects(Protocol.PING)
def of_pings(case: FlowCase) -> Iterator[Observation]:
    pings = case.flow.pings
    if not pings or not pings.requests or not _expects_a_reply(case):
        return
    patience_ns = max(PATIENCE_NS, 2 * pings.longest_ns)
    astray = [pings.replies[number] for number in pings.requests if number in pings.replies]
    if astray and case.is_overdue(case.client, astray[0], patience_ns):
        reply, client = astray[0], case.address_of(case.client)
        facts = {"last_seen": last_seen(reply), "client": client, "client_address": client.address}
        found = case.observe(ANSWERED_ELSEWHERE, reply, reply.verdict.netns, astray[-1].time_ns, **facts)
        found.packets = len(astray)
        yield found
    owed = [each for number, each in pings.requests.items() if number not in pings.replies]
    if owed := [each for each in owed if case.now_ns(each) - each.time_ns >= patience_ns]:
        yield from _unanswered(case, min(owed, key=lambda each: each.time_ns), len(owed), patience_ns)
    elif not case.server.packets and case.client.first and case.client.first.fate == CAPTURED:
        case.doubts.append(_ENDS_TOO_SOON)


def _expects_a_reply(case: FlowCase) -> bool:
    """And none can be on its way."""
    return not (case.client.error or case.server.alive or may_reach_many(case.addresses.dst))


def tunnel_of(outer: Flow) -> Flow:
    """Its source port may differ for each flow inside."""
    return outer._replace(sport=None)


def _outer_flows(sender: Direction) -> Iterator[Flow]:
    for route, _ in sender.routes:
        changes = (change for place in route.places for change in place.changes)
        for change in dropwhile(lambda each: each.kind != "encapsulate", changes):
            if isinstance(change.after, Flow) and change.kind != "decapsulate":
                yield change.after


def _doubt_of_a_capture(case: FlowCase, request: PacketSummary, patience_ns: int) -> Doubt | None:
    """Its filter is not known. A client that asks again, or does not go on to connect, has had no reply."""
    if case.now_ns(request) - request.time_ns < patience_ns:
        return _ENDS_TOO_SOON
    shows_replies = _capture_shows_replies(case, request)
    if case.client.tcp or case.flow.retransmissions or shows_replies:
        return None
    return None if case.flow.pings and shows_replies is None else _MAY_BE_ONE_WAY


def _capture_shows_replies(case: FlowCase, request: PacketSummary) -> bool | None:
    return case.coverage[request.host].header.receivers.get(case.addresses.src or "")


def _unanswered(
    case: FlowCase, request: PacketSummary, count: int, patience_ns: int
) -> Iterator[Observation]:
    client, verdict = case.client, request.verdict
    is_repeated_syn, has_left = bool(client.tcp and client.tcp.syns > 1), verdict.kind == "sent"
    symptom = SOME_UNANSWERED if case.server.packets else LEFT_UNANSWERED if has_left else UNANSWERED
    # A reply need not pass the router that its request passed. Only a repeated SYN shows that none came.
    if has_left and not (request.is_local or is_repeated_syn or case.server.packets):
        if not case.coverage.is_of_a_probe:
            case.doubts += [_IN_TRANSIT] * (case.now_ns(request) - request.time_ns >= patience_ns)
            return
        symptom = PROBE_IN_TRANSIT
    if verdict.kind == CAPTURED and (doubt := _doubt_of_a_capture(case, request, patience_ns)):
        case.doubts.append(doubt)
        return
    if not case.is_overdue(client, request, patience_ns):
        return
    found = case.observe(
        symptom,
        request,
        verdict.netns,
        client.last_ns,
        requests=_NOUNS[case.flow.protocol],
        is_of_pings=bool(case.flow.pings),
        last_seen=last_seen(request),
        dev=verdict.dev,
        source=case.address_of(client),
        target_address=case.addresses.dst,
    )
    found.packets, found.is_over = count, symptom is SOME_UNANSWERED
    if tunnels := frozenset(map(tunnel_of, _outer_flows(client))):
        found.tunnels, found.key = tunnels, (*found.key, tunnels)
    if has_left and not case.coverage.filter_shows_errors(client):
        found.remarks += (_HIDDEN_ERROR(),)
    if verdict.kind == CAPTURED and case.flow.pings and not _capture_shows_replies(case, request):
        found.remarks += (_HIDDEN_DIRECTION(),)
    if case.coverage.names_a_device and not is_repeated_syn:
        found.remarks += (_HIDDEN_DEVICE(),)
    yield found


@detects(Protocol.TCP, Protocol.DNS)
def until_it_was_repeated(case: FlowCase) -> Iterator[Observation]:
    """Getting over a loss is not the same as no harm: the client has waited for its time-out."""
    client, server = case.client, case.server
    request, reply = client.first, server.first
    if not case.flow.retransmissions or not request or not reply or not is_request(request.headers):
        return
    has_repeated = any(
        direction is client and is_request(each.headers) and request.time_ns < each.time_ns < reply.time_ns
        for direction, each in case.flow.steps
    )
    if not has_repeated or not request.verdict.is_on_its_way or reply.host != request.host:
        return
    if case.own_time(request, reply.time_ns) >= PATIENCE_NS and case.would_show_replies(client, request):
        found = case.observe(
            CAPTURED_LATE if request.fate == CAPTURED else ANSWERED_LATE,
            request,
            request.verdict.netns,
            reply.time_ns,
            requests=_NOUNS[case.flow.protocol],
            waited=Duration(reply.time_ns - request.time_ns),
            dev=request.verdict.dev,
            target_address=case.addresses.dst,
        )
        found.is_over = True
        yield found


@detects(Protocol.OTHER)
def of_a_probe_for_a_neighbour(case: FlowCase) -> Iterator[Observation]:
    """The kernel's own requests are told with the packets that wait for them."""
    request = case.client.first
    if not case.coverage.is_of_a_probe or not request or not case.client.views or case.server.packets:
        return
    target, verdict = target_of(request.headers), request.verdict
    if not target or case.addresses.src in (target, *_NO_ADDRESS):  # it announces an address, or tries one
        return
    if case.is_overdue(case.client, request):
        found = case.observe(
            IGNORED_BY_A_HOST if verdict.kind == "delivered" and verdict.subcause else UNRESOLVED,
            request,
            verdict.netns,
            request="ARP request"
            if request.headers.message is Message.ARP_REQUEST
            else "neighbour solicitation",
            explanation=verdict.explanation,
            last_seen=None,
        )
        found.subjects = {Subject(Endpoint(target)): None}
        yield found


@detects(Protocol.TCP, Protocol.DNS, Protocol.PING)
def under_a_filter_that_hides_replies(case: FlowCase) -> Iterator[Observation]:
    """It hides their resets and errors too, however young the request is."""
    client, server = case.client, case.server
    is_one_sided = client.views and not (client.packets and server.packets)
    if (
        is_one_sided
        and not may_reach_many(case.addresses.dst)
        and (doubt := case.coverage.filter_hides_replies(client, server))
    ):
        case.doubts.append(Doubt(None, doubt.reason))
    return iter(())


def _lost_its_request_or_reply(loss: Observation, silence: Observation) -> bool:
    """Pings are paired one by one, and those that were seen to be lost are not among the unanswered."""
    return not silence.facts.get("is_of_pings") and within(PATIENCE_NS)(loss, silence)


def _held_it_up(wait: Observation, silence: Observation) -> bool:
    return bool(wait.facts["waited"] >= PATIENCE_NS // 2) and within(0)(wait, silence)


LOSS.explains(UNANSWERED | ANSWERED_LATE, _lost_its_request_or_reply)
DELAY.explains(UNANSWERED | ANSWERED_LATE, _held_it_up)
(UNANSWERED | ANSWERED_LATE).explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)
