"""What became of a packet, from evidence only."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.analysis import drops, stages
from pktrace.analysis.story import Story
from pktrace.model import Flow, Rule, Socket, Verdict
from pktrace.stream import layout

END_LOST = -1  # beside the kernel's endings: the record of the end was lost

_CUTS = frozenset(("skb_segment", "skb_segment_list", "ip_do_fragment", "ip6_fragment"))
_BIRTHS = frozenset(("__copy_skb_header", "ip_copy_metadata", "ip6_copy_metadata", "skb_split"))
_ICMP_RECEIVERS = ("ping_rcv", "icmp_rcv", "icmpv6_rcv")
_ICMPV6_HANDLERS = frozenset(("icmpv6_echo_reply", "icmpv6_notify", "ndisc_rcv"))
_RAW_SOCKETS = frozenset(("raw_local_deliver", "raw6_local_deliver"))
# In the names of what empties a socket.
_CLOSING = ("purge", "destruct", "release", "kill_queues", "disconnect")
_WAITING = {
    "neighbour": ("awaiting-neighbour", "waiting for the next hop's link address", "ip neigh show dev {dev}"),
    "qdisc": ("queued", "waiting in the qdisc of {dev}", "tc -s qdisc show dev {dev}"),
    "reassembly": ("awaiting-fragments", "waiting for the rest of its datagram", None),
    "nfqueue": ("awaiting-verdict", "waiting for a program behind a netfilter queue", None),
}


class Circumstances(NamedTuple):
    """All that a verdict depends on, beside the story."""

    ending: int
    flow: Flow | None  # as last seen; left out unless the packet was dropped, so that verdicts are shared
    has_payload: bool
    socket: Socket | None
    rule: Rule | None
    born_in_tap: bool


def judge(story: Story, facts: Circumstances) -> Verdict:
    stage, at = stages.last_stage(story.functions)
    stage = stage or ("tap" if facts.born_in_tap else None)
    last = story.functions[-1] if story.functions else None
    base = Verdict("consumed", story.netns, last, dev=story.dev)
    if facts.ending in (END_LOST, layout.END_REUSED) and stage:
        explanation = "Its end was not seen, because an event was lost."
        return base._replace(kind="unknown", cause="end-lost", explanation=explanation)
    if facts.ending == layout.END_XDP or (
        drops.dropping_program(story) and facts.ending != layout.END_NOT_YET
    ):
        return _by_program(story, facts, base)
    if story.drop and not _is_false_alarm(story, stage, at):
        return drops.explain(
            story, facts.flow, facts.rule, facts.socket if _socket_counts(story, at) else None
        )
    if story.arrival and story.arrival.accept_queue_full and _was_turned_away(story):
        return drops.verdict_for("accept-queue-full", True, story, facts.flow, None, facts.socket)
    if merged := _merged(story, facts, stage, at, base):
        return merged
    return _by_stage(story, facts, stage, at, base)


def _socket_counts(story: Story, stage_hop: int) -> bool:
    """A tunnel's socket is not the packet's own once the packet has gone on."""
    stage = stages.STAGES.get(story.functions[stage_hop]) if story.functions else None
    return bool(story.arrival and (story.arrival.hop >= stage_hop or stage in ("queued", "socket")))


def _was_turned_away(story: Story) -> bool:
    """A listener frees a SYN in the same way whether it answers or not."""
    tail = story.functions[story.arrival.hop :] if story.arrival else ()
    return "tcp_conn_request" in tail and not any(name.endswith("_route_req") for name in tail)


def _copied_to_raw_socket(story: Story) -> bool:
    hop = max((at for at, name in enumerate(story.functions) if name in _RAW_SOCKETS), default=None)
    return hop is not None and "skb_clone" in story.functions[hop : hop + 4]


def _is_false_alarm(story: Story, stage: str | None, at: int) -> bool:
    """The kernel also uses its drop function for some packets that have done their job."""
    assert story.drop
    reason, function, tail = story.drop.reason, story.drop.function or "", story.functions[at:]
    if function == "icmpv6_rcv" and reason in drops.NO_REASON and not _ICMPV6_HANDLERS.isdisjoint(tail):
        return True  # older kernels free all of these as drops
    if function in _ICMP_RECEIVERS and reason in ("NO_SOCKET", "UNHANDLED_PROTO", "NOT_SPECIFIED"):
        return _copied_to_raw_socket(story)  # as for most pings
    if reason == "TCP_RESET":
        return "tcp_reset" in tail
    if reason not in (*drops.NO_REASON, "QUEUE_PURGE", "SOCKET_CLOSE"):
        return False
    if function in ("skb_release_data", "skb_release_all", "kfree_skb_list_reason"):
        # It was a part of another packet.
        return stage in ("reassembly", "gro") or (stage is None and function != "kfree_skb_list_reason")
    if stage in ("queued", "tap"):
        return any(word in function for word in _CLOSING) or reason not in drops.NO_REASON
    return "tcp_timewait_state_process" in tail


def _by_program(story: Story, facts: Circumstances, base: Verdict) -> Verdict:
    if program := drops.dropping_program(story):
        return drops.verdict_for(f"{program.kind}-program", False, story, facts.flow, None, None)
    program = story.programs[max(story.programs)] if story.programs else None
    if program and program.result == "XDP_TX":
        return base._replace(kind="sent", cause="xdp-transmit", program=program)
    explanation = "It goes on as a frame, and is a new packet where it next gets an skb."
    return base._replace(
        cause="redirected", headline="by an XDP redirect", explanation=explanation, program=program
    )


def _merged(story: Story, facts: Circumstances, stage: str | None, at: int, base: Verdict) -> Verdict | None:
    merged = base._replace(kind="merged", inferred=True)
    if stage == "reassembly" and facts.ending != layout.END_NOT_YET:
        return merged._replace(cause="reassembled", headline="into its datagram")
    if story.merge is None:
        return None
    if story.functions[story.merge[0]] != "skb_try_coalesce":
        return merged._replace(cause="gro", headline="by GRO") if story.merge[0] >= at else None
    if story.functions[-1] == "kfree_skb_partial":
        headline = "with the data before it in its socket"
        return merged._replace(cause="coalesced", inferred=False, headline=headline, socket=facts.socket)
    return None


def _by_stage(story: Story, facts: Circumstances, stage: str | None, at: int, base: Verdict) -> Verdict:
    alive, tail = facts.ending == layout.END_NOT_YET, story.functions[at:]
    if stage in ("queued", "socket"):
        unread = stage == "queued" and facts.has_payload and stages.READS.isdisjoint(tail)
        explanation = "" if not unread or alive else "The socket was closed before it was read."
        cause = "unread" if unread else "socket"
        return base._replace(
            kind="delivered", cause=cause, socket=facts.socket, unread=unread, explanation=explanation
        )
    if stage == "tap":
        return base._replace(
            kind="delivered", cause="packet-socket", headline="to a packet socket, such as tcpdump's"
        )
    if story.drop and _copied_to_raw_socket(story):
        return base._replace(kind="split", cause="raw-socket", headline="into a raw socket's copy")
    if stage == "kernel" and not alive:
        return base._replace(
            kind="delivered", cause="kernel", headline=f"to the kernel's {story.functions[at]}"
        )
    if stage == "transmit" and _CUTS.isdisjoint(tail):
        return base._replace(kind="sent", cause="transmitted")  # a driver may keep it long after sending it
    if alive:
        cause, headline, check = _WAITING.get(stage or "", ("in-flight", "", None))
        dev = story.dev or "DEVICE"
        return base._replace(
            kind="pending",
            cause=cause,
            headline=headline.format(dev=dev),
            check=check and check.format(dev=dev),
        )
    if story.programs and (program := story.programs[max(story.programs)]).result in (
        "XDP_TX",
        "XDP_REDIRECT",
    ):
        return _by_program(story, facts, base) if program.kind == "xdp" else base
    if not _BIRTHS.isdisjoint(tail):
        cut = not _CUTS.isdisjoint(tail)
        return base._replace(
            kind="split", cause="cut" if cut else "copied", headline="into pieces" if cut else "into its copy"
        )
    if stage is None and ("arp_solicit" in tail or "ndisc_solicit" in tail):
        return base._replace(cause="solicited", headline="after asking for the next hop's link address")
    return base._replace(cause="freed")
