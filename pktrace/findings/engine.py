"""From a trace's events to its conversations, findings and notes, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Callable

from pktrace.findings import detectors  # noqa: F401 (importing them declares them)
from pktrace.findings.case import Context, FlowCase
from pktrace.findings.decisions.result import UNEXPLAINED
from pktrace.findings.decisions.surveys import Surveys
from pktrace.findings.detectors.drops import observe_call
from pktrace.findings.detectors.failures import connection_of, judge_socket
from pktrace.findings.detectors.queues import SHORTEST_WAIT_NS
from pktrace.findings.ignore import Ignored, Ignoring
from pktrace.findings.incident import Incident
from pktrace.findings.judgement import decide, is_notable, judge, observe_packets
from pktrace.findings.live import Announcer, Reviews
from pktrace.findings.observation import MAX_SUBJECTS, Observation
from pktrace.findings.questions import Ask, Questions
from pktrace.findings.table import FindingTable
from pktrace.findings.wording import finding_of
from pktrace.flows.callers import Callers
from pktrace.flows.conversation import conversation_of, is_listed
from pktrace.flows.coverage import DROPS_ONLY, GAP, ONE_WAY, Coverage, Doubt
from pktrace.flows.state import Direction, FlowState, Protocol
from pktrace.flows.table import Entry, FlowTable
from pktrace.model import (
    WATCH,
    Call,
    Conclusion,
    Conversation,
    Event,
    Family,
    Finding,
    FindingUpdate,
    Header,
    Packet,
    SocketFailure,
    Summary,
    Tick,
)
from pktrace.packets import headers as header_bytes
from pktrace.packets.places import absent_from_filters
from pktrace.packets.repeats import Run
from pktrace.wire import Message

if TYPE_CHECKING:
    from pktrace.filter.tree import Tree
    from pktrace.findings.scope import Narrowing

MAX_OPEN = 8192  # flows
MAX_KEPT = 100  # of the troubled conversations, and of the others
MAX_EXPLAINED = 10  # of the findings, as many as a screen lists, are expected to have their survey
IDLE_NS = 60_000_000_000  # then anything but an open TCP connection is over
_FIRST_SWEEP = 1024
_MAX_HELD = 4096
_MAX_UNDECIDED = 1024
_MAX_PER_FLOW = 32  # observations of different keys


class Engine:
    """`filters` have narrowed the trace further.

    `on_conversation` gets each conversation once, and `on_update` each finding when it is settled.
    `ask` takes the detectors' questions to a collector. With `narrowing`, findings come only at the end.
    """

    def __init__(
        self,
        *,
        all_drops: bool = False,
        filters: Sequence[Tree] = (),
        ignore: Sequence[Ignored] = (),
        on_conversation: Callable[[Conversation], None] | None = None,
        on_update: Callable[[FindingUpdate], None] | None = None,
        ask: Ask | None = None,
        narrowing: Narrowing | None = None,
    ) -> None:
        self._all_drops, self._filters, self._on_conversation = all_drops, filters, on_conversation
        self._coverage = Coverage(filters)
        self._flows, self._findings = FlowTable(self._close, all_drops=all_drops), FindingTable()
        self._context = Context(self._coverage, Questions(ask), Callers(self._flows.flows))
        self._ignoring = Ignoring(ignore) if ignore else None
        self._surveys = Surveys(self._coverage, ask)
        self.has_asked = False  # at the latest tick, for a survey that the next sync waits for
        self._announcer = Announcer(self._in_words, on_update)
        self._narrowing = narrowing
        self._reviews = Reviews() if (on_update or ask) and not narrowing else None
        self._observed: dict[FlowState, dict[object, Observation]] = {}  # in the packets of open flows
        self._errors: list[Sequence[Packet]] = []  # an ICMP error ends before the packet that caused it
        self._undecided: dict[object, tuple[Incident, FlowCase]] = {}  # of closed flows, oldest first
        self._failures: list[SocketFailure] = []  # in a recording that a watch has kept
        self._troubled: list[Conversation] = []
        self._healthy: list[Conversation] = []
        self._doubts: dict[Doubt, None] = {}
        self._count = self._forgotten = self._idle_check_ns = 0
        self._next_sweep = _FIRST_SWEEP

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if event.waiting:
                self._schedule(self._flows.add_alive(event.packets).flow)
            elif self._narrowing or not self._flows.count_repeat(event, SHORTEST_WAIT_NS):
                self._add(event.packets)
                if type(event) is Run:
                    for log in event.logs:
                        self.handle(event.build(log))
        elif isinstance(event, Tick):
            self._tick(event)
        elif isinstance(event, Call):
            if self._all_drops or not event.verdict.routine:
                self._add_call(event)
        elif isinstance(event, SocketFailure) and len(self._failures) < _MAX_HELD:
            self._failures.append(event)
        elif isinstance(event, Header):
            self._coverage.start(event)

    def conclude(self, summary: Summary, *, cut_short: bool = False) -> Conclusion:
        """With `cut_short`, later packets were kept from it."""
        self._coverage.end(summary, cut_short)
        self._reviews = None
        self._add_errors()
        self._context.callers.refresh()
        for flow in list(self._flows.flows):
            self._close(flow)
        self._settle_undecided(keep=0)
        self._add_failures()
        incidents = whole = self._findings.findings()
        noted = self._findings.notes()
        if narrowing := self._narrowing:
            incidents, noted = narrowing.parts(whole), narrowing.parts(noted)
        self._surveys.renew()
        findings, notes = self._announcer.finish(incidents, noted)
        absent = absent_from_filters([host.header for host in self._coverage.values()], self._filters)
        conclusion = Conclusion(
            findings=findings,
            notes=notes,
            conversations=_ranked(self._troubled + self._healthy, findings),
            conversation_count=self._count,
            caveats=[f"The filter asks for what was not there: {each}." for each in absent]
            + self._caveats()
            + self._surveys.caveats(incidents[:MAX_EXPLAINED]),
            doubt=next((each.reason for each in self._doubts if each.reason), None),
            absent=tuple(map(str, absent)),
        )
        return narrowing.conclude(conclusion, whole, self._findings.left_out > 0) if narrowing else conclusion

    def _add(self, packets: Sequence[Packet]) -> None:
        headers = packets[0].headers
        if headers and headers.message and headers.message.is_error and len(self._errors) < _MAX_HELD:
            self._errors.append(packets)
            return
        if headers and headers.message is Message.ROUTER_ADVERTISEMENT:
            self._context.history.add_advertisement(packets)
        self._observe(packets, self._flows.add(packets)[0])
        if len(self._flows.flows) >= self._next_sweep:
            self._sweep()

    def _add_errors(self) -> None:
        errors, self._errors = self._errors, []
        for packets in errors:
            if packets[0].headers and (quoted := header_bytes.quoted(packets[0].headers)):
                self._observe(packets, self._flows.add_error(packets, quoted)[0], is_an_error=True)
            else:
                self._observe(packets, self._flows.add(packets)[0])

    def _observe(self, packets: Sequence[Packet], entry: Entry, *, is_an_error: bool = False) -> None:
        if self._ignoring:
            self._ignoring.see(entry.flow, packets)
        if self._narrowing:
            self._narrowing.see(entry.flow, packets)
        if self._reviews:
            self._reviews.schedule(entry.flow, at_once=packets[-1].verdict.kind == "dropped")
        if not (notable := list(filter(is_notable, packets))):
            return
        if any(map(_is_alive, notable)):  # how long it has waited is known only when its flow is judged
            self._flows.add_alive(packets, entry)
            return
        observed = self._observed.setdefault(entry.flow, {})
        for observation in observe_packets(packets, entry.sender, self._coverage, self._all_drops):
            observation.is_of_an_error = is_an_error
            if self._narrowing:
                self._narrowing.observe(entry.flow, packets, observation)
            if known := observed.get(key := (observation.key, entry.sender, is_an_error)):
                known.add(observation)
            elif len(observed) < _MAX_PER_FLOW:
                observed[key] = observation
            else:
                self._findings.left_out += 1

    def _add_call(self, call: Call) -> None:
        """It has no packets, and is judged as a flow of its own."""
        flow = FlowState(Protocol.OTHER)
        flow.directions[0].sender, flow.directions[0].quoted = call.process, call.flow
        if self._ignoring:
            self._ignoring.see_call(flow, call)
        case = FlowCase(flow, self._context)
        self._file(judge(case, [observe_call(call)]), case)

    def _add_failures(self) -> None:
        by_socket: dict[object, list[SocketFailure]] = {}
        for failure in self._failures:
            by_socket.setdefault(connection_of(failure), []).append(failure)
        for failures in by_socket.values():
            if incident := judge_socket(failures, self._coverage[failures[0].host].header.way_in):
                self._keep(incident)

    def _tick(self, tick: Tick) -> None:
        self._coverage.tick(tick)
        self._context.questions.tick()
        self._context.callers.refresh()
        self._add_errors()
        self._learn()
        is_last_chance = tick.is_last or bool(tick.sync)
        if self._reviews:
            for flow in self._reviews.due(tick.time_ns, everything=is_last_chance):
                self._review(flow, self._reviews)
        self.has_asked = self._surveys.order(is_last_chance=is_last_chance)
        if tick.time_ns >= self._idle_check_ns:
            self._idle_check_ns = tick.time_ns + IDLE_NS // 4
            self._close_idle()
            self._settle_undecided(keep=_MAX_UNDECIDED, all_that_are_due=True)
        self._announcer.flush(self._surveys.is_awaited)

    def _learn(self) -> None:
        """Before any flow is judged, so that it can be compared with those that have worked."""
        for flow in self._flows.answered:
            self._context.history.add(flow)
        self._flows.answered.clear()

    def _schedule(self, flow: FlowState) -> None:
        if self._reviews:
            self._reviews.schedule(flow)

    def _judge(self, case: FlowCase) -> list[Incident]:
        observed = self._observed.get(case.flow)
        observations = list(observed.values()) if observed else []
        for direction in case.flow.directions:
            observations += self._observe_alive(case.flow, direction) if direction.alive else ()
        return judge(case, observations)

    def _observe_alive(self, flow: FlowState, sender: Direction) -> Iterable[Observation]:
        totals: dict[object, Observation] = {}
        for family in sender.alive.values():
            for observation in observe_packets(family, sender, self._coverage, self._all_drops):
                if self._narrowing:
                    self._narrowing.observe(flow, family, observation)
                if totals.setdefault(observation.key, observation) is not observation:
                    totals[observation.key].add(observation)
        return totals.values()

    def _review(self, flow: FlowState, reviews: Reviews) -> None:
        """Announces what is settled of a flow that is still open."""
        observed = self._observed.get(flow)
        if flow not in self._flows.flows or (observed and self._announcer.knows_all(observed.values())):
            return
        case, is_settled = FlowCase(flow, self._context), True
        for incident in self._judge(case):
            is_decided = self._decide(incident, case)
            is_settled &= is_decided and (bool(incident.note) or self._announcer.offer(incident, case))
        reviews.schedule_again(flow, self._coverage[flow.host].now_ns if flow.host else 0, is_settled)

    def _decide(self, incident: Incident, case: FlowCase, *, is_final: bool = False) -> bool:
        if self._ignoring and self._ignoring.apply(incident, case.flow):
            return True
        is_decided = decide(incident, case, is_final=is_final)
        if self._reviews and not incident.note:
            self._surveys.want(incident)
        return is_decided

    def _close(self, flow: FlowState, *, is_forgotten: bool = False) -> None:
        if self._flows.answered:
            self._learn()
        case = FlowCase(flow, self._context, is_forgotten=is_forgotten)
        incidents = self._judge(case)
        self._flows.remove(flow)
        self._context.callers.remember(flow)
        self._observed.pop(flow, None)
        if self._file(incidents, case) and is_listed(flow):
            self._count += 1
            is_troubled = any(not each.note and (each.part or not self._narrowing) for each in incidents)
            kept = self._troubled if is_troubled else self._healthy
            if len(kept) < MAX_KEPT or self._on_conversation:
                conversation = conversation_of(flow, case.outcome, troubled=is_troubled)
                conversation.names = case.names()
                kept += [conversation] if len(kept) < MAX_KEPT else []
                if self._on_conversation:
                    self._on_conversation(conversation)
        flow.steps.clear()  # an incident that is undecided keeps the flow

    def _file(self, incidents: Sequence[Incident], case: FlowCase) -> bool:
        """Whether the flow is one to show."""
        is_shown = not self._narrowing or self._narrowing.close(case.flow, incidents)
        for incident in incidents:
            if self._decide(incident, case):
                self._keep(incident)
            elif known := self._undecided.get(key := (incident.key, case.client.sender, case.service)):
                known[0].add(incident)
            else:
                self._undecided[key] = incident, case
        if self._ignoring:
            self._ignoring.forget(case.flow)
        if case.doubts and is_shown:
            self._doubts.update(dict.fromkeys(case.doubts))
        if len(self._undecided) > _MAX_UNDECIDED:
            self._settle_undecided(keep=_MAX_UNDECIDED * 3 // 4)
        return is_shown

    def _settle_undecided(self, keep: int, *, all_that_are_due: bool = False) -> None:
        """The oldest are decided on what is known, until only `keep` wait."""
        for key, (incident, case) in list(self._undecided.items()):
            is_final = len(self._undecided) > keep
            if not is_final and not all_that_are_due:
                return
            if decide(incident, case, is_final=is_final):
                del self._undecided[key]
                self._keep(incident)

    def _keep(self, incident: Incident) -> None:
        self._findings.add(incident)
        if self._reviews and not incident.note:
            self._announcer.offer(incident)

    def _close_idle(self) -> None:
        for flow in list(self._flows.flows):
            is_idle = not flow.host or self._coverage[flow.host].now_ns - flow.last_ns > IDLE_NS
            is_waiting = flow.directions[0].alive or flow.directions[1].alive
            if is_idle and not is_waiting and (flow.protocol is not Protocol.TCP or _is_over(flow)):
                self._close(flow)

    def _sweep(self) -> None:
        """Closes those that have ended, and if that makes too little room, those that are idle longest."""
        flows = self._flows.flows
        ordered = sorted(flows, key=lambda flow: flow.last_ns)
        for flow in ordered[: len(ordered) * 3 // 4]:  # the last ACKs of the newest may still come
            if flow.has_ended():
                self._close(flow)
        if len(flows) > MAX_OPEN * 3 // 4:
            for flow in [each for each in ordered if each in flows][: len(flows) - MAX_OPEN // 2]:
                self._forgotten += bool(flow.id)
                self._close(flow, is_forgotten=True)
        self._next_sweep = min(max(2 * len(flows), _FIRST_SWEEP), MAX_OPEN)

    def _in_words(self, incident: Incident, number: int) -> Finding:
        key, incident = incident.key, self._surveys.with_its_rule(incident)
        incident.key = key  # by which its survey is remembered
        explanation = UNEXPLAINED if incident.note else self._surveys.explain(incident)
        return finding_of(incident, number, self._coverage, explanation)

    def _caveats(self) -> list[str]:
        doubts = [DROPS_ONLY] if self._coverage.throughout is DROPS_ONLY else []
        doubts += [each for each in self._doubts if not doubts or each not in (ONE_WAY, GAP)]
        is_kept = any(each.header.backend == WATCH for each in self._coverage.values())
        caveats = list(dict.fromkeys(each.caveat for each in doubts if each.caveat and not is_kept))
        if self._forgotten:
            caveats.append(
                f"More than {MAX_OPEN:,} conversations were open at once, so {self._forgotten:,} were "
                "forgotten before they ended. Their drops count, but not their silence. Narrow the filter."
            )
        if left_out := self._findings.left_out:
            caveats.append(f"{left_out:,} packets and calls had still other causes. Narrow the filter.")
        return caveats


def _is_alive(packet: Packet) -> bool:
    return packet.verdict.kind == "pending" or (packet.is_alive and packet.verdict.unread)


def _is_over(flow: FlowState) -> bool:
    """Of an idle TCP flow: it has ended, or has given up connecting."""
    directions = [each.tcp for each in flow.directions if each.tcp]
    return flow.has_ended() or not any(each.is_past_handshake for each in directions)


def _ranked(conversations: Sequence[Conversation], findings: Sequence[Finding]) -> list[Conversation]:
    """Those of the first finding first. What was undecided when one was closed may have become a note."""
    ranks = {
        number: rank for rank, each in reversed(list(enumerate(findings))) for number in each.conversations
    }
    has_unlisted = any(len(each.conversations) >= MAX_SUBJECTS for each in findings)
    marked = [
        replace(each, troubled=each.id in ranks or (each.troubled and has_unlisted)) for each in conversations
    ]
    return sorted(
        marked, key=lambda each: (not each.troubled, ranks.get(each.id, len(findings)), each.time_ns)
    )
