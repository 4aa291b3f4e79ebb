"""A snapshot as text: the whole story, or what a failure needs."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.api.judgement import conclude
from pktrace.api.log import Snapshot
from pktrace.findings.ignore import Ignored
from pktrace.model import Family
from pktrace.output import phrases
from pktrace.output.text.findings import findings_text
from pktrace.output.text.narrator import Narrator
from pktrace.output.text.order import Told, time_of
from pktrace.packets.relevance import (
    has_drop,
    is_quiet_prerequisite,
    without_routine,
)
from pktrace.words import counted

SHOWN_ON_FAILURE = 20


def as_counted(seen: Snapshot, all_drops: bool, ignored: Sequence[Ignored] = ()) -> Snapshot:
    seen = seen._replace(ignored=ignored)
    if not all_drops:
        return seen
    return seen._replace(
        families=list(map(without_routine, seen.families)), calls=list(map(without_routine, seen.calls))
    )


def _worth_telling(seen: Snapshot) -> Snapshot:
    """What the command line's text would print."""
    seen = seen.shown()
    if any(header.drops_only for header in seen.headers):
        calls = [call for call in seen.calls if not call.verdict.routine]
        return seen._replace(families=list(filter(has_drop, seen.families)), calls=calls)
    return seen._replace(families=[each for each in seen.families if not is_quiet_prerequisite(each)])


def tell(seen: Snapshot) -> str:
    narrator = Narrator()
    narrator.name_hosts = len(seen.headers) > 1
    seen = _worth_telling(seen)
    returned = {
        each.id: each for packet in seen.packets() if (each := packet.within) and each.duration_ns is not None
    }
    events: list[Told] = [*seen.families, *seen.calls, *returned.values()]
    return "".join(map(narrator.tell_any, sorted(events, key=time_of))) + _warning(seen)


def tell_briefly(seen: Snapshot) -> str:
    """For a failure: the latest families and calls, and then the findings.

    The findings' first examples are the last to be left out, and before them others in trouble.
    """
    conclusion = conclude(seen)
    examples = {finding.examples[0] for finding in conclusion.findings if finding.examples}

    def weight(family: Family) -> tuple[bool, bool, bool]:
        is_example = any(packet.id in examples for packet in family.packets)
        return is_example, has_drop(family), any(phrases.is_trouble(each.verdict) for each in family.packets)

    all_families, seen = seen.shown().families, _worth_telling(seen)
    families = seen.families
    ranked = sorted(range(len(families)), key=lambda index: weight(families[index]))
    shown = [families[index] for index in sorted(ranked[-SHOWN_ON_FAILURE:])]
    calls = sorted(seen.calls, key=lambda call: not call.verdict.routine)[-SHOWN_ON_FAILURE:]
    text = tell(seen._replace(families=shown, calls=calls))
    if not all_families:
        text = f"No packet was seen.\n{text}"
    more = [counted(len(families) - len(shown), "packet")] if len(families) > len(shown) else []
    more += [counted(len(seen.calls) - len(calls), "call")] if len(seen.calls) > len(calls) else []
    if more:
        text += f"Not shown: {' and '.join(more)}.\n"
    if all_families or conclusion.findings:
        text += "\n" + findings_text(conclusion, name_hosts=len(seen.headers) > 1)
    return text


def _warning(seen: Snapshot) -> str:
    if seen.error:
        return f"The trace broke off. {seen.error}\n"
    return f"Packets may be missing: {seen.doubt}.\n" if seen.doubt else ""
