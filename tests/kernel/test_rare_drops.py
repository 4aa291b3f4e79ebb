"""Causes that no other scenario meets. `./check` only replays their recordings."""

import contextlib
import os
import re
import socket
import struct
from pathlib import Path
from socket import SOCK_STREAM

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6

from tests.kernel.answers import SERVER, SERVER6, connect
from tests.kernel.outside import open_tun
from tests.kernel.pasting import assert_check_works
from tests.kernel.support import SERIES, wait_until
from tests.kernel.test_bridge import PEER, bridge_them
from tests.kernel.test_devices import MAC, add_ipvlan, add_vxlan, address_of
from tests.kernel.test_firewalls import NF_ACCEPT, give_verdict, listen_on_queue_5
from tests.kernel.test_ipsec import policy, state
from tests.kernel.test_nat import masquerade
from tests.kernel.test_tracing import counter
from tests.kernel.test_wireguard import FAR, NEAR, Tunnel

MODULES = """8021q bonding bridge esp4 xfrm_user ip_vs ip_vs_rr ipvlan nf_conntrack_netlink
    nft_chain_nat nft_ct nft_masq nft_queue nfnetlink_queue sch_fq_codel sch_netem sch_sfq sch_tbf
    vxlan wireguard"""
WITH_EBTABLES = ("6.12", "6.1")  # the newer kernels are built without it
MODULES += " ebtable_filter" if SERIES in WITH_EBTABLES else ""
CLIENT, NOBODY = "10.0.1.2", "10.0.2.99"
UDP_SEGMENT, TCP_MD5SIG, SO_RCVBUFFORCE, IP_MULTICAST_ALL = 103, 14, 33, 49
pytestmark = pytest.mark.quick_on()


def first_drop(scene, cause, subcause, netns, *words):
    verdict = scene.dropped(cause, netns)["verdict"]
    assert verdict["subcause"] == subcause and all(each in verdict["explanation"] for each in words), verdict
    return verdict


def drops_for(scene, cause):
    """For a scenario in which other drops come first."""
    verdicts = scene.wait(lambda packets: [p["verdict"] for p in packets if p["verdict"]["cause"] == cause])
    assert_check_works(verdicts[0])
    return verdicts


@contextlib.contextmanager
def hosts_setting(name, value):
    path = Path("/proc/sys", name.replace(".", "/"))
    before = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(before)


def send_raw(namespace, packet):
    family = socket.AF_INET if packet.version == 4 else socket.AF_INET6
    namespace.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW).sendto(bytes(packet), (packet.dst, 0))


def conntrack_counter(namespace, name):
    return sum(map(int, re.findall(rf" {name}=(\d+)", namespace.run("conntrack -S"))))


# Devices and queues.


def test_a_full_backlog(net, scene):
    """The segments of one send all arrive before the CPU handles the first."""
    net.client.run("ip link set eth0 gso_max_segs 1")
    with net.server.bound(SERVER, scene.port), hosts_setting("net.core.netdev_max_backlog", 1):
        net.client.send(SERVER, scene.port, bytes(400), (socket.SOL_UDP, UDP_SEGMENT, 100))

    first_drop(scene, "backlog-full", None, "router")


def test_a_tun_device_whose_program_does_not_read(net, scene):
    tun = open_tun(net.router, "10.0.7.1")
    try:
        net.router.run("tc qdisc replace dev wan0 root noqueue; ip link set wan0 txqueuelen 2")
        for _ in range(3):
            net.client.send("10.0.7.2", scene.port)
        assert "wan0" in first_drop(scene, "ring-full", None, "router")["headline"]
    finally:
        os.close(tun)


def test_a_frame_that_a_rule_marks_as_another_hosts(net, scene):
    net.server.nft("""table netdev t {
        chain c { type filter hook ingress device eth0 priority 0; meta l4proto udp meta pkttype set other; }
    }""")
    net.client.send(SERVER, scene.port)

    first_drop(scene, "other-host", "marked-earlier", "server", address_of(net.server, "eth0"))


