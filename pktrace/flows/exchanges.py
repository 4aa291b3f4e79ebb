"""How long one end of a connection took over each of the other's turns."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.flows.summary import PacketSummary

LONG_NS = 500_000_000  # a wait or a pause that is kept
_KEPT = 8
_RECENT = 32
_SPELL_GAP_NS = 50_000_000


class Exchange(NamedTuple):
    request: PacketSummary  # its last segment
    reply: PacketSummary  # its first
    taken_ns: int  # when the request was read, or acknowledged from afar; 0 if that was not seen
    number: int  # of the request, from 1
    is_a_reaction: bool  # the request was small and came at once, as a pong or a window update does

    @property
    def waited_ns(self) -> int:
        return self.reply.time_ns - self.request.time_ns


class Spell(NamedTuple):
    """Requests, each of which was sent as soon as the one before had its reply."""

    since_ns: int
    until_ns: int
    requests: int


class Exchanges:
    """No container is changed in place, so a shallow copy stays as it was."""

    count = long_count = 0
    longest: tuple[Exchange, ...] = ()  # of the long ones, with the latest few
    spells: tuple[Spell, ...] = ()  # the latest long ones
    spell = Spell(0, 0, 0)  # the latest
    _recent: tuple[int, ...] = ()

    @property
    def usual_ns(self) -> int:
        """The lower median. The module `statistics` is slow to import."""
        return sorted(self._recent)[(len(self._recent) - 1) // 2] if self._recent else 0

    def add(self, request: PacketSummary, reply: PacketSummary, taken_ns: int, is_a_reaction: bool) -> None:
        waited_ns = reply.time_ns - request.time_ns
        self.count, self._recent = self.count + 1, (*self._recent[-_RECENT:], waited_ns)
        if waited_ns >= LONG_NS:
            kept = (*self.longest, Exchange(request, reply, taken_ns, self.count, is_a_reaction))
            spare = min(kept[: _KEPT // 2], key=lambda each: each.waited_ns) if len(kept) > _KEPT else None
            self.long_count += not is_a_reaction
            self.longest = tuple(each for each in kept if each is not spare)
        since_ns, until_ns, requests = self.spell
        if request.time_ns - until_ns > _SPELL_GAP_NS:
            if until_ns - since_ns >= LONG_NS and requests > 1:
                self.spells = (*self.spells[-_KEPT:], self.spell)
            since_ns, requests = request.time_ns, 0
        self.spell = Spell(since_ns, reply.arrived_ns, requests + 1)
