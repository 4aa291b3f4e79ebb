"""Ties packets to the calls of --uprobe. A call may return before its packets have ended, or long after."""

from __future__ import annotations

import socket

from pktrace import abi
from pktrace.model import Invocation, Process
from pktrace.packets.logs import checked_time
from pktrace.packets.tables import Recent
from pktrace.stream.records import Uprobed
from pktrace.words import span

_REMEMBERED = 1 << 14
# A symbol does not say what its result means, and for sockets and TLS -1 is often no failure.
_GIVE_AN_ERROR = ("getaddrinfo", "getnameinfo")
_GIVE_NULL = ("gethostbyname", "gethostbyname2", "gethostbyaddr")
_ERRORS = {number: name for name, number in vars(socket).items() if name.startswith("EAI_")}


class Invocations:
    def __init__(self) -> None:
        self._known: Recent[int, Invocation] = Recent(_REMEMBERED)
        self._early: Recent[int, abi.InvocationEvent] = Recent(_REMEMBERED)
        self.clock_offset = 0
        self.due: list[Invocation] = []  # that have returned, and follow the packets that were built last

    def named(self, number: int, host: str, function: Uprobed, process: Process | None) -> Invocation:
        if number not in self._known:
            self._known.keep(number, Invocation(number, host, function.file, function.function, process))
            if early := self._early.pop(number, None):
                self.returned(number, early)
        return self._known[number]

    def returned(self, number: int, event: abi.InvocationEvent) -> None:
        if not (invocation := self._known.get(number)):
            self._early.keep(number, event)
            return
        invocation.time_ns = checked_time(event.time - event.duration + self.clock_offset)
        invocation.duration_ns = event.duration
        bits = 32 if event.value < 1 << 32 or invocation.function in _GIVE_AN_ERROR else 64
        half = 1 << bits - 1
        invocation.returned = value = (event.value + half) % (2 * half) - half
        if invocation.function in _GIVE_AN_ERROR and value:
            invocation.error = _ERRORS.get(value, str(value))
        elif invocation.function in _GIVE_NULL and not value:
            invocation.error = "NULL"
        self.due.append(invocation)


def outcome(invocation: Invocation) -> str:
    """`took 5.0 s and failed (EAI_AGAIN)`; empty unless it has returned."""
    if invocation.duration_ns is None or (value := invocation.returned) is None:
        return ""
    result = f"returned {value if abs(value) < 1 << 31 else hex(value % (1 << 64))}"
    result = f"failed ({invocation.error})" if invocation.error else result
    return f"took {span(invocation.duration_ns)} and {result}"
