"""Packets that WireGuard refuses, most of them without telling the drop tracepoint."""

import socket

import pytest

from tests.kernel.support import brief, tracing

MODULES = "wireguard"
NEAR, FAR, SERVER = "10.9.0.1", "10.9.0.2", "10.0.2.2"


class Tunnel:
    """wg0 in the client and in the server. The third key is a stranger's."""

    def __init__(self, net, folder, port=51820):
        self.net, self.folder, self.port = net, folder, port
        script = f"for n in 0 1 2; do wg genkey | tee {folder}/$n | wg pubkey; done"
        self.client_key, self.server_key, self.other_key = net.client.run(script).split()

    def up(self, client=None, server=None):
        """Each side's settings for its peer."""
        client = client or f"{self.server_key} endpoint {SERVER}:{self.port} allowed-ips {FAR}"
        server = server or f"{self.client_key} allowed-ips {NEAR}"
        sides = ((self.net.client, client, NEAR, 51821), (self.net.server, server, FAR, self.port))
        for number, (side, peer, address, port) in enumerate(sides):
            side.run(f"""ip link add wg0 type wireguard
                wg set wg0 listen-port {port} private-key {self.folder}/{number} peer {peer}
                ip address add {address}/24 dev wg0; ip link set wg0 up""")


def refused(scene, subcause, netns):
    verdict = (packet := scene.dropped("wireguard", netns))["verdict"]
    assert (verdict["subcause"], verdict["headline"]) == (subcause, "by WireGuard on wg0"), brief(packet)
    return verdict["explanation"]


def test_a_source_that_is_not_among_the_peers_allowed_ips(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up(server=f"{tunnel.client_key} allowed-ips 10.9.0.7")
    net.client.send(FAR, scene.port)
    assert f"{NEAR}, is not in the AllowedIPs" in refused(scene, "source-not-allowed", "server")
    assert net.server.run("cat /proc/net/dev | grep wg0").split()[3] == "1"  # its count of errors


def test_a_destination_that_no_peer_is_for(net, scene, tmp_path):
    Tunnel(net, tmp_path).up()
    with pytest.raises(OSError, match="Required key"):
        net.client.send("10.9.0.3", scene.port)
    assert "10.9.0.3 is not in the AllowedIPs of any peer" in refused(scene, "no-peer", "client")


@pytest.mark.quick_on("6.12")
def test_a_peer_without_an_endpoint(net, scene, tmp_path):
    (tunnel := Tunnel(net, tmp_path)).up()
    with pytest.raises(OSError, match="Destination address required"):
        net.server.send(NEAR, scene.port)
    assert tunnel.client_key in refused(scene, "no-endpoint", "server")


@pytest.mark.quick_on("7.3")
def test_an_endpoint_that_has_lost_its_route(net, scene, tmp_path):
    Tunnel(net, tmp_path).up()
    net.warm_up(FAR)
    net.client.run("ip route del default")
    net.client.send(FAR, scene.port)
    refused(scene, "endpoint-unreachable", "client")


def test_a_packet_waits_for_a_handshake_and_is_not_called_sent(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up(server=f"{tunnel.other_key} allowed-ips {NEAR}")
    net.client.send(FAR, scene.port)
    waiting = scene.waiting()[0]
    assert waiting["verdict"]["cause"] == "awaiting-handshake"
    link = {"kind": "shakes-hands-for", "id": waiting["id"]}
    handshake = scene.trace.wait_for(lambda packets: [each for each in packets if link in each["links"]])[0]
    assert (handshake["context"], handshake["verdict"]["subcause"]) == ("handshake", "unknown-peer")
    net.client.run("ip link set wg0 down")
    refused(scene, "no-handshake", "client")


@pytest.mark.quick_on("6.1")
def test_too_many_packets_wait_for_a_handshake(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up(server=f"{tunnel.other_key} allowed-ips {NEAR}")
    sender = net.client.send(FAR, scene.port)
    for _ in range(130):
        sender.sendto(b"later", (FAR, 9))
    refused(scene, "handshake-queue-full", "client")


def test_a_client_that_has_the_wrong_key_for_its_server(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path, scene.port)
    tunnel.up(client=f"{tunnel.other_key} endpoint {SERVER}:{scene.port} allowed-ips {FAR}")
    net.client.send(FAR, 9)
    refused(scene, "wrong-public-key", "server")


@pytest.mark.quick_on("7.3")
def test_a_client_that_the_server_does_not_know(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path, scene.port)
    tunnel.up(server=f"{tunnel.other_key} allowed-ips {NEAR}")
    net.client.send(FAR, 9)
    refused(scene, "unknown-peer", "server")


@pytest.mark.quick_on("6.12")
def test_a_preshared_key_on_one_side_only(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up(server=f"{tunnel.client_key} preshared-key {tmp_path}/2 allowed-ips {NEAR}")
    net.client.run(f"wg set wg0 listen-port {scene.port}")
    net.client.send(FAR, 9)
    refused(scene, "bad-response", "client")


def test_a_healthy_tunnel_drops_nothing_and_damaged_messages_are_told_apart(net, scene, tmp_path):
    (tunnel := Tunnel(net, tmp_path, scene.port)).up()
    capture = net.router.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3))
    capture.bind(("left", 3))
    net.warm_up(FAR)
    while (message := capture.recv(2000)[28:])[:4] != b"\4\0\0\0" or len(message) == 32:
        pass
    capture.close()
    net.client.run(f"wg set wg0 peer {tunnel.server_key} persistent-keepalive 600")
    for headline in ("to WireGuard, as a handshake", "to WireGuard, as a keepalive"):
        scene.wait(lambda packets, said=headline: any(p["verdict"]["headline"] == said for p in packets))
    assert [brief(packet) for packet in scene.packets() if packet["verdict"]["kind"] == "dropped"] == []

    damaged = {
        "replay": message,
        "decryption-failed": message[:-1] + bytes([message[-1] ^ 1]),
        "unknown-session": message[:4] + bytes(byte ^ 1 for byte in message[4:8]) + message[8:],
        "not-wireguard": b"hello",
    }
    for payload in damaged.values():
        net.client.send(SERVER, scene.port, payload)
    scene.wait(lambda packets: sum(packet["verdict"]["kind"] == "dropped" for packet in packets) == 4)
    assert [packet["verdict"]["subcause"] for packet in scene.with_verdict("dropped")] == list(damaged)


@pytest.mark.long
def test_the_receiving_host_alone_shows_a_refused_source_under_drops(net, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up()
    net.warm_up(FAR)
    net.client.run("ip address add 10.9.0.5/24 dev wg0")
    with tracing("--drops", "--filter-netns", "server", "udp port 9") as trace:
        net.warm_up(FAR)
        net.client.bound("10.9.0.5", 0).sendto(b"hello", (FAR, 9))
        trace.wait_for(lambda packets: packets)
    assert [(p["flow"]["src"], p["verdict"]["subcause"]) for p in trace.packets] == [
        ("10.9.0.5", "source-not-allowed")
    ]
