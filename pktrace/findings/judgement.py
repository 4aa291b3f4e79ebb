"""Judges one flow: runs its detectors, links what they observe, and tells findings from notes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Kind, Remark, Severity
from pktrace.findings.detectors.drops import is_made_good
from pktrace.findings.detectors.queues import SHORTEST_WAIT_NS
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.facts import Endpoint, Role, Subject
from pktrace.findings.incident import Incident, link
from pktrace.findings.observation import Observation, Ways
from pktrace.findings.outcomes import FAILED, outcome_of
from pktrace.findings.rules import ANNOTATORS, FLOW_DETECTORS, NOT_YET, NOTE_RULES, PACKET_DETECTORS, NoteRule
from pktrace.flows.coverage import Coverage
from pktrace.flows.paths import lineage_of
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.table import counts_as_drop
from pktrace.model import CAPTURED, Packet

_ARRIVED = ("delivered", "merged", "split", "consumed")


def is_notable(packet: Packet) -> bool:
    verdict, offsets = packet.verdict, packet.offsets_ns
    if verdict.kind == CAPTURED:
        return verdict.cause is not None
    if verdict.unread or (verdict.kind not in _ARRIVED and verdict.cause != "transmitted"):
        return True
    return bool(offsets) and offsets[-1] - offsets[0] >= SHORTEST_WAIT_NS


def observe_packets(
    family: Sequence[Packet], sender: Direction | None, coverage: Coverage, all_drops: bool
) -> Iterator[Observation]:
    for packet in filter(is_notable, family):
        if packet.verdict.kind != "dropped" or counts_as_drop(packet, all_drops):
            for detector in PACKET_DETECTORS:
                for observation in detector(packet, coverage[packet.host]):
                    observation.sender, observation.lineage = sender, lineage_of(family, packet)
                    yield observation


def judge(case: FlowCase, of_packets: Sequence[Observation]) -> list[Incident]:
    """`of_packets` are left as they are. It sets the case's outcome."""
    observations = [_in_its_flow(each, case) for each in of_packets if _is_long_enough(each, case)]
    for detector in FLOW_DETECTORS[case.flow.protocol]:
        observations += detector(case)
    case.outcome = outcome_of(case, observations)
    if not observations:
        return []
    incidents = list(map(Incident, observations))
    for incident in incidents:
        incident.root.ways = _ways_of(incident.root, case)
        if incident.root.kind.symptom is RETRANSMISSIONS:
            incident.retransmissions = incident.root.packets
    roots = link(incidents) if len(incidents) > 1 else incidents
    roots = [each for each in roots if each.root.kind.symptom is not RETRANSMISSIONS]
    _blame(case, roots)
    for incident in roots:
        _annotate(incident, case)
    return roots


def _ways_of(observation: Observation, case: FlowCase) -> Ways:
    there, back = (
        each.lineage or next(map(lineage_of, each.alive.values()), ()) for each in (case.client, case.server)
    )
    if own := observation.lineage:
        return Ways(there, own, True) if observation.sender is case.server else Ways(own, back, False)
    reply, request = case.server.first, case.client.first
    return Ways(there, back, bool(back and reply and request and reply.answers_in_vain(request)))


def _is_long_enough(wait: Observation, case: FlowCase) -> bool:
    if not wait.least_wait_ns:
        return True
    own_ns = case.coverage[wait.host].own_time(wait.facts_ns, wait.facts_ns + wait.facts["waited"])
    return own_ns >= wait.least_wait_ns


def _in_its_flow(of_packets: Observation, case: FlowCase) -> Observation:
    """Only now is it known who the client is, and what became of the flow."""
    observation, sender = of_packets.copy(), of_packets.sender
    if not observation.subjects:
        addresses, role = case.addresses, Role.TO if sender is not case.server else Role.REPLY
        if observation.is_of_an_error:
            role = Role.ERROR
        elif role is Role.REPLY and case.flow.stray_reply:
            role = Role.STRAY_REPLY
        elif case.flow.protocol is Protocol.OTHER and sender and sender.first:
            addresses, role = sender.first.headers.flow, Role.TO
        name = addresses.dst and Endpoint(addresses.dst, addresses.dport)
        observation.subjects = {Subject(name, addresses.proto, role): None}
    observation.is_over = is_made_good(observation, case)
    return observation


def _blame(case: FlowCase, roots: Sequence[Incident]) -> None:
    """A flow's failure goes to what explains its symptom, or else to a loss that was never made good."""
    flow, outcome = case.flow, case.outcome
    calls = tuple({each.within.id: each.within for _, each in flow.steps if each.within}.values())
    for incident in roots:
        incident.conversations = (flow.id,) if flow.id else ()
        incident.flows, incident.open_calls = (case.addresses,), calls
        if incident.severity is Severity.LOSS and (incident.root.is_over or outcome == "completed"):
            incident.severity = Severity.RECOVERED
    if outcome not in FAILED:
        return
    losses = (
        each
        for each in roots
        if each.root.verdict and each.severity is not Severity.RECOVERED and outcome != "reset"
    )
    if culprit := next(filter(_ends_its_flow, roots), None) or next(losses, None):
        culprit.failures = {(flow.protocol, outcome): 1}
        culprit.severity = min(culprit.severity, culprit.root.kind.severity, Severity.FAILURE)


def _ends_its_flow(incident: Incident) -> bool:
    observations = (incident.root, *(effect.observation for effect in incident.effects.values()))
    return any(each.kind.symptom.outcome and not each.is_over for each in observations)


def _annotate(incident: Incident, case: FlowCase) -> None:
    for annotator, sets_apart in ANNOTATORS:
        if remark := annotator(incident, case):
            incident.remarks += (remark,)
            if sets_apart:  # one that leads its finding says more than how each packet died
                root = incident.root
                incident.key = (root.host, root.netns, root.kind.cause) if remark.headline else incident.key
                incident.key += remark.identity


@cache
def _note_rules(kind: Kind) -> list[NoteRule]:
    return [rule for rule in NOTE_RULES if rule.selector.picks(kind)]


def decide(incident: Incident, case: FlowCase, *, is_final: bool = False) -> bool:
    """Makes it a note if it did no harm. False if that cannot be told yet."""
    root, is_decided = incident.root, True
    for rule in _note_rules(root.kind):
        answer = rule.test(root, case)
        if isinstance(answer, Remark):
            incident.note = answer
            return True
        if answer is NOT_YET and case.coverage[root.host].now_ns - root.last_ns < rule.within_ns:
            is_decided = False
    return is_decided or is_final
