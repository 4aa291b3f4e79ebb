"""What has worked: the flows that were answered, for comparing a failure with them."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.flows.state import Direction, FlowState, addresses_of, lookup_of
from pktrace.model import Flow
from pktrace.packets.tables import Recent

_MAX_ALIKE = 16


class Span(NamedTuple):
    first_ns: int
    last_ns: int


class History:
    def __init__(self) -> None:
        self._services: Recent[tuple[str | None, int | None], int] = Recent(8192)  # when each was first open
        self._connections: Recent[object, dict[str, Span]] = Recent(8192)
        self._lookups: Recent[object, dict[str, Span]] = Recent(8192)

    def add(self, flow: FlowState) -> None:
        client, server = flow.ends()
        addresses, request, reply = addresses_of(client, server), client.first, server.first
        if not addresses or not addresses.dst or not request or not reply:
            return
        if server.tcp and (server.tcp.syn or server.tcp.is_past_handshake):
            if reply.time_ns < self._services.get(service := addresses[3:], reply.time_ns + 1):
                self._services.keep(service, reply.time_ns)
            if server.tcp.syn and client.sender:
                key = request.host, client.sender.pid, addresses.dport
                _extend(self._connections, key, addresses.dst, request.time_ns)
        elif (lookup := lookup_of(client, server)) and lookup.name and lookup.result == "NOERROR":
            name = lookup.name.lower()
            _extend(self._lookups, _asker(client, addresses, name), name, request.time_ns)

    def was_open_before(self, addresses: Flow, time_ns: int) -> bool:
        return self._services.get(addresses[3:], time_ns) < time_ns

    def connections_of(self, host: str, pid: int, port: int | None) -> dict[str, Span]:
        """When that process has connected to the port, by address."""
        return self._connections.get((host, pid, port), {})

    def lookups_like(self, client: Direction, addresses: Flow, name: str) -> dict[str, Span]:
        """When that client has resolved names with the same first label, by name."""
        return self._lookups.get(_asker(client, addresses, name), {})


def _asker(client: Direction, addresses: Flow, name: str) -> object:
    return addresses.src, client.sender and client.sender.pid, name.partition(".")[0]


def _extend(table: Recent[object, dict[str, Span]], key: object, name: str, time_ns: int) -> None:
    spans = table.get(key) or table.keep(key, {})
    first_ns, last_ns = spans.pop(name, (time_ns, time_ns))
    spans[name] = Span(min(first_ns, time_ns), max(last_ns, time_ns))
    if len(spans) > _MAX_ALIKE:
        del spans[next(iter(spans))]
