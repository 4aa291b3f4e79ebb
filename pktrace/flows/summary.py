"""One packet with its clones and pieces, as far as its flow needs it."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from pktrace.model import Headers, Packet, path_of
from pktrace.subsystems.framework.declarations import STAGES
from pktrace.subsystems.transport.sockets import COPIES
from pktrace.subsystems.transport.tcp import DUPLICATE
from pktrace.subsystems.tunnels.wireguard import waiter_of
from pktrace.wire import ACK, FIN, RST, SYN, Message

_BRIEF_NS = 1_000_000


class PacketSummary:
    """`lineage` leads from the first packet to the relative whose verdict counts."""

    __slots__ = (
        *(
            "arrived_ns",
            "code",
            "end_host",
            "end_ns",
            "headers",
            "host",
            "id",
            "is_answer",
            "is_local",
            "is_lost",
        ),
        *("may_be_unread", "netns", "run", "sender", "sending", "time_ns", "verdict", "waiter", "within"),
    )

    def __init__(self, lineage: Sequence[Packet], headers: Headers, starts_locally: bool) -> None:
        root, last = lineage[0], lineage[-1]
        self.id, self.host, self.end_host, self.time_ns = root.id, root.host, last.host, root.time_ns
        self.end_ns = last.time_ns + last.offsets_ns[-1] if last.offsets_ns else last.time_ns
        self.arrived_ns = _arrival_ns(last) if self.end_ns - self.time_ns >= _BRIEF_NS else self.end_ns
        self.headers = headers  # inside any tunnel
        self.verdict = verdict = last.verdict
        self.netns = root.legs[0].netns if root.legs else None  # where it was first seen
        self.sender, self.within = root.sender, root.within
        self.code, self.sending, self.run = root.code or last.code, root.sending, root.run
        self.may_be_unread = not last.complete and not COPIES.any_of(path_of(last))
        self.is_local = starts_locally or root.sender is not None  # a traced kernel made it
        # A traced kernel sent it in answer to a packet that it could not deliver.
        self.is_answer = any(link.kind == "answers" for link in root.links) if root.links else False
        self.waiter = waiter_of(root) if root.links else None
        if verdict.kind == "dropped":
            self.is_lost = not verdict.routine and verdict.cause != DUPLICATE.name
        else:
            self.is_lost = verdict.cause == "never-arrived"

    @property
    def fate(self) -> str:
        return "never-arrived" if self.verdict.cause == "never-arrived" else self.verdict.kind

    def as_seen_on(self, host: str) -> PacketSummary:
        """One of the two hosts where it began and ended."""
        seen = copy(self)
        if host == self.host:
            seen.end_ns = seen.arrived_ns = self.time_ns
            seen.verdict = self.verdict._replace(socket=None)
        else:
            seen.time_ns, seen.is_local = self.arrived_ns, False
        seen.host = seen.end_host = host
        return seen

    def answers_in_vain(self, request: PacketSummary) -> bool:
        """Whether this reply ended anywhere but at the traced sender of the request."""
        if self.is_lost or not request.is_local or self.verdict.kind == "unknown":
            return self.is_lost
        is_home = (self.end_host, self.verdict.netns) == (request.host, request.netns)
        return not is_home or self.verdict.kind in ("sent", "pending")


def _arrival_ns(packet: Packet) -> int:
    """When it reached its socket, or else its end."""
    for leg in packet.legs[-2:] if packet.offsets_ns else ():
        for hop, function in enumerate(leg.functions, leg.start):
            if STAGES.get(function) in ("socket", "queued"):
                return packet.time_ns + packet.offsets_ns[hop]
    return packet.time_ns + (packet.offsets_ns[-1] if packet.offsets_ns else 0)


def is_request(headers: Headers) -> bool | None:
    """None if the packet does not say."""
    if headers.tcp_flags & SYN:
        return not headers.tcp_flags & ACK
    if headers.dns:
        return headers.dns.result is None
    return _IS_REQUEST.get(headers.message) if headers.message else None


_IS_REQUEST = {Message.ECHO_REQUEST: True, Message.ECHO_REPLY: False}
_IS_REQUEST |= {Message.ARP_REQUEST: True, Message.ARP_REPLY: False}
_IS_REQUEST |= {Message.NEIGHBOUR_SOLICITATION: True, Message.NEIGHBOUR_ADVERTISEMENT: False}


def role_of(headers: Headers) -> str:
    """A packet's part in its conversation, as JSON's `what` has it."""
    if headers.tcp_seq is not None:
        flags = headers.tcp_flags
        if flags & (SYN | RST):
            return "RST" if not flags & SYN else "SYN-ACK" if flags & ACK else "SYN"
        return "data" if headers.payload_length else "FIN" if flags & FIN else "ACK"
    if headers.dns:
        return "answer" if headers.dns.result else "query"
    if message := headers.message:
        return {Message.ECHO_REQUEST: "request", Message.ECHO_REPLY: "reply"}.get(message, message.value)
    return "first fragment" if headers.is_fragment else "datagram"
