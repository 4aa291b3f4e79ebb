"""tc filters, and BPF programs on tc and XDP hooks."""

from __future__ import annotations

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import HELPERS, MILESTONES, Cause, Diagnosis, return_codes, role
from pktrace.subsystems.rules import explains

LOADED_OR_UNLOADED = "perf_event_bpf_event"  # takes no skb
DROPPING_RESULTS = ("TC_ACT_SHOT", "XDP_DROP", "XDP_ABORTED")
_TC_NAMES = "UNSPEC OK RECLASSIFY SHOT PIPE STOLEN QUEUED REPEAT REDIRECT TRAP CONSUMED"
RESULTS = {
    "tc": {value: f"TC_ACT_{name}" for value, name in enumerate(_TC_NAMES.split(), -1)},
    "xdp": dict(enumerate(("XDP_ABORTED", "XDP_DROP", "XDP_PASS", "XDP_TX", "XDP_REDIRECT"))),
}

role("XDP", "veth_xdp_rcv_skb do_xdp_generic bpf_prog_run_generic_xdp")
return_codes("tcf_classify __tcf_classify tc_run tcf_action_exec tcf_*_act", RESULTS["tc"])
return_codes("cls_*_classify fl_classify u32_classify mall_classify", RESULTS["tc"])
return_codes("bpf_prog_run_generic_xdp do_xdp_generic", RESULTS["xdp"])
MILESTONES.add("tc:* xdp:*")
HELPERS.add("bpf_*")

Cause(
    "tc-action",
    "by a tc filter on {dev}",
    "A filter's action dropped it.",
    "tc -s filter show dev {dev} ingress; tc -s filter show dev {dev} egress",
    reasons="TC_INGRESS TC_EGRESS TC_COOKIE_ERROR TC_CHAIN_NOTFOUND TC_RECLASSIFY_LOOP",
)
TC_PROGRAM = Cause("tc-program", "by a tc program on {dev}", "", "bpftool net show dev {dev}")
XDP_PROGRAM = Cause(
    "xdp-program", "by an XDP program on {dev}", "", "bpftool net show dev {dev}", reasons="XDP"
)


@explains(silent=True, rank=-3)
def by_a_program(case: Case) -> Diagnosis | None:
    if case.program and case.program.result in DROPPING_RESULTS and not case.alive:
        return (XDP_PROGRAM if case.program.kind == "xdp" else TC_PROGRAM)(inferred=False)
    return None
