"""Time that a packet spent in a queue, and that an application took to reply."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pktrace.analysis.conversations.hosts import Host, Hosts
from pktrace.analysis.conversations.sent import Sent
from pktrace.analysis.conversations.talk import MAX_STEPS, Side
from pktrace.analysis.conversations.troubles import Rank, Trouble, Wait
from pktrace.model import Leg, Packet, spoken
from pktrace.subsystems import neighbour, qdisc
from pktrace.subsystems.declarations import READS, STAGES
from pktrace.words import span

_MS = 1_000_000
SHORTEST_NS = 50 * _MS
STUCK_NS = 200 * _MS
_APPLICATION_NS = 750 * _MS
_ROUND_TRIPS, _SURELY_SLOW_NS = 12, 3000 * _MS  # on a slow path or machine, it must also stand out
_EARLY_TURNS = 4  # later in a connection, what the server sends need not be a reply


class _Queue(NamedTuple):
    subcause: str
    long_ns: int
    where: str
    explanation: str
    check: str


_QUEUES = {
    "qdisc": _Queue(
        "qdisc",
        SHORTEST_NS,
        "in {qdisc} on {dev}",
        "That qdisc delays packets, or lets them leave more slowly than they come.",
        "tc -s qdisc show dev {dev}",
    ),
    "neighbour": _Queue(
        "neighbour",
        STUCK_NS,
        "for the next hop's link address on {dev}",
        "The first request for it was lost, or was answered late.",
        "ip -s neigh show dev {dev}",
    ),
    "backlog": _Queue(
        "backlog",
        STUCK_NS,
        "in a CPU's backlog from {dev}",
        "That CPU was too busy to take in packets.",
        "host: cat /proc/net/softnet_stat",
    ),
    "nfqueue": _Queue(
        "nfqueue",
        STUCK_NS,
        "for the program behind a netfilter queue",
        "That program was slow to give its verdict.",
        "cat /proc/net/netfilter/nfnetlink_queue",
    ),
    "queued": _Queue(
        "socket",
        500 * _MS,
        "in the socket of {reader}",
        "The network had delivered it, and {reader} read it late or never.",
        "ss -tuanp",
    ),
}


class _Stay(NamedTuple):
    stage: str
    leg: Leg
    functions: list[str]
    since_ns: int
    until_ns: int


def _stays(packet: Packet, now_ns: int) -> Iterator[_Stay]:
    hops, stage = [], ""
    for leg in packet.legs:
        for function in leg.functions:
            stage = STAGES.get(function) or ("read" if stage == "queued" and function in READS else stage)
            hops.append((stage, leg, function))
    verdict, times = packet.verdict, [packet.time_ns + offset for offset in packet.offsets_ns]
    is_alive = verdict.kind == "pending" or (verdict.unread and not verdict.explanation)
    times.append(max(now_ns, times[-1]) if is_alive else times[-1])
    at = 0
    for stage, run in groupby(hops, key=lambda hop: hop[0]):
        passed = list(run)
        since_ns, at = times[at], at + len(passed)
        if stage in _QUEUES and times[at] - since_ns >= _QUEUES[stage].long_ns:
            yield _Stay(stage, passed[0][1], [hop[2] for hop in passed], since_ns, times[at])


def _is_a_wait(stay: _Stay, packet: Packet) -> bool:
    """Each of these stages is also passed without waiting, or for another reason."""
    verdict = packet.verdict
    if stay.stage == "queued":
        has_data = bool(packet.last_headers and packet.last_headers.payload_length)
        is_for_a_reader = verdict.socket is not None and verdict.socket.proto in ("tcp", "udp")
        return has_data and is_for_a_reader
    if stay.stage == "qdisc":
        return bool(qdisc.kinds_in(stay.functions))
    is_last = stay.until_ns >= packet.time_ns + packet.offsets_ns[-1]
    if is_last and verdict.kind in ("dropped", "pending"):  # the verdict tells it
        return False
    return stay.stage != "neighbour" or neighbour.WAITS in stay.functions


def in_queues(packet: Packet, host: Host) -> Iterator[Wait]:
    if not packet.offsets_ns or not packet.complete:
        return
    for stay in _stays(packet, host.now_ns):
        if not _is_a_wait(stay, packet):
            continue
        queue, netns, socket = _QUEUES[stay.stage], stay.leg.netns, packet.verdict.socket
        words = {
            "dev": stay.leg.dev or "its device",
            "qdisc": " > ".join(qdisc.kinds_in(stay.functions)),
            "reader": socket.process.comm if socket and socket.process else "a process",
        }
        where, waited_ns = queue.where.format(**words), stay.until_ns - stay.since_ns
        trouble = Trouble(
            cause="delay",
            subcause=queue.subcause,
            rank=Rank.SLOW,
            host=packet.host,
            netns=netns,
            time_ns=stay.since_ns,
            last_ns=stay.until_ns,
            waited_ns=waited_ns,
            before="",
            after=f"waited {span(waited_ns)} {where}, in {spoken(netns)}",
            key=(packet.host, netns, where),
            explanation=queue.explanation.format(**words),
            check=host.command(queue.check, netns, **words),
            examples=[packet.id],
        )
        # A qdisc runs in an interrupt, which pktrace's reader cannot hold up.
        yield Wait(trouble, stay.since_ns, stay.until_ns, 0 if stay.stage == "qdisc" else queue.long_ns)


def in_the_application(client: Side, hosts: Hosts, server_name: str) -> Trouble | None:
    """From the moment that a request was read, or acknowledged from afar, until its reply was sent."""
    talk = client.talk
    if not (talk.kind == "dns" or (client.tcp and client.tcp.syn)):
        return None
    steps = sorted(talk.steps, key=lambda step: step[1].time_ns)
    request: Sent | None = None
    taken_ns = turns = 0
    own = [sent.time_ns for side, sent in steps if side is client and "S" not in sent.headers.info]
    handshake_ns = own[0] - client.tcp.syn.time_ns if client.tcp and client.tcp.syn and own else 0
    long_ns = max(_APPLICATION_NS, min(_ROUND_TRIPS * handshake_ns, _SURELY_SLOW_NS))
    for side, sent in steps[: MAX_STEPS // 2] if len(steps) >= MAX_STEPS else steps:
        has_data = sent.headers.payload_length
        if sent.is_lost:
            return None
        if side is client and has_data:
            request, taken_ns = sent, sent.end_ns if sent.verdict.socket else 0
        elif side is not client and request and not has_data:
            taken_ns = taken_ns or sent.time_ns
        elif side is not client and request:
            is_comparable = sent.host == request.host or not request.verdict.socket
            if taken_ns and is_comparable and hosts[sent.host].own_time(taken_ns, sent.time_ns) >= long_ns:
                is_whole = hosts.would_show_replies(client, request.time_ns)
                return _slow_reply(request, sent, sent.time_ns - taken_ns, server_name) if is_whole else None
            request, turns = None, turns + 1
            if turns >= _EARLY_TURNS:
                break
    return None


def _slow_reply(request: Sent, reply: Sent, waited_ns: int, server_name: str) -> Trouble:
    socket = request.verdict.socket
    process = socket and (socket.process or reply.sender)
    netns = request.verdict.netns if socket else None
    who = f"{process.comm if process else 'the application'} in {spoken(netns)}" if socket else "the server"
    explanation = (
        "The time passed in the application, after it had read the request, and not in the network."
        if socket
        else "It had acknowledged the request before, so the time passed in its application, unless the "
        "reply was lost on its way and sent again."
    )
    return Trouble(
        cause="delay",
        subcause="application",
        rank=Rank.SLOW,
        host=request.host,
        netns=netns,
        time_ns=request.time_ns,
        last_ns=reply.time_ns,
        waited_ns=waited_ns,
        before="Requests to",
        subjects={server_name: None},
        after=f"waited {span(waited_ns)} for {who} to reply",
        key=(request.host, "application", server_name),
        explanation=explanation,
        examples=[request.id],
    )
