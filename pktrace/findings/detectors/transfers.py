"""What held a transfer below the rate of its path: a buffer, a window or an option of a socket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pktrace.abi import TcpDetail
from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence, Severity, Symptom, verdicts
from pktrace.findings.detectors.queues import IN_A_QDISC
from pktrace.findings.evidence import SECOND, within
from pktrace.findings.facts import Count, Duration, Qdiscs, Queue, Rate
from pktrace.findings.observation import Observation
from pktrace.findings.rules import detects, harmless
from pktrace.flows.shares import shares_of
from pktrace.flows.state import Direction, Protocol
from pktrace.flows.transfer import Transfer
from pktrace.model import Spent
from pktrace.subsystems.link import qdisc

_SHORTEST_NS = SECOND  # of a limit that is worth a word
_BULK_BYTES = 1 << 15
_NEAREST_NS = 5_000_000  # on a shorter round trip, the CPUs set the pace
_STEADY_ROUNDS = 8  # a window that has not grown for so many round trips is not about to
_HELD_TURNS, _HELD_SHARE, _HELD_NS = 3, 0.2, 20_000_000
_SEND_BUFFER_IS_SET, _RECEIVE_BUFFER_IS_SET = 1, 2  # in a socket's `locks`
_UNSCALED_WINDOW = 0xFFFF

SLOW_TRANSFER = Symptom("slow-transfer", "", severity=Severity.DELAY)
_RAN = "It ran at {rate} over a round trip of {rtt}, and the network was not what held it. "


def _limit(subcause: str, by: str, why: str, check: str, root_cause: str | None = None) -> Symptom:
    return SLOW_TRANSFER.variant(
        _RAN + why,
        subcause=subcause,
        headline=f"The transfer{{s}} with {{subjects}} {{was}} limited for {{waited}} by {by}",
        check=check,
        root_cause=root_cause,
    )


def _send_buffer(why: str, check: str, root_cause: str) -> Symptom:
    return _limit("send-buffer", "the send buffer of {sender}", why, check, root_cause)


def _window(why: str, check: str = "ss -tinm", root_cause: str | None = None) -> Symptom:
    by = "the receive window of {receiver}"
    return _limit("receive-window", by, "The window was {window} bytes at most. " + why, check, root_cause)


SO_SNDBUF = _send_buffer(
    "The program has set SO_SNDBUF to {value}, which turns off the kernel's tuning. Leave it unset.",
    "ss -tinm; sysctl net.core.wmem_max",
    "socket-option",
)
TCP_WMEM = _send_buffer(
    "net.ipv4.tcp_wmem lets the buffer grow only to {value} bytes. Raise its last number.",
    "sysctl net.ipv4.tcp_wmem",
    "sysctl",
)
SO_RCVBUF = _window(
    "The program has set SO_RCVBUF to {value}, which turns off the kernel's tuning. Leave it unset.",
    "ss -tinm; sysctl net.core.rmem_max",
    "socket-option",
)
TCP_RMEM = _window(
    "net.ipv4.tcp_rmem lets the buffer grow only to {value} bytes. Raise its last number.",
    "sysctl net.ipv4.tcp_rmem",
    "sysctl",
)
NOT_TUNED = _window(
    "net.ipv4.tcp_moderate_rcvbuf is 0, so the buffer does not grow. Set it to 1.",
    "sysctl net.ipv4.tcp_moderate_rcvbuf",
    "sysctl",
)
SCALING_OFF = _window(
    "net.ipv4.tcp_window_scaling is 0 in {netns}, so no window is larger. Set it to 1.",
    "sysctl net.ipv4.tcp_window_scaling",
    "sysctl",
)
NOT_SCALED = _window(
    "The handshake did not agree on window scaling, so no window is larger. Look at "
    "net.ipv4.tcp_window_scaling of {address}, and for a firewall that strips the option."
)
ROUTE_WINDOW = _window(
    "Its route to the sender has 'window {value}'. Take that off.",
    "ip route get {address}",
    "route-option",
)
CLAMPED = _window("Its buffer has room for more, so look for TCP_WINDOW_CLAMP in that program.")
SMALL_WINDOW = _window("Raise the receive buffer there: look at SO_RCVBUF in the program, and at tcp_rmem.")
PACED = _limit(
    "pacing",
    "the pacing of {sender}",
    "The program has set SO_MAX_PACING_RATE to {value} bytes a second.",
    "ss -tin",
    "socket-option",
)
CONGESTION_CLAMP = _limit(
    "congestion-window",
    "the congestion window of {sender}",
    "That may grow only to {value} segments. Look for 'cwnd lock' on its route.",
    "ip route get {address}",
    "route-option",
)
NAGLE = SLOW_TRANSFER.variant(
    "It wrote them in pieces, and Nagle's algorithm held a later piece until an earlier one was "
    "acknowledged: {held} of {turns} times, for {each} each. Set TCP_NODELAY there, or write each at once.",
    subcause="nagle",
    headline="{what} {subjects} waited {waited} in all in {sender}, for a delayed ACK",
    root_cause="socket-option",
)
_AS_FAST_AS = {
    Spent.CONGESTION_WINDOW: "The path held the transfer with {subjects} to {rate}",
    Spent.SENDER_OR_PATH: "The path or the sender held the transfer with {subjects} to {rate}",
    Spent.QUEUE: "{queue} held the transfer with {subjects} to {rate}",
    Spent.NOT_READING: "{receiver} held the transfer with {subjects} to {rate}, by reading no faster",
}
_FULL = {
    kind: SLOW_TRANSFER.variant(
        "", subcause=kind.value.replace("congestion-window", "path"), headline="{traffic} ran at its limit"
    )
    for kind in _AS_FAST_AS
}
_NOTES = {_FULL[kind]: Sentence(text) for kind, text in _AS_FAST_AS.items()}


@detects(Protocol.TCP)
def in_each_direction(case: FlowCase) -> Iterator[Observation]:
    first = case.client.first
    if not first or case.flow.last_ns - first.time_ns < _HELD_TURNS * _HELD_NS or case.coverage.is_partial:
        return
    if case.is_partly_captured:
        return
    for sender, receiver in case.directions:
        transfer = case.flow.transfer(sender)
        if found := _held_by_nagle(case, sender, transfer) or _limited(case, sender, receiver, transfer):
            found.sender = sender
            yield found


def _held_by_nagle(case: FlowCase, sender: Direction, transfer: Transfer) -> Observation | None:
    """It is a fault only where somebody waits: the peer answered those turns."""
    held, waited_ns, example = transfer.held_turns, transfer.spent.get(Spent.NAGLE, 0), transfer.first_held
    if not example or held < max(_HELD_TURNS, _HELD_SHARE * transfer.turns) or waited_ns < held * _HELD_NS:
        return None
    found = case.observe(
        NAGLE,
        example,
        example.netns if example.is_local else None,
        case.flow.last_ns,
        what="Requests to" if sender is case.client else "Replies from",
        sender=case.party(sender),
        waited=Duration(waited_ns),
        held=Count(held),
        turns=Count(transfer.turns),
        each=Duration(waited_ns // (held + transfer.is_held)),
    )
    found.packets = held
    return found


def rate_of(transfer: Transfer, shares: Counter[Spent]) -> Rate:
    """While it had something to send."""
    return Rate(8 * transfer.bytes * SECOND // max(sum(shares.values()) - shares[Spent.NOT_SENDING], 1))


def _limited(
    case: FlowCase, sender: Direction, receiver: Direction, transfer: Transfer
) -> Observation | None:
    first, last, round_trip_ns = transfer.first, transfer.last, case.flow.account().round_trip_ns or 0
    if transfer.bytes < _BULK_BYTES or not first or not last:
        return None
    shares = shares_of(transfer)
    sending_ns = sum(shares.values()) - shares.pop(Spent.NOT_SENDING, 0)
    if sending_ns < _SHORTEST_NS:
        return None
    (kind, waited_ns), rate = shares.most_common(1)[0], rate_of(transfer, shares)
    socket, peer = transfer.socket, case.flow.transfer(receiver)
    if socket and 8 * socket.max_pacing_rate <= 1.5 * rate:
        symptom, place, facts, waited_ns = PACED, sender, {"value": Count(socket.max_pacing_rate)}, sending_ns
    elif 2 * waited_ns < sending_ns or waited_ns < _SHORTEST_NS:
        return None
    elif named := round_trip_ns >= _NEAREST_NS and _setting(kind, transfer, peer, round_trip_ns):
        symptom, is_the_senders, facts = named
        place = sender if is_the_senders else receiver
    elif kind in _FULL:
        symptom, place, facts = _FULL[kind], receiver if kind is Spent.NOT_READING else sender, {}
    else:
        return None
    found = case.observe(
        symptom,
        first,
        place.netns(case.peer_of(place)),
        last.time_ns,
        **facts,
        sender=case.party(sender),
        receiver=case.party(receiver),
        address=case.address_of(case.peer_of(place) if symptom is not NOT_SCALED else place).address,
        queue=_queue_of(sender),
        waited=Duration(waited_ns),
        rate=rate,
        rtt=Duration(round_trip_ns),
        window=Count(transfer.largest_window),
    )
    found.packets = transfer.segments
    return found


def _queue_of(sender: Direction) -> Queue:
    """The only qdisc on its way that can have a rate. TCP may keep its queue there short."""
    legs = (leg for part in (sender.path.parts if sender.path else ()) for leg in part.legs)
    found = [Queue(Qdiscs(qdisc.kinds_in(leg.functions)), leg.dev, leg.netns) for leg in legs]
    shapers = [each for each in found if set(each.qdiscs) - {"netem"}]
    return shapers[0] if len(shapers) == 1 else Queue(Qdiscs(), None, None)


def _setting(
    kind: Spent, transfer: Transfer, peer: Transfer, round_trip_ns: int
) -> tuple[Symptom, bool, dict[str, Any]] | None:
    """The symptom, whether it is the sender's, and its facts."""
    socket = transfer.socket
    if socket and 1000 * socket.rtt_us > 2 * round_trip_ns:  # a queue has built up, so the path is full
        return None
    if kind is Spent.RECEIVE_WINDOW and transfer.last:
        if transfer.last.time_ns - transfer.window_grew_ns < max(
            _STEADY_ROUNDS * round_trip_ns, _SHORTEST_NS
        ):
            return None
        return _why_the_window_is_small(transfer, peer)
    if socket and kind is Spent.SEND_BUFFER:
        if socket.locks & _SEND_BUFFER_IS_SET:
            return SO_SNDBUF, True, {"value": Count(socket.send_buffer // 2)}  # the kernel doubles it
        if socket.send_buffer >= socket.most_send_buffer:
            return TCP_WMEM, True, {"value": Count(socket.most_send_buffer)}
    elif socket and socket.congestion_window >= socket.congestion_clamp:
        return CONGESTION_CLAMP, True, {"value": Count(socket.congestion_clamp)}
    return None


def _why_the_window_is_small(transfer: Transfer, peer: Transfer) -> tuple[Symptom, bool, dict[str, Any]]:
    socket: TcpDetail | None = peer.socket
    if transfer.scale == 0 and transfer.largest_window > 0.9 * _UNSCALED_WINDOW:
        for each, is_the_senders in ((transfer, True), (peer, False)):
            if each.socket and not each.socket.may_scale:
                return SCALING_OFF, is_the_senders, {}
        if peer.has_syn and transfer.has_syn and None in (peer.offered_scale, transfer.offered_scale):
            is_the_senders = peer.offered_scale is not None or (peer.is_local and not transfer.is_local)
            return NOT_SCALED, is_the_senders, {}
    if not socket:
        return SMALL_WINDOW, False, {}
    if socket.route_window and socket.route_window <= 2 * transfer.largest_window:
        return ROUTE_WINDOW, False, {"value": socket.route_window}
    # A clamp at the handshake fixes the window's scale, and the kernel's tuning then overwrites the clamp.
    if 4 * min(socket.window_clamp, _UNSCALED_WINDOW << socket.receive_scale) < socket.receive_buffer:
        return CLAMPED, False, {}
    if socket.locks & _RECEIVE_BUFFER_IS_SET:
        return SO_RCVBUF, False, {"value": Count(socket.receive_buffer // 2)}
    if socket.receive_buffer >= socket.most_receive_buffer:
        return TCP_RMEM, False, {"value": Count(socket.most_receive_buffer)}
    return SMALL_WINDOW if socket.tunes_receive_buffer else NOT_TUNED, False, {}


(IN_A_QDISC | verdicts(qdisc.QDISC)).explains(_FULL[Spent.QUEUE], within(0))


@harmless(SLOW_TRANSFER)
def if_no_setting_held_it(found: Observation, _case: FlowCase) -> Remark | None:
    note = _NOTES.get(found.kind.symptom)
    return note() if note else None
