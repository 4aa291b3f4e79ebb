"""pktrace's causes of drops in plain words, and which of the kernel's reasons mean which.

In the texts, {dev}, {src}, {dst}, {port}, {proto}, {mtu}, {ip} and {qdisc} stand for the packet's own.
"""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    headline: str  # completes "DROPPED in router ..."
    explanation: str
    check: str | None = None
    reasons: str = ""  # the kernel's, where the reason alone settles it


CAUSES = {
    # The firewall.
    "firewall-rule": Cause("by the firewall", ""),
    "firewall-policy": Cause("by the firewall's policy", "", "nft list ruleset"),
    "firewall": Cause(
        "by the firewall",
        "A netfilter hook dropped it, and no rule could be named.",
        "nft list ruleset; iptables-save",
    ),
    "firewall-legacy": Cause(
        "by the firewall",
        "A rule or policy of iptables-legacy dropped it; its counters show which.",
        "iptables-legacy -t {table} -L -nv",
    ),
    "conntrack-full": Cause(
        "because the connection tracking table is full",
        "A new connection could not be tracked.",
        "sysctl net.netfilter.nf_conntrack_count net.netfilter.nf_conntrack_max",
    ),
    "conntrack": Cause(
        "by connection tracking", "Its connection could not be entered or translated.", "conntrack -S"
    ),
    "no-backend": Cause(
        "because the service has no back end", "IPVS found no server for {dst}.", "ipvsadm -Ln"
    ),
    "nfqueue": Cause(
        "by a netfilter queue",
        "Its program refused it, or none listens.",
        "cat /proc/net/netfilter/nfnetlink_queue",
    ),
    # Routing.
    "no-route": Cause(
        "for lack of a route",
        "No route leads to {dst}.",
        "{ip} route get {dst}",
        "IP_INNOROUTES IP_OUTNOROUTES",
    ),
    "blackhole-route": Cause(
        "by a blackhole route", "The route to {dst} discards packets.", "{ip} route show type blackhole"
    ),
    "unreachable-route": Cause(
        "by a rejecting route",
        "The route to {dst} is of type unreachable or prohibit.",
        "{ip} route show match {dst}",
    ),
    "forwarding-off": Cause(
        "because forwarding is off",
        "{dst} is not a local address, and {dev} does not forward.",
        "sysctl {forwarding}",
    ),
    "rp-filter": Cause(
        "by the reverse path filter",
        "The route back to {src} does not go through {dev}.",
        "sysctl net.ipv4.conf.all.rp_filter net.ipv4.conf.{dev}.rp_filter; ip route get {src}",
        "IP_RPFILTER",
    ),
    "martian": Cause(
        "for an impossible address",
        "A packet from {src} to {dst} cannot come from outside.",
        "sysctl net.ipv4.conf.{dev}.accept_local net.ipv4.conf.{dev}.route_localnet",
        "IP_LOCAL_SOURCE IP_INVALID_SOURCE IP_INVALID_DEST IP_LOCALNET IP_INADDRERRORS",
    ),
    "ttl-exceeded": Cause(
        "because its TTL ran out",
        "It was sent with a low TTL, or is caught in a loop.",
        "{ip} route get {dst}",
    ),
    "too-big": Cause(
        "for being too large",
        "It is longer than the MTU of {mtu}, and may not be fragmented.",
        "ip link; {ip} route get {dst}",
        "PKT_TOO_BIG",
    ),
    "neighbour-failed": Cause(
        "because the next hop did not answer",
        "Nobody on {dev} gave a link address for the way to {dst}.",
        "ip neigh show dev {dev}",
        "NEIGH_FAILED NEIGH_DEAD",
    ),
    "neighbour-queue-full": Cause(
        "while waiting for the next hop's address",
        "Too many packets were waiting for it.",
        "ip neigh show dev {dev}; sysctl net.ipv4.neigh.{dev}.unres_qlen_bytes",
        "NEIGH_QUEUEFULL",
    ),
    "neighbour-table-full": Cause(
        "because the neighbour table is full",
        "No entry could be made for the next hop.",
        "sysctl net.ipv4.neigh.default.gc_thresh3",
        "NEIGH_CREATEFAIL",
    ),
    "ipsec-policy": Cause(
        "by an IPsec policy",
        "It lacks the protection that a policy demands.",
        "ip xfrm policy; cat /proc/net/xfrm_stat",
        "XFRM_POLICY",
    ),
    "ipsec": Cause(
        "by IPsec", "No state fits it, or its check failed.", "ip -s xfrm state; cat /proc/net/xfrm_stat"
    ),
    "wireguard": Cause(
        "by WireGuard", "No peer allows its address, or the peer has no endpoint or no key yet.", "wg show"
    ),
    "ipv6-off": Cause(
        "because IPv6 is off",
        "IPv6 is disabled on {dev}.",
        "sysctl net.ipv6.conf.{dev}.disable_ipv6",
        "IPV6DISABLED",
    ),
    "not-subscribed": Cause(
        "because nobody listens to its group", "{dev} has not joined {dst}.", "ip maddr show dev {dev}"
    ),
    # Sockets.
    "no-socket": Cause(
        "because no socket listens", "Nothing is bound to {proto} {port} on {dst}.", "ss -lntup", "NO_SOCKET"
    ),
    "receive-buffer-full": Cause(
        "because the receive buffer is full",
        "The process does not read as fast as packets arrive.",
        "ss -ntuam; sysctl net.core.rmem_default net.core.rmem_max",
        "SOCKET_RCVBUFF SOCKET_BACKLOG TCP_ZEROWINDOW TCP_OFO_DROP TCP_OFO_QUEUE_PRUNE",
    ),
    "accept-queue-full": Cause(
        "because the accept queue is full",
        "The process does not accept connections as fast as they arrive.",
        "ss -lnt; sysctl net.core.somaxconn",
        "TCP_LISTEN_OVERFLOW",
    ),
    "protocol-memory": Cause(
        "for lack of socket memory",
        "The protocol or the cgroup is at its limit.",
        "cat /proc/net/sockstat; sysctl net.ipv4.tcp_mem net.ipv4.udp_mem",
        "PROTO_MEM",
    ),
    "socket-filter": Cause(
        "by a socket's filter",
        "A socket filter, a cgroup program or a security module refused it.",
        "ss -ab; bpftool cgroup tree",
        "SOCKET_FILTER BPF_CGROUP_EGRESS SECURITY_HOOK",
    ),
    "socket-closed": Cause(
        "because its socket is closed",
        "The connection had ended.",
        "ss -tan",
        "TCP_CLOSE TCP_ABORT_ON_DATA SOCKET_CLOSE",
    ),
    "bad-checksum": Cause(
        "for a bad checksum",
        "It was damaged, or a checksum that was left to offloading was never filled in.",
        "ethtool -k on the sender; nstat -az | grep Csum",
        "TCP_CSUM UDP_CSUM IP_CSUM ICMP_CSUM SKB_CSUM",
    ),
    "tcp-duplicate": Cause(
        "as a duplicate",
        "TCP already had this; that is harmless unless it is frequent.",
        None,
        "TCP_OLD_DATA TCP_OLD_ACK TCP_OLD_SEQUENCE TCP_OFOMERGE TCP_TOO_OLD_ACK TCP_RFC7323_PAWS_ACK",
    ),
    "tcp-invalid": Cause(
        "by TCP",
        "Its flags, sequence numbers or timestamp do not fit the connection, as happens behind NAT.",
        "ss -tin; nstat -az | grep TcpExt",
        "TCP_FLAGS TCP_INVALID_SEQUENCE TCP_INVALID_END_SEQUENCE TCP_INVALID_ACK_SEQUENCE TCP_INVALID_SYN "
        "TCP_OVERWINDOW TCP_ACK_UNSENT_DATA TCP_RFC7323_PAWS TCP_RFC7323_TW_PAWS TCP_RFC7323_TSECR "
        "TCP_MINTTL",
    ),
    "tcp-authentication": Cause(
        "for a wrong TCP signature",
        "Its MD5 or AO signature is missing, unexpected or wrong.",
        "ss -tin",
        "TCP_MD5NOTFOUND TCP_MD5UNEXPECTED TCP_MD5FAILURE TCP_AONOTFOUND TCP_AOUNEXPECTED "
        "TCP_AOKEYNOTFOUND TCP_AOFAILURE",
    ),
    # Devices and queues.
    "qdisc": Cause(
        "by the qdisc {qdisc} on {dev}",
        "The queue is full, or it drops on purpose.",
        "tc -s qdisc show dev {dev}",
        "QDISC_DROP QDISC_OVERLIMIT QDISC_CONGESTED QDISC_BURST_DROP CAKE_FLOOD FQ_BAND_LIMIT "
        "FQ_HORIZON_LIMIT FQ_FLOW_LIMIT",
    ),
    "tc-action": Cause(
        "by a tc filter on {dev}",
        "A filter's action dropped it.",
        "tc -s filter show dev {dev} ingress; tc -s filter show dev {dev} egress",
        "TC_INGRESS TC_EGRESS TC_COOKIE_ERROR TC_CHAIN_NOTFOUND TC_RECLASSIFY_LOOP",
    ),
    "tc-program": Cause("by a tc program on {dev}", "", "bpftool net show dev {dev}"),
    "xdp-program": Cause("by an XDP program on {dev}", "", "bpftool net show dev {dev}", "XDP"),
    "backlog-full": Cause(
        "because the CPU's backlog is full",
        "Packets arrive faster than this CPU handles them.",
        "sysctl net.core.netdev_max_backlog",
        "CPU_BACKLOG",
    ),
    "ring-full": Cause(
        "because the ring of {dev} is full",
        "Its reader is too slow.",
        "ip -s link show dev {dev}",
        "FULL_RING",
    ),
    "device-down": Cause(
        "because {dev} is down",
        "The device or its peer is down, or has no carrier.",
        "ip link show dev {dev}",
        "DEV_READY",
    ),
    "peer-refused": Cause(
        "by the other end of {dev}",
        "The peer is down, or its MTU is too small.",
        "ip -s link show dev {dev}, and its peer",
    ),
    "other-host": Cause(
        "because it is for another host",
        "Its Ethernet address is not that of {dev}, or its VLAN has no device.",
        "ip -d link; ip neigh on the sender",
        "OTHERHOST",
    ),
    "no-protocol": Cause(
        "because nothing handles its protocol",
        "Its module is not loaded, or it is for user space alone.",
        "cat /proc/net/ptype",
        "UNHANDLED_PROTO IP_NOPROTO",
    ),
    "no-target": Cause(
        "for lack of a port to send it to",
        "The bridge or tunnel has no usable port or remote for it.",
        "bridge link; bridge fdb",
        "NO_TX_TARGET VXLAN_NO_REMOTE BRIDGE_INGRESS_STP_STATE",
    ),
    "unknown-vni": Cause(
        "for an unknown VNI",
        "No VXLAN device has its number.",
        "ip -d link show type vxlan",
        "VXLAN_VNI_NOT_FOUND",
    ),
    "reassembly-failed": Cause(
        "because its datagram was never whole",
        "Another fragment is missing, repeated or overlapping.",
        "nstat -az | grep Reasm; sysctl net.ipv4.ipfrag_time",
        "FRAG_REASM_TIMEOUT FRAG_TOO_FAR DUP_FRAG",
    ),
    "malformed": Cause(
        "as malformed",
        "A header is cut short or invalid.",
        None,
        "PKT_TOO_SMALL IP_INHDR HDR_TRUNC DEV_HDR INVALID_PROTO IPV6_BAD_EXTHDR VXLAN_INVALID_HDR "
        "MAC_INVALID_SOURCE",
    ),
    "no-memory": Cause(
        "for lack of memory", "An allocation failed.", "dmesg; cat /proc/meminfo", "NOMEM PFMEMALLOC"
    ),
    "purged": Cause(
        "with the rest of its queue", "The socket or device that held it went away.", None, "QUEUE_PURGE"
    ),
    "other": Cause("", ""),
    "unspecified": Cause("", "The kernel gives no reason; the place and the last hops are the clue."),
}

