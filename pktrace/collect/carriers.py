"""Finds the TCP connections that carry the record stream, where the transport does not say.

Bursts of padding go down the stream, and the carriers are the connections whose counters rise by the size of
each. So it does not matter which runtime, kubelet, tunnel or proxy relays the stream. The collectors of one
trace take each step together, because a connection on one host may carry the streams of several.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Callable

from pktrace.collect.request import Request
from pktrace.errors import CannotTrace
from pktrace.kernel.processes import Connection

BURSTS = (64 << 10, 256 << 10)
STEPS = 1 + 2 * len(BURSTS)
MAX_CARRIERS = 32
_OVERHEAD, _NOISE_BYTES = 1.15, 16 << 10  # framing and TLS; whatever else shares the connection

Counts = dict[Connection, tuple[int, int]]


def find_carriers(step: Callable[[bytes], None], streams: int) -> list[Connection] | None:
    """`step` sends padding, and returns once that of all the `streams` has arrived.

    None if the stream surely takes another way, such as a pipe: no connection has carried even as much.
    """
    counts = [_count()]
    step(b"")
    for size in BURSTS:
        step(os.urandom(size))  # which no transport can compress
        counts.append(_count())
        step(b"")
    if any(each is None for each in counts):
        return []
    known = [each or {} for each in counts]
    return carriers_among(known, streams) if _any_carried_a_burst(*known[-2:]) else None


def _any_carried_a_burst(before: Counts, after: Counts) -> bool:
    return any(sum(now) - sum(before.get(each, ())) >= BURSTS[-1] for each, now in after.items())


def notice_of_carriers(request: Request) -> str:
    """Raises CannotTrace if a fault could hit them."""
    if request.carriers:
        ports = ", ".join(f"{client} > {server}" for _, client, _, server in request.carriers)
        return f"The connections that carry this trace are left out (TCP ports {ports})."
    missed = "The connections that carry this trace were not found"
    if request.fault and request.lifeline:  # a pod's stream is sure to go over TCP
        raise CannotTrace(f"{missed}, so pktrace fault could cut them. Try again, or use --ssh to the node.")
    if request.fault:
        return f"{missed}. If its transport goes over this host's network, the filter must leave that out."
    return f"{missed}. If the filter matches them, the trace feeds on itself: give one that does not."


def _count() -> Counts | None:
    from pktrace.kernel.connections import bytes_carried

    try:
        return bytes_carried()
    except OSError:  # a kernel without sock_diag
        return None


def carriers_among(counts: Sequence[Counts], streams: int) -> list[Connection]:
    """`counts` are from before the first burst and after each. A connection is named once, client first."""
    found: dict[Connection, None] = {}
    for connection in sorted(set(counts[0]).intersection(*counts[1:])):
        for series in zip(*(each[connection] for each in counts)):
            rises = [after - before for before, after in zip(series, series[1:])]
            if rises[-1] >= BURSTS[-1] and any(_fits(rises, number + 1) for number in range(streams)):
                ends = sorted([connection[:2], connection[2:]], key=lambda end: (-end[1], end[0]))
                found[(*ends[0], *ends[1])] = None
    return list(found)[:MAX_CARRIERS]


def _fits(rises: Sequence[int], streams: int) -> bool:
    return all(
        streams * size <= rise <= streams * size * _OVERHEAD + _NOISE_BYTES
        for size, rise in zip(BURSTS, rises)
    )
