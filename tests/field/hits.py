"""The kernel's own list of the hits of its drop tracepoint, as lab/trace-selftests keeps it."""

import re
from typing import NamedTuple

_HIT = re.compile(
    r" ([\d.]+): kfree_skb: .* protocol=(\d+) location=(\w+)\S* .*?reason: (\w+)$", re.MULTILINE
)
_RUN = re.compile(
    r" ([\d.]+): tracing_mark_write: begin (\S+)$.*? ([\d.]+): tracing_mark_write: end (\d+)$", re.M | re.S
)

# Of netlink messages, of Unix sockets, and the empty one with which a new NAPI instance tries its allocator.
# A packet in a socket's queue has a protocol, so what is purged without one is a netlink socket's message.
_FREES_OTHER_SKBS = re.compile(
    r"_*netlink_\w+|vrf_fib_rule|unix_\w+|napi_get_frags_check|skb_queue_purge_reason"
)
_FREES_EMPTY_SKBS = ("igmpv3_newpack",)  # it finds no route before it has written a byte


class Hit(NamedTuple):
    time: float  # on the monotonic clock
    protocol: int
    place: str
    reason: str

    @property
    def is_network_packet(self):
        """An IP packet has no protocol before ip_output either, so the place decides as well."""
        return bool(self.protocol) or not (
            _FREES_OTHER_SKBS.fullmatch(self.place) or self.place in _FREES_EMPTY_SKBS
        )


class Run(NamedTuple):
    name: str
    start: float
    end: float
    status: int


def read_hits(text):
    kept, written = re.search(r"entries-in-buffer/entries-written: (\d+)/(\d+)", text).groups()
    hits = [Hit(float(time), int(protocol), *rest) for time, protocol, *rest in _HIT.findall(text)]
    assert kept == written, "tracefs's buffer overflowed"
    assert len(hits) == text.count(": kfree_skb: "), "a hit has an unknown form"
    return hits


def read_runs(text):
    return [
        Run(name, float(start), float(end), int(status)) for start, name, end, status in _RUN.findall(text)
    ]
