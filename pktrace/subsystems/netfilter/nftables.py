"""nftables, which also runs the rules of iptables-nft."""

from __future__ import annotations

import re
from enum import Enum

from pktrace import abi
from pktrace.model import Rule
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    PER_RULE,
    Cause,
    Consulted,
    Diagnosis,
    implied,
    return_codes,
    role,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.framework.wording import Verbatim, quoted
from pktrace.subsystems.netfilter.netfilter import (
    FIREWALL,
    HOOK_REASONS,
    HOOK_USERS,
    HOOKS,
    VERDICTS,
    circumstances,
    hook_user,
)

CHAIN = Consulted("nft_do_chain")
# Those that can give a verdict.
EXPRESSIONS = Consulted("""nft_immediate_eval nft_lookup_eval nft_target_eval_xt nft_target_eval_bridge
    nft_match_eval nft_match_large_eval nft_reject_inet_eval nft_reject_ipv4_eval nft_reject_ipv6_eval
    nft_reject_bridge_eval nft_reject_netdev_eval nft_nat_eval nft_nat_inet_eval nft_masq_eval
    nft_masq_ipv4_eval nft_masq_ipv6_eval nft_masq_inet_eval nft_redir_eval nft_redir_ipv4_eval
    nft_redir_ipv6_eval nft_redir_inet_eval nft_queue_eval nft_queue_sreg_eval nft_synproxy_eval
    nft_connlimit_eval nft_objref_eval nft_objref_map_eval nft_ct_set_zone_eval nft_exthdr_tcp_strip_eval
    nft_fwd_netdev_eval nft_fwd_neigh_eval""")
# nft parses its arguments as commands, so only a name that cannot be one is passed to it.
HARMLESS_NAME = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)

HOOK_USERS.add("nft_do_chain")
role("NFT_CHAIN", "nft_do_chain")
role("NFT_EXPRESSION", " ".join(EXPRESSIONS.exact))
return_codes("nft_do_chain*", VERDICTS, 0xFF)
implied("nft_do_chain_ipv4 nft_do_chain_ipv6 nft_do_chain_inet", by="nft_do_chain")
# A match gives a verdict only to a packet that it cannot judge, such as one whose header is cut short.
PER_RULE.add("nft_match_eval nft_match_large_eval")
PER_RULE.add("nft_*_eval* nft_meta_* nft_payload_* skb_copy_bits ipv6_find_hdr")
# These two are inlined, except under CONFIG_DEBUG_SECTION_MISMATCH, as in RHEL and Fedora.
PER_RULE.add("expr_call_ops_eval __nft_*_eval*")
HELPERS.add("nft_* expr_call_ops_eval")

BY_RULE = Cause("firewall-rule", "by the firewall", "", "{listing}")
BY_UNREAD_RULE = BY_RULE.variant("text-unknown", "{why}")
BY_POLICY = Cause("firewall-policy", "by the firewall's policy", "", "{listing}")
_UNPROBED = (
    "A match drops a packet that it cannot judge, as when a header is cut short or its own table is full. "
    "This trace does not probe matches; one with --exhaustive, and without --light, names the rule."
)
BY_A_MATCH = BY_RULE.variant(
    "unprobed-match",
    "A match dropped it, in the chain {chain} of the table {table} or in one that this leads to. "
    + _UNPROBED,
)
BY_POLICY_OR_MATCH = FIREWALL.variant(
    "policy-or-match",
    "Probably the policy of the chain {chain} in the table {table} dropped it, but that has no counter to "
    "confirm it. " + _UNPROBED,
    "{listing}",
)


class Unread(str, Enum):
    """Why a rule has no text. Recordings hold the values."""

    CHANGED = "changed"
    NO_NFT = "no-nft"
    NOT_LISTED = "not-listed"
    NO_NAMESPACE = "no-namespace"
    NO_TIME = "no-time"


_WHY_UNREAD: dict[str | None, str] = {
    Unread.CHANGED: "The rule was replaced or deleted before its text could be read.",
    Unread.NO_NFT: "Reading the rule's text takes nft. Install nftables on the traced host.",
    Unread.NOT_LISTED: "nft did not list the rule when it was asked for its text.",
    Unread.NO_NAMESPACE: "pktrace could not enter the namespace to read the rule's text.",
    Unread.NO_TIME: "Too many drops came for pktrace to read the rule's text. Narrow the filter.",
}


def is_of_iptables(family: str, table: str | None, base_chain: str) -> bool:
    """Whether the tables and the base chain are those that iptables-nft makes."""
    is_its_table = family in ("ip", "ip6") and table in ("filter", "nat", "mangle", "raw", "security")
    return is_its_table and base_chain.isupper() and base_chain.lower() in HOOKS.values()


def nft_listing(rule: Rule) -> Verbatim:
    """The command that lists the rule's chain, with the tool that wrote it."""
    table, chain = rule.table or "", rule.chain or ""
    if is_of_iptables(rule.family, table, rule.jumps[0]) and (rule.text or "-A ").startswith("-A "):
        tool = "ip6tables-nft" if rule.family == "ip6" else "iptables-nft"
        return Verbatim(f"{tool} -t {table} -nvL {quoted(chain)} --line-numbers")
    if HARMLESS_NAME.fullmatch(table) and HARMLESS_NAME.fullmatch(chain):
        return Verbatim(f"nft --handle list table {quoted(rule.family)} {table}")
    return Verbatim("nft --handle list ruleset")


@explains(rank=-2)
def by_a_rule(case: Case) -> Diagnosis | None:
    if hook_user(case) not in CHAIN or not (rule := case.rule) or rule.policy:
        return None
    cause = BY_UNREAD_RULE if rule.text is None else BY_RULE
    why = _WHY_UNREAD.get(rule.why_no_text, "")
    return cause(
        inferred=False, rule=rule, more=circumstances(case, rule), listing=nft_listing(rule), why=why
    )


@explains(near="nft_do_chain", reasons=HOOK_REASONS, needs=[CHAIN, EXPRESSIONS], rank=-2)
def by_a_policy(case: Case) -> Diagnosis | None:
    """No expression was seen to give a verdict. If some are not probed, the policy's counter decides."""
    if hook_user(case) not in CHAIN or not (rule := case.rule) or not rule.policy:
        return None
    case.require_complete()
    more, listing = circumstances(case, rule), nft_listing(rule)
    if case.policy == abi.POLICY_COUNTED or not _may_have_met_an_unprobed_match(case, rule):
        is_reached = case.policy != abi.POLICY_NOT_REACHED
        return BY_POLICY(rule=rule, more=more, listing=listing) if is_reached else None
    cause = BY_A_MATCH if case.policy == abi.POLICY_NOT_REACHED else BY_POLICY_OR_MATCH
    return cause(more=more, listing=listing, chain=rule.chain, table=rule.table)


def _may_have_met_an_unprobed_match(case: Case, rule: Rule) -> bool:
    """Targets come in the same module as matches, and are always probed."""
    are_unprobed = "nft_target_eval_xt" in case.attached and "nft_match_eval" not in case.attached
    return are_unprobed and is_of_iptables(rule.family, rule.table, rule.jumps[0])
