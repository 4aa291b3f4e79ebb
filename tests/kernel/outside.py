"""A network that the trace cannot see into: a thread that carries packets between two tun devices."""

import fcntl
import os
import select
import struct
import threading

NEAR, FAR = "10.0.7.1", "10.0.7.2"
_TUNSETIFF, _TUN_WITHOUT_PREFIX = 0x400454CA, 0x1001


def open_tun(namespace, address):
    with namespace.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", b"wan0", _TUN_WITHOUT_PREFIX))
    namespace.sysctl("net.ipv6.conf.wan0.disable_ipv6", 1)
    namespace.run(f"ip address add {address}/24 dev wan0; ip link set wan0 up")
    return descriptor


def with_ttl(packet, ttl):
    header = packet[:8] + bytes([ttl]) + packet[9:10] + b"\0\0" + packet[12:20]
    checksum = -sum(struct.unpack(">10H", header)) % 0xFFFF
    return header[:10] + struct.pack(">H", checksum) + header[12:] + packet[20:]


class Outside:
    """`faults` has a function for a port, which returns the packet to carry, several, or None."""

    def __init__(self, near, far):
        self.faults = {}
        self._ends = open_tun(near, NEAR), open_tun(far, FAR)
        self._stopped, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._carry)
        self._thread.start()

    def _carry(self):
        while self._stopped not in (ready := select.select([*self._ends, self._stopped], [], [])[0]):
            for end in ready:
                packet = os.read(end, 65536)
                for port in struct.unpack_from(">HH", packet, 20) if packet[9] in (6, 17) else ():
                    packet = self.faults[port](packet) if packet and port in self.faults else packet
                for each in packet if isinstance(packet, tuple) else filter(None, [packet]):
                    os.write(self._ends[end == self._ends[0]], each)

    def close(self):
        os.close(self._stop)
        self._thread.join()
        for descriptor in (*self._ends, self._stopped):
            os.close(descriptor)
