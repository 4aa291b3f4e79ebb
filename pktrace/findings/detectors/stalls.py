"""A TCP connection that stands still: its window is closed, or what it sends is never acknowledged."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.findings.case import PATIENCE_NS, FlowCase
from pktrace.findings.declarations import Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH, LOSS
from pktrace.findings.detectors.queues import UNREAD
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.silence import last_seen
from pktrace.findings.evidence import (
    SECOND,
    all_of,
    at_the_same_place,
    until_the_next_retry,
    while_it_lasted,
    within,
)
from pktrace.findings.facts import Count, Duration
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.tcp import FULL_SIZE, NEVER, TcpDirection
from pktrace.model import CAPTURED
from pktrace.packets.headers import ahead
from pktrace.wire import SYN

ZERO_WINDOW = Symptom(
    "zero-window",
    "The connection{s} to {subjects} stalled for {waited}: the window of {reader} was 0",
    "No unread data was seen, so either it did not read, or its host was short of memory for TCP.",
    "ss -tnpm; cat /proc/net/sockstat",
    outcome="stalled",
)
CAPTURED_ZERO_WINDOW = ZERO_WINDOW.variant(
    "Either it did not read, or its host was short of memory for TCP. The network is not at fault."
)
NOT_READ = ZERO_WINDOW.variant(
    "Its receive buffer was full. The network is not at fault: find out what that process does instead of "
    "reading.",
    headline="The connection{s} to {subjects} stalled for {waited}: the receiver's window was 0, because "
    "{reader} did not read",
    check="ss -tnpm",
)
_CHECK = "ss -tin; ip route get {target_address}"
_MTU = (
    "The usual reason is a smaller MTU on the path, whose ICMP errors are lost. If so, a lower MTU or a "
    "clamped MSS helps."
)
FULL_SIZE_STALL = Symptom(
    "full-size-stall",
    "The connection{s} to {subjects} stalled at the first full-size segment",
    "Smaller packets got through, but segments of {size} bytes from {source} were never acknowledged. "
    + _MTU,
    _CHECK,
    outcome="stalled",
)
FULL_SIZE_MISSING = FULL_SIZE_STALL.variant(
    "Smaller packets got through, but segments from {source} never came. " + _MTU
)
STALLED = Symptom(
    "stalled",
    "The connection{s} to {subjects} stalled",
    "{source} sent data again and again, and {target} never acknowledged it. {last_seen}",
    _CHECK,
    outcome="stalled",
)
MISSING = STALLED.variant("{size} bytes from {source} never came, though later ones did.")
KEEPALIVES_UNANSWERED = STALLED.variant("{target} did not answer the keepalives of {source}. {last_seen}")


@detects(Protocol.TCP)
def for_a_closed_window(case: FlowCase) -> Iterator[Observation]:
    for reader, writer in case.directions:
        if not reader.tcp or not writer.tcp or not (reader.tcp.closed_since or reader.tcp.longest_closed):
            continue
        for since, until_ns in _closed_spans(case, reader.tcp, writer):
            if case.own_time(since, until_ns) < PATIENCE_NS:
                continue
            symptom = NOT_READ if _lay_unread(writer, since.time_ns, until_ns) else ZERO_WINDOW
            symptom = CAPTURED_ZERO_WINDOW if since.fate == CAPTURED else symptom
            facts = {"reader": case.party(reader), "waited": Duration(until_ns - since.time_ns)}
            found = case.observe(symptom, since, reader.netns(writer), until_ns, **facts)
            found.is_over = since is not reader.tcp.closed_since
            yield found
            break


def _closed_spans(
    case: FlowCase, reader: TcpDirection, writer: Direction
) -> Iterator[tuple[PacketSummary, int]]:
    """Without every ACK, the window may have opened in between."""
    if since := reader.closed_since:
        resets = [each.tcp.reset.time_ns for each in case.flow.directions if each.tcp and each.tcp.reset]
        is_seen = case.is_overdue(writer, since)
        yield since, min(resets, default=case.now_ns(since)) if is_seen else reader.closed_until
    past = reader.longest_closed
    if past and past[1] - past[0].time_ns >= PATIENCE_NS and case.would_show_replies(writer, past[0]):
        yield past


def _lay_unread(writer: Direction, since_ns: int, until_ns: int) -> bool:
    """A window is also 0 while its host is short of memory."""
    alive = (packet for family in writer.alive.values() for packet in family if packet.verdict.unread)
    spans = [(packet.time_ns, NEVER) for packet in alive] + (
        [writer.tcp.longest_unread] if writer.tcp else []
    )
    return any(min(end, until_ns) - max(start, since_ns) >= PATIENCE_NS // 2 for start, end in spans)


@detects(Protocol.TCP)
def for_lack_of_an_acknowledgement(case: FlowCase) -> Iterator[Observation]:
    for sender, receiver in case.directions:
        mine, theirs = sender.tcp, receiver.tcp
        if not mine or not theirs or theirs.closed_since or not mine.sequence:
            continue
        # A hole comes first: nothing behind it can be acknowledged, however often it is sent.
        hole = mine.sequence.holes.get(theirs.acknowledged or 0) if mine.sequence.holes else None
        if (
            hole
            and not sender.alive
            and case.is_overdue(receiver, hole[1])
            and case.is_overdue(sender, hole[1])
        ):
            size = ahead(hole.end, theirs.acknowledged or 0)
            yield _stall(case, sender, hole.successor, size, MISSING, FULL_SIZE_MISSING)
            return
        if mine.resent and (stuck := _never_acknowledged(case, sender, mine, theirs)):
            yield _stall(case, sender, stuck, stuck.headers.payload_length, STALLED, FULL_SIZE_STALL)
            return
        unanswered = [each for each in mine.keepalives if each.time_ns > receiver.passed_ns]
        if len(unanswered) > 1 and not mine.reset and _is_in_vain(case, sender, unanswered[0]):
            yield _stall(case, sender, unanswered[0], 0, KEEPALIVES_UNANSWERED, KEEPALIVES_UNANSWERED)
            return


@detects(Protocol.TCP)
def after_a_wait_for_what_never_came(case: FlowCase) -> Iterator[Observation]:
    """Its process exits then, and so does its trace, before the hole is old enough to count as a stall."""
    for sender, receiver in case.directions:
        mine, theirs = sender.tcp, receiver.tcp
        if not mine or not theirs or not mine.sequence or not theirs.fin or theirs.acknowledged is None:
            continue
        hole, fin = mine.sequence.holes.get(theirs.acknowledged), theirs.fin
        if not hole or sender.alive or hole.successor.is_local or not (fin.is_local or fin.fate == CAPTURED):
            continue
        sign = hole.successor
        is_young = case.now_ns(sign) - sign.time_ns < PATIENCE_NS
        since_ns = max(theirs.acknowledged_ns, theirs.data_ns)
        has_waited = sign.time_ns > fin.time_ns and case.own_time(fin, fin.time_ns, since_ns) >= PATIENCE_NS
        if not is_young or not has_waited or case.coverage.has_gap(fin.host, since_ns, sign.time_ns):
            continue
        if case.would_show_replies(receiver, fin):
            size = ahead(hole.end, theirs.acknowledged)
            yield case.observe(
                FULL_SIZE_MISSING if size >= FULL_SIZE and mine.first_full is None else MISSING,
                sign,
                sign.verdict.netns,
                source=case.address_of(sender),
                target_address=case.address_of(sender).address,
                size=Count(size),
            )


def _is_in_vain(case: FlowCase, sender: Direction, attempt: PacketSummary) -> bool:
    """If it and all since were seen to be lost, that holds under any filter."""
    if case.own_time(attempt, case.now_ns(attempt)) < PATIENCE_NS // 2:
        return False
    is_lost = attempt.is_lost and sender.passed_ns < attempt.time_ns and not case.coverage.is_partial
    return is_lost or case.would_show_replies(sender, attempt)


def _never_acknowledged(
    case: FlowCase, sender: Direction, mine: TcpDirection, theirs: TcpDirection
) -> PacketSummary | None:
    """The first retransmission that was in vain."""
    if case.peer_of(sender).alive:  # their data, which has not been read yet, may acknowledge it
        return None
    for seq, again in sorted(mine.resent.items(), key=lambda each: each[1].time_ns):
        if (
            again.headers.tcp_flags & SYN
            or theirs.has_acknowledged(seq + 1)
            or again.time_ns > theirs.reset_ns
        ):
            continue
        if theirs.fin and not again.headers.payload_length:
            continue  # a FIN for an end that has closed and gone
        is_at_an_end = again.is_local or again.verdict.socket or again.is_lost
        is_backing_off = (
            again.fate == CAPTURED and sum(each.first.headers.tcp_seq == seq for each in mine.bursts) > 2
        )
        if theirs.acknowledged is None and not (is_at_an_end or is_backing_off):
            continue  # the ACKs may take another way
        has_waited = min(mine.reset_ns, theirs.reset_ns) - again.time_ns >= PATIENCE_NS // 2
        if has_waited and (is_backing_off or _is_in_vain(case, sender, again)):
            return again
    return None


def _stall(
    case: FlowCase,
    sender: Direction,
    segment: PacketSummary,
    size: int,
    plain: Symptom,
    at_full_size: Symptom,
) -> Observation:
    receiver = case.peer_of(sender)
    assert sender.tcp and receiver.tcp
    full, theirs, target = sender.tcp.first_full, receiver.tcp, case.address_of(receiver)
    none_got_through = theirs.acknowledged is not None and (
        full is None or not theirs.has_acknowledged(full + 1)
    )
    return case.observe(
        at_full_size if size >= FULL_SIZE and none_got_through else plain,
        segment,
        segment.verdict.netns,
        case.flow.last_ns,
        source=case.address_of(sender),
        target=target,
        target_address=target.address,
        size=Count(size),
        last_seen=last_seen(segment),
    )


ANY_STALL = ZERO_WINDOW | FULL_SIZE_STALL | STALLED
ZERO_WINDOW.explains(verdicts("receive-buffer-full") | UNREAD, all_of(at_the_same_place, within(2 * SECOND)))
LOSS.explains(
    FULL_SIZE_STALL, while_it_lasted, "Smaller packets got through, and full-size segments did not."
)
LOSS.explains(STALLED, while_it_lasted)
ANY_STALL.explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)
