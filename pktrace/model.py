"""What a trace consists of. Attribute names are the JSON field names.

Every string here may come from the traced host, and is untrusted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Callable, NamedTuple, Union

from pktrace.abi import FailureEvent, RunNote, TcpDetail, ThrottledNote
from pktrace.wire import FLAG_LETTERS, TOO_BIG, UNNAMED, Message

HOST = "host"
INJECTED = "injected"  # the cause of a drop that `pktrace fault` has made
PROBE_ARTEFACT = "probe-artefact"  # the subcause of a drop that is only due to a probe having no socket
CAPTURE = "capture"  # the backend of a pcap or pcapng file
WATCH = "watch"  # the backend of what `pktrace watch` has kept of a fault that it did not trace
CAPTURED = "captured"  # the verdict of its packets, whose fate is not known
OUTGOING, INCOMING = "outgoing", "incoming"  # that verdict's subcause, where the capture tells
ARRIVED = "arrived"  # the subcause of a sent packet that the far end's capture has


class HostNamespace(str):
    """The name of the host's own namespace. Scripts get the string, its inode, and people the word `host`."""


def spoken(netns: str | None) -> str | None:
    """A namespace as sentences and text name it."""
    return HOST if isinstance(netns, HostNamespace) else netns


class Flow(NamedTuple):
    """A packet's addresses. `proto` is lower case: tcp, udp, icmp, icmpv6, arp, esp, ..."""

    proto: str
    src: str | None = None
    sport: int | None = None
    dst: str | None = None
    dport: int | None = None


def reply_to(flow: Flow) -> Flow:
    """The flow in the other direction."""
    return Flow(flow.proto, flow.dst, flow.dport, flow.src, flow.sport)


class Dns(NamedTuple):
    """A DNS message's header, and its question if that was recorded."""

    id: int
    name: str | None = None  # ends in "..." if it was too long to record
    type: str | None = None  # A, AAAA, ...
    result: str | None = None  # NOERROR, NXDOMAIN, ...; None in a query
    answers: int = 0


class Headers(NamedTuple):
    """A packet's headers at one moment."""

    flow: Flow
    frame: bytes  # always starts with an Ethernet header
    has_link: bool  # if not, that header's addresses are zeros that the packet never had
    length: int  # of the whole frame, of which `frame` is the start
    message: Message | None = None  # of ARP or ICMP
    vlan: int | None = None
    ttl: int | None = None
    ip_id: int | None = None
    tcp_seq: int | None = None
    tcp_ack: int | None = None
    payload_length: int = 0  # after the transport header
    tunnel: str | None = None  # vxlan, geneve, gre, ipip
    inner: Flow | None = None  # the flow inside that tunnel
    transport_at: int = 0  # where the transport header starts in `frame`, if there is one
    dns: Dns | None = None
    tcp_flags: int = 0
    fragment_at: int | None = None  # its offset in its datagram, if it is a fragment

    @property
    def is_fragment(self) -> bool:
        return self.fragment_at is not None

    @property
    def has_zero_window(self) -> bool:
        return (
            self.tcp_seq is not None
            and self.frame[self.transport_at + 14 : self.transport_at + 16] == b"\0\0"
        )

    @property
    def mtu(self) -> int:
        """What an ICMP error for a packet that was too big allows."""
        return int.from_bytes(self.frame[self.transport_at + 6 : self.transport_at + 8], "big")

    @property
    def info(self) -> str:
        """For display only: "S", "PA", "echo-request", "who-has", "fragment at 1480"."""
        if self.fragment_at:
            return f"fragment at {self.fragment_at}"
        if self.flow.proto == "tcp":
            return FLAG_LETTERS[self.tcp_flags]
        text = ""
        if message := self.message:
            text = f"type-{self.frame[self.transport_at]}" if message in UNNAMED else message.value
            text += f", mtu {self.mtu}" if message in TOO_BIG else ""
        return text if self.fragment_at is None else f"{text}, first fragment".removeprefix(", ")


class Process(NamedTuple):
    pid: int
    comm: str


