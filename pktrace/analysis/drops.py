"""Finds the cause of a drop from the kernel's reason, the path, and what was recorded at the drop."""

from __future__ import annotations

import errno
from collections.abc import Sequence

from pktrace.analysis import stages
from pktrace.analysis.causes import BY_FUNCTION, BY_REASON, CAUSES
from pktrace.analysis.story import Drop, Story
from pktrace.model import Flow, Program, Rule, Socket, Verdict
from pktrace.stream.layout import FAMILIES

NO_REASON = (None, "NOT_SPECIFIED")
_HOOKS = dict(enumerate(("prerouting", "input", "forward", "output", "postrouting", "ingress")))
_OTHER_HOOKS = {"netdev": {0: "ingress", 1: "egress"}, "arp": {0: "input", 1: "output"}}
_DROPPING_RESULTS = ("TC_ACT_SHOT", "XDP_DROP", "XDP_ABORTED")
_TRACKED = (
    "nf_conntrack_tcp_packet",
    "nf_conntrack_udp_packet",
    "nf_conntrack_icmp_packet",
    "nf_conntrack_icmpv6_packet",
    "nf_conntrack_sctp_packet",
)
# What runs in a netfilter hook. The last of these before the drop has made it.
_HOOK_USERS = {
    "nft_do_chain": "nft",
    "ipt_do_table": "legacy",
    "ip6t_do_table": "legacy",
    "nf_conntrack_in": "conntrack-full",
    "__nf_conntrack_confirm": "conntrack",
    "ip_vs_leave": "no-backend",
    "nf_queue": "nfqueue",
    "nf_hook_slow": "firewall",
    **dict.fromkeys(_TRACKED, "conntrack"),
}


def hook_name(family: str, hook: int) -> str:
    return _OTHER_HOOKS.get(family, _HOOKS).get(hook) or str(hook)


def dropping_program(story: Story) -> Program | None:
    last = story.programs[max(story.programs)] if story.programs else None
    return last if last and last.result in _DROPPING_RESULTS else None


def _netfilter_cause(story: Story, rule: Rule | None) -> tuple[str, bool]:
    user = next((_HOOK_USERS[name] for name in reversed(story.functions) if name in _HOOK_USERS), "firewall")
    if user == "nft":
        return ("firewall" if rule is None else "firewall-policy" if rule.policy else "firewall-rule"), False
    if user == "legacy":
        return ("firewall-legacy" if story.xtables else "firewall"), False
    return user, user != "firewall"


def _routing_cause(drop: Drop, tail: Sequence[str], is_ipv6: bool) -> str | None:
    """The kernel's reasons lump these together, or are silent."""
    if "ip_error" in tail or drop.function == "ip_error":
        if not drop.forwards_ipv4:
            return "forwarding-off"
        return {errno.EINVAL: "blackhole-route", errno.ENETUNREACH: "no-route"}.get(
            drop.route_error, "unreachable-route"
        )
    if is_ipv6 and drop.route_error in (errno.EHOSTUNREACH, errno.EACCES):
        return "unreachable-route"
    if drop.function == "ip6_forward" and not drop.forwards_ipv6:
        return "forwarding-off"
    answered = "__icmp_send" in tail or "icmp6_send" in tail
    if drop.function in ("ip_forward", "ip6_forward") and drop.reason == "IP_INHDR" and answered:
        return "ttl-exceeded"
    return None


def _cause(story: Story, drop: Drop, flow: Flow | None, rule: Rule | None) -> tuple[str, bool]:
    """The cause, and whether it is inferred rather than stated by the kernel."""
    stage, at = stages.last_stage(story.functions)
    by_reason = BY_REASON.get(drop.reason or "") or (
        "qdisc" if (drop.reason or "").startswith("QDISC_") else None
    )
    if program := dropping_program(story):
        return f"{program.kind}-program", False
    if drop.reason == "NETFILTER_DROP" or (drop.reason in NO_REASON and drop.function == "nf_hook_slow"):
        return _netfilter_cause(story, rule)
    if cause := _routing_cause(drop, story.functions[at:], bool(flow and ":" in (flow.dst or ""))):
        return cause, cause != by_reason
    if by_reason:
        return by_reason, False
    if drop.reason not in NO_REASON:
        return "other", False
    if story.arrival and story.arrival.accept_queue_full:
        return "accept-queue-full", True
    if stage == "qdisc":
        return "qdisc", True
    cause = BY_FUNCTION.get(drop.function or "")
    return (cause, True) if cause else ("unspecified", False)


def explain(story: Story, flow: Flow | None, rule: Rule | None, socket: Socket | None) -> Verdict:
    assert story.drop
    return verdict_for(*_cause(story, story.drop, flow, rule), story, flow, rule, socket)


def verdict_for(
    name: str, inferred: bool, story: Story, flow: Flow | None, rule: Rule | None, socket: Socket | None
) -> Verdict:
    cause, drop, flow = CAUSES[name], story.drop, flow or Flow("unknown")
    is_ipv6, dev = ":" in (flow.dst or ""), story.dev
    if name == "firewall-legacy" and story.xtables:
        family = FAMILIES.get(story.xtables[0], "ip")
        rule = Rule(family, story.xtables[2], None, hook=hook_name(family, story.xtables[1]))
    elif name not in ("firewall-rule", "firewall-policy"):
        rule = None
    words = {
        "dev": dev or "DEVICE",
        "src": flow.src or "its source",
        "dst": flow.dst or "its destination",
        "port": "anything that takes it" if flow.dport is None else f"port {flow.dport}",
        "proto": flow.proto.upper(),
        "mtu": drop.mtu if drop else "the path",
        "ip": "ip -6" if is_ipv6 else "ip",
        "qdisc": " > ".join(stages.qdiscs(story.functions)) or "(unknown)",
        "forwarding": "net.ipv6.conf.all.forwarding" if is_ipv6 else "net.ipv4.ip_forward",
        "table": rule.table if rule else "filter",
    }
    explanation, check = cause.explanation.format_map(words), cause.check and cause.check.format_map(words)
    if name == "firewall-rule" and rule:
        explanation = ""
        if rule.text is None:
            explanation = "The ruleset changed before the rule could be read, or nft is not installed."
            check = "nft --handle list ruleset"
    if name == "firewall-legacy" and is_ipv6 and check:
        check = check.replace("iptables", "ip6tables")
    return Verdict(
        "dropped",
        story.netns,
        drop.function if drop and drop.function else story.functions[-1] if story.functions else None,
        drop.reason if drop else None,
        name,
        inferred,
        explanation,
        cause.headline.format_map(words),
        check,
        dev,
        rule,
        socket,
        program=dropping_program(story),
        mtu=drop.mtu if drop and name == "too-big" else None,
    )
