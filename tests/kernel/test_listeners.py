"""Packets that reach their host, and not the process that waits for them."""

import os
import re
import socket
import struct
from socket import SOCK_STREAM, SOL_SOCKET

import pytest

from tests.kernel.answers import ACK, RST, SERVER, SERVER6, SYN, assert_says, connect, send_segment
from tests.kernel.support import brief

MODULES = "vrf nft_nat nft_chain_nat nft_redir nft_tproxy tcp_diag udp_diag"
ME = f"[{os.getpid()}]"
IP_TRANSPARENT = 19
rare = pytest.mark.quick_on("6.12")


def no_socket(scene, netns="server"):
    return scene.dropped("no-socket", netns)["verdict"]


def counter(namespace, name):
    return int(re.search(rf"{name}\s+(\d+)", namespace.run(f"nstat -asz TcpExt{name}"))[1])


def lose_the_answers(net):
    net.router.run("ip rule add iif right blackhole")


def test_a_listener_on_loopback_only(net, scene):
    net.server.bound("127.0.0.1", scene.port, SOCK_STREAM).listen()
    connect(net.client, SERVER, scene.port)

    shown = assert_says(no_socket(scene), "other-address", ME, f"only on 127.0.0.1, not on {SERVER}")
    assert f"127.0.0.1:{scene.port}" in shown


def test_a_port_that_is_really_closed(net, scene):
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    net.client.send(SERVER, scene.port)

    assert_says(no_socket(scene), "closed-port", f"none was bound to UDP port {scene.port} in server")


@rare
@pytest.mark.parametrize(
    ("bound", "called", "family"), [("0.0.0.0", SERVER6, "IPv4"), ("::", SERVER, "IPv6")]
)
def test_a_listener_for_the_other_family(net, scene, bound, called, family):
    net.warm_up(called)
    listener = net.server.socket(socket.AF_INET6 if ":" in bound else socket.AF_INET, SOCK_STREAM)
    if ":" in bound:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    listener.bind((bound, scene.port))
    listener.listen()
    connect(net.client, called, scene.port)

    assert_says(no_socket(scene), "other-family", ME, f"only for {family}")


@rare
def test_a_dual_stack_socket_that_is_bound_to_another_device(net, scene):
    net.server.run("ip link add other up type dummy")
    net.server.bound("::", scene.port).setsockopt(SOL_SOCKET, socket.SO_BINDTODEVICE, b"other")
    net.client.send(SERVER, scene.port)

    assert_says(no_socket(scene), "other-device", "bound to other, and this came in on eth0")


@pytest.mark.parametrize("address", [SERVER, pytest.param(SERVER6, marks=pytest.mark.quick_on("6.1"))])
def test_a_listener_outside_the_vrf(net, scene, address):
    net.server.sysctl("net.ipv6.conf.eth0.keep_addr_on_down", 1)
    net.server.run(f"""ip link add blue up type vrf table 10; ip link set eth0 master blue
        ip address replace {SERVER6}/64 dev eth0 nodad; ip route add default via 10.0.2.1 table 10""")
    net.server.bound("::", scene.port, SOCK_STREAM).listen()
    connect(net.client, address, scene.port)

    words = "outside VRF blue, to which eth0 belongs", "sysctl -w net.ipv4.tcp_l3mdev_accept=1"
    assert_says(no_socket(scene), "outside-vrf", ME, *words)


@rare
def test_a_listener_in_another_namespace(net, scene):
    net.server.bound("0.0.0.0", scene.port, SOCK_STREAM).listen()
    connect(net.client, "10.0.1.1", scene.port)

    assert_says(no_socket(scene, "router"), "other-namespace", ME, "namespace, server")


@rare
def test_an_answer_from_another_address_than_the_socket_is_connected_to(net, scene):
    net.server.bound(SERVER, scene.port).connect(("10.0.1.3", 53))
    sender = net.client.send(SERVER, scene.port)

    words = f"connected to 10.0.1.3 port 53, and this came from 10.0.1.2 port {sender.getsockname()[1]}"
    assert_says(no_socket(scene), "other-peer", words)


