"""What a packet depends on is followed whatever the filter: handshakes, ICMP errors and translated replies.

The scenarios share one trace, with a port each. Only the packets to and from that port match.
"""

import contextlib
import errno
import json
import os
import select
import socket
import struct
import subprocess
from socket import SOCK_STREAM
from typing import Callable, NamedTuple, Optional

import pytest

from tests.kernel import keeping
from tests.kernel.answers import SERVER, SERVER6, connect
from tests.kernel.network import Net
from tests.kernel.outside import FAR, NEAR, open_tun
from tests.kernel.support import LIGHT, TIRELESS, on_one_cpu, pktrace, tracing

NEEDED_MODULES = "wireguard vxlan dummy nft_chain_nat nft_nat nft_masq ip_vs ip_vs_rr esp4 xfrm_user"
FILTER = "portrange 7000-7099"
UNMATCHED = 1000  # is added to a scenario's port, for its tunnel or for what is behind its NAT
ROUTER_AFAR, FAR6, NEAR6 = "10.0.7.254", "fd00:7::2", "fd00:7::1"
IP_MTU = 14


class Scenario(NamedTuple):
    port: int
    play: Callable
    cause: Optional[str]  # of its one finding, with the subcause after a slash
    netns: Optional[str]
    words: tuple


SCENARIOS = {}


def scenario(cause=None, netns=None, *words):
    def register(play):
        SCENARIOS[play.__name__] = Scenario(7000 + len(SCENARIOS), play, cause, netns, words)
        return play

    return register


def drop(namespace, hook, port, test):
    namespace.nft(f"table inet t{port} {{ chain c {{ type filter hook {hook} priority 0; {test} drop; }}; }}")


# Handshakes.


def wireguard(net, port, *, to=SERVER, to_port=0, server_key=1, client_key=0, more="", has_server=True):
    """Sends a datagram into a new tunnel. The numbers choose the keys that each end has for the other."""
    number, listens = port % 100, port + UNMATCHED
    endpoint = f"{f'[{to}]' if ':' in to else to}:{to_port or listens}"
    peers = (
        f"{net.keys[server_key]} endpoint {endpoint} allowed-ips 10.9.{number}.0/24",
        f"{net.keys[client_key]} {more} allowed-ips 10.9.{number}.1",
    )
    for own, side in enumerate((net.client, net.server)[: 1 + has_server]):
        side.run(f"""ip link add wg{number} up type wireguard
            wg set wg{number} listen-port {listens} private-key {net.folder}/{own} peer {peers[own]}
            ip address add 10.9.{number}.{own + 1}/24 dev wg{number}""")
    receiver = net.server.bound("0.0.0.0", port)
    net.client.send(f"10.9.{number}.2", port)
    return receiver


def in_vain(net, port, **settings):
    before = len(net.trace.packets)
    wireguard(net, port, **settings)
    net.trace.wait_for(lambda packets: any(p["verdict"]["kind"] == "dropped" for p in packets[before:]))


WAITED = "waited in vain for a handshake"


@scenario()
def a_handshake_completes(net, port):
    assert wireguard(net, port).recv(100) == b"hello"


@scenario("wireguard/wrong-public-key", "server", "The WireGuard handshake with 10.0.2.2:8001", WAITED)
def the_client_has_the_wrong_key_for_the_server(net, port):
    in_vain(net, port, server_key=2)


@scenario("wireguard/unknown-peer", "server", "handshake with [fd00:2::2]:8002", WAITED)
def the_server_does_not_know_the_client(net, port):
    in_vain(net, port, to=SERVER6, client_key=2)


@scenario("wireguard/bad-response", "client", "The response to the WireGuard handshake", WAITED)
def only_the_server_has_a_preshared_key(net, port):
    in_vain(net, port, more=f"preshared-key {net.folder}/2")


