"""VXLAN, Geneve, GRE and IP in IP."""

from pktrace.subsystems.declarations import MILESTONES, UNWRAPS, WRAPS, Cause, stage

stage("network", "vxlan_rcv geneve_udp_encap_recv")
WRAPS.add("*encap* *tunnel_xmit* *xmit_skb* vxlan_xmit* geneve_xmit*")
UNWRAPS.add("*tunnel_rcv* vxlan_rcv *encap_recv* gro_cells*")
MILESTONES.add("vxlan_xmit vxlan_rcv geneve_xmit ip_tunnel_xmit ip_tunnel_rcv")

NO_TARGET = Cause(
    "no-target",
    "for lack of a port to send it to",
    "The bridge or tunnel has no usable port or remote for it.",
    "bridge link; bridge fdb",
    reasons="NO_TX_TARGET VXLAN_NO_REMOTE",
)
UNKNOWN_VNI = Cause(
    "unknown-vni",
    "for an unknown VNI",
    "No VXLAN device has its number.",
    "ip -d link show type vxlan",
    reasons="VXLAN_VNI_NOT_FOUND",
)
