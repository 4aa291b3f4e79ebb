"""Finds each family's flow, under any of the addresses that NAT gave it, and enters it there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from pktrace.flows.paths import Path, Paths, lineage_of
from pktrace.flows.state import (
    MAX_ROUTES,
    MAX_STEPS,
    SHORTEST_PAUSE_NS,
    Direction,
    FlowState,
    Pause,
    Protocol,
    RouteUse,
    StrayReply,
)
from pktrace.flows.summary import PacketSummary, is_request, role_of
from pktrace.model import CAPTURED, Family, Flow, Headers, Packet
from pktrace.packets import headers as header_bytes
from pktrace.packets.repeats import Run
from pktrace.packets.tables import Recent
from pktrace.subsystems.core.routine import was_resent_in_vain
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.subsystems.link.neighbour import subject_of
from pktrace.wire import ACK, PINGS, SYN

Key = tuple[Any, ...]  # a Flow; for DNS, with the query's id after it
CROWD = 512  # open flows
_MAX_KEYS = 32
_NO_KEYS: list[Key] = [Flow("unknown")]
_PROTOCOLS = {"tcp": Protocol.TCP, "udp": Protocol.UDP}


class Entry(NamedTuple):
    """A flow, as one of its directions sees it."""

    flow: FlowState
    sender: Direction
    receiver: Direction


def _key(flow: Flow, headers: Headers) -> Key:
    if headers.dns:
        return (*flow, headers.dns.id)
    if (message := headers.message) is None:
        return flow
    if message in PINGS:  # its id stands in for the client's port
        number = int.from_bytes(headers.frame[headers.transport_at + 4 : headers.transport_at + 6], "big")
        return flow._replace(sport=number) if is_request(headers) else flow._replace(dport=number)
    if address := subject_of(headers):  # a solicitation goes to a group, and is answered by its target
        return flow._replace(dst=address) if is_request(headers) else flow._replace(src=address)
    return flow


def _protocol(headers: Headers) -> Protocol:
    if headers.flow.sport is None:
        return Protocol.PING if headers.message in PINGS else Protocol.OTHER
    return Protocol.DNS if headers.dns else _PROTOCOLS.get(headers.flow.proto, Protocol.OTHER)


def _innermost(lineage: Sequence[Packet]) -> tuple[Headers | None, list[Key]]:
    """Its first headers inside any tunnel, and its keys before and after each rewrite."""
    first, last = lineage[0].headers, lineage[-1].last_headers
    if not first or not last or not (first.inner or lineage[0].changes or len(lineage) > 1):
        return first, [_key(first.flow, first)] if first else _NO_KEYS
    if first.inner:
        first = header_bytes.inner(first)
    keys, depth = [_key(first.flow, first)], 0
    for change in (change for packet in lineage for change in packet.changes):
        if not isinstance(change.after, Flow):
            continue
        depth += {"encapsulate": 1, "decapsulate": -1}.get(change.kind, 0)
        if depth < 0 and change.after != first.flow and not last.inner:  # it came encrypted
            first, keys = last, []
        depth = max(depth, 0)
        if not depth and change.after.proto == first.flow.proto:
            keys.append(_key(change.after, last if change.after == last.flow else first))
    # Another host, or a relative, may have seen it translated.
    for seen in () if depth else filter(None, (packet.headers for packet in lineage[1:])):
        if not seen.inner and _protocol(seen) is _protocol(first) is not Protocol.OTHER:
            keys.append(_key(seen.flow, seen))
    return first, keys or [_key(first.flow, first)]


def counts_as_drop(packet: Packet, all_drops: bool) -> bool:
    """A needless retransmission is routine by itself, but belongs to the story of its connection."""
    verdict = packet.verdict
    return verdict.kind == "dropped" and (all_drops or not verdict.routine or was_resent_in_vain(packet))


class FlowTable:
    """`close` gets a flow whose addresses a new one has taken over."""

    def __init__(self, close: Callable[[FlowState], None], *, all_drops: bool) -> None:
        self.flows: dict[FlowState, None] = {}
        self.answered: list[FlowState] = []  # those whose second direction has begun; the caller empties it
        self._entries: dict[Key, Entry] = {}
        self._close, self._all_drops = close, all_drops
        self._last_id = 0
        self._queries: Recent[Key, Key] = Recent(4096)  # the latest of each flow: an ICMP error has no DNS id
        self._requests: Recent[Key, Key] = Recent(4096)  # over UDP, by their keys without the address asked
        self._paths = Paths()
        self._alive: dict[int, Direction] = {}

    def remove(self, flow: FlowState) -> None:
        del self.flows[flow]
        for key in flow.keys:
            if (entry := self._entries.get(key)) and entry.flow is flow:
                del self._entries[key]
        for number in (*flow.directions[0].alive, *flow.directions[1].alive):
            self._alive.pop(number, None)

    def count_repeat(self, family: Family, longest_ns: int) -> bool:
        """Most packets of a busy trace are datagrams like the one before. Whether it was one, and is done.

        One that took `longest_ns` or more is not. `add` gives the same counts.
        """
        packet = family.packets[0]
        headers = packet.headers
        if not headers or not (entry := self._entries.get(headers.flow)):
            return False
        sender = entry.sender
        if packet.verdict is not sender.verdict or packet.legs is not sender.legs or sender.alive:
            return False
        if sender.packets <= MAX_STEPS or len(family.packets) > 1 or packet.offsets_ns[-1] >= longest_ns:
            return False
        if packet.run and packet.run.packets:
            return False
        count, last = 1, packet
        if type(family) is Run:
            if any(log.offsets[-1] >= longest_ns for log in family.logs):
                return False
            count, last = 1 + len(family.logs), family.build(family.logs[-1]).packets[0]
        sender.packets += count
        sender.payload += count * headers.payload_length
        sender.use.packets += count
        sender.last_ns = sender.passed_ns = max(sender.last_ns, last.time_ns)
        return True

    def add(self, packets: Sequence[Packet]) -> tuple[Entry, PacketSummary | None]:
        """For a family that has ended, or is still alive at the end of the trace."""
        if self._alive and (direction := self._alive.pop(packets[0].id, None)):
            del direction.alive[packets[0].id]
        lineage = lineage_of(packets)
        headers, keys = _innermost(lineage)
        entry = self._entries.get(keys[0]) if len(keys) == 1 else None
        if not entry and headers and headers.flow.proto == "udp" and keys[0] not in self._entries:
            if stray := self._add_stray_reply(lineage, headers, keys):
                return stray
            self._remember_request(keys)
        entry = entry or self._entry(keys, headers, lineage[-1].verdict.kind == "dropped")
        if not headers:
            return entry, None
        if headers.tcp_flags & SYN and _starts_anew(entry.sender, headers):
            self._close(entry.flow)
            entry = self._entry(keys, headers)
        elif headers.dns and not headers.dns.result:
            self._queries.keep(keys[0][:5], keys[0])
            self._queries.keep(keys[-1][:5], keys[-1])
        path = self._paths.of(lineage)
        summary = PacketSummary(lineage, headers, path.starts_locally)
        self._enter(entry, lineage, summary, path)
        return entry, summary

    def _remember_request(self, keys: Sequence[Key]) -> None:
        for key in (keys[0], keys[-1]):
            self._requests.keep(key[:3] + key[4:], key)

    def _add_stray_reply(
        self, lineage: Sequence[Packet], headers: Headers, keys: Sequence[Key]
    ) -> tuple[Entry, PacketSummary] | None:
        """Enters it into the flow of a request, if it mirrors that in all but the address that was asked."""
        key = keys[0]
        request = self._requests.get((key[0], key[3], key[4], key[2], *key[5:]))
        if not request or not (asker := self._entries.get(request)) or is_request(headers):
            return None
        path = self._paths.of(lineage)
        reply = PacketSummary(lineage, headers, path.starts_locally)
        if not (stray := _as_a_stray_reply(reply, asker, request)):
            return None
        flow, client, server = asker
        flow.stray_reply, self._entries[key] = stray, Entry(flow, server, client)
        self._entries[_reversed(key)] = asker
        flow.keys += (key, _reversed(key))
        self._enter(self._entries[key], lineage, reply, path)
        return self._entries[key], reply

    def add_alive(self, packets: Sequence[Packet], entry: Entry | None = None) -> Entry:
        """Keeps a family at hand that has not ended. It counts for nothing else until `add`."""
        if entry is None:
            headers, keys = _innermost(lineage_of(packets))
            entry = self._entry(keys, headers)
        if earlier := self._alive.get(packets[0].id):
            del earlier.alive[packets[0].id]
        entry.sender.alive[packets[0].id], self._alive[packets[0].id] = packets, entry.sender
        return entry

    def add_error(self, packets: Sequence[Packet], quoted: Headers) -> tuple[Entry, PacketSummary]:
        """An ICMP error belongs to the flow that it quotes, and goes the other way."""
        if direction := self._alive.pop(packets[0].id, None):
            del direction.alive[packets[0].id]
        lineage, key = lineage_of(packets), _key(quoted.flow, quoted)
        flow, sender, receiver = self._entry([self._queries.get(key, key)], quoted)
        assert lineage[0].headers
        path = self._paths.of(lineage)
        error = PacketSummary(lineage, lineage[0].headers, path.starts_locally)
        sender.quoted, sender.last_ns = sender.quoted or quoted.flow, max(sender.last_ns, error.time_ns)
        if not sender.error or (sender.error.is_lost and not error.is_lost):
            sender.error = error
        if len(flow.steps) < flow.max_steps:
            flow.steps.append((receiver, error))
        _use_route(receiver, error, path)
        return Entry(flow, receiver, sender), error

    def _entry(self, keys: Sequence[Key], headers: Headers | None, is_lost: bool = False) -> Entry:
        """NAT may give a new flow an older one's addresses. It takes them unless it is dropped."""
        entries = self._entries
        entry = entries.get(keys[0])
        for other in () if entry or len(keys) == 1 else filter(None, map(entries.get, keys[1:])):
            first = other.sender.first
            if not first or _key(first.headers.flow, first.headers) in keys:
                entry = other
        is_new = entry is None
        if entry is None:
            flow = FlowState(_protocol(headers) if headers else Protocol.OTHER, len(self.flows) >= CROWD)
            self.flows[flow], entry = None, Entry(flow, *flow.directions)
        flow, sender, receiver = entry
        for key in keys:
            if (key not in entries or (is_new and not is_lost)) and len(flow.keys) < _MAX_KEYS:
                reverse = _reversed(key)
                entries[reverse], entries[key] = Entry(flow, receiver, sender), entry
                flow.keys += (key, reverse)
        return entry

    def _enter(self, entry: Entry, lineage: Sequence[Packet], packet: PacketSummary, path: Path) -> None:
        (flow, sender, receiver), root, verdict = entry, lineage[0], packet.verdict
        if not flow.id and self._is_a_conversation(flow, lineage[-1]):
            flow.id = self._last_id = self._last_id + 1
        if root.links and any(link.kind == "continues" for link in root.links):
            return  # it was counted on the host that it came from
        first, time_ns = sender.first, packet.time_ns
        # Through a VPN or a virtual machine, a packet that left this host may come into it again.
        is_seen_again = first is not None and first.is_local and not packet.is_local
        if not is_seen_again:
            sender.packets += 1
            sender.payload += packet.headers.payload_length
            if packet.run:
                sender.packets += packet.run.packets
                sender.payload += packet.run.bytes
        if flow.pause or time_ns - sender.passed_ns >= SHORTEST_PAUSE_NS:
            _note_pause(entry, lineage, packet, path)
        if flow.stray_reply and packet.headers.flow.dst == flow.stray_reply.packet.headers.flow.src:
            flow.stray_reply = None  # that address was asked too, and its reply was reported first
        if packet.is_lost:
            sender.lost = min(sender.lost + 1, sender.packets)
        elif time_ns > sender.passed_ns and verdict.kind != "pending":
            if not sender.passed_ns and receiver.passed_ns:
                self.answered.append(flow)
            sender.passed_ns, sender.path = time_ns, path
        if not first or time_ns < first.time_ns:
            sender.first, sender.lineage = packet, lineage if len(self.flows) < CROWD else ()
        if time_ns >= sender.last_ns or not sender.last:
            sender.last, sender.last_ns = packet, max(time_ns, sender.last_ns)
        sender.sender = sender.sender or packet.sender
        if packet.code and not is_seen_again:
            sender.add_code(packet)
        if not sender.views and any(each.matched for each in lineage):
            seen = filter(None, (root.headers, lineage[-1].last_headers))
            sender.views = tuple(each for each in seen if _protocol(each) is flow.protocol and not each.inner)
        if verdict.socket and verdict.kind != "dropped" and (verdict.socket.process or not sender.receiver):
            sender.receiver = verdict
        if len(flow.steps) < flow.max_steps:
            flow.steps.append((sender, packet))
        if sender.tcp and receiver.tcp:
            flow.retransmissions += sender.tcp.add(packet, receiver.tcp, is_seen_again)
        elif flow.pings:
            flow.pings.add(packet)
        elif flow.protocol is Protocol.DNS:
            flow.retransmissions += (
                sender.packets > 1 and not is_seen_again and bool(is_request(packet.headers))
            )
        use = _use_route(sender, packet, path)
        if verdict.kind in ("delivered", "sent") and not packet.is_lost:
            if not sender.routing and not packet.is_answer and _shows_its_routes(lineage):
                sender.routing = path.routing
            if flow.protocol is Protocol.UDP and len(lineage) == 1 and not verdict.unread:
                sender.legs, sender.verdict, sender.use = root.legs, verdict, use

    def _is_a_conversation(self, flow: FlowState, packet: Packet) -> bool:
        if flow.protocol is Protocol.OTHER or (packet.context == "handshake" and not packet.matched):
            return False
        return not packet.verdict.routine or counts_as_drop(packet, self._all_drops)


