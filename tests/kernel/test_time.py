"""Where a connection's time went, against `ss -ti` and against the delays that are put in here.

The scenarios share one trace, with a port each. The pauses here are the faults themselves.
"""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import IPPROTO_TCP, SO_RCVBUF, SO_SNDBUF, SOCK_STREAM, SOL_SOCKET, TCP_NODELAY
from typing import NamedTuple

import pytest

from tests.kernel import keeping
from tests.kernel.answers import SERVER
from tests.kernel.outside import FAR, Outside
from tests.kernel.support import pktrace, tracing

DISTANT, DELAY_MS = "10.0.6.2", 20  # each way
SO_MAX_PACING_RATE, FIN, RST = 47, 1, 4
SECOND = 1_000_000_000
REQUEST = b"?" * 100
# A write that is appended to an unsent segment is not held to the buffer, which then overshoots by megabytes.
WITHIN_ITS_BUFFER = socket.MSG_EOR
SCENARIOS = {}


class Scenario(NamedTuple):
    port: int
    play: object
    cause: object
    words: tuple
    note: object
    is_alone: bool


def scenario(cause=None, *words, note=None, alone=False):
    """`cause` is that of its one finding. One that plays `alone` takes the CPU, or changes a setting."""

    def register(play):
        SCENARIOS[play.__name__] = Scenario(7200 + len(SCENARIOS), play, cause, words, note, alone)
        return play

    return register


def connected(net, port, place="server", of_client=(), of_server=()):
    address = {"server": SERVER, "distant": DISTANT, "far": FAR}[place]
    listener, client = (
        getattr(net, place).bound(address, port, SOCK_STREAM),
        net.client.socket(kind=SOCK_STREAM),
    )
    for made, option in ((listener, of_server), (client, of_client)):
        if option:
            made.setsockopt(*option)
    listener.listen()
    client.connect((address, port))
    net.kept.append(server := listener.accept()[0])
    client.settimeout(None)
    return client, server


def upload(net, client, server, seconds=2.5, flags=0):
    """Keeps what `ss -ti` says of it at its end."""

    def read():
        while server.recv(1 << 20):
            pass
        server.close()

    with ThreadPoolExecutor(1) as pool:
        reading, until = pool.submit(read), time.monotonic() + seconds
        while time.monotonic() < until:
            client.sendall(bytes(16384), flags)
        port = client.getpeername()[1]
        client.shutdown(socket.SHUT_WR)
        net.sockets[port] = times_of(client)
        reading.result()
    assert not client.recv(1)


def times_of(client):
    """The times of `ss -ti`, which it takes from TCP_INFO, in nanoseconds."""
    info = client.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 192)
    busy, window, buffer = (1000 * int.from_bytes(info[at : at + 8], "little") for at in (168, 176, 184))
    return {
        "busy": busy,
        "window": window,
        "buffer": buffer,
        "rtt": 1000 * int.from_bytes(info[148:152], "little"),
    }


def ask(client, server, think=0.0, times=1):
    for _ in range(times):
        client.sendall(REQUEST)
        server.recv(999)
        time.sleep(think)
        server.sendall(b"!" * 100)
        client.recv(999)


def close(client, server):
    client.close()
    assert not server.recv(1)
    server.close()


@contextlib.contextmanager
def setting(namespace, name, value):
    before = namespace.run(f"cat /proc/sys/{name.replace('.', '/')}")
    namespace.sysctl(name, value)
    yield
    namespace.sysctl(name, before)


@scenario("slow-transfer/receive-window", "python", "distant", "SO_RCVBUF to 8,192", alone=True)
def the_receiver_fixes_its_buffer(net, port):
    upload(net, *connected(net, port, "distant", of_server=(SOL_SOCKET, SO_RCVBUF, 8192)), seconds=1)


@scenario("slow-transfer/send-buffer", "in client", "SO_SNDBUF to 8,192", alone=True)
def the_sender_fixes_its_buffer(net, port):
    upload(
        net,
        *connected(net, port, "distant", of_client=(SOL_SOCKET, SO_SNDBUF, 8192)),
        flags=WITHIN_ITS_BUFFER,
    )


@scenario("slow-transfer/pacing", "SO_MAX_PACING_RATE to 100,000", alone=True)
def the_sender_is_paced(net, port):
    upload(
        net, *connected(net, port, "distant", of_client=(SOL_SOCKET, SO_MAX_PACING_RATE, 100_000)), seconds=1
    )


@scenario("slow-transfer/receive-window", "tcp_rmem", "16,384", alone=True)
def tcp_rmem_is_small(net, port):
    with setting(net.distant, "net.ipv4.tcp_rmem", "4096 16384 16384"):
        upload(net, *connected(net, port, "distant"), seconds=1)


