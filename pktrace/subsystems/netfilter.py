"""Netfilter's hooks, nftables, iptables-legacy and queues."""

from __future__ import annotations

from pktrace.model import Rule
from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import (
    HELPERS,
    MILESTONES,
    NO_REASON,
    URGENT,
    Cause,
    Diagnosis,
    Evidence,
    NameSet,
    return_codes,
    role,
    stage,
)
from pktrace.subsystems.rules import explains

FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
_HOOKS = dict(enumerate(("prerouting", "input", "forward", "output", "postrouting", "ingress")))
_OTHER_HOOKS = {"netdev": {0: "ingress", 1: "egress"}, "arp": {0: "input", 1: "output"}}
VERDICTS = dict(enumerate(("NF_DROP", "NF_ACCEPT", "NF_STOLEN", "NF_QUEUE", "NF_REPEAT", "NF_STOP")))

# What runs in a hook. The last of these before a drop has made it.
HOOK_USERS = NameSet("nf_hook_slow nft_do_chain ipt_do_table ip6t_do_table nf_queue")
HOOK_REASONS = f"NETFILTER_DROP {NO_REASON}"
CHAIN = NameSet("nft_do_chain")
# Those that can give a verdict.
EXPRESSIONS = NameSet("""nft_immediate_eval nft_lookup_eval nft_target_eval_xt nft_target_eval_bridge
    nft_match_eval nft_match_large_eval nft_reject_inet_eval nft_reject_ipv4_eval nft_reject_ipv6_eval
    nft_reject_bridge_eval nft_reject_netdev_eval nft_nat_eval nft_nat_inet_eval nft_masq_eval
    nft_masq_ipv4_eval nft_masq_ipv6_eval nft_masq_inet_eval nft_redir_eval nft_queue_eval nft_queue_sreg_eval
    nft_synproxy_eval nft_connlimit_eval nft_objref_eval nft_objref_map_eval nft_ct_set_zone_eval
    nft_exthdr_tcp_strip_eval nft_fwd_netdev_eval""")
XTABLES = NameSet("ipt_do_table ip6t_do_table")
LEGACY_TABLE = Evidence(
    "ipt_do_table ip6t_do_table", table="priv(xt_table).name", family="state.pf", hook="state.hook"
)

role("GATE_NETWORK", "nf_hook_slow")  # sees what the hook before it has translated
role("XTABLES", "ipt_do_table ip6t_do_table")
role("NFT_CHAIN", "nft_do_chain")
role("NFT_EXPRESSION", " ".join(EXPRESSIONS.exact))
role("ANSWER", "nf_send_reset nf_send_reset6 nf_reject_skb_v4_tcp_reset nf_reject_skb_v6_tcp_reset")
role("ANSWER", "nf_reject_skb_v4_unreach nf_reject_skb_v6_unreach")
stage("nfqueue", "nf_queue")
return_codes(
    "nft_do_chain* ipt_do_table ip6t_do_table arpt_do_table ebt_do_table *table_*_hook", VERDICTS, 0xFF
)
return_codes("nf_route_table_hook* br_nf_pre_routing br_nf_forward* br_nf_post_routing", VERDICTS, 0xFF)
return_codes("selinux_ip_* apparmor_ip_postroute", VERDICTS, 0xFF)
MILESTONES.add("nf_hook_slow nf_queue")
URGENT.add("nf_*")
HELPERS.add("nft_* nf_route_table_* ip_sabotage_in *_mt *_mt_v* *table_*_hook")

FIREWALL = Cause(
    "firewall",
    "by the firewall",
    "A netfilter hook dropped it, and no rule could be named.",
    "nft list ruleset; iptables-save",
    vague=True,
)
BY_RULE = Cause("firewall-rule", "by the firewall")
BY_UNREAD_RULE = BY_RULE.variant(
    "text-unknown",
    "The ruleset changed before the rule could be read, or nft is not installed.",
    "nft --handle list ruleset",
)
BY_POLICY = Cause("firewall-policy", "by the firewall's policy", "", "nft list ruleset")
LEGACY = Cause(
    "firewall-legacy",
    "by the firewall",
    "A rule or policy of iptables-legacy dropped it; its counters show which.",
    "{iptables}-legacy -t {table} -L -nv",
)
QUEUE = Cause(
    "nfqueue",
    "by a netfilter queue",
    "Its program refused it, or none listens.",
    "cat /proc/net/netfilter/nfnetlink_queue",
    places="nf_reinject nf_queue",
)


def is_of_iptables(family: str, table: str | None, base_chain: str) -> bool:
    """Whether the tables and the base chain are those that iptables-nft makes."""
    is_its_table = family in ("ip", "ip6") and table in ("filter", "nat", "mangle", "raw", "security")
    return is_its_table and base_chain.isupper() and base_chain.lower() in _HOOKS.values()


def hook_name(family: str, hook: int) -> str:
    return _OTHER_HOOKS.get(family, _HOOKS).get(hook) or str(hook)


def hook_user(case: Case) -> str | None:
    """The function that ran last in the hook that dropped the packet; None if no hook did."""
    if case.reason != "NETFILTER_DROP" and (case.reason, case.place) != (NO_REASON, "nf_hook_slow"):
        return None
    at = case.latest(HOOK_USERS)
    return "nf_hook_slow" if at is None else case.functions[at]


@explains(rank=-2)
def by_a_rule(case: Case) -> Diagnosis | None:
    if hook_user(case) in CHAIN and case.rule and not case.rule.policy:
        return (BY_UNREAD_RULE if case.rule.text is None else BY_RULE)(inferred=False, rule=case.rule)
    return None


@explains(near="nft_do_chain", reasons=HOOK_REASONS, needs=[CHAIN, EXPRESSIONS], rank=-2)
def by_a_policy(case: Case) -> Diagnosis | None:
    """All that is seen is that the policy is to drop, and that no expression gave a verdict."""
    if hook_user(case) in CHAIN and case.rule and case.rule.policy:
        case.require_complete()
        return BY_POLICY(rule=case.rule)
    return None


@explains(near="ipt_do_table ip6t_do_table", reasons=HOOK_REASONS, needs=[LEGACY_TABLE], rank=-2)
def by_iptables_legacy(case: Case) -> Diagnosis | None:
    if hook_user(case) not in LEGACY_TABLE.functions or not (seen := case.last(LEGACY_TABLE, since=0)):
        return None
    family = FAMILIES.get(seen.family, "ip")
    rule = Rule(family, seen.table, None, hook=hook_name(family, seen.hook))
    return LEGACY(
        inferred=False, rule=rule, table=seen.table, iptables="ip6tables" if case.is_ipv6 else "iptables"
    )


@explains(rank=-2)
def by_a_queue(case: Case) -> Diagnosis | None:
    return QUEUE() if hook_user(case) == "nf_queue" else None


@explains(rank=-1)
def by_some_hook(case: Case) -> Diagnosis | None:
    return FIREWALL(inferred=False) if hook_user(case) else None
