"""The firewall's chains and marks, and the rule that was meant to let a packet pass."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.firewall.evaluator import Walk
from pktrace.config.firewall.near_misses import NearMiss
from pktrace.config.firewall.packet import Passage
from pktrace.config.firewall.ruleset import Step as FirewallRule
from pktrace.config.namespace import Namespace
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import (
    Contrast,
    Rank,
    Step,
    compares,
    line,
    lists,
    missing,
    unless,
)
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.wire import ACK, SYN

LIKELY = 1  # a near miss with this score has something that speaks for it
_MEANT = 3.5  # and with this one more than a protocol and a port nearby, as another service's rule would
_MAX_CHAINS = 4

_NEAR_MISS = Sentence(
    "No rule of {chain} let it pass. The nearest fails on '{condition}'.", root_cause="near-miss"
)
_NO_RULE = Sentence("No rule of {chain} let it pass.", root_cause="missing-rule")
_OUT_OF_THE_WAY = Sentence(
    "A rule of {chain} would let it pass, and it never gets there.", root_cause="near-miss"
)
_NOBODY_LISTENS = Sentence("No rule let it pass, and nothing listens on port {port} there either.")
_SHADOWED = Sentence("A later rule would have let it pass.", root_cause="shadowed-rule")
_NONE_FOR_REPLIES = Sentence(
    "No rule there lets the packets of known connections pass.", root_cause="missing-rule"
)


def is_dropped_by_it(attempt: Attempt, visit: Visit) -> bool:
    return visit is attempt.end and attempt.cause.startswith("firewall")


def _ended_in_a_hook(attempt: Attempt, visit: Visit) -> bool:
    return is_dropped_by_it(attempt, visit) or (visit is attempt.end and attempt.cause == "nfqueue")


def dropping_hooks(visit: Visit) -> tuple[str, ...]:
    """Those that leave a packet as this sample was found."""
    assert visit.sampled
    if visit.oif:
        return ("postrouting",)
    if visit.is_origin:
        return ("output",)
    if not visit.is_routed:
        return ("prerouting", "forward", "postrouting")
    if not visit.sampled.route_dev:
        return ("prerouting",)
    if visit.iif == "lo":  # it keeps its route
        return ("prerouting", "input")
    return ("forward",) if visit.is_forwarded else ("input",)


def _hooks(attempt: Attempt, visit: Visit) -> tuple[str, ...]:
    rule = attempt.verdict.rule if attempt.verdict and is_dropped_by_it(attempt, visit) else None
    is_for_the_host = visit.is_delivered or (rule is not None and rule.hook == "input")
    hooks = ["output"] if visit.is_origin else ["prerouting", "input" if is_for_the_host else "forward"]
    hooks += [] if is_for_the_host and not visit.is_origin else ["postrouting"]
    if rule and rule.hook in hooks:
        return tuple(hooks[: hooks.index(rule.hook) + 1])
    if visit.sampled and _ended_in_a_hook(attempt, visit):
        last = dropping_hooks(visit)[-1]
        return ("prerouting", last) if last == "input" else tuple(hooks[: hooks.index(last) + 1])
    has_left = visit.oif or any(each.wrapped is visit for each in attempt.visits)
    return tuple(hooks if has_left or visit.is_delivered else hooks[:1])


def _state(attempt: Attempt, visit: Visit) -> str | None:
    """In connection tracking."""
    if visit.sampled and (visit.sampled.state != "invalid" or _ended_in_a_hook(attempt, visit)):
        return visit.sampled.state
    if visit.is_reply:
        has_seen_the_request = any(each.inode == visit.inode and each.is_routed for each in attempt.there)
        return "established" if has_seen_the_request and not visit.carried and _is_an_answer(visit) else None
    if visit.arrived.proto == "tcp":
        return "new" if visit.headers and visit.headers.tcp_flags & (SYN | ACK) == SYN else None
    return "new" if attempt.is_reply or not attempt.back else None


def _is_an_answer(visit: Visit) -> bool:
    """And no error about the request."""
    return bool(visit.headers and not (visit.headers.message and visit.headers.message.is_error))


def _address_type(config: Namespace, address: str) -> str | None:
    if config.routes_like(address) is None:
        return "local" if config.link_with(address) else None
    own = [each for each in config.routes_to(address) if each.table == "local"]
    if own:
        return max(own, key=lambda each: each.length).type
    return "local" if config.link_with(address) else None if may_reach_many(address) else "unicast"


def walk_of(attempt: Attempt, visit: Visit) -> Walk | None:
    """None unless the rules can have done what the trace saw."""
    if visit not in attempt.walks:
        config, rule = attempt.config(visit), attempt.verdict and attempt.verdict.rule
        is_dropped, walk = is_dropped_by_it(attempt, visit), None
        if (
            config
            and not config.firewall.is_empty
            and (visit.is_routed or is_dropped)
            and not visit.is_presumed
        ):
            seen = rule if is_dropped else None
            walk = config.firewall.walk(passage_of(attempt, visit, config), seen or None, not is_dropped)
        attempt.walks[visit] = walk if walk and walk.agrees else None
    return attempt.walks[visit]


def passage_of(attempt: Attempt, visit: Visit, config: Namespace) -> Passage:
    hooks, headers, way_on = _hooks(attempt, visit), visit.headers, attempt.exit_of(visit)
    iif, oif = visit.iif, visit.oif or (way_on[0].name if way_on else None)
    is_first_mark = not visit.is_origin or visit.first_mark == visit.mark
    if visit.sampled:
        oif, is_first_mark = visit.sampled.route_dev, not visit.mark
    if not visit.is_routed and (port := attempt.link(visit, next(iter(visit.devices), None))):
        iif = oif = port.master or None  # br_netfilter shows a bridged packet to the firewall
    is_whole = headers and not headers.is_fragment
    is_icmp = is_whole and visit.arrived.proto in ("icmp", "icmpv6")
    state = _state(attempt, visit)
    return Passage(
        visit.arrived,
        visit.routed if len(hooks) > 1 or (visit.sampled and visit.rewrites) else None,
        visit.left if visit.oif and not (visit.sampled and _ended_in_a_hook(attempt, visit)) else None,
        hooks,
        iif,
        oif,
        visit.first_mark if is_first_mark else None,
        state,
        tcp_flags=headers.tcp_flags if headers and visit.arrived.proto == "tcp" else None,
        icmp_type=headers.frame[headers.transport_at] if headers and is_icmp else None,
        address_type=lambda address: _address_type(config, address),
        ipsec_in=None if visit.unwrapped or not attempt.way[0].is_origin else False,
        ipsec_out=None if config.policies else False,
        ct_mark=0 if state == "new" else None,
        is_reply=visit.is_reply if state else None,
    )


def rule_line(kind: str, visit: Visit, rule: FirewallRule, remark: str | None = None) -> Decision:
    """iptables' text names the chain."""
    place = None if (rule.text or "").startswith("-A ") else f"in {rule.chain}"
    return line(kind, visit, rule.text, "; ".join(filter(None, (place, remark))) or None)


