"""Seeded packets and filters, with libpcap's interpreter and scapy's dissection as the oracles."""

import ctypes
import ipaddress
import operator
import struct
from functools import cache

from scapy.contrib.geneve import GENEVE
from scapy.layers.dns import DNS
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import (
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
)
from scapy.layers.l2 import ARP, GRE, Dot1AD, Dot1Q, Ether
from scapy.layers.sctp import SCTP
from scapy.layers.vxlan import VXLAN
from scapy.packet import Raw

from pktrace.filter.syntax import libpcap

V4 = ["10.0.1.2", "10.0.2.2", "10.0.2.255", "192.168.5.2", "224.0.0.1"]
V6 = ["fd00:1::2", "fd00:2::2", "fd00:2::ffff:ffff", "fd00:2:0:1::", "ff02::1"]
MACS = ["02:00:00:00:00:01", "02:00:00:00:01:00", "ff:ff:ff:ff:ff:ff"]
PORTS = [0, 22, 80, 81, 443, 5000, 5010, 65535]

# The values that packets have, and that filters ask for.
FIELDS = {
    Ether: {"dst": MACS},
    Dot1Q: {"vlan": [7, 8, 4094], "prio": [0, 5]},
    ARP: {"op": [1, 2], "psrc": V4, "pdst": V4, "hwsrc": MACS, "hwdst": MACS},
    IP: {"src": V4, "dst": V4, "ttl": [1, 5, 64, 255], "tos": [0, 0xB8], "flags": [0, 2], "id": [1, 0x8000]},
    IPv6: {"src": V6, "dst": V6, "hlim": [1, 64], "tc": [0, 0xB8], "fl": [0, 0x10000, 0xFFFFF]},
    TCP: {"sport": PORTS, "dport": PORTS, "flags": [2, 0x12, 0x10, 0x104], "seq": [0, 2**31, 2**32 - 1]},
    UDP: {"sport": PORTS, "dport": PORTS},
    SCTP: {"sport": PORTS, "dport": PORTS, "tag": [1, 2**31]},
    ICMP: {"type": [0, 8], "id": [1, 300], "seq": [0, 9]},
    ICMPv6EchoRequest: {"id": [1, 300], "seq": [0, 9]},
    ICMPv6ND_NS: {"tgt": V6},
    DNS: {"id": [1, 0xBEEF], "qr": [0, 1], "rcode": [0, 3], "opcode": [0, 5]},
    VXLAN: {"vni": [42, 0x10000, 0xFFFFFF]},
    GENEVE: {"vni": [42, 0x10000, 0xFFFFFF]},
    GRE: {"key": [42, 2**31]},
}
SKIPPED = (Dot1Q, IPv6ExtHdrHopByHop, IPv6ExtHdrDestOpt, IPv6ExtHdrRouting, IPv6ExtHdrFragment)
TEMPLATES = [
    (Ether, Dot1Q),
    (Ether, IP),
    (IP, TCP),
    (IPv6, UDP),
    (UDP, DNS),
    (VXLAN, Ether, IP),
    (VXLAN, Ether, IP, TCP),
    (GENEVE, Ether, IPv6),
    (GRE, IP, UDP),
    (IP, IP),
    (IP, IPv6),
]
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _layer(rng, cls, **fixed):
    return cls(**{**{name: rng.choice(values) for name, values in FIELDS[cls].items()}, **fixed})


def _link(rng, source):
    ether = _layer(rng, Ether, src=source)
    tags = rng.choice([0, 0, 0, 1, 2])
    ether = ether / Dot1AD(vlan=100) if tags == 2 else ether
    return ether / _layer(rng, Dot1Q) if tags else ether


def _network(rng, nested):
    if rng.random() < 0.55:
        packet = _layer(rng, IP, options=[IPOption_NOP()] * rng.choice([0, 0, 4, 40]))
    else:
        packet = _layer(rng, IPv6)
        routing = IPv6ExtHdrRouting(addresses=V6[:2])
        extensions = [IPv6ExtHdrHopByHop(), IPv6ExtHdrDestOpt(), routing, IPv6ExtHdrFragment()]
        for extension in extensions if rng.random() < 0.5 else ():
            packet = packet / extension if rng.random() < 0.5 else packet
    kinds = [TCP, TCP, UDP, UDP, SCTP, DNS] + ([ICMP] if IP in packet else [ICMPv6EchoRequest, ICMPv6ND_NS])
    kind = rng.choice(kinds if nested else [*kinds, VXLAN, VXLAN, GENEVE, GRE, IP])
    if kind is DNS:
        carrier = rng.choice([UDP(sport=53, dport=5000), UDP(sport=5000, dport=53), TCP(sport=80, dport=53)])
        return packet / carrier / _layer(rng, DNS)
    if kind in (VXLAN, GENEVE):
        udp = UDP(sport=5000, dport=4789 if kind is VXLAN else 6081)
        return packet / udp / _layer(rng, kind) / _link(rng, MACS[0]) / _network(rng, True)
    if kind is GRE:
        options = {name: rng.randrange(2) for name in ("chksum_present", "key_present", "seqnum_present")}
        return packet / _layer(rng, GRE, **options) / _network(rng, True)
    if kind is IP:
        return packet / _network(rng, True)
    packet /= _layer(rng, kind)
    return packet / Raw(rng.choice([b"", b"GET / HTTP/1.1"])) if kind in (TCP, UDP) else packet


