"""`report --with`: a capture from the far end says which of a recording's packets arrived.

The two clocks are compared through the packets that both have. A packet is said to be lost only where the
other side was seen to take such packets, and was watching at that time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from statistics import median_low

from pktrace import typed
from pktrace.errors import UsageError
from pktrace.filter.interpret.matcher import matcher
from pktrace.filter.tree import Tree
from pktrace.model import (
    ARRIVED,
    CAPTURED,
    Event,
    Family,
    Flow,
    Header,
    Headers,
    Leg,
    Packet,
    Summary,
    Tick,
    Verdict,
    reply_to,
)
from pktrace.packets.fingerprint import Fingerprint, fingerprint
from pktrace.packets.headers import ahead
from pktrace.packets.join import IN_FLIGHT_NS
from pktrace.packets.totals import doubt_in
from pktrace.subsystems.ip.groups import may_reach_many
from pktrace.subsystems.link.neighbour import subject_of
from pktrace.words import counted, span

_MAX_CANDIDATES = 256
_ON_THE_WAY = "Look at the routers and firewalls between the two."
_NEVER_CAME = Verdict(
    CAPTURED,
    cause="never-arrived",
    subcause="inbound",
    inferred=True,
    headline="at the far end, and NEVER ARRIVED here",
    explanation=f"The far end's capture has it, and the recording does not. {_ON_THE_WAY}",
)


@lru_cache(maxsize=256)  # outputs know a repeated verdict by its identity
def _with_its_fate(verdict: Verdict, has_arrived: bool) -> Verdict:
    how = verdict.headline or f"through {verdict.dev}"
    if has_arrived:
        return verdict._replace(subcause=ARRIVED, headline=f"{how}, and arrived at the far end")
    return verdict._replace(
        cause="never-arrived",
        subcause="outbound",
        inferred=True,
        headline=f"{how}, and NEVER ARRIVED at the far end",
        explanation=f"The far end's capture has others like it, and not this one. {_ON_THE_WAY}",
    )


@dataclass(eq=False)
class _Sighting:
    packet: Packet
    headers: Headers
    print: Fingerprint
    covered: int = 0  # how much of it the other side has too


def _sighting(packet: Packet, headers: Headers | None) -> Iterator[_Sighting]:
    """None of what stays on its link."""
    if (
        headers
        and headers.ttl is not None
        and not may_reach_many(headers.flow.dst)
        and not subject_of(headers)
    ):
        yield _Sighting(packet, headers, fingerprint(headers))


def _service(flow: Flow) -> object:
    """What a capture's filter is likely to pick by. A server's port is nearly always the lower one."""
    return flow.proto, flow.src, flow.dst, min(flow.sport or 0, flow.dport or 0)


def _pair_up(near: list[_Sighting], far: list[_Sighting]) -> tuple[list[int], set[object]]:
    """The differences of the clocks, and the services of the recording that both have."""
    index: dict[object, dict[_Sighting, None]] = defaultdict(dict)
    for each in far:
        for key in each.print.keys:
            index[key][each] = None
    skews, services = [], set()
    for mine in near:
        for key in mine.print.keys:
            for theirs in list(islice(index.get(key, ()), _MAX_CANDIDATES)):
                if mine.covered < mine.print.size and (overlap := mine.print.overlap(theirs.print)):
                    mine.covered, theirs.covered = mine.covered + overlap, theirs.covered + overlap
                    skews.append(theirs.packet.time_ns - mine.packet.time_ns)
                    services.add(_service(mine.print.flow))
                    for its_key in theirs.print.keys if theirs.covered >= theirs.print.size else ():
                        index[its_key].pop(theirs, None)
    return skews, services


def _only_uncaptured(sent: list[_Sighting], received: list[_Sighting]) -> set[_Sighting]:
    """Data that was acknowledged, and never sent again, has arrived. tcpdump was too slow for it."""
    acknowledged = {
        reply_to(each.print.flow): each.headers.tcp_ack for each in received if each.headers.tcp_ack
    }
    lowest: dict[Flow, int] = {}  # going back in time: the lowest sequence number that was sent later
    found = set()
    for each in reversed(sent):
        flow, start = each.print.flow, each.print.start
        if each.headers.tcp_seq is None or not each.headers.payload_length:
            continue
        end, later, ack = start + each.print.size, lowest.get(flow), acknowledged.get(flow)
        if ack and ahead(ack, end) >= 0 and (later is None or ahead(later, end) >= 0):
            found.add(each)
        lowest[flow] = start if later is None or ahead(start, later) < 0 else later
    return found


def _would_show(header: Header, packet: Packet, request: Verdict) -> bool:
    """Had it come in where its request left."""
    packet = replace(packet, legs=(Leg(request.netns, request.dev, 0, ()),))
    try:
        if header.filter_tree is None:
            return not header.filter
        return matcher(typed.load(Tree, header.filter_tree))(packet)
    except (UsageError, typed.Malformed):
        return False


def beside(recorded: Iterable[Event], captured: Iterable[Event]) -> Iterator[Event]:
    """The recording's events, with what the capture adds. Both are held in memory."""
    *events, summary = recorded
    assert isinstance(summary, Summary)
    headers = [each for each in events if isinstance(each, Header)]
    if len(headers) != 1 or headers[0].is_capture or headers[0].drops_only:
        raise UsageError(
            "--with needs a recording of one host, made without --drops. Give that first, and the far end's "
            "capture after --with."
        )
    far: list[_Sighting] = []
    far_times = []
    for event in captured:
        if isinstance(event, Family):
            far += _sighting(event.packets[0], event.packets[0].headers)
            far_times.append(event.packets[0].time_ns)
        elif isinstance(event, Summary):
            summary.remarks = [*summary.remarks, *(f"--with: {each}" for each in event.remarks)]
    packets = [p for each in events if isinstance(each, Family) and not each.waiting for p in each.packets]
    packets.sort(key=lambda each: each.time_ns)
    sent = [s for p in packets if p.verdict.kind == "sent" for s in _sighting(p, p.last_headers or p.headers)]
    others = [s for p in packets if p.verdict.kind != "sent" or not p.sender for s in _sighting(p, p.headers)]
    skews, services = _pair_up(sent, far)
    skews_back, _ = _pair_up(others, [each for each in far if not each.covered])
    if not (skews or skews_back):
        remark = (
            "The far end's capture has no packet of the recording. Either none arrived, or it is of another "
            "time, place or filter. Send something that gets through, such as a ping, while both run."
        )
        yield from (*events, replace(summary, remarks=[*summary.remarks, remark]))
        return
    skew_ns = median_low(skews or skews_back)
    fates = _judge_sent(sent, others, services, min(far_times) - skew_ns, max(far_times) - skew_ns)
    missing = []
    if not doubt_in(summary) and not any(each.run for each in packets):
        end_ns = max((each.time_ns for each in events if isinstance(each, Tick)), default=0)
        missing = _never_came(far, sent, headers[0], skew_ns, end_ns, max(each.id for each in packets))
    for event in events:
        while missing and isinstance(event, Tick) and missing[-1].time_ns <= event.time_ns:
            yield Family([missing.pop()])
            fates["back"] += 1
        yield event
    if fates["back"]:
        summary.packets += fates["back"]
        summary.verdicts = {**summary.verdicts, CAPTURED: fates["back"]}
    yield replace(summary, remarks=[*summary.remarks, *_remarks(fates, skew_ns)])


