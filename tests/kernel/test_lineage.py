"""Staying with a packet while it is rewritten, wrapped, copied, cut up and put together."""

import random
import socket
import threading

import pytest

from tests.kernel.support import FLAVOUR, brief, functions, passes_through, places, wait_until

MODULES = "bridge vxlan wireguard esp4 nft_nat nft_masq nft_chain_nat nft_ct"
SERVER = "10.0.2.2"
UDP_SEGMENT = 103


def exchange(net, port, address=SERVER, listen=None, payload=b"hello"):
    receiver = net.server.bound(*(listen or (address, port)))
    net.client.send(address, port, payload)
    assert receiver.recv(65536) == payload


def kinds(packets):
    return sorted(packet["verdict"]["kind"] for packet in packets)


def changes(packet):
    return [
        (change["kind"], change["after"]["proto"], change["after"]["dst"]) for change in packet["changes"]
    ]


def test_dnat_and_masquerade(net, scene):
    net.router.nft(f"""table ip nat {{
        chain pre {{ type nat hook prerouting priority -100; udp dport {scene.port} dnat to {SERVER}:9; }}
        chain post {{ type nat hook postrouting priority 100; masquerade; }}
        chain tag {{ type filter hook forward priority 0; meta mark set 7; }}
    }}""")
    exchange(net, scene.port, "10.0.1.1", listen=(SERVER, 9))

    packet = scene.only()
    dnat, mark, masquerade, *_ = packet["changes"]
    assert (dnat["before"]["dst"], dnat["after"]["dst"], dnat["after"]["dport"]) == ("10.0.1.1", SERVER, 9)
    assert (mark["kind"], mark["before"], mark["after"]) == ("mark", 0, 7)
    assert (masquerade["before"]["src"], masquerade["after"]["src"]) == ("10.0.1.2", "10.0.2.1")
    assert [hop["flow"] for hop in packet["hops"] if "flow" in hop] == [dnat["after"], masquerade["after"]]
    assert packet["verdict"]["kind"] == "delivered"


def test_vxlan(net, scene):
    for side, number, remote in ((net.client, 1, SERVER), (net.server, 2, "10.0.1.2")):
        side.run(f"""ip link add vx up type vxlan id 42 remote {remote} dstport 4789
            ip address add 192.168.5.{number}/24 dev vx""")
    net.warm_up("192.168.5.2")
    exchange(net, scene.port, "192.168.5.2")

    packet = scene.only()
    assert changes(packet) == [("encapsulate", "udp", SERVER), ("decapsulate", "udp", "192.168.5.2")]
    assert [dev for _, dev in places(packet)] == ["vx", "eth0", "left", "right", "eth0", "vx"]
    assert (packet["verdict"]["kind"], packet["verdict"]["socket"]["port"]) == ("delivered", scene.port)


def test_ipsec_esp(net, scene):
    key = f"aead 'rfc4106(gcm(aes))' 0x{'ab' * 20} 128"
    for side, direction in ((net.client, "out"), (net.server, "in")):
        ends = f"src 10.0.1.2 dst {SERVER}"
        side.run(f"""ip xfrm state add {ends} proto esp spi 1 mode tunnel {key}
            ip xfrm policy add {ends} dir {direction} tmpl {ends} proto esp mode tunnel""")
    exchange(net, scene.port)

    packet = scene.only()
    assert changes(packet) == [("encapsulate", "esp", SERVER), ("decapsulate", "udp", SERVER)]
    assert passes_through(packet, "xfrm_output", "ip_forward", "xfrm_input", "udp_queue_rcv_one_skb")
    assert packet["verdict"]["kind"] == "delivered"


def test_wireguard(net, scene, tmp_path):
    public = [net.client.run(f"wg genkey | tee {tmp_path}/{number} | wg pubkey").strip() for number in (1, 2)]
    for side, number, remote in ((net.client, 1, SERVER), (net.server, 2, "10.0.1.2")):
        side.run(f"""ip link add wg0 type wireguard
            wg set wg0 listen-port 51820 private-key {tmp_path}/{number} \
                peer {public[2 - number]} endpoint {remote}:51820 allowed-ips 192.168.6.0/24
            ip address add 192.168.6.{number}/24 dev wg0; ip link set wg0 up""")
    net.warm_up("192.168.6.2")
    exchange(net, scene.port, "192.168.6.2")

    packet = scene.only()
    assert changes(packet) == [("encapsulate", "udp", SERVER), ("decapsulate", "udp", "192.168.6.2")]
    assert [dev for _, dev in places(packet)] == ["wg0", "eth0", "left", "right", "eth0", "wg0"]
    assert packet["verdict"]["kind"] == "delivered"


