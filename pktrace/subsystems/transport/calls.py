"""connect and send calls that fail before there is a packet."""

from __future__ import annotations

import errno
import os

from pktrace.abi import CALL_HAS_MESSAGE, CALL_HAS_SOCKET, CALL_IS_HOOK
from pktrace.subsystems.core import security
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import Cause, Diagnosis, Evidence, question
from pktrace.subsystems.framework.rules import explains, routine
from pktrace.subsystems.ip import fib, routing
from pktrace.subsystems.link.links import ODD_OUTPUT
from pktrace.subsystems.transport import cgroup
from pktrace.subsystems.transport.sockets import FILTERED

# How each one's first two arguments lead to the socket, which evidence calls `sock`, and the address.
SITES = {
    "tcp_v4_connect": 0,
    "tcp_v6_connect": 0,
    "inet_dgram_connect": CALL_HAS_SOCKET,
    "inet_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE,
    "inet6_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE,
    "security_socket_connect": CALL_HAS_SOCKET | CALL_IS_HOOK,
    "security_socket_sendmsg": CALL_HAS_SOCKET | CALL_HAS_MESSAGE | CALL_IS_HOOK,
    cgroup.CALL_HOOK: CALL_IS_HOOK,
}
_SENDS = "inet_sendmsg inet6_sendmsg"
SOCKET = Evidence(
    f"tcp_v4_connect tcp_v6_connect inet_dgram_connect {_SENDS}",
    uid="sock.sk_uid.val",
    bound_ifindex="sock.sk_bound_dev_if",
    may_broadcast="sock.sk_flags & 0x40",
)
MESSAGE = Evidence(_SENDS, size="size")
DATAGRAM_CONNECT = Evidence("inet_dgram_connect", nonblocking="flags & 0x800")
# Set once there is a route and a source address, before a port is chosen.
ROUTED = Evidence("tcp_v6_connect", gso_type="sock.sk_gso_type")

_ROUTING_ERRORS = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL)
_MAX_IP_LENGTH = 0xFFFF
# Resolvers sort addresses by connecting to port 0, 9 or 65535, or to the port that TCP is about to use.
TRIAL_PORTS = (0, 9, 65535, 22, 80, 443)
_PINGS_PORT = 1025  # ping gives up if it cannot connect to this

FAILED = Cause("call-failed", "", "{error}.", routing.SHOW_ROUTES, vague=True)
NO_FREE_PORT = Cause(
    "no-free-port",
    "for lack of a free port",
    "Every local port is taken for connections to {dst} {port}, perhaps by those in TIME-WAIT.",
    "sysctl net.ipv4.ip_local_port_range net.ipv4.tcp_tw_reuse; ss -s",
)
PORT_TAKEN = NO_FREE_PORT.variant(
    "bound-port",
    "The socket is bound to port {sport}, which already has a connection to {dst} {port}, "
    "perhaps in TIME-WAIT.",
    "ss -tan sport = :{sport}",
)
NO_SOURCE = Cause(
    "no-source-address",
    "for lack of a source address",
    "{netns} has no address from which to reach {dst}. One that is still tentative does not count.",
    "{ip} address show",
)
SOURCE_GONE = NO_SOURCE.variant("gone", "The socket is bound to {src}, which is not an address of {netns}.")
LOOPBACK_SOURCE = NO_SOURCE.variant(
    "loopback", "The socket is bound to {src}, which cannot be the source of a packet that leaves on {dev}."
)
NO_SCOPE = routing.NO_ROUTE.variant(
    "no-scope",
    "{dst} is link-local, and the call names no device. Write the address as {dst}%DEVICE.",
    "ip -6 address show scope link",
)
BROADCAST = Cause(
    "broadcast-not-allowed",
    "because the socket may not broadcast",
    "{dst} is a broadcast address, and the program has not set SO_BROADCAST.",
    "ip route show table local",
)
OVER_THE_MTU = routing.TOO_BIG.variant(
    "over-path-mtu",
    "With its headers the message has {length} bytes, and the MTU of the path to {dst} is {limit}.",
)
OVER_ANY_DATAGRAM = routing.TOO_BIG.variant(
    "over-datagram-limit", "The message has {size} bytes, and a datagram holds at most {limit}."
)
SECURITY_MODULE = FILTERED.variant(
    "security-module",
    "A security module refused the call: AppArmor, SELinux, Landlock, or a BPF program on its hook.",
    "host: {denials}",
    headline="by a security module",
)


@question(int)
def path_mtu(address: str, mark: int) -> int | None:
    try:
        [route] = fib.ip_json("route", "get", address, "mark", str(mark))
        learned = (metrics["mtu"] for metrics in route.get("metrics", ()) if "mtu" in metrics)
        return int(next(learned, 0) or fib.ip_json("link", "show", "dev", route["dev"])[0]["mtu"])
    except ODD_OUTPUT:
        return None


def name_of(case: Case) -> str | None:
    """None for a call that is not about sending, such as a bind that the cgroup's hook has refused."""
    site = case.functions[0] if case.functions else ""
    if site == cgroup.CALL_HOOK:
        site = str(seen.hook).lower() if (seen := case.last(cgroup.AT_CALL)) else ""
    return "connect" if "connect" in site else "sendto" if "sendmsg" in site else None


