"""Segments that were lost or overtaken where the trace does not see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pktrace.findings.case import PARTLY_CAPTURED, FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, verdicts
from pktrace.findings.detectors.drops import AFTERMATH, LOSS
from pktrace.findings.detectors.queues import FOR_A_NEIGHBOUR, IN_A_QDISC
from pktrace.findings.detectors.retransmissions import RETRANSMISSIONS
from pktrace.findings.detectors.stalls import ANY_STALL
from pktrace.findings.detectors.transfers import rate_of
from pktrace.findings.evidence import SECOND, until_the_next_retry, within
from pktrace.findings.facts import Count, Duration, Share
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects, harmless
from pktrace.flows.coverage import Coverage
from pktrace.flows.shares import shares_of
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.summary import PacketSummary
from pktrace.flows.transfer import Transfer
from pktrace.model import CAPTURED, Spent

_FREQUENT, _EPISODES = 0.02, 3  # TCP finds a path's rate with less loss, or with a few bursts of it
_COSTLY_NS, _COSTLY_SHARE = 400_000_000, 0.25
_GOODBYE = 64  # bytes: a FIN, or TLS's last alert
_COUNTERS = {"tx": ("tx_dropped", "tx_errors"), "rx": ("rx_dropped", "rx_errors")}


@dataclass(frozen=True)
class Card:
    """A card's counters are compared when the trace ends, which may be after its finding is made."""

    coverage: Coverage = field(compare=False)
    host: str
    netns: str | None
    dev: str | None
    way: str

    def __str__(self) -> str:
        if (rises := self.coverage.device_rises(self.host, self.netns, self.dev)) is None:
            return f"Whether {self.dev} itself lost them shows in its counters."
        if risen := [f"{name} by {rises[name]:,}" for name in _COUNTERS[self.way] if name in rises]:
            return (
                f"The counters of {self.dev} rose meanwhile, {' and '.join(risen)}, so look at the card and "
                "its ring before the network."
            )
        return f"{self.dev} counted no drops or errors of its own."


UNSEEN_LOSS = Symptom("unseen-loss", "", check="ip -s -s link show dev {dev}", severity=Severity.RECOVERED)
_COST = (
    "That was {share}, {lost} of {segments} segments. Recovery took {waited}, and it ran at {rate}. {card}"
)
AFTER_THE_CARD = UNSEEN_LOSS.variant(
    _COST,
    subcause="outbound",
    headline="Data from {netns} to {target} was lost after it had left {dev}",
)
BEFORE_THE_CARD = UNSEEN_LOSS.variant(
    _COST,
    subcause="inbound",
    headline="Data from {source} was lost before it reached {dev} in {netns}",
)
NEEDLESS = UNSEEN_LOSS.variant(
    "They had arrived. They were overtaken or late, or their ACKs were lost.",
    subcause="needless",
    headline="{source} sent segments again that were not lost",
)
REORDERED = UNSEEN_LOSS.variant(
    "They were overtaken on their way, and not lost.",
    subcause="reordering",
    headline="Segments from {source} came out of order",
)
_CAPTURED_COST = _COST.removesuffix(" {card}")
AFTER_THE_CAPTURE = AFTER_THE_CARD.variant(
    _CAPTURED_COST, headline="Data from {source} to {target} was lost after it had passed the capture"
)
BEFORE_THE_CAPTURE = BEFORE_THE_CARD.variant(
    _CAPTURED_COST, headline="Data from {source} to {target} was lost before it reached the capture"
)
_IN_A_CAPTURE = {AFTER_THE_CARD: AFTER_THE_CAPTURE, BEFORE_THE_CARD: BEFORE_THE_CAPTURE}
_NOTES = {
    AFTER_THE_CAPTURE: Sentence("{share} of the data to {target} was lost beyond the capture, at {rate}"),
    BEFORE_THE_CAPTURE: Sentence("{share} of the data from {source} was lost before the capture, at {rate}"),
    AFTER_THE_CARD: Sentence(
        "{share} of the data to {target} was lost beyond {dev}, at {rate}, as on a full path"
    ),
    BEFORE_THE_CARD: Sentence(
        "{share} of the data from {source} was lost before {dev}, at {rate}, as on a full path"
    ),
    NEEDLESS: Sentence("{share} of the data from {source} to {target} was sent again, though it had arrived"),
    REORDERED: Sentence("{share} of the data from {source} came out of order, and was not lost"),
}


