"""Tests of order, time and place, of which links are made. Each takes the cause, and then the effect."""

from __future__ import annotations

from pktrace.findings.declarations import Evidence
from pktrace.findings.observation import Observation

SECOND = 1_000_000_000
_LONGEST_TIMEOUT_NS = 120 * SECOND


def all_of(*tests: Evidence) -> Evidence:
    return lambda cause, effect: all(test(cause, effect) for test in tests)


def at_the_same_place(cause: Observation, effect: Observation) -> bool:
    return cause.netns == effect.netns and cause.host == effect.host


def within(span_ns: int) -> Evidence:
    """Their spans of time overlap, or lie no further apart than this."""
    return lambda cause, effect: (
        effect.first_ns <= cause.last_ns + span_ns and cause.first_ns <= effect.last_ns + span_ns
    )


def afterwards(cause: Observation, effect: Observation) -> bool:
    return cause.first_ns <= effect.first_ns


def while_it_lasted(cause: Observation, effect: Observation) -> bool:
    """The cause had begun, and had not ended when the effect did."""
    return cause.first_ns <= effect.last_ns and (not cause.is_over or cause.last_ns >= effect.first_ns)


def until_the_next_retry(cause: Observation, effect: Observation) -> bool:
    """A sender doubles its time-out each time, so it tries again within as long as it has been trying."""
    timeout_ns = min(cause.last_ns - cause.first_ns, _LONGEST_TIMEOUT_NS) + 3 * SECOND
    return cause.first_ns <= effect.last_ns and (
        not cause.is_over or effect.first_ns <= cause.last_ns + timeout_ns
    )


def answers_it(cause: Observation, effect: Observation) -> bool:
    """A kernel sent the effect while it was dropping one of the cause's packets."""
    return effect.is_an_answer and cause.first_ns <= effect.first_ns <= cause.last_ns
