"""TCP."""

from __future__ import annotations

from pktrace.model import Verdict
from pktrace.subsystems.core.skb import CLEANUP_REASONS, PURGED
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    ANCHORS,
    BUSY,
    HELPERS,
    INCIDENTAL,
    LANDMARKS,
    NO_REASON,
    URGENT,
    VALUED,
    Cause,
    Consulted,
    Diagnosis,
    NameSet,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import explains, not_a_drop, routine
from pktrace.subsystems.transport.sockets import CLOSED, NO_SOCKET
from pktrace.wire import ACK, CONTROL, RST

COALESCED = "kfree_skb_partial"  # the last hop of a segment whose data has joined the one before
RESET = "TCP_RESET"  # the kernel's reason, also for one that has ended its connection
OLD_IN_TIME_WAIT = "TCP_RFC7323_TW_PAWS"  # the kernel's reason for an old timestamp there
_AFTERMATH = ("tcp-duplicate", "tcp-invalid", "socket-closed", "no-connection", "out-of-order")
SENDS_RESET = Consulted("tcp_v4_send_reset tcp_v6_send_reset")
KNOWS_THE_HANDSHAKE = Consulted("tcp_check_req tcp_v4_syn_recv_sock tcp_v6_syn_recv_sock")
_HANDS_TO_SOCKET = Consulted("tcp_v4_do_rcv tcp_v6_do_rcv")
_TAKES_RESET = Consulted("tcp_reset")
FREES_USED_SEGMENTS = NameSet("tcp_*")  # the excuses below tell those from drops by their paths
MAY_BE_ROUTINE = NameSet("TCP_RFC7323_PAWS TCP_OLD_SEQUENCE TCP_CLOSE")  # only evidence on the path can tell
_REFUSES = NameSet("tcp_v4_do_rcv tcp_v6_do_rcv tcp_rcv_state_process tcp_drop_reason")

role("SOCKET", "tcp_v4_do_rcv tcp_v6_do_rcv tcp_check_req tcp_timewait_state_process")
role("ANSWER", "tcp_v4_send_reset tcp_v6_send_reset")
role("COALESCE", "skb_try_coalesce", (1, 0))
stage("socket", "tcp_v4_do_rcv tcp_v6_do_rcv tcp_add_backlog tcp_check_req tcp_timewait_state_process")
stage("queued", "tcp_queue_rcv")  # not tcp_data_queue_ofo, which some kernels show: that data cannot be read
VALUED[COALESCED] = "a packet that is coalesced may pass its identity on to another"
ANCHORS.add("tcp_timewait_state_process tcp_drop_reason")
URGENT.add("tcp_*")
BUSY.add("tcp_v4_do_rcv tcp_queue_rcv")
HELPERS.add("""tcp_filter *_inbound_hash *_md5_* tcp_ao_* psp_* *_fill_cb *_restore_cb *_parse_options
    *_options_write *_init_seq *_init_ts_off *_init_seq_and_ts_off tcp_rate_* tcp_event_* tcp_ack tcp_ack_*
    tcp_update_* tcp_rack_* tcp_ecn_* tcp_data_ecn_* tcp_urg tcp_validate_incoming tcp_grow_window
    tcp_measure_rcv_mss tcp_init_* tcp_set_skb_* tcp_skb_* tcp_mtu* tcp_small_queue_check tcp_rcv_rtt_*
    tcp_clean_rtx_queue tcp_rbtree_insert tcp_openreq_init* tcp_try_fastopen tcp_fastopen_*
    tcp_rcv_fastopen_synack *_route_req *_accecn_* tcp_finish_connect tcp_wmem_free_skb tcp_stream_alloc_skb
    tcp_create_openreq_child tcp_try_rmem_schedule""")
INCIDENTAL.add("tcp_* cookie_v*_check *_send_unicast_reply")
LANDMARKS.add("tcp_v4_rcv tcp_v6_rcv tcp_v4_send_reset tcp_v6_send_reset tcp_reset tcp_v4_err tcp_v6_err")

