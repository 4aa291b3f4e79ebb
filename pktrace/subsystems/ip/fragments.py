"""Cutting IP packets into fragments, and putting them together."""

from pktrace.subsystems.framework.case import Case, word
from pktrace.subsystems.framework.declarations import (
    ANCHORS,
    CUTS,
    HELPERS,
    MILESTONES,
    Cause,
    Consulted,
    role,
    stage,
)
from pktrace.subsystems.framework.wording import Verbatim

MADE_WHOLE = Consulted("inet_frag_reasm_finish")
MAKES_FRAGMENT = Consulted("ip_copy_metadata ip6_copy_metadata")

role("FRAGMENT", " ".join(MAKES_FRAGMENT), (1, 0))
role("REASSEMBLE", "inet_frag_reasm_prepare")
# Not nf_ct_frag6_gather, which every tracked IPv6 packet passes.
stage("reassembly", "ip_defrag ipv6_frag_rcv inet_frag_queue_insert")
ANCHORS.add("inet_frag_queue_insert inet_frag_reasm_prepare")
CUTS.add("ip_do_fragment ip6_fragment")
MILESTONES.add("ip_do_fragment ip6_fragment")
HELPERS.add("ip_frag_init ip_fraglist_* ip6_fraglist_*")

Cause(
    "reassembly-failed",
    "because its datagram was never whole",
    "Another fragment is missing, repeated or overlapping, or memory for fragments ran out.",
    "nstat -az | grep Reasm; sysctl -e {reassembly_times}",
    reasons="FRAG_REASM_TIMEOUT FRAG_TOO_FAR DUP_FRAG",
    places="inet_frag_rbtree_purge ip_expire ip6_frag_expire nf_ct_frag6_expire",
)


@word
def reassembly_times(case: Case) -> Verbatim:
    """For IPv6, connection tracking has a queue of its own."""
    ipv6 = "net.ipv6.ip6frag_time net.netfilter.nf_conntrack_frag6_timeout"
    return Verbatim(ipv6 if case.is_ipv6 else "net.ipv4.ipfrag_time")
