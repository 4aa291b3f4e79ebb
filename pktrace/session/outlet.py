"""Output streams whose failures end a trace in good order, instead of raising from the middle of a line."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import select
import sys
import time
from typing import IO, Any, Callable, TextIO

from pktrace.errors import PktraceError, TraceBroke
from pktrace.output.safe import printable, printable_lines
from pktrace.stream.recording import create_file

_COPY_BYTES = 1 << 20


class Outlet(io.RawIOBase):
    """An output that discards what is written once it has failed, and calls `on_broken` once.

    Without a descriptor, `name` is a path, and the file is created by `create` or by the first write.
    With `spares_old`, only `create` replaces an old file. Until then, the data waits in a nameless one.
    """

    def __init__(
        self,
        descriptor: int | None,
        name: str,
        on_broken: Callable[[Outlet], None],
        *,
        private: bool = False,
        spares_old: bool = False,
    ) -> None:
        self.label = name
        self.descriptor = descriptor
        self.broken = False
        self.error: TraceBroke | None = None  # stays None for a closed pipe
        self._private = private
        self._spool = (
            _spool_beside(name) if spares_old and descriptor is None and os.path.isfile(name) else None
        )
        self._on_broken = on_broken
        self._writing_since: float | None = None

    def writable(self) -> bool:
        return True

    def create(self) -> int:
        if self.descriptor is None:
            self.descriptor = create_file(self.label, private=self._private)
        if spool := self._spool:
            self._spool = None
            with spool:
                spool.seek(0)
                while data := spool.read(_COPY_BYTES):
                    while data:
                        data = data[self.write(data) :]
        return self.descriptor

    def fileno(self) -> int:
        return super().fileno() if self.descriptor is None else self.descriptor

    def isatty(self) -> bool:
        return self.descriptor is not None and os.isatty(self.descriptor)

    def close(self) -> None:
        if not self.closed and self.descriptor is not None:
            os.close(self.descriptor)
        if self._spool:
            self._spool.close()
        super().close()

    def write(self, data: Any) -> int:
        self._writing_since = time.monotonic()
        try:
            while not self.broken:
                try:
                    return os.write(self._spool.fileno() if self._spool else self.create(), data)
                except BlockingIOError:  # another process made the shared descriptor non-blocking
                    select.select([], [self], [])
        except OSError as error:
            hung_up = error.errno == errno.EIO and not os.path.isfile(f"/proc/self/fd/{self.descriptor}")
            if not isinstance(error, ConnectionError) and not hung_up:
                self.error = TraceBroke(f"Cannot write {self.label}: {error.strerror}. It is incomplete.")
            self.broken = True
            self._on_broken(self)
        finally:
            self._writing_since = None
        return len(data)

    def abandon_if_stuck(self, seconds: float) -> bool:
        """Call from a signal handler: Python retries the interrupted write, which then goes to /dev/null."""
        if self._writing_since is None or time.monotonic() - self._writing_since < seconds:
            return False
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self.fileno(), inheritable=False)
        os.close(nowhere)
        self.broken = True
        return True


def _spool_beside(path: str) -> IO[bytes]:
    """On the same disk if possible, because /tmp may be small."""
    import tempfile

    folder = os.path.dirname(os.path.realpath(path))
    is_usable = os.access(folder, os.W_OK | os.X_OK)
    return tempfile.TemporaryFile(buffering=0, dir=folder if is_usable else None)


def discard_stdout() -> None:
    """Call after stdout has failed, or Python flushes it again at exit and prints that error too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a message, which may quote a remote host or a file, as status."""
    with contextlib.suppress(OSError):  # stderr is gone, so there is nowhere to report that
        print(f"pktrace: {printable_lines(text)}", file=stream or sys.stderr, flush=True)


def complain(error: Exception, *, debug: bool = False) -> int:
    """Prints the error, and returns the exit code for it."""
    if isinstance(error, PktraceError):
        say(str(error))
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
    """One line of status that overwrites itself, on a terminal only."""

    def __init__(self) -> None:
        self._enabled = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._shown = False

    def show(self, text: str) -> None:
        if self._enabled:
            self._shown = True
            print(f"\r{printable(text)[:79]}\x1b[K", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
