"""How a subsystem says what its functions mean, what to record at them, and what its causes are."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable, Generic, NamedTuple, TypeVar

from pktrace.model import Rule

T = TypeVar("T")


class _Answers(dict[str, bool]):
    """Puts the question once for each name. A path has a hundred, and nearly all have come before."""

    def __init__(self, question: Callable[[str], bool]) -> None:
        self._question = question

    def __missing__(self, name: str) -> bool:
        if len(self) >= 4096:
            self.clear()
        return self.setdefault(name, self._question(name))


class NameSet:
    """Names with spaces between them. `*` stands for any text."""

    def __init__(self, names: str = "") -> None:
        self.exact: set[str] = set()
        self._globs: list[str] = []
        self._pattern: re.Pattern[str] | None = None
        self.add(names)

    def add(self, names: str) -> None:
        for name in names.split():
            if "*" in name:
                self._globs.append(name)
            else:
                self.exact.add(name)
        self._pattern = None
        self._has: Callable[[str], bool] = _Answers(self._matches).__getitem__

    def __contains__(self, name: str | None) -> bool:
        return name in self.exact or (bool(self._globs) and name is not None and self._matches(name))

    def _matches(self, name: str) -> bool:
        if name in self.exact:
            return True
        self._pattern = self._pattern or re.compile("|".join(self._globs).replace("*", ".*"))
        return self._pattern.fullmatch(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter((*self.exact, *self._globs))


CONSULTED: list[Consulted] = []


class Consulted(NameSet):
    """Functions that a verdict or a finding looks for on a packet's path. So --light attaches them."""

    def __init__(self, names: str = "") -> None:
        super().__init__(names)
        CONSULTED.append(self)

    def any_of(self, path: Iterable[str]) -> bool:
        if self._globs:
            return any(map(self._has, path))
        return not self.exact.isdisjoint(path)


# What functions mean. Each subsystem adds its own.

HELPERS = NameSet()  # say nothing of a packet's way, so text hides them; leading underscores are ignored
# Text shows these only where they led to a drop: they come and go with caches, timing and a connection's
# state, or only hand the packet on. Leading underscores are ignored.
INCIDENTAL = NameSet()
LANDMARKS = NameSet()  # are not incidental, whatever its patterns say
MILESTONES = Consulted()  # only the configuration decides on them, so `diff` compares them
READS = Consulted()  # a process reads the packet
CUTS = Consulted()  # cut a packet into segments or fragments
WRAPS = Consulted()  # put a packet into another
UNWRAPS = Consulted()
ANCHORS = Consulted()  # tell a packet's fate where others were skipped, so get programs that seldom are
BUSY = NameSet()  # most IPv4 packets pass them, so a cheaper probe is worth a program of its own
URGENT = NameSet()  # attached first, where each function takes long
# These run for each firewall rule that a packet is tried against. A pattern leaves out what verdicts need.
PER_RULE = NameSet()
IMPLIED: list[tuple[NameSet, NameSet]] = []
CONDITIONAL: list[tuple[NameSet, NameSet]] = []
ROLES: dict[str, Role] = {}
STAGES: dict[str, str] = {}
RETURN_CODES: list[tuple[NameSet, Mapping[int, str], int]] = []
VALUED: dict[str, str] = {}  # what is lost on a kernel that has inlined it


class Role(NamedTuple):
    name: str  # of bpf/settings.h, without ROLE_
    positions: tuple[int, int | None] | None = None  # of the skb and of a second one, if not as declared


def role(name: str, functions: str, positions: tuple[int, int | None] | None = None) -> None:
    """What the BPF program does at these functions, beside recording a hop."""
    ROLES.update(dict.fromkeys(functions.split(), Role(name, positions)))


def stage(name: str, functions: str) -> None:
    """The last function with a stage says how far a packet has got. packets/verdicts.py knows the stages."""
    STAGES.update(dict.fromkeys(functions.split(), name))


def implied(functions: str, *, by: str) -> None:
    """For busy functions that --light can do without, on a kernel where it can attach one of `by`."""
    IMPLIED.append((NameSet(functions), NameSet(by)))


def only_with(functions: str, *, loaded: str) -> None:
    """For busy functions that --light needs only once the kernel has one of the functions `loaded`."""
    CONDITIONAL.append((NameSet(functions), NameSet(loaded)))


def return_codes(functions: str, names: Mapping[int, str], mask: int = -1) -> None:
    """For results that are declared as plain integers. `mask` leaves out what rides above the code."""
    RETURN_CODES.append((NameSet(functions), names, mask))


# What to record.

