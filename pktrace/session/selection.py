"""Narrows a trace to some of its families: the first N, the drops, or those that a further filter picks."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Callable

from pktrace.model import Event, Family, Header, Packet, Summary

# An answer comes close to its cause, so only the latest packets need be remembered.
_REMEMBERED = 8192


class Selection:
    """Passes the chosen families and the answers to them, and makes the summary count only those.

    A family is chosen when it ends, or sooner if its fate is known: a packet that lies unread on a socket
    must not hold up `--count 1`.
    """

    def __init__(
        self,
        *,
        count: int | None = None,
        matches: Callable[[Packet], bool] | None = None,
        drops: bool = False,
    ) -> None:
        self._drops = drops
        self._room = count
        self._matches = matches
        self._chosen_waiting: set[int] = set()
        self._chosen_lately: OrderedDict[int, None] = OrderedDict()
        self._early_answers: OrderedDict[int, list[Family]] = OrderedDict()  # by the packet that they answer
        self._verdicts: Counter[str] = Counter()

    @property
    def full(self) -> bool:
        return self._room == 0

    def over(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            yield from self.feed(event)

    def feed(self, event: Event) -> list[Event]:
        if isinstance(event, Family):
            return self._consider(event)
        if isinstance(event, Summary):
            return [self.recount(event)]
        if isinstance(event, Header) and self._drops:
            return [replace(event, drops_only=True)]
        return [event]

    def recount(self, summary: Summary) -> Summary:
        return replace(summary, packets=sum(self._verdicts.values()), verdicts=dict(self._verdicts))

    def _consider(self, family: Family) -> list[Event]:
        packets = family.packets
        if self._drops and not any(packet.verdict.kind == "dropped" for packet in packets):
            return []
        if self._matches:
            for packet in packets:
                packet.matched = self._matches(packet)
        if any(packet.id in self._chosen_waiting for packet in packets):
            return self._choose(family)
        if family.matched and not self.full:
            if self._room is not None:
                if family.waiting and not any(p.verdict.kind in ("delivered", "dropped") for p in packets):
                    return []
                self._room -= 1
            return self._choose(family)
        causes = [link.id for packet in packets for link in packet.links if link.kind == "answers"]
        if any(cause in self._chosen_lately for cause in causes):
            return self._choose(family)
        if causes and not family.waiting and not self.full:
            # The kernel sends an ICMP error before it frees the packet that caused it.
            self._early_answers.setdefault(causes[0], []).append(family)
            if len(self._early_answers) > _REMEMBERED:
                self._early_answers.popitem(last=False)
        return []

    def _choose(self, family: Family) -> list[Event]:
        shown: list[Event] = [family]
        for packet in family.packets:
            if family.waiting:
                self._chosen_waiting.add(packet.id)
            else:
                self._chosen_waiting.discard(packet.id)
                self._verdicts[packet.verdict.kind] += 1
            self._chosen_lately[packet.id] = None
            if len(self._chosen_lately) > _REMEMBERED:
                self._chosen_lately.popitem(last=False)
            for answer in self._early_answers.pop(packet.id, ()):
                shown += self._choose(answer)
        return shown
