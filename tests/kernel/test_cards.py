"""Real drivers, with NAPI, GRO and transmit completion: two cards of each model on a hub of the guest's."""

import contextlib
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path
from socket import SOCK_STREAM

import pytest

from tests.kernel import keeping
from tests.kernel.network import Net
from tests.kernel.support import SERIES, WAKER, brief, functions, on_one_cpu, tracing, wait_until

NEAR, FAR = "10.8.0.1", "10.8.0.2"
DRIVERS = ("vmxnet3", "virtio_net", "e1000e", "pcnet32")
OFFLOADS = {
    "offloads": "sg on tso on gso on gro on rx-gro-list off",
    "no-offloads": "tso off gso off gro off rx-gro-list off",
    "gro-list": "sg on tso on gso on lro off gro on rx-gro-list on",
}
UDP_SEGMENT, SO_BUSY_POLL, SOL_PACKET, PACKET_VNET_HDR = 103, 46, 263, 15
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
RTM_DELQDISC, NLM_F_REQUEST, TC_H_ROOT = 37, 0x1, 0xFFFFFFFF

pytestmark = pytest.mark.quick_on("7.3")
slow = pytest.mark.quick_on()

CARDS = [DRIVERS[0], *(pytest.param(each, marks=slow) for each in DRIVERS[1:])]
WITH_GRO = CARDS[:-1]


def devices_of(driver):
    subprocess.run(["modprobe", driver], check=True)
    links = Path("/sys/class/net").glob("*/device/driver")
    return sorted(link.parts[4] for link in links if link.resolve().name == driver)


class Pair:
    def __init__(self, driver):
        self.driver, self._net = driver, Net()
        self.near, self.far = self._net.add("near"), self._net.add("far")
        self.cards = dict(zip((self.near, self.far), devices_of(driver)[:2], strict=True))
        for (side, card), address in zip(self.cards.items(), (NEAR, FAR)):
            subprocess.run(["ip", "link", "set", card, "netns", side.name], check=True)
            side.sysctl(f"net.ipv6.conf.{card}.disable_ipv6", 1)
            side.run(f"ip address add {address}/24 dev {card}; ip link set {card} up")
        for side, card in self.cards.items():
            wait_until(lambda side=side, card=card: " state DOWN " not in side.run(f"ip link show {card}"))
        for interrupt in Path("/proc/irq").glob("*/smp_affinity"):
            with contextlib.suppress(OSError):
                interrupt.write_text("1")
        with self.far.bound(FAR, 9) as receiver:
            self.near.send(FAR, 9)
            receiver.recv(100)

    def set_offloads(self, settings):
        for side, card in self.cards.items():
            side.run(f"ethtool -K {card} {settings}", check=False)  # a card may lack some
        assert f"rx-gro-list: {settings.split()[-1]}" in self.far.run(f"ethtool -k {self.cards[self.far]}")

    def send_at_once(self, port, count):
        """On the CPU of the interrupts, so that one poll finds them all."""
        with on_one_cpu():
            if SERIES != "6.1":
                self.near.send(FAR, port, bytes(1000 * count), (socket.SOL_UDP, UDP_SEGMENT, 1000))
                return
            # That kernel segments UDP only for a card that can checksum it.
            queue = f"dev {self.cards[self.near]} root"
            self.near.run(f"tc qdisc replace {queue} plug limit 100000")
            sender = self.near.socket()
            for _ in range(count):
                sender.sendto(bytes(1000), (FAR, port))
            self.near.run(f"tc qdisc change {queue} plug release_indefinite; tc qdisc del {queue}")

    def lost(self):
        """By the cards' own counters."""
        counts = (json.loads(side.run(f"ip -j -s link show {card}"))[0] for side, card in self.cards.items())
        return sum(each["stats64"]["tx"]["dropped"] for each in counts)

    def close(self):
        for side, card in self.cards.items():
            side.run(f"ip link set {card} netns 1")
        self._net.close()


@pytest.fixture(scope="module")
def cards_trace(tmp_path_factory):
    recording = tmp_path_factory.mktemp("cards") / "trace"
    subprocess.run(["modprobe", "-a", "sch_plug", *DRIVERS], check=True)
    with tracing(
        "net 10.8.0.0/16 and not arp and not port 9", *(("-w", recording) if keeping.FOLDER else ())
    ) as running:
        running.recording = recording
        yield running
    assert running.summary["lost"]["packets"] == 0


