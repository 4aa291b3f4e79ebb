"""Who rewrites addresses and ports, and replies that miss being translated back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.model import Change, Flow, Packet, Rule, reply_to, spoken
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    Cause,
    Consulted,
    Diagnosis,
    implied,
    return_codes,
)
from pktrace.subsystems.framework.rules import Memory, attributes, explains, reviews, routine
from pktrace.subsystems.netfilter import conntrack
from pktrace.subsystems.netfilter.netfilter import HOOK, VERDICTS, circumstance, ran_last
from pktrace.subsystems.netfilter.nftables import CHAIN
from pktrace.subsystems.netfilter.xtables import XTABLES, legacy_rule, table_met
from pktrace.wire import CONTROL, RST, SYN, Message

_REWRITERS: dict[str, Consulted] = {}
_MANIPULATION = Consulted("nf_nat_manip_pkt nf_nat_ipv4_manip_pkt nf_nat_ipv6_manip_pkt")
_NAT_HOOKS = Consulted("nf_nat_ipv4_pre_routing nf_nat_ipv6_in nf_nat_ipv4_local_fn nf_nat_ipv6_local_fn")
_WITH_AN_ENTRY = Consulted("nf_nat_inet_fn")
_DELETES_ENTRY = Consulted("nf_ct_kill_acct")
_NEEDS_AN_ADDRESS = Consulted(
    "nf_nat_masquerade_ipv4 nf_nat_masquerade_ipv6 nf_nat_redirect_ipv4 nf_nat_redirect_ipv6"
)
_IN_AN_ERROR = Consulted("nf_nat_icmp*_reply_translation nf_ip_checksum nf_ip6_checksum __skb_checksum*")
_REROUTING = Consulted("ip_route_me_harder ip6_route_me_harder")
_TARGETS = ("DNAT", "SNAT", "MASQUERADE", "REDIRECT", "NETMAP")
_IP_LAYER = Consulted("ip_rcv ipv6_rcv ip_rcv_core ip6_rcv_core ip_output ip_finish_output2 ip6_output")


def rewriters(author: str, functions: str) -> None:
    """The last of such functions before a rewrite was seen has made it."""
    _REWRITERS.setdefault(author, Consulted()).add(functions)


rewriters("conntrack-entry", "nf_nat_inet_fn nf_nat_icmp_reply_translation nf_nat_icmpv6_reply_translation")
rewriters("conntrack-entry", "nf_flow_offload_ip_hook nf_flow_offload_ipv6_hook")
rewriters("rule", "nft_payload_set_eval")
rewriters("tc", "tcf_nat_act tcf_pedit_act tcf_ct_act")
rewriters("bpf", "tc:* xdp:* cls_bpf_classify bpf_skb_store_bytes bpf_prog_run_generic_xdp")
rewriters("ovs", "ovs_execute_actions ovs_ct_execute")
return_codes("nf_nat_ipv4_* nf_nat_ipv6_* nf_nat_inet_fn nf_nat_packet nf_nat_manip_pkt", VERDICTS, 0xFF)
implied("__skb_checksum*", by="nf_ip_checksum")
HELPERS.add("nf_nat_* *_manip_pkt")

ROUTE_CHANGED = conntrack.CONNTRACK.variant(
    "route-changed",
    "Its connection was masqueraded for another device than the one that it now leaves by, so the entry was "
    "deleted.",
    "{ip} route get {dst}; conntrack -L",
    headline="by NAT",
)
REDIRECT = conntrack.CONNTRACK.variant(
    "icmp-redirect",
    "It is an ICMP redirect about a connection that is translated, and NAT lets none of those pass.",
    "sysctl -a -r send_redirects",
    headline="by NAT",
)
NO_ROUTE_AFTERWARDS = Cause(
    "no-route",
    "for lack of a route",
    "A rule changed its address or mark, and the kernel found no route for it after that.",
    "{ip} rule; {ip} route show table all",
    subcause="after-rewrite",
)
INVALID = Cause(
    "no-socket",
    "because it was INVALID for connection tracking, and so was not translated",
    "Connection tracking in {nat} took it for INVALID, because {why}. So NAT was not undone, and it went to "
    "{dst}, which has no such connection{reset}. {remedy}",
    "in nat: conntrack -S; in nat: sysctl net.netfilter.nf_conntrack_tcp_be_liberal",
    subcause="conntrack-invalid",
)
BYPASSED = Cause(
    "no-socket",
    "because it bypassed the NAT in {nat}",
    "It comes from {source}, but {called} was called, which {nat} translated{by}. The reply went straight "
    "back without being translated{reset}. Add SNAT or masquerading for this traffic in {nat}, or route "
    "replies through it.",
    "in nat: conntrack -L",
    subcause="nat-bypassed",
)
FORGOTTEN = Cause(
    "no-socket",
    "because the NAT in {nat} has forgotten its connection",
    "It answers a packet that {nat} translated{by}, but connection tracking has no entry for that any more: "
    "it timed out or was deleted. So it went to {dst}, which has no such connection{reset}.",
    "in nat: conntrack -L; in nat: sysctl -a -r nf_conntrack.*timeout",
    subcause="nat-forgotten",
)


class Translation(NamedTuple):
    netns: str | None
    before: Flow
    rule: Rule | None


def _author(function: str) -> str | None:
    return next((author for author, functions in _REWRITERS.items() if function in functions), None)


@attributes
def by_what_ran_last(case: Case, change: Change, since: int) -> Change | None:
    manipulated = False
    for hop in range(min(change.hop, len(case.functions)) - 1, since - 1, -1):
        function = case.functions[hop]
        manipulated = manipulated or function in _MANIPULATION
        if function in _WITH_AN_ENTRY:
            if manipulated:
                return _by_nat(case, change, hop)
        elif author := _author(function):
            return change._replace(author=author)
    return None


def _by_nat(case: Case, change: Change, at: int) -> Change:
    """Only a connection's first packet meets rules. Without one, NAT still changes a port that is taken."""
    until = next((hop for hop in range(at, change.hop) if case.functions[hop] in _MANIPULATION), change.hop)
    if rule := next((rule for hop, rule in case.acted if at <= hop <= until), None):
        return change._replace(author="rule", rule=rule)
    between = case.functions[at:until]
    assert isinstance(change.before, Flow) and isinstance(change.after, Flow)
    is_only_the_port = change.before._replace(sport=change.after.sport) == change.after
    if XTABLES.any_of(between) and (rule := legacy_rule(case, _TARGETS, at, until)):
        return change._replace(author="rule", rule=rule)
    if is_only_the_port or not (CHAIN.any_of(between) or XTABLES.any_of(between)):
        return change._replace(author="conntrack-entry")
    return change._replace(author="rule", rule=table_met(case, at, until))


