"""WireGuard."""

from pktrace.subsystems.declarations import MILESTONES, UNWRAPS, WRAPS, Cause, stage

stage("network", "wg_receive")
stage("kernel", "wg_packet_handshake_receive")
WRAPS.add("wg_xmit")
UNWRAPS.add("wg_packet_receive wg_receive")
MILESTONES.add("wg_xmit")

Cause(
    "wireguard",
    "by WireGuard",
    "No peer allows its address, or the peer has no endpoint or no key yet.",
    "wg show",
    places="wg_xmit wg_packet_purge_staged_packets",
)
