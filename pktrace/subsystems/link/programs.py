"""tc filters, and BPF programs on tc and XDP hooks."""

from __future__ import annotations

from pktrace.model import Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    MILESTONES,
    Cause,
    Diagnosis,
    Evidence,
    return_codes,
    role,
)
from pktrace.subsystems.framework.rules import describes, explains, not_a_drop

LOADED_OR_UNLOADED = "perf_event_bpf_event"  # takes no skb
DROPPING_RESULTS = ("TC_ACT_SHOT", "XDP_DROP", "XDP_ABORTED")
_TC_NAMES = "UNSPEC OK RECLASSIFY SHOT PIPE STOLEN QUEUED REPEAT REDIRECT TRAP CONSUMED"
RESULTS = {
    "tc": {value: f"TC_ACT_{name}" for value, name in enumerate(_TC_NAMES.split(), -1)},
    "xdp": dict(enumerate(("XDP_ABORTED", "XDP_DROP", "XDP_PASS", "XDP_TX", "XDP_REDIRECT"))),
}

ACTION = Evidence("tcf_mirred_act tcf_gact_act", action="a.tcfa_action")
_SHOT, _STOLEN = 2, 4

role("XDP", "veth_xdp_rcv_skb do_xdp_generic bpf_prog_run_generic_xdp")
return_codes("tcf_classify __tcf_classify tc_run tcf_action_exec tcf_*_act", RESULTS["tc"])
return_codes("cls_*_classify fl_classify u32_classify mall_classify", RESULTS["tc"])
return_codes("bpf_prog_run_generic_xdp do_xdp_generic", RESULTS["xdp"])
MILESTONES.add("tc:* xdp:*")
HELPERS.add("bpf_*")

TC_ACTION = Cause(
    "tc-action",
    "by a tc filter on {dev}",
    "",
    "tc -s filter show dev {dev} ingress; tc -s filter show dev {dev} egress",
    reasons="TC_INGRESS TC_EGRESS TC_COOKIE_ERROR TC_CHAIN_NOTFOUND TC_RECLASSIFY_LOOP",
)
IN_A_QDISC = TC_ACTION.variant(
    "in-qdisc",
    "The filter belongs to a qdisc, which counts the drop as its own.",
    "tc -s filter show dev {dev}",
)
TC_PROGRAM = Cause("tc-program", "by a tc program on {dev}", "", "bpftool net show dev {dev}")
XDP_PROGRAM = Cause(
    "xdp-program",
    "by an XDP program on {dev}",
    "",
    "bpftool net show dev {dev}",
    reasons="XDP",
    places="do_xdp_generic netif_receive_generic_xdp",
)


@explains(silent=True, rank=-3)
def by_a_program(case: Case) -> Diagnosis | None:
    if case.program and case.program.result in DROPPING_RESULTS and not case.alive:
        return (XDP_PROGRAM if case.program.kind == "xdp" else TC_PROGRAM)(inferred=False)
    return None


def _action_in_qdisc(case: Case) -> int | None:
    seen = case.last(ACTION) if case.stage == "qdisc" else None
    return int(seen.action) if seen else None


@explains(near="tcf_gact_act", reasons="QDISC_DROP", needs=[ACTION], rank=-1)
def by_a_filter_of_a_qdisc(case: Case) -> Diagnosis | None:
    return IN_A_QDISC() if _action_in_qdisc(case) == _SHOT else None


@not_a_drop
def was_redirected_from_a_qdisc(case: Case) -> bool:
    """A clone goes on, and the qdisc frees the original as a drop."""
    return "tcf_mirred_act" in case.tail and _action_in_qdisc(case) == _STOLEN


@describes(near="tcf_mirred_act")
def as_redirected(case: Case, verdict: Verdict) -> Verdict | None:
    if case.alive or not was_redirected_from_a_qdisc(case):
        return None
    return verdict._replace(
        kind="consumed", cause="redirected", headline="by a tc action, whose clone goes on"
    )
