"""Filters for exactly one frame and for its answers, made from its own bytes."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.filter import tree
from pktrace.filter.interpret.dissect import Frame, NotCaptured
from pktrace.filter.protocols import HeaderTable
from pktrace.filter.ranges import Ranges
from pktrace.filter.tree import Node, Tree


class _Span(NamedTuple):
    offset: int
    size: int
    format: str = "number"


_PORTS = {"sport": _Span(0, 2), "dport": _Span(2, 2)}
_MESSAGE = {"type": _Span(0, 1), "id": _Span(4, 2), "seq": _Span(6, 2)}
# Only fields that no router changes, so that the filter need not run at every function.
_SPANS = {
    "Ether": {"dst": _Span(0, 6, "mac"), "src": _Span(6, 6, "mac"), "type": _Span(12, 2)},
    "ARP": {"op": _Span(6, 2), "psrc": _Span(14, 4, "ip"), "pdst": _Span(24, 4, "ip")},
    "IP": {"id": _Span(4, 2), "proto": _Span(9, 1), "src": _Span(12, 4, "ip"), "dst": _Span(16, 4, "ip")},
    "IPv6": {"plen": _Span(4, 2), "src": _Span(8, 16, "ipv6"), "dst": _Span(24, 16, "ipv6")},
    "TCP": {**_PORTS, "seq": _Span(4, 4)},
    "UDP": _PORTS,
    "SCTP": _PORTS,
    "ICMP": _MESSAGE,
    "ICMPv6": _MESSAGE,
}
_TRANSPORTS = ("TCP", "UDP", "SCTP", "ICMP", "ICMPv6")
_REPLY_TYPES = {("ICMP", 8): 0, ("ICMP", 13): 14, ("ICMPv6", 128): 129}
_SOLICITATION, _ADVERTISEMENT, _TARGET = 135, 136, _Span(8, 16, "ipv6")
_ARP_REQUEST, _ARP_REPLY = 1, 2
_ERRORS = {"IP": ("ICMP", [(3, 5), (11, 12)]), "IPv6": ("ICMPv6", [(1, 4)])}
_QUOTE_AT = 8


class Signature(NamedTuple):
    probe: Tree
    with_answers: Tree
    expects_reply: bool


def signature(frame: bytes) -> Signature:
    return _Builder(frame).signature()


class _Builder:
    def __init__(self, frame: bytes) -> None:
        self._frame = Frame(frame, len(frame))
        self._table = HeaderTable()

    def signature(self) -> Signature:
        network = next(filter(self._is_complete, ("IP", "IPv6", "ARP")), "Ether")
        transport = next(filter(self._is_complete, _TRANSPORTS), None) if network.startswith("IP") else None
        layers = [network, transport] if transport else [network]
        probe = tree.all_of(self._same(layer, name) for layer in layers for name in _SPANS[layer])
        reply = self._reply(network, transport)
        error = self._error(network, transport) if network in _ERRORS else None
        with_answers = tree.any_of(test for test in (probe, reply, error) if test)
        headers = self._table.headers
        return Signature(Tree(probe, headers), Tree(with_answers, headers), expects_reply=reply is not None)

    def _start(self, layer: str) -> int | None:
        table = HeaderTable()  # not self._table, whose every header the kernel would look for
        try:
            start = self._frame.find(table.headers, table.outermost(layer))
        except NotCaptured:
            return None
        return start if isinstance(start, int) else None

    def _is_complete(self, layer: str) -> bool:
        return all(self._read(layer, span) is not None for span in _SPANS[layer].values())

    def _read(self, layer: str, span: _Span) -> int | None:
        start = self._start(layer)
        if start is None or start + span.offset + span.size > self._frame.length:
            return None
        return self._frame.number(start + span.offset, span.size)

    def _value(self, layer: str, name: str) -> int:
        return self._read(layer, _SPANS[layer][name]) or 0

    def _is(self, layer: str, name: str, value: int | Ranges, span: _Span | None = None) -> Node:
        offset, size, format = span or _SPANS[layer][name]
        index, name = self._table.outermost(layer), f"{layer}.{name}"
        return tree.whole_bytes(name, header=index, offset=offset, size=size, value=value, format=format)

    def _same(self, layer: str, name: str, as_field: str | None = None) -> Node:
        """A test that field `name` equals the probe's field `as_field`, by default the same one."""
        return self._is(layer, name, self._value(layer, as_field or name))

    def _reply(self, network: str, transport: str | None) -> Node | None:
        if network == "ARP" and self._value("ARP", "op") == _ARP_REQUEST:
            swapped = [self._same("ARP", "psrc", "pdst"), self._same("ARP", "pdst", "psrc")]
            return tree.all_of([self._is("ARP", "op", _ARP_REPLY), *swapped])
        if transport is None or not (tests := self._transport_reply(transport)):
            return None
        tests.append(self._same(network, "dst", "src"))
        if not self._is_multicast_or_broadcast(network):
            tests.append(self._same(network, "src", "dst"))
        return tree.all_of(tests)

    def _transport_reply(self, layer: str) -> list[Node]:
        if "sport" in _SPANS[layer]:
            return [self._same(layer, "sport", "dport"), self._same(layer, "dport", "sport")]
        kind = self._value(layer, "type")
        if (layer, kind) in _REPLY_TYPES:
            reply = self._is(layer, "type", _REPLY_TYPES[layer, kind])
            return [reply, self._same(layer, "id"), self._same(layer, "seq")]
        if (layer, kind) == ("ICMPv6", _SOLICITATION) and (target := self._read(layer, _TARGET)):
            return [self._is(layer, "type", _ADVERTISEMENT), self._is(layer, "tgt", target, _TARGET)]
        return []

    def _is_multicast_or_broadcast(self, network: str) -> bool:
        address = self._value(network, "dst").to_bytes(_SPANS[network]["dst"].size, "big")
        return address[0] == 0xFF if network == "IPv6" else address[0] >= 224 or address[-1] == 255

    def _error(self, network: str, transport: str | None) -> Node:
        """An ICMP error that quotes the probe. Without this, only the local kernel's errors are followed."""
        icmp, kinds = _ERRORS[network]
        tests = [self._is(icmp, "type", kinds), self._same(network, "dst", "src")]
        quoted = [(network, "dst"), (network, "id" if network == "IP" else "plen")]
        if transport and network == "IPv6":  # which has no id
            quoted.append((transport, "sport" if "sport" in _SPANS[transport] else "id"))
        for layer, name in quoted:
            shift = _QUOTE_AT + (self._start(layer) or 0) - (self._start(network) or 0)
            span = _SPANS[layer][name]
            place = span._replace(offset=shift + span.offset)
            tests.append(self._is(icmp, f"quoted.{layer}.{name}", self._value(layer, name), place))
        return tree.all_of(tests)
