"""Which returns of --uprobe an output tells, and when."""

from __future__ import annotations

from pktrace.model import Invocation
from pktrace.output.base import Cache


class Returns:
    """A return is told only after a packet of its call, which may be held back, as for joining hosts."""

    def __init__(self) -> None:
        self._named: Cache[int, bool] = Cache()
        self._early: Cache[int, bool] = Cache()

    def on_packet(self, within: Invocation) -> bool:
        """For a packet that is told. Whether the return has been waiting for it."""
        self._named.keep(within.id, True)
        return self._early.pop(within.id, False)

    def on_return(self, invocation: Invocation) -> bool:
        """Whether it is told at once."""
        if invocation.id not in self._named:
            self._early.keep(invocation.id, True)
        return invocation.id in self._named
