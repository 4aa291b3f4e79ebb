"""Which rule, table and route decided, and addresses that cannot be routed."""

import socket
import struct

import pytest

from tests.kernel import keeping
from tests.kernel.answers import SERVER, SERVER6, assert_says
from tests.kernel.support import tracing

MODULES = "vrf nft_nat nft_chain_nat"
rare = pytest.mark.quick_on("6.12")
both_families = pytest.mark.parametrize(
    ("ip", "src", "dst"), [("ip", "10.0.1.2", SERVER), ("ip -6", "fd00:1::2", SERVER6)]
)


def verdict_in(scene, netns, cause):
    return scene.dropped(cause, netns)["verdict"]


def mark_arrivals(namespace, mark):
    namespace.nft(f"""table inet marks {{
        chain pre {{ type filter hook prerouting priority mangle; meta l4proto udp meta mark set {mark}; }}
    }}""")


def send_from(net, src, dst, port):
    header = (
        struct.pack(">BBHIBBH", 0x45, 0, 28, 0, 64, 17, 0) + socket.inet_aton(src) + socket.inet_aton(dst)
    )
    raw = net.client.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    raw.sendto(header + struct.pack(">4H", 1, port, 8, 0), ("10.0.1.1", 0))


@both_families
def test_a_rule_leads_to_a_table_with_a_blackhole(net, scene, ip, src, dst):
    net.warm_up(dst)
    net.router.run(
        f"{ip} rule add priority 500 from {src} table 100; {ip} route add blackhole default table 100"
    )
    net.client.send(dst, scene.port)

    words = f"blackhole default in table 100, chosen by rule 500 (from {src} lookup 100)"
    assert "blackhole default" in assert_says(
        verdict_in(scene, "router", "blackhole-route"), "by-route", words
    )


@both_families
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("prohibit", "unreachable-route"),
        pytest.param("blackhole", "blackhole-route", marks=rare),
        pytest.param("unreachable", "no-route", marks=pytest.mark.quick_on("7.3")),
    ],
)
def test_a_rule_that_refuses(net, scene, ip, src, dst, action, cause):
    net.warm_up(dst)
    net.router.run(f"{ip} rule add priority 500 from {src} {action}")
    net.client.send(dst, scene.port)

    shown = assert_says(
        verdict_in(scene, "router", cause), "by-rule", f"rule 500 (from {src} {action}) in router"
    )
    assert f"500:\tfrom {src} {action}" in shown


@rare
def test_the_rule_is_found_among_others_that_would_refuse_alike(net, scene):
    mark_arrivals(net.router, 0x35)
    rules = f"""rule add priority 1 iif right prohibit
        rule add priority 2 not fwmark 0x30/0xf0 prohibit
        rule add priority 3 ipproto tcp prohibit
        rule add priority 4 dport 1-{scene.port - 1} prohibit
        rule add priority 5 uidrange 1000-2000 prohibit
        rule add priority 6 table main suppress_prefixlength 24
        rule add priority 7 table 7
        route add throw 10.0.2.0/24 table 7
        route add prohibit default table 7
        rule add priority 8 to 10.0.0.0/8 goto 10
        rule add priority 9 prohibit
        rule add priority 10 oif right prohibit
        rule add priority 11 fwmark 0x5/0xf iif left ipproto udp dport {scene.port} prohibit
        rule add priority 12 prohibit\n"""
    net.router.run("ip -batch -", input=rules)
    net.client.send(SERVER, scene.port)

    words = f"rule 11 (from all fwmark 0x5/0xf iif left ipproto 17 dport {scene.port} prohibit)"
    assert_says(verdict_in(scene, "router", "unreachable-route"), "by-rule", words)


@rare
def test_no_rule_is_named_if_one_selects_by_something_else(net, scene):
    net.router.run("ip rule add priority 1 tos 0x10 prohibit; ip rule add priority 2 prohibit")
    net.client.send(SERVER, scene.port, b"hello", (socket.IPPROTO_IP, socket.IP_TOS, 0x10))

    assert_says(verdict_in(scene, "router", "unreachable-route"), None)


