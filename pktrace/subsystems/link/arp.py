"""Why a host did not act on an ARP packet. The kernel frees it as if all were well."""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import NamedTuple

from pktrace.kernel.host import net_sysctl
from pktrace.model import Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import Evidence, question
from pktrace.subsystems.framework.rules import describes
from pktrace.subsystems.link import vlan
from pktrace.subsystems.link.bridge_flood import left_out
from pktrace.subsystems.link.device import PACKET_OTHERHOST, link_destination
from pktrace.subsystems.link.links import part_of, routes_towards, rows_in, rows_of
from pktrace.subsystems.link.neighbour import OTHER_ADDRESS, Reason, ignored, target_of, went_unanswered

RECEIVE = Evidence("arp_rcv", asks=True, packet_type="skb.pkt_type", no_arp="skb.dev.flags & 0x80")
_SIOCGIFCONF, _MAX_ADDRESSES = 0x8912, 1 << 14
_IFREQ = struct.Struct("16s4x4s16x")


def _settings(name: str) -> str:
    return f"sysctl net.ipv4.conf.all.{name} net.ipv4.conf.{{dev_setting}}.{name}"


NO_VLAN = Reason("no-vlan-device", vlan.NO_DEVICE.explanation, "ip -d link show type vlan")
NOT_FOR_IT = Reason(
    "wrong-address", "The frame is for {wanted}, which {dev} is not.", "ip link show dev {dev}"
)
ARP_OFF = Reason(
    "arp-off", "ARP is off on {dev}. To turn it on: `ip link set dev {dev} arp on`.", "ip link show dev {dev}"
)
NOT_ITS_OWN = Reason(OTHER_ADDRESS, "", "ip -4 address")
OTHER_VRF = Reason("other-vrf", "{target} belongs to {owner}, which is in another VRF than {dev}.", "ip link")
OWN_SOURCE = Reason(
    "own-source", "It comes from {src}, which is also an address of {netns}.", "ip -4 address show to {src}"
)
RP_FILTER = Reason(
    "rp-filter",
    "rp_filter is on, and {netns} has no route back to {src} through {dev}.",
    _settings("rp_filter") + "; ip route show match {src}",
)
ARP_IGNORE = Reason("arp-ignore", "arp_ignore is {level}, {why}.", _settings("arp_ignore"))
ARP_FILTER = Reason(
    "arp-filter",
    "arp_filter is on, and {netns} has no route back to {src} through {dev}.",
    _settings("arp_filter") + "; ip route show match {src}",
)
NO_REPLY = Reason(
    "no-reply",
    "{target} is an address of {owner} there, and pktrace cannot tell why.",
    "nft list ruleset arp",
)
PROXY_NOT_FORWARDING = Reason(
    "proxy-forwarding-off",
    "Proxy ARP is on, but works only with forwarding, which is off on {dev}.",
    "sysctl net.ipv4.conf.{dev_setting}.forwarding",
)
PROXY_NO_ROUTE = Reason(
    "proxy-no-route",
    "{netns} has no route to {target}, and proxy ARP answers only for addresses that it has a route to.",
    "ip route show match {target}",
)
PROXY_SAME_DEVICE = Reason(
    "proxy-same-device",
    "The route to {target} leads back through {dev}, and proxy ARP answers only for addresses elsewhere.",
    "ip route show match {target}",
)


class Standing(NamedTuple):
    """The settings are those in force on the device, from its own and from `all`."""

    owner: str  # the device that has the address, or nothing
    has_sender: bool
    forwarding: bool
    settings: dict[str, int]


def _addresses() -> list[tuple[str, str]]:
    """With their devices. Every bystander of a request is asked, so this starts no process."""
    import array
    import fcntl

    room = array.array("B", bytes(_IFREQ.size * _MAX_ADDRESSES))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        filled = fcntl.ioctl(handle, _SIOCGIFCONF, struct.pack("iP", len(room), room.buffer_info()[0]))
    return [
        (socket.inet_ntoa(address), label.split(b"\0")[0].split(b":")[0].decode(errors="backslashreplace"))
        for label, address in _IFREQ.iter_unpack(room[: struct.unpack("iP", filled)[0]].tobytes())
    ]


@question(Standing)
def arp_standing(dev: str, target: str, sender: str) -> Standing | None:
    def setting(scope: str, name: str) -> int:
        return net_sysctl(f"ipv4/conf/{scope}/{name}")

    addresses = _addresses()
    owners = [name for address, name in addresses if address == target]
    names = ("accept_local", "arp_filter", "arp_ignore", "proxy_arp", "proxy_arp_pvlan", "rp_filter")
    try:
        return Standing(
            owner=dev if dev in owners else next(iter(owners), ""),
            has_sender=any(address == sender for address, _ in addresses),
            forwarding=bool(setting(dev, "forwarding")),
            settings={name: max(setting("all", name), setting(dev, name)) for name in names},
        )
    except ValueError:  # the device is gone
        return None