def near_miss_line(kind: str, visit: Visit, near: NearMiss) -> Decision:
    why = f"unmatched: {near.actual}" if near.kind == "condition" else f"{near.condition}: {near.actual}"
    return rule_line(kind, visit, near.via or near.step, why)


def lacking_mark(attempt: Attempt, visit: Visit) -> list[Decision]:
    """For a packet that has another mark than a routing rule wants."""
    walk = walk_of(attempt, visit)
    if walk and (near := walk.near_misses("mark")):
        return [near_miss_line("mark", visit, near[0])]
    if walk and walk.marks:
        return [rule_line("mark", visit, walk.marks[-1].step)]
    return [] if visit.mark or visit.carried else [missing("mark", visit, "no rule marks this packet")]


@lists
def marks_and_chains(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    config, walk = attempt.config(visit), walk_of(attempt, visit)
    is_routed_by_it = bool(config and any(each.mark for each in config.rules(visit.routed.dst)))
    if walk and walk.marks and visit.mark:
        yield Step(rule_line("mark", visit, walk.marks[-1].step), is_routed_by_it)
    elif visit.mark and (is_routed_by_it or not config):
        yield Step(line("mark", visit, f"mark {visit.mark:#x}"))
    if walk and walk.verdict == "accept" and walk.ended_by and walk.ended_by.text:
        yield Step(rule_line("firewall", visit, walk.ended_by), False)
    rule = attempt.verdict.rule if attempt.verdict and is_dropped_by_it(attempt, visit) else None
    chains = [each.name for each in walk.chains if each.table == rule.table] if walk and rule else []
    if rule and set(chains) - {*rule.jumps, rule.chain}:
        shown = [*["..."] * (len(chains) > _MAX_CHAINS), *chains[-_MAX_CHAINS:]]
        yield Step(line("firewall", visit, f"chains {', '.join(shown)}", "that it went through"))


def _is_for_nobody(attempt: Attempt, visit: Visit) -> bool:
    config, flow = attempt.config(visit), visit.routed
    if not config or config.services or not visit.is_delivered or visit.is_reply or flow.dport is None:
        return False
    return not any((each.proto, each.port) == (flow.proto, flow.dport) for each in config.listeners)


@compares(Rank.ABSENCE)
def with_the_rules_that_accept(attempt: Attempt) -> Iterator[Contrast]:
    end = attempt.end
    if not is_dropped_by_it(attempt, end) or not (walk := walk_of(attempt, end)) or not walk.ended_by:
        return
    later, near = walk.shadowed("accept"), walk.near_misses("accept")
    lines = [near_miss_line("firewall", end, each) for each in near[:2]]
    best = near[0] if near else None
    chain = (best.via or best.step).chain if best and best.kind == "condition" else walk.ended_by.chain
    lacks = missing("firewall", end, f"no rule of {chain} lets it pass")
    if later:
        lines = [rule_line("firewall", end, later[0].step, "comes too late")]
        yield Contrast(_SHADOWED(), [rule_line("firewall", end, later[0].by)], lines)
    elif not walk.fell_through:  # that rule was meant for such packets
        yield Contrast(None, (), lines[: bool(best and best.score >= _MEANT)])
    elif walk.lacks_rule_for_replies:
        yield Contrast(_NONE_FOR_REPLIES(), [lacks], lines[:1])
    elif best and best.kind != "condition":
        yield Contrast(_OUT_OF_THE_WAY(chain=best.step.chain), lines[:1], lines[1:])
    elif best and best.score >= _MEANT:
        yield Contrast(_NEAR_MISS(chain=chain, condition=best.condition), [lines[0], lacks], lines[1:])
    elif end.sampled and _is_for_nobody(attempt, end):  # an unseen translation may have sent it here
        yield Contrast(_NOBODY_LISTENS(port=end.routed.dport), (), lines)
    elif best or walk.ended_by.policy:
        yield Contrast(unless(walk.ended_by.policy, _NO_RULE(chain=chain)), [lacks], lines)
