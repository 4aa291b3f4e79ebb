"""A finding's packet and its counterpart, beside the configuration that they met."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from pktrace.config.addresses import is_specified
from pktrace.config.namespace import Link, Namespace
from pktrace.config.network import Network
from pktrace.findings.decisions.visits import Visit, settle, visit_of, visits_of
from pktrace.findings.facts import Role
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.model import Flow, Verdict, reply_to
from pktrace.stream.records import Survey
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import may_reach_many

if TYPE_CHECKING:
    from pktrace.config.firewall.evaluator import Walk

# What a packet comes to that has taken a wrong way, or has found none.
_ASTRAY = {
    *("no-route", "blackhole-route", "unreachable-route", "forwarding-off", "ttl-exceeded", "rp-filter"),
    *("neighbour-failed", "neighbour-queue-full", "awaiting-neighbour", "other-host", "martian"),
    *("device-down", "no-target", "no-source-address", "unanswered", "unreachable"),
}
_NO_SURVEY = Survey(0, [], {})


class Attempt:
    """`way` is that of the packet which failed: `there` or `back`, with what it waited for."""

    def __init__(self, incident: Incident) -> None:
        root = incident.root
        self.host, self.cause, self.subcause = root.host, root.kind.cause, root.kind.subcause
        self.time_ns = root.first_ns
        # The root may be a request for a link address or a handshake, for which the traffic itself waited.
        waiting = (each.observation for each in incident.effects.values() if each.link.waited_for_it)
        traffic = next(waiting, root)
        self.there, self.back, self.is_reply = _ways_of(traffic)
        self.way = self.back if self.is_reply else self.there
        self.verdict: Verdict | None = root.verdict or (root.ways and root.ways.verdict) or None
        self.has_waited = traffic is not root  # the finding is about what it waited for
        self.is_of_a_handshake = bool(root.waiters)
        if self.has_waited and self.way:
            there, back, is_reply = _ways_of(root)
            is_a_response = any(each.role is Role.HANDSHAKE_RESPONSE for each in root.subjects)
            self._continue_with(there + back if is_reply else there, is_a_response and not is_reply)
        self.network = Network(_NO_SURVEY)
        self._decisions: dict[Visit, fib.Decision | None] = {}
        self.walks: dict[Visit, Walk | None] = {}  # firewall.py keeps them here

    def compare_with(self, network: Network) -> None:
        self.network = network
        for visit in self.visits:
            if config := self.config(visit):
                settle(visit, config)

    def _continue_with(self, visits: list[Visit], is_a_response: bool) -> None:
        waiting = self.way[-1]
        for visit in visits if self.is_of_a_handshake else ():
            is_its_own = visit is visits[0] and not is_a_response  # which the far end has sent
            visit.carried, visit.wrapped = waiting.left, waiting if is_its_own else None
        self.way += visits

    @property
    def end(self) -> Visit:
        return self.way[-1]

    @property
    def visits(self) -> list[Visit]:
        return self.there + self.back

    @property
    def inodes(self) -> list[int]:
        """Of its own host, from where it ended."""
        visits = (*reversed(self.way), *self.visits)
        return list(dict.fromkeys(each.inode for each in visits if each.inode and each.host == self.host))

    @property
    def addresses(self) -> list[str]:
        flows = (flow for each in (*reversed(self.way), *self.visits) for flow in (each.left, each.arrived))
        every = (address for flow in flows for address in (flow.dst, flow.src))
        return list(dict.fromkeys(each for each in every if each and is_specified(each)))[:8]

    @cached_property
    def is_astray(self) -> bool:
        return self.cause in _ASTRAY and not may_reach_many(self.end.left.dst)

    @cached_property
    def presumed_reply(self) -> Visit | None:
        """Where the way back has failed before there was a reply, or instead of one."""
        end = self.end
        is_mute = self.cause == "unanswered" and end.is_delivered and not self.back
        if not (is_mute or self.cause == "rp-filter" or self.subcause == "for-the-answer"):
            return None
        flow = reply_to(end.routed)
        return Visit(
            end.host, end.netns, end.inode, flow, is_origin=True, devices=[end.iif or ""], is_presumed=True
        )

    def config(self, visit: Visit) -> Namespace | None:
        return self.network.namespaces.get(visit.inode or 0) if visit.host == self.host else None

    def configured(self, visits: list[Visit]) -> Iterator[tuple[Visit, Namespace]]:
        """Those in IP whose namespace was surveyed."""
        return ((each, config) for each in visits if each.is_routed and (config := self.config(each)))

    def link(self, visit: Visit, dev: str | None) -> Link | None:
        config = self.config(visit)
        return config.links.get(dev or "") if config else None

    def lookup(self, visit: Visit) -> fib.Lookup:
        if not visit.is_origin:
            return fib.Lookup(visit.routed, visit.iif or "", visit.mark, 0, visit.iif)
        flow = visit.routed if is_specified(visit.routed.src) else _from_anywhere(visit.routed)
        return fib.Lookup(flow, "lo", visit.mark, None, visit.devices[0] if visit.devices else None)

    def routing(self, visit: Visit) -> fib.Decision | None:
        """None if it cannot be worked out, or if the trace has seen something else."""
        if visit not in self._decisions:
            config = self.config(visit) if visit.is_routed else None
            found = config.decide(self.lookup(visit)) if config else None
            self._decisions[visit] = found if found and _agrees(found, visit) else None
        return self._decisions[visit]

    def exit_of(self, visit: Visit) -> tuple[Link, str] | None:
        """The device that it was routed to, and the next hop there."""
        decision = self.routing(visit)
        route = decision.route if decision and decision.route and decision.route.type == "unicast" else None
        hops = [each for each in route.next_hops if visit.oif in (None, each[1])] if route else []
        if len(hops) == 1 and (link := self.link(visit, hops[0][1])):
            return link, hops[0][0] or str(visit.routed.dst)
        return None


def _from_anywhere(flow: Flow) -> Flow:
    return flow._replace(src="::" if ":" in (flow.dst or "") else "0.0.0.0")


def _agrees(decision: fib.Decision, visit: Visit) -> bool:
    route = decision.route
    if route and route.type in ("local", "broadcast", "multicast", "anycast"):
        return not visit.is_forwarded
    if visit.oif:
        return bool(route and visit.oif in route.devices)
    return not visit.is_delivered and not (visit.is_forwarded and decision.error)


def _ways_of(observation: Observation) -> tuple[list[Visit], list[Visit], bool]:
    if observation.call:
        return visit_of(observation.call), [], False
    if not (ways := observation.ways):
        return [], [], False
    there, back = visits_of(ways.there), visits_of(ways.back)
    is_reply = ways.is_reply
    if sample := next((each for each in there + back if each.sampled), None):
        is_reply = bool(sample.sampled and sample.sampled.is_reply)
        there, back = ([], [sample]) if is_reply else ([sample], [])
    for visit in back:
        visit.is_reply = True
    return there, back, is_reply