BY_REASON = {reason: name for name, cause in CAUSES.items() for reason in cause.reasons.split()}

# Where the kernel gives no reason, the function that dropped it may.
BY_FUNCTION = {
    "__udp4_lib_rcv": "no-socket",
    "__udp6_lib_rcv": "no-socket",
    "udp_recvmsg": "bad-checksum",
    "udpv6_recvmsg": "bad-checksum",
    "__first_packet_length": "bad-checksum",
    "first_packet_length": "bad-checksum",
    "dst_discard": "blackhole-route",
    "dst_discard_out": "blackhole-route",
    "ip_fragment": "too-big",
    "ip6_fragment": "too-big",
    "ip6_mc_input": "not-subscribed",
    "arp_error_report": "neighbour-failed",
    "ndisc_error_report": "neighbour-failed",
    "xfrm_input": "ipsec",
    "xfrm_output": "ipsec",
    "xfrm_output_resume": "ipsec",
    "wg_xmit": "wireguard",
    "wg_packet_purge_staged_packets": "wireguard",
    "noop_enqueue": "device-down",
    "veth_xmit": "peer-refused",
    "__dev_forward_skb2": "peer-refused",
    "__dev_forward_skb": "peer-refused",
    "br_flood": "no-target",
    "br_forward": "no-target",
    "inet_frag_rbtree_purge": "reassembly-failed",
    "nf_reinject": "nfqueue",
    "nf_queue": "nfqueue",
}
