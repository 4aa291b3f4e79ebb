"""The drivers of network cards. bpf/driver.h tells a packet that was sent from one that was refused."""

from __future__ import annotations

from pktrace import abi
from pktrace.model import Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    NO_REASON,
    Cause,
    Consulted,
    Diagnosis,
    NameSet,
    role,
)
from pktrace.subsystems.framework.rules import describes, explains, not_a_drop
from pktrace.subsystems.link.device import DOWN

RETURNED = "net_dev_xmit"  # the tracepoint after the driver has been offered a packet
_COPIES_THE_FRAME = Consulted("skb_copy_and_csum_dev")
# Elsewhere, a drop without a reason may be how a driver frees what it has sent, or a protocol its input.
ONLY_FREES_LOSSES = NameSet("""ip_forward* ip6_forward* ip_error ip6_pkt_* ip_rcv* ip6_rcv* dst_discard*
    ip_output ip6_output *ip_finish_output* *ip6_finish_output* ip_fragment ip_do_fragment ip6_fragment
    ip_expire *neigh_* *_error_report __dev_queue_xmit xfrm* esp*_input* br_handle_frame* br_allowed_ingress
    __allowed_ingress br_dev_queue_push_xmit vxlan_* geneve_* ip_tunnel_* ip6_tnl_* ip_vs_*""")

role(
    "DRIVER_FREE", "dev_kfree_skb_any_reason dev_kfree_skb_irq_reason __dev_kfree_skb_any __dev_kfree_skb_irq"
)
HELPERS.add("dev_kfree_skb_*")

REFUSED = Cause(
    "driver",
    "by the driver of {dev}",
    "The driver freed it instead of queueing it. Drivers do that to a frame whose headers or offloads "
    "the card cannot handle, or when they cannot map its memory.",
    "ip -s link show dev {dev}",
)
FLUSHED = DOWN.variant(
    "flushed",
    "It was in the card's ring when the link went down, and may not have left.",
    headline="because {dev} went down",
)


@not_a_drop
def may_have_been_sent(case: Case) -> bool:
    if case.trail.driver == abi.DRIVER_UNSEEN:
        return case.place not in ONLY_FREES_LOSSES
    return case.trail.driver == abi.DRIVER_FREED_AT_ONCE and _COPIES_THE_FRAME.any_of(case.tail)


@explains(reasons=NO_REASON, rank=-1)
def by_the_driver(case: Case) -> Diagnosis | None:
    causes = {abi.DRIVER_FREED_AT_ONCE: REFUSED, abi.DRIVER_FLUSHED: FLUSHED}
    return causes[case.trail.driver]() if case.stage == "transmit" and case.trail.driver in causes else None


@describes(near="net_dev_start_xmit")
def freed_at_once(case: Case, verdict: Verdict) -> Verdict | None:
    """Some drivers drop as if all were well."""
    if verdict.kind != "sent" or case.trail.driver != abi.DRIVER_FREED_AT_ONCE:
        return None
    if _COPIES_THE_FRAME.any_of(case.tail):
        return None
    return verdict._replace(
        inferred=True,
        explanation="The driver freed it at once, so it has either copied the frame or dropped it.",
        check=case.command("ip -s link show dev {dev}"),
    )
