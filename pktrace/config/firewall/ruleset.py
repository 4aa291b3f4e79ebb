"""Tables, chains and rules, whichever tool they were written with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Callable, NamedTuple, Union

from pktrace.config.firewall.matching import Condition, Lookup, address_range
from pktrace.config.firewall.packet import ANY_ADDRESS, STATES, Number, Packet, Target

HOOKS = ("prerouting", "input", "forward", "output", "postrouting")


class Step(NamedTuple):
    """A rule, or a chain's policy. The fields are those of `model.Rule`."""

    family: str
    table: str
    chain: str
    handle: int | None  # only in a table that was written with nft
    number: int | None  # in its chain, from 1
    text: str | None  # None for a policy
    tool: str  # nft, iptables-nft, ip6tables-legacy, ...

    @property
    def policy(self) -> bool:
        return self.text is None


class Verdict(NamedTuple):
    kind: str  # accept, drop, reject, continue, return, jump or goto
    chain: str = ""


class SetField(NamedTuple):
    field: str
    value: Callable[[Packet], Number | None]


class Translate(NamedTuple):
    kind: str  # dnat, snat, masquerade or redirect
    text: str  # of the target; empty if the rule names none
    target: Target


class Choose(NamedTuple):
    """A map: one action for each row."""

    lookup: Lookup
    actions: Sequence[Action]


class Opaque(NamedTuple):
    """It may end the walk in any way, or set any mark."""

    may_rewrite: bool = False  # addresses and ports too


# A condition among the actions is one that nft tests after the rule has already changed something.
Action = Union[Verdict, SetField, Translate, Choose, Opaque, Condition]
Parsed = tuple[Sequence[Condition], Sequence[Action]]
# It works on a packet that has no connection: not yet, or because it is invalid.
NO_TRACKING = (
    SetField("is_tracked", lambda packet: False),
    SetField(
        "state", lambda packet: STATES["untracked"] if packet.state == STATES["invalid"] else packet.state
    ),
)


class Rule:
    __slots__ = ("actions", "chain", "conditions", "step")

    def __init__(
        self, chain: Chain, step: Step, conditions: Sequence[Condition], actions: Sequence[Action]
    ) -> None:
        self.chain, self.step, self.conditions, self.actions = chain, step, conditions, actions

    def possible_actions(self) -> Iterator[Action]:
        for action in self.actions:
            yield from action.actions if isinstance(action, Choose) else (action,)


class Table:
    def __init__(self, tool: str, family: str, name: str, parse: Callable[[str], Parsed]) -> None:
        self.tool, self.family, self.name, self.parse = tool, family, name, parse
        self.chains: dict[str, Chain] = {}

    def holds(self, step: Step) -> bool:
        return (self.tool, self.family, self.name) == (step.tool, step.family, step.table)

    def is_for(self, version: int) -> bool:
        return self.family in ("inet", "ip" if version == 4 else "ip6")


class Chain:
    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        self.hook: str | None = None  # this and the next three are for a base chain
        self.priority = 0
        self.is_nat = False
        self.policy = "accept"
        self.lines: list[tuple[str, int | None]] = []  # each rule's text and handle

    def step(self, text: str | None = None, handle: int | None = None, number: int | None = None) -> Step:
        return Step(self.table.family, self.table.name, self.name, handle, number, text, self.table.tool)

    @cached_property
    def rules(self) -> list[Rule]:
        """Those that do something. They are parsed when a packet first enters the chain."""
        rules = []
        for number, (text, handle) in enumerate(self.lines, 1):
            try:
                conditions, actions = self.table.parse(text)
            except (ValueError, LookupError):
                conditions, actions = (), (Opaque(may_rewrite=True),)
            if actions:
                rules.append(Rule(self, self.step(text, handle, number), conditions, actions))
        return rules

    @cached_property
    def targets(self) -> list[Chain]:
        """The chains that its own rules lead to."""
        actions = (action for rule in self.rules for action in rule.possible_actions())
        names = dict.fromkeys(action.chain for action in actions if isinstance(action, Verdict))
        return [self.table.chains[name] for name in names if name in self.table.chains]


def reach(chains: Sequence[Chain]) -> list[Chain]:
    """Those chains, and all that they lead to."""
    found, seen = list(chains), set(chains)
    for chain in found:
        new = [target for target in chain.targets if target not in seen]
        seen.update(new)
        found += new
    return found


def nat_target(text: str) -> Target:
    """Of `10.0.0.1-10.0.0.9:80-89`, `[fd00::1]:80`, `fd00::1` or `:80`. Raises ValueError."""
    addresses, ports = text, ""
    if "]:" in text or text.count(":") == 1:
        addresses, _, ports = text.rpartition(":")
    addresses = addresses.replace("[", "").replace("]", "")
    low, _, high = ports.partition("-")
    return Target(
        address_range(addresses) if addresses else ANY_ADDRESS,
        (int(low), int(high or low)) if ports else None,
    )
