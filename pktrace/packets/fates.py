"""What the verdicts of a family's members say of the family, for expectations and `diff`."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.model import Event, Header, Packet, Tick, Verdict

STUCK_NS = 200_000_000  # less than the grace that packets get after a command has ended
QUEUED_NS = 900_000_000  # a qdisc may be meant to delay
_UNCLAIMED = ("no-protocol", "no-socket")


class Clock:
    """Each host's time, which tells a packet that is stuck from one that is briefly in flight."""

    def __init__(self) -> None:
        self._now_ns: dict[str, int] = {}

    def handle(self, event: Event) -> None:
        if isinstance(event, Header):
            self._now_ns[event.host] = event.time_ns
        elif isinstance(event, Tick):
            for host in [event.host] if event.host else list(self._now_ns):
                self._now_ns[host] = max(self._now_ns.get(host, 0), event.host_time_ns or event.time_ns)

    def is_stuck(self, packet: Packet) -> bool:
        return is_stuck(packet, self._now_ns.get(packet.host, 0))


def is_stuck(packet: Packet, now_ns: int) -> bool:
    if packet.verdict.kind != "pending":
        return False
    waited_ns = now_ns - packet.time_ns - (packet.offsets_ns[-1] if packet.offsets_ns else 0)
    return waited_ns >= (QUEUED_NS if packet.verdict.cause == "queued" else STUCK_NS)


def is_pending(packets: Sequence[Packet]) -> bool:
    return any(packet.verdict.kind == "pending" for packet in packets)


def _is_at_a_packet_socket(verdict: Verdict) -> bool:
    is_its_socket = verdict.socket is not None and verdict.socket.proto == "packet"
    return verdict.kind == "delivered" and (verdict.cause == "packet-socket" or is_its_socket)


def _has_a_fate_of_its_own(verdict: Verdict) -> bool:
    is_unclaimed = verdict.kind == "dropped" and verdict.routine and verdict.cause in _UNCLAIMED
    return not (verdict.kind == "split" or is_unclaimed or _is_at_a_packet_socket(verdict))


def without_captures(packets: Sequence[Packet]) -> Sequence[Packet]:
    """A packet socket is the receiver only of what nothing else takes. Otherwise it just looks on."""
    if len(packets) == 1 or not any(_has_a_fate_of_its_own(packet.verdict) for packet in packets):
        return packets
    return [packet for packet in packets if not _is_at_a_packet_socket(packet.verdict)]
