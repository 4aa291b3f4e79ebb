"""What a namespace's rules do with one packet."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from pktrace import model
from pktrace.config.firewall import iptables, nft
from pktrace.config.firewall.closeness import SPECIFIC, fields_of, specificity
from pktrace.config.firewall.listings import UNREAD
from pktrace.config.firewall.near_misses import NearMiss, near_misses
from pktrace.config.firewall.outcome import Outcome, has_effect, is_mark
from pktrace.config.firewall.packet import STATES, Passage, first_packet
from pktrace.config.firewall.ruleset import HOOKS, Chain, Opaque, Step, Table, Translate, Verdict, reach
from pktrace.config.firewall.shadows import Shadowed, shadowed
from pktrace.config.firewall.walking import UNKNOWN, TooComplex, Way

_VERSIONS: dict[str, tuple[int, ...]] = {
    "nft": (4, 6),
    "iptables-nft": (4,),
    "iptables-legacy": (4,),
    "ip6tables-nft": (6,),
    "ip6tables-legacy": (6,),
}
TOOLS = tuple(_VERSIONS)


class Entered(NamedTuple):
    family: str
    table: str
    name: str
    hook: str
    tool: str
    is_base: bool


class Marking(NamedTuple):
    step: Step
    hook: str


class Translation(NamedTuple):
    step: Step
    hook: str
    kind: str  # dnat, snat, masquerade, redirect or netmap
    target: str  # as in the rule, such as 10.0.2.7:80; empty if it names none


class Suspects(NamedTuple):
    rules: list[tuple[Step, model.Rule]]  # or policies, each also as a trace would name it
    is_certain: bool  # that one of them drops the packet


class Walk:
    """Only what is certain: a chain or a rule that the packet may or may not have met is left out."""

    def __init__(self, outcome: Outcome | None, why_unknown: str | None = None) -> None:
        self._outcome = outcome
        ways, events = (outcome.ways, outcome.events) if outcome else ([], ())
        ends = {"drop" if way.end == UNKNOWN and outcome and outcome.is_dropped else way.end for way in ways}
        steps = {way.step for way in ways}
        is_decided = len(ends) == 1 and UNKNOWN not in ends and not why_unknown
        # accept, drop or reject
        self.verdict: str | None = ends.pop() if is_decided else None
        if outcome and not is_decided and not why_unknown:
            doubts = [step for step in outcome.walker.doubts if step in steps] or outcome.walker.doubts
            why_unknown = (
                f"`{doubts[0].text}` cannot be evaluated" if doubts else "too little is known of the packet"
            )
        self.why_unknown = why_unknown
        # Whether the rules can have done what the trace saw: its end, and its translations.
        self.agrees: bool | None = outcome.agrees if outcome else None
        self.chains = list(
            dict.fromkeys(
                _entered(each.chain, each.hook) for each in events if each.chain and not each.action
            )
        )
        self.marks = [
            Marking(each.rule.step, each.hook) for each in events if each.rule and is_mark(each.action)
        ]
        self.translations = [
            Translation(each.rule.step, each.hook, each.action.kind, each.action.text)
            for each in events
            if each.rule and isinstance(each.action, Translate)
        ]
        # At the end of each hook that it got through, where all its bits are known.
        self.mark = {each.hook: each.mark for each in events if isinstance(each.mark, int)}
        # One for each base chain that let it pass. An accept is final only for its own base chain.
        self.accepted_by = [
            each.rule.step if each.rule else each.chain.step()
            for each in events
            if each.chain and each.action == Verdict("accept")
        ]
        # The rule or policy that dropped it; or else the last rule, or failing that policy, that accepted it.
        self.ended_by: Step | None = steps.pop() if is_decided and len(steps) == 1 else None
        if self.verdict == "accept" and self.accepted_by:
            rules = [each.rule.step for each in events if each.rule and has_effect(each, "accept")]
            self.ended_by = (rules or self.accepted_by)[-1]

    def suspects(self, hooks: Collection[str]) -> Suspects | None:
        """For a packet that one of these hooks has dropped. None if the rules could not be walked."""
        if not (outcome := self._outcome):
            return None
        ways = [way for way in outcome.ways if way.packet.hook in hooks or way.end == "accept"]
        found = {way.step: _suspect(way, way.step, outcome) for way in ways if way.step}
        return Suspects(list(found.values()), all(way.end in ("drop", "reject") for way in ways))

    def near_misses(self, wanted: str) -> list[NearMiss]:
        """For accept, dnat, snat or mark. The one that was most probably meant comes first."""
        return near_misses(self._outcome, wanted) if self._outcome else []

    def shadowed(self, wanted: str) -> list[Shadowed]:
        return shadowed(self._outcome, wanted) if self._outcome else []

    @property
    def fell_through(self) -> bool:
        """It was dropped by a policy, or by a rule that names no address, port or device."""
        outcome, end = self._outcome, self.ended_by
        if not outcome or not end or not outcome.is_dropped:
            return False
        rules = (each.rule for each in outcome.events if each.rule and each.rule.step == end)
        return all(specificity(rule.conditions, outcome.packet) < SPECIFIC for rule in rules)

    @property
    def lacks_rule_for_replies(self) -> bool:
        """It was dropped though its connection is known, and no rule there lets such packets pass."""
        outcome, end = self._outcome, self.ended_by
        if not outcome or not end or not outcome.is_dropped:
            return False
        packet = outcome.ways[0].packet
        if packet.state not in (STATES["established"], STATES["related"]):
            return False
        bases = [each for each in outcome.base_chains if each.hook == packet.hook and each.table.holds(end)]
        conditions = (each for chain in reach(bases) for rule in chain.rules for each in rule.conditions)
        return not any("state" in fields_of(each) and each.test(packet) is not False for each in conditions)


def _suspect(way: Way, step: Step, outcome: Outcome) -> tuple[Step, model.Rule]:
    hook, is_legacy = way.packet.hook, step.tool.endswith("legacy")
    entered = [each.chain for each in way.events if each.chain and each.hook == hook and not each.action]
    bases = (each for each in (*reversed(entered), *outcome.base_chains) if each.hook == hook)
    base = next(each.name for each in bases if each.table.holds(step))
    jumps = tuple(dict.fromkeys((base, step.chain)))  # without the chains between them
    number = step.number if is_legacy else None
    return step, model.Rule(*step[:4], step.text, step.policy, jumps, hook, number)


def _entered(chain: Chain, hook: str) -> Entered:
    table = chain.table
    return Entered(table.family, table.name, chain.name, hook, table.tool, chain.hook is not None)


def _may_drop(chain: Chain) -> bool:
    actions = (action for each in reach([chain]) for rule in each.rules for action in rule.possible_actions())
    ends = (Verdict("drop"), Verdict("reject"))
    return chain.policy == "drop" or any(isinstance(action, Opaque) or action in ends for action in actions)


class Firewall:
    def __init__(self, listings: Mapping[str, str]) -> None:
        """From `listings.read`. Other keys are ignored. Nothing is parsed until it is needed."""
        self._listings = {tool: listings[tool] for tool in _VERSIONS if tool in listings}
        self._parsed: dict[str, list[Table] | str] = {}

    def tables_of(self, tool: str) -> list[Table] | str:
        """Or why they are not known."""
        if tool not in self._parsed:
            listing = self._listings[tool]
            try:
                if listing.startswith(UNREAD):
                    self._parsed[tool] = listing[len(UNREAD) :]
                else:
                    self._parsed[tool] = (
                        nft.parse(listing) if tool == "nft" else iptables.parse(tool, listing)
                    )
            except (ValueError, LookupError):
                self._parsed[tool] = f"the listing of {tool} is not understood"
        return self._parsed[tool]

    @cached_property
    def is_empty(self) -> bool:
        """Whether it is known to have no rule, and no policy but accept."""
        for tables in map(self.tables_of, self._listings):
            if isinstance(tables, str):
                return False
            if any(
                chain.lines or chain.policy != "accept" for each in tables for chain in each.chains.values()
            ):
                return False
        return True

    def walk(
        self, passage: Passage, dropped_by: model.Rule | None = None, was_accepted: bool = False
    ) -> Walk:
        """`dropped_by`, or `was_accepted` by all the hooks, is what the trace saw. It settles what it can."""
        if not (packet := first_packet(passage)) or not passage.hooks or not set(passage.hooks) <= set(HOOKS):
            return Walk(None, "only the hooks of IPv4 and IPv6 are evaluated")
        if dropped_by and (dropped_by.family not in ("ip", "ip6", "inet") or dropped_by.hook == "ingress"):
            return Walk(None, f"the {dropped_by.hook} hook of {dropped_by.family} tables is not evaluated")
        tables: list[Table] = []
        for tool in self._listings:
            if packet.version in _VERSIONS[tool]:
                if isinstance(found := self.tables_of(tool), str):
                    return Walk(None, found)
                tables += found
        try:
            ours = [table for table in tables if table.is_for(packet.version)]
            outcome = Outcome(ours, passage, packet, dropped_by, was_accepted)
        except TooComplex:
            return Walk(None, "the rules leave too many possibilities")
        if not (dropped_by or was_accepted or outcome.is_dropped) and (below := self.chain_below_ip()):
            return Walk(outcome, f"the chain {below} is not evaluated")
        return Walk(outcome)

    def chain_below_ip(self) -> str | None:
        """One that may drop a packet, and that no walk enters."""
        tables = self.tables_of("nft") if "nft" in self._listings else []
        for table in [] if isinstance(tables, str) else tables:
            for chain in table.chains.values():
                is_below_ip = table.family in ("bridge", "netdev") or chain.hook == "ingress"
                if chain.hook and is_below_ip and _may_drop(chain):
                    return f"{chain.name} of {table.family} {table.name}"
        return None
