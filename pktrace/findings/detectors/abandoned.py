"""A receiver that gave up waiting, where only the answer to its FIN shows that data is missing."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.detectors.stalls import FULL_SIZE_MISSING, MISSING
from pktrace.findings.facts import Count
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.state import Protocol
from pktrace.flows.tcp import FULL_SIZE
from pktrace.packets.headers import ahead


@detects(Protocol.TCP)
def after_a_wait_for_what_never_came(case: FlowCase) -> Iterator[Observation]:
    """Its process exits then, and so does its trace, before the hole is old enough to count as a stall."""
    for sender, receiver in case.directions:
        mine, theirs = sender.tcp, receiver.tcp
        if not mine or not theirs or not mine.sequence or not theirs.fin or theirs.acknowledged is None:
            continue
        hole, fin = mine.sequence.holes.get(theirs.acknowledged), theirs.fin
        if not hole or sender.alive or hole.successor.is_local or not fin.is_local:
            continue
        sign = hole.successor
        is_young = case.now_ns(sign) - sign.time_ns < PATIENCE_NS
        since_ns = max(theirs.acknowledged_ns, theirs.data_ns)
        has_waited = sign.time_ns > fin.time_ns and case.own_time(fin, fin.time_ns, since_ns) >= PATIENCE_NS
        if not is_young or not has_waited or case.coverage.has_gap(fin.host, since_ns, sign.time_ns):
            continue
        if case.would_show_replies(receiver, fin):
            size = ahead(hole.end, theirs.acknowledged)
            yield case.observe(
                FULL_SIZE_MISSING if size >= FULL_SIZE and mine.first_full is None else MISSING,
                sign,
                sign.verdict.netns,
                source=case.address_of(sender),
                target_address=case.address_of(sender).address,
                size=Count(size),
            )