def _reversed(key: Key) -> Key:
    return (key[0], key[3], key[4], key[1], key[2], *key[5:])


def _as_a_stray_reply(reply: PacketSummary, asker: Entry, request: Key) -> StrayReply | None:
    """Peers with equal ports, and a server that sends to several clients, only look like that."""
    _, _, sport, asked, dport, *_ = request
    client, first = asker.sender, asker.sender.first
    if not first or not client.passed_ns or asker.receiver.packets or may_reach_many(asked):
        return None
    if reply.host == first.host and reply.time_ns < first.time_ns:
        return None
    is_own = bool(reply.is_local and client.receiver and client.receiver.netns == reply.netns)
    if first.headers.dns:
        is_its_reply = bool(is_request(first.headers)) and (is_own or reply.is_lost or reply.fate == CAPTURED)
    else:
        is_its_reply = sport != dport if is_own else reply.is_lost and sport > dport
    return StrayReply(reply, asked, is_own) if is_its_reply else None


def _note_pause(entry: Entry, lineage: Sequence[Packet], packet: PacketSummary, path: Path) -> None:
    (flow, sender, receiver), pause = entry, entry.flow.pause
    if pause and pause.since_ns < packet.time_ns < pause.packet.time_ns:
        pause.narrow(sender, receiver, packet, path, all(each.complete for each in lineage))
    elif packet.time_ns - max(sender.sent_ns, receiver.sent_ns) >= SHORTEST_PAUSE_NS:
        has_begun = sender.path or receiver.path
        if has_begun and (not pause or pause.may_be_replaced):
            flow.pause = Pause(sender, receiver, packet, path, all(each.complete for each in lineage))