def test_a_broadcast_to_a_socket_that_is_bound_to_one_address(net, scene):
    net.router.bound("10.0.1.1", scene.port)
    net.client.send("10.0.1.255", scene.port, b"hello", (SOL_SOCKET, socket.SO_BROADCAST, 1))

    drops = scene.wait(lambda packets: [p["verdict"] for p in packets if p["verdict"]["netns"] == "router"])
    assert_says(drops[0], "other-address", "only on 10.0.1.1, not on 10.0.1.255")


@rare
def test_a_redirect_to_a_proxy_that_listens_on_loopback(net, scene):
    net.router.nft("""table ip nat {
        chain pre { type nat hook prerouting priority dstnat; meta l4proto tcp redirect to :3128; }
    }""")
    net.router.bound("127.0.0.1", 3128, SOCK_STREAM).listen()
    connect(net.client, SERVER, scene.port)

    words = "port 3128", "not on 10.0.1.1", f"sent to {SERVER} port {scene.port}"
    assert_says(no_socket(scene, "router"), "other-address", *words)


def transparent_proxy(net, *, listens, routed):
    net.router.nft("""table ip proxy { chain pre { type filter hook prerouting priority mangle;
        iifname left meta l4proto udp meta mark set 1 tproxy to 127.0.0.1:3128; }; }""")
    if routed:
        net.router.run(
            "ip rule add priority 7 fwmark 1 table 100; ip route add local default dev lo table 100"
        )
    proxy = net.router.bound("127.0.0.1", 3128)
    proxy.setsockopt(socket.IPPROTO_IP, IP_TRANSPARENT, listens)
    return proxy


@pytest.mark.quick_on("7.3")
def test_a_transparent_proxy_whose_socket_is_not_transparent(net, scene):
    transparent_proxy(net, listens=False, routed=True)
    net.client.send(SERVER, scene.port)

    words = "table 100, chosen by rule 7 (from all fwmark 0x1 lookup 100)", "IP_TRANSPARENT"
    assert_says(no_socket(scene, "router"), "transparent-proxy", *words)


@pytest.mark.quick_on("7.3")
def test_a_transparent_proxy_without_its_route(net, scene):
    transparent_proxy(net, listens=True, routed=False)
    net.client.send(SERVER, scene.port)

    assert_says(scene.dropped("tproxy-not-local", "router")["verdict"], None, "mark 0x1")


@pytest.mark.quick_on("7.3")
def test_a_transparent_proxy_takes_what_a_listener_waits_for(net, scene):
    proxy = transparent_proxy(net, listens=True, routed=True)
    net.router.bound("0.0.0.0", scene.port)
    net.client.send("10.0.1.1", scene.port)
    proxy.recv(100)

    verdict = scene.only()["verdict"]
    assert verdict["socket"]["port"] == 3128 and "A TPROXY rule gave it" in verdict["explanation"]


@pytest.mark.parametrize("listens", [pytest.param(False, marks=rare), True])
@pytest.mark.parametrize(("flags", "subcause"), [(ACK, "no-connection"), (RST, "late-reset")])
def test_a_segment_of_a_connection_that_nobody_has(net, scene, listens, flags, subcause):
    if listens:
        net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    send_segment(net, scene.port, flags)

    verdict = no_socket(scene)
    assert (verdict["subcause"], verdict["routine"]) == (subcause, flags == RST)


@pytest.mark.parametrize(
    ("flags", "seq", "cause", "subcause"),
    [
        (SYN, 1, "tcp-duplicate", "repeated-syn"),
        (SYN, 1 << 30, "tcp-invalid", None),
        (ACK, 2, "tcp-invalid", None),
    ],
)
def test_a_second_segment_while_the_syn_ack_is_lost(net, scene, flags, seq, cause, subcause):
    lose_the_answers(net)
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    send_segment(net, scene.port, SYN)
    send_segment(net, scene.port, flags, seq=seq)

    verdict = scene.dropped(cause, "server")["verdict"]
    assert verdict["subcause"] == (subcause or ("handshake" if verdict["inferred"] else None))
    assert scene.packets()[0]["verdict"]["kind"] == "delivered"


