"""Connection tracking, NAT and IPVS."""

from __future__ import annotations

from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import HELPERS, MILESTONES, Cause, Diagnosis, NameSet, return_codes
from pktrace.subsystems.netfilter import HOOK_REASONS, HOOK_USERS, VERDICTS, hook_user
from pktrace.subsystems.rules import explains

LOOKUP = NameSet("nf_conntrack_in")
TRACKED = NameSet("""nf_conntrack_tcp_packet nf_conntrack_udp_packet nf_conntrack_icmp_packet
    nf_conntrack_icmpv6_packet nf_conntrack_sctp_packet __nf_conntrack_confirm""")
NO_SERVER = NameSet("ip_vs_leave")

HOOK_USERS.add(" ".join(LOOKUP.exact | TRACKED.exact | NO_SERVER.exact))
return_codes("nf_confirm *_conntrack_in *_conntrack_local *_conntrack_defrag ipv6_defrag", VERDICTS, 0xFF)
return_codes("nf_nat_ipv4_* nf_nat_ipv6_* nf_nat_inet_fn nf_nat_packet nf_nat_manip_pkt", VERDICTS, 0xFF)
return_codes("__nf_conntrack_confirm ip_vs_*_hook", VERDICTS, 0xFF)
MILESTONES.add("ip_vs_*_xmit ip_vs_*_xmit_v6")
HELPERS.add("""nf_conntrack_* nf_ct_* nf_confirm nf_nat_* *_conntrack_in *_conntrack_local *_conntrack_defrag
    ipv6_defrag *_manip_pkt *_pkt_to_tuple *get_l4proto resolve_normal_ct init_conntrack""")

FULL = Cause(
    "conntrack-full",
    "because the connection tracking table is full",
    "A new connection could not be tracked.",
    "sysctl net.netfilter.nf_conntrack_count net.netfilter.nf_conntrack_max",
)
CONNTRACK = Cause(
    "conntrack",
    "by connection tracking",
    "Its connection could not be entered or translated.",
    "conntrack -S",
)
NO_BACKEND = Cause(
    "no-backend", "because the service has no back end", "IPVS found no server for {dst}.", "ipvsadm -Ln"
)


@explains(near="nf_conntrack_in", reasons=HOOK_REASONS, needs=[LOOKUP, TRACKED], rank=-2)
def by_connection_tracking(case: Case) -> Diagnosis | None:
    if hook_user(case) in TRACKED:
        return CONNTRACK()
    return FULL() if hook_user(case) in LOOKUP and case.lacks(TRACKED, case.latest(LOOKUP)) else None


@explains(rank=-2)
def by_ipvs(case: Case) -> Diagnosis | None:
    return NO_BACKEND() if hook_user(case) in NO_SERVER else None
