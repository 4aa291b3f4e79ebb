"""Puts packets in the order in which they were sent, which is not that in which their stories end.

A SYN-ACK, for one, is freed only after the ACK that answers it has arrived.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Union

from pktrace.model import Call, Family, Invocation, Tick

MAX_HELD = 256  # more than this between two ticks is a flood, which nobody reads as it passes

Told = Union[Family, Call, Invocation]


def time_of(event: Told) -> int:
    if isinstance(event, Invocation):
        return (event.time_ns or 0) + (event.duration_ns or 0)
    return (event if isinstance(event, Call) else event.packets[0]).time_ns


class SendOrder:
    """Holds events until the next tick, and the youngest for one more: about 0.2 s in all.

    Only the stream decides, so a recording is printed as its trace was. While `holds` is false, the caller
    prints events as they come.
    """

    def __init__(self) -> None:
        self.holds = False
        self._overflowed = False  # since the last tick
        self._hosts = 0
        self._held: list[tuple[int, Told]] = []
        self._tick_ns: int | None = None

    def add_host(self) -> list[Told]:
        """The clocks of several hosts do not agree well enough to sort by."""
        self._hosts += 1
        self.holds = self._hosts == 1
        return self.release()

    def add(self, sent_ns: int, event: Told) -> list[Told] | None:
        held = self._held
        held.append((sent_ns, event))
        if len(held) < MAX_HELD:
            return None
        self.holds, self._overflowed = False, True
        return self.release()

    def tick(self, tick: Tick, *, is_flood: bool) -> list[Told]:
        """The collector ticks again if a packet was sent since its last tick, so only those may stay."""
        before_ns, self._tick_ns = self._tick_ns, tick.time_ns
        self.holds = self._hosts == 1 and not is_flood and not self._overflowed
        self._overflowed = False
        return self.release(before_ns if self.holds and not tick.sync else None)

    def release(self, until_ns: int | None = None) -> list[Told]:
        """Those that were sent by then, or all."""
        held = sorted(self._held, key=itemgetter(0))
        due = [event for sent_ns, event in held if until_ns is None or sent_ns <= until_ns]
        self._held = held[len(due) :]
        return due
