"""IPsec. Its calls to the audit log, made whether or not that is on, tell most of its checks apart."""

from __future__ import annotations

import re
from typing import NamedTuple

from pktrace.kernel.host import run_tool
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    DROP,
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    UNWRAPS,
    WRAPS,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    question,
    stage,
)
from pktrace.subsystems.framework.rules import explains

stage("network", "xfrm_input xfrm_output xfrm4_udp_encap_rcv")
WRAPS.add("*xfrm_output*")
UNWRAPS.add("*xfrm_input*")
MILESTONES.add("xfrm_output xfrm_input")
HELPERS.add("*_policy_check* *xfrm_decode_session")
INCIDENTAL.add("""*decode_session* xfrm_replay_* xfrm_parse_spi xfrm_dev_offload_ok *_rcv_cb secpath_set
    esp*_output_* esp*_input_done2""")

_INPUT = Consulted("xfrm_input")
_RESUMES = Consulted("xfrm_input_resume")
_FROM_UDP = Consulted("xfrm4_udp_encap_rcv xfrm6_udp_encap_rcv")
_CHECKS_SEQUENCE = Consulted("xfrm_replay_check")
_DECRYPTS = Consulted("esp_input esp6_input ah_input ah6_input ipcomp_input")
_POLICY_STEPS = Consulted("__xfrm_policy_check __xfrm_route_forward")
_FORWARDS = Consulted("ip_forward ip6_forward")

NOT_FOUND = Evidence("xfrm_audit_state_notfound", spi="net_spi as hex")
REPLAY = Evidence("xfrm_audit_state_replay", spi="x.id.spi as hex", sequence="net_seq")
BAD_ICV = Evidence("xfrm_audit_state_icvfail", spi="x.id.spi as hex")
OVERFLOW = Evidence("xfrm_audit_state_replay_overflow", spi="x.id.spi as hex")
OUTBOUND = Evidence(
    DROP,
    xfrm_state="skb._skb_refdst(dst_entry).xfrm.km.state",
)
EXTENSIONS = Evidence(
    DROP,
    skb_extensions="skb.active_extensions",
)
_SECURITY_PATH = 2  # its bit among the extensions; 1 on the rare kernel without br_netfilter
_EXPIRED = 4  # and above: dead
_SURELY_FITS = 1200  # through any tunnel

POLICY = Cause(
    "ipsec-policy",
    "by an IPsec policy",
    "A policy blocks it, or its protection or its state is not what the policies demand.",
    "ip xfrm policy; cat /proc/net/xfrm_stat",
    reasons="XFRM_POLICY",
)
BLOCKED = POLICY.variant("blocked", "The policy '{policy}' blocks it.")
IN_THE_CLEAR = POLICY.variant("unprotected", "It came in the clear, and the policy '{policy}' demands IPsec.")
WRONG_STATE = POLICY.variant(
    "template-mismatch",
    "It was decrypted, but its state's endpoints, mode, reqid or selector do not fit the policy '{policy}'.",
)
NO_POLICY = POLICY.variant(
    "no-policy", "It was decrypted, but no policy with 'dir {direction}' covers {src} to {dst}."
)
NOT_NEGOTIATED = POLICY.variant(
    "no-state",
    "The policy '{policy}' demands IPsec, and no state exists for it: the tunnel is not up.",
    "ip xfrm policy; ip xfrm state list nokeys",
)

IPSEC = Cause(
    "ipsec",
    "by IPsec",
    "The trace does not show which check failed. The counter in xfrm_stat that rises does.",
    "ip -s xfrm state list nokeys; cat /proc/net/xfrm_stat",
    places="xfrm_input xfrm_output xfrm_output_resume xfrm_output_one",
)
UNKNOWN_SPI = IPSEC.variant(
    "unknown-spi",
    "No inbound state has SPI {spi} for {dst}, as when one side has restarted or rekeyed alone.",
)
REPLAYED = IPSEC.variant(
    "replay", "Number {sequence} of SPI {spi} was seen before, or lies behind the replay window."
)
FORGED = IPSEC.variant(
    "integrity", "It failed the integrity check of SPI {spi}: the two sides' keys differ, or it was changed."
)
ENCAPSULATION = IPSEC.variant(
    "encapsulation", "It came {how}, and its state expects the opposite, or is not valid yet or any more."
)
EXPIRED = IPSEC.variant("expired", "Its state has reached its hard limit of time, bytes or packets.")
EXHAUSTED = IPSEC.variant(
    "sequence-exhausted", "SPI {spi} has used up its sequence numbers, and needs a new key."
)
NO_TUNNEL = IPSEC.variant(
    "interface",
    "No policy and state with the ID or key of {dev} take it from {src} to {dst}.",
    "ip -d link show dev {dev}; ip xfrm policy",
)


class Policy(NamedTuple):
    text: str  # empty if none applies
    blocks: bool
    protects: bool


def _selects(selector: dict[str, str], proto: str, src: str, sport: int, dst: str, dport: int) -> bool:
    from ipaddress import ip_address, ip_network

    ends = ((src, selector["src"]), (dst, selector["dst"]))
    exact = {"proto": proto.replace("icmpv6", "ipv6-icmp"), "sport": str(sport), "dport": str(dport)}
    return all(ip_address(address) in ip_network(prefix, strict=False) for address, prefix in ends) and all(
        selector.get(name, value) == value for name, value in exact.items()
    )


