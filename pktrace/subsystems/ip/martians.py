"""Packets whose addresses are impossible where they arrive, and the reverse path filter."""

from __future__ import annotations

from pktrace.model import Flow, reply_to, spoken
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Consulted, Diagnosis, implied
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import is_multicast
from pktrace.subsystems.ip.routing import (
    AFTER_ROUTING,
    arrival_device,
    decision_on_arrival,
    forwards_ipv6,
    is_link_local,
    redirections,
)

_REFUSES_SOURCE = Consulted("ip_handle_martian_source")
_CHECKS_SOURCE = Consulted("fib_validate_source __fib_validate_source")
implied("__fib_validate_source", by="fib_validate_source")
_IPV4_REASONS = "IP_LOCAL_SOURCE IP_INVALID_SOURCE IP_INVALID_DEST IP_LOCALNET"
_RP_SETTINGS = "sysctl net.ipv4.conf.all.rp_filter net.ipv4.conf.{dev_setting}.rp_filter"

MARTIAN = Cause(
    "martian",
    "for an impossible address",
    "The kernel does not accept a packet from {src} to {dst} there; the trace does not show which address it "
    "objects to.",
    "sysctl net.ipv4.conf.{dev_setting}.accept_local net.ipv4.conf.{dev_setting}.route_localnet",
    reasons=f"{_IPV4_REASONS} IP_INADDRERRORS",
)
OWN_SOURCE = MARTIAN.variant(
    "own-source",
    "Its source {src} is an address of {netns} itself, which is refused on {dev} whatever rp_filter says. "
    "{remedy} `sysctl -w net.ipv4.conf.{dev_setting}.accept_local=1`.",
    "ip address show to {src}; sysctl net.ipv4.conf.{dev_setting}.accept_local",
)
LOCALNET = MARTIAN.variant(
    "loopback-address",
    "Its {end} {address} is a loopback address, and it came in on {dev}. "
    "To allow that: `sysctl -w net.ipv4.conf.{dev_setting}.route_localnet=1`.",
    "sysctl net.ipv4.conf.all.route_localnet net.ipv4.conf.{dev_setting}.route_localnet",
)
NEVER_VALID = MARTIAN.variant(
    "invalid-address", "{address} is {what}, which cannot be the {end} of this packet.", "{ip} address show"
)
BEYOND_ITS_LINK = MARTIAN.variant(
    "link-local-source",
    "Its source {src} is link-local, so it is not forwarded. The sender needs an address of wider scope.",
    "ip -6 address show",
)
RP_FILTER = Cause(
    "rp-filter",
    "by the reverse path filter",
    "The filter found no route back to {src} that it accepts for {dev}.",
    _RP_SETTINGS + "; ip rule show; ip route show table all match {src}",
    reasons="IP_RPFILTER",
)
OTHER_WAY_BACK = RP_FILTER.variant(
    "other-device",
    "It came in on {dev}, but the route back to {src} is {route} in {where}. "
    "To accept such packets: `sysctl -w net.ipv4.conf.{dev_setting}.rp_filter=2`.",
)
NO_WAY_BACK = RP_FILTER.variant(
    "no-route-back", "It came in on {dev}, and {netns} has no usable route back to {src}."
)
MARK_IGNORED = RP_FILTER.variant(
    "mark-ignored",
    "Only with its mark {mark} does the route back to {src} go through {dev}, and the filter ignores marks. "
    "To change that: `sysctl -w net.ipv4.conf.{dev_setting}.src_valid_mark=1`.",
)


def _never_valid(flow: Flow) -> Diagnosis | None:
    if is_multicast(flow.src) or flow.src == "255.255.255.255":
        return NEVER_VALID(address=flow.src, what="an address of many hosts", end="source")
    for end, address in (("source", flow.src), ("destination", flow.dst)):
        if address == "0.0.0.0":
            return NEVER_VALID(address=address, what="the unspecified address", end=end)
        if address == "::1":
            return NEVER_VALID(address=address, what="the loopback address", end=end)
    return None


