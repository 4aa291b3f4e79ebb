"""The record stream: what a collector says, live, in a file or over ssh.

A record is a kind and a payload. The stream describes itself, so its reader needs no kernel.
"""

import json
from collections.abc import Iterable, Iterator
from enum import IntEnum
from struct import Struct
from typing import Any, NamedTuple, Optional, Union

from pktrace import abi
from pktrace.forms import text
from pktrace.model import Owner
from pktrace.typed import Malformed

# The kernel's, before each event: its length. The next starts at a multiple of 8.
RING_HEADER = Struct("<II")
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class Kind(IntEnum):
    START = 1  # a Start, first. Tracing is on.
    NAMES = 2  # Names
    EVENTS = 3  # bytes from the kernel's ring, laid out as in bpf/records.h
    WAITING = 4  # the same layout: copies of the logs of packets that are still alive
    TICK = 5  # a Status
    NOTICE = 6  # a Message
    END = 7  # a Status, last
    ERROR = 8  # a Message: the collector failed


class Record(NamedTuple):
    kind: int
    payload: bytes

    @classmethod
    def of(cls, kind: int, value: Any) -> "Record":
        """Named tuples within tables are written as lists, which is short and quick."""

        def named(value: Any) -> Any:
            if not hasattr(value, "_fields"):
                return value
            return {name: named(item) for name, item in value._asdict().items() if item is not None}

        return cls(kind, _ENCODER.encode(named(value)).encode())


class Traced(NamedTuple):
    """What a hop can be: a function, a tracepoint, or a BPF program with its id."""

    name: str
    returns: str = "void"
    program_id: int = 0


class Value(NamedTuple):
    """How to read a field that --show or some evidence has recorded."""

    path: str  # for evidence, its name
    size: int
    shift: int
    bits: int  # 0 unless it is a bit field
    signed: bool
    kind: str  # int, pointer, string, ipv4, ipv6, mac or hex
    big_endian: bool
    names: dict[str, int]  # the values of an enum


class EvidenceLayout(NamedTuple):
    function: str
    values: list[Value]
    result: Optional[str] = None  # the name for what the function returns


class Tenants(NamedTuple):
    """The containers in one namespace."""

    netns: str
    identities: list[tuple[str, str, str]]  # each one's id, name and pod
    addresses: list[str]


class ServicePort(NamedTuple):
    proto: str
    port: int
    target: str  # a number, or the name of a container's port
    is_unknown: bool = False  # the service has pods, and none has a port of that name


class Service(NamedTuple):
    ports: list[ServicePort]
    selector: str
    has_endpoints: Optional[bool]  # None if they could not be listed
    has_ready: Optional[bool]


class Uprobed(NamedTuple):
    """A function of an application."""

    file: str
    function: str
    returns: bool  # its return is probed


class Surveyed(NamedTuple):
    """The configuration of one namespace. config/survey.py makes the listings."""

    name: str
    is_host: bool
    peers: dict[int, int]  # the inodes of other namespaces, by the numbers that the listings have for them
    listings: dict[str, str]


class Survey(NamedTuple):
    time: int  # since 1970
    asked: list[int]  # those of these that are not among the namespaces could not be entered
    namespaces: dict[int, Surveyed]  # by inode

    def covers(self, inodes: Iterable[int], since: int) -> bool:
        """For a fault that began then."""
        return self.time >= since and {*self.asked, *self.namespaces}.issuperset(inodes)

    @property
    def size(self) -> int:
        return sum(len(text) for each in self.namespaces.values() for text in each.listings.values())


class Names(NamedTuple):
    """Additions to the tables that later records refer to."""

    functions: Optional[dict[int, Traced]] = None
    reasons: Optional[dict[int, str]] = None
    enums: Optional[dict[str, dict[int, str]]] = None
    symbols: Optional[dict[int, str]] = None
    namespaces: Optional[dict[int, str]] = None  # by cookie
    sockets: Optional[dict[int, tuple[int, str]]] = None  # the owner's pid and name, by inode
    rules: Optional[dict[str, str]] = None  # by rule_key
    evidence: Optional[dict[int, EvidenceLayout]] = None
    untraced: Optional[dict[str, str]] = None  # functions that verdicts need and that are not attached: why
    ways_in: Optional[dict[str, list[str]]] = None  # by namespace: the words that run a command there
    answers: Optional[dict[str, Any]] = None  # to the subsystems' questions, which know their types
    containers: Optional[dict[int, Tenants]] = None  # by inode; only in a recording
    # From --kube, and only for the first host:
    owners: Optional[dict[str, Owner]] = None  # by address
    services: Optional[dict[str, Service]] = None  # by NAMESPACE/NAME
    uprobes: Optional[dict[int, Uprobed]] = None
    unread_rules: Optional[dict[str, str]] = None  # why each has no text, by rule_key
    places: Optional[dict[str, list[str]]] = None  # names that exist, by kind: netns, device, container, pod
    survey: Optional[Survey] = None


