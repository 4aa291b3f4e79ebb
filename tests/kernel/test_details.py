"""What is recorded on demand: return values, stacks, fields, and the wider ways of matching."""

import socket
import subprocess
from pathlib import Path

import pytest

from tests.kernel.network import Net
from tests.kernel.support import brief, functions, places, tracing

SERVER = "10.0.2.2"
DETAILS = "--output-stack --output-caller --output-meta --output-skb-cb --output-skb --output-skb-shared-info"
DETAILS += " --output-conntrack --show skb.sk.sk_state --show skb.dev.name --show skb.pkt_type"


@pytest.fixture(scope="module")
def traced():
    """A datagram that is delivered, and one that the router's firewall drops."""
    net = Net()
    net.warm_up()
    net.router.nft(
        "table ip fw "
        "{ chain forward { type filter hook forward priority 0; ct state new udp dport 6 drop; }; }"
    )
    receiver = net.server.bound(SERVER, 5)
    options = ["--returns", "--snaplen", 200, "--filter-non-skb-funcs", "fib_table_lookup", *DETAILS.split()]
    with tracing("udp port 5 or udp port 6", *options) as trace:
        net.client.send(SERVER, 5, b"a payload", (socket.SOL_SOCKET, socket.SO_MARK, 7))
        receiver.recv(100)
        net.client.send(SERVER, 6)
    net.close()
    return trace.matched


def hop(packet, function, netns):
    return next(hop for hop in packet["hops"] if (hop["function"], hop["netns"]) == (function, netns))


def test_return_values_have_the_kernels_names(traced):
    delivered, dropped = traced
    assert hop(delivered, "nft_do_chain", "router")["return_name"] == "NF_ACCEPT"
    assert hop(delivered, "veth_xmit", "client")["return_name"] == "NETDEV_TX_OK"
    assert hop(delivered, "__dev_queue_xmit", "client")["return_name"] == "NET_XMIT_SUCCESS"
    assert hop(dropped, "nft_do_chain", "router")["return_name"] in ("NF_DROP", "NF_STOLEN")
    assert hop(dropped, "ip_forward", "router")["return_name"] == "-EPERM", (
        "it returns after the packet is freed"
    )


def test_return_probes_leave_the_drop_its_place_and_invent_no_packet(traced):
    _, dropped = traced
    assert dropped["verdict"]["function"] in ("nft_do_chain", "nf_hook_slow"), brief(dropped)
    assert dropped["verdict"]["rule"]["text"] == "ct state new udp dport 6 drop"


def test_calls_nest(traced):
    outer, inner = (hop(traced[0], name, "router") for name in ("ip_forward", "ip_finish_output2"))
    assert inner["depth"] > outer["depth"]
    assert 0 < inner["duration_ns"] < outer["duration_ns"]


def test_stacks_and_callers(traced):
    detail = hop(traced[0], "udp_rcv", "server")["detail"]
    assert detail["caller"] == "ip_protocol_deliver_rcu", detail["stack"]
    assert any(frame.startswith("net_rx_action+") for frame in detail["stack"])
    sending = hop(traced[0], "veth_xmit", "client")["detail"]["stack"]  # the rest may run in ksoftirqd
    assert any(frame.startswith("udp_sendmsg+") for frame in sending)
    assert hop(traced[0], "nft_do_chain", "router")["detail"]["caller"].startswith("nft_do_chain_ipv4")


def test_fields_and_dumps(traced):
    sending, forwarding = (
        hop(traced[0], "ip_finish_output2", "client"),
        hop(traced[0], "ip_forward", "router"),
    )
    assert (sending["mark"], sending["len"]) == (7, 20 + 8 + 9)
    assert sending["detail"]["skb.sk.sk_state"] == 7, "TCP_CLOSE, as for every unconnected UDP socket"
    detail = forwarding["detail"]
    assert (detail["skb.sk.sk_state"], detail["skb.dev.name"], detail["skb.pkt_type"]) == (
        "unavailable",
        "left",
        0,
    )
    assert (detail["mtu"], detail["protocol"], detail["conntrack"], len(detail["cb"])) == (
        1500,
        "0x0800",
        "new",
        96,
    )
    assert ".len = (unsigned int)37" in detail["skb"]
    assert ".dataref" in detail["shared_info"]


