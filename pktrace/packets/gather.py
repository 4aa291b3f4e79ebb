"""The first stage: checks the records, and gathers the packets' logs into families."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, Union

from pktrace import abi, typed
from pktrace.model import Notice, Summary, Tick
from pktrace.packets.families import Families
from pktrace.packets.gaps import Counters, unread_remark
from pktrace.packets.logs import Extras, Log, checked_time
from pktrace.stream.records import Counts, Kind, Message, Names, Record, Start, Status, events_in
from pktrace.typed import Malformed

END_OF_STREAM = Record(0, b"")
MAX_GAPS = 256
MAX_EXTRAS_BYTES = 1 << 22  # of return values and details whose packets have not ended, as they were sent


class Gathered(NamedTuple):
    families: list[list[Log]]
    waiting: bool = False


class Alive(NamedTuple):
    """All that lives at a sync or at the end, under --drops. It joins no family: its end may never come."""

    logs: list[Log]


class RuleMet(NamedTuple):
    event: bytes


Item = Union[
    Start, Names, RuleMet, abi.InvocationEvent, abi.FailureEvent, Gathered, Alive, Notice, Tick, Summary
]


class Gatherer:
    def __init__(self) -> None:
        self.is_out_of_time = False
        self._unread_bytes = self._unread_packets = 0
        self._families = Families()
        self._start: Start | None = None
        self._end: Status | None = None
        self._counters = Counters()
        self._gaps: list[tuple[int, int]] = []  # when the kernel skipped probes
        self._extras: dict[int, Extras] = {}  # by the low half of the id
        self._others: list[abi.InvocationEvent | abi.FailureEvent] = []
        self._alive: list[Log] = []
        self._fault: tuple[int, int] | None = None
        self._extras_bytes = 0
        self._extras_sizes: Counter[int] = Counter()
        # A function returns after the packet that it freed has ended, so with --returns families wait a tick.
        self._held_lately: list[list[Log]] = []
        self._held_longer: list[list[Log]] = []

    def feed(self, record: Record) -> list[Item]:
        kind, payload = record
        if record is END_OF_STREAM:
            return [self._remaining(None), self._summary()]
        if (kind == Kind.START) != (self._start is None):
            raise Malformed(
                "the trace starts twice" if self._start else "it comes before the start of its trace"
            )
        if not self._start:
            self._start = typed.loads(Start, payload)
            return [self._start]
        if self.is_out_of_time and (self._unread_bytes or kind == Kind.EVENTS) and kind != Kind.NOTICE:
            self._pass_over(record)
            return []
        if kind == Kind.EVENTS:
            rules, ended = self._read_events(payload)
            others, self._others = self._others, []
            if not self._start.returns:
                return [*rules, self._gathered(ended), *others]
            self._held_lately += ended
            return [*rules, *others]
        if kind == Kind.WAITING and self._start.drops_only:
            self._alive += (Log(payload, at, size) for at, size in events_in(payload))
        elif kind == Kind.WAITING:
            for at, size in events_in(payload):
                self._families.add_waiting(Log(payload, at, size))
        elif kind == Kind.NAMES:
            return [typed.loads(Names, payload)]
        elif kind == Kind.NOTICE:
            return [Notice(typed.loads(Message, payload).text)]
        elif kind == Kind.TICK:
            return self._tick(typed.loads(Status, payload))
        elif kind == Kind.END:
            self._end = end = typed.loads(Status, payload)
            self._counters = Counters.of(end)
            return [self._remaining(set(end.alive or ())), self._all_alive(), self._clock(end)]
        return []

    def _pass_over(self, record: Record) -> None:
        """The clock stands still too, or the packets that were read would seem to wait in vain."""
        kind, payload = record
        if kind == Kind.EVENTS:
            self._unread_bytes += len(payload)
            self._unread_packets += sum(
                payload[at] == abi.EVENT_PACKET
                and not abi.PACKET_EVENT.read(payload, at).flags & abi.PACKET_PART
                for at, _ in events_in(payload)
            )
        elif kind in (Kind.TICK, Kind.END):
            status = typed.loads(Status, payload)
            self._counters, self._fault = Counters.of(status), status.fault

    def _read_events(self, data: bytes) -> tuple[list[RuleMet], list[list[Log]]]:
        rules, ended = [], []
        for at, size in events_in(data):
            kind = data[at]
            if kind == abi.EVENT_PACKET:
                if logs := self._families.add(Log(data, at, size)):
                    ended.append(logs)
            elif kind == abi.EVENT_RETURN:
                returned = abi.RETURN_EVENT.read(data, at)
                self._extras_of(returned.id, size).returns[returned.hop] = returned
            elif kind == abi.EVENT_DETAIL:
                detail = abi.DETAIL_EVENT.read(data, at)
                content = data[at + abi.DETAIL_EVENT.size : at + size]
                self._extras_of(detail.id, size).details.setdefault(detail.hop, {})[detail.detail] = content
            elif kind in (abi.EVENT_RULE, abi.EVENT_NEW_RULE):
                rules.append(RuleMet(data[at : at + size]))
            elif kind == abi.EVENT_INVOCATION:
                self._others.append(abi.INVOCATION_EVENT.read(data, at))
            elif kind == abi.EVENT_FAILURE:
                self._others.append(abi.FAILURE_EVENT.read(data, at))
        return rules, ended

    def _extras_of(self, number: int, size: int) -> Extras:
        self._extras_bytes += size
        self._extras_sizes[number] += size
        if self._extras_bytes > MAX_EXTRAS_BYTES:
            self._extras_bytes = 0
            self._forget_unclaimed_extras()
        return self._extras.get(number) or self._extras.setdefault(number, Extras({}, {}))

    def _forget_unclaimed_extras(self) -> None:
        """With --drops most belong to packets that never come. The newest may still be in flight."""
        families = (
            *(each.logs() for each in self._families.open.values()),
            *self._held_lately,
            *self._held_longer,
        )
        claimed, kept = {log.id & 0xFFFFFFFF for logs in families for log in logs}, 0
        for number in reversed(list(self._extras)):
            kept += 0 if number in claimed else self._extras_sizes[number]
            if number not in claimed and kept > MAX_EXTRAS_BYTES:
                del self._extras[number]
        self._extras_sizes = Counter({number: self._extras_sizes[number] for number in self._extras})

    def _gathered(self, families: list[list[Log]], waiting: bool = False) -> Gathered:
        """Gives each log what came apart from it."""
        for logs in families if self._extras or self._gaps else ():
            for log in logs:
                log.extras = (self._extras.get if waiting else self._extras.pop)(log.id & 0xFFFFFFFF, None)
                if self._gaps and self._is_in_gap(log):
                    log.flags |= abi.PACKET_INCOMPLETE
        return Gathered(families, waiting)

    def _is_in_gap(self, log: Log) -> bool:
        if log.time > self._gaps[-1][1]:
            return False
        end = log.time + (log.offsets[-1] if log.offsets and log.ending != abi.END_NOT_YET else 1 << 62)
        return next((until for since, until in reversed(self._gaps) if since <= end), -1) >= log.time

    def _tick(self, status: Status) -> list[Item]:
        before, self._counters = self._counters, Counters.of(status)
        news: list[Item] = [*map(Notice, self._counters.news(before))]
        if status.gap:
            self._gaps.append(status.gap)
            if len(self._gaps) > MAX_GAPS:
                self._gaps[:2] = [(self._gaps[0][0], self._gaps[1][1])]
            return news
        due = self._held_longer + (self._held_lately if status.sync else [])
        self._held_lately, self._held_longer = [], [] if status.sync else self._held_lately
        due += self._families.forget(set(status.gone)) if status.gone else []
        waiting, abandoned = self._families.tick(status.time)
        news += [self._all_alive()] if status.sync else []
        return [*news, self._gathered(due + abandoned), self._gathered(waiting, True), self._clock(status)]

    def _all_alive(self) -> Alive:
        alive, self._alive = self._alive, []
        return Alive(alive)

    def _clock(self, status: Status) -> Tick:
        assert self._start
        self._fault = status.fault
        counted, time_ns = self._counters, checked_time(status.time + self._start.clock_offset)
        return Tick(
            time_ns=time_ns,
            sync=status.sync,
            missed=sum(counted) - counted.skipped,
            overflowed=counted.ring_full + counted.table_full + counted.events,
            host=self._start.host,
            host_time_ns=time_ns,
            unsampled=counted.unsampled,
            busy_ns=status.busy,
            is_last=status.is_last,
            injected=status.fault[0] if status.fault else 0,
        )

    def _remaining(self, alive: set[int] | None) -> Gathered:
        held, self._held_longer, self._held_lately = self._held_longer + self._held_lately, [], []
        return self._gathered(held + self._families.finish(alive))

    def _summary(self) -> Summary:
        start, end, counted = self._start, self._end, self._counters
        shown_anyway = min(self._families.found_again, counted.ring_full)
        counters = counted._replace(
            ring_full=counted.ring_full - shown_anyway, events=counted.events + shown_anyway
        )
        functions = (end and end.functions) or (start and start.functions) or Counts(0, 0)
        return Summary(
            backend=start.backend if start else "",
            functions_found=functions.found,
            functions_attached=functions.attached,
            lost=counters.lost(),
            complete=end is not None and not counters.lost().causes,
            is_cut_off=end is None,
            unsampled=counters.unsampled,
            device_drops=(end and end.device_drops) or {},
            remarks=counters.remarks()
            + ([unread_remark(self._unread_packets)] if self._unread_bytes else []),
            unread_bytes=self._unread_bytes,
            injected=self._fault and self._fault[0],
            at_sockets=self._fault[1] if self._fault else 0,
        )
