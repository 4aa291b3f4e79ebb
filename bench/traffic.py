"""Two throw-away namespaces joined by a veth, and the program that sends between them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.errors import Failure

CLIENT_ADDRESS, SERVER_ADDRESS = "10.0.9.1", "10.0.9.2"
CLOSED_ADDRESS = "10.0.9.3"  # the server's too, but no socket is bound to it
SILENT_ADDRESS = "10.0.10.1"  # see add_sink
CLIENT_MAC, SERVER_MAC = "02:00:00:00:09:01", "02:00:00:00:09:02"
MATCHED_PORT, OTHER_PORT = 9000, 9001
FOLLOWED_PACKETS = 100

PCAP_FILTER = f"udp dst port {MATCHED_PORT}"
SCAPY_FILTER = f"UDP(dport={MATCHED_PORT})"


def build(program: Path) -> None:
    constants = {
        "SERVER_ADDRESS": f'"{SERVER_ADDRESS}"',
        "CLOSED_ADDRESS": f'"{CLOSED_ADDRESS}"',
        "SILENT_ADDRESS": f'"{SILENT_ADDRESS}"',
        "MATCHED_PORT": MATCHED_PORT,
        "OTHER_PORT": OTHER_PORT,
        "FOLLOWED_PACKETS": FOLLOWED_PACKETS,
    }
    defines = [f"-D{name}={value}" for name, value in constants.items()]
    source = str(Path(__file__).with_suffix(".c"))
    subprocess.run(["gcc", "-O2", "-Wall", "-Wextra", *defines, "-o", str(program), source], check=True)


class Traffic:
    def __init__(self, process: subprocess.Popen[str], namespaces: tuple[str, str]) -> None:
        self._process = process
        self.namespaces = namespaces  # the client's and the server's

    def outrank_readers(self) -> None:
        """On one CPU, no tracer's reader then runs while packets are sent."""
        os.sched_setscheduler(self._process.pid, os.SCHED_FIFO, os.sched_param(50))

    def add_sink(self) -> None:
        """What the client sends to SILENT_ADDRESS then vanishes, and is no drop."""
        lines = ["link add sink type dummy", "link set sink addrgenmode none", "link set sink up"]
        _ip(
            "-n",
            self.namespaces[0],
            "-batch",
            "-",
            batch="\n".join([*lines, f"route add {SILENT_ADDRESS} dev sink\n"]),
        )

    def segments_sent(self) -> int:
        """By both ends' devices, which carry nothing but what is measured."""
        paths = ["cat", "/sys/class/net/eth0/statistics/tx_packets"]
        return sum(
            int(subprocess.check_output(["ip", "netns", "exec", each, *paths])) for each in self.namespaces
        )

    def send(self, workload: str, count: int) -> int:
        """Runs one of traffic.c's workloads, and returns its CPU time in nanoseconds."""
        assert self._process.stdin and self._process.stdout
        try:
            os.write(self._process.stdin.fileno(), f"{workload} {count}\n".encode())
            return int(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise Failure(f"the traffic program ended during '{workload} {count}'") from None


def _ip(*arguments: str, batch: str | None = None) -> None:
    subprocess.run(["ip", *arguments], input=batch, text=True, check=True)


def _configure(netns: str, addresses: list[str], neighbours: list[str], neighbour_mac: str) -> None:
    """Fixed neighbours and no IPv6 address: the link carries nothing but what is measured."""
    lines = ["link set eth0 addrgenmode none", "link set eth0 up"]
    lines += [f"address add {address}/24 dev eth0" for address in addresses]
    lines += [f"neigh add {address} lladdr {neighbour_mac} dev eth0" for address in neighbours]
    _ip("-n", netns, "-batch", "-", batch="\n".join(lines) + "\n")


@contextmanager
def open_traffic(program: Path, name: str = "bench") -> Iterator[Traffic]:
    client, server = f"{name}-client", f"{name}-server"
    with ExitStack() as stack:
        for netns in (client, server):
            _ip("netns", "add", netns)
            stack.callback(_ip, "netns", "delete", netns)
        peer = ["peer", "name", "eth0", "address", SERVER_MAC, "netns", server]
        _ip("-n", client, "link", "add", "eth0", "address", CLIENT_MAC, "type", "veth", *peer)
        _configure(client, [CLIENT_ADDRESS], [SERVER_ADDRESS, CLOSED_ADDRESS], SERVER_MAC)
        _configure(server, [SERVER_ADDRESS, CLOSED_ADDRESS], [CLIENT_ADDRESS], CLIENT_MAC)
        command = [str(program), f"/run/netns/{client}", f"/run/netns/{server}"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        yield Traffic(stack.enter_context(process), (client, server))