def test_a_function_without_an_skb_is_tied_to_the_packet_in_hand(traced):
    path = functions(traced[0])
    assert "fib_table_lookup" in path[path.index("ip_route_input_noref") : path.index("ip_forward")]


def test_snaplen_keeps_the_payload(traced):
    assert bytes.fromhex(traced[0]["headers"]["frame"]).endswith(b"a payload")


@pytest.mark.quick_on("6.12")
def test_inner_follows_from_before_decapsulation_and_conntrack_finds_the_reply(net):
    from scapy.layers.inet import IP, UDP
    from scapy.layers.l2 import Ether
    from scapy.layers.vxlan import VXLAN

    net.warm_up()
    net.router.nft(f"""table ip nat {{
        chain pre {{ type nat hook prerouting priority -100; ip daddr 10.0.9.1 dnat to {SERVER}; }}
        chain post {{ type nat hook postrouting priority 100; }}
        chain forward {{ type filter hook forward priority 0; }}
    }}""")
    net.server.run("ip link add vx up address 02:00:00:00:00:02 type vxlan id 42 dstport 4789")
    net.server.run("ip address add 192.168.5.2/24 dev vx")
    inside, backend = net.server.bound("192.168.5.2", 5), net.server.bound(SERVER, 6)
    frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="192.168.5.1", dst="192.168.5.2")
    with tracing("dst host 192.168.5.2 or src host 10.0.9.1", "--inner", "--conntrack") as trace:
        net.client.send(SERVER, 4789, bytes(VXLAN(flags=8, vni=42) / frame / UDP(sport=1, dport=5)))
        inside.recv(100)
        sender = net.client.send("10.0.9.1", 6)
        backend.sendto(*backend.recvfrom(100))
        sender.recv(100)

    tunnelled, reply = sorted(trace.matched, key=lambda packet: packet["id"])
    assert (places(tunnelled)[0], places(tunnelled)[-1]) == (("client", "eth0"), ("server", "vx"))
    assert tunnelled["headers"]["inner"]["dst"] == "192.168.5.2"
    assert (reply["flow"]["src"], reply["changes"][0]["after"]["src"]) == (SERVER, "10.0.9.1")
    assert len(bytes.fromhex(reply["headers"]["frame"])) == 14 + 20 + 8, "headers only"


@pytest.mark.kernels("7.3")
def test_a_pod_that_starts_during_the_trace_is_named_and_filtered_by_its_name(net):
    uid, container = "1b2c3d4e-0000-4000-8000-123456789abc", "ab" * 32
    cgroup = Path(f"/sys/fs/cgroup/kubepods/pod{uid}/{container}")
    cgroup.mkdir(parents=True)
    Path(f"/var/log/pods/shop_web-1_{uid}").mkdir(parents=True)
    script = "ip link set lo up; exec ping -qn -c 300 -i 0.1 127.0.0.1"
    with tracing("icmp", "--pod", "web-1") as trace:
        start = f"echo $$ > {cgroup}/cgroup.procs; exec unshare --net sh -c '{script}'"
        with subprocess.Popen(start, shell=True, stdout=subprocess.DEVNULL) as pod:
            net.client.run("ping -qnc1 127.0.0.1")
            trace.wait_for(lambda packets: packets)
            pod.terminate()

    assert {hop["netns"] for packet in trace.packets for hop in packet["hops"]} == {"shop/web-1"}
    assert any("no pod 'web-1' now" in notice for notice in trace.notices)