class Owner(NamedTuple):
    """Whose an address is in a Kubernetes cluster."""

    kind: str  # pod, service or node
    name: str  # NAMESPACE/NAME, but for a node. If the address changed hands: "shop/a or shop/b"
    node: str = ""  # a pod's

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Socket(NamedTuple):
    proto: str  # tcp, udp, raw, ping, packet, ...
    address: str | None
    port: int | None
    inode: int | None
    state: str | None = None  # TCP only: listen, established, ...
    process: Process | None = None


class Rule(NamedTuple):
    """The firewall's decision. With `policy`, no rule matched and the chain's policy decided."""

    family: str
    table: str | None
    chain: str | None
    handle: int | None = None
    text: str | None = None  # None if it could not be read from the same ruleset that the packet met
    policy: bool = False
    jumps: tuple[str, ...] = ()  # the chains from the base chain to `chain`, both included
    hook: str | None = None
    number: int | None = None  # in its chain, from 1; only for iptables-legacy
    why_no_text: str | None = None  # for a rule of nftables, where that is known


class Program(NamedTuple):
    """A tc or XDP program that saw the packet."""

    kind: str  # tc or xdp
    name: str
    id: int
    result: str  # TC_ACT_SHOT, XDP_PASS, ...


class Fact(NamedTuple):
    """A value that was read in the kernel, at that function, and that a verdict rests on."""

    function: str
    name: str
    value: int | str


class Verdict(NamedTuple):
    kind: str  # delivered, sent, dropped, split, merged, consumed, pending, unknown, captured
    netns: str | None = None
    function: str | None = None
    reason: str | None = None  # the kernel's name, without SKB_DROP_REASON_
    cause: str | None = None  # pktrace's word, the same on every kernel
    inferred: bool = False
    explanation: str = ""  # one sentence, without the rule's text or the remedy
    headline: str = ""  # completes "DROPPED in router ...": "by the firewall", "to udp 10.0.2.2:53, dns[7]"
    check: str | None = None  # the command or setting to look at
    dev: str | None = None
    rule: Rule | None = None
    socket: Socket | None = None
    unread: bool = False  # queued on the socket, and not read
    program: Program | None = None
    mtu: int | None = None
    subcause: str | None = None  # a finer distinction within `cause`
    evidence: tuple[Fact, ...] = ()
    untraced: tuple[str, ...] = ()  # functions that might have told more
    routine: bool = False  # a drop that healthy networks make all day, and that loses nothing

    @property
    def is_on_its_way(self) -> bool:
        """Whether what became of it is beyond what was seen."""
        return self.kind == "sent" or self.kind == CAPTURED

    @property
    def is_expected(self) -> bool:
        """Whether it is a drop that nobody need be told of."""
        return self.routine or self.cause == INJECTED


class Code(NamedTuple):
    """A number from a packet's payload."""

    kind: str  # http-status, tls-alert or dhcp
    value: int


class Sending(NamedTuple):
    """What was seen of a TCP segment's socket and process as it was sent. Few segments have any of it."""

    socket: TcpDetail | None = None
    exit_status: int | None = None  # as wait() gives it, if the process was exiting
    throttled: ThrottledNote | None = None


class Sampled(NamedTuple):
    """How far a packet had got, where only its drop was seen."""

    iif: int  # the index of the device that it came in by; 0 if it was made in this namespace
    is_on_its_input: bool
    route_dev: str | None
    state: str  # in connection tracking, as a rule would see it
    is_reply: bool
    arrived: Flow | None  # if its connection is translated. The protocol is not filled in


class Link(NamedTuple):
    # merged-into, answers, answered-by, retransmits, solicits-for, shakes-hands-for, continues, continued-by
    kind: str
    id: int


class Change(NamedTuple):
    """A difference first seen at hop number `hop`."""

    hop: int
    kind: str  # rewrite, encapsulate, decapsulate (flows); mark (numbers)
    before: Flow | int
    after: Flow | int
    author: str | None = None  # of a rewrite: rule, conntrack-entry, ipvs, tc, bpf, ovs
    rule: Rule | None = None


