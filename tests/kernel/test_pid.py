"""--pid: the packets of a process and its descendants, and none of a bystander's on the same ports."""

import contextlib
import json
import socket
import subprocess
import sys
from socket import SOCK_STREAM

import pytest

from tests.kernel.support import PKTRACE, brief, on_one_cpu, pktrace, tracing, wait_until
from tests.kernel.test_cli import sudoer  # noqa: F401
from tests.kernel.test_ssh import ssh_env  # noqa: F401

CLIENT, SERVER, SERVER6, LOOPBACK = "10.0.1.2", "10.0.2.2", "fd00:2::2", "127.0.0.1"
# Runs each line that it reads, and then prints an empty one.
AGENT = """
import ctypes, os, sys, threading
from socket import *
def enter(name):
    assert ctypes.CDLL(None).setns(os.open("/run/netns/" + name, os.O_RDONLY), 0) == 0
def bound(address, port, kind=SOCK_DGRAM):
    made = socket(AF_INET6 if ":" in address else AF_INET, kind)
    made.setsockopt(SOL_SOCKET, SO_REUSEADDR, kind == SOCK_STREAM)
    made.bind((address, port))
    return made
def listener(address, port):
    made = bound(address, port, SOCK_STREAM)
    made.listen()
    return made
def send(address, port):
    socket(AF_INET6 if ":" in address else AF_INET, SOCK_DGRAM).sendto(b"x", (address, port))
def as_orphan(action):
    if not (parent := os.fork()):
        parent = os.getpid()
        if not os.fork():
            while os.getppid() == parent:
                os.sched_yield()
            action()
        os._exit(0)
    os.waitpid(parent, 0)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Agent:
    """A process in a PID namespace of its own, below the one that is named."""

    def __init__(self):
        line = ["unshare", "--pid", "--fork", sys.executable, "-Sc", AGENT]
        self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), line

    def close(self):
        if self.process.returncode is None:
            self.process.communicate(timeout=60)


@pytest.fixture
def agent():
    with contextlib.closing(Agent()) as made:
        yield made


class Steps:
    """Cuts a trace into steps, by a datagram that the watched process sends after each."""

    def __init__(self, trace, agent):
        self._trace, self._agent, self._port, self._taken = trace, agent, 20000, 0

    def packets(self):
        self._port += 1
        self._agent(f"marker.sendto(b'x', ('{LOOPBACK}', {self._port}))")
        self._trace.wait_for(lambda packets: any(each["flow"]["dport"] == self._port for each in packets))
        new = sorted(self._trace.packets[self._taken :], key=lambda each: each["id"])
        self._taken += len(new)
        return [each for each in new if each["hops"][0]["netns"] != "markers" and not each["parent"]]

    def expect(self, *wanted):
        """The protocol and the ports of all that was shown."""
        packets = self.packets()
        seen = {tuple(each["flow"][part] for part in ("proto", "sport", "dport")) for each in packets}
        assert seen == set(wanted), "\n".join(map(brief, packets))
        return packets


def both_ways(proto, one, other):
    return (proto, one, other), (proto, other, one)


def listener(namespace, address, port):
    made = namespace.socket(kind=SOCK_STREAM)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.bind((address, port))
    made.listen()
    return made


def connected(namespace, port, to):
    made = namespace.bound("::" if ":" in to[0] else "0.0.0.0", port, SOCK_STREAM)
    made.connect(to)
    return made


def exchange(asker, answerer, to):
    asker.sendto(b"x", to)
    answerer.sendto(*answerer.recvfrom(9))
    asker.recv(9)


def as_a_client(net, agent, steps):
    server = net.server.bound(SERVER, 53)
    agent(f"enter('client'); asker = bound('0.0.0.0', 4000); asker.sendto(b'x', ('{SERVER}', 53))")
    server.sendto(*server.recvfrom(9))
    agent("asker.recv(9); asker.close()")
    packets = steps.expect(*both_ways("udp", 4000, 53))
    assert [each["hops"][0]["netns"] for each in packets] == ["client", "server"]

    with net.client.bound("0.0.0.0", 4000) as successor:
        server.sendto(b"x", (CLIENT, 4000))
        successor.recv(9)
        exchange(successor, server, (SERVER, 53))
    steps.expect()

    agent(f"as_orphan(lambda: bound('0.0.0.0', 4001).sendto(b'x', ('{SERVER}', 53)))")
    server.recv(9)
    agent(f"threading.Thread(target=bound('0.0.0.0', 4002).sendto, args=(b'x', ('{SERVER}', 53))).start()")
    server.recv(9)
    steps.expect(("udp", 4001, 53), ("udp", 4002, 53))

    agent(f"asker = bound('::', 4003); asker.connect(('{SERVER6}', 54)); asker.send(b'x')")
    net.client.send(SERVER6, 54)
    assert len(steps.expect(("udp", 4003, 54), ("icmpv6", None, None))) == 2


def through_nat(net, agent, steps):
    net.router.nft(f"""table ip t {{
        chain a {{ type nat hook prerouting priority -100; udp dport 56 dnat to {SERVER}:55; }}
        chain b {{ type nat hook postrouting priority 100; udp dport 55 masquerade; }}; }}""")
    server = net.server.bound(SERVER, 55)
    agent("asker = bound('0.0.0.0', 4010); asker.sendto(b'x', ('10.0.9.9', 56))")
    server.sendto(*server.recvfrom(9))
    agent("asker.recv(9)")
    exchange(net.client.bound("0.0.0.0", 4011), server, ("10.0.9.9", 56))
    _, reply = steps.expect(("udp", 4010, 56), ("udp", 55, 4010))
    assert reply["hops"][0]["netns"] == "server" and reply["matched"]


def as_a_server(net, agent, steps):
    """The router's port 80 is the agent's, and what passes through to the server's is not."""
    connected(net.client, 4020, ("10.0.1.1", 80))
    connected(net.client, 4021, ("fd00:1::1", 80))
    steps.expect(*both_ways("tcp", 4020, 80), *both_ways("tcp", 4021, 80))

    listener(net.server, "0.0.0.0", 80)
    connected(net.client, 4022, (SERVER, 80))
    connected(net.router, 4023, (SERVER, 80))
    connected(net.server, 4024, (LOOPBACK, 80))
    steps.expect()

    agent(f"enter('server'); late = listener('0.0.0.0', 81), bound('{SERVER}', 82), bound('::', 83)")
    net.server.nft("table ip t { chain c { type filter hook prerouting priority 0; tcp dport 81 drop; }; }")
    net.router.nft("table inet u { chain c { type filter hook forward priority 0; udp dport 82-84 drop; }; }")
    with net.client.bound("0.0.0.0", 4025, SOCK_STREAM) as knocker:
        knocker.setblocking(False)
        knocker.connect_ex((SERVER, 81))
    net.client.bound("0.0.0.0", 4026).sendto(b"x", (SERVER, 82))
    for port in (83, 84):
        net.client.bound("::", 4000 + port).sendto(b"x", (SERVER6, port))
    packets = steps.expect(("tcp", 4025, 81), ("udp", 4026, 82), ("udp", 4083, 83))
    assert {each["verdict"]["kind"] for each in packets} == {"dropped"}

    net.server.nft("flush ruleset")
    agent("late[0].close()")
    listener(net.server, "0.0.0.0", 81)
    connected(net.client, 4027, (SERVER, 81))
    steps.expect()


