"""What a TCP listener does with a SYN, and with the ACK that completes the handshake."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Consulted, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains, not_a_drop
from pktrace.subsystems.ip.routing import NO_WAY_BACK
from pktrace.subsystems.transport.tcp import DUPLICATE, NOT_FOR_THIS_HANDSHAKE, SENDS_RESET
from pktrace.wire import ACK, CONTROL, RST, SYN

# The steps of a SYN, in order.
REQUEST = Consulted("tcp_conn_request")
REQUEST_TAKEN = Consulted("tcp_v4_route_req tcp_v6_route_req subflow_v4_route_req subflow_v6_route_req")
ANSWER_ROUTED = Consulted("""tcp_v4_init_seq tcp_v6_init_seq tcp_v4_init_ts_off tcp_v6_init_ts_off
    tcp_v4_init_seq_and_ts_off tcp_v6_init_seq_and_ts_off""")
REQUEST_QUEUED = Consulted("tcp_try_fastopen")
MAKES_COOKIE = Consulted("cookie_v4_init_sequence cookie_v6_init_sequence")  # in place of the last two

MAKES_SOCKET = Consulted("tcp_v4_syn_recv_sock tcp_v6_syn_recv_sock")
_CORRECTS_PEER = Consulted("tcp_v4_reqsk_send_ack tcp_v6_reqsk_send_ack")

LISTENER = Evidence("tcp_conn_request", syncookies="sk.sk_net.net.ipv4.sysctl_tcp_syncookies")
HALF_OPEN = Evidence("tcp_check_req", defers="sk(inet_connection_sock).icsk_accept_queue.rskq_defer_accept")

ACCEPT_QUEUE_FULL = Cause(
    "accept-queue-full",
    "because the accept queue is full",
    "The process does not accept connections as fast as they arrive.",
    "ss -lnt; sysctl net.core.somaxconn",
    reasons="TCP_LISTEN_OVERFLOW",
)
FULL_AT_THE_END = ACCEPT_QUEUE_FULL.variant(
    "after-handshake",
    "The process does not accept connections as fast as they arrive. The queue filled during this handshake, "
    "so the client believes that it is connected.",
)
SYN_QUEUE_FULL = Cause(
    "syn-queue-full",
    "because the SYN queue is full",
    "More handshakes are unfinished than the backlog of listen() or tcp_max_syn_backlog allows, and SYN "
    "cookies are off. "
    "To turn them on: `sysctl -w net.ipv4.tcp_syncookies=1`.",
    "ss -lnt; ss -tn state syn-recv; "
    "sysctl net.ipv4.tcp_syncookies net.core.somaxconn net.ipv4.tcp_max_syn_backlog",
)
REPEATED_SYN = DUPLICATE.variant(
    "repeated-syn",
    "The listener has already answered a SYN from this port, so its SYN-ACK was lost or is late.",
    "ss -tn state syn-recv",
)


@explains(reasons=NO_REASON, needs=[REQUEST, REQUEST_TAKEN], silent=True)
def by_a_full_listener(case: Case) -> Diagnosis | None:
    """A listener frees a SYN in the same way whether it answers or not."""
    if not (case.arrival and case.arrival.accept_queue_full):
        return None
    since = case.functions[case.arrival.hop :]
    return ACCEPT_QUEUE_FULL() if REQUEST.any_of(since) and not REQUEST_TAKEN.any_of(since) else None


@explains(
    near="tcp_conn_request",
    needs=[LISTENER, REQUEST_TAKEN, ANSWER_ROUTED, REQUEST_QUEUED, MAKES_COOKIE],
    reasons=NO_REASON,
    silent=True,
)
def before_its_answer(case: Case) -> Diagnosis | None:
    if case.alive or not (seen := case.last(LISTENER)) or not case.lacks(REQUEST_QUEUED):
        return None
    if not case.lacks(MAKES_COOKIE) or (case.arrival and case.arrival.accept_queue_full):
        return None
    if not case.lacks(REQUEST_TAKEN) and case.lacks(ANSWER_ROUTED):
        # Without cookies, older kernels also stop here when the queue is nearly full.
        return NO_WAY_BACK() if seen.syncookies else None
    return None if seen.syncookies else SYN_QUEUE_FULL()


@explains(
    near="tcp_v4_syn_recv_sock tcp_v6_syn_recv_sock", reasons=f"TCP_LISTEN_OVERFLOW NO_SOCKET {NO_REASON}"
)
def at_the_end_of_the_handshake(case: Case) -> Diagnosis | None:
    if case.arrival and case.arrival.accept_queue_full:
        return FULL_AT_THE_END(inferred=case.reason != "TCP_LISTEN_OVERFLOW")
    return None


def _stopped_half_open(case: Case) -> int:
    """The flags of a segment that met an unfinished handshake, and got no further."""
    if case.reason != NO_REASON or case.tail[:1] != ("tcp_check_req",) or MAKES_SOCKET.any_of(case.tail):
        return 0
    return case.headers.tcp_flags & CONTROL if case.headers else 0


@explains(near="tcp_check_req", reasons=NO_REASON, needs=[_CORRECTS_PEER, SENDS_RESET])
def by_a_half_open_connection(case: Case) -> Diagnosis | None:
    if not (flags := _stopped_half_open(case)):
        return None
    if not case.lacks(_CORRECTS_PEER) or not case.lacks(SENDS_RESET):
        return NOT_FOR_THIS_HANDSHAKE()
    return REPEATED_SYN() if flags & (SYN | ACK) == SYN else None


@not_a_drop
def reset_a_half_open_connection(case: Case) -> bool:
    return bool(_stopped_half_open(case) & RST) and not _CORRECTS_PEER.any_of(case.tail)


@not_a_drop
def completed_a_deferred_handshake(case: Case) -> bool:
    """With TCP_DEFER_ACCEPT, the listener notes the ACK and waits for data."""
    if (
        _stopped_half_open(case) != ACK
        or _CORRECTS_PEER.any_of(case.tail)
        or not case.headers
        or case.headers.payload_length
    ):
        return False
    return bool((seen := case.last(HALF_OPEN)) and seen.defers)
