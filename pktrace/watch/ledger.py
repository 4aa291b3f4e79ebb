"""What `pktrace watch` has printed. It speaks again only when a finding changes, ends or comes back."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Protocol

from pktrace.findings.facts import Subject
from pktrace.findings.incident import Incident
from pktrace.model import Finding
from pktrace.stream.records import Record

MAX_ENTRIES = 2048
MAX_SUBJECTS = 8  # of one fault; more are only counted, unless the host has or uses them
MAX_QUIET_NS = 600_000_000_000  # after so long, a fault is new again


class Source(Protocol):
    """Something that the kernel goes on counting."""

    @property
    def count(self) -> int: ...

    @property
    def last_ns(self) -> int: ...


class Sighting(NamedTuple):
    incident: Incident
    source: Source | None = None
    records: Sequence[Record] = ()  # a recording of it, without the survey
    is_traced: bool = False  # its path was seen
    is_real: bool = False  # it befell a service that the host has or uses
    is_wide: bool = False  # it stands for many ports or addresses
    share: float = 1.0  # of what its source counts


class Change(Enum):
    CONFIRMED = "confirmed"
    SUPERSEDED = "superseded"
    SPREAD = "spread"
    ENDED = "ended"
    CAME_BACK = "came-back"


class Report(NamedTuple):
    finding: Finding
    dev: str | None = None
    traced: bool = False  # then `packets` is an estimate: the tracepoint does not see causes
    change: Change | None = None  # None for a new finding
    superseded_by: int | None = None
    recording: str | None = None

    @property
    def is_inferred(self) -> bool:
        return not self.traced and bool(self.finding.rule or self.finding.decisions)


class Entry:
    def __init__(self, report: Report, quiet_ns: int) -> None:
        self.report, self.quiet_ns = report, quiet_ns
        self.packets, self.last_ns = float(report.finding.packets), report.finding.last_time_ns
        self.subjects: dict[object, set[Subject]] = {}  # by the key of each incident that it stands for
        self.sources: dict[Source, tuple[int, float]] = {}  # what each has counted so far, and the share
        self.is_wide = self.has_spread = self.has_gone_on = self.is_over = False

    def follow(self, sighting: Sighting) -> None:
        self.is_wide |= sighting.is_wide
        if source := sighting.source:
            self.sources[source] = self.sources.get(source, (source.count,))[0], sighting.share
            self.last_ns = max(self.last_ns, source.last_ns)
        self.last_ns = max(self.last_ns, sighting.incident.root.last_ns)

    def catch_up(self) -> bool:
        """Whether it has happened again."""
        before_ns = self.last_ns
        for source, (count, share) in self.sources.items():
            if source.count > count:
                self.packets += (source.count - count) * share
                self.sources[source] = source.count, share
                self.last_ns = max(self.last_ns, source.last_ns)
        return self.last_ns > before_ns

    def recur(self) -> Iterator[Report]:
        self.has_gone_on = not self.is_over
        if self.is_over:  # one that keeps coming back is told ever more seldom
            self.is_over, self.quiet_ns = False, min(2 * self.quiet_ns, MAX_QUIET_NS)
            yield self.update(Change.CAME_BACK)

    def update(self, change: Change) -> Report:
        finding = replace(self.report.finding, packets=round(self.packets), last_time_ns=self.last_ns)
        return self.report._replace(finding=finding, change=change)


class Ledger:
    """A finding is over once it has not been seen for `quiet_ns`."""

    def __init__(self, quiet_ns: int) -> None:
        self._quiet_ns = min(quiet_ns, MAX_QUIET_NS)
        self._entries: list[Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, sighting: Sighting) -> Entry | None:
        """The entry that has told of it, or that takes it in."""
        key, subjects = sighting.incident.key, sighting.incident.root.subjects.keys()
        alike = [each for each in self._entries if key in each.subjects]
        if exact := next((each for each in alike if subjects <= each.subjects[key]), None):
            return exact
        if not alike or sighting.is_real:
            return None
        wide = next((each for each in reversed(alike) if each.is_wide), None)
        is_many = sum(len(each.subjects[key]) for each in alike) >= MAX_SUBJECTS
        return wide or (alike[-1] if is_many else None)

    def join(self, entry: Entry, sighting: Sighting) -> Iterator[Report]:
        """For one that `find` has given."""
        root, was_wide, before_ns = sighting.incident.root, entry.is_wide, entry.last_ns
        if sighting.source not in entry.sources:
            entry.packets += root.packets
        entry.catch_up()
        entry.follow(sighting)
        if entry.last_ns > before_ns:
            yield from entry.recur()
        is_other = not root.subjects.keys() <= entry.subjects[sighting.incident.key]
        if is_other and not was_wide and not entry.has_spread:
            entry.has_spread = True
            yield entry.update(Change.SPREAD)

    def add(self, report: Report, sightings: Sequence[Sighting]) -> None:
        entry = Entry(report, self._quiet_ns)
        for sighting in sightings:
            entry.subjects.setdefault(sighting.incident.key, set()).update(sighting.incident.root.subjects)
            entry.follow(sighting)
        if len(self._entries) >= MAX_ENTRIES:
            self._entries.remove(min(self._entries, key=lambda each: each.last_ns))
        self._entries.append(entry)

    def of(self, source: Source) -> list[Entry]:
        return [each for each in self._entries if source in each.sources]

    def release(self, source: Source, *, keeping: Collection[object] = ()) -> list[Entry]:
        """What it counts from now on has another cause than these entries', or it is gone."""
        released = [each for each in self.of(source) if each.subjects.keys().isdisjoint(keeping)]
        for entry in released:
            del entry.sources[source]
        return released

    def discard(self, entry: Entry) -> None:
        self._entries.remove(entry)

    def quiet_ns(self, source: Source) -> int:
        """A pause so long makes the next drop news."""
        return min((each.quiet_ns for each in self.of(source)), default=self._quiet_ns)

    def review(self, now_ns: int) -> Iterator[Report]:
        """Only a finding that went on after it was printed has an end worth telling."""
        for entry in self._entries:
            if entry.catch_up():
                yield from entry.recur()
            elif not entry.is_over and now_ns - entry.last_ns >= entry.quiet_ns:
                entry.is_over = True
                if entry.has_gone_on:
                    yield entry.update(Change.ENDED)
        self._entries = [
            each for each in self._entries if each.sources or now_ns - each.last_ns < MAX_QUIET_NS
        ]
