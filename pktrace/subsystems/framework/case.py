"""One packet's end, as the subsystems' rules see it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

from pktrace.model import Change, Fact, Flow, Headers, Leg, Process, Program, Rule, Sampled, Socket
from pktrace.subsystems.framework import wording
from pktrace.subsystems.framework.declarations import NO_REASON, STAGES, Consulted, Evidence, Question

T = TypeVar("T")


class Unproven(Exception):
    """A rule relies on something that was not seen, and events of this packet were lost."""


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
    """The evidence that was read at one hop. That of the drop has the number of the last."""

    hop: int
    function: str
    values: dict[str, int | str]


class Place(NamedTuple):
    start: int  # the number of the first hop there
    netns: str | None
    netns_inode: int | None
    netns_cookie: int
    dev: str | None
    mark: int
    cpu: int
    length_high: int


class Trail(Protocol):
    """What packets that went the same way have in common."""

    functions: tuple[str, ...]
    places: list[Place]
    legs: tuple[Leg, ...]
    sender: Process | None
    arrival: Arrival | None
    programs: dict[int, Program]  # by hop
    sightings: list[Sighting]
    may_lack_hops: bool  # the kernel was skipping probes where it passed
    may_lack_its_drop: bool
    sampled: Sampled | None  # then it has no path
    is_injected: bool  # `pktrace fault` has dropped it
    driver: int  # what a network card's driver did with it, as in enum driver
    links: list[tuple[str, int]]  # their kinds, and the kernel's ids


class Surroundings(Protocol):
    """What is known apart from the packet."""

    def answer(self, place: Place, question: Question[T], arguments: Sequence[object]) -> T | None: ...

    def recall(self, key: object) -> Any: ...

    def way_in(self, netns: str | None) -> Sequence[str] | None: ...


def last_stage(functions: Sequence[str]) -> tuple[str | None, int]:
    """How far a packet had got, and the hop that says so."""
    for at in range(len(functions) - 1, -1, -1):
        if functions[at] in STAGES:
            return STAGES[functions[at]], at
    return None, 0


class Case:
    """It notes what rules use: the evidence goes into the verdict, and the rest decides on its reuse."""

    def __init__(
        self,
        trail: Trail,
        surroundings: Surroundings,
        *,
        headers: Headers | None,
        changes: Sequence[Change] = (),
        drop: Drop | None = None,
        rule: Rule | None = None,
        policy: int = 0,
        attached: Collection[str] = (),
        acted: Sequence[tuple[int, Rule]] = (),
        alive: bool = False,
        complete: bool = True,
        is_copy: bool = False,
        is_solicitation: bool = False,
        error: int = 0,
    ) -> None:
        self.trail, self.functions, self.arrival = trail, trail.functions, trail.arrival
        self.stage, self.stage_hop = last_stage(trail.functions)
        self.netns, self.mark = trail.places[-1].netns, trail.places[-1].mark
        self.dev = next(
            (each.dev for each in reversed(trail.places) if each.dev and each.netns == self.netns), None
        )
        # The last tc or XDP one.
        self.program = trail.programs[max(trail.programs)] if trail.programs else None
        self.drop = drop
        self.rule = rule  # the nftables rule or policy that dropped it
        self.policy = policy  # whether it reached that policy, as in enum policy
        self.attached = attached  # the functions that this trace probes
        self.acted = acted  # the nftables rules that translated or queued it, each with its hop
        self.alive = alive
        self.complete = complete  # no event of this packet was lost
        self.is_copy = is_copy  # a clone, copy, segment or fragment of another
        self.is_solicitation = is_solicitation  # a request for a followed packet's next hop, or its reply
        self.error = error  # the errno, if this is a call that failed before there was a packet
        self.consulted: list[Fact] = []
        self.used_headers = self.used_surroundings = False
        self.ruled_out: set[object] = set()  # the rules that have nothing to say of a packet like it
        self._headers, self._changes, self._surroundings = headers, changes, surroundings

    @property
    def headers(self) -> Headers | None:
        """As last seen."""
        self.used_headers = True
        return self._headers

    @property
    def changes(self) -> Sequence[Change]:
        self.used_headers = True
        return self._changes

    @property
    def flow(self) -> Flow:
        return self.headers.flow if self.headers else Flow("unknown")

    @property
    def is_ipv6(self) -> bool:
        return ":" in (self.flow.dst or "")

    @property
    def tail(self) -> tuple[str, ...]:
        """The hops since its last stage began."""
        return self.functions[self.stage_hop :]

    @property
    def reason(self) -> str:
        return (self.drop and self.drop.reason) or NO_REASON

    @property
    def place(self) -> str:
        """The function that dropped it. After a tail call or inlining, that is the caller."""
        return (self.drop and self.drop.function) or ""

    @property
    def netns_hop(self) -> int:
        """The hop at which it entered its last namespace."""
        places = self.trail.places
        return next(
            (
                after.start
                for before, after in reversed(list(zip(places, places[1:])))
                if before.netns != self.netns
            ),
            0,
        )

    def at(self, hop: int) -> Place:
        return next((each for each in reversed(self.trail.places) if each.start <= hop), self.trail.places[0])

    def latest(self, functions: Consulted, since: int = 0) -> int | None:
        """The number of the last hop at one of these."""
        hops = range(len(self.functions) - 1, since - 1, -1)
        return next((at for at in hops if self.functions[at] in functions), None)

    def require_complete(self) -> None:
        """For a conclusion from something that was not seen."""
        if not self.complete:
            raise Unproven

    def lacks(self, functions: Consulted, since: int | None = None) -> bool:
        """Whether it passed none of these, since that hop or in its last stage. The rule must need them."""
        if self.latest(functions, self.stage_hop if since is None else since) is not None:
            return False
        self.require_complete()
        return True

    def last(
        self, evidence: Evidence, since: int | None = None, until: int | None = None
    ) -> SimpleNamespace | None:
        """Its latest fields and their `at`, since that hop or in the last stage; None if one is missing."""
        hops = range(
            self.stage_hop if since is None else since, len(self.functions) if until is None else until + 1
        )
        for hop, function, values in reversed(self.trail.sightings):
            if hop in hops and function in evidence.functions:
                if not all(name in values for name in evidence.required):
                    return None
                self.consulted += [
                    Fact(function, name, values[name]) for name in evidence.names if name in values
                ]
                return SimpleNamespace(at=hop, **{name: values.get(name) for name in evidence.names})
        return None

    def ask(self, question: Question[T], *arguments: str | int | None, hop: int | None = None) -> T | None:
        """The host's answer, from the namespace of the last hop or of that one; None if there is none.

        The collector puts the question when it runs the same rule a moment after the drop, and records the
        answer. It does so for drops, failed calls, and packets with evidence that `asks`.
        """
        self.used_surroundings = True
        return self._surroundings.answer(
            self.trail.places[-1] if hop is None else self.at(hop), question, arguments
        )

    def recall(self, key: object) -> Any:
        """What a review has kept of an earlier packet, or None. The collector's run may know less."""
        self.used_surroundings = True
        return self._surroundings.recall(key)

    def say(self, template: str, **words: object) -> str:
        """A sentence with the words filled in. What stands in backticks is a command."""
        return wording.sentence(template, _Words(self, words), self.netns, self._surroundings.way_in)

    def command(self, template: str, **words: object) -> str | None:
        """Commands that can be pasted, as wording.py describes; None if the namespace cannot be entered."""
        return wording.commands(template, _Words(self, words), self.netns, self._surroundings.way_in)


