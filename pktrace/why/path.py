"""Asks the path to a target: do all source ports get through, how far, and how large a packet."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from pktrace.why.sockets import (
    ANSWERED,
    CONNECTED,
    EXPIRED,
    FULL_TTL,
    REFUSED,
    SILENT,
    TOO_BIG,
    Address,
    Answer,
    Knocker,
    Opener,
    Pinger,
)

PORTS = 8  # one of two equal paths is then missed once in 128 times
MAX_HOPS = 30
FAILING_ROUTES = 2  # and one that works. A router sends only six errors in a burst
_SILENT_HOPS = 4  # in a row, after which nothing further is expected
_WAIT_SECONDS, _HOP_SECONDS = 0.9, 0.4  # the first is just short of a SYN's retransmission
_SIZES_AT_ONCE, _SIZE_ROUNDS = 6, 5
_LARGEST = 9000
_SMALL = 84


class Route(NamedTuple):
    """The answers to one flow's packets, by their TTL from 1."""

    source_port: int | None  # None for pings
    hops: tuple[Answer, ...]
    end: Answer  # to the last of those, or to one with a full TTL


class Sizes(NamedTuple):
    own: int  # the largest that this host would send
    largest: int  # that was answered
    smallest_lost: int | None = None
    error: Answer | None = None  # that said that one was too big


@dataclass
class Path:
    address: str
    port: int | None
    attempts: list[Answer] = field(default_factory=list)  # each from another source port
    routes: list[Route] = field(default_factory=list)
    ping: Answer | None = None  # None if none could be sent
    ping_at_the_reset: Answer | None = None  # with the TTL at which a SYN is refused
    sizes: Sizes | None = None


class _Asking:
    def __init__(self, opener: Opener, path: Path, seconds: float, is_stopped: Callable[[], bool]) -> None:
        self._open, self._path, self._address = opener, path, Address(path.address)
        self._deadline, self._is_stopped = time.monotonic() + seconds, is_stopped

    def _wait(self, seconds: float) -> float:
        """0 if there is no time for so long a wait. A shorter one would take slowness for silence."""
        return 0 if self._is_stopped() or self._deadline - time.monotonic() < seconds else seconds

    def run(self) -> None:
        path = self._path
        with contextlib.ExitStack() as stack:
            pinger = None
            with contextlib.suppress(OSError):
                pinger = stack.enter_context(contextlib.closing(Pinger(self._open, self._address)))
            with ThreadPoolExecutor(PORTS + 1) as pool:
                pinging = pool.submit(self._ping, pinger) if pinger else None
                if path.port:
                    self._knock(pool, path.port)
                if pinging:
                    pinging.result()
            refused = next(
                (each for each in path.routes if each.hops and each.hops[-1].kind == REFUSED), None
            )
            if pinger and refused and (seconds := self._wait(_HOP_SECONDS)):
                [path.ping_at_the_reset] = pinger.ping([_SMALL], seconds, len(refused.hops))

    def _knock(self, pool: ThreadPoolExecutor, port: int) -> None:
        if not (seconds := self._wait(_WAIT_SECONDS)):
            return
        knockers = [Knocker(self._open, self._address, port) for _ in range(PORTS)]
        self._path.attempts = list(pool.map(lambda each: each.knock(FULL_TTL, seconds), knockers))
        working = [each for each, answer in zip(knockers, self._path.attempts) if answer.kind == CONNECTED]
        failing = [each for each in knockers if each not in working]
        chosen = failing[:FAILING_ROUTES] + working[:1] if failing else []
        routes = pool.map(lambda each: self._climb(each.source_port, each.knock), chosen)
        self._path.routes = [each for each in routes if each]

    def _climb(self, source_port: int | None, send: Callable[[int, float], Answer]) -> Route | None:
        hops: list[Answer] = []
        while (
            len(hops) < MAX_HOPS and [each.kind for each in hops[-_SILENT_HOPS:]] != [SILENT] * _SILENT_HOPS
        ):
            slowest = max((each.took_ns for each in hops), default=0) / 1e9
            seconds = min(max(_HOP_SECONDS, 3 * slowest), _WAIT_SECONDS)
            if not self._wait(seconds + _WAIT_SECONDS):
                break
            hops.append(send(len(hops) + 1, seconds))
            if hops[-1].kind not in (EXPIRED, SILENT):
                return Route(source_port, tuple(hops), hops[-1])
        seconds = self._wait(_WAIT_SECONDS)
        return Route(source_port, tuple(hops), send(FULL_TTL, seconds)) if seconds else None

    def _ping(self, pinger: Pinger) -> None:
        path, own = self._path, min(pinger.mtu, _LARGEST)
        if not (seconds := self._wait(_WAIT_SECONDS)):
            return
        small = pinger.ping([_SMALL, _SMALL], seconds)
        path.ping = next((each for each in small if each.kind != SILENT), small[0])
        if path.ping.kind == ANSWERED:
            path.sizes = self._search(
                pinger, own, min(max(_HOP_SECONDS, 4 * path.ping.took_ns / 1e9), seconds)
            )
        elif not path.port and (
            route := self._climb(None, lambda ttl, wait: pinger.ping([_SMALL], wait, ttl)[0])
        ):
            path.routes = [route]

    def _search(self, pinger: Pinger, own: int, seconds: float) -> Sizes | None:
        """Each round also repeats the smallest that failed, which may only have been lost."""
        found, sizes = None, [own, own]
        for _ in range(_SIZE_ROUNDS):
            if not self._wait(seconds):
                break
            answers = list(zip(sizes, pinger.ping(sizes, seconds)))
            passed = [size for size, each in answers if each.kind == ANSWERED]
            largest = max([found.largest if found else _SMALL, *passed])
            if largest >= own:
                return Sizes(own, own)
            lost = min((size for size in sizes if size > largest), default=own)
            error = next((each for _, each in answers if each.kind == TOO_BIG and each.sender), None)
            found = Sizes(own, largest, lost, error or (found.error if found else None))
            if lost - largest == 1:
                break
            between = (
                largest + -(-(lost - largest) * part // _SIZES_AT_ONCE)
                for part in range(1, _SIZES_AT_ONCE + 1)
            )
            told = [error.mtu, error.mtu + 1] if error and largest <= error.mtu < lost else []
            sizes = told or sorted(set(between))
        return found


def ask_the_path(
    opener: Opener, address: str, port: int | None, seconds: float, is_stopped: Callable[[], bool]
) -> Path:
    path = Path(address, port)
    _Asking(opener, path, seconds, is_stopped).run()
    return path
