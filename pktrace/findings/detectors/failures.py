"""The symptoms of a trace, from what one socket knew when it failed. That is all that `pktrace watch` has.

Whether a failure is harmless depends only on its `what` and its shape, by which the kernel counts it.
"""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Any

from pktrace import abi
from pktrace.findings.declarations import Sentence, Symptom
from pktrace.findings.detectors import closes, icmp, idle, requests, resets, silence, stalls
from pktrace.findings.detectors.drops import observe_call
from pktrace.findings.detectors.losses import AFTER_THE_CARD
from pktrace.findings.facts import Count, Duration, Endpoint, Party, Subject
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.model import Call, Flow, Headers, SocketFailure, Verdict, reply_to
from pktrace.subsystems.framework import wording
from pktrace.subsystems.framework.declarations import Cause
from pktrace.subsystems.ip.routing import NO_ROUTE, REJECTED
from pktrace.subsystems.transport.calls import NO_FREE_PORT
from pktrace.subsystems.transport.tcp import NO_CONNECTION

RESETS = (abi.FAILURE_RESET_SENT, abi.FAILURE_RESET_RECEIVED)
WAITS = (abi.FAILURE_TIMEOUT, abi.FAILURE_PEERS_WINDOW, abi.FAILURE_OWN_WINDOW)
_OWN_DOING = (abi.FAILURE_RESET_SENT, abi.FAILURE_OWN_WINDOW)  # no route or rule had a part in these
_JIFFY_NS = 10_000_000  # at most

RECOVERED = AFTER_THE_CARD.variant(
    "It left {netns} through {dev}. Beyond that, it or its acknowledgements were lost or late.",
    headline="The connection{s} to {subjects} stalled for {waited}, until a retransmission got through",
    apart_by="dev",
)
_HOLDER = "The socket in {netns}{holder}, with port {port},"
_CONNECTING = Sentence(_HOLDER + " was connecting.")
_WAS_WAITING = Sentence(_HOLDER + " had been connecting for {waited}.")
_OF_DATAGRAMS = Sentence(_HOLDER + " got the error.")
_COUNTERS = Sentence(
    _HOLDER
    + " last heard from its peer {silent} before. It had sent {sent} bytes, with {unacknowledged} unsent or "
    "unacknowledged, and received {received}, of which {unread} were not read. Retransmissions: "
    "{retransmitted}. Round trip: {rtt}."
)
_THEN_RESET = Sentence("Then the connection was reset.")


class _End:
    """One failure's socket, in the terms of client and server."""

    def __init__(self, failure: SocketFailure) -> None:
        self.failure, self.socket, self.what = failure, failure.socket, failure.socket.what
        self.is_server = self.has(abi.SHAPE_SERVER)
        self.service = service_of(failure)
        self.own, self.peer = Endpoint(failure.flow.src), Endpoint(failure.flow.dst)
        self.party = Party(failure.process.comm if failure.process else None, failure.netns)
        self.peer_party = Party(None, None, failure.flow.dst)
        self.last_seen = silence.LastSeen("sent", failure.netns, failure.dev or "its device", None, False, "")
        self.has_asked, self.has_replied = self._by_role(abi.SHAPE_HAS_SENT, abi.SHAPE_HAS_RECEIVED)
        self.client_closed, self.server_closed = self._by_role(abi.SHAPE_SENT_FIN, abi.SHAPE_GOT_FIN)
        self.client_spoke_last = self.has_asked and self.has(abi.SHAPE_SPOKE_LAST) != self.is_server

    def has(self, shape: int) -> bool:
        return bool(self.socket.shape & shape)

    def _by_role(self, own: int, peers: int) -> tuple[bool, bool]:
        return (self.has(peers), self.has(own)) if self.is_server else (self.has(own), self.has(peers))

    def observe(self, symptom: Symptom, since_ns: int = 0, /, **facts: Any) -> Observation:
        """It began so long before the failure."""
        failure = self.failure
        facts = {"dev": self.last_seen.dev, "target_address": failure.flow.dst, **facts}
        found = Observation(
            symptom, failure.host, failure.netns, failure.time_ns - since_ns, failure.time_ns, facts
        )
        found.subjects = {Subject(self.service, failure.flow.proto): None}
        return found

    def as_call(self, verdict: Verdict, errno: str = "") -> Call:
        """What the decisions are worked out for."""
        failure = self.failure
        headers = Headers(failure.flow, b"", False, 0)
        return Call(
            failure.host,
            failure.time_ns,
            "connect",
            errno,
            failure.process,
            headers,
            verdict,
            self.socket.netns,
            self.socket.mark,
        )


def as_the_client_sent(failure: SocketFailure) -> Flow:
    return reply_to(failure.flow) if failure.socket.shape & abi.SHAPE_SERVER else failure.flow


def service_of(failure: SocketFailure) -> Endpoint:
    return Endpoint(*as_the_client_sent(failure)[3:])


def connection_of(failure: SocketFailure) -> object:
    """The failures of one socket have the same."""
    return failure.host, failure.socket.netns_cookie, failure.flow


