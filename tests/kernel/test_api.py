"""The Python API and the pytest plugin around a real collector."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pktrace

pytestmark = pytest.mark.quick_on("6.1")

ROOT = Path(__file__).resolve().parents[2]


def fates(trace):
    return [
        (each.flow.dport, each.verdict.kind, each.verdict.netns) for each in trace.packets if each.matched
    ]


def test_a_program_sees_its_packets_at_once_afterwards_and_in_the_recording(module_net, tmp_path):
    wanted = [(7000, "delivered", "server"), (7001, "dropped", "server")]
    with (
        module_net.server.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener,
        module_net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender,
        pktrace.trace("udp portrange 7000-7001", write=tmp_path / "kept") as trace,
    ):
        listener.bind(("", 7000))
        listener.settimeout(60)
        sender.sendto(b"x", ("10.0.2.2", 7000))
        listener.recv(1, socket.MSG_PEEK)
        assert fates(trace) == wanted[:1]  # though it is unread, and so still alive
        listener.recv(1)
        module_net.router.run("ip link add brief up type dummy")
        trace.expect("0 dev:brief")
        module_net.router.run("ip link del brief")
        sender.sendto(b"x", ("10.0.2.2", 7002))
        sender.sendto(b"x", ("10.0.2.2", 7001))
        drop = trace.wait_for(lambda packet: packet.flow.dport == 7001 and packet.verdict.reason, timeout=60)

    assert (drop.verdict.reason, drop.sender.pid) == ("NO_SOCKET", os.getpid())
    assert fates(trace) == fates(pktrace.read(tmp_path / "kept")) == wanted
    assert trace.complete
    assert (trace.findings[0].cause, trace.findings[0].examples) == ("no-socket", (drop.id,))
    assert [(each.flow.dport, each.outcome) for each in trace.conversations] == [
        (7000, "open"),
        (7001, "refused"),
    ]
    trace.expect("netns:router", "through:ip_forward", "not-through:tcp_v4_rcv")
    trace.select("udp port 7000").expect("1 delivered")
    with pytest.raises(AssertionError, match="no traced function"):
        trace.expect("not-through:ip_froward")
    trace.expect("0 dev:brief", "0 netns:host")
    with pytest.raises(AssertionError, match="no netns 'ruoter'"):
        trace.expect("0 netns:ruoter")


SUITE = """
import subprocess, pytest

def send(port):
    subprocess.run(["ip", "netns", "exec", "client", "bash", "-c", f"echo > /dev/udp/10.0.2.2/{port}"])

def ask():
    orphan = "(exec 3<>/dev/udp/10.0.2.2/7012; echo >&3; head -c1 <&3) &"
    subprocess.check_output(["ip", "netns", "exec", "client", "bash", "-c", orphan])

def flows(trace):
    packets = [each for each in trace.packets if each.matched]
    return [(min(each.flow.sport, each.flow.dport), each.legs[0].netns) for each in packets]

def ports(trace):
    return [packet.flow.dport for packet in trace.packets if packet.matched]

@pytest.mark.pktrace("udp port 7010")
def test_by_filter(packet_trace):
    send(7011)
    send(7010)
    assert ports(packet_trace) == [7010]

@pytest.mark.pktrace("udp", process=True)
def test_by_process(packet_trace):
    ask()
    assert flows(packet_trace) == [(7012, "client"), (7012, "server")]

@pytest.mark.pktrace("udp")
def test_of_any_process(packet_trace):
    ask()
    assert sorted(flows(packet_trace)) == [(7012, "client"), (7012, "server"), (7014, "server")]

@pytest.mark.pktrace("udp", netns="server")
def test_failing():
    send(7013)
    assert False
"""


def test_pytest_gives_each_test_its_packets_and_a_failure_its_story(module_net, tmp_path):
    module_net.warm_up()
    (tmp_path / "test_suite.py").write_text(SUITE)
    server = module_net.server.bound("10.0.2.2", 7012)
    server.settimeout(300)

    def answer_after_a_packet_of_our_own():
        for _ in range(2):
            question = server.recvfrom(9)
            module_net.server.send("10.0.1.2", 7014)
            server.sendto(*question)

    threading.Thread(target=answer_after_a_packet_of_our_own, daemon=True).start()
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-ppktrace.pytest_plugin"]
    done = subprocess.run(
        [*argv, "--pktrace-required", "--junitxml=results"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert "1 failed, 3 passed" in done.stdout, done.stdout + done.stderr
    [failure] = ElementTree.parse(tmp_path / "results").iter("failure")
    assert "10.0.2.2:7013" in failure.text
    assert "DROPPED in server" in failure.text
    assert "UDP port 7013" in failure.text.split("1 finding\n")[1]
    assert "10.0.2.2:7012" not in failure.text
