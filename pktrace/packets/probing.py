"""What is special about the trace of a probe: no socket is behind it, and it is sent only once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pktrace.model import (
    PROBE_ARTEFACT,
    Event,
    Family,
    Header,
    Headers,
    Packet,
    Summary,
)
from pktrace.wire import RST, Message

_REPLIES = (Message.ECHO_REPLY, Message.TIMESTAMP_REPLY)
_REJECTIONS = (
    Message.PORT_UNREACHABLE,
    Message.PROTOCOL_UNREACHABLE,
    Message.HOST_UNREACHABLE,
    Message.NETWORK_UNREACHABLE,
)


class Probing:
    """`address` and `port` are the probe's source. The port is 0 if it has none."""

    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port
        self._excused = 0

    def over(self, events: Iterable[Event]) -> Iterator[Event]:
        """The same events, with the drops that the probe brought on itself marked as routine."""
        for event in events:
            if isinstance(event, Family):
                packets = [_excused(each) if self._is_artefact(each) else each for each in event.packets]
                if not event.waiting:
                    self._excused += sum(new is not old for new, old in zip(packets, event.packets))
                yield Family(packets, event.waiting)
            elif isinstance(event, Summary):
                yield replace(event, routine_drops=event.routine_drops + self._excused)
            else:
                yield replace(event, is_of_a_probe=True) if isinstance(event, Header) else event

    def _is_artefact(self, packet: Packet) -> bool:
        """An answer that found no socket at the probe's source, or the kernel's rejection of that answer."""
        first, last, verdict = packet.headers, packet.last_headers, packet.verdict
        if verdict.kind != "dropped" or verdict.routine or not first or not last:
            return False
        if self._is_from_the_source(first):
            is_rejection = bool(first.tcp_flags & RST) or first.message in _REJECTIONS
            return is_rejection and any(link.kind == "answers" for link in packet.links)
        is_at_the_source = (last.flow.dst, last.flow.dport or 0) == (self._address, self._port)
        return is_at_the_source and verdict.reason == "NO_SOCKET"

    def _is_from_the_source(self, headers: Headers) -> bool:
        is_reply = headers.message in _REPLIES  # to a probe of its own address
        return headers.flow.src == self._address and headers.flow.sport in (self._port, None) and not is_reply


def _excused(packet: Packet) -> Packet:
    return replace(packet, verdict=packet.verdict._replace(routine=True, subcause=PROBE_ARTEFACT))