@scenario("no-socket/closed-port", "server", "handshake with 10.0.2.2:8999", WAITED)
def the_endpoint_has_the_wrong_port(net, port):
    in_vain(net, port, to_port=8999, has_server=False)


@scenario("firewall-rule", "router", "The WireGuard handshake", WAITED)
def a_firewall_drops_the_initiation(net, port):
    drop(net.router, "forward", port, f"udp dport {port + UNMATCHED}")
    in_vain(net, port, has_server=False)


@scenario(
    "wireguard/endpoint-unreachable", "client", "No route leads to the peer's endpoint, 10.0.5.2", WAITED
)
def no_route_leads_to_the_endpoint(net, port):
    net.client.run("ip route add unreachable 10.0.5.0/24")
    in_vain(net, port, to="10.0.5.2", has_server=False)


@scenario("wireguard/endpoint-unreachable", "server", "endpoint, 10.0.1.2", WAITED)
def no_route_leads_back_from_the_server(net, port):
    net.server.run(f"ip rule add ipproto udp sport {port + UNMATCHED} unreachable")
    in_vain(net, port)


@scenario("awaiting-handshake/endpoint-in-tunnel", "client", "10.9.8.9, leads into wg8 itself", WAITED)
def the_endpoint_is_routed_into_the_tunnel(net, port):
    wireguard(net, port, to="10.9.8.9", has_server=False)


@scenario("awaiting-handshake", "client", "10.0.7.2:8009 left client through wan0, and no response was seen")
def the_initiation_leaves_and_nothing_comes_back(net, port):
    wireguard(net, port, to=FAR, has_server=False)
    net.initiation = leaving(net, port + UNMATCHED)


@scenario("icmp-error/port-unreachable", "client", "The WireGuard handshake with 10.0.7.2:8010", WAITED)
def the_initiation_is_refused_afar(net, port):
    wireguard(net, port, to=FAR, has_server=False)
    refuse(net, leaving(net, port + UNMATCHED), 3, 3)


@scenario("firewall-rule", "client", "The response to the WireGuard handshake with 10.0.7.2:8011", WAITED)
def the_firewall_drops_a_response_from_afar(net, port):
    drop(net.client, "input", port, f"udp dport {port + UNMATCHED}")
    wireguard(net, port, to=FAR, has_server=False)
    ports = leaving(net, port + UNMATCHED)[20:24]
    os.write(net.wan, ipv4(FAR, NEAR, 17, ports + struct.pack(">HH", 100, 0) + b"\2".ljust(92, b"\0")))


# ICMP errors from outside.


def checksum(data):
    data += b"\0" * (len(data) % 2)
    return struct.pack(">H", -sum(struct.unpack(f">{len(data) // 2}H", data)) % 0xFFFF)


def ipv4(source, destination, protocol, payload):
    start = struct.pack(">BBHIBB", 0x45, 0, 20 + len(payload), 0, 64, protocol)
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    return start + checksum(start + addresses) + addresses + payload


def leaving(net, port=None, protocol=None):
    """The next packet that the client sends afar to that port, or with that protocol."""
    while select.select([net.wan], [], [], 30)[0]:
        packet = os.read(net.wan, 65536)
        at, its_protocol = (40, packet[6]) if packet[0] >> 4 == 6 else (20, packet[9])
        if its_protocol == protocol or struct.unpack_from(">H", packet, at + 2) == (port,):
            return packet
    raise AssertionError(f"nothing left for {port or protocol}")


def refuse(net, packet, kind, code, value=0):
    """As the oldest routers do, IPv4's quotes only eight bytes after the IP header."""
    is_ipv6 = packet[0] >> 4 == 6
    start, rest = bytes([kind, code]), struct.pack(">I", value) + packet[: 200 if is_ipv6 else 28]
    if not is_ipv6:
        sender = socket.inet_ntoa(packet[12:16])
        os.write(net.wan, ipv4(ROUTER_AFAR, sender, 1, start + checksum(start + rest) + rest))
        return
    addresses, size = packet[24:40] + packet[8:24], 4 + len(rest)
    message = start + checksum(addresses + struct.pack(">HH", size, 58) + start + rest) + rest
    os.write(net.wan, struct.pack(">IHBB", 6 << 28, size, 58, 64) + addresses + message)


