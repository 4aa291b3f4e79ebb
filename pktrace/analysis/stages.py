"""How far a packet had got, judged by the last function on its path that marks a stage."""

from __future__ import annotations

from collections.abc import Sequence

_FUNCTIONS = {
    "network": "ip_rcv ip_rcv_core ipv6_rcv ip6_rcv_core __ip_local_out __ip6_local_out ip_output ip6_output "
    "ip_forward ip6_forward ip_local_deliver ip6_input ip_protocol_deliver_rcu ip6_protocol_deliver_rcu "
    "ip_finish_output2 ip6_finish_output2 __dev_queue_xmit br_handle_frame br_handle_frame_finish "
    "br_dev_xmit "
    "xfrm_input xfrm_output netif_receive_skb napi_gro_receive_entry napi_gro_frags_entry __dev_forward_skb "
    "__dev_forward_skb2 veth_xdp_rcv_skb vxlan_rcv geneve_udp_encap_recv wg_receive xfrm4_udp_encap_rcv",
    "backlog": "enqueue_to_backlog netif_rx_internal __netif_rx netif_rx gro_cells_receive",
    "gro": "dev_gro_receive",
    "neighbour": "neigh_resolve_output __neigh_event_send",
    "qdisc": "dev_qdisc_enqueue",
    "transmit": "net_dev_start_xmit dev_hard_start_xmit __dev_direct_xmit",
    "reassembly": "ip_defrag ipv6_frag_rcv nf_ct_frag6_gather inet_frag_queue_insert",
    "nfqueue": "nf_queue",
    # Waiting in a socket for its reader.
    "queued": "__udp_enqueue_schedule_skb __sock_queue_rcv_skb tcp_queue_rcv tcp_data_queue_ofo",
    "socket": "tcp_v4_do_rcv tcp_v6_do_rcv tcp_add_backlog tcp_check_req tcp_timewait_state_process sctp_rcv "
    "sock_queue_err_skb",
    "tap": "packet_rcv tpacket_rcv packet_rcv_spkt",
    "kernel": "icmp_rcv icmpv6_rcv arp_rcv arp_process igmp_rcv ndisc_rcv wg_packet_handshake_receive",
}
STAGES = {function: stage for stage, functions in _FUNCTIONS.items() for function in functions.split()}
READS = frozenset(
    (
        "skb_consume_udp",
        "__skb_datagram_iter",
        "skb_copy_datagram_iter",
        "skb_splice_bits",
        "skb_attempt_defer_free",
    )
)
_QDISC_KINDS = (
    "bfifo cake cbq cbs choke codel drr dsmark dualpi2 etf ets fq fq_codel fq_pie gred hfsc hhf htb"
)
_QDISC_KINDS += (
    " multiq netem noop pfifo pfifo_fast pfifo_tail pie plug prio qfq red sfb sfq skbprio taprio tbf teql"
)
_QDISCS = {
    f"{kind}{ending}": kind for kind in _QDISC_KINDS.split() for ending in ("_enqueue", "_qdisc_enqueue")
}


def last_stage(functions: Sequence[str]) -> tuple[str | None, int]:
    """The stage, and the hop that marks it."""
    for at in range(len(functions) - 1, -1, -1):
        stage = STAGES.get(functions[at]) or ("qdisc" if functions[at] in _QDISCS else None)
        if stage:
            return stage, at
    return None, 0


def qdiscs(functions: Sequence[str]) -> list[str]:
    """The kinds of qdisc that the packet entered on its last device, from the root down."""
    start = max((at for at, function in enumerate(functions) if function == "__dev_queue_xmit"), default=0)
    return list(dict.fromkeys(kind for kind in map(_QDISCS.get, functions[start:]) if kind))
