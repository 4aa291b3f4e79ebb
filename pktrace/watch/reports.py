"""From what is newly known of some kinds to findings: one for each cause, however many kinds it has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pktrace import abi
from pktrace.analysis.conclusions import Concluder
from pktrace.analysis.conversations import losses
from pktrace.model import Family, Finding, Header, Packet, Summary
from pktrace.watch.kinds import Kind, signature
from pktrace.words import protocol_name

NOT_AGAIN = "It did not recur while it was traced, so its path is not known."
NOT_TRACED = "It was not traced, so its path is not known."


class News(NamedTuple):
    kind: Kind
    packet: Packet
    drops: float
    remark: str = ""  # why the packet is only the kind's sample


class Report(NamedTuple):
    finding: Finding
    time_ns: int  # of its first example
    dev: str | None = None
    traced: bool = False  # then `packets` is an estimate: the tracepoint does not see causes


def reports(news: Sequence[News], header: Header) -> Iterator[Report]:
    groups: dict[object, list[News]] = {}
    for each in news:
        groups.setdefault(signature(each.packet.verdict), []).append(each)
    for group in groups.values():
        group.sort(key=lambda each: bool(each.remark))
        first, concluder = group[0], Concluder()
        concluder.handle(replace(header, drops_only=True))
        concluder.handle(Family([first.packet]))
        findings = concluder.conclude(Summary(header.backend, 0, 0), cut_short=True).findings
        for finding in (each for each in findings if each.cause == first.packet.verdict.cause):
            explanation = finding.explanation
            if explanation and len({each.packet.verdict.explanation for each in group}) > 1:
                explanation = f"For example: {explanation}"
            yield Report(
                replace(
                    finding,
                    headline=_headline(group),
                    explanation=f"{explanation} {first.remark}".strip(),
                    packets=max(round(sum(each.drops for each in group)), 1),
                    examples=(),
                    conversations=(),
                ),
                time_ns=min(each.packet.time_ns for each in group),
                dev=first.packet.verdict.dev,
                traced=not first.remark,
            )


def _headline(group: Sequence[News]) -> str:
    """Drops alone do not show who began a conversation, so the kinds name the service."""
    packet = group[0].packet
    trouble = losses.of_packet(packet, packet.last_headers)
    if trouble.before:
        return trouble.headline
    kinds = sorted((each.kind for each in group), key=lambda kind: -kind.key.breadth)
    scanned = {kind.service.address for kind in kinds if kind.key.breadth == abi.BREADTH_ADDRESS}
    named = (kind for kind in kinds if kind.key.breadth or kind.service.address not in scanned)
    trouble.subjects = dict.fromkeys(filter(None, (kind.subject() for kind in named)))
    protocols = {each.packet.last_headers.flow.proto for each in group if each.packet.last_headers}
    ways = {kind.key.is_reply for kind in kinds}
    what = f"{protocol_name(protocols.pop())} traffic" if len(protocols) == 1 else "Traffic"
    way = "with" if len(ways) > 1 else "from" if ways.pop() else "to"
    trouble.before = f"{what} {way}" if trouble.subjects else what
    return trouble.headline
