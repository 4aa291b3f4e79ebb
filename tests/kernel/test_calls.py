"""connect and send calls that fail before there is a packet."""

import ctypes
import errno
import os
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_STREAM

import pytest

from tests.kernel.answers import SERVER, SERVER6, assert_says, failed_call

IP_MTU_DISCOVER, IP_PMTUDISC_DO, IP_FREEBIND = 10, 2, 15
LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF, LANDLOCK_CONNECT_TCP = 444, 446, 2
rare = pytest.mark.quick_on("6.12")


def failure(scene, cause, function, *arguments):
    """The verdict on a call, whose record must agree with what the caller got."""
    with pytest.raises(OSError) as raised:
        function(*arguments)
    call = failed_call(scene)
    name = "connect" if function.__name__ == "connect" else "sendto"
    assert (call["call"], call["errno"]) == (name, errno.errorcode[raised.value.errno]), call
    assert (call["process"]["pid"], call["verdict"]["netns"]) == (os.getpid(), "client"), call
    assert call["verdict"]["cause"] == cause, call
    return call["verdict"]


def socket_for(net, address, kind):
    return net.client.socket(AF_INET6 if ":" in address else AF_INET, kind)


@pytest.mark.parametrize("address", [SERVER, SERVER6])
def test_a_client_without_a_route(net, scene, address):
    net.client.run("ip route del default; ip -6 route del default")

    verdict = failure(scene, "no-route", socket_for(net, address, SOCK_STREAM).connect, (address, scene.port))
    assert_says(verdict, "in-no-table", f"client has no route to {address} in table main")
    assert not verdict["routine"]


@pytest.mark.parametrize(
    ("setup", "cause", "subcause", "words"),
    [
        ("rule add priority 5 uidrange 0-0 prohibit", "unreachable-route", "by-rule", "rule 5"),
        pytest.param(
            f"route add blackhole {SERVER}", "blackhole-route", "by-route", "table main", marks=rare
        ),
        pytest.param(f"route add unreachable {SERVER}", "unreachable-route", "by-route", "main", marks=rare),
    ],
)
def test_a_send_that_a_rule_or_route_refuses(net, scene, setup, cause, subcause, words):
    net.client.run(f"ip {setup}")

    verdict = failure(scene, cause, net.client.socket().sendto, b"hello", (SERVER, scene.port))
    assert_says(verdict, subcause, words)


@pytest.mark.parametrize("address", [pytest.param(SERVER, marks=rare), SERVER6])
def test_a_client_that_has_run_out_of_ports(net, scene, address):
    net.warm_up(address)
    net.client.sysctl("net.ipv4.ip_local_port_range", "40000 40000")
    net.server.bound(address, scene.port, SOCK_STREAM).listen()
    socket_for(net, address, SOCK_STREAM).connect((address, scene.port))

    verdict = failure(
        scene, "no-free-port", socket_for(net, address, SOCK_STREAM).connect, (address, scene.port)
    )
    assert "40000\t40000" in assert_says(verdict, None, address)


@rare
def test_a_bound_port_that_has_this_connection_already(net, scene):
    net.server.bound(SERVER, scene.port, SOCK_STREAM).listen()
    first, second = (net.client.socket(kind=SOCK_STREAM) for _ in range(2))
    for each in (first, second):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        each.bind(("", 1000))
    first.connect((SERVER, scene.port))

    assert_says(
        failure(scene, "no-free-port", second.connect, (SERVER, scene.port)), "bound-port", "port 1000"
    )


def test_an_ipv6_route_without_an_address(net, scene):
    net.client.run(
        "ip -6 address flush dev eth0; ip -6 address flush dev lo; ip route add fd00:2::/64 dev eth0"
    )

    client = net.client.socket(AF_INET6, SOCK_STREAM)
    assert_says(failure(scene, "no-source-address", client.connect, (SERVER6, scene.port)), None, SERVER6)


@rare
@pytest.mark.parametrize(("source", "subcause"), [("127.0.0.1", "loopback"), ("10.0.1.77", "gone")])
def test_a_socket_that_is_bound_to_an_unusable_address(net, scene, source, subcause):
    sender = net.client.socket()
    sender.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
    sender.bind((source, 0))

    verdict = failure(scene, "no-source-address", sender.sendto, b"hello", (SERVER, scene.port))
    assert_says(verdict, subcause, source)


@rare
def test_a_link_local_address_without_its_device(net, scene):
    client = net.client.socket(AF_INET6, SOCK_STREAM)

    assert_says(failure(scene, "no-route", client.connect, ("fe80::1", scene.port)), "no-scope", "fe80::1%")


@pytest.mark.parametrize("address", ["10.0.1.255", pytest.param("255.255.255.255", marks=rare)])
def test_a_broadcast_without_permission(net, scene, address):
    sender = net.client.socket()

    verdict = failure(scene, "broadcast-not-allowed", sender.sendto, b"hello", (address, scene.port))
    assert_says(verdict, None, "SO_BROADCAST")


@pytest.mark.parametrize(
    ("route", "size", "subcause", "words"),
    [
        ("", 1473, "over-path-mtu", "1501 bytes, and the MTU of the path to 10.0.2.2 is 1500"),
        pytest.param("mtu 1200", 1400, "over-path-mtu", "is 1200", marks=rare),
        pytest.param("", 65508, "over-datagram-limit", "at most 65507", marks=rare),
    ],
)
def test_a_datagram_that_is_too_large(net, scene, route, size, subcause, words):
    net.client.run(f"ip route add {SERVER} via 10.0.1.1 {route}")
    sender = net.client.socket()
    sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)

    assert_says(failure(scene, "too-big", sender.sendto, bytes(size), (SERVER, scene.port)), subcause, words)


@rare
def test_an_icmp_error_that_a_send_reports_is_not_blamed_on_the_senders_routes(net, scene):
    net.router.run(f"ip route add prohibit {SERVER}")
    sender = net.client.socket()
    sender.connect((SERVER, scene.port))
    sender.send(b"hello")
    assert select.select([sender], [], [], 30)[0]

    assert_says(failure(scene, "call-failed", sender.send, b"again"), None, "an earlier packet")


@rare
@pytest.mark.parametrize(
    ("address", "blocks", "is_routine"),
    [(SERVER6, True, True), (SERVER6, False, False), (SERVER, True, False)],
)
def test_a_resolvers_trial_of_ipv6_is_routine(net, scene, address, blocks, is_routine):
    net.client.run("ip route del default; ip -6 route del default")
    client = socket_for(net, address, SOCK_DGRAM)
    client.setblocking(blocks)

    assert failure(scene, "no-route", client.connect, (address, scene.port))["routine"] == is_routine


@pytest.mark.kernels("6.12", "6.17", "7.2", "7.3")
def test_a_sandbox_that_forbids_connecting(net, scene):
    client, syscall = net.client.socket(kind=SOCK_STREAM), ctypes.CDLL(None).syscall

    def confined():
        """Landlock confines only this thread."""
        ruleset = syscall(
            LANDLOCK_CREATE_RULESET, struct.pack("QQ", 0, LANDLOCK_CONNECT_TCP), ctypes.c_long(16), 0
        )
        assert syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0) == 0
        os.close(ruleset)
        return failure(scene, "socket-filter", client.connect, (SERVER, scene.port))

    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(confined).result()
    assert_says(verdict, "security-module", "Landlock")