def test_a_bond_that_does_not_watch_its_only_port(net, scene):
    net.router.run("""ip -batch - <<END
        link add bond0 up type bond mode balance-rr miimon 0
        link add wire type dummy
        link set wire master bond0
        address add 10.0.5.1/24 dev bond0\nEND""")
    wait_until(lambda: "state UP" in net.router.run("ip link show dev bond0"))
    net.router.run(f"ip link set wire down; ip neigh add 10.0.5.2 lladdr {MAC} dev bond0")
    net.client.send("10.0.5.2", scene.port)

    first_drop(scene, "no-target", "bond-no-port", "router", "bond0 has no active port")


def test_multicast_through_ipvlan_in_mode_l3(net, scene):
    net.router.run("ip link add wire up type dummy")
    add_ipvlan(net, net.client, 1, "mode l3")
    net.client.run("ip route add 239.0.0.0/8 dev child")
    net.client.send("239.1.2.3", scene.port)

    assert drops_for(scene, "ipvlan-multicast")[0]["headline"] == "by the ipvlan device child"


@pytest.mark.kernels("7.3")
def test_a_qdisc_without_room_for_another_flow(net, scene):
    net.router.run("""tc qdisc add dev right root handle 1: tbf rate 8kbit burst 1100 limit 99000
        tc qdisc add dev right parent 1: handle 2: sfq flows 1""")
    net.server.bound(SERVER, scene.port)
    for _ in range(6):
        net.client.send(SERVER, scene.port, bytes(900))

    verdict = drops_for(scene, "qdisc")[0]
    assert verdict["subcause"] == "flows" and "sfq 2:" in verdict["explanation"], verdict


def test_a_loss_model_that_pktrace_does_not_read(net, scene):
    net.router.run("tc qdisc add dev right root netem loss gemodel 100%")
    net.server.bound(SERVER, scene.port)
    for _ in range(2):
        net.client.send(SERVER, scene.port)

    verdict = drops_for(scene, "qdisc")[0]
    assert (verdict["subcause"], verdict["headline"]) == (None, "by the qdisc netem on right")


@pytest.mark.kernels("7.3")
def test_an_unknown_vni_at_a_device_that_filters_them(net, scene):
    add_vxlan(net.client, 1, f"id 1 dstport 4789 remote {SERVER}")
    net.server.run("ip link add vx0 up type vxlan external vnifilter dstport 4789")
    net.client.send("10.244.0.2", scene.port)

    first_drop(scene, "unknown-vni", None, "server")


def test_a_packet_that_a_shaper_has_looked_at_when_it_is_removed(net, scene):
    """To look at the next packet of fq_codel, tbf must take it out and hold it."""
    net.router.run("""tc qdisc add dev right root handle 1: tbf rate 80bit burst 1100 limit 9000
        tc qdisc add dev right parent 1: fq_codel""")
    net.server.bound(SERVER, scene.port)
    for _ in range(3):
        net.client.send(SERVER, scene.port, bytes(900))
    net.router.run("tc qdisc del dev right root")

    scene.wait(lambda packets: sum(each["verdict"]["cause"] == "qdisc" for each in packets) == 2)
    assert [each["subcause"] for each in drops_for(scene, "qdisc")] == ["reset-while-held", "reset"]


# Bridges.


def test_a_frame_for_a_bridge_that_is_no_member_of_its_vlan(net, scene):
    bridge_them(net, "vlan_filtering 1")
    net.router.run("bridge vlan add dev left vid 20")
    net.client.run(f"""ip link add link eth0 name tagged up type vlan id 20
        ip address add 10.0.20.1/24 dev tagged
        ip neigh add 10.0.20.2 lladdr {address_of(net.router, "left")} dev tagged""")
    net.client.send("10.0.20.2", scene.port)

    first_drop(scene, "bridge-vlan", "self", "router", "VLAN 20 is not allowed on the device br0 itself")


@pytest.mark.kernels(*WITH_EBTABLES)
def test_a_rule_of_ebtables_legacy(net, scene):
    bridge_them(net)
    net.router.run("ebtables-legacy -A FORWARD -p ipv4 -j DROP")
    net.client.send(PEER, scene.port)

    rule = first_drop(scene, "firewall-legacy", "ebtables", "router", "ebtables-legacy")["rule"]
    assert (rule["family"], rule["table"], rule["hook"]) == ("bridge", "filter", "forward")