class Device(NamedTuple):
    vrf: str
    scopes: dict[str, str]  # by address, with its prefix length


@question(Device)
def ipv4_device(name: str) -> Device | None:
    if not (rows := rows_of("ip", "-d", "address", "show", "dev", name)):
        return None
    row, kinds = rows[0], part_of(rows[0], "linkinfo")
    vrf = name if kinds.get("info_kind") == "vrf" else ""
    addresses = (each for each in rows_in(row.get("addr_info")) if each.get("family") == "inet")
    return Device(
        vrf=str(row.get("master")) if kinds.get("info_slave_kind") == "vrf" else vrf,
        scopes={f"{each.get('local')}/{each.get('prefixlen')}": str(each.get("scope")) for each in addresses},
    )


@describes(near="arp_rcv arp_process")
def why_it_was_ignored(case: Case, verdict: Verdict) -> Verdict | None:
    seen, target = case.last(RECEIVE, since=case.netns_hop), target_of(case.headers)
    if not seen or verdict.cause != "kernel" or not case.dev:
        return None
    standing = None
    if target and went_unanswered(case):
        standing = case.ask(arp_standing, case.dev, target, case.flow.src)
    if target and not standing:
        return None
    words: dict[str, object] = {"target": target, "owner": standing and standing.owner}
    if standing and not standing.owner and not standing.settings.get("proxy_arp"):
        return ignored(case, verdict, NOT_ITS_OWN, {}, more=left_out(case))
    if seen.packet_type == PACKET_OTHERHOST:
        tag = vlan.unclaimed_tag(case)
        words.update(vid=tag and tag.vid, wanted=link_destination(case) or "another address")
        reason: Reason | None = NO_VLAN if tag else NOT_FOR_IT
    elif seen.no_arp:
        reason = ARP_OFF
    elif standing and target:
        reason = (
            _of_an_owner(case, standing, target, words)
            if standing.owner
            else _of_a_proxy(case, standing, target)
        )
    else:
        return None
    return ignored(case, verdict, reason, words) if reason else None


def _has_no_way_back(case: Case, through_dev: bool = True) -> bool:
    routes = case.ask(routes_towards, case.flow.src)
    return bool(routes and (case.dev not in routes.devices if through_dev else not routes.exist))


def _of_the_sender(case: Case, standing: Standing) -> Reason | None:
    """The checks of any packet's source. A host that has no address yet asks from 0.0.0.0."""
    if case.flow.src == "0.0.0.0":
        return None
    if standing.has_sender and not standing.settings.get("accept_local"):
        return OWN_SOURCE
    level = standing.settings.get("rp_filter")
    return RP_FILTER if level and _has_no_way_back(case, through_dev=level == 1) else None


def _of_an_owner(case: Case, standing: Standing, target: str, words: dict[str, object]) -> Reason:
    here, there = case.ask(ipv4_device, case.dev), case.ask(ipv4_device, standing.owner)
    if here and there and here.vrf != there.vrf:
        return OTHER_VRF
    if reason := _of_the_sender(case, standing):
        return reason
    level = standing.settings.get("arp_ignore", 0)
    if why := _arp_ignore(case, level, standing, target, there):
        words.update(level=level, why=why)
        return ARP_IGNORE
    return ARP_FILTER if standing.settings.get("arp_filter") and _has_no_way_back(case) else NO_REPLY


def _arp_ignore(case: Case, level: int, standing: Standing, target: str, owner: Device | None) -> str | None:
    import ipaddress

    if level == 8:
        return "so it answers no request"
    if level in (1, 2) and standing.owner != case.dev:
        return f"and {target} is an address of {standing.owner}, not of {case.dev}"
    scopes = owner.scopes if owner else {}
    if level == 3 and {scope for name, scope in scopes.items() if name.startswith(f"{target}/")} == {"host"}:
        return f"and {target} has the scope host"
    if level == 2 and scopes:
        with contextlib.suppress(ValueError):
            both = [ipaddress.ip_address(each or "") for each in (case.flow.src, target)]
            subnets = (ipaddress.ip_network(name, strict=False) for name in scopes)
            if not any(all(each in subnet for each in both) for subnet in subnets):
                return f"and no subnet of {case.dev} has both {both[0]} and {target}"
    return None


def _of_a_proxy(case: Case, standing: Standing, target: str) -> Reason | None:
    if not standing.forwarding:
        return PROXY_NOT_FORWARDING
    routes = case.ask(routes_towards, target)
    if routes and not routes.exist:
        return PROXY_NO_ROUTE
    if routes and routes.devices == [case.dev] and not standing.settings.get("proxy_arp_pvlan"):
        return PROXY_SAME_DEVICE
    return _of_the_sender(case, standing)