@reviews
def remember_translations(packets: Sequence[Packet], memory: Memory) -> None:
    for packet in packets:
        for change in packet.changes:
            before, after = change.before, change.after
            if (
                change.author
                and isinstance(before, Flow)
                and isinstance(after, Flow)
                and after.dport is not None
            ):
                key = (Translation, reply_to(after))
                if change.rule or not memory.recall(key):
                    netns = next(leg.netns for leg in reversed(packet.legs) if leg.start < max(change.hop, 1))
                    memory.keep(key, Translation(netns, before, change.rule))


def _hops_in(case: Case, netns: str | None) -> range:
    places = case.trail.places
    ends = [*(place.start for place in places[1:]), len(case.functions)]
    there = [(place.start, end) for place, end in zip(places, ends) if place.netns == netns]
    return range(there[0][0], there[-1][1]) if there else range(0)


def _endpoint(address: str | None, port: int | None) -> str:
    return f"{address} port {port}"


def _invalid(case: Case, netns: str | None, hops: range, reset: str) -> Diagnosis | None:
    """NAT's hook passes on at once a packet that has no entry."""
    there = case.functions[hops.start : hops.stop]
    if not (conntrack.TRACKED.any_of(there) and _NAT_HOOKS.any_of(there)) or _WITH_AN_ENTRY.any_of(there):
        return None
    case.require_complete()
    why = conntrack.why_invalid(case, hops.start, hops.stop - 1)
    if not why and conntrack.NEW_ENTRY.any_of(there):
        why = "its connection has no entry there, and such a packet cannot begin one"
    why = why or f"of a check that the trace does not show ({conntrack.LOG_INVALID})"
    remedy = "Drop INVALID packets there"
    remedy += (
        ", or set net.netfilter.nf_conntrack_tcp_be_liberal=1." if why in conntrack.PASS_IF_LIBERAL else "."
    )
    return INVALID(nat=netns, why=why, reset=reset, remedy=remedy)


@explains(reasons="NO_SOCKET", needs=[conntrack.LOOKUP, _WITH_AN_ENTRY], rank=-1)
def missed_its_translation(case: Case) -> Diagnosis | None:
    if not case.headers or case.headers.tcp_flags & CONTROL == SYN:
        return None
    reset = " and resets it" if case.flow.proto == "tcp" and not case.headers.tcp_flags & RST else ""
    if not (known := case.recall((Translation, case.flow))):
        seen = case.last(conntrack.OUT_OF_WINDOW, case.netns_hop)
        return _invalid(case, case.netns, _hops_in(case, case.netns), reset) if seen and seen.nat else None
    if any(change.author for change in case.changes):
        return None
    hops = _hops_in(case, known.netns)
    there = case.functions[hops.start : hops.stop]
    by = f" with the rule {known.rule.text}" if known.rule and known.rule.text else ""
    if conntrack.LOOKUP.any_of(there):
        is_new = _WITH_AN_ENTRY.any_of(there)  # it has an entry, and that translates nothing
        return (
            FORGOTTEN(nat=known.netns, by=by, reset=reset)
            if is_new
            else _invalid(case, known.netns, hops, reset)
        )
    if _IP_LAYER.any_of(there) or known.before.dst == case.flow.src:
        return None
    case.require_complete()
    source, called = (
        _endpoint(case.flow.src, case.flow.sport),
        _endpoint(known.before.dst, known.before.dport),
    )
    reset = reset and f", so {spoken(case.netns)} resets it"
    return BYPASSED(nat=known.netns, by=by, source=source, called=called, reset=reset)


@explains(rank=-2)
def by_nat(case: Case) -> Diagnosis | None:
    if ran_last(case, _IN_AN_ERROR) and case.headers and case.headers.message is Message.REDIRECT:
        return REDIRECT()
    if ran_last(case, _DELETES_ENTRY) and case.latest(_WITH_AN_ENTRY, case.latest(HOOK) or 0) is not None:
        return ROUTE_CHANGED()
    return NO_ROUTE_AFTERWARDS() if ran_last(case, _REROUTING) else None


@routine
def is_only_advice(_: Case, diagnosis: Diagnosis) -> bool:
    return diagnosis.cause is REDIRECT


@circumstance
def had_no_address(case: Case, _: Rule) -> str | None:
    if case.latest(_NEEDS_AN_ADDRESS, case.latest(HOOK) or 0) is None:
        return None
    return case.say(
        "The rule translates to the address of {dev}, which has none: `{ip} address show dev {dev}`."
    )
