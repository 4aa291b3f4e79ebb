"""What the calls of --uprobe add to a trace's conversations and findings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from pktrace.analysis.invocations import outcome
from pktrace.model import Conversation, Finding, Invocation
from pktrace.words import counted


def first_call(conversation: Conversation, by_packet: Mapping[int, Invocation]) -> Invocation | None:
    return next(filter(None, (by_packet.get(step.id) for step in conversation.steps)), None)


def with_calls(
    finding: Finding, by_packet: Mapping[int, Invocation], troubled: Iterable[Conversation]
) -> Finding:
    its = (each.within for each in troubled if each.id in finding.conversations)
    found = {each.id: each for each in (*map(by_packet.get, finding.examples), *its) if each}
    if not found:
        return finding
    first, *others = found.values()
    caller = f" of {first.process.comm}[{first.process.pid}]" if first.process else ""
    result = f", which {outcome(first)}" if first.duration_ns is not None else ""
    more = f" So it did in {counted(len(others), 'other call')} or more." if others else ""
    told = f"It happened in the call {first.function}{caller}{result}.{more}"
    return replace(finding, within=(first, *others), explanation=f"{told} {finding.explanation}".strip())
