"""What the subsystems' rules may know apart from the packet: the host's answers, and earlier packets."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pktrace import typed
from pktrace.packets.tables import Recent, Tables
from pktrace.subsystems.framework.case import Place
from pktrace.subsystems.framework.declarations import Question

T = TypeVar("T")


def answer_key(place: Place, question: Question[Any], arguments: Sequence[object]) -> str:
    return json.dumps([place.netns_cookie, question.name, *arguments], separators=(",", ":"))


class Recorded:
    """The answers are those in the stream. `version` changes with anything that a verdict may have used."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._memory: Recent[object, object] = Recent(4096)
        self._loaded: Recent[object, Any] = Recent(256)
        self._changes = 0

    @property
    def version(self) -> int:
        return self._changes + self._tables.answers_added

    def answer(self, place: Place, question: Question[T], arguments: Sequence[object]) -> T | None:
        key = self._tables.answers_added, place.netns_cookie, question.name, *arguments
        if key not in self._loaded:
            content = self._tables.answers.get(answer_key(place, question, arguments))
            self._loaded.keep(key, None if content is None else typed.load(question.kind, content))
        answer: T | None = self._loaded[key]
        return answer

    def keep(self, key: object, value: object) -> None:
        if self._memory.pop(key, None) != value:
            self._changes += 1
        self._memory.keep(key, value)

    def recall(self, key: object) -> Any:
        return self._memory.get(key)

    def way_in(self, netns: str | None) -> Sequence[str] | None:
        return self._tables.ways_in.get(netns or "")
