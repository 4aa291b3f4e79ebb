"""The main job: each matching packet's path and fate, and no other packet's."""

import difflib
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime

import pytest

from tests.kernel.support import (
    SERIES,
    brief,
    functions,
    on_one_cpu,
    passes_through,
    pktrace,
    places,
    tracing,
    wait_until,
)

SERVER = "10.0.2.2"
THERE = [("client", "eth0"), ("router", "left"), ("router", "right"), ("server", "eth0")]
BACKENDS = {
    "7.3": ["tracing-multi", "kprobe-multi"],
    "6.12": ["kprobe-multi", "trampoline"],
    "6.1": ["trampoline"],
}


def counter(namespace, name):
    return int(namespace.run(f"nstat -asz {name}").split()[-2])


@pytest.fixture(scope="module")
def net(module_net):
    module_net.listener = module_net.server.bound(SERVER, 80, socket.SOCK_STREAM)
    module_net.listener.listen()
    return module_net


def http_request(net):
    """Returns curl's pid."""
    with net.client.entered():
        curl = subprocess.Popen(
            ["curl", "-qs", "--noproxy", "*", f"http://{SERVER}/"], stdout=subprocess.PIPE
        )
    with net.listener.accept()[0] as connection:
        assert connection.recv(1000).startswith(b"GET / ")
        connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello")
        assert connection.recv(1) == b""
    assert curl.communicate()[0] == b"hello"
    wait_until(lambda: not net.server.run("ss -Htn state last-ack"))
    return curl.pid


def other_sockets_are_busy(net):
    left, right = socket.socketpair()
    with left, right:
        left.send(b"unix")
        right.recv(10)
        left.send(b"never read")
    # The client's too: a neighbour that has gone stale since an earlier trace lengthens the path.
    for netns in (net.client, net.router):
        netns.run("ip neigh flush all; ip address show")


def interleave(net, wanted, other, count):
    receivers = [net.server.bound(SERVER, port) for port in (wanted, other)]
    sender = net.client.socket()
    for _ in range(count):
        for receiver in receivers:
            sender.sendto(b"hello", receiver.getsockname())
            receiver.recv(100)
    for receiver in receivers:
        receiver.close()


def check_http(packets, curl, sent):
    assert len(packets) == sent, "the kernel's own count of segments"
    for packet in packets:
        verdict, to_server = packet["verdict"], packet["flow"]["dport"] == 80
        assert verdict["kind"] in ("delivered", "merged"), brief(packet)
        assert places(packet) == (THERE if to_server else THERE[::-1])
        assert passes_through(
            packet, "__ip_local_out", "veth_xmit", "ip_rcv", "ip_forward", "ip_rcv", "tcp_v4_rcv"
        )
        assert (verdict["socket"]["proto"], verdict["socket"]["port"]) == ("tcp", packet["flow"]["dport"])
        sender, receiver = (curl, os.getpid()) if to_server else (os.getpid(), curl)
        assert packet["sender"] is None or packet["sender"]["pid"] == sender, "never a bystander"
        if packet["headers"]["payload_length"] or "S" in packet["headers"]["info"]:
            assert verdict["socket"]["process"]["pid"] == receiver, brief(packet)
    [request] = [p for p in packets if p["flow"]["dport"] == 80 and p["headers"]["payload_length"]][:1]
    assert request["sender"] == {"pid": curl, "comm": "curl"}


def trace_http_and_udp(net, *options):
    def segments():
        return counter(net.client, "TcpInSegs") + counter(net.server, "TcpInSegs")

    before = segments()
    with tracing("tcp port 80 or udp port 5000", *options) as trace:
        other_sockets_are_busy(net)
        with on_one_cpu():
            curl = http_request(net)
        interleave(net, 5000, 5001, 50)
        with net.client.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
            raw.sendto(b"\xff" * 6 + b"\x02" * 6 + b"\x88\xb5" + bytes(50), ("eth0", 0))
    assert trace.summary["device_drops"] == {"router left rx_dropped": 1}, "nothing handles that protocol"
    assert all(map(trace.is_whole, trace.packets))
    check_http(
        [packet for packet in trace.matched if packet["flow"]["proto"] == "tcp"], curl, segments() - before
    )
    datagrams = [packet for packet in trace.matched if packet["flow"]["proto"] == "udp"]
    assert Counter(
        (p["flow"]["dport"], p["verdict"]["kind"], functions(p).count("udp_rcv")) for p in datagrams
    ) == {(5000, "delivered", 1): 50}
    # What is not matched is ARP, and the clone that the neighbour code makes of a packet that waits for it.
    assert {p["relation"] or p["context"] for p in trace.packets if not p["matched"]} <= {
        "clone",
        "solicitation",
    }
    assert (trace.summary["packets"], trace.summary["stop_reason"]) == (len(trace.packets), "signal")
    assert trace.summary["lost"]["packets"] == 0
    return trace, Counter(tuple(functions(packet)) for packet in datagrams).most_common(1)[0][0]


