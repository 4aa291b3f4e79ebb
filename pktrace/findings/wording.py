"""Puts an incident into words, from the templates that were declared. Nothing reads them back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from pktrace.findings.decisions.result import UNEXPLAINED, Explanation
from pktrace.findings.declarations import PLURALS, Remark, Severity
from pktrace.findings.facts import Endpoint
from pktrace.findings.incident import Effect, Incident
from pktrace.findings.observation import MAX_EXAMPLES, MAX_SUBJECTS, Observation
from pktrace.flows.coverage import Coverage
from pktrace.flows.state import Protocol
from pktrace.model import Finding, Invocation, Owner
from pktrace.packets.invocations import outcome
from pktrace.subsystems.framework import wording
from pktrace.words import counted, protocol_name

_MAX_TOLD = 2  # of a finding's effects
_NOUNS = {Protocol.TCP: "connection", Protocol.DNS: "lookup"}
_FAILURES = {
    "refused": ("was refused", "were refused"),
    "reset": ("was reset", "were reset"),
    "never-connected": ("was never made", "were never made"),
    "stalled": ("stalled after it had connected", "stalled after they had connected"),
    "unanswered": ("got no answer", "got no answer"),
}


class _Words(dict[str, object]):
    """An observation's facts and subjects. An address gets its cluster name where it first stands."""

    def __init__(self, writer: _Writer, observation: Observation, facts: Mapping[str, object]) -> None:
        super().__init__()
        self._writer, self._observation, self._facts = writer, observation, facts

    def __missing__(self, word: str) -> object:
        observation = self._observation
        if word == "subjects":
            return self._listed()
        if word in PLURALS:
            return PLURALS[word][len({each.name for each in observation.subjects}) > 1]
        if word == "traffic":
            return self._traffic()
        value = self._facts.get(word, observation.facts.get(word))
        if value is None and word == "netns":
            return observation.netns or "its namespace"
        return self._writer.named(value)

    def _listed(self) -> str:
        names = [each for each in dict.fromkeys(each.name for each in self._observation.subjects) if each]
        shown = [str(self._writer.named(name)) for name in names[:2]]
        if len(names) < 3:
            return " and ".join(shown)
        at_least = "at least " if len(self._observation.subjects) >= MAX_SUBJECTS else ""
        return f"{', '.join(shown)} and {at_least}{len(names) - 2} more"

    def _traffic(self) -> str:
        subjects, listed = self._observation.subjects, self._listed()
        protocols, roles = {each.protocol for each in subjects}, {each.role for each in subjects}
        protocol = protocol_name(protocols.pop()) if len(protocols) == 1 else ""
        if not listed:
            lead = "{protocol} traffic" if protocol != "UNKNOWN" else "traffic"
        else:
            lead = roles.pop().value if len(roles) == 1 else "{protocol} traffic with"
        return _capital(f"{lead.format(protocol=protocol)} {listed}".strip())


class _Writer:
    def __init__(self, coverage: Coverage) -> None:
        self.names: dict[str, Owner] = {}
        self._coverage, self._owners = coverage, coverage.owners

    def named(self, value: object) -> object:
        address = value.address if isinstance(value, Endpoint) else None
        if not address or address in self.names or address not in self._owners:
            return value
        self.names[address] = self._owners[address]
        return f"{value} ({self.names[address]})"

    def say(self, template: str, observation: Observation, facts: Mapping[str, object] | None = None) -> str:
        way_in = self._coverage[observation.host].header.way_in
        return wording.sentence(template, _Words(self, observation, facts or {}), observation.netns, way_in)

    def remark(self, remark: Remark, observation: Observation, **more: object) -> str:
        return self.say(remark.template, observation, {**remark.facts, **more})

    def check(self, observation: Observation, lead: Remark | None = None) -> str | None:
        way_in = self._coverage[observation.host].header.way_in
        if lead and lead.check:
            return wording.commands(lead.check, lead.facts, observation.netns, way_in)
        if observation.verdict:
            return observation.verdict.check
        template = observation.check or observation.kind.symptom.check
        return template and wording.commands(template, observation.facts, observation.netns, way_in)


