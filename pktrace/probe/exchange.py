"""Tells a probe from its answers in a trace, and knows when there is no more to wait for."""

from __future__ import annotations

from dataclasses import replace

from pktrace.errors import UsageError
from pktrace.filter.interpret.matcher import matcher
from pktrace.model import Event, Family, Link, Notice, Packet, Summary
from pktrace.packets.relevance import is_prerequisite
from pktrace.probe.signature import Signature

_NO_SOCKET = "No socket sent the probe, so its answer finds none. That drop is not a fault."


class Exchange:
    """The filter picks the answers too. Here they become unmatched, so that --expect is about the probe."""

    def __init__(self, signature: Signature) -> None:
        self._matches = matcher(signature.probe)
        self._expects_reply = signature.expects_reply
        self._probe_id: int | None = None
        self._held_answers: list[Family] = []  # an answer can end before the probe does
        self._verdicts: set[str] = set()
        self._answered = self._explained = False

    @property
    def arrived(self) -> bool:
        """Whether the probe itself has a verdict."""
        return bool(self._verdicts)

    @property
    def over(self) -> bool:
        awaits_reply = self._expects_reply and bool(self._verdicts - {"dropped", "split"})
        return self.arrived and (self._answered or not (awaits_reply or "sent" in self._verdicts))

    def feed(self, event: Event) -> list[Event]:
        if isinstance(event, Summary):
            return [*self._release(), event]
        if not isinstance(event, Family) or is_prerequisite(event):
            return [event]
        if not any(packet.matched and self._is_probe(packet) for packet in event.packets):
            self._held_answers.append(event)
            return [] if self._probe_id is None else self._release()
        if self._probe_id is None:
            self._probe_id = event.packets[0].id
        if _has_verdict(event):
            # A host that drops a solicitation as not its business does not keep another from answering.
            verdicts = (packet.verdict for packet in event.packets)
            self._verdicts.update("routine" if each.routine else each.kind for each in verdicts)
        return [event, *self._release()]

    def _is_probe(self, packet: Packet) -> bool:
        try:
            return self._matches(packet)
        except UsageError:  # a malformed header is recorded only in part, and that part is the probe's
            return True

    def _release(self) -> list[Event]:
        answers = sorted(self._held_answers, key=lambda family: family.packets[0].time_ns)
        self._held_answers = []
        return [event for family in answers for event in self._as_answer(family)]

    def _as_answer(self, family: Family) -> list[Event]:
        first, *rest = (replace(packet, matched=False) for packet in family.packets)
        if self._probe_id is not None and not any(link.kind == "answers" for link in first.links):
            first.links += (Link("answers", self._probe_id),)
        self._answered |= _has_verdict(family)
        events: list[Event] = [Family([first, *rest], family.waiting)]
        if not self._explained and any(map(_found_no_socket, family.packets)):
            self._explained = True
            events.append(Notice(_NO_SOCKET))
        return events


def _found_no_socket(packet: Packet) -> bool:
    return packet.verdict.reason == "NO_SOCKET" and packet.verdict.routine


def _has_verdict(family: Family) -> bool:
    """A packet that lies unread on a socket is still alive, but has arrived."""
    return not family.waiting or all(packet.verdict.kind != "pending" for packet in family.packets)