def stated(cause: Cause, netns: str | None, way_in: wording.WayIn, kind: str, **words: object) -> Verdict:
    """For a cause that is known without a packet."""
    words["netns"] = netns
    return Verdict(
        kind,
        netns,
        cause=cause.name,
        subcause=cause.subcause,
        headline=cause.headline,
        explanation=wording.sentence(cause.explanation, words, netns, way_in),
        check=cause.check and wording.commands(cause.check, words, netns, way_in),
    )


def judge_socket(failures: Sequence[SocketFailure], way_in: wording.WayIn) -> Incident | None:
    """For those of one socket, in order. None if they did no harm."""
    ends = list(map(_End, failures))
    end = next((each for each in ends if each.what not in (*WAITS, abi.FAILURE_RECOVERED)), None)
    waits = [each for each in ends if each.what in WAITS]
    recovery = next((each for each in ends if each.what == abi.FAILURE_RECOVERED), None)
    # An answer to a connect says more than the wait for it. Any other end follows from the wait.
    is_for_the_wait = bool(waits) and not (end and (recovery or end.has(abi.SHAPE_CONNECTING)))
    chosen = waits[-1] if is_for_the_wait else end
    if not chosen or not (found := _observe(chosen, recovery, way_in)):
        return None
    if not found.call and chosen.what not in _OWN_DOING:
        found.call = chosen.as_call(Verdict("sent", chosen.failure.netns, dev=chosen.failure.dev))
    incident = Incident(found)
    incident.flows = (as_the_client_sent(chosen.failure),)
    if is_for_the_wait and end and end.what in RESETS:
        incident.remarks += (_THEN_RESET(),)
    _annotate(incident, chosen)
    return incident


def _observe(end: _End, recovery: _End | None, way_in: wording.WayIn) -> Observation | None:
    if end.what == abi.FAILURE_NO_PORT:
        words = {"dst": end.service.address, "port": f"port {end.service.port}"}
        verdict = stated(NO_FREE_PORT, end.failure.netns, way_in, "failed", **words)
        return observe_call(end.as_call(verdict, "EADDRNOTAVAIL"))
    if end.what == abi.FAILURE_NO_ROUTE:
        cause = NO_ROUTE if end.socket.error == errno.ENETUNREACH else REJECTED
        ip = wording.Verbatim("ip -6" if ":" in str(end.service.address) else "ip")
        verdict = stated(cause, end.failure.netns, way_in, "failed", dst=end.service.address, ip=ip)
        return observe_call(end.as_call(verdict, errno.errorcode.get(end.socket.error, "an error")))
    if end.what == abi.FAILURE_ICMP:
        return _for_an_icmp_error(end)
    if end.what in RESETS:
        return _for_a_reset(end)
    if end.what == abi.FAILURE_TIMEOUT and not end.has(abi.SHAPE_WINDOW_CLOSED):
        return _for_a_timeout(end, recovery)
    return _for_a_closed_window(end) if end.what in WAITS else None


def _for_an_icmp_error(end: _End) -> Observation | None:
    failure = end.failure
    if not failure.message:
        return None
    found = end.observe(icmp.ICMP_ERROR, **icmp.in_words(failure.message, failure.router, failure.flow))
    found.kind = found.kind._replace(subcause=failure.message.value)
    return found


def _for_a_timeout(end: _End, recovery: _End | None) -> Observation | None:
    waited = Duration(end.socket.waited)
    if end.has(abi.SHAPE_CONNECTING):
        if not recovery:
            return end.observe(silence.LEFT_UNANSWERED, waited, requests="SYNs", last_seen=end.last_seen)
        return end.observe(silence.ANSWERED_LATE, waited, requests="SYNs", waited=_whole_wait(recovery))
    if not end.has(abi.SHAPE_UNACKNOWLEDGED):
        return None  # a FIN for an end that has gone
    if recovery:  # some of any server's clients have a poor link
        return None if end.is_server else end.observe(RECOVERED, waited, waited=_whole_wait(recovery))
    return end.observe(
        stalls.FULL_SIZE_STALL if end.has(abi.SHAPE_FULL_SIZE) else stalls.STALLED,
        waited,
        source=end.own,
        target=end.peer,
        size=Count(end.socket.mss),
        last_seen=end.last_seen,
    )


def _whole_wait(recovery: _End) -> Duration:
    return Duration(recovery.socket.waited)


def _for_a_closed_window(end: _End) -> Observation | None:
    waited = Duration(end.socket.waited)
    if end.what == abi.FAILURE_OWN_WINDOW:
        symptom = stalls.NOT_READ if end.has(abi.SHAPE_UNREAD) else stalls.ZERO_WINDOW
        return end.observe(symptom, waited, reader=end.party, waited=waited)
    if end.is_server:
        return None  # a client elsewhere may pause its download
    return end.observe(stalls.ZERO_WINDOW, waited, reader=end.peer_party, waited=waited)


