"""Messages, errors and progress on stderr."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import TextIO

from pktrace.errors import CannotTrace, PktraceError, TraceBroke
from pktrace.output.safe import printable, printable_lines

_QUIET_SECONDS = 0.5


def discard_stdout() -> None:
    """Call after stdout has failed, or Python flushes it again at exit and prints that error too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a message, which may quote a remote host or a file, as status."""
    PROGRESS.clear()
    with contextlib.suppress(OSError):  # stderr is gone, so there is nowhere to report that
        print(f"pktrace: {printable_lines(text)}", file=stream or sys.stderr, flush=True)


def complain(error: Exception, *, debug: bool = False) -> int:
    """Prints the error, and returns the exit code for it."""
    if isinstance(error, PktraceError):
        say(str(error))
        if isinstance(error, CannotTrace):
            say(error.INSTEAD)
        return error.exit_code
    if debug or os.environ.get("PKTRACE_DEBUG"):
        import traceback

        say("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    if isinstance(error, OSError) and error.strerror:
        say(f"{error.strerror}{f': {error.filename}' if error.filename else ''}. The output is incomplete.")
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        discard_stdout()
    else:
        say(f"Internal error: {error!r}. This is a bug: run again with PKTRACE_DEBUG=1 and report it.")
    return TraceBroke.exit_code


class ProgressLine:
    """One line of status that overwrites itself, on a terminal only, and while nothing else comes there."""

    def __init__(self) -> None:
        self._shown = False
        self._busy_until = 0.0

    def show(self, text: str) -> None:
        if time.monotonic() >= self._busy_until and os.isatty(2) and os.environ.get("TERM") != "dumb":
            self._shown = True
            self._replace(printable(text)[:79])

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            self._replace("")

    def make_way(self, *, ends_line: bool) -> None:
        """For other text on the terminal. Half a line of it would be erased by the next progress."""
        self.clear()
        self._busy_until = time.monotonic() + _QUIET_SECONDS if ends_line else float("inf")

    def _replace(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal has hung up
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)


PROGRESS = ProgressLine()  # there is one terminal
