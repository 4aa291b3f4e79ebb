"""The kinds of function that a file of detectors can have. Each decorator registers one."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Callable, NamedTuple, Optional, Union

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Selector
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.flows.coverage import HostCoverage
from pktrace.flows.state import Protocol
from pktrace.model import Packet


class Undecided(Enum):
    NOT_YET = "what would make it a note may still come"


NOT_YET = Undecided.NOT_YET

FlowDetector = Callable[[FlowCase], Iterable[Observation]]
PacketDetector = Callable[[Packet, HostCoverage], Iterable[Observation]]
NoteTest = Callable[[Observation, FlowCase], Union[Remark, Undecided, None]]
Annotator = Callable[[Incident, FlowCase], Optional[Remark]]


class NoteRule(NamedTuple):
    selector: Selector
    test: NoteTest
    within_ns: int


FLOW_DETECTORS: dict[Protocol, list[FlowDetector]] = {protocol: [] for protocol in Protocol}
PACKET_DETECTORS: list[PacketDetector] = []
NOTE_RULES: list[NoteRule] = []
ANNOTATORS: list[tuple[Annotator, bool]] = []


def detects(*protocols: Protocol) -> Callable[[FlowDetector], FlowDetector]:
    """For a function that yields what it observes in a flow. It changes nothing, as it may run again."""

    def register(detector: FlowDetector) -> FlowDetector:
        for protocol in protocols:
            FLOW_DETECTORS[protocol].append(detector)
        return detector

    return register


def detects_in_packets(detector: PacketDetector) -> PacketDetector:
    """For a function that gets each packet that was lost, is alive or unread, or took 50 ms."""
    PACKET_DETECTORS.append(detector)
    return detector


def harmless(selector: Selector, *, within_ns: int = 0) -> Callable[[NoteTest], NoteTest]:
    """For a function that makes a note of a finding, by giving the note's line. That takes evidence.

    If it gives NOT_YET, it is asked again until `within_ns` after the observation.
    """

    def register(test: NoteTest) -> NoteTest:
        NOTE_RULES.append(NoteRule(selector, test, within_ns))
        return test

    return register


def annotates(*, sets_apart: bool = False) -> Callable[[Annotator], Annotator]:
    """For a function that adds a sentence to a flow's finding.

    With `sets_apart`, findings that get different ones stay apart.
    """

    def register(annotator: Annotator) -> Annotator:
        ANNOTATORS.append((annotator, sets_apart))
        return annotator

    return register
