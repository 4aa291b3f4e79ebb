"""Drops that lose nothing, and those that look like them."""

import json
import select
import socket
import struct
from socket import AF_INET, SOCK_STREAM, SOL_SOCKET

import pytest

from tests.kernel.answers import send_segment
from tests.kernel.support import brief, pktrace, tracing, wait_until

MODULES = "bridge nft_meta_bridge"
IP_RECVERR = 11
TCP_TIMESTAMP = 24
SYN, ACK, FIN_ACK = 0x02, 0x10, 0x11
NOBODY = "02:00:00:00:00:99"


def connection(net, port):
    listener = net.server.bound("10.0.2.2", port, SOCK_STREAM)
    listener.setsockopt(SOL_SOCKET, socket.SO_RCVBUF, 2048)
    listener.listen()
    client = net.client.socket(AF_INET, SOCK_STREAM)
    client.connect(("10.0.2.2", port))
    return client


def probes(scene, count):
    def found(packets):
        drops = [each for each in packets if each["verdict"]["kind"] == "dropped"]
        empty = [each["verdict"] for each in drops if not each["headers"]["payload_length"]]
        return len(empty) >= count and empty

    return {(each["cause"], each["subcause"], each["routine"]) for each in scene.wait(found)}


def test_an_idle_connection_sends_keepalives(net, scene):
    client = connection(net, scene.port)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    client.setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    assert probes(scene, 1) == {("tcp-duplicate", "probe", True)}


@pytest.mark.quick_on("6.1")
def test_a_sender_probes_a_closed_window_faster_than_it_is_answered(net, scene):
    client = connection(net, scene.port)
    client.setblocking(False)
    client.send(bytes(30000))

    assert probes(scene, 3) == {("tcp-duplicate", "probe", True)}


@pytest.mark.parametrize(("ahead", "cause"), [(-100, "tcp-duplicate"), (1 << 29, "tcp-invalid")])
def test_a_segment_outside_the_window_is_a_duplicate_only_if_it_is_behind(net, scene, ahead, cause):
    client = connection(net, scene.port)
    [syn] = scene.wait(lambda packets: [each for each in packets if each["headers"]["info"] == "S"])
    seq = (syn["headers"]["tcp_seq"] + ahead) % (1 << 32)
    send_segment(net, scene.port, FIN_ACK, sport=client.getsockname()[1], seq=seq)

    dropped = scene.dropped(cause, "server")
    assert dropped["headers"]["tcp_seq"] == seq
    assert not dropped["verdict"]["routine"], "nothing with that number has arrived"


@pytest.mark.parametrize(
    ("flags", "ahead", "size"),
    # Older kernels have inlined the function that shows it of a SYN.
    [(ACK, 1, 10), (ACK, 11, 10), pytest.param(SYN, 0, 0, marks=pytest.mark.kernels("7.3")), (ACK, 100, 10)],
    ids=["acknowledged", "latest", "syn", "out-of-order"],
)
def test_a_duplicate_of_what_has_arrived_is_routine(net, scene, flags, ahead, size):
    client = connection(net, scene.port)
    syn, ack = (each["headers"] for each in scene.at_least(2))
    client.send(bytes(20))
    for _ in range(1 + (ahead > 20)):
        numbers = {"seq": (syn["tcp_seq"] + ahead) % (1 << 32), "ack": ack["tcp_ack"]}
        send_segment(net, scene.port, flags, sport=client.getsockname()[1], data=bytes(size), **numbers)

    assert scene.dropped("tcp-duplicate", "server")["verdict"]["routine"]


