"""Bounds the time that slow lookups take, however many a flood calls for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

SHARE = 0.1  # of the time, in the long run
BURST_SECONDS = 10.0


class Budget:
    def __init__(self, share: float = SHARE, burst_seconds: float = BURST_SECONDS) -> None:
        self._share, self._burst_seconds = share, burst_seconds
        self._paid_at = 0.0  # when the lookups so far will have been paid for

    def allows(self) -> bool:
        return (self._paid_at - time.monotonic()) * self._share < self._burst_seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._paid_at = max(self._paid_at, started) + (time.monotonic() - started) / self._share
