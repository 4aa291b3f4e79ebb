"""What a drop amounts to when only the drop tracepoint has seen it. Only `pktrace watch` loads this file.

The excuses and most routines need a packet's path. These rules say where one of them may apply.
"""

from __future__ import annotations

from enum import Enum

from pktrace.model import Headers, Verdict
from pktrace.subsystems.core.routine import is_bare_ack, is_filtered, is_report, is_to_group, is_unwanted
from pktrace.subsystems.core.skb import CLEANUP_REASONS, FREES_OF_PARTS
from pktrace.subsystems.framework.declarations import NO_REASON, NameSet
from pktrace.subsystems.link.driver import ONLY_FREES_LOSSES
from pktrace.subsystems.link.qdisc import QDISC
from pktrace.subsystems.transport import tcp
from pktrace.wire import DHCP_CLIENT_PORT, RST, SYN, Message


class Nature(Enum):
    HARMLESS = "harmless"  # routine, or the packet has done its job
    TOLERATED = "tolerated"  # harmless, unless a connection fails for want of it
    DOUBTFUL = "doubtful"  # only its path can tell, or the configuration once a connection has failed
    CONGESTION = "congestion"  # so a queue tells TCP its rate; only the connection's outcome can tell
    LOSS = "loss"


_CLOSES_SOCKET = NameSet("""*_sock_destruct *destruct_common *_destruct_sock *kill_queues* *_disconnect
    *_release *_close skb_queue_purge* skb_errqueue_purge""")
_TAKES_REPLIES = NameSet("ping_rcv icmp_rcv icmpv6_rcv")
_CAPTURES = NameSet("packet_rcv tpacket_rcv packet_rcv_spkt")
_MAY_BE_SPARE = NameSet("OTHERHOST OVS_DROP_LAST_ACTION")
_ANSWERED_BY_PROGRAMS = NameSet("UNHANDLED_PROTO IP_NOPROTO")
_UNSEEN_BY_DEVICES = NameSet("NETFILTER_DROP NO_SOCKET TCP_* SOCKET_* UDP_* ICMP_* NEIGH_* IP_* IPV6* FRAG_*")


def _is_for_many(headers: Headers) -> bool:
    is_link_group = headers.has_link and bool(headers.frame[0] & 1)
    return is_link_group or is_to_group(headers) or headers.flow.dst == "255.255.255.255"


def _may_be_for_a_lease(headers: Headers, reason: str) -> bool:
    """A DHCP client reads its offer from a packet socket, and its server has first pinged that address."""
    is_an_offer = headers.flow.proto == "udp" and headers.flow.dport == DHCP_CLIENT_PORT
    return is_an_offer or (headers.message is Message.ECHO_REQUEST and reason == "IP_INADDRERRORS")


def is_harmless(verdict: Verdict, headers: Headers | None, *, is_asked_for: bool) -> bool:
    """Also for a packet with a path. `is_asked_for`: a filter has picked it."""
    if verdict.kind != "dropped" or verdict.routine:
        return True
    if tcp.is_aftermath(verdict):
        # Data for a connection that is gone is as common, but a wrong sequence number in it is not.
        return verdict.cause != "tcp-invalid" or is_bare_ack(headers)
    is_unheard = headers and _is_for_many(headers) and is_unwanted(verdict.reason, verdict.function)
    return bool(is_unheard) and not is_asked_for


def nature_of(verdict: Verdict, headers: Headers | None, *, is_broadcast: bool, is_asked_for: bool) -> Nature:
    reason, place = verdict.reason or NO_REASON, verdict.function
    if headers and headers.tcp_flags & SYN and verdict.subcause == tcp.NO_CONNECTION.subcause:
        return Nature.TOLERATED  # its client has left, or waits for an answer from another address
    if not headers or is_harmless(verdict, headers, is_asked_for=is_asked_for):
        return Nature.HARMLESS
    if is_broadcast and not is_asked_for and is_unwanted(reason, place):
        return Nature.HARMLESS
    if reason in CLEANUP_REASONS and (place in _CLOSES_SOCKET or place in FREES_OF_PARTS):
        # A qdisc frees what it has dropped as a list, too.
        return Nature.DOUBTFUL if place == "kfree_skb_list_reason" else Nature.HARMLESS
    if place in _TAKES_REPLIES and reason in ("NO_SOCKET", "UNHANDLED_PROTO", NO_REASON):
        return Nature.DOUBTFUL if headers.message is Message.ECHO_REQUEST else Nature.HARMLESS
    if place in _CAPTURES or reason == "PACKET_SOCK_ERROR":  # the capture has lost its own copy
        return Nature.HARMLESS
    if is_filtered(reason, verdict.cause, None):
        return Nature.DOUBTFUL if is_report(headers) or headers.message is Message.REDIRECT else Nature.LOSS
    if headers.flow.proto == "tcp" and (reason == "TCP_RESET" or headers.tcp_flags & RST):
        return Nature.HARMLESS
    is_tcp = headers.flow.proto == "tcp" and not headers.tcp_flags & SYN
    if verdict.cause == QDISC.name and is_tcp and not is_asked_for:
        return Nature.CONGESTION
    if _may_be_for_a_lease(headers, reason):
        return Nature.DOUBTFUL
    if is_broadcast or _is_for_many(headers) or headers.flow.proto == "arp":
        return Nature.DOUBTFUL
    return Nature.LOSS if is_explained(verdict) else Nature.DOUBTFUL


def is_explained(verdict: Verdict) -> bool:
    """Whether it says why the packet was dropped, and that is not how spare copies end."""
    reason = verdict.reason or NO_REASON
    if (
        reason in _MAY_BE_SPARE
        or reason in _ANSWERED_BY_PROGRAMS
        or verdict.cause in ("purged", "tcp-invalid")
    ):
        return False
    return reason != NO_REASON or verdict.cause != "unspecified" or verdict.function in ONLY_FREES_LOSSES


def is_for_another_host(verdict: Verdict) -> bool:
    return verdict.reason == "OTHERHOST"


def may_count_on_a_device(verdict: Verdict) -> bool:
    """Whether such a drop may also raise some device's counter of drops or errors."""
    return verdict.reason not in _UNSEEN_BY_DEVICES or verdict.reason == "IP_TUNNEL_ECN"
