"""Keeps the families that may turn out to be a finding's first example, which only the end will tell."""

from __future__ import annotations

from collections import deque
from itertools import chain

from pktrace.model import Family, Packet
from pktrace.output.phrases import is_trouble

LIMIT = 1000  # of the first families, of the latest, of the sorts of trouble, and of the other sorts
_PER_SORT = 3
_BRIEF_NS = 20_000_000  # longer lives are sorted by their order of magnitude


class Examples:
    """Healthy traffic has its own room, so no amount of it keeps a drop out."""

    def __init__(self) -> None:
        self._first: list[Family] = []
        self._latest: deque[Family] = deque(maxlen=LIMIT)
        self._troubled: dict[object, list[Family]] = {}
        self._others: dict[object, list[Family]] = {}

    def consider(self, family: Family) -> None:
        (self._first if len(self._first) < LIMIT else self._latest).append(family)
        for packet in family.packets:
            verdict = packet.verdict
            if is_trouble(verdict):
                sort = (packet.host, verdict.netns, verdict.cause, verdict.subcause, verdict.headline)
                _keep(self._troubled, (*sort, verdict.rule, verdict.program), family)
            else:
                _keep(self._others, _sort_of(packet), family)

    def find(self, number: int) -> Family | None:
        kept = chain(self._first, self._latest, *self._troubled.values(), *self._others.values())
        return next((family for family in kept if any(each.id == number for each in family.packets)), None)


def _keep(sorts: dict[object, list[Family]], sort: object, family: Family) -> None:
    """The earliest by id, as findings choose them. That is not the order in which families end."""
    kept = sorts.get(sort)
    if kept is None:
        if len(sorts) < LIMIT:
            sorts[sort] = [family]
    elif len(kept) < _PER_SORT or family.packets[0].id < kept[-1].packets[0].id:
        kept[:] = sorted([*kept, family], key=lambda each: each.packets[0].id)[:_PER_SORT]


def _sort_of(packet: Packet) -> object:
    """What sets a fault without a drop apart: flags, a closed window, a DNS result, a repeat, a long wait."""
    verdict, headers, offsets = packet.verdict, packet.headers, packet.offsets_ns
    sort = (
        (packet.host, verdict.netns, verdict.kind, verdict.unread),
        any(link.kind == "retransmits" for link in packet.links),
        (offsets[-1] // _BRIEF_NS).bit_length() if offsets else 0,
    )
    if not headers:
        return sort
    what = headers.flow.proto, headers.tcp_flags, headers.message, headers.has_zero_window
    return sort, what, headers.dns and headers.dns.result