@rare
def test_a_reset_that_ends_a_handshake_is_no_drop(net, scene):
    lose_the_answers(net)
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    send_segment(net, scene.port, SYN)
    send_segment(net, scene.port, RST, seq=2)

    assert [packet["verdict"]["kind"] for packet in scene.at_least(2)] == ["delivered", "delivered"]
    assert counter(net.server, "EmbryonicRsts") == 1


def test_a_listener_that_defers_accepting_drops_nothing(net, scene):
    listener = net.server.bound(SERVER, scene.port, SOCK_STREAM)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
    listener.listen()
    connect(net.client, SERVER, scene.port)

    assert [packet["verdict"]["kind"] for packet in scene.at_least(2)] == ["delivered", "delivered"]
    assert counter(net.server, "TCPDeferAcceptDrop") == 1


def test_a_full_syn_queue_without_cookies(net, scene):
    lose_the_answers(net)
    net.server.sysctl("net.ipv4.tcp_syncookies", 0)
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen(1)
    for sport in range(1000, 1004):
        send_segment(net, scene.port, SYN, sport=sport)

    assert_says(scene.dropped("syn-queue-full", "server")["verdict"], None, "tcp_syncookies=1")
    drops = [packet for packet in scene.at_least(4) if packet["verdict"]["kind"] == "dropped"]
    assert len(drops) == counter(net.server, "TCPReqQFullDrop")


@rare
def test_a_handshake_by_cookie_drops_nothing(net, scene):
    net.server.sysctl("net.ipv4.tcp_syncookies", 2)
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    connect(net.client, SERVER, scene.port)

    assert [packet["verdict"]["kind"] for packet in scene.at_least(2)] == ["delivered", "delivered"]


def test_an_accept_queue_that_fills_during_the_handshake(net, scene):
    net.server.nft("""table ip hold { chain in { type filter hook input priority 0;
        tcp sport 1000 tcp flags == ack drop; }; }""")
    listener = net.server.bound(SERVER, scene.port, SOCK_STREAM)
    listener.listen(5)
    late = net.client.bound("10.0.1.2", 1000, SOCK_STREAM)
    late.connect((SERVER, scene.port))
    net.client.socket(kind=SOCK_STREAM).connect((SERVER, scene.port))
    listener.listen(0)
    late.send(b"hello")

    drops = scene.wait(lambda packets: [p for p in packets if p["verdict"]["cause"] == "accept-queue-full"])
    assert_says(drops[0]["verdict"], "after-handshake", "believes that it is connected")
    assert counter(net.server, "ListenOverflows")


@pytest.mark.parametrize("address", [SERVER, pytest.param(SERVER6, marks=pytest.mark.quick_on("6.1"))])
def test_a_server_without_a_route_back(net, scene, address):
    net.warm_up(address)
    net.server.run("ip route del default; ip -6 route del default")
    net.server.bound(address, scene.port, SOCK_STREAM).listen()
    connect(net.client, address, scene.port)

    assert_says(scene.dropped("no-route", "server")["verdict"], "for-the-answer", f"from {address} back to")
    assert counter(net.server, "ListenDrops")


@pytest.mark.quick_on("6.1")
def test_data_for_a_connection_that_the_server_has_closed(net, scene):
    listener = net.server.bound(SERVER, scene.port, SOCK_STREAM)
    listener.listen()
    client = net.client.socket(kind=SOCK_STREAM)
    client.connect((SERVER, scene.port))
    accepted, _ = listener.accept()
    # With a long linger2, the closed socket stays a full one, and does not become one in TIME-WAIT.
    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, struct.pack("i", 100))
    accepted.close()
    assert client.recv(1) == b""
    client.send(b"more")

    packet = scene.dropped("socket-closed", "server")
    assert packet["headers"]["info"] == "PA", brief(packet)
