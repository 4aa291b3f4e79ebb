"""Time that a packet spent in a queue, and shapers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.evidence import SECOND, all_of, at_the_same_place, until_the_next_retry, within
from pktrace.findings.facts import Duration, Qdiscs, Rate
from pktrace.findings.observation import Observation
from pktrace.findings.rules import NOT_YET, Undecided, detects_in_packets, harmless
from pktrace.flows.coverage import HostCoverage
from pktrace.flows.tcp import FULL_SIZE
from pktrace.model import Leg, Packet
from pktrace.packets.fates import STUCK_NS
from pktrace.subsystems.framework.declarations import READS, STAGES
from pktrace.subsystems.link import neighbour, qdisc

SHORTEST_WAIT_NS = 50_000_000
_BULK_BYTES = 40 * FULL_SIZE
_MOST_IN_TIMEOUTS = 0.25  # of a transfer's time; with more, it does not run at the shaper's rate

DELAY = Symptom("delay", "", severity=Severity.DELAY)


def _delay(subcause: str, where: str, explanation: str, check: str) -> Symptom:
    headline = f"{{traffic}} waited {{waited}} {where}, in {{netns}}"
    return DELAY.variant(explanation, subcause=subcause, headline=headline, check=check)


IN_A_QDISC = _delay(
    "qdisc",
    "in {qdisc} on {dev}",
    "That qdisc delays packets, or lets them leave more slowly than they come.",
    "tc -s qdisc show dev {dev}",
)
FOR_A_NEIGHBOUR = _delay(
    "neighbour",
    "for the next hop's link address on {dev}",
    "The first request for it was lost, or was answered late.",
    "ip -s neigh show dev {dev}",
)
IN_A_BACKLOG = _delay(
    "backlog",
    "in a CPU's backlog from {dev}",
    "That CPU was busy, or did not run, for so long.",
    "host: cat /proc/net/softnet_stat",
)
FOR_A_VERDICT = _delay(
    "nfqueue",
    "for the program behind a netfilter queue",
    "That program's verdict took so long to come.",
    "cat /proc/net/netfilter/nfnetlink_queue",
)
UNREAD = _delay(
    "socket",
    "in the socket of {reader}",
    "The network had delivered it, and {reader} read it late or never.",
    "ss -tuanp",
)
_QUEUES = {  # by stage, each with the shortest wait that counts
    "qdisc": (IN_A_QDISC, SHORTEST_WAIT_NS),
    "neighbour": (FOR_A_NEIGHBOUR, STUCK_NS),
    "backlog": (IN_A_BACKLOG, STUCK_NS),
    "nfqueue": (FOR_A_VERDICT, STUCK_NS),
    "queued": (UNREAD, SECOND // 2),
}
_SHAPED = Sentence("{qdisc} on {dev} in {netns} held the transfer with {subjects} to {rate}")
_UNASKED = Sentence("{reader} in {netns} left data from {subjects} unread that it did not wait for")


class _Stay(NamedTuple):
    stage: str
    leg: Leg
    functions: list[str]
    since_ns: int
    until_ns: int


def _stays(packet: Packet, now_ns: int) -> Iterator[_Stay]:
    hops, stage = [], ""
    for leg in packet.legs:
        for function in leg.functions:
            stage = STAGES.get(function) or ("read" if stage == "queued" and function in READS else stage)
            hops.append((stage, leg, function))
    times = [packet.time_ns + offset for offset in packet.offsets_ns]
    times.append(max(now_ns, times[-1]) if packet.is_alive else times[-1])
    at = 0
    for stage, run in groupby(hops, key=lambda hop: hop[0]):
        passed = list(run)
        since_ns, at = times[at], at + len(passed)
        if stage in _QUEUES and times[at] - since_ns >= _QUEUES[stage][1]:
            yield _Stay(stage, passed[0][1], [hop[2] for hop in passed], since_ns, times[at])


def _is_a_wait(stay: _Stay, packet: Packet) -> bool:
    """Each of these stages is also passed without waiting, or for another reason."""
    verdict = packet.verdict
    if stay.stage == "queued":
        has_data = bool(packet.last_headers and packet.last_headers.payload_length)
        return has_data and verdict.socket is not None and verdict.socket.proto in ("tcp", "udp")
    if not packet.complete:  # the hop that ended its stay may have been skipped
        return False
    if stay.stage == "qdisc":
        return bool(qdisc.kinds_in(stay.functions))
    is_last = stay.until_ns >= packet.time_ns + packet.offsets_ns[-1]
    if is_last and verdict.kind in ("dropped", "pending"):  # the verdict tells it
        return False
    return stay.stage != "neighbour" or neighbour.WAITS in stay.functions


@detects_in_packets
def in_queues(packet: Packet, host: HostCoverage) -> Iterator[Observation]:
    offsets = packet.offsets_ns
    if (
        not offsets
        or not packet.verdict_complete
        or (offsets[-1] - offsets[0] < SHORTEST_WAIT_NS and not packet.is_alive)
    ):
        return
    for stay in _stays(packet, host.now_ns):
        if not _is_a_wait(stay, packet):
            continue
        (symptom, least_ns), socket = _QUEUES[stay.stage], packet.verdict.socket
        facts = {
            "waited": Duration(stay.until_ns - stay.since_ns),
            "dev": stay.leg.dev or "its device",
            "qdisc": Qdiscs(qdisc.kinds_in(stay.functions)),
            "reader": socket.process.comm if socket and socket.process else "a process",
        }
        found = Observation(symptom, packet.host, stay.leg.netns, stay.since_ns, stay.until_ns, facts)
        found.examples, found.within = (packet.id,), (packet.within,) if packet.within else ()
        # These run in an interrupt, which pktrace's reader cannot hold up.
        found.least_wait_ns = 0 if symptom in (IN_A_QDISC, FOR_A_NEIGHBOUR) else least_ns
        yield found


def _on_the_same_device(cause: Observation, effect: Observation) -> bool:
    dev = cause.verdict.dev if cause.verdict else None
    return at_the_same_place(cause, effect) and dev == effect.facts["dev"]


_OTHERS_WAITED = "Others waited up to {waited} there."
_ALIKE = all_of(_on_the_same_device, within(5 * SECOND))
verdicts(qdisc.QDISC).explains(IN_A_QDISC, _ALIKE, _OTHERS_WAITED, across_flows=True)
verdicts(neighbour.FAILED, neighbour.QUEUE_FULL).explains(FOR_A_NEIGHBOUR, _ALIKE, _OTHERS_WAITED)
verdicts("nfqueue").explains(FOR_A_VERDICT, all_of(at_the_same_place, within(5 * SECOND)), _OTHERS_WAITED)
verdicts("receive-buffer-full").explains(UNREAD, all_of(at_the_same_place, within(0)), _OTHERS_WAITED)
(IN_A_QDISC | FOR_A_NEIGHBOUR | IN_A_BACKLOG | FOR_A_VERDICT).explains(
    RETRANSMISSIONS | AFTERMATH, until_the_next_retry
)


@harmless(IN_A_QDISC | verdicts(*qdisc.WHEN_FULL), within_ns=3 * SECOND)
def if_the_transfer_runs_at_the_rate(wait: Observation, case: FlowCase) -> Remark | Undecided | None:
    """Drops and a queue are how a shaper tells TCP its rate. netem is set to do harm."""
    sender = wait.sender
    mine, theirs = (sender.tcp, case.peer_of(sender).tcp) if sender else (None, None)
    if not mine or not theirs or not wait.facts["qdisc"] or "netem" in wait.facts["qdisc"]:
        return None
    if mine.bytes < _BULK_BYTES or not mine.turns or not theirs.acknowledged_ns:
        return NOT_YET
    took_ns = theirs.acknowledged_ns - min(turn.first.time_ns for turn in mine.turns.values())
    has_stalled = case.outcome == "stalled" or mine.longest_timeout_ns >= PATIENCE_NS
    if has_stalled or mine.timeouts_ns > _MOST_IN_TIMEOUTS * took_ns or took_ns <= 0:
        return None
    return _SHAPED(rate=Rate(8 * mine.acknowledged_bytes(theirs) * SECOND // took_ns))


@harmless(UNREAD, within_ns=3 * SECOND)
def if_the_client_had_not_asked_for_it(wait: Observation, case: FlowCase) -> Remark | Undecided | None:
    """A client leaves such data, as it does TLS's tickets, until its next request or for good."""
    client, server = case.client.tcp, case.server.tcp
    if not client or not server or wait.sender is not case.server:
        return None
    return _UNASKED() if client.data_ns > wait.facts_ns or server.unread else NOT_YET
