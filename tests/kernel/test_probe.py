"""pktrace probe: its stories through the command line, and its sending with a socket as the witness."""

import contextlib
import json
import socket

import pytest

from pktrace.errors import UsageError
from pktrace.probe.craft import craft, is_routed
from pktrace.probe.sender import Sender
from pktrace.probe.text import parse_packet
from tests.kernel.support import pktrace

pytestmark = pytest.mark.quick_on("6.1")


def probe(*arguments, code=0, findings=()):
    """The probe, and the other packets."""
    result = pktrace("probe", "--json", "--duration", "60", *arguments)
    assert result.returncode == code, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    packets = [record for record in records if record["type"] == "packet"]
    [sent] = [packet for packet in packets if packet["matched"]]
    assert records[-1]["stop_reason"] == "probe"
    assert [record["cause"] for record in records if record["type"] == "finding"] == list(findings)
    return sent, [packet for packet in packets if packet is not sent]


def fate(packet):
    return packet["verdict"]["kind"], packet["verdict"]["netns"]


def answers(packets, cause):
    return [packet for packet in packets if {"kind": "answers", "id": cause["id"]} in packet["links"]]


def test_a_syn_is_delivered_and_answered_and_leaves_no_connection(module_net):
    with module_net.server.socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
        listener.bind(("", 80))
        listener.listen()
        module_net.warm_up()
        text = 'IP(dst="10.0.2.2")/TCP(dport=80, flags="S")'
        syn, others = probe(
            text,
            "--netns",
            "client",
            "--expect",
            "1 delivered",
            "--expect",
            "no-drops",
            "--expect",
            "no-findings",
        )
        assert module_net.server.run("ss -Htn state syn-recv") == ""

    assert (syn["flow"]["src"], fate(syn)) == ("10.0.1.2", ("delivered", "server"))
    [syn_ack] = answers(others, syn)
    assert (syn_ack["flow"]["sport"], syn_ack["verdict"]["netns"]) == (80, "client")
    assert len(answers(others, syn_ack)) == len(others) - 1 == 1  # the reset


def test_an_injected_packet_meets_the_firewall_of_the_device_that_it_arrives_on(module_net):
    module_net.router.nft("""
        table inet probe {
            chain forward { type filter hook forward priority 0; iifname left udp dport 7020 reject; }
        }""")
    text = 'IP(src="10.0.1.2", dst="10.0.2.2")/UDP(dport=7020)'
    sent, others = probe(
        text,
        "--netns",
        "router",
        "--inject",
        "left",
        "--expect",
        "delivered",
        code=1,
        findings=["firewall-rule"],
    )

    assert {hop["netns"] for hop in sent["hops"]} - {None} == {"router"}
    assert next(hop["dev"] for hop in sent["hops"] if hop["dev"]) == "left"
    assert (fate(sent), sent["verdict"]["rule"]["table"]) == (("dropped", "router"), "probe")
    assert [packet["flow"]["proto"] for packet in answers(others, sent)] == ["icmp"]


@pytest.mark.long
def test_an_ipv6_echo_request_gets_its_reply(module_net):
    module_net.warm_up("fd00:2::2")
    request, others = probe('IPv6(dst="fd00:2::2")/ICMPv6EchoRequest()', "--netns", "client")

    assert fate(request) == ("delivered", "server")
    assert [packet["flow"]["src"] for packet in others] == ["fd00:2::2"]
    assert answers(others, request) == others


@pytest.mark.long
def test_a_probe_that_leaves_and_gets_no_answer_says_so_live_and_in_its_recording(module_net, tmp_path):
    module_net.router.run("ip link add void up type dummy")
    module_net.router.run("ip address add 10.0.9.1/24 dev void")
    options = ("--brief", "--expect", "no-findings")
    live = pktrace(
        "probe", 'IP(dst="10.0.9.2")/TCP()', "--netns", "client", "-w", str(tmp_path / "r"), *options
    )

    for result in (live, pktrace("report", str(tmp_path / "r"), *options)):
        text = " ".join(result.stdout.split())
        assert result.returncode == 1, result.stderr
        assert "10.0.9.2:80 got no answer" in text and "left router through void" in text
        assert "would not have matched" not in text


def send(text, netns, device=None, inbound=False):
    layers = parse_packet(text)
    with contextlib.closing(Sender(netns, device, inbound=inbound)) as sender:
        frame = craft(layers, sender)
        sender.prepare(frame, routed=is_routed(layers, inbound=inbound))
        sender.send(frame)


@pytest.mark.parametrize(
    ("start", "place", "source"),
    [
        ('IP(dst="10.0.2.2")', ("client",), "::ffff:10.0.1.2"),
        ('IP(src="10.0.1.3", dst="10.0.2.2")', ("client", "eth0"), "::ffff:10.0.1.3"),
        ('IPv6(dst="fd00:2::2")', ("/run/netns/client",), "fd00:1::2"),
        ('Ether(dst="ff:ff:ff:ff:ff:ff")/IP(dst="10.0.2.255")', ("router", "right"), "::ffff:10.0.2.1"),
        ('IP(src="10.0.1.2", dst="10.0.2.2")', ("router", "left", True), "::ffff:10.0.1.2"),
        ('IPv6(src="fd00:1::2", dst="fd00:2::2")', ("server", "eth0", True), "fd00:1::2"),
    ],
)
def test_the_packet_reaches_a_socket_and_no_device_changes(module_net, start, place, source):
    def links():
        return [each.run("ip -d link") for each in (module_net.router, module_net.server)]

    with module_net.server.socket(socket.AF_INET6, socket.SOCK_DGRAM) as listener:
        listener.bind(("::", 7021))
        listener.settimeout(60)
        before = links()
        send(f'{start}/UDP(dport=7021)/"hello"', *place)
        data, (address, *_) = listener.recvfrom(99)

    assert (data, address, links()) == (b"hello", source, before)


@pytest.mark.parametrize(
    ("text", "netns", "complaint"),
    [
        ('IP(dst="10.0.2.2")/("x" * 2000)', "client", "MTU"),
        ('IPv6(dst="fe80::1")', "client", "Add --dev"),
        ('IP(dst="10.0.3.2")', "router", "ip -n router route get 10.0.3.2"),
        ('IP(dst="10.0.2.2")', "/dev/null", "network namespace"),
    ],
)
def test_what_the_kernel_makes_no_packet_of_is_explained(module_net, text, netns, complaint):
    with pytest.raises(UsageError, match=complaint):
        send(text, netns)
