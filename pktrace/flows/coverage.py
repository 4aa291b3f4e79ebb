"""What the trace could see: each host's clock, the spans in which it missed something, and its filter."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pktrace.flows.state import Direction
from pktrace.model import OUTPUT_LIMIT, SKIPPED_HOPS, Header, Owner, Summary, Tick
from pktrace.stream.records import Service

if TYPE_CHECKING:
    from pktrace.filter.tree import Tree
    from pktrace.flows.replies import ReplyTest

_MAX_TICKS = 4096
_MAX_GAPS = 256
_MOST_TAKEN = 0.75  # of a span, by pktrace: the scheduler is fair, and it has few threads
_OPEN = 1 << 63
_CLOCKS_AGREE_NS = 1_000_000_000  # for hosts whose offsets are taken off


class Doubt(NamedTuple):
    """Why something could not be judged."""

    caveat: str | None  # a sentence under the findings
    reason: str | None  # why an expectation is undecided


DROPS_ONLY = Doubt(
    "Only drops were traced, so faults without a drop were not looked for.", "only drops were traced"
)
ONE_WAY = Doubt(
    "A missing reply is no finding here, because the filter may not show replies. "
    "Use one that takes both directions, such as 'host' or 'port'.",
    "the filter may not show replies. Use one that takes both directions, such as 'host' or 'port'",
)
GAP = Doubt(
    "A missing reply is no finding while the trace has a gap, and one was due in such a time.",
    "a missing reply may be among what the trace lacks",
)
CUT_SHORT = Doubt(
    "A missing reply is no finding here, because only a part of the trace was looked at.",
    "a reply was overdue, and only a part of the trace was looked at",
)
OTHER_DEVICE = Doubt(
    "A missing reply is no finding here, because the replies take another device than the filter's.",
    "the replies take another device than the filter's. Name none, or both",
)


class HostCoverage:
    """Times are on the host's own clock, as its packets' are."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.now_ns = header.time_ns
        self.offset_ns = 0  # to the clock that all hosts share
        self.missed = 0
        self.gaps: list[tuple[int, int]] = []  # oldest first
        self._times, self._busy = [header.time_ns], [0]

    def tick(self, tick: Tick) -> None:
        before_ns, self.now_ns = self.now_ns, max(self.now_ns, tick.host_time_ns or tick.time_ns)
        self.offset_ns = tick.time_ns - tick.host_time_ns if tick.host_time_ns else 0
        # A tick's counters are read after its time, so a gap ends only at a tick that has no more.
        is_in_gap = bool(self.gaps) and self.gaps[-1][1] == _OPEN
        if tick.missed > self.missed and not is_in_gap:
            self.gaps.append((before_ns, _OPEN))
        elif tick.missed <= self.missed and is_in_gap and self.now_ns > before_ns:
            self.gaps[-1] = self.gaps[-1][0], self.now_ns
        self.missed = max(self.missed, tick.missed)
        if len(self.gaps) > _MAX_GAPS:
            self.gaps[:2] = [(self.gaps[0][0], self.gaps[1][1])]
        if len(self._times) >= _MAX_TICKS:
            del self._times[1 : _MAX_TICKS // 2 : 2], self._busy[1 : _MAX_TICKS // 2 : 2]
        self._times.append(self.now_ns)
        self._busy.append(tick.busy_ns)

    def has_gap(self, since_ns: int, until_ns: int) -> bool:
        at = bisect_right(self.gaps, (until_ns, _OPEN))
        return at > 0 and self.gaps[at - 1][1] >= since_ns

    def own_time(self, since_ns: int, until_ns: int) -> int:
        """That span, less the most that pktrace itself may have taken of it."""
        first = max(bisect_right(self._times, since_ns) - 1, 0)
        last = min(bisect_left(self._times, until_ns), len(self._times) - 1)
        span_ns = until_ns - since_ns
        return span_ns - min(max(self._busy[last] - self._busy[first], 0), int(_MOST_TAKEN * max(span_ns, 0)))


class Coverage(dict[str, HostCoverage]):
    """By host. `filters` have narrowed the trace further."""

    def __init__(self, filters: Sequence[Tree]) -> None:
        super().__init__()
        self.throughout: Doubt | None = None  # what hides replies at any time
        self.is_partial = False  # packets were left out on purpose, and so a later attempt may have been
        self.is_of_a_probe = False
        self._device_drops: Mapping[str, int] | None = None
        self._filters = filters
        self._test: ReplyTest | None = None

    def __missing__(self, name: str) -> HostCoverage:
        """Its header was not seen, so nothing is known of its filter."""
        self.throughout = self.throughout or CUT_SHORT
        return self.setdefault(name, HostCoverage(Header(name, "", "", "", 0, 0, 0)))

    def start(self, header: Header) -> None:
        self[header.host], self._test = HostCoverage(header), None
        self.is_of_a_probe |= header.is_of_a_probe
        if header.drops_only:
            self.throughout, self.is_partial = DROPS_ONLY, True

    def tick(self, tick: Tick) -> None:
        for host in [self[tick.host]] if tick.host else self.values():
            host.tick(tick)
        if tick.unsampled:
            self.throughout, self.is_partial = self.throughout or GAP, True

    def end(self, summary: Summary, cut_short: bool) -> None:
        lost, self._device_drops = summary.lost, None if summary.is_cut_off else summary.device_drops
        missed = lost.events - lost.causes.get(SKIPPED_HOPS, 0) + lost.packets + summary.unsampled
        self.is_partial |= bool(summary.unsampled)
        is_unexplained = not (summary.complete or summary.is_cut_off or lost.causes)
        is_untimed = is_unexplained or missed > sum(host.missed for host in self.values())
        if summary.unsampled or is_untimed or summary.stop_reason == "error":
            self.throughout = self.throughout or GAP
        if cut_short or summary.stop_reason in ("count", OUTPUT_LIMIT, "pipe"):
            self.throughout = self.throughout or CUT_SHORT

    def has_gap(self, host: str, since_ns: int, until_ns: int) -> bool:
        """On any host. The times are on the clock of this one."""
        own = self[host]
        for other in self.values():
            shift, slack = own.offset_ns - other.offset_ns, 0 if other is own else _CLOCKS_AGREE_NS
            if other.gaps and other.has_gap(since_ns + shift - slack, until_ns + shift + slack):
                return True
        return False

    def device_rises(self, host: str, netns: str | None, dev: str | None) -> dict[str, int] | None:
        """By counter. None until the trace has ended."""
        if self._device_drops is None:
            return None
        place = f"{host} {netns} {dev} " if len(self) > 1 else f"{netns} {dev} "
        return {
            key.removeprefix(place): rise for key, rise in self._device_drops.items() if key.startswith(place)
        }

    @property
    def owners(self) -> Mapping[str, Owner]:
        """Of a cluster's addresses. The first host's stream has the listings."""
        return next(iter(self.values())).header.owners if self else {}

    @property
    def services(self) -> Mapping[str, Sequence[Service]]:
        """Each with the states that it has had."""
        return next(iter(self.values())).header.services if self else {}

    @property
    def names_a_device(self) -> bool:
        return bool((test := self._reply_test()) and test.names_a_device)

    def filter_hides_replies(self, sender: Direction, receiver: Direction) -> Doubt | None:
        """To what that sender has sent."""
        test = self._reply_test()
        headers = (each.header for each in self.values() if not self.is_of_a_probe)
        if any(each.filter and each.filter_tree is None for each in headers):
            return ONE_WAY  # nothing but its text is known
        if not test:
            return None
        if not any(test(headers, False) for headers in sender.views):
            return ONE_WAY
        is_answered_unseen = sender.tcp and sender.tcp.is_past_handshake and not receiver.packets
        return OTHER_DEVICE if test.names_a_device and is_answered_unseen else None

    def filter_shows_errors(self, sender: Direction) -> bool:
        """In an older recording, an ICMP error from outside had to match."""
        if sender.first and self[sender.first.end_host].header.follows_errors:
            return True
        test = self._reply_test()
        return not test or any(test(headers, True) for headers in sender.views)

    def _reply_test(self) -> ReplyTest | None:
        """None without a filter. A probe's is made to show every answer."""
        header = next(iter(self.values())).header if self else None
        recorded = None if not header or header.is_of_a_probe else header.filter_tree
        if not self._test and (recorded is not None or self._filters):
            from pktrace.flows.replies import ReplyTest

            self._test = ReplyTest(recorded, self._filters)
        return self._test