class Leg(NamedTuple):
    """Consecutive hops in one namespace and on one device. `start` is the number of the first."""

    netns: str | None
    dev: str | None
    start: int
    functions: tuple[str, ...]


@dataclass
class Invocation:
    """A call of a function of --uprobe, within which packets were sent. As an event, it has returned."""

    id: int  # that of its first packet
    host: str
    file: str
    function: str
    process: Process | None
    # Once it has returned, if that can be probed:
    time_ns: int | None = None  # of its beginning
    duration_ns: int | None = None
    returned: int | None = None
    error: str | None = None  # where the result is known to mean failure: EAI_AGAIN, NULL, ...


@dataclass
class Hop:
    offset_ns: int  # since the packet's `time_ns`
    function: str  # a tc or XDP program is "tc:NAME" or "xdp:NAME"
    netns: str | None
    netns_inode: int | None
    dev: str | None
    cpu: int
    len: int = 0
    mark: int = 0
    flow: Flow | None = None  # only where it changed
    program: Program | None = None
    # With --returns:
    returned: int | None = None  # `return` in JSON
    return_name: str | None = None  # -ENOENT, NF_DROP, true, ...
    duration_ns: int | None = None
    depth: int = 0
    # What --show and the --output-* options asked for, by name. `stack` is a list of functions.
    detail: dict[str, int | str | list[str]] = field(default_factory=dict)


@dataclass
class Packet:
    id: int
    host: str
    time_ns: int  # of the first hop, since 1970 in UTC
    matched: bool
    complete: bool
    verdict: Verdict
    legs: tuple[Leg, ...]  # the path; packets that went the same way mostly share one tuple
    hops: Sequence[Hop]  # built on first use, which costs far more than `legs` and `offsets_ns`
    offsets_ns: Sequence[int]  # one per hop
    headers: Headers | None = None  # as first seen
    last_headers: Headers | None = None  # as last seen
    parent: int | None = None
    relation: str | None = None  # clone, copy, segment, fragment
    links: tuple[Link, ...] = ()
    changes: tuple[Change, ...] = ()
    sender: Process | None = None
    programs: tuple[Program, ...] = ()
    # Why it was followed before it matched: reply, error, solicitation, handshake or container.
    context: str | None = None
    # Any object, shared by packets whose `hops` differ in nothing but `offset_ns`. JSON then skips `hops`.
    shape: object = field(default=None, compare=False, repr=False)
    lacks_only_hops: bool = False  # it is not complete, but all that its verdict rests on was seen
    within: Invocation | None = None
    is_alive: bool = False  # it had not ended when it was reported
    code: Code | None = None
    unfinished_checksum_at: int | None = None  # the last hop at which a device got it so
    sending: Sending | None = None  # not in JSON
    run: RunNote | None = None  # it is ordinary, and stands for any like it that the kernel has counted
    is_owned: bool = False  # by a watched process, in a trace that marks those; not in JSON
    sampled: Sampled | None = None  # by `pktrace watch`; not in JSON

    @property
    def flow(self) -> Flow | None:
        return self.headers.flow if self.headers else None

    @property
    def verdict_complete(self) -> bool:
        return self.complete or self.lacks_only_hops


def path_of(packet: Packet) -> list[str]:
    """The function of each hop, which is cheaper than `hops`."""
    path: list[str] = []
    for leg in packet.legs:
        path += leg.functions
    return path


@dataclass
class Family:
    """A packet with its relatives, parents first.

    Each packet is in exactly one family that is not `waiting`. A `waiting` family is an early view of one
    that has been alive for long; it comes again when it ends. An answer that the filter did not pick is a
    family with no matched packet.
    """

    packets: list[Packet]
    waiting: bool = False

    @property
    def matched(self) -> bool:
        return any(packet.matched for packet in self.packets)


