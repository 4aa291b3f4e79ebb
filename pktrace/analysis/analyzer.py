"""From one host's record stream to the model's events. It needs no root and no kernel."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pktrace.analysis.details import Details, Field
from pktrace.analysis.drops import hook_name
from pktrace.analysis.families import Families
from pktrace.analysis.hops import Extras
from pktrace.analysis.logs import Log
from pktrace.analysis.losses import Counters
from pktrace.analysis.packets import Builder
from pktrace.analysis.tables import Recent, Tables
from pktrace.analysis.ties import datagram_of
from pktrace.errors import CannotTrace, TraceBroke, UsageError
from pktrace.model import Event, Family, Header, Link, Notice, Packet, Rule, Summary, Tick
from pktrace.stream import layout
from pktrace.stream.records import Kind, Record

MAX_GAPS = 256
MAX_EXTRAS_BYTES = 1 << 22  # of return values and details whose packets have not ended, as they were sent
_MALFORMED = (struct.error, LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_LATEST_NS = 1 << 63


def _events_in(data: bytes) -> Iterator[tuple[int, int]]:
    """The offset and the size of each."""
    at, end, unpack = 0, len(data), layout.RING_HEADER.unpack_from
    while at < end:
        size = unpack(data, at)[0]
        if not size or at + 8 + size > end:
            raise ValueError("an event is longer than its record")
        yield at + 8, size
        at += size + 15 & ~7


def _time(value: Any) -> int:
    if not 0 <= int(value) < _LATEST_NS // 2:
        raise ValueError("a time is out of range")
    return int(value)


class Analyzer:
    def __init__(self, host_number: int = 0, hosts: int = 1) -> None:
        self._tables = Tables()
        self._families = Families()
        self._builder = Builder(self._tables, host_number, hosts)
        self._details = Details((), (), self._tables)
        self._header: Header | None = None
        self._counters = Counters()
        self._verdicts: Counter[str] = Counter()
        self._end: dict[str, Any] | None = None
        self._extras_bytes = 0
        self._extras_sizes: Counter[int] = Counter()
        self._held: tuple[list[list[Log]], list[list[Log]]] = ([], [])  # since this tick, and since the last
        self._fragments: list[Family] = []
        self._datagrams: Recent[object, int] = Recent(1024)
        self._out: list[Event] = []

    def feed(self, record: Record) -> list[Event]:
        """Raises what an ERROR record reports, and UsageError for a record that is malformed."""
        try:
            self._take(record)
        except _MALFORMED as error:
            raise UsageError(f"A record is malformed ({error}).") from error
        out, self._out = self._out, []
        return out

    def _take(self, record: Record) -> None:
        kind = record.kind
        if kind == Kind.ERROR:
            content = record.json()
            failure = {2: UsageError, 3: CannotTrace}.get(content["exit_code"], TraceBroke)
            raise failure(str(content["text"]))
        if kind == Kind.START:
            self._start(record.json())
        elif self._header is None:
            raise ValueError("it comes before the start of its trace")
        elif kind == Kind.EVENTS:
            self._read_events(record.payload)
        elif kind == Kind.WAITING and not self._header.drops_only:
            for at, size in _events_in(record.payload):
                self._families.add_waiting(Log(record.payload, at, size))
        elif kind == Kind.NAMES:
            self._tables.add(record.json())
        elif kind == Kind.NOTICE:
            self._out.append(Notice(str(record.json()["text"])))
        elif kind == Kind.TICK:
            self._tick(record.json())
        elif kind == Kind.END:
            self._stop(record.json())

    def _start(self, start: dict[str, Any]) -> None:
        if self._header:
            raise ValueError("the trace starts twice")
        self._builder.host = str(start["host"])
        self._builder.clock_offset = offset = int(start["clock_offset"])
        self._tables.add(start["names"])
        fields = [Field.from_json(field) for field in start["fields"]]
        self._details = Details(list(map(str, start["details"])), fields, self._tables)
        self._header = Header(
            host=str(start["host"]),
            kernel=str(start["kernel"]),
            filter=str(start["filter"]),
            backend=str(start["backend"]),
            functions_found=int(start["functions"]["found"]),
            functions_attached=int(start["functions"]["attached"]),
            time_ns=_time(_time(start["time"]) + offset),
            returns=bool(start["returns"]),
            drops_only=bool(start["drops_only"]),
            functions=frozenset(traced.name for traced in self._tables.functions.values()),
        )
        self._out.append(self._header)

    def _read_events(self, data: bytes) -> None:
        assert self._header
        # A function returns after the packet that it freed has ended.
        finished = self._held[0].append if self._header.returns else self._report
        for at, size in _events_in(data):
            kind = data[at]
            if kind == layout.EVENT_PACKET:
                if logs := self._families.add(Log(data, at, size)):
                    finished(logs)
            elif kind == layout.EVENT_RETURN:
                _, hop, number, value, time = layout.RETURN.unpack_from(data, at)
                self._extras_of(number, size).returns[hop] = value, time
            elif kind == layout.EVENT_DETAIL:
                _, detail, hop, number = layout.DETAIL.unpack_from(data, at)
                content, extras = data[at + layout.DETAIL.size : at + size], self._extras_of(number, size)
                if detail == layout.DETAIL_FRAME:
                    extras.frames[hop] = content
                else:
                    extras.details.setdefault(hop, {}).update(self._details.decode(detail, content))
            elif kind in (layout.EVENT_RULE, layout.EVENT_NEW_RULE):
                self._read_rule(data[at : at + size])

    def _extras_of(self, number: int, size: int) -> Extras:
        extras = self._builder.extras
        self._extras_bytes += size
        self._extras_sizes[number] += size
        if self._extras_bytes > MAX_EXTRAS_BYTES:
            self._extras_bytes = 0
            self._forget_unclaimed_extras()
        return extras.get(number) or extras.setdefault(number, Extras({}, {}, {}))

    def _forget_unclaimed_extras(self) -> None:
        """With --drops most belong to packets that never come. The newest may still be in flight."""
        extras, sizes = self._builder.extras, self._extras_sizes
        open_logs = [log for kin in self._families.open.values() for log in kin.logs()]
        claimed = {
            log.id & 0xFFFFFFFF for logs in (open_logs, *self._held[0], *self._held[1]) for log in logs
        }
        kept = 0
        for number in reversed(list(extras)):
            kept += 0 if number in claimed else sizes[number]
            if number not in claimed and kept > MAX_EXTRAS_BYTES:
                del extras[number]
        self._extras_sizes = Counter({number: sizes[number] for number in extras})

    def _read_rule(self, event: bytes) -> None:
        _, family, hook, policy, generation, number, cookie, handle = layout.RULE.unpack_from(event)
        table, *chains = map(layout.text, event[layout.RULE.size : -1].split(b"\0"))
        text = self._tables.rules.get(layout.rule_key(cookie, generation, family, table, handle))
        name = layout.FAMILIES.get(family, str(family))
        rule = Rule(
            name, table, chains[-1], handle or None, text, bool(policy), tuple(chains), hook_name(name, hook)
        )
        self._builder.rules.keep(number, rule)

    def _report(self, logs: list[Log]) -> None:
        assert self._header
        packets = self._builder.family(logs)
        if self._header.drops_only and not any(packet.verdict.kind == "dropped" for packet in packets):
            return
        family, has_fragments = Family(packets), False
        for packet in packets:
            _time(packet.time_ns)
            self._verdicts[packet.verdict.kind] += 1
            has_fragments = has_fragments or packet.verdict.cause == "reassembled"
            if packet.last_headers is not packet.headers:  # as they do when a fragment becomes the whole
                self._remember_datagram(packet)
        # The packet that they were merged into ends after them, or is in another family.
        (self._fragments if has_fragments else self._out).append(family)

    def _remember_datagram(self, packet: Packet) -> None:
        for leg in packet.legs:
            if "inet_frag_reasm_finish" in leg.functions:
                self._datagrams.keep(datagram_of(packet.headers, leg.netns), packet.id)

    def _release_fragments(self) -> None:
        for family in self._fragments:
            for packet in family.packets:
                whole = self._datagrams.get(datagram_of(packet.last_headers, packet.verdict.netns))
                if packet.verdict.cause == "reassembled" and whole and whole != packet.id:
                    packet.links += (Link("merged-into", whole),)
        self._out += self._fragments
        self._fragments = []

    def _count(self, content: dict[str, Any]) -> None:
        before, self._counters = self._counters, Counters.from_json(content)
        self._out += map(Notice, self._counters.news(before))

    def _tick(self, tick: dict[str, Any]) -> None:
        assert self._header
        self._count(tick)
        if "gap" in tick:
            gaps = self._builder.gaps
            gaps.append((_time(tick["gap"][0]), _time(tick["gap"][1])))
            if len(gaps) > MAX_GAPS:
                gaps[:2] = [(gaps[0][0], gaps[1][1])]
            return
        now, sync = _time(tick["time"]), int(tick.get("sync", 0))
        recent, older = self._held
        self._held = ([], [] if sync else recent)
        ended = self._families.forget(set(map(int, tick["gone"]))) if "gone" in tick else []
        waiting, abandoned = self._families.tick(now)
        for logs in (*older, *(recent if sync else ()), *ended, *abandoned):
            self._report(logs)
        for logs in waiting:
            packets = self._builder.family(logs, final=False)
            for packet in packets:
                _time(packet.time_ns)
                self._remember_datagram(packet)
            self._out.append(Family(packets, waiting=True))
        self._release_fragments()
        self._out.append(Tick(_time(now + self._builder.clock_offset), sync, sum(self._counters)))

    def _stop(self, end: dict[str, Any]) -> None:
        self._counters = Counters.from_json(end)
        self._flush(set(map(int, end["alive"])))
        self._end = {
            "found": int(end["functions"]["found"]),
            "attached": int(end["functions"]["attached"]),
            "device_drops": {str(name): int(rise) for name, rise in end["device_drops"].items()},
        }
        self._out.append(Tick(_time(_time(end["time"]) + self._builder.clock_offset), 0, sum(self._counters)))

    def _flush(self, alive: set[int] | None) -> None:
        (recent, older), self._held = self._held, ([], [])
        for logs in (*older, *recent, *self._families.finish(alive)):
            self._report(logs)
        self._release_fragments()

    def finish(self) -> list[Event]:
        """The families that remain, then the summary."""
        try:
            self._flush(None)
        except _MALFORMED as error:
            raise UsageError(f"A record is malformed ({error}).") from error
        header, end = self._header, self._end or {}
        shown_anyway = min(self._families.found_again, self._counters.ring_full)
        counters = self._counters._replace(
            ring_full=self._counters.ring_full - shown_anyway, events=self._counters.events + shown_anyway
        )
        lost = counters.lost()
        summary = Summary(
            header.backend if header else "",
            end.get("found", header.functions_found if header else 0),
            end.get("attached", header.functions_attached if header else 0),
            packets=sum(self._verdicts.values()),
            verdicts=dict(self._verdicts),
            lost=lost,
            complete=self._end is not None and not lost.causes,
            unsampled=counters.unsampled,
            device_drops=end.get("device_drops", {}),
            remarks=counters.remarks(),
        )
        out, self._out = self._out, []
        return [*out, summary]
