"""`pktrace.Trace`: what a program sees of a trace."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Callable

from pktrace.analysis.expect import Checker, exit_code, parse_expectation
from pktrace.api.log import Snapshot
from pktrace.errors import UsageError
from pktrace.filter.tree import Tree
from pktrace.model import Family, Packet, Summary
from pktrace.output import phrases
from pktrace.output.expectations import results_text
from pktrace.output.narrator import Narrator

Selector = Callable[[list[Family]], list[Family]]

_SHOWN_ON_FAILURE = 20
# A packet that stays alive is reported only when asked for.
_POLL_SECONDS = 0.25


class Trace:
    """The packets of a live trace, of a recording or of one test.

    While tracing is on, each use first catches up with the kernel, so it sees all that happened before it.
    """

    def __init__(
        self, snapshot: Callable[[], Snapshot], wait: Callable[[float], bool] = lambda _seconds: False
    ) -> None:
        self._snapshot = snapshot
        self._wait = wait

    @property
    def packets(self) -> list[Packet]:
        """The matched packets, their relatives and their answers. Oldest first, with relatives together."""
        return _packets(self._checked_snapshot())

    @property
    def complete(self) -> bool:
        """Whether nothing was lost or left out."""
        seen = self._snapshot()
        return not seen.doubt and not seen.error and all(packet.complete for packet in _packets(seen))

    def select(self, filter: str | None = None, *, netns: str | None = None) -> Trace:
        """The part of this trace that a further filter picks. It goes on growing as this one does."""
        from pktrace.filter.parse import parse

        pick = by_filter(parse(filter, netns=netns))
        return Trace(lambda: narrowed(self._snapshot(), pick), self._wait)

    def story(self) -> str:
        """The packets as the command line prints them."""
        return tell(self._snapshot())

    def expect(self, *expectations: str) -> None:
        """Raises AssertionError unless each holds. They are written as for --expect."""
        __tracebackhide__ = True
        if not expectations:
            raise UsageError('expect needs an expectation, as in expect("delivered").')
        checker = Checker([parse_expectation(text) for text in expectations])
        seen = self._checked_snapshot()
        for header in seen.headers:
            checker.handle(header)
        for family in seen.families:
            checker.handle(Family(family.packets))
        checker.handle(Summary("", 0, 0, complete=not seen.doubt))
        results = checker.results()
        if exit_code(results):
            text = results_text([result for result in results if result.outcome != "held"])
            raise AssertionError((text + _warning(seen)).rstrip())

    def wait_for(self, condition: Callable[[Packet], object], timeout: float = 5.0) -> Packet:
        """The first packet for which `condition` is true, as soon as there is one. Raises TimeoutError."""
        __tracebackhide__ = True
        deadline, live = time.monotonic() + timeout, True
        while True:
            seen = self._checked_snapshot()
            for packet in _packets(seen):
                if condition(packet):
                    return packet
            left = deadline - time.monotonic()
            if left <= 0 or not live:
                when = f"in {timeout:g} seconds" if live else "before the trace ended"
                raise TimeoutError(f"No such packet was seen {when}.\n{tell_briefly(seen)}".rstrip())
            live = self._wait(min(left, _POLL_SECONDS))

    def _checked_snapshot(self) -> Snapshot:
        __tracebackhide__ = True
        seen = self._snapshot()
        if seen.error:
            raise seen.error
        return seen


def _packets(seen: Snapshot) -> list[Packet]:
    return [packet for family in seen.families for packet in family.packets]


def by_filter(tree: Tree | None) -> Selector:
    """Raises UsageError for a filter that only the kernel can run."""
    if tree is None:
        return lambda families: families
    from pktrace.filter.interpret import matcher

    matches = matcher(tree)

    def pick(families: list[Family]) -> list[Family]:
        # Copies, because the same packet may be matched in one view and an answer in another.
        marked = [
            Family([_marked(packet, matches(packet)) for packet in family.packets], family.waiting)
            for family in families
        ]
        return with_answers(marked, lambda family: family.matched)

    return pick


def _marked(packet: Packet, matched: bool) -> Packet:
    return packet if packet.matched == matched else replace(packet, matched=matched)


def with_answers(families: Iterable[Family], wanted: Callable[[Family], bool]) -> list[Family]:
    """The wanted families and those that answer them. They must come oldest first."""
    chosen, ids = [], set[int]()
    for family in families:
        links = (link for packet in family.packets for link in packet.links)
        if wanted(family) or any(link.kind == "answers" and link.id in ids for link in links):
            chosen.append(family)
            ids.update(packet.id for packet in family.packets)
    return chosen


def narrowed(seen: Snapshot, pick: Selector) -> Snapshot:
    return seen._replace(families=pick(seen.families))


def tell(seen: Snapshot) -> str:
    narrator = Narrator()
    narrator.name_hosts = len(seen.headers) > 1
    return "".join(map(narrator.tell, seen.families)) + _warning(seen)


def tell_briefly(seen: Snapshot) -> str:
    """For a failure: the latest families, of which those in trouble are the last to be left out."""

    def weight(family: Family) -> tuple[bool, bool]:
        verdicts = [packet.verdict for packet in family.packets]
        return any(each.kind == "dropped" for each in verdicts), any(map(phrases.is_trouble, verdicts))

    families = seen.families
    ranked = sorted(range(len(families)), key=lambda index: weight(families[index]))
    shown = [families[index] for index in sorted(ranked[-_SHOWN_ON_FAILURE:])]
    text = tell(seen._replace(families=shown))
    if not families:
        return f"No packet was seen.\n{text}"
    more = len(families) - len(shown)
    return f"{text}Not shown: {phrases.families(more)}.\n" if more else text


def _warning(seen: Snapshot) -> str:
    if seen.error:
        return f"The trace broke off. {seen.error}\n"
    return f"Packets may be missing: {seen.doubt}.\n" if seen.doubt else ""
