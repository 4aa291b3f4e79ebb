"""How a finding is declared: its symptom with its texts, and its links to others."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Callable, NamedTuple

from pktrace.subsystems.framework.declarations import Cause

Evidence = Callable[[Any, Any], bool]  # takes the observations: the cause, and then the effect
_WORD = re.compile(r"\{(\w+)\}")
PLURALS = {"s": ("", "s"), "was": ("was", "were"), "query": ("query", "queries")}  # by the number of subjects
# Observations that differ only in these are one finding.
_MEASURES = {"subjects", "traffic", "waited", "netns", *PLURALS}


class Severity(IntEnum):
    """Findings are ranked by it."""

    LOSS = 0  # packets were seen to be lost, or a call to fail
    FAILURE = 1  # a conversation failed, and no loss was seen
    RECOVERED = 2  # packets were lost, and the conversation got over it
    DELAY = 3
    SECONDARY = 4  # a drop that mostly follows from something else


class Kind(NamedTuple):
    """All that a selector may look at."""

    symptom: Symptom
    cause: str
    subcause: str | None
    severity: Severity


class Selector:
    """Picks observations by their kind."""

    def __init__(self, picks: Callable[[Kind], bool]) -> None:
        self.picks = picks

    def __or__(self, other: Selector) -> Selector:
        return Selector(lambda kind: self.picks(kind) or other.picks(kind))

    def explains(
        self,
        effect: Selector,
        when: Evidence,
        says: str = "",
        *,
        across_flows: bool = False,
        is_the_same_fault: bool = False,
        adds_its_rule: bool = False,
        waited_for_it: bool = False,
    ) -> None:
        """Makes `effect` a part of this finding, `when` their times and facts bear that out.

        `says` tells of it there, with the effect's words. With `is_the_same_fault`, its packets count as
        the finding's own. With `adds_its_rule`, its rule and its check are shown too. With
        `waited_for_it`, the cause's packet was sent on its behalf, and the decisions for both are shown.
        """
        LINKS.append(
            Link(self, effect, when, says, across_flows, is_the_same_fault, adds_its_rule, waited_for_it)
        )


class Symptom(Selector):
    """One thing that can be observed. As a selector it picks its variants too.

    The texts are templates, filled in as a Cause's are. Beside an observation's facts they may use
    `netns`, `subjects` (what it befell) and `traffic` (such as "TCP traffic to" and the subjects).
    Observations are one finding if their headlines would differ only in the subjects and in `waited`, and
    they agree in the facts that `apart_by` names. `outcome` is what it makes of its conversation, and
    `root_cause` the word for what lies behind it.
    """

    def __init__(
        self,
        cause: str,
        headline: str,
        explanation: str = "",
        check: str | None = None,
        *,
        subcause: str | None = None,
        severity: Severity = Severity.FAILURE,
        outcome: str | None = None,
        apart_by: str = "",
        base: Symptom | None = None,
        root_cause: str | None = None,
    ) -> None:
        super().__init__(lambda kind: self in (kind.symptom, kind.symptom.base))
        self.headline, self.explanation, self.check = headline, explanation, check
        self.outcome, self.base, self.apart_by, self.root_cause = outcome, base, apart_by, root_cause
        self.kind = Kind(self, cause, subcause, severity)
        self.identity = sorted({*_WORD.findall(headline), *apart_by.split()} - _MEASURES)
        self.details = sorted(set(_WORD.findall(explanation)) - {*_MEASURES, *self.identity})
        SYMPTOMS.append(self)

    def variant(
        self,
        explanation: str,
        *,
        subcause: str | None = None,
        headline: str = "",
        check: str | None = None,
        apart_by: str = "",
        root_cause: str | None = None,
    ) -> Symptom:
        return Symptom(
            self.kind.cause,
            headline or self.headline,
            explanation,
            check or self.check,
            subcause=subcause or self.kind.subcause,
            severity=self.kind.severity,
            outcome=self.outcome,
            apart_by=apart_by or self.apart_by,
            base=self.base or self,
            root_cause=root_cause or self.root_cause,
        )


def verdicts(*causes: Cause | str) -> Selector:
    """Picks what a packet's verdict states. A cause stands for its variants too."""
    wanted = {(each, None) if isinstance(each, str) else (each.name, each.subcause) for each in causes}
    return Selector(lambda kind: (kind.cause, None) in wanted or (kind.cause, kind.subcause) in wanted)


def of_severity(*severities: Severity) -> Selector:
    return Selector(lambda kind: kind.severity in severities)


class Remark(NamedTuple):
    """A declared template with its facts."""

    template: str
    facts: Mapping[str, object]
    root_cause: str | None = None
    headline: str = ""
    check: str | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """What keeps findings with different remarks apart."""
        names = _WORD.findall(self.headline) if self.headline else self.facts
        return self.template, *(self.facts.get(name) for name in names)

    @property
    def names_only_subjects(self) -> bool:
        return _WORD.findall(self.template) == ["subjects"]


class Sentence:
    """A template that some findings have beside their symptom's. It may give them their `root_cause`.

    One with a `headline` leads its finding: the symptom's headline becomes the first sentence, and its
    explanation, which knew less, is left out. Its `check` replaces the symptom's.
    """

    def __init__(
        self, template: str, *, root_cause: str | None = None, headline: str = "", check: str | None = None
    ) -> None:
        self.template, self.root_cause, self.headline, self.check = template, root_cause, headline, check

    def __call__(self, **facts: object) -> Remark:
        return Remark(self.template, facts, self.root_cause, self.headline, self.check)


class Link(NamedTuple):
    cause: Selector
    effect: Selector
    when: Evidence
    says: str
    across_flows: bool
    is_the_same_fault: bool
    adds_its_rule: bool
    waited_for_it: bool


SYMPTOMS: list[Symptom] = []
LINKS: list[Link] = []