class Share:
    """One test's part of the trace. It goes by ids, since an earlier test's fragments are shown late."""

    def __init__(self, trace):
        self._trace, self._start = trace, len(trace.packets)
        self._last_id = max((each["id"] for each in trace.packets), default=0)

    def _own(self, packets):
        return [each for each in packets[self._start :] if each["id"] > self._last_id]

    def wait_for(self, condition):
        return self._trace.wait_for(lambda packets: condition(self._own(packets)))

    def until_marker(self, pair):
        """All that has ended before a last datagram. That is dropped, since other packets overtake drops."""
        pair.near.send(FAR, 7)
        # Polled, because a look at thousands of packets for each new one would starve pktrace.
        wait_until(lambda: any(map(is_marker, of_kind(self._own(self._trace.packets), "dropped"))), 120, 0.3)
        return [each for each in self._own(self._trace.packets) if not is_marker(each)]


def is_marker(packet):
    return packet["flow"]["dport"] == 7 or packet["headers"]["info"].startswith("port-unreachable")


def of_kind(packets, *kinds):
    return [each for each in packets if each["verdict"]["kind"] in kinds and not each["verdict"]["routine"]]


@pytest.fixture(params=CARDS)
def pair(request, cards_trace):
    made = Pair(request.param)
    yield made
    made.close()


@pytest.fixture
def share(cards_trace, pair):
    return Share(cards_trace)


def transfer(pair, port, size):
    """A request and its answer."""

    def answer(listener):
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(bytes(size))

    listener = pair.near.bound(NEAR, port, SOCK_STREAM)
    listener.listen()
    server = threading.Thread(target=answer, args=[listener])
    server.start()
    with pair.far.socket(kind=SOCK_STREAM) as client:
        client.connect((NEAR, port))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert len(client.makefile("rb").read()) == size
    server.join()


def false_alarms(packets):
    """An emulated guest is slow enough for TCP to send something twice."""
    alarms = of_kind(packets, "dropped", "unknown")
    return "\n".join(brief(each) for each in alarms if each["verdict"]["cause"] != "tcp-duplicate")


@pytest.mark.parametrize(
    "offloads", [pytest.param("offloads", marks=slow), pytest.param("no-offloads", marks=slow), "gro-list"]
)
def test_healthy_traffic_has_no_drop_and_nothing_unknown(pair, share, offloads):
    pair.set_offloads(OFFLOADS[offloads])
    assert " 3 received" in pair.near.run(f"ping -c 3 -i 0.01 {FAR}")
    transfer(pair, 80, 100)
    transfer(pair, 81, 150_000)
    receiver = pair.far.bound(FAR, 82)
    pair.send_at_once(82, 5)
    assert [len(receiver.recv(2000)) for _ in range(5)] == [1000] * 5

    packets = share.until_marker(pair)
    assert false_alarms(packets) == "" and pair.lost() == 0
    if offloads == "gro-list" and pair.driver != "pcnet32":
        assert [each for each in of_kind(packets, "merged") if each["flow"]["dport"] == 82]
    pings = [each for each in of_kind(packets, "sent") if each["flow"]["proto"] == "icmp"]
    assert len(pings) == 6 and {each["verdict"]["explanation"] for each in pings} == {""}


@slow
@pytest.mark.parametrize("offloads", ["offloads", "gro-list"])
@pytest.mark.parametrize("pair", ["virtio_net", "e1000e"], indirect=True)  # QEMU's e1000e may send fragments
def test_merging_and_cutting_raise_no_alarm_while_probes_are_skipped(pair, share, offloads):
    pair.set_offloads(OFFLOADS[offloads])
    receiver = pair.far.bound(FAR, 82)
    with contextlib.ExitStack() as stack:
        for cpu in "01":
            waker = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", WAKER, cpu, "0.002"]))
            stack.callback(waker.kill)
        for port in range(100, 112):
            transfer(pair, port, 150_000)
            pair.send_at_once(82, 5)
            assert [len(receiver.recv(2000)) for _ in range(5)] == [1000] * 5

    packets = share.until_marker(pair)
    assert false_alarms(packets) == "" and pair.lost() == 0
    assert len(of_kind(packets, "merged")) > 100


@pytest.mark.parametrize("pair", WITH_GRO, indirect=True)
def test_a_dropped_gro_packet_is_one_drop(pair, share):
    pair.set_offloads(OFFLOADS["gro-list"])
    pair.far.nft("table ip t { chain c { type filter hook input priority 0; udp dport 83 counter drop; }; }")
    pair.send_at_once(83, 8)

    def counted():
        rule = json.loads(pair.far.run("nft -j list ruleset"))["nftables"][-1]["rule"]
        return rule["expr"][1]["counter"]

    wait_until(lambda: counted()["bytes"] > 8000)
    packets = share.until_marker(pair)
    assert len(of_kind(packets, "dropped")) == counted()["packets"] < 8
    assert len(of_kind(packets, "merged")) == 8 - counted()["packets"]
    assert of_kind(packets, "unknown") == []