_OWN_WORDS: dict[str, Callable[[Case], object]] = {}


def word(value_of: Callable[[Case], object]) -> Callable[[Case], object]:
    """For a function whose name a cause's texts may use, also where no rule is there to fill it in."""
    _OWN_WORDS[value_of.__name__] = value_of
    return value_of


class _Words(dict[str, object]):
    """Beside a rule's own, the words that any text may use."""

    def __init__(self, case: Case, words: Mapping[str, object]) -> None:
        super().__init__(words, **{"dev": words.get("dev") or case.dev or "DEVICE"})
        self._case = case

    def __missing__(self, word: str) -> object:
        case = self._case
        if word in ("netns", "dev_setting"):  # sysctl writes a dot in a device's name as a slash
            return case.netns or "its namespace" if word == "netns" else str(self["dev"]).replace(".", "/")
        if word in _OWN_WORDS:
            return _OWN_WORDS[word](case)
        flow = case.flow
        return {
            "src": flow.src or "its source",
            "dst": flow.dst or "its destination",
            "port": "anything that takes it" if flow.dport is None else f"port {flow.dport}",
            "proto": flow.proto.upper(),
            "mtu": case.drop.mtu if case.drop else "the path",
            "ip": wording.Verbatim("ip -6" if case.is_ipv6 else "ip"),
            "ipv": "ipv6" if case.is_ipv6 else "ipv4",
        }[word]
