"""A live trace that a thread reads into a log, while the program goes on with its own work."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace

from pktrace.api.log import Log, Snapshot
from pktrace.collect.request import Request
from pktrace.errors import PktraceError, TraceBroke
from pktrace.findings.engine import Engine
from pktrace.model import Event, Family, Header, Notice, Summary, Tick
from pktrace.session.live import Session
from pktrace.stream.recording import RecordingWriter
from pktrace.stream.records import Outcome

SYNC_SECONDS = 120.0


class Feed:
    """The collector is another process, so it keeps up when this one holds the GIL or changes namespace."""

    def __init__(
        self,
        request: Request,
        limit: int | None,
        *,
        recording: RecordingWriter | None = None,
    ) -> None:
        self._session = Session(replace(request, watch_places=True), recording=recording)
        # Findings are worked out at each use. This engine only asks their questions, in time.
        self._asker = Engine(ask=self._session.ask)
        self._recording = recording
        self._limit = limit
        self._stack = contextlib.ExitStack()
        self._thread = threading.Thread(target=self._read, name="pktrace", daemon=True)
        self._changed = threading.Condition()  # guards all that follows
        self._log: Log | None = Log(limit)
        self._headers: list[Header] = []
        self._notices: list[str] = []
        self._synced, self._has_asked = Tick(0), False
        self._arrivals = 0
        self._ended = False
        self.error: PktraceError | None = None

    def start(self) -> None:
        """Returns once tracing is on."""
        with contextlib.ExitStack() as stack:
            if self._recording:
                stack.callback(self._recording.close)
            stack.enter_context(self._session)
            self._thread.start()
            self._stack = stack.pop_all()
        with self._changed:  # the recording is created before the header arrives
            self._changed.wait_for(lambda: self._headers or self._ended)

    def stop(self) -> None:
        """Waits briefly for packets in flight, and frees everything."""
        with self._stack:
            self._session.stop(grace=True)
            self._thread.join()

    def snapshot(self) -> Snapshot:
        """All that has happened up to now."""
        with self._changed:
            self._sync()
            if self._has_asked:
                self._sync()
            kept = self._log.snapshot() if self._log else Snapshot([], [])
            return kept._replace(headers=list(self._headers), error=self.error)

    def restart(self) -> None:
        """Forgets all that has happened up to now, and the packets that are still alive."""
        with self._changed:
            self._sync()
            self._log = Log(self._limit, self._synced)

    def pause(self) -> None:
        """Keeps nothing until `restart`."""
        with self._changed:
            self._log = None

    def wait(self, seconds: float) -> bool:
        """Returns when a family arrives, or after that long. False if the trace has ended."""
        with self._changed:
            before = self._arrivals
            self._changed.wait_for(lambda: self._ended or self._arrivals > before, seconds)
            return not self._ended

    def take_notices(self) -> list[str]:
        with self._changed:
            notices, self._notices = self._notices, []
        return notices

    def _sync(self) -> None:
        if self._ended:
            return
        number = self._session.sync()
        if not self._changed.wait_for(lambda: self._ended or self._synced.sync >= number, SYNC_SECONDS):
            self.error = TraceBroke(
                f"The collector has not caught up in {SYNC_SECONDS:.0f} seconds. Use a narrower filter."
            )
            self._ended = True

    def _read(self) -> None:
        error = None
        try:
            for event in self._session.events():
                self._take(event)
        except PktraceError as failure:
            error = failure
        except Exception as failure:
            error = TraceBroke(f"Internal error: {failure!r}. This is a bug: please report it.")
            error.__cause__ = failure
        with self._changed:
            self.error = self.error or self._session.error or error
            self._ended = True
            self._changed.notify_all()

    def _take(self, event: Event) -> None:
        self._asker.handle(event)
        with self._changed:
            if self._log:
                self._log.handle(event)
            if isinstance(event, Family):
                self._arrivals += 1
            elif isinstance(event, Header):
                self._headers.append(event)
            elif isinstance(event, Notice):
                self._notices.append(event.text)
            elif isinstance(event, Tick) and event.sync:
                self._synced, self._has_asked = event, self._asker.has_asked
            self._changed.notify_all()
        if isinstance(event, Summary) and self._recording:
            self._recording.finish(Outcome(event.stop_reason))
