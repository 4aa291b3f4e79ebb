"""Sums the flows' incidents: each fault once, with a number that stays."""

from __future__ import annotations

from collections.abc import Iterable

from pktrace.findings.incident import Incident, link
from pktrace.model import INJECTED

MAX_FINDINGS = 1000
MAX_NOTES = 100


def _key(incident: Incident) -> object:
    """Notes that would read the same are one, whichever drop or reset each began with."""
    note = incident.note
    if note and note.names_only_subjects:
        return incident.root.host, note.template
    return incident.key, note and note.template


class FindingTable:
    def __init__(self) -> None:
        self.left_out = 0  # packets and calls whose finding found no room
        self._findings: dict[object, Incident] = {}
        self._notes: dict[object, Incident] = {}

    def add(self, incident: Incident) -> None:
        table, room = (self._notes, MAX_NOTES) if incident.note else (self._findings, MAX_FINDINGS)
        if known := table.get(key := _key(incident)):
            known.add(incident)
        elif len(table) < room:
            table[key] = incident.copy()
        elif not incident.note:
            self.left_out += incident.root.packets + incident.root.calls

    def findings(self) -> list[Incident]:
        return ranked(self._findings.values())

    def notes(self) -> list[Incident]:
        return ranked(self._notes.values())


def ranked(incidents: Iterable[Incident]) -> list[Incident]:
    """Summed by their keys and linked across flows, the gravest first. The incidents stay as they are."""
    totals: dict[object, Incident] = {}
    for incident in incidents:
        if total := totals.get(_key(incident)):
            total.add(incident)
        else:
            totals[_key(incident)] = incident.copy()
    roots = link(list(totals.values()), across_flows=True)
    # What follows from a drop on purpose has been linked to it, and is no finding either.
    return sorted((each for each in roots if each.root.kind.cause != INJECTED), key=lambda each: each.rank)
