"""Sockets in general, and those for UDP, raw IP and captures."""

from __future__ import annotations

from itertools import takewhile

from pktrace.subsystems.core.skb import CLEANUP_REASONS, FREES_OF_PARTS
from pktrace.subsystems.framework.case import Case, word
from pktrace.subsystems.framework.declarations import (
    ANCHORS,
    BUSY,
    DROP,
    HELPERS,
    INCIDENTAL,
    NO_REASON,
    READS,
    STAGES,
    URGENT,
    Cause,
    Consulted,
    Evidence,
    NameSet,
    implied,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import not_a_drop

RAW_SOCKETS = Consulted("raw_local_deliver raw6_local_deliver")  # get every packet for this host
_SHARED = Evidence(DROP, has_a_clone="skb.cloned")
_DESCRIBES_FRAME = Consulted("*_header_parse")  # the last hop at which a capture's copy has its device
_EMPTIES_A_SOCKET = NameSet("sk_stream_kill_queues *_sock_destruct udp_destruct_common")
_CLOSING = NameSet("*purge* *destruct* *release* *kill_queues* *disconnect*")  # of anything

role("SOCKET", "sk_filter_trim_cap udp_queue_rcv_one_skb udpv6_queue_rcv_one_skb raw_rcv rawv6_rcv")
role("SOCKET", "__ping_queue_rcv_skb __sock_queue_rcv_skb sock_queue_err_skb")
role("READ", "skb_consume_udp __skb_datagram_iter skb_splice_bits")
stage("queued", "__udp_enqueue_schedule_skb __sock_queue_rcv_skb")
stage("socket", "sctp_rcv sock_queue_err_skb")
stage("tap", "packet_rcv tpacket_rcv packet_rcv_spkt")
COPIES = Consulted("skb_consume_udp __skb_datagram_iter skb_copy_datagram_iter skb_splice_bits")
READS.add(" ".join(COPIES.exact) + " skb_attempt_defer_free")
_RELEASED = Evidence("sock_rfree", shutdown="skb.sk.sk_shutdown")
_SHUT_DOWN_BOTH_WAYS = 3
ANCHORS.add(" ".join(RAW_SOCKETS.exact) + " __udp_enqueue_schedule_skb")
implied("skb_copy_datagram_iter", by="__skb_datagram_iter")
URGENT.add("udp* __udp*")
BUSY.add("udp_queue_rcv_one_skb sk_filter_trim_cap skb_consume_udp __skb_datagram_iter")
HELPERS.add("""security_* selinux_* apparmor_* aa_* smack_* netlbl_* cgroup_bpf_* sk_filter* *_filter_trim_cap
    *_pktinfo_prepare *_cmsg_* *_recv_*_ctl *_recv_cmsgs *_recv_timestamp *_unicast_rcv_skb
    *_queue_rcv_one_skb *_early_demux raw_local_deliver raw6_local_deliver raw_v4_input *_lib_lookup*
    *_lookup_listener *_lhash2_lookup *_lookup_reuseport *_lookup_run_sk_lookup *_steal_sock
    *_sk_rx_dst_set""")
INCIDENTAL.add("""*_queue_rcv_skb sock_queue_rcv_skb_reason udp_enqueue_schedule_skb udp4_lib_rcv udp6_lib_rcv
    *_recv_ctl""")

NO_SOCKET = Cause(
    "no-socket",
    "because no socket listens",
    "No socket took this {proto} packet for {dst}.",
    "ss -lntup",
    reasons="NO_SOCKET",
    places="""__udp4_lib_rcv __udp6_lib_rcv udp_rcv udpv6_rcv __udp4_lib_mcast_deliver
    __udp6_lib_mcast_deliver""",
)
Cause(
    "receive-buffer-full",
    "because the receive buffer is full",
    "The process does not read as fast as packets arrive. Unless it sets SO_RCVBUF, the buffer's size comes "
    "from {default_buffer}.",
    "ss -ntuam; sysctl net.ipv4.tcp_rmem; host: sysctl net.core.rmem_default net.core.rmem_max",
    reasons="SOCKET_RCVBUFF SOCKET_BACKLOG TCP_ZEROWINDOW TCP_OFO_QUEUE_PRUNE",
)
Cause(
    "protocol-memory",
    "for lack of socket memory",
    "The protocol or the cgroup is at its limit.",
    "cat /proc/net/sockstat; host: sysctl net.ipv4.tcp_mem net.ipv4.udp_mem",
    reasons="PROTO_MEM",
)
FILTERED = Cause(
    "socket-filter",
    "by a socket's filter",
    "A socket filter, a cgroup program or a security module refused it.",
    "ss -ab; host: bpftool cgroup tree",
    reasons="SOCKET_FILTER BPF_CGROUP_EGRESS SECURITY_HOOK",
)
CLOSED = Cause(
    "socket-closed",
    "because its socket is closed",
    "The connection had ended.",
    "ss -tan",
    reasons="TCP_CLOSE TCP_ABORT_ON_DATA SOCKET_CLOSE",
)


@word
def default_buffer(case: Case) -> str:
    return "net.ipv4.tcp_rmem" if case.flow.proto == "tcp" else "net.core.rmem_default"


def was_read(case: Case) -> bool:
    """Newer kernels free what close() discards just as they free what was read without a copy."""
    if COPIES.any_of(case.tail):
        return True
    if not READS.any_of(case.tail):
        return False
    return not (seen := case.last(_RELEASED)) or seen.shutdown != _SHUT_DOWN_BOTH_WAYS


def copied_to_raw_socket(case: Case) -> bool:
    hop = case.latest(RAW_SOCKETS)
    if hop is not None and case.trail.may_lack_hops:
        return bool((seen := case.last(_SHARED)) and seen.has_a_clone)
    after = () if hop is None else case.functions[hop + 1 : hop + 4]
    return "skb_clone" in takewhile(lambda name: name not in STAGES, after)


def lay_in_a_receive_queue(case: Case) -> bool:
    """The place of its free shows that, also if the probe on its way in was skipped unnoticed."""
    if case.place not in _EMPTIES_A_SOCKET or "sock_queue_err_skb" in case.tail:
        return False
    return case.stage == "socket" or RAW_SOCKETS.any_of(case.tail)


@not_a_drop
def lay_in_a_socket_that_was_closed(case: Case) -> bool:
    if case.reason not in CLEANUP_REASONS or case.place in FREES_OF_PARTS:
        return False
    if case.stage is None:  # it came before the trace began
        return case.place in _EMPTIES_A_SOCKET
    return case.stage in ("queued", "tap") and (case.place in _CLOSING or case.reason != NO_REASON)
