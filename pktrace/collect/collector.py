"""The collector: attaches, then turns what the kernel reports into the record stream."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Callable

from pktrace import abi, typed
from pktrace.collect.load.memory import BATCH_BYTES, fence
from pktrace.collect.queries.budget import SHARE
from pktrace.collect.queries.names import Lookups
from pktrace.collect.queries.thread import QueryThread
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.config.changes.history import History
from pktrace.filter.tree import Tree
from pktrace.kernel import host, namespaces
from pktrace.stream.records import RING_HEADER, Kind, Message, Names, Order, Record, Start, Status

GRACE_SECONDS = 0.3  # for packets in flight after a command has ended
TICK_SECONDS = 0.1  # between visits to the ring while there is traffic
SWEEP_SECONDS = 0.5  # a packet that is alive at two sweeps in a row is reported as waiting
HEARTBEAT_SECONDS = 1.0
QUIET_SECONDS = 45.0  # the heartbeat goes on for so long after traffic, since only time settles some findings
LOOK_SECONDS = 0.25  # between searches for a container that is not there yet
AFTER_UPCALL_NS = 4_000_000_000  # ticks go on for so long, because only time shows that it has not returned
SLOW_END_SECONDS = 0.5  # an end that takes longer shows its progress
SETTLE_SECONDS = 0.02  # at the end, for packets that are being handled right now
LAST_ORDERS_SECONDS = 10.0  # for an analysis that is behind
_MAX_ORDERS = 256

_FOR_THE_QUERIES = (abi.EVENT_PACKET, abi.EVENT_RULE, abi.EVENT_NEW_RULE, abi.EVENT_NAMESPACE)


class Collector:
    def __init__(self, request: Request, progress: Callable[[str], None] | None = None) -> None:
        self._request, self._progress = request, progress or (lambda _text: None)
        self._stack = contextlib.ExitStack()
        self._deadline: float | None = None
        self._answers_due = float("inf")
        self._sync_numbers = itertools.count(1)
        self._sync_wanted = self._sync_done = 0
        self._bell: int | None = None
        self._alive_before: set[int] = set()
        self._announced: set[int] = set()
        self._rescan_due = False
        self._clock_shift = host.monotonic_shift()
        self._misses, self._quiet_at = 0, 0.0
        self._had_packets = False
        self._gone: set[int] = set()
        self._orders: deque[Order] = deque(maxlen=_MAX_ORDERS)
        self._is_released = threading.Event()
        self._history = History()

    def __enter__(self) -> Collector:
        with contextlib.ExitStack() as stack:
            self._rung, self._bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            stack.callback(self._close_bell)
            self._tracer = Tracer(self._request, stack)
            if self._request.keeps_history:
                stack.enter_context(self._history)  # it gets ready while the kernel attaches
            self._lookups = Lookups(self._tracer.sender_of)
            self._tracer.start(self._progress, lambda: self._deadline is not None)
            self._history.wait()
            self._counted_at = self._told_at = self._kernel_time()
            self._busy_before = host.share_of_cpus_ns()
            self._skipped, self._serial = self._tracer.misses(), 0
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _kernel_time(self) -> int:
        return time.monotonic_ns() - self._clock_shift

    def _close_bell(self) -> None:
        bell, self._bell = self._bell, None
        os.close(self._rung)
        if bell is not None:
            os.close(bell)

    def _ring_bell(self) -> None:
        if (bell := self._bell) is not None:
            with contextlib.suppress(OSError):
                os.write(bell, b"\0")

    def stop(self, grace: float = 0.0) -> None:
        """Ends records() after `grace` seconds. Safe from a signal handler or another thread."""
        deadline = time.monotonic() + grace
        self._deadline = min(deadline, self._deadline or deadline)
        if self._request.fault:  # at once, for records() may be held up by an output
            with contextlib.suppress(AttributeError, ValueError):  # its memory is not there yet, or no more
                self._tracer.shared.set_item("fault", 0, bytes(abi.FAULT.size))
        self._ring_bell()

    def hurry(self, seconds: float) -> None:
        """After so long, no drop waits for the host's answers any more. As safe as `stop`."""
        self._answers_due = time.monotonic() + seconds

    def restart_fault_clock(self) -> None:
        """For when the trace's last host is ready, since its duration counts from then."""
        with contextlib.suppress(ValueError):  # its memory is there no more
            self._tracer.start_fault_clock()

    def sync(self) -> int:
        """Asks for all that has happened so far, followed by a TICK with this number or a later one."""
        self._sync_wanted = number = next(self._sync_numbers)
        self._ring_bell()
        return number

    def ask(self, order: Order) -> None:
        """Has a question put to the host. Safe from another thread."""
        self._orders.append(order)
        self._ring_bell()

    def release(self) -> None:
        """The analysis has seen the last tick, and has no more orders. Safe from another thread."""
        self._is_released.set()

    def records(self) -> Iterator[Record]:
        start = self._description()
        self._queries = QueryThread(
            start, self._tracer.templates.rule_position, self._ring_bell, self._history
        )
        self._stack.callback(self._queries.close)
        yield Record.of(Kind.START, start)
        yield from self._news()
        tracer, swept_at, serial = self._tracer, time.monotonic(), 0
        look_at = 0.0
        # Edge-triggered: the ring counts as readable from its first record, long before it is worth a visit.
        with select.epoll() as poller:
            poller.register(tracer.ring.descriptor, select.EPOLLIN | select.EPOLLET)
            poller.register(self._rung, select.EPOLLIN)
            while self._deadline is None or time.monotonic() < self._deadline:
                # Logs that come back from the detour need one more tick, as those from the ring do.
                sync, busy = self._sync_wanted, not tracer.ring.is_empty() or bool(self._queries.oldest_time)
                yield from self._drain()
                syncing = sync != self._sync_done
                if syncing:
                    tracer.list_places(thorough=False)
                    yield from self._news()
                if syncing or time.monotonic() - swept_at >= SWEEP_SECONDS:
                    yield from self._sweep(everything=syncing)
                    swept_at = time.monotonic()
                if tracer.awaits_container and time.monotonic() >= look_at:
                    started = time.monotonic()
                    tracer.refresh_namespaces()
                    yield from self._news()
                    look_at = started + max(LOOK_SECONDS, (time.monotonic() - started) / SHARE)
                if self._rescan_due:
                    self._rescan_due = host.modules_are_loading()
                    tracer.rescan()
                    yield from self._news()
                if tracer.watched and (news := list(tracer.watched.news())):
                    tracer.notices += news
                    yield from self._news()
                yield self._tick(Kind.TICK, sync=sync if syncing else 0)
                self._sync_done = sync
                earlier, serial = serial, tracer.shared.counter("serial")
                self._wait(poller, idle=not busy and serial == earlier and not self._rescan_due)
        yield from self._finish()

    def _wait(self, poller: select.epoll, idle: bool) -> None:
        shared, ring = self._tracer.shared, self._tracer.ring
        timeout = 0.0 if ring.waiting() > BATCH_BYTES else TICK_SECONDS
        self._quiet_at = self._quiet_at if idle else time.monotonic() + QUIET_SECONDS
        idle = idle and self._kernel_time() - shared.counter("last_upcall") > AFTER_UPCALL_NS
        if idle and self._announced.issuperset(shared.live()):
            shared.set("asleep", True)
            fence()
            # A packet may have come just before the programs could know.
            if ring.is_empty() and self._announced.issuperset(shared.live()):
                beats = self._request.heartbeat or time.monotonic() < self._quiet_at
                timeout = HEARTBEAT_SECONDS if beats else -1.0
                timeout = LOOK_SECONDS if self._tracer.awaits_container else timeout
        if self._deadline is not None:
            left = max(0.0, self._deadline - time.monotonic())
            timeout = left if timeout < 0 else min(timeout, left)
        poller.poll(timeout)
        shared.set("asleep", False)
        with contextlib.suppress(BlockingIOError):
            os.read(self._rung, 4096)

    def _description(self) -> Start:
        request, tracer, system = self._request, self._tracer, os.uname()
        directory, own = namespaces.Directory(), namespaces.host_inode()
        text, tree = request.filter_text, request.filter
        if tracer.watched and not request.marks_owned:
            # Its replies and errors are shown, which is what a tree without a test says.
            text, tree = ", ".join(filter(None, (text, tracer.watched.description))), tree or Tree(None, [])
        return Start(
            host=request.host_name or system.nodename,
            kernel=system.release,
            filter=text,
            backend=tracer.backend.name,
            functions=tracer.function_counts(),
            time=self._told_at,
            clock_offset=time.time_ns() - self._kernel_time(),
            returns=request.returns,
            drops_only=request.drops_only,
            light=tracer.is_light,
            counts=bool(tracer.templates.settings["COUNTS"]),
            caps_hops=not tracer.templates.settings["EVERY_HOP"],
            left_out=tracer.rule_tests_left_out(),
            details=request.details,
            fields=tracer.fields,
            names=tracer.take_names(),
            has_evidence=True,
            follows_errors=True,
            filter_tree=typed.plain(tree, tagged=True),
            host_netns=(directory.name(own) or str(own)) if own else None,
            is_host_name_taken=directory.is_host_name_taken(),
            takes_surveys=True,
        )

    def _news(self) -> Iterator[Record]:
        tracer = self._tracer
        if any(names := tracer.take_names()):
            yield self._names_record(names)
        tracer.notices += self._history.take_notices()
        while tracer.notices:
            yield Record.of(Kind.NOTICE, Message(tracer.notices.pop(0)))

    def _drain(self, patient: bool = False) -> Iterator[Record]:
        """With `patient`, it waits for the logs that wait for answers."""
        tracer, now = self._tracer, self._kernel_time()
        while not tracer.templates.send_counts() and patient:
            pass  # another CPU is counting a packet
        end = tracer.ring.end()
        yield from self._report_misses()
        for data, places in tracer.ring.batches(end):
            events = [data[at : at + size] for at, size in places]
            kinds = {event[0] for event in events}
            self._rescan_due |= abi.EVENT_RESCAN in kinds
            if abi.EVENT_NAMESPACE in kinds:
                self._history.look_around()
                tracer.refresh_namespaces()
                yield from self._news()
            if tables := self._lookups.resolve(events):
                yield self._names_record(Names(**tables))
            yield Record(Kind.EVENTS, self._without_held_logs(data, places) if places else data)
            self._show_catching_up(f"{tracer.ring.waiting() / (1 << 20):.1f} MiB left to read")
        self._pass_orders_on()
        yield from self._queries.records(patient, self._goes_on_waiting)
        self._told_at = min(now, self._queries.oldest_time or now)

    def _goes_on_waiting(self, drops: int) -> bool:
        self._show_catching_up(f"asking the host about faults, {drops:,} left")
        return time.monotonic() < self._answers_due

    def _show_catching_up(self, text: str) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline + SLOW_END_SECONDS:
            self._progress(f"Catching up: {text}")

    def _names_record(self, names: Names) -> Record:
        self._queries.tell(names)
        return Record.of(Kind.NAMES, names)

    def _without_held_logs(self, data: bytes, places: list[tuple[int, int]]) -> bytes:
        pieces, kept_from = [], 0
        for at, size in places:
            event = data[at : at + size]
            if event[0] == abi.EVENT_PACKET and not abi.PACKET_EVENT.read(event).flags & abi.PACKET_PART:
                if self._queries.hold(event, self._told_at):
                    pieces.append(data[kept_from : at - RING_HEADER.size])
                    kept_from = at + size + 7 & ~7
            elif event[0] in _FOR_THE_QUERIES:
                self._queries.tell(event)
        return b"".join((*pieces, data[kept_from:]))

    def _report_misses(self) -> Iterator[Record]:
        """Before the packets that they may concern. The kernel does not say which those are."""
        since, self._counted_at = self._counted_at, self._kernel_time()
        (before, blind_before), self._skipped = self._skipped, self._tracer.misses()
        serial, self._serial = self._serial, self._tracer.shared.counter("serial")
        had_packets, self._had_packets = self._had_packets, self._tracer.shared.any_live()
        # While no packet was followed, a skipped hop was somebody else's.
        matters = had_packets or serial != self._serial or self._skipped[1] > blind_before
        if self._skipped[0] > before and matters:
            self._misses += self._skipped[0] - before
            yield self._tick(Kind.TICK, gap=[since, self._kernel_time()])

    def _sweep(self, everything: bool) -> Iterator[Record]:
        shared = self._tracer.shared
        alive = shared.live()
        waiting = set(alive) if everything else (self._alive_before & alive.keys()) - self._announced
        self._alive_before = set(alive)
        gone, self._gone = self._gone, self._announced - self._alive_before
        self._announced = (self._announced & self._alive_before) | waiting
        ordered = [] if self._request.drops_only and not everything else sorted(waiting)
        for first in range(0, len(ordered), 64):
            logs = b"".join(shared.copy_log(number, alive[number]) for number in ordered[first : first + 64])
            yield Record(Kind.WAITING, logs)
        if waiting or everything:
            yield from self._drain(
                patient=everything
            )  # their earlier parts, their names, and those that have ended meanwhile
        if gone and self._queries.oldest_time:  # their ends may be on the detour
            self._gone |= gone
        elif gone and shared.counter("ring_full"):  # so the record of an end may have been lost
            yield self._tick(Kind.TICK, gone=sorted(gone))

    def _tick(self, kind: Kind, **more: Any) -> Record:
        shared = self._tracer.shared
        counters: dict[str, Any] = {
            name: shared.counter(name)
            for name in ("ring_full", "table_full", "events", "unsampled", "skipped")
        }
        if self._request.fault:
            counters["fault"] = (shared.counter("injected"), shared.counter("at_sockets"))
        busy = host.share_of_cpus_ns() - self._busy_before
        return Record.of(kind, Status(time=self._told_at, busy=busy, misses=self._misses, **counters, **more))

    def _finish(self) -> Iterator[Record]:
        tracer = self._tracer
        tracer.shared.set("admitting", False)
        if not self._announced.issuperset(tracer.shared.live()):
            time.sleep(SETTLE_SECONDS)
        tracer.shared.forget_all()
        yield from self._drain()
        yield from self._sweep(everything=True)
        tracer.notices += tracer.closing_notices()
        tracer.list_places()
        yield from self._news()
        counts, device_drops = tracer.function_counts(), self._lookups.device_drops()
        end = self._tick(
            Kind.END, functions=counts, device_drops=device_drops, alive=sorted(self._alive_before)
        )
        yield from self._take_last_orders()
        yield end

    def _take_last_orders(self) -> Iterator[Record]:
        """A command may end with its fault, before the analysis has had time to ask about that."""
        yield self._tick(Kind.TICK, is_last=True)
        given_up_at = time.monotonic() + LAST_ORDERS_SECONDS
        while not self._is_released.wait(TICK_SECONDS):
            if time.monotonic() > min(given_up_at, self._answers_due):
                break
        self._queries.renew_budget()
        self._pass_orders_on()
        yield from self._queries.records(True, self._goes_on_waiting)

    def _pass_orders_on(self) -> None:
        while self._orders:
            self._queries.ask(self._orders.popleft(), self._told_at)
