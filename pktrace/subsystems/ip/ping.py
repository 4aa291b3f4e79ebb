"""Echo requests that arrive and get no reply."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Consulted, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import is_multicast
from pktrace.subsystems.ip.routing import NO_WAY_BACK
from pktrace.subsystems.transport.sockets import copied_to_raw_socket
from pktrace.wire import Message

_SYSCTL = "skb.dev.nd_net.net.ipv4.sysctl_icmp"
ECHO = Evidence("icmp_echo", ignores=f"{_SYSCTL}_echo_ignore_all", limits=f"{_SYSCTL}_ratemask & 0x1")
_COPIES_INTO_REPLY = Consulted("skb_copy_and_csum_bits")

IGNORED = Cause(
    "echo-ignored", "because pings are ignored", "{setting} is on in {netns}.", "sysctl {setting}"
)


@explains(near="icmp_echo", needs=[ECHO], silent=True)
def by_a_host_that_ignores_pings(case: Case) -> Diagnosis | None:
    """Unless a program answers in the kernel's place."""
    if (seen := case.last(ECHO)) and seen.ignores and not copied_to_raw_socket(case):
        return IGNORED(setting="net.ipv4.icmp_echo_ignore_all")
    return None


@explains(near="icmp_rcv icmpv6_rcv", reasons=f"INVALID_PROTO {NO_REASON}")
def by_another_setting(case: Case) -> Diagnosis | None:
    if (
        case.place not in ("icmp_rcv", "icmpv6_rcv")
        or not case.headers
        or case.headers.message is not Message.ECHO_REQUEST
    ):
        return None
    if not case.is_ipv6:
        is_broadcast = case.reason == "INVALID_PROTO"
        return IGNORED(setting="net.ipv4.icmp_echo_ignore_broadcasts") if is_broadcast else None
    if case.ask(fib.net_setting, "ipv6/icmp/echo_ignore_all"):
        return IGNORED(setting="net.ipv6.icmp.echo_ignore_all")
    return None


@explains(near="icmp_reply icmpv6_echo_reply", reasons=NO_REASON, needs=[_COPIES_INTO_REPLY], silent=True)
def for_lack_of_a_way_back(case: Case) -> Diagnosis | None:
    """The kernel routes the reply, then copies the request's data into it, and reports no failure."""
    if case.alive or not case.lacks(_COPIES_INTO_REPLY):
        return None
    headers = case.headers
    if not headers or headers.message is not Message.ECHO_REQUEST or not headers.payload_length:
        return None
    if is_multicast(headers.flow.dst) or not (
        case.is_ipv6 or ((seen := case.last(ECHO)) and not seen.limits)
    ):
        return None
    return NO_WAY_BACK(more="In a flood, a lack of buffers for the answers looks the same.")
