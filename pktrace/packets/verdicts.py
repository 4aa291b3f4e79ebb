"""What became of a packet, from evidence only."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from pktrace import abi
from pktrace.model import Socket, Verdict
from pktrace.packets import drops
from pktrace.packets.logs import END_LOST
from pktrace.packets.tables import Tables
from pktrace.subsystems.core import skb
from pktrace.subsystems.framework.case import Case, Drop, Unproven
from pktrace.subsystems.framework.declarations import CUTS, DROP, READS, ROLES, Diagnosis
from pktrace.subsystems.framework.rules import DESCRIBERS
from pktrace.subsystems.link import neighbour
from pktrace.subsystems.transport import sockets, tcp

# The causes of the verdicts other than drops, by kind. `never-arrived` is the joiner's.
OUTCOMES = {
    "delivered": ("socket", "unread", "packet-socket", "kernel"),
    "sent": ("transmitted", "xdp-transmit", "never-arrived"),
    "split": ("cut", "copied", "raw-socket"),
    "merged": ("gro", "coalesced", "reassembled"),
    "consumed": ("freed", "redirected", "solicited", "upcall"),
    "pending": (
        "awaiting-neighbour",
        "queued",
        "awaiting-fragments",
        "awaiting-verdict",
        "awaiting-handshake",
        "awaiting-switch",
        "in-flight",
    ),
    "unknown": ("end-lost", "not-traced"),
}
_KINDS = {cause: kind for kind, causes in OUTCOMES.items() for cause in causes}
_WAITING = {
    "neighbour": ("awaiting-neighbour", "waiting for the next hop's link address", "ip neigh show dev {dev}"),
    "qdisc": ("queued", "waiting in the qdisc of {dev}", "tc -s qdisc show dev {dev}"),
    "reassembly": ("awaiting-fragments", "waiting for the rest of its datagram", None),
    "nfqueue": ("awaiting-verdict", "waiting for a program behind a netfilter queue", None),
}


class Ending(NamedTuple):
    """What a verdict depends on, beside the case."""

    how: int  # the kernel's ending
    has_payload: bool
    socket: Socket | None
    merge: tuple[int, int] | None


def judge(case: Case, ending: Ending, tables: Tables) -> Verdict:
    # A datagram that was put together, or a list that GRO has made, is cut again into the same buffers.
    is_held = case.stage == "reassembly" or (case.stage == "gro" and ending.merge is not None)
    is_cut_again = ending.how == abi.END_REUSED and ((is_held and case.complete) or _merged_unseen(case))
    is_known = is_cut_again or _was_freed_unseen_at_its_socket(case, ending)
    if ending.how in (END_LOST, abi.END_REUSED) and case.stage and not is_known:
        return _outcome(
            case, "end-lost", explanation="Its end was not seen, because pktrace missed an event."
        )
    is_recovered = not case.drop and _recover_drop(case, tables)
    dropped = case.drop
    if sockets.lay_in_a_receive_queue(case):
        case.stage = "queued"
    if dropped and not case.trail.is_injected and drops.is_excused(case):
        case.drop = None
    diagnosis, doubt = drops.diagnose(case, tables)
    knows_its_drop = is_recovered and not (diagnosis and diagnosis.cause.vague)
    if (case.trail.may_lack_hops or _was_not_followed(case)) and (
        unsure := _for_lack_of_hops(case, diagnosis, tables, knows_its_drop)
    ):
        return unsure
    if diagnosis:
        return drops.verdict_for(case, diagnosis, doubt, ending.socket if _is_at_its_socket(case) else None)
    case.drop = dropped
    verdict = _merged(case, ending) or _by_stage(case, ending)
    for near, describe in DESCRIBERS:
        if not near.any_of(case.tail):
            continue
        case.consulted.clear()
        with contextlib.suppress(Unproven):
            if described := describe(case, verdict):
                return described._replace(evidence=tuple(dict.fromkeys(case.consulted)))
    doubt = doubt._replace(lost_events=not case.complete)
    if verdict.cause == "freed" and any(doubt):
        explanation = f"It was freed, and may have been dropped. {doubt.text()}"
        return _outcome(case, "not-traced", explanation=explanation, untraced=tuple(doubt.untraced))
    return verdict


def _recover_drop(case: Case, tables: Tables) -> bool:
    """Both programs on the tracepoint were skipped, and the hop before it has the reason.

    Only at a socket is that enough: the other rules need what the tracepoint reads of the route.
    """
    if not case.trail.may_lack_its_drop or case.stage not in ("socket", "queued"):
        return False
    seen = case.last(skb.STATED_REASON)
    if seen and (reason := tables.reasons.get(seen.stated_reason)):
        case.drop = Drop(reason, case.functions[case.stage_hop], 0, 0, False, False)
    return bool(case.drop)


def _was_freed_unseen_at_its_socket(case: Case, ending: Ending) -> bool:
    """Every probe on its free was skipped. A drop would have shown in other programs."""
    is_there = ending.how == abi.END_REUSED and case.stage in ("socket", "queued")
    return is_there and not skb.DROPS.any_of(case.tail)


def _was_not_followed(case: Case) -> bool:
    """pktrace had no room for it, and saw only its drop."""
    return case.functions == (DROP,) and not case.complete


def _for_lack_of_hops(
    case: Case, diagnosis: Diagnosis | None, tables: Tables, knows_its_drop: bool
) -> Verdict | None:
    """Where a skipped probe may be all that makes it look dropped, or delivered."""
    if diagnosis and _was_not_followed(case) and case.reason in tcp.MAY_BE_ROUTINE:
        explanation = "TCP discarded it, perhaps as a duplicate. The hops that would tell are missing."
        return _outcome(case, "not-traced", explanation=explanation)
    if diagnosis and (diagnosis.cause.vague or case.reason in (*skb.CLEANUP_REASONS, tcp.RESET)):
        is_near_a_socket = case.latest(sockets.RAW_SOCKETS, case.netns_hop) is not None
        if is_near_a_socket or (_was_not_followed(case) and case.place in tcp.FREES_USED_SEGMENTS):
            explanation = (
                "The kernel freed it as a drop, as it also does some packets that have done their job."
            )
            return _outcome(
                case, "not-traced", explanation=f"{explanation} The hops that would tell are missing."
            )
    elif (
        case.trail.may_lack_its_drop
        and not knows_its_drop
        and (skb.DROPS.any_of(case.tail) or tables.names.isdisjoint(skb.DROPS.exact))
    ):
        return _outcome(
            case, "end-lost", explanation="The kernel may have skipped the probe that reports its drop."
        )
    return None


def _outcome(case: Case, cause: str, **more: Any) -> Verdict:
    function = case.functions[-1] if case.functions else None
    return Verdict(kind=_KINDS[cause], netns=case.netns, function=function, cause=cause, dev=case.dev, **more)


def _is_at_its_socket(case: Case) -> bool:
    """A tunnel's socket is not the packet's own once the packet has gone on."""
    return bool(case.arrival and (case.arrival.hop >= case.stage_hop or case.stage in ("queued", "socket")))


def _by_xdp(case: Case) -> Verdict:
    if case.program and case.program.result == "XDP_TX":
        return _outcome(case, "xdp-transmit", program=case.program)
    explanation = "It goes on as a frame, and is a new packet where it next gets an skb."
    return _outcome(
        case, "redirected", headline="by an XDP redirect", explanation=explanation, program=case.program
    )


def _is_fragment_freed_with_its_datagram(case: Case) -> bool:
    """The last fragment's bytes stay in a clone, which is first seen when the datagram is freed."""
    is_part = case.stage is None and case.place in skb.FREES_OF_PARTS
    return is_part and bool(case.headers and case.headers.is_fragment)


