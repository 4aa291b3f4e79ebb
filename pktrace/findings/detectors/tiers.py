"""A server that kept its client waiting because it was itself waiting for another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pktrace.findings.case import FlowCase
from pktrace.findings.facts import Endpoint
from pktrace.flows.callers import Wait
from pktrace.flows.summary import PacketSummary
from pktrace.flows.tcp import NEVER

_AT_ONCE_NS = 100_000_000  # or a twentieth of the wait
_GATEWAY_ERRORS = (502, 504)


class Tiers(NamedTuple):
    """What the server waited for during most of one request's wait."""

    sure: Endpoint | None
    possible: tuple[Endpoint, ...]
    requests: int = 1  # to the sure one


def next_tier(
    case: FlowCase, request: PacketSummary, reply: PacketSummary | None, since_ns: int, until_ns: int
) -> Tiers:
    """No payload ties one request to another, so only their times do."""
    socket = request.verdict.socket
    process = socket and (socket.process or (reply and reply.sender))
    if not process or (request.sender == process and request.host == request.end_host):  # it asks itself
        return Tiers(None, ())
    waited_ns, host = until_ns - since_ns, request.end_host
    asked = case.callers.waits_of((host, process.pid, True))
    during = [
        wait
        for wait in asked
        if 2 * (min(wait.until_ns, until_ns) - max(wait.since_ns, since_ns)) >= waited_ns
        and wait.since_ns >= since_ns - (0 if wait.requests == 1 else waited_ns)
    ]

    def follows(earlier_ns: int, later_ns: int) -> bool:
        gap_ns = case.coverage[host].own_time(earlier_ns, later_ns)
        return 0 <= gap_ns <= max(_AT_ONCE_NS, waited_ns // 20)

    def has_no_rival(wait: Wait) -> bool:
        """Each request that it got at that time and was slow over, can have had such a wait of its own."""

        def at_that_time(waits: Iterable[Wait]) -> int:
            return sum(
                each.requests == 1 and follows(*sorted((each.since_ns, wait.since_ns))) for each in waits
            )

        served = case.callers.waits_of((host, process.pid, False))
        return at_that_time(served) <= at_that_time(each for each in asked if each.flow[3:] == wait.flow[3:])

    def is_its_own(wait: Wait) -> bool:
        if reply and wait.until_ns < NEVER and follows(wait.until_ns, until_ns):
            return True
        if wait.until_ns < until_ns or wait.requests > 1 or not follows(since_ns, wait.since_ns):
            return False
        has_given_up = bool(reply and reply.code and reply.code.value in _GATEWAY_ERRORS)
        return has_given_up or (wait.is_surely_one and has_no_rival(wait))

    own = [wait for wait in during if is_its_own(wait)]
    if len({wait.flow[3:] for wait in own}) == 1:
        return Tiers(Endpoint(*own[0].flow[3:]), (), min(wait.requests for wait in own))
    return Tiers(None, tuple(sorted({Endpoint(*wait.flow[3:]) for wait in own or during}, key=str)))
