"""Folds the differences between two traces, which are by sort of packet, into one for each fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from pktrace.diff.comparison import Comparison, Difference
from pktrace.diff.names import steady_namespace
from pktrace.diff.profiles import MAX_ROUTES, Profile, Way
from pktrace.diff.routes import Mark, site_of
from pktrace.findings.facts import Endpoint, Query
from pktrace.model import Conversation, Finding, Flow, Verdict, reply_to
from pktrace.wire import RST
from pktrace.words import counted

_End = tuple[Optional[str], Optional[int]]
_ConversationKey = tuple[str, frozenset[_End]]  # a protocol, and who speaks it, in either direction


@dataclass
class Fault:
    """A finding of one trace, or a change that is none, with the differences that come of it."""

    side: str  # good or bad: the trace that has it
    finding: Finding | None = None
    is_in_both: bool = False  # the other trace has the finding too, for other packets
    lead: Difference | None = None  # the one that shows it best
    others: list[Difference] = field(default_factory=list)


class Account(NamedTuple):
    comparison: Comparison
    faults: list[Fault]  # the bad trace's findings first, by rank
    shared: list[Finding]  # that both traces have
    undecided: list[tuple[str, Finding]]  # with their side: the other trace has gaps, and may hide them

    @property
    def differs(self) -> bool:
        return bool(self.faults)

    @property
    def doubts(self) -> list[str]:
        """Why a difference may have gone unseen, beside the findings and sorts that are undecided."""
        profiles = {"good": self.comparison.good, "bad": self.comparison.bad}
        doubts: list[str] = []
        for side, profile in profiles.items():
            doubts += [f"{side}: {each}" for each in profile.conclusion.absent]
            if profile.doubt:
                doubts.append(f"what the {side} trace lacks: {profile.doubt}")
            if profile.unusable:
                packets = counted(profile.unusable, "packet")
                doubts.append(f"{packets} of the {side} trace, with an unknown end or of too many types")
        are_empty = not any(each.packets or each.has_calls or each.drops_only for each in profiles.values())
        if are_empty and not doubts:
            doubts.append("neither trace has a matching packet")
        return doubts

    @property
    def undecided_count(self) -> int:
        return len(self.comparison.undecided) + len(self.undecided) + len(self.doubts)


def _way(difference: Difference, side: str) -> Way | None:
    return difference.bad if side == "bad" else difference.good


def _flows(difference: Difference) -> list[Flow]:
    return [flow for way in (difference.bad, difference.good) if way for flow in way.flows]


def _conversation_keys(flow: Flow) -> Iterator[_ConversationKey]:
    """With both ports, and with only the service's, which the other trace has too."""
    ends = [(flow.src, flow.sport), (flow.dst, flow.dport)]
    yield flow.proto, frozenset(ends)
    client, server = sorted(ends, key=lambda end: -(end[1] or 0))
    yield flow.proto, frozenset([(client[0], None), server])


def _detour(difference: Difference) -> frozenset[tuple[str, Mark]]:
    """The places and milestones that only one side passed. A milestone's device depends on the direction."""
    if not (difference.good and difference.bad and difference.parting):
        return frozenset()
    good, bad = (Counter(way.route.course.marks) for way in (difference.good, difference.bad))
    return frozenset(
        (side, mark._replace(dev=None) if mark.function else mark)
        for side, marks in (("good", good - bad), ("bad", bad - good))
        for mark in marks
    )


def _leads_to(difference: Difference, fault: Fault) -> bool:
    """Whether a finding without a loss may come of the detour: other devices, or a qdisc at its place."""
    netns = fault.finding and steady_namespace(fault.finding.netns)
    marks = (mark for side, mark in _detour(difference) if side == fault.side)
    return any(not mark.function or mark.netns == netns for mark in marks)


def ends_alike(difference: Difference) -> bool:
    return bool(
        difference.good and difference.bad and difference.good.route.fate == difference.bad.route.fate
    )


def _is_lost(way: Way | None) -> bool:
    return bool(way and (way.route.verdict.kind == "dropped" or way.route.verdict.cause == "never-arrived"))


def _conversations(finding: Finding, profile: Profile) -> list[Conversation]:
    return [each for each in profile.conclusion.conversations if each.id in finding.conversations]


def _identity(fault: Finding | Verdict) -> tuple[object, ...]:
    return (fault.cause, *site_of(fault))


def _is_one_rule(one: Finding, other: Finding) -> bool:
    return (one.rule and one.rule.text) == (other.rule and other.rule.text)


