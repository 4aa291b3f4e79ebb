"""From what `pktrace watch` has seen to findings: asks the host, infers the decisions, and keeps evidence."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Union

from pktrace.collect.queries.budget import Budget
from pktrace.config.namespace import Link
from pktrace.findings.decisions.surveys import Surveys, order_for
from pktrace.findings.incident import Incident
from pktrace.findings.table import ranked
from pktrace.findings.wording import finding_of
from pktrace.flows.coverage import Coverage
from pktrace.model import Notice, Tick
from pktrace.watch.keeping import Keeper
from pktrace.watch.ledger import Change, Entry, Ledger, Report, Sighting, Source
from pktrace.watch.samples import Samples

SHARE, BURST_SECONDS = 0.02, 60.0  # for reading the configuration and comparing with it
NOISE_PART = 0.2  # of a budget
_INFERRED = "Its decisions are inferred from the configuration."
_UNSURVEYED = "The configuration could not be read in time, so the line at fault may not be shown."

Told = Union[Report, Notice]


class Teller:
    """It counts the new findings in `counts`, by cause."""

    def __init__(self, samples: Samples, ledger: Ledger, counts: Counter[str], keeper: Keeper | None) -> None:
        self._samples, self._ledger, self._counts, self._keeper = samples, ledger, counts, keeper
        self._budget = Budget(SHARE, BURST_SECONDS)
        self._noise_budget = Budget(SHARE * NOISE_PART, BURST_SECONDS * NOISE_PART)
        self._coverage = Coverage(())
        self._coverage.start(samples.header)
        self._surveys = Surveys(self._coverage, None, remembered=128)  # it tells each finding once

    def examine(self, incident: Incident, *, is_noise: bool = False) -> Incident:
        """Call it at once, while the configuration still stands. A drop comes back with its rule."""
        budget = self._noise_budget if is_noise else self._budget
        if not budget.allows():
            return incident
        with budget.spending():
            if order := order_for(incident):
                self._samples.ask(order)
            return self._renewed().with_its_rule(incident)

    def wire_to_the_next_hop(self, incident: Incident) -> tuple[str, list[Link]] | None:
        """For one that has been examined."""
        if not self._budget.allows():
            return None
        with self._budget.spending():
            return self._renewed().wire_to_the_next_hop(incident)

    def has_survey(self, incident: Incident) -> bool:
        return self._surveys.survey_of(incident) is not None

    @property
    def keeps(self) -> bool:
        return self._keeper is not None

    def tell(self, sightings: Sequence[Sighting]) -> Iterator[Told]:
        """For incidents that have been examined. All that one trace has seen of a source comes together."""
        # A traced packet says more than a sample, and a scan of an address stands for its single ports.
        sightings = sorted(
            sightings, key=lambda each: (not each.is_traced, not each.is_real, not each.is_wide)
        )
        unfounded = self._overtaken(sightings)
        new, numbers = [], {}
        for sighting in sightings:
            if not (entry := self._ledger.find(sighting)):
                new.append(sighting)
                continue
            numbers[sighting.source] = entry.report.finding.id
            yield from self._ledger.join(entry, sighting)
            if sighting.is_traced and not entry.report.traced:
                yield from self._confirm(entry, sighting)
        # A real service gets a finding of its own beside a scan that the same rule drops.
        is_split = any(each.is_wide for each in new)
        for is_real in (True, False):
            group = [each for each in new if (each.is_real and is_split) is is_real]
            for incident in ranked(each.incident for each in group):
                its = [each for each in group if each.incident.key in (incident.key, *incident.effects)]
                its.sort(key=lambda each: each.incident.key != incident.key)
                report = self._report(incident, its[0], sum(self._counts.values()) + 1)
                self._counts[report.finding.cause] += 1
                self._ledger.add(report, its)
                numbers.update((each.source, report.finding.id) for each in its)
                yield from self._with_notices(report)
        for entry, source in unfounded.items():
            if not entry.sources:
                self._ledger.discard(entry)
                yield entry.update(Change.SUPERSEDED)._replace(superseded_by=numbers.get(source))

    def _overtaken(self, sightings: Sequence[Sighting]) -> dict[Entry, Source]:
        """Entries lose a source for which a trace shows other causes. Returns those that were untraced."""
        seen: dict[object, list[object]] = {}
        for each in sightings:
            seen.setdefault(each.source, []).append(each.incident.key)
        return {
            entry: each.source
            for each in sightings
            if each.is_traced and each.source
            for entry in self._ledger.release(each.source, keeping=seen[each.source])
            if not entry.report.traced
        }

    def _confirm(self, entry: Entry, sighting: Sighting) -> Iterator[Told]:
        told, incident = entry.report.finding, sighting.incident.copy()
        incident.root.first_ns = told.time_ns
        incident.root.subjects = dict.fromkeys([*incident.root.subjects, *entry.subjects[incident.key]])
        entry.report = self._report(incident, sighting, told.id)
        yield from self._with_notices(entry.update(Change.CONFIRMED))

    def _report(self, incident: Incident, sighting: Sighting, number: int) -> Report:
        root, surveys = incident.root, self._renewed()
        with self._budget.spending():
            explanation = surveys.explain(incident)
        finding = finding_of(incident, number, self._coverage, explanation)
        remark = _INFERRED if finding.decisions and not (sighting.is_traced or finding.rule) else ""
        remark = _UNSURVEYED if not explanation.is_surveyed and order_for(incident) else remark
        details = f"{finding.details} {remark}".strip()
        finding = replace(finding, details=details, packets=max(finding.packets, not finding.calls))
        path = None
        if self._keeper and sighting.records:
            path = self._keeper.keep(finding, sighting.records, surveys.survey_of(incident))
        dev = root.verdict.dev if root.verdict else root.facts.get("dev")
        return Report(finding, dev, sighting.is_traced, recording=path)

    def _with_notices(self, report: Report) -> Iterator[Told]:
        yield report
        while self._keeper and self._keeper.notices:
            yield Notice(self._keeper.notices.pop(0))

    def _renewed(self) -> Surveys:
        """Its own budgets bound the comparisons."""
        self._coverage.tick(Tick(time.time_ns()))
        self._surveys.renew()
        return self._surveys
