"""What a reader came for: routine drops and packets that were followed only for context are not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from pktrace.model import Call, Event, Family, Flow, Packet, Summary, Verdict, reply_to
from pktrace.packets.headers import quoted

_Event = TypeVar("_Event", bound=Event)


def has_drop(family: Family, *, all_drops: bool = False) -> bool:
    """Routine ones count only with `all_drops`."""
    verdicts = (packet.verdict for packet in family.packets)
    return any(each.kind == "dropped" and (all_drops or not each.routine) for each in verdicts)


def context_of(family: Family) -> str | None:
    """Why it was followed, if the filter picked none of it."""
    context = family.packets[0].context
    return context if context and not family.matched else None


def went_astray(packets: Iterable[Packet]) -> bool:
    """Whether a family that was bound for a container was dropped, got stuck, or left the host instead."""
    return any(packet.verdict.kind in ("dropped", "pending", "sent", "unknown") for packet in packets)


def is_prerequisite(family: Family) -> bool:
    """ARP, neighbour discovery or a handshake that was followed only because a packet waits for it."""
    return context_of(family) in ("solicitation", "handshake")


def is_quiet_prerequisite(family: Family) -> bool:
    """One that went well."""
    return is_prerequisite(family) and not has_drop(family)


def is_a_reaction(family: Family) -> bool:
    """A reply or an ICMP error that was followed only because of an earlier packet's flow."""
    return context_of(family) in ("reply", "error")


def causes(family: Family) -> list[int]:
    """The packets that it answers, or that wait for it."""
    links = (link for packet in family.packets for link in packet.links)
    return [link.id for link in links if link.kind in ("answers", "solicits-for", "shakes-hands-for")]


def flows(family: Family) -> Iterator[Flow]:
    """Its addresses, before and after each rewrite."""
    for packet in family.packets:
        yield from (headers.flow for headers in (packet.headers, packet.last_headers) if headers)
        yield from (change.after for change in packet.changes if isinstance(change.after, Flow))


def request_flows(reply: Family) -> list[Flow]:
    """A reply or an error from outside has no link to what it answers, but that had one of these flows."""
    if reply.packets[0].context == "error":
        seen = (each for packet in reply.packets for each in (packet.headers, packet.last_headers) if each)
        return [about.flow for about in map(quoted, seen) if about]
    return [reply_to(flow) for flow in flows(reply)]


@lru_cache(maxsize=1024)  # outputs know a repeated verdict by its identity
def _ordinary(verdict: Verdict) -> Verdict:
    return verdict._replace(routine=False)


def without_routine(event: _Event) -> _Event:
    """For --all-drops: a copy in which nothing is marked as routine."""
    if isinstance(event, Family) and any(packet.verdict.routine for packet in event.packets):
        packets = [
            replace(packet, verdict=_ordinary(packet.verdict)) if packet.verdict.routine else packet
            for packet in event.packets
        ]
        return replace(event, packets=packets)
    if isinstance(event, Call):
        return replace(event, verdict=_ordinary(event.verdict))
    if isinstance(event, Summary):
        return replace(event, routine_drops=0, routine_calls=0)
    return event
