"""What the trace was able to see: each host's clock and filter, and the events that were lost."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pktrace.analysis.conversations.talk import Side, Talk
from pktrace.model import OUTPUT_LIMIT, SKIPPED_HOPS, Header, Summary, Tick
from pktrace.subsystems import wording
from pktrace.subsystems.groups import may_reach_many

if TYPE_CHECKING:
    from pktrace.analysis.conversations.replies import ReplyTest
    from pktrace.filter.tree import Tree

_MAX_TICKS = 4096
# Format 1 has only the filter's text. These words mean the same to a packet and to its reply.
_TWO_WAY = re.compile(
    r"and|or|not|tcp|udp|icmp6?|ip6?|arp|port|portrange|host|net|[\d./-]+|[\da-f]*:[\da-f:/]+"
)

DROPS_ONLY = "Only drops were traced, so faults without a drop were not looked for."
_ONE_WAY = (
    "A missing reply is no finding here, because the filter may not show replies. "
    "Use one that takes both directions, such as 'host' or 'port'."
)
_LOST = "A missing reply is no finding here, because the trace lacks packets or events."
_CUT_SHORT = "A missing reply is no finding here, because only a part of the trace was looked at."
_ELSEWHERE = "A missing reply is no finding here, because the replies take another device than the filter's."
# The same, for an expectation that is undecided.
_DOUBTS = {
    DROPS_ONLY: "only drops were traced",
    _ONE_WAY: "the filter may not show replies. Use one that takes both directions, such as 'host' or 'port'",
    _LOST: "a missing reply may be among what the trace lacks",
    _CUT_SHORT: "a reply was overdue, and only a part of the trace was looked at",
    _ELSEWHERE: "the replies take another device than the filter's. Name none, or both",
}
PATIENCE_NS = 900_000_000  # just under the second that clients wait before they try again or give up


class Host:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.now_ns = header.time_ns
        self.missed = self.missed_ns = 0  # and when that was last seen to have risen
        self._times, self._busy = [header.time_ns], [0]

    def tick(self, tick: Tick) -> None:
        self.now_ns = max(self.now_ns, tick.host_time_ns or tick.time_ns)
        if tick.missed > self.missed:
            self.missed, self.missed_ns = tick.missed, self.now_ns
        if len(self._times) >= _MAX_TICKS:
            del self._times[1 : _MAX_TICKS // 2 : 2], self._busy[1 : _MAX_TICKS // 2 : 2]
        self._times.append(self.now_ns)
        self._busy.append(tick.busy_ns)

    def own_time(self, since_ns: int, until_ns: int) -> int:
        """That span, less the most that pktrace itself may have taken of it."""
        first = max(bisect_right(self._times, since_ns) - 1, 0)
        last = min(bisect_left(self._times, until_ns), len(self._times) - 1)
        return until_ns - since_ns - max(self._busy[last] - self._busy[first], 0)

    def command(self, template: str, netns: str | None, **words: object) -> str | None:
        return wording.commands(template, words, netns, self.header.way_in)


class Hosts(dict[str, Host]):
    def __init__(self, filters: Sequence[Tree]) -> None:
        super().__init__()
        self.blindness: str | None = None  # why no silence can be judged
        self.is_partial = False  # packets were left out on purpose, and so a later attempt may have been
        self.caveats: dict[str, None] = {}
        self.doubt: str | None = None  # why some silence could not be judged
        self._filters = filters
        self._shows: ReplyTest | None = None

    def __missing__(self, name: str) -> Host:
        """Its header was not seen, so nothing is known of its filter."""
        self.blindness = self.blindness or _CUT_SHORT
        return self.setdefault(name, Host(Header(name, "", "", "", 0, 0, 0)))

    def start(self, header: Header) -> None:
        self[header.host], self._shows = Host(header), None
        if header.drops_only:
            self.blindness, self.is_partial = DROPS_ONLY, True

    def tick(self, tick: Tick) -> None:
        for host in [self[tick.host]] if tick.host else self.values():
            host.tick(tick)
        self.is_partial |= bool(tick.unsampled)
        if tick.overflowed or tick.unsampled:
            self.blindness = self.blindness or _LOST

    def end(self, summary: Summary, cut_short: bool) -> None:
        self.is_partial |= bool(summary.unsampled)
        is_timed = sum(
            host.missed for host in self.values()
        ) >= summary.lost.events - summary.lost.causes.get(SKIPPED_HOPS, 0)
        if summary.unsampled or summary.lost.packets or not is_timed or summary.stop_reason == "error":
            self.blindness = self.blindness or _LOST
        if cut_short or summary.stop_reason in ("count", OUTPUT_LIMIT, "pipe"):
            self.blindness = self.blindness or _CUT_SHORT

    def would_show_replies(self, side: Side, since_ns: int) -> bool:
        """To what that side has sent. If not, the conclusion says why."""
        doubt = self.blindness
        if not doubt and any(
            host.missed and (len(self) > 1 or host.missed_ns >= since_ns) for host in self.values()
        ):
            doubt = _LOST
        if not doubt and not self._filter_shows(side, is_error=False):
            doubt = _ONE_WAY
        if not doubt and self.names_a_device and _is_answered_unseen(side):
            doubt = _ELSEWHERE
        if doubt:
            self.caveats[doubt] = None
            # After a stop that was asked for, only what was overdue by then is in doubt.
            if doubt != _CUT_SHORT or side.talk.last_ns - since_ns >= PATIENCE_NS:
                self.doubt = self.doubt or _DOUBTS[doubt]
        return not doubt

    @property
    def names_a_device(self) -> bool:
        """Known once the filter has been tried on a reply."""
        return bool(self._shows and self._shows.names_a_device)

    def look_for_replies(self, talk: Talk) -> None:
        """A filter that leaves them out hides their resets and errors too, however young the request is."""
        if self.doubt or talk.kind not in ("tcp", "dns", "ping") or all(side.packets for side in talk.sides):
            return
        client = talk.client()
        if not self or not client.views or may_reach_many(client.views[0].flow.dst):
            return
        if not self._filter_shows(client, is_error=False):
            self.doubt = _DOUBTS[_ONE_WAY]
        elif self.names_a_device and _is_answered_unseen(client):
            self.doubt = _DOUBTS[_ELSEWHERE]

    def would_show_errors(self, side: Side) -> bool:
        return self._filter_shows(side, is_error=True)

    def _filter_shows(self, side: Side, *, is_error: bool) -> bool:
        header = next(iter(self.values())).header
        if header.filter and header.filter_tree is None:
            words = re.findall(r"[^\s()]+", header.filter)
            if is_error or not all(map(_TWO_WAY.fullmatch, words)):
                return False
        if header.filter_tree is None and not self._filters:
            return True
        if not self._shows:
            from pktrace.analysis.conversations.replies import ReplyTest

            self._shows = ReplyTest(header.filter_tree, self._filters)
        return any(self._shows(headers, is_error) for headers in side.views)


def _is_answered_unseen(side: Side) -> bool:
    return bool(side.tcp and side.tcp.is_past_handshake and not side.other.packets)
