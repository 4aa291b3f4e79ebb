"""ICMP, ICMPv6 and IGMP."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import HELPERS, NO_REASON, URGENT, Consulted, role, stage
from pktrace.subsystems.framework.rules import not_a_drop
from pktrace.subsystems.transport.sockets import copied_to_raw_socket

_ICMPV6_HANDLERS = Consulted("icmpv6_echo_reply icmpv6_notify ndisc_rcv")

role("ANSWER", "__icmp_send icmp6_send")
stage("kernel", "icmp_rcv icmpv6_rcv igmp_rcv")
URGENT.add("icmp*")
HELPERS.add("""ip_options_echo icmp_route_lookup icmpv6_route_lookup ip_route_output_key_hash* raw_icmp_error
    raw6_icmp_error icmp_socket_deliver ping_lookup ping_err icmp_err""")


@not_a_drop
def handled_by_an_older_kernel(case: Case) -> bool:
    return (case.place, case.reason) == ("icmpv6_rcv", NO_REASON) and _ICMPV6_HANDLERS.any_of(case.tail)


@not_a_drop
def taken_by_a_raw_socket(case: Case) -> bool:
    """As the reply to most pings is."""
    unwanted = case.reason in ("NO_SOCKET", "UNHANDLED_PROTO", NO_REASON)
    return unwanted and case.place in ("ping_rcv", "icmp_rcv", "icmpv6_rcv") and copied_to_raw_socket(case)