@explains(calls=True, near="security_socket_connect security_socket_sendmsg")
def by_a_security_module(case: Case) -> Diagnosis:
    label = case.trail.sender and case.ask(security.security_label, case.trail.sender.pid)
    more = f"The process is confined as {label}." if label and security.confines(label) else ""
    return SECURITY_MODULE(inferred=False, more=more, denials=security.denials(case))


@explains(calls=True, near=" ".join(SOCKET.functions.exact), needs=[SOCKET])
def for_its_route(case: Case) -> Diagnosis | None:
    """A send also fails like this to report an ICMP error, so it needs the host's routes to agree."""
    if case.error not in _ROUTING_ERRORS or not (socket := case.last(SOCKET)):
        return None
    flow, error, connects = case.flow, case.error, name_of(case) == "connect"
    if error == errno.EINVAL and connects and not socket.bound_ifindex and routing.is_link_local(flow.dst):
        return NO_SCOPE()
    may_lack_flag = error == errno.EACCES and not (
        case.is_ipv6 or socket.may_broadcast or flow.proto == "tcp"
    )
    if may_lack_flag and (flow.dst == "255.255.255.255" or fib.local_type(case, flow.dst) == "broadcast"):
        return BROADCAST()
    decision = None  # a socket's device restricts the lookup in ways that `decide` does not know
    if not socket.bound_ifindex:
        decision = fib.decide(case, fib.Lookup(flow, iif="lo", mark=case.mark, uid=socket.uid))
    if decision and decision.error == error:
        return routing.refusal(error, decision)
    if decision and decision.route and not decision.error:
        return _for_its_source(case, decision.route)
    if connects and error in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        bound = "The socket is bound to a device or VRF, so only its routes count."
        return routing.refusal(error, None)._replace(more=bound if socket.bound_ifindex else "")
    return None


def _for_its_source(case: Case, route: fib.Route) -> Diagnosis | None:
    src = case.flow.src or ""
    if case.is_ipv6 or src == "0.0.0.0" or route.type != "unicast":
        return None
    if case.error == errno.EINVAL and src.startswith("127.") and route.devices not in ([], ["lo"]):
        return LOOPBACK_SOURCE(dev=route.devices[0])
    return SOURCE_GONE() if case.error == errno.ENETUNREACH and fib.local_type(case, src) == "" else None


@explains(calls=True, near=" ".join(SOCKET.functions.exact))
def for_lack_of_an_address_or_port(case: Case) -> Diagnosis | None:
    if case.error != errno.EADDRNOTAVAIL:
        return None
    if case.flow.proto != "tcp":
        return NO_SOURCE() if case.is_ipv6 else None
    if case.is_ipv6 and not ((seen := case.last(ROUTED)) and seen.gso_type):
        return NO_SOURCE() if seen else None
    return PORT_TAKEN(sport=case.flow.sport) if case.flow.sport else NO_FREE_PORT()


@explains(calls=True, near=_SENDS, needs=[MESSAGE])
def for_its_size(case: Case) -> Diagnosis | None:
    if case.error != errno.EMSGSIZE or case.flow.proto not in ("udp", "icmp", "icmpv6"):
        return None
    if not (seen := case.last(MESSAGE)):
        return None
    transport = 8 if case.flow.proto == "udp" else 0  # an ICMP message includes its header
    limit = _MAX_IP_LENGTH - transport - (0 if case.is_ipv6 else 20)
    if seen.size > limit:
        return OVER_ANY_DATAGRAM(size=seen.size, limit=limit)
    length = seen.size + transport + (40 if case.is_ipv6 else 20)
    mtu = case.ask(path_mtu, case.flow.dst, case.mark)
    return OVER_THE_MTU(mtu=mtu, length=length, limit=mtu) if mtu and length > mtu else None


@explains(calls=True, rank=9)
def for_its_errno(case: Case) -> Diagnosis:
    may_relay = case.functions[0] in MESSAGE.functions and case.error != errno.EINVAL
    more = "A send can fail like this to report an ICMP error about an earlier packet." if may_relay else ""
    return FAILED(inferred=False, error=os.strerror(case.error), more=more)


@routine
def tried_an_address(case: Case, diagnosis: Diagnosis) -> bool:
    """A resolver connects a UDP socket to learn which addresses are reachable, and sends nothing.

    The call is the same as a real client's. It counts as a trial if the port is not one for UDP, or if a
    blocking socket, as glibc's is, finds that there is no IPv6. The connection that follows is not routine.
    """
    if not case.error or case.flow.proto != "udp" or not (seen := case.last(DATAGRAM_CONNECT)):
        return False
    if case.flow.dport in TRIAL_PORTS:
        return True
    lacks_ipv6 = case.is_ipv6 and diagnosis.cause in (routing.NO_ROUTE, routing.NO_TABLE_HAS_ONE, NO_SOURCE)
    return lacks_ipv6 and not seen.nonblocking and case.flow.dport not in (53, _PINGS_PORT)