class Counts(NamedTuple):
    found: int
    attached: int


class Start(NamedTuple):
    host: str
    kernel: str
    filter: str
    backend: str
    functions: Counts
    time: int
    clock_offset: int
    returns: bool
    drops_only: bool
    details: list[str]
    fields: list[Value]
    names: Names
    has_evidence: bool = False  # a reader takes a stream without it for format 1
    filter_tree: Any = None
    host_netns: Optional[str] = None  # the name or inode of the host's own namespace, if that is in view
    is_host_name_taken: bool = False  # another namespace is called `host`
    takes_surveys: bool = False
    light: bool = False
    counts: bool = False  # a packet may stand for others, which are not in the stream
    caps_hops: bool = False  # what runs for each rule makes no hop on a long path
    left_out: Optional[list[str]] = None  # what runs for each rule of a large ruleset, in a full trace
    why_absent: Optional[str] = None  # of what is neither attached nor `untraced`, if the kernel may have it
    follows_errors: bool = False  # an ICMP error about a followed packet is followed, whatever the filter


class Status(NamedTuple):
    """The time, and the counters of losses so far."""

    time: int
    misses: int
    ring_full: int
    table_full: int
    events: int
    unsampled: int
    sync: int = 0
    skipped: int = 0  # packets that say themselves that they may lack hops
    busy: int = 0  # pktrace's CPU time since the start, divided by the number of CPUs
    gap: Optional[tuple[int, int]] = None  # the kernel skipped probes between these times
    gone: Optional[list[int]] = None  # waiting packets whose end was lost
    fault: Optional[tuple[int, int]] = None  # packets dropped on purpose, of so many that reached a socket
    is_last: bool = False  # tracing is over, and the collector waits for the last orders
    # Only at the end:
    functions: Optional[Counts] = None
    device_drops: Optional[dict[str, int]] = None
    alive: Optional[list[int]] = None


class Message(NamedTuple):
    text: str
    exit_code: Optional[int] = None


SURVEY = "survey"  # an Order's question. Its arguments are the time of the fault, inodes, and addresses


class Order(NamedTuple):
    """A question that the analysis has for a collector. Its answer enters the stream under `key`."""

    netns: str
    question: str
    arguments: list[Union[str, int]]

    @property
    def key(self) -> str:
        return json.dumps([self.netns, self.question, *self.arguments], separators=(",", ":"))


class Settings(NamedTuple):
    """What a replay needs in order to print what the live run printed."""

    hosts: int = 1
    families: Optional[int] = None  # --count
    part: int = 1  # of a rotated recording
    skips_routine: bool = False  # --count passed over the families that have only routine drops
    probe: Optional[tuple[str, int]] = None  # the source address and port of what `pktrace probe` sent


class Outcome(NamedTuple):
    stop_reason: str = "unknown"
    command_exit: Optional[int] = None


def read_rule(event: bytes) -> tuple[abi.RuleEvent, str, list[str]]:
    """With the name of its table, and those of the chains that led to it."""
    table, *chains = map(text, event[abi.RULE_EVENT.size : -1].split(b"\0"))
    if not chains:
        raise Malformed("a rule has no chain")
    return abi.RULE_EVENT.read(event), table, chains


def rule_key(rule: abi.RuleEvent, table: str) -> str:
    """With the generation, a handle has one meaning."""
    return f"{rule.netns_cookie} {rule.generation} {rule.family} {rule.handle} {table}"


def events_in(data: bytes) -> Iterator[tuple[int, int]]:
    """The offset and the size of each event in the payload of EVENTS or WAITING."""
    at, end, unpack = 0, len(data), RING_HEADER.unpack_from
    while at < end:
        size = unpack(data, at)[0] if at + 8 <= end else 0
        if not size or at + 8 + size > end:
            raise Malformed("an event is longer than its record")
        yield at + 8, size
        at += size + 15 & ~7


def events_record(events: Iterable[bytes]) -> Record:
    padded = (RING_HEADER.pack(len(each), 0) + each + bytes(-len(each) % 8) for each in events)
    return Record(Kind.EVENTS, b"".join(padded))
