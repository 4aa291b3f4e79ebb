"""One packet with its clones and pieces, as far as its conversation needs it."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.model import Headers, Leg, Process, Verdict


class Sent(NamedTuple):
    id: int
    host: str
    time_ns: int
    end_ns: int
    headers: Headers  # inside any tunnel
    verdict: Verdict  # of the relative that says most
    sender: Process | None
    is_local: bool  # a traced kernel made it
    is_answer: bool  # to a packet that a traced kernel could not deliver
    first_leg: Leg | None
    is_lost: bool
    is_complete: bool

    @property
    def fate(self) -> str:
        return "never-arrived" if self.verdict.cause == "never-arrived" else self.verdict.kind


def is_request(headers: Headers) -> bool | None:
    """None if the packet does not say."""
    if headers.dns:
        return headers.dns.result is None
    if headers.info.startswith("echo"):
        return headers.info.startswith("echo-request")
    if headers.tcp_seq is not None and "S" in headers.info:
        return "A" not in headers.info
    return None


def what(headers: Headers) -> str:
    """A packet's part in its conversation."""
    if headers.tcp_seq is None:
        if headers.dns:
            return "answer" if headers.dns.result else "query"
        return headers.info.partition(",")[0].removeprefix("echo-") or "datagram"
    flags = headers.info
    if "S" in flags:
        return "SYN-ACK" if "A" in flags else "SYN"
    return "RST" if "R" in flags else "data" if headers.payload_length else "FIN" if "F" in flags else "ACK"
