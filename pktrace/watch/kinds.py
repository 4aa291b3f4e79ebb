"""A kind of drop: which packets it stands for, what is known of it, and when to look at it again."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.findings.detectors.drops import observe_drop
from pktrace.findings.facts import Endpoint, Role, Subject
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Ways
from pktrace.model import Packet
from pktrace.stream.records import Record
from pktrace.subsystems.core._pathless import Nature
from pktrace.words import endpoint

FIRST_WINDOW_SECONDS = 6.0  # a resolver asks again after 5 s, and a SYN or an ARP request sooner
MAX_WINDOW_SECONDS = 24.0
MAX_SLOWDOWN = 4  # of the visits to a kind that stays as it was
_IPV4, _IPV6 = 0x0800, 0x86DD


class Service(NamedTuple):
    """Either is None where the kind stands for any."""

    address: str | None
    port: int | None


def signature(packet: Packet) -> object:
    """Drops with the same one are one finding."""
    return observe_drop(packet).key


class TraceResult:
    """What one trace saw of one kind."""

    def __init__(self) -> None:
        self.counts: Counter[object] = Counter()  # by signature; None for the harmless
        self.examples: dict[object, Sequence[Packet]] = {}  # each with its ancestors


class Kind:
    def __init__(self, key: abi.DropKind, sample: Packet, nature: Nature, now: float) -> None:
        self.key, self.nature = key, nature
        self.service = self._service(key.address, key.port)
        self.called = self._service(key.called_address, key.called_port) if any(key.called_address) else None
        self.count = self.counted = 0  # its drops: by the kernel, and of those by the totals
        self.active_at, self.last_ns = now, sample.time_ns
        self.is_real = False  # the host has or uses its service
        self.is_noise = False  # it is part of a scan
        self.is_traceable = True  # if not, a trace of drops alone would take it for harmless
        self.resample_seconds = abi.RESAMPLE_SECONDS
        self.count_at_sample = 0  # before its latest
        self.held = 0  # the id of its latest sample, which a connection's failure may call for
        self.sampled_key: object = None  # of the incident that its sample was taken for
        self.begin(sample, now)

    def begin(self, sample: Packet, now: float) -> None:
        """Also when a later sample shows another cause."""
        self.sample, self.born_at, self._count_before = sample, now, self.count_at_sample
        self.since_ns = sample.time_ns
        self.examined: tuple[Incident, Sequence[Record]] | None = None  # until it is told, with its recording
        # Each cause's part of its drops; the rest is harmless. None until it has been traced or reported.
        self.shares: dict[str, float] | None = None
        if self.nature in (Nature.HARMLESS, Nature.TOLERATED):
            self.shares = {}
        elif self.nature is Nature.CONGESTION:
            self.shares = {sample.verdict.cause or "other": 1.0}
        self.window = FIRST_WINDOW_SECONDS
        self.was_caught = False
        self._looked_at, self._pause, self._slowdown = now, 0.0, 1
        self._drops_at_look = self.count + (self.nature is Nature.DOUBTFUL)  # one such is not worth a trace
        self._signatures: set[object] = set()  # at its latest trace

    @property
    def recent_drops(self) -> int:
        return self.count - self._count_before

    def wider(self) -> tuple[abi.DropKind, abi.DropKind]:
        """The kinds that take in its like during a scan of ports, and of addresses."""
        ports = self.key._replace(breadth=abi.BREADTH_ADDRESS, port=0, called_port=0)
        return ports, ports._replace(breadth=abi.BREADTH_PLACE, address=bytes(16), called_address=bytes(16))

    def incident(self, lineage: Sequence[Packet]) -> Incident:
        """Drops alone do not show who began a conversation, so the kind names the service."""
        found, headers = observe_drop(lineage[-1]), lineage[-1].last_headers
        found.examples, found.lineage = (), lineage
        found.ways = Ways((), lineage, True) if self.key.is_reply else Ways(lineage, (), False)
        if not found.subjects:
            role = Role.FROM if self.key.is_reply else Role.TO
            found.subjects = {
                Subject(self.subject(), headers.flow.proto if headers else "unknown", role): None
            }
        return Incident(found)

    def _service(self, address: bytes, port: int) -> Service:
        if self.key.breadth == abi.BREADTH_PLACE or self.key.type not in (_IPV4, _IPV6):
            return Service(None, None)
        is_ipv6 = self.key.type == _IPV6
        return Service(
            socket.inet_ntop(socket.AF_INET6, address) if is_ipv6 else socket.inet_ntoa(address[:4]),
            port or None,
        )

    def is_for(self, service: Endpoint) -> bool:
        """Whether it may stand for packets to or from that service."""
        known = filter(None, (self.service, self.called))
        return any(
            address in (None, service.address) and port in (None, service.port) for address, port in known
        )

    def subject(self) -> str | None:
        """As a sentence names it."""
        if self.key.breadth == abi.BREADTH_PLACE:
            return "many addresses" if self.key.type in (_IPV4, _IPV6) else None
        if self.key.breadth == abi.BREADTH_ADDRESS:
            return self.service.address and f"many ports of {(self.called or self.service).address}"
        if self.called and self.called != self.service:
            return f"{endpoint(*self.called)} (after NAT {endpoint(*self.service)})"
        return self.service.address and endpoint(*self.service)

    def filters(self) -> list[str]:
        """In pcap syntax. They pick its packets before NAT too, so that the whole path is seen."""
        key = self.key
        if key.type not in (_IPV4, _IPV6):
            return [f"ether[12:2] == {key.type}" if key.type else "ether[12:2] < 1536"]
        family, end = "ip" if key.type == _IPV4 else "ip6", "src" if key.is_reply else "dst"
        protocol = f"ip proto {key.protocol}" if key.type == _IPV4 else "ip6"
        return [
            protocol
            + (f" and {family} {end} host {address}" if address else "")
            + (f" and {end} port {port}" if port else "")
            for address, port in filter(None, (self.service, self.called))
        ]

    def likeness(self, packet: Packet) -> tuple[bool, int, bool] | None:
        """None if this drop is not of this kind. Of several kinds, it is of those with the greatest."""
        sample, headers = self.sample, packet.last_headers
        if not headers or not sample.last_headers or packet.verdict.reason != sample.verdict.reason:
            return None
        flow, (address, port) = headers.flow, self.service
        seen = (flow.src, flow.sport) if self.key.is_reply else (flow.dst, flow.dport)
        if (
            flow.proto != sample.last_headers.flow.proto
            or address not in (None, seen[0])
            or port not in (None, seen[1])
        ):
            return None
        if sample.hops[-1].netns_inode not in (None, packet.hops[-1].netns_inode):
            return None
        if sample.verdict.dev not in (None, packet.verdict.dev):
            return None
        was_called = packet.flow and (packet.flow.dst, packet.flow.dport) == (self.called or self.service)
        return (
            packet.verdict.function == sample.verdict.function,
            -self.key.breadth,
            bool(self.key.is_reply or was_called or self.key.breadth),
        )

    def is_due(self, now: float, *, early: bool = False) -> bool:
        """`early` is for a trace that is made anyway."""
        has_recurred = self.nature in (Nature.LOSS, Nature.DOUBTFUL) and self.count > self._drops_at_look
        return (
            has_recurred and self.is_traceable and now >= self._looked_at + self._pause / (2 if early else 1)
        )

    def want_a_trace(self) -> None:
        self._drops_at_look = 0

    @property
    def is_untold(self) -> bool:
        return self.nature is Nature.LOSS and self.shares is None

    def use_cause(self, cause: str) -> None:
        self.shares, self.examined, self._drops_at_look = {cause: 1.0}, None, self.count

    def looked(self, catch: TraceResult, now: float, revisit: float) -> None:
        had_news = not catch.examples.keys() <= self._signatures
        self._signatures = set(catch.examples) or self._signatures
        is_first_miss = not self.was_caught and self.window == FIRST_WINDOW_SECONDS
        self._looked_at, self._drops_at_look = now, self.count
        # A wide kind hides new ones, so its visits keep their pace.
        is_steady = not had_news and not (self.key.breadth and self.shares)
        self._slowdown = min(2 * self._slowdown, MAX_SLOWDOWN) if is_steady else 1
        self._pause = revisit * self._slowdown
        if catch.counts:
            self.was_caught, self.shares, total = True, {}, sum(catch.counts.values())
            self.examined = None
            for its_signature, lineage in catch.examples.items():
                cause = lineage[-1].verdict.cause or "other"
                self.shares[cause] = self.shares.get(cause, 0) + catch.counts[its_signature] / total
        elif self.nature is Nature.LOSS:
            self.window = min(2 * self.window, MAX_WINDOW_SECONDS)
            self._pause = 0.0 if is_first_miss else self._pause
