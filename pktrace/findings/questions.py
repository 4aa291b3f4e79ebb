"""The detectors' questions to a host. They go to its collector, and the answers come back in the stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, TypeVar

from pktrace import typed
from pktrace.model import Header
from pktrace.packets.tables import Recent
from pktrace.stream.records import Order
from pktrace.subsystems.framework.declarations import Question

T = TypeVar("T")
Ask = Callable[[int, Order], None]  # takes the host's number

PER_TICK = 4


class Questions:
    """Without `ask`, as in a replay, there are only the answers that were recorded."""

    def __init__(self, ask: Ask | None) -> None:
        self._ask, self._allowance = ask, PER_TICK
        self.is_live = ask is not None
        self._asked: Recent[tuple[str, str], bool] = Recent(4096)

    def tick(self) -> None:
        self._allowance = PER_TICK

    def answer(
        self, header: Header, netns: str | None, question: Question[T], arguments: Sequence[str | int]
    ) -> T | None:
        if netns is None:
            return None
        order = Order(netns, question.name, list(arguments))
        if (content := header.answers.get(order.key)) is not None:
            try:
                return typed.load(question.kind, content)
            except typed.Malformed:
                return None
        if self._ask and self._allowance and (header.host, order.key) not in self._asked:
            self._allowance -= 1
            self._asked.keep((header.host, order.key), True)
            self._ask(header.number, order)
        return None