DROP = "kfree_skb"  # the tracepoint: evidence there is read at every drop
RETURNED = "return"
FROM_ROLE = "role"  # in place of a path: the function's role records it
ASKING: set[str] = set()
QUESTIONS: dict[str, Question[Any]] = {}
SILENT: set[str] = set()
EVIDENCE: dict[str, dict[str, Reading]] = {}  # by function and name


class Reading(NamedTuple):
    path: str
    module: str  # whose types the path needs, for evidence at DROP


class Evidence:
    """Fields to read when a followed packet enters one of the functions `at`. A field is a name and a path:

    br.dev.name                     from an argument, by its name in the kernel's source, or from `skb`
    skb._skb_refdst(rtable).rt_gw4  with a cast, of a pointer, a number or an array such as skb.cb
    h(nf_conn@tuplehash[1]).status  with a cast to what contains it, for a member that comes later
    skb.vlan_all | skb.vlan_present the first that this kernel has
    skb.vlan_tci & 0xfff            some adjacent bits, shifted down
    neigh.primary_key as ipv4       shown as ipv4, ipv6, mac, hex, string or `enum NAME`
    skb.sk.sk_mark?                 may be missing
    return                          the result, if the packet outlives the call and stays on its CPU

    With `asks`, the host can be asked about a packet that passes here even if it is not dropped.
    With `silent`, it may be dropped before the next gate as if all were well, so --drops looks too.
    """

    def __init__(
        self, at: str, *, module: str = "", asks: bool = False, silent: bool = False, **fields: str
    ) -> None:
        self.functions = Consulted(at)
        ASKING.update(self.functions.exact if asks else ())
        SILENT.update(self.functions.exact if silent else ())
        self.names = list(fields)
        self.required = [name for name, path in fields.items() if not path.endswith("?")]
        for function in self.functions.exact:
            for name, path in fields.items():
                reading = Reading(path.removesuffix("?"), module)
                if EVIDENCE.setdefault(function, {}).setdefault(name, reading) != reading:
                    raise ValueError(f"{name} has two meanings at {function}")


class Question(Generic[T]):
    """Something that is cheaper to ask the host than to trace. `ask` runs as root in the packet's namespace.

    It changes nothing, and takes strings and numbers that may come from a packet. Its answer is None, or of
    a type `kind` that typed.py reads. Recordings keep answers by the name of `ask`, so rename that when the
    type changes.
    """

    def __init__(self, kind: type[T], ask: Callable[..., T | None]) -> None:
        self.kind, self.ask, self.name = kind, ask, ask.__name__
        QUESTIONS[self.name] = self


def question(kind: type[T]) -> Callable[[Callable[..., T | None]], Question[T]]:
    return lambda ask: Question(kind, ask)


# Why packets are dropped.

CAUSES: list[Cause] = []
NO_REASON = "NOT_SPECIFIED"  # also stands in on a kernel that has no reasons


class Diagnosis(NamedTuple):
    cause: Cause
    words: Mapping[str, object]
    inferred: bool
    rule: Rule | None = None
    mtu: int | None = None
    more: str = ""  # sentences that follow the explanation, filled in already
    lead: str = ""  # what the kernel's reason says, where the cause stands for several


class Cause:
    """`headline` completes "DROPPED in router ...". The texts are filled in by Case.say and Case.command.

    A drop that no rule explains has this cause if the kernel gives one of `reasons` for it, or gives none
    and drops it in one of the functions `places`. A `vague` one says only that pktrace cannot tell.
    """

    def __init__(
        self,
        name: str,
        headline: str,
        explanation: str = "",
        check: str | None = None,
        *,
        reasons: str = "",
        places: str = "",
        subcause: str | None = None,
        vague: bool = False,
    ) -> None:
        self.name, self.subcause, self.vague = name, subcause, vague
        self.headline, self.explanation, self.check = headline, explanation, check
        self.reasons, self.places = NameSet(reasons), NameSet(places)
        CAUSES.append(self)

    def variant(
        self,
        subcause: str,
        explanation: str,
        check: str | None = None,
        *,
        headline: str = "",
        reasons: str = "",
        places: str = "",
    ) -> Cause:
        """A finer distinction, for which scripts still get the same `cause`."""
        return Cause(
            self.name,
            headline or self.headline,
            explanation,
            check or self.check,
            subcause=subcause,
            reasons=reasons,
            places=places,
        )

    def __call__(
        self,
        *,
        inferred: bool = True,
        rule: Rule | None = None,
        mtu: int | None = None,
        more: str = "",
        **words: object,
    ) -> Diagnosis:
        """`inferred` is false only where the kernel has said so itself."""
        return Diagnosis(self, words, inferred, rule, mtu, more)