def _own_source(case: Case) -> Diagnosis:
    remedy = "To accept it:"
    for gateway, before, after in redirections(case):
        if before.src == after.src == after.dst and gateway != case.netns:
            remedy = f"{spoken(gateway)} rewrote only its destination {before.dst}: add SNAT there, or run"
    return OWN_SOURCE(dev=arrival_device(case), remedy=remedy)


def _by_its_addresses(case: Case) -> Diagnosis | None:
    """In the kernel's order. What it checks first, it refuses without looking at the source's route."""
    flow = case.flow
    if case.reason == "IP_LOCAL_SOURCE":
        return _own_source(case)
    if case.reason != "IP_LOCALNET" and not case.lacks(_CHECKS_SOURCE):
        kind = fib.local_type(case, flow.src)
        if kind == "broadcast":
            return NEVER_VALID(address=flow.src, what="a broadcast address", end="source")
        if kind == "local":
            return _own_source(case)
        return MARTIAN() if _REFUSES_SOURCE.any_of(case.tail) else None
    if is_multicast(flow.dst) and "ip_mc_validate_source" not in case.tail:
        return None  # nobody has joined the group, whatever the source
    if found := _never_valid(flow):
        return found
    for end, address in (("destination", flow.dst), ("source", flow.src)):
        if address and address.startswith("127."):
            return LOCALNET(dev=arrival_device(case), end=end, address=address)
    return None


@explains(reasons=f"{_IPV4_REASONS} {NO_REASON}", needs=[_CHECKS_SOURCE])
def as_an_ipv4_martian(case: Case) -> Diagnosis | None:
    """The kernel has reasons for these since 6.13."""
    if case.place not in AFTER_ROUTING or not (found := _by_its_addresses(case)):
        return None
    return found._replace(inferred=case.reason == NO_REASON)


@explains(near="ip6_rcv_core ip6_forward", reasons="IP_INHDR IP_INADDRERRORS")
def as_an_ipv6_martian(case: Case) -> Diagnosis | None:
    if case.place == "ip6_rcv_core" and case.dev != "lo":
        return _never_valid(case.flow)
    if case.place != "ip6_forward" or case.reason != "IP_INADDRERRORS" or not forwards_ipv6(case):
        return None
    if case.flow.src == "::":
        return NEVER_VALID(inferred=False, address="::", what="the unspecified address", end="source")
    return BEYOND_ITS_LINK(inferred=False) if is_link_local(case.flow.src) else None


@explains(reasons="IP_RPFILTER")
def by_the_way_back(case: Case) -> Diagnosis:
    """The filter routes an answer, as if that came in where this packet would leave."""
    dev, flow, onward = arrival_device(case), case.flow, decision_on_arrival(case)
    plain = RP_FILTER(inferred=False, dev=dev)
    if not onward or not onward.route or len(onward.route.devices) > 1:
        return plain
    answer = fib.Lookup(
        reply_to(flow),
        iif=next(iter(onward.route.devices), "lo") if onward.route.type == "unicast" else "lo",
        mark=case.mark,
        vrf_member=dev,
    )
    back = fib.decide(case, answer)
    settings = (f"ipv4/conf/{name}/src_valid_mark" for name in ("all", dev))
    if case.mark and not any(case.ask(fib.net_setting, setting) for setting in settings):
        marked, back = back, fib.decide(case, answer._replace(mark=0))
        if back and not _leads_through(back, dev) and marked and _leads_through(marked, dev):
            return MARK_IGNORED(inferred=False, dev=dev, mark=f"{case.mark:#x}")
    if not back or _leads_through(back, dev):
        return plain
    if back.error:
        return NO_WAY_BACK(inferred=False, dev=dev)
    return OTHER_WAY_BACK(inferred=False, dev=dev, route=back.route, where=back.where)


def _leads_through(decision: fib.Decision, dev: str) -> bool:
    return decision.route is not None and dev in decision.route.devices
