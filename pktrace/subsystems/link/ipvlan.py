"""ipvlan devices."""

from __future__ import annotations

from pktrace.subsystems.core.skb import BUFFER_WORK
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Consulted, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip.routing import NO_ROUTE
from pktrace.subsystems.link.device import is_for_a_group

_PRIVATE_DATA = "dev.priv(ipvl_dev)"
TRANSMIT = Evidence(
    "ipvlan_start_xmit",
    ipvlan="dev.name",
    parent=f"{_PRIVATE_DATA}.phy_dev.name",
    layer_3=f"{_PRIVATE_DATA}.port.mode",
    private=f"{_PRIVATE_DATA}.port.flags & 0x1",
)
_LOOKUPS = Consulted("ipvlan_get_L3_hdr")
_WAYS_ON = Consulted("ipvlan_multicast_enqueue skb_clone __dev_queue_xmit __ip_local_out __ip6_local_out")

PRIVATE = Cause(
    "ipvlan-private",
    "by the ipvlan device {ipvlan}",
    "{dst} belongs to another ipvlan device on {parent}, and in private mode they cannot reach each other.",
    "ip -d link show dev {ipvlan}",
)
NO_MULTICAST = Cause(
    "ipvlan-multicast",
    "by the ipvlan device {ipvlan}",
    "In the modes l3 and l3s it sends no broadcast or multicast.",
    "in home: ip -d link show dev {ipvlan}",
)
PARENT_HAS_NO_ROUTE = NO_ROUTE.variant(
    "ipvlan-parent",
    "In the modes l3 and l3s, {ipvlan} sends by the routes of its parent, {parent} in {netns}, "
    "and none leads to {dst} through that device.",
    "{ip} route show dev {parent}",
)


@explains(near="ipvlan_start_xmit", reasons=NO_REASON, needs=[TRANSMIT], silent=True)
def on_its_way_out(case: Case) -> Diagnosis | None:
    if case.alive or not (seen := case.last(TRANSMIT)):
        return None
    words = {"ipvlan": seen.ipvlan, "parent": seen.parent}
    if not case.drop:
        was_looked_up = next(name for name in reversed(case.functions) if name not in BUFFER_WORK) in _LOOKUPS
        is_kept_apart = (
            seen.private and not is_for_a_group(case) and (was_looked_up or case.lacks(_WAYS_ON, seen.at))
        )
        return PRIVATE(**words) if is_kept_apart else None
    if not seen.layer_3 or not case.place.startswith("ipvlan_"):
        return None
    if is_for_a_group(case):
        return NO_MULTICAST(home=case.at(seen.at).netns, **words)
    is_ip = case.flow.dst and case.flow.proto != "arp"
    return PARENT_HAS_NO_ROUTE(**words) if is_ip and case.dev == seen.parent else None
