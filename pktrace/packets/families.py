"""Gathers logs into families. A family has ended when every child that its members counted has ended."""

from __future__ import annotations

from pktrace import abi
from pktrace.packets.logs import END_LOST, Log
from pktrace.packets.tables import Recent

MAX_OPEN = 1 << 17  # more than the kernel's table can hold alive
MAX_MEMBERS = 1 << 12
PATIENCE_NS = 1_500_000_000  # twice this, and a member that neither ended nor waits was lost


class OpenFamily:
    __slots__ = ("changed", "children_pending", "deadline", "ended", "overdue", "waiting")

    def __init__(self) -> None:
        self.ended: dict[int, Log] = {}
        self.waiting: dict[int, Log] = {}
        self.children_pending: dict[int, int] = {}  # by parent, where that is not 0
        self.changed = False
        self.deadline = 0
        self.overdue = False

    def end(self, log: Log) -> None:
        self.ended[log.id] = log
        self.waiting.pop(log.id, None)
        for parent, change in ((log.id, log.children), (log.parent, -1)):
            if parent and (count := self.children_pending.pop(parent, 0) + change):
                self.children_pending[parent] = count

    def logs(self) -> list[Log]:
        members = {**self.waiting, **self.ended}
        return [members[number] for number in sorted(members)]


class Families:
    def __init__(self) -> None:
        self.open: dict[int, OpenFamily] = {}  # by root
        self.found_again = 0  # packets that the kernel counted as lost, but whose waiting log is shown
        self._parts: Recent[int, list[Log]] = Recent(1 << 14)
        self._needs_check: set[int] = set()  # the roots of those that a tick must look at

    def add(self, log: Log) -> list[Log] | None:
        """Takes a log from the ring. Returns its family if that has now ended."""
        if log.ending == abi.END_NOT_YET:
            (self._parts.get(log.id) or self._parts.keep(log.id, [])).append(log)
            return None
        if log.first_hop or self._parts:
            log.prepend(self._parts.pop(log.id, ()))
        family = self.open.get(log.root)
        if family is None:
            if not log.children and not log.parent:
                return [log]
            family = self.open[log.root] = OpenFamily()
        family.end(log)
        if (not family.children_pending and log.root in family.ended) or len(family.ended) >= MAX_MEMBERS:
            return self._close(log.root)
        family.deadline = 0
        self._needs_check.add(log.root)
        return None

    def add_waiting(self, log: Log) -> None:
        family = self.open.setdefault(log.root, OpenFamily())
        if log.id not in family.ended:
            earlier = family.waiting.get(log.id)
            family.changed |= earlier is None or earlier.first_hop + len(
                earlier.offsets
            ) != log.first_hop + len(log.offsets)
            family.waiting[log.id] = log
            self._needs_check.add(log.root)

    def _whole(self, family: OpenFamily) -> list[Log]:
        for log in family.waiting.values():
            log.prepend(self._parts.get(log.id, ()))
        return family.logs()

    def _close(self, root: int) -> list[Log]:
        family = self.open.pop(root)
        self._needs_check.discard(root)
        logs = self._whole(family)
        for log in logs:
            children = (
                sum(other.parent == log.id for other in logs)
                if family.children_pending or family.waiting
                else log.children
            )
            if children < log.children or (
                log.parent and log.parent not in family.ended and log.parent not in family.waiting
            ):
                log.flags |= abi.PACKET_INCOMPLETE
        return logs

    def tick(self, now: int) -> tuple[list[list[Log]], list[list[Log]]]:
        """The families to announce as waiting, and those to give up on."""
        waiting, abandoned = [], []
        for root in sorted(self._needs_check):
            family = self.open[root]
            if family.waiting:
                self._needs_check.discard(root)
                if family.changed:
                    family.changed = False
                    waiting.append(self._whole(family))
            elif not family.deadline:
                family.deadline, family.overdue = now + PATIENCE_NS, False
            elif now >= family.deadline and family.overdue:
                abandoned.append(self._close(root))
            elif now >= family.deadline:  # in two steps, since a stalled reader makes time jump
                family.deadline, family.overdue = now + PATIENCE_NS, True
        while len(self.open) > MAX_OPEN:
            root = next(iter(self.open))
            self._lose_ends(self.open[root], set())
            abandoned.append(self._close(root))
        return waiting, abandoned

    def _lose_ends(self, family: OpenFamily, alive: set[int]) -> None:
        for log in family.waiting.values():
            if log.id not in alive:
                log.ending, log.flags = END_LOST, log.flags | abi.PACKET_INCOMPLETE
                self.found_again += 1

    def forget(self, gone: set[int]) -> list[list[Log]]:
        """These no longer wait, and their ends never came. Returns the families that have thereby ended."""
        lost = [log for family in self.open.values() for log in family.waiting.values() if log.id in gone]
        for log in lost:
            log.ending, log.flags = END_LOST, log.flags | abi.PACKET_INCOMPLETE
        self.found_again += len(lost)
        return [logs for log in lost if (logs := self.add(log))]

    def finish(self, alive: set[int] | None) -> list[list[Log]]:
        """`alive` has the packets that the kernel still followed, if the stream said so."""
        for family in self.open.values() if alive is not None else ():
            self._lose_ends(family, alive or set())
        return [self._close(root) for root in sorted(self.open)]