def on_loopback(net, agent, steps):
    """Another namespace has the very same flow."""
    server = net.client.bound(LOOPBACK, 57)
    agent(f"enter('client'); asker = bound('{LOOPBACK}', 4030); asker.sendto(b'x', ('{LOOPBACK}', 57))")
    exchange(net.server.bound(LOOPBACK, 4030), net.server.bound(LOOPBACK, 57), (LOOPBACK, 57))
    server.sendto(*server.recvfrom(9))
    agent("asker.recv(9)")
    packets = steps.expect(*both_ways("udp", 4030, 57))
    assert [each["hops"][0]["netns"] for each in packets] == ["client", "client"]


@pytest.mark.quick_on("7.3")
def test_only_the_packets_of_a_process_and_its_descendants_are_shown(net, agent):
    net.warm_up(SERVER, SERVER6)
    markers = net.add("markers")
    old_server = listener(net.server, SERVER, 79)
    agent(f"enter('markers'); marker = bound('{LOOPBACK}', 0); enter('router'); web = listener('::', 80)")
    agent(f"enter('client'); old = bound('0.0.0.0', 3999, SOCK_STREAM); old.connect(('{SERVER}', 79))")
    connected(net.client, 3998, ("fd00:1::1", 80))  # for the neighbour
    with old_server.accept()[0] as old, tracing("--light", "--pid", agent.process.pid) as trace, on_one_cpu():
        steps = Steps(trace, agent)
        old.send(b"x")
        agent("old.recv(9)")
        steps.expect(*both_ways("tcp", 3999, 79))
        for part in (as_a_client, through_nat, as_a_server, on_loopback):
            part(net, agent, steps)

        assert markers.socket(kind=SOCK_STREAM).connect_ex((SERVER, 90))
        agent(f"enter('markers'); socket().connect_ex(('{SERVER}', 91))")
        steps.expect()
        assert not any("No process is left" in text for text in trace.notices)
        agent.close()
        wait_until(lambda: any("No process is left" in text for text in trace.notices))

    assert [each["flow"]["dport"] for each in trace.records if each["type"] == "call"] == [91]
    assert trace.header["filter"] == f"pid {agent.process.pid} (unshare)"


