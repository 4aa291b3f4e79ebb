"""What a TCP connection carried and where its time went, in words."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.findings.facts import Rate
from pktrace.model import Conversation, Spent
from pktrace.words import span

_BULK_BYTES = 16_000  # less goes in one flight, and has no rate
_WORDS = {
    Spent.HANDSHAKE: "handshake",
    Spent.NETWORK: "on the way",
    Spent.THINKING: "server thinking",
    Spent.RECEIVE_WINDOW: "receive window",
    Spent.SEND_BUFFER: "send buffer",
    Spent.CONGESTION_WINDOW: "congestion window",
    Spent.SENDER_OR_PATH: "sender or path",
    Spent.LOSS_RECOVERY: "loss recovery",
    Spent.NAGLE: "Nagle and delayed ACKs",
    Spent.QUEUE: "local queue",
    Spent.NOT_SENDING: "not sending",
    Spent.NOT_READING: "not reading",
}


class Share(NamedTuple):
    spent: Spent
    time_ns: int
    fraction: float

    def __str__(self) -> str:
        return f"{percent(self.fraction)} {_WORDS[self.spent]}"


def percent(fraction: float) -> str:
    """Never 0% of something."""
    if fraction < 0.00095:
        return "<0.1%"
    return f"{fraction:.1%}" if fraction < 0.0995 else f"{fraction:.0%}"


def size_text(size: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= 0.9995 * unit:
            return f"{size / unit:,.{int(size < 9.95 * unit)}f} {name}"
    return f"{size} B"


def shares(conversation: Conversation) -> list[Share]:
    """The largest first."""
    spent = {what: time_ns for what, time_ns in conversation.time_spent_ns.items() if time_ns > 0}
    total_ns = sum(spent.values())
    return [
        Share(what, spent[what], spent[what] / total_ns) for what in sorted(spent, key=lambda w: -spent[w])
    ]


def is_bulk(conversation: Conversation) -> bool:
    return max(conversation.bytes) >= _BULK_BYTES


def figures(conversation: Conversation) -> list[str]:
    """`sent 812 B`, `got 400 kB at 372 kbit/s`, ..., as the client would say. None without TCP's data."""
    sent, got = conversation.bytes
    if conversation.flow.proto != "tcp" or not (sent or got):
        return []
    parts = [f"sent {size_text(sent)}", f"got {size_text(got)}"]
    if is_bulk(conversation) and conversation.duration_ns:
        parts[got > sent] += f" at {Rate(8 * max(sent, got) * 10**9 // conversation.duration_ns)}"
    if conversation.rtt_ns is not None:
        parts.append(f"round trip {span(conversation.rtt_ns)}")
    resent, segments = conversation.retransmissions, conversation.segments
    if resent and is_bulk(conversation) and segments >= resent:
        parts.append(f"{percent(resent / segments)} resent")
    elif resent or is_bulk(conversation):
        parts.append(f"{resent:,} resent" if resent else "none resent")
    return parts
