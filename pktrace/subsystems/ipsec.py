"""IPsec."""

from pktrace.subsystems.declarations import HELPERS, MILESTONES, UNWRAPS, WRAPS, Cause, stage

stage("network", "xfrm_input xfrm_output xfrm4_udp_encap_rcv")
WRAPS.add("*xfrm_output*")
UNWRAPS.add("*xfrm_input*")
MILESTONES.add("xfrm_output xfrm_input")
HELPERS.add("*_policy_check* *xfrm_decode_session")

Cause(
    "ipsec-policy",
    "by an IPsec policy",
    "It lacks the protection that a policy demands.",
    "ip xfrm policy; cat /proc/net/xfrm_stat",
    reasons="XFRM_POLICY",
)
Cause(
    "ipsec",
    "by IPsec",
    "No state fits it, or its check failed.",
    "ip -s xfrm state; cat /proc/net/xfrm_stat",
    places="xfrm_input xfrm_output xfrm_output_resume",
)
