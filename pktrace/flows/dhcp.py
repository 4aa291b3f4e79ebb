"""DHCP's messages, put together by client. All clients share one flow, and the replies are in others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace.flows.state import Direction, FlowState
from pktrace.flows.summary import PacketSummary
from pktrace.model import Headers
from pktrace.packets.codes import DHCP, Dhcp
from pktrace.packets.tables import Recent
from pktrace.wire import DHCP_CLIENT_PORT

SERVER_PORT, CLIENT_PORT = 67, DHCP_CLIENT_PORT
_BROADCAST = b"\xff" * 6
_REPLY_NS = 10_000_000_000  # a server may first ping the address for some seconds


class Message(NamedTuple):
    type: int
    packet: PacketSummary
    direction: Direction

    @property
    def client(self) -> tuple[object, ...]:
        """Of a client's message. One from a UDP socket has no link address when it is first seen."""
        packet = self.packet
        return packet.host, packet.netns, packet.headers.frame[6:12]


def messages_of(directions: Sequence[Direction], port: int) -> list[Message]:
    """Those to that port, by time. A relay's have the server's port at both ends."""
    found = [
        Message(packet.code.value, packet, direction)
        for direction in directions
        for packet in direction.codes
        if packet.code and packet.code.kind == DHCP and packet.headers.flow.dport == port
        if packet.headers.flow.sport != port
    ]
    return sorted(found, key=lambda each: each.packet.time_ns)


def fruitless_discovers(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Of each client that has repeated its discover, and requested nothing since."""
    by_client: dict[object, list[Message]] = {}
    for message in messages:
        direction = message.direction
        if message.type == Dhcp.DISCOVER:
            by_client.setdefault(message.client, []).append(message)
        elif message.type == Dhcp.REQUEST and len(direction.codes) < direction.packets:
            by_client.clear()  # it may stand for another's, which was not kept
        elif message.type == Dhcp.REQUEST:
            by_client.pop(message.client, None)
    return (each for each in by_client.values() if len(each) > 1)


class Askers:
    """The latest flows in which clients have asked."""

    def __init__(self) -> None:
        self._flows: Recent[FlowState, None] = Recent(256)

    def add(self, flow: FlowState) -> None:
        if flow not in self._flows:
            self._flows.keep(flow, None)

    def flows(self) -> list[list[Message]]:
        return [messages_of(flow.directions, SERVER_PORT) for flow in self._flows]


def answered_by(reply: Message, messages: Sequence[Message]) -> Message | None:
    """The transaction's id is not recorded. So it is the latest of a client that it can be for."""
    packet, address = reply.packet, _addressee(reply)
    for message in reversed(messages):
        asked = message.packet
        if not 0 <= packet.time_ns - asked.time_ns <= _REPLY_NS or asked.host != packet.end_host:
            continue
        if address and asked.headers.has_link:
            if address == asked.headers.frame[6:12]:
                return message
        elif asked.netns == packet.verdict.netns or asked.verdict.netns == packet.netns:
            return message
    return None


def _addressee(reply: Message) -> bytes | None:
    """Its link address, unless it is for all. Those of one flow are for one client, or for all."""
    lineage = reply.direction.lineage
    seen: list[Headers | None] = [reply.packet.headers, lineage[-1].last_headers if lineage else None]
    address = next((each.frame[:6] for each in seen if each and each.has_link), None)
    return None if address == _BROADCAST else address
