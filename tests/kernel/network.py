"""Throw-away namespaces: client, router and server, as lab/topology builds them."""

import ctypes
import os
import socket
import subprocess
from pathlib import Path
from socket import SOCK_DGRAM

from pktrace.kernel.namespaces import entered

MNT_DETACH = 2
TOPOLOGY = Path(__file__).resolve().parents[2] / "lab/topology"


class Namespace:
    def __init__(self, name):
        self.name, self.path = name, f"/run/netns/{name}"
        self.inode = os.stat(self.path).st_ino
        self._sockets = []

    def entered(self):
        return entered(self.path, self.inode)

    def run(self, script, check=True, input=None):
        with self.entered():
            result = subprocess.run(
                ["sh", "-ec", script], capture_output=True, text=True, input=input, timeout=120
            )
        assert result.returncode == 0 or not check, f"{script}: {result.stderr}"
        return result.stdout

    def nft(self, rules):
        return self.run("nft -f -", input=rules)

    def sysctl(self, name, value):
        with self.entered():
            Path("/proc/sys", name.replace(".", "/")).write_text(str(value))

    def socket(self, family=socket.AF_INET, kind=SOCK_DGRAM, proto=0):
        with self.entered():
            return self.keep(socket.socket(family, kind, proto))

    def keep(self, made):
        """Until the namespace is closed."""
        made.settimeout(30)
        self._sockets.append(made)
        return made

    def bound(self, address, port, kind=SOCK_DGRAM):
        made = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        made.bind((address, port))
        return made

    def send(self, address, port, payload=b"hello", *options):
        """One datagram. `options` are the arguments of setsockopt calls."""
        sender = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        for option in options:
            sender.setsockopt(*option)
        sender.sendto(payload, (address, port))
        return sender

    def close(self):
        for made in self._sockets:
            made.close()
        ctypes.CDLL(None).umount2(self.path.encode(), MNT_DETACH)
        os.unlink(self.path)


class Net:
    def __init__(self):
        subprocess.run([TOPOLOGY], check=True)
        self._all = [Namespace(name) for name in ("client", "router", "server")]
        self.client, self.router, self.server = self._all

    def add(self, name):
        subprocess.run(["ip", "netns", "add", name], check=True)
        self._all.append(added := Namespace(name))
        added.run("ip link set lo up")
        return added

    def remove(self, namespace):
        self._all.remove(namespace)
        namespace.close()

    def warm_up(self, *servers):
        """So that no packet of a test waits for ARP or neighbour discovery."""
        for address in servers or ("10.0.2.2",):
            with self.server.bound(address, 9) as receiver, self.client.send(address, 9) as sender:
                receiver.sendto(*receiver.recvfrom(100))
                sender.recv(100)

    def close(self):
        for namespace in self._all:
            namespace.close()
