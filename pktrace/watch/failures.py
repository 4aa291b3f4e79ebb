"""The sockets that fail during a watch: waits for each one's outcome, and has it told and counted."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pktrace import abi
from pktrace.collect.queries.budget import Budget
from pktrace.findings.declarations import Sentence
from pktrace.findings.detectors.failures import WAITS, connection_of, judge_socket, service_of
from pktrace.findings.evidence import SECOND
from pktrace.findings.facts import Duration
from pktrace.findings.incident import Incident
from pktrace.kernel.processes import socket_owners
from pktrace.model import Process, SocketFailure, spoken
from pktrace.packets.tables import Recent
from pktrace.stream.records import Names
from pktrace.watch.census import FOLD_SECONDS, Census
from pktrace.watch.fallbacks import is_spare
from pktrace.watch.hooks import FailureHooks
from pktrace.watch.ledger import Ledger, Sighting
from pktrace.watch.listeners import Listeners, Overflow
from pktrace.watch.losses import Losses
from pktrace.watch.samples import Samples
from pktrace.watch.teller import Teller, Told
from pktrace.watch.totals import Totals

HOLD_SECONDS = 1.5  # by then a scan has shown
WAIT_SECONDS = 4.5  # from a wait's start: a neighbour is given up after 3, and a SYN has been sent again
POLL_SECONDS = 5.0
LEAST_REST_SECONDS, SHARE = 0.5, 0.05  # between readings of the tallies, which a flood makes dear
MAX_PENDING = 2048
_CROWDED = abi.MAX_FAILURE_KINDS * 3 // 4
_COUNTED = Sentence("Only the kernel's counters show this, so it began at some time in the next {span}.")
_HELD_BY = Sentence("The listener is that of {comm}[{pid}].")


@dataclass(eq=False)
class _Run:
    """The failures of one kind, while they give one finding. The ledger follows it."""

    key: object
    count: int = 0
    last_ns: int = 0


@dataclass(eq=False)
class _Kind:
    key: abi.FailureKind
    netns: str = ""
    count: int = 0  # by the kernel
    counted: int = 0  # of those, by the totals
    last_ns: int = 0
    pending: int = 0  # cases
    cause: str | None = None  # of its latest case; empty if that was harmless or is counted elsewhere
    run: _Run | None = None


@dataclass
class _Case:
    """One socket, until its outcome is known."""

    due_at: float
    failures: list[SocketFailure] = field(default_factory=list)
    kinds: list[_Kind] = field(default_factory=list)
    losses: set[abi.Loss] = field(default_factory=set)
    has_overflowed: bool = False  # its SYN met a full listener of this host

    @property
    def began_ns(self) -> int:
        return self.failures[0].time_ns - self.failures[0].socket.waited

    @property
    def is_connecting(self) -> bool:
        first = self.failures[0].socket
        return first.what == abi.FAILURE_TIMEOUT and bool(first.shape & abi.SHAPE_CONNECTING)


class Failures:
    """When the descriptor is readable, and at `due_at`: call `fetch`, read the drops, `take` and `round`.

    The drops' ring has the names of the namespaces.
    """

    def __init__(
        self,
        hooks: FailureHooks,
        samples: Samples,
        drops: Census,
        teller: Teller,
        ledger: Ledger,
        totals: Totals,
        *,
        has_filter: bool,
    ) -> None:
        self._hooks, self._samples, self._drops, self._teller = hooks, samples, drops, teller
        self._ledger, self._totals, self._has_filter = ledger, totals, has_filter
        self.descriptor = hooks.ring.descriptor
        self._listeners, self._losses = Listeners(), Losses(hooks, drops, samples)
        self._kinds: dict[bytes, _Kind] = {}
        self._fetched: list[tuple[abi.FailureEvent, bytes]] = []
        self._cases: dict[object, _Case] = {}
        self._decided: Recent[object, tuple[int, str]] = Recent(8192)  # waits: the number, and the cause
        self._examined: Recent[object, float] = Recent(1024)
        self._owners_budget, self._listeners_budget = Budget(0.01, 5.0), Budget(0.01, 5.0)
        self._read_at = self._rested_at = 0.0
        self._overflow = 0

    @property
    def due_at(self) -> float:
        """The listeners' regular reading can wait for the round that reads the devices."""
        polls_at = self._read_at + POLL_SECONDS if self._kinds else math.inf
        decides_at = min((each.due_at for each in self._cases.values()), default=math.inf)
        return min(polls_at, max(decides_at, self._rested_at))

    def fetch(self) -> None:
        self._fetched += self._hooks.samples()

    def take(self, now: float) -> list[_Case]:
        """Returns the new cases that may be faults."""
        fetched, self._fetched = self._fetched, []
        fresh = [case for event, key in fetched if (case := self._take(event, key, now))]
        return [case for case in fresh if not self._excuse(case)]

    def round(self, fresh: list[_Case], now: float, *, is_last: bool) -> Iterator[Told]:
        self._find_owners(fresh)
        due = [key for key, case in self._cases.items() if is_last or now >= case.due_at]
        decides = is_last or (due and now >= self._rested_at) or now >= self._read_at + POLL_SECONDS
        # Again at the end: a reading for another socket may have come just before its first failure.
        open_cases = (*fresh, *(self._cases[key] for key in due if decides))
        waits = any(case.is_connecting and not case.has_overflowed for case in open_cases)
        suspects_a_listener = waits and self._listeners_budget.allows()
        if is_last or suspects_a_listener or now >= self._listeners.due_at:
            with self._listeners_budget.spending():
                overflows = self._listeners.read()
            for overflow in overflows:
                yield from self._tell_of(overflow, now)
        if decides:
            started = time.thread_time()
            self._read_tallies(now)
            scans = {kind.key for kind in self._kinds.values() if kind.count and _is_a_scan(kind.key)}
            sightings = [each for key in due if (each := self._decide(key, scans, now))]
            yield from self._teller.tell(sightings) if sightings else ()
            self._count_and_forget(now, is_last)
            self._rested_at = now + max(LEAST_REST_SECONDS, (time.thread_time() - started) / SHARE)
        for case in fresh if not is_last else ():
            self._examine(case, now)

    def _take(self, event: abi.FailureEvent, key: bytes, now: float) -> _Case | None:
        """Returns its case if that is new."""
        failure = self._samples.failure(event)
        connection, kind = connection_of(failure), None
        case = self._cases.get(connection)
        if event.what != abi.FAILURE_RECOVERED:
            kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind(abi.FAILURE_KIND.read(key)))
            kind.netns = spoken(failure.netns) or ""
        if is_new := case is None:
            decided = self._decided.get(connection)
            if not kind or (decided and decided[0] == _number_of(event)):
                if kind and decided and kind.cause is None:  # the end of a wait that has been told
                    kind.cause = ""
                return None
            if _is_a_scan(kind.key) or not judge_socket([failure], self._samples.header.way_in):
                kind.cause = ""
                self._hooks.only_count(key)
                return None
            if len(self._cases) >= MAX_PENDING:
                return None
            hold = WAIT_SECONDS - event.waited / SECOND if event.what in WAITS else 0
            case = self._cases[connection] = _Case(now + max(hold, HOLD_SECONDS))
        assert case
        case.failures.append(failure)
        if kind and kind not in case.kinds:
            case.kinds.append(kind)
            kind.pending += 1
        case.losses.update(self._losses.of(case.failures[0]))
        return case if is_new else None

    def _find_owners(self, cases: list[_Case]) -> None:
        """At once, because a process seldom outlives its failure for long."""
        firsts = [(case, case.failures[0]) for case in cases if not any(each.run for each in case.kinds)]
        inodes = {first.socket.inode for _, first in firsts if not first.process} - {0}
        owners = self._owners(inodes)
        for case, first in firsts:
            if not first.process and (owner := owners.get(first.socket.inode)):
                case.failures[0] = replace(first, process=owner)

    def _owners(self, inodes: set[int]) -> dict[int, Process]:
        if not inodes or not self._owners_budget.allows():
            return {}
        with self._owners_budget.spending():
            return {inode: Process(*owner) for inode, owner in socket_owners(inodes).items()}

    def _examine(self, case: _Case, now: float) -> None:
        """While the configuration still stands."""
        incident = judge_socket(case.failures, self._samples.header.way_in)
        if not incident or self._losses.cause(case.failures[0], case.losses) or case.has_overflowed:
            return
        is_recent = now - self._examined.get(incident.key, -math.inf) < HOLD_SECONDS
        if not is_recent and not self._ledger.find(self._sighting(case, incident)):
            self._examined.keep(incident.key, now)
            self._teller.examine(incident, is_noise=bool(case.kinds[0].key.breadth))

    def _excuse(self, case: _Case) -> bool:
        """Whether its process had no need of this connect."""
        first = case.failures[0]
        if is_excused := is_spare(first, self._hooks, is_in_use=self._is_real(case.kinds[0].key)):
            self._losses.excuse(first, case.losses)
        return is_excused

    def _is_real(self, key: abi.FailureKind) -> bool:
        return self._drops.services.has(key.protocol, key.address, key.port)

    def _sighting(self, case: _Case, incident: Incident) -> Sighting:
        key = case.kinds[0].key
        return Sighting(incident, is_real=self._is_real(key), is_wide=bool(key.breadth))

    def _decide(self, connection: object, scans: set[abi.FailureKind], now: float) -> Sighting | None:
        case = self._cases.pop(connection)
        first, kind = case.failures[0], case.kinds[0]
        case.losses.update(self._losses.of(first))
        failures = [replace(each, process=each.process or first.process) for each in case.failures]
        incident = None if self._excuse(case) else judge_socket(failures, self._samples.header.way_in)
        sighting = self._sighting(case, incident) if incident else None
        is_scanned = kind.key._replace(breadth=abi.BREADTH_ADDRESS, port=0) in scans
        if sighting:
            self._losses.blame(failures, case.losses)
        cause = self._losses.cause(first, case.losses)
        if not sighting or case.has_overflowed or (is_scanned and not sighting.is_real):
            sighting, cause = None, ""
        elif cause:
            sighting = None
        else:
            cause = sighting.incident.root.kind.cause
        if first.socket.what in WAITS and not any(e.socket.what == abi.FAILURE_RECOVERED for e in failures):
            self._decided.keep(connection, (_number_of(first.socket), cause))
        for each in case.kinds:
            each.pending -= 1
            each.cause = cause if each is kind else each.cause or ""
        key = sighting.incident.key if sighting else None
        if kind.run and kind.run.key != key:
            self._ledger.release(kind.run)
            kind.run = None
        if sighting:
            kind.run = kind.run or _Run(key)
            sighting.incident.root.packets = 0 if sighting.incident.root.calls else kind.count - kind.counted
            sighting = sighting._replace(source=kind.run)
            if self._teller.keeps and not self._ledger.find(sighting):
                events = [abi.FAILURE_EVENT.pack(_with_its_process(each)) for each in failures]
                cookies = first.socket.netns_cookie, first.socket.answerer_cookie
                records = self._samples.recording(events, cookies[0], case.began_ns, cookies[1])
                sighting = sighting._replace(records=records)
        self._settle(kind, now)
        return sighting

    def _tell_of(self, overflow: Overflow, now: float) -> Iterator[Told]:
        header, netns = self._samples.header, overflow.netns
        met = [
            case
            for case in self._cases.values()
            if case.is_connecting and overflow.is_at(service_of(case.failures[0]))
        ]
        if self._has_filter and not met:  # a filter cannot be applied to counters
            return
        for case in met:
            case.has_overflowed = True
        self._totals.failures.add((overflow.cause.name, spoken(netns) or "", ""), overflow.packets, now)
        if overflow.way_in is not None:
            self._samples.learn(Names(ways_in={netns: overflow.way_in}))
        since_ns = min((case.began_ns for case in met), default=overflow.since_ns)
        found = overflow.observe(header, since_ns)
        sighting = Sighting(Incident(found), is_real=True)
        if not self._ledger.find(sighting):
            if owner := self._owners({overflow.inode} - {0}).get(overflow.inode):
                found.remarks += (_HELD_BY(comm=owner.comm, pid=owner.pid),)
            if not met:
                found.remarks += (_COUNTED(span=Duration(overflow.until_ns - since_ns)),)
        yield from self._teller.tell([sighting])

    def _read_tallies(self, now: float) -> None:
        self._read_at = now
        for key, tally in self._hooks.tallies().items():
            kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind(abi.FAILURE_KIND.read(key)))
            kind.count, kind.last_ns = tally.failures, tally.time + self._samples.clock_offset
        overflow = self._hooks.overflow()
        self._totals.unclassified_failures += overflow - self._overflow
        self._overflow = overflow

    def _settle(self, kind: _Kind, now: float) -> None:
        new, kind.counted = kind.count - kind.counted, kind.count
        if kind.run:
            kind.run.count, kind.run.last_ns = kind.run.count + new, kind.last_ns
        if kind.cause is None:
            self._totals.unclassified_failures += new
        elif not kind.cause:
            self._totals.harmless_failures += new
        elif new:
            self._totals.failures.add((kind.cause, kind.netns, ""), new, now)

    def _count_and_forget(self, now: float, is_last: bool) -> None:
        """A kind's failures wait for its latest case, because a counter cannot be corrected."""
        excess, now_ns = len(self._kinds) - _CROWDED, time.time_ns()
        judged = {_place_of(each.key): each for each in self._kinds.values() if each.cause is not None}
        for key, kind in sorted(self._kinds.items(), key=lambda item: item[1].last_ns):
            if kind.pending:
                continue
            if kind.cause is None and (alike := judged.get(_place_of(kind.key))):  # a flood left it no sample
                kind.cause, kind.netns = alike.cause, alike.netns
            is_over = excess > 0 or now_ns - kind.last_ns >= FOLD_SECONDS * SECOND
            if kind.cause is not None or is_over or is_last:
                self._settle(kind, now)
            if is_over:
                self._hooks.forget(key)
                if kind.run:
                    self._ledger.release(kind.run)
                del self._kinds[key]
                excess -= 1


def _place_of(key: abi.FailureKind) -> object:
    return key.netns_cookie, key.what, key.shape, key.icmp_type, key.icmp_code


def _is_a_scan(key: abi.FailureKind) -> bool:
    """From this host, of many ports of one address."""
    is_a_first_try = key.shape & abi.SHAPE_CONNECTING or key.protocol == socket.IPPROTO_UDP
    return key.breadth == abi.BREADTH_ADDRESS and bool(is_a_first_try) and key.what != abi.FAILURE_NO_PORT


def _number_of(event: abi.FailureEvent) -> int:
    """Where its connection stands, in both directions."""
    return event.oldest << 32 | event.expected


def _with_its_process(failure: SocketFailure) -> abi.FailureEvent:
    process = failure.process
    return failure.socket._replace(pid=process.pid, comm=process.comm.encode()) if process else failure.socket