def test_an_http_request_and_one_of_two_flows_take_the_same_paths_through_every_back_end(net, trampoline):
    paths = {}
    for backend in BACKENDS[SERIES]:
        trace, paths[backend] = trace_http_and_udp(net, "--backend", backend)
        assert trace.header["backend"] == backend
        assert trace.header["functions"]["attached"] > 1500
    first, *others = paths.values()
    for other in others:
        assert other == first, "\n".join(difflib.unified_diff(first, other, lineterm=""))


@pytest.mark.long
def test_gates_and_the_filter_at_every_function_pick_the_same_packets(net):
    text = "not port 22 and not icmp6 and not ip6 multicast"
    with tracing(text) as gates, tracing(text, "--exhaustive") as everywhere:
        net.client.run("ip neigh flush all")
        other_sockets_are_busy(net)
        interleave(net, 5000, 22, 5)
        http_request(net)
        net.warm_up("fd00:2::2")
        net.client.run(f"ping -nc1 {SERVER}")
        # Otherwise neighbours are probed five seconds later, when only one of the traces may be left.
        for netns in (net.client, net.router, net.server):
            netns.run("ip neigh flush all")

    def picked(trace):
        return Counter((*packet["flow"].values(), packet["headers"]["info"]) for packet in trace.matched)

    assert picked(gates) == picked(everywhere)
    assert {key[0] for key in picked(gates)} == {"arp", "tcp", "udp", "icmp"}, "and never netlink or unix"
    assert not [key for key in picked(gates) if 22 in key]
    assert {packet["verdict"]["kind"] for packet in gates.packets} <= {
        "delivered",
        "merged",
        "split",
        "consumed",
    }, [
        brief(packet)
        for packet in gates.packets
        if packet["verdict"]["kind"] in ("dropped", "unknown", "pending")
    ]


def test_functions_lists_the_recorded_arguments_and_what_cannot_be_attached():
    subprocess.run(["modprobe", "bridge"], check=True)
    result = pktrace("functions", "--json")
    rows = {row["function"]: row for row in map(json.loads, result.stdout.splitlines())}

    assert [rows[name]["skb"] for name in ("ip_rcv", "tcp_v4_do_rcv", "ip_output")] == [1, 2, 3]
    assert rows["skb_copy_bits"]["skb"] == 1, "const"
    assert rows["skb_try_coalesce"]["second_skb"] == 2
    assert rows["br_handle_frame"]["through"] == "skb **"
    assert (rows["nft_immediate_eval"]["through"], rows["nft_immediate_eval"]["module"]) == (
        "nft_pktinfo",
        "nf_tables",
    )
    with open("/sys/kernel/tracing/available_filter_functions") as file:
        traceable = {
            line.split()[0].partition(".")[0] for line in file if ".part" not in line and ".cold" not in line
        }
    for name, row in rows.items():
        if not row["not_attached"] or "ftrace" in row["not_attached"]:
            assert (name in traceable) == (not row["not_attached"]), row


@pytest.mark.kernels("7.3")
@pytest.mark.parametrize(
    ("prefix", "complaint"),
    [
        ("setpriv --reuid 65534 --clear-groups env PATH=", "needs root"),
        ("setpriv --bounding-set -sys_admin,-bpf,-perfmon --inh-caps -all", "--privileged"),
        ("unshare --map-root-user", "user namespace"),
        ("unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf; exec \"$@\"' sh", "CONFIG_DEBUG_INFO_BTF"),
        (
            "unshare -m sh -c 'mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libbpf.so.1; exec \"$@\"' sh",
            "apt install libbpf1",
        ),
    ],
)
def test_a_host_that_cannot_trace_says_why_and_what_to_do(prefix, complaint):
    result = subprocess.run(
        f"{prefix} {sys.executable} -m pktrace", shell=True, capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    assert complaint in " ".join(result.stderr.split())


@pytest.mark.long
@pytest.mark.kernels("7.3")
def test_a_privileged_container_without_tracefs_traces_and_a_closed_pipe_ends_it(net):
    script = f"""umount -l /sys/kernel/tracing /sys/kernel/debug; ip link set lo up; set -o pipefail
        {sys.executable} -m pktrace --no-cache --json icmp -- ping -qnc3 127.0.0.1 | grep -m1 '"flow"'"""
    unshare = [
        "unshare",
        "--mount",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--time",
        "--monotonic=86400",
    ]
    result = subprocess.run([*unshare, "bash", "-c", script], capture_output=True, text=True, timeout=120)

    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    packet = json.loads(result.stdout)
    assert packet["flow"]["dst"] == "127.0.0.1"
    assert abs(datetime.fromisoformat(packet["time"][:19] + "+00:00").timestamp() - time.time()) < 600
