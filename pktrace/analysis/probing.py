"""What is special about the trace of a probe: no socket is behind it, and it is sent only once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pktrace.analysis.conversations.hosts import PATIENCE_NS
from pktrace.analysis.conversations.sent import is_request
from pktrace.analysis.totals import doubt_in
from pktrace.model import (
    PROBE_ARTEFACT,
    Conclusion,
    Event,
    Family,
    Finding,
    Headers,
    Packet,
    Summary,
    Tick,
    spoken,
)
from pktrace.subsystems.groups import may_reach_many
from pktrace.subsystems.neighbour import target_of
from pktrace.words import endpoint

_SOLICITATIONS = {"who-has": "ARP request", "neighbour-solicitation": "neighbour solicitation"}
_NO_ADDRESS = ("0.0.0.0", "::")


class Probing:
    """`address` and `port` are the probe's source. The port is 0 if it has none."""

    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port
        self._excused = self._now_ns = 0
        self._request: Family | None = None
        self._is_answered = False

    def over(self, events: Iterable[Event]) -> Iterator[Event]:
        """The same events, with the drops that the probe brought on itself marked as routine."""
        for event in events:
            if isinstance(event, Family):
                self._watch(event)
                packets = [_excused(each) if self._is_artefact(each) else each for each in event.packets]
                if not event.waiting:
                    self._excused += sum(new is not old for new, old in zip(packets, event.packets))
                yield Family(packets, event.waiting)
            elif isinstance(event, Summary):
                findings = [] if doubt_in(event) else self._silence()
                routine = event.routine_drops + self._excused
                yield replace(event, routine_drops=routine, conclusion=Conclusion(findings))
            else:
                self._now_ns = event.time_ns if isinstance(event, Tick) else self._now_ns
                yield event

    def _is_artefact(self, packet: Packet) -> bool:
        """An answer that found no socket at the probe's source, or the kernel's rejection of that answer."""
        first, last, verdict = packet.headers, packet.last_headers, packet.verdict
        if verdict.kind != "dropped" or verdict.routine or not first or not last:
            return False
        if self._is_from_the_source(first):
            is_rejection = "R" in first.info if first.tcp_seq is not None else "unreachable" in first.info
            return is_rejection and any(link.kind == "answers" for link in packet.links)
        is_at_the_source = (last.flow.dst, last.flow.dport or 0) == (self._address, self._port)
        return is_at_the_source and verdict.reason == "NO_SOCKET"

    def _is_from_the_source(self, headers: Headers) -> bool:
        is_reply = headers.info.startswith(("echo-reply", "timestamp-reply"))  # to a probe of its own address
        return headers.flow.src == self._address and headers.flow.sport in (self._port, None) and not is_reply

    def _watch(self, family: Family) -> None:
        """The filter picks nothing but the probe and its answers."""
        headers = next((each.headers for each in family.packets if each.matched), None)
        if headers and (is_request(headers) or headers.info in _SOLICITATIONS):
            self._request = family
        elif headers:
            self._is_answered = True

    def _silence(self) -> list[Finding]:
        """What conversations leave unjudged: a solicitation, and a request that was only passing through."""
        if not self._request or self._is_answered:
            return []
        first, *_ = packets = self._request.packets
        verdict = next((each for each in packets if each.verdict.kind == "sent"), packets[-1]).verdict
        if not first.headers or self._now_ns - first.time_ns < PATIENCE_NS:
            return []
        flow, netns, target = first.headers.flow, spoken(verdict.netns), target_of(first.headers)
        if target and self._address not in (target, *_NO_ADDRESS):  # or it announces or tries an address
            headline = f"The {_SOLICITATIONS[first.headers.info]} for {target} got no answer"
            unknown = f"It was last seen in {netns}. Check that a host on that link has the address."
            explanation = verdict.explanation if verdict.kind == "delivered" and verdict.subcause else unknown
        elif not target and verdict.kind == "sent" and not may_reach_many(flow.dst):
            headline = f"The probe to {endpoint(flow.dst, flow.dport)} got no answer that passed this host"
            explanation = (
                f"It left {netns} through {verdict.dev}. The fault lies beyond that, "
                f"unless answers take another way to {flow.src}."
            )
        else:
            return []
        finding = Finding(
            cause="unanswered",
            host=first.host,
            netns=verdict.netns,
            headline=headline,
            explanation=explanation,
            packets=1,
            examples=(first.id,),
        )
        return [finding]


def _excused(packet: Packet) -> Packet:
    return replace(packet, verdict=packet.verdict._replace(routine=True, subcause=PROBE_ARTEFACT))
