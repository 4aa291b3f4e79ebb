"""`pktrace fault`: packets that are lost on purpose, and those that must not be."""

import contextlib
import fcntl
import hashlib
import json
import os
import random
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path
from socket import SOCK_STREAM

import pytest

import pktrace as api
from tests.kernel import keeping
from tests.kernel.support import PKTRACE, SERIES, on_one_cpu, pktrace, tracing, wait_until
from tests.kernel.test_ssh import ssh_env  # noqa: F401
from tests.kernel.test_tracing import counter

SERVER = "10.0.2.2"
BACKENDS = {
    "7.3": ["tracing-multi", "kprobe-multi"],
    "6.12": ["kprobe-multi"],
    "6.1": ["trampoline", "kprobe"],
}


def answer_queries(listener, received):
    """An empty answer to each."""
    while (query := listener.recvfrom(512))[0]:
        received.append(query[0])
        listener.sendto(query[0][:2] + b"\x81\x80" + query[0][4:], query[1])


@pytest.mark.quick_on("7.3")
def test_a_dns_client_retries_and_succeeds(net):
    net.warm_up()
    queries = []
    server = threading.Thread(target=answer_queries, args=(listener := net.server.bound(SERVER, 53), queries))
    listener.settimeout(None)
    server.start()
    dig = f"ip netns exec client dig +tries=2 +time=2 +noedns @{SERVER} a.test"
    expectations = ["--expect", "no-drops", "--expect", "no-findings", "--expect"]
    result = pktrace(
        "fault", "udp port 53", "--drop", 1, *expectations, "1 dropped:injected", "--", *dig.split()
    )
    net.client.send(SERVER, 53, b"")
    server.join()

    assert result.returncode == 0 and "status: NOERROR" in result.stdout, result.stdout + result.stderr
    assert "timed out" in result.stdout and len(queries) == 1
    assert "DROPPED in server on purpose: injected by pktrace fault" in result.stdout
    assert "Dropped on purpose: 1 of 3 matching packets" in result.stderr
    assert " 0 dropped, 1 injected. " in result.stderr


@pytest.mark.quick_on("6.1")
def test_tcp_delivers_the_same_bytes_through_a_fifth_of_loss_and_others_are_untouched(net):
    net.warm_up()
    data, received = random.Random(1).randbytes(60_000), []
    net.client.run("ip link set eth0 gso_max_segs 1")
    listener, bystander = net.server.bound(SERVER, 80, SOCK_STREAM), net.server.bound(SERVER, 81)
    listener.listen()
    listener.settimeout(None)
    reader = threading.Thread(target=lambda: received.append(listener.accept()[0].makefile("rb").read()))
    reader.start()
    with (
        api.fault("tcp dst port 80", drop="20%", seed=5) as trace,
        net.client.socket(kind=SOCK_STREAM) as client,
    ):
        client.settimeout(120)
        client.connect((SERVER, 80))
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        for number in range(50):
            net.client.send(SERVER, 81, bytes([number]))
            assert bystander.recv(10) == bytes([number])
        reader.join()

    assert hashlib.sha256(received[0]).digest() == hashlib.sha256(data).digest()
    injected = [packet for packet in trace.packets if packet.verdict.cause == "injected"]
    assert 3 <= trace.injected == len(injected) <= counter(net.client, "TcpRetransSegs") + 3
    assert [finding.headline for finding in trace.findings] == []


def ruleset_and_qdiscs(net):
    return [side.run("nft list ruleset; tc qdisc show") for side in (net.client, net.router, net.server)]


@pytest.mark.quick_on()
def test_what_tcp_does_about_lost_acks_is_no_drop_and_no_setting_changes(net):
    net.warm_up()
    before = ruleset_and_qdiscs(net)
    with (
        on_one_cpu(),
        net.server.bound(SERVER, 80, SOCK_STREAM) as listener,
        net.client.socket(kind=SOCK_STREAM) as client,
    ):
        listener.listen()
        client.connect((SERVER, 80))
        with listener.accept()[0] as peer, api.fault("tcp port 80", drop="30%", seed=5, light=True) as trace:
            for _ in range(12):
                client.send(b"x")
                assert peer.recv(1) == b"x"
                wait_until(lambda: fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)) == bytes(4))
            assert ruleset_and_qdiscs(net) == before

    assert counter(net.server, "TcpExtTCPDSACKOldSent") > 0  # it got data twice
    assert "tcp-duplicate" in {packet.verdict.cause for packet in trace.packets}
    trace.expect("no-drops", "no-findings")


SEND = """
import socket, sys
left, right = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
receiver = socket.socket(type=socket.SOCK_DGRAM)
receiver.bind(("127.0.0.1", 5000)), receiver.setblocking(False)
for number in range(40):
    left.send(b"unix"), right.recv(10), socket.if_nameindex()
    socket.socket(type=socket.SOCK_DGRAM).sendto(bytes([number]), ("127.0.0.1", 5000))
receiver.settimeout(1)
try:
    while True:
        print(receiver.recv(1)[0], file=sys.stderr, end=",")
except TimeoutError:
    print("END", file=sys.stderr)
"""


