"""Finds each family's conversation, under any of the addresses that NAT gave it, and enters it there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from pktrace.analysis import headers as header_bytes
from pktrace.analysis.conversations import losses, waits, ways
from pktrace.analysis.conversations.hosts import Hosts
from pktrace.analysis.conversations.sent import Sent, is_request, what
from pktrace.analysis.conversations.talk import (
    MAX_PINGS,
    MAX_WAYS,
    Route,
    Side,
    Talk,
)
from pktrace.analysis.conversations.troubles import Trouble, Wait
from pktrace.analysis.tables import Recent
from pktrace.model import Flow, Headers, Packet, Stop
from pktrace.subsystems.routine import was_resent_in_vain
from pktrace.subsystems.skb import ORIGINS

Key = tuple[Any, ...]  # a Flow; for DNS, with the query's id after it
CROWD = 512  # open conversations
_MAX_KEYS = 32
_NO_FLOW = Flow("unknown")


def _key(flow: Flow, headers: Headers) -> Key:
    if headers.dns:
        return (*flow, headers.dns.id)
    if headers.info.startswith("echo"):  # its id stands in for the client's port
        number = int.from_bytes(headers.frame[headers.transport_at + 4 : headers.transport_at + 6], "big")
        return flow._replace(sport=number) if is_request(headers) else flow._replace(dport=number)
    return flow


def _reverse(key: Key) -> Key:
    return (key[0], key[3], key[4], key[1], key[2], *key[5:])


def _kind(headers: Headers) -> str:
    if headers.dns:
        return "dns"
    if headers.info.startswith("echo"):
        return "ping"
    is_listed = headers.flow.sport is not None and headers.flow.proto in ("tcp", "udp")
    return headers.flow.proto if is_listed else "other"


def _inside(line: Sequence[Packet]) -> tuple[Headers | None, list[Key]]:
    """Its first headers outside any tunnel, and its keys before and after each rewrite."""
    first, last = line[0].headers, line[-1].last_headers
    if not first or not last:
        return first, [_key(first.flow, first)] if first else []
    if first.inner:
        first = header_bytes.inner(first)
    keys, depth = [_key(first.flow, first)], 0
    for change in (change for packet in line for change in packet.changes):
        if not isinstance(change.after, Flow):
            continue
        depth += {"encapsulate": 1, "decapsulate": -1}.get(change.kind, 0)
        if depth < 0 and change.after != first.flow and not last.inner:  # it came encrypted
            first, keys = last, []
        depth = max(depth, 0)
        if not depth and change.after.proto == first.flow.proto:
            keys.append(_key(change.after, last if change.after == last.flow else first))
    for packet in line[1:]:  # another host, or a relative, may have seen it translated
        if (
            not depth
            and (seen := packet.headers)
            and not seen.inner
            and _kind(seen) == _kind(first) != "other"
        ):
            keys.append(_key(seen.flow, seen))
    return first, keys or [_key(first.flow, first)]


class Index:
    """`close` gets a conversation whose addresses a new one has taken over."""

    def __init__(
        self, hosts: Hosts, close: Callable[[Talk], None], overflow: Callable[[Trouble], None]
    ) -> None:
        self.talks: dict[Talk, None] = {}
        self.sides: dict[Key, Side] = {}
        self.all_drops = False
        self._hosts, self._close, self._overflow = hosts, close, overflow
        self._last_id = 0
        self._queries: Recent[Key, Key] = Recent(4096)  # the latest of each flow: an ICMP error has no DNS id
        self._places: Recent[object, tuple[object, tuple[Stop, ...]]] = Recent(1024)

    def remove(self, talk: Talk) -> None:
        del self.talks[talk]
        for key in talk.keys:
            if (side := self.sides.get(key)) and side.talk is talk:
                del self.sides[key]

    def _side(self, keys: Sequence[Key], kind: str, is_lost: bool = False) -> Side:
        """NAT may give a new conversation an older one's addresses. It takes them unless it is dropped."""
        side = self.sides.get(keys[0])
        if side and len(keys) == 1:
            return side
        for other in () if side else filter(None, map(self.sides.get, keys[1:])):
            if not other.first or _key(other.first.headers.flow, other.first.headers) in keys:
                side = other
        is_new = side is None
        if side is None:
            talk = Talk(kind, self._overflow, is_crowded=len(self.talks) >= CROWD)
            self.talks[talk], side = None, talk.sides[0]
        for key in keys:
            if (key not in self.sides or (is_new and not is_lost)) and len(side.talk.keys) < _MAX_KEYS:
                self.sides[_reverse(key)], self.sides[key] = side.other, side
                side.talk.keys += (key, _reverse(key))
        return side

    def add(self, packets: Sequence[Packet]) -> None:
        line = ways.lineage(packets)
        headers, keys = _inside(line)
        side = self._side(
            keys or [_NO_FLOW], _kind(headers) if headers else "other", line[-1].verdict.kind == "dropped"
        )
        if headers:
            if (
                side.tcp
                and (syn := side.tcp.syn)
                and "S" in headers.info
                and _starts_anew(syn.headers, headers)
            ):
                self._close(side.talk)
                side = self._side(keys, "tcp")
            elif headers.dns and not headers.dns.result:
                self._queries.keep(keys[0][:5], keys[0])
                self._queries.keep(keys[-1][:5], keys[-1])
            self._enter(side, line, _sent(line, headers))
        self._add_troubles(side, packets, headers)

    def add_error(self, packets: Sequence[Packet], quoted: Headers) -> None:
        """An ICMP error belongs to the conversation that it quotes."""
        line, key = ways.lineage(packets), _key(quoted.flow, quoted)
        side = self._side([self._queries.get(key, key)], _kind(quoted))
        assert line[0].headers
        sent = _sent(line, line[0].headers)
        side.quoted, side.last_ns = side.quoted or quoted.flow, max(side.last_ns, sent.time_ns)
        if not side.error or (side.error.is_lost and not sent.is_lost):
            side.error = sent
        if len(side.talk.steps) < side.talk.max_steps:
            side.talk.steps.append((side.other, sent))
        self._add_route(side.other, line, sent)
        self._add_troubles(side.other, packets, None, is_error=True)

    def _enter(self, side: Side, line: Sequence[Packet], sent: Sent) -> None:
        talk, root, verdict = side.talk, line[0], sent.verdict
        if not talk.id and talk.kind != "other" and self._is_of_note(line[-1]):
            talk.id = self._last_id = self._last_id + 1
        if root.links and any(link.kind == "continues" for link in root.links):
            return  # it was counted on the host that it came from
        # Through a VPN or a virtual machine, a packet that left this host may come into it again.
        is_seen_again = bool(side.first and side.first.is_local and not sent.is_local)
        side.packets += not is_seen_again
        side.lost = min(side.lost + sent.is_lost, side.packets)
        side.sender = side.sender or sent.sender
        if not side.first or sent.time_ns < side.first.time_ns:
            side.first = sent
        if sent.time_ns >= side.last_ns:
            side.last, side.last_ns = sent, sent.time_ns
        if not side.views and any(packet.matched for packet in line):
            seen = (root.headers, line[-1].last_headers)
            side.views = tuple(each for each in seen if each and _kind(each) == talk.kind and not each.inner)
        if verdict.socket and verdict.kind != "dropped" and (verdict.socket.process or not side.receiver):
            side.receiver = verdict
        if len(talk.steps) < talk.max_steps:
            talk.steps.append((side, sent))
        is_resent = bool(root.links) and any(link.kind == "retransmits" for link in root.links)
        if side.tcp:
            side.tcp.add(sent, is_resent)
            is_resent |= side.tcp.syns > 1 and "S" in sent.headers.info
        elif talk.kind == "ping":
            _pair_ping(talk, sent)
        is_resent |= talk.kind == "dns" and side.packets > 1 and bool(is_request(sent.headers))
        talk.retransmissions += is_resent and not is_seen_again
        self._add_route(side, line, sent)
        if (
            not side.routing
            and verdict.kind in ("delivered", "sent")
            and not sent.is_lost
            and not sent.is_answer
        ):
            side.routing = ways.routing(line)

    def _is_of_note(self, packet: Packet) -> bool:
        return self.all_drops or not packet.verdict.routine or was_resent_in_vain(packet)

    def _add_route(self, side: Side, line: Sequence[Packet], sent: Sent) -> None:
        packet, verdict, part = line[0], sent.verdict, what(sent.headers)
        if len(line) == 1 and packet.legs is side.legs and verdict is side.verdict:
            route = side.route
        else:
            fate = sent.fate
            is_ended = sent.is_lost or fate in ("pending", "unknown")
            key = (self._places_of(line), is_ended)
            route = side.routes.get(key) or Route(part, fate if is_ended or fate == "sent" else "delivered")
            if len(side.routes) < MAX_WAYS:
                side.routes[key] = route
            if len(line) == 1 and not is_ended and verdict.kind != "dropped" and not verdict.unread:
                side.legs, side.verdict, side.route = packet.legs, verdict, route
        route.packets += 1
        route.first_ns = min(route.first_ns, sent.time_ns)
        if route.what != part:
            route.what = ""

    def _places_of(self, line: Sequence[Packet]) -> tuple[Stop, ...]:
        if len(line) > 1 or line[0].changes:
            return ways.places(line)
        key = (id(line[0].legs), line[0].host)
        return (self._places.get(key) or self._places.keep(key, (line[0].legs, ways.places(line))))[1]

    def _add_troubles(
        self, side: Side, packets: Sequence[Packet], headers: Headers | None, is_error: bool = False
    ) -> None:
        for packet in packets:
            verdict, offsets = packet.verdict, packet.offsets_ns
            is_stuck = verdict.kind == "pending" and verdict.cause not in ("in-flight", "queued")
            is_dropped = verdict.kind == "dropped" and self._is_of_note(packet)
            if is_dropped or verdict.cause == "never-arrived":
                trouble = losses.of_packet(packet, headers)
                trouble.is_of_an_error = is_error
                side.suffer(trouble)
            elif is_stuck and offsets:
                since_ns, now_ns = packet.time_ns, self._hosts[packet.host].now_ns
                side.wait(Wait(losses.of_packet(packet, headers), since_ns, now_ns, waits.STUCK_NS))
            is_long = offsets and offsets[-1] - offsets[0] >= waits.SHORTEST_NS
            if is_long or verdict.unread or verdict.cause == "queued":
                for wait in waits.in_queues(packet, self._hosts[packet.host]):
                    side.wait(wait)


