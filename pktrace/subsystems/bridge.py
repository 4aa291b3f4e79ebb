"""Bridges."""

from __future__ import annotations

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import HELPERS, MILESTONES, NO_REASON, Cause, Diagnosis, Evidence, stage
from pktrace.subsystems.rules import explains
from pktrace.subsystems.tunnels import NO_TARGET

stage("network", "br_handle_frame br_handle_frame_finish br_dev_xmit")
MILESTONES.add("br_handle_frame br_dev_xmit")
HELPERS.add("br_allowed_* br_do_* nbp_switchdev_* br_handle_vlan")
NO_TARGET.reasons.add("BRIDGE_INGRESS_STP_STATE")
NO_TARGET.places.add("br_flood br_forward")

INGRESS = Evidence(
    "br_allowed_ingress",
    bridge="br.dev.name",
    port="skb.dev.name",
    tagged="skb.vlan_present | skb.vlan_proto & 0x8000",
    vid="skb.vlan_tci & 0xfff",
    pvid="vg.pvid?",
)
FORWARD = Evidence(
    "br_forward", bridge="to.br.dev.name", port="skb.dev.name", to="to.dev.name", hairpin="to.flags & 0x1"
)

VLAN = Cause(
    "bridge-vlan",
    "by the bridge {bridge}",
    "VLAN {vid} is not allowed on port {port} of {bridge}. "
    "To allow it: `bridge vlan add dev {port} vid {vid}`.",
    "bridge vlan show dev {port}",
)
UNTAGGED = VLAN.variant("no-pvid", "Port {port} of {bridge} has no PVID, so it takes no untagged frames.")
HAIRPIN = NO_TARGET.variant(
    "hairpin-off",
    "Port {port} is both its way in and its way out, and hairpin mode is off. "
    "To turn it on: `bridge link set dev {port} hairpin on`.",
    "bridge -d link show dev {port}",
    headline="by the bridge {bridge}",
)


@explains(near="br_allowed_ingress __allowed_ingress", reasons=NO_REASON, needs=[INGRESS])
def for_its_vlan(case: Case) -> Diagnosis | None:
    if case.place not in ("br_allowed_ingress", "__allowed_ingress") or not (seen := case.last(INGRESS)):
        return None
    vid = seen.vid if seen.tagged and seen.vid else seen.pvid
    return (VLAN if vid else UNTAGGED)(bridge=seen.bridge, port=seen.port, vid=vid)


@explains(near="br_forward", reasons=NO_REASON, needs=[FORWARD])
def for_turning_back(case: Case) -> Diagnosis | None:
    seen = case.last(FORWARD)
    if seen and seen.port == seen.to and not seen.hairpin:
        return HAIRPIN(bridge=seen.bridge, port=seen.port)
    return None