def arrivals(*options):
    result = pktrace("fault", "not tcp and not icmp", "--json", *options, "--", sys.executable, "-c", SEND)
    assert result.returncode == 0, result.stderr
    [line] = (line for line in result.stderr.splitlines() if line.endswith("END"))
    records = [json.loads(line) for line in result.stdout.splitlines()]
    numbers = [int(word) for word in line.split(",")[:-1]]
    labelled = [
        each for each in records if each["type"] == "packet" and each["verdict"]["cause"] == "injected"
    ]
    assert "tracer holds" not in result.stderr
    assert records[-1]["injected"] == len(labelled) == 40 - len(numbers)
    return numbers


@pytest.mark.quick_on("6.1")
def test_it_drops_the_first_beside_the_best_back_end_and_no_unix_or_netlink_message():
    assert arrivals("--drop", 3) == list(range(3, 40))


@pytest.mark.quick_on()
def test_a_seed_picks_the_same_packets_beside_every_back_end():
    with_another_seed = arrivals("--drop", "50%", "--seed", 2, "--light")
    # Single kprobes come last, since they hold their functions for a while after their trace.
    runs = [
        arrivals("--drop", "50%", "--seed", 1, "--light", "--backend", name)
        for name in ["auto", *BACKENDS[SERIES]]
    ]
    assert runs == [runs[0]] * len(runs) and 8 < len(runs[0]) < 32
    assert with_another_seed != runs[0]


@pytest.mark.quick_on()
def test_a_forwarded_packet_is_not_dropped_and_the_summary_says_so(net):
    ping = f"ip netns exec client ping -c 1 {SERVER}".split()
    result = pktrace("fault", "icmp", "--filter-netns", "router", "--drop", "100%", "--", *ping)

    assert result.returncode == 0 and "NO DROP WAS INJECTED" in result.stderr, result.stderr
    assert "forwarded" in result.stderr


@pytest.mark.quick_on()
@pytest.mark.parametrize("backend", BACKENDS.get(SERIES, [""])[-1:])
def test_it_spares_the_ssh_connection_and_stops_with_sigkill(net, tmp_path, backend):
    net.warm_up()
    listener, receiver = net.server.bound(SERVER, 22, SOCK_STREAM), net.server.bound(SERVER, 5000)
    listener.listen()
    client = net.client.socket(kind=SOCK_STREAM)
    client.connect((SERVER, 22))
    session, ready = listener.accept()[0], tmp_path / "ready"
    options = f"--drop 100% --duration 300 -q --light --backend {backend} --ready-file {ready}".split()
    environment = {**os.environ, "SSH_CONNECTION": "{} {} {} 22".format(*client.getsockname(), SERVER)}
    with subprocess.Popen([*PKTRACE, "fault", f"host {SERVER}", *options], env=environment) as process:
        wait_until(ready.exists, 180)
        net.client.send(SERVER, 5000, b"lost")
        client.send(b"typed")
        assert session.recv(10) == b"typed" and counter(net.client, "TcpRetransSegs") == 0
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{process.pid}/fd/1"))
        net.client.send(SERVER, 5000, b"arrives")
        assert receiver.recv(10) == b"arrives"


def arrives(receiver):
    receiver.sendto(b"x", receiver.getsockname())
    return bool(select.select([receiver], [], [], 0.05)[0] and receiver.recv(1))


@pytest.mark.quick_on()
def test_it_drops_nothing_while_it_is_stopped_nor_after_its_time_if_nobody_reads_its_output(net, tmp_path):
    receiver, ready = net.server.bound("127.0.0.1", 5000), tmp_path / "ready"
    options = f"--drop 100% --duration 10 --light --json --ready-file {ready}".split()
    with subprocess.Popen([*PKTRACE, "fault", "udp port 5000", *options], stdout=subprocess.PIPE) as process:
        try:
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
            wait_until(ready.exists, 180)
            assert not arrives(receiver)
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: "(stopped)" in Path(f"/proc/{process.pid}/status").read_text())
            assert arrives(receiver)
            process.send_signal(signal.SIGCONT)
            assert not arrives(receiver)
            wait_until(lambda: arrives(receiver))
            assert process.poll() is None  # it is still writing
        finally:
            process.kill()


@pytest.mark.quick_on()
def test_it_ends_on_time_while_the_process_that_started_the_collector_is_stopped(net):
    receiver = net.server.bound("127.0.0.1", 5000)
    options = ["--drop", "100%", "--duration", "8", "--light", "--via", "env"]
    with tracing("udp port 5000", *options, command="fault") as trace, trace.frozen():
        began = time.monotonic()
        assert not arrives(receiver)
        wait_until(lambda: arrives(receiver), 10)
        assert time.monotonic() - began > 4


