"""A packet's way, as its visits to namespaces. Putting it into a tunnel, or taking it out, begins another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pktrace.config.namespace import Namespace
from pktrace.flows.paths import hops_passed
from pktrace.model import Call, Change, Flow, Headers, Hop, Packet, Sampled
from pktrace.subsystems.core.skb import ORIGINS
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.subsystems.ip.routing import DROPS_IN_IP, FORWARDS, RECEIVES, ROUTES_OUT, TAKES_IN

MAX_VISITS = 24


@dataclass(eq=False)
class Visit:
    host: str
    netns: str | None
    inode: int | None
    arrived: Flow
    first_mark: int = 0
    mark: int = 0  # when it was routed
    headers: Headers | None = None  # the first of its packet, if they are of this flow's protocol
    is_origin: bool = False
    carried: Flow | None = None  # if this is a tunnel's packet
    wrapped: Visit | None = None  # that of the carried packet, if it was put into the tunnel here
    unwrapped: Visit | None = None  # that of the tunnel's packet, if it was taken out of one here
    devices: list[str] = field(default_factory=list)
    rewrites: list[Change] = field(default_factory=list)
    iif: str | None = None  # as IP knows them
    oif: str | None = None
    is_forwarded: bool = False
    is_delivered: bool = False
    is_reply: bool = False
    is_presumed: bool = False  # no such packet was seen: this is where one would begin
    sampled: Sampled | None = None  # only its drop was seen

    @property
    def is_routed(self) -> bool:
        """IP has had it, and not only a bridge."""
        return (self.is_origin or self.iif is not None) and self.arrived.proto != "arp"

    @property
    def left(self) -> Flow:
        last = self.rewrites[-1].after if self.rewrites else self.arrived
        assert isinstance(last, Flow)
        return last

    @property
    def routed(self) -> Flow:
        """A new source comes only after the route."""
        return self.left._replace(src=self.arrived.src, sport=self.arrived.sport)


def visits_of(lineage: Sequence[Packet]) -> list[Visit]:
    visits: list[Visit] = []
    if lineage and (sampled := lineage[0].sampled):
        return _of_a_sample(lineage[0], sampled)
    for packet, count in hops_passed(lineage) if lineage else ():
        changes = {each.hop: each for each in packet.changes if isinstance(each.after, Flow)}
        for number, hop in enumerate(packet.hops[:count]):
            if packet.headers and (hop.netns or visits) and len(visits) <= MAX_VISITS:
                _follow(visits, packet, packet.headers, hop, changes.get(number))
    return visits[:MAX_VISITS]


def _follow(visits: list[Visit], packet: Packet, headers: Headers, hop: Hop, change: Change | None) -> None:
    def begin(flow: Flow, carried: Flow | None) -> Visit:
        place = (hop.netns, hop.netns_inode) if hop.netns or not last else (last.netns, last.inode)
        own = headers if headers.flow.proto == flow.proto and not headers.inner else None
        visits.append(Visit(packet.host, *place, flow, hop.mark, hop.mark, own, carried=carried))
        return visits[-1]

    last = visits[-1] if visits else None
    after = change.after if change and isinstance(change.after, Flow) else None
    if not last or last.host != packet.host:
        visit = begin(headers.flow, headers.inner)
        visit.is_origin = hop.function in ORIGINS or packet.sender is not None
    elif change and after and change.kind == "encapsulate":
        visit = begin(after, last.left)
        visit.is_origin, visit.wrapped = True, last
    elif change and after and change.kind == "decapsulate":
        visit = begin(after, None)
        visit.unwrapped = last
    elif hop.netns not in (None, last.netns) or (last.oif and hop.function in RECEIVES):
        visit = begin(last.left, last.carried)
    else:
        visit = last
    if change and change.kind == "rewrite":
        (visit if visit is last or not last else last).rewrites.append(change)
        visit.arrived = visit.arrived if visit is last or not after else after
    _note(visit, hop)


def _note(visit: Visit, hop: Hop) -> None:
    function = hop.function
    if hop.dev and hop.dev not in visit.devices[-1:]:
        visit.devices.append(hop.dev)
    if not (visit.is_forwarded or visit.is_delivered or visit.oif):
        visit.mark = hop.mark
    if function in RECEIVES and not visit.iif:
        visit.iif = hop.dev
    elif function in TAKES_IN:
        visit.iif = visit.iif or hop.dev
        visit.is_forwarded |= function in FORWARDS
        visit.is_delivered |= function not in FORWARDS
    elif function in ROUTES_OUT:
        visit.oif = hop.dev


def _of_a_sample(packet: Packet, sampled: Sampled) -> list[Visit]:
    """Its input device is known only by its index, until `settle` is called."""
    headers, hop = packet.last_headers, packet.hops[-1]
    if not headers or not hop.netns:
        return []
    flow = arrived = headers.flow
    if sampled.arrived and sampled.state != "related":  # an error has the connection of what it quotes
        ports = {} if flow.dport is not None else {"sport": None, "dport": None}
        arrived = sampled.arrived._replace(proto=flow.proto, **ports)
    visit = Visit(packet.host, hop.netns, hop.netns_inode, arrived, hop.mark, hop.mark, headers)
    visit.sampled, visit.devices = sampled, [hop.dev] if hop.dev else []
    visit.is_origin = not sampled.iif and bool(sampled.route_dev)
    visit.rewrites = [Change(0, "rewrite", arrived, flow)] if arrived != flow else []
    if (
        sampled.iif
        and sampled.is_on_its_input
        and (sampled.route_dev or packet.verdict.function in DROPS_IN_IP)
    ):
        visit.iif = hop.dev
    if hop.dev and hop.dev == sampled.route_dev and not (sampled.iif and sampled.is_on_its_input):
        visit.oif = hop.dev
    return [visit]


def settle(visit: Visit, config: Namespace) -> None:
    """Fills in what a sample leaves open, from its namespace's devices and addresses."""
    if not (sampled := visit.sampled) or not sampled.iif:
        return
    came_by = next((each for each in config.links.values() if each.index == sampled.iif), None)
    if came_by and came_by.is_port:  # it has only been bridged
        visit.iif = visit.oif = None
    elif came_by and sampled.route_dev:
        visit.iif = came_by.name
        visit.is_delivered = sampled.route_dev == "lo" or bool(config.link_with(visit.routed.dst))
        visit.is_forwarded = not visit.is_delivered and not may_reach_many(visit.routed.dst)
    if came_by and came_by.name not in visit.devices:
        visit.devices.insert(0, came_by.name)


def visit_of(call: Call) -> list[Visit]:
    if not call.flow:
        return []
    netns, marks = call.verdict.netns, (call.mark, call.mark)
    return [Visit(call.host, netns, call.netns_inode, call.flow, *marks, is_origin=True)]
