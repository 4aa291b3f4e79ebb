"""Boils a trace down to the sorts of packet in it and the routes that each sort took, for diff.py."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pktrace.diff.routes import Route, RouteFinder
from pktrace.findings.engine import Engine
from pktrace.model import Call, Conclusion, Event, Family, Flow, Header, Headers, Summary
from pktrace.packets.fates import Clock, is_pending
from pktrace.packets.headers import quoted
from pktrace.packets.relevance import causes, flows
from pktrace.packets.tables import Recent
from pktrace.packets.totals import doubt_in
from pktrace.wire import ACK, RST, SYN

MAX_ROUTES = 16384
_EPHEMERAL = 32768
_REMEMBERED = 8192  # an answer comes close to its cause


class Sort(NamedTuple):
    proto: str
    role: str  # for TCP: open, accept, reset or data. Otherwise such as echo-request
    src: str | None
    dst: str | None
    service: tuple[str, int] | None  # ("to", 80), ("from", 80)


@dataclass
class Way:
    """The packets of one sort that took one route. `route` is the first of them."""

    route: Route
    family: Family  # of that first one
    packets: int = 0
    is_stuck: bool = False  # one of them had waited long when the trace ended
    flows: set[Flow] = field(default_factory=set)  # the first one's, and those of what it answers


@dataclass
class Profile:
    packets: int = 0  # that ended a route
    unusable: int = 0  # of those: with an end that is not sure, or beyond MAX_ROUTES
    complete: bool = False
    doubt: str | None = "the trace is incomplete"  # why it may lack packets
    drops_only: bool = False
    filter: str = ""
    filter_tree: object = None
    light: bool = False
    left_out: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()
    sorts: dict[Sort, dict[object, Way]] = field(default_factory=dict)
    blurred: set[Sort] = field(default_factory=set)  # those with unusable packets
    blurred_flows: set[Flow] = field(default_factory=set)  # of those packets, up to MAX_ROUTES
    has_calls: bool = False  # that failed
    conclusion: Conclusion = field(default_factory=Conclusion)

    def ways(self) -> Iterator[Way]:
        return (way for ways in self.sorts.values() for way in ways.values())


def sort_of(headers: Headers | None) -> Sort:
    if headers is None:
        return Sort("", "", None, None, None)
    flow, flags, role = headers.flow, headers.tcp_flags, headers.message.value if headers.message else ""
    if headers.fragment_at:
        role = "fragment"
    elif flow.proto == "tcp":
        # Timing decides which segment carries a FIN, and which a bare ACK.
        role = "reset" if flags & RST else "data" if not flags & SYN else "accept" if flags & ACK else "open"
    elif headers.is_fragment:
        role = f"{role} first fragment".strip()
    service = None
    if flow.sport is not None and flow.dport is not None:
        is_request = role == "open" or (role != "accept" and flow.dport <= flow.sport)
        port = flow.dport if is_request else flow.sport
        if port < _EPHEMERAL:
            service = ("to" if is_request else "from", port)
    return Sort(flow.proto, role, flow.src, flow.dst, service)


class _Profiler:
    def __init__(self) -> None:
        self.profile = Profile()
        self._finder = RouteFinder()
        self._kept = 0
        self.clock = Clock()
        self._latest: Recent[int, Family] = Recent(_REMEMBERED)
        self._early_answers: Recent[int, Way] = Recent(_REMEMBERED)  # by the packet that they answer

    def add(self, family: Family) -> None:
        for packet in family.packets:
            self._latest.keep(packet.id, family)
            if answer := self._early_answers.pop(packet.id, None):
                answer.flows.update(flows(family))
        for route in self._finder.routes(family):
            self.profile.packets += 1
            if way := self._way(route, family):
                way.packets += 1
                if route.verdict.kind == "pending":
                    way.is_stuck |= any(map(self.clock.is_stuck, family.packets))
            else:
                self.profile.unusable += 1
                if len(self.profile.blurred_flows) < MAX_ROUTES:
                    self.profile.blurred_flows.update(flows(family))

    def _way(self, route: Route, family: Family) -> Way | None:
        profile, sort = self.profile, sort_of(route.headers)
        is_sure = route.complete or route.lacks_only_hops
        key = (route.course.marks if is_sure else None, route.fate, route.complete)
        if way := profile.sorts.get(sort, {}).get(key):
            return way
        # Room is kept for drops, which a flood of healthy packets must not crowd out.
        dropped = route.verdict.kind == "dropped"
        has_room = self._kept < (MAX_ROUTES if dropped else MAX_ROUTES // 2)
        if has_room and (is_sure or dropped):
            self._kept += 1
            way = profile.sorts.setdefault(sort, {})[key] = Way(route, family, flows=set(flows(family)))
            if route.headers and (about := quoted(route.headers)):
                way.flows.add(about.flow)
            for cause in causes(family):
                if cause in self._latest:
                    way.flows.update(flows(self._latest[cause]))
                else:
                    self._early_answers.keep(cause, way)
            return way
        if has_room and sort not in profile.sorts:
            self._kept += 1
            profile.sorts[sort] = {}
        if sort in profile.sorts:
            profile.blurred.add(sort)
        return None


def profile_of(events: Iterable[Event], engine: Engine) -> Profile:
    profiler = _Profiler()
    profile = profiler.profile
    alive: list[Family] = []  # at the end; the last tick comes after them
    for event in events:
        if isinstance(event, Summary):
            profile.complete = event.complete and not event.unsampled
            profile.doubt, profile.conclusion = doubt_in(event), engine.conclude(event)
            for family in alive:
                profiler.add(family)
            continue
        engine.handle(event)
        profiler.clock.handle(event)
        if isinstance(event, Header):
            profile.drops_only, profile.filter = event.drops_only, event.filter
            profile.filter_tree = event.filter_tree
            profile.light |= event.light
            profile.left_out |= event.left_out
            profile.functions |= event.functions
        elif isinstance(event, Family) and not event.waiting and event.matched:
            (alive.append if is_pending(event.packets) else profiler.add)(event)
        elif isinstance(event, Call):
            profile.has_calls = True
    return profile