def test_bridge_flooding_to_three_ports(net, scene):
    ports = "".join(f"link add port{n} up master br0 type dummy\n" for n in (1, 2, 3))
    net.router.run("ip -batch -", input=f"link add br0 up type bridge\nlink set left master br0\n{ports}")
    net.client.run("ip neigh add 10.0.1.77 lladdr 02:00:00:00:00:77 dev eth0")
    net.client.send("10.0.1.77", scene.port)

    parent, *clones = packets = scene.at_least(3)
    assert [(clone["parent"], clone["relation"], clone["matched"]) for clone in clones] == [
        (parent["id"], "clone", False)
    ] * 2
    assert kinds(packets) == ["sent"] * 3
    assert {packet["verdict"]["dev"] for packet in packets} == {"port1", "port2", "port3"}


def transfer(net, port, size):
    listener = net.server.bound(SERVER, port, socket.SOCK_STREAM)
    listener.listen()
    client = net.client.socket(kind=socket.SOCK_STREAM)
    client.connect((SERVER, port))
    accepted, _ = listener.accept()
    data = random.Random(1).randbytes(size)
    sender = threading.Thread(target=client.sendall, args=(data,))
    sender.start()
    with accepted, accepted.makefile("rb") as stream:
        assert stream.read(size) == data, "tracing changes nothing"
        sender.join()
        client.close()
        assert accepted.recv(1) == b""


def payload(packets):
    return sum(packet["headers"]["payload_length"] for packet in packets)


def test_a_large_tcp_write_is_cut_into_segments_and_merged_by_gro(net, scene):
    net.client.run("ethtool -K eth0 tso off")
    net.router.run("ethtool -K right tso off")
    net.server.run("ethtool -K eth0 gro on")
    transfer(net, scene.port, 65536)

    packets = scene.wait(
        lambda found: payload(p for p in found if p["verdict"]["kind"] != "split") >= 65536 and found
    )
    parents = [packet for packet in packets if packet["verdict"]["kind"] == "split"]
    assert parents
    for parent in parents:
        segments = [packet for packet in packets if packet["parent"] == parent["id"]]
        assert {segment["relation"] for segment in segments} == {"segment"}
        assert payload(segments) == payload([parent])
        assert max(segment["headers"]["payload_length"] for segment in segments) == 1448
    assert set(kinds(packets)) == {"split", "merged", "delivered"}
    by_gro = [packet for packet in packets if packet["verdict"]["cause"] == "gro"]
    assert by_gro
    for packet in by_gro:
        assert scene.linked(packet, "merged-into")["headers"]["tcp_seq"] != packet["headers"]["tcp_seq"]
    assert not [
        packet for packet in packets if any(link["kind"] == "retransmits" for link in packet["links"])
    ]


def test_each_segment_that_leaves_through_a_device_is_sent(net, scene):
    net.client.run(
        "ip link add out up type dummy; ip route add 10.0.8.0/24 dev out; ethtool -K out "
        "tx-udp-segmentation off"
    )
    net.client.send("10.0.8.1", scene.port, bytes(2500), (socket.IPPROTO_UDP, UDP_SEGMENT, 1000))

    parent, *segments = scene.at_least(4)
    assert parent["verdict"]["kind"] == "split"
    assert [
        (s["relation"], s["verdict"]["kind"], s["verdict"]["dev"], s["headers"]["payload_length"])
        for s in segments
    ] == [("segment", "sent", "out", size) for size in (1000, 1000, 500)]


@pytest.mark.parametrize("address", [SERVER, "fd00:2::2"])
def test_a_large_datagram_is_fragmented_and_put_together(net, scene, address):
    net.warm_up(address)
    exchange(net, scene.port, address, payload=bytes(4096))

    first, *rest = packets = scene.at_least(3)
    assert {(packet["parent"], packet["relation"]) for packet in rest} == {(first["id"], "fragment")}
    assert [kind for kind in kinds(packets) if kind != "split"] == ["delivered", "merged", "merged"], list(
        map(brief, packets)
    )
    [whole] = scene.with_verdict("delivered")
    assert [packet["links"] for packet in scene.with_verdict("merged")] == [
        [{"kind": "merged-into", "id": whole["id"]}]
    ] * 2
    assert max(hop["len"] for hop in whole["hops"]) > 4096


@pytest.mark.parametrize("address", [SERVER, "fd00:2::2"])
def test_a_router_that_tracks_connections_puts_fragments_together_and_cuts_them_again(net, scene, address):
    net.warm_up(address)
    net.router.nft("table inet t { chain c { type filter hook forward priority 0; ct state new; }; }")
    exchange(net, scene.port, address, payload=bytes(4096))

    packets = scene.at_least(5)
    assert set(kinds(packets)) - {"split"} == {"delivered", "merged"}, list(map(brief, packets))


