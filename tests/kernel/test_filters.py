"""Filters in the kernel: they pass its verifier, and pick what scapy, libpcap and tcpdump pick.

Starting a trace is slow under emulation, so most tests join many conditions into one filter, each
behind a mark that only its own packets have.
"""

import fcntl
import os
import random
import socket
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import filterfalse, islice
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest, IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrHopByHop
from scapy.layers.l2 import ARP, Ether
from scapy.packet import Raw

from pktrace.collect.collector import GRACE_SECONDS, Collector
from pktrace.collect.request import Request
from pktrace.filter.parse import parse
from pktrace.model import Family, Summary, spoken
from pktrace.packets.pipeline import Pipeline
from tests.kernel.support import wait_until
from tests.unit.filter_cases import random_expression, random_frame, random_pcap_filters
from tests.unit.filter_machine import without_tags

TUNSETIFF, IFF_TUN, IFF_TAP, IFF_NO_PI = 0x400454CA, 1, 2, 0x1000
UDP_SEGMENT = 103
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
SERVER = "10.0.2.2"


@contextmanager
def matching(text, **options):
    """Yields a list that, after the block, holds the packets that the filter itself picked."""
    packets, pipeline = [], Pipeline()
    with Collector(Request(filter=parse(text, **options), filter_text=text)) as collector:
        yield packets
        collector.stop(GRACE_SECONDS)
        collector.release()
        events = [event for record in collector.records() for event in pipeline.feed(record)]
    events += pipeline.finish()
    assert [event.lost.packets for event in events if isinstance(event, Summary)] == [0]
    families = [event for event in events if isinstance(event, Family) and not event.waiting]
    packets += [packet for family in families for packet in family.packets if packet.matched]


@contextmanager
def virtual_device(namespace, name, kind):
    """A tun or tap device, as the file at its far end."""
    with namespace.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
    with open(descriptor, "r+b", buffering=0) as file:
        fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH22x", name.encode(), kind | IFF_NO_PI))
        namespace.run(f"ip link set {name} up")
        yield file


def send_frames(namespace, device, frames):
    with namespace.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        for frame in frames:
            sender.sendto(bytes(frame), (device, 0))


def assert_kernel_agrees(net, rng, cases):
    """Each case is a condition and its oracle. The source address tells the case and the frame."""
    corpus = [random_frame(rng) for _ in range(80)]
    frames, expected = [], set()
    for case, (_, holds) in enumerate(cases):
        yes, no = (list(islice(choose(holds, corpus), 3)) for choose in (filter, filterfalse))
        numbered = [frame[:6] + bytes([6, 0, 0, 0, case, n]) + frame[12:] for n, frame in enumerate(yes + no)]
        frames += numbered
        expected |= {frame[6:12] for frame in numbered if holds(frame)}
    text = " or ".join(
        f'(Ether(src=("6:0:0:0:{case:x}:0", "6:0:0:0:{case:x}:ff")) and ({condition}))'
        for case, (condition, _) in enumerate(cases)
    )
    # They end in a tap device's queue, so that no later step changes them.
    with virtual_device(net.client, "sink", IFF_TAP), matching(text) as packets:
        send_frames(net.client, "sink", frames)
    picked = {packet.headers.frame[6:12] for packet in packets}
    assert [(cases[source[4]][0], source in expected) for source in picked ^ expected] == []
    assert len(expected) > len(cases)


@pytest.mark.quick_on("6.1")
def test_generated_expressions_pick_what_scapy_picks(net):
    rng = random.Random(3)
    assert_kernel_agrees(net, rng, [random_expression(rng, 1) for _ in range(16)])


@pytest.mark.quick_on("6.1")
def test_generated_pcap_filters_pick_what_libpcap_picks(net):
    rng = random.Random(3)
    cases = [
        (f'pcap("{text}")', lambda frame, holds=holds: holds(without_tags(frame)))
        for text, holds in random_pcap_filters(rng, 20, vlan=False)
    ]
    assert_kernel_agrees(net, rng, cases)


def udp(source, *, to="10.77.0.1", port=9):
    return IP(src=f"10.77.0.{source}", dst=to) / UDP(sport=1000, dport=port)


def ipv6(source):
    return IPv6(src=f"fd77::{source}", dst="fd77::1")