def _questions(finding: Finding) -> set[object]:
    """Healthy hosts get DNS errors too, so those are told apart by what was asked and answered."""
    return {(each.name, finding.subcause) for each in finding.subjects if isinstance(each, Query)}


def _topic(conversation: Conversation) -> tuple[object, ...]:
    return (conversation.flow._replace(sport=None), conversation.dns and conversation.dns.name)


def _may_hide(other: Profile, finding: Finding, own: Profile) -> bool:
    """A trace with gaps is cleared of a finding only by a like conversation that went well, seen whole."""
    if other.drops_only:
        return not finding.calls
    topics = {_topic(each): each.flow for each in _conversations(finding, own)}
    protocols = {"", *(flow.proto for flow in topics.values())}
    if not other.doubt and not any(sort.proto in protocols or not topics for sort in other.blurred):
        return False
    if len(other.blurred_flows) >= MAX_ROUTES:  # so it is not known which were seen whole
        return True
    return not any(
        each.outcome == "completed"
        and not each.troubled
        and _topic(each) in topics
        and other.blurred_flows.isdisjoint((each.flow, reply_to(each.flow)))
        for each in other.conclusion.conversations
    )


def _is_noted(difference: Difference, side: str, profile: Profile) -> bool:
    """Whether it is only a drop or a reset that did no harm."""
    way, conclusion = _way(difference, side), profile.conclusion
    if not way or not conclusion.notes or not (_is_lost(way) or difference.kind == f"only-{side}"):
        return False

    def is_about_it(finding: Finding) -> bool:
        ends = {each for flow in way.flows for each in (Endpoint(*flow[1:3]), Endpoint(*flow[3:]))}
        return not ends.isdisjoint(finding.subjects)

    is_a_reset = bool(way.route.headers and way.route.headers.tcp_flags & RST)
    if not (_is_lost(way) or is_a_reset) or any(map(is_about_it, conclusion.findings)):
        return False
    return any(map(is_about_it, conclusion.notes))


