"""Sends packets through the router, and learns from netfilter's own log what became of each."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from pktrace.model import Flow
from tests.kernel.rulesets import HOOKS, LOG_GROUP

SO_RCVBUFFORCE, NETLINK_NETFILTER, ULOG = 33, 12, 4 << 8
MARK, IN_DEVICE, OUT_DEVICE, PAYLOAD, PREFIX = 2, 4, 5, 9, 10
STATES = ("new", "established", "related", "invalid", "untracked")
NUMBERS = {"tcp": 6, "udp": 17, "icmp": 1, "icmpv6": 58}
LAST_PORT = 9  # a datagram to it follows each packet, and ends that packet's log


def observing_table():
    def chain(name, hook, priority, *rules):
        return f"chain {name}-{hook} {{ type filter hook {hook} priority {priority}; {'; '.join(rules)}; }}\n"

    def log(text):
        return f'log group {LOG_GROUP} prefix "{text}"'

    last = f"udp dport {LAST_PORT} {log('last')} drop"
    chains = [chain("last", "prerouting", -2000, last)]
    chains += [chain("begin", hook, -1000, log(f"begin {hook}")) for hook in HOOKS]
    chains += [chain("end", hook, 1000, log(f"end {hook}")) for hook in HOOKS]
    states = [f"ct state {state} {log(f'state {state}')}" for state in STATES]
    chains += [chain("state", hook, -199, *states) for hook in ("prerouting", "output")]
    return f"table inet observer {{\n{''.join(chains)}}}\n"


class Sent(NamedTuple):
    origin: str  # left or right, or empty for the router itself
    flow: Flow  # of ICMP, `sport` is the echo's number
    flags: int = 2
    is_reply: bool = False
    mark: int = 0
    padding: int = 0

    @property
    def icmp_type(self):
        return {"icmp": (8, 0), "icmpv6": (128, 129)}.get(self.flow.proto, (None, None))[self.is_reply]


class Logged(NamedTuple):
    kind: str  # the prefix's first word
    name: str
    flow: Flow
    mark: int
    iif: str
    oif: str


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    return struct.pack("!H", 0xFFFF - (total % 0xFFFF or 0xFFFF))


def built(sent, tag):
    flow, body = sent.flow, bytes(sent.padding) + tag
    family = socket.AF_INET6 if ":" in flow.src else socket.AF_INET
    ends, number = (
        socket.inet_pton(family, flow.src) + socket.inet_pton(family, flow.dst),
        NUMBERS[flow.proto],
    )
    if flow.proto == "tcp":
        numbers = (5000, 1001) if sent.is_reply else (1000, 0)
        at, head = 16, struct.pack("!HHIIBBH4x", flow.sport, flow.dport, *numbers, 5 << 4, sent.flags, 9999)
    elif flow.proto == "udp":
        at, head = 6, struct.pack("!HHH2x", flow.sport, flow.dport, 8 + len(body))
    else:
        at, head = 2, struct.pack("!B3xHH", sent.icmp_type, flow.sport, 1)
    size = len(head + body)
    pseudo = b"" if flow.proto == "icmp" else ends + struct.pack("!HH", number, size)
    rest = head[:at] + checksum(pseudo + head + body) + head[at + 2 :] + body
    if family == socket.AF_INET6:
        return struct.pack("!IHBB", 6 << 28, size, number, 64) + ends + rest
    head = struct.pack("!BxHHHBB", 0x45, 20 + size, 1, 0, 64, number)
    return head + checksum(head + ends) + ends + rest


def flow_of(packet):
    family, number, at, size = (
        (socket.AF_INET, packet[9], 12, 4) if packet[0] >> 4 == 4 else (socket.AF_INET6, packet[6], 8, 16)
    )
    src, dst = (socket.inet_ntop(family, packet[start : start + size]) for start in (at, at + size))
    proto = next(name for name in NUMBERS if NUMBERS[name] == number)
    sport, dport, echo = struct.unpack_from("!HHH", packet, at + 2 * size)
    return Flow(proto, src, echo, dst, None) if "icmp" in proto else Flow(proto, src, sport, dst, dport)


def attributes(data):
    found, at = {}, 0
    while at < len(data):
        length, kind = struct.unpack_from("<HH", data, at)
        found[kind] = data[at + 4 : at + length]
        at += length + 3 & ~3
    return found


class Observer:
    def __init__(self, net):
        router, self._count = net.router, 0
        router.nft(observing_table())
        self._log = router.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        self._log.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
        # Bind to the group, copy whole packets, and send each at once.
        settings = struct.pack("<HHB3x", 5, 1, 1) + struct.pack("<HH", 10, 2) + struct.pack("!IB3x", 9999, 2)
        settings += struct.pack("<HH", 8, 5) + struct.pack("!I", 1)
        self._log.send(
            struct.pack("<IHH8x", 20 + len(settings), ULOG | 1, 1) + struct.pack("!xxH", LOG_GROUP) + settings
        )
        self._wires, self._links = {}, {}
        for side, host in (("left", net.client), ("right", net.server)):
            self._wires[side] = host.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
            with router.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as end:
                end.bind((side, 0))
                self._links[side] = end.getsockname()[4]
        families = (socket.AF_INET, socket.AF_INET6)
        self._own = {
            family: router.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) for family in families
        }
        with router.entered():
            self._devices = dict(socket.if_nameindex())

    def _transmit(self, side, packet):
        kind = 0x800 if packet[0] >> 4 == 4 else 0x86DD
        self._wires[side].sendto(packet, ("eth0", kind, 0, 0, self._links[side]))

    def send(self, sent):
        """Its length, and its log. All must be sent on one CPU, to stay in order."""
        self._count += 1
        tag = b"tag:%04x" % (self._count & 0xFFFF)
        packet = built(sent, tag)
        if sent.origin:
            self._transmit(sent.origin, packet)
        else:
            own = self._own[socket.AF_INET6 if ":" in sent.flow.dst else socket.AF_INET]
            own.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, sent.mark)
            with suppress(OSError):  # as for a drop
                own.sendto(packet, (sent.flow.dst, 0))
        self._transmit("left", built(Sent("left", Flow("udp", "10.0.1.7", 9, "10.0.1.1", LAST_PORT)), tag))
        log = []
        while True:
            data = self._log.recv(1 << 16)
            entry = attributes(data[20 : struct.unpack_from("<I", data)[0]])
            kind, _, name = entry[PREFIX].rstrip(b"\0").decode().partition(" ")
            if kind == "last":
                return len(packet), log
            payload = entry[PAYLOAD]
            if payload.endswith(tag) and len(payload) == len(packet) and not is_an_answer(payload, sent):
                mark, iif, oif = (
                    int.from_bytes(entry.get(key, b""), "big") for key in (MARK, IN_DEVICE, OUT_DEVICE)
                )
                log.append(
                    Logged(kind, name, flow_of(payload), mark, self._devices.get(iif), self._devices.get(oif))
                )


def is_an_answer(packet, sent):
    """The router's echo has the same payload."""
    return sent.icmp_type is not None and packet[20 if packet[0] >> 4 == 4 else 40] != sent.icmp_type
