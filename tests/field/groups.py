"""The selftests that `./check field` runs: short shell scripts that pass with Debian 12's tools.

Each group has the modules that its tests load, and the tests with their arguments.
"""

_NETFILTER = "nf_tables nft_compat nft_ct nft_nat nft_masq nft_chain_nat nf_conntrack_netlink"
_TC = "sch_ingress cls_flower cls_matchall act_gact act_mirred"

GROUPS = {
    "net": (
        f"""veth bridge vrf vxlan dummy bonding esp4 esp6 xfrm_user xfrm_interface ip6_gre cls_basic sch_netem
        xt_mark {_TC} {_NETFILTER}""",
        [
            "net/arp_ndisc_evict_nocarrier.sh",
            "net/fib_nexthop_nongw.sh",
            "net/fib_tests.sh -t rp_filter",
            "net/icmp.sh",
            "net/ip6_gre_headroom.sh",
            "net/pmtu.sh pmtu_ipv4_exception",
            "net/route_localnet.sh",
            "net/test_vxlan_under_vrf.sh",
            "net/vrf-xfrm-tests.sh",
            "drivers/net/bonding/bond-arp-interval-causes-panic.sh",
            "drivers/net/bonding/bond-lladdr-target.sh",
        ],
    ),
    "forwarding": (
        f"veth bridge vrf 8021q act_vlan xfrm_user {_TC}",
        [
            "net/forwarding/bridge_locked_port.sh",
            "net/forwarding/bridge_port_isolation.sh",
            "net/forwarding/bridge_sticky_fdb.sh",
            "net/forwarding/ip6_forward_instats_vrf.sh",
            "net/forwarding/router_broadcast.sh",
            "net/forwarding/tc_chains.sh",
            "net/forwarding/tc_flower_router.sh",
            "net/forwarding/tc_shblocks.sh",
            "net/forwarding/tc_vlan_modify.sh",
        ],
    ),
    "netfilter": (
        f"""veth bridge vrf 8021q dummy ipip vxlan nft_redir nft_fib_inet nft_log nf_log_syslog
        iptable_raw ip6table_raw ipt_rpfilter ip6t_rpfilter xt_conntrack xt_string xt_tcpudp
        tcp_diag udp_diag nf_conntrack_ftp {_NETFILTER}""",
        [
            "net/netfilter/conntrack_icmp_related.sh",
            "net/netfilter/conntrack_ipip_mtu.sh",
            "net/netfilter/conntrack_tcp_unreplied.sh",
            "net/netfilter/conntrack_vrf.sh",
            "net/netfilter/nft_conntrack_helper.sh",
            "net/netfilter/nft_fib.sh",
            "net/netfilter/nft_meta.sh",
            "net/netfilter/rpath.sh",
            "net/netfilter/xt_string.sh",
            "net/netfilter/vxlan_mtu_frag.sh",  # last, because it leaves br_netfilter loaded
        ],
    ),
}
