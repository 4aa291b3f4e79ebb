"""Queueing disciplines."""

from __future__ import annotations

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import (
    HELPERS,
    MILESTONES,
    NO_REASON,
    Cause,
    Diagnosis,
    NameSet,
    return_codes,
    stage,
)
from pktrace.subsystems.device import TRANSMIT_CODES
from pktrace.subsystems.rules import explains

_KINDS = """bfifo cake cbq cbs choke codel drr dsmark dualpi2 etf ets fq fq_codel fq_pie gred hfsc hhf htb
    multiq netem noop pfifo pfifo_fast pfifo_tail pie plug prio qfq red sfb sfq skbprio taprio tbf teql"""
_ENQUEUE = {kind + ending: kind for kind in _KINDS.split() for ending in ("_enqueue", "_qdisc_enqueue")}
_QUEUE = NameSet("__dev_queue_xmit")

stage("qdisc", " ".join(("dev_qdisc_enqueue", *_ENQUEUE)))
return_codes(" ".join(("dev_qdisc_enqueue", *_ENQUEUE)), TRANSMIT_CODES, 0x0F)
MILESTONES.add("tbf_enqueue htb_enqueue netem_enqueue hfsc_enqueue cake_enqueue")  # those that shape
HELPERS.add("qdisc_pkt_len_* dev_qdisc_enqueue")

QDISC = Cause(
    "qdisc",
    "by the qdisc {qdisc} on {dev}",
    "The queue is full, or it drops on purpose.",
    "tc -s qdisc show dev {dev}",
)


@explains(reasons=f"{NO_REASON} QDISC_* CAKE_FLOOD FQ_BAND_LIMIT FQ_HORIZON_LIMIT FQ_FLOW_LIMIT")
def by_a_qdisc(case: Case) -> Diagnosis | None:
    if case.reason == NO_REASON and case.stage != "qdisc":
        return None
    entered = (_ENQUEUE[name] for name in case.functions[case.latest(_QUEUE) :] if name in _ENQUEUE)
    return QDISC(inferred=case.reason == NO_REASON, qdisc=" > ".join(dict.fromkeys(entered)) or "(unknown)")
