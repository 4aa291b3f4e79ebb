"""IPv4 and IPv6: sending, receiving, routing and forwarding."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence

from pktrace.model import Flow
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    BUSY,
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    URGENT,
    VALUED,
    Cause,
    Consulted,
    Diagnosis,
    NameSet,
    implied,
    only_with,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import is_multicast

role("GATE_LOCAL_OUT", "__ip_local_out __ip6_local_out")
role("GATE_NETWORK", "ip6_output")  # IPv6 TCP bypasses __ip6_local_out
# After hooks, reassembly, decryption.
role("GATE_NETWORK", "ip_protocol_deliver_rcu ip6_protocol_deliver_rcu")
# So that a rewrite is shown near the hook that made it. IPv6 reassembles after its last gate.
role("HEADERS", "ip_forward ip6_forward ip_local_deliver ip6_input ip_finish_output ip6_finish_output")
role("HEADERS", "udpv6_rcv tcp_v6_rcv icmpv6_rcv")
# Their second skb is an earlier packet of the batch, which only lends its route.
NO_SECOND_SKB = NameSet("ip_route_use_hint ip_rcv_finish_core")
# At these, a packet's device is the one that routing knows it by, and no port of a bridge or a bond.
FORWARDS = Consulted("ip_forward ip6_forward")
TAKES_IN = Consulted("ip_forward ip6_forward ip_local_deliver ip6_input")
ROUTES_OUT = Consulted("ip_finish_output2 ip6_finish_output2")
stage(
    "network",
    """ip_rcv ip_rcv_core ipv6_rcv ip6_rcv_core __ip_local_out __ip6_local_out ip_output ip6_output ip_forward
    ip6_forward ip_local_deliver ip6_input ip_protocol_deliver_rcu ip6_protocol_deliver_rcu ip_finish_output2
    ip6_finish_output2""",
)
implied("ip_rcv", by="ip_rcv_core")
implied("ipv6_rcv", by="ip6_rcv_core")
implied("ip_output", by="ip_finish_output2")
# They only show rewrites, and the next gate is soon enough for those of anything but netfilter.
only_with("ip_finish_output ip6_finish_output", loaded="nft_do_chain ipt_do_table ip6t_do_table ip_vs_leave")
VALUED["__ip_local_out"] = "outgoing IPv4 packets are first seen at their device"
MILESTONES.add("ip_forward ip6_forward ip_local_deliver ip6_input ip_mr_input ip6_mc_input")
URGENT.add("ip_* __ip* ip6* ipv6_*")
BUSY.add("""__ip_local_out ip_finish_output2 ip_rcv_core fib_validate_source ip_local_deliver
    ip_protocol_deliver_rcu""")
HELPERS.add("""*_options *_find_hdr *_skip_exthdr ipv4_dst_check *_dst_hoplimit *_rcv_core *_rcv_finish
    *_rcv_finish_core *_forward_finish *_deliver_finish ip6_input_finish *_protocol_deliver_rcu
    ip_finish_output ip6_finish_output ip_route_input_slow ip_route_input_rcu *mkroute_input ip_route_use_hint
    *fib_validate_source fib6_* ip6_pol_route* ip6_route_input_lookup fib_select_path""")
INCIDENTAL.add("""ip_route_input* ip6_route_input ip6_route_lookup ip6_multipath_* *_finish_output2
    ip_local_deliver ip6_input fib_compute_spec_dst ip6_parse_tlv ipv6_parse_hopopts ipv6_opt_accepted
    mroute6_is_socket""")

AFTER_ROUTING = NameSet("ip_rcv_finish_core ip_rcv_finish ip_rcv ip_list_rcv_finish ip_sublist_rcv")
RECEIVES = Consulted("ip_rcv ip_rcv_core ipv6_rcv ip6_rcv_core")
DROPS_IN_IP = NameSet("ip_* ip6_* ipv6_* nf_hook_slow")
_ACCEPTS_GROUP = Consulted("ip_mc_validate_source")
# `ip route get` fails where there is no route.
SHOW_ROUTES = "{ip} rule show; {ip} route show table all match {dst}"

NO_ROUTE = Cause(
    "no-route",
    "for lack of a route",
    "No route leads to {dst}.",
    SHOW_ROUTES,
    reasons="IP_INNOROUTES IP_OUTNOROUTES",
)
BLACKHOLE = Cause(
    "blackhole-route",
    "by a blackhole route",
    "The route or rule for {dst} discards packets.",
    "{ip} rule show; {ip} route show table all type blackhole",
)
# An IPv4 blackhole route never gets here: the lookup itself fails.
DISCARDED = NO_ROUTE.variant(
    "discarded",
    "Its route discards packets, and is no blackhole route. That happens when an IPsec policy has no state "
    "yet, when a device or next hop has just been removed, and when a tunnel hands a packet straight back.",
    "ip xfrm policy; ip xfrm state list nokeys; {ip} route show table all match {dst}",
    headline="for lack of a usable route",
    places="dst_discard dst_discard_out",
)
REJECTED = Cause(
    "unreachable-route",
    "by a rejecting route",
    "The route or rule for {dst} is of type unreachable or prohibit.",
    SHOW_ROUTES,
)
NO_WAY_BACK = NO_ROUTE.variant(
    "for-the-answer",
    "It arrived, but {netns} found no usable route from {dst} back to {src} for the answer.",
    "{ip} rule show; {ip} route show table all match {src}",
    headline="for lack of a route back",
)
FORWARDING_OFF = Cause(
    "forwarding-off",
    "because it is not for this host, and forwarding is off",
    "{dst} is not an address of {netns}, and {dev} does not forward. Either the packet came to the wrong "
    "place, or {netns} lacks that address, or it is meant to route and needs forwarding on.",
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
    "ipv6-off",
    "because IPv6 is off",
    "IPv6 is disabled on {dev}.",
    "sysctl net.ipv6.conf.{dev_setting}.disable_ipv6",
    reasons="IPV6DISABLED",
)
NOT_SUBSCRIBED = Cause(
    "not-subscribed",
    "because nobody listens to its group",
    "{dev} has not joined {dst}, or only for other sources.",
    "ip maddr show dev {dev}",
    places="ip6_mc_input",
)
LINK_BROADCAST = Cause(
    "link-broadcast",
    "because it came in a broadcast frame",
    "Its route says to forward it, but its frame was for {frame}, and only unicast frames are forwarded.",
    "{ip} route show table all match {dst}",
)


ON_ONE_DEVICE = FORWARDING_OFF.variant(
    "on-device",
    "{dst} is not a local address. Forwarding is on in {netns}, but off for {dev}. "
    "If it is meant to route this: `sysctl -w net.ipv4.conf.{dev_setting}.forwarding=1`.",
    "sysctl net.ipv4.ip_forward net.ipv4.conf.{dev_setting}.forwarding",
)
NO_TABLE_HAS_ONE = NO_ROUTE.variant("in-no-table", "{netns} has no route to {dst} in {tables}.")
IN_ANOTHER_TABLE = NO_ROUTE.variant(
    "in-other-table",
    "{netns} has no route to {dst} in {tables}. There is one in {others}, but no rule leads there.",
)
_BY_ERROR = {errno.EINVAL: BLACKHOLE, errno.ENETUNREACH: NO_ROUTE}
_BY_RULE = {
    cause: cause.variant(
        "by-rule",
        "Routing rule {priority} ({selector}) in {netns} refuses it.",
        "{ip} rule show",
        headline="by routing rule {priority}",
    )
    for cause in (NO_ROUTE, BLACKHOLE, REJECTED)
}
_BY_ROUTE = {
    cause: cause.variant(
        "by-route",
        "The route to {dst} is {route} in {where}.",
        "{ip} rule show; {ip} route show table {table}",
    )
    for cause in (BLACKHOLE, REJECTED)
}


def arrival_device(case: Case) -> str:
    """Where IP received it. A VRF puts its own device in that one's place afterwards."""
    hop = case.latest(RECEIVES, case.netns_hop)
    return (hop is not None and case.at(hop).dev) or case.dev or ""


