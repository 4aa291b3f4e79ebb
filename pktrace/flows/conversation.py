"""A flow as the outputs show it."""

from __future__ import annotations

from pktrace.flows.paths import Place
from pktrace.flows.shares import time_spent
from pktrace.flows.state import Direction, FlowState, addresses_of, lookup_of
from pktrace.flows.summary import PacketSummary, role_of
from pktrace.model import Change, Closing, Conversation, Flow, Progress, Step, Stop, Way
from pktrace.words import counted, endpoint

_TRANSFER_BYTES = 1 << 16


def is_listed(flow: FlowState) -> bool:
    return bool(flow.id and (flow.directions[0].first or flow.directions[1].first))


def round_trip_ns(flow: FlowState, client: Direction, server: Direction) -> int | None:
    """Of the handshake, which is whole wherever on the path it is seen; or of the quickest ping."""
    if flow.pings and flow.pings.answered:
        return flow.pings.shortest_ns
    mine, theirs = client.tcp, server.tcp
    if mine and theirs and mine.syn and mine.is_past_handshake and mine.syns == 1 and theirs.syns <= 1:
        return max(mine.first_ack_ns - mine.syn.time_ns, 0)
    return None


def conversation_of(flow: FlowState, outcome: str, *, troubled: bool) -> Conversation:
    client, server = flow.ends()
    addresses, directions = addresses_of(client, server), {client: "there", server: "back"}
    assert addresses
    start_ns = min(each.first.time_ns for each in directions if each.first)
    steps = sorted(flow.steps, key=lambda step: step[1].time_ns)
    conversation = Conversation(
        id=flow.id,
        flow=addresses,
        outcome=outcome,
        packets=client.packets + server.packets,
        retransmissions=flow.retransmissions,
        time_ns=start_ns,
        duration_ns=max(flow.last_ns - start_ns, 0),
        bytes=(client.bytes, server.bytes),
        rtt_ns=round_trip_ns(flow, client, server),
        client=client.process(server),
        server=server.process(client),
        dns=lookup_of(client, server),
        ways=tuple(
            Way(name, use.role, use.packets, tuple(_stop(each, name) for each in route.places), use.fate)
            for direction, name in directions.items()
            for (route, _), use in sorted(direction.routes.items(), key=lambda each: each[1].first_ns)
        ),
        troubled=troubled,
        steps=tuple(_step(packet, directions[direction], start_ns) for direction, packet in steps),
        within=next((packet.within for _, packet in steps if packet.within), None),
    )
    if flow.timeline:
        _add_its_time(conversation, flow, client, server)
    return conversation


def _add_its_time(conversation: Conversation, flow: FlowState, client: Direction, server: Direction) -> None:
    account, there, back = flow.account(), flow.transfer(client), flow.transfer(server)
    assert client.tcp and server.tcp
    conversation.bytes = client.tcp.bytes_passed(server.tcp), server.tcp.bytes_passed(client.tcp)
    conversation.segments = there.segments + back.segments + flow.retransmissions
    conversation.time_spent_ns = time_spent(account, there, back)
    conversation.closing = _closing(flow, client, server)
    conversation.rtt_ns = min(filter(None, (conversation.rtt_ns, account.round_trip_ns)), default=None)
    if sum(conversation.bytes) >= _TRANSFER_BYTES:
        progress = (
            Progress(max(each.time_ns - conversation.time_ns, 0), *each[1:]) for each in account.moments
        )
        conversation.progress = tuple(progress if there is account.transfers[0] else map(_turned, progress))


def _turned(progress: Progress) -> Progress:
    return Progress(progress.time_ns, progress.bytes[::-1], progress.resent_bytes[::-1])


def _closing(flow: FlowState, client: Direction, server: Direction) -> Closing | None:
    assert client.tcp and server.tcp
    name, first = (
        ("client", client.tcp) if client.tcp.closed_ns <= server.tcp.closed_ns else ("server", server.tcp)
    )
    if not (segment := first.closing) or not (client.tcp.is_past_handshake or server.tcp.is_past_handshake):
        return None
    lasts = (flow.transfer(each).last for each in (client, server))
    busy_ns = max((each.time_ns for each in lasts if each and each.time_ns <= segment.time_ns), default=0)
    return Closing(
        by=name,
        idle_ns=segment.time_ns - busy_ns if busy_ns else 0,
        exited=bool(segment.sending and segment.sending.exit_status is not None),
    )


def _step(packet: PacketSummary, direction: str, start_ns: int) -> Step:
    role = role_of(packet.headers)
    return Step(
        id=packet.id,
        time_ns=packet.time_ns - start_ns,
        duration_ns=max(packet.end_ns - packet.time_ns, 0),
        direction=direction,
        what=counted(packet.headers.payload_length, "byte") if role == "data" else role,
        fate="routine-drop" if packet.verdict.routine else packet.fate,
    )


def _stop(place: Place, direction: str) -> Stop:
    notes = (note for change in place.changes for note in _notes(change, is_reply=direction == "back"))
    return Stop(place.host, place.netns, place.dev, ", ".join(notes))


def _notes(change: Change, *, is_reply: bool) -> list[str]:
    before, after = change.before, change.after
    assert isinstance(before, Flow) and isinstance(after, Flow)
    if change.kind != "rewrite":
        return [f"into a tunnel to {after.dst}" if change.kind == "encapsulate" else "out of its tunnel"]
    # On the way back, NAT only undoes what it did on the way there.
    to, source = ("to", "from") if is_reply else ("DNAT to", "SNAT to")
    notes = [f"{to} {endpoint(after.dst, after.dport)}"] if before[3:] != after[3:] else []
    return notes + ([f"{source} {endpoint(after.src, after.sport)}"] if before[1:3] != after[1:3] else [])
