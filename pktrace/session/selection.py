"""Narrows a trace to some of its families: the first N, the drops, or those that a further filter picks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Callable

from pktrace.errors import UsageError
from pktrace.model import (
    Call,
    Event,
    Family,
    Flow,
    Header,
    Packet,
    SocketFailure,
    Summary,
    Tick,
    Verdict,
    as_packet,
    reply_to,
)
from pktrace.packets.fates import is_pending, is_stuck
from pktrace.packets.headers import imagined
from pktrace.packets.relevance import (
    causes,
    context_of,
    flows,
    has_drop,
    is_a_reaction,
    is_prerequisite,
    request_flows,
    went_astray,
)
from pktrace.packets.totals import Totals

# An answer comes close to its cause, so only the latest packets need be remembered.
_REMEMBERED = 8192
_EARLY_PER_CAUSE = 16

Matcher = Callable[[Packet], bool]


def matches_call(matches: Matcher, call: Call) -> bool:
    """Whether the filter picks the packet that the call would have made."""
    return _matches_if_recorded(matches, as_packet(call))


def _matches_failure(matches: Matcher, failure: SocketFailure) -> bool:
    """As in a watch, a packet of that socket in either direction will do."""
    verdict = Verdict("sent", failure.netns, dev=failure.dev)
    calls = (
        Call(failure.host, failure.time_ns, "", "", failure.process, imagined(flow), verdict)
        for flow in (failure.flow, reply_to(failure.flow))
    )
    return any(matches_call(matches, each) for each in calls)


def _matches_if_recorded(matches: Matcher, packet: Packet) -> bool:
    try:
        return matches(packet)
    except UsageError:  # the filter reads bytes that were not kept
        return False


class Selection:
    """Passes the chosen families with their answers and context, and makes the summary count only those.

    A family is chosen when it ends, or sooner if its fate is known: a packet that lies unread on a socket
    must not hold up `--count 1`. With `skips_routine`, one whose drops are all routine is not counted.
    `is_bound` tells a packet that is on its way to a container that the filter names. With `counts`, only
    the families that it picks use up the `count`.
    """

    def __init__(
        self,
        *,
        count: int | None = None,
        matches: Matcher | None = None,
        is_bound: Matcher | None = None,
        drops: bool = False,
        skips_routine: bool = False,
        counts: Callable[[Family], bool] = lambda _family: True,
    ) -> None:
        self._drops = drops
        self._room, self._counts = count, counts
        self._matches = matches
        self._is_bound = is_bound
        self._skips_routine = skips_routine
        self._chosen_waiting: set[int] = set()
        self._chosen_lately: OrderedDict[int | Flow, None] = OrderedDict()
        self._early_answers: OrderedDict[int | Flow, list[Family]] = OrderedDict()  # by what they answer
        self._totals = Totals()
        self._pending: list[Packet] = []  # that `drops` has left out at the end

    @property
    def full(self) -> bool:
        return self._room == 0

    def over(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            yield from self.feed(event)

    def feed(self, event: Event) -> list[Event]:
        if isinstance(event, Family):
            return self._consider(event)
        if isinstance(event, Header) and self._drops:
            return [replace(event, drops_only=True)]
        if isinstance(event, Tick) and self._pending:
            own = [each for each in self._pending if event.host in ("", each.host)]
            stuck = sum(is_stuck(each, event.host_time_ns or event.time_ns) for each in own)
            return [replace(event, stuck=event.stuck + stuck)]
        if isinstance(event, Call) and (
            self.full or (self._matches and not matches_call(self._matches, event))
        ):
            return []
        if isinstance(event, SocketFailure) and self._matches and not _matches_failure(self._matches, event):
            return []
        return [*self._totals.feed(event)]

    def recount(self, summary: Summary) -> Summary:
        return self._totals.recount(summary)

    def _is_shown(self, family: Family) -> bool:
        """A healthy family is still chosen under `drops`, since its reply may be dropped."""
        return not self._drops or has_drop(family, all_drops=True)

    def _consider(self, family: Family) -> list[Event]:
        packets, context, is_shown = family.packets, context_of(family), self._is_shown(family)
        requests = request_flows(family) if is_a_reaction(family) else ()
        if matches := self._matches:
            for packet in packets:
                packet.matched = matches(packet) if is_shown else _matches_if_recorded(matches, packet)
        if any(packet.id in self._chosen_waiting for packet in packets):
            return self._choose(family)
        if family.matched and not self.full:
            is_counted = self._room is not None and is_shown and self._counts(family)
            if self._room and is_counted and (not self._skips_routine or has_drop(family)):
                if family.waiting and not any(p.verdict.kind in ("delivered", "dropped") for p in packets):
                    return []
                self._room -= 1
            return self._choose(family)
        if not family.matched and not self.full and self._missed_container(family):
            packets[0].context = "container"
            return self._choose(family)
        # Under --drops its cause may have stayed in the kernel.
        if context and not matches and not self.full and has_drop(family):
            return self._choose(family)
        awaited: list[int | Flow] = [*causes(family), *requests]
        if any(cause in self._chosen_lately for cause in awaited):
            return self._choose(family)
        if awaited and not family.waiting and not self.full:
            # The kernel sends an ICMP error before it frees the packet that caused it.
            early = self._early_answers.setdefault(awaited[0], [])
            if len(early) < _EARLY_PER_CAUSE:
                early.append(family)
            if len(self._early_answers) > _REMEMBERED:
                self._early_answers.popitem(last=False)
        return []

    def _missed_container(self, family: Family) -> bool:
        if not self._matches:
            return family.packets[0].context == "container"
        if not self._is_bound or family.waiting or not went_astray(family.packets):
            return False
        return any(_matches_if_recorded(self._is_bound, packet) for packet in family.packets)

    def _choose(self, family: Family) -> list[Event]:
        shown = [*self._totals.feed(family)] if self._is_shown(family) else []
        if not shown and family.matched and not family.waiting and is_pending(family.packets):
            self._pending += family.packets
        numbers = [packet.id for packet in family.packets]
        if not family.waiting:
            self._chosen_waiting.difference_update(numbers)
        elif shown:
            self._chosen_waiting.update(numbers)
        marks: list[int | Flow] = [
            *numbers,
            *(flows(family) if family.matched or is_prerequisite(family) else ()),
        ]
        for mark in marks:
            self._chosen_lately[mark] = None
            self._chosen_lately.move_to_end(mark)
            if len(self._chosen_lately) > _REMEMBERED:
                self._chosen_lately.popitem(last=False)
            for answer in self._early_answers.pop(mark, ()):
                shown += self._choose(answer)
        return shown
