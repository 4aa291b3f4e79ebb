"""One short, light trace of some kinds of drop. It runs in a thread, and its collector in a process."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Callable

from pktrace.collect.queries.budget import Budget
from pktrace.collect.request import Request
from pktrace.errors import PktraceError
from pktrace.filter.needs import needs_of
from pktrace.filter.syntax.pcap_syntax import parse_pcap
from pktrace.filter.tree import Group, Tree, all_of
from pktrace.flows.paths import lineage_of
from pktrace.model import Family, Header, Packet, Tick
from pktrace.session.live import Session
from pktrace.subsystems.core._pathless import is_harmless
from pktrace.watch.excerpts import Excerpts
from pktrace.watch.kinds import Kind, TraceResult, signature

MAX_KINDS = 48  # in one trace
MAX_DROPS = 1000
LINGER_SECONDS = 2.0  # after each kind has been seen, for a second rule that drops the same kind
OVERTIME_SECONDS = 2.0
_VAGUE = ("firewall", "unspecified", "other")


def request_for(kinds: Sequence[Kind], wanted: Request) -> Request:
    """Of the user's filter it keeps the tests of headers. Any other might hold only at the drop."""
    text = " or ".join(dict.fromkeys(f"({each})" for kind in kinds for each in kind.filters()))
    tree = wanted.filter or Tree(test=None, headers=[])
    tests = tree.test.args if isinstance(tree.test, Group) and tree.test.op == "and" else [tree.test]
    needs = [(test, needs_of(Tree(test, tree.headers))) for test in tests if test is not None]
    kept = [test for test, its in needs if not (its.metadata or its.exhaustive or its.link or its.vlan)]
    return Request(
        filter=Tree(all_of([parse_pcap(text), *kept]), tree.headers if kept else []),
        filter_text=text,
        backend=wanted.backend,
        light=True,
        conntrack=bool(kept),
        keep_ssh=True,
        drops_only=True,
        ring_mib=4,
        heartbeat=True,
        keeps_history=False,
    )


class ShortTrace:
    """`wake` is called from the thread when `is_over` has become true."""

    def __init__(
        self,
        kinds: Sequence[Kind],
        wanted: Request,
        budgets: Sequence[Budget],
        wake: Callable[[], None],
        excerpts: Excerpts | None,
    ) -> None:
        self.excerpts = excerpts
        self.catches = {kind: TraceResult() for kind in kinds}
        self.header: Header | None = None
        self.error: Exception | None = None
        self.is_over = False
        self.was_flooded = False  # it ended early, so a kind that it has not seen may well recur
        self.seconds = 0.0
        self._wanted, self._budgets, self._wake = wanted, budgets, wake
        self._session: Session | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, name="pktrace-look", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Returns when its probes are gone."""
        self._is_cancelled = True
        if self._session:
            self._session.stop("signal")
        self._thread.join()

    def _run(self) -> None:
        started = time.monotonic()
        try:
            with contextlib.ExitStack() as stack:
                for budget in self._budgets:
                    stack.enter_context(budget.spending())
                self._session = Session(
                    request_for(list(self.catches), self._wanted), recording=self.excerpts
                )
                if not self._is_cancelled:
                    self._trace(stack.enter_context(self._session))
        except (PktraceError, OSError) as error:
            self.error = error
        finally:
            self.seconds, self.is_over = time.monotonic() - started, True
            self._wake()

    def _trace(self, session: Session) -> None:
        began, drops = time.monotonic(), 0
        window = max(kind.window for kind in self.catches)
        for event in session.events():
            if isinstance(event, Family) and not event.waiting:
                for packet in event.packets:
                    if packet.verdict.kind == "dropped":
                        drops += 1
                        self._file(lineage_of(event.packets, packet))
            elif isinstance(event, Header):
                self.header, began = event, time.monotonic()
            elif isinstance(event, Tick):
                has_seen_all = all(catch.counts for catch in self.catches.values())
                if time.monotonic() - began >= (LINGER_SECONDS if has_seen_all else window):
                    session.stop("duration")
            # Leaving ends the collector at once. Asked to stop, it would first explain all that it holds.
            self.was_flooded = drops >= MAX_DROPS
            if self.was_flooded or time.monotonic() - began >= window + OVERTIME_SECONDS:
                break
        self.error = session.error

    def _file(self, lineage: Sequence[Packet]) -> None:
        packet, verdict = lineage[-1], lineage[-1].verdict
        # One that set out before the trace began, or has lost its evidence, is no better than a sample.
        if len(packet.offsets_ns) < 2 or (not packet.complete and verdict.cause in _VAGUE):
            return
        alike = {kind: likeness for kind in self.catches if (likeness := kind.likeness(packet))}
        is_loss = not is_harmless(verdict, packet.last_headers, is_asked_for=bool(self._wanted.filter))
        for kind, likeness in alike.items():
            if likeness == max(alike.values()):
                catch = self.catches[kind]
                catch.counts[signature(packet) if is_loss else None] += 1
                if is_loss:
                    catch.examples.setdefault(signature(packet), lineage)
