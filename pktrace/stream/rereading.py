"""Lets a recording be read several times, also if it comes through a pipe."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Callable

from pktrace.errors import UsageError
from pktrace.stream.parts import JoinedReader


@contextlib.contextmanager
def rereadable(path: str) -> Iterator[Callable[[], JoinedReader]]:
    """What it gives opens the recording from its beginning. Close each reader before opening the next."""
    if path != "-" and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
        yield lambda: JoinedReader(path)
        return
    with contextlib.ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile())
            with open(os.dup(0) if path == "-" else path, "rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
        except OSError as error:
            raise UsageError(
                f"Cannot copy {path} to a temporary file, to read it twice: {error.strerror}. "
                "Give a file by its name, or set TMPDIR."
            ) from None

        def opened() -> JoinedReader:
            os.lseek(copy.fileno(), 0, os.SEEK_SET)
            return JoinedReader(path, copy.fileno())

        yield opened
