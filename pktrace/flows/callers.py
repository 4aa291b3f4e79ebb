"""The long waits of each process: those as a client, and those of its own clients."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pktrace.flows.exchanges import LONG_NS
from pktrace.flows.state import FlowState, addresses_of
from pktrace.flows.tcp import NEVER
from pktrace.model import Flow
from pktrace.packets.tables import Recent

_KEPT = 64
Role = tuple[str, int, bool]  # a host, a pid, and whether that process is the client


class Wait(NamedTuple):
    flow: Flow
    since_ns: int
    until_ns: int  # NEVER if it goes on
    requests: int = 1
    is_surely_one: bool = True  # not if the connection has never had a reply, as one for logs has not


class Callers:
    def __init__(self, flows: Collection[FlowState]) -> None:
        self._flows = flows
        self._open: dict[Role, list[FlowState]] | None = None
        self._closed: Recent[Role, tuple[Wait, ...]] = Recent(1024)

    def refresh(self) -> None:
        self._open = None

    def remember(self, flow: FlowState) -> None:
        """For one that is being closed."""
        if flow.timeline and (waits := tuple(_waits_in(flow))):
            for role in _roles(flow):
                self._closed.keep(role, (*self._closed.get(role, ()), *waits)[-_KEPT:])

    def waits_of(self, role: Role) -> set[Wait]:
        if self._open is None:
            self._open = {}
            for flow in self._flows:
                for each in _roles(flow) if flow.timeline else ():
                    self._open.setdefault(each, []).append(flow)
        flows = self._open.get(role, ())
        return {*self._closed.get(role, ()), *(wait for flow in flows for wait in _waits_in(flow))}


def _roles(flow: FlowState) -> Iterator[Role]:
    client, server = flow.ends()
    if client.first and client.sender:
        yield client.first.host, client.sender.pid, True
    if client.last and (process := server.process(client)):
        yield client.last.end_host, process.pid, False


def _waits_in(flow: FlowState) -> Iterator[Wait]:
    client, server = flow.ends()
    mine, theirs, addresses = client.tcp, server.tcp, addresses_of(client, server)
    if not mine or not theirs or not addresses or not client.first:
        return
    closed_ns = min(mine.closed_ns, theirs.closed_ns)
    if closed_ns < NEVER and flow.last_ns - client.first.time_ns < LONG_NS:
        return
    if mine.syn and (not mine.is_past_handshake or mine.first_ack_ns - mine.syn.time_ns >= LONG_NS):
        yield Wait(addresses, mine.syn.time_ns, mine.first_ack_ns if mine.is_past_handshake else closed_ns)
    asking, replying = flow.transfer(client), flow.transfer(server)
    replies = replying.replies
    for exchange in replies.longest:
        if not exchange.is_a_reaction:
            yield Wait(addresses, exchange.request.time_ns, min(exchange.reply.arrived_ns, mine.reset_ns))
    for since_ns, until_ns, requests in (*replies.spells, replies.spell):
        if requests > 1 and until_ns - since_ns >= LONG_NS:
            yield Wait(addresses, since_ns, until_ns, requests)
    request = asking.last
    if request and asking.awaits(replying):
        yield Wait(addresses, request.time_ns, closed_ns, is_surely_one=bool(replies.count))
