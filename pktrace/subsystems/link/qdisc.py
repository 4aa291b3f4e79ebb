"""Queueing disciplines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pktrace.subsystems.core.reasons import SENTENCES
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    DROP,
    HELPERS,
    INCIDENTAL,
    MILESTONES,
    NO_REASON,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    NameSet,
    question,
    return_codes,
    stage,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.link.device import TRANSMIT_CODES
from pktrace.subsystems.link.links import ODD_OUTPUT, rows_of

_KINDS = """bfifo cake cbq cbs choke codel drr dsmark dualpi2 etf ets fq fq_codel fq_pie gred hfsc hhf htb
    multiq netem noop pfifo pfifo_fast pfifo_tail pie plug prio qfq red sfb sfq skbprio taprio tbf teql"""
_ENQUEUE = {kind + ending: kind for kind in _KINDS.split() for ending in ("_enqueue", "_qdisc_enqueue")}
_QUEUE = Consulted("__dev_queue_xmit")

stage("qdisc", " ".join(("dev_qdisc_enqueue", *_ENQUEUE)))
return_codes(" ".join(("dev_qdisc_enqueue", *_ENQUEUE)), TRANSMIT_CODES, 0x0F)
MILESTONES.add("tbf_enqueue htb_enqueue netem_enqueue hfsc_enqueue cake_enqueue")  # those that shape
HELPERS.add("qdisc_pkt_len_* dev_qdisc_enqueue")
INCIDENTAL.add("sch_direct_xmit qdisc_cap_*")

QDISC = Cause(
    "qdisc",
    "by the qdisc {qdisc} on {dev}",
    "The queue is full, or it drops on purpose.",
    "tc -s qdisc show dev {dev}",
)
FULL = QDISC.variant("limit", "{which} is full{limit}: packets come faster than they may leave.")
MEMORY = QDISC.variant(
    "limit-or-memory",
    "{which} is over its limit or its memory limit{limit}, and drops from its longest flow.",
)
CONGESTED = QDISC.variant(
    "congestion", "{which} drops early to make senders slow down, because its queue stays too long{limit}."
)
FLOODED = QDISC.variant("flood", "{which} drops from a flow that does not slow down when it loses packets.")
FLOW_LIMIT = QDISC.variant("flow-limit", "{which} holds as many packets of this flow as it may{limit}.")
SOME_LIMIT = QDISC.variant(
    "one-of-its-limits",
    "{which} is at one of its limits{limit}. This kernel tells which only in its counters.",
)
FLOWS = QDISC.variant("flows", "{which} has no room for another flow{limit}.")
HORIZON = QDISC.variant("horizon", "Its time to be sent lies beyond the horizon of {which}{limit}.")
BURST = QDISC.variant("burst", "It is larger than the bucket of {which}{limit}, so it could never be sent.")
LOSS = QDISC.variant("loss", "{which} is set to lose packets on purpose{limit}.")
DIRECT = QDISC.variant(
    "direct-queue",
    "It fits no class of {which}, and the queue for such packets is full{limit}.",
    "tc -s qdisc show dev {dev}; tc class show dev {dev}",
)
RESET = QDISC.variant("reset", "It was still queued when {which} was replaced, or its device went down.")
HELD = QDISC.variant(
    "reset-while-held",
    "It was next to be sent when the qdisc was replaced, or its device went down.",
    headline="by the qdisc on {dev}",
)
CONTENDED = QDISC.variant(
    "max-burst",
    "More packets waited for the lock of the qdisc than net.core.qdisc_max_burst allows.",
    "host: sysctl net.core.qdisc_max_burst",
    headline="by the qdisc on {dev}",
    reasons="QDISC_BURST_DROP",
)
WHEN_FULL = (FULL, MEMORY, CONGESTED, FLOW_LIMIT, SOME_LIMIT)  # so a queue tells senders to slow down

# Linux 7 mostly tells the tracepoint only that a qdisc dropped it, and leaves the finer reason here.
DETAIL = Evidence(DROP, qdisc_reason="skb.cb(tc_skb_cb).drop_reason as enum qdisc_drop_reason")
_FIRST_DETAIL = 3 << 16 | 2  # older recordings have the number, not the name
_DETAILS = {  # in the order of the kernel's enum
    "QDISC_DROP_OVERLIMIT": FULL,
    "QDISC_DROP_CONGESTED": CONGESTED,
    "QDISC_DROP_MAXFLOWS": FLOWS,
    "QDISC_DROP_FLOOD_PROTECTION": FLOODED,
    "QDISC_DROP_BAND_LIMIT": FULL,
    "QDISC_DROP_HORIZON_LIMIT": HORIZON,
    "QDISC_DROP_FLOW_LIMIT": FLOW_LIMIT,
    "QDISC_DROP_L4S_STEP_NON_ECN": CONGESTED,
}
_BY_REASON = {
    **_DETAILS,
    "QDISC_OVERLIMIT": FULL,
    "QDISC_CONGESTED": CONGESTED,
    "CAKE_FLOOD": FLOODED,
    "DUALPI2_STEP_DROP": CONGESTED,
    "FQ_BAND_LIMIT": FULL,
    "FQ_HORIZON_LIMIT": HORIZON,
    "FQ_FLOW_LIMIT": FLOW_LIMIT,
}
_ONLY_WHEN_FULL = ("pfifo", "bfifo", "pfifo_fast", "pfifo_tail", "plug", "codel", "skbprio")
_DEQUEUES = NameSet("drop_func *codel_dequeue cake_dequeue")
_RESETS = NameSet("__rtnl_unlock rtnl_unlock netdev_run_todo *_reset qdisc_reset*")
_ACTS = Consulted("tcf_action_exec")  # older kernels count its filter's drop as the qdisc's
_SURVIVED_LOSS = Consulted("skb_orphan_partial")  # netem calls it next, if it delays packets
# The options that set each limit, as `tc -j` names them.
_OPTIONS = {
    FULL: ("limit",),
    MEMORY: ("limit", "memory_limit", "memlimit"),
    CONGESTED: ("target", "min", "max"),
    FLOW_LIMIT: ("flow_limit", "depth"),
    SOME_LIMIT: ("limit", "flow_limit", "horizon"),
    FLOWS: ("flows",),
    HORIZON: ("horizon",),
    BURST: ("burst",),
    LOSS: ("loss",),
    DIRECT: ("direct_qlen",),
}
_UNITS = {"target": " µs", "horizon": " µs", "loss": "%", "flows": ""}
_UNITS |= dict.fromkeys(("memory_limit", "memlimit", "burst", "min", "max"), " bytes")


class Queue(NamedTuple):
    handle: str  # empty if the device has several of this kind
    options: dict[str, str]  # those that all of them have alike


@question(Queue)
def qdisc_of_kind(device: str, kind: str) -> Queue | None:
    try:
        listed = rows_of("tc", "qdisc", "show", "dev", device, "invisible") or []
        alike = [each for each in listed if each["kind"] == kind]
        settings = [_settings(each.get("options", {})) for each in alike]
        shared = {
            name: value for name, value in settings[0].items() if all(s.get(name) == value for s in settings)
        }
        return Queue(str(alike[0]["handle"]) if len(alike) == 1 else "", shared)
    except ODD_OUTPUT:
        return None


@question(list[str])
def qdiscs_of(device: str) -> list[str] | None:
    """The kinds that queue what it sends, from the root on."""
    kinds = (str(each.get("kind")) for each in rows_of("tc", "qdisc", "show", "dev", device) or ())
    return [
        each for each in dict.fromkeys(kinds) if each not in ("mq", "ingress", "clsact", "noqueue")
    ] or None


def _settings(options: dict[str, Any]) -> dict[str, str]:
    settings = {name: str(value) for name, value in options.items() if isinstance(value, (int, str))}
    if loss := options.get("loss-random", {}).get("loss"):
        settings["loss"] = f"{100 * loss:g}"
    return settings


def _of_netem(case: Case, queue: Queue | None) -> Cause | None:
    if _SURVIVED_LOSS.any_of(case.tail):
        return FULL
    return LOSS if queue and "loss" in queue.options else None


def _limit_met(case: Case, kind: str, queue: Queue | None) -> Cause | None:
    """`kind` is that of the innermost qdisc that it entered."""
    if case.place in _RESETS:
        return RESET
    found = _BY_REASON.get(case.reason)
    if not found and case.reason == "QDISC_DROP" and (seen := case.last(DETAIL)):
        by_number = dict(enumerate(_DETAILS.values(), _FIRST_DETAIL))
        found = _DETAILS.get(seen.qdisc_reason) or by_number.get(seen.qdisc_reason)
        case.consulted.clear()
    if not found and case.place in _DEQUEUES:
        found = CONGESTED
    if not found and (case.reason == NO_REASON or _ACTS.any_of(case.tail)):
        return None
    if kind in ("fq_codel", "cake") and found in (None, FULL):
        return MEMORY
    if found or kind in _ONLY_WHEN_FULL:
        return found or FULL
    if kind == "netem":
        return _of_netem(case, queue)
    # tbf and htb pass on to an inner qdisc whatever they do not drop themselves.
    return {"tbf": BURST, "htb": DIRECT, "fq": SOME_LIMIT}.get(kind)


def _described(cause: Cause, kind: str, queue: Queue | None) -> str:
    options = queue.options if queue else {}
    counted_in = " bytes" if kind in ("bfifo", "red", "gred", "plug") else " packets"
    values = (
        f"{name} {options[name]}{_UNITS.get(name, counted_in) if options[name][-1:].isdigit() else ''}"
        for name in _OPTIONS.get(cause, ())
        if name in options
    )
    return f" ({listed})" if (listed := ", ".join(values)) else ""


@explains(reasons=" ".join((NO_REASON, "QDISC_*", *_BY_REASON)))
def by_a_qdisc(case: Case) -> Diagnosis | None:
    if case.reason in CONTENDED.reasons or (case.reason == NO_REASON and case.stage != "qdisc"):
        return None
    kinds: Sequence[str] = last_entered(case.functions)
    is_complete = case.complete
    if case.trail.sampled and case.dev:  # without a path, only a plain queue leaves no doubt why
        kinds = case.ask(qdiscs_of, case.dev) or ()
        is_complete = len(kinds) == 1 and kinds[0] in _ONLY_WHEN_FULL
    path, inferred = " > ".join(dict.fromkeys(kinds)) or "(unknown)", case.reason == NO_REASON
    lead = SENTENCES[case.reason] if case.reason in _DETAILS else ""
    if not kinds or not case.dev or not is_complete or kinds[-1] == "noop":
        return QDISC(inferred=inferred, qdisc=path)._replace(lead=lead)
    kind = kinds[-1]
    queue = case.ask(qdisc_of_kind, case.dev, kind)
    if (cause := _limit_met(case, kind, queue)) is None:
        return QDISC(inferred=inferred, qdisc=path)._replace(lead=lead)
    which = f"{kind} {queue.handle.rstrip(':')}:" if queue and queue.handle not in ("", "0:") else kind
    if kinds[-2:] == ["tbf", "bfifo"] and which == kind:
        which = "tbf's queue"
    return cause(inferred=inferred, qdisc=path, which=which, limit=_described(cause, kind, queue))


@explains(near="qdisc_reset", reasons=f"{NO_REASON} QUEUE_PURGE", rank=-1)
def while_it_was_held(case: Case) -> Diagnosis | None:
    """What a busy driver has handed back is held beside the queue, which it may never have entered."""
    return HELD(inferred=True) if case.place == "qdisc_reset" else None


def kinds_in(functions: Sequence[str]) -> list[str]:
    """The qdiscs that these hops put a packet into, the outermost first."""
    return [_ENQUEUE[name] for name in functions if name in _ENQUEUE]


def last_entered(functions: Sequence[str]) -> list[str]:
    """Those of the last device on this path."""
    start = next((at for at in range(len(functions) - 1, -1, -1) if functions[at] in _QUEUE), 0)
    return kinds_in(functions[start:])
