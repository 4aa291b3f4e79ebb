"""Where the kernel shows that a socket has failed. Only `pktrace watch` loads this file.

A healthy connection passes only its connect's, unless it is idle and has keepalives, or ends with a reset.
"""

from __future__ import annotations

from typing import NamedTuple


class Hook(NamedTuple):
    name: str
    template: str  # in bpf/watch.bpf.c
    takes: str  # the struct that its first argument points to
    shows: str
    is_tracepoint: bool = False
    at_return: bool = False


_ICMP = "ICMP errors that fail a socket"
_NO_ROUTE = "connects without a route"
# Not UDP's over IPv6: resolvers and browsers try that all day, to learn whether the host has IPv6.
_CONNECTS = ("tcp_v4_connect", "tcp_v6_connect", "__ip4_datagram_connect")
HOOKS = (
    # Its tracepoint comes only after a peer on this host has got the reset.
    Hook("tcp_send_active_reset", "before_reset", "sock", "resets that are sent"),
    Hook("tcp_receive_reset", "on_reset_received", "sock", "resets and refusals", is_tracepoint=True),
    Hook("inet_sk_error_report", "on_socket_error", "sock", _ICMP, is_tracepoint=True),
    Hook("icmp_unreach", "before_icmp_error", "sk_buff", _ICMP),
    Hook("icmpv6_notify", "before_icmp_error", "sk_buff", "ICMPv6 errors that fail a socket"),
    Hook("tcp_retransmit_timer", "before_timeout", "sock", "unanswered SYNs and stalls"),
    Hook("tcp_try_undo_loss", "before_recovery", "sock", "the ends of stalls"),
    Hook("tcp_send_probe0", "before_window_probe", "sock", "a peer's closed window"),
    Hook("tcp_send_dupack", "before_duplicate_ack", "sock", "a process that does not read"),
    Hook("inet_bhash2_reset_saddr", "before_unbinding", "sock", "connects that find no free port"),
    *(Hook(each, "before_connect", "sock", _NO_ROUTE) for each in _CONNECTS),
    *(Hook(each, "after_connect", "sock", _NO_ROUTE, at_return=True) for each in _CONNECTS),
)