# The watched subshell waits for the trace. The traced command, which is not watched, sends the same.
NESTED = f"""
send() {{ ip netns exec client {sys.executable} -Sc "$1"; }}
cd "$(mktemp -d -p /run)"; mkfifo go done
(read _ < go; send "$2"; echo > done) &
exec {" ".join(PKTRACE)} --pid $! --json --brief 'port 53 or port 54' -- sh -c \
    'echo > go; ip netns exec client {sys.executable} -Sc "$0"; read _ < done' "$1"
"""
ASKS = f"""
import socket, time
asker = socket.socket(); asker.bind(("", %d)); asker.settimeout(4); asker.connect_ex(("{SERVER}", 53))
for port in (54, 55):
    sender = socket.socket(type=socket.SOCK_DGRAM); sender.bind(("", %d))
    for _ in range(50): sender.sendto(b"x", ("{SERVER}", port))
    sender.close()
"""


@pytest.mark.quick_on("6.12")
def test_a_nested_pid_combines_with_a_filter_and_counting_and_silence_is_judged(net):
    net.warm_up()
    net.server.bound(SERVER, 54)
    # TCP leaves by a device behind which nobody answers, so nothing is dropped.
    net.router.run(
        "ip link add void type dummy; ip link set void up; ip route add default dev void table 9; "
        "ip rule add ipproto tcp table 9"
    )
    line = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", NESTED, "sh"]
    scripts = [ASKS % (port, port) for port in (4100, 4101)]
    result = subprocess.run([*line, *scripts], capture_output=True, text=True, timeout=180)

    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    flows = [each["flow"] for each in records if each["type"] == "conversation"]
    assert sorted((each["sport"], each["dport"]) for each in flows) == [(4101, 53), (4101, 54)], result.stdout
    assert "unanswered" in [each["cause"] for each in records if each["type"] == "finding"], result.stdout


# It and its earlier child send to port 61, and its later child to 62.
PARENT = f"""
import os, socket, subprocess
from pktrace.api.feed import Feed
from pktrace.collect.request import Request
earlier = subprocess.Popen(["bash", "-c", "read; (echo > /dev/udp/{SERVER}/61)"], stdin=subprocess.PIPE)
feed = Feed(Request(children_of=os.getpid(), light=True), None)
feed.start()
earlier.communicate()
socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("{SERVER}", 61))
subprocess.run(["bash", "-c", "echo > /dev/udp/{SERVER}/62"])
feed.stop()
for family in feed.snapshot().families:
    print(f"{{family.packets[0].flow.proto}}:{{family.packets[0].flow.dport}}")
"""


@pytest.mark.long
def test_through_sudo_only_the_children_from_now_on_are_watched(module_net, sudoer):  # noqa: F811
    module_net.warm_up()
    user = {"user": sudoer[0].pw_uid, "group": sudoer[0].pw_gid, "start_new_session": True}
    with module_net.client.entered():
        result = subprocess.run(
            [sys.executable, "-c", PARENT], capture_output=True, text=True, timeout=180, **user
        )

    assert sorted(result.stdout.split()) == ["icmp:None", "udp:62"], result.stderr


@pytest.mark.long
def test_over_ssh_the_pid_is_looked_up_there_and_pings_are_told_apart(module_net, ssh_env, tmp_path):  # noqa: F811
    module_net.warm_up()
    refused = pktrace("--ssh", "far", "--pid", 4_000_000, env=ssh_env)
    assert refused.returncode == 2 and "no running process 4000000" in refused.stderr

    ping = f"ip netns exec client ping -c 1 -s %d {SERVER} > /dev/null"
    waiter = f"until [ -e {tmp_path}/go ]; do sleep 0.5; done; {ping % 100}; touch {tmp_path}/done"
    command = f"touch {tmp_path}/go; until [ -e {tmp_path}/done ]; do sleep 0.2; done; {ping % 200}"
    with subprocess.Popen(["timeout", "180", "sh", "-c", waiter]) as watched:
        options = ["--ssh", "far", "--light", "--json", "--pid", watched.pid]
        result = pktrace(*options, "--", "sh", "-c", command, env=ssh_env)

    records = map(json.loads, result.stdout.splitlines())
    packets = [
        each for each in records if each["type"] == "packet" and not each["parent"] and each["matched"]
    ]
    assert sorted(each["flow"]["src"] for each in packets) == [CLIENT, SERVER], result.stderr
