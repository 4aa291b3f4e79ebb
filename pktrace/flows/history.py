"""What a failure is compared with: the flows that were answered, routers that advertised, DHCP's clients."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Optional, TypeVar

from pktrace.flows.dhcp import Askers
from pktrace.flows.state import Direction, FlowState, Protocol, addresses_of, lookup_of
from pktrace.model import CAPTURED, Flow, Packet, Verdict
from pktrace.packets.tables import Recent
from pktrace.subsystems.link.advertisements import router_lifetime

K = TypeVar("K")
V = TypeVar("V")

_MAX_ALIKE = 16
_MAX_MEMBERS = 64
_LINK_HEADER = 14
Service = tuple[Optional[str], Optional[int]]  # an address and a port


class Span(NamedTuple):
    first_ns: int
    last_ns: int


class Advertisement(NamedTuple):
    """Of a router, as it ended in one namespace."""

    router: str | None
    lifetime: int
    verdict: Verdict


class History:
    def __init__(self) -> None:
        self._services: Recent[Service, Span] = Recent(8192)  # when each was open
        self._backends: Recent[object, dict[Service, None]] = Recent(4096)
        self._types: Recent[object, dict[str, None]] = Recent(8192)  # by server, and by server and name
        self._sizes: Recent[object, int] = Recent(4096)
        self._families: Recent[object, Service] = Recent(8192)
        self._advertisements: Recent[object, dict[object, Advertisement]] = Recent(4096)
        self._connections: Recent[object, dict[str, Span]] = Recent(8192)
        self._lookups: Recent[object, dict[str, Span]] = Recent(8192)
        self.dhcp = Askers()

    def add(self, flow: FlowState) -> None:
        client, server = flow.ends()
        addresses, request, reply = addresses_of(client, server), client.first, server.first
        if not addresses or not addresses.dst or not request or not reply:
            return
        if server.tcp and (server.tcp.syn or server.tcp.is_past_handshake):
            first_ns, last_ns = self._services.get(service := addresses[3:], (reply.time_ns, 0))
            accepted_ns = reply.time_ns if server.tcp.syn else 0
            self._services.keep(service, Span(min(first_ns, reply.time_ns), max(last_ns, accepted_ns)))
            if server.tcp.syn and (caller := caller_of(client)):
                key = request.host, caller, addresses.dport
                _extend(self._connections, key, addresses.dst, request.time_ns)
        elif (lookup := lookup_of(client, server)) and lookup.name and lookup.result == "NOERROR":
            name = lookup.name.lower()
            _extend(self._lookups, _asker(client, addresses, name), name, request.time_ns)
            for scope in ((addresses.dst, name), addresses.dst) if lookup.type else ():
                _add(self._types, scope, str(lookup.type), None)
        elif (
            server.tcp
            or flow.protocol is Protocol.OTHER
            or flow.stray_reply
            or reply.answers_in_vain(request)
        ):
            return
        self._add_sibling(request.host, client, server, addresses)

    def _add_sibling(self, host: str, client: Direction, server: Direction, addresses: Flow) -> None:
        if backend := backend_of(client, addresses):
            _add(self._backends, (addresses.proto, addresses[3:]), backend, None)
        if not client.tcp:
            key = addresses._replace(sport=None)
            self._sizes.keep(key, max(size_of(client), self._sizes.get(key, 0)))
        for pair in _pairs(host, client, server, addresses):
            self._families.keep((pair, _is_ipv6(addresses)), addresses[3:])

    def add_advertisement(self, packets: Sequence[Packet]) -> None:
        """Each router's latest is kept, for each device that it reached."""
        for packet in packets:
            verdict, headers = packet.verdict, packet.last_headers
            is_its_own = (
                bool(packets[0].legs) and packets[0].sender and packets[0].legs[0].netns == verdict.netns
            )
            if headers and not is_its_own and (verdict.cause == "kernel" or verdict.kind == "dropped"):
                found = Advertisement(headers.flow.src, router_lifetime(headers), verdict)
                _add(self._advertisements, (packet.host, verdict.netns), (found.router, verdict.dev), found)

    def advertisements_in(self, host: str, netns: str | None) -> list[Advertisement]:
        return list(self._advertisements.get((host, netns), {}).values())

    def was_open_before(self, addresses: Flow, time_ns: int) -> bool:
        return (span := self._services.get(addresses[3:])) is not None and span.first_ns < time_ns

    def was_open_after(self, addresses: Flow, time_ns: int) -> bool:
        """Whether it has accepted a new connection since."""
        return (span := self._services.get(addresses[3:])) is not None and span.last_ns > time_ns

    def backends_of(self, addresses: Flow) -> Collection[Service]:
        """Those that have answered for that address and port."""
        return self._backends.get((addresses.proto, addresses[3:]), ())

    def types_answered(self, addresses: Flow, name: str) -> Collection[str]:
        return self._types.get((addresses.dst, name.lower()), ())

    def has_answered_type(self, addresses: Flow, kind: str) -> bool:
        """For any name."""
        return kind in self._types.get(addresses.dst, ())

    def largest_answered(self, addresses: Flow) -> int | None:
        """Of the pings or first datagrams between those two."""
        return self._sizes.get(addresses._replace(sport=None))

    def in_the_other_family(self, host: str, client: Direction, server: Direction) -> Service | None:
        """What has answered on that port, if nothing has in this flow's own family."""
        addresses = addresses_of(client, server)
        for pair in _pairs(host, client, server, addresses) if addresses else ():
            is_ipv6 = bool(addresses and _is_ipv6(addresses))
            if (pair, is_ipv6) not in self._families and (other := self._families.get((pair, not is_ipv6))):
                return other
        return None

    def connections_of(self, host: str, caller: object, port: int | None) -> dict[str, Span]:
        """When that caller has connected to the port, by address."""
        return self._connections.get((host, caller, port), {})

    def lookups_like(self, client: Direction, addresses: Flow, name: str) -> dict[str, Span]:
        """When that client has resolved names with the same first label, by name."""
        return self._lookups.get(_asker(client, addresses, name), {})