# Neighbours.


def test_too_many_packets_wait_for_a_neighbour(net, scene):
    net.router.sysctl("net.ipv4.neigh.right.unres_qlen_bytes", 1)
    for _ in range(2):
        net.client.send(NOBODY, scene.port)

    first_drop(scene, "neighbour-queue-full", None, "router", f"The next hop is {NOBODY}.")


def test_a_request_that_a_packet_outside_the_filter_has_caused(net, scene):
    net.router.sysctl("net.ipv4.neigh.right.mcast_solicit", 1)
    sender = net.client.send("10.0.2.98", 9)
    sender.sendto(b"hello", ("10.0.2.98", scene.port))

    first_drop(scene, "neighbour-failed", "unanswered", "router", "10.0.2.98")


def test_a_full_neighbour_table(net, scene):
    """The first attempts may find old entries to evict."""
    name = "net.ipv4.neigh.default.gc_thresh3"
    with hosts_setting(name, 1):
        with contextlib.suppress(FileNotFoundError):  # unless each namespace has a table of its own
            net.router.sysctl(name, 1)
        for number in range(90, 93):
            net.client.send(f"10.0.2.{number}", scene.port)

    assert drops_for(scene, "neighbour-table-full")[0]["netns"] == "router"


# IP and routes.


def test_a_packet_to_forward_in_a_broadcast_frame(net, scene):
    net.client.run("ip neigh replace 10.0.1.1 lladdr ff:ff:ff:ff:ff:ff dev eth0")
    net.client.send(SERVER, scene.port)

    first_drop(scene, "link-broadcast", None, "router", "ff:ff:ff:ff:ff:ff")


def test_a_reason_without_a_cause_of_its_own(net, scene):
    net.router.sysctl("net.ipv4.conf.left.drop_unicast_in_l2_multicast", 1)
    net.client.run("ip neigh replace 10.0.1.1 lladdr ff:ff:ff:ff:ff:ff dev eth0")
    net.client.send("10.0.1.1", scene.port)

    verdict = first_drop(scene, "other", None, "router")
    assert verdict["reason"] == "UNICAST_IN_L2_MULTICAST" and verdict["explanation"]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("ip route del 10.0.2.0/24", "no-route"),
        (f"ip route add blackhole {SERVER}", "blackhole-route"),
        (f"ip route add prohibit {SERVER}", "unreachable-route"),
        ("ip route add 10.0.1.2 dev right; sysctl -w net.ipv4.conf.all.rp_filter=1", "rp-filter"),
    ],
    ids=["none", "blackhole", "prohibit", "back"],
)
def test_no_table_is_named_behind_a_rule_that_selects_by_tos(net, scene, setup, cause):
    net.router.run(f"ip rule add tos 0x10 table 5; {setup}")
    net.client.send(SERVER, scene.port)

    assert "table" not in first_drop(scene, cause, None, "router")["explanation"]


def test_a_packet_from_the_unspecified_ipv6_address_is_not_forwarded(net, scene):
    net.warm_up(SERVER6)
    send_raw(net.client, IPv6(src="::", dst=SERVER6) / UDP(sport=1, dport=scene.port))

    first_drop(scene, "martian", "invalid-address", "router", ":: is the unspecified address")
    assert counter(net.router, "Ip6InAddrErrors") == 1


def test_a_protocol_whose_module_is_not_loaded(net, scene):
    send_raw(net.client, IP(src=CLIENT, dst=SERVER, proto=132) / struct.pack(">HH8x", 1, scene.port))

    first_drop(scene, "no-protocol", None, "server")
    assert counter(net.server, "IpInUnknownProtos") == 1


def test_a_datagram_that_is_shorter_than_it_says(net, scene):
    send_raw(net.client, IP(src=CLIENT, dst=SERVER) / UDP(sport=1, dport=scene.port, len=100))

    first_drop(scene, "malformed", None, "server")
    assert counter(net.server, "UdpInErrors") == 1