def datagram(namespace, address, port, size=5):
    sender = namespace.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    sender.connect((address, port))
    sender.send(b"SECRET" * size)
    return sender


def error_of(sender):
    select.select([sender], [], [sender], 30)
    return sender.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


@scenario(
    "icmp-error/communication-prohibited",
    "client",
    f"{ROUTER_AFAR} refused it as administratively prohibited",
)
def a_router_afar_prohibits_a_connection(net, port):
    client = connect(net.client, FAR, port)
    refuse(net, leaving(net, port), 3, 13)
    assert error_of(client) == errno.EHOSTUNREACH


@scenario("icmp-error/time-exceeded", "client", "TTL ran out")
def a_loop_afar_uses_up_the_hop_limit(net, port):
    client = connect(net.client, FAR6, port)
    refuse(net, leaving(net, port), 3, 0)
    assert error_of(client) == errno.EHOSTUNREACH


@scenario("firewall-rule", "client", "The ICMP error about traffic with 10.0.7.3:7014")
def the_firewall_drops_the_word_that_a_datagram_was_too_big(net, port):
    drop(net.client, "input", port, "icmp mtu 1300")
    sender = datagram(net.client, "10.0.7.3", port, 230)
    refuse(net, leaving(net, port), 3, 4, 1300)
    assert sender.getsockopt(socket.IPPROTO_IP, IP_MTU) == 1500


@scenario("icmp-error/host-prohibited", "router", "10.0.7.2:7015")
def an_error_quotes_a_packet_as_nat_has_made_it(net, port):
    net.client.nft(
        f"table ip t{port} {{ chain c {{ type nat hook prerouting priority -100; "
        f"udp dport {port} dnat to {FAR}:{port + UNMATCHED}; }}; }}"
    )
    net.router.run("ip route add 10.0.7.0/24 via 10.0.1.2")
    sender = datagram(net.router, FAR, port)
    refuse(net, leaving(net, port + UNMATCHED), 3, 10)
    assert error_of(sender) == errno.EHOSTUNREACH


@scenario("icmp-error/host-unreachable", "client", "10.0.7.2:4789", "10.8.0.2:7016 went through that tunnel")
def an_error_quotes_the_outside_of_vxlan(net, port):
    net.client.run(f"""ip link add vx0 type vxlan id 1 remote {FAR} dstport 4789
        ip link set vx0 addrgenmode none; ip link set vx0 up; ip address add 10.8.0.1/24 dev vx0
        ip neighbour add 10.8.0.2 lladdr 2:0:0:0:0:2 dev vx0""")
    connect(net.client, "10.8.0.2", port)
    refuse(net, leaving(net, 4789), 3, 1)


@scenario("icmp-error/protocol-unreachable", "client", "ESP", "10.0.7.4:7017 went through that tunnel")
def an_error_quotes_the_outside_of_esp(net, port):
    ends = f"src {NEAR} dst 10.0.7.4"
    cipher = f"aead 'rfc4106(gcm(aes))' 0x{'ab' * 20} 128"
    net.client.run(f"""ip xfrm state add {ends} proto esp spi 9 mode tunnel {cipher}
        ip xfrm policy add {ends} dir out tmpl {ends} proto esp mode tunnel""")
    connect(net.client, "10.0.7.4", port)
    refuse(net, leaving(net, protocol=50), 3, 2)


@scenario()
def an_error_about_other_traffic_is_left_alone(net, port):
    sender = datagram(net.client, FAR, port + UNMATCHED)
    refuse(net, leaving(net, port + UNMATCHED), 3, 3)
    assert error_of(sender) == errno.ECONNREFUSED


