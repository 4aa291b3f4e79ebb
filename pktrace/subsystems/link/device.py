"""Network devices: how packets pass between them and the stack, with the offloads on the way."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case, word
from pktrace.subsystems.framework.declarations import (
    ANCHORS,
    BUSY,
    CUTS,
    DROP,
    HELPERS,
    INCIDENTAL,
    URGENT,
    VALUED,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    implied,
    return_codes,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.framework.wording import Verbatim

# These gates are tracepoints, which see each packet of a list, and which no probe can hide.
TRACEPOINT_GATES = {
    "net_dev_start_xmit": "GATE_TRANSMIT",  # after tc, and after segmentation
    "netif_receive_skb": "GATE_RECEIVE",
    "napi_gro_receive_entry": "GATE_RECEIVE",
    "napi_gro_frags_entry": "GATE_FRAGS",
}
CAME_UP = "dev_activate"  # takes no skb
GOT_ADDRESS = ("fib_add_ifaddr", "ipv6_dev_mc_inc")  # nor do these; the second joins its multicast group
TRANSMIT_CODES = dict(enumerate(("NET_XMIT_SUCCESS", "NET_XMIT_DROP", "NET_XMIT_CN")))

role("GATE_TRANSMIT", "__dev_queue_xmit __dev_direct_xmit")  # packet sockets and AF_XDP bypass the queue
role("GRO", "skb_gro_receive skb_gro_receive_list", (1, 0))
stage("network", "__dev_queue_xmit netif_receive_skb")
stage("network", "__dev_forward_skb __dev_forward_skb2 veth_xdp_rcv_skb")
stage("backlog", "enqueue_to_backlog netif_rx_internal __netif_rx netif_rx gro_cells_receive")
stage("gro", "napi_gro_receive_entry napi_gro_frags_entry dev_gro_receive")
ANCHORS.add("skb_gro_receive")
stage("transmit", "net_dev_start_xmit dev_hard_start_xmit __dev_direct_xmit")
implied("dev_hard_start_xmit", by="net_dev_start_xmit")
implied("__dev_forward_skb* enqueue_to_backlog netif_rx_internal *netif_rx", by="netif_receive_skb")
return_codes("__dev_queue_xmit ip_output ip6_output ip_local_out ip6_local_out", TRANSMIT_CODES, 0x0F)
return_codes("*ip_finish_output* *ip6_finish_output* neigh_*_output", TRANSMIT_CODES, 0x0F)
return_codes(
    "*netif_rx netif_rx_internal enqueue_to_backlog *netif_receive_skb* ip_rcv ipv6_rcv arp_rcv",
    {0: "NET_RX_SUCCESS", 1: "NET_RX_DROP"},
)

VALUED["napi_skb_free_stolen_head"] = "a packet that GRO merges may pass its identity on to another"
CUTS.add("skb_segment skb_segment_list")
URGENT.add("dev_* netif* __netif*")
BUSY.add("__dev_queue_xmit")
HELPERS.add("""eth_type_trans eth_header* eth_gro_* *_pick_tx *_select_queue *_features *_features_check
    validate_xmit_* get_rps_cpu *_xmit_check is_skb_forwardable dev_forward_skb* netif_rx_internal
    enqueue_to_backlog netif_receive_skb_* dev_hard_start_xmit net_dev_start_xmit dev_gro_receive
    *_gro_complete gro_receive_skb""")
INCIDENTAL.add("dev_queue_xmit netif_rx netif_receive_skb *_gro_receive gro_cells_receive *_hard_header")

RECEIVED = Consulted("netif_receive_skb")
PACKET_OTHERHOST = 3
FRAME_OVERHEAD = 18  # a frame may exceed the MTU by its Ethernet header and one VLAN tag
STATE = Evidence(
    DROP,
    dev_up="skb.dev.flags & 0x1",
    dev_no_carrier="skb.dev.state & 0x4",
    dev_kind="skb.dev.rtnl_link_ops.kind as string?",
)
SIZE = Evidence(DROP, dev_mtu="skb.dev.mtu")
ADDRESS = Evidence(
    DROP, dev_address="skb.dev.dev_addr as mac", dev_kind="skb.dev.rtnl_link_ops.kind as string?"
)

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
    "What reads that ring is too slow, or has stopped.",
    "ip -s link show dev {dev}",
    reasons="FULL_RING",
)
DOWN = Cause(
    "device-down",
    "because {dev} is down",
    "The device or its peer is down, or has no carrier.",
    "ip link show dev {dev}",
    reasons="DEV_READY",
    places="noop_enqueue",
)
PEER_REFUSED = Cause(
    "peer-refused",
    "by the other end of {dev}",
    "The trace does not show why. The usual reasons are that the peer is down, or that its MTU is too small.",
    "ip -s link show dev {dev}",
    places="veth_xmit __dev_forward_skb2 __dev_forward_skb",
)
OTHER_HOST = Cause(
    "other-host",
    "because it is for another host",
    "Its Ethernet address is not that of {dev}, or its VLAN has no device.",
    "ip -d link show dev {dev}",
    reasons="OTHERHOST",
)
Cause(
    "no-protocol",
    "because nothing handles its protocol",
    "That takes a module, a tunnel device or a program's socket.",
    "{protocol_handlers}",
    reasons="UNHANDLED_PROTO IP_NOPROTO",
)

SET_DOWN = DOWN.variant("set-down", "It is switched off. To turn it on: `ip link set dev {dev} up`.")
NO_CARRIER = DOWN.variant("no-carrier", "{dev} has no carrier{why}.", "ip -d link show dev {dev}")
STARTING = DOWN.variant(
    "not-ready",
    "Its link has only just come up, and its queue is not active yet.",
    headline="because {dev} is not ready",
)
WRONG_ADDRESS = OTHER_HOST.variant(
    "wrong-address", "The {frame} is for {wanted}, but {dev} in {netns} has {address}{others}."
)
MARKED_EARLIER = OTHER_HOST.variant(
    "marked-earlier",
    "The frame has the address of {dev}, {address}, but it was marked as another host's before it got there.",
)

_NO_CARRIER_MEANS = {
    "bridge": ": none of its ports is forwarding",
    "bond": ": too few of its ports are up",
    "tun": ": no program has it open",
    **dict.fromkeys(("vlan", "macvlan", "macvtap", "ipvlan"), ": its parent device is down or has none"),
}
_TUNNELS = ("vxlan", "geneve", "gretap", "ip6gretap", "erspan")
_MACVLAN = Consulted("macvlan_handle_frame")


@word
def protocol_handlers(case: Case) -> Verbatim:
    """The kernel lists its handlers only for Ethernet types. Above IP, there are the raw sockets to see."""
    is_above_ip = case.reason == "IP_NOPROTO" or case.place.startswith("icmp")
    return Verbatim("ss -wanp" if is_above_ip else "cat /proc/net/ptype")


def was_not_ready(case: Case) -> bool:
    """The kernel stops a device by giving it the qdisc noop."""
    is_noop = case.reason != "QUEUE_PURGE" and "noop_enqueue" in case.tail
    return is_noop or (
        case.reason == "DEV_READY" and case.place in ("__dev_queue_xmit", "enqueue_to_backlog")
    )


@explains(rank=-1)
def for_being_down(case: Case) -> Diagnosis | None:
    may_be_noop = (
        bool(case.trail.sampled) and case.reason == "QDISC_DROP"
    )  # without a path, its state must tell
    if not (was_not_ready(case) or may_be_noop) or not (seen := case.last(STATE)):
        return None
    if may_be_noop and seen.dev_up and not seen.dev_no_carrier:
        return None
    if not seen.dev_up:
        return SET_DOWN(inferred=case.reason != "DEV_READY")
    return NO_CARRIER(why=_NO_CARRIER_MEANS.get(seen.dev_kind, "")) if seen.dev_no_carrier else STARTING()


def is_too_long(case: Case, mtu: int) -> bool:
    return bool(case.headers and case.headers.length > mtu + FRAME_OVERHEAD)


def link_destination(case: Case) -> str | None:
    """Only for a frame that was received. One that is being sent may still show that of its last link."""
    return case.headers.frame[:6].hex(":") if case.headers and case.headers.has_link else None


def is_for_a_group(case: Case) -> bool:
    return bool(case.headers and case.headers.has_link and case.headers.frame[0] & 1)


@explains(reasons="OTHERHOST", rank=1)
def for_its_link_address(case: Case) -> Diagnosis | None:
    if not (seen := case.last(ADDRESS)) or not (wanted := link_destination(case)) or is_for_a_group(case):
        return None
    if wanted == seen.dev_address:
        return MARKED_EARLIER(inferred=False, address=wanted) if case.complete else None
    has_macvlans = case.latest(_MACVLAN, case.latest(RECEIVED) or 0) is not None
    return WRONG_ADDRESS(
        inferred=False,
        frame="inner frame" if seen.dev_kind in _TUNNELS else "frame",
        wanted=wanted,
        address=seen.dev_address,
        others=", and no macvlan device on it that is up has that address" if has_macvlans else "",
    )
