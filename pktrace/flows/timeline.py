"""Puts a connection's segments, which are reported when they end, into the order in which they were sent."""

from __future__ import annotations

from operator import itemgetter

from pktrace.flows.account import Account
from pktrace.flows.summary import PacketSummary

_BATCH = 32
_MAX_WAITING = 1024
_LATEST_NS = 150_000_000  # the kernel holds a counted packet back for a tick
_TIME = itemgetter(0)


class Timeline:
    """Nothing is worked out for a short connection until somebody asks."""

    __slots__ = ("_account", "_batch_at", "_host", "_latest_ns", "_waiting", "_whole")

    def __init__(self) -> None:
        self._account: Account | None = None  # of those that no longer wait
        self._whole: Account | None = None
        self._waiting: list[tuple[int, int, PacketSummary]] = []
        self._host: str | None = None
        self._latest_ns = [0, 0]
        self._batch_at = _BATCH

    def add(self, direction: int, segment: PacketSummary) -> None:
        host = self._host = self._host or segment.end_host
        if not host == segment.host == segment.end_host:  # the hosts' clocks need not agree
            if host not in (segment.host, segment.end_host):
                return
            segment = segment.as_seen_on(host)
        self._waiting.append((segment.time_ns, direction, segment))
        self._latest_ns[direction], self._whole = segment.time_ns, None
        if len(self._waiting) >= self._batch_at:
            self._enter_the_old()

    def _enter_the_old(self) -> None:
        """Each direction comes nearly in order, so little is still missing from before the slower one."""
        waiting, account = self._waiting, self._account or Account()
        waiting.sort(key=_TIME)
        until_ns, entered = min(self._latest_ns) - _LATEST_NS, 0
        for time_ns, direction, segment in waiting:
            if time_ns > until_ns and len(waiting) - entered <= _MAX_WAITING:
                break
            account.add(direction, segment)
            entered += 1
        del waiting[:entered]
        self._account, self._batch_at = account, len(waiting) + max(_BATCH, len(waiting) // 4)

    def account(self, until_ns: int) -> Account:
        """Of all so far. `until_ns` is the time of the connection's latest packet."""
        if not self._whole:
            self._whole = whole = self._account.copy() if self._account else Account()
            self._waiting.sort(key=_TIME)
            for _, direction, segment in self._waiting:
                whole.add(direction, segment)
            whole.close(until_ns)
        return self._whole