# Replies to translated packets.


def translate(net, port, hook, rule):
    net.router.nft(f"table inet t{port} {{ chain c {{ type nat hook {hook} priority 0; {rule}; }}; }}")


def lose_the_reply(net, port, address, server=SERVER):
    net.server.bound(server, port + UNMATCHED, SOCK_STREAM).listen()
    drop(net.server, "output", port, f"tcp sport {port + UNMATCHED}")
    before = len(net.trace.packets)
    connect(net.client, address, port)
    net.trace.wait_for(lambda packets: any(p["context"] == "reply" for p in packets[before:]))


@scenario("firewall-rule", "server", "The reply from 10.0.1.1:7019")
def the_server_drops_its_reply_behind_dnat(net, port):
    translate(net, port, "prerouting", f"tcp dport {port} dnat ip to {SERVER}:{port + UNMATCHED}")
    lose_the_reply(net, port, "10.0.1.1")


@scenario("firewall-rule", "server", "The reply from [fd00:1::1]:7020")
def the_server_drops_its_reply_behind_dnat_of_ipv6(net, port):
    translate(net, port, "prerouting", f"tcp dport {port} dnat ip6 to [{SERVER6}]:{port + UNMATCHED}")
    lose_the_reply(net, port, "fd00:1::1", SERVER6)


@scenario("firewall-rule", "server", "The reply from 10.0.1.1:7021")
def the_server_drops_its_reply_behind_ipvs(net, port):
    service = f"-t 10.0.1.1:{port}"
    net.router.run(f"ipvsadm -A {service} -s rr; ipvsadm -a {service} -r {SERVER}:{port + UNMATCHED} -m")
    lose_the_reply(net, port, "10.0.1.1")


@scenario("firewall-rule", "server", "The reply from 10.0.2.2:8022")
def the_server_drops_its_reply_to_a_masqueraded_port(net, port):
    translate(net, port, "postrouting", f"udp sport {port} masquerade to :9000")
    drop(net.server, "output", port, "udp dport 9000")
    server = net.server.bound(SERVER, port + UNMATCHED)
    net.client.bound("10.0.1.2", port).sendto(b"hello", server.getsockname())
    with pytest.raises(PermissionError):
        server.sendto(*server.recvfrom(100))


@scenario()
def a_translated_exchange_completes(net, port):
    translate(net, port, "prerouting", f"udp dport {port} dnat ip to {SERVER}:{port + UNMATCHED}")
    server, client = net.server.bound(SERVER, port + UNMATCHED), datagram(net.client, "10.0.1.1", port)
    server.sendto(*server.recvfrom(100))
    client.recv(100)
    net.client.send(SERVER, port + UNMATCHED)  # which bypasses the NAT, as its reply does
    server.sendto(*server.recvfrom(100))


def play_all(net, folder, *options):
    subprocess.run(["modprobe", "-a", *NEEDED_MODULES.split()], check=True)
    net.folder, net.wan = folder, open_tun(net.client, NEAR)
    net.client.sysctl("net.ipv4.ip_forward", 1)
    net.client.sysctl("net.ipv6.conf.wan0.disable_ipv6", 0)
    script = f"for n in 0 1 2; do wg genkey | tee {folder}/$n | wg pubkey; done"
    net.keys = net.client.run(f"ip address add {NEAR6}/64 dev wan0 nodad; {script}").split()
    net.warm_up(SERVER, SERVER6)
    with tracing(FILTER, "-w", folder / "trace", *options, program=TIRELESS) as net.trace, on_one_cpu():
        for each in SCENARIOS.values():
            each.play(net, each.port)
        leaving(
            net, protocol=50
        )  # the last SYN that is to go unanswered is sent again, so a reply is overdue
    os.close(net.wan)


