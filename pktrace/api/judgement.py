"""The findings and the conversations of what a `Trace` has seen so far."""

from __future__ import annotations

from typing import Callable

from pktrace.api.log import Snapshot
from pktrace.findings.engine import Engine
from pktrace.model import Conclusion, Conversation, Event, Family, Summary


def conclude(seen: Snapshot, on_conversation: Callable[[Conversation], None] | None = None) -> Conclusion:
    """As if the trace ended now. A packet that is still alive counts as it was last seen."""
    engine = Engine(filters=seen.filters, ignore=seen.ignored, on_conversation=on_conversation)
    events: list[Event] = [*seen.headers, *seen.ticks, *seen.calls]
    events += (Family(family.packets) for family in seen.families)
    for event in events:
        engine.handle(event)
    cut_short = seen.has_forgotten or bool(seen.error)
    return engine.conclude(seen.summary or Summary("", 0, 0), cut_short=cut_short)
