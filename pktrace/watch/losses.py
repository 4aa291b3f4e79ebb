"""Joins a socket's failure to the drops of its packets on this host."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from pktrace import abi
from pktrace.findings.declarations import Sentence
from pktrace.findings.detectors.failures import WAITS, service_of
from pktrace.findings.evidence import SECOND
from pktrace.findings.facts import Endpoint
from pktrace.model import SocketFailure
from pktrace.packets.headers import SEQUENCE_SPACE
from pktrace.subsystems.core._pathless import Nature
from pktrace.subsystems.transport.sockets import NO_SOCKET
from pktrace.watch.census import Census
from pktrace.watch.fallbacks import is_to_loopback
from pktrace.watch.hooks import FailureHooks
from pktrace.watch.kinds import Kind
from pktrace.watch.samples import Samples

_BEFORE_AN_ERROR_NS = 9 * SECOND // 2  # a router gives a neighbour up after 3 s, and only then says so
_WAITED = Sentence("A connection to {service} was waiting for it.")


class Losses:
    def __init__(self, hooks: FailureHooks, drops: Census, samples: Samples) -> None:
        self._hooks, self._drops, self._samples = hooks, drops, samples

    def of(self, failure: SocketFailure) -> Iterator[abi.Loss]:
        """Ask early, and again at the end: a flood soon takes their place."""
        event = failure.socket
        keepalive = (event.oldest - 1) % SEQUENCE_SPACE
        since = (
            event.time - event.waited - (_BEFORE_AN_ERROR_NS if event.what == abi.FAILURE_ICMP else SECOND)
        )
        if event.shape & abi.SHAPE_KEEPALIVE:
            since = event.time - event.since_heard
        for number in {event.oldest, event.next, event.expected, keepalive} - {0}:
            if (loss := self._hooks.loss(number)) and loss.time >= since:
                yield loss

    def _kinds(self, failure: SocketFailure, losses: Collection[abi.Loss]) -> list[tuple[Kind, abi.Loss]]:
        """A tunnel or NAT may have put them among another service's."""
        by_place, service = {_place_of(each): each for each in losses}, service_of(failure)
        kinds = [kind for kind in self._drops if _place_of(kind.key) in by_place] if losses else []
        its = [kind for kind in kinds if kind.is_for(service)]
        return [(kind, by_place[_place_of(kind.key)]) for kind in its or kinds]

    def cause(self, failure: SocketFailure, losses: Collection[abi.Loss]) -> str | None:
        """If one of those drops is a finding."""
        for kind, _ in self._kinds(failure, losses):
            if kind.shares:
                return max(kind.shares, key=kind.shares.__getitem__)
            if kind.nature is Nature.LOSS and kind.examined and kind.shares is None:
                return kind.examined[0].root.kind.cause
        return None

    def blame(self, failures: Sequence[SocketFailure], losses: Collection[abi.Loss]) -> None:
        """For the failures of one socket, which have done harm."""
        first = failures[0]
        remarks = (_WAITED(service=service_of(first)),) if first.socket.what in WAITS else ()
        for kind, loss in self._kinds(first, losses):
            if loss.first <= failures[-1].socket.time:  # and not once it had given up
                since_ns = max(loss.first + self._samples.clock_offset, first.time_ns - first.socket.waited)
                self._drops.blame(kind, since_ns, remarks)
                return

    def excuse(self, failure: SocketFailure, losses: Collection[abi.Loss]) -> None:
        """For a connect that was not needed. Only on loopback can no other host's client meet that drop."""
        for kind, _ in self._kinds(failure, losses) if is_to_loopback(failure) else ():
            if kind.sample.verdict.cause == NO_SOCKET.name and Endpoint(*kind.service) == service_of(failure):
                self._drops.excuse(kind)


def _place_of(drop: abi.Loss | abi.DropKind) -> object:
    return drop.location, drop.netns_cookie, drop.reason, drop.protocol, drop.message