def test_a_fragment_that_stays_alone(net, scene):
    net.server.sysctl("net.ipv4.ipfrag_time", 1)
    datagram = IP(src=CLIENT, dst=SERVER, id=7) / UDP(sport=1, dport=scene.port) / bytes(100)
    send_raw(net.client, fragment(datagram, 64)[0])

    first_drop(scene, "reassembly-failed", None, "server")
    assert counter(net.server, "IpReasmTimeout") == 1


# Sockets.


def test_udp_at_its_limit_of_memory(net, scene):
    """Each CPU may take a megabyte before it counts."""
    receiver = net.server.bound("127.0.0.1", scene.port)
    receiver.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
    with hosts_setting("net.ipv4.udp_mem", "1 1 1"):
        for _ in range(40):
            receiver.sendto(bytes(60_000), receiver.getsockname())

    first_drop(scene, "protocol-memory", None, "server")
    assert counter(net.server, "UdpMemErrors") > 0


def test_a_socket_that_is_bound_a_moment_too_late(net, scene):
    with scene.trace.frozen():
        net.client.send(SERVER, scene.port)
        net.server.bound(SERVER, scene.port)

    first_drop(scene, "no-socket", "bound-since", "server", f"[{os.getpid()}]")


def test_a_socket_that_has_not_joined_the_group_that_another_has(net, scene):
    membership = socket.inet_aton("239.1.2.3") + socket.inet_aton("10.0.1.1")
    net.router.socket().setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    net.router.bound("0.0.0.0", scene.port).setsockopt(socket.IPPROTO_IP, IP_MULTICAST_ALL, 0)
    net.client.send("239.1.2.3", scene.port)

    first_drop(scene, "no-socket", None, "router")


def test_a_syn_without_the_signature_that_the_listener_expects(net, scene):
    listener = net.server.bound(SERVER, scene.port, SOCK_STREAM)
    key = struct.pack("H2x4s120x2xH4x80s", socket.AF_INET, socket.inet_aton(CLIENT), 6, b"secret")
    listener.setsockopt(socket.IPPROTO_TCP, TCP_MD5SIG, key)
    listener.listen()
    connect(net.client, SERVER, scene.port).close()

    first_drop(scene, "tcp-authentication", None, "server")
    assert counter(net.server, "TcpExtTCPMD5NotFound") == 1


def test_a_segment_whose_predecessor_never_comes(net, scene):
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; ip length > 500 drop; }; }")
    listener = net.server.bound(SERVER, scene.port, SOCK_STREAM)
    listener.listen()
    client = connect(net.client, SERVER, scene.port, (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1))
    with client, listener.accept()[0] as connection:
        client.send(bytes(1000))
        client.send(b"later")
        assert counter(net.server, "TcpExtTCPOFOQueue") == 1
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    assert [each["subcause"] for each in drops_for(scene, "purged")] == ["out-of-order"]


# Connection tracking, NAT and netfilter's queues.

QUEUE_NEW = "table ip t { chain c { type filter hook forward priority 0; ct state new queue num 5; }; }"


@pytest.mark.kernels("6.12", "6.17", "7.2", "7.3")  # before, the queue itself resolves the clash
def test_two_first_packets_of_one_connection(net, scene):
    net.router.nft(QUEUE_NEW)
    link = listen_on_queue_5(net.router)
    net.server.run(f"ip route add blackhole {CLIENT}")
    for _ in range(2):
        with net.client.bound(CLIENT, 1000, SOCK_STREAM) as client:
            client.setblocking(False)
            client.connect_ex((SERVER, scene.port))
    for _ in range(2):
        give_verdict(link, NF_ACCEPT)

    assert drops_for(scene, "conntrack")[0]["subcause"] == "clash"
    assert conntrack_counter(net.router, "insert_failed") == 1


def test_a_queue_whose_program_ends(net, scene):
    net.router.nft(QUEUE_NEW)
    with listen_on_queue_5(net.router) as link:
        net.client.send(SERVER, scene.port)
        link.recv(1000)

    first_drop(scene, "nfqueue", "program-ended", "router")