@pytest.mark.parametrize(
    ("seq_ahead", "ack_ahead", "size", "answer"),
    [
        (-5, 0, 0, ("tcp-duplicate", "late-ack", True)),
        (0, -5, 0, ("tcp-duplicate", "late-ack", True)),
        (0, 5, 0, ("tcp-invalid", None, False)),
        (-4, 0, 4, ("tcp-duplicate", None, False)),  # from before the SYN, so it never arrived
        (-2, 0, 4, ("tcp-invalid", None, False)),
    ],
)
def test_a_segment_with_an_old_timestamp_is_a_duplicate_only_if_it_says_nothing_new(
    net, scene, seq_ahead, ack_ahead, size, answer
):
    client = connection(net, scene.port)
    [ack] = scene.wait(
        lambda packets: [each["headers"] for each in packets if each["headers"]["info"] == "A"]
    )
    earlier = (client.getsockopt(socket.IPPROTO_TCP, TCP_TIMESTAMP) - 600_000) % (1 << 32)
    send_segment(
        net,
        scene.port,
        ACK,
        sport=client.getsockname()[1],
        seq=(ack["tcp_seq"] + seq_ahead) % (1 << 32),
        ack=(ack["tcp_ack"] + ack_ahead) % (1 << 32),
        options=struct.pack(">4BII", 1, 1, 8, 10, earlier, 0),
        data=bytes(size),
    )

    verdict = scene.dropped(answer[0], "server")["verdict"]
    assert verdict["reason"].startswith("TCP_RFC7323_PAWS")
    assert (verdict["cause"], verdict["subcause"], verdict["routine"]) == answer


@pytest.mark.parametrize(
    ("flags", "ahead", "size", "is_routine"),
    [(FIN_ACK, 0, 0, True), (ACK, 1, 0, True), (ACK, 1, 2, False)],
    ids=["fin", "ack", "new-data"],
)
def test_a_straggler_finds_its_connection_closed(net, scene, flags, ahead, size, is_routine):
    listener = net.server.bound("10.0.2.2", scene.port, SOCK_STREAM)
    listener.listen()
    with net.client.socket(AF_INET, SOCK_STREAM) as client:
        client.connect(("10.0.2.2", scene.port))
        sport = client.getsockname()[1]
    with listener.accept()[0] as server:
        assert not server.recv(1)  # if it closed before that FIN came, it would stay in TIME-WAIT
    [fin] = scene.wait(
        lambda packets: [each["headers"] for each in packets if "F" in each["headers"]["info"]]
    )
    wait_until(lambda: not net.server.run(f"ss -Htan dport = :{sport}"))
    send_segment(
        net, scene.port, flags, sport=sport, seq=(fin["tcp_seq"] + ahead) % (1 << 32), data=bytes(size)
    )

    verdict = scene.dropped("no-socket", "server")["verdict"]
    assert (verdict["subcause"], verdict["routine"]) == ("no-connection", is_routine)


def test_a_socket_is_closed_with_an_error_unread(net, scene):
    sender = net.client.send("10.0.2.2", scene.port, b"x", (socket.IPPROTO_IP, IP_RECVERR, 1))
    refused = scene.dropped("no-socket", "server")
    assert select.select([sender], [], [], 30)[0]
    sender.close()

    error = scene.linked(refused, "answered-by")
    [purged] = scene.trace.wait_for(
        lambda packets: [each for each in packets if each["parent"] == error["id"]]
    )
    assert (purged["verdict"]["kind"], purged["verdict"]["routine"]) == ("dropped", True), brief(purged)
    assert not refused["verdict"]["routine"]


def hub(net):
    """A bridge in router that learns nothing, between 10.8.0.1 in client, .2 in server and a bystander."""
    bystander = net.add("bystander")
    net.router.run("ip link add br0 up type bridge mcast_snooping 0")
    for number, name in enumerate(("client", "server", "bystander"), 1):
        net.router.run(f"""ip link add p{number} up master br0 type veth peer name lan netns {name}
            bridge link set dev p{number} learning off
            printf 'address add 10.8.0.{number}/24 dev lan\\naddress add fd08::{number}/64 dev lan nodad
                link set lan up\\n' | ip -n {name} -batch -""")
    wait_until(lambda: net.router.run("bridge link").count("forwarding") == 3)
    return bystander


def routine_by_namespace(packets):
    drops = (each["verdict"] for each in packets if each["verdict"]["kind"] == "dropped")
    return {verdict["netns"]: verdict["routine"] for verdict in drops}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, {"bystander": True}),
        pytest.param("closed-port", {"bystander": True, "server": False}, marks=pytest.mark.quick_on("6.12")),
        pytest.param("stale-mac", {"bystander": False, "server": False}, marks=pytest.mark.quick_on("7.3")),
    ],
)
def test_a_flooded_frame(net, scene, fault, expected):
    hub(net)
    if fault == "stale-mac":
        net.client.run(f"ip neigh add 10.8.0.2 lladdr {NOBODY} dev lan")
    receiver = net.server.bound("10.8.0.2", scene.port + 1000 * (fault == "closed-port"))
    net.client.send("10.8.0.2", scene.port)
    if not fault:
        receiver.recv(100)

    scene.wait(lambda packets: routine_by_namespace(packets).keys() == expected.keys())
    assert routine_by_namespace(scene.packets()) == expected


