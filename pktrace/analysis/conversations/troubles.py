"""One sort of trouble, in one conversation or summed over many. It becomes a finding, or part of one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from pktrace.model import Rule

MAX_EXAMPLES = 5
MAX_SUBJECTS = 64
MAX_SEQUELS = 4


class Rank(IntEnum):
    LOSS = 0  # packets were seen to be lost, or a call to fail
    SYMPTOM = 1  # a conversation failed, and no loss was seen
    SURVIVED = 2  # packets were lost, and the conversation got over it
    SLOW = 3
    ECHO = 4  # a drop that mostly follows from something else


@dataclass(eq=False)
class Trouble:
    """Its headline is `before`, then the subjects, then `after`."""

    cause: str
    rank: Rank
    host: str
    netns: str | None
    time_ns: int
    before: str
    after: str
    key: object  # troubles with the same key are one finding
    subjects: dict[str, None] = field(default_factory=dict)  # the addresses or names that it befell
    explanation: str = ""
    check: str | None = None
    rule: Rule | None = None
    subcause: str | None = None
    packets: int = 1
    calls: int = 0
    examples: list[int] = field(default_factory=list)
    last_ns: int = 0
    waited_ns: int = 0  # the longest; the words are those of that wait
    # The next hops whose ARP or neighbour discovery it befell.
    resolving: set[str] = field(default_factory=set)
    awaited: set[str] = field(default_factory=set)  # those that its packets waited for in vain
    is_fatal: bool = False  # a conversation failed of it
    is_a_drop: bool = False
    is_routine: bool = False
    is_stuck: bool = False  # its packets still waited at the end
    is_of_an_error: bool = False  # it befell an ICMP error about the conversation
    is_an_answer: bool = False  # a traced kernel sent it for a packet that it could not deliver
    is_varied: bool = False  # its explanation was not the same each time
    conversations: list[int] = field(default_factory=list)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind of conversation
    retransmissions: int = 0
    sequels: dict[object, str] = field(default_factory=dict)  # a sentence for each sort of consequence

    def absorb(self, other: Trouble) -> None:
        """Takes in more of the same."""
        self.is_varied |= other.is_varied or (other.explanation != self.explanation and not self.waited_ns)
        if other.waited_ns > self.waited_ns:
            self.waited_ns, self.after, self.explanation = other.waited_ns, other.after, other.explanation
        if len(self.subjects) < MAX_SUBJECTS:
            self.subjects.update(other.subjects)
            self.resolving |= other.resolving
            self.awaited |= other.awaited
        self.is_of_an_error &= other.is_of_an_error
        if other.before != self.before and " traffic to" in self.before + other.before:
            self.before = "Traffic with"  # of several protocols, or in both directions
        self.rank = min(self.rank, other.rank)
        self.time_ns, self.last_ns = min(self.time_ns, other.time_ns), max(self.last_ns, other.last_ns)
        self.packets += other.packets
        self.calls += other.calls
        self.examples = sorted({*self.examples, *other.examples})[:MAX_EXAMPLES]
        self.inherit(other)

    def inherit(self, other: Trouble) -> None:
        """Takes over what followed from the other."""
        self.conversations = sorted({*self.conversations, *other.conversations})[:MAX_SUBJECTS]
        self.outcomes += other.outcomes
        self.is_fatal |= other.is_fatal
        self.retransmissions += other.retransmissions
        for key, sentence in other.sequels.items():
            self.led_to(key, sentence)

    def led_to(self, key: object, sentence: str) -> None:
        if len(self.sequels) < MAX_SEQUELS:
            self.sequels.setdefault(key, sentence)

    @property
    def headline(self) -> str:
        names = list(self.subjects)
        more = f"{'at least ' if len(names) >= MAX_SUBJECTS else ''}{len(names) - 2} more"
        listed = " and ".join(names) if len(names) < 3 else f"{names[0]}, {names[1]} and {more}"
        return " ".join(filter(None, (self.before, listed, self.after)))


class Wait(NamedTuple):
    """A trouble that counts only if its longest span was long enough without pktrace's own time."""

    trouble: Trouble
    since_ns: int
    until_ns: int
    long_ns: int  # 0 where pktrace cannot have added to it