def _shows_its_routes(lineage: Sequence[Packet]) -> bool:
    """Not where a hop may be missing, or a program may have steered it past the routes."""
    return all(packet.complete and not packet.programs for packet in lineage)


def _use_route(sender: Direction, packet: PacketSummary, path: Path) -> RouteUse:
    kind = packet.verdict.kind
    ends_early = packet.is_lost or kind == "pending" or kind == "unknown"
    use = sender.routes.get(key := (path.route, ends_early))
    if use is None:
        use = RouteUse(
            role_of(packet.headers),
            packet.fate if ends_early or packet.verdict.is_on_its_way else "delivered",
        )
        if len(sender.routes) < MAX_ROUTES:
            sender.routes[key] = use
    elif use.role and use.role != role_of(packet.headers):
        use.role = ""
    use.packets += 1 + packet.run.packets if packet.run else 1
    if packet.time_ns < use.first_ns:
        use.first_ns = packet.time_ns
    return use


def _starts_anew(sender: Direction, syn: Headers) -> bool:
    """Whether it opens another connection on the same ports."""
    earlier = sender.tcp.syn.headers if sender.tcp and sender.tcp.syn else None
    return bool(earlier and not (earlier.tcp_flags | syn.tcp_flags) & ACK and earlier.tcp_seq != syn.tcp_seq)
