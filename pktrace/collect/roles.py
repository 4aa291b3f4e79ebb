"""What pktrace knows about particular kernel functions. bpf/settings.h says what each role does."""

from __future__ import annotations

# Filter gates: where a packet first has headers, or may just have been rewritten or unwrapped.
GATES = {
    "__ip_local_out": "GATE_LOCAL_OUT",
    "__ip6_local_out": "GATE_LOCAL_OUT",
    "ip6_output": "GATE_NETWORK",  # IPv6 TCP bypasses __ip6_local_out
    "nf_hook_slow": "GATE_NETWORK",  # sees what the hook before it has translated
    "ip_protocol_deliver_rcu": "GATE_NETWORK",  # after the last hook, reassembly and decryption
    "ip6_protocol_deliver_rcu": "GATE_NETWORK",
    "__dev_queue_xmit": "GATE_TRANSMIT",
    "__dev_direct_xmit": "GATE_TRANSMIT",  # packet sockets and AF_XDP bypass the queue
}

# The gates at a device are tracepoints, which see each packet of a list, and which no probe can hide.
TRACEPOINT_GATES = {
    "net_dev_start_xmit": "GATE_TRANSMIT",  # after tc, and after segmentation
    "netif_receive_skb": "GATE_RECEIVE",
    "napi_gro_receive_entry": "GATE_RECEIVE",
    "napi_gro_frags_entry": "GATE_FRAGS",
}

# Frees that no tracepoint reports. A missed one leaves a stale identity, so they avoid kprobes' shared guard.
SILENT_FREES = (
    "__kfree_skb",
    "kfree_skb_partial",
    "__napi_kfree_skb",
    "__kfree_skb_defer",
    "napi_skb_free_stolen_head",
    "napi_reuse_skb",
)

# Births: the role, then the positions of the old skb and the new.
BIRTHS = {
    "__copy_skb_header": ("COPY", 1, 0),  # clones, copies and GSO segments
    "ip_copy_metadata": ("FRAGMENT", 1, 0),
    "ip6_copy_metadata": ("FRAGMENT", 1, 0),
    "skb_split": ("SEGMENT", 0, 1),
}

# Their second skb is an earlier packet of the batch, which only lends its route.
NO_SECOND_SKB = ("ip_route_use_hint", "ip_rcv_finish_core")

# Merges: argument 1 may be merged into argument 0.
MERGES = {"skb_try_coalesce": "COALESCE", "skb_gro_receive": "GRO", "skb_gro_receive_list": "GRO"}

_BY_ROLE = {
    # So that a rewrite is shown near the hook that made it.
    "HEADERS": "ip_forward ip6_forward ip_local_deliver ip6_input ip_finish_output ip6_finish_output "
    "udpv6_rcv tcp_v6_rcv icmpv6_rcv",  # IPv6 reassembles after its last gate
    "FREE": " ".join(SILENT_FREES) + " skb_attempt_defer_free",
    "REASSEMBLE": "inet_frag_reasm_prepare",
    "ANSWER": "__icmp_send icmp6_send tcp_v4_send_reset tcp_v6_send_reset nf_send_reset nf_send_reset6 "
    "nf_reject_skb_v4_tcp_reset nf_reject_skb_v6_tcp_reset nf_reject_skb_v4_unreach nf_reject_skb_v6_unreach",
    "SOCKET": "sk_filter_trim_cap tcp_v4_do_rcv tcp_v6_do_rcv tcp_check_req tcp_timewait_state_process "
    "udp_queue_rcv_one_skb udpv6_queue_rcv_one_skb raw_rcv rawv6_rcv __ping_queue_rcv_skb "
    "__sock_queue_rcv_skb "
    "sock_queue_err_skb",
    "READ": "skb_consume_udp __skb_datagram_iter skb_splice_bits",
    "NFT_CHAIN": "nft_do_chain",
    # The expressions that can give a verdict.
    "NFT_EXPRESSION": "nft_immediate_eval nft_lookup_eval nft_target_eval_xt nft_target_eval_bridge "
    "nft_match_eval nft_match_large_eval nft_reject_inet_eval nft_reject_ipv4_eval nft_reject_ipv6_eval "
    "nft_reject_bridge_eval nft_reject_netdev_eval nft_nat_eval nft_nat_inet_eval nft_masq_eval "
    "nft_masq_ipv4_eval nft_masq_ipv6_eval nft_masq_inet_eval "
    "nft_redir_eval nft_queue_eval nft_queue_sreg_eval nft_synproxy_eval nft_connlimit_eval",
    "XTABLES": "ipt_do_table ip6t_do_table",
    "XDP": "veth_xdp_rcv_skb do_xdp_generic bpf_prog_run_generic_xdp",
    # Their skb is being built, is the memory of an earlier packet, or is on its way to be freed.
    "PASSIVE": "__build_skb_around build_skb_around __finalize_skb_around __skb_clone skb_morph "
    "skb_release_head_state skb_release_data skb_release_all",
}

ROLES = {
    **GATES,
    **MERGES,
    **{name: role for name, (role, _, _) in BIRTHS.items()},
    **{name: role for role, names in _BY_ROLE.items() for name in names.split()},
}

# A second chance if the probe on a free was skipped. They also end an exhaustive trace's mark on a dying skb.
LAST_FREES = ("kfree_skbmem", "napi_skb_cache_put")

# Without these, a trace would tell untruths, so it does not start.
ESSENTIAL = ("__kfree_skb", "__dev_queue_xmit")

# What is lost without a function that some kernels inline.
VALUED = {
    "__copy_skb_header": "clones, copies and segments are not tied to their parents",
    "napi_skb_free_stolen_head": "a packet that GRO merges may pass its identity on to another",
    "kfree_skb_partial": "a packet that is coalesced may pass its identity on to another",
    "__ip_local_out": "outgoing IPv4 packets are first seen at their device",
}

# A return probe would replace the return address that these report as the drop's place.
NO_RETURN_PROBE = frozenset(
    [
        "kfree_skb",
        "kfree_skb_reason",
        "sk_skb_reason_drop",
        "kfree_skb_list_reason",
        "consume_skb",
        "napi_consume_skb",
        "__consume_stateless_skb",
        "dev_kfree_skb_any_reason",
        "dev_kfree_skb_irq_reason",
        "__dev_kfree_skb_any",
        "__dev_kfree_skb_irq",
    ]
)

DENIED_PREFIXES = {
    "__traceiter_": "part of a tracepoint, and may get an skb that is already freed",
    "__probestub_": "part of a tracepoint, and never called",
    "__bpf_trace_": "part of a tracepoint, and may get an skb that is already freed",
    "perf_trace_": "part of a tracepoint, and may get an skb that is already freed",
    "trace_event_raw_event_": "part of a tracepoint, and may get an skb that is already freed",
    "bpf_lsm_": "an empty hook for BPF security modules, whose trampoline is theirs",
}

# Not skb functions. They tell the collector that a BPF program came or went, and that a device came up.
PROGRAMS_CHANGED = "perf_event_bpf_event"
DEVICE_CAME_UP = "dev_activate"

# One probe at a time is slow, so the functions with these beginnings go first.
MOST_USEFUL = (
    "ip_",
    "__ip",
    "ip6",
    "ipv6_",
    "tcp_",
    "udp",
    "__udp",
    "icmp",
    "arp_",
    "nf_",
    "dev_",
    "netif",
    "__netif",
)
