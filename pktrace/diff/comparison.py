"""Where two traces part ways, for each sort of packet. faults.py folds the result.

Sorts are paired by what they have in common, so ephemeral ports, order and counts make no difference.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Callable, NamedTuple

from pktrace import typed
from pktrace.diff.profiles import Profile, Sort, Way, profile_of
from pktrace.diff.routes import Course, Step, site_of
from pktrace.errors import UsageError
from pktrace.findings.engine import Engine
from pktrace.model import Event
from pktrace.subsystems.core.skb import BUFFER_WORK
from pktrace.subsystems.framework.light import LightSet
from pktrace.subsystems.link.device import TRACEPOINT_GATES
from pktrace.wire import Message

if TYPE_CHECKING:
    from pktrace.filter.tree import Tree

_Filter = Callable[[Way], bool]

_MAX_ALIGNED = 256
_HOUSEKEEPING = (
    *(Message.MLD_QUERY, Message.MLD_REPORT, Message.MLD_DONE),
    *(Message.ROUTER_SOLICITATION, Message.ROUTER_ADVERTISEMENT),
    *(Message.NEIGHBOUR_SOLICITATION, Message.NEIGHBOUR_ADVERTISEMENT),
)


# Sorts that are left over from one round are paired more loosely in the next.
_ROUNDS: tuple[Callable[[Sort], object], ...] = (
    lambda sort: sort,
    lambda sort: sort._replace(service=None),
    lambda sort: sort._replace(src=None, dst=None),
)


class Parting(NamedTuple):
    last_common: Step | None
    good_next: tuple[Step, ...]
    bad_next: tuple[Step, ...]


class Difference(NamedTuple):
    kind: str  # parted, only-good, only-bad
    good: Way | None
    bad: Way | None
    parting: Parting | None = None


class Comparison(NamedTuple):
    differences: list[Difference]  # drops first
    alike: int  # sorts that went the same way in both
    good: Profile
    bad: Profile
    undecided: list[Sort]  # what looks like a difference there may be a gap in a trace


class _Side(NamedTuple):
    """What one trace has of a sort."""

    ways: list[Way]
    has_gaps: bool  # it may have had other ways too
    drops_only: bool
    would_pick: _Filter

    def may_lack(self, way: Way) -> bool:
        return self.has_gaps or (self.drops_only and not _is_dropped(way)) or not self.would_pick(way)


def _filter_of(profile: Profile, other: Profile) -> _Filter:
    """Whether its filter would have picked the other trace's packets. Where that is not known, it would."""
    if profile.filter_tree in (None, other.filter_tree):
        return lambda _way: True
    from pktrace.filter.interpret.matcher import matcher
    from pktrace.filter.tree import Tree

    try:
        matches = matcher(typed.load(Tree, profile.filter_tree))
    except (UsageError, typed.Malformed):
        return lambda _way: True

    def would_pick(way: Way) -> bool:
        try:
            return any(map(matches, way.family.packets))
        except (UsageError, LookupError):  # bytes were not recorded, or the recording is damaged
            return True

    return would_pick


def _is_dropped(way: Way) -> bool:
    return way.route.verdict.kind == "dropped"


def _is_part_of(way: Way, whole: Way) -> bool:
    """Whether skipped hops are all that sets it apart. They can also take the device from a place."""
    marks = iter(whole.route.course.marks)
    seen = (mark for mark in way.route.course.marks if mark.dev)
    return whole.route.complete and way.route.fate == whole.route.fate and all(mark in marks for mark in seen)


def _pool(profile: Profile, sorts: Sequence[Sort], would_pick: _Filter) -> _Side:
    pooled: dict[object, Way] = {}
    for sort in sorts:
        for key, way in profile.sorts[sort].items():
            pool = pooled.setdefault(key, Way(way.route, way.family))
            pool.packets += way.packets
            pool.flows |= way.flows
            pool.is_stuck |= way.is_stuck
    ways = []
    for way in pooled.values():
        wholes = (each for each in pooled.values() if _is_part_of(way, each))
        if way.route.lacks_only_hops and (whole := next(wholes, None)):
            whole.packets += way.packets
            whole.is_stuck |= way.is_stuck
        else:
            ways.append(way)
    # An unusable packet may lack the headers that would have put it into this sort.
    is_blurred = not profile.blurred.isdisjoint(sorts) if sorts else bool(profile.unusable)
    # A packet that the end of the trace caught in flight says nothing, unless all of its sort were.
    ended = [way for way in ways if way.route.verdict.kind != "pending" or way.is_stuck]
    has_gaps = is_blurred or bool(profile.doubt)
    return _Side(ended if ended or is_blurred else ways, has_gaps, profile.drops_only, would_pick)


def _pairs(good: Profile, bad: Profile) -> Iterator[tuple[Sort, _Side, _Side]]:
    """Each sort in both traces. One side has no ways for a sort that has no counterpart."""
    left = (dict.fromkeys(good.sorts), dict.fromkeys(bad.sorts))
    filters = (_filter_of(good, bad), _filter_of(bad, good))
    for likeness in _ROUNDS:
        groups: dict[object, tuple[list[Sort], list[Sort]]] = {}
        for side, sorts in enumerate(left):
            for sort in sorts:
                groups.setdefault(likeness(sort), ([], []))[side].append(sort)
        for members in groups.values():
            if all(members) or likeness is _ROUNDS[-1]:
                good_side, bad_side = map(_pool, (good, bad), members, filters)
                yield (members[0] or members[1])[0], good_side, bad_side
                for sorts, paired in zip(left, members):
                    for sort in paired:
                        del sorts[sort]