@question(Policy)
def ipsec_policy(direction: str, proto: str, src: str, sport: int, dst: str, dport: int) -> Policy | None:
    """None also if the choice depends on more than the flow."""
    if (listing := run_tool("ip", "-o", "xfrm", "policy", "list", "dir", direction)) is None:
        return None
    found = []
    for line in listing.splitlines():
        head, has_template, _ = line.partition("tmpl ")
        words = dict(re.findall(r"\b(src|dst|proto|sport|dport|action|priority) (\S+)", head))
        try:
            if words.get("proto", "").isdigit():
                return None
            if not _selects(words, proto, src, sport, dst, dport):
                continue
            if re.search(r"\b(mark|dev|type|code|key) ", head) or "if_id " in line:
                return None
            text = " ".join([*head.partition("\\")[0].split(), "dir", direction])
            found.append(
                (int(words["priority"]), Policy(text, words.get("action") == "block", bool(has_template)))
            )
        except (KeyError, ValueError):
            return None
    best = [policy for priority, policy in found if priority == min(found)[0]]
    return None if len(best) > 1 else best[0] if best else Policy("", False, False)


def _policy(case: Case, direction: str) -> Policy | None:
    flow = case.flow
    if not flow.src or not flow.dst:
        return None
    return case.ask(ipsec_policy, direction, flow.proto, flow.src, flow.sport or 0, flow.dst, flow.dport or 0)


def _outbound(case: Case) -> Diagnosis | None:
    if (policy := _policy(case, "out")) and (policy.blocks or policy.protects):
        return (BLOCKED if policy.blocks else NOT_NEGOTIATED)(policy=policy.text)
    return None


@explains(reasons="XFRM_POLICY", needs=[_POLICY_STEPS, _INPUT], rank=-1)
def by_a_policy(case: Case) -> Diagnosis | None:
    if (at := case.latest(_POLICY_STEPS, case.stage_hop)) is None:
        return None
    if case.functions[at] == "__xfrm_route_forward":
        return _outbound(case)
    direction = "fwd" if _FORWARDS.any_of(case.tail) else "in"
    if (policy := _policy(case, direction)) is None:
        return None
    if policy.blocks:
        return BLOCKED(policy=policy.text)
    # A filter for what is inside first sees the packet after its decryption, so the hops may not show that.
    marks = seen.skb_extensions if (seen := case.last(EXTENSIONS, since=0)) else None
    if case.latest(_INPUT, case.netns_hop) is not None or (marks or 0) & _SECURITY_PATH:
        return WRONG_STATE(policy=policy.text) if policy.text else NO_POLICY(direction=direction)
    return (
        IN_THE_CLEAR(policy=policy.text) if policy.protects and marks is not None and not marks & 1 else None
    )


@explains(near="__xfrm_policy_check", reasons=NO_REASON, needs=[_INPUT], rank=-1)
def by_a_forwarding_policy(case: Case) -> Diagnosis | None:
    """IPv6 gives no reason here, and has other drops in the same function."""
    policy = _policy(case, "fwd") if case.place == "ip6_forward" else None
    if policy and policy.protects and case.lacks(_INPUT, case.netns_hop):
        return IN_THE_CLEAR(policy=policy.text)
    return BLOCKED(policy=policy.text) if policy and policy.blocks else None


@explains(near="dst_discard_out", reasons=NO_REASON, rank=-1)
def while_its_tunnel_is_down(case: Case) -> Diagnosis | None:
    """A socket whose policy has no state yet gets a route that discards."""
    return _outbound(case)


@explains(near="xfrm_input", reasons=NO_REASON, needs=[NOT_FOUND, REPLAY, BAD_ICV, _CHECKS_SEQUENCE])
def on_its_way_in(case: Case) -> Diagnosis | None:
    if seen := case.last(NOT_FOUND):
        return UNKNOWN_SPI(spi=seen.spi)
    if seen := case.last(REPLAY):
        return REPLAYED(spi=seen.spi, sequence=seen.sequence)
    if seen := case.last(BAD_ICV):
        return FORGED(spi=seen.spi)
    if case.place != "xfrm_input" or _RESUMES.any_of(case.functions):
        return None
    if case.lacks(_CHECKS_SEQUENCE):
        is_wrapped = case.flow.proto == "udp" or case.latest(_FROM_UDP, case.netns_hop) is not None
        how = "inside UDP, for NAT traversal" if is_wrapped else "without UDP around it"
        return ENCAPSULATION(how=how)
    return EXPIRED() if case.lacks(_DECRYPTS) else None


@explains(near="xfrm_output_resume xfrm_output_one", reasons=NO_REASON)
def on_its_way_out(case: Case) -> Diagnosis | None:
    if seen := case.last(OVERFLOW):
        return EXHAUSTED(spi=seen.spi)
    seen = case.last(OUTBOUND)
    return EXPIRED() if seen and seen.xfrm_state >= _EXPIRED else None


@explains(near="xfrmi_xmit vti_tunnel_xmit vti6_tnl_xmit", reasons=NO_REASON)
def by_its_interface(case: Case) -> Diagnosis | None:
    """It drops what is too large in the same place."""
    if case.place not in ("xfrmi_xmit", "xfrmi_xmit2", "vti_tunnel_xmit", "vti6_tnl_xmit"):
        return None
    return NO_TUNNEL() if case.headers and case.headers.length < _SURELY_FITS else None