@rare
def test_a_route_in_a_table_that_no_rule_leads_to(net, scene):
    net.router.run(f"ip route add 10.0.9.0/24 via {SERVER} table 200")
    net.client.send("10.0.9.9", scene.port)

    words = "no route to 10.0.9.9 in table main", "one in table 200"
    assert "table 200" in assert_says(verdict_in(scene, "router", "no-route"), "in-other-table", *words)


@pytest.mark.quick_on("7.3")
@both_families
def test_a_vrf_that_has_only_its_unreachable_default(net, scene, ip, src, dst):
    net.router.sysctl("net.ipv6.conf.left.keep_addr_on_down", 1)
    net.warm_up(dst)
    net.router.run(f"""ip link add red up type vrf table 10; ip link set left master red
        {ip} route add unreachable default metric 4278198272 table 10""")
    net.client.send(dst, scene.port)

    words = "unreachable default in table 10 of VRF red"
    assert_says(verdict_in(scene, "router", "unreachable-route"), "by-route", words)


@rare
def test_forwarding_that_is_off_for_one_device(net, scene):
    net.router.sysctl("net.ipv4.conf.left.forwarding", 0)
    net.client.send(SERVER, scene.port)

    shown = assert_says(verdict_in(scene, "router", "forwarding-off"), "on-device", "off for left")
    assert "left.forwarding = 0" in shown


@rare
def test_a_loop_names_the_gateway(net, scene):
    net.router.run(f"ip route add 10.0.9.0/24 via {SERVER}")
    net.server.sysctl("net.ipv4.ip_forward", 1)
    net.client.send("10.0.9.9", scene.port, b"hello", (socket.IPPROTO_IP, socket.IP_TTL, 3))

    words = f"10.0.9.0/24 via {SERVER} dev right in table main"
    assert_says(verdict_in(scene, "router", "ttl-exceeded"), None, words)


def test_a_machine_that_calls_its_own_public_address(net, scene):
    net.router.nft("""table ip nat {
        chain pre { type nat hook prerouting priority dstnat; ip daddr 10.0.9.1 dnat to 10.0.1.2; }
    }""")
    net.client.send("10.0.9.1", scene.port)

    words = (
        "10.0.1.2 is an address of client itself",
        "router rewrote only its destination 10.0.9.1: add SNAT",
    )
    assert_says(verdict_in(scene, "client", "martian"), "own-source", *words, "eth0.accept_local=1")


def test_a_port_that_is_forwarded_to_loopback(net, scene):
    net.server.nft("""table ip nat {
        chain pre { type nat hook prerouting priority dstnat; meta l4proto udp dnat to 127.0.0.1; }
    }""")
    net.client.send(SERVER, scene.port)

    words = "destination 127.0.0.1", "sysctl -w net.ipv4.conf.eth0.route_localnet=1"
    assert_says(verdict_in(scene, "server", "martian"), "loopback-address", *words)


@pytest.mark.parametrize(
    ("src", "subcause", "words"),
    [
        ("127.0.0.1", "loopback-address", "source 127.0.0.1"),
        ("224.0.0.5", "invalid-address", "224.0.0.5 is an address of many hosts"),
        ("10.0.2.1", "own-source", "10.0.2.1 is an address of router itself"),
    ],
)
@pytest.mark.quick_on("6.1")
def test_a_source_that_cannot_be(net, scene, src, subcause, words):
    send_from(net, src, SERVER, scene.port)

    assert_says(verdict_in(scene, "router", "martian"), subcause, words)


@pytest.mark.quick_on("7.3")
def test_a_link_local_source_is_not_forwarded(net, scene):
    net.warm_up(SERVER6)
    net.client.run("ip address add fe80::7/64 dev eth0 nodad")
    sender = net.client.socket(socket.AF_INET6)
    with net.client.entered():
        sender.bind(("fe80::7", 0, 0, socket.if_nametoindex("eth0")))
    sender.sendto(b"hello", (SERVER6, scene.port))

    assert_says(verdict_in(scene, "router", "martian"), "link-local-source", "fe80::7")


