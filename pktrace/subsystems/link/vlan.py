"""VLAN devices. A bridge's VLANs are in bridge.py."""

from __future__ import annotations

from types import SimpleNamespace

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.link.device import DOWN, OTHER_HOST, RECEIVED

# Only tagged frames pass here. Later the tag is gone.
TAG = Evidence("vlan_do_receive", parent="skb.dev.name", vid="skb.vlan_tci & 0xfff")

NO_DEVICE = OTHER_HOST.variant(
    "no-vlan-device",
    "The frame is tagged with VLAN {vid}, and {dev} in {netns} has no device for that VLAN.",
    "ip -d link show type vlan",
)
DEVICE_DOWN = DOWN.variant(
    "vlan-down",
    "The frame is tagged with VLAN {vid}, and the device for that VLAN on {dev} is switched off.",
    "ip -d link show type vlan",
    headline="because the device of VLAN {vid} is down",
)


def unclaimed_tag(case: Case) -> SimpleNamespace | None:
    """A VLAN device that takes a frame becomes its device."""
    seen = case.last(TAG, since=case.latest(RECEIVED) or 0)
    return seen if seen and seen.vid and seen.parent == case.dev else None


@explains(reasons="OTHERHOST")
def for_lack_of_its_device(case: Case) -> Diagnosis | None:
    seen = unclaimed_tag(case)
    return NO_DEVICE(inferred=False, vid=seen.vid) if seen else None


@explains(near="vlan_do_receive", reasons=NO_REASON, needs=[TAG])
def for_its_device_being_down(case: Case) -> Diagnosis | None:
    seen = case.last(TAG) if case.place == "vlan_do_receive" else None
    return DEVICE_DOWN(vid=seen.vid) if seen else None
