"""Bridges: what a port lets in, and what it lets out. Flooding is in bridge_flood.py."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    question,
    stage,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.framework.wording import Verbatim
from pktrace.subsystems.ip.routing import TOO_BIG
from pktrace.subsystems.link.device import SIZE, is_too_long
from pktrace.subsystems.link.links import rows_in, rows_of
from pktrace.subsystems.tunnels.tunnels import NO_TARGET

stage("network", "br_handle_frame br_handle_frame_finish br_dev_xmit")
MILESTONES.add("br_handle_frame br_dev_xmit")
HELPERS.add("br_allowed_* br_do_* nbp_switchdev_* br_handle_vlan")
INCIDENTAL.add("""br_handle_frame_finish br_switchdev_* br_multicast_count br_mdb_* br_dev_queue_push_xmit
    br_handle_egress_* maybe_deliver br_pass_frame_up br_multicast_rcv *_mc_check_*""")
NO_TARGET.reasons.add("BRIDGE_INGRESS_STP_STATE")
NO_TARGET.places.add("br_flood br_forward")

_PORT = "skb.dev.rx_handler_data(net_bridge_port)"
ARRIVAL = Evidence(
    "br_handle_frame",
    bridge=f"{_PORT}.br.dev.name",
    port="skb.dev.name",
    state=f"{_PORT}.state",
    locked=f"{_PORT}.flags & 0x200000",
)
INGRESS = Evidence(
    "br_allowed_ingress",
    bridge="br.dev.name",
    port="skb.dev.name",
    tagged="skb.vlan_present | skb.vlan_proto & 0x8000",
    vid="skb.vlan_tci & 0xfff",
    pvid="vg.pvid?",
    tag_protocol="skb.vlan_proto?",
    vlan_protocol="br.vlan_proto?",
)
# What the bridge knows of a frame when it picks the ports for it.
FRAME: dict[str, Any] = {
    "from_isolated": "skb.cb(br_input_skb_cb).src_port_isolated?",
    "filtered": "skb.cb(br_input_skb_cb).vlan_filtered?",
    "vid": "skb.vlan_tci & 0xfff?",
    "also_local": "local_rcv?",
    "offloaded": "skb.offload_fwd_mark?",
}
FORWARD = Evidence(
    "br_forward",
    bridge="to.br.dev.name",
    port="skb.dev.name",
    to="to.dev.name",
    hairpin="to.flags & 0x1",
    state="to.state?",
    isolated="to.flags & 0x10000?",
    **FRAME,
)
PASSED_ON = Consulted("br_handle_vlan")
COPIED = Consulted("skb_clone")
# These follow the check of a locked port. After a tail call, their drops have the same place as that.
_ADMITTED = Consulted("br_multicast_rcv br_forward br_flood br_pass_frame_up")
# Where a frame is measured, and how many bytes stricter: br_netfilter leaves no room for a VLAN tag.
_LEAVES = {"br_dev_queue_push_xmit": 0, "br_nf_dev_queue_xmit": 4, "br_nf_ip_fragment": 4}
STATES = ("disabled", "listening", "learning", "forwarding", "blocking")
_FORWARDING = STATES.index("forwarding")

BY_BRIDGE = "by the bridge {bridge}"
_SHOW_PORT = "bridge -d link show dev {port}"
_ALLOW = "To allow it: `bridge vlan add dev {port} vid {vid}{own}`."
VLAN = Cause(
    "bridge-vlan",
    BY_BRIDGE,
    "VLAN {vid} is not allowed on port {port} of {bridge}. " + _ALLOW,
    "bridge vlan show dev {port}",
)
UNTAGGED = VLAN.variant("no-pvid", "Port {port} of {bridge} has no PVID, so it takes no untagged frames.")
VLAN_OUT = VLAN.variant(
    "egress", "VLAN {vid} is not allowed on port {port} of {bridge}, its egress port. " + _ALLOW
)
VLAN_OF_BRIDGE = VLAN.variant("self", "VLAN {vid} is not allowed on the device {bridge} itself. " + _ALLOW)
VLAN_STATE = VLAN.variant(
    "vlan-state",
    "VLAN {vid} is in the state {state} on port {port} of {bridge}.",
    "bridge -d vlan show dev {port}",
)
HAIRPIN = NO_TARGET.variant(
    "hairpin-off",
    "Port {port} is both its ingress and its egress port, and hairpin mode is off. "
    "To turn it on: `bridge link set dev {port} hairpin on`.",
    _SHOW_PORT,
    headline=BY_BRIDGE,
)
PORT_STATE = NO_TARGET.variant(
    "port-state",
    "Port {port} of {bridge}, its {direction} port, is in the state {state}{why}.",
    _SHOW_PORT,
    headline=BY_BRIDGE,
)
ISOLATED = NO_TARGET.variant(
    "isolated",
    "Ports {port} and {to} of {bridge} are both isolated, so nothing passes between them.",
    _SHOW_PORT + "; bridge -d link show dev {to}",
    headline=BY_BRIDGE,
)
LOCKED = Cause(
    "bridge-port-locked",
    BY_BRIDGE,
    "Port {port} of {bridge} is locked, and {source} has no entry that lets it in there.",
    "bridge fdb show br {bridge} brport {port}",
)
PORT_MTU = TOO_BIG.variant(
    "bridge-port",
    "It is too large for the MTU ({limit}) of the bridge's port {dev}. A bridge sends no ICMP error, "
    "so give all its ports the same MTU.",
    "bridge link",
)


@question(dict[str, str])
def vlan_members(vid: int) -> dict[str, str] | None:
    """The VLAN's state on each port or bridge that has it."""
    if (rows := rows_of("bridge", "-d", "vlan", "show", "vid", str(vid))) is None:
        return None
    return {
        str(row.get("ifname")): str(vlan.get("state", "forwarding"))
        for row in rows
        for vlan in rows_in(row.get("vlans"))
    }


