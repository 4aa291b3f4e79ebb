"""Transparent proxies. They need both a rule that picks their socket, and a route that keeps the packet."""

from __future__ import annotations

from pktrace.model import Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import DROP, NO_REASON, Cause, Consulted, Diagnosis, Evidence
from pktrace.subsystems.framework.rules import describes, explains
from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.routing import decision_on_arrival
from pktrace.subsystems.transport.sockets import NO_SOCKET

_RULES = Consulted("nft_tproxy_eval tproxy_tg4_v0 tproxy_tg4_v1 tproxy_tg6_v1")
HAS_SOCKET = Evidence(DROP, socket_family="skb.sk.sk_family")

NOT_KEPT = Cause(
    "tproxy-not-local",
    "because it was routed past its transparent proxy",
    "A TPROXY rule gave it a socket, but no routing rule leads its mark {mark} to a route of type local.",
    "{ip} rule show; {ip} route show table all type local",
)
UNCLAIMED = NO_SOCKET.variant(
    "transparent-proxy",
    "{dst} is not an address of {netns}. The route {route} in {where} keeps it for a transparent proxy, "
    "but {why}.",
    "ss -lntup; {ip} rule show",
    headline="because no transparent proxy took it",
)


def _met_a_rule(case: Case) -> bool:
    return case.latest(_RULES, case.netns_hop) is not None


def unclaimed(case: Case) -> Diagnosis | None:
    """For a packet that found no socket."""
    decision = decision_on_arrival(case) if case.mark else None
    if not decision or not decision.route or decision.route.type != "local":
        return None
    if decision.route.table == "local" or fib.local_type(case, case.flow.dst) != "":
        return None
    why = "no socket was assigned to it"
    if _met_a_rule(case):
        why = "its TPROXY rule left it without a socket: the proxy must listen there with IP_TRANSPARENT"
    return UNCLAIMED(route=decision.route, where=decision.where, why=why)


@explains(near="ip_forward ip6_forward ip_error", reasons=f"{NO_REASON} IP_INADDRERRORS", rank=-1)
def on_its_way_past_the_proxy(case: Case) -> Diagnosis | None:
    """The kernel forwards no packet that has a socket, so turning forwarding on would not help."""
    if (
        case.place in ("ip_forward", "ip6_forward", "ip_error")
        and _met_a_rule(case)
        and case.last(HAS_SOCKET)
    ):
        return NOT_KEPT(mark=f"{case.mark:#x}")
    return None


@describes(near="tcp_conn_request __udp_enqueue_schedule_skb")
def to_a_proxy(case: Case, verdict: Verdict) -> Verdict | None:
    if not _met_a_rule(case) or not verdict.socket or verdict.socket.port == case.flow.dport:
        return None
    text = case.say("A TPROXY rule gave it to this socket, so a listener on {port} does not get it.")
    return verdict._replace(explanation=f"{text} {verdict.explanation}".strip())