@detects(Protocol.TCP)
def in_what_was_sent_again(case: FlowCase) -> Iterator[Observation]:
    first = case.client.first
    may_be_reordered = case.flow.timeline and case.client.packets + case.server.packets > 20
    if not first or not (case.flow.retransmissions or may_be_reordered) or case.coverage.is_partial:
        return
    if case.coverage.has_gap(first.host, first.time_ns, case.flow.last_ns):
        return
    if case.is_partly_captured:
        case.doubts += [PARTLY_CAPTURED] * bool(case.flow.retransmissions)
        return
    for sender, _ in case.directions:
        transfer = case.flow.transfer(sender)
        losses, resent = transfer.losses, transfer.losses.first_resent
        if losses.first_missing:
            yield _observe(case, BEFORE_THE_CARD, sender, transfer, losses.first_missing, losses.missing)
        needless = min(max(losses.needless, losses.acknowledged), losses.resent)
        if resent and resent.verdict.is_on_its_way:
            has_recovered = transfer.recovery_end is None or losses.episodes > 1  # or else it is a stall
            if has_recovered and (lost := losses.resent - needless) > 0:
                yield _observe(case, AFTER_THE_CARD, sender, transfer, resent, lost)
            if needless:
                yield _observe(case, NEEDLESS, sender, transfer, resent, needless)
        if losses.first_late:
            yield _observe(case, REORDERED, sender, transfer, losses.first_late, losses.late)


def _observe(
    case: FlowCase, symptom: Symptom, sender: Direction, transfer: Transfer, example: PacketSummary, size: int
) -> Observation:
    is_outbound = symptom in (AFTER_THE_CARD, NEEDLESS)
    places = sender.path.route.places if sender.path else ()
    netns = example.verdict.netns if is_outbound else example.netns
    dev = example.verdict.dev if is_outbound else next((each.dev for each in places if each.dev), None)
    shares, lost = shares_of(transfer), -(-size // transfer.mss)
    total, waited_ns = max(transfer.segments, 1) + lost, shares[Spent.LOSS_RECOVERY]
    is_frequent = lost >= _FREQUENT * total and transfer.losses.episodes >= _EPISODES
    is_costly = waited_ns >= max(
        _COSTLY_NS, _COSTLY_SHARE * (sum(shares.values()) - shares[Spent.NOT_SENDING])
    )
    is_a_burst = transfer.losses.episodes < _EPISODES and lost >= _EPISODES * transfer.losses.episodes
    receiver = case.peer_of(sender).tcp
    is_a_goodbye = size < _GOODBYE and bool(receiver and receiver.closed_ns < example.time_ns)
    found = case.observe(
        _IN_A_CAPTURE.get(symptom, symptom) if example.verdict.kind == CAPTURED else symptom,
        example,
        netns,
        transfer.losses.last_ns,
        source=case.address_of(sender),
        target=case.address_of(case.peer_of(sender)),
        dev=dev or "its device",
        card=Card(
            case.coverage,
            example.end_host if is_outbound else example.host,
            netns,
            dev,
            "tx" if is_outbound else "rx",
        ),
        share=Share(lost / total),
        lost=Count(lost),
        segments=Count(total),
        rate=rate_of(transfer, shares),
        waited=Duration(waited_ns),
        did_harm=is_frequent or (is_costly and not is_a_burst and not is_a_goodbye),
    )
    found.sender, found.packets, found.is_over = sender, lost, True
    return found


@harmless(UNSEEN_LOSS)
def if_it_cost_little(loss: Observation, _case: FlowCase) -> Remark | None:
    symptom = loss.kind.symptom
    return None if loss.facts["did_harm"] and symptom not in (NEEDLESS, REORDERED) else _NOTES[symptom]()


# What the trace has seen comes first: a drop, an ICMP error, a stall, a wait that outlasts a time-out.
_SEEN = LOSS | verdicts("icmp-error") | ANY_STALL | IN_A_QDISC | FOR_A_NEIGHBOUR
_SEEN.explains(UNSEEN_LOSS, within(3 * SECOND))
UNSEEN_LOSS.explains(RETRANSMISSIONS | AFTERMATH, until_the_next_retry)
