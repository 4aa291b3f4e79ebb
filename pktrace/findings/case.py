"""One flow, as the detectors see it."""

from __future__ import annotations

from typing import Any, TypeVar

from pktrace.findings.declarations import Symptom
from pktrace.findings.facts import Endpoint, Party, Subject
from pktrace.findings.observation import Observation
from pktrace.findings.questions import Questions
from pktrace.flows.callers import Callers
from pktrace.flows.coverage import CUT_SHORT, GAP, Coverage, Doubt
from pktrace.flows.history import History
from pktrace.flows.state import Direction, FlowState, addresses_of
from pktrace.flows.summary import PacketSummary
from pktrace.model import Flow, Owner
from pktrace.subsystems.framework.declarations import Question

T = TypeVar("T")

PATIENCE_NS = 900_000_000  # just under the second that clients wait before they try again or give up
_REPLY_NS = 3_000_000_000  # a reply that a later gap hides would have been too late anyway
_UNKNOWN = Flow("unknown")
_ACKNOWLEDGED_WITHIN = 64  # packets; of so many, more than the first and the last get an ACK of their own
PARTLY_CAPTURED = Doubt(
    "The capture lacks packets of some connections, as their ACKs show, so no wait in those is a finding. "
    "Capture both directions whole.",
    "the capture lacks packets of a connection",
)
FORGOTTEN = Doubt(None, "too many conversations were open at once")


class Context:
    """What is known apart from any one flow."""

    def __init__(self, coverage: Coverage, questions: Questions, callers: Callers) -> None:
        self.callers = callers
        self.coverage, self.history, self.questions = coverage, History(), questions


class FlowCase:
    """`doubts` gathers what kept a detector from answering."""

    def __init__(self, flow: FlowState, context: Context, *, is_forgotten: bool = False) -> None:
        self.flow, self.coverage, self.history = flow, context.coverage, context.history
        self.callers = context.callers
        self.client, self.server = client, server = flow.ends()
        self.directions = (client, server), (server, client)  # each sender, with its receiver
        self.addresses = addresses_of(client, server) or _UNKNOWN  # as the client sent them
        self.outcome = "open"  # known once the detectors have run
        self.doubts: list[Doubt] = []
        self._questions, self._is_forgotten = context.questions, is_forgotten

    @property
    def service(self) -> Endpoint:
        return Endpoint(self.addresses.dst, self.addresses.dport)

    def peer_of(self, direction: Direction) -> Direction:
        return self.server if direction is self.client else self.client

    def address_of(self, direction: Direction) -> Endpoint:
        return Endpoint(self.addresses.src if direction is self.client else self.addresses.dst)

    def party(self, direction: Direction) -> Party:
        peer = self.peer_of(direction)
        process, netns = direction.process(peer), direction.netns(peer)
        if netns:
            return Party(process.comm if process else None, netns)
        return Party(None, None, self.address_of(direction).address)

    def translations(self, direction: Direction) -> list[Flow]:
        """What NAT made of that direction's packets, in order."""
        places = (place for route, _ in direction.routes for place in route.places)
        changes = (change for place in places for change in place.changes if change.kind == "rewrite")
        return [change.after for change in changes if isinstance(change.after, Flow)]

    def names(self) -> dict[str, Owner]:
        """In a cluster: those of its ends, and of what NAT made of them."""
        if not (owners := self.coverage.owners):
            return {}
        flows = (self.addresses, *self.translations(self.client), *self.translations(self.server))
        addresses = (address for flow in flows for address in (flow.src, flow.dst))
        return {each: owners[each] for each in addresses if each and each in owners}

    def observe(
        self, symptom: Symptom, packet: PacketSummary, netns: str | None, until_ns: int = 0, /, **facts: Any
    ) -> Observation:
        """The packet is its example, and its beginning."""
        found = Observation(symptom, packet.host, netns, packet.time_ns, max(packet.time_ns, until_ns), facts)
        found.examples, found.subjects = (packet.id,), {Subject(self.service, self.addresses.proto): None}
        if packet.within:
            found.within = (packet.within,)
        return found

    def now_ns(self, packet: PacketSummary) -> int:
        """On the clock of that packet's host."""
        return self.coverage[packet.host].now_ns

    def own_time(self, packet: PacketSummary, until_ns: int, since_ns: int = 0) -> int:
        """Since that packet was sent, without what pktrace itself may have taken of the time."""
        return self.coverage[packet.host].own_time(since_ns or packet.time_ns, until_ns)

    def is_overdue(self, sender: Direction, request: PacketSummary, patience_ns: int = PATIENCE_NS) -> bool:
        """Whether a reply should have come by now, and this trace would have shown it."""
        if self.now_ns(request) - request.time_ns < patience_ns:
            return False
        return self.would_show_replies(sender, request)

    @property
    def is_partly_captured(self) -> bool:
        """A capture does not say what its filter or its host left out, but a connection's ACKs do."""
        first = self.client.first or self.server.first
        if not first or not self.coverage[first.host].header.is_capture:
            return False
        if all(each.tcp and each.tcp.data_ns and not each.tcp.bare_acks for each in self.flow.directions):
            return True  # as where a filter took only the packets of one application protocol
        for sender, receiver in self.directions:
            if sender.tcp and receiver.tcp:
                lacks_acks = sender.packets > _ACKNOWLEDGED_WITHIN and receiver.tcp.bare_acks <= 2
                if lacks_acks or receiver.tcp.has_acknowledged_unseen(sender.tcp):
                    return True
        return False

    def would_show_replies(self, sender: Direction, request: PacketSummary) -> bool:
        """For a conclusion from something that was not seen. If not, the trace says why."""
        coverage, since_ns = self.coverage, request.time_ns
        doubt = FORGOTTEN if self._is_forgotten else coverage.throughout
        if not doubt and coverage.has_gap(request.host, since_ns, since_ns + _REPLY_NS):
            doubt = GAP
        doubt = doubt or (PARTLY_CAPTURED if self.is_partly_captured else None)
        doubt = doubt or coverage.filter_hides_replies(sender, self.peer_of(sender))
        if doubt is CUT_SHORT and self.flow.last_ns - since_ns < PATIENCE_NS:
            doubt = Doubt(CUT_SHORT.caveat, None)  # the stop was asked for, and nothing was overdue by then
        if doubt:
            self.doubts.append(doubt)
        return not doubt

    def ask(self, packet: PacketSummary, question: Question[T], *arguments: str | int) -> T | None:
        """From the namespace where that packet began. None until the answer has come, if it ever does."""
        return self.ask_in(packet.host, packet.netns, question, *arguments)

    def ask_in(self, host: str, netns: str | None, question: Question[T], *arguments: str | int) -> T | None:
        return self._questions.answer(self.coverage[host].header, netns, question, arguments)

    @property
    def can_ask(self) -> bool:
        """Not in a replay."""
        return self._questions.is_live