def _sent(line: Sequence[Packet], headers: Headers) -> Sent:
    root, last = line[0], line[-1]
    leg = root.legs[0] if root.legs else None
    return Sent(
        id=root.id,
        host=root.host,
        time_ns=root.time_ns,
        end_ns=last.time_ns + (last.offsets_ns[-1] if last.offsets_ns else 0),
        headers=headers,
        verdict=last.verdict,
        sender=root.sender,
        is_local=bool(root.sender or (leg and leg.functions and leg.functions[0] in ORIGINS)),
        is_answer=bool(root.links) and any(link.kind == "answers" for link in root.links),
        first_leg=leg,
        is_complete=last.complete,
        is_lost=last.verdict.cause == "never-arrived"
        or (
            last.verdict.kind == "dropped"
            and not last.verdict.routine
            and last.verdict.cause != "tcp-duplicate"
        ),
    )


def _starts_anew(earlier: Headers, syn: Headers) -> bool:
    return "A" not in earlier.info + syn.info and earlier.tcp_seq != syn.tcp_seq


def _pair_ping(talk: Talk, sent: Sent) -> None:
    at = sent.headers.transport_at + 6
    number, request = sent.headers.frame[at : at + 2], sent if is_request(sent.headers) else None
    if number in talk.pings and (talk.pings[number] is None) != (request is None):
        if earlier := talk.pings.pop(number) or request:
            talk.round_trip_ns = max(talk.round_trip_ns, abs(sent.time_ns - earlier.time_ns))
    elif len(talk.pings) < MAX_PINGS and not (request and sent.is_lost):
        talk.pings[number] = request
