"""Narrows a snapshot to the families that a further filter picks, with their answers."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Callable

from pktrace.api.log import Snapshot
from pktrace.filter.tree import Tree
from pktrace.model import Family, Flow, Packet
from pktrace.packets.relevance import causes, flows, is_a_reaction, request_flows
from pktrace.session.selection import matches_call

Selector = Callable[[Snapshot], Snapshot]


def by_filter(tree: Tree | None) -> Selector:
    """Raises UsageError for a filter that only the kernel can run."""
    if tree is None:
        return lambda seen: seen
    from pktrace.filter.interpret.matcher import matcher

    matches = matcher(tree)

    def pick(seen: Snapshot) -> Snapshot:
        # Copies, because the same packet may be matched in one view and an answer in another.
        marked = [
            Family([_marked(packet, matches(packet)) for packet in family.packets], family.waiting)
            for family in seen.families
        ]
        replies = {family.packets[0].id for family in seen.families if is_a_reaction(family)}
        return seen._replace(
            families=with_answers(marked, lambda family: family.matched, replies),
            calls=[call for call in seen.calls if matches_call(matches, call)],
            filters=(*seen.filters, tree),
        )

    return pick


def owned(seen: Snapshot) -> Snapshot:
    """What the kernel has marked as the watched processes', with its answers."""
    replies = {family.packets[0].id for family in seen.families if is_a_reaction(family)}
    families = with_answers(
        seen.families, lambda family: any(each.is_owned for each in family.packets), replies
    )
    return seen._replace(families=families, calls=[call for call in seen.calls if call.is_owned])


def _marked(packet: Packet, matched: bool) -> Packet:
    return packet if packet.matched == matched else replace(packet, matched=matched)


def with_answers(
    families: Iterable[Family], wanted: Callable[[Family], bool], replies: Container[int] = ()
) -> list[Family]:
    """The wanted families, with those that answer them or that they wait for. They must come oldest first.

    `replies` has the first ids of those that were followed as replies or errors, and so go by their flows.
    """
    chosen, ids, requests = [], set[int](), set[Flow]()
    for family in families:
        if wanted(family):
            requests.update(flows(family) if replies else ())
        elif ids.isdisjoint(causes(family)) and (
            family.packets[0].id not in replies or requests.isdisjoint(request_flows(family))
        ):
            continue
        chosen.append(family)
        ids.update(packet.id for packet in family.packets)
    return chosen
