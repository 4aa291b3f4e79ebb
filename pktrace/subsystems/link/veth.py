"""veth pairs."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import DROP, NO_REASON, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.framework.wording import Verbatim, quoted
from pktrace.subsystems.link.device import DOWN, PEER_REFUSED, SIZE, STATE, is_too_long, was_not_ready
from pktrace.subsystems.link.links import namespace_of_inode

_PEER = "skb.dev.priv(veth_priv).peer"
PEER = Evidence(
    DROP,
    module="veth",
    veth_peer=f"{_PEER}.name",
    veth_peer_mtu=f"{_PEER}.mtu",
    veth_peer_up=f"{_PEER}.flags & 0x1",
    veth_peer_netns=f"{_PEER}.nd_net.net.ns.inum",
)

TOO_LARGE = PEER_REFUSED.variant(
    "mtu",
    "It is too large for the MTU ({limit}) of {peer} in {there}, the other end of {dev}, which has {own}. "
    "Make the two MTUs equal.",
    "ip link show dev {dev}",
)
_PEER_IS_DOWN = "{peer} in {there}, the other end of {dev}, is down."
REFUSED_WHILE_DOWN = PEER_REFUSED.variant("peer-down", _PEER_IS_DOWN, "ip link show dev {dev}")
NO_CARRIER = DOWN.variant("peer-down", "{dev} has no carrier: " + _PEER_IS_DOWN)


def _peer(case: Case) -> SimpleNamespace | None:
    """The fields mean something only where the device is a veth."""
    state = case.last(STATE)
    return case.last(PEER) if state and state.dev_kind == "veth" and state.dev_up else None


def _words(case: Case, peer: SimpleNamespace, purpose: str, setting: str) -> dict[str, Any]:
    """With the command that gives the peer that setting, if its namespace can be entered."""
    found, remedy = case.ask(namespace_of_inode, peer.veth_peer_netns), ""
    if found and found.way_in is not None:
        ip = Verbatim(" ".join(map(quoted, (*found.way_in, "ip"))))
        template = purpose + ": `host: {ip} link set dev {peer} " + setting + "`."
        remedy = case.say(template, ip=ip, peer=peer.veth_peer)
    there = found.name if found else f"namespace {peer.veth_peer_netns}"
    return {"peer": peer.veth_peer, "there": there, "more": remedy}


@explains(reasons=NO_REASON)
def by_the_other_end(case: Case) -> Diagnosis | None:
    if case.place not in PEER_REFUSED.places or not (peer := _peer(case)):
        return None
    if not peer.veth_peer_up:
        return REFUSED_WHILE_DOWN(**_words(case, peer, "To turn it on", "up"))
    own, limit = case.last(SIZE), peer.veth_peer_mtu
    if own and own.dev_mtu > limit and is_too_long(case, limit):
        words = _words(case, peer, "To raise it", f"mtu {int(own.dev_mtu)}")
        return TOO_LARGE(mtu=limit, limit=limit, own=own.dev_mtu, **words)
    return None


@explains(near="noop_enqueue", rank=-2)
def for_its_peer_being_down(case: Case) -> Diagnosis | None:
    if was_not_ready(case) and (peer := _peer(case)) and not peer.veth_peer_up:
        return NO_CARRIER(**_words(case, peer, "To turn it on", "up"))
    return None
