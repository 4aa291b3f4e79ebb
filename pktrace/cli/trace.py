"""`pktrace [OPTIONS] [FILTER] [-- COMMAND]`: a live trace."""

from __future__ import annotations

import contextlib
import os
import signal
from argparse import Namespace
from collections.abc import Iterator

from pktrace.cli import requests
from pktrace.cli.command import Command
from pktrace.cli.parser import stdout_is_taken
from pktrace.cli.signals import Interrupted, Signals
from pktrace.cli.views import Views, collect_garbage_seldom, may_show_progress, worst
from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, TraceBroke, UsageError
from pktrace.model import INJECTED, Event, Family, Header, Summary
from pktrace.packets.relevance import has_drop, is_prerequisite
from pktrace.session.live import Session
from pktrace.session.status import PROGRESS, complain, say
from pktrace.stream.files import create_file
from pktrace.stream.recording import RecordingWriter, Rotation
from pktrace.stream.records import Outcome, Settings
from pktrace.version import VERSION

_DEFAULT_PARTS = 10
_CATCH_UP_SECONDS = 3.0
_NOT_STARTED = "Stopped before tracing began."


def main(options: Namespace) -> int:
    if options.version:
        print(f"pktrace {VERSION}")
        return 0
    if options.explain_filter:
        from pktrace.filter.explain import explain

        print(explain(requests.filter_tree(options, requests.filter_text(options, options.words))))
        return 0
    request = requests.build_request(options)
    options.brief |= request.counts and not options.quiet  # as under `--expect no-findings` alone
    return Trace(options, request).run()


class Trace:
    """The constructor checks all that can be checked before attaching. Files are created afterwards."""

    def __init__(self, options: Namespace, request: Request, probe: tuple[str, int] | None = None) -> None:
        self._options = options
        hosts = requests.hosts(options)
        self._command = None
        if options.command:
            keep_clean = stdout_is_taken(options) or (options.json and not options.output_file)
            self._command = Command(options.command, stdout_to_stderr=keep_clean)
        if options.ready_file:
            prepare_ready_file(options.ready_file)
        self._views = Views(options, self._stop, ask=lambda host, order: self._session.ask(host, order))
        self._only_counts = self._views.only_counts and not probe
        nodes = requests.nodes(options, request)
        self._recording = _open_recording(options, len(nodes or hosts) or 1, probe)
        self._session = Session(
            request,
            hosts,
            nodes=nodes,
            in_process=True,
            progress=self._show_progress,
            recording=self._recording,
        )
        self._signals = Signals(self._command, self._stop, self._views.abandon_stuck)
        self._began = False

    def run(self) -> int:
        with self._signals, contextlib.closing(self._views):
            try:
                code = self._conclude(self._trace())
            except Interrupted:
                PROGRESS.clear()
                say(_NOT_STARTED)
                self._views.fail(_NOT_STARTED)
                # The command has not run and no expectation was checked, so this is no success.
                unfinished = self._command or self._options.expect
                return 128 + (self._signals.received or 0) if unfinished else 0
            except Exception as error:
                self._signals.arm()
                PROGRESS.clear()
                code = self._fail(error)
        return self._command_failure() or code

    def _stop(self, reason: str) -> None:
        self._session.stop(reason, grace=reason in ("command", "drop", "finding"))
        if reason == "signal":  # also if the trace was ending already
            self._session.hurry(self._options.catch_up or _CATCH_UP_SECONDS)

    def _show_progress(self, text: str) -> None:
        # While tracing is on, it would get between the packets.
        if not self._began or (self._session.is_stopping and may_show_progress(self._options)):
            PROGRESS.show(text)

    def _trace(self) -> Summary:
        session, handle = self._session, self._views.handle
        awaited = session.hosts
        watch_drops = self._options.stop_on == "drop"
        with session:
            PROGRESS.clear()
            for event in self._events():
                if type(event) is Family:
                    if watch_drops and self._is_awaited_drop(event):
                        self._stop("drop")
                    handle(event)
                elif isinstance(event, Summary):
                    PROGRESS.clear()
                    return event
                else:
                    handle(event)
                    if isinstance(event, Header) and (awaited := awaited - 1) == 0:
                        self._begin()
        raise AssertionError("a session's events end with a summary")

    def _is_awaited_drop(self, family: Family) -> bool:
        """A lost solicitation or handshake is not: the packet that waits for it has no verdict yet."""
        is_injected = any(packet.verdict.cause == INJECTED for packet in family.packets)
        is_loss = has_drop(family, all_drops=self._options.all_drops) and not is_injected
        return is_loss and not is_prerequisite(family)

    def _events(self) -> Iterator[Event]:
        return self._session.events(runs=self._only_counts)

    def _begin(self) -> None:
        self._views.create_files()
        self._began = True
        self._signals.arm(self._options.duration)
        if self._options.ready_file:
            os.close(create_file(self._options.ready_file))
        if self._command:
            self._command.start()
            self._signals.check_command()
        collect_garbage_seldom()

    def _conclude(self, summary: Summary) -> int:
        error = self._session.error
        if error and not self._began:
            raise error
        self._wait_for_command()
        summary.command_exit = self._command.exit_code if self._command else None
        if self._recording:
            try:
                self._recording.finish(Outcome(summary.stop_reason, summary.command_exit))
            except TraceBroke as failure:
                error = error or failure
        codes = [self._views.finish(summary, error=str(error) if error else None, review=self._review)]
        if summary.stop_reason == "finding" and not summary.conclusion.findings:
            say(
                "The finding that stopped the trace did not hold once the last packets had come. Trace again."
            )
        if error:
            codes.append(complain(error))
        return worst(codes)

    def _review(self, summary: Summary) -> None:
        """May add to its conclusion, before that is shown."""

    def _fail(self, error: Exception) -> int:
        code = complain(error, debug=self._options.debug)
        go_on = self._options.best_effort and not self._began and isinstance(error, CannotTrace)
        self._views.fail(str(error), skipped=go_on)
        if self._command and go_on:
            unchecked = ", and checking no expectation" if self._options.expect else ""
            say(f"Running the command without a trace{unchecked}.")
            self._command.start()
            self._command.wait()
            return 0
        self._wait_for_command()
        return code

    def _wait_for_command(self) -> None:
        """The end of the trace never kills the command, because the caller wants its exit code."""
        if self._command:
            self._command.poll()
            if self._command.running and not self._signals.received and not self._options.on_failure:
                if self._options.stop_on == "finding":  # the last screen may be a long way off
                    self._views.say_findings()
                self._views.flush()
                say("Tracing has stopped. Waiting for the command to end.")
            self._command.wait()

    def _command_failure(self) -> int:
        command = self._command
        if not command or command.killed_by == self._signals.received == signal.SIGINT:
            return 0
        return command.exit_code or 0


def prepare_ready_file(path: str) -> None:
    """Removes the file of an earlier run, which would signal readiness too soon."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK | os.X_OK):
        raise UsageError(
            f"--ready-file: cannot create {path}. Name a file in a folder that you can write to."
        )


def _open_recording(options: Namespace, hosts: int, probe: tuple[str, int] | None) -> RecordingWriter | None:
    if not options.write:
        return None
    rotation = None
    if options.rotate_size or options.rotate_total:
        part = options.rotate_size or options.rotate_total // _DEFAULT_PARTS
        rotation = Rotation(part, options.rotate_total or part * _DEFAULT_PARTS)
    settings = Settings(hosts, options.count, skips_routine=requests.skips_routine(options), probe=probe)
    return RecordingWriter(options.write, settings, rotation)
