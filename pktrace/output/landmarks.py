"""Cuts a path of some hundred hops down to the few that say where the packet went."""

from __future__ import annotations

import fnmatch
import re
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pktrace.model import Leg
from pktrace.output.base import FunctionFilter

# Hops that tell nothing about a packet's way, by the reason why. Leading underscores are ignored in
# matching. A function that is not listed is shown, so an unusual path never looks ordinary.
NOISE = {
    "handles the buffer, not the packet": """
        skb_* pskb_* *_skb_cb *alloc_skb* *build_skb* copy_skb_header *_copy_metadata *_pull *_pull_*
        *_headroom *_may_pull *_set_owner* sk_skb_reason_drop *kfree_skb* consume_skb *_consume_skb*
        napi_skb_* napi_reuse_skb *_wfree *_rfree sock_efree sock_edemux sock_pfree *_destructor
        *_destruct_skb *_rmem_* *_mem_schedule *_getfrag ip_frag_init ip_fraglist_* ip6_fraglist_*""",
    "asks a security module or a socket filter": """
        security_* selinux_* apparmor_* aa_* smack_* netlbl_* bpf_lsm_* cgroup_bpf_* sk_filter*
        *_filter_trim_cap tcp_filter *_policy_check* *xfrm_decode_session *_inbound_hash *_md5_* tcp_ao_*
        psp_*""",
    "is a helper that a BPF program called": "bpf_*",
    "computes a checksum or a hash": "*csum* *checksum* *_send_check *_hash *_hash_* *flow_dissect*",
    "parses or fills in a header": """
        eth_type_trans eth_header* eth_gro_* *_fill_cb *_restore_cb *_parse_options *_options_write
        *_options *_find_hdr *_skip_exthdr *_pktinfo_prepare *_cmsg_* *_recv_*_ctl *_recv_cmsgs
        *_recv_timestamp *_tstamp* *_network_protocol ipv4_dst_check *_dst_hoplimit *_init_seq
        *_init_ts_off *_init_seq_and_ts_off""",
    "picks a queue or checks offloads": """
        *_pick_tx *_select_queue *_features *_features_check validate_xmit_* qdisc_pkt_len_* get_rps_cpu
        *_xmit_check dev_qdisc_enqueue is_skb_forwardable""",
    "passes the packet from a device to the stack": """
        dev_forward_skb* netif_rx_internal enqueue_to_backlog netif_receive_skb_* dev_hard_start_xmit
        net_dev_start_xmit dev_gro_receive *_gro_complete gro_receive_skb""",
    "is a step inside the landmark before it": """
        *_rcv_core *_rcv_finish *_rcv_finish_core *_forward_finish *_deliver_finish ip6_input_finish
        *_protocol_deliver_rcu ip_finish_output ip6_finish_output ip_route_input_slow ip_route_input_rcu
        *mkroute_input ip_route_use_hint *fib_validate_source fib6_* ip6_pol_route* ip6_route_input_lookup
        *_unicast_rcv_skb *_queue_rcv_one_skb br_allowed_* br_do_* nbp_switchdev_* br_handle_vlan""",
    "looks for a socket, for every packet": """
        *_early_demux raw_local_deliver raw6_local_deliver raw_v4_input *_lib_lookup* *_lookup_listener
        *_lhash2_lookup *_lookup_reuseport *_lookup_run_sk_lookup *_steal_sock *_sk_rx_dst_set""",
    "is a step inside nf_hook_slow": """
        nft_* nf_conntrack_* nf_ct_* nf_confirm nf_nat_* *_conntrack_in *_conntrack_local
        *_conntrack_defrag ipv6_defrag *_manip_pkt *_pkt_to_tuple *get_l4proto resolve_normal_ct
        init_conntrack nf_route_table_* ip_sabotage_in *_mt *_mt_v? *table_*_hook""",
    "prepares an ICMP error, or passes one on": """
        ip_options_echo icmp_route_lookup icmpv6_route_lookup fib_select_path ip_route_output_key_hash*
        raw_icmp_error raw6_icmp_error icmp_socket_deliver ping_lookup ping_err icmp_err""",
    "is TCP's bookkeeping": """
        tcp_rate_* tcp_event_* tcp_ack tcp_ack_* tcp_update_* tcp_rack_* tcp_ecn_* tcp_data_ecn_* tcp_urg
        tcp_validate_incoming tcp_grow_window tcp_measure_rcv_mss tcp_init_* tcp_set_skb_* tcp_skb_*
        tcp_mtu* tcp_small_queue_check tcp_rcv_rtt_* tcp_clean_rtx_queue tcp_rbtree_insert
        tcp_openreq_init* tcp_try_fastopen tcp_fastopen_* tcp_rcv_fastopen_synack *_route_req *_accecn_*
        tcp_finish_connect tcp_wmem_free_skb tcp_stream_alloc_skb tcp_create_openreq_child
        tcp_try_rmem_schedule""",
}

_NOISE = re.compile("|".join(fnmatch.translate(glob) for globs in NOISE.values() for glob in globs.split()))


@lru_cache(maxsize=8192)
def is_landmark(function: str) -> bool:
    if function.startswith(("tc:", "xdp:")):
        return True
    return not _NOISE.match(function.lstrip("_").partition(".")[0])


class Outline(NamedTuple):
    """The part of a path that is shown. Calls of one function in a row are one name with a count."""

    legs: tuple[Leg, ...]
    hidden: int


def join_unplaced(legs: tuple[Leg, ...]) -> list[Leg]:
    """Joins hops without a device to the leg beside them: a packet has none while a socket holds it."""
    joined: list[Leg] = []
    for leg in legs:
        last = joined[-1] if joined else None
        if last and _agree(last.netns, leg.netns) and _agree(last.dev, leg.dev):
            joined[-1] = Leg(
                last.netns or leg.netns, last.dev or leg.dev, last.start, last.functions + leg.functions
            )
        else:
            joined.append(leg)
    return joined


def _agree(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def outline(
    legs: tuple[Leg, ...], keep: str | None = None, functions: FunctionFilter | None = None
) -> Outline:
    """The hops that `functions` picks; without it, the landmarks and the function `keep`."""
    shown = []
    hidden = 0
    for leg in join_unplaced(legs):
        if functions:
            names = [name for name in leg.functions if functions(name)]
        else:
            names = [name for name in leg.functions if name == keep or is_landmark(name)]
            names = names or list(leg.functions[:1])  # the packet was there, so the leg stays
        hidden += len(leg.functions) - len(names)
        if names:
            runs = ((name, len(list(run))) for name, run in groupby(names))
            shown.append(
                leg._replace(functions=tuple(name if n == 1 else f"{name} ×{n}" for name, n in runs))
            )
    return Outline(tuple(shown), hidden)