@contextlib.contextmanager
def container_in_the_hosts_network(name):
    group = Path(f"/sys/fs/cgroup/lxc.payload.{name}")
    group.mkdir()
    with subprocess.Popen(["unshare", "-m", "cat"], stdin=subprocess.PIPE) as container:
        (group / "cgroup.procs").write_text(str(container.pid))
        yield
    group.rmdir()


@pytest.mark.quick_on()
def test_a_container_in_the_hosts_network_is_refused():
    with container_in_the_hosts_network("shared"):
        result = pktrace("fault", "udp", "--container", "shared", "--drop", 1, "--light", "--", "true")

    assert result.returncode == 2 and "the host's network" in result.stderr, result.stderr


@pytest.mark.quick_on()
def test_one_that_starts_later_costs_the_host_no_packet():
    options = "udp --container late --drop 100% --duration 300 --light"
    with (
        socket.socket(type=socket.SOCK_DGRAM) as receiver,
        tracing(*options.split(), command="fault") as trace,
        container_in_the_hosts_network("late"),
    ):
        receiver.bind(("127.0.0.1", 0))
        wait_until(lambda: any("uses the host's network" in notice for notice in trace.notices))
        assert arrives(receiver)

    assert trace.summary["injected"] == 0


def through_tcp(net, *arguments):
    """Runs pktrace with the collector behind socat, and sends one datagram."""
    net.warm_up()
    far = "ip netns exec server socat TCP-LISTEN:4000 EXEC:sh"
    via = f"ip netns exec client sh -c 'exec socat - TCP:{SERVER}:4000'"
    send = f"ip netns exec client bash -c 'echo > /dev/udp/{SERVER}/5000'"
    with net.server.bound(SERVER, 5000), subprocess.Popen(far.split()) as listener:
        try:
            wait_until(lambda: ":4000 " in net.server.run("ss -Hltn"))
            return pktrace(*arguments, f"host {SERVER}", "--via", via, "--light", "--", "sh", "-c", send)
        finally:
            listener.kill()


@pytest.mark.quick_on()
def test_a_plain_trace_leaves_out_the_connection_of_another_transport(net):
    result = through_tcp(net, "--json")
    records = [json.loads(line) for line in result.stdout.splitlines()]

    flows = [each["flow"] for each in records if each["type"] == "packet"]
    assert [flow["dport"] for flow in flows if flow["proto"] != "arp"] == [5000], result.stderr
    assert any("> 4000" in each["text"] for each in records if each["type"] == "notice")


@pytest.mark.quick_on()
def test_it_spares_the_connection_of_another_transport(net):
    result = through_tcp(net, "fault", "--drop", "100%", "--expect", "1 dropped:injected")

    assert result.returncode == 0 and "> 4000" in result.stderr, result.stderr
    assert "Dropped on purpose: 1 of 1 " in result.stderr


@pytest.mark.quick_on()
@pytest.mark.recorded
def test_another_trace_says_that_the_drop_may_be_injected(net, tmp_path):
    for which in ("fault", "other"):
        keeping.offer(tmp_path / which, f"another_trace_says_that_the_drop_may_be_injected[{which}]")
    net.warm_up()
    with (
        net.server.bound(SERVER, 5000),
        api.fault("udp port 5000", drop=1, light=True, write=tmp_path / "fault") as fault,
        api.trace("udp port 5000", light=True, write=tmp_path / "other") as other,
    ):
        net.client.send(SERVER, 5000, b"lost")
        wait_until(lambda: fault.injected and other.packets)

    assert [each.verdict.cause for each in fault.packets if each.matched] == ["injected"]
    assert [each.verdict.subcause for each in other.packets if each.matched] == ["perhaps-injected"]


PYTEST = """
import socket

def test_survives(packet_fault):
    trace = packet_fault("udp dst port 5000", drop=2)
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 5000))
        for number in range(3):
            own.sendto(bytes([number]), own.getsockname())
        assert own.recv(1) == b"\\2" and trace.injected == 2
    trace.expect("no-drops")

def test_is_over():
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 5000))
        own.sendto(b"x", own.getsockname())
        assert own.recv(1) == b"x"
"""


@pytest.mark.quick_on()
def test_the_fixture(tmp_path):
    (tmp_path / "test_it.py").write_text(PYTEST)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-plugin-autoload",
        "-p",
        "pktrace.pytest_plugin",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)

    assert "2 passed" in result.stdout, result.stdout


@pytest.mark.quick_on()
def test_over_ssh_it_drops_all_but_its_own_connection(module_net, ssh_env):  # noqa: F811
    module_net.warm_up()
    send = f"ip netns exec client bash -c 'echo > /dev/udp/{SERVER}/5000'"
    options = ["--ssh", "far", "--drop", "100%", "--light", "--expect", "1 dropped:injected"]
    with module_net.server.bound(SERVER, 5000):
        result = pktrace("fault", f"host {SERVER}", *options, "--", "sh", "-c", send, env=ssh_env)

    assert result.returncode == 0 and "Dropped on purpose: 1 of 1 " in result.stderr, result.stderr