# The source address tells each packet from the others, and from the kernel's own chatter.
STREAM = {
    "arp": ARP(psrc="10.77.0.10", pdst="10.77.0.9", hwsrc=ETHER.src),
    "tcp": IP(src="10.77.0.11", dst="10.77.0.1") / TCP(dport=9),
    "udp": udp(12),
    "other port": udp(13, port=10),
    "later fragment": IP(src="10.77.0.14", dst="10.77.0.1", proto=17, frag=185) / Raw(b"\0\x09" * 8),
    "icmp6": ipv6(15) / ICMPv6EchoRequest(),
    "udp6": ipv6(16) / UDP(sport=1000, dport=9),
    "extension headers": ipv6(17) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / UDP(sport=1000, dport=9),
}
TAGGED = {"offloaded tag": udp(20), "tag in the frame": udp(21), "vlan 8": udp(22)}
TUN = {"tun": udp(30), "tun6": ipv6(31) / UDP(sport=1000, dport=9), "tun, other port": udp(32, port=10)}
NAMES = {
    packet.psrc if ARP in packet else packet.src: name for name, packet in {**STREAM, **TAGGED, **TUN}.items()
}
PORT_9 = {"udp", "udp6", "tun", "tun6", *TAGGED}


def names(packets):
    """The names of those scapy packets that belong to the stream."""
    networks = [packet.payload.payload if packet.type == 0x8100 else packet.payload for packet in packets]
    sources = [network.psrc if ARP in network else getattr(network, "src", None) for network in networks]
    return {NAMES[source] for source in sources if source in NAMES}


@pytest.fixture
def wire(net):
    """The receiving namespace, and a function that sends it the whole stream."""
    sender, receiver = net.add("sender"), net.add("receiver")
    sender.run(
        f"ip link add wire type veth peer name wire netns {receiver.name} && ip link set wire up && "
        "ip link add link wire name seven up type vlan id 7 && "
        "ip link add link wire name eight up type vlan id 8"
    )
    receiver.run(
        "ip address add 10.77.0.1/24 dev wire && ip address add fd77::1/64 dev wire nodad && "
        "ip link set wire up"
    )
    wait_until(lambda: sender.run("ip -o link").count("state UP") == 3)
    with virtual_device(receiver, "tun", IFF_TUN) as tun:

        def send():
            send_frames(sender, "wire", [ETHER / packet for packet in STREAM.values()])
            send_frames(sender, "seven", [ETHER / TAGGED["offloaded tag"]])
            send_frames(sender, "eight", [ETHER / TAGGED["vlan 8"]])
            sender.run("ethtool -K wire txvlan off")
            send_frames(sender, "seven", [ETHER / TAGGED["tag in the frame"]])
            for packet in TUN.values():
                tun.write(bytes(packet))

        yield receiver, send


