"""Output streams whose failures end a trace in good order, instead of raising from the middle of a line."""

from __future__ import annotations

import errno
import io
import os
import select
import sys
import time
from typing import Any, Callable, TextIO

from pktrace.errors import TraceBroke


class Outlet(io.RawIOBase):
    """A descriptor that discards what is written once it has failed, and calls `on_broken` once."""

    def __init__(self, descriptor: int, name: str, on_broken: Callable[[Outlet], None]) -> None:
        self.label = name
        self.broken = False
        self.error: TraceBroke | None = None  # stays None if the reader merely went away
        self._descriptor = descriptor
        self._on_broken = on_broken
        self._writing_since: float | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def close(self) -> None:
        if not self.closed:
            super().close()
            os.close(self._descriptor)

    def write(self, data: Any) -> int:
        self._writing_since = time.monotonic()
        try:
            while not self.broken:
                try:
                    return os.write(self._descriptor, data)
                except BlockingIOError:  # another process made the shared descriptor non-blocking
                    select.select([], [self._descriptor], [])
        except OSError as error:
            hung_up = error.errno == errno.EIO and not os.path.isfile(f"/proc/self/fd/{self._descriptor}")
            if not isinstance(error, ConnectionError) and not hung_up:
                self.error = TraceBroke(f"Cannot write {self.label}: {error.strerror}. It is incomplete.")
            self.broken = True
            self._on_broken(self)
        finally:
            self._writing_since = None
        return len(data)

    def abandon_if_stuck(self, seconds: float) -> bool:
        """For a signal handler: the write that it interrupted is tried again, and finds /dev/null."""
        if self._writing_since is None or time.monotonic() - self._writing_since < seconds:
            return False
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self._descriptor, inheritable=False)
        os.close(nowhere)
        self.broken = True
        return True


def text_stream(outlet: Outlet, encoding: str = "utf-8") -> TextIO:
    buffer = io.BufferedWriter(outlet, 1 << 16)
    return io.TextIOWrapper(buffer, encoding, errors="backslashreplace")


def discard_stdout() -> None:
    """After it has failed. Python would flush it again when it exits, and print that failure too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a message, which may quote a far host or a file, as status."""
    from pktrace.output.safe import printable

    try:
        print(
            "pktrace: " + "\n".join(map(printable, text.split("\n"))), file=stream or sys.stderr, flush=True
        )
    except OSError:
        return  # there is nowhere left to say it


class ProgressLine:
    """One line of status that overwrites itself, on a terminal only."""

    def __init__(self) -> None:
        self._enabled = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._shown = False

    def show(self, text: str) -> None:
        if self._enabled:
            from pktrace.output.safe import printable

            self._shown = True
            print(f"\r{printable(text)[:79]}\x1b[K", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
