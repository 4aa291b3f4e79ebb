"""What became of a packet, and why: one situation for each test."""

import errno
import fcntl
import os
import re
import signal
import socket
import struct
import subprocess

import pytest

from tests.kernel import bpf_programs
from tests.kernel.support import functions, passes_through, places, wait_until

MODULES = """nft_compat nft_reject_inet nft_reject_ipv4 nft_nat nft_chain_nat nft_ct iptable_filter ip_vs
    ip_vs_rr sch_tbf sch_ingress cls_matchall cls_bpf act_gact"""
SERVER, SERVER6 = "10.0.2.2", "fd00:2::2"
IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2
ME = os.getpid()


def connect(net, port, address=SERVER):
    client = net.client.socket(kind=socket.SOCK_STREAM)
    client.setblocking(False)
    client.connect_ex((address, port))
    return client


def handle_of(namespace, text):
    return int(re.search(re.escape(text) + r".* # handle (\d+)", namespace.run("nft -a list ruleset"))[1])


def rule_of(packet):
    rule = packet["verdict"]["rule"]
    return rule["family"], rule["table"], rule["chain"], rule["handle"], rule["text"]


def test_nft_drop_in_a_chain_reached_by_jumps(net, scene):
    net.router.nft(f"""
        table inet fw {{
            chain harmless {{ udp dport 1 drop; }}
            chain web {{ udp dport 2 drop; udp dport {scene.port} drop; udp dport 3 drop; }}
            chain zone {{ jump harmless; jump web; }}
            chain forward {{ type filter hook forward priority 0; jump harmless; jump zone; }}
        }}""")
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("firewall-rule", "router")
    text = f"udp dport {scene.port} drop"
    assert rule_of(packet) == ("inet", "fw", "web", handle_of(net.router, text), text)
    assert packet["verdict"]["rule"]["jumps"] == ["forward", "zone", "web"]
    assert places(packet) == [("client", "eth0"), ("router", "left")]
    assert packet is scene.only()


def test_a_replaced_rule_is_shown_with_the_text_that_the_packet_met(net, scene):
    net.router.nft(
        "table ip fw { chain forward { type filter hook forward priority 0; udp dport > 1 drop; }; }"
    )
    handle = handle_of(net.router, "drop")
    replace = f"replace rule ip fw forward handle {handle} udp dport > {{}} drop"
    net.client.send(SERVER, scene.port)
    scene.dropped("firewall-rule", "router")
    # pktrace is stopped, so that it learns of the second drop only when the rule has changed again.
    net.router.nft(replace.format(2))
    scene.trace.process.send_signal(signal.SIGSTOP)
    net.client.send(SERVER, scene.port)
    net.router.nft(replace.format(3))
    net.client.send(SERVER, scene.port)
    scene.trace.process.send_signal(signal.SIGCONT)

    packets = scene.at_least(3)
    assert [rule_of(packet)[3:] for packet in packets] == [
        (handle, "udp dport > 1 drop"),
        (handle, None),
        (handle, "udp dport > 3 drop"),
    ]


def test_nft_reject_and_the_reset_that_it_sends(net, scene):
    text = f"tcp dport {scene.port} reject with tcp reset"
    net.server.nft(f"table inet fw {{ chain input {{ type filter hook input priority 0; {text}; }}; }}")
    connect(net, scene.port)

    packet = scene.dropped("firewall-rule", "server")
    assert rule_of(packet) == ("inet", "fw", "input", handle_of(net.server, text), text)
    reset = scene.linked(packet, "answered-by")
    assert (reset["headers"]["info"], reset["matched"], reset["verdict"]["kind"]) == (
        "RA",
        False,
        "delivered",
    )
    assert reset["links"] == [{"kind": "answers", "id": packet["id"]}]