@scenario("slow-transfer/send-buffer", "tcp_wmem", "16,384", alone=True)
def tcp_wmem_is_small(net, port):
    with setting(net.client, "net.ipv4.tcp_wmem", "4096 16384 16384"):
        upload(net, *connected(net, port, "distant"), flags=WITHIN_ITS_BUFFER)


@scenario("delay/application", "python", "cpu.max gives it 10 ms in every 100 ms", alone=True)
def the_server_is_throttled(net, port):
    code = """
import socket, sys, time
door = socket.create_server(("", int(sys.argv[1]))); print(flush=True)
peer = door.accept()[0]; peer.recv(999); until = time.monotonic() + 3.2
while time.monotonic() < until: pass
peer.sendall(b"done"); peer.recv(1)"""
    root = Path("/run/throttled")
    root.mkdir()
    subprocess.run(["mount", "-t", "cgroup2", "none", root], check=True)
    (root / "cgroup.subtree_control").write_text("+cpu")
    (group := root / "slow").mkdir()
    with serving(net, code, port) as process:
        (group / "cpu.max").write_text("10000 100000")
        (group / "cgroup.procs").write_text(str(process.pid))
        with net.client.socket(kind=SOCK_STREAM) as client:
            client.connect((SERVER, port))
            client.sendall(REQUEST)
            client.recv(999)
        (group / "cpu.max").write_text("max")
    group.rmdir()
    (root / "cgroup.subtree_control").write_text("-cpu")
    subprocess.run(["umount", root], check=True)


@contextlib.contextmanager
def serving(net, code, port):
    with net.server.entered():
        process = subprocess.Popen([sys.executable, "-ISc", code, str(port)], stdout=subprocess.PIPE)
    with process:
        process.stdout.readline()
        yield process


@scenario("unanswered/closed", "without a reply", "killed by SIGKILL")
def the_server_is_killed_over_a_later_request(net, port):
    code = """
import socket, sys
door = socket.create_server(("", int(sys.argv[1]))); print(flush=True)
peer = door.accept()[0]; peer.sendall(peer.recv(999)); peer.recv(999); print(flush=True); peer.recv(1)"""
    with serving(net, code, port) as process, net.client.socket(kind=SOCK_STREAM) as client:
        client.connect((SERVER, port))
        client.sendall(REQUEST)
        client.recv(999)
        client.sendall(REQUEST)
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
        assert not client.recv(1)


@scenario("unanswered/idle-close", "crossed", "keep-alive")
def a_request_crosses_the_servers_close(net, port):
    client, server = connected(net, port, "far")
    ask(client, server)
    time.sleep(1)
    held, is_closed = [], threading.Event()

    def hold_the_fin(packet):
        """Until the server's reset comes, which answers the request."""
        if packet[33] & FIN and not held:
            held.append(packet)
            return is_closed.set()
        return (held[0], packet) if packet[33] & RST else None if packet[33] & FIN else packet

    net.outside.faults[port] = hold_the_fin
    server.close()
    assert is_closed.wait(30)
    client.sendall(REQUEST)
    with contextlib.suppress(ConnectionResetError):
        client.recv(1)


@scenario()
def each_end_takes_its_time(net, port):
    client, server = connected(net, port)
    for _ in range(4):
        client.sendall(REQUEST)
        time.sleep(0.2)
        server.recv(999)
        time.sleep(0.4)
        server.sendall(REQUEST)
        client.recv(999)
        time.sleep(0.6)
    close(client, server)


@scenario("delay/application", "request 7 of its connection")
def a_request_is_slow_on_a_connection_that_is_older_than_the_trace(net, _port):
    ask(*net.older, times=6)
    ask(*net.older, think=3.5)
    close(*net.older)


@scenario(note="delay/application")
def every_later_request_is_a_long_poll(net, port):
    client, server = connected(net, port)
    ask(client, server, times=4)
    ask(client, server, think=3.2, times=2)
    close(client, server)


@scenario()
def the_server_also_speaks_unasked(net, port):
    client, server = connected(net, port)
    ask(client, server, times=6)
    time.sleep(1)
    server.sendall(b"news" * 30)
    client.recv(999)
    ask(client, server, think=3.2)
    close(client, server)


@scenario()
def a_client_says_goodbye_to_a_server_that_has_left(net, port):
    client, server = connected(net, port)
    ask(client, server, times=2)
    time.sleep(1)
    server.close()
    assert not client.recv(1)
    client.sendall(b"bye")
    client.close()


@scenario(note="unseen-loss/reordering", alone=True)
def segments_overtake_each_other_afar(net, port):
    client, server = connected(net, port, "far", of_server=(IPPROTO_TCP, TCP_NODELAY, 1))
    held, count = [], itertools.count()

    def swap(packet):
        if len(packet) < 1000:
            return packet
        if next(count) % 2:
            return packet, held.pop()
        return held.append(packet)

    net.outside.faults[port] = swap
    for _ in range(12):
        server.sendall(bytes(1200))
        server.sendall(bytes(1200))
        client.recv(2400, socket.MSG_WAITALL)
    close(client, server)


