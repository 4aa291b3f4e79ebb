"""More than pktrace can take, and the worst ways of ending it. Nothing may go missing uncounted."""

import ctypes
import json
import os
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from pktrace.kernel import bpf, trampoline
from tests.kernel.support import PKTRACE, SERIES, functions, passes_through, pktrace, tracing, wait_until

SERVER, NOWHERE = "10.0.2.2", "10.0.2.77"
WHOLE_PATH = ("__ip_local_out", "veth_xmit", "ip_rcv", "ip_route_input_noref")
PLANTED = 100

PR_SET_THP_DISABLE = 41


@pytest.fixture(scope="module")
def net(module_net):
    module_net.warm_up()
    module_net.router.run(f"ip route add blackhole {NOWHERE}")
    return module_net


def flood(net, count, drops=0):
    with net.server.bound(SERVER, 5) as receiver, net.client.socket() as sender:
        for number in range(count):
            sender.sendto(b"hello", (SERVER, 5))
            receiver.recv(100)
            if drops and number % (count // drops) == 0:
                sender.sendto(b"hello", (NOWHERE, 5))


def kinds(packets):
    return Counter(packet["verdict"]["kind"] for packet in packets)


@pytest.mark.quick_on("6.1")
def test_a_stopped_reader_loses_whole_packets_counts_them_and_keeps_every_drop(net):
    with tracing("udp port 5", "--ring-size", 1, "--filter-func", "|".join(WHOLE_PATH) + "|udp_rcv") as trace:
        trace.process.send_signal(signal.SIGSTOP)
        flood(net, 1500, drops=PLANTED)
        trace.process.send_signal(signal.SIGCONT)

    lost = trace.summary["lost"]
    assert lost["packets"] > 500 and not trace.summary["complete"]
    assert len(trace.packets) + lost["packets"] == 1500 + PLANTED
    assert kinds(trace.packets)["dropped"] == PLANTED
    for packet in trace.packets:
        assert passes_through(packet, *WHOLE_PATH) or not packet["complete"]
    assert any("--ring-size" in remark for remark in trace.summary["remarks"])


@pytest.mark.long
@pytest.mark.kernels("7.3")
def test_a_blocked_stdout_costs_packets_and_no_memory(net, tmp_path):
    ready = tmp_path / "ready"
    command = [*PKTRACE, "udp port 5", "--json", "--ring-size", "1", "--ready-file", ready]
    command += ["--catch-up", "600"]

    def without_huge_pages():  # or the kernel may fill the holes in its heap at any moment
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0

    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=without_huge_pages) as process:

        def memory():
            return int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0])

        wait_until(ready.exists)
        flood(net, 300)
        wait_until(lambda: "pipe_write" in Path(f"/proc/{process.pid}/wchan").read_text())
        before = memory()
        flood(net, 1500)
        assert memory() == before
        process.terminate()
        *_, last = process.stdout

    summary = json.loads(last)
    assert (process.returncode, summary["stop_reason"]) == (0, "signal")
    assert summary["lost"]["packets"] and summary["packets"] + summary["lost"]["packets"] == 1800


@pytest.mark.long
@pytest.mark.kernels("7.3")
def test_a_signal_leaves_a_backlog_unread_counts_it_and_records_it(net, tmp_path):
    with tracing("udp port 5", "--catch-up", 0.1, "-w", tmp_path / "r") as trace, trace.frozen():
        flood(net, 1500)

    [unread] = re.findall(r"left ([\d,]+) packets unread", trace.stderr)
    assert trace.summary["unread_bytes"] and not trace.summary["complete"]
    assert len(trace.packets) + int(unread.replace(",", "")) == 1500
    assert "1,500 packets, 0 dropped" in pktrace("report", tmp_path / "r", "-q").stderr


@pytest.mark.long
def test_with_drops_only_a_flood_costs_nothing_and_each_drop_has_its_whole_path(net):
    with tracing("udp port 5", "--drops", "--ring-size", 1) as trace:
        trace.process.send_signal(signal.SIGSTOP)
        flood(net, 1500, drops=PLANTED)
        trace.process.send_signal(signal.SIGCONT)

    assert kinds(trace.packets) == {"dropped": PLANTED}
    assert all(passes_through(packet, *WHOLE_PATH) for packet in trace.packets)
    assert trace.summary["lost"]["packets"] == 0


@pytest.mark.long
def test_more_packets_in_flight_than_the_table_holds_and_a_second_tracer_that_samples(net):
    with (
        tracing("udp port 5", "--max-packets", 16) as small,
        tracing("udp port 5", "--sample", 10) as sampling,
    ):
        receiver, sender = net.server.bound(SERVER, 5), net.client.socket()
        for size in range(1, 101):
            sender.sendto(bytes(size), (SERVER, 5))
        assert [len(receiver.recv(200)) for _ in range(100)] == list(range(1, 101))
        receiver.close()

    assert (len(small.packets), small.summary["lost"]["causes"]["table-full"]) == (16, 84)
    assert [packet["headers"]["payload_length"] for packet in sampling.packets] == list(range(1, 101, 10))
    assert sampling.summary["unsampled"] == 90
    for packet in small.packets + sampling.packets:
        assert (
            passes_through(packet, *WHOLE_PATH, "skb_consume_udp") and functions(packet).count("udp_rcv") == 1
        )
        lengths = {hop["len"] for hop in packet["hops"] if hop["function"] == "ip_rcv"}
        assert lengths == {packet["headers"]["payload_length"] + 28}, "no other packet's hops"


def kernel_objects():
    _PROGRAMS, _MAPS, _LINKS = 11, 12, 31
    return [set(bpf._ids(command, 0)) for command in (_PROGRAMS, _MAPS, _LINKS)]


@pytest.mark.quick_on("7.3")
@pytest.mark.parametrize("moment", ["attaching", "tracing"])
def test_sigkill_leaves_nothing_behind(net, tmp_path, moment):
    if SERIES == "6.1":
        trampoline.settle()
    before, ready, temporary = kernel_objects(), tmp_path / "ready", tmp_path / "temporary"
    temporary.mkdir()
    with subprocess.Popen(
        [*PKTRACE, "udp", "--ready-file", ready], env={**os.environ, "TMPDIR": temporary}
    ) as process:
        wait_until(ready.exists if moment == "tracing" else lambda: len(kernel_objects()[2] - before[2]) > 3)
        process.kill()

    wait_until(lambda: all(now <= then for now, then in zip(kernel_objects(), before)))
    wait_until(lambda: "ip_rcv" not in Path("/sys/kernel/tracing/enabled_functions").read_text())
    assert not list(temporary.iterdir())
    assert set(os.listdir("/run/pktrace")) <= {"functions", "templates", "types"}
