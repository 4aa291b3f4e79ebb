"""An observation with all that it explains. Links make them, within a flow and then across flows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pktrace.findings.declarations import LINKS, Kind, Link, Remark
from pktrace.findings.observation import MAX_SUBJECTS, Observation
from pktrace.flows.state import Protocol
from pktrace.model import Flow, Invocation

_MAX_EFFECTS = 16


class Effect(NamedTuple):
    link: Link
    observation: Observation


class Incident:
    """It becomes one finding, or with `note` one note."""

    # Most incidents leave these as they are. As in an Observation, none is changed in place.
    effects: Mapping[object, Effect] = {}  # by the key of each
    remarks: tuple[Remark, ...] = ()
    note: Remark | None = None  # why it did no harm
    conversations: tuple[int, ...] = ()  # the first few
    flows: tuple[Flow, ...] = ()  # likewise, also those that are no conversation
    failures: Mapping[tuple[Protocol, str], int] = {}  # the conversations that failed of it, by outcome
    open_calls: tuple[Invocation, ...] = ()  # of --uprobe, that had sent a packet of those conversations
    retransmissions = 0
    part: Incident | None = None  # what of it lies in a scope: see scope.py
    whole: Incident | None = None  # that it is such a part of

    def __init__(self, root: Observation) -> None:
        self.root, self.key, self.severity = root, root.key, root.kind.severity

    def copy(self) -> Incident:
        other = Incident.__new__(Incident)
        other.__dict__.update(self.__dict__, root=self.root.copy())
        return other

    def add(self, other: Incident) -> None:
        """Takes in more of the same."""
        if other.part and self.part:
            self.part = self.part.copy()
            self.part.add(other.part)
        elif other.part:
            self.part = other.part
        self.root.add(other.root)
        self.severity, self.remarks = min(self.severity, other.severity), self.remarks or other.remarks
        self._inherit(other)

    def explain(self, other: Incident, link: Link) -> None:
        if other.part:  # a cause outside the scope is shown for what it did inside
            self.part = (self.part or self).copy()
            self.part.explain(other.part, link)
        if link.is_the_same_fault:
            self.root.add(other.root)
            self.severity = min(self.severity, other.severity)
        self._add_effect(other.key, Effect(link, other.root))
        self._inherit(other)

    def _inherit(self, other: Incident) -> None:
        for key, effect in other.effects.items():
            self._add_effect(key, effect)
        if other.conversations and (
            len(self.conversations) < MAX_SUBJECTS or other.conversations[0] < self.conversations[-1]
        ):
            self.conversations = tuple(sorted({*self.conversations, *other.conversations})[:MAX_SUBJECTS])
        if len(self.flows) < MAX_SUBJECTS:
            self.flows = tuple(dict.fromkeys(self.flows + other.flows))
        if other.open_calls and len(self.open_calls) < MAX_SUBJECTS:
            self.open_calls += other.open_calls
        if other.failures:
            failures = Counter(self.failures)
            failures.update(other.failures)
            self.failures = failures
        self.retransmissions += other.retransmissions

    def _add_effect(self, key: object, effect: Effect) -> None:
        if known := self.effects.get(key):
            if not effect.link.says:
                return
            total = known.observation.copy()
            total.add(effect.observation)
            effect = Effect(known.link, total)
        if known or len(self.effects) < _MAX_EFFECTS:
            self.effects = {**self.effects, key: effect}

    @property
    def rank(self) -> tuple[object, ...]:
        root = self.root
        return self.severity, not (self.failures or root.calls), -root.packets - root.calls, root.first_ns


@cache
def _links(cause: Kind, effect: Kind, across_flows: bool) -> list[Link]:
    in_scope = (link for link in LINKS if link.across_flows or not across_flows)
    return [link for link in in_scope if link.cause.picks(cause) and link.effect.picks(effect)]


@cache
def _may_be_an_effect(kind: Kind, across_flows: bool) -> bool:
    return any(link.effect.picks(kind) for link in LINKS if link.across_flows or not across_flows)


def link(incidents: Sequence[Incident], *, across_flows: bool = False) -> list[Incident]:
    """The roots, each of which has taken in what it explains. The gravest and earliest cause wins."""
    ordered = sorted(incidents, key=lambda each: (each.root.kind.severity, each.root.first_ns))
    causes: dict[Incident, tuple[Incident, Link]] = {}

    def root_of(incident: Incident) -> Incident:
        while incident in causes:
            incident = causes[incident][0]
        return incident

    # From the last, so that of two that would explain each other, the first becomes the root.
    for effect in reversed(ordered):
        seen = effect.root
        for cause in ordered if _may_be_an_effect(seen.kind, across_flows) else ():
            links = _links(cause.root.kind, seen.kind, across_flows)
            found = next((each for each in links if each.when(cause.root, seen)), None) if links else None
            if found and root_of(cause) is not effect:
                causes[effect] = cause, found
                break
    for effect in (each for each in ordered if each in causes):
        (cause, found), root = causes[effect], root_of(effect)
        is_direct = cause is root or causes[cause][1].is_the_same_fault
        root.explain(effect, found if is_direct else found._replace(is_the_same_fault=False))
    return [each for each in ordered if each not in causes]
