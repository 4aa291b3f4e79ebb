"""Says what changed before a fault, if that touches its rule or a decision. Nearness in time is never enough.

A line that the finding shows is matched with the change that made it. For one that is gone, the packet is
evaluated again with the line put back, and it must then be the one that decides.
"""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.config.changes.entries import (
    DEVICES,
    FIREWALL,
    ROUTES,
)
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.changes.of_firewall import FirewallChanges
from pktrace.findings.decisions.changes.of_routing import RoutingChanges
from pktrace.findings.decisions.changes.place import Touch, span
from pktrace.findings.declarations import Remark, Sentence
from pktrace.model import Decision

_RECENT_NS = 60_000_000_000  # changes that were missed longer before a fault are not mentioned
_CHANGED = Sentence("{when}, {deed}.")
_MISSED = Sentence("Changes to {what} came too fast to follow, so one that caused this may not be named.")
_TOPICS = {FIREWALL: "the firewall", ROUTES: "routes", DEVICES: "devices and addresses"}


def what_changed(attempt: Attempt, decisions: Sequence[Decision]) -> Remark | None:
    fault_ns = attempt.time_ns
    surveyed = (attempt.config(each) for each in (*reversed(attempt.way), *attempt.visits))
    passed = list(dict.fromkeys(filter(None, surveyed)))
    every = dict.fromkeys([*passed, *attempt.network.namespaces.values()])
    changed = [each for each in every if each.changes.entries]
    firewalls = [FirewallChanges(attempt, each, decisions) for each in changed]
    routings = [RoutingChanges(attempt, each, decisions) for each in changed]
    both: list[FirewallChanges | RoutingChanges] = [*routings, *firewalls]
    searches = (
        *(each.of_its_rule() for each in firewalls),
        *(each.of_devices() for each in routings),
        *(each.of_lines([line for line in decisions if line.blamed]) for each in both),
        *(each.of_what_is_gone() for each in both),
        *(each.of_lines([line for line in decisions if not line.blamed]) for each in both),
    )
    if touch := next((touch for search in searches for touch in search), None):
        return _CHANGED(when=_when(fault_ns - touch.change.time), deed=_deed(touch))
    is_the_firewall = attempt.cause.startswith("firewall")
    for topic in (FIREWALL,) if is_the_firewall else (ROUTES, DEVICES) if attempt.is_astray else ():
        if any(each.changes.has_missed(topic, fault_ns - _RECENT_NS) for each in passed):
            return _MISSED(what=_TOPICS[topic])
    return None


def _when(before_ns: int) -> str:
    return f"{span(before_ns)} earlier" if before_ns > 0 else "At about that time"


def _deed(touch: Touch) -> str:
    author = touch.change.author
    lead = f"{author} {touch.verb} {touch.what}" if author else f"{touch.what} was {touch.verb}"
    return " ".join(filter(None, (lead if touch.verb else touch.what, touch.rest))) + touch.undone
