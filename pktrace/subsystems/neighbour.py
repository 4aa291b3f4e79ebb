"""ARP, neighbour discovery, and the packets that wait for them."""

from pktrace.subsystems.declarations import URGENT, Cause, NameSet, role, stage

SOLICITS = NameSet("arp_solicit ndisc_solicit")

role("SOLICIT", "arp_solicit ndisc_solicit")
role("RESOLVE", "arp_process ndisc_rcv")
stage("neighbour", "neigh_resolve_output __neigh_event_send")
stage("kernel", "arp_rcv arp_process ndisc_rcv")
URGENT.add("arp_*")

Cause(
    "neighbour-failed",
    "because the next hop did not answer",
    "Nobody on {dev} gave a link address for the way to {dst}.",
    "ip neigh show dev {dev}",
    reasons="NEIGH_FAILED NEIGH_DEAD",
    places="arp_error_report ndisc_error_report",
)
Cause(
    "neighbour-queue-full",
    "while waiting for the next hop's address",
    "Too many packets were waiting for it.",
    "ip neigh show dev {dev}; sysctl net.ipv4.neigh.{dev_setting}.unres_qlen_bytes",
    reasons="NEIGH_QUEUEFULL",
)
Cause(
    "neighbour-table-full",
    "because the neighbour table is full",
    "No entry could be made for the next hop.",
    "sysctl net.ipv4.neigh.default.gc_thresh3",
    reasons="NEIGH_CREATEFAIL",
)
