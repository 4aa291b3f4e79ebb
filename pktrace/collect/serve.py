"""Runs a collector for another process: under sudo, or at the remote end of ssh.

Stdin has lines of JSON: the request, then orders. Stdout has frames. The end of stdin ends the process,
and with it everything that is attached, so a dropped link leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from pktrace.collect.request import Request
from pktrace.stream.framing import Envelope, encode, error_record
from pktrace.stream.records import Order, Record
from pktrace.typed import load

if TYPE_CHECKING:
    from pktrace.collect.collector import Collector


def main() -> NoReturn:
    # Ctrl-C reaches the whole foreground job, and it is the other end that decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = _Server()
    try:
        server.run()
    except Exception as error:
        server.send(error_record(error))
    os._exit(0)


class _Server:
    def __init__(self) -> None:
        # A stray print, from a library or a child, must not get between the frames.
        self._out = os.dup(1)
        os.dup2(2, 1)
        self._in = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._patience: float | None = None
        self._collector: Collector | None = None
        self._grace_seconds = 0.0

    def run(self) -> None:
        orders = self._orders()
        first = next(orders)
        # A link can die without a word, so the other end keeps talking, and silence means that it is gone.
        self._patience = first["patience"]
        request = self._prepare(load(Request, first["request"]), orders)
        threading.Thread(target=self._obey, args=(orders,), daemon=True).start()

        from pktrace.collect.collector import GRACE_SECONDS, Collector

        self._grace_seconds = GRACE_SECONDS
        with Collector(request, self._report_progress) as collector:
            self._collector = collector
            signal.signal(signal.SIGTERM, lambda _number, _frame: collector.stop())
            for record in collector.records():
                self.send(record)

    def _prepare(self, request: Request, orders: Iterator[dict[str, Any]]) -> Request:
        def step(padding: bytes) -> None:
            self.send(Record(Envelope.PADDING, padding))
            next(order for order in orders if order["do"] == "step")

        if request.lifeline:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(request.lifeline)
            os.open(request.lifeline, os.O_WRONLY)  # until this process ends, however it does
        if request.fellow_streams:
            from pktrace.collect.carriers import find_carriers

            found = find_carriers(step, request.fellow_streams)
            request.carriers = found or []
            if found is None and not request.lifeline and not request.fault:
                request.fellow_streams = 0  # there is nothing to leave out, nor to warn of
        return request

    def send(self, record: Record) -> None:
        """Blocks on a slow link. The ring fills meanwhile, and the kernel counts what is lost."""
        rest = memoryview(encode(record))
        try:
            while rest:
                select.select([], [self._out], [])  # a transport may have made it non-blocking
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(self._out, rest) :]
        except OSError:
            os._exit(0)

    def _report_progress(self, text: str) -> None:
        self.send(Record(Envelope.PROGRESS, json.dumps({"text": text}).encode()))

    def _orders(self) -> Iterator[dict[str, Any]]:
        pending = b""
        while select.select([self._in], [], [], self._patience)[0] and (data := os.read(self._in, 1 << 16)):
            *lines, pending = (pending + data).split(b"\n")
            yield from map(json.loads, lines)
        os._exit(0)

    def _obey(self, orders: Iterator[dict[str, Any]]) -> None:
        try:
            for order in orders:
                if self._collector and order["do"] == "stop":
                    self._collector.stop(self._grace_seconds if order["grace"] else 0.0)
                elif self._collector and order["do"] == "hurry":
                    self._collector.hurry(order["seconds"])
                elif self._collector and order["do"] == "ask":
                    self._collector.ask(load(Order, order["order"]))
                elif self._collector and order["do"] == "release":
                    self._collector.release()
                elif self._collector and order["do"] == "sync":
                    self._collector.sync()
                elif self._collector and order["do"] == "restart-fault-clock":
                    self._collector.restart_fault_clock()
        finally:
            os._exit(0)  # nobody could stop the trace any more