@dataclass
class Call:
    """A connect or a send that failed before there was a packet that the filter would have matched."""

    host: str
    time_ns: int
    call: str  # connect or sendto
    errno: str  # ENETUNREACH, ...
    process: Process | None
    headers: Headers | None  # made up; the source's address and port are zeros unless the socket had them
    verdict: Verdict  # of kind `failed`
    netns_inode: int | None = None  # these three are not in JSON
    mark: int = 0
    is_owned: bool = False

    @property
    def flow(self) -> Flow | None:
        return self.headers.flow if self.headers else None


@dataclass
class SocketFailure:
    """What `pktrace watch` has seen befall a socket. Only findings come of it."""

    host: str
    time_ns: int
    netns: str | None
    dev: str | None
    flow: Flow  # as the socket sends
    process: Process | None
    router: str | None  # that sent the ICMP error
    message: Message | None
    answerer: str | None  # the namespace that dropped its segment, just before a reset came
    socket: FailureEvent


def as_packet(call: Call) -> Packet:
    """The one that it would have made, for a filter to run on."""
    legs = (Leg(call.verdict.netns, None, 0, ()),)
    packet = Packet(0, call.host, call.time_ns, True, True, call.verdict, legs, (), (), call.headers)
    packet.sender = call.process
    return packet


class Stop(NamedTuple):
    """A place on a conversation's way."""

    host: str
    netns: str | None
    dev: str | None
    note: str = ""  # what was done to the packet there: "DNAT to 10.0.2.2:80", "into vxlan"


class Way(NamedTuple):
    """The packets of one direction that went the same way, and were all lost or all not."""

    direction: str  # there or back
    what: str  # SYN, SYN-ACK, query, request, ...; empty if they were of several sorts
    packets: int
    places: tuple[Stop, ...]
    fate: str  # a verdict's kind, or never-arrived


class Step(NamedTuple):
    """A packet as a rung of its conversation's ladder."""

    id: int
    time_ns: int  # since the conversation began
    duration_ns: int  # until its last hop
    direction: str
    what: str  # "SYN", "78 bytes", "port-unreachable"
    fate: str  # as a way's, or routine-drop


class Spent(str, Enum):
    """What a TCP connection's time can go to. The values are JSON's keys."""

    HANDSHAKE = "handshake"
    NETWORK = "network"  # the last of what one end had to say was on its way
    THINKING = "thinking"  # the server had a request, and had not begun to reply
    RECEIVE_WINDOW = "receive-window"
    SEND_BUFFER = "send-buffer"
    CONGESTION_WINDOW = "congestion-window"
    SENDER_OR_PATH = "sender-or-path"  # one of the two before, or a slow sender: its socket was not seen
    LOSS_RECOVERY = "loss-recovery"
    NAGLE = "nagle"  # and delayed ACKs
    QUEUE = "queue"  # on a traced host
    NOT_SENDING = "not-sending"
    NOT_READING = "not-reading"

    __hash__ = str.__hash__  # an Enum's own runs Python code


class Closing(NamedTuple):
    """Of a TCP connection: its first FIN or reset."""

    by: str  # client or server
    idle_ns: int  # since the last data
    exited: bool  # the process was seen to exit


class Progress(NamedTuple):
    """A connection's totals by some moment. Each pair is there and back."""

    time_ns: int  # since the conversation began
    bytes: tuple[int, int]
    resent_bytes: tuple[int, int]


@dataclass
class Conversation:
    """A TCP connection, an exchange over UDP, a ping, or a DNS query."""

    id: int
    flow: Flow  # as the side that began it sent it
    outcome: str  # completed, open, refused, reset, never-connected, stalled, unanswered
    packets: int  # not counting clones and pieces
    retransmissions: int
    time_ns: int
    duration_ns: int
    client: Process | None = None
    server: Process | None = None
    dns: Dns | None = None
    ways: tuple[Way, ...] = ()
    troubled: bool = False  # a finding is about it
    steps: tuple[Step, ...] = ()  # its first packets, by time; not in JSON
    names: Mapping[str, Owner] = field(default_factory=dict)  # of its addresses, with --kube
    within: Invocation | None = None  # of the first of those that has one
    bytes: tuple[int, int] = (0, 0)  # of data, there and back
    rtt_ns: int | None = None
    segments: int = 0  # with data, as the wire has them; `retransmissions` are among them
    time_spent_ns: Mapping[Spent, int] = field(default_factory=dict)  # of TCP; the largest share first
    progress: tuple[Progress, ...] = ()  # of a TCP transfer, at a few dozen moments; not in JSON
    closing: Closing | None = None


