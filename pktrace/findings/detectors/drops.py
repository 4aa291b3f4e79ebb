"""What a verdict states by itself: drops, failed calls, and packets that are stuck or never arrived."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import (
    Kind,
    Remark,
    Selector,
    Sentence,
    Severity,
    Symptom,
    of_severity,
    verdicts,
)
from pktrace.findings.evidence import SECOND, all_of, at_the_same_place, within
from pktrace.findings.facts import Duration, Endpoint, Qdiscs, Role, Site, Subject
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.rules import annotates, detects_in_packets
from pktrace.flows.coverage import HostCoverage
from pktrace.flows.state import Protocol
from pktrace.model import CAPTURED, INJECTED, Call, Headers, Packet, Rule, Verdict, path_of
from pktrace.packets import headers as header_bytes
from pktrace.packets.fates import STUCK_NS
from pktrace.subsystems.core.routine import was_resent_in_vain
from pktrace.subsystems.link import neighbour, qdisc
from pktrace.subsystems.transport import tcp
from pktrace.subsystems.tunnels import wireguard
from pktrace.wire import Message

# These take their cause, their explanation and their check from the verdict.
_APART = "rule program"
DROPPED = Symptom(
    "", "{traffic} was dropped {site}", "{explanation}", severity=Severity.LOSS, apart_by=_APART
)
AFTERMATH = Symptom("", DROPPED.headline, "{explanation}", severity=Severity.SECONDARY, apart_by=_APART)
ROUTINE = Symptom("", DROPPED.headline, "{explanation}", severity=Severity.SECONDARY, apart_by=_APART)
STUCK = Symptom("", "{traffic} was stuck {site}", "{explanation}", severity=Severity.LOSS, apart_by=_APART)
NEVER_ARRIVED = Symptom("", "{traffic} was sent from {sender} {how}", "{explanation}", severity=Severity.LOSS)
NEVER_CAME = NEVER_ARRIVED.variant(
    "{explanation}", headline="{traffic} left the far end, and NEVER ARRIVED at {sender}"
)
FAILED_CALL = Symptom(
    "",
    "{call}() by {caller} to {subjects} failed with {errno} {site}",
    "{explanation}",
    severity=Severity.LOSS,
)
LOSS = of_severity(Severity.LOSS)
ANY_DROP = DROPPED | AFTERMATH

_BY_PROGRAM = Sentence("The {kind} program {name} (id {id}) gave {result}.")
_HAD_ARRIVED = Sentence("The {request} had arrived in {there}, and was answered.")
_ROLES = {
    Message.ARP_REQUEST: Role.ARP_REQUEST,
    Message.ARP_REPLY: Role.ARP_REPLY,
    Message.NEIGHBOUR_SOLICITATION: Role.SOLICITATION,
    Message.NEIGHBOUR_ADVERTISEMENT: Role.ADVERTISEMENT,
}


def _steady(rule: Rule | None) -> Rule | None:
    """A reload gives a rule a new handle, and it stays the same fault."""
    if rule and rule.text:
        return rule._replace(handle=None, number=None, jumps=())
    return rule and rule._replace(jumps=())


def of_verdict(
    symptom: Symptom, verdict: Verdict, host: str, span: tuple[int, int], **facts: Any
) -> Observation:
    program = verdict.program
    facts |= {"site": Site.of(verdict), "explanation": verdict.explanation}
    facts |= {"rule": _steady(verdict.rule), "program": program and program.name}
    kind = Kind(symptom, verdict.cause or "other", verdict.subcause, symptom.kind.severity)
    found = Observation(symptom, host, verdict.netns, *span, facts, kind)
    found.verdict = verdict
    if program:
        found.remarks = (_BY_PROGRAM(**program._asdict()),)
    return found


@detects_in_packets
def in_its_verdict(packet: Packet, host: HostCoverage) -> Iterator[Observation]:
    verdict = packet.verdict
    if verdict.kind == "dropped":
        yield observe_drop(packet)
    elif verdict.cause == "never-arrived":
        symptom = NEVER_CAME if verdict.kind == CAPTURED else NEVER_ARRIVED
        yield _of_packet(symptom, packet, sender=packet.host, how=verdict.headline)
    elif verdict.kind == "pending" and verdict.cause not in ("in-flight", "queued") and packet.offsets_ns:
        found = _of_packet(STUCK, packet, waited=Duration(host.now_ns - packet.time_ns))
        found.least_wait_ns, found.last_ns = STUCK_NS, max(found.last_ns, host.now_ns)
        yield found


def observe_drop(packet: Packet) -> Observation:
    verdict = packet.verdict
    is_routine = verdict.routine and not was_resent_in_vain(packet)
    found = _of_packet(ROUTINE if is_routine else AFTERMATH if tcp.is_aftermath(verdict) else DROPPED, packet)
    if verdict.cause == qdisc.QDISC.name:
        found.facts |= {"qdisc": Qdiscs(qdisc.last_entered(path_of(packet))), "dev": verdict.dev}
    return found


def restated(drop: Observation, verdict: Verdict) -> Observation:
    """The same packets, with a verdict that knows more."""
    anew = of_verdict(drop.kind.symptom, verdict, drop.host, (drop.first_ns, drop.last_ns))
    found = drop.copy()
    found.verdict, found.kind, found.key, found.facts = verdict, anew.kind, anew.key, drop.facts | anew.facts
    return found


def _of_packet(symptom: Symptom, packet: Packet, **facts: Any) -> Observation:
    verdict, end_ns = packet.verdict, packet.time_ns + (packet.offsets_ns[-1] if packet.offsets_ns else 0)
    found = of_verdict(symptom, verdict, packet.host, (packet.time_ns, end_ns), **facts)
    found.examples = (packet.id,)
    if packet.within:
        found.within = (packet.within,)
    if address := neighbour.awaited_by(verdict) if verdict.evidence else None:
        found.next_hops = frozenset([address])
    if headers := packet.headers:
        _note_what_it_carried(found, header_bytes.inner(headers) if headers.inner else headers)
    if packet.links and (waiter := wireguard.waiter_of(packet)):
        address, port, is_response = wireguard.far_end_of(packet)
        role = Role.HANDSHAKE_RESPONSE if is_response else Role.HANDSHAKE
        found.subjects, found.waiters = (
            {Subject(Endpoint(address, port), role=role): None},
            frozenset([waiter]),
        )
    return found


def _note_what_it_carried(found: Observation, headers: Headers) -> None:
    if headers.tcp_seq is not None:
        if size := header_bytes.sequence_size(headers):
            found.sequence_end = (headers.tcp_seq + size) % header_bytes.SEQUENCE_SPACE
    elif headers.message in _ROLES and (address := neighbour.subject_of(headers)):
        found.subjects = {Subject(Endpoint(address), role=_ROLES[headers.message]): None}
        found.next_hops = frozenset([address])


def observe_call(call: Call) -> Observation:
    facts = {
        "call": call.call,
        "caller": call.process.comm if call.process else "a process",
        "errno": call.errno,
    }
    found = of_verdict(FAILED_CALL, call.verdict, call.host, (call.time_ns, call.time_ns), **facts)
    target = Endpoint(call.flow.dst, call.flow.dport or None) if call.flow else Endpoint(None)
    found.packets, found.calls, found.subjects = 0, 1, {Subject(target): None}
    found.call = call
    return found


def is_made_good(observation: Observation, case: FlowCase) -> bool:
    """Whether its flow got over it: what was lost has been acknowledged or answered since."""
    sender = observation.sender
    if observation.kind.severity is not Severity.LOSS:
        return True
    if not sender or observation.is_of_an_error or STUCK.picks(observation.kind):
        return False
    receiver = case.peer_of(sender)
    if receiver.tcp and receiver.packets and observation.sequence_end is not None:
        return receiver.tcp.has_acknowledged(observation.sequence_end)
    if case.flow.protocol is Protocol.DNS:
        return case.server.passed_ns > observation.first_ns
    return bool(sender.tcp) and sender.passed_ns > observation.last_ns


@annotates()
def if_only_replies_were_dropped(incident: Incident, case: FlowCase) -> Remark | None:
    """Say that the request arrived, so that nobody suspects the server or the way there."""
    root, client, server = incident.root, case.client, case.server
    is_every_reply = root.sender is server and 0 < server.lost == server.packets
    if not is_every_reply or not client.receiver or root.kind.severity is not Severity.LOSS:
        return None
    if case.flow.stray_reply:  # its own remark says more
        return None
    return _HAD_ARRIVED(
        request="SYN" if client.tcp and client.tcp.syn else "request", there=client.receiver.netns
    )


def _is_one_fault(cause: Observation, effect: Observation) -> bool:
    """They differ only in how the same setting or program dropped them."""
    is_alike = cause.kind.cause == effect.kind.cause and cause.facts["rule"] == effect.facts["rule"]
    return is_alike and cause.kind.severity == effect.kind.severity and at_the_same_place(cause, effect)


def _is_the_error_about_it(cause: Observation, effect: Observation) -> bool:
    is_its_error = effect.is_of_an_error and not cause.is_of_an_error and cause.kind.cause != INJECTED
    return is_its_error and cause.first_ns <= effect.first_ns <= cause.last_ns and cause.key != effect.key


def _quotes_its_sample(cause: Observation, effect: Observation) -> bool:
    """A watch has no flows, so only the error's quotation joins the two. NAT may have changed one end."""
    if (
        not cause.lineage
        or not effect.lineage
        or not (cause.lineage[-1].sampled and effect.lineage[-1].sampled)
    ):
        return False
    error, flow = effect.lineage[-1].last_headers, cause.lineage[-1].flow
    if not error or not flow or not (quoted := header_bytes.quoted(error)) or cause.key == effect.key:
        return False
    is_its_flow = quoted.flow.proto == flow.proto and (
        quoted.flow[1:3] == flow[1:3] or quoted.flow[3:] == flow[3:]
    )
    return is_its_flow and abs(cause.first_ns - effect.first_ns) < SECOND


