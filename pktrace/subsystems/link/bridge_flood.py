"""The ports that a bridge leaves out when it floods a frame."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Consulted, Diagnosis, Evidence, question
from pktrace.subsystems.framework.rules import explains, routine
from pktrace.subsystems.link import bridge
from pktrace.subsystems.link.device import link_destination
from pktrace.subsystems.link.links import listed, part_of, rows_of
from pktrace.subsystems.tunnels.tunnels import NO_TARGET

_COPIES = Consulted("skb_copy")
FLOOD = Evidence("br_flood", bridge="br.dev.name", port="skb.dev.name", kind="pkt_type", **bridge.FRAME)
SNOOPED = Evidence("br_multicast_flood", bridge="brmctx.br.dev.name", also_local="local_rcv")
_FLAGS = {"BR_PKT_UNICAST": "flood", "BR_PKT_MULTICAST": "mcast_flood", "BR_PKT_BROADCAST": "bcast_flood"}

NOBODY = NO_TARGET.variant(
    "flooded-to-nobody",
    "{bridge} had to flood this frame for {address}, and no port could take it.",
    "bridge -d link; bridge vlan",
    headline=bridge.BY_BRIDGE,
)
NO_LISTENER = NO_TARGET.variant(
    "no-listener",
    "{bridge} snoops on multicast, and no port that could take it has a listener for {dst}.",
    "bridge -d mdb show dev {bridge}",
    headline=bridge.BY_BRIDGE,
)
OWN_COPY = bridge.VLAN.variant(
    "own-copy",
    "{ports}The device {bridge} itself is not in VLAN {vid}, so its own stack gets no copy.",
    "bridge vlan show",
)


class Port(NamedTuple):
    state: str
    isolated: bool
    proxy_arp: bool
    flags_off: list[str]


@question(dict[str, Port])
def bridge_ports(name: str) -> dict[str, Port] | None:
    if (rows := rows_of("ip", "-d", "link", "show", "master", name)) is None:
        return None
    ports = {str(row.get("ifname")): part_of(row, "linkinfo", "info_slave_data") for row in rows}
    return {
        port: Port(
            state=str(data["state"]),
            isolated=bool(data.get("isolated")),
            proxy_arp=bool(data.get("proxy_arp")),
            flags_off=[flag for flag in _FLAGS.values() if data.get(flag) is False],
        )
        for port, data in ports.items()
        if "state" in data
    }


def _obstacle(seen: SimpleNamespace, port: Port, vlan_state: str | None) -> str | None:
    flag = _FLAGS.get(seen.kind)
    if port.state != "forwarding":
        return "is down or disabled" if port.state == "disabled" else f"is in the state {port.state}"
    if vlan_state != "forwarding":
        return (
            f"has VLAN {seen.vid} in the state {vlan_state}" if vlan_state else f"is not in VLAN {seen.vid}"
        )
    if port.isolated and seen.from_isolated:
        return f"is isolated, as {seen.port} is"
    # The bridge's own broadcasts and multicasts pass whatever the flags say.
    if flag in port.flags_off and (flag == "flood" or seen.port != seen.bridge):
        return f"has {flag} off"
    return "has proxy_arp on" if port.proxy_arp else None


def left_out(case: Case) -> str:
    """A sentence on the ports that the last bridge to flood this frame passed over, if any."""
    if not (seen := case.last(FLOOD, since=0)) or not (
        ports := case.ask(bridge_ports, seen.bridge, hop=seen.at)
    ):
        return ""
    others = {name: port for name, port in ports.items() if name != seen.port}
    if not others:
        return f"{seen.bridge} has no other port."
    members = case.ask(bridge.vlan_members, seen.vid, hop=seen.at) if seen.filtered else None
    obstacles = {
        name: _obstacle(seen, port, "forwarding" if members is None else members.get(name))
        for name, port in others.items()
    }
    phrases = [f"{name} {obstacle}" for name, obstacle in obstacles.items() if obstacle]
    return f"{seen.bridge} did not flood it to every port: {listed(phrases)}." if phrases else ""


@explains(near="br_flood", reasons=f"{NO_REASON} NO_TX_TARGET", needs=[FLOOD, bridge.PASSED_ON])
def for_lack_of_a_port(case: Case) -> Diagnosis | None:
    seen = case.last(FLOOD)
    if not seen or seen.also_local or not case.lacks(bridge.PASSED_ON, seen.at):
        return None
    address = (seen.port != seen.bridge and link_destination(case)) or case.say("{dst}")
    return NOBODY(inferred=case.reason == NO_REASON, bridge=seen.bridge, address=address, more=left_out(case))


@explains(near="br_multicast_flood", reasons=f"{NO_REASON} NO_TX_TARGET", needs=[SNOOPED, bridge.PASSED_ON])
def for_lack_of_a_listener(case: Case) -> Diagnosis | None:
    """A port that turns multicast into unicast gets a copy, and the frame itself is freed."""
    seen = case.last(SNOOPED)
    if not seen or seen.also_local or _COPIES.any_of(case.tail) or not case.lacks(bridge.PASSED_ON, seen.at):
        return None
    return NO_LISTENER(inferred=case.reason == NO_REASON, bridge=seen.bridge)


@explains(near="br_pass_frame_up", reasons=NO_REASON, needs=[FLOOD])
def as_the_copy_for_the_bridge_itself(case: Case) -> Diagnosis | None:
    """The bridge's own stack gets a flooded frame last, so this one can tell of the ports."""
    seen = case.last(FLOOD) if case.place == "br_pass_frame_up" else None
    if not seen or not seen.filtered:
        return None
    ports = left_out(case)
    return OWN_COPY(bridge=seen.bridge, vid=seen.vid, ports=ports and f"{ports} ")


@routine
def flooded_to_a_bridge_outside_its_vlan(case: Case, diagnosis: Diagnosis) -> bool:
    return diagnosis.cause is OWN_COPY
