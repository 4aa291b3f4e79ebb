"""Who is bound to the port of a packet that no socket took, and why that one did not get it."""

from __future__ import annotations

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Cause, Diagnosis
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.groups import is_multicast
from pktrace.subsystems.ip.routing import arrival_device, redirections
from pktrace.subsystems.netfilter import tproxy
from pktrace.subsystems.transport import bindings
from pktrace.subsystems.transport.bindings import Binding
from pktrace.subsystems.transport.sockets import NO_SOCKET

_ANY = ("0.0.0.0", "::")
_MAX_OTHER_PORTS = 8
_LISTENS = "{owner} listens on {proto} {port} in {netns}"

CLOSED_PORT = NO_SOCKET.variant(
    "closed-port", "No socket took it, and a moment later none was bound to {proto} {port} in {netns}."
)
NO_LISTENER = NO_SOCKET.variant("no-listener", "Nothing listens on {proto} {port} in {netns}.")
OTHER_NAMESPACE = NO_SOCKET.variant(
    "other-namespace",
    "Nothing listens on {proto} {port} in {netns}. {owner} does in another network namespace, {there}.",
)
OTHER_FAMILY = NO_SOCKET.variant(
    "other-family",
    _LISTENS + ", but only for {family}, on {addresses}.",
    headline="because the port's socket is for {family}",
)
OTHER_ADDRESS = NO_SOCKET.variant(
    "other-address",
    _LISTENS + ", but only on {addresses}, not on {dst}.",
    headline="because no socket listens on that address",
)
OTHER_PEER = NO_SOCKET.variant(
    "other-peer",
    "{owner} has {proto} {port} in {netns}, but is connected to {peer}, "
    "and this came from {src} port {sport}.",
    "ss -anup",
    headline="because the port's socket is connected to another peer",
)
OTHER_DEVICE = NO_SOCKET.variant(
    "other-device",
    _LISTENS + ", but is bound to {device}, and this came in on {dev}.",
    headline="because no socket listens on that device",
)
OUTSIDE_THE_VRF = NO_SOCKET.variant(
    "outside-vrf",
    _LISTENS + ", but outside VRF {vrf}, to which {dev} belongs. "
    "Bind it to {vrf}, or run `sysctl -w {setting}=1`.",
    "ss -lntup; sysctl {setting}",
    headline="because no socket listens in VRF {vrf}",
)
BOUND_SINCE = NO_SOCKET.variant(
    "bound-since", _LISTENS + " a moment later, so it had probably not yet started to."
)
_NEAREST_FIRST = (
    BOUND_SINCE,
    NO_SOCKET,
    OUTSIDE_THE_VRF,
    OTHER_DEVICE,
    OTHER_PEER,
    OTHER_ADDRESS,
    OTHER_FAMILY,
)


def _obstacle(case: Case, socket: Binding) -> Cause:
    """What keeps this socket from getting the packet; NO_SOCKET if that cannot be told."""
    flow, may_be_dual = case.flow, socket.address == "::" and not socket.ipv6_only
    if (":" in socket.address) != case.is_ipv6 and not may_be_dual:
        return OTHER_FAMILY
    if socket.peer and socket.peer != (flow.src, flow.sport):
        return OTHER_PEER
    if socket.address not in (*_ANY, flow.dst):
        return OTHER_ADDRESS
    dev = arrival_device(case)
    may_be_ipv6_only = may_be_dual and not case.is_ipv6 and socket.ipv6_only is None
    if may_be_ipv6_only or (vrf := case.ask(fib.vrf_of, dev)) is None:
        return NO_SOCKET
    if socket.device not in (None, "", dev, vrf.name):
        return OTHER_DEVICE
    # Even if its device is unknown, a socket in the VRF would have got the packet.
    if vrf.name and not socket.device and case.ask(fib.net_setting, f"ipv4/{flow.proto}_l3mdev_accept") == 0:
        return OUTSIDE_THE_VRF
    return NO_SOCKET if socket.device is None or is_multicast(flow.dst) else BOUND_SINCE


def _by_the_nearest(case: Case, sockets: list[Binding]) -> Diagnosis:
    obstacles = [_obstacle(case, each) for each in sockets]
    cause = min(obstacles, key=_NEAREST_FIRST.index)
    alike = [each for each, obstacle in zip(sockets, obstacles) if obstacle is cause]
    socket, dev = alike[0], arrival_device(case)
    vrf = case.ask(fib.vrf_of, dev) if cause is OUTSIDE_THE_VRF else None
    return cause(
        owner=socket.owner,
        addresses=", ".join(dict.fromkeys(each.address for each in alike if each.owner == socket.owner)),
        family="IPv4" if case.is_ipv6 else "IPv6",
        peer=socket.peer and f"{socket.peer[0]} port {socket.peer[1]}",
        sport=case.flow.sport,
        device=socket.device,
        dev=dev,
        vrf=vrf and vrf.name,
        setting=f"net.ipv4.{case.flow.proto}_l3mdev_accept",
    )


def _by_the_host(case: Case) -> Diagnosis | None:
    proto, port = case.flow.proto, case.flow.dport
    if not (here := case.ask(bindings.bound_ports, proto)):
        return None
    if port in here.ports:
        found = case.ask(bindings.sockets_on_port, proto, port)
        return _by_the_nearest(case, found.sockets) if found and found.sockets else None
    elsewhere = case.ask(bindings.ports_bound_elsewhere, proto)
    # A broadcast or multicast reaches those who want it as well as those who do not.
    if elsewhere and port in elsewhere.ports and case.reason != NO_REASON:
        found = case.ask(bindings.sockets_elsewhere, proto, port)
        if found and found.sockets:
            return OTHER_NAMESPACE(owner=found.sockets[0].owner, there=found.sockets[0].netns)
    return (NO_LISTENER if proto == "tcp" else CLOSED_PORT)()


def _original_destination(case: Case, cause: Cause) -> str:
    for _, called, _ in redirections(case):
        return f"It was sent to {called.dst} port {called.dport}, and translated.{_other_ports(case, cause)}"
    return ""


def _other_ports(case: Case, cause: Cause) -> str:
    """A translation to the wrong port is a common mistake, and the right one is among these."""
    if cause not in (NO_LISTENER, CLOSED_PORT, OTHER_NAMESPACE):
        return ""
    here = case.ask(bindings.bound_ports, case.flow.proto)
    if not here or not 0 < len(here.ports) <= _MAX_OTHER_PORTS:
        return ""
    ports = ", ".join(map(str, here.ports))
    return f" Where it arrived, the only open {'port is' if len(here.ports) == 1 else 'ports are'} {ports}."


@explains(reasons=f"NO_SOCKET {NO_REASON}", rank=1)
def for_lack_of_a_listener(case: Case) -> Diagnosis | None:
    if case.reason == NO_REASON and case.place not in NO_SOCKET.places:
        return None
    if case.flow.proto not in ("tcp", "udp") or case.flow.dport is None:
        return None
    if not (found := tproxy.unclaimed(case) or _by_the_host(case)):
        return None
    return found._replace(inferred=case.reason == NO_REASON, more=_original_destination(case, found.cause))