class Decision(NamedTuple):
    """A line of configuration that steered a finding's packet, or that was meant to."""

    kind: str  # address, route, nat, firewall, tunnel, ...
    netns: str | None
    text: str  # as the host's tools print it
    blamed: bool = False  # a comparison has singled it out
    missing: bool = False  # the text says what is not there
    remark: str | None = None  # why it is shown, if it did not steer the packet


@dataclass
class Finding:
    """One fault, with all that followed from it. A note has the same form."""

    cause: str  # a verdict's, or one of those that need no drop
    netns: str | None
    headline: str  # a sentence without its full stop
    details: str = ""  # on the cause, and what to do
    check: str | None = None
    rule: Rule | None = None
    packets: int = 0  # that it hit, not counting its consequences
    examples: tuple[int, ...] = ()  # the ids of the first of them
    conversations: tuple[int, ...] = ()  # the ids of the first that it troubled
    subcause: str | None = None
    host: str = ""
    calls: int = 0  # that failed for it before there was a packet
    names: Mapping[str, Owner] = field(default_factory=dict)  # of the addresses in its text, with --kube
    within: tuple[Invocation, ...] = ()  # the first few that it hit
    consequences: str = ""
    id: int = 0
    time_ns: int = 0
    last_time_ns: int = 0
    root_cause: str | None = None  # the word for what lies behind `cause`
    decisions: tuple[Decision, ...] = ()  # the most telling first
    # For comparing it with another trace's, and not in JSON:
    subjects: tuple[object, ...] = ()  # the addresses or names that it is about
    flows: tuple[Flow, ...] = ()  # the first that it hit
    pauses: tuple[tuple[int, int], ...] = ()  # the longest spans between its two times without it

    @property
    def explanation(self) -> str:
        return " ".join(filter(None, (self.details, self.consequences)))


class FindingUpdate(NamedTuple):
    """A finding is settled. Or one that was, has since become part of another or has not held."""

    finding: Finding
    is_at_the_end: bool  # of the trace
    is_withdrawn: bool = False
    superseded_by: int | None = None


@dataclass
class Conclusion:
    """What a whole trace comes to."""

    findings: Sequence[Finding] = ()  # the root cause first
    conversations: Sequence[Conversation] = ()  # a few hundred at most, the troubled ones first
    conversation_count: int = 0
    caveats: Sequence[str] = ()  # sentences on what could not be judged, each with its remedy
    doubt: str | None = None  # why a fault without a drop may have gone unnoticed
    notes: Sequence[Finding] = ()  # what is seen to have done no harm
    absent: Sequence[str] = ()  # in words, each place that the filter names and that was never there
    scope: str = ""  # if it is about a part of the trace: "from ... to ..."
    findings_outside: int = 0  # that part


