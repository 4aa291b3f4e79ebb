"""What a survey says of the changes to one namespace."""

# typed.py evaluates these annotations, also on Python 3.9.
from typing import NamedTuple, Optional, Union

from pktrace.config.entries import Address
from pktrace.subsystems.ip.fib import Route, RoutingRule

LISTING = "changes"  # its name in a survey
FIREWALL, ROUTES, DEVICES = "firewall", "routes", "devices"  # a flood of one displaces no other
FIRST, LAST = 0, -1
# A notification has no time, and is stamped when it is read. That may be after the first packet that it hit.
LAG_NS = 500_000_000


class Device(NamedTuple):
    name: str
    is_up: bool
    has_carrier: bool
    mtu: int
    master: str


class FirewallRule(NamedTuple):
    family: str
    table: str
    chain: str
    handle: int
    text: str  # in nft's words, whichever tool wrote it. Three dots stand for what was not decoded
    follows: Optional[int] = None  # a handle, FIRST or LAST, when it was added


class BaseChain(NamedTuple):
    family: str
    table: str
    chain: str
    hook: str
    priority: int
    is_nat: bool
    policy: str


class Element(NamedTuple):
    """A range of addresses or of ports in a named set."""

    family: str
    table: str
    set: str
    size: int  # of a key
    first: int
    last: int


Subject = Union[Device, Address, Route, RoutingRule, FirewallRule, BaseChain, Element]


class Author(NamedTuple):
    number: int  # without a name, it is only a netlink port
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name}[{self.number}]" if self.name else f"netlink port {self.number}"


class Change(NamedTuple):
    before: Optional[Subject]  # None if it was added
    after: Optional[Subject]  # None if it was deleted
    version: int = 0  # of IP, for a route or a routing rule
    took: tuple[tuple[int, Route], ...] = ()  # the routes that went with it, each with its version
    time: int = 0  # since 1970; the same for all that one transaction did
    author: Optional[Author] = None

    @property
    def subject(self) -> Subject:
        subject = self.after or self.before
        if subject is None:
            raise ValueError("a change of nothing")
        return subject

    @property
    def topic(self) -> str:
        if isinstance(self.subject, (FirewallRule, BaseChain, Element)):
            return FIREWALL
        return ROUTES if isinstance(self.subject, Route) else DEVICES


class Changes(NamedTuple):
    entries: tuple[Change, ...] = ()  # oldest first
    missed: tuple[tuple[str, int], ...] = ()  # each topic of which some were lost, and until when
    # iptables lists no handles. These are of its changed chains: family, table, chain, and the handles.
    handles: tuple[tuple[str, str, str, tuple[int, ...]], ...] = ()

    def has_missed(self, topic: str, since_ns: int) -> bool:
        return any(each == topic and until >= since_ns for each, until in self.missed)
