"""Healthy traffic passes every check, though the kernel skips probes and TCP sends some segments twice."""

import json
import subprocess
import sys

import pytest

from tests.kernel.answers import SERVER
from tests.kernel.support import brief, on_one_cpu, pktrace, tracing, wait_until

pytestmark = pytest.mark.long
# The connections of twenty runs. A start takes longer than most of them, and a check holds for a trace
# only if it does for each of its packets, so five share one.
TRACES = [(60, 60, 60, 60, 60), (100, 200, 300, 80, 60), (500, 1000, 120, 60, 60), (60, 60, 150, 60, 3000)]
# Takes the number of connections, and of the clients that make them at the same time.
HTTP = f"""
import ctypes, os, socket, sys
connections, clients = map(int, sys.argv[1:])
listener = socket.create_server(("{SERVER}", 80))

def serve():
    with listener.accept()[0] as connection:
        connection.recv(1000)
        connection.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nok")

def ask():
    with socket.create_connection(("{SERVER}", 80)) as connection:
        connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        assert connection.recv(1000).endswith(b"ok")

def start(work):
    if not os.fork():
        for _ in range(connections // clients):
            work()
        os._exit(0)

for _ in range(clients): start(serve)
assert ctypes.CDLL(None).setns(os.open("/run/netns/client", os.O_RDONLY), 0) == 0
for _ in range(clients): start(ask)
sys.exit(any([os.wait()[1] for _ in range(2 * clients)]))
"""
# Drops in a task's own context, which a softirq can interrupt.
REFUSED_SENDS = """
import socket
sender = socket.socket(type=socket.SOCK_DGRAM)
while True:
    try: sender.sendto(b"x", ("127.0.0.1", 9))
    except PermissionError: pass
"""


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("tracing-multi", marks=pytest.mark.kernels("7.3")),
        pytest.param("kprobe-multi", marks=pytest.mark.kernels("6.12")),
    ],
)
def test_twenty_healthy_runs_in_a_row_pass(net, backend, tmp_path):
    failures = []
    for number, runs in enumerate(TRACES):
        traffic = (f'"$0" -S -c "$1" {size} {(1, 4, 2)[at % 3]}' for at, size in enumerate(runs, number))
        result = pktrace(
            *("--backend", backend, "-w", tmp_path / f"{number}.pktrace", f"host {SERVER}"),
            *("--expect", "no-drops", "--expect", "delivered", "--expect", "no-findings"),
            *("--", "ip", "netns", "exec", "server", "sh", "-c", " && ".join(traffic), sys.executable, HTTP),
            timeout=1200,
        )
        print(f"{backend}, {runs} connections: exit code {result.returncode}", flush=True)
        if result.returncode:
            failures.append(f"The runs of {runs} connections:\n{result.stderr[-4000:]}")
    assert not failures, "\n".join(failures)


def skipped_runs():
    """Of the programs on tracepoints, by the kernel's own count."""
    programs = json.loads(subprocess.check_output(["bpftool", "--json", "prog"]))
    return sum(each.get("recursion_misses", 0) for each in programs if each["type"] == "raw_tracepoint")


def found_no_port(namespace):
    with namespace.entered(), open("/proc/thread-self/net/snmp") as file:
        names, values = (line.split() for line in file if line.startswith("Udp:"))
    return int(values[names.index("NoPorts")])


def test_a_drop_that_interrupts_the_probe_on_another_is_seen_once(net):
    """Most of the datagrams find the table full, so that they are first seen at their drop."""
    count = 800
    net.warm_up()
    net.client.run(f"tc qdisc add dev eth0 root netem limit {2 * count} delay 4s 3s")
    net.server.nft("table ip fw { chain out { type filter hook output priority 0; udp dport 9 drop; }; }")
    with tracing("--light", "--max-packets", 256, "udp port 7") as trace, on_one_cpu():
        with net.server.entered():
            refused = subprocess.Popen([sys.executable, "-S", "-c", REFUSED_SENDS])
        try:
            sender = net.client.socket()
            for _ in range(count):
                sender.sendto(b"x", (SERVER, 7))
            wait_until(lambda: "backlog 0b" in net.client.run("tc -s qdisc show dev eth0"), period=1)
        finally:
            refused.kill()
            refused.wait()
        print("skipped runs:", skipped := skipped_runs())
        assert skipped, "no drop interrupted another, so this shows nothing"

    wrong = [each for each in trace.matched if each["verdict"]["reason"] != "NO_SOCKET"]
    assert not wrong, "\n".join(map(brief, wrong[:3]))
    assert (len(trace.matched), found_no_port(net.server)) == (count, count), trace.stderr
