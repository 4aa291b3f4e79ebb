"""Network devices: how packets pass between them and the stack, with the offloads on the way."""

from pktrace.subsystems.declarations import CUTS, HELPERS, URGENT, VALUED, Cause, return_codes, role, stage

# These gates are tracepoints, which see each packet of a list, and which no probe can hide.
TRACEPOINT_GATES = {
    "net_dev_start_xmit": "GATE_TRANSMIT",  # after tc, and after segmentation
    "netif_receive_skb": "GATE_RECEIVE",
    "napi_gro_receive_entry": "GATE_RECEIVE",
    "napi_gro_frags_entry": "GATE_FRAGS",
}
CAME_UP = "dev_activate"  # takes no skb
TRANSMIT_CODES = dict(enumerate(("NET_XMIT_SUCCESS", "NET_XMIT_DROP", "NET_XMIT_CN")))

role("GATE_TRANSMIT", "__dev_queue_xmit __dev_direct_xmit")  # packet sockets and AF_XDP bypass the queue
role("GRO", "skb_gro_receive skb_gro_receive_list", (1, 0))
stage("network", "__dev_queue_xmit netif_receive_skb napi_gro_receive_entry napi_gro_frags_entry")
stage("network", "__dev_forward_skb __dev_forward_skb2 veth_xdp_rcv_skb")
stage("backlog", "enqueue_to_backlog netif_rx_internal __netif_rx netif_rx gro_cells_receive")
stage("gro", "dev_gro_receive")
stage("transmit", "net_dev_start_xmit dev_hard_start_xmit __dev_direct_xmit")
return_codes("__dev_queue_xmit ip_output ip6_output ip_local_out ip6_local_out", TRANSMIT_CODES, 0x0F)
return_codes("*ip_finish_output* *ip6_finish_output* neigh_*_output", TRANSMIT_CODES, 0x0F)
return_codes(
    "*netif_rx netif_rx_internal enqueue_to_backlog *netif_receive_skb* ip_rcv ipv6_rcv arp_rcv",
    {0: "NET_RX_SUCCESS", 1: "NET_RX_DROP"},
)

VALUED["napi_skb_free_stolen_head"] = "a packet that GRO merges may pass its identity on to another"
CUTS.add("skb_segment skb_segment_list")
URGENT.add("dev_* netif* __netif*")
HELPERS.add("""eth_type_trans eth_header* eth_gro_* *_pick_tx *_select_queue *_features *_features_check
    validate_xmit_* get_rps_cpu *_xmit_check is_skb_forwardable dev_forward_skb* netif_rx_internal
    enqueue_to_backlog netif_receive_skb_* dev_hard_start_xmit net_dev_start_xmit dev_gro_receive
    *_gro_complete gro_receive_skb""")

Cause(
    "backlog-full",
    "because the CPU's backlog is full",
    "Packets arrive faster than this CPU handles them.",
    "host: sysctl net.core.netdev_max_backlog",
    reasons="CPU_BACKLOG",
)
Cause(
    "ring-full",
    "because the ring of {dev} is full",
    "Its reader is too slow.",
    "ip -s link show dev {dev}",
    reasons="FULL_RING",
)
Cause(
    "device-down",
    "because {dev} is down",
    "The device or its peer is down, or has no carrier.",
    "ip link show dev {dev}",
    reasons="DEV_READY",
    places="noop_enqueue",
)
Cause(
    "peer-refused",
    "by the other end of {dev}",
    "The peer is down, or its MTU is too small.",
    "ip -s link show dev {dev}",
    places="veth_xmit __dev_forward_skb2 __dev_forward_skb",
)
Cause(
    "other-host",
    "because it is for another host",
    "Its Ethernet address is not that of {dev}, or its VLAN has no device.",
    "ip -d link show dev {dev}",
    reasons="OTHERHOST",
)
Cause(
    "no-protocol",
    "because nothing handles its protocol",
    "Its module is not loaded, or it is for user space alone.",
    "cat /proc/net/ptype",
    reasons="UNHANDLED_PROTO IP_NOPROTO",
)