def decision_on_arrival(case: Case) -> fib.Decision | None:
    """For a packet that has been neither rewritten nor marked since it was routed."""
    if case.latest(RECEIVES, case.netns_hop) is None:
        return None
    dev = arrival_device(case)
    return fib.decide(case, fib.Lookup(case.flow, iif=dev, mark=case.mark, vrf_member=dev))


def redirections(case: Case) -> Iterator[tuple[str | None, Flow, Flow]]:
    """Each rewrite of its destination: the namespace, and the flow before and after."""
    for change in case.changes:
        before, after = change.before, change.after
        if change.kind != "rewrite" or not isinstance(before, Flow) or not isinstance(after, Flow):
            continue
        if (before.dst, before.dport) != (after.dst, after.dport):
            yield case.at(change.hop).netns, before, after


def _tables(names: Sequence[str]) -> str:
    return f"table {names[0]}" if len(names) == 1 else f"tables {', '.join(names)}"


def refusal(error: int, decision: fib.Decision | None, *, inferred: bool = True) -> Diagnosis:
    """For a lookup that failed. The host's rules and routes are named only if they give the same error."""
    cause = _BY_ERROR.get(error, REJECTED)
    if not decision or decision.error != error:
        return cause(inferred=inferred)
    if route := decision.route:
        return _BY_ROUTE[cause](inferred=inferred, route=route, where=decision.where, table=route.table)
    if rule := decision.rule:
        return _BY_RULE[cause](inferred=inferred, priority=rule.priority, selector=rule)
    searched = [table for table in decision.searched if table not in ("local", "default")]
    return (IN_ANOTHER_TABLE if decision.elsewhere else NO_TABLE_HAS_ONE)(
        inferred=inferred,
        tables=_tables(searched) if searched else "any table that its rules lead to",
        others=_tables(decision.elsewhere),
    )