def test_a_chains_policy(net, scene):
    net.router.nft("""table inet fw {
        chain other { udp dport 1 accept; }
        chain forward { type filter hook forward priority 0; policy drop; jump other; }
    }""")
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("firewall-policy", "router")
    assert packet["verdict"]["inferred"]
    assert rule_of(packet) == ("inet", "fw", "forward", None, None)
    assert packet["verdict"]["rule"]["policy"]


@pytest.mark.parametrize("target", ["DROP", "REJECT --reject-with icmp-port-unreachable"])
def test_iptables_nft(net, scene, target):
    rule = f"-A WEB -p udp -m udp --dport {scene.port} -j {target}"
    rules = f"*filter\n:WEB -\n-A FORWARD -j WEB\n-A WEB -p udp --dport 1 -j DROP\n{rule}\nCOMMIT\n"
    net.router.run("iptables-nft-restore", input=rules)
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("firewall-rule", "router")
    assert rule_of(packet) == ("ip", "filter", "WEB", handle_of(net.router, f"dport {scene.port}"), rule)
    assert packet["verdict"]["rule"]["jumps"] == ["FORWARD", "WEB"]


def test_iptables_legacy(net, scene):
    net.router.run("iptables-legacy -A FORWARD -p udp -j DROP")
    net.client.send(SERVER, scene.port)

    rule = scene.dropped("firewall-legacy", "router")["verdict"]["rule"]
    assert (rule["family"], rule["table"], rule["hook"]) == ("ip", "filter", "forward")


@pytest.mark.parametrize(
    ("address", "setup", "cause", "setting"),
    [
        ("10.0.9.9", "true", "no-route", "ip route show table all match 10.0.9.9"),
        (SERVER, f"ip route add blackhole {SERVER}", "blackhole-route", "ip route show table main"),
        (SERVER, f"ip route add prohibit {SERVER}", "unreachable-route", "ip route"),
        (SERVER, "echo 0 > /proc/sys/net/ipv4/ip_forward", "forwarding-off", "net.ipv4.ip_forward"),
        (
            SERVER,
            "echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter; ip route add 10.0.1.2 dev right",
            "rp-filter",
            "net.ipv4.conf.left.rp_filter",
        ),
        ("fd00:9::9", "true", "no-route", "ip -6 route show table all match fd00:9::9"),
        (SERVER6, f"ip route add blackhole {SERVER6}", "blackhole-route", "ip -6 route show table main"),
        (
            SERVER6,
            "echo 0 > /proc/sys/net/ipv6/conf/all/forwarding",
            "forwarding-off",
            "ipv6.conf.all.forwarding",
        ),
    ],
)
def test_a_router_that_does_not_route(net, scene, address, setup, cause, setting):
    if ":" in address:
        net.warm_up(SERVER6)
    net.router.run(setup)
    net.client.send(address, scene.port)

    assert setting in scene.dropped(cause, "router")["verdict"]["check"]


@pytest.mark.parametrize(
    ("address", "option"),
    [
        (SERVER, (socket.IPPROTO_IP, socket.IP_TTL, 1)),
        (SERVER6, (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 1)),
    ],
)
def test_ttl_1(net, scene, address, option):
    net.warm_up(address)
    net.client.send(address, scene.port, b"hello", option)

    error = scene.linked(scene.dropped("ttl-exceeded", "router"), "answered-by")
    assert (error["headers"]["info"], error["verdict"]["netns"]) == ("time-exceeded", "client")


def test_too_large_with_df(net, scene):
    net.router.run("ip link set right mtu 1300")
    net.client.send(SERVER, scene.port, bytes(1400), (socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO))

    packet = scene.dropped("too-big", "router")
    assert packet["verdict"]["mtu"] == 1300
    assert scene.linked(packet, "answered-by")["headers"]["info"] == "fragmentation-needed, mtu 1300"


def test_closed_udp_port(net, scene):
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("no-socket", "server")
    assert packet["sender"]["pid"] == ME
    assert scene.linked(packet, "answered-by")["headers"]["info"] == "port-unreachable"


