"""What tunnels have in common, and Geneve, GRE and IP in IP. vxlan.py has more."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    UNWRAPS,
    WRAPS,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    implied,
    stage,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip.routing import NO_ROUTE, TOO_BIG
from pktrace.subsystems.link.links import routes_towards

stage("network", "vxlan_rcv geneve_udp_encap_recv")
WRAPS.add("*encap* *tunnel_xmit* *xmit_skb* vxlan_xmit* geneve_xmit*")
implied("validate_xmit_skb*", by="__dev_queue_xmit")  # it only has the name of one that wraps
UNWRAPS.add("*tunnel_rcv* vxlan_rcv *encap_recv* gro_cells*")
MILESTONES.add("vxlan_xmit vxlan_rcv geneve_xmit ip_tunnel_xmit ip_tunnel_rcv")
INCIDENTAL.add("*_handle_offloads *_dst_lookup encap_bypass_if_local vxlan_xmit_one *_parse_protocol")

IP_TUNNEL = Evidence("ip_tunnel_xmit", tunnel="dev.name", remote="tnl_params.daddr as ipv4")
_GENEVE = "dev.priv(geneve_dev).cfg.info"
GENEVE = Evidence(
    "geneve_xmit",
    tunnel="dev.name",
    remote=f"{_GENEVE}.key.u.ipv4.dst as ipv4",
    over_ipv6=f"{_GENEVE}.mode & 0x2",
)
_ERROR_SENT = Consulted("__icmp_send icmp_ndo_send icmp6_send icmpv6_ndo_send")
_LINK_FAILURE = Consulted("ipv4_link_failure ip6_link_failure")
_PER_PACKET = "0.0.0.0"  # the remote of a tunnel that gets it from each packet's route

NO_TARGET = Cause(
    "no-target",
    "for lack of a port to send it to",
    "The bridge or tunnel has no usable port or remote for it.",
    "bridge link; bridge fdb",
    reasons="NO_TX_TARGET VXLAN_NO_REMOTE",
)
UNKNOWN_VNI = Cause(
    "unknown-vni",
    "for an unknown VNI",
    "No VXLAN device has its number.",
    "ip -d link show type vxlan",
    reasons="VXLAN_VNI_NOT_FOUND",
)
NO_WAY_TO_REMOTE = NO_ROUTE.variant(
    "tunnel-remote",
    "No route leads to {remote}, the remote end of {tunnel}.",
    "ip {version} route show match {remote}",
)
LOOP = NO_ROUTE.variant(
    "tunnel-loop",
    "The route to {remote}, the remote end of {tunnel}, leads into {tunnel} itself.",
    "ip route get {remote}",
)
BAD_SOURCE = NO_ROUTE.variant(
    "tunnel-source",
    "No route leads to {remote}, the remote end of {tunnel}, from the local address and device that it has.",
    "ip -d link show dev {tunnel}; ip address",
)
TOO_BIG_WRAPPED = TOO_BIG.variant(
    "tunnel",
    "With the headers of {tunnel} it would exceed the MTU of the path to {remote}, and it may not be "
    "fragmented.",
    "ip link show dev {tunnel}; ip route show cache",
)
NOT_WRAPPED = Cause(
    "tunnel-failed",
    "by the tunnel {tunnel}",
    "It could not be wrapped and sent to {remote}. The usual cause is that no route leads there.",
    "ip -d -s -s link show dev {tunnel}; ip route",
)


def for_the_way_to(case: Case, remote: str, tunnel: str) -> Diagnosis | None:
    """If the kernel says that there is no route, it means the outer packet, which does not exist yet."""
    routes, is_said = case.ask(routes_towards, remote), case.reason != NO_REASON
    if routes and routes.devices == [tunnel]:
        return LOOP(tunnel=tunnel, remote=remote)
    if routes and routes.exist:
        return BAD_SOURCE(tunnel=tunnel, remote=remote) if is_said else None
    if is_said or routes:
        version = "-6" if ":" in remote else "-4"
        return NO_WAY_TO_REMOTE(inferred=not is_said, version=version, tunnel=tunnel, remote=remote)
    return None


@explains(near="ip_tunnel_xmit", reasons=NO_REASON, needs=[IP_TUNNEL, _LINK_FAILURE])
def too_large_to_be_wrapped(case: Case) -> Diagnosis | None:
    """The tunnel's only other error to the sender is that of a link failure."""
    seen = case.last(IP_TUNNEL, case.netns_hop)
    if not seen or case.place != "ip_tunnel_xmit" or case.latest(_ERROR_SENT, seen.at) is None:
        return None
    return (
        TOO_BIG_WRAPPED(tunnel=seen.tunnel, remote=seen.remote)
        if case.lacks(_LINK_FAILURE, seen.at)
        else None
    )


@explains(near="ip_tunnel_xmit", reasons=NO_REASON, needs=[IP_TUNNEL])
def before_it_was_wrapped(case: Case) -> Diagnosis | None:
    seen = case.last(IP_TUNNEL)
    return for_the_way_to(case, seen.remote, seen.tunnel) if seen and seen.remote != _PER_PACKET else None


@explains(near="geneve_xmit", reasons=NO_REASON, needs=[GENEVE], silent=True)
def before_geneve_wrapped_it(case: Case) -> Diagnosis | None:
    """The driver frees it as if all were well. One that it has wrapped is at a later stage."""
    if case.alive or not (seen := case.last(GENEVE)):
        return None
    case.require_complete()
    return NOT_WRAPPED(
        tunnel=seen.tunnel,
        remote="its remote end" if seen.over_ipv6 or seen.remote == _PER_PACKET else seen.remote,
    )
