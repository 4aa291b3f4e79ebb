"""Sums the conversations' troubles into findings: each cause once, the root cause first."""

from __future__ import annotations

from collections.abc import Iterable

from pktrace.analysis.conversations.troubles import Rank, Trouble
from pktrace.analysis.tables import Recent
from pktrace.model import Conversation, Finding
from pktrace.words import counted

MAX_FINDINGS = 1000
_MAX_UNKNOWN_NAMES = 1024
_NOUNS = {"tcp": "connection", "dns": "lookup"}
_OUTCOMES = {
    "refused": ("was refused", "were refused"),
    "reset": ("was reset", "were reset"),
    "never-connected": ("was never made", "were never made"),
    "stalled": ("stalled after it had connected", "stalled after they had connected"),
    "unanswered": ("got no answer", "got no answer"),
}


class Ledger:
    def __init__(self) -> None:
        self.left_out = 0  # packets and calls whose trouble found no room
        self._troubles: dict[object, Trouble] = {}
        # A resolver tries each search domain in turn, so NXDOMAIN is a fault only if none of them helps.
        self._unknown: dict[object, Trouble] = {}
        self._resolved: Recent[object, bool] = Recent(4096)

    def add(self, trouble: Trouble) -> None:
        if known := self._troubles.get(trouble.key):
            known.absorb(trouble)
        elif len(self._troubles) < MAX_FINDINGS:
            self._troubles[trouble.key] = trouble
        else:
            self.left_out += trouble.packets + trouble.calls

    def learn_of_lookup(self, conversation: Conversation) -> None:
        if conversation.dns and conversation.dns.result == "NOERROR":
            self._resolved.keep(_lookup(conversation), True)
            self._unknown.pop(_lookup(conversation), None)

    def add_unknown_name(self, trouble: Trouble, conversation: Conversation) -> None:
        if (lookup := _lookup(conversation)) in self._resolved:
            return
        if known := self._unknown.get(lookup):
            known.absorb(trouble)
            return
        self._unknown[lookup] = trouble
        if len(self._unknown) > _MAX_UNKNOWN_NAMES:
            self.add(self._unknown.pop(next(iter(self._unknown))))

    def findings(self) -> list[Finding]:
        while self._unknown:
            self.add(self._unknown.pop(next(iter(self._unknown))))
        roots = _fold_neighbours(self._troubles.values())
        roots.sort(
            key=lambda each: (
                each.rank,
                not each.is_fatal and not each.calls,
                -each.packets - each.calls,
                each.time_ns,
            )
        )
        return [*map(_finding, roots)]


def _lookup(conversation: Conversation) -> object:
    name = conversation.dns and conversation.dns.name
    return conversation.flow.src, name and name.partition(".")[0].lower()


def _fold_neighbours(troubles: Iterable[Trouble]) -> list[Trouble]:
    """Packets that waited for a link address follow from the drop of the request for it, or of its reply."""
    roots = sorted(troubles, key=lambda each: each.rank)
    for trouble in [each for each in roots if each.awaited]:
        causes = (each for each in roots if each.host == trouble.host and trouble.awaited <= each.resolving)
        if cause := next((each for each in causes if each.rank == Rank.LOSS), None):
            cause.led_to(trouble.key, f"{trouble.headline}.")
            cause.inherit(trouble)
            roots.remove(trouble)
    return roots


def _consequences(trouble: Trouble) -> str:
    parts = []
    for (kind, outcome), number in trouble.outcomes.most_common():
        subject = counted(number, _NOUNS[kind]) if number > 1 else f"the {_NOUNS[kind]}"
        parts.append(f"{subject} {_OUTCOMES[outcome][number > 1]}")
    parts += (
        [f"{counted(trouble.retransmissions, 'packet')} had to be sent again"]
        if trouble.retransmissions
        else []
    )
    return f"As a result {', and '.join(parts)}." if parts else ""


def _finding(trouble: Trouble) -> Finding:
    explanation = trouble.explanation
    if trouble.is_varied and len(trouble.subjects) > 1 and explanation:
        explanation = f"For {next(iter(trouble.subjects))}: {explanation}"
    return Finding(
        cause=trouble.cause,
        subcause=trouble.subcause,
        host=trouble.host,
        netns=trouble.netns,
        headline=trouble.headline,
        explanation=" ".join(filter(None, (explanation, *trouble.sequels.values(), _consequences(trouble)))),
        check=trouble.check,
        rule=trouble.rule,
        packets=trouble.packets,
        calls=trouble.calls,
        examples=tuple(trouble.examples),
        conversations=tuple(trouble.conversations),
    )