def finding_of(
    incident: Incident, number: int, coverage: Coverage, why: Explanation = UNEXPLAINED
) -> Finding:
    if why.remarks:
        incident = incident.copy()
        incident.remarks = why.remarks + incident.remarks
    root, writer = incident.root, _Writer(coverage)
    symptom, within = root.kind.symptom, _calls_of(incident)
    lead = next((each for each in incident.remarks if each.headline), None)
    headline = writer.say(lead.headline, root, lead.facts) if lead else writer.say(symptom.headline, root)
    explanation = writer.say(f"{symptom.headline}." if lead else symptom.explanation, root)
    details = _joined([explanation, *(writer.remark(r, root) for r in root.remarks)])
    if root.is_varied and details and not lead and len({each.name for each in root.subjects}) > 1:
        details = f"For {next(iter(root.subjects)).name}: {details}"
    details = _joined([*_in_calls(within), details, *(writer.remark(r, root) for r in incident.remarks)])
    if incident.note:
        headline, details = (
            writer.remark(incident.note, root, headline=headline),
            _joined([f"{headline}.", details]),
        )
    remarks = (*([lead] if lead else ()), *root.remarks, *incident.remarks)
    effects = _worth_telling(incident.effects.values())
    shown = [root, *(each.observation for each in effects if each.link.adds_its_rule)]
    checks = [writer.check(root, lead), *map(writer.check, shown[1:])]
    followed = [writer.say(each.link.says, each.observation) for each in effects]
    rule = next((each.verdict.rule for each in shown if each.verdict and each.verdict.rule), None)
    return Finding(
        id=number,
        cause=root.kind.cause,
        subcause=root.kind.subcause,
        root_cause=next(filter(None, (each.root_cause for each in remarks)), symptom.root_cause),
        host=root.host,
        netns=root.netns,
        time_ns=root.first_ns,
        last_time_ns=root.last_ns,
        pauses=root.pauses,
        headline=headline,
        details=details,
        rule=rule,
        decisions=why.beside(rule),
        check="; ".join(dict.fromkeys(filter(None, checks))) or None,
        consequences=_joined([*followed, "" if incident.note else _results(incident)]),
        packets=root.packets,
        calls=root.calls,
        examples=root.examples,
        conversations=incident.conversations,
        within=within,
        names=writer.names,
        subjects=tuple(each.name for each in root.subjects),
        flows=incident.flows,
    )


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _joined(sentences: Iterable[str]) -> str:
    return " ".join(filter(None, sentences))


def _worth_telling(effects: Iterable[Effect]) -> list[Effect]:
    """The gravest, and each sentence once."""
    by_template: dict[str, Effect] = {}
    for effect in sorted(
        effects, key=lambda each: (each.observation.kind.severity, each.observation.first_ns)
    ):
        if effect.link.says:
            by_template.setdefault(effect.link.says, effect)
    return list(by_template.values())[:_MAX_TOLD]


def _results(incident: Incident) -> str:
    """A symptom's headline has said how its conversations ended."""
    parts = []
    failures = incident.failures.items() if incident.root.verdict else ()
    for (protocol, failure), number in sorted(failures, key=lambda each: -each[1]):
        if noun := _NOUNS.get(protocol):
            parts.append(
                f"{counted(number, noun) if number > 1 else f'the {noun}'} {_FAILURES[failure][number > 1]}"
            )
    if incident.retransmissions and incident.severity is not Severity.SECONDARY:
        parts.append(f"{counted(incident.retransmissions, 'packet')} had to be sent again")
    return f"As a result {', and '.join(parts)}." if parts else ""


def _calls_of(incident: Incident) -> tuple[Invocation, ...]:
    """Those that sent its packets, or else those that had not yet returned, as when a reply is lost."""
    root = incident.root
    waiting = (
        call
        for call in incident.open_calls
        if call.time_ns
        and call.duration_ns
        and root.last_ns >= call.time_ns >= root.first_ns - call.duration_ns
    )
    return tuple({each.id: each for each in root.within or waiting}.values())[:MAX_EXAMPLES]


def _in_calls(calls: tuple[Invocation, ...]) -> Iterator[str]:
    for first in calls[:1]:
        caller = f" of {first.process.comm}[{first.process.pid}]" if first.process else ""
        result = f", which {outcome(first)}" if first.duration_ns is not None else ""
        yield f"It happened in the call {first.function}{caller}{result}."
    if len(calls) > 1:
        yield f"So it did in {counted(len(calls) - 1, 'other call')} or more."
