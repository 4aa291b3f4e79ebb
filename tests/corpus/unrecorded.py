"""The causes that a guest cannot reasonably be made to show, each with a log that is built by hand.

Such a log shows that a rule answers, and not that a kernel takes that path. So write a scenario if you can.
An entry fails once a recording has its cause.
"""

from typing import NamedTuple

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from pktrace import abi
from pktrace.subsystems.framework.declarations import NO_REASON
from tests.unit.streams import verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
FRAME = bytes(LINK / IP(src="10.0.1.2", dst="10.0.2.2") / UDP(sport=1000, dport=80) / bytes(64))
NO_ANSWER = "a fallback for when the host does not answer"
NO_EVIDENCE = "a fallback for a kernel on which the evidence cannot be read"
NO_RULE = "a fallback for the places that no rule knows"
UNTIL_LINKWATCH = "it lasts only until the kernel's worker has seen the link change"
IN_A_HOOK = ("NETFILTER_DROP", "nf_hook_slow")


class Entry(NamedTuple):
    why: str  # it is not recorded
    path: str
    drop: tuple[str, str] | None
    more: dict = {}  # noqa: RUF012  # for verdict_of

    def verdict(self):
        return verdict_of(self.path, self.drop, frame=FRAME, **self.more)


def seen(function="kfree_skb", **values):
    return {"seen": {function: values}}


UNRECORDED = {
    "conntrack": Entry(
        "an entry must die, or its helper be unloaded, while its first packet is in the hooks",
        "ip_output nf_hook_slow __nf_conntrack_confirm",
        IN_A_HOOK,
    ),
    "device-down": Entry(NO_EVIDENCE, "__dev_queue_xmit", ("DEV_READY", "__dev_queue_xmit")),
    "device-down/flushed": Entry(
        "an emulated card sends a frame as soon as it is in the ring",
        "__dev_queue_xmit net_dev_start_xmit",
        (NO_REASON, "e1000_clean_tx_ring"),
        {"driver": abi.DRIVER_FLUSHED},
    ),
    "device-down/not-ready": Entry(
        UNTIL_LINKWATCH,
        "__dev_queue_xmit noop_enqueue",
        ("QDISC_DROP", "__dev_queue_xmit"),
        seen(dev_up=1, dev_no_carrier=0),
    ),
    "firewall/security-module": Entry(
        "it takes a security module with a policy for packets",
        "ip_output nf_hook_slow selinux_ip_postroute",
        IN_A_HOOK,
    ),
    "ipsec": Entry(NO_RULE, "xfrm_output xfrm_output_resume", (NO_REASON, "xfrm_output_resume")),
    "martian": Entry(
        NO_ANSWER,
        "ip_rcv_core fib_validate_source ip_handle_martian_source",
        (NO_REASON, "ip_rcv_finish_core"),
    ),
    "neighbour-failed": Entry(NO_EVIDENCE, "__neigh_event_send", ("NEIGH_FAILED", "neigh_invalidate")),
    "neighbour-failed/entry-removed": Entry(
        "the entry must be removed between its lookup and its use",
        "neigh_resolve_output __neigh_event_send",
        ("NEIGH_DEAD", "__neigh_event_send"),
    ),
    "nfqueue": Entry(NO_EVIDENCE, "ip_forward nf_hook_slow nf_queue", (NO_REASON, "nf_queue")),
    "no-memory": Entry("an allocation must fail", "ip_rcv_core", ("NOMEM", "ip_rcv_core")),
    "no-target": Entry(NO_EVIDENCE, "br_handle_frame_finish br_flood", ("NO_TX_TARGET", "br_flood")),
    "openvswitch": Entry(
        NO_EVIDENCE, "ovs_vport_receive do_execute_actions", ("OVS_DROP_EXPLICIT", "do_execute_actions")
    ),
    "other-host": Entry(NO_EVIDENCE, "ip_rcv_core", ("OTHERHOST", "ip_rcv_core")),
    "peer-refused": Entry(NO_EVIDENCE, "net_dev_start_xmit veth_xmit", (NO_REASON, "veth_xmit")),
    "peer-refused/peer-down": Entry(
        UNTIL_LINKWATCH,
        "net_dev_start_xmit veth_xmit __dev_forward_skb",
        (NO_REASON, "__dev_forward_skb2"),
        seen(
            dev_up=1,
            dev_no_carrier=1,
            dev_kind="veth",
            veth_peer="eth1",
            veth_peer_mtu=1500,
            veth_peer_up=0,
            veth_peer_netns=8,
        ),
    ),
    "qdisc/flood": Entry(
        "cake begins to drop at random only after its queue has overflowed for a long time",
        "__dev_queue_xmit cake_enqueue",
        ("QDISC_DROP_FLOOD_PROTECTION", "cake_dequeue"),
    ),
    "qdisc/max-burst": Entry(
        "several CPUs must wait for one qdisc's lock at once",
        "__dev_queue_xmit",
        ("QDISC_BURST_DROP", "__dev_queue_xmit"),
    ),
    "socket-filter/cgroup": Entry(
        NO_ANSWER,
        "ip_output __cgroup_bpf_run_filter_skb",
        ("BPF_CGROUP_EGRESS", "ip_finish_output"),
        seen("__cgroup_bpf_run_filter_skb", hook="CGROUP_INET_EGRESS", cgroup_id=5),
    ),
    "wireguard": Entry(
        NO_ANSWER,
        "net_dev_start_xmit wg_xmit wg_allowedips_lookup_dst",
        (NO_REASON, "wg_xmit"),
        seen("wg_xmit", device="wg0"),
    ),
    "wireguard/key-expired": Entry(
        "a key expires after three minutes",
        "wg_receive wg_packet_receive wg_prev_queue_enqueue decrypt_packet",
        None,
        seen("wg_packet_receive", device="wg0", type=4),
    ),
}
