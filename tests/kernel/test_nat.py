"""Who has rewritten a packet, and what goes wrong in NAT and connection tracking."""

import re
import socket

import pytest
from scapy.layers.inet import IP, TCP

from tests.kernel.test_fates import SERVER, connect

MODULES = """nft_compat nft_nat nft_masq nft_chain_nat nft_ct iptable_nat xt_nat xt_comment xt_tcpudp ip_vs
    ip_vs_rr sch_ingress cls_matchall act_nat nf_conntrack_netlink bridge"""
ROUTER = "10.0.2.1"


def masquerade(net, ports=""):
    net.router.nft(f"""table ip nat {{ chain post {{
        type nat hook postrouting priority srcnat; meta l4proto {{ tcp, udp }} masquerade {ports};
    }}; }}""")


def author(packet):
    [change] = [change for change in packet["changes"] if change["kind"] == "rewrite"]
    return change["author"], change["rule"] and (change["rule"]["jumps"], change["rule"]["text"])


@pytest.mark.parametrize("tool", ["iptables-nft", "iptables-legacy"])
def test_a_rule_translates_the_first_packet_and_the_entry_all_others(net, scene, tool):
    rule = f'-A WEB -p udp -m comment --comment "web: port 1" -j DNAT --to-destination {SERVER}:9'
    net.router.run(f"{tool} -t nat -N WEB; {tool} -t nat -A PREROUTING -j WEB; {tool} -t nat {rule}")
    server, client = net.server.bound(SERVER, 9), net.client.socket()
    for _ in range(2):
        client.sendto(b"question", ("10.0.9.1", scene.port))
        peer = server.recvfrom(100)[1]
    server.sendto(b"answer", peer)
    client.recv(100)

    first, second = scene.at_least(2)
    assert (author(first), author(second)) == (
        ("rule", (["PREROUTING", "WEB"], rule)),
        ("conntrack-entry", None),
    )


REWRITERS = {
    "ipvs": """ip address add 10.0.9.1/32 dev lo; ipvsadm -Au 10.0.9.1:PORT -s rr
        ipvsadm -au 10.0.9.1:PORT -r TO -m""",
    "tc": """tc qdisc add dev left clsact
        tc filter add dev left ingress matchall action nat ingress 10.0.9.1 TO""",
    "rule": "nft 'table ip t { chain c { type filter hook prerouting priority 0; ip daddr set TO; }; }'",
}


@pytest.mark.parametrize("expected", REWRITERS)
def test_rewrites_without_nat(net, scene, expected):
    net.router.run(REWRITERS[expected].replace("PORT", str(scene.port)).replace("TO", SERVER))
    server = net.server.bound(SERVER, scene.port)
    net.client.send("10.0.9.1", scene.port)
    server.recv(100)

    assert author(scene.only())[0] == expected


@pytest.mark.parametrize(("first_is_answered", "subcause"), [(True, "no-free-port"), (False, "port-clash")])
def test_nat_with_one_port(net, scene, first_is_answered, subcause):
    masquerade(net, "to :50000")
    if first_is_answered:
        server = net.server.bound(SERVER, scene.port, socket.SOCK_STREAM)
        server.listen()
    else:
        net.server.run("ip route add blackhole 10.0.2.1")
    connect(net, scene.port)
    if first_is_answered:
        server.accept()
    connect(net, scene.port)

    def clash(packets):
        return [p["verdict"] for p in packets if p["verdict"]["cause"] == "conntrack"]

    verdict = scene.wait(clash)[0]
    assert verdict["subcause"] == subcause and ROUTER in verdict["explanation"]
    assert sum(map(int, re.findall(r"insert_failed=(\d+)", net.router.run("conntrack -S")))) >= 1


def test_masquerading_on_a_device_without_an_address(net, scene):
    masquerade(net)
    net.router.run("""ip link add bare up type dummy; ip route add 10.0.9.0/24 dev bare
        ip address flush dev right; ip address flush dev left""")
    net.client.send("10.0.9.1", scene.port)

    assert (
        "address of bare, which has none"
        in scene.dropped("firewall-rule", "router")["verdict"]["explanation"]
    )


