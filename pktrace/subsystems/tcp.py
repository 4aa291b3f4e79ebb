"""TCP."""

from __future__ import annotations

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import (
    HELPERS,
    NO_REASON,
    URGENT,
    VALUED,
    Cause,
    Diagnosis,
    NameSet,
    role,
    stage,
)
from pktrace.subsystems.rules import excuses, explains
from pktrace.subsystems.skb import CLEANUP_REASONS

COALESCED = "kfree_skb_partial"  # the last hop of a segment whose data has joined the one before
REQUEST = NameSet("tcp_conn_request")
REQUEST_TAKEN = NameSet("tcp_v4_route_req tcp_v6_route_req subflow_v4_route_req subflow_v6_route_req")

role("SOCKET", "tcp_v4_do_rcv tcp_v6_do_rcv tcp_check_req tcp_timewait_state_process")
role("ANSWER", "tcp_v4_send_reset tcp_v6_send_reset")
role("COALESCE", "skb_try_coalesce", (1, 0))
stage("socket", "tcp_v4_do_rcv tcp_v6_do_rcv tcp_add_backlog tcp_check_req tcp_timewait_state_process")
stage("queued", "tcp_queue_rcv tcp_data_queue_ofo")
VALUED[COALESCED] = "a packet that is coalesced may pass its identity on to another"
URGENT.add("tcp_*")
HELPERS.add("""tcp_filter *_inbound_hash *_md5_* tcp_ao_* psp_* *_fill_cb *_restore_cb *_parse_options
    *_options_write *_init_seq *_init_ts_off *_init_seq_and_ts_off tcp_rate_* tcp_event_* tcp_ack tcp_ack_*
    tcp_update_* tcp_rack_* tcp_ecn_* tcp_data_ecn_* tcp_urg tcp_validate_incoming tcp_grow_window
    tcp_measure_rcv_mss tcp_init_* tcp_set_skb_* tcp_skb_* tcp_mtu* tcp_small_queue_check tcp_rcv_rtt_*
    tcp_clean_rtx_queue tcp_rbtree_insert tcp_openreq_init* tcp_try_fastopen tcp_fastopen_*
    tcp_rcv_fastopen_synack *_route_req *_accecn_* tcp_finish_connect tcp_wmem_free_skb tcp_stream_alloc_skb
    tcp_create_openreq_child tcp_try_rmem_schedule""")

ACCEPT_QUEUE_FULL = Cause(
    "accept-queue-full",
    "because the accept queue is full",
    "The process does not accept connections as fast as they arrive.",
    "ss -lnt; sysctl net.core.somaxconn",
    reasons="TCP_LISTEN_OVERFLOW",
)
Cause(
    "tcp-duplicate",
    "as a duplicate",
    "TCP already had this; that is harmless unless it is frequent.",
    reasons="TCP_OLD_DATA TCP_OLD_ACK TCP_OLD_SEQUENCE TCP_OFOMERGE TCP_TOO_OLD_ACK TCP_RFC7323_PAWS_ACK",
)
Cause(
    "tcp-invalid",
    "by TCP",
    "Its flags, sequence numbers or timestamp do not fit the connection, as happens behind NAT.",
    "ss -tin; nstat -az | grep TcpExt",
    reasons="""TCP_FLAGS TCP_INVALID_SEQUENCE TCP_INVALID_END_SEQUENCE TCP_INVALID_ACK_SEQUENCE
    TCP_INVALID_SYN TCP_OVERWINDOW TCP_ACK_UNSENT_DATA TCP_RFC7323_PAWS TCP_RFC7323_TW_PAWS TCP_RFC7323_TSECR
    TCP_MINTTL""",
)
Cause(
    "tcp-authentication",
    "for a wrong TCP signature",
    "Its MD5 or AO signature is missing, unexpected or wrong.",
    "ss -tin",
    reasons="TCP_MD5* TCP_AO*",
)


@explains(reasons=NO_REASON, needs=[REQUEST, REQUEST_TAKEN], silent=True)
def by_a_full_listener(case: Case) -> Diagnosis | None:
    """A listener frees a SYN in the same way whether it answers or not."""
    if not (case.arrival and case.arrival.accept_queue_full):
        return None
    since = case.functions[case.arrival.hop :]
    return (
        ACCEPT_QUEUE_FULL()
        if case.drop or (REQUEST.any_of(since) and not REQUEST_TAKEN.any_of(since))
        else None
    )


@excuses
def ended_its_connection(case: Case) -> bool:
    return case.reason == "TCP_RESET" and "tcp_reset" in case.tail


@excuses
def came_in_time_wait(case: Case) -> bool:
    return case.reason in CLEANUP_REASONS and "tcp_timewait_state_process" in case.tail