@dataclass
class Header:
    """Tracing is on."""

    host: str
    kernel: str
    filter: str
    backend: str
    functions_found: int
    functions_attached: int
    time_ns: int
    returns: bool = False
    drops_only: bool = False
    functions: frozenset[str] = frozenset()  # the names that hops can have, as of the start
    filter_tree: object = field(default=None, compare=False, repr=False)  # as typed.plain gives it
    # The words that run a command in a namespace, or None if it cannot be entered.
    way_in: Callable[[str | None], Sequence[str] | None] = field(
        default=lambda _netns: None, compare=False, repr=False
    )
    light: bool = False  # only the functions that verdicts need are attached
    caps_hops: bool = False  # what runs for each firewall rule makes no hop on a long path
    left_out: frozenset[str] = frozenset()  # of a full trace, because they run for each of many rules
    # With --kube the first host's fill up as the trace goes on: see packets/cluster.py.
    owners: Mapping[str, Owner] = field(default_factory=dict, compare=False, repr=False)
    services: Mapping[str, Sequence[Any]] = field(default_factory=dict, compare=False, repr=False)
    answers: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)  # the host's
    # Of its configuration. None if its collector takes none.
    surveys: Sequence[Any] | None = field(default=None, compare=False, repr=False)
    follows_errors: bool = False  # an ICMP error about a followed packet is followed, whatever the filter
    is_of_a_probe: bool = False
    number: int = 0  # among the hosts
    hosts: int = 1  # in the whole trace, each with a header
    # These two fill up as the trace goes on: the kernel's drop reasons, and packets/places.py's Places.
    reasons: Mapping[int, str] = field(default_factory=dict, compare=False, repr=False)
    places: object = field(default=None, compare=False, repr=False)
    # Of a capture, whose filter is not known: whether it shows the packets to an address. It fills up.
    receivers: Mapping[str, bool] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_capture(self) -> bool:
        return self.backend == CAPTURE


@dataclass
class Notice:
    """Something that the user should know, with its remedy."""

    text: str


@dataclass
class Tick:
    """Time has passed: what ended before `time_ns` has been reported. A good moment to flush."""

    time_ns: int
    sync: int = 0  # the number that Collector.sync returned, if this tick answers one
    missed: int = 0  # events and packets lost or left out by --sample so far
    overflowed: int = 0  # those of them that did not fit the ring or the table
    host: str = ""
    host_time_ns: int = 0  # on that host's own clock
    unsampled: int = 0  # those of `missed` that --sample left out
    busy_ns: int = 0  # the CPU time that pktrace has used there, divided by the number of CPUs
    injected: int = 0  # drops that `pktrace fault` has made there so far
    stuck: int = 0  # packets that --drops leaves out and that had waited long, at the latest sync or the end
    is_last: bool = False  # after it, the host takes no more questions


# A cause of lost events that hides no packet. It counts one for each packet that it befell.
SKIPPED_HOPS = "skipped-hops"
OUTPUT_LIMIT = "output-limit"  # the stop reason of --output-limit-lines, which JSON calls `count`


@dataclass
class Lost:
    events: int = 0  # records that did not fit the ring, and probe hits that the kernel skipped
    packets: int = 0  # matching packets that are not shown at all
    causes: Mapping[str, int] = field(default_factory=dict)  # ring-full, table-full, recursion, ...


@dataclass
class Summary:
    """The last event of a trace."""

    backend: str
    functions_found: int
    functions_attached: int
    packets: int = 0
    verdicts: Mapping[str, int] = field(default_factory=dict)  # packets by verdict kind
    lost: Lost = field(default_factory=Lost)
    complete: bool = True  # nothing was lost, and the stream reached its end
    unsampled: int = 0  # matching packets that --sample left out
    device_drops: Mapping[str, int] = field(default_factory=dict)  # "router left rx_dropped": the rise
    remarks: Sequence[str] = ()  # each loss in words, with its remedy
    stop_reason: str = "unknown"  # command, count, duration, signal, pipe, drop, finding, error, ...
    command_exit: int | None = None
    routine_drops: int = 0  # of the dropped in `verdicts`
    calls: int = 0  # that failed
    routine_calls: int = 0  # of those
    host_namespaces: frozenset[str] = frozenset()  # as `device_drops` names them; not in JSON
    is_cut_off: bool = False  # the stream lacks its beginning or its end
    conclusion: Conclusion = field(default_factory=Conclusion)
    injected: int | None = None  # drops that `pktrace fault` has made, by the kernel's count
    at_sockets: int = 0  # the matching packets that it could have dropped
    injected_drops: int = 0  # of the dropped in `verdicts`
    unread_bytes: int = 0  # of records, which a signal left no time for; at least so many


Event = Union[Header, Notice, Family, Call, SocketFailure, Invocation, Tick, Summary]
