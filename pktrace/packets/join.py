"""Joins the events of several hosts into one trace.

A packet that leaves a host, and one that comes in from a device, are loose ends. Their families are held
back until the other end is reported, which may be in either order, or until each other host's own clock
has moved on by WAIT_NS. Two hosts' clocks are compared only through packets that were joined before.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from pktrace.model import (
    Call,
    Event,
    Family,
    Header,
    Invocation,
    Link,
    Notice,
    Packet,
    SocketFailure,
    Summary,
    Tick,
    Verdict,
)
from pktrace.packets.fingerprint import Fingerprint, fingerprint
from pktrace.packets.totals import may_lack_packets, sum_of
from pktrace.subsystems.core.skb import ORIGINS
from pktrace.subsystems.ip.groups import may_reach_many

WAIT_NS = 3_000_000_000
IN_FLIGHT_NS = 200_000_000  # a packet that left this shortly before the end may just not have got there yet
MAX_HELD = 8192  # packets, and loose ends
_MAX_STORY = 256  # larger families are linked, and not merged
_MAX_CANDIDATES = 64


@dataclass
class _Host:
    name: str = ""
    start_ns: int | None = None
    clock_ns: int = 0
    sync: int = 0
    missed: bool = False  # it may have failed to report a packet
    summary: Summary | None = None
    ticks: deque[tuple[int, int]] = field(default_factory=deque)  # a time, and the latest loose end by then
    settled: int = 0  # it has had WAIT_NS to answer the loose ends up to this one


@dataclass(eq=False)
class _Story:
    packets: list[Packet]
    ends: list[_End] = field(default_factory=list)


@dataclass(eq=False)
class _End:
    serial: int
    source: int
    packet_id: int
    leaving: bool
    time_ns: int
    prints: list[Fingerprint]
    watched: bool  # every host was tracing by then
    in_transit: bool  # the packet both came and left
    loose: bool = True
    covered: int = 0
    lost: bool = False
    partners: list[_End] = field(default_factory=list)
    story: _Story | None = None  # while its family is held


class _Candidate(NamedTuple):
    rank: tuple[int, ...]  # best is: without NAT, the nearest host, the nearest in time, the oldest
    end: _End
    overlap: int
    sizes: tuple[int, int]


def _is_arrival(packet: Packet) -> bool:
    if packet.parent is not None or packet.sender or not packet.legs:
        return False
    return not any(name in ORIGINS for name in packet.legs[0].functions[:1])


def _prints(packet: Packet, leaving: bool) -> list[Fingerprint]:
    views = [packet.last_headers or packet.headers] if leaving else [packet.headers]
    if leaving and any(change.kind == "encapsulate" for change in packet.changes):
        views.append(packet.headers)  # the filter may pick it on the other host only once it is unwrapped
    return [fingerprint(headers) for headers in views if headers]


@lru_cache(maxsize=256)  # outputs know a repeated verdict by its identity
def _never_arrived(verdict: Verdict) -> Verdict:
    return verdict._replace(
        cause="never-arrived",
        inferred=True,
        headline=f"{verdict.headline or 'out'}, and NEVER ARRIVED at a traced host",
        explanation="No other traced host saw it. It was lost on the way, unless its destination is not "
        "traced or it no longer matched the filter there. Look at the routers and firewalls between them.",
    )


class Joiner:
    """`source` numbers the hosts from 0. Feed it each host's Summary too: `finish` ends in their sum.

    The ticks that come out are all on the clock of the host that started first.
    """

    def __init__(self, hosts: int) -> None:
        self._hosts = [_Host() for _ in range(hosts)]
        self._origin_ns: int | None = None
        self._clock_ns = 0
        self._serial = 0
        self._loose: OrderedDict[int, _End] = OrderedDict()  # by serial
        self._index: dict[tuple[bool, object], OrderedDict[int, _End]] = {}
        self._announced: OrderedDict[tuple[int, bool], _End] = OrderedDict()  # of waiting families
        self._skews: dict[tuple[int, int], int] = {}  # from one host's clock to another's, by the latest join
        self._held = 0
        self._overflowed = 0
        self._ready: list[Event] = []

    def feed(self, source: int, event: Event) -> list[Event]:
        host = self._hosts[source]
        if isinstance(event, Family):
            self._family(source, event)
        elif isinstance(event, Tick):
            self._tick(host, event)
        elif isinstance(event, Header):
            host.name, host.start_ns, host.clock_ns = event.host, event.time_ns, event.time_ns
            host.missed = event.drops_only
            if self._origin_ns is None:
                self._origin_ns = event.time_ns
            self._ready.append(event)
        elif isinstance(event, Notice):
            self._ready.append(Notice(f"{host.name}: {event.text}") if host.name else event)
        elif isinstance(event, (Call, SocketFailure, Invocation)):
            self._ready.append(event)
        else:
            host.summary = event
            host.missed |= may_lack_packets(event) or bool(event.unsampled)
        ready, self._ready = self._ready, []
        return ready

    @property
    def has_all_summaries(self) -> bool:
        return all(host.summary for host in self._hosts)

    def finish(self) -> list[Event]:
        for host in self._hosts:
            host.missed |= host.summary is None
        self._close_all()
        remarks = []
        if self._overflowed:
            remarks.append(
                f"{self._overflowed:,} packets were not joined across hosts, because too many were under "
                "way. Narrow the filter."
            )
        if any(host.missed for host in self._hosts):
            remarks.append("Not every packet was seen on every host, so it is not known which never arrived.")
        summary = sum_of([(host.name, host.summary) for host in self._hosts if host.summary], remarks)
        summary.is_cut_off |= not self.has_all_summaries
        summary.complete &= self.has_all_summaries
        ready, self._ready = self._ready, []
        return [*ready, summary]

    def _tick(self, host: _Host, tick: Tick) -> None:
        host.clock_ns = max(host.clock_ns, tick.time_ns)
        host.missed |= bool(tick.missed)
        if self._loose and self._serial > (host.ticks[-1][1] if host.ticks else host.settled):
            host.ticks.append((host.clock_ns, self._serial))
        while host.ticks and host.ticks[0][0] + WAIT_NS <= host.clock_ns:
            host.settled = host.ticks.popleft()[1]
        while self._loose and self._is_overdue(oldest := next(iter(self._loose.values()))):
            self._conclude(oldest, lost=True)
        synced = min(each.sync for each in self._hosts)
        host.sync = max(host.sync, tick.sync)
        if min(each.sync for each in self._hosts) > synced:
            self._close_all()  # a sync promises that nothing is held back
        if self._origin_ns is not None and host.start_ns is not None:
            self._clock_ns = max(self._clock_ns, self._origin_ns + host.clock_ns - host.start_ns)
        self._ready.append(replace(tick, time_ns=self._clock_ns))

    def _is_overdue(self, end: _End) -> bool:
        for number, host in self._others(end):
            # A known skew shows whether the host's stream is lagging, as it does over a slow link.
            skew = self._skews.get((end.source, number))
            if host.settled < end.serial or (
                skew is not None and host.clock_ns < end.time_ns + skew + WAIT_NS
            ):
                return False
        return True

    def _others(self, end: _End) -> Iterator[tuple[int, _Host]]:
        return ((number, host) for number, host in enumerate(self._hosts) if number != end.source)

    def _family(self, source: int, family: Family) -> None:
        story = _Story(list(family.packets))
        fresh = []
        for packet in family.packets:
            self._hosts[source].missed |= not packet.complete and not packet.lacks_only_hops
            for leaving, applies in ((False, _is_arrival(packet)), (True, packet.verdict.kind == "sent")):
                end = self._announced.pop((packet.id, leaving), None)
                if end is None and applies and (end := self._open(source, packet, leaving)):
                    fresh.append(end)
                if end and family.waiting:
                    self._announced[packet.id, leaving] = end
                elif end:
                    end.story = story
                    story.ends.append(end)
        if family.waiting or not story.ends:
            self._ready.append(family)
        else:
            self._held += len(story.packets)
        ends = list(story.ends)
        for end in ends:
            for partner in end.partners:
                self._merge(end, partner)
        # A third host may lie between two others and report last, so then ends are matched only when due.
        for end in fresh if len(self._hosts) == 2 else ():
            self._match(end)
        if ends and ends[0].story:
            self._release_if_whole(ends[0].story)
        while len(self._announced) > MAX_HELD:
            self._announced.popitem(last=False)
        while self._loose and max(self._held, len(self._loose)) > MAX_HELD:
            oldest = next(iter(self._loose.values()))
            if not self._conclude(oldest, lost=False):
                self._overflowed += 1
                # Its departure may yet be reported, and would find nothing.
                self._hosts[oldest.source].missed |= not oldest.leaving

    def _open(self, source: int, packet: Packet, leaving: bool) -> _End | None:
        prints = _prints(packet, leaving)
        if not prints:
            return None
        self._serial += 1
        time_ns = packet.time_ns + (packet.offsets_ns[-1] if leaving and packet.offsets_ns else 0)
        watched = all(host.start_ns is not None for host in self._hosts)
        in_transit = packet.verdict.kind == "sent" and _is_arrival(packet)
        end = self._loose[self._serial] = _End(
            self._serial, source, packet.id, leaving, time_ns, prints, watched, in_transit
        )
        for key in self._keys(end):
            self._index.setdefault((leaving, key), OrderedDict())[end.serial] = end
        return end

    @staticmethod
    def _keys(end: _End) -> set[object]:
        return {key for each in end.prints for key in each.keys}

    def _match(self, end: _End) -> None:
        while end.loose and (best := min(self._candidates(end), key=lambda each: each.rank, default=None)):
            other = best.end
            self._skews[end.source, other.source] = other.time_ns - end.time_ns
            self._skews[other.source, end.source] = end.time_ns - other.time_ns
            end.partners.append(other)
            other.partners.append(end)
            self._merge(end, other)
            for each, size in zip((end, other), best.sizes):
                each.covered += best.overlap
                if each.covered >= size:
                    self._close(each)

    def _candidates(self, end: _End) -> Iterator[_Candidate]:
        for mine in end.prints:
            for key in mine.keys:
                bucket = self._index.get((not end.leaving, key))
                for other in islice(bucket.values() if bucket else (), _MAX_CANDIDATES):
                    if other.source != end.source and other not in end.partners:
                        yield from self._ratings(end, mine, other, key)

    def _ratings(self, end: _End, mine: Fingerprint, other: _End, key: object) -> Iterator[_Candidate]:
        skew = self._skews.get((end.source, other.source))
        error_ns = 0 if skew is None else abs(end.time_ns + skew - other.time_ns)
        for theirs in other.prints:
            routers = mine.ttl - theirs.ttl if end.leaving else theirs.ttl - mine.ttl
            if routers >= 0 and key in theirs.keys and (overlap := mine.overlap(theirs)):
                rank = (mine.flow != theirs.flow, routers, not other.in_transit, error_ns, other.serial)
                yield _Candidate(rank, other, overlap, (mine.size, theirs.size))

    def _merge(self, one: _End, other: _End) -> None:
        first, second = (one.story, other.story) if one.leaving else (other.story, one.story)
        if first and second and first is not second and len(first.packets + second.packets) <= _MAX_STORY:
            first.packets += second.packets
            first.ends += second.ends
            for end in second.ends:
                end.story = first

    def _close_all(self) -> None:
        for end in list(self._loose.values()):
            self._conclude(end, lost=end.time_ns + IN_FLIGHT_NS <= self._hosts[end.source].clock_ns)

    def _conclude(self, end: _End, *, lost: bool) -> bool:
        """Stops waiting for the end's partners, and returns whether it has found them."""
        self._match(end)
        whole = not end.loose
        if not whole:
            self._close(end, lost=lost)
        return whole

    def _close(self, end: _End, *, lost: bool = False) -> None:
        end.loose = False
        del self._loose[end.serial]
        for key in self._keys(end):
            bucket = self._index[end.leaving, key]
            del bucket[end.serial]
            if not bucket:
                del self._index[end.leaving, key]
        if lost and end.leaving and end.watched and not end.partners:
            flow = end.prints[0].flow
            to_one_host = flow.proto != "arp" and flow.dst is not None and not may_reach_many(flow.dst)
            end.lost = to_one_host and not any(host.missed for _, host in self._others(end))
        if end.story:
            self._release_if_whole(end.story)

    def _release_if_whole(self, story: _Story) -> None:
        if any(end.loose for end in reversed(story.ends)):
            return
        packets = {packet.id: packet for packet in story.packets}
        for end in story.ends:
            packet = packets[end.packet_id]
            kind = "continued-by" if end.leaving else "continues"
            packet.links += tuple(Link(kind, partner.packet_id) for partner in end.partners)
            if end.lost:
                packet.verdict = _never_arrived(packet.verdict)
            end.story, end.partners = None, []  # a chain of partners would keep all of a long trace alive
        self._held -= len(story.packets)
        self._ready.append(Family(story.packets))


class Inlet:
    """The last stage of one host's pipeline. The last host's summary becomes that of all."""

    def __init__(self, joiner: Joiner, source: int) -> None:
        self._joiner, self._source = joiner, source

    def feed(self, event: Event) -> list[Event]:
        events = self._joiner.feed(self._source, event)
        return (
            events + self._joiner.finish()
            if isinstance(event, Summary) and self._joiner.has_all_summaries
            else events
        )
