"""What is said of sockets and routes when the host gives no answer, or one that came too late."""

import errno

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from pktrace.subsystems.ip import fib
from pktrace.subsystems.ip.fib import Route, Routes, RoutingRule, RoutingRules, Vrf
from pktrace.subsystems.link import links
from pktrace.subsystems.transport import bindings
from pktrace.subsystems.transport.bindings import Binding, Bindings, Ports
from tests.unit.streams import verdict_of

LINK = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
FRAME = bytes(LINK / IP(src="10.0.1.2", dst="10.0.2.2") / UDP(sport=1000, dport=80))


def without_socket(answers):
    return verdict_of("ip_rcv udp_rcv", ("NO_SOCKET", "udp_rcv"), frame=FRAME, answers=answers)


@pytest.mark.parametrize("answers", [{}, {(bindings.bound_ports, "udp"): Ports([80])}])
def test_a_port_is_not_called_closed_unless_the_host_said_so(answers):
    verdict = without_socket(answers)
    assert (verdict.cause, verdict.subcause) == ("no-socket", None)
    assert "Nothing" not in verdict.explanation


@pytest.mark.parametrize(("device", "subcause"), [("", "bound-since"), (None, None)])
def test_a_socket_that_fits_was_bound_since_unless_its_device_is_unknown(device, subcause):
    sockets = [Binding("127.0.0.1", 80, inode=1, device=""), Binding("0.0.0.0", 80, inode=2, device=device)]
    answers = {
        (bindings.bound_ports, "udp"): Ports([80]),
        (bindings.sockets_on_port, "udp", 80): Bindings(sockets),
        (fib.vrf_of, "eth0"): Vrf(),
    }
    assert without_socket(answers).subcause == subcause


@pytest.mark.parametrize(
    ("kind", "subcause"), [("blackhole", "by-route"), ("prohibit", None), ("unicast", None)]
)
def test_a_route_is_named_only_if_it_gives_the_error_that_the_packet_met(kind, subcause):
    answers = {
        (fib.routing_rules, 4): RoutingRules([RoutingRule(32766, "lookup", "main")]),
        (fib.routes_to, "10.0.2.2"): Routes([Route("main", kind, "default", 0)]),
    }
    drop = ("NOT_SPECIFIED", "ip_error")
    verdict = verdict_of("ip_rcv ip_error", drop, route_error=errno.EINVAL, frame=FRAME, answers=answers)
    assert (verdict.cause, verdict.subcause) == ("blackhole-route", subcause)


@pytest.mark.parametrize(
    "output", [None, "", "Error", "7", "[7]", "[{}]", '[{"dst": "x/y", "priority": []}]']
)
def test_odd_output_of_ip_is_no_answer(monkeypatch, output):
    monkeypatch.setattr(links, "run_tool", lambda *_: output)
    assert (fib.routing_rules.ask(4), fib.routes_to.ask("10.0.2.2")) == (None, None)


def test_a_listener_that_was_gone_before_ss_ran_is_still_outside_the_vrf():
    answers = {
        (bindings.bound_ports, "udp"): Ports([80]),
        (bindings.sockets_on_port, "udp", 80): Bindings([Binding("0.0.0.0", 80, inode=1, device=None)]),
        (fib.vrf_of, "eth0"): Vrf("blue", "10"),
        (fib.net_setting, "ipv4/udp_l3mdev_accept"): 0,
    }
    assert without_socket(answers).subcause == "outside-vrf"


@pytest.mark.parametrize(
    ("place", "kind"),
    [("sk_stream_kill_queues", "consumed"), ("inet_sock_destruct", "consumed"), ("ip_forward", "dropped")],
)
def test_what_lay_in_a_socket_before_the_trace_began_is_no_drop_when_that_is_closed(place, kind):
    assert verdict_of("kfree_skb", drop=("NOT_SPECIFIED", place)).kind == kind