@contextlib.contextmanager
def bounce_buffers_used_up():
    """By the receive rings of the spare cards: one with large buffers, and one for the gaps between those."""
    spares = dict(zip(devices_of("e1000e")[-2:], (9000, 1500)))
    for card, mtu in spares.items():
        subprocess.run(f"ethtool -G {card} rx 4096; ip link set {card} mtu {mtu} up", shell=True, check=True)
    try:
        yield
    finally:
        for card in spares:
            subprocess.run(["ip", "link", "set", card, "down"], check=True)


@pytest.mark.parametrize("pair", ["vmxnet3"], indirect=True)
@pytest.mark.recorded
def test_a_frame_that_a_card_cannot_checksum_is_its_drivers_drop(pair, share, cards_trace):
    keeping.offer(cards_trace.recording)  # whole, since no other test of this file is recorded
    ip = struct.pack(">BxH4xBBH4s4s", 0x45, 1400, 64, 17, 0, *map(socket.inet_aton, (NEAR, FAR)))
    frame = (b"\2" * 12 + b"\x08\0" + ip + struct.pack(">4H", 1, 84, 1380, 0)).ljust(1414, b"\0")
    sender = pair.near.socket(socket.AF_PACKET, socket.SOCK_RAW)
    sender.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    checksum_far_in = struct.pack("<BBHHHH", 1, 0, 0, 0, 1100, 6)
    sender.sendto(checksum_far_in + frame, (pair.cards[pair.near], 0x0800))

    [packet] = of_kind(share.until_marker(pair), "dropped")
    assert (packet["flow"]["dport"], packet["verdict"]["cause"], pair.lost()) == (84, "driver", 1)


@slow
@pytest.mark.parametrize("pair", DRIVERS[1:], indirect=True)  # vmxnet3 would later hit a BUG of its own
def test_what_a_driver_cannot_map_is_its_drop(pair, share):
    if "force" not in Path("/proc/cmdline").read_text():
        pytest.skip("it needs the bounce buffers of ./check field cards")
    pair.near.run("ip n | while read a _ d _ m _; do ip n change $a dev $d lladdr $m nud permanent; done")
    with bounce_buffers_used_up():
        pair.near.send(FAR, 84, bytes(1400))
        [packet] = share.wait_for(lambda packets: [each for each in packets if each["flow"]["dport"] == 84])

    verdict = packet["verdict"]
    assert (verdict["kind"], verdict["cause"], verdict["dev"]) == ("dropped", "driver", pair.cards[pair.near])
    assert pair.lost() == 1 or "e1000" in " ".join(functions(packet)), "which does not count it"


def test_a_full_queue_before_a_card_is_a_drop(pair, share):
    pair.near.run(f"tc qdisc replace dev {pair.cards[pair.near]} root pfifo limit 0")
    pair.near.send(FAR, 85)
    pair.near.run(f"tc qdisc del dev {pair.cards[pair.near]} root")

    [packet] = of_kind(share.until_marker(pair), "dropped")
    assert (packet["flow"]["dport"], packet["verdict"]["cause"]) == (85, "qdisc")


@contextlib.contextmanager
def completions_held_back(pair):
    """The card's poll gets a thread on this CPU, which cannot run until this one sleeps."""
    card = pair.cards[pair.near]
    switch = f"unshare -m sh -c 'mount -t sysfs - /sys; echo {{}} > /sys/class/net/{card}/threaded'"
    pair.near.run(switch.format(1))
    try:
        with on_one_cpu():
            for thread in subprocess.check_output(["pgrep", f"napi/{card}-"]).split():
                os.sched_setaffinity(int(thread), os.sched_getaffinity(0))
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
            yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        pair.near.run(switch.format(0))