def test_closed_tcp_port(net, scene):
    connect(net, scene.port)

    reset = scene.linked(scene.dropped("no-socket", "server"), "answered-by")
    assert (reset["headers"]["info"], reset["sender"], reset["verdict"]["kind"]) == ("RA", None, "delivered")


def test_full_receive_buffer(net, scene):
    receiver = net.server.bound(SERVER, scene.port)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    for _ in range(5):
        net.client.send(SERVER, scene.port, bytes(1000))

    owner = scene.dropped("receive-buffer-full", "server")["verdict"]["socket"]
    assert (owner["port"], owner["inode"], owner["process"]["pid"]) == (
        scene.port,
        os.fstat(receiver.fileno()).st_ino,
        ME,
    )


def test_full_accept_queue(net, scene):
    net.server.bound(SERVER, scene.port, socket.SOCK_STREAM).listen(0)
    net.client.socket(kind=socket.SOCK_STREAM).connect((SERVER, scene.port))
    connect(net, scene.port)

    owner = scene.dropped("accept-queue-full", "server")["verdict"]["socket"]
    assert (owner["port"], owner["state"], owner["process"]["pid"]) == (scene.port, "listen", ME)
    assert re.search(r"ListenOverflows\s+[1-9]", net.server.run("nstat -asz TcpExtListenOverflows"))


@pytest.mark.parametrize("size", [10, 1000])  # the kernel checks a long one only when it is read
def test_bad_checksum(net, scene, size):
    receiver = net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)
    receiver.recv(100)
    raw = net.client.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)
    raw.sendto(struct.pack(">4H", 1, scene.port, 8 + size, 0xBAD) + bytes(size), (SERVER, 0))
    net.client.send(SERVER, scene.port, b"after")
    assert receiver.recv(2000) == b"after"

    assert scene.dropped("bad-checksum", "server")["verdict"]["socket"]["process"]["pid"] == ME


def test_arp_never_answered(net, scene):
    net.router.sysctl("net.ipv4.neigh.right.mcast_solicit", 1000)
    net.router.sysctl("net.ipv4.neigh.right.retrans_time_ms", 300)
    net.client.send("10.0.2.99", scene.port)

    waiting = scene.waiting()[0]["verdict"]
    assert (waiting["kind"], waiting["cause"], waiting["netns"]) == (
        "pending",
        "awaiting-neighbour",
        "router",
    )
    net.router.sysctl("net.ipv4.neigh.right.mcast_solicit", 1)
    assert scene.dropped("neighbour-failed", "router")["verdict"]["dev"] == "right"


def test_tbf_overflow(net, scene):
    net.router.run("tc qdisc add dev right root tbf rate 8kbit burst 1600 limit 1600")
    net.server.bound(SERVER, scene.port)
    for _ in range(5):
        net.client.send(SERVER, scene.port, bytes(1000))

    verdict = scene.dropped("qdisc", "router")["verdict"]
    assert verdict["dev"] == "right" and "tbf" in verdict["headline"]


def test_tc_action_drop(net, scene):
    net.router.run("tc qdisc add dev left clsact; tc filter add dev left ingress matchall action drop")
    net.client.send(SERVER, scene.port)

    assert scene.dropped("tc-action", "router")["verdict"]["dev"] == "left"


@pytest.fixture
def load_program(trace):
    """Loads it during the trace, and waits until pktrace has probed it."""
    paths = []

    def load(name, kind, code):
        paths.append(bpf_programs.pin(name, kind, code))
        wait_until(lambda: any(f"{kind}:{name}" in notice for notice in trace.notices))
        return paths[-1]

    yield load
    for path in paths:
        os.unlink(path)


def program_results(packet):
    return [(program["kind"], program["name"], program["result"]) for program in packet["programs"]]


def test_a_tc_program_that_drops(net, scene, load_program):
    path = load_program("a_long_name_that_drops", "tc", bpf_programs.returning(bpf_programs.TC_ACT_SHOT))
    net.router.run(f"tc qdisc add dev right clsact; tc filter add dev right egress bpf da pinned {path}")
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("tc-program", "router")
    assert program_results(packet) == [("tc", "a_long_name_that_drops", "TC_ACT_SHOT")]
    assert "tc:a_long_name_that_drops" in functions(packet)


