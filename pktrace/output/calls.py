"""Counts failed calls by what they have in common, in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass

from pktrace.model import Call


@dataclass
class Repeated:
    first: Call
    count: int = 0


class CallCounter:
    """Keeps `limit` sorts of call. A routine one gives its place up to one that is not."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._sorts: dict[object, Repeated] = {}

    def add(self, call: Call) -> None:
        self.total += 1
        key = (call.host, call.call, call.errno, call.process and call.process.comm, call.verdict)
        if key not in self._sorts and len(self._sorts) >= self._limit:
            routine = (other for other, kept in self._sorts.items() if kept.first.verdict.routine)
            if call.verdict.routine or not self._sorts.pop(next(routine, None), None):
                return
        self._sorts.setdefault(key, Repeated(call)).count += 1

    def most_common(self) -> list[Repeated]:
        """The routine ones come last."""
        return sorted(self._sorts.values(), key=lambda each: (each.first.verdict.routine, -each.count))
