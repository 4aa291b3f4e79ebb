"""IPv4 and IPv6: sending, receiving, routing and forwarding."""

from __future__ import annotations

import errno

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import (
    HELPERS,
    MILESTONES,
    URGENT,
    VALUED,
    Cause,
    Diagnosis,
    NameSet,
    role,
    stage,
)
from pktrace.subsystems.icmp import SENDS_ERROR
from pktrace.subsystems.rules import explains

role("GATE_LOCAL_OUT", "__ip_local_out __ip6_local_out")
role("GATE_NETWORK", "ip6_output")  # IPv6 TCP bypasses __ip6_local_out
role(
    "GATE_NETWORK", "ip_protocol_deliver_rcu ip6_protocol_deliver_rcu"
)  # after hooks, reassembly, decryption
# So that a rewrite is shown near the hook that made it. IPv6 reassembles after its last gate.
role("HEADERS", "ip_forward ip6_forward ip_local_deliver ip6_input ip_finish_output ip6_finish_output")
role("HEADERS", "udpv6_rcv tcp_v6_rcv icmpv6_rcv")
# Their second skb is an earlier packet of the batch, which only lends its route.
NO_SECOND_SKB = NameSet("ip_route_use_hint ip_rcv_finish_core")
stage(
    "network",
    """ip_rcv ip_rcv_core ipv6_rcv ip6_rcv_core __ip_local_out __ip6_local_out ip_output ip6_output ip_forward
    ip6_forward ip_local_deliver ip6_input ip_protocol_deliver_rcu ip6_protocol_deliver_rcu ip_finish_output2
    ip6_finish_output2""",
)
VALUED["__ip_local_out"] = "outgoing IPv4 packets are first seen at their device"
MILESTONES.add("ip_forward ip6_forward ip_local_deliver ip6_input ip_mr_input ip6_mc_input")
URGENT.add("ip_* __ip* ip6* ipv6_*")
HELPERS.add("""*_options *_find_hdr *_skip_exthdr ipv4_dst_check *_dst_hoplimit *_rcv_core *_rcv_finish
    *_rcv_finish_core *_forward_finish *_deliver_finish ip6_input_finish *_protocol_deliver_rcu
    ip_finish_output ip6_finish_output ip_route_input_slow ip_route_input_rcu *mkroute_input ip_route_use_hint
    *fib_validate_source fib6_* ip6_pol_route* ip6_route_input_lookup fib_select_path""")

NO_ROUTE = Cause(
    "no-route",
    "for lack of a route",
    "No route leads to {dst}.",
    "{ip} route get {dst}",
    reasons="IP_INNOROUTES IP_OUTNOROUTES",
)
BLACKHOLE = Cause(
    "blackhole-route",
    "by a blackhole route",
    "The route to {dst} discards packets.",
    "{ip} route show type blackhole",
    places="dst_discard dst_discard_out",
)
REJECTED = Cause(
    "unreachable-route",
    "by a rejecting route",
    "The route to {dst} is of type unreachable or prohibit.",
    "{ip} route show match {dst}",
)
FORWARDING_OFF = Cause(
    "forwarding-off",
    "because forwarding is off",
    "{dst} is not a local address, and {dev} does not forward.",
    "sysctl {setting}",
)
TTL = Cause(
    "ttl-exceeded",
    "because its TTL ran out",
    "It was sent with a low TTL, or is caught in a loop.",
    "{ip} route get {dst}",
)
TOO_BIG = Cause(
    "too-big",
    "for being too large",
    "It is longer than the MTU of {mtu}, and may not be fragmented.",
    "ip link; {ip} route get {dst}",
    reasons="PKT_TOO_BIG",
    places="ip_fragment ip6_fragment",
)
Cause(
    "rp-filter",
    "by the reverse path filter",
    "The route back to {src} does not go through {dev}.",
    "sysctl net.ipv4.conf.all.rp_filter net.ipv4.conf.{dev_setting}.rp_filter; ip route get {src}",
    reasons="IP_RPFILTER",
)
Cause(
    "martian",
    "for an impossible address",
    "A packet from {src} to {dst} cannot come from outside.",
    "sysctl net.ipv4.conf.{dev_setting}.accept_local net.ipv4.conf.{dev_setting}.route_localnet",
    reasons="IP_LOCAL_SOURCE IP_INVALID_SOURCE IP_INVALID_DEST IP_LOCALNET IP_INADDRERRORS",
)
Cause(
    "ipv6-off",
    "because IPv6 is off",
    "IPv6 is disabled on {dev}.",
    "sysctl net.ipv6.conf.{dev_setting}.disable_ipv6",
    reasons="IPV6DISABLED",
)
Cause(
    "not-subscribed",
    "because nobody listens to its group",
    "{dev} has not joined {dst}.",
    "ip maddr show dev {dev}",
    places="ip6_mc_input",
)


@explains()
def by_its_route(case: Case) -> Diagnosis | None:
    """The kernel's reasons lump these together, or are silent."""
    assert case.drop
    error = case.drop.route_error
    if "ip_error" in (case.place, *case.tail):
        if not case.drop.forwards_ipv4:
            return FORWARDING_OFF(setting="net.ipv4.ip_forward")
        cause = {errno.EINVAL: BLACKHOLE, errno.ENETUNREACH: NO_ROUTE}.get(error, REJECTED)
        return cause(inferred=case.reason not in cause.reasons)
    if case.is_ipv6 and error in (errno.EHOSTUNREACH, errno.EACCES):
        return REJECTED()
    if case.place == "ip6_forward" and not case.drop.forwards_ipv6:
        return FORWARDING_OFF(setting="net.ipv6.conf.all.forwarding")
    return None


@explains(near="ip_forward ip6_forward", reasons="IP_INHDR", needs=[SENDS_ERROR])
def for_its_ttl(case: Case) -> Diagnosis | None:
    return TTL() if case.place in ("ip_forward", "ip6_forward") and not case.lacks(SENDS_ERROR) else None