class _Folder:
    def __init__(self, comparison: Comparison) -> None:
        self._profiles = {"bad": comparison.bad, "good": comparison.good}
        self._left = {
            number: difference
            for number, difference in enumerate(comparison.differences)
            if not any(_is_noted(difference, side, profile) for side, profile in self._profiles.items())
        }
        self._account = Account(comparison, [], [], [])
        self._by_conversation: dict[_ConversationKey, Fault] = {}
        self._by_sameness: dict[object, Fault] = {}
        self._by_detour: dict[tuple[str, Mark], Fault] = {}

    def fold(self) -> Account:
        self._add_findings("bad", "good")
        self._add_findings("good", "bad")
        absent = []
        for difference in self._left.values():
            if fault := self._explaining(difference):
                self._join(fault, difference)
            elif difference.kind == "only-good" and not _is_lost(difference.good):
                absent.append(difference)
            else:
                self._start(difference)
        sequels = self._sequels() if absent else {}
        for difference in absent:
            if fault := self._explaining(difference) or self._preceding(difference, sequels):
                self._join(fault, difference)
            else:
                self._start(difference)
        return self._account

    def _add_findings(self, side: str, other_side: str) -> None:
        profile, other = self._profiles[side], self._profiles[other_side]
        counterparts: dict[object, list[Finding]] = {}
        for finding in other.conclusion.findings:
            counterparts.setdefault(_identity(finding), []).append(finding)
        # Drops have been compared packet by packet, so such a finding is no news without a difference.
        drops = {_identity(way.route.verdict) for way in profile.ways() if _is_lost(way)}
        for finding, numbers in self._losses(side):
            like = counterparts.get(_identity(finding), [])
            asked = {question for each in like for question in _questions(each)}
            is_in_both = bool(like) and _questions(finding) <= asked
            is_hidden = _may_hide(other, finding, profile)
            if numbers or not (is_in_both or is_hidden or _identity(finding) in drops):
                fault = Fault(side, finding, is_in_both and any(_is_one_rule(finding, each) for each in like))
                self._account.faults.append(fault)
                for number in numbers:
                    self._join(fault, self._left.pop(number), may_lead=True)
                self._claim_conversations(fault, finding)
            elif is_in_both and side == "bad":
                self._account.shared.append(finding)
            elif is_hidden and not is_in_both:
                self._account.undecided.append((side, finding))

    def _losses(self, side: str) -> Iterable[tuple[Finding, list[int]]]:
        """Each finding, with the numbers of the differences in which packets were lost to it."""
        findings = self._profiles[side].conclusion.findings
        ranks: dict[object, int] = {}
        for rank, finding in enumerate(findings):
            for key in (*finding.examples, (_identity(finding), finding.rule)):
                ranks.setdefault(key, rank)
        shares: list[list[int]] = [[] for _ in findings]
        for number, difference in self._left.items():
            way = _way(difference, side)
            if not (way and _is_lost(way)) or ends_alike(difference):
                continue
            if difference.kind == "only-good" and self._of_conversation(way.flows):
                continue  # the bad trace did not get that far
            verdict = way.route.verdict
            owner = ranks.get(way.route.packet_id, ranks.get((_identity(verdict), verdict.rule)))
            if owner is not None:
                shares[owner].append(number)
        return zip(findings, shares)

    def _claim_conversations(self, fault: Fault, finding: Finding) -> None:
        self._claim(fault, finding.flows)
        for flow in finding.flows if finding.calls else ():  # it had no source yet
            self._by_conversation.setdefault((flow.proto, frozenset([(flow.dst, flow.dport or None)])), fault)

    def _claim(self, fault: Fault, flows: Iterable[Flow]) -> None:
        for flow in flows:
            for key in _conversation_keys(flow):
                self._by_conversation.setdefault(key, fault)

    def _of_conversation(self, flows: Iterable[Flow]) -> Fault | None:
        keys = [key for flow in sorted(flows, key=str) for key in _conversation_keys(flow)]
        keys += [(proto, frozenset([end])) for proto, ends in keys for end in ends]
        return next((self._by_conversation[key] for key in keys if key in self._by_conversation), None)

    @staticmethod
    def _sameness(difference: Difference) -> object:
        """Equal for the differences that one change makes to packets of unrelated sorts."""
        if ends_alike(difference):
            return _detour(difference) or None
        ways = (difference.bad, difference.good)
        lost = [way and _is_lost(way) and (way.route.fate, way.route.verdict.rule) for way in ways]
        if any(lost):
            return (lost[0] or None, None if lost[0] else lost[1])
        return tuple(way.route.fate for way in ways if way) if all(ways) else None

    def _explaining(self, difference: Difference) -> Fault | None:
        if fault := self._by_sameness.get(self._sameness(difference)):
            return fault
        fault = self._of_conversation(_flows(difference))
        if ends_alike(difference):
            # A firewall's first rule adds a hook to the way of every packet, also of those that it lets pass.
            owners = [self._by_detour.get(mark) for mark in _detour(difference)]
            if owners and all(owner is owners[0] for owner in owners) and owners[0]:
                return owners[0]
            return fault if fault and not fault.lead and _leads_to(difference, fault) else None
        # Only a finding can say that one loss comes of another.
        is_lost = _is_lost(difference.bad) or _is_lost(difference.good)
        return fault if fault and (fault.finding or not is_lost) else None

    def _start(self, difference: Difference) -> None:
        is_mended = _is_lost(difference.good) and not _is_lost(difference.bad)
        fault = Fault("good" if is_mended or not difference.bad else "bad")
        self._account.faults.append(fault)
        self._join(fault, difference, may_lead=True)

    def _join(self, fault: Fault, difference: Difference, *, may_lead: bool = False) -> None:
        if fault.lead or not (may_lead or ends_alike(difference)):
            fault.others.append(difference)
        else:
            fault.lead = difference
            if sameness := self._sameness(difference):
                self._by_sameness.setdefault(sameness, fault)
            for mark in _detour(difference):
                if mark[0] == fault.side:
                    self._by_detour.setdefault(mark, fault)
        if not ends_alike(difference):
            self._claim(fault, _flows(difference))

    def _sequels(self) -> dict[str | None, tuple[int, Fault]]:
        """By address: the first packet of the good trace that a fault of the bad one would have befallen."""
        first: dict[str | None, tuple[int, Fault]] = {}
        for way in sorted(self._profiles["good"].ways(), key=lambda way: way.route.packet_id):
            fault = self._of_conversation(way.flows)
            if fault and fault.side == "bad" and fault.finding:
                for address in (address for flow in way.flows for address in (flow.src, flow.dst)):
                    first.setdefault(address, (way.route.packet_id, fault))
        return first

    @staticmethod
    def _preceding(difference: Difference, sequels: dict[str | None, tuple[int, Fault]]) -> Fault | None:
        """After a failed lookup there is no connection, and after a lost request no query to a database."""
        assert difference.good
        route = difference.good.route
        number, fault = sequels.get(route.headers and route.headers.flow.src, (0, None))
        return fault if number < route.packet_id else None


def fold(comparison: Comparison) -> Account:
    return _Folder(comparison).fold()
