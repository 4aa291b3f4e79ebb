"""A part of a trace: a span of time, or one packet's conversation.

The whole trace is judged all the same, and only its findings are narrowed. Judged alone, a request at the
part's end would seem to have had no reply, and a fault would lack the cause that came just before it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.flows.state import FlowState
from pktrace.model import Call, Conclusion, Event, Family, Invocation, Packet
from pktrace.words import counted

FOREVER = 1 << 80


class Scope(NamedTuple):
    words: str  # completes "No findings": "from ... to ...", "in the conversation of #7"
    since_ns: int = -FOREVER
    until_ns: int = FOREVER
    ids: Container[int] | None = None  # of the packets; those with a link to one are in it too

    def overlaps(self, first_ns: int, last_ns: int) -> bool:
        return first_ns <= self.until_ns and last_ns >= self.since_ns

    def shows(self, event: Event) -> bool:
        if isinstance(event, Family):
            return self.has(event.packets, is_final=not event.waiting)
        if isinstance(event, Call):
            return self.ids is None and self.overlaps(event.time_ns, event.time_ns)
        if isinstance(event, Invocation):
            first_ns = event.time_ns or 0
            is_picked = self.ids is None or event.id in self.ids
            return is_picked and self.overlaps(first_ns, first_ns + (event.duration_ns or 0))
        return True

    def has(self, family: Sequence[Packet], *, is_final: bool = True) -> bool:
        """One that never ended lasts from its beginning on."""
        if (ids := self.ids) is not None:
            linked = (link.id for packet in family for link in packet.links)
            if not any(packet.id in ids for packet in family) and not any(each in ids for each in linked):
                return False
        return any(
            self.overlaps(each.time_ns, FOREVER if is_final and each.is_alive else _last_hop_ns(each))
            for each in family
        )


def _last_hop_ns(packet: Packet) -> int:
    return packet.time_ns + (packet.offsets_ns[-1] if packet.offsets_ns else 0)


class Narrowing:
    """Follows an engine, and gives each incident the `part` of it that lies in the scope."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._inside: dict[FlowState, dict[object, Observation]] = {}  # the open flows with a packet in it
        self._unplaced: set[object] = set()  # the keys of incidents that may reach into it unseen

    def see(self, flow: FlowState, family: Sequence[Packet]) -> None:
        if flow not in self._inside and self._scope.has(family):
            self._inside[flow] = {}

    def observe(self, flow: FlowState, family: Sequence[Packet], observation: Observation) -> None:
        if self._scope.has(family):
            if known := self._inside.setdefault(flow, {}).get(observation.key):
                known.add(observation)
            else:
                self._inside[flow][observation.key] = observation.copy()

    def close(self, flow: FlowState, incidents: Sequence[Incident]) -> bool:
        """For a flow that has been judged for the last time. Whether it reaches into the scope."""
        alive = (family for direction in flow.directions for family in direction.alive.values())
        is_seen = flow in self._inside or any(map(self._scope.has, alive))
        inside = self._inside.pop(flow, {})
        for incident in incidents if is_seen or self._scope.ids is None else ():
            incident.part = self._part_of(incident, flow, inside)
            if is_seen and not incident.part and self._may_recur(incident.root):
                self._unplaced.add(incident.key)
        return is_seen or any(each.part for each in incidents)

    def parts(self, incidents: Iterable[Incident]) -> list[Incident]:
        parts = []
        for incident in incidents:
            if incident.part:
                parts.append(incident.part.copy())
                parts[-1].whole, parts[-1].note = incident, incident.note
        return sorted(parts, key=lambda each: each.rank)

    def conclude(self, conclusion: Conclusion, findings: Sequence[Incident], is_full: bool) -> Conclusion:
        """`findings` are those of the whole trace. With `is_full`, there was no room for all."""
        outside = [each for each in findings if not each.part]
        caveats, doubt = list(conclusion.caveats), conclusion.doubt
        if unplaced := [each for each in outside if not self._unplaced.isdisjoint((each.key, *each.effects))]:
            causes = ", ".join(dict.fromkeys(each.root.kind.cause for each in unplaced))
            caveats.append(
                f"Conversations of this time have {counted(len(unplaced), 'finding')} at another ({causes}). "
                "Of such a fault only one occurrence is timed, so it may have happened now too. "
                "Leave out --since and --until to see it."
            )
            doubt = doubt or "a conversation of this time has a finding that is timed outside it"
        if is_full:
            doubt = doubt or "the recording has more findings than pktrace keeps. Narrow the filter"
        return replace(
            conclusion, scope=self._scope.words, findings_outside=len(outside), caveats=caveats, doubt=doubt
        )

    def _part_of(
        self, incident: Incident, flow: FlowState, inside: dict[object, Observation]
    ) -> Incident | None:
        root, effects = incident.root, incident.effects.values()
        same = [root, *(each.observation for each in effects if each.link.is_the_same_fault)]
        if pieces := [inside[key] for key in dict.fromkeys(each.key for each in same) if key in inside]:
            total = pieces[0].copy()
            for piece in pieces[1:]:
                total.add(piece)
            part = incident.copy()
            part.root.narrow_to(total)
            return part
        # A sum that only spans the scope, as of a night's retransmissions, does not say that one was in it.
        followed = (each.observation for each in effects if not self._spans_it(each.observation))
        return incident.copy() if any(self._has(each, flow, inside) for each in (root, *followed)) else None

    def _has(self, seen: Observation, flow: FlowState, inside: Container[object]) -> bool:
        if seen.call:
            return self._scope.shows(seen.call)
        if seen.lineage:
            return seen.key in inside
        lasts = seen.kind.symptom.outcome in ("stalled", "unanswered") and not seen.is_over
        return self._scope.overlaps(seen.first_ns, max(seen.last_ns, flow.last_ns if lasts else 0))

    def _spans_it(self, seen: Observation) -> bool:
        is_a_sum = seen.packets > 1 and not (seen.lineage or seen.kind.symptom.outcome)
        return is_a_sum and seen.first_ns < self._scope.since_ns and seen.last_ns > self._scope.until_ns

    def _may_recur(self, seen: Observation) -> bool:
        """A detector reports a flow's first or worst wait. A failure comes once, but may be waited out."""
        if seen.lineage:
            return False
        if seen.is_over or not seen.kind.symptom.outcome:
            return True
        return self._scope.overlaps(seen.first_ns, seen.facts_ns + seen.facts.get("waited", 0))


class Search(Narrowing):
    """Follows an engine to find the ids of a packet's relatives and of its conversation's packets."""

    def __init__(self, number: int) -> None:
        super().__init__(Scope("", ids=()))
        self.ids: set[int] = set()
        self.lowest, self.highest = FOREVER, 0  # of all ids
        self._number = number
        self._flows: set[FlowState] = set()  # its own
        self._members: dict[FlowState, list[int]] = {}

    def see(self, flow: FlowState, family: Sequence[Packet]) -> None:
        numbers = [packet.id for packet in family]
        self.lowest, self.highest = min(self.lowest, *numbers), max(self.highest, *numbers)
        if family[0].headers:  # all others share one flow
            self._members.setdefault(flow, []).extend(numbers)
        if self._number in numbers:
            self._flows.add(flow)
            self.ids.update(numbers, (link.id for packet in family for link in packet.links))

    def close(self, flow: FlowState, incidents: Sequence[Incident]) -> bool:
        members = self._members.pop(flow, ())
        if flow in self._flows:
            self.ids.update(members)
        return False