@pytest.mark.quick_on("6.12")
@pytest.mark.parametrize("is_heard", [True, False])
def test_a_multicast_stream(net, scene, is_heard):
    hub(net)
    net.client.run("ip route add 239.0.0.0/8 dev lan")
    receiver = net.server.bound("239.1.1.1", scene.port)
    if is_heard:
        membership = socket.inet_aton("239.1.1.1") + socket.inet_aton("10.8.0.2")
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    net.client.send("239.1.1.1", scene.port)
    if is_heard:
        receiver.recv(100)

    deaf = {"router", "bystander"} | (set() if is_heard else {"server"})
    scene.wait(lambda packets: routine_by_namespace(packets).keys() == deaf)
    assert routine_by_namespace(scene.packets()) == dict.fromkeys(deaf, is_heard)


@pytest.mark.quick_on("7.3")
@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_solicitation_for_the_next_hop(net, scene, is_reachable):
    hub(net).sysctl("net.ipv6.conf.lan.disable_ipv6", 1)
    receiver = net.server.bound("fd08::2", scene.port)
    if not is_reachable:
        net.router.nft("""table bridge fw {
            chain through { type filter hook forward priority filter; oifname p2 drop; }
        }""")
    earlier = len(scene.trace.packets)
    net.client.send("fd08::2", scene.port)
    if is_reachable:
        receiver.recv(100)

    def drops(packets):
        asking = [each for each in packets[earlier:] if (each["flow"] or {}).get("dst") == "ff02::1:ff00:2"]
        found = [each["verdict"] for each in asking if each["verdict"]["kind"] == "dropped"]
        return {(each["cause"] == "firewall-rule", each["routine"]) for each in found}

    expected = {(False, True)} if is_reachable else {(False, True), (True, False)}
    scene.trace.wait_for(lambda packets: len(drops(packets)) >= len(expected))
    assert drops(scene.trace.packets) == expected


@pytest.mark.long
def test_one_rule_is_shown_alone_while_devices_come_and_go(net, tmp_path):
    net.router.run("modprobe bridge")
    net.warm_up()
    net.router.nft(
        "table ip fw { chain forward { type filter hook forward priority 0; udp dport 9 drop; }; }"
    )
    with tracing("--drops", "-w", tmp_path / "r", "--stop-on", "drop") as trace:
        net.router.run("ip link add br1 up type bridge stp_state 1 mcast_querier 1")
        net.router.run("ip link add v0 up master br1 type veth peer name w0 netns server")
        net.server.run("ip link set w0 up")
        hub(net)
        with net.server.bound("fd08::2", 7) as receiver:
            net.client.send("fd08::2", 7)
            receiver.recv(100)
        net.server.run("ip link del lan")  # or its probes of its neighbours would be lost
        net.router.run("ip link set v0 down; ip link del br1; ip link del br0")
        trace.wait_for(lambda packets: len(packets) > 20)
        assert trace.process.poll() is None
        net.client.send("10.0.2.2", 9)
        trace.process.wait(60)

    losses = [each for each in trace.packets if not each["verdict"]["routine"]]
    assert [each["verdict"]["cause"] for each in losses] == ["firewall-rule"], "\n".join(map(brief, losses))
    assert (trace.summary["stop_reason"], trace.summary["routine_drops"]) == ("drop", len(trace.packets) - 1)
    assert pktrace("report", tmp_path / "r").stdout.count("DROPPED") == 1
    assert pktrace("report", tmp_path / "r", "--all-drops").stdout.count("DROPPED") == len(trace.packets)
    lines = pktrace("report", tmp_path / "r", "not udp", "--json", "--expect", "no-drops")
    assert "FAILED" not in lines.stderr and json.loads(lines.stdout.splitlines()[-1])["routine_drops"] > 20