def _for_a_reset(end: _End) -> Observation | None:
    is_sent = end.what == abi.FAILURE_RESET_SENT
    if not is_sent and end.has(abi.SHAPE_ABANDONED):
        return None  # nobody waits on it
    if end.has(abi.SHAPE_CONNECTING):
        return None if is_sent else _by_its_author(end, resets.REFUSED)
    if end.has(abi.SHAPE_KEEPALIVE):  # so a server gets rid of clients that have vanished
        return None if end.is_server else _by_its_author(end, resets.RESET)
    return _for_the_servers_reset(end) if is_sent == end.is_server else _for_the_clients_reset(end)


def _for_the_clients_reset(end: _End) -> Observation | None:
    """It has left by choice, unless it had waited in vain for a reply."""
    has_waited = end.client_spoke_last and end.has(abi.SHAPE_SLOW)
    if not has_waited or end.client_closed or end.server_closed:
        return None
    # The last words of many protocols get no reply, and a server cannot tell those from a request.
    if end.is_server and end.has_replied and not end.has(abi.SHAPE_UNREAD):
        return None
    if not end.is_server and end.has(abi.SHAPE_UNACKNOWLEDGED):
        return None  # that is a stall or a closed window, if it has lasted
    waited = Duration(end.socket.since_received if end.is_server else end.socket.since_sent)
    symptom, server = (
        (requests.NO_REPLY, end.party) if end.is_server else (requests.NO_REPLY_AFAR, end.peer_party)
    )
    found = end.observe(symptom, waited, server=server, service=end.service, waited=waited)
    found.remarks = (_THEN_RESET(),)
    return found


def _for_the_servers_reset(end: _End) -> Observation | None:
    socket = end.socket
    if not end.is_server and end.has(abi.SHAPE_REUSED):
        return end.observe(
            closes.CLOSED_BEFORE,
            server=end.peer_party,
            service=end.service,
            idle=Duration(max(socket.since_received - socket.since_heard, 0)),
            waited=Duration(max(socket.since_heard - socket.since_sent, 0)),
        )
    if end.server_closed or (end.client_closed and (end.has_replied or not end.has_asked)):
        return None  # it only cuts the closing short
    if not end.client_spoke_last:
        is_idle = end.has(abi.SHAPE_IDLE) and not end.has(abi.SHAPE_UNACKNOWLEDGED)
        if is_idle or (end.is_server and end.has(abi.SHAPE_WINDOW_CLOSED)):
            return None  # it gets rid of an idle client, or of one that does not read
    return _by_its_author(end, resets.RESET)


def _by_its_author(end: _End, base: Symptom) -> Observation:
    if end.what == abi.FAILURE_RESET_SENT:
        by_a_process = "unread" if end.has(abi.SHAPE_UNREAD) else "aborted"
        by_the_kernel = "keepalive" if end.has(abi.SHAPE_KEEPALIVE) else "kernel"
        author = by_a_process if end.has(abi.SHAPE_BY_A_PROCESS) else by_the_kernel
        return end.observe(resets.BY_AUTHOR[base, author], party=end.party)
    if not end.failure.answerer:
        return end.observe(resets.BY_AUTHOR[base, "remote"], address=end.peer)
    found = end.observe(resets.BY_AUTHOR[base, "no-connection"])
    found.netns = end.failure.answerer
    if base is resets.RESET:  # a trace names it by the drop that drew the reset
        found.kind = found.kind._replace(cause=NO_CONNECTION.name)
    found.key = (found.host, found.netns, *found.kind[:3], *found.key[5:])
    return found


def _annotate(incident: Incident, end: _End) -> None:
    failure, socket, kind = end.failure, end.socket, incident.root.kind
    if incident.root.calls:
        return
    if socket.is_exiting and end.what == abi.FAILURE_RESET_SENT and resets.RESET.picks(kind):
        incident.remarks += (closes.of_its_exit(socket.exit_status & 0xFFFF),)
    pause_ns = socket.since_heard - max(socket.waited, socket.since_sent)
    is_from_afar = stalls.STALLED.picks(kind) or kind.subcause in ("remote", "no-connection")
    if is_from_afar and end.has(abi.SHAPE_UNACKNOWLEDGED) and pause_ns >= idle.FAR_PAUSE_NS:
        incident.remarks += (idle.WORKED_BEFORE(idle=Duration(pause_ns)),)
    if failure.flow.proto != "tcp":
        sentence = _OF_DATAGRAMS
    elif end.has(abi.SHAPE_CONNECTING):
        sentence = _WAS_WAITING if socket.waited and not silence.ANSWERED_LATE.picks(kind) else _CONNECTING
    else:
        sentence = _COUNTERS
    silent_ns = min(socket.since_heard, socket.since_received)
    counts = ("sent", "unacknowledged", "received", "unread", "retransmitted")
    incident.remarks += (
        sentence(
            netns=failure.netns,
            holder=f" of {failure.process.comm}[{failure.process.pid}]" if failure.process else "",
            port=failure.flow.sport,
            waited=Duration(socket.waited),
            silent=Duration(silent_ns) if silent_ns >= _JIFFY_NS else f"under {Duration(_JIFFY_NS)}",
            rtt=Duration(1000 * socket.rtt_us),
            **{name: Count(getattr(socket, name)) for name in counts},
        ),
    )
