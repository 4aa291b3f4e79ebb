"""The typed values that observations hold. Each becomes words only when a template is filled in."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from pktrace.model import Verdict, spoken
from pktrace.words import endpoint, span


class Duration(int):
    def __str__(self) -> str:
        return span(self)


class Seconds(int):
    """A setting, which is exact."""

    def __str__(self) -> str:
        return f"{int(self):,} s"


class Count(int):
    def __str__(self) -> str:
        return f"{int(self):,}"


class Rate(int):
    """Bits in a second."""

    def __str__(self) -> str:
        for size, unit in ((1e9, "Gbit/s"), (1e6, "Mbit/s")):
            if self >= size:
                return f"{self / size:,.1f} {unit}"
        return f"{self / 1e3:.0f} kbit/s"


class Share(float):
    def __str__(self) -> str:
        return f"{float(self):.0%}" if self >= 0.03 else f"{max(float(self), 0.001):.1%}"


class Listed(tuple[object, ...]):
    def __str__(self) -> str:
        return (
            " and ".join(map(str, self))
            if len(self) < 3
            else f"{self[0]}, {self[1]} and {len(self) - 2} more"
        )


class Endpoint(NamedTuple):
    address: str | None
    port: int | None = None

    def __str__(self) -> str:
        return endpoint(self.address, self.port)


class Query(NamedTuple):
    name: str
    type: str | None

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" if self.type else self.name


class Party(NamedTuple):
    """One end of a flow: a program in a traced namespace, or else an address."""

    comm: str | None
    netns: str | None
    address: str | None = None

    def __str__(self) -> str:
        if self.netns:
            return f"{self.comm or 'the process'} in {spoken(self.netns)}"
        return f"the process at {self.address}"


class Qdiscs(tuple[str, ...]):
    """The outermost first."""

    def __str__(self) -> str:
        return " > ".join(dict.fromkeys(self))


class Queue(NamedTuple):
    qdiscs: Qdiscs
    dev: str | None
    netns: str | None

    def __str__(self) -> str:
        return (
            f"{self.qdiscs} on {self.dev} in {spoken(self.netns)}"
            if self.qdiscs
            else "A queue on a traced host"
        )


@dataclass(frozen=True)
class Site:
    """Where a verdict was reached, and how."""

    netns: str | None
    headline: str
    function: str | None = None  # stands in where there is no headline
    reason: str | None = None

    @classmethod
    def of(cls, verdict: Verdict) -> Site:
        if verdict.headline:
            return cls(verdict.netns, verdict.headline)
        return cls(verdict.netns, "", verdict.function, verdict.reason)

    def __str__(self) -> str:
        how = self.headline or f"at {self.function}" + (f" ({self.reason})" if self.reason else "")
        return f"in {spoken(self.netns)} {how}" if self.netns else how


class Role(Enum):
    """What the packets of an observation were to its subject."""

    TO = "{protocol} traffic to"
    FROM = "{protocol} traffic from"
    REPLY = "The reply from"
    STRAY_REPLY = "The reply to what was sent to"
    ERROR = "The ICMP error about traffic with"
    ARP_REQUEST = "The ARP request for"
    ARP_REPLY = "The ARP reply from"
    SOLICITATION = "The neighbour solicitation for"
    ADVERTISEMENT = "The neighbour advertisement for"
    HANDSHAKE = "The WireGuard handshake with"
    HANDSHAKE_RESPONSE = "The response to the WireGuard handshake with"

    __hash__ = object.__hash__


class Subject(NamedTuple):
    """What a finding is about. `name` is mostly an Endpoint or a Query, and None without an address."""

    name: object
    protocol: str = ""
    role: Role = Role.TO
