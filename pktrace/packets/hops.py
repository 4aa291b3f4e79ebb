"""A packet's hops one by one, with their return values and details. Built only if an output asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from pktrace.model import Flow, Hop
from pktrace.packets import returns
from pktrace.packets.details import Details
from pktrace.packets.logs import Extras, Log
from pktrace.packets.story import Story


class Hops(Sequence[Hop]):
    __slots__ = ("_built", "_details", "_flows", "_log", "_story")

    def __init__(self, log: Log, story: Story, flows: dict[int, Flow] | None, details: Details) -> None:
        self._log, self._story, self._flows, self._details = log, story, flows, details
        self._built: list[Hop] | None = None

    def __len__(self) -> int:
        return len(self._story.functions)

    @overload
    def __getitem__(self, index: int) -> Hop: ...

    @overload
    def __getitem__(self, index: slice) -> list[Hop]: ...

    def __getitem__(self, index: int | slice) -> Hop | list[Hop]:
        return self._all()[index]

    def __iter__(self) -> Any:
        return iter(self._all())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._all() == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} hops>"

    def _all(self) -> list[Hop]:
        if self._built is None:
            self._built = self._build()
        return self._built

    def _build(self) -> list[Hop]:
        story, offsets, lengths = self._story, self._log.offsets, self._log.lengths()
        ends = [place.start for place in story.places[1:]] + [len(self)]
        hops = [
            Hop(offsets[at], story.functions[at], netns, inode, dev, cpu, high << 16 | lengths[at], mark)
            for (start, netns, inode, _, dev, mark, cpu, high), end in zip(story.places, ends)
            for at in range(start, end)
        ]
        for at, flow in (self._flows or {}).items():
            if at < len(hops):
                hops[at].flow = flow
        for at, program in story.programs.items():
            hops[at].program = program
        if self._log.extras:
            self._add_extras(hops, self._log.extras)
        return hops

    def _add_extras(self, hops: list[Hop], extras: Extras) -> None:
        open_until: list[int] = []
        for number, (hop, traced) in enumerate(zip(hops, self._story.traced), self._log.first_hop):
            for kind, data in extras.details.get(number, {}).items():
                hop.detail.update(self._details.decode(kind, data))
            while open_until and open_until[-1] < hop.offset_ns:
                open_until.pop()
            hop.depth = len(open_until)
            if returned := extras.returns.get(number):
                hop.returned, hop.return_name = returns.decode(
                    traced.name, traced.returns, returned.value, self._details.tables.enums
                )
                hop.duration_ns = max(returned.time - self._log.time - hop.offset_ns, 0)
                open_until.append(hop.offset_ns + hop.duration_ns)