@pytest.fixture(scope="module", params=[pytest.param("", id="full"), *LIGHT])
def played(request, tmp_path_factory):
    with contextlib.closing(Net()) as net:
        play_all(net, tmp_path_factory.mktemp("context"), *request.param.split())
    net.is_light = bool(request.param)
    return net


def findings_about(played, port):
    records = played.trace.records
    conversations = {
        each["id"]
        for each in records
        if each["type"] == "conversation" and port in (each["flow"]["sport"], each["flow"]["dport"])
    }
    return [
        each for each in records if each["type"] == "finding" and conversations & {*each["conversations"]}
    ]


@pytest.mark.long
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_packet_has_one_finding_which_tells_what_it_depended_on(played, name):
    port, _, cause, netns, words = SCENARIOS[name]
    findings = findings_about(played, port)

    found = [("/".join(filter(None, (each["cause"], each["subcause"]))), each["netns"]) for each in findings]
    assert found == [(cause, netns)] * bool(cause), findings
    for finding in findings:
        assert all(word in f"{finding['headline']} {finding['explanation']}" for word in words), finding


@pytest.mark.long
@pytest.mark.recorded
def test_nothing_else_is_followed_or_found_and_no_payload_is_kept(played):
    trace, recording = played.trace, played.folder / "trace"
    if not played.is_light:
        keeping.offer(recording)

    explained = {each["id"] for port, *_ in SCENARIOS.values() for each in findings_about(played, port)}
    assert [each for each in trace.records if each["type"] == "finding" and each["id"] not in explained] == []
    errors = [each for each in trace.packets if each["context"] == "error" and not each["parent"]]
    assert len(errors) >= 7 and not any(each["matched"] for each in errors)
    unrelated = SCENARIOS["an_error_about_other_traffic_is_left_alone"].port + UNMATCHED
    assert struct.pack(">H", unrelated).hex() not in {each["headers"]["frame"][128:132] for each in errors}
    behind = SCENARIOS["a_translated_exchange_completes"].port + UNMATCHED
    [reply] = [each for each in trace.packets if (each["flow"] or {}).get("sport") == behind]
    assert (reply["context"], reply["matched"], reply["hops"][0]["netns"]) == ("reply", True, "server")
    ephemeral_key = played.initiation[36:68]
    assert ephemeral_key[:8] not in recording.read_bytes() and b"SECRET" not in recording.read_bytes()


@pytest.mark.long
def test_a_filter_on_the_recording_keeps_them_with_their_packets_and_counts_none(played):
    def report(name):
        result = pktrace("report", played.folder / "trace", "--json", "-c", 1, f"port {SCENARIOS[name].port}")
        records = map(json.loads, result.stdout.splitlines())
        return {each["context"] for each in records if each["type"] == "packet"}

    assert report("a_handshake_completes") == {None, "handshake"}
    assert report("a_router_afar_prohibits_a_connection") == {None, "error"}


@pytest.mark.long
def test_their_drops_are_shown_with_drops_only(net, tmp_path):
    play_all(net, tmp_path, "--drops")

    assert {(each["context"], each["verdict"]["netns"]) for each in net.trace.packets} >= {
        *(("handshake", netns) for netns in ("client", "router", "server")),
        ("error", "client"),
        ("reply", "server"),
    }


def test_an_error_from_outside_is_followed_by_the_ports_that_it_quotes(net, scene):
    net.wan = open_tun(net.client, NEAR)
    client = connect(net.client, FAR, scene.port)
    refuse(net, syn := leaving(net, scene.port), 3, 13)
    assert error_of(client) == errno.EHOSTUNREACH
    client.close()  # which has a clone of the error in its queue
    os.close(net.wan)

    def errors(packets):
        return [each for each in packets if (each["flow"] or {}).get("src") == ROUTER_AFAR]

    error = scene.trace.wait_for(errors)[0]
    assert (error["context"], error["matched"], error["verdict"]["kind"]) == ("error", False, "delivered")
    assert syn[:28].hex() in error["headers"]["frame"]
