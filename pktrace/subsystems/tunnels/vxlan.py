"""VXLAN."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    NO_REASON,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    question,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.link.device import ADDRESS
from pktrace.subsystems.link.links import listed, part_of, rows_of
from pktrace.subsystems.tunnels.tunnels import NO_TARGET, UNKNOWN_VNI, for_the_way_to

TRANSMIT = Evidence(
    "vxlan_xmit",
    vxlan="dev.name",
    frame_for="skb.data as mac",
    external="dev.priv(vxlan_dev).cfg.flags & 0x2000",
)
REMOTE = Evidence("vxlan_xmit_one", vxlan="dev.name", family="rdst.remote_ip.sa.sa_family")
REMOTE_ADDRESS = {
    2: Evidence("vxlan_xmit_one", remote_ipv4="rdst.remote_ip.sin.sin_addr as ipv4"),
    10: Evidence("vxlan_xmit_one", remote_ipv6="rdst.remote_ip.sin6.sin6_addr as ipv6"),
}
# At the entry of vxlan_rcv, the data begin with the UDP header.
RECEIVE = Evidence(
    "vxlan_rcv",
    udp_port="skb.data(udphdr).dest",
    # The VNI is in bytes 12 to 14. A path has no offsets, but an IPv4 header has a big-endian field there.
    vni="skb.data(iphdr).saddr & 0xffffff00",
)
_UNWRAPPED = Consulted("__iptunnel_pull_header")

NO_REMOTE = NO_TARGET.variant(
    "no-remote",
    "{vxlan} has no remote for {address}, and no default one.",
    "bridge fdb show dev {vxlan}",
    headline="by the tunnel {vxlan}",
)
OTHER_VNI = UNKNOWN_VNI.variant("other-vni", "It has VNI {vni}, and on UDP port {udp_port} {known}.")
OWN_ADDRESS = Cause(
    "vxlan-own-address",
    "by the tunnel {dev}",
    "The inner frame comes from {address}, which is also the address of {dev} in {netns}. "
    "Two ends have the same address, or the frame has looped.",
    "ip link show dev {dev}",
)


@question(dict[str, int])
def vxlan_devices(udp_port: int) -> dict[str, int] | None:
    """The VNI of each that is up. None if one takes its VNIs from elsewhere."""
    if (rows := rows_of("ip", "-d", "link", "show", "up", "type", "vxlan")) is None:
        return None
    data = {str(row.get("ifname")): part_of(row, "linkinfo", "info_data") for row in rows}
    here = {name: each for name, each in data.items() if each.get("port") == udp_port}
    if any(each.get("external") or not isinstance(each.get("id"), int) for each in here.values()):
        return None
    return {name: each["id"] for name, each in here.items()}


@explains(near="vxlan_xmit", reasons=f"{NO_REASON} NO_TX_TARGET VXLAN_NO_REMOTE", needs=[TRANSMIT])
def for_lack_of_a_remote(case: Case) -> Diagnosis | None:
    seen = case.last(TRANSMIT) if case.place == "vxlan_xmit" else None
    if not seen or (seen.external and case.reason == NO_REASON):
        return None
    return NO_REMOTE(inferred=case.reason == NO_REASON, vxlan=seen.vxlan, address=seen.frame_for)


@explains(near="vxlan_xmit_one", reasons=f"{NO_REASON} IP_OUTNOROUTES", needs=[REMOTE], rank=-1)
def for_the_way_to_its_remote(case: Case) -> Diagnosis | None:
    seen = case.last(REMOTE) if case.place.startswith("vxlan_xmit") else None
    if not seen or seen.family not in REMOTE_ADDRESS or not (to := case.last(REMOTE_ADDRESS[seen.family])):
        return None
    remote = to.remote_ipv4 if seen.family == 2 else to.remote_ipv6
    return for_the_way_to(case, remote, seen.vxlan)


@explains(near="vxlan_rcv", reasons=f"{NO_REASON} VXLAN_VNI_NOT_FOUND", needs=[RECEIVE, _UNWRAPPED])
def for_its_vni(case: Case) -> Diagnosis | None:
    seen = case.last(RECEIVE) if case.place == "vxlan_rcv" else None
    if not seen or not case.lacks(_UNWRAPPED) or not (devices := case.ask(vxlan_devices, seen.udp_port)):
        return None
    if seen.vni in devices.values():
        return None
    known = listed([f"{name} has {vni}" for name, vni in devices.items()])
    return OTHER_VNI(inferred=case.reason == NO_REASON, vni=seen.vni, udp_port=seen.udp_port, known=known)


@explains(near="vxlan_rcv", reasons=f"{NO_REASON} LOCAL_MAC")
def for_its_inner_source(case: Case) -> Diagnosis | None:
    seen = case.last(ADDRESS) if case.place == "vxlan_rcv" else None
    if not seen or seen.dev_kind != "vxlan" or not case.headers:
        return None
    is_own = case.reason != NO_REASON or case.headers.frame[6:12].hex(":") == seen.dev_address
    return OWN_ADDRESS(inferred=case.reason == NO_REASON, address=seen.dev_address) if is_own else None
