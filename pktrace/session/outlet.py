"""Output streams whose failures end a trace in good order, instead of raising from the middle of a line."""

from __future__ import annotations

import errno
import io
import os
import select
import stat
import time
from typing import IO, Any, BinaryIO, Callable

from pktrace.errors import TraceBroke
from pktrace.session.status import PROGRESS
from pktrace.stream.files import create_file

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
        self._is_terminal = self.isatty()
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
        if self._is_terminal:
            PROGRESS.make_way(ends_line=data[-1:] == b"\n")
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

    @property
    def is_file(self) -> bool:
        return self.descriptor is None or stat.S_ISREG(os.fstat(self.descriptor).st_mode)

    def revise(self, change: Callable[[BinaryIO], None]) -> None:
        """Gives `change` the finished file to read and write, at its end. A pipe stays as it is."""
        if self.broken or not self.is_file:
            return
        try:
            with open(f"/proc/self/fd/{self.create()}", "r+b") as file:
                file.seek(os.lseek(self.create(), 0, os.SEEK_CUR))
                change(file)
        except (PermissionError, FileNotFoundError):
            pass  # another user opened it for us, or there is no /proc. It is whole as it is.
        except OSError as error:
            self.error = TraceBroke(f"Cannot finish {self.label}: {error.strerror}. It may be damaged.")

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
