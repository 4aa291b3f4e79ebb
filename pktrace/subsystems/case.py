"""One packet's end, and the rules that the subsystems have for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Callable, NamedTuple, Optional, Union

from pktrace.model import Fact, Flow, Headers, Program, Rule, Socket
from pktrace.subsystems.declarations import NO_REASON, ROLES, STAGES, Diagnosis, Evidence, NameSet


class Unproven(Exception):
    """A rule relies on a hop being absent, and events of this packet were lost."""


class Drop(NamedTuple):
    reason: str | None
    function: str | None
    mtu: int
    route_error: int  # an errno, or 0
    forwards_ipv4: bool
    forwards_ipv6: bool


class Arrival(NamedTuple):
    """The packet reached a socket."""

    hop: int
    socket: Socket
    accept_queue_full: bool


class Sighting(NamedTuple):
    """The evidence that was read at one hop. That of the drop comes after the last."""

    hop: int
    function: str
    values: dict[str, int | str]


def last_stage(functions: Sequence[str]) -> tuple[str | None, int]:
    """How far a packet had got, and the hop that says so."""
    for at in range(len(functions) - 1, -1, -1):
        if functions[at] in STAGES:
            return STAGES[functions[at]], at
    return None, 0


class Case(NamedTuple):
    functions: tuple[str, ...]
    stage: str | None
    stage_hop: int
    alive: bool
    complete: bool  # no event of this packet was lost
    netns: str | None
    dev: str | None
    headers: Headers | None  # as last seen
    drop: Drop | None
    arrival: Arrival | None
    program: Program | None  # the last tc or XDP program that saw it
    rule: Rule | None  # of nftables
    sightings: Sequence[Sighting]
    consulted: list[Fact]  # the evidence that `last` has handed out, for the verdict

    @property
    def tail(self) -> tuple[str, ...]:
        """The hops since its last stage began."""
        return self.functions[self.stage_hop :]

    @property
    def reason(self) -> str:
        return (self.drop and self.drop.reason) or NO_REASON

    @property
    def place(self) -> str:
        """The function that dropped it."""
        return (self.drop and self.drop.function) or ""

    @property
    def flow(self) -> Flow:
        return self.headers.flow if self.headers else Flow("unknown")

    @property
    def is_ipv6(self) -> bool:
        return ":" in (self.flow.dst or "")

    def latest(self, functions: NameSet, since: int = 0) -> int | None:
        """The number of the last hop at one of these."""
        hops = range(len(self.functions) - 1, since - 1, -1)
        return next((at for at in hops if self.functions[at] in functions), None)

    def require_complete(self) -> None:
        """For a conclusion from something that was not seen."""
        if not self.complete:
            raise Unproven

    def lacks(self, functions: NameSet, since: int | None = None) -> bool:
        """Whether it passed none of these, since that hop or in its last stage. The rule must need them."""
        if self.latest(functions, self.stage_hop if since is None else since) is not None:
            return False
        self.require_complete()
        return True

    def last(self, evidence: Evidence, since: int | None = None) -> SimpleNamespace | None:
        """Its latest fields and their `hop`, since that hop or in the last stage; None if one is missing."""
        first = self.stage_hop if since is None else since
        for hop, function, values in reversed(self.sightings):
            if hop >= first and function in evidence.functions:
                if not all(name in values for name in evidence.required):
                    return None
                self.consulted.extend(
                    Fact(function, name, values[name]) for name in evidence.names if name in values
                )
                return SimpleNamespace(hop=hop, **{name: values.get(name) for name in evidence.names})
        return None

    def words(self) -> Mapping[str, object]:
        """What the texts of any cause may use."""
        flow = self.flow
        return {
            "dev": self.dev or "DEVICE",
            "src": flow.src or "its source",
            "dst": flow.dst or "its destination",
            "port": "anything that takes it" if flow.dport is None else f"port {flow.dport}",
            "proto": flow.proto.upper(),
            "mtu": self.drop.mtu if self.drop else "the path",
            "ip": "ip -6" if self.is_ipv6 else "ip",
        }


Need = Union[NameSet, Evidence]
Test = Callable[[Case], Optional[Diagnosis]]
RULES: list[DropRule] = []
EXCUSES: list[Callable[[Case], bool]] = []


class DropRule(NamedTuple):
    test: Test
    near: NameSet | None
    reasons: NameSet | None
    needs: Sequence[Need]
    silent: bool
    rank: int


def explains(
    *, near: str = "", reasons: str = "", needs: Sequence[Need] = (), silent: bool = False, rank: int = 0
) -> Callable[[Test], Test]:
    """Marks a function that names the cause of a drop, or returns None.

    It is asked about a packet that was dropped in, or shortly after, one of the functions `near`, and for one
    of the kernel's `reasons`; with `silent`, also about one that was freed as if all were well. It is not
    asked unless all that it `needs` was traced, and then the verdict says so. A lower `rank` is asked first.
    """

    def register(test: Test) -> Test:
        where, why = NameSet(near) if near else None, NameSet(reasons) if reasons else None
        RULES.append(DropRule(test, where, why, needs, silent, rank))
        RULES.sort(key=lambda rule: rule.rank)
        return test

    return register


def excuses(test: Callable[[Case], bool]) -> Callable[[Case], bool]:
    """Marks a function that is true of a packet that the kernel frees as a drop after it has done its job."""
    EXCUSES.append(test)
    return test


def needed_functions() -> set[str]:
    """Those without which some verdict would be weaker."""
    needs = (need if isinstance(need, NameSet) else need.functions for rule in RULES for need in rule.needs)
    return set(STAGES).union(ROLES, *(need.exact for need in needs))