def test_a_full_table_that_is_enlarged_before_it_is_read(net, scene):
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; ct state new; }; }")
    net.router.run(
        f"conntrack -I -p udp -s {CLIENT} -d {SERVER} --sport 1 --dport 1 -t 600 -u SEEN_REPLY,ASSURED"
    )
    with scene.trace.frozen(), hosts_setting("net.netfilter.nf_conntrack_max", 1):
        net.client.send(SERVER, scene.port)

    first_drop(scene, "conntrack", "no-entry", "router", "held 1 of ")
    assert conntrack_counter(net.router, "drop") == 1


def test_a_masqueraded_connection_whose_route_changes(net, scene):
    net.router.run("ip link add other up type dummy; ip address add 10.0.5.1/24 dev other")
    masquerade(net)
    receiver = net.server.bound(SERVER, scene.port)
    sender = net.client.send(SERVER, scene.port)
    receiver.recv(100)
    net.router.run(f"ip route add {SERVER} dev other")
    sender.sendto(b"again", (SERVER, scene.port))

    first_drop(scene, "conntrack", "route-changed", "router")


def test_a_mark_that_leads_to_no_route(net, scene):
    net.client.nft("table ip t { chain c { type route hook output priority 0; meta mark set 5; }; }")
    net.client.run("ip rule add fwmark 5 unreachable")
    with pytest.raises(OSError, match="unreachable"):
        net.client.send(SERVER, scene.port)

    first_drop(scene, "no-route", "after-rewrite", "client")


def test_a_connection_whose_back_end_was_removed(net, scene):
    service = f"-u 10.0.9.1:{scene.port}"
    net.router.run(f"""ip address add 10.0.9.1/32 dev lo
        ipvsadm -A {service} -s rr; ipvsadm -a {service} -r {SERVER}:9 -m""")
    backend = net.server.bound(SERVER, 9)
    sender = net.client.send("10.0.9.1", scene.port)
    backend.recv(100)
    net.router.run(f"ipvsadm -d {service} -r {SERVER}:9")
    sender.sendto(b"again", ("10.0.9.1", scene.port))

    first_drop(scene, "ipvs-stale", None, "router")


# Encrypted tunnels.


def test_an_ipsec_state_at_its_last_sequence_number(net, scene):
    net.client.run(state(more="replay-oseq 0xffffffff") + policy("out"))
    with contextlib.suppress(OSError):
        net.client.send(SERVER, scene.port)

    first_drop(scene, "ipsec", "sequence-exhausted", "client", "0x1234")
    assert net.client.run("grep XfrmOutStateSeqError /proc/net/xfrm_stat").split()[1] == "1"


def test_no_ipsec_policy_is_named_if_one_selects_by_more_than_the_flow(net, scene):
    net.server.run(f"ip xfrm policy add dst {SERVER} dev eth0 dir in action block")
    net.server.run(f"ip xfrm policy add dst {SERVER} dir in action block")
    net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)

    first_drop(scene, "ipsec-policy", None, "server", "A policy blocks it, or")


def test_wireguard_carries_a_packet_that_is_cut_short(net, scene, tmp_path):
    Tunnel(net, tmp_path, scene.port).up()
    net.warm_up(FAR)
    packet = IP(src=NEAR, dst=FAR, len=1000) / UDP(sport=1, dport=9)
    net.client.socket(socket.AF_PACKET).sendto(bytes(packet), ("wg0", 0x0800))

    first_drop(scene, "wireguard", "not-ip", "server")
    assert net.server.run("grep wg0 /proc/net/dev").split()[3] == "1"  # its count of errors


def test_segments_wait_for_a_wireguard_handshake(net, scene, tmp_path):
    tunnel = Tunnel(net, tmp_path)
    tunnel.up(server=f"{tunnel.other_key} allowed-ips {NEAR}")
    net.client.send(FAR, scene.port, bytes(200), (socket.SOL_UDP, UDP_SEGMENT, 100))
    net.client.run("ip link set wg0 down")

    scene.at_least(3)
    assert [each["subcause"] for each in drops_for(scene, "wireguard")] == ["no-handshake"] * 2
