"""The troubles that a verdict states by itself: drops, failed calls, and packets that are stuck."""

from __future__ import annotations

import socket

from pktrace.analysis.conversations.troubles import Rank, Trouble
from pktrace.model import Call, Flow, Headers, Packet, Verdict, spoken
from pktrace.subsystems import neighbour, tcp
from pktrace.subsystems.routine import was_resent_in_vain
from pktrace.words import endpoint, protocol_name

_MESSAGES = {"who-has": "The ARP request for", "is-at": "The ARP reply from"}
_MESSAGES |= {"neighbour-solicitation": "The neighbour solicitation for"}
_MESSAGES |= {"neighbour-advertisement": "The neighbour advertisement for"}


def _where(verdict: Verdict) -> str:
    how = verdict.headline or f"at {verdict.function}" + (f" ({verdict.reason})" if verdict.reason else "")
    return f"in {spoken(verdict.netns)} {how}" if verdict.netns else how


def _of_verdict(verdict: Verdict, host: str, time_ns: int, before: str, after: str) -> Trouble:
    is_echo = tcp.is_aftermath(verdict)
    explanation = verdict.explanation
    if program := verdict.program:
        explanation += f" The {program.kind} program {program.name} (id {program.id}) gave {program.result}."
    return Trouble(
        cause=verdict.cause or "other",
        subcause=verdict.subcause,
        rank=Rank.ECHO if is_echo or verdict.routine else Rank.LOSS,
        host=host,
        netns=verdict.netns,
        time_ns=time_ns,
        last_ns=time_ns,
        before=before,
        after=after,
        key=(host, verdict.netns, verdict.cause, verdict.subcause, after, verdict.rule, verdict.program),
        explanation=explanation.strip(),
        check=verdict.check,
        rule=verdict.rule,
        is_a_drop=verdict.kind == "dropped",
        is_routine=verdict.routine,
        is_stuck=verdict.kind == "pending",
    )


def _resolved_address(headers: Headers) -> str | None:
    """Whose link address an ARP or neighbour discovery message is about."""
    if headers.info == "neighbour-advertisement":
        target = headers.frame[headers.transport_at + 8 : headers.transport_at + 24]
        return socket.inet_ntop(socket.AF_INET6, target) if len(target) == 16 else None
    return headers.flow.src if headers.info == "is-at" else neighbour.target_of(headers)


def of_packet(packet: Packet, headers: Headers | None) -> Trouble:
    """For one that was dropped, never arrived, or still waits. Its conversation names the subject."""
    verdict = packet.verdict
    after = {"dropped": "was dropped", "pending": "was stuck", "sent": "was sent"}[verdict.kind]
    where = f"from {packet.host} {verdict.headline}" if verdict.kind == "sent" else _where(verdict)
    trouble = _of_verdict(verdict, packet.host, packet.time_ns, "", f"{after} {where}")
    trouble.examples = [packet.id]
    trouble.is_routine &= not was_resent_in_vain(packet)
    if headers and (address := _resolved_address(headers)):
        trouble.before, trouble.subjects = _MESSAGES[headers.info], {address: None}
        trouble.resolving = {address}
    elif address := neighbour.awaited_in_vain(verdict):
        trouble.awaited = {address}
    return trouble


def of_call(call: Call) -> Trouble:
    caller = f" by {call.process.comm}" if call.process else ""
    after = f"failed with {call.errno} {_where(call.verdict)}"
    trouble = _of_verdict(call.verdict, call.host, call.time_ns, f"{call.call}(){caller}", after)
    trouble.packets, trouble.calls = 0, 1
    if flow := call.flow:
        trouble.before += " to"
        trouble.subjects = {endpoint(flow.dst, flow.dport or None): None}
    return trouble


def name_subject(trouble: Trouble, flow: Flow | None, *, is_reply: bool) -> None:
    """`flow` is the client's."""
    if trouble.before:
        return
    if flow is None or flow.dst is None:
        trouble.before = f"{flow.proto.upper()} traffic" if flow else "Traffic"
        return
    protocol = protocol_name(flow.proto)
    trouble.before = "The reply from" if is_reply else f"{protocol} traffic to"
    trouble.subjects = {endpoint(flow.dst, flow.dport): None}