def test_the_fragments_of_an_unread_datagram_wait_for_no_others(net, scene):
    net.warm_up()
    with net.server.bound(SERVER, scene.port):
        net.client.send(SERVER, scene.port, bytes(4096))

        def latest_causes(_):
            shown = scene.packets(scene.trace.updates)
            causes = {each["id"]: each["verdict"]["cause"] for each in shown}
            return "unread" in causes.values() and set(causes.values())

        assert scene.trace.wait_for(latest_causes) == {"reassembled", "unread"}


def test_a_retransmission_is_tied_to_the_first_attempt(net, scene):
    listener = net.server.bound(SERVER, scene.port, socket.SOCK_STREAM)
    listener.listen()
    client = net.client.socket(kind=socket.SOCK_STREAM)
    client.connect((SERVER, scene.port))
    net.router.run("ip route add blackhole 10.0.2.2")
    client.send(b"hello")

    first, second, *_ = scene.wait(
        lambda _: (
            len(dropped := [p for p in scene.packets() if p["verdict"]["kind"] == "dropped"]) > 1 and dropped
        )
    )
    assert "retransmits" not in [link["kind"] for link in first["links"]]
    assert {"kind": "retransmits", "id": first["id"]} in second["links"]
    assert second["sender"] == first["sender"], "the timer's interrupt has no process of its own"


def test_a_capture_gets_a_clone_and_the_packet_goes_on(net, scene):
    capture = net.router.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    capture.bind(("left", 3))
    exchange(net, scene.port)
    capture.close()

    packet, clone = scene.at_least(2)
    assert (packet["verdict"]["socket"]["proto"], clone["relation"]) == ("udp", "clone")
    assert kinds([packet, clone]) == ["delivered", "delivered"], brief(clone)


def test_hops_stay_in_order_when_a_packet_changes_cpu(net, scene):
    net.server.run(
        "unshare -m sh -c 'mount -t sysfs sys /sys; echo 2 > /sys/class/net/eth0/queues/rx-0/rps_cpus'"
    )
    net.router.run(
        "unshare -m sh -c 'mount -t sysfs sys /sys; echo 1 > /sys/class/net/left/queues/rx-0/rps_cpus'"
    )
    receiver = net.server.bound(SERVER, scene.port)
    sender = net.client.socket()
    for size in range(1, 41):
        sender.sendto(bytes(size), (SERVER, scene.port))
    assert sorted(len(receiver.recv(100)) for _ in range(40)) == list(range(1, 41))

    receives = "ip_rcv_core" if scene.trace.header["light"] else "ip_rcv"
    for packet in scene.at_least(40):
        if not packet["complete"]:
            continue
        assert {hop["cpu"] for hop in packet["hops"]} == {0, 1}
        assert passes_through(
            packet,
            "__ip_local_out",
            receives,
            "ip_forward",
            receives,
            "udp_queue_rcv_one_skb",
            "__consume_stateless_skb" if FLAVOUR == "lto" else "skb_consume_udp",  # which LTO inlines
        )
        assert functions(packet).count(receives) == 2
        offsets = [hop["offset_ns"] for hop in packet["hops"]]
        assert offsets == sorted(offsets)
        size = packet["headers"]["payload_length"]
        assert {hop["len"] for hop in packet["hops"] if hop["function"] == receives} == {size + 28}
    assert sum(packet["complete"] for packet in scene.packets()) == 40 or scene.trace.notices


def test_a_module_and_a_namespace_that_appear_during_the_trace(net, scene):
    guest = net.add("latecomer")
    net.server.run("""ip link add inside netns latecomer type veth peer name outside
        ip address add 10.0.3.1/24 dev outside; ip link set outside up
        ip link add tunnel up type ipip local 10.0.3.1 remote 10.0.3.2
        ip address add 10.0.4.1/24 dev tunnel""")
    guest.run("""ip address add 10.0.3.2/24 dev inside; ip link set inside up
        ip link add tunnel up type ipip local 10.0.3.2 remote 10.0.3.1
        ip address add 10.0.4.2/24 dev tunnel""")
    wait_until(lambda: any("ipip" in notice for notice in scene.trace.notices))
    receiver = guest.bound("10.0.4.2", scene.port)
    net.server.send("10.0.4.2", scene.port)
    receiver.recv(100)

    [packet] = scene.with_verdict("delivered")
    assert places(packet)[-1] == ("latecomer", "tunnel")
    assert "ipip_tunnel_xmit" in functions(packet)
