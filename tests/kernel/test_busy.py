"""A narrow filter on a busy host, whose CPUs really run in parallel and take packets in interrupts."""

import contextlib
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.kernel.answers import SERVER
from tests.kernel.support import SERIES, WAKER, brief, functions, pktrace, wait_until

pytestmark = pytest.mark.parallel
PORT, PACKETS, RUNS = 7000, 300, 10
BACKENDS = {
    "7.3": ["tracing-multi", "kprobe-multi"],
    "6.12": ["kprobe-multi", "trampoline"],
    "6.1": ["trampoline"],
}

CONNECTIONS = f"""
import socket, sys, time
listener, end = socket.create_server(("{SERVER}", 9090)), time.monotonic() + 1500
import ctypes, os
assert ctypes.CDLL(None).setns(os.open("/run/netns/client", os.O_RDONLY), 0) == 0
while time.monotonic() < end:
    with socket.create_connection(("{SERVER}", 9090)) as client, listener.accept()[0] as server:
        client.send(b"?"); server.send(server.recv(1)); client.recv(1)
"""
# Datagrams, segments and pings in turn.
HEALTHY = f"""
import ctypes, os, signal, socket, struct, sys
receiver = socket.socket(type=socket.SOCK_DGRAM); receiver.bind(("{SERVER}", {PORT}))
listener = socket.create_server(("{SERVER}", {PORT}))
assert ctypes.CDLL(None).setns(os.open("/run/netns/client", os.O_RDONLY), 0) == 0
sender, raw = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_RAW, proto=1)
client = socket.create_connection(("{SERVER}", {PORT})); server = listener.accept()[0]
for pid in sys.argv[1:]: os.kill(int(pid), signal.SIGCONT)
client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
for first in range(0, {PACKETS} // 4, 5):
    for number in range(first, first + 5):
        sender.sendto(b"x", ("{SERVER}", {PORT})); client.send(b"x")
        sender.sendto(b"x", ("{SERVER}", {PORT}))
        raw.sendto(struct.pack(">HHHH", 0x800, 0xF7F8 - number, 7, number), ("{SERVER}", 0))
    for _ in range(5):
        receiver.recv(1); server.recv(1); receiver.recv(1); raw.recv(100)
for pid in sys.argv[1:]: os.kill(int(pid), signal.SIGSTOP)
"""


@pytest.fixture(scope="module")
def busy(module_net):
    net = module_net
    net.warm_up()
    # A neighbour that goes stale adds hops for a while, which the other packets would seem to lack.
    for namespace in (net.client, net.router, net.server):
        for each in json.loads(namespace.run("ip -j -4 neigh")):
            namespace.run(f"ip neigh change {each['dst']} dev {each['dev']} nud permanent")
    for namespace, devices in (("client", "eth0"), ("router", "left right"), ("server", "eth0")):
        steer = f"for each in {devices}; do echo 3 > /sys/class/net/$each/queues/rx-0/rps_cpus; done"
        subprocess.run(["ip", "netns", "exec", namespace, "sh", "-ec", steer], check=True)
    with contextlib.ExitStack() as stack:

        def start(namespace, *command):
            with namespace.entered():
                process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        start(net.server, "iperf3", "-s", "-B", SERVER)
        wait_until(lambda: ":5201" in net.server.run("ss -Hltn"))
        background = [
            start(net.client, "iperf3", "-c", SERVER, "-t", "1500"),
            start(net.server, sys.executable, "-S", "-c", CONNECTIONS),
            *(start(net.server, sys.executable, "-S", "-c", WAKER, cpu, "0.0005") for cpu in "01"),
        ]
        # They pause while pktrace starts and ends, which would take minutes beside them.
        wait_until(lambda: net.server.run("ss -Htn state established sport 5201").count("\n") == 2)
        for each in background:
            each.send_signal(signal.SIGSTOP)
        yield [str(each.pid) for each in background]
        assert [each.poll() for each in background] == [None] * len(background)


@pytest.fixture
def backend(request):
    if request.param == "trampoline" and not Path("/dev/pktrace").exists():
        subprocess.run(["sh", "-ec", 'insmod "$PKTRACE_KMOD"'], check=True)
    return request.param


def trace(backend, background):
    command = ["ip", "netns", "exec", "server", sys.executable, "-S", "-c", HEALTHY, *background]
    result = pktrace(
        "--backend",
        backend,
        "--json",
        "--expect",
        "delivered",
        f"port {PORT} or icmp",
        "--",
        *command,
        timeout=600,
    )
    return result, [each for each in map(json.loads, result.stdout.splitlines()) if each["type"] == "packet"]


@pytest.mark.parametrize("backend", BACKENDS.get(SERIES, ()), indirect=True)
def test_every_verdict_is_right_and_a_complete_packet_has_every_hop(busy, backend):
    marked = Counter()
    for _ in range(RUNS):
        result, packets = trace(backend, busy)
        matched = [each for each in packets if each["matched"]]
        wrong = [each for each in packets if each["verdict"]["kind"] in ("dropped", "unknown", "pending")]
        # A late ACK makes TCP send data again, and the receiver really drops that.
        resent = [each for each in wrong if each["verdict"]["cause"] == "tcp-duplicate"]
        wrong = [each for each in wrong if each not in resent]
        assert not wrong, "\n".join(map(brief, wrong[:3]))
        assert result.returncode == 0, result.stderr
        assert len(matched) >= PACKETS
        datagrams = [each for each in matched if each["flow"]["proto"] == "udp"]
        whole = [Counter(functions(each)) for each in datagrams if each["complete"]]
        usual = Counter(
            {
                name: count
                for name, count in whole[0].items()
                if sum(each[name] >= count for each in whole) > 0.9 * len(whole)
            }
        )
        assert len(usual) > 40
        lacking = [(lacks, each) for each in datagrams if (lacks := usual - Counter(functions(each)))]
        unmarked = [f"lacks {lacks}: {json.dumps(each)}" for lacks, each in lacking if each["complete"]]
        assert not unmarked, "\n".join(unmarked[:3])
        marked.update("complete" if each["complete"] else "marked" for each in matched)
        marked["lacking"] += len(lacking)
        marked["datagrams marked"] += sum(not each["complete"] for each in datagrams)
        print(backend, dict(marked), flush=True)
    assert marked["complete"] > marked["marked"] / 4
