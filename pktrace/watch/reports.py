"""Hands what is newly known of some kinds of drop to the engine, as observations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.detectors.drops import observe_drop
from pktrace.findings.engine import findings_in
from pktrace.findings.facts import Role, Subject
from pktrace.findings.observation import Observation
from pktrace.model import Finding, Header, Packet
from pktrace.watch.kinds import Kind

NOT_AGAIN = Sentence("It did not recur while it was traced, so its path is not known.")()
NOT_TRACED = Sentence("It was not traced, so its path is not known.")()


class News(NamedTuple):
    kind: Kind
    packet: Packet
    drops: float
    remark: Remark | None = None  # why the packet is only the kind's sample


class Report(NamedTuple):
    finding: Finding
    dev: str | None = None
    traced: bool = False  # then `packets` is an estimate: the tracepoint does not see causes


def reports(news: Sequence[News], header: Header, first_id: int) -> Iterator[Report]:
    # A traced packet says more than a sample, and a scan of an address stands for its single ports.
    news = sorted(news, key=lambda each: (bool(each.remark), -each.kind.key.breadth))
    scanned = {each.kind.service.address for each in news if each.kind.key.breadth == abi.BREADTH_ADDRESS}
    observations = [_observation(each, scanned) for each in news]
    for finding, root in findings_in(observations, header, first_id):
        finding.packets = max(finding.packets, 1)
        is_traced = not {NOT_AGAIN.template, NOT_TRACED.template} & {each.template for each in root.remarks}
        yield Report(finding, root.verdict.dev if root.verdict else None, is_traced)


def _observation(news: News, scanned: set[str | None]) -> Observation:
    """Drops alone do not show who began a conversation, so the kind names the service."""
    found, kind, headers = observe_drop(news.packet), news.kind, news.packet.last_headers
    found.packets, found.examples = round(news.drops), ()
    found.remarks += (news.remark,) if news.remark else ()
    if not found.subjects:
        name = kind.subject() if kind.key.breadth or kind.service.address not in scanned else None
        role = Role.FROM if kind.key.is_reply else Role.TO
        found.subjects = {Subject(name, headers.flow.proto if headers else "unknown", role): None}
    return found
