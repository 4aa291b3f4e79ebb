"""Works out which rule dropped a packet whose path was not seen."""

from __future__ import annotations

import re
from itertools import chain

from pktrace.config.changes import rewind
from pktrace.config.firewall.ruleset import Step
from pktrace.config.ipvs import Service
from pktrace.findings.decisions import explanation  # noqa: F401 (it declares the comparisons in their order)
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.firewall import dropping_hooks, passage_of
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.detectors.drops import restated
from pktrace.findings.detectors.failures import stated
from pktrace.findings.incident import Incident
from pktrace.model import Flow, Rule, Verdict
from pktrace.subsystems.framework import wording
from pktrace.subsystems.framework.declarations import Cause
from pktrace.subsystems.netfilter import nftables, xtables
from pktrace.subsystems.netfilter.conntrack import CONNTRACK
from pktrace.subsystems.netfilter.ipvs import NO_BACKEND
from pktrace.subsystems.netfilter.nfqueue import QUEUE

_MAX_NAMED = 3
_INFERRED = "The rule was not seen to drop it, and is inferred from the firewall's rules."
_QUEUED = "The rule that queued it is inferred from the firewall's rules."
_QUEUE_ACTION, _QUOTED = re.compile(r"-j (NF)?QUEUE\b|(^| )queue( |$)"), re.compile(r'"[^"]*"|--comment \S*')
_CLASH = (
    "NAT had just given it a source port on {}, and no rule would drop it after that. So its entry has most "
    "likely clashed with that of another connection, which insert_failed counts."
)
_NO_RULE = (
    "A netfilter hook dropped it, and no rule that stands now would. So the rules have changed since, or "
    "connection tracking, NAT, IPVS, a queue or a security module refused it."
)
_SUSPECTS = "A netfilter hook dropped it. Which rule cannot be told from the packet alone. It may be {}."


def infer_rule(incident: Incident, attempt: Attempt, way_in: wording.WayIn) -> Incident:
    config, verdict = attempt.config(attempt.end) if attempt.way else None, incident.root.verdict
    if not config or not verdict:
        return incident
    end, hooks = attempt.end, dropping_hooks(attempt.end)
    passage, suspects = passage_of(attempt, end, config), None
    firewalls = rewind.around(config.listings, config.changes, attempt.time_ns)
    for firewall in chain([next(firewalls, config.firewall)], firewalls):
        if (suspects := firewall.walk(passage).suspects(hooks)) and suspects.rules:
            break
    if not suspects:
        return incident
    # Past the route and before the device, only IP's own hooks can have had it.
    below = None if hooks in (("forward",), ("input",), ("output",)) else config.firewall.chain_below_ip()
    names = [_name(step) for step, _ in suspects.rules[:_MAX_NAMED]] + [f"the chain {below}"] * bool(below)
    if verdict.cause == QUEUE.name:
        queuing = [each for each in suspects.rules if _queues(each[0])]
        if len(queuing) == 1 and not below:
            verdict = verdict._replace(rule=queuing[0][1], explanation=f"{verdict.explanation} {_QUEUED}")
    # Every other hook has users that drop without a rule, as connection tracking does.
    elif len(suspects.rules) == 1 and not below and (suspects.is_certain or hooks == ("forward",)):
        verdict = _by(*suspects.rules[0], verdict, way_in)
    elif names:
        more = ["others"] * (len(suspects.rules) > _MAX_NAMED or not suspects.is_certain)
        verdict = verdict._replace(explanation=_SUSPECTS.format(", or ".join(names + more)))
    elif hooks[-1] in ("input", "output") and any(
        _has_no_server(each, end.arrived) for each in config.services
    ):
        verdict = _for(NO_BACKEND, verdict, way_in, dst=end.arrived.dst)
    elif hooks == ("postrouting",) and _was_to_be_entered(end) and not (config.policies or config.services):
        verdict = _for(CONNTRACK, verdict, way_in)._replace(explanation=_CLASH.format(end.left.src))
    elif end.is_routed:
        verdict = verdict._replace(explanation=_NO_RULE)
    found = incident.copy()
    found.root = restated(incident.root, verdict)
    found.key = found.root.key
    return found


def _queues(step: Step) -> bool:
    return bool(_QUEUE_ACTION.search(_QUOTED.sub("", step.text or "")))


def _was_to_be_entered(visit: Visit) -> bool:
    """NAT has given a new connection its source. After that, only its entry's insertion is left."""
    is_new = visit.sampled is not None and visit.sampled.state == "new"
    return is_new and visit.arrived[1:3] != visit.left[1:3]


def _for(cause: Cause, verdict: Verdict, way_in: wording.WayIn, **words: object) -> Verdict:
    said = stated(cause, verdict.netns, way_in, verdict.kind, **words)
    return verdict._replace(
        cause=said.cause,
        inferred=True,
        headline=said.headline,
        explanation=said.explanation,
        check=said.check,
    )


def _has_no_server(service: Service, flow: Flow) -> bool:
    return not service.misses(flow) and not any(each.weight for each in service.servers)


def _name(step: Step) -> str:
    return f"'{step.text}'" if step.text else f"the policy of {step.chain}"


def _by(step: Step, rule: Rule, verdict: Verdict, way_in: wording.WayIn) -> Verdict:
    if step.tool.endswith("legacy"):
        cause = xtables.BY_LEGACY_POLICY if rule.policy else xtables.BY_LEGACY_RULE
        listing = xtables.legacy_listing(rule)
    else:
        cause, listing = nftables.BY_POLICY if rule.policy else nftables.BY_RULE, nftables.nft_listing(rule)
    return verdict._replace(
        cause=cause.name,
        subcause=cause.subcause,
        inferred=True,
        headline=cause.headline,
        explanation=_INFERRED,
        check=wording.commands("{listing}", {"listing": listing}, verdict.netns, way_in),
        rule=rule,
    )