def _wait_for_the_same(cause: Observation, effect: Observation) -> bool:
    if not cause.verdict or not effect.verdict or cause.verdict.dev != effect.verdict.dev:
        return False
    return not cause.next_hops or not effect.next_hops or effect.next_hops <= cause.next_hops


def _was_to_resolve_it(cause: Observation, effect: Observation) -> bool:
    """The cause befell the request for the effect's next hop, or the reply to that."""
    if not effect.next_hops or not effect.next_hops <= cause.next_hops or cause.host != effect.host:
        return False
    resolves = any(subject.role in _ROLES.values() for subject in cause.subjects)
    return resolves and not neighbour.request_got_through(effect.kind.subcause)


def was_its_handshake(cause: Observation, effect: Observation) -> bool:
    """A handshake names the oldest packet that waits. In a flood, that is soon none of the first few."""
    if not cause.waiters or cause.host != effect.host or not effect.examples:
        return False
    is_a_flood = effect.kind.subcause == wireguard.TOO_MANY_WAITING.subcause and _NEAR(cause, effect)
    return not cause.waiters.isdisjoint(effect.examples) or (
        is_a_flood and max(cause.waiters) > effect.examples[0]
    )


FOR_A_HANDSHAKE = verdicts(wireguard.NO_HANDSHAKE, wireguard.TOO_MANY_WAITING, wireguard.AWAITING)
WAITED_FOR_A_HANDSHAKE = "{traffic} waited in vain for a handshake in {netns}."
_NEAR = within(5 * SECOND)  # a neighbour is asked for during three
_FOR_A_NEIGHBOUR = verdicts(neighbour.FAILED, neighbour.QUEUE_FULL, neighbour.ABANDONED, "awaiting-neighbour")
_WAITING = all_of(at_the_same_place, _NEAR, _wait_for_the_same)