@contextmanager
def tcpdump(namespace, device, text, directory):
    """Yields a function that tells the packets picked so far, as Ethernet frames."""
    path = directory / f"{device}.pcap"
    command = ["tcpdump", "-pnU", "--immediate-mode", "-Z", "root", "-i", device, "-w", str(path), text]
    with namespace.entered():
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def picked():
        data, position, packets = path.read_bytes(), 24, []
        while position + 16 <= len(data):
            (size,) = struct.unpack_from("I", data, position + 8)
            body, position = data[position + 16 : position + 16 + size], position + 16 + size
            if position <= len(data):
                packets.append(
                    ETHER / (IP if body[0] >> 4 == 4 else IPv6)(body) if device == "tun" else Ether(body)
                )
        return packets

    with process:
        try:
            assert any("listening on" in line for line in process.stderr)
            yield picked
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("udp port 9", PORT_9, marks=pytest.mark.quick_on("6.1")),
        pytest.param("vlan 7", {"offloaded tag", "tag in the frame"}, marks=pytest.mark.quick_on("6.1")),
        pytest.param("arp or icmp6", {"arp", "icmp6"}, marks=pytest.mark.quick_on("6.12")),
        pytest.param(
            "udp",
            {*PORT_9, "other port", "later fragment", "tun, other port"},
            marks=pytest.mark.quick_on("6.12"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pktrace_and_tcpdump_pick_the_same_packets_from_a_mixed_stream(wire, tmp_path, text, expected):
    receiver, send = wire
    devices = ["wire"] if "vlan" in text else ["wire", "tun"]  # tcpdump refuses `vlan` on a tun device
    with ExitStack() as stack:
        dumps = [stack.enter_context(tcpdump(receiver, device, text, tmp_path)) for device in devices]

        def by_tcpdump():
            return names(packet for picked in dumps for packet in picked())

        with matching(text) as packets:
            send()
            wait_until(lambda: by_tcpdump() >= expected)
        assert names(Ether(packet.headers.frame) for packet in packets) == by_tcpdump() == expected


@pytest.mark.kernels("7.3")
def test_a_scapy_style_filter_also_steps_over_extension_headers(wire):
    _, send = wire
    with matching("UDP.dport == 9") as packets:
        send()
    assert names(Ether(packet.headers.frame) for packet in packets) == {*PORT_9, "extension headers"}


@pytest.fixture
def cgroups():
    """Puts this process in /filters/inner. /filters/other stays empty."""
    root = Path("/sys/fs/cgroup")
    home = root / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    made = [root / "filters", root / "filters/inner", root / "filters/other"]
    for path in made:
        path.mkdir()
    (made[1] / "cgroup.procs").write_text("0")
    yield
    (home / "cgroup.procs").write_text("0")
    for path in reversed(made):
        path.rmdir()


@pytest.mark.long
def test_metadata_is_tested_wherever_on_the_path_it_holds(net, cgroups):
    net.router.run("ip link set right mtu 1400")
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; meta mark set 0x90; }; }")
    comm, inode = Path("/proc/self/comm").read_text().strip(), os.stat("/run/netns/server").st_ino
    cases = {
        "skb.mark == 7": True,
        "skb.mark & 0xf0 == 0x90 and netns == router": True,
        "skb.mark == 8": False,
        "skb.dev.mtu < 1500": True,
        "skb.dev.mtu == 1399": False,
        'skb.dev.name == "lef*" and skb.protocol == 0x800 and skb.pkt_type == 0': True,
        "skb.pkt_type == 2": False,
        "IP.ttl == 63": True,
        "IP.ttl == 62": False,
        "dev == right and outbound": True,
        "dev == right and inbound": False,
        'dev == left and pcap("inbound")': True,
        'not dev in ["eth0", "left", "right"]': False,
        f"netns == {inode}": True,
        'netns == "/run/netns/client" and dev == left': False,
        f"netns == {os.getpid()}": False,
        f'pid == {os.getpid()} and comm == "{comm}"': True,
        f"pid != {os.getpid()}": False,
        'comm == "other"': False,
        'cgroup == "/filters"': True,
        'cgroup == "/sys/fs/cgroup/filters/inner"': True,
        'cgroup == "/filters/other"': False,
    }
    ports = dict(enumerate(cases, 7000))
    text = " or ".join(f"(UDP.dport == {port} and {condition})" for port, condition in ports.items())
    with matching(text) as packets, net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 7)
        for port in ports:
            sender.sendto(b"x", (SERVER, port))
    picked = {packet.flow.dport for packet in packets}
    assert {condition: port in picked for port, condition in ports.items()} == cases


@pytest.mark.long
def test_500_hosts_pass_the_verifier_in_both_languages(net):
    hosts = [f"10.78.{number // 250}.{number % 250 + 1}" for number in range(501)]
    hosts6 = [f"fd78:{number}::1" for number in range(501)]
    in_pcap = " or ".join(f"host {host}" for host in hosts[:500])
    text = f'(UDP.dport == 1 and pcap("{in_pcap}")) or (UDP.dport == 2 and IP.src in {hosts[:500]})'
    text += f" or (UDP.dport == 3 and IPv6.src in {hosts6[:500]})"
    numbers = (0, 257, 499, 500)
    sent = [IP(src=hosts[n], dst=hosts[500]) / UDP(sport=n, dport=port) for n in numbers for port in (1, 2)]
    sent += [IPv6(src=hosts6[n], dst=hosts6[500]) / UDP(sport=n, dport=3) for n in numbers]
    with virtual_device(net.client, "sink", IFF_TAP), matching(text) as packets:
        send_frames(net.client, "sink", [ETHER / packet for packet in sent])
    picked = {(packet.flow.sport, packet.flow.dport) for packet in packets}
    assert picked == {(number, port) for number in numbers[:-1] for port in (1, 2, 3)}


@pytest.mark.kernels("6.12", "6.1")
@pytest.mark.long
def test_a_c_condition_uses_the_kernels_macros(net):
    condition = "skb_shinfo(skb)->gso_size > 1400 && skb->ip_summed == CHECKSUM_PARTIAL"
    with matching("udp", where_c=condition) as packets:
        for port, segment in ((1, 0), (2, 1400), (3, 1401)):
            with net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, segment)
                sender.sendto(bytes(2 * segment + 1), (SERVER, port))
    assert {packet.flow.dport for packet in packets} == {3}


@pytest.mark.long
def test_host_is_the_namespace_that_the_kernel_started_with(net):
    with matching("UDP.dport == 7 and netns == host") as packets:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"x", ("127.0.0.1", 7))
        with net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"x", (SERVER, 7))
    [verdict] = (packet.verdict for packet in packets)
    assert verdict.netns == str(os.stat("/proc/1/ns/net").st_ino)
    assert (spoken(verdict.netns), verdict.explanation) == (
        "host",
        "No socket took it, and a moment later none was bound to UDP port 7 in host.",
    )
