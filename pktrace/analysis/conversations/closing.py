"""Sums a conversation up: its outcome, and its troubles with their consequences folded in."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.analysis.conversations import folding, losses, waits, ways
from pktrace.analysis.conversations.hosts import Hosts
from pktrace.analysis.conversations.sent import what
from pktrace.analysis.conversations.symptoms import Symptoms
from pktrace.analysis.conversations.talk import Side, Talk
from pktrace.analysis.conversations.troubles import Rank, Trouble
from pktrace.model import INJECTED, PROBE_ARTEFACT, Conversation, Dns, Flow, Step, Way, reply_to, spoken
from pktrace.words import counted

FAILED = ("refused", "reset", "never-connected", "stalled", "unanswered")
_FREQUENT_DUPLICATES = 3, 0.02  # so many, and such a share of the packets


class Closed(NamedTuple):
    conversation: Conversation | None
    troubles: list[Trouble]
    harmless: list[Trouble]  # drops that TCP got over as it is meant to


def _flow(client: Side) -> Flow | None:
    if client.first or client.quoted:
        return client.first.headers.flow if client.first else client.quoted
    flow = client.other.first.headers.flow if client.other.first else client.other.quoted
    return flow and reply_to(flow)


def _dns(client: Side) -> Dns | None:
    query, answer = (side.last and side.last.headers.dns for side in (client, client.other))
    return answer._replace(name=query.name, type=query.type) if query and answer else query or answer


def close(talk: Talk, hosts: Hosts, *, judges_silence: bool) -> Closed:
    client = talk.client()
    flow, seen = _flow(client), _seen_troubles(client, hosts)
    for side, trouble in seen:
        is_of_its_own = talk.kind == "other" and side.first
        its_flow = side.first.headers.flow if is_of_its_own and side.first else flow
        losses.name_subject(trouble, its_flow, is_reply=side is not client and not is_of_its_own)
    troubles = [trouble for _, trouble in seen]
    if talk.kind == "other" or flow is None:
        return Closed(None, troubles, [])

    symptoms, dns = Symptoms(client, flow, hosts, judges_silence=judges_silence), _dns(client)
    windows = list(symptoms.zero_windows()) if client.tcp else []
    stall, reset = (symptoms.stall(), symptoms.reset()) if client.tcp else (None, None)
    error, silence = symptoms.icmp_error(), symptoms.silence()
    is_stalled = bool(stall) or any(is_closed for _, is_closed in windows)
    outcome = _outcome(client, hosts, troubles, is_stalled, reset, bool(silence))
    if outcome not in FAILED and client.other.packets and error and error.time_ns < client.other.last_ns:
        error.rank = Rank.SURVIVED

    troubles += [trouble for trouble, _ in windows]
    troubles += filter(
        None, (dns and symptoms.dns_error(dns), waits.in_the_application(client, hosts, symptoms.name))
    )
    harmless = [
        each for each in troubles if client.tcp and outcome not in FAILED and _is_harmless(each, client)
    ]
    troubles = folding.fold_alike([each for each in troubles if each not in harmless])
    dependents = filter(None, (stall, error, reset, silence, symptoms.asymmetry()))
    blamed = [folding.fold_or_add(dependent, troubles, outcome) for dependent in dependents]
    troubles = folding.fold_echoes(troubles)
    _tell_of_the_requests(client, troubles)
    for trouble in troubles:
        trouble.conversations = [talk.id] if talk.id else []
        went_on = all(
            side.last and not side.last.is_lost and side.last_ns > trouble.last_ns for side in talk.sides
        )
        if trouble.rank == Rank.LOSS and (
            outcome == "completed" or (went_on and outcome == "reset" and trouble not in blamed)
        ):
            trouble.rank = Rank.SURVIVED
    if root := min(troubles, key=lambda each: (each.rank, each.time_ns), default=None):
        root.retransmissions = talk.retransmissions if root.rank != Rank.SLOW else 0
        root.is_fatal = outcome in FAILED
        if root.is_fatal and talk.kind in ("tcp", "dns") and (root.rank == Rank.LOSS or root.is_a_drop):
            root.outcomes[talk.kind, outcome] += 1
    is_troubled = any(each.cause != INJECTED for each in troubles)
    return Closed(_conversation(client, flow, outcome, dns, is_troubled), troubles, harmless)


def _seen_troubles(client: Side, hosts: Hosts) -> list[tuple[Side, Trouble]]:
    seen = [(side, trouble) for side in (client, client.other) for trouble in side.troubles.values()]
    for side in (client, client.other):
        for trouble, since_ns, until_ns, long_ns in side.waits.values():
            if hosts[trouble.host].own_time(since_ns, until_ns) < long_ns and long_ns:
                continue
            # A client leaves what it has not asked for, such as TLS's tickets, until its next request.
            is_unasked = client.tcp and side is not client and trouble.subcause == "socket"
            if not (
                is_unasked
                and client.tcp
                and (client.tcp.data_ns > since_ns or (side.tcp and side.tcp.unread))
            ):
                seen.append((side, trouble))
    return seen


def _outcome(
    client: Side,
    hosts: Hosts,
    troubles: list[Trouble],
    is_stalled: bool,
    reset: Trouble | None,
    is_silent: bool,
) -> str:
    server, error = client.other, client.error
    is_partial = hosts.is_partial
    is_refused = (error and error.headers.info == "port-unreachable") or (reset and reset.cause == "refused")
    # Every attempt that was seen was lost, or every reply to one.
    is_lost = not is_partial and (
        any(0 < side.lost == side.packets for side in (client, server))
        or bool(error and not server.packets)
        or (not server.packets and any(each.is_stuck for each in troubles))
    )
    mine, theirs = client.tcp, server.tcp
    if not mine or not theirs:
        if server.packets > server.lost and not is_lost:
            return "completed" if client.packets else "open"
        return "refused" if is_refused else "unanswered" if is_silent or is_lost else "open"
    if theirs.syn and theirs.syn.verdict.subcause == PROBE_ARTEFACT:
        return "completed"  # a probe wants no more than the SYN-ACK
    is_connected = (
        mine.is_past_handshake or theirs.is_past_handshake or (theirs.syn_arrived and not mine.reset)
    )
    if (mine.syn or theirs.syn) and not is_connected:
        if is_refused:
            return "refused"
        if is_silent or is_lost or (theirs.syn and not theirs.syn_arrived and mine.reset):
            return "never-connected"
        return "reset" if mine.reset or theirs.reset else "open"
    if is_stalled:
        return "stalled"
    if reset:
        return "reset"
    if mine.fin_ns and theirs.fin_ns:
        return "completed"
    if mine.reset or theirs.reset:
        return "completed" if (mine.fin_ns or theirs.fin_ns) and not troubles else "reset"
    return "open"


def _is_harmless(trouble: Trouble, client: Side) -> bool:
    if trouble.is_routine:  # --all-drops asks for these
        return False
    if trouble.cause == "tcp-duplicate":
        least, share = _FREQUENT_DUPLICATES
        return trouble.packets < max(least, share * (client.packets + client.other.packets))
    if trouble.cause != "too-big":
        return False
    # Path MTU discovery at work: the sender was told, and the other end has acknowledged data since.
    return any(
        side.error and not side.error.is_lost and side.other.last_ns > trouble.last_ns
        for side in client.talk.sides
        if trouble in side.troubles.values()
    )


def _tell_of_the_requests(client: Side, troubles: list[Trouble]) -> None:
    """So that nobody suspects the server, or the way there."""
    verdict = client.receiver
    if not verdict or not client.other.first or client.other.lost < client.other.packets:
        return
    for trouble in troubles:
        if trouble.rank == Rank.LOSS and trouble in client.other.troubles.values():
            request = "SYN" if client.tcp and client.tcp.syn else "request"
            arrived = f"The {request} had arrived in {spoken(verdict.netns)}, and was answered."
            trouble.sequels = {"arrived": arrived, **trouble.sequels}


def _conversation(
    client: Side, flow: Flow, outcome: str, dns: Dns | None, troubled: bool
) -> Conversation | None:
    talk, server = client.talk, client.other
    firsts = [side.first.time_ns for side in talk.sides if side.first]
    if not talk.id or not firsts:
        return None
    directions = {client: "there", server: "back"}
    processes = [
        side.sender
        or (side.other.receiver and side.other.receiver.socket and side.other.receiver.socket.process)
        or None
        for side in directions
    ]
    steps = [
        Step(
            id=sent.id,
            time_ns=sent.time_ns - min(firsts),
            duration_ns=max(sent.end_ns - sent.time_ns, 0),
            direction=directions[side],
            what=counted(sent.headers.payload_length, "byte")
            if (part := what(sent.headers)) == "data"
            else part,
            fate="routine-drop" if sent.verdict.routine else sent.fate,
        )
        for side, sent in sorted(talk.steps, key=lambda step: step[1].time_ns)
    ]
    return Conversation(
        id=talk.id,
        flow=flow,
        outcome=outcome,
        packets=client.packets + server.packets,
        retransmissions=talk.retransmissions,
        time_ns=min(firsts),
        duration_ns=max(talk.last_ns - min(firsts), 0),
        client=processes[0],
        server=processes[1],
        dns=dns,
        ways=tuple(
            Way(
                direction=direction,
                what=route.what,
                packets=route.packets,
                places=places if side is client else ways.translated_back(places),
                fate=route.fate,
            )
            for side, direction in directions.items()
            for (places, _), route in sorted(side.routes.items(), key=lambda each: each[1].first_ns)
        ),
        troubled=troubled,
        steps=tuple(steps),
    )