def test_a_tc_program_that_redirects(net, scene, load_program):
    ifindex = net.router.run("ip link add sink up type dummy; ip -o link show sink").partition(":")[0]
    path = load_program("divert", "tc", bpf_programs.redirecting(int(ifindex)))
    net.router.run(f"tc qdisc add dev left clsact; tc filter add dev left ingress bpf da pinned {path}")
    net.client.send(SERVER, scene.port)

    packet = scene.only()
    assert program_results(packet) == [("tc", "divert", "TC_ACT_REDIRECT")]
    assert (packet["verdict"]["kind"], packet["verdict"]["dev"]) == ("sent", "sink")


@pytest.mark.parametrize("mode", ["xdpdrv", "xdpgeneric"])
def test_an_xdp_program_that_drops(net, scene, load_program, mode):
    path = load_program(f"drop_{mode}", "xdp", bpf_programs.returning(bpf_programs.XDP_DROP))
    net.server.run(f"ip link set eth0 {mode} pinned {path}")
    net.client.send(SERVER, scene.port)

    packet = scene.dropped("xdp-program", "server")
    assert program_results(packet) == [("xdp", f"drop_{mode}", "XDP_DROP")]
    assert scene.packets()[0]["hops"][0]["netns"] == "client"


def test_xdp_drops_a_frame_that_never_had_an_skb(net, scene, load_program):
    from scapy.layers.inet import IP, UDP
    from scapy.layers.l2 import Ether

    path = load_program("drop_early", "xdp", bpf_programs.returning(bpf_programs.XDP_DROP))
    with net.server.entered():
        tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH", b"tap0", 0x1002))
    net.server.run(f"ip link set tap0 up xdpdrv pinned {path}")
    for port in (1, scene.port):
        link = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
        os.write(tap, bytes(link / IP(src="10.0.3.1", dst=SERVER) / UDP(dport=port)))

    packet = scene.dropped("xdp-program", "server")
    os.close(tap)
    assert (functions(packet), packet["verdict"]["dev"]) == (["xdp:drop_early"], "tap0")
    assert sum("xdp:drop_early" in functions(other) for other in scene.trace.packets) == 1


def test_veth_with_an_xdp_program_that_passes(net, scene, load_program):
    path = load_program("let_pass", "xdp", bpf_programs.returning(bpf_programs.XDP_PASS))
    net.server.run(f"ip link set eth0 xdpdrv pinned {path}")
    receiver = net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)
    receiver.recv(100)

    [copy] = scene.with_verdict("delivered")
    original, _ = scene.packets()
    assert (copy["parent"], copy["relation"], original["verdict"]["kind"]) == (
        original["id"],
        "copy",
        "split",
    )
    assert program_results(copy) == [("xdp", "let_pass", "XDP_PASS")]


def service(port, has_backend):
    served = f"elements = {{ 10.0.9.1 . {port} : goto backend }};"
    unserved = "elements = { 10.0.9.1 : goto no-endpoints };"
    return f"""table ip kube {{
        chain backend {{ meta l4proto udp dnat to {SERVER}:9; }}
        chain no-endpoints {{ reject; }}
        map services {{ type ipv4_addr . inet_service : verdict; {served if has_backend else ""} }}
        map empty {{ type ipv4_addr : verdict; {"" if has_backend else unserved} }}
        chain filter {{ type filter hook prerouting priority -110; ip daddr vmap @empty; }}
        chain nat {{ type nat hook prerouting priority -100; ip daddr . udp dport vmap @services; }}
    }}"""


def rewrites(packet):
    return [
        (c["before"]["dst"], c["after"]["dst"], c["after"]["dport"])
        for c in packet["changes"]
        if c["kind"] == "rewrite"
    ]