def random_frame(rng):
    link, chance = _link(rng, MACS[0]), rng.random()
    if chance < 0.08:
        return bytes(link / _layer(rng, ARP))
    if chance < 0.16:
        number = rng.choice([6, 17])
        later = [
            _layer(rng, IP, frag=185, proto=number),
            _layer(rng, IPv6) / IPv6ExtHdrFragment(offset=185, nh=number),
        ]
        return bytes(link / rng.choice(later) / Raw(b"\0\x50\0\x50" * 6))
    return bytes(link / _network(rng, False))


@cache
def _own_layers(frame):
    """The layers as scapy dissects them, and how many come before the inside of a tunnel."""
    layers = list(Ether(frame).iterpayloads())
    networks = [index for index, layer in enumerate(layers) if type(layer) in (IP, IPv6)]
    tunnels = [index + 1 for index, layer in enumerate(layers) if type(layer) in (VXLAN, GENEVE, GRE)]
    return layers, min([len(layers), *networks[1:], *tunnels])


def _find(frame, classes):
    """The layers that a template names, or None."""
    layers, outer = _own_layers(frame)
    index = next((index for index in range(outer) if type(layers[index]) is classes[0]), None)
    if index is None:
        return None
    found, rest = [layers[index]], iter(layers[index + 1 :])
    for cls in classes[1:]:
        found.append(
            next((each for each in rest if type(each) is cls or not isinstance(each, SKIPPED)), None)
        )
        if type(found[-1]) is not cls:
            return None
    return found


def _number(value):
    if not isinstance(value, str):
        return int(value)
    return int(value.replace(":", ""), 16) if value in MACS else int(ipaddress.ip_address(value))


def _value_test(rng, cls, name):
    """A value as a template takes it, and what it means for a number."""
    values = FIELDS[cls][name]
    low, high = sorted(rng.choices(values, k=2), key=_number)
    form = rng.randrange(4)
    if form == 0:
        return repr([low, high]), lambda number: number in (_number(low), _number(high))
    if form == 1:
        return f"[{(low, high)!r}]", lambda number: _number(low) <= number <= _number(high)
    if form == 2 and values in (V4, V6):
        length = rng.choice([0, 8, 23, 24, 31] if values is V4 else [0, 16, 32, 63, 64, 97])
        network = ipaddress.ip_network(f"{low}/{length}", strict=False)
        return repr(str(network)), lambda number: int(network[0]) <= number <= int(network[-1])
    return repr(low), lambda number: number == _number(low)


def _holds(frame, classes, tests):
    layers = _find(frame, classes)
    if layers is None:
        return False
    values = [(getattr(layers[position], name), test) for position, name, test in tests]
    return all(value is not None and test(_number(value)) for value, test in values)


def _condition(rng):
    form, cls = rng.randrange(7), rng.choice([*FIELDS, IP, IP, IPv6, TCP, UDP])
    if form == 0:
        text = rng.choice(["{} in pkt", "pkt.haslayer({})", "{}()"]).format(cls.__name__)
        return text, lambda frame: _holds(frame, [cls], [])
    if form <= 2:
        classes, parts, tests = rng.choice(TEMPLATES), [], []
        for position, cls in enumerate(classes):
            # A port that is given takes the place of the usual one, which scapy does not know.
            names = (
                [] if classes[position:] == (UDP, DNS) else rng.sample(list(FIELDS[cls]), rng.randrange(2))
            )
            given = {name: _value_test(rng, cls, name) for name in names}
            tests += [(position, name, test) for name, (_, test) in given.items()]
            parts.append(
                f"{cls.__name__}({', '.join(f'{name}={text}' for name, (text, _) in given.items())})"
            )
        return "/".join(parts), lambda frame: _holds(frame, classes, tests)
    name = rng.choice(list(FIELDS[cls]))
    subject = rng.choice(["{}.{}", "pkt[{}].{}"]).format(cls.__name__, name)
    value, mask = rng.choices(FIELDS[cls][name], k=2)
    symbol = rng.choice(list(COMPARISONS))
    if form == 3:
        text, test = _value_test(rng, cls, name)
        text = f"{subject} in {text}"
    elif form == 4:
        text = f"{subject} & {mask!r} {symbol} {_number(value) & _number(mask)}"

        def test(number):
            return COMPARISONS[symbol](number & _number(mask), _number(value) & _number(mask))
    else:
        text = f"{subject} {symbol} {value!r}"

        def test(number):
            return COMPARISONS[symbol](number, _number(value))

    return text, lambda frame: _holds(frame, [cls], [(0, name, test)])


