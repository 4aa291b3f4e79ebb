"""The sockets and the multicast groups that were meant to take a packet."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.decisions import nat
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, compares, line
from pktrace.findings.declarations import Sentence
from pktrace.model import Flow

_MAX_LISTENERS = 2

_OTHER_PORT = Sentence(
    "Correct the translation in {place}, or the port of the service.", root_cause="wrong-target"
)
_JOINED_ELSEWHERE = Sentence(
    "{place} has joined {group} on {joined}, and the packets arrive on {dev}. Join it there.",
    root_cause="joined-elsewhere",
)


@compares(Rank.ABSENCE)
def with_the_listeners(attempt: Attempt) -> Iterator[Contrast]:
    """On a server with many, another open port says nothing."""
    end, flow, config = attempt.end, attempt.end.routed, attempt.config(attempt.end)
    if not config or attempt.cause not in nat.NOT_TAKEN or attempt.is_reply or end.carried:
        return
    alike = [each for each in config.listeners if each.proto == flow.proto]
    on_its_port = [each for each in alike if each.port == flow.dport]
    shown = on_its_port or (alike if len(alike) <= _MAX_LISTENERS else [])
    others = [line("socket", end, each, "listens") for each in config.listeners if each.port == flow.dport]
    lines = [line("socket", end, each, "listens") for each in shown[:_MAX_LISTENERS]]
    for visit in attempt.way if shown and not on_its_port else ():
        for change in visit.rewrites:
            if isinstance(change.before, Flow) and change.before[3:] != visit.left[3:] == flow[3:]:
                yield Contrast(
                    _OTHER_PORT(place=visit.netns), [*nat.lines_of(attempt, visit, change), *lines]
                )
                return
    yield Contrast(None, (), [*others[:_MAX_LISTENERS], *lines])


@compares(Rank.MISMATCH)
def with_the_groups(attempt: Attempt) -> Iterator[Contrast]:
    end, group, config = attempt.end, attempt.end.routed.dst, attempt.config(attempt.end)
    joined = [dev for address, dev in config.groups if address == group] if config else []
    if attempt.cause == "not-subscribed" and joined and end.iif and end.iif not in joined:
        says = _JOINED_ELSEWHERE(place=end.netns, group=group, joined=joined[0], dev=end.iif)
        yield Contrast(says, [line("group", end, f"{group} dev {dev}") for dev in joined[:2]])
