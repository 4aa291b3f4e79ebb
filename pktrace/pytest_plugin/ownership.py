"""Tells the packets of this process and its descendants from those of other processes."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pktrace.api.log import Snapshot
from pktrace.api.selection import with_answers
from pktrace.model import Call, Family, Flow, reply_to
from pktrace.packets.headers import quoted
from pktrace.packets.relevance import is_a_reaction


class Ownership:
    """`claim_exited` decides on a process that is gone before its parent can be looked up."""

    def __init__(self, *, claim_exited: bool) -> None:
        self._claim_exited = claim_exited
        self._is_ours = {os.getpid(): True, 0: False}

    def adopt(self, pid: int) -> None:
        self._is_ours[pid] = True

    def notice(self, event: Family | Call) -> None:
        """Looks its processes up, which is best done while they still run."""
        for pid in _pids(event):
            if pid not in self._is_ours:
                self._is_ours.setdefault(pid, self._descends(pid))

    def narrow(self, seen: Snapshot) -> Snapshot:
        return seen._replace(families=self.pick(seen.families), calls=list(filter(self._touches, seen.calls)))

    def pick(self, families: list[Family]) -> list[Family]:
        """What our processes sent or received, and the rest of those conversations."""
        flows = {flow for family in families if self._touches(family) for flow in _flows(family)}
        flows |= {reply_to(flow) for flow in flows}

        def is_ours(family: Family) -> bool:
            if self._touches(family):
                return True
            # Without an ICMP error about one of ours, that one would seem to have got no answer.
            if (headers := family.packets[0].headers) and (about := quoted(headers)) and about.flow in flows:
                return True
            # Without ports, two processes can share a flow.
            anonymous = not any(packet.sender for packet in family.packets)
            return any(flow in flows and (anonymous or flow.sport is not None) for flow in _flows(family))

        replies = {family.packets[0].id for family in families if is_a_reaction(family)}
        return with_answers(families, is_ours, replies)

    def _touches(self, event: Family | Call) -> bool:
        return any(self._is_ours.get(pid) for pid in _pids(event))

    def _descends(self, pid: int) -> bool:
        while pid not in self._is_ours:
            try:
                with open(f"/proc/{pid}/stat", "rb") as stat:
                    pid = int(stat.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                return self._claim_exited
        return self._is_ours[pid]


def _pids(event: Family | Call) -> Iterator[int]:
    if isinstance(event, Call):
        yield from [event.process.pid] if event.process else []
        return
    for packet in event.packets:
        if packet.sender:
            yield packet.sender.pid
        if (socket := packet.verdict.socket) and socket.process:
            yield socket.process.pid


def _flows(family: Family) -> Iterator[Flow]:
    for packet in family.packets:
        yield from (headers.flow for headers in (packet.headers, packet.last_headers) if headers)