def _merged_unseen(case: Case) -> bool:
    """GRO keeps only what it merges. The rest is dropped, or passes a tracepoint, whose hop is then kept."""
    return case.stage == "gro" and case.trail.may_lack_hops and not case.alive


def _merged(case: Case, ending: Ending) -> Verdict | None:
    merge = ending.merge
    went_on_as_the_whole = case.trail.may_lack_hops and sockets.RAW_SOCKETS.any_of(case.tail)
    # One that cannot be coalesced lives on as a part of its datagram.
    has_left_the_queue = not case.alive or merge is not None or READS.any_of(case.tail)
    was_queued = case.stage == "reassembly" and has_left_the_queue and not went_on_as_the_whole
    if was_queued or _is_fragment_freed_with_its_datagram(case):
        return _outcome(case, "reassembled", inferred=True, headline="into its datagram")
    if _merged_unseen(case):
        return _outcome(case, "gro", inferred=True, headline="by GRO")
    if merge is None:
        return None
    if _role(case.functions[merge[0]]) != "COALESCE":
        return _outcome(case, "gro", inferred=True, headline="by GRO") if merge[0] >= case.stage_hop else None
    if case.functions[-1] == tcp.COALESCED:
        return _outcome(
            case, "coalesced", headline="with the data before it in its socket", socket=ending.socket
        )
    return None


