"""What the calls of --uprobe add to a trace's conversations and findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pktrace.analysis.invocations import outcome
from pktrace.model import Conversation, Finding, Invocation
from pktrace.words import counted


def first_call(conversation: Conversation, by_packet: Mapping[int, Invocation]) -> Invocation | None:
    return next(filter(None, (by_packet.get(step.id) for step in conversation.steps)), None)


def _waiting_calls(
    finding: Finding, by_packet: Mapping[int, Invocation], troubled: Iterable[Conversation]
) -> Iterator[Invocation]:
    """Those that had sent a packet of the conversation and not yet returned, as when a reply is lost."""
    for conversation in (each for each in troubled if each.id in finding.conversations):
        times = [
            conversation.time_ns + step.time_ns for step in conversation.steps if step.id in finding.examples
        ]
        for call in filter(None, (by_packet.get(step.id) for step in conversation.steps)):
            start, duration = call.time_ns, call.duration_ns
            if start and duration and any(start <= time <= start + duration for time in times):
                yield call


def with_calls(
    finding: Finding, by_packet: Mapping[int, Invocation], troubled: Iterable[Conversation]
) -> Finding:
    senders = list(filter(None, map(by_packet.get, finding.examples)))
    found = {each.id: each for each in senders or _waiting_calls(finding, by_packet, troubled)}
    if not found:
        return finding
    first, *others = found.values()
    caller = f" of {first.process.comm}[{first.process.pid}]" if first.process else ""
    result = f", which {outcome(first)}" if first.duration_ns is not None else ""
    more = f" So it did in {counted(len(others), 'other call')} or more." if others else ""
    told = f"It happened in the call {first.function}{caller}{result}.{more}"
    return replace(finding, within=(first, *others), explanation=f"{told} {finding.explanation}".strip())