@slow
@pytest.mark.parametrize("pair", ["vmxnet3"], indirect=True)
def test_a_frame_that_a_busy_driver_hands_back_is_not_taken_for_sent(pair, cards_trace):
    card, sent = pair.cards[pair.near], 36
    index = json.loads(pair.near.run(f"ip -j link show {card}"))[0]["ifindex"]
    delete_queue = struct.pack("IHH8x4xi4xI4x", 36, RTM_DELQDISC, NLM_F_REQUEST, index, TC_H_ROOT)
    netlink, sender = pair.near.socket(socket.AF_NETLINK, socket.SOCK_RAW), pair.near.socket()

    def overflow():
        """Nothing is left to drop if this thread happens to sleep, as it would to run tc."""
        share = Share(cards_trace)
        pair.near.run(f"tc qdisc replace dev {card} root pfifo limit 100")
        with pair.far.bound(FAR, 87) as receiver:
            with completions_held_back(pair):
                for _ in range(sent):
                    sender.sendto(b"x", (FAR, 87))
                netlink.send(delete_queue)
            dropped, arrived = of_kind(share.until_marker(pair), "dropped"), 0
            while select.select([receiver], [], [], 0)[0]:
                arrived += len(receiver.recv(1))
        assert len(dropped) == sent - arrived
        return dropped

    pair.near.run(f"ethtool -G {card} tx 32")
    dropped = wait_until(overflow)
    pair.near.run(f"ethtool -G {card} tx 512")

    assert sum("vmxnet3_xmit_frame" in functions(each) for each in dropped) == 1
    for packet in dropped:
        verdict = packet["verdict"]
        expected = "reset-while-held" if "vmxnet3_xmit_frame" in functions(packet) else "reset"
        assert (verdict["cause"], verdict["subcause"]) == ("qdisc", expected), brief(packet)


@contextlib.contextmanager
def another_process_reads(side, address, port):
    with side.entered():
        reader = subprocess.Popen(
            ["socat", "-u", f"TCP-LISTEN:{port},bind={address}", "-"], stdout=subprocess.PIPE
        )
    try:
        wait_until(lambda: f":{port} " in side.run("ss -Hltn"))
        yield reader
    finally:
        reader.kill()
        reader.communicate()


def is_accepted(side):
    return "socat" in side.run("ss -Htnp")


def acknowledgements(share, port):
    def found(packets):
        return [each for each in packets if each["flow"]["sport"] == port and each["headers"]["info"] == "A"]

    return share.wait_for(found)


def test_the_writer_of_a_tun_device_is_not_the_sender_of_the_replies(cards_trace, net):
    from scapy.layers.inet import IP, TCP

    share, head = Share(cards_trace), IP(src="10.8.1.2", dst="10.8.1.1")
    with net.server.entered(), open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH", b"tun0", IFF_TUN | IFF_NO_PI))
        net.server.sysctl("net.ipv6.conf.tun0.disable_ipv6", 1)
        net.server.run("ip address add 10.8.1.1/24 dev tun0; ip link set tun0 up")
        with another_process_reads(net.server, "10.8.1.1", 86):
            tun.write(bytes(head / TCP(dport=86, flags="S", seq=0)))
            segment = head / TCP(dport=86, flags="A", seq=1, ack=IP(tun.read(2000)).seq + 1)
            tun.write(bytes(segment))
            wait_until(lambda: is_accepted(net.server))
            tun.write(bytes(segment / b"hello"))
            assert IP(tun.read(2000)).ack == 6
            [reply] = acknowledgements(share, 86)
    assert (reply["sender"] or {}).get("pid") != os.getpid()


POLLER = f"""
import socket
poller = socket.socket(type=socket.SOCK_DGRAM)
poller.bind(("{FAR}", 9)), poller.connect(("{NEAR}", 9)), print(flush=True)
poller.recv(100)
poller.setsockopt(socket.SOL_SOCKET, {SO_BUSY_POLL}, 60_000_000), print(flush=True)
poller.recv(100)
"""


@slow
@pytest.mark.parametrize("pair", ["virtio_net"], indirect=True)
def test_a_process_that_busy_polls_is_not_the_sender_of_the_replies(pair, share):
    with another_process_reads(pair.far, FAR, 87) as reader, pair.near.socket(kind=SOCK_STREAM) as client:
        client.connect((FAR, 87))
        wait_until(lambda: is_accepted(pair.far))
        with pair.far.entered():
            poller = subprocess.Popen([sys.executable, "-c", POLLER], stdout=subprocess.PIPE)
        waker = pair.near.bound(NEAR, 9)
        poller.stdout.readline()
        waker.sendto(b"", (FAR, 9))  # tells its socket which card to poll
        poller.stdout.readline()

        def was_polled():
            client.send(b"x")
            reader.stdout.read(1)
            return "BusyPollRx" in pair.far.run("nstat -as TcpExtBusyPollRxPackets")

        wait_until(was_polled)
        waker.sendto(b"", (FAR, 9))
        poller.communicate()
        senders = {(each["sender"] or {}).get("pid") for each in acknowledgements(share, 87)}
    assert poller.pid not in senders
