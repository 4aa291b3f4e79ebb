"""Puts packets in the order in which they were sent, which is not that in which their stories end.

A SYN-ACK, for one, is freed only after the ACK that answers it has arrived.
"""

from __future__ import annotations

from typing import Union

from pktrace.model import Call, Family, Tick

MAX_HELD = 256  # more than this between two ticks is a flood, which nobody reads as it passes

Told = Union[Family, Call]


def _sent_ns(event: Told) -> int:
    return event.time_ns if isinstance(event, Call) else event.packets[0].time_ns


class SendOrder:
    """Holds events until the next tick, and the youngest for one more: about 0.2 s in all.

    Only the stream decides, so a recording is printed as its trace was. While `holds` is false, the caller
    prints events as they come.
    """

    def __init__(self) -> None:
        self.holds = False
        self._overflowed = False  # since the last tick
        self._hosts = 0
        self._held: list[Told] = []
        self._tick_ns: int | None = None

    def add_host(self) -> list[Told]:
        """The clocks of several hosts do not agree well enough to sort by."""
        self._hosts += 1
        self.holds = self._hosts == 1
        return self.release()

    def add(self, event: Told) -> list[Told]:
        self._held.append(event)
        if len(self._held) < MAX_HELD:
            return []
        self.holds, self._overflowed = False, True
        return self.release()

    def tick(self, tick: Tick, *, is_flood: bool) -> list[Told]:
        """The collector ticks again if a packet was sent since its last tick, so only those may stay."""
        before_ns, self._tick_ns = self._tick_ns, tick.time_ns
        self.holds = self._hosts == 1 and not is_flood and not self._overflowed
        self._overflowed = False
        events = self.release()
        if self.holds and before_ns is not None and not tick.sync:
            self._held = [each for each in events if _sent_ns(each) > before_ns]
        return events[: len(events) - len(self._held)]

    def release(self) -> list[Told]:
        events, self._held = sorted(self._held, key=_sent_ns), []
        return events