@pytest.mark.kernels("6.17", "7.2", "7.3")
@pytest.mark.quick_on()
@pytest.mark.parametrize(
    ("forced", "src", "hops", "cause"),
    [
        ("left", "fd00:1::2", 1, "ttl-exceeded"),
        ("left", "fe80::7", 64, "martian"),
        ("right", "fd00:1::2", 64, "forwarding-off"),
    ],
)
def test_ipv6_forwarding_that_is_forced_on_one_device(net, scene, forced, src, hops, cause):
    net.warm_up(SERVER6)
    net.router.sysctl("net.ipv6.conf.all.forwarding", 0)
    net.router.sysctl(f"net.ipv6.conf.{forced}.force_forwarding", 1)
    net.client.run("ip address add fe80::7/64 dev eth0 nodad")
    sender = net.client.socket(socket.AF_INET6)
    sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, hops)
    with net.client.entered():
        sender.bind((src, 0, 0, socket.if_nametoindex("eth0")))
    sender.sendto(b"hello", (SERVER6, scene.port))

    assert verdict_in(scene, "router", cause)["function"] == "ip6_forward"


def test_a_group_that_nobody_has_joined(net, scene):
    net.client.send("239.1.2.3", scene.port)

    assert_says(verdict_in(scene, "router", "not-subscribed"), None, "left has not joined 239.1.2.3")


@pytest.mark.parametrize(
    ("setup", "subcause", "words"),
    [
        (
            f"ip rule add priority 9 iif right table 5; ip route add default via {SERVER} table 5",
            "other-device",
            f"default via {SERVER} dev right in table 5, chosen by rule 9",
        ),
        pytest.param(
            "ip route del 10.0.1.0/24", "no-route-back", "no usable route back to 10.0.1.2", marks=rare
        ),
        pytest.param(
            """ip route add 10.0.1.2 dev right; ip rule add fwmark 3 table 5
            ip route add 10.0.1.2 dev left table 5""",
            "mark-ignored",
            "left.src_valid_mark=1",
            marks=rare,
        ),
    ],
)
def test_the_reverse_path_filter_says_where_the_way_back_is(net, scene, setup, subcause, words):
    mark_arrivals(net.router, 3)
    net.router.sysctl("net.ipv4.conf.all.rp_filter", 1)
    net.router.run(setup)
    net.client.send(SERVER, scene.port)

    assert_says(verdict_in(scene, "router", "rp-filter"), subcause, words)


@pytest.mark.quick_on("6.1")
@pytest.mark.recorded
def test_pings_that_arrive_and_get_no_reply(net, tmp_path):
    keeping.offer(recording := tmp_path / "trace")
    net.warm_up(SERVER, SERVER6)

    def ping(address, size):
        """The verdict on the request, which its size tells from the others."""
        is_ipv6 = ":" in address
        family, proto, kind = (socket.AF_INET6, 58, 128) if is_ipv6 else (socket.AF_INET, 1, 8)
        with net.client.socket(family, socket.SOCK_RAW, proto) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            raw.sendto(struct.pack(">BBH", kind, 0, 0xF7FF) + bytes(4 + size), (address, 0))
        length = size + (62 if is_ipv6 else 42)
        ended = trace.wait_for(
            lambda packets: [
                packet["verdict"]
                for packet in packets
                if (packet["flow"]["dst"], packet["headers"]["length"]) == (address, length)
                and packet["verdict"]["netns"] != "client"
            ]
        )
        return ended[0]["kind"], ended[0]["cause"], ended[0]["explanation"]

    with tracing("icmp[0] == 8 or (icmp6 and ip6[40] == 128)", "-w", recording) as trace:
        setting = "net.ipv4.icmp_echo_ignore_broadcasts"
        assert ping("10.0.1.255", 8) == ("dropped", "echo-ignored", f"{setting} is on in router.")
        for address, setting in (
            (SERVER, "ipv4.icmp_echo_ignore_all"),
            (SERVER6, "ipv6.icmp.echo_ignore_all"),
        ):
            assert ping(address, 0)[:2] == ping(address, 8)[:2] == ("delivered", "kernel")
            net.server.sysctl(f"net.{setting}", 1)
            assert ping(address, 16) == ("dropped", "echo-ignored", f"net.{setting} is on in server.")
            net.server.sysctl(f"net.{setting}", 0)
            net.server.run(f"ip -{setting[3]} route del default")
            assert ping(address, 24)[:2] == ("dropped", "no-route")
