"""Bonds."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Consulted, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains, routine
from pktrace.subsystems.link.device import is_for_a_group
from pktrace.subsystems.tunnels.tunnels import NO_TARGET

_PORT = "skb.dev.rx_handler_data(slave)"
RECEIVE = Evidence(
    "bond_handle_frame",
    bond=f"{_PORT}.bond.dev.name",
    port="skb.dev.name",
    inactive=f"{_PORT}.inactive",
    mode=f"{_PORT}.bond.params.mode",
    active=f"{_PORT}.bond.curr_active_slave.dev.name?",
)
TRANSMIT = Evidence("bond_start_xmit", bond="dev.name")
_HANDED_ON = Consulted("bond_dev_queue_xmit skb_clone")
_LACP = 4

INACTIVE = Cause(
    "bond-inactive-port",
    "by the bond {bond}",
    "{port} is an inactive port of {bond}, and what arrives there is discarded. {why}",
    "ip -d link show master {bond}",
)
NO_PORT = NO_TARGET.variant(
    "bond-no-port",
    "{bond} has no active port to send it through.",
    "ip -d link show master {bond}",
    headline="by the bond {bond}",
)


@explains(near="bond_handle_frame", reasons=f"{NO_REASON} UNHANDLED_PROTO", needs=[RECEIVE])
def on_an_inactive_port(case: Case) -> Diagnosis | None:
    seen = case.last(RECEIVE)
    if not seen or not seen.inactive or seen.port != case.dev or "netif_receive_skb" not in case.place:
        return None
    why = f"The active port is {seen.active}." if seen.active else "No port is active."
    if seen.mode == _LACP:
        why = "LACP has not made it part of the active aggregate."
    return INACTIVE(bond=seen.bond, port=seen.port, why=why)


@routine
def came_on_every_port(case: Case, diagnosis: Diagnosis) -> bool:
    return diagnosis.cause is INACTIVE and is_for_a_group(case)


@explains(near="bond_start_xmit", reasons=NO_REASON, needs=[TRANSMIT, _HANDED_ON])
def for_lack_of_a_port(case: Case) -> Diagnosis | None:
    seen = case.last(TRANSMIT)
    return NO_PORT(bond=seen.bond) if seen and case.lacks(_HANDED_ON, seen.at) else None
