"""How a conversation ended, from its state and from what was observed in it."""

from __future__ import annotations

from collections.abc import Container, Sequence

from pktrace.findings.case import FlowCase
from pktrace.findings.detectors.drops import STUCK
from pktrace.findings.observation import Observation
from pktrace.flows.tcp import TcpDirection
from pktrace.model import PROBE_ARTEFACT
from pktrace.wire import Message

FAILED = ("refused", "reset", "never-connected", "stalled", "unanswered")


def outcome_of(case: FlowCase, observations: Sequence[Observation]) -> str:
    client, server = case.client, case.server
    claimed = {each.kind.symptom.outcome for each in observations if not each.is_over} if observations else ()
    if client.tcp and server.tcp and _is_connected(client.tcp, server.tcp):
        return _of_a_connection(client.tcp, server.tcp, claimed)
    if server.tcp and server.tcp.syn and server.tcp.syn.verdict.subcause == PROBE_ARTEFACT:
        return "completed"  # a probe wants no more than the SYN-ACK
    if not client.tcp and _was_answered(case):
        return "completed" if client.packets else "open"
    if "refused" in claimed or (client.error and client.error.headers.message is Message.PORT_UNREACHABLE):
        return "refused"
    has_failed = "unanswered" in claimed or _was_all_lost(case, observations)
    if not client.tcp or not server.tcp:
        return "unanswered" if has_failed else "open"
    if has_failed or (server.tcp.syn and not server.tcp.syn_arrived and client.tcp.reset):
        return "never-connected"
    return "reset" if client.tcp.reset or server.tcp.reset else "open"


def _is_connected(client: TcpDirection, server: TcpDirection) -> bool:
    if client.is_past_handshake or server.is_past_handshake or not (client.syn or server.syn):
        return True
    return server.syn_arrived and not client.reset


def _of_a_connection(client: TcpDirection, server: TcpDirection, claimed: Container[str | None]) -> str:
    for outcome in ("stalled", "unanswered", "reset"):
        if outcome in claimed:
            return outcome
    if client.fin and server.fin:
        return "completed"
    if client.reset or server.reset:
        return "completed" if client.fin or server.fin else "reset"
    return "open"


def _was_answered(case: FlowCase) -> bool:
    client, server, pings = case.client, case.server, case.flow.pings
    if pings and client.packets:
        return bool(pings.answered)
    if server.packets <= server.lost or 0 < client.lost == client.packets:
        return False
    return not (
        client.first and server.last and server.last.answers_in_vain(client.first) and not server.receiver
    )


def _was_all_lost(case: FlowCase, observations: Sequence[Observation]) -> bool:
    """Every attempt that was seen, or every reply to one."""
    client, server = case.client, case.server
    if case.coverage.is_partial:
        return False
    if 0 < client.lost == client.packets or 0 < server.lost == server.packets:
        return True
    return not server.packets and (bool(client.error) or any(STUCK.picks(each.kind) for each in observations))
