"""Bounds the time that slow lookups take, however many a flood calls for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Iterator

SHARE = 0.1  # of the time, in the long run
BURST_SECONDS = 10.0
_KINDS_KEPT = 256


def has_room(own: float, total: float, limit: float) -> bool:
    """A kind may hold less than is still free of twice the limit, so a flood leaves room for others."""
    return own < 2 * limit - total


class Budget:
    """Of several kinds of lookup, one alone gets the whole burst, and leaves as much to the others."""

    def __init__(self, share: float = SHARE, burst_seconds: float = BURST_SECONDS) -> None:
        self._share, self._burst_seconds = share, burst_seconds
        self._paid_at = 0.0  # when the lookups so far will have been paid for
        self._parts: dict[Hashable, float] = {}  # each kind's fraction of that debt

    def allows(self, kind: Hashable = None) -> bool:
        debt = self._debt(time.monotonic())
        return has_room(debt * self._parts.get(kind, 0.0), debt, self._burst_seconds)

    def renew(self) -> None:
        self._paid_at = 0.0

    @contextlib.contextmanager
    def spending(self, kind: Hashable = None) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            debt, spent = self._debt(started), time.monotonic() - started
            self._paid_at = started + (debt + spent) / self._share
            if spent:
                self._charge(kind, spent / (debt + spent))

    def _debt(self, now: float) -> float:
        return max(self._paid_at - now, 0.0) * self._share

    def _charge(self, kind: Hashable, part: float) -> None:
        earlier = list(self._parts.items())
        if len(earlier) >= _KINDS_KEPT:
            earlier = sorted(earlier, key=lambda each: each[1])[_KINDS_KEPT // 2 :]
        parts = {other: its_part * (1 - part) for other, its_part in earlier}
        parts[kind] = parts.get(kind, 0.0) + part
        self._parts = parts  # in one step, since another thread reads it