def _shared_marks(one: Course, other: Course) -> int:
    differing = (n for n, (mine, theirs) in enumerate(zip(one.marks, other.marks)) if mine != theirs)
    return next(differing, min(len(one.marks), len(other.marks)))


def _unwatched(one: Profile, other: Profile) -> frozenset[str]:
    """What the packets of `one` may have run without a hop."""
    if not one.light or other.light:
        return one.left_out
    light = LightSet(other.functions)
    # Only a light trace has the hop of a device's tracepoint every time.
    return frozenset(name for name in other.functions if name not in light).union(TRACEPOINT_GATES)


def _telling(course: Course, hidden: frozenset[str], start: int, end: int | None = None) -> list[int]:
    names = ((number, course.steps[number].function) for number in range(len(course.steps))[start:end])
    return [number for number, name in names if name not in hidden and name.lstrip("_") not in BUFFER_WORK]


def _parting(good: Course, bad: Course, hidden: frozenset[str]) -> Parting:
    """The last function that both ran between the last mark that they share and the next."""
    shared = _shared_marks(good, bad)
    courses = (good, bad)
    starts = [course.positions[shared - 1] if shared else 0 for course in courses]
    ends = [course.positions[shared] if shared < len(course.marks) else None for course in courses]
    stretches = [
        _telling(course, hidden, *span)[:_MAX_ALIGNED] for course, span in zip(courses, zip(starts, ends))
    ]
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
        tuple(course.steps[n] for n in _telling(course, hidden, start))
        for course, start in zip(courses, starts)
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


def _parted(good: Way, bad: Way, hidden: frozenset[str]) -> Difference:
    whole = good.route.complete and bad.route.complete
    return Difference(
        "parted", good, bad, _parting(good.route.course, bad.route.course, hidden) if whole else None
    )


def _is_housekeeping(way: Way) -> bool:
    """Whether a run has such packets depends on caches and timers."""
    headers = way.route.headers
    if headers is None or way.route.verdict.kind == "dropped":
        return False
    return headers.flow.proto in ("arp", "igmp") or headers.message in _HOUSEKEEPING


def _may_be_one_drop(one: Way, other: Way) -> bool:
    """Lost events leave the place of a drop and the kernel's reason, but may take its cause and its rule."""
    if not (_is_dropped(one) and _is_dropped(other)) or (one.route.complete and other.route.complete):
        return False
    first, second = one.route.verdict, other.route.verdict
    pairs = ((site_of(first)[0], site_of(second)[0]), (first.reason, second.reason))
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def _differences(good: _Side, bad: _Side, hidden: frozenset[str]) -> list[Difference] | None:
    """None if all that sets the sides apart may be a gap in one of them."""
    new, gone = (
        [way for way in _unmatched(side.ways, other.ways) if other.ways or not _is_housekeeping(way)]
        for side, other in ((bad, good), (good, bad))
    )
    if not new and not gone:
        return []
    new = [way for way in new if not any(_may_be_one_drop(way, other) for other in good.ways)]
    gone = [way for way in gone if not any(_may_be_one_drop(way, other) for other in bad.ways)]
    if not (new and gone):  # a way that is merely absent proves something only in a trace without gaps
        worked = not all(map(_is_dropped, good.ways))
        new = [way for way in new if not good.may_lack(way) or (worked and _is_dropped(way))]
        gone = [way for way in gone if not bad.may_lack(way)]
    if not good.ways:
        return [Difference("only-bad", None, way) for way in new] or None
    if not bad.ways:
        return [Difference("only-good", way, None) for way in gone] or None
    found = [_parted(_closest(way, good.ways), way, hidden) for way in new]
    return found or [_parted(way, _closest(way, bad.ways), hidden) for way in gone] or None


def _rank(difference: Difference) -> tuple[bool, bool]:
    return difference.kind != "parted", not (difference.bad and _is_dropped(difference.bad))


def compare(
    good: Iterable[Event], bad: Iterable[Event], *, all_drops: bool = False, filters: Sequence[Tree] = ()
) -> Comparison:
    """`filters` are those that have narrowed the events since they were recorded."""
    one, other = (profile_of(each, Engine(all_drops=all_drops, filters=filters)) for each in (good, bad))
    differences: list[Difference] = []
    undecided = []
    alike = 0
    hidden = _unwatched(one, other) | _unwatched(other, one)
    for sort, good_side, bad_side in _pairs(one, other):
        found = _differences(good_side, bad_side, hidden)
        if found is None or not (good_side.ways or bad_side.ways):
            undecided.append(sort)
        elif found:
            differences += found
        else:
            alike += bool(good_side.ways and bad_side.ways)
    return Comparison(sorted(differences, key=_rank), alike, one, other, undecided)
