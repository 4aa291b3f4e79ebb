"""--expect: assertions on a trace. pktrace/output/text/expectations.py and junit.py write the results.

Each family is reduced to a set of facts, held as bits: that a packet was dropped, that one passed the
function which an expectation names, and so on. A family that continues in another one, by a merge or on
another host, gets that one's facts too.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from pktrace import abi
from pktrace.errors import UsageError
from pktrace.expect.drop_names import DropName
from pktrace.model import Event, Family, Finding, Header, Leg, Summary, Tick, Verdict, spoken
from pktrace.packets.fates import Clock, is_pending, without_captures
from pktrace.packets.places import find_absent
from pktrace.packets.relevance import context_of
from pktrace.packets.tables import Recent
from pktrace.packets.totals import doubt_in
from pktrace.subsystems.framework.light import runs_for_each_rule

MAX_EXAMPLES = 5
_REMEMBERED = 16384  # packets whose facts a later family may need
_MAX_DEFERRED = 4096
_MAX_CACHED = 4096

_PLAIN = ("delivered", "sent", "dropped", "no-drops", "no-findings", "none")
_UNCOUNTED = {"none": "means no matching packet", "no-findings": "is about the whole trace"}
_WITH_NAME = {
    "dropped": "REASON",
    "through": "FUNCTION",
    "not-through": "FUNCTION",
    "dev": "NAME",
    "netns": "NAME",
}
_COUNT = re.compile(r"(?:(all|any)[\s:]|([<>]?=)?\s*([0-9]{1,18})(?:\.\.([0-9]{1,18}))?[\s:])\s*")
_CONTINUATIONS = ("merged-into", "continued-by")

_INCOMPLETE, _DELIVERED, _SENT, _DROPPED, _ROUTINE_DROP = 1, 2, 4, 8, 16
_LACKS_HOPS = 32  # but its verdicts are whole
_IN_FLIGHT, _STUCK = 64, 128  # it was still alive at the end, since a moment or for long
_FIRST_NAMED_FACT = 256  # each expectation has two: that it was seen, and that it may be behind a vague drop
_PLACES = {"dev": "device", "netns": "netns"}
_STILL_WAITS = "a packet still waited at the end, and may yet be dropped. Trace for longer"
_NEEDS_A_KERNEL = "a capture does not show what a kernel did. Expect no-findings or none, or trace"
_KIND_FACTS = {"delivered": _DELIVERED, "sent": _SENT, "dropped": _DROPPED}


class Expectation(NamedTuple):
    text: str
    test: str  # delivered, sent, dropped, no-drops, no-findings, through, not-through, dev, netns, none
    name: str | None = None
    least: int | None = None  # of the families that must pass; None is all of them
    most: int | None = None


class Result(NamedTuple):
    expectation: Expectation
    outcome: str  # held, failed, undecided
    families: int  # that matched the filter, and for no-drops the replies that were dropped before they could
    passed: int
    failed: int  # families that lost events neither pass nor fail
    examples: Sequence[Family] = ()  # the first of those that broke it
    doubt: str | None = None  # why the trace may lack packets
    untraced: bool = False  # it names a function, and no traced one has that name
    left_out: bool = False  # it hangs on functions whose hops this trace leaves out on purpose
    findings: Sequence[Finding] = ()  # that broke no-findings
    unknown: str | None = None  # in words: it names a place or a reason that the traced hosts did not have


def parse_expectation(text: str) -> Expectation:
    """`[any | N | >=N | <=N | N..M] TEST[:NAME]`. Raises UsageError."""
    text = text.strip()
    count = _COUNT.match(text)
    test, colon, name = text[count.end() if count else 0 :].partition(":")
    if test in _WITH_NAME and not name and (colon or test not in _PLAIN):
        raise UsageError(f"--expect {text!r} lacks a name. Write {test}:{_WITH_NAME[test]}.")
    if test not in (_WITH_NAME if colon else _PLAIN):
        choices = [*_PLAIN, *(f"{word}:{noun}" for word, noun in _WITH_NAME.items())]
        raise UsageError(
            f"--expect {text!r} is not an expectation. Use one of {', '.join(choices)}. "
            "A count goes in front: 'any dropped', '3 delivered', '>=3 delivered', '2..5 sent'."
        )
    if count and test in _UNCOUNTED:
        raise UsageError(f"--expect {text!r}: '{test}' {_UNCOUNTED[test]}, so it takes no count.")
    if test == "none":
        return Expectation(text, test, None, 0, 0)
    expectation = Expectation(text, test, name or None, *_bounds(text, count))
    _check_drop_name(expectation, None)
    return expectation


def _check_drop_name(expectation: Expectation, reasons: Sequence[str] | None) -> None:
    if expectation.test != "dropped" or not expectation.name:
        return
    if (name := DropName(expectation.name)).is_unknown(reasons):
        close = name.suggestions(reasons or ())
        advice = f"Did you mean {' or '.join(close)}?" if close else "docs/causes.md lists the causes."
        raise UsageError(
            f"--expect {expectation.text!r} names no cause of a drop, and no reason of the kernel. {advice}"
        )


def _bounds(text: str, count: re.Match[str] | None) -> tuple[int | None, int | None]:
    if count is None or count[1] == "all":
        return None, None
    if count[1] == "any":
        return 1, None
    comparison, first, last = count[2], int(count[3]), count[4]
    if last is None:
        return (0 if comparison == "<=" else first), (None if comparison == ">=" else first)
    if comparison or int(last) < first:
        raise UsageError(f"--expect {text!r} has a bad range. Write the smaller number first, as in 2..5.")
    return first, int(last)


def check_drops_only(expectations: Iterable[Expectation]) -> None:
    """Raises UsageError for an expectation that --drops cannot decide. Call it before attaching."""
    for expectation in expectations:
        if expectation.test != ("no-drops" if expectation.least is None else "dropped"):
            raise UsageError(
                f"--expect {expectation.text!r} needs the healthy packets, which --drops leaves out. "
                "Trace without --drops, or expect 'no-drops' or a count of drops, such as 'any dropped'."
            )


def exit_code(results: Sequence[Result]) -> int:
    """0, 1 if one failed, else 4 if one is undecided."""
    outcomes = {result.outcome for result in results}
    return 1 if "failed" in outcomes else 4 if "undecided" in outcomes else 0


def _is_named(expectation: Expectation, legs: tuple[Leg, ...], verdict: Verdict) -> bool:
    """Whether a packet with this path and verdict shows what the expectation names."""
    pattern = expectation.name
    if pattern is None:
        return False
    names: list[str | None]
    if expectation.test == "dev":
        names = [verdict.dev, *(leg.dev for leg in legs)]
    elif expectation.test == "netns":
        names = [verdict.netns, *(leg.netns for leg in legs)]
        names += [spoken(name) for name in names]
    else:
        return _names_function(pattern, (function for leg in legs for function in leg.functions))
    return any(_fits(name, pattern) for name in names if name)


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _names_function(pattern: str, functions: Iterable[str]) -> bool:
    names = (name for function in functions for name in (function, function.partition(".")[0]))  # .isra.0
    return any(_fits(name, pattern) for name in names)


@dataclass
class _Score:
    expectation: Expectation
    named_fact: int
    passed: int = 0
    failed: int = 0
    replies: int = 0
    unsure: int = 0  # families that might have decided it, had more been seen of them
    why_unsure: str | None = None
    in_flight: int = 0  # families that the end of the trace came too soon for
    passing: list[Family] = field(default_factory=list)
    failing: list[Family] = field(default_factory=list)

    def __post_init__(self) -> None:
        test, name = self.expectation.test, self.expectation.name
        self.drop_name = DropName(name) if test == "dropped" and name else None

    def facts_of(self, legs: tuple[Leg, ...], verdict: Verdict, lacks_hops: bool) -> int:
        if not self.drop_name:
            return self.named_fact * _is_named(self.expectation, legs, verdict)
        if self.drop_name.names(verdict):
            return self.named_fact
        return (self.named_fact << 1) * self.drop_name.may_name(verdict, lacks_hops=lacks_hops)

    def add(self, family: Family, facts: int) -> None:
        passes = self._passes(facts)
        if passes is None:
            if why := self._why_unsure(facts):
                self.unsure, self.why_unsure = self.unsure + 1, self.why_unsure or why
            else:
                self.in_flight += bool(facts & _IN_FLIGHT)
            return
        self.passed += passes
        self.failed += not passes
        examples = self.passing if passes else self.failing
        if len(examples) < MAX_EXAMPLES:
            examples.append(family)

    def add_reply(self, family: Family, facts: int) -> None:
        """One that the filter would have picked, had it got far enough to be translated back."""
        is_about_all_drops = self.expectation.test == "no-drops" and self.expectation.least is None
        if is_about_all_drops and facts & (_DROPPED | _STUCK):
            self.replies += 1
            self.add(family, facts)

    def _why_unsure(self, facts: int) -> str | None:
        if facts & self.named_fact << 1:
            return "pktrace could not tell the cause of a drop"
        if facts & _STUCK:
            return _STILL_WAITS
        if facts & _LACKS_HOPS and not facts & (_ROUTINE_DROP | _IN_FLIGHT):
            return "the kernel skipped hops that would decide it"
        return None

    def _passes(self, facts: int) -> bool | None:
        """What was seen counts in any case. What was not seen counts only if nothing was lost."""
        test = self.expectation.test
        if test in _UNCOUNTED:
            return True
        if test in ("delivered", "sent"):
            if facts & _DROPPED:
                return False
            if facts & (_ROUTINE_DROP | _IN_FLIGHT) and not facts & (_DELIVERED | _SENT):
                return None
            # A relative may not have been tied to it.
            if facts & _LACKS_HOPS and not facts & (_DELIVERED | _SENT):
                return None
            return None if facts & _INCOMPLETE else bool(facts & _KIND_FACTS[test])
        wanted = test not in ("no-drops", "not-through")
        drops = _DROPPED | _ROUTINE_DROP if test == "dropped" else _DROPPED
        if facts & (self.named_fact if self.expectation.name else drops):
            return wanted
        unseen = _INCOMPLETE | self.named_fact << 1 | _IN_FLIGHT * wanted
        unseen |= _STUCK if test in ("no-drops", "dropped") else _LACKS_HOPS
        return None if facts & unseen else not wanted

    def result(self, families: int, doubt: str | None, *, may_be_empty: bool) -> Result:
        least, most = self.expectation.least, self.expectation.most
        examples: list[Family] = []
        if self.unsure and (
            least is None or self.passed < least or (most is not None and self.passed + self.unsure > most)
        ):
            doubt = doubt or self.why_unsure
        needed = int(not may_be_empty) if least is None else least
        if self.passed < needed <= self.passed + self.in_flight:
            doubt = doubt or "a packet that would decide it was still in flight at the end"
        if least is None and self.failed:
            outcome, examples = "failed", self.failing
        elif most is not None and self.passed > most:
            outcome, examples = "failed", self.passing
        elif doubt:
            outcome = "undecided"
        elif self.passed < needed:
            outcome, examples = "failed", self.failing
        else:
            outcome = "held"
        families += self.replies
        return Result(self.expectation, outcome, families, self.passed, self.failed, tuple(examples), doubt)


@dataclass(eq=False)
class _Case:
    family: Family
    facts: int
    awaited: set[int]  # ids of the packets that continue it and whose facts are not known yet


class Checker:
    """An output that checks the expectations.

    On the Header of a trace that has only drops, it raises UsageError for one that needs healthy packets.
    On the last Header it does so for a drop's name that neither pktrace nor a traced kernel knows.
    """

    def __init__(self, expectations: Iterable[Expectation]) -> None:
        self._scores = [_Score(each, _FIRST_NAMED_FACT << 2 * n) for n, each in enumerate(expectations)]
        self._families = 0
        self._incomplete = False
        self._drops_only = False
        self._functions: frozenset[str] = frozenset()
        self._light = self._caps_hops = self._has_long_path = False
        self._left_out: frozenset[str] = frozenset()
        self._seen_facts = 0
        self._summary: Summary | None = None
        self._headers: list[Header] = []
        self._clock = Clock()
        self._alive: list[Family] = []  # at the end; the last tick comes after them
        self._stuck_unseen: dict[str, int] = {}  # under --drops, by host
        self._cache: Recent[tuple[int, int, bool], tuple[int, object]] = Recent(_MAX_CACHED)
        self._known: OrderedDict[int, int] = OrderedDict()  # facts by packet id
        self._deferred: OrderedDict[int, list[_Case]] = OrderedDict()  # by a packet that they await
        self._deferred_count = 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                (self._alive.append if is_pending(event.packets) else self._take)(event)
        elif isinstance(event, Tick):
            self._clock.handle(event)
            self._stuck_unseen[event.host] = event.stuck
        elif isinstance(event, Header):
            self._clock.handle(event)
            self._headers.append(event)
            self._functions |= event.functions
            self._light |= event.light
            self._caps_hops |= event.caps_hops
            self._left_out |= event.left_out
            if event.drops_only:
                self._drops_only = True
                check_drops_only(score.expectation for score in self._scores)
            for score in self._scores if len(self._headers) == event.hosts else ():
                _check_drop_name(score.expectation, self._reasons())
        elif isinstance(event, Summary):
            self._summary = event

    def results(self) -> list[Result]:
        alive, self._alive = self._alive, []
        for family in alive:
            self._take(family)
        while self._deferred:
            self._give_up_oldest()
        doubt = "the trace is incomplete"
        if summary := self._summary:
            doubt = next(iter(summary.conclusion.absent), None) or doubt_in(summary) or ""
        if any(self._stuck_unseen.values()) and not doubt:
            doubt = f"{_STILL_WAITS}, or without --drops to see it"
        if self._incomplete and not doubt:
            doubt = "some packets could not be followed to their end"
        return [self._result(score, doubt or None) for score in self._scores]

    def _result(self, score: _Score, doubt: str | None) -> Result:
        if score.expectation.test not in _UNCOUNTED and any(each.is_capture for each in self._headers):
            return Result(score.expectation, "undecided", self._families, 0, 0, unknown=_NEEDS_A_KERNEL)
        if self._hangs_on_hops_left_out(score):
            return Result(score.expectation, "undecided", self._families, 0, 0, left_out=True)
        if self._is_untraced(score):
            return Result(score.expectation, "undecided", self._families, 0, 0, untraced=True)
        if unknown := self._unknown_name(score):
            return Result(score.expectation, "undecided", self._families, 0, 0, unknown=unknown)
        if self._summary and score.expectation.test == "no-findings":
            if findings := self._summary.conclusion.findings:
                return Result(score.expectation, "failed", self._families, 0, 0, findings=findings)
            doubt = doubt or self._summary.conclusion.doubt
        return score.result(self._families, doubt, may_be_empty=self._drops_only)

    def _reasons(self) -> list[str]:
        return [name for header in self._headers for name in list(header.reasons.values())]

    def _unknown_name(self, score: _Score) -> str | None:
        """Judged at the end, because a place, or a module with its reasons, may come during the trace."""
        test, pattern = score.expectation.test, score.expectation.name
        if not pattern or self._seen_facts & score.named_fact:
            return None
        if score.drop_name and (reasons := self._reasons()) and not score.drop_name.is_possible(reasons):
            return "the traced kernel has no such reason. Name a cause, which is the same on every kernel"
        if test in _PLACES:
            absent = find_absent(self._headers, _PLACES[test], pattern, lambda name: _fits(name, pattern))
            return str(absent) if absent else None
        return None

    def _hangs_on_hops_left_out(self, score: _Score) -> bool:
        """A hop that was seen counts in any case."""
        test, name, least, most = score.expectation[1:]
        if test not in ("through", "not-through") or not name:
            return False
        with_hop, without = (score.passed, score.failed)[:: 1 if test == "through" else -1]
        if test == "through":
            is_settled = with_hop > most if most is not None else least is not None and with_hop >= least
        else:
            is_settled = least is None and with_hop > 0
        if is_settled or not without:
            return False
        if self._light and name not in self._functions:  # a pattern may stand for others too
            return True
        capped = (
            filter(runs_for_each_rule, self._functions) if self._caps_hops and self._has_long_path else ()
        )
        return _names_function(name, (*self._left_out, *capped))

    def _is_untraced(self, score: _Score) -> bool:
        """Judged at the end, because a module that is loaded during the trace brings its functions then."""
        test, name = score.expectation.test, score.expectation.name
        if test not in ("through", "not-through") or not name or not self._functions:
            return False
        return not (self._seen_facts & score.named_fact or _names_function(name, self._functions))

    def _take(self, family: Family) -> None:
        case = _Case(family, 0, set())
        for packet in without_captures(family.packets):
            case.facts |= self._facts(packet.legs, packet.verdict, packet.lacks_only_hops)
            if packet.verdict.kind == "pending":
                case.facts |= _STUCK if self._clock.is_stuck(packet) else _IN_FLIGHT
            self._has_long_path |= len(packet.offsets_ns) >= abi.LONG_PATH
            if packet.lacks_only_hops:  # its copy in a raw socket may then be missing, too
                case.facts |= _LACKS_HOPS | _DELIVERED * (packet.verdict.cause == "raw-socket")
            elif not packet.complete:
                case.facts |= _INCOMPLETE
            if packet.links and not self._drops_only:
                case.awaited.update(link.id for link in packet.links if link.kind in _CONTINUATIONS)
        if case.awaited:
            case.awaited.difference_update(packet.id for packet in family.packets)
        for number in list(case.awaited):
            if number in self._known:
                case.facts |= self._known[number]
                case.awaited.remove(number)
            else:
                self._deferred.setdefault(number, []).append(case)
                self._deferred_count += 1
        if not case.awaited:
            self._close([case])
        while self._deferred_count > _MAX_DEFERRED:
            self._give_up_oldest()

    def _facts(self, legs: tuple[Leg, ...], verdict: Verdict, lacks_hops: bool) -> int:
        key = (id(legs), id(verdict), lacks_hops)
        if key not in self._cache:
            facts = _ROUTINE_DROP if verdict.is_expected else _KIND_FACTS.get(verdict.kind, 0)
            if verdict.kind == "merged" and verdict.socket:
                facts |= _DELIVERED
            for score in self._scores:
                facts |= score.facts_of(legs, verdict, lacks_hops)
            self._seen_facts |= facts
            self._cache.keep(key, (facts, (legs, verdict)))  # the references prevent reuse of the ids
        return self._cache[key][0]

    def _close(self, cases: list[_Case]) -> None:
        while cases:
            case = cases.pop()
            if case.family.matched:
                run = case.family.packets[0].run
                self._families += 1 + run.packets if run else 1
                self._incomplete |= bool(case.facts & _INCOMPLETE)
                for score in self._scores:
                    score.add(case.family, case.facts)
            elif context_of(case.family) == "reply":
                for score in self._scores:
                    score.add_reply(case.family, case.facts)
            for packet in case.family.packets:
                self._known[packet.id] = case.facts
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)
                if packet.id in self._deferred:
                    cases += self._resolve(packet.id, case.facts)

    def _resolve(self, number: int, facts: int) -> list[_Case]:
        """Gives a packet's facts to the cases that await it, and returns those that await nothing more."""
        cases = self._deferred.pop(number)
        self._deferred_count -= len(cases)
        for case in cases:
            # A merge on a socket's queue is a delivery, whether or not the other packet is ever reported.
            if facts != _INCOMPLETE or not case.facts & _DELIVERED:
                case.facts |= facts
            case.awaited.remove(number)
        return [case for case in cases if not case.awaited]

    def _give_up_oldest(self) -> None:
        self._close(self._resolve(next(iter(self._deferred)), _INCOMPLETE))
