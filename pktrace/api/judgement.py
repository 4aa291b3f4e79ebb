"""The findings and the conversations of what a `Trace` has seen so far."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from pktrace.api.log import Snapshot
from pktrace.findings.engine import Engine
from pktrace.findings.scope import Narrowing
from pktrace.model import Conclusion, Conversation, Event, Family, Finding, FindingUpdate, Summary


def conclude(seen: Snapshot, on_conversation: Callable[[Conversation], None] | None = None) -> Conclusion:
    """As if the trace ended now. A packet that is still alive counts as it was last seen."""
    narrowing = Narrowing(seen.scope) if seen.scope else None
    engine = Engine(
        filters=seen.filters, ignore=seen.ignored, on_conversation=on_conversation, narrowing=narrowing
    )
    return _concluded(_fed(engine, seen), seen)


def settled(seen: Snapshot) -> list[Finding]:
    """The findings that can no longer become notes. Once the trace has ended, that is all of them."""
    if seen.summary:
        return list(conclude(seen).findings)
    updates: list[FindingUpdate] = []
    engine = _fed(Engine(filters=seen.filters, ignore=seen.ignored, on_update=updates.append), seen)
    for tick in seen.ticks[-1:]:
        engine.handle(replace(tick, is_last=True))  # has every open flow looked at
    numbers = {each.finding.id for each in updates}
    return [each for each in _concluded(engine, seen).findings if each.id in numbers]


def _fed(engine: Engine, seen: Snapshot) -> Engine:
    events: list[Event] = [*seen.headers, *seen.ticks, *seen.calls]
    events += (Family(family.packets) for family in seen.families)
    for event in events:
        engine.handle(event)
    return engine


def _concluded(engine: Engine, seen: Snapshot) -> Conclusion:
    cut_short = seen.has_forgotten or bool(seen.error)
    return engine.conclude(seen.summary or Summary("", 0, 0), cut_short=cut_short)