def call_from_the_same_port(net, scene, address):
    """So that the filter picks both directions."""
    listener = net.server.bound("0.0.0.0", scene.port, socket.SOCK_STREAM)
    listener.listen()
    client = net.client.bound("0.0.0.0", scene.port, socket.SOCK_STREAM)
    client.setblocking(False)
    client.connect_ex((address, scene.port))
    return listener


def test_a_reply_that_bypasses_the_nat(net, scene):
    net.router.nft(f"""table ip nat {{
        chain pre {{ type nat hook prerouting priority dstnat; ip daddr 10.0.9.1 dnat to {SERVER}; }}
    }}""")
    net.server.run("""ip link add direct up type veth peer name direct netns client
        ip route add 10.0.1.2 dev direct; ip -n client link set direct up""")
    call_from_the_same_port(net, scene, "10.0.9.1")

    verdict = scene.dropped("no-socket", "client")["verdict"]
    assert verdict["subcause"] == "nat-bypassed" and "NAT in router" in verdict["headline"]
    assert f"comes from {SERVER} port {scene.port}, but 10.0.9.1" in verdict["explanation"]


def stray_segment(net, scene, seq_ahead=50_000_000, ack_ahead=0):
    segment = IP(src=SERVER, dst=ROUTER) / TCP(sport=scene.port, dport=scene.port, flags="PA") / b"late"
    handshake = scene.wait(lambda packets: [p["headers"] for p in packets if p["headers"]["info"] == "A"])[0]
    segment.seq = (handshake["tcp_ack"] + seq_ahead) % 2**32
    segment.ack = (handshake["tcp_seq"] + ack_ahead) % 2**32
    net.server.socket(kind=socket.SOCK_RAW, proto=socket.IPPROTO_RAW).sendto(bytes(segment), (ROUTER, 0))


def test_a_segment_out_of_the_window_is_not_translated(net, scene):
    masquerade(net)
    connection, _ = call_from_the_same_port(net, scene, SERVER).accept()
    with connection:
        stray_segment(net, scene)
        verdict = scene.dropped("no-socket", "router")["verdict"]

    assert verdict["subcause"] == "conntrack-invalid" and "out of the window" in verdict["explanation"]
    assert sum(map(int, re.findall(r"invalid=(\d+)", net.router.run("conntrack -S")))) >= 1


def test_a_rule_against_invalid_packets_says_why_it_was_one(net, scene):
    masquerade(net)
    net.router.nft(
        "table ip fw { chain local { type filter hook input priority 0; ct state invalid drop; }; }"
    )
    connection, _ = call_from_the_same_port(net, scene, SERVER).accept()
    with connection:
        stray_segment(net, scene)
        assert "out of the window" in scene.dropped("firewall-rule", "router")["verdict"]["explanation"]


@pytest.mark.kernels("6.17", "7.2")  # one for each form of nf_tcp_log_invalid
@pytest.mark.parametrize(
    ("liberal", "seq_ahead", "ack_ahead", "why"),
    [(0, 0, 50_000_000, "acknowledges data"), (0, -50_000_000, 0, None), (1, 50_000_000, 0, None)],
)
def test_a_segment_is_called_invalid_only_if_it_was(net, scene, liberal, seq_ahead, ack_ahead, why):
    net.router.nft("""table ip fw { chain early {
        type filter hook prerouting priority 0; tcp flags & psh == psh ct state invalid,established drop; }
    }""")
    masquerade(net)
    net.router.sysctl("net.netfilter.nf_conntrack_tcp_be_liberal", liberal)
    connection, _ = call_from_the_same_port(net, scene, SERVER).accept()
    with connection:
        stray_segment(net, scene, seq_ahead, ack_ahead)
        explanation = scene.dropped("firewall-rule", "router")["verdict"]["explanation"]

    counted = sum(map(int, re.findall(r"invalid=(\d+)", net.router.run("conntrack -S"))))
    assert ("INVALID" in explanation, bool(counted)) == (bool(why), bool(why))
    assert (why or "") in explanation


def test_a_reply_after_the_entry_has_gone(net, scene):
    masquerade(net)
    connection, _ = call_from_the_same_port(net, scene, SERVER).accept()
    with connection:
        net.router.run("conntrack -F")
        connection.send(b"late")
        assert scene.dropped("no-socket", "router")["verdict"]["subcause"] == "nat-forgotten"
