"""connect and send calls that fail before there is a packet."""

from __future__ import annotations

import os

from pktrace.abi import CALL_HAS_MESSAGE, CALL_HAS_SOCKET, CALL_IS_HOOK
from pktrace.subsystems.case import Case
from pktrace.subsystems.declarations import Cause, Diagnosis, Evidence
from pktrace.subsystems.rules import explains

CGROUP_HOOK = "__cgroup_bpf_run_filter_sock_addr"
# How each one's first two arguments lead to the socket, which evidence calls `sock`, and the address.
SITES = {
    "tcp_v4_connect": 0,
    "tcp_v6_connect": 0,
    "inet_dgram_connect": CALL_HAS_SOCKET,
    "inet_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE,
    "inet6_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE,
    "security_socket_connect": CALL_HAS_SOCKET | CALL_IS_HOOK,
    "security_socket_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE | CALL_IS_HOOK,
    CGROUP_HOOK: CALL_IS_HOOK,
}
CGROUP_CALL = Evidence(CGROUP_HOOK, hook="atype")

FAILED = Cause("call-failed", "", "{error}.", "{ip} route get {dst}", vague=True)


def name_of(case: Case) -> str | None:
    """None for a call that is not about sending, such as a bind that the cgroup's hook has refused."""
    site = case.functions[0] if case.functions else ""
    if site == CGROUP_HOOK:
        site = str(seen.hook).lower() if (seen := case.last(CGROUP_CALL)) else ""
    return "connect" if "connect" in site else "sendto" if "sendmsg" in site else None


@explains(calls=True, rank=9)
def for_its_errno(case: Case) -> Diagnosis:
    return FAILED(inferred=False, error=os.strerror(case.error))
