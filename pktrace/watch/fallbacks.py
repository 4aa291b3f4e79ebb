"""The connects that fail on healthy hosts, because a name has several addresses and one is enough."""

from __future__ import annotations

import ipaddress
import socket

from pktrace import abi
from pktrace.findings.evidence import SECOND
from pktrace.model import SocketFailure
from pktrace.subsystems.transport.calls import TRIAL_PORTS
from pktrace.watch.hooks import FailureHooks

_DNS_PORT = 53
_TOGETHER_NS = SECOND  # a client tries the next address at once, or races the two with a short lead


def is_to_loopback(failure: SocketFailure) -> bool:
    return ipaddress.ip_address(failure.flow.dst or "::").is_loopback


def is_spare(failure: SocketFailure, hooks: FailureHooks, *, is_in_use: bool) -> bool:
    """Whether it only tried an address, or its process's connect over the other IP version says more.

    `is_in_use`: the host has been connected to that address, so something has broken.
    """
    event, is_ipv6 = failure.socket, ":" in (failure.flow.dst or "")
    lacks_a_route = event.what == abi.FAILURE_NO_ROUTE
    if event.protocol == socket.IPPROTO_UDP:
        # A resolver that means to ask does not block. Others, such as haproxy, only test the route.
        tests_a_name_server = event.peer_port == _DNS_PORT and bool(event.shape & abi.SHAPE_BLOCKING)
        return lacks_a_route and (event.peer_port in TRIAL_PORTS or tests_a_name_server)
    is_refused = event.what == abi.FAILURE_RESET_RECEIVED and event.shape & abi.SHAPE_CONNECTING
    is_common = lacks_a_route or (is_refused and (is_ipv6 or is_to_loopback(failure)))
    if is_in_use or not event.pid or not is_common:
        return False
    other = hooks.attempt(event.pid, event.peer_port, is_ipv6=not is_ipv6)
    if not other or other.time < event.time - _TOGETHER_NS:
        return False
    if lacks_a_route:
        return is_ipv6 or other.failure != abi.FAILURE_NO_ROUTE
    return not other.failure
