"""Gathers logs into families. A family has ended when every child that its members counted has ended."""

from __future__ import annotations

from pktrace.analysis.logs import Log
from pktrace.analysis.tables import Recent
from pktrace.analysis.verdicts import END_LOST
from pktrace.stream import layout

MAX_OPEN = 1 << 17  # more than the kernel's table can hold alive
MAX_MEMBERS = 1 << 12
PATIENCE_NS = 1_500_000_000  # twice this, and a member that neither ended nor waits was lost


class Kin:
    """A family that has not ended."""

    __slots__ = ("changed", "deadline", "ended", "overdue", "unborn", "waiting")

    def __init__(self) -> None:
        self.ended: dict[int, Log] = {}
        self.waiting: dict[int, Log] = {}
        self.unborn: dict[int, int] = {}  # by parent: its children that are yet to end, where that is not 0
        self.changed = False
        self.deadline = 0
        self.overdue = False

    def end(self, log: Log) -> None:
        self.ended[log.id] = log
        self.waiting.pop(log.id, None)
        for parent, change in ((log.id, log.children), (log.parent, -1)):
            if parent and (count := self.unborn.pop(parent, 0) + change):
                self.unborn[parent] = count

    def logs(self) -> list[Log]:
        members = {**self.waiting, **self.ended}
        return [members[number] for number in sorted(members)]


class Families:
    def __init__(self) -> None:
        self.open: dict[int, Kin] = {}  # by root
        self.found_again = 0  # packets that the kernel counted as lost, but whose waiting log is shown
        self._parts: Recent[int, list[Log]] = Recent(1 << 14)
        self._restless: set[int] = set()  # the roots of those that a tick must look at

    def add(self, log: Log) -> list[Log] | None:
        """Takes a log from the ring. Returns its family if that has now ended."""
        if log.ending == layout.END_NOT_YET:
            (self._parts.get(log.id) or self._parts.keep(log.id, [])).append(log)
            return None
        if log.first_hop or self._parts:
            log.prepend(self._parts.pop(log.id, ()))
        kin = self.open.get(log.root)
        if kin is None:
            if not log.children and not log.parent:
                return [log]
            kin = self.open[log.root] = Kin()
        kin.end(log)
        if (not kin.unborn and log.root in kin.ended) or len(kin.ended) >= MAX_MEMBERS:
            return self._close(log.root)
        kin.deadline = 0
        self._restless.add(log.root)
        return None

    def add_waiting(self, log: Log) -> None:
        kin = self.open.setdefault(log.root, Kin())
        if log.id not in kin.ended:
            earlier = kin.waiting.get(log.id)
            kin.changed |= earlier is None or earlier.first_hop + len(earlier.offsets) != log.first_hop + len(
                log.offsets
            )
            kin.waiting[log.id] = log
            self._restless.add(log.root)

    def _whole(self, kin: Kin) -> list[Log]:
        for log in kin.waiting.values():
            log.prepend(self._parts.get(log.id, ()))
        return kin.logs()

    def _close(self, root: int) -> list[Log]:
        kin = self.open.pop(root)
        self._restless.discard(root)
        logs = self._whole(kin)
        for log in logs:
            children = (
                sum(other.parent == log.id for other in logs) if kin.unborn or kin.waiting else log.children
            )
            if children < log.children or (
                log.parent and log.parent not in kin.ended and log.parent not in kin.waiting
            ):
                log.flags |= layout.PACKET_INCOMPLETE
        return logs

    def tick(self, now: int) -> tuple[list[list[Log]], list[list[Log]]]:
        """The families to announce as waiting, and those to give up on."""
        waiting, abandoned = [], []
        for root in sorted(self._restless):
            kin = self.open[root]
            if kin.waiting:
                self._restless.discard(root)
                if kin.changed:
                    kin.changed = False
                    waiting.append(self._whole(kin))
            elif not kin.deadline:
                kin.deadline, kin.overdue = now + PATIENCE_NS, False
            elif now >= kin.deadline and kin.overdue:
                abandoned.append(self._close(root))
            elif now >= kin.deadline:  # in two steps, since a stalled reader makes time jump
                kin.deadline, kin.overdue = now + PATIENCE_NS, True
        while len(self.open) > MAX_OPEN:
            root = next(iter(self.open))
            self._lose_ends(self.open[root], set())
            abandoned.append(self._close(root))
        return waiting, abandoned

    def _lose_ends(self, kin: Kin, alive: set[int]) -> None:
        for log in kin.waiting.values():
            if log.id not in alive:
                log.ending, log.flags = END_LOST, log.flags | layout.PACKET_INCOMPLETE
                self.found_again += 1

    def forget(self, gone: set[int]) -> list[list[Log]]:
        """These no longer wait, and their ends never came. Returns the families that have thereby ended."""
        lost = [log for kin in self.open.values() for log in kin.waiting.values() if log.id in gone]
        for log in lost:
            log.ending, log.flags = END_LOST, log.flags | layout.PACKET_INCOMPLETE
        self.found_again += len(lost)
        return [family for log in lost if (family := self.add(log))]

    def finish(self, alive: set[int] | None) -> list[list[Log]]:
        """`alive` has the packets that the kernel still followed, if the stream said so."""
        for kin in self.open.values() if alive is not None else ():
            self._lose_ends(kin, alive or set())
        return [self._close(root) for root in sorted(self.open)]
