"""Orders a survey of the configuration once for each distinct fault, and finds it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.config.namespace import Link
from pktrace.config.network import Network
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.result import Explanation
from pktrace.findings.declarations import Severity
from pktrace.findings.incident import Incident
from pktrace.findings.questions import Ask
from pktrace.flows.coverage import Coverage
from pktrace.packets.tables import Recent
from pktrace.stream.records import SURVEY, Order, Survey
from pktrace.subsystems.netfilter import netfilter, nfqueue
from pktrace.words import counted

_PER_TICK = 2
_AT_ONCE, _COMPARISON_NS = 32, 5_000_000_000  # so many findings in a row, and then one in so long
_MAX_WANTED = 256
_PATIENCE_NS = 3_000_000_000  # a finding waits so long for its survey before it is announced
_UNSURVEYED = (
    "The configuration behind {} could not be read in time, so the line at fault may not be shown. Keep the "
    "namespaces until the trace has ended, and narrow the filter."
)


class _Wanted(NamedTuple):
    host: str
    since_ns: int
    inodes: list[int]
    addresses: list[str]
    rank: tuple[object, ...]
    noticed_ns: int


class Surveys:
    """Without `ask`, as in a replay, there are only those that were recorded. It waits for them alike."""

    def __init__(self, coverage: Coverage, ask: Ask | None, remembered: int = 2048) -> None:
        self._coverage, self._ask = coverage, ask
        self._noticed: Recent[object, bool] = Recent(4096)
        self._wanted: dict[object, _Wanted] = {}  # until it has come
        self._unasked: list[object] = []
        self._explained: Recent[object, Explanation] = Recent(remembered)  # a long trace forgets old surveys
        self._networks: Recent[tuple[str, int], Network] = Recent(4)
        self._paid_ns = 0

    def want(self, incident: Incident) -> None:
        if incident.key in self._noticed or len(self._wanted) >= _MAX_WANTED:
            return
        self._noticed.keep(incident.key, True)
        root = incident.root
        if self._coverage[root.host].header.surveys is not None and (attempt := Attempt(incident)).inodes:
            now_ns = self._coverage[root.host].now_ns
            wanted = _Wanted(
                root.host, root.first_ns, attempt.inodes, attempt.addresses, incident.rank, now_ns
            )
            self._wanted[incident.key] = wanted
            self._unasked.append(incident.key)

    def order(self, *, is_last_chance: bool = False) -> bool:
        """Whether it has sent any. The collector leaves out one that it has no time for, until the end."""
        if not self._wanted:
            return False
        self._wanted = {key: each for key, each in self._wanted.items() if not self._find(*each[:3])}
        if not self._ask:
            return False
        if is_last_chance:
            keys, self._unasked = (
                sorted(self._wanted, key=lambda key: self._wanted[key].rank)[:_AT_ONCE],
                [],
            )
        else:
            self._unasked = [key for key in self._unasked if key in self._wanted]
            keys, self._unasked = self._unasked[:_PER_TICK], self._unasked[_PER_TICK:]
        for host, since_ns, inodes, addresses, *_ in map(self._wanted.__getitem__, keys):
            self._ask(self._coverage[host].header.number, Order("", SURVEY, [since_ns, *inodes, *addresses]))
        return bool(keys)

    def is_awaited(self, incident: Incident) -> bool:
        wanted = self._wanted.get(incident.key)
        return bool(wanted and self._coverage[wanted.host].now_ns - wanted.noticed_ns < _PATIENCE_NS)

    def _find(self, host: str, since_ns: int, inodes: list[int]) -> Survey | None:
        """The first since the fault began."""
        surveys: list[Survey] = list(self._coverage[host].header.surveys or ())
        return next((each for each in surveys if each.covers(inodes, since_ns)), None)

    def _may_compare(self, host: str) -> bool:
        """Among thousands of rules it takes a fraction of a second, and there may be 1,000 findings."""
        now_ns = self._coverage[host].now_ns
        self._paid_ns = max(self._paid_ns, now_ns - _AT_ONCE * _COMPARISON_NS)
        if is_allowed := self._paid_ns < now_ns:
            self._paid_ns += _COMPARISON_NS
        return is_allowed

    def renew(self) -> None:
        """For the last screen, whose first findings count most."""
        self._paid_ns = 0

    def caveats(self, findings: Sequence[Incident]) -> list[str]:
        """Once those have been explained."""
        surveyed = (each for each in findings if self._coverage[each.root.host].header.surveys is not None)
        # What only a capture from the far end has seen passed no namespace that could be surveyed.
        failures = (each for each in surveyed if each.severity <= Severity.FAILURE and Attempt(each).inodes)
        lacking = sum(each.key not in self._explained for each in failures)
        return [_UNSURVEYED.format(counted(lacking, "finding"))] if lacking else []

    def survey_of(self, incident: Incident) -> Survey | None:
        return self._covering(incident, Attempt(incident).inodes)

    def _covering(self, incident: Incident, inodes: list[int]) -> Survey | None:
        # A fault is surveyed once, which may be before the part of it that is shown.
        root = (incident.whole or incident).root
        host, since_ns = root.host, root.first_ns
        found = self._find(host, since_ns, inodes) or self._find(host, since_ns, inodes[:1])
        return found if inodes else None

    def _surveyed(self, incident: Incident) -> Attempt:
        """Its network is empty if there is no survey, or no time to compare."""
        attempt, root = Attempt(incident), incident.root
        if (survey := self._covering(incident, attempt.inodes)) and self._may_compare(root.host):
            key = root.host, survey.time
            attempt.compare_with(self._networks.get(key) or self._networks.keep(key, Network(survey)))
        return attempt

    def with_its_rule(self, incident: Incident) -> Incident:
        """For a drop that only `pktrace watch` has seen. Any other incident stays as it is."""
        if not _lacks_its_rule(incident):
            return incident
        from pktrace.findings.decisions.inference import infer_rule

        return infer_rule(
            incident, self._surveyed(incident), self._coverage[incident.root.host].header.way_in
        )

    def wire_to_the_next_hop(self, incident: Incident) -> tuple[str, list[Link]] | None:
        from pktrace.findings.decisions import explanation, links  # noqa: F401 (the first fixes their order)

        attempt = self._surveyed(incident)
        return links.wire_to_the_next_hop(attempt) if attempt.way else None

    def explain(self, incident: Incident) -> Explanation:
        from pktrace.findings.decisions.explanation import explain  # slow, and only a finding needs it

        attempt, root = self._surveyed(incident), incident.root
        if not attempt.network.namespaces and (earlier := self._explained.get(incident.key)):
            return earlier
        remarks = (*root.remarks, *incident.remarks)
        is_known = root.kind.symptom.root_cause or any(each.root_cause for each in remarks)
        found = explain(attempt, may_blame=not is_known)
        return self._explained.keep(incident.key, found) if found.is_surveyed else found


def _lacks_its_rule(incident: Incident) -> bool:
    root = incident.root
    is_vague = root.kind.cause in (netfilter.FIREWALL.name, nfqueue.QUEUE.name) and not root.kind.subcause
    return is_vague and bool(root.lineage and root.lineage[-1].sampled)


def order_for(incident: Incident) -> Order | None:
    """None if it has passed no namespace that could be surveyed."""
    attempt = Attempt(incident)
    arguments: list[str | int] = [incident.root.first_ns, *attempt.inodes, *attempt.addresses]
    return Order("", SURVEY, arguments) if attempt.inodes else None