def random_expression(rng, depth=2):
    """A scapy-style expression, and a function that answers it for a frame through scapy."""
    form = rng.randrange(5) if depth else 0
    if form < 2:
        return _condition(rng)
    left, left_holds = random_expression(rng, depth - 1)
    if form == 2:
        return f"not ({left})", lambda frame: not left_holds(frame)
    right, right_holds = random_expression(rng, depth - 1)
    if form == 3:
        return f"({left}) and ({right})", lambda frame: left_holds(frame) and right_holds(frame)
    return f"({left}) or ({right})", lambda frame: left_holds(frame) or right_holds(frame)


def _arithmetic(rng, depth):
    if not depth or rng.random() < 0.3:
        protocol, size = rng.choice(["ip", "ip6", "tcp", "udp", "ether"]), rng.choice([1, 1, 2, 4])
        return rng.choice(["len", f"{protocol}[{rng.randrange(24)}:{size}]", f"ip[ip[9] & 15:{size}]"])
    right = _arithmetic(rng, depth - 1) if rng.random() < 0.5 else rng.randrange(1, 32)
    left = rng.choice(["", "", "-"]) + _arithmetic(rng, depth - 1)
    return f"({left} {rng.choice([*'+-*/%&|^', '<<', '>>'])} {right})"


def random_pcap(rng, depth=2, vlan=True):
    if depth and rng.random() < 0.6:
        left, right = (random_pcap(rng, depth - 1, vlan) for _ in range(2))
        return rng.choice([f"({left}) and ({right})", f"({left}) or ({right})", f"not ({left})"])
    side = rng.choice(["", "src ", "dst "])
    return rng.choice(
        [
            rng.choice(
                ["ip", "ip6", "arp", "tcp", "udp", "icmp", "icmp6", "sctp", "ip multicast", "broadcast"]
            ),
            rng.choice(["vlan", "vlan 7", "vlan and udp", "vlan and vlan 8"]) if vlan else "ip proto 47",
            f"{side}host {rng.choice(V4 + V6)}",
            f"{side}net {rng.choice(['10.0.2.0/24', '10.0.0.0/8', 'fd00:2::/64'])}",
            f"{rng.choice(['', 'tcp ', 'udp '])}{side}port {rng.choice(PORTS)}",
            f"{side}portrange 80-5000",
            f"ether dst {rng.choice(MACS)}",
            f"{rng.choice(['less', 'greater'])} {rng.randrange(40, 160)}",
            rng.choice(["tcp[tcpflags] & tcp-syn != 0", "tcp[((tcp[12] & 0xf0) >> 2):4] = 0x47455420"]),
            f"{_arithmetic(rng, 2)} {rng.choice(list(COMPARISONS))} {rng.choice([0, 5, 64, 2**31])}",
            f"{_arithmetic(rng, 1)} {rng.choice(list(COMPARISONS))} {_arithmetic(rng, 1)}",
        ]
    )


def libpcap_oracle(text):
    """A function that answers the filter, compiled whole, by libpcap's own interpreter."""
    code = b"".join(libpcap.CLASSIC_INSTRUCTION.pack(*each) for each in libpcap.compile_classic(text))
    buffer = ctypes.create_string_buffer(code)

    def holds(frame):
        program = libpcap.Program(len(code) // 8, ctypes.addressof(buffer))
        header = struct.pack("llII", 0, 0, len(frame), len(frame))
        return bool(libpcap.library().pcap_offline_filter(ctypes.byref(program), header, frame))

    return holds


def random_pcap_filters(rng, count, vlan=True):
    """Filters with their oracles, leaving out those that libpcap finds contradictory."""
    filters = []
    while len(filters) < count:
        text = random_pcap(rng, vlan=vlan)
        try:
            filters.append((text, libpcap_oracle(text)))
        except libpcap.PcapSyntaxError:
            continue
    return filters
