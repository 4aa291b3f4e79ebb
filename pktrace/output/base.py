"""What all outputs share."""

from __future__ import annotations

from typing import Callable, Protocol, TypeVar

from pktrace.model import Event

FunctionFilter = Callable[[str], bool]

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Output(Protocol):
    """Takes a trace's events in order. It flushes on a Tick, and finishes its work on the Summary."""

    def handle(self, event: Event) -> None: ...


class Cache(dict[_Key, _Value]):
    """A dict that starts afresh when it is full, so that a hit costs no bookkeeping."""

    def __init__(self, limit: int = 4096) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self._limit and key not in self:
            self.clear()
        self[key] = value
        return value
