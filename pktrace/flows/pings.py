"""Pairs a run of pings with their replies, which come in any order."""

from __future__ import annotations

from pktrace.flows.summary import PacketSummary
from pktrace.wire import Message

_MAX_UNPAIRED = 256


class Pings:
    __slots__ = ("answered", "longest_ns", "replies", "requests", "shortest_ns")

    def __init__(self) -> None:
        # By sequence number, until the reply has reached the sender.
        self.requests: dict[bytes, PacketSummary] = {}
        self.replies: dict[bytes, PacketSummary] = {}
        self.answered = self.shortest_ns = self.longest_ns = 0

    def add(self, ping: PacketSummary) -> None:
        at = ping.headers.transport_at + 6
        number = ping.headers.frame[at : at + 2]
        if ping.headers.message is Message.ECHO_REPLY:
            self.replies[number] = ping
        elif not ping.is_lost and ping.verdict.kind != "pending":  # or its verdict tells of it
            self.requests.setdefault(number, ping)
        request, reply = self.requests.get(number), self.replies.get(number)
        if request and reply and (reply.is_lost or not reply.answers_in_vain(request)):
            del self.requests[number], self.replies[number]
            if not reply.is_lost:
                took_ns = abs(reply.time_ns - request.time_ns)
                self.shortest_ns = min(self.shortest_ns, took_ns) if self.answered else took_ns
                self.longest_ns, self.answered = max(self.longest_ns, took_ns), self.answered + 1
        if len(self.replies) > _MAX_UNPAIRED:
            del self.replies[next(iter(self.replies))]
        if len(self.requests) > _MAX_UNPAIRED:
            del self.requests[number]
