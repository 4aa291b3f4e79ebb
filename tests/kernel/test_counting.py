"""A trace that counts ordinary packets in the kernel, beside one that reads them all."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kernel.support import PKTRACE, on_one_cpu, pktrace, tracing, wait_until
from tests.kernel.test_cases import RUN, set_up

SERVER, NEAR = "10.0.2.2", "fd00:3::2"
SIZE, DATAGRAMS = 600_000, 400
FILTER = 'netns == "client" and (TCP() or UDP(dport=5))'
# No output says which packets stayed in the kernel.
TELLING = """
import atexit, collections, sys
from pktrace.flows.table import FlowTable
counted, add = collections.Counter(), FlowTable.add
def tally(table, packets):
    flow, run = packets[0].flow, packets[0].run
    counted[min(flow.sport, flow.dport)] += run.packets if run else 0
    return add(table, packets)
FlowTable.add = tally
atexit.register(lambda: print(*(f"port {at}: {n} counted" for at, n in counted.items()), file=sys.stderr))
import pktrace.__main__
"""
OPEN = "ss -Htn exclude time-wait exclude listening"
LOSSES = """table inet t { chain c { type filter hook prerouting priority 0
    meta l4proto tcp meta length > 1000 numgen inc mod 150 == %d drop
}; }"""
# The cases whose flows are long enough to have ordinary packets.
TRANSFERS = ("far-loss", "far-small-window", "fixed-send-buffer", "healthy-shaped-upload", "zero-window")


@contextlib.contextmanager
def cable(net):
    """Joins the client to the router through a program, so that a trace loses sight of its packets."""
    net.client.run("ip link delete eth0")
    ends = [f"TUN,tun-type=tap,iff-no-pi,tun-name={name}" for name in ("near", "far")]
    with subprocess.Popen(["socat", "-b", "65536", *ends]) as process:
        try:
            wait_until(Path("/sys/class/net/far").exists)
            moves = "link set near netns client name eth0\nlink set far netns router name left\n"
            subprocess.run(["ip", "-batch", "-"], input=moves, text=True, check=True)
            net.router.run("ip address add 10.0.1.1/24 dev left; ip link set left up gso_max_segs 1")
            net.client.run(
                """ip address add 10.0.1.2/24 dev eth0; ip link set eth0 up gso_max_segs 1
                ip route add default via 10.0.1.1"""
            )
            yield
        finally:
            process.kill()


def transfer(net, far, address, port, *, is_upload):
    listener = far.bound(address, port, socket.SOCK_STREAM)
    listener.listen()
    client = net.client.socket(listener.family, socket.SOCK_STREAM)
    client.connect((address, port))
    with client, listener.accept()[0] as server, ThreadPoolExecutor(1) as pool:
        sender, receiver = (client, server) if is_upload else (server, client)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 30_000)  # no packet waits long in a queue
        sent, left = pool.submit(sender.sendall, bytes(SIZE)), SIZE
        while left:
            left -= len(receiver.recv(left))
        sent.result()
    wait_until(lambda: not (net.client.run(OPEN) + far.run(OPEN)))


def tcp_counters(namespace):
    with namespace.entered():
        names, values = re.findall(
            r"^Tcp: (.*)", Path("/proc/thread-self/net/snmp").read_text(), re.MULTILINE
        )
    return dict(zip(names.split(), map(int, values.split())))


def counts(records):
    names = ("packets", "bytes", "retransmissions", "outcome")
    return {
        each["flow"]["dport"]: {name: each[name] for name in names}
        for each in records
        if each["type"] == "conversation"
    }


def verdicts(trace):
    """A segment that is merged in its socket counts as delivered if the kernel has skipped that probe."""
    kinds = Counter(trace.summary["verdicts"])
    kinds["delivered"] += kinds.pop("merged", 0)
    return kinds


def findings(records):
    found = (each for each in records if each["type"] in ("finding", "note"))
    return Counter((each["type"], each["cause"], each["subcause"], each["netns"]) for each in found)


@pytest.mark.parametrize(
    "has_company",
    [
        pytest.param(False, id="alone", marks=pytest.mark.quick_on("6.12")),
        pytest.param(True, id="beside-a-full-trace", marks=pytest.mark.long),
    ],
)
def test_counting_gives_the_kernels_counts(net, has_company):
    near = net.add("near")
    net.client.run(
        """ip link add side type veth peer name eth0 netns near; ip address add fd00:3::1/64 dev side nodad
        ip link set side up gso_max_segs 1; ethtool -K side tso off"""
    )
    near.run(f"ip address add {NEAR}/64 dev eth0 nodad; ip link set eth0 up; ethtool -K eth0 gro on")
    net.server.run("ip link set eth0 gso_max_segs 1")
    net.router.nft(LOSSES % 99)
    near.nft(LOSSES % 20)
    with cable(net), near.bound(NEAR, 5) as receiver, contextlib.ExitStack() as stack:
        net.warm_up()
        near.run("ping -q -c1 -W30 fd00:3::1")
        full = stack.enter_context(tracing(FILTER, "--brief", "--full")) if has_company else None
        counting = stack.enter_context(tracing(FILTER, "--brief", program=[sys.executable, "-c", TELLING]))
        with on_one_cpu():
            transfer(net, net.server, SERVER, 1, is_upload=True)
            resent_far = tcp_counters(net.client)["RetransSegs"]
            transfer(net, net.server, SERVER, 2, is_upload=False)
            resent_before = tcp_counters(net.client)["RetransSegs"]
            transfer(net, near, NEAR, 3, is_upload=True)
            sender = net.client.socket(socket.AF_INET6)
            for size in range(DATAGRAMS):
                sender.sendto(bytes(size), (NEAR, 5))
                receiver.recv(1000)

    counted = {int(port): int(n) for port, n in re.findall(r"port (\d+): (\d+) counted", counting.stderr)}
    assert counting.header["light"]
    found, kernel = counts(counting.records), tcp_counters(net.client)
    assert [found[port]["bytes"] for port in (1, 2, 3)] == [[SIZE, 0], [0, SIZE], [SIZE, 0]]
    assert (found[5]["packets"], found[5]["bytes"]) == (DATAGRAMS, [sum(range(DATAGRAMS)), 0])
    assert found[1]["retransmissions"] == resent_far > 0
    assert found[2]["retransmissions"] == tcp_counters(net.server)["RetransSegs"] > 0
    assert found[3]["retransmissions"] == kernel["RetransSegs"] - resent_before > 0
    segments = kernel["InSegs"] + kernel["OutSegs"] + kernel["RetransSegs"]
    assert sum(found[port]["packets"] for port in (1, 2, 3)) == segments
    assert counting.summary["packets"] == segments + DATAGRAMS
    if full:
        assert not full.header["light"]
        assert (found, findings(counting.records)) == (counts(full.records), findings(full.records))
        assert verdicts(counting) == verdicts(full)
    assert all(counted[port] for port in (1, 2, 3, 5)), counted


@pytest.mark.long
@pytest.mark.kernels("7.3")
@pytest.mark.parametrize("name", TRANSFERS)
def test_a_case_has_the_same_findings_and_counts_in_both_traces(net, name, tmp_path):
    with set_up(name):
        options = shlex.split(subprocess.check_output([RUN, name, "options"], text=True))
        options += ["--json", "--brief", subprocess.check_output([RUN, name, "filter"], text=True)]
        inner = [*PKTRACE, "--output-file", tmp_path / "counting", *options, "--", RUN, name, "traffic"]
        outer = pktrace("--full", "--output-file", tmp_path / "full", *options, "--", *inner)
    full, counting = (
        list(map(json.loads, (tmp_path / each).read_text().splitlines())) for each in ("full", "counting")
    )
    assert findings(counting) == findings(full) != {}, outer.stderr
    assert counts(counting) == counts(full)
