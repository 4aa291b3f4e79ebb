"""Where two traces part ways. pktrace/output/diff.py writes the result.

Each trace is boiled down to the sorts of packet in it, and the routes that each sort took. Sorts are paired
by what they have in common, so ephemeral ports, order and counts make no difference.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Callable, NamedTuple

from pktrace.analysis.routes import Course, Route, RouteFinder, Step
from pktrace.model import Event, Family, Headers, Summary
from pktrace.subsystems.skb import BUFFER_WORK

MAX_ROUTES = 16384
_EPHEMERAL = 32768
_MAX_ALIGNED = 256
_HOUSEKEEPING = re.compile("neighbou?r|router-(sol|adv)|mld|listener|type[- ]1(3[0-7]|43)")


class Sort(NamedTuple):
    proto: str
    role: str  # for TCP: open, accept, reset or data. Otherwise such as echo-request
    src: str | None
    dst: str | None
    service: tuple[str, int] | None  # ("to", 80), ("from", 80)


# Sorts that are left over from one round are paired more loosely in the next.
_ROUNDS: tuple[Callable[[Sort], object], ...] = (
    lambda sort: sort,
    lambda sort: sort._replace(service=None),
    lambda sort: sort._replace(src=None, dst=None),
)


@dataclass
class Way:
    """The packets of one sort that took one route. `route` is the first of them."""

    route: Route
    packets: int = 0


class Parting(NamedTuple):
    last_common: Step | None
    good_next: tuple[Step, ...]
    bad_next: tuple[Step, ...]


class Difference(NamedTuple):
    kind: str  # parted, only-good, only-bad
    good: Way | None
    bad: Way | None
    parting: Parting | None = None


@dataclass
class Profile:
    packets: int = 0  # that ended a route
    unusable: int = 0  # of those: incomplete, or beyond MAX_ROUTES
    complete: bool = False
    sorts: dict[Sort, dict[object, Way]] = field(default_factory=dict)


class Comparison(NamedTuple):
    differences: list[Difference]  # drops first
    alike: int  # sorts that went the same way in both
    good: Profile
    bad: Profile

    @property
    def differs(self) -> bool:
        return bool(self.differences)


def _sort(headers: Headers | None) -> Sort:
    if headers is None:
        return Sort("", "", None, None, None)
    flow, role = headers.flow, headers.info
    if role.startswith("fragment"):
        role = "fragment"
    elif flow.proto == "tcp":
        # Timing decides which segment carries a FIN, and which a bare ACK.
        role = "reset" if "R" in role else "data" if "S" not in role else "accept" if "A" in role else "open"
    service = None
    if flow.sport is not None and flow.dport is not None:
        is_request = role == "open" or (role != "accept" and flow.dport <= flow.sport)
        port = flow.dport if is_request else flow.sport
        if port < _EPHEMERAL:
            service = ("to" if is_request else "from", port)
    return Sort(flow.proto, role, flow.src, flow.dst, service)


def _profile(events: Iterable[Event]) -> Profile:
    profile, finder, kept = Profile(), RouteFinder(), 0
    for event in events:
        if isinstance(event, Summary):
            profile.complete = event.complete and not event.unsampled
        elif isinstance(event, Family) and not event.waiting and event.matched:
            for route in finder.routes(event):
                profile.packets += 1
                sort = _sort(route.headers)
                key = (route.course.marks if route.complete else None, route.fate)
                way = profile.sorts.get(sort, {}).get(key)
                # Room is kept for drops, which a flood of healthy packets must not crowd out.
                dropped = route.verdict.kind == "dropped"
                if (
                    way is None
                    and kept < (MAX_ROUTES if dropped else MAX_ROUTES // 2)
                    and (route.complete or dropped)
                ):
                    way = profile.sorts.setdefault(sort, {})[key] = Way(route)
                    kept += 1
                if way:
                    way.packets += 1
                else:
                    profile.unusable += 1
    return profile


def _pool(profile: Profile, sorts: Iterable[Sort]) -> list[Way]:
    pooled: dict[object, Way] = {}
    for sort in sorts:
        for key, way in profile.sorts[sort].items():
            pooled.setdefault(key, Way(way.route)).packets += way.packets
    ways = list(pooled.values())
    # A packet that the end of the trace caught in flight says nothing, unless all of its sort got stuck.
    return [way for way in ways if way.route.verdict.kind != "pending" or way.route.verdict.cause] or ways


def _pairs(good: Profile, bad: Profile) -> Iterator[tuple[list[Way], list[Way]]]:
    """The ways of each sort in both traces. One side is empty for a sort that has no counterpart."""
    left = (dict.fromkeys(good.sorts), dict.fromkeys(bad.sorts))
    for likeness in _ROUNDS:
        groups: dict[object, tuple[list[Sort], list[Sort]]] = {}
        for side, sorts in enumerate(left):
            for sort in sorts:
                groups.setdefault(likeness(sort), ([], []))[side].append(sort)
        for members in groups.values():
            if all(members) or likeness is _ROUNDS[-1]:
                yield _pool(good, members[0]), _pool(bad, members[1])
                for sorts, paired in zip(left, members):
                    for sort in paired:
                        del sorts[sort]


def _shared_marks(one: Course, other: Course) -> int:
    differing = (n for n, (mine, theirs) in enumerate(zip(one.marks, other.marks)) if mine != theirs)
    return next(differing, min(len(one.marks), len(other.marks)))


def _telling(course: Course, start: int, end: int | None = None) -> list[int]:
    numbers = range(len(course.steps))[start:end]
    return [number for number in numbers if course.steps[number].function.lstrip("_") not in BUFFER_WORK]


def _parting(good: Course, bad: Course) -> Parting:
    """The last function that both ran between the last mark that they share and the next."""
    shared = _shared_marks(good, bad)
    courses = (good, bad)
    starts = [course.positions[shared - 1] if shared else 0 for course in courses]
    ends = [course.positions[shared] if shared < len(course.marks) else None for course in courses]
    stretches = [_telling(*each)[:_MAX_ALIGNED] for each in zip(courses, starts, ends)]
    names = [[course.steps[n].function for n in stretch] for course, stretch in zip(courses, stretches)]
    blocks = SequenceMatcher(None, names[0], names[1], autojunk=False).get_matching_blocks()[:-1]
    last_common = None
    if blocks:
        in_good, in_bad, size = blocks[-1]
        starts = [stretches[0][in_good + size - 1] + 1, stretches[1][in_bad + size - 1] + 1]
        last_common = bad.steps[starts[1] - 1]
    elif shared:
        last_common = bad.steps[max(starts[1] - 1, 0)]
    good_next, bad_next = (
        tuple(course.steps[n] for n in _telling(course, start)) for course, start in zip(courses, starts)
    )
    return Parting(last_common, good_next, bad_next)


def _unmatched(ways: Sequence[Way], others: Sequence[Way]) -> list[Way]:
    """An incomplete route is known by its end alone. So is a reply that only one trace followed early."""
    routes = {(way.route.course.marks, way.route.fate) for way in others}
    fates = {way.route.fate for way in others}
    vague = {way.route.fate for way in others if not way.route.complete}
    starts = {(way.route.fate, way.route.is_reply) for way in others}
    return [
        way
        for way in ways
        if (way.route.fate, not way.route.is_reply) not in starts
        and way.route.fate not in (vague if way.route.complete else fates)
        and (way.route.course.marks, way.route.fate) not in routes
    ]


def _closest(way: Way, others: Sequence[Way]) -> Way:
    return max(others, key=lambda other: (_shared_marks(way.route.course, other.route.course), other.packets))


def _parted(good: Way, bad: Way) -> Difference:
    whole = good.route.complete and bad.route.complete
    return Difference("parted", good, bad, _parting(good.route.course, bad.route.course) if whole else None)


def _is_housekeeping(way: Way) -> bool:
    """Whether a run has such packets depends on caches and timers."""
    headers = way.route.headers
    if headers is None or way.route.verdict.kind == "dropped":
        return False
    proto = headers.flow.proto
    return proto in ("arp", "igmp") or (proto == "icmpv6" and bool(_HOUSEKEEPING.search(headers.info)))


def _differences(good: list[Way], bad: list[Way]) -> list[Difference]:
    if not good:
        return [Difference("only-bad", None, way) for way in bad if not _is_housekeeping(way)]
    if not bad:
        return [Difference("only-good", way, None) for way in good if not _is_housekeeping(way)]
    return [_parted(_closest(way, good), way) for way in _unmatched(bad, good)] or [
        _parted(way, _closest(way, bad)) for way in _unmatched(good, bad)
    ]


def _rank(difference: Difference) -> tuple[bool, bool]:
    dropped = difference.bad is not None and difference.bad.route.verdict.kind == "dropped"
    return difference.kind != "parted", not dropped


def compare(good: Iterable[Event], bad: Iterable[Event]) -> Comparison:
    profiles = _profile(good), _profile(bad)
    differences: list[Difference] = []
    alike = 0
    for good_ways, bad_ways in _pairs(*profiles):
        found = _differences(good_ways, bad_ways)
        differences += found
        alike += bool(good_ways and bad_ways and not found)
    return Comparison(sorted(differences, key=_rank), alike, *profiles)