def _role(function: str) -> str | None:
    return ROLES[function].name if function in ROLES else None


def _by_stage(case: Case, ending: Ending) -> Verdict:
    stage, tail = case.stage, case.tail
    if ending.how == abi.END_XDP:
        return _by_xdp(case)
    if stage in ("queued", "socket"):
        may_be_read = case.trail.may_lack_hops and not case.alive
        if stage == "socket" or not ending.has_payload or may_be_read or sockets.was_read(case):
            return _outcome(case, "socket", socket=ending.socket)
        explanation = "" if case.alive else "The socket was closed before it was read."
        return _outcome(case, "unread", socket=ending.socket, unread=True, explanation=explanation)
    if stage == "tap":
        return _outcome(case, "packet-socket", headline="to a packet socket, such as tcpdump's")
    if case.drop and sockets.copied_to_raw_socket(case):
        return _outcome(case, "raw-socket", headline="into a raw socket's copy")
    if stage == "kernel" and not case.alive:
        return _outcome(case, "kernel", headline=f"to the kernel's {tail[0]}")
    if stage == "transmit" and not CUTS.any_of(tail):
        return _outcome(case, "transmitted")  # a driver may keep it long after sending it
    if case.trail.may_lack_hops and not case.alive and sockets.RAW_SOCKETS.any_of(tail):
        # TCP and ICMP report every drop, so one that they freed without a word was taken.
        # A drop that gets here is one of a segment that had done its job.
        if case.flow.proto == "tcp":
            return _outcome(
                case,
                "socket",
                inferred=True,
                socket=ending.socket,
                headline="" if ending.socket else "to TCP",
            )
        if case.flow.proto in ("icmp", "icmpv6") and not case.drop:
            return _outcome(case, "kernel", inferred=True, headline="to the kernel")
    if case.alive:
        cause, headline, check = _WAITING.get(stage or "", ("in-flight", "", None))
        return _outcome(case, cause, headline=case.say(headline), check=check and case.command(check))
    if case.program and case.program.result in ("XDP_TX", "XDP_REDIRECT"):
        return _by_xdp(case)
    has_offspring = any(_role(name) in ("COPY", "FRAGMENT", "SEGMENT") for name in tail)
    # A packet that cannot be cut is freed as a drop.
    if CUTS.any_of(tail) and (has_offspring or (case.trail.may_lack_hops and not case.drop)):
        return _outcome(case, "cut", inferred=not has_offspring, headline="into pieces")
    if has_offspring:
        return _outcome(case, "copied", headline="into its copy")
    if stage is None and neighbour.SOLICITS.any_of(tail):
        return _outcome(case, "solicited", headline="after asking for the next hop's link address")
    return _outcome(case, "freed")
