"""Netfilter's hooks: which of their users has dropped a packet."""

from __future__ import annotations

from typing import Callable, Optional

from pktrace.model import Rule
from pktrace.subsystems.core.security import denials
from pktrace.subsystems.core.skb import BUFFER_WORK
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    BUSY,
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    URGENT,
    Cause,
    Consulted,
    Diagnosis,
    NameSet,
    only_with,
    return_codes,
    role,
)
from pktrace.subsystems.framework.rules import explains

FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
HOOKS = dict(enumerate(("prerouting", "input", "forward", "output", "postrouting", "ingress")))
_OTHER_HOOKS = {"netdev": {0: "ingress", 1: "egress"}, "arp": {0: "input", 1: "output"}}
VERDICTS = dict(enumerate(("NF_DROP", "NF_ACCEPT", "NF_STOLEN", "NF_QUEUE", "NF_REPEAT", "NF_STOP")))

HOOK = Consulted("nf_hook_slow")
HOOK_USERS = Consulted("nf_hook_slow")  # what runs in a hook; the last of these before a drop has made it
HOOK_SIGNATURE = (3, 1, "u32")  # of nf_hookfn: its arguments, the place of the skb, and its result
HOOK_REASONS = f"NETFILTER_DROP {NO_REASON}"
_QUEUE_PLACES = NameSet("nf_queue nf_reinject nfqnl_reinject")  # the last two also run the rest of the hook
_BRIDGED = Consulted("br_nf_pre_routing* br_nf_forward br_nf_forward_ip br_nf_forward_arp br_nf_post_routing")
_ROUTED = Consulted("""ip_rcv ipv6_rcv ip_rcv_core ip6_rcv_core ip_forward ip6_forward ip_local_deliver
    ip6_input __ip_local_out ip_output ip6_output""")
_SECURITY = Consulted("selinux_ip* apparmor_ip* smack_ip*")

Circumstance = Callable[[Case, Rule], Optional[str]]
_CIRCUMSTANCES: list[Circumstance] = []

role("GATE_NETWORK", "nf_hook_slow")  # sees what the hook before it has translated
role("ANSWER", "nf_send_reset nf_send_reset6 nf_reject_skb_v4_tcp_reset nf_reject_skb_v6_tcp_reset")
role("ANSWER", "nf_reject_skb_v4_unreach nf_reject_skb_v6_unreach")
return_codes("nf_route_table_hook* br_nf_pre_routing br_nf_forward* br_nf_post_routing", VERDICTS, 0xFF)
return_codes("selinux_ip_* apparmor_ip_postroute", VERDICTS, 0xFF)
MILESTONES.add("nf_hook_slow")
# It passes a packet without a security mark, and only a rule sets one.
only_with("apparmor_ip_postroute", loaded="nft_do_chain ipt_do_table ip6t_do_table")
URGENT.add("nf_*")
BUSY.add("nf_hook_slow apparmor_ip_postroute")
HELPERS.add("nf_route_table_* ip_sabotage_in")
INCIDENTAL.add("""nf_hook_slow nf_xfrm_me_harder *_route_me_harder nf_ip6_check_* br_nf_* brnf_* nf_bridge_*
    br_validate_* setup_pre_routing""")

FIREWALL = Cause(
    "firewall",
    "by the firewall",
    "A netfilter hook dropped it, and no rule could be named.",
    "nft list ruleset; iptables-save",
    vague=True,
)
BY_SECURITY = FIREWALL.variant(
    "security-module",
    "The netfilter hook of a security module, {function}, refused it.",
    "host: {denials}",
    headline="by a security module",
)


def hook_name(family: str, hook: int) -> str:
    return _OTHER_HOOKS.get(family, HOOKS).get(hook) or str(hook)


def hook_user(case: Case) -> str | None:
    """The function that ran last in the hook that dropped the packet; None if no hook did."""
    is_in_a_hook = case.place in HOOK or case.place in _QUEUE_PLACES
    if case.reason != "NETFILTER_DROP" and not (case.reason == NO_REASON and is_in_a_hook):
        return None
    if (at := case.latest(HOOK_USERS)) is not None:
        return case.functions[at]
    return "nf_queue" if case.place in _QUEUE_PLACES else "nf_hook_slow"


def ran_last(case: Case, functions: Consulted, *callees: str) -> str | None:
    """For a user of hooks that sees every packet: it has dropped this one only if nothing but its
    `callees` ran after it."""
    if not hook_user(case):
        return None
    names = reversed(case.functions)
    last = next((name for name in names if name not in BUFFER_WORK and name not in callees), None)
    if last not in functions:
        return None
    case.require_complete()
    return last


def circumstance(remark: Circumstance) -> Circumstance:
    """For a function that may have a sentence on why a packet met that rule, or why the rule dropped it."""
    _CIRCUMSTANCES.append(remark)
    return remark


def circumstances(case: Case, rule: Rule) -> str:
    return " ".join(filter(None, (remark(case, rule) for remark in _CIRCUMSTANCES)))


@circumstance
def was_only_bridged(case: Case, rule: Rule) -> str | None:
    bridged = case.latest(_BRIDGED, case.netns_hop)
    if bridged is None or rule.family in ("bridge", "netdev") or case.latest(_ROUTED, bridged) is not None:
        return None
    if rule.hook not in ("prerouting", "forward", "postrouting"):
        return None
    return case.say(
        "The frame was on a bridge, and met this {family} rule only through br_netfilter, which is switched "
        "on by net.bridge.bridge-nf-call-{tool} or by the bridge's own nf_call_{tool}. Accept it there, or, "
        "if nothing here relies on br_netfilter, run `sysctl -w net.bridge.bridge-nf-call-{tool}=0`.",
        family=rule.family,
        tool="arptables" if rule.family == "arp" else "ip6tables" if case.is_ipv6 else "iptables",
    )


@explains(rank=-1)
def by_some_hook(case: Case) -> Diagnosis | None:
    if not hook_user(case):
        return None
    function = case.complete and ran_last(case, _SECURITY)
    return BY_SECURITY(function=function, denials=denials(case)) if function else FIREWALL(inferred=False)