@pytest.fixture(scope="module")
def conversations(module_net, tmp_path_factory):
    net, path = module_net, tmp_path_factory.mktemp("time") / "all.pktrace"
    net.far, net.distant, net.kept, net.sockets = net.add("far"), net.add("distant"), [], {}
    net.client.run("ip link add long up type veth peer name long netns distant")
    for number, namespace in enumerate((net.client, net.distant), 1):
        namespace.run(
            f"""ip link set long up; ip address add 10.0.6.{number}/24 dev long
            tc qdisc add dev long root netem delay {DELAY_MS}ms"""
        )
    net.warm_up(SERVER)
    older = SCENARIOS["a_request_is_slow_on_a_connection_that_is_older_than_the_trace"]
    net.older = connected(net, older.port)
    with contextlib.closing(Outside(net.client, net.far)) as net.outside:
        with tracing('TCP() and netns != "far"', "--light", "-q", "-w", path), ThreadPoolExecutor(8) as pool:
            together = [
                pool.submit(each.play, net, each.port) for each in SCENARIOS.values() if not each.is_alone
            ]
            for played in together:
                played.result()
            for each in filter(lambda each: each.is_alone, SCENARIOS.values()):
                each.play(net, each.port)
        for each in net.kept:
            each.close()
    keeping.offer(path, "a_conversation_has_its_one_finding")
    # netem stands for the distance, and a busy guest makes it late.
    lines = pktrace("report", path, "--json", "--brief", "--ignore", "delay/qdisc").stdout.splitlines()
    records = list(map(json.loads, lines))
    found = {each["flow"]["dport"]: each for each in records if each["type"] == "conversation"}
    for each, kind in itertools.product(found.values(), ("finding", "note")):
        each[kind] = [it for it in records if it["type"] == kind and each["id"] in it["conversations"]]
    return {name: found[each.port] for name, each in SCENARIOS.items()}


pytestmark = pytest.mark.quick_on("6.12")


def causes(records):
    return [f"{each['cause']}/{each['subcause']}" for each in records]


@pytest.mark.recorded
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_conversation_has_its_one_finding(conversations, name):
    conversation, expected = conversations[name], SCENARIOS[name]

    assert causes(conversation["finding"]) == ([expected.cause] if expected.cause else []), conversation
    assert not expected.note or expected.note in causes(conversation["note"]), conversation
    for finding in conversation["finding"]:
        assert all(word in f"{finding['headline']} {finding['explanation']}" for word in expected.words), (
            finding
        )
    assert sum(conversation["time_spent_ns"].values()) == pytest.approx(conversation["duration_ns"], rel=0.02)


@pytest.mark.parametrize("name", ["the_receiver_fixes_its_buffer", "tcp_rmem_is_small"])
def test_the_time_at_the_window_is_the_kernels_own(conversations, module_net, name):
    spent, counted = conversations[name]["time_spent_ns"], module_net.sockets[SCENARIOS[name].port]

    assert counted["window"] > 0.7 * counted["busy"] > SECOND / 2
    # The kernel's figures were taken when the last of the data was still in the buffer.
    assert spent["receive-window"] / conversations[name]["duration_ns"] > 0.7
    assert spent["receive-window"] >= 0.9 * counted["window"]
    assert 2 * DELAY_MS * 1e6 <= counted["rtt"] <= conversations[name]["rtt_ns"] * 1.1


def test_the_time_at_the_send_buffer_is_at_least_what_the_kernel_counts(conversations, module_net):
    name = "the_sender_fixes_its_buffer"
    spent, counted = conversations[name]["time_spent_ns"], module_net.sockets[SCENARIOS[name].port]

    assert (
        max(0.9 * counted["buffer"], 0.7 * counted["busy"]) <= spent["send-buffer"] <= 1.1 * counted["busy"]
    )
    assert spent.get("receive-window", 0) <= counted["window"] + SECOND / 5


def test_pauses_go_to_the_end_that_made_them(conversations):
    conversation = conversations["each_end_takes_its_time"]
    spent = conversation["time_spent_ns"]
    late = conversation["duration_ns"] - 4.8 * SECOND  # what a busy guest adds to the sleeps

    for kind, seconds in (("not-reading", 0.8), ("thinking", 1.6), ("not-sending", 2.4)):
        assert 0.95 * seconds * SECOND <= spent[kind] <= seconds * SECOND + late + SECOND / 10, spent
    assert conversation["closing"]["by"] == "client" and conversation["closing"]["idle_ns"] >= 0.6 * SECOND
