"""IPVS, the kernel's load balancer."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import MILESTONES, Cause, Consulted, Diagnosis, return_codes
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.netfilter.nat import rewriters
from pktrace.subsystems.netfilter.netfilter import HOOK_USERS, VERDICTS, hook_user, ran_last

NO_SERVER = Consulted("ip_vs_leave")
_LOOKUP = Consulted("ip_vs_conn_in_get_proto")
_IN_A_LOOKUP = "ip_vs_conn_fill_param_proto"  # some builds do not inline it

HOOK_USERS.add("ip_vs_leave")
rewriters("ipvs", "ip_vs_nat_xmit ip_vs_nat_xmit_v6 *_snat_handler *_dnat_handler ip_vs_nat_icmp*")
return_codes("ip_vs_*_hook", VERDICTS, 0xFF)
MILESTONES.add("ip_vs_*_xmit ip_vs_*_xmit_v6")

NO_BACKEND = Cause(
    "no-backend",
    "because the service has no usable back end",
    "IPVS found no usable server for {dst}: it has none, or each has the weight 0 or is at its limit.",
    "ipvsadm -Ln",
)
STALE = Cause(
    "ipvs-stale",
    "by IPVS",
    "Its addresses and ports are those of an older connection, whose back end has been removed or which is "
    "being replaced.",
    "ipvsadm -Lnc; sysctl net.ipv4.vs.expire_nodest_conn net.ipv4.vs.conn_reuse_mode",
)


@explains(rank=-2)
def by_ipvs(case: Case) -> Diagnosis | None:
    if hook_user(case) in NO_SERVER:
        return NO_BACKEND()
    return STALE() if ran_last(case, _LOOKUP, _IN_A_LOOKUP) else None
