"""Sets a network up in a guest, and sends its traffic. Starting a program is dear there, so few are."""

import contextlib
import ctypes
import os
import re
import select
import socket
import struct
import subprocess
import time
from pathlib import Path

NAMESPACES = Path("/run/netns")
CLONE_NEWNET, MS_BIND, MNT_DETACH = 0x40000000, 4096, 2
TYPES = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
REQUEST, REPLY = b"request\n", b"reply\n"
_libc = ctypes.CDLL(None, use_errno=True)


class Unbuildable(Exception):
    """A tool gave up on all its steps, so that the network has more than one mistake."""


def _call(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def inside(netns):
    """None is a new namespace."""
    with open("/proc/thread-self/ns/net") as home:
        if netns:
            with (NAMESPACES / netns).open() as there:
                _call(_libc.setns(there.fileno(), CLONE_NEWNET))
        else:
            _call(_libc.unshare(CLONE_NEWNET))
        try:
            yield
        finally:
            _call(_libc.setns(home.fileno(), CLONE_NEWNET))


def _sysctl(assignment):
    name, value = assignment.split("=")
    Path("/proc/sys", name.replace(".", "/")).write_text(value)


def _run(command, lines, check=True):
    done = subprocess.run(
        command, input="".join(f"{line}\n" for line in lines), capture_output=True, text=True
    )
    if check and done.returncode:
        raise Unbuildable(f"{command[0]}: {done.stderr.strip()}")
    return done


class Running:
    def __init__(self, network):
        self.network = network
        self.refused = []  # the steps that failed, as text
        self.routes = {}  # by namespace, as ip prints them
        self.slowed = self.slowdown = None  # its load's timing, if a mistake slows it, and by what factor
        self.listeners = []
        self._made = []
        self.sockets = []

    def build(self):
        network = self.network
        NAMESPACES.mkdir(exist_ok=True)
        for netns in network.devices:
            (NAMESPACES / netns).touch()
            with inside(None):
                _call(
                    _libc.mount(b"/proc/thread-self/ns/net", bytes(NAMESPACES / netns), None, MS_BIND, None)
                )
                self._made.append(netns)
                _sysctl("net.ipv6.conf.default." + ("accept_dad=0" if network.is_ipv6 else "disable_ipv6=1"))
        cables = _cables(network)
        for netns in network.devices:
            with inside(netns):
                self._configure(netns, cables)
            cables = []
        self.listen()

    def _steps(self, netns, tool):
        return [step for step in self.network.steps if (step.netns, step.tool) == (netns, tool)]

    def _batch(self, tool, steps, before=(), after=()):
        done = _run(
            [tool, "-force", "-batch", "-"], [*before, *(step.command for step in steps), *after], False
        )
        for line in re.findall(r"Command failed -:(\d+)", done.stderr):
            index = int(line) - 1 - len(before)
            if not 0 <= index < len(steps):
                raise Unbuildable(f"{tool}: {done.stderr.strip()}")
            self.refused.append(str(steps[index]))
        if after and not done.stdout:
            raise Unbuildable(f"{tool}: {done.stderr.strip()}")
        return done.stdout

    def _configure(self, netns, cables):
        before, after = [*cables, "link set lo up"], ["route show table all"]
        self.routes[netns] = self._batch("ip", self._steps(netns, "ip"), before, after).splitlines()
        for tool in ("bridge", "tc"):
            if steps := self._steps(netns, tool):
                self._batch(tool, steps)
        if steps := self._steps(netns, "wg"):
            words = " ".join(step.command for step in steps).split()
            secrets = [step.values["private"].text for step in steps if "private" in step.values]
            _run(
                [
                    "wg",
                    "set",
                    steps[0].device,
                    *("/dev/stdin" if word in secrets else word for word in words),
                ],
                secrets,
            )
        for step in self._steps(netns, "sysctl"):
            _sysctl(step.command)
        if steps := self._steps(netns, "nft"):
            _run(["nft", "-f", "-"], [step.command for step in steps])
        for tool in ("iptables-nft", "iptables-legacy"):
            if steps := self._steps(netns, tool):
                _run([f"{tool}-restore"], _tables(steps))
        if steps := self._steps(netns, "ipvsadm"):
            self._balance(steps)

    def _balance(self, steps):
        service, *servers = (step.command for step in steps)
        if service.startswith("-r"):
            self.refused += map(str, steps)
        else:
            _run(
                ["ipvsadm", "-R"], [f"-A {service} -s rr", *(f"-a {service} {server}" for server in servers)]
            )

    def _socket(self, netns, protocol):
        with inside(netns):
            made = socket.socket(socket.AF_INET6 if self.network.is_ipv6 else socket.AF_INET, TYPES[protocol])
        made.setblocking(False)
        for step in self._steps(netns, "setsockopt"):
            level, name, value = step.command.split()
            made.setsockopt(getattr(socket, level), getattr(socket, name), int(value))
        return made

    def listen(self):
        for step in self.network.steps:
            if step.tool == "listen" and str(step) not in self.refused:
                protocol, address, port = step.command.split()
                listener = self._socket(step.netns, protocol)
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    listener.bind((address.strip("*"), int(port)))
                except OSError:
                    self.refused.append(str(step))
                    listener.close()
                    continue
                if protocol == "tcp":
                    listener.listen()
                self.listeners.append(listener)

    def connect(self):
        traffic = self.network.traffic
        self.sockets.append(client := self._socket(traffic.netns, traffic.protocol))
        with contextlib.suppress(BlockingIOError):
            client.connect((traffic.address, traffic.port))
        return client

    def hang_up(self):
        """Leaves no socket that would send again later."""
        for each in (*self.sockets, *self.listeners):
            if each.fileno() >= 0:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.close()
        self.sockets, self.listeners = [], []

    def remove(self):
        self.hang_up()
        while self._made:
            path = NAMESPACES / self._made.pop()
            _call(_libc.umount2(bytes(path), MNT_DETACH))
            path.unlink()


def _cables(network):
    """For the first namespace's batch. Linux 6.1 looks for a new name there, so its own devices come last."""
    first = next(iter(network.devices))
    turned = [ends[2:] + ends[:2] if ends[2] == first else ends for ends in network.cables]
    line = "link add {1} netns {0} type veth peer name {3} netns {2}"
    return [line.format(*ends) for ends in sorted(turned, key=lambda ends: ends[0] == first)]


def _tables(steps):
    for table in dict.fromkeys(step.table for step in steps):
        own = [step for step in steps if step.table == table]
        yield from (
            f"*{table}",
            *(step.command for step in sorted(own, key=lambda step: not step.creates)),
            "COMMIT",
        )


def exchange(networks, timeout):
    """Sends each one's request, all at once, and gives those that got their reply."""
    readers, writers, waiting, answered = {}, {}, set(), set()

    def accept(running, listener):
        running.sockets.append(connection := listener.accept()[0])
        readers[connection] = (answer, running)

    def answer(_running, server):
        _, peer = server.recvfrom(100)
        if server.type == socket.SOCK_DGRAM:
            server.sendto(REPLY, peer)
        else:
            del readers[server]
            server.send(REPLY)
            server.close()

    def ask(running, client):
        del writers[client]
        waiting.discard(running)
        client.send(REQUEST)
        waiting.add(running)
        readers[client] = (hear, running)

    def hear(running, client):
        del readers[client]
        waiting.discard(running)
        if client.recv(100) == REPLY:
            answered.add(running)
        client.close()

    def serve(seconds):
        readable, writable, _ = select.select(readers, writers, [], seconds)
        for each, (handle, running) in [(one, readers[one]) for one in readable] + [
            (one, writers[one]) for one in writable
        ]:
            with contextlib.suppress(OSError):  # which is how traffic fails
                handle(running, each)
        return readable or writable

    for running in networks:
        for listener in running.listeners:
            readers[listener] = (accept if listener.type == socket.SOCK_STREAM else answer, running)
        with contextlib.suppress(OSError):
            writers[running.connect()] = (ask, running)
            waiting.add(running)
        while serve(0):  # or a server would seem slow while the other clients start
            pass
    deadline = time.monotonic() + timeout
    while waiting and (left := deadline - time.monotonic()) > 0:
        serve(left)
    return answered
