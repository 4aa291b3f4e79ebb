"""Rules that match a packet, but come too late."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.config.firewall.outcome import DIVERGE, NAT_HOOKS, Outcome, has_effect, since_diverging
from pktrace.config.firewall.ruleset import Chain, Rule, Step, Translate, Verdict
from pktrace.config.firewall.walking import Event, shared_events

_MOST_TRIED, _MOST_BEHIND, _MOST_WORK = 8, 4, 60_000


class Shadowed(NamedTuple):
    step: Step
    by: Step  # the rule that came first
    target: str = ""  # of NAT


def _leaves_its_chain(event: Event) -> bool:
    action = event.action
    return isinstance(action, Translate) or (
        isinstance(action, Verdict) and action.kind not in ("jump", "continue")
    )


def _without(rules: list[Rule]) -> dict[Chain, list[Rule]]:
    def blank(rule: Rule) -> Rule:
        return Rule(rule.chain, rule.step, rule.conditions, (DIVERGE,)) if rule in rules else rule

    return {chain: [blank(rule) for rule in chain.rules] for chain in {rule.chain for rule in rules}}


def shadowed(outcome: Outcome, wanted: str) -> list[Shadowed]:
    """Each rule that ended a chain is taken out, and then the one that decides in its place."""
    if not outcome.ends_as_seen or (wanted == "accept" and not outcome.is_dropped):
        return []
    hooks = (
        [outcome.ways[0].packet.hook] if wanted == "accept" else NAT_HOOKS.get(wanted, outcome.passage.hooks)
    )
    deciding = [event for event in outcome.events if event.hook in hooks and _leaves_its_chain(event)]
    targets = {event.action.text for event in deciding if isinstance(event.action, Translate)}
    found: dict[Step, Shadowed] = {}
    most_work = outcome.work + _MOST_WORK
    for first in [event.rule for event in reversed(deciding) if event.rule][:_MOST_TRIED]:
        removed = [first]
        while len(removed) <= _MOST_BEHIND and outcome.work < most_work:
            if not (ways := outcome.suppose(_without(removed))):
                break
            later = [
                event
                for event in since_diverging(shared_events(ways))
                if event.hook in hooks and event not in outcome.events
                if wanted != "accept" or (event.chain and event.chain.table is first.chain.table)
            ]
            effect = next((event for event in later if has_effect(event, wanted)), None)
            drop = next((event for event in later if event.rule and event.rule.step == ways[0].step), None)
            if effect and effect.rule and outcome.is_bettered_by(ways, wanted):
                target = effect.action.text if isinstance(effect.action, Translate) else ""
                if not target or target not in targets:
                    found.setdefault(effect.rule.step, Shadowed(effect.rule.step, first.step, target))
            if not (instead := effect or drop) or not instead.rule:
                break
            removed.append(instead.rule)
    return list(found.values())
