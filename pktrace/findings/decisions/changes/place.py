"""One namespace's changes beside an attempt, and the form in which one is named."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.config.changes.entries import (
    LAG_NS,
    BaseChain,
    Change,
    Device,
    FirewallRule,
)
from pktrace.config.namespace import Namespace
from pktrace.findings.decisions.attempt import Attempt
from pktrace.model import Decision, spoken

_UNITS = ((120, 1, "s"), (120, 60, "min"), (48, 3600, "h"), (float("inf"), 86400, "days"))


class Touch(NamedTuple):
    change: Change
    verb: str  # its past tense is its participle
    what: str
    rest: str = ""
    undone: str = ""  # what is said if it has been taken back since


def span(span_ns: int) -> str:
    seconds = span_ns / 1e9
    if seconds < 9.95:
        return f"{seconds:.1f} s" if seconds >= 0.1 else f"{max(seconds * 1000, 1):.0f} ms"
    return next(f"{seconds / size:.0f} {unit}" for most, size, unit in _UNITS if seconds / size < most)


def _identity(change: Change) -> object:
    """What successive changes of one thing share."""
    subject = change.subject
    if isinstance(subject, (FirewallRule, BaseChain)):
        return type(subject), subject[: 4 if isinstance(subject, FirewallRule) else 3]
    return type(subject), change.version, subject.name if isinstance(subject, Device) else subject


class Place:
    """One namespace's changes beside an attempt. Each search yields the nearest to the fault first."""

    def __init__(self, attempt: Attempt, config: Namespace, decisions: Sequence[Decision]) -> None:
        fault_ns = attempt.time_ns
        self._attempt, self._config, self._fault_ns = attempt, config, fault_ns
        self._name, self._decisions = spoken(config.name), self._here(decisions)
        self._entries = entries = config.changes.entries
        self._later = [each for each in entries if each.time > fault_ns]
        self._earlier = [each for each in reversed(entries) if each.time <= fault_ns]
        latest = {_identity(each): each for each in reversed(self._earlier)}
        self._lagging = [each for each in self._later if each.time <= fault_ns + LAG_NS]
        self._in_force = [each for each in self._earlier if latest[_identity(each)] is each] + self._lagging
        presumed = attempt.presumed_reply
        ways = (*reversed(attempt.way), *([presumed] if presumed else ()))
        self._visits = [each for each in ways if attempt.config(each) is config]
        self._is_the_end = attempt.config(attempt.end) is config

    def _here(self, decisions: Sequence[Decision]) -> list[Decision]:
        return [each for each in decisions if each.netns == self._config.name]

    def _undone(self, change: Change) -> str:
        same = (each for each in self._later if each is not change and _identity(each) == _identity(change))
        back = next((each for each in same if each.after is None and each.time >= change.time), None)
        return f". It stood for {span(back.time - change.time)}" if back and change.after else ""
