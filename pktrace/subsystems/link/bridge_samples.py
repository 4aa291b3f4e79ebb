"""A bridge's drop of a frame whose path was not seen, from how its ports are set a moment later."""

from __future__ import annotations

from typing import NamedTuple, Optional

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Diagnosis, question
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.link import bridge
from pktrace.subsystems.link.device import is_for_a_group, link_destination
from pktrace.subsystems.link.links import part_of, rows_in, rows_of

_CHECKS_VLAN = ("br_allowed_ingress", "__allowed_ingress")
_FORWARDS = ("br_handle_frame_finish", "br_forward")  # the first after a tail call of the second


class PortSettings(NamedTuple):
    bridge: str
    state: str
    hairpin: bool
    isolated: bool
    locked: bool
    filters_vlans: bool
    pvid: Optional[int]  # noqa: UP045 (typed.py evaluates it)


@question(PortSettings)
def port_settings(dev: str) -> PortSettings | None:
    """None for a bridge of 802.1ad, to which the usual tag is no tag."""
    link = next(iter(rows_of("ip", "-d", "link", "show", "dev", dev) or ()), {})
    if part_of(link, "linkinfo").get("info_slave_kind") != "bridge":
        return None
    master, port = str(link.get("master")), part_of(link, "linkinfo", "info_slave_data")
    its = next(iter(rows_of("ip", "-d", "link", "show", "dev", master) or ()), {})
    settings = part_of(its, "linkinfo", "info_data")
    if not settings or settings.get("vlan_protocol", "802.1Q") != "802.1Q":
        return None
    rows = rows_of("bridge", "vlan", "show", "dev", dev) or ()
    vlans = (vlan for row in rows for vlan in rows_in(row.get("vlans")))
    return PortSettings(
        master,
        str(port.get("state")),
        hairpin=bool(port.get("hairpin")),
        isolated=bool(port.get("isolated")),
        locked=bool(port.get("locked")),
        filters_vlans=bool(settings.get("vlan_filtering")),
        pvid=next((vlan.get("vlan") for vlan in vlans if "PVID" in vlan.get("flags", ())), None),
    )


@question(str)
def port_of_address(name: str, address: str, vid: int) -> str | None:
    """Where that bridge has learned it."""
    vlan = ("vlan", str(vid)) if vid else ()
    entry = next(iter(rows_of("bridge", "fdb", "get", address, "br", name, *vlan) or ()), {})
    return str(entry["ifname"]) if "ifname" in entry and entry.get("state") != "permanent" else None


def _lacks_vlan(case: Case, port: str, vid: int) -> bool:
    members = case.ask(bridge.vlan_members, vid)
    return members is not None and members.get(port) != "forwarding"


def _for_its_state(settings: PortSettings, port: str, direction: str) -> Diagnosis | None:
    if settings.state == "forwarding" or settings.state not in bridge.STATES:
        return None
    return bridge.for_the_state(settings.bridge, port, bridge.STATES.index(settings.state), direction)


@explains(near=" ".join(("br_handle_frame", *_CHECKS_VLAN, *_FORWARDS)), reasons=NO_REASON, rank=2)
def as_its_ports_are_set(case: Case) -> Diagnosis | None:
    if not case.trail.sampled or not (port := case.dev) or not (headers := case.headers):
        return None
    if not (settings := case.ask(port_settings, port)):
        return None
    vid = (headers.vlan or settings.pvid or 0) if settings.filters_vlans else 0
    if case.place in _CHECKS_VLAN:
        if not vid:
            return bridge.UNTAGGED(bridge=settings.bridge, port=port) if settings.filters_vlans else None
        is_refused = _lacks_vlan(case, port, vid)
        return bridge.for_the_vlan(case, bridge.VLAN, settings.bridge, port, vid) if is_refused else None
    if refusal := _for_its_state(settings, port, "ingress"):
        return refusal
    if case.place not in _FORWARDS or settings.locked or is_for_a_group(case):
        return None
    to = (address := link_destination(case)) and case.ask(port_of_address, settings.bridge, address, vid)
    if not to or not (other := case.ask(port_settings, to)):
        return None
    if to == port and not settings.hairpin:
        return bridge.HAIRPIN(bridge=settings.bridge, port=port)
    if refusal := _for_its_state(other, to, "egress"):
        return refusal
    if settings.isolated and other.isolated:
        return bridge.ISOLATED(bridge=settings.bridge, port=port, to=to)
    if vid and _lacks_vlan(case, to, vid):
        return bridge.for_the_vlan(case, bridge.VLAN_OUT, settings.bridge, to, vid)
    return None