def test_a_service_address_with_a_back_end(net, scene):
    net.router.nft(service(scene.port, has_backend=True))
    backend = net.server.bound(SERVER, 9)
    net.client.send("10.0.9.1", scene.port)
    backend.recv(100)

    packet = scene.only()
    assert rewrites(packet) == [("10.0.9.1", SERVER, 9)]
    assert (packet["verdict"]["kind"], packet["verdict"]["socket"]["port"]) == ("delivered", 9)


def test_a_service_address_without_a_back_end(net, scene):
    net.router.nft(service(scene.port, has_backend=False))
    net.client.send("10.0.9.1", scene.port)

    rule = scene.dropped("firewall-rule", "router")["verdict"]["rule"]
    assert (rule["jumps"], rule["text"]) == (["filter", "no-endpoints"], "reject")


def test_ipvs_without_a_back_end_and_then_with_one(net, scene):
    net.router.run(f"ip address add 10.0.9.1/32 dev lo; ipvsadm -A -u 10.0.9.1:{scene.port} -s rr")
    net.client.send("10.0.9.1", scene.port)
    scene.dropped("no-backend", "router")

    net.router.run(f"ipvsadm -a -u 10.0.9.1:{scene.port} -r {SERVER}:9 -m")
    backend = net.server.bound(SERVER, 9)
    net.client.send("10.0.9.1", scene.port)
    backend.recv(100)
    assert rewrites(scene.with_verdict("delivered")[0]) == [("10.0.9.1", SERVER, 9)]


def test_connection_tracking_table_full(net, scene):
    net.router.nft("table ip fw { chain forward { type filter hook forward priority 0; ct state new; }; }")
    # The kernel evicts anything but an assured connection to make room.
    net.router.run(
        "conntrack -I -p udp -s 10.0.1.2 -d 10.0.2.2 --sport 1 --dport 1 -t 600 -u SEEN_REPLY,ASSURED"
    )
    limit = subprocess.check_output(["sysctl", "-n", "net.netfilter.nf_conntrack_max"], text=True).strip()
    subprocess.check_output(["sysctl", "net.netfilter.nf_conntrack_max=1"])
    try:
        net.client.send(SERVER, scene.port)
        verdict = scene.dropped("conntrack-full", "router")["verdict"]
    finally:
        subprocess.check_output(["sysctl", f"net.netfilter.nf_conntrack_max={limit}"])

    assert "nf_conntrack_max" in verdict["check"] and "its limit is 1." in verdict["explanation"]


def test_an_invalid_state_drop(net, scene):
    net.router.nft(
        "table ip fw { chain forward { type filter hook forward priority 0; ct state invalid drop; }; }"
    )
    raw = net.client.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    raw.sendto(
        struct.pack(">HHIIBBHHH", 1, scene.port, 1, 1, 0x50, 0x03, 100, 0, 0), (SERVER, 0)
    )  # SYN and FIN

    assert rule_of(scene.dropped("firewall-rule", "router"))[4] == "ct state invalid drop"


def test_a_socket_that_nobody_reads(net, scene):
    receiver = net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port)

    [waiting] = scene.waiting()
    verdict = waiting["verdict"]
    assert (verdict["kind"], verdict["unread"], verdict["socket"]["process"]["pid"]) == (
        "delivered",
        True,
        ME,
    )
    assert passes_through(
        waiting, "__ip_local_out", "ip_forward", "sk_filter_trim_cap", "__udp_enqueue_schedule_skb"
    )
    receiver.close()
    assert (scene.only()["verdict"]["kind"], scene.only()["verdict"]["unread"]) == ("delivered", True)


def test_a_local_firewall_refuses_the_sender(net, scene):
    net.client.nft(
        "table inet fw { chain out { type filter hook output priority 0; meta l4proto udp drop; }; }"
    )
    with pytest.raises(OSError, match=os.strerror(errno.EPERM)):
        net.client.send(SERVER, scene.port)

    assert rule_of(scene.dropped("firewall-rule", "client"))[2] == "out"