def forwards_ipv6(case: Case) -> bool:
    """The drop tells of the namespace and of the skb's device. In a VRF, that is not the one that counts."""
    if case.drop and case.drop.forwards_ipv6:
        return True
    dev = arrival_device(case)
    return dev != case.dev and bool(case.ask(fib.net_setting, f"ipv6/conf/{dev}/force_forwarding"))


@explains()
def by_its_route(case: Case) -> Diagnosis | None:
    """The kernel's reasons lump these together, or are silent."""
    assert case.drop
    error = case.drop.route_error
    if "ip_error" in (case.place, *case.tail):
        if case.drop.forwards_ipv4:
            is_stated = error == errno.ENETUNREACH and case.reason in NO_ROUTE.reasons
            return refusal(error, decision_on_arrival(case), inferred=not is_stated)
        if case.ask(fib.net_setting, "ipv4/ip_forward"):
            return ON_ONE_DEVICE(dev=arrival_device(case))
        return FORWARDING_OFF(setting="net.ipv4.ip_forward")
    # For other reasons the skb may have its outgoing device by now, whose force_forwarding does not count.
    if case.place == "ip6_forward" and case.reason == "IP_INADDRERRORS" and not forwards_ipv6(case):
        return FORWARDING_OFF(setting="net.ipv6.conf.all.forwarding")
    if not case.is_ipv6:
        return None
    if error in (errno.EHOSTUNREACH, errno.EACCES):
        return refusal(error, decision_on_arrival(case))
    if case.reason == NO_REASON and case.place in DISCARDED.places and error == errno.EINVAL:
        return refusal(errno.EINVAL, decision_on_arrival(case))
    if case.reason == "IP_INNOROUTES":
        decision = decision_on_arrival(case)
        # In a VRF, the kernel lets go of the route before it drops the packet.
        if not error and decision and decision.error in (errno.EHOSTUNREACH, errno.EACCES):
            return refusal(decision.error, decision)
        return refusal(errno.ENETUNREACH, decision, inferred=False)
    return None


@explains(near="ip_forward ip6_forward", reasons=NO_REASON)
def for_coming_as_a_broadcast(case: Case) -> Diagnosis | None:
    """The first thing that forwarding checks."""
    if case.place not in ("ip_forward", "ip6_forward") or not (headers := case.headers):
        return None
    return (
        LINK_BROADCAST(frame=headers.frame[:6].hex(":"))
        if headers.has_link and headers.frame[0] & 1
        else None
    )


@explains(near="ip_forward ip6_forward", reasons="IP_INHDR")
def for_its_ttl(case: Case) -> Diagnosis | None:
    if case.place not in ("ip_forward", "ip6_forward") or (case.headers and (case.headers.ttl or 0) > 1):
        return None
    decision = decision_on_arrival(case)
    if not decision or not decision.route or decision.route.type != "unicast":
        return TTL()
    return TTL(more=f"Its route here is {decision.route} in {decision.where}.")


@explains(reasons=NO_REASON, needs=[_ACCEPTS_GROUP])
def for_its_ipv4_group(case: Case) -> Diagnosis | None:
    if case.place in AFTER_ROUTING and is_multicast(case.flow.dst) and case.lacks(_ACCEPTS_GROUP):
        return NOT_SUBSCRIBED()
    return None


def is_link_local(address: str | None) -> bool:
    """Only IPv6 restricts such addresses."""
    return (address or "").startswith("fe80:")
