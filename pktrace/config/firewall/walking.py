"""A packet's ways through the chains.

Where a condition cannot be evaluated, or two chains have one priority, the walk goes both ways. Ways that
come together again keep only the events that they share. So what holds for all ways is certain.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Callable, NamedTuple

from pktrace.config.firewall import connection
from pktrace.config.firewall.matching import Condition
from pktrace.config.firewall.packet import ANY_ADDRESS, ANY_NUMBER, ANY_PORT, Number, Packet, Passage, Target
from pktrace.config.firewall.ruleset import Action, Chain, Choose, Rule, SetField, Step, Translate, Verdict

UNKNOWN = "unknown"
_MOST_WORK = 150_000  # in rules tested; one that matches counts as several
_MOST_WAYS, _MOST_TIED, _DEEPEST = 256, 7, 64
_ACCEPT = Verdict("accept")


class TooComplex(Exception):
    pass


class Event(NamedTuple):
    """With a chain alone, the packet entered it. With a mark alone, it left the hook."""

    hook: str
    chain: Chain | None
    rule: Rule | None = None
    action: SetField | Translate | Verdict | None = None
    mark: Number | None = None


class Way(NamedTuple):
    packet: Packet
    events: tuple[Event, ...] = ()
    end: str | None = None  # accept, drop, reject or UNKNOWN; inside a chain also return
    step: Step | None = None  # that dropped it, or may have


Stage = Callable[[list[Way]], list[Way]]


def shared_events(ways: Sequence[Way]) -> tuple[Event, ...]:
    events = ways[0].events
    for way in ways[1:]:
        if way.events is not events:
            others = set(way.events)
            events = tuple(event for event in events if event in others)
    return events


def _merged(ways: list[Way]) -> list[Way]:
    if len(ways) < 2:
        return ways
    alike: dict[object, list[Way]] = {}
    for way in ways:
        alike.setdefault((way.packet, way.end, way.step), []).append(way)
    return [each[0]._replace(events=shared_events(each)) if each[1:] else each[0] for each in alike.values()]


class Walker:
    """Its methods raise TooComplex."""

    def __init__(
        self,
        passage: Passage,
        base_chains: Sequence[Chain],
        supposed: Mapping[Chain, Sequence[Rule]] | None = None,
        on_miss: Callable[[Rule, Packet], None] | None = None,
    ) -> None:
        """`supposed` has rules to take in the place of a chain's own."""
        self._passage, self._supposed, self._on_miss = passage, supposed or {}, on_miss
        self._base_chains = sorted(base_chains, key=lambda chain: chain.priority)
        self._has_nat = any(chain.is_nat and chain.lines for chain in base_chains)
        self._known: dict[tuple[Chain, Packet], list[Way]] = {}
        self._depth = 0
        self.work = 0
        self.doubts: list[Step] = []  # the rules that could not be evaluated
        self.at_nat: dict[str, Packet] = {}  # by hook, before its NAT chains

    def walk(self, packet: Packet) -> list[Way]:
        ways, ended = [Way(connection.at_the_start(packet, self._passage, self._has_nat))], []
        for stage in self._stages():
            ways = _merged(stage(ways))
            ended += [way for way in ways if way.end]
            if not (ways := [way for way in ways if not way.end]):
                break
        return [*ended, *(way._replace(end="accept") for way in ways)]

    def _stages(self) -> Iterable[Stage]:
        passage = self._passage
        for place, hook in enumerate(passage.hooks):
            chains = [chain for chain in self._base_chains if chain.hook == hook]
            stages = self._by_priority([chain for chain in chains if not chain.is_nat])
            if place == 0 and connection.is_looked_up_on(passage):
                stages.append((connection.TRACKING_PRIORITY, self._track))
            if connection.translates_at(passage, place):
                nat = partial(self._translate, [chain for chain in chains if chain.is_nat])
                stages.append((connection.NAT_PRIORITIES[hook], nat))
            yield partial(self._enter, hook)
            yield from (stage for _, stage in sorted(stages, key=lambda each: each[0]))
            yield self._leave

    def _by_priority(self, chains: list[Chain]) -> list[tuple[float, Stage]]:
        groups = groupby(chains, key=lambda chain: chain.priority)
        return [(priority, partial(self._in_any_order, list(tied))) for priority, tied in groups]

    def _enter(self, hook: str, ways: list[Way]) -> list[Way]:
        passage = self._passage
        is_own = hook == "output" or (hook == "postrouting" and "output" in passage.hooks)
        iif = "" if is_own else passage.iif
        oif = (
            "" if hook in ("prerouting", "input") else passage.first_oif if hook == "output" else passage.oif
        )
        return [way._replace(packet=way.packet._replace(hook=hook, iif=iif, oif=oif)) for way in ways]

    def _leave(self, ways: list[Way]) -> list[Way]:
        return [
            way._replace(events=(*way.events, Event(way.packet.hook, None, mark=way.packet.mark)))
            for way in ways
        ]

    def _track(self, ways: list[Way]) -> list[Way]:
        return [
            way._replace(packet=connection.tracked(way.packet, self._passage, self._has_nat)) for way in ways
        ]

    def _translate(self, chains: list[Chain], ways: list[Way]) -> list[Way]:
        """The kernel runs all NAT chains at one place in the hook, whatever their priorities."""
        self.at_nat.setdefault(ways[0].packet.hook, ways[0].packet)
        is_first = [connection.is_first(way.packet) for way in ways]
        later = [way for way, truth in zip(ways, is_first) if not truth]
        asking, done = [way for way, truth in zip(ways, is_first) if truth is not False], []
        for _, stage in self._by_priority(chains):
            asking = stage(asking)
            done += [way for way in asking if way.end or way.packet.translation]
            asking = [way for way in asking if not (way.end or way.packet.translation)]
        result = [way for way in done if way.end]
        for way in (*asking, *(way for way in done if not way.end)):
            packet = connection.translated(way.packet, self._passage)
            # Under other rules and with other addresses, it would not take the way that was seen.
            is_astray = packet.has_diverged and packet.is_at_odds and not way.packet.is_at_odds
            result.append(way._replace(end=UNKNOWN) if is_astray else way._replace(packet=packet))
        for way in later:
            result.append(way._replace(packet=connection.as_seen(way.packet, self._passage, self._has_nat)))
        return result

    def _in_any_order(self, chains: list[Chain], ways: list[Way]) -> list[Way]:
        """Of chains with one priority the newest comes first, and no listing says which that is."""
        tied = [chain for chain in chains if self._rules(chain) or chain.policy != "accept"]
        if len(tied) > _MOST_TIED:
            raise TooComplex
        ended: list[Way] = []
        waiting = {tuple(tied): ways}
        for _ in tied:
            before, waiting = waiting, {}
            for left, ways in before.items():
                for chain in left:
                    rest = waiting.setdefault(tuple(other for other in left if other is not chain), [])
                    for way in self._through(chain, _merged(ways)):
                        (ended if way.end or way.packet.translation else rest).append(way)
        ways = waiting[()]
        for chain in chains:
            ways = ways if chain in tied else self._through(chain, ways)
        return _merged([*ways, *ended])

    def _through(self, chain: Chain, ways: list[Way]) -> list[Way]:
        result = []
        for before in ways:
            for packet, events, end, step in self.run(chain, before.packet):
                if end is None and chain.policy == "drop":
                    end, step = "drop", chain.step()
                elif end is None:
                    events += (Event(packet.hook, chain, None, _ACCEPT),)
                if packet.translation and not chain.is_nat:
                    packet = packet._replace(translation=None)
                result.append(Way(packet, before.events + events, None if end == "accept" else end, step))
        self._spend(len(result))
        return result

    def _rules(self, chain: Chain) -> Sequence[Rule]:
        return self._supposed.get(chain, chain.rules)

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise TooComplex

    def run(self, chain: Chain, packet: Packet) -> list[Way]:
        """The ways through a chain and those that it leads to. One without an end comes back from it."""
        if (ways := self._known.get((chain, packet))) is None:
            self._depth += 1
            if self._depth > _DEEPEST:
                raise TooComplex
            ways = self._known[chain, packet] = self._run(chain, packet)
            self._depth -= 1
        return ways

    def _run(self, chain: Chain, packet: Packet) -> list[Way]:
        going = [Way(packet, (Event(packet.hook, chain),))]
        ended: list[Way] = []
        for rule in self._rules(chain):
            self._spend(len(going))
            after, has_acted = [], False
            for way in going:
                truth = self._test(rule, way.packet)
                if not truth:
                    after.append(way)
                if truth is not False:
                    has_acted = True
                    for result in self._act(rule, way):
                        (ended if result.end else after).append(result)
            if has_acted:
                if not (going := _merged(after)):
                    break
                if len(going) > _MOST_WAYS:
                    raise TooComplex
        return _merged([*going, *(way._replace(end=None) if way.end == "return" else way for way in ended)])

    def _test(self, rule: Rule, packet: Packet) -> bool | None:
        result: bool | None = True
        for condition in rule.conditions:
            if (truth := condition.test(packet)) is False:
                if self._on_miss:
                    self._on_miss(rule, packet)
                return False
            if truth is None:
                result = None
        if result is None:
            self.doubts.append(rule.step)
        return result

    def _act(self, rule: Rule, way: Way) -> list[Way]:
        going = [way]
        done: list[Way] = []
        for action in rule.actions:
            self._spend(sum(1 + len(each.events) // 16 for each in going))
            if isinstance(action, Condition):
                tested = [(each, action.test(each.packet)) for each in going]
                done += [each for each, truth in tested if not truth]
                going = [each for each, truth in tested if truth is not False]
            else:
                results = [result for each in going for result in self._do(rule, action, each)]
                done += [each for each in results if each.end]
                going = [each for each in results if not each.end]
        return done + going

    def _do(self, rule: Rule, action: Action, way: Way) -> list[Way]:
        packet = way.packet
        if isinstance(action, Choose):
            chosen = dict.fromkeys(
                action.actions[row] for row in action.lookup.find(packet) if row is not None
            )
            return [result for each in chosen for result in self._do(rule, each, way)]
        if not isinstance(action, (SetField, Translate, Verdict)):
            return self._anything(rule, way, getattr(action, "may_rewrite", False))
        events = (*way.events, Event(packet.hook, rule.chain, rule, action))
        if isinstance(action, SetField):
            return [Way(packet._replace(**{action.field: action.value(packet)}), events)]  # type: ignore[arg-type]
        if isinstance(action, Translate):
            return [Way(packet._replace(translation=action.target), events, "accept")]
        if action.kind in ("drop", "reject"):
            return [Way(packet, events, action.kind, rule.step)]
        if action.kind not in ("jump", "goto"):
            return [Way(packet, events, None if action.kind == "continue" else action.kind)]
        if not (target := rule.chain.table.chains.get(action.chain)):
            return self._anything(rule, way, may_rewrite=True)
        back = "return" if action.kind == "goto" else None
        inside = self.run(target, packet)
        self._spend(len(inside))
        return [Way(each.packet, events + each.events, each.end or back, each.step) for each in inside]

    def _anything(self, rule: Rule, way: Way, may_rewrite: bool) -> list[Way]:
        self.doubts.append(rule.step)
        packet = way.packet._replace(mark=ANY_NUMBER, ct_mark=ANY_NUMBER)
        if may_rewrite:
            packet = packet._replace(src=None, sport=None, dst=None, dport=None)
        return [
            Way(packet, way.events),
            Way(packet._replace(translation=Target(ANY_ADDRESS, ANY_PORT)), way.events, "accept"),
            Way(packet, way.events, UNKNOWN, rule.step),
        ]