def for_the_vlan(case: Case, cause: Cause, bridge: str, port: str, vid: int) -> Diagnosis:
    state = (case.ask(vlan_members, vid) or {}).get(port, "forwarding")
    cause = VLAN_STATE if state != "forwarding" else VLAN_OF_BRIDGE if port == bridge else cause
    return cause(
        bridge=bridge, port=port, vid=vid, state=state, own=Verbatim(" self" if port == bridge else "")
    )


def for_the_state(bridge: str, port: str, state: int, direction: str, inferred: bool = True) -> Diagnosis:
    why = {
        "disabled": ", as it is while its link or the bridge is down",
        "blocking": ", in which the spanning tree keeps it to break a loop",
    }
    name = STATES[state] if state in range(len(STATES)) else str(state)
    waits = ", and forwards only when the spanning tree's delay is over"
    return PORT_STATE(
        inferred=inferred, bridge=bridge, port=port, direction=direction, state=name, why=why.get(name, waits)
    )


def _vlan_of(seen: SimpleNamespace) -> int | None:
    """To the bridge, a tag of the other protocol is no tag."""
    is_tagged = seen.tagged and seen.vid and seen.tag_protocol == seen.vlan_protocol
    vid: int | None = seen.vid if is_tagged else seen.pvid
    return vid


@explains(
    near="br_handle_frame br_handle_frame_finish",
    reasons=f"{NO_REASON} BRIDGE_INGRESS_STP_STATE",
    needs=[ARRIVAL, _ADMITTED],
)
def at_its_port(case: Case) -> Diagnosis | None:
    if case.place not in ("br_handle_frame", "br_handle_frame_finish"):
        return None
    if not (seen := case.last(ARRIVAL, since=case.netns_hop)) or seen.port != case.dev:
        return None
    if seen.state != _FORWARDING:
        return for_the_state(seen.bridge, seen.port, seen.state, "ingress", inferred=case.reason == NO_REASON)
    if seen.locked and case.place == "br_handle_frame_finish" and case.headers and case.lacks(_ADMITTED):
        return LOCKED(bridge=seen.bridge, port=seen.port, source=case.headers.frame[6:12].hex(":"))
    return None


@explains(near="br_allowed_ingress __allowed_ingress", reasons=NO_REASON, needs=[INGRESS])
def for_its_vlan(case: Case) -> Diagnosis | None:
    if case.place not in ("br_allowed_ingress", "__allowed_ingress") or not (seen := case.last(INGRESS)):
        return None
    if vid := _vlan_of(seen):
        return for_the_vlan(case, VLAN, seen.bridge, seen.port, vid)
    return UNTAGGED(bridge=seen.bridge, port=seen.port)


def _refusal(case: Case, seen: SimpleNamespace) -> Diagnosis | None:
    """For a frame that br_forward did not send to the port that it was given."""
    if seen.port == seen.to and not seen.hairpin:
        return HAIRPIN(bridge=seen.bridge, port=seen.port)
    if seen.state not in (_FORWARDING, None):
        return for_the_state(seen.bridge, seen.to, seen.state, "egress")
    if seen.isolated and seen.from_isolated:
        return ISOLATED(bridge=seen.bridge, port=seen.port, to=seen.to)
    if seen.filtered and not seen.offloaded:
        case.require_complete()  # the others are seen, and this is what remains
        return for_the_vlan(case, VLAN_OUT, seen.bridge, seen.to, seen.vid)
    return None


@explains(near="br_forward", reasons=NO_REASON, needs=[FORWARD, PASSED_ON])
def on_its_way_out(case: Case) -> Diagnosis | None:
    seen = case.last(FORWARD)
    if not seen or seen.also_local or case.latest(PASSED_ON, seen.at) is not None:
        return None
    return _refusal(case, seen)


@explains(reasons="OTHERHOST", rank=-1)
def behind_a_promiscuous_bridge(case: Case) -> Diagnosis | None:
    """As during a capture: the bridge then passes a refused frame to its own stack, instead of freeing it."""
    seen = case.last(FORWARD, since=case.netns_hop)
    if seen and seen.also_local and seen.bridge == case.dev and case.lacks(COPIED, seen.at):
        return _refusal(case, seen)
    return None


@explains(near="br_pass_frame_up", reasons=NO_REASON, needs=[INGRESS], rank=1)
def for_the_vlans_of_the_bridge_itself(case: Case) -> Diagnosis | None:
    seen = case.last(INGRESS) if case.place == "br_pass_frame_up" else None
    if seen and (vid := _vlan_of(seen)):
        return for_the_vlan(case, VLAN, seen.bridge, seen.bridge, vid)
    return None


@explains(near=" ".join(_LEAVES), reasons=NO_REASON)
def for_the_mtu_of_its_port(case: Case) -> Diagnosis | None:
    if case.place not in _LEAVES or not (seen := case.last(SIZE)):
        return None
    if is_too_long(case, seen.dev_mtu - _LEAVES[case.place]):
        return PORT_MTU(mtu=seen.dev_mtu, limit=seen.dev_mtu)
    return None