DUPLICATE = Cause(
    "tcp-duplicate",
    "as a duplicate",
    "TCP already had this; that is harmless unless it is frequent.",
    reasons="TCP_OLD_DATA TCP_OLD_ACK TCP_OLD_SEQUENCE TCP_OFOMERGE TCP_OFO_DROP TCP_TOO_OLD_ACK",
)
INVALID = Cause(
    "tcp-invalid",
    "by TCP",
    "TCP's checks for this connection refused it.",
    "ss -tin; nstat -az | grep TcpExt",
    reasons="""TCP_FLAGS TCP_INVALID_SEQUENCE TCP_INVALID_END_SEQUENCE TCP_INVALID_ACK_SEQUENCE
    TCP_INVALID_SYN TCP_OVERWINDOW TCP_ACK_UNSENT_DATA TCP_RFC7323_PAWS TCP_RFC7323_TW_PAWS TCP_RFC7323_TSECR
    TCP_MINTTL""",
)
NEVER_IN_ORDER = PURGED.variant(
    "out-of-order",
    "It waited for earlier data that never came, until its connection was closed.",
    places="skb_rbtree_purge",
)
Cause(
    "tcp-authentication",
    "for a wrong TCP signature",
    "Its MD5 or AO signature is missing, unexpected or wrong.",
    "ss -tin",
    reasons="TCP_MD5* TCP_AO*",
)


NO_CONNECTION = NO_SOCKET.variant(
    "no-connection",
    "It is no SYN, and {netns} has no connection between {src} port {sport} and {dst} {port}. That "
    "connection has ended here, or its earlier packets went elsewhere or were translated differently.",
    "ss -tan",
    headline="because it belongs to no connection",
)
LATE_RESET = NO_SOCKET.variant(
    "late-reset",
    "It resets a connection that {netns} does not have, so there is nothing left to end.",
    "ss -tan",
    headline=NO_CONNECTION.headline,
)
AFTER_CLOSE = CLOSED.variant(
    "data-after-close", "The process had closed the connection, so the data is reset."
)
NOT_FOR_THIS_HANDSHAKE = INVALID.variant(
    "handshake",
    "Its sequence numbers or timestamp do not fit the handshake that is under way on these ports.",
)


def found_its_connection_ended(verdict: Verdict) -> bool:
    return verdict.subcause == NO_CONNECTION.subcause or verdict.reason == OLD_IN_TIME_WAIT


def is_aftermath(verdict: Verdict) -> bool:
    """Whether such a drop mostly follows from an earlier loss, or from the connection's end."""
    return verdict.cause in _AFTERMATH or verdict.subcause in _AFTERMATH


@explains(reasons=f"NO_SOCKET TCP_FLAGS TCP_RESET {NO_REASON}")
def for_lack_of_its_connection(case: Case) -> Diagnosis | None:
    """If the port has a listener, that gets such a segment, and refuses it."""
    listens = case.arrival and case.arrival.socket.state == "listen" and case.tail[0] in _HANDS_TO_SOCKET
    if case.reason != "NO_SOCKET" and not (listens and case.place in _REFUSES):
        return None
    if not (headers := case.headers) or not headers.tcp_flags & (ACK | RST):
        return None
    if case.latest(KNOWS_THE_HANDSHAKE, case.netns_hop) is not None:
        return None
    cause = LATE_RESET if headers.tcp_flags & RST else NO_CONNECTION
    return cause(inferred=case.reason != "NO_SOCKET", sport=headers.flow.sport)


@routine
def reset_what_was_gone(case: Case, diagnosis: Diagnosis) -> bool:
    return diagnosis.cause is LATE_RESET


@explains(near="tcp_v4_do_rcv tcp_v6_do_rcv", reasons=NO_REASON)
def with_a_reset(case: Case) -> Diagnosis | None:
    """Before 6.9, the kernel gives no reason where a socket answers with a reset."""
    if not case.arrival or not SENDS_RESET.any_of(case.tail):
        return None
    state = case.arrival.socket.state
    if state in ("syn-sent", "syn-recv") or (state == "listen" and "tcp_check_req" in case.functions):
        return NOT_FOR_THIS_HANDSHAKE()
    if state in ("fin-wait1", "fin-wait2") and case.headers and case.headers.payload_length:
        return AFTER_CLOSE()
    return None


@not_a_drop
def ended_its_connection(case: Case) -> bool:
    return case.reason == RESET and _TAKES_RESET.any_of(case.tail)


@not_a_drop
def acknowledged_data_after_its_fin(case: Case) -> bool:
    """After the peer's FIN a socket queues nothing more, so it discards each ACK once it has used it."""
    if (case.place, case.reason) != ("tcp_rcv_state_process", NO_REASON):
        return False
    if not case.headers or case.headers.tcp_flags & CONTROL != ACK or case.headers.payload_length:
        return False
    if not case.arrival:  # in the other states, the kernel has a reason to discard an ACK there
        return case.trail.may_lack_hops
    return case.arrival.socket.state in ("close-wait", "closing", "last-ack")


@not_a_drop
def came_in_time_wait(case: Case) -> bool:
    return case.reason in CLEANUP_REASONS and "tcp_timewait_state_process" in case.tail
