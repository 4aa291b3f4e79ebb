"""Runs the comparisons, and picks the few decisions that a finding has room for."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.decisions import (  # noqa: F401 (importing them declares them)
    addresses,
    firewall,
    ipsec,
    links,
    nat,
    routes,
    sockets,
    tunnels,
)
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.changes.sentence import what_changed
from pktrace.findings.decisions.declarations import COMPARISONS, LISTERS, Step
from pktrace.findings.decisions.result import MAX_DECISIONS, UNEXPLAINED, Explanation
from pktrace.model import Decision

_MAX_BLAMED = 4
_FEW = 3  # up to so many are filled up with what is plain


def explain(attempt: Attempt, *, may_blame: bool) -> Explanation:
    """Without `may_blame`, the finding has its root cause already."""
    if not attempt.way:
        return UNEXPLAINED
    ranked = sorted(COMPARISONS, key=lambda each: each[0]) if may_blame and attempt.network.namespaces else ()
    contrasts = [found for _, compare in ranked for found in compare(attempt)]
    first = next((each for each in contrasts if each.says), None)
    blamed = [each._replace(blamed=True) for each in first.blamed[:_MAX_BLAMED]] if first else []
    contrasts.sort(key=lambda each: each is not first)
    steps = list(_steps(attempt))
    # What leads its finding leaves no doubt.
    others = [] if first and first.says and first.says.headline else contrasts[1:]
    ordered = (
        *blamed,
        *(each for contrast in contrasts[:1] for each in (*contrast.blamed, *contrast.shown)),
        *(each for contrast in others for each in contrast.blamed),
        *(each.decision for each in steps if each.is_notable),
        *(each for contrast in others for each in contrast.shown),
    )
    distinct: dict[object, Decision] = {}
    for decision in ordered:
        distinct.setdefault(decision[:3], decision)
    for step in steps:
        if len(distinct) < _FEW:
            distinct.setdefault(step.decision[:3], step.decision)
    decisions = tuple(distinct.values())[: MAX_DECISIONS + 1]
    changed = what_changed(attempt, decisions[:MAX_DECISIONS])
    remarks = (tunnels.what_it_was(attempt), first and first.says, changed)
    return Explanation(tuple(filter(None, remarks)), decisions, bool(attempt.network.namespaces))


def _steps(attempt: Attempt) -> Iterator[Step]:
    """From where it ended. Of the request to a reply that failed, only what changed it."""
    for visit in (*reversed(attempt.way), *reversed(attempt.there if attempt.is_reply else [])):
        steps = (step for lister in LISTERS for step in lister(attempt, visit))
        yield from (each for each in steps if visit in attempt.way or each.decision.kind in ("nat", "ipvs"))