def _is_given_up(dropped: Selector, waiting: Selector) -> None:
    dropped.explains(waiting, _WAITING, across_flows=True, is_the_same_fault=True)


_ERROR_LOST = "The ICMP error that would tell the sender was dropped {site}."
DROPPED.explains(ANY_DROP, _is_the_error_about_it, _ERROR_LOST, adds_its_rule=True)
DROPPED.explains(ANY_DROP, _quotes_its_sample, _ERROR_LOST, adds_its_rule=True, across_flows=True)
ANY_DROP.explains(ANY_DROP, _is_one_fault, is_the_same_fault=True)
DROPPED.explains(
    _FOR_A_NEIGHBOUR,
    all_of(_NEAR, _was_to_resolve_it),
    "{traffic} waited in vain for that address.",
    across_flows=True,
    waited_for_it=True,
)
LOSS.explains(
    FOR_A_HANDSHAKE, was_its_handshake, WAITED_FOR_A_HANDSHAKE, across_flows=True, waited_for_it=True
)
_is_given_up(verdicts(neighbour.FAILED), _FOR_A_NEIGHBOUR)
_is_given_up(verdicts(neighbour.QUEUE_FULL), verdicts("awaiting-neighbour"))
_is_given_up(verdicts(wireguard.NO_HANDSHAKE, wireguard.TOO_MANY_WAITING), verdicts(wireguard.AWAITING))
_is_given_up(verdicts("reassembly-failed"), verdicts("awaiting-fragments"))
_is_given_up(verdicts("nfqueue"), verdicts("awaiting-verdict"))
_is_given_up(verdicts("openvswitch"), verdicts("awaiting-switch"))