def _judge_sent(
    sent: list[_Sighting], received: list[_Sighting], services: set[object], since_ns: int, until_ns: int
) -> Counter[str]:
    fates: Counter[str] = Counter()
    acknowledged = _only_uncaptured(sent, received)
    for each in sent:
        packet = each.packet
        if each.covered or each in acknowledged:
            fate = "arrived" if each.covered >= each.print.size or each in acknowledged else "partly"
        elif _service(each.print.flow) not in services:
            fate = "unlike"
        else:
            fate = "lost" if since_ns < packet.time_ns < until_ns - IN_FLIGHT_NS else "unwatched"
        fates[fate] += 1
        if fate in ("arrived", "lost"):
            packet.verdict = _with_its_fate(packet.verdict, fate == "arrived")
    return fates


def _never_came(
    far: list[_Sighting], sent: list[_Sighting], header: Header, skew_ns: int, end_ns: int, last_id: int
) -> list[Packet]:
    """Replies to what the recording has sent, on the recording's clock. The latest comes first."""
    replies = {reply_to(each.print.flow): each.packet.verdict for each in sent if each.covered}
    found: list[Packet] = []
    for each in far:
        time_ns = each.packet.time_ns - skew_ns
        is_awaited = each.print.flow in replies and header.time_ns < time_ns < end_ns - IN_FLIGHT_NS
        if not each.covered and is_awaited and _would_show(header, each.packet, replies[each.print.flow]):
            number = last_id + len(found) + 1
            found.append(
                replace(each.packet, id=number, host=header.host, time_ns=time_ns, verdict=_NEVER_CAME)
            )
    return found[::-1]


def _remarks(fates: Counter[str], skew_ns: int) -> Iterator[str]:
    way = "later" if skew_ns > 0 else "earlier"
    partly = f", {fates['partly']:,} only in part," if fates["partly"] else ","
    yield (
        f"By the far end's capture, {counted(fates['arrived'], 'packet')} arrived{partly} and "
        f"{fates['lost']:,} did not. Its times are {span(abs(skew_ns))} {way}."
    )
    if fates["back"]:
        yield f"{counted(fates['back'], 'packet')} from there never came."
    if fates["unlike"]:
        yield (
            f"It has nothing of the addresses and ports of {counted(fates['unlike'], 'other packet')}. "
            "Either none of those arrived, or its filter or its place left them out."
        )
    if fates["unwatched"]:
        yield (
            f"{counted(fates['unwatched'], 'other packet')} left before its first packet or after its last, "
            "when it may not have been running."
        )