def caller_of(client: Direction) -> object:
    """Its pid. A capture knows no process, so there its address stands in."""
    if client.first and client.first.fate == CAPTURED:
        return client.first.headers.flow.src
    return client.sender and client.sender.pid


def backend_of(client: Direction, addresses: Flow) -> Service | None:
    """Where the client's packets were sent instead, by the last translation of their destination."""
    changes = (change for route, _ in client.routes for place in route.places for change in place.changes)
    rewritten = [each.after for each in changes if each.kind == "rewrite" and isinstance(each.after, Flow)]
    return rewritten[-1][3:] if rewritten and rewritten[-1][3:] != addresses[3:] else None


def size_of(client: Direction) -> int:
    """Of its first packet, with the IP header."""
    return client.first.headers.length - _LINK_HEADER if client.first else 0


def _is_ipv6(addresses: Flow) -> bool:
    return ":" in (addresses.dst or "")


def _pairs(host: str, client: Direction, server: Direction, addresses: Flow) -> list[object]:
    """Addresses of two families cannot be compared. The namespaces of both ends stand in, or the process."""
    port, pairs = (host, addresses.proto.removesuffix("v6"), addresses.dport), list[object]()
    end = client.first.verdict if client.first else None
    there = server.netns(client) or (end.netns if end and end.cause == "no-socket" else None)
    if there and (here := client.netns(server)):
        pairs.append((port, here, there))
    if client.sender and addresses.proto == "tcp":  # a resolver's servers have nothing to do with each other
        pairs.append((port, client.sender.pid))
    return pairs


def _add(table: Recent[object, dict[K, V]], key: object, member: K, value: V) -> None:
    members = table.get(key) or table.keep(key, {})
    members.pop(member, None)
    members[member] = value
    if len(members) > _MAX_MEMBERS:
        del members[next(iter(members))]


def _asker(client: Direction, addresses: Flow, name: str) -> object:
    return addresses.src, client.sender and client.sender.pid, name.partition(".")[0]


def _extend(table: Recent[object, dict[str, Span]], key: object, name: str, time_ns: int) -> None:
    spans = table.get(key) or table.keep(key, {})
    first_ns, last_ns = spans.pop(name, (time_ns, time_ns))
    spans[name] = Span(min(first_ns, time_ns), max(last_ns, time_ns))
    if len(spans) > _MAX_ALIKE:
        del spans[next(iter(spans))]
