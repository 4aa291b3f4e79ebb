"""Next hops that do not answer, and why."""

import subprocess

import pytest

MODULES = "bridge 8021q macvlan vrf"
SERVER, SERVER6 = "10.0.2.2", "fd00:2::2"
NOBODY, NOBODY6 = "10.0.2.99", "fd00:2::99"
rare = pytest.mark.quick_on("6.12")


def unanswered(scene, sender, dev, address, subcause, *words, next_hop=None):
    """Sends with a cold cache and one short attempt. Returns the verdict of the packet that waited."""
    for version in ("ipv4", "ipv6"):
        sender.sysctl(f"net.{version}.neigh.{dev}.mcast_solicit", 1)
        sender.sysctl(f"net.{version}.neigh.{dev}.retrans_time_ms", 400)
    sender.run("ip neigh flush all")
    sender.send(address, scene.port)

    verdict = scene.dropped("neighbour-failed", sender.name)["verdict"]
    said = verdict["explanation"]
    assert verdict["subcause"] == subcause, said
    for expected in (f"MAC address of {next_hop or address} was not resolved", *words):
        assert expected in said, said
    subprocess.run(["bash", "-ec", verdict["check"]], check=True, capture_output=True)
    return verdict


def bridge_them(net, options=""):
    """Puts the client and the server on one link, 10.0.3.0/24."""
    net.router.run(f"""ip -batch - <<END
        link add br0 up type bridge {options}
        link set left master br0
        link set right master br0\nEND""")
    net.client.run("ip address add 10.0.3.1/24 dev eth0")
    net.server.run("ip address add 10.0.3.2/24 dev eth0")


@pytest.mark.parametrize("address", [NOBODY, NOBODY6])
def test_nobody_has_the_address(net, scene, address):
    unanswered(
        scene, net.router, "right", address, "no-owner", "reached server, which does not have that address"
    )


def test_a_packet_that_still_waits_says_why(net, scene):
    net.server.sysctl("net.ipv4.conf.eth0.arp_ignore", 8)
    net.router.sysctl("net.ipv4.neigh.right.retrans_time_ms", 60000)
    net.router.run("ip neigh flush all")
    net.client.send(SERVER, scene.port)

    verdict = scene.waiting()[0]["verdict"]
    assert verdict["cause"] == "awaiting-neighbour"
    assert f"MAC address of {SERVER} is not resolved" in verdict["explanation"]
    assert "arp_ignore is 8" in verdict["explanation"]


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("", "router has no route to 192.0.2.1"),
        pytest.param("ip route add default via 10.0.1.9", "leads back through left", marks=rare),
        pytest.param("sysctl -w net.ipv4.conf.left.forwarding=0", "only with forwarding", marks=rare),
    ],
)
def test_a_made_up_gateway_that_proxy_arp_should_answer_for(net, scene, setup, words):
    net.client.run("ip route add 192.0.2.1 dev eth0; ip route replace default via 192.0.2.1")
    net.router.sysctl("net.ipv4.conf.left.proxy_arp", 1)
    net.router.run(setup)
    unanswered(
        scene,
        net.client,
        "eth0",
        SERVER,
        "request-ignored",
        "reached router on left",
        words,
        next_hop="192.0.2.1",
    )


ON_LO = f"ip address add {NOBODY}/32 dev lo"
NO_WAY_BACK = "ip link add other up type dummy; ip route add 10.0.2.1 dev other"


@pytest.mark.parametrize(
    ("setup", "setting", "words"),
    [
        (ON_LO, ("all.arp_ignore", 1), f"arp_ignore is 1, and {NOBODY} is an address of lo, not of eth0"),
        (f"{ON_LO}; {NO_WAY_BACK}", ("eth0.rp_filter", 1), "rp_filter is on, and server has no route back"),
        *(
            pytest.param(*each, marks=rare)
            for each in [
                (f"{ON_LO}; {NO_WAY_BACK}", ("eth0.arp_filter", 1), "arp_filter is on"),
                (
                    f"ip -4 address flush dev eth0; ip address add {NOBODY}/32 dev eth0",
                    ("eth0.arp_ignore", 2),
                    "no subnet of eth0 has both",
                ),
                (f"{ON_LO} scope host", ("eth0.arp_ignore", 3), "has the scope host"),
                (f"{ON_LO}; ip address add 10.0.2.1/32 dev lo", None, "10.0.2.1, which is also an address"),
                (f"{ON_LO}; ip link set eth0 arp off", None, "ARP is off on eth0"),
                (
                    f"ip link add blue up type vrf table 7; ip address add {NOBODY}/32 dev blue",
                    None,
                    "belongs to blue, which is in another VRF than eth0",
                ),
            ]
        ),
    ],
)
def test_the_owner_ignores_the_request(net, scene, setup, setting, words):
    net.server.run(setup)
    if setting:
        net.server.sysctl(f"net.ipv4.conf.{setting[0]}", setting[1])
    unanswered(scene, net.router, "right", NOBODY, "request-ignored", "reached server on eth0", words)


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (
            f"sysctl -w net.ipv6.conf.eth0.dad_transmits=100; ip address add {NOBODY6}/64 dev eth0",
            "tentative",
        ),
        pytest.param(f"ip address add {NOBODY6}/128 dev lo", "is an address of lo", marks=rare),
        pytest.param(f"ip neigh add proxy {NOBODY6} dev eth0", "but proxy_ndp is off", marks=rare),
        pytest.param("sysctl -w net.ipv6.conf.all.proxy_ndp=1", "only for listed addresses", marks=rare),
    ],
)
def test_the_owner_ignores_the_solicitation(net, scene, setup, words):
    net.server.run(setup)
    unanswered(scene, net.router, "right", NOBODY6, "request-ignored", "reached server on eth0", words)


def test_a_firewall_that_drops_all_icmpv6(net, scene):
    net.server.nft("table ip6 fw { chain in { type filter hook input priority 0; meta l4proto 58 drop; }; }")
    words = ("solicitation was dropped in server by the firewall", "chain in of table fw")
    unanswered(scene, net.router, "right", SERVER6, "request-dropped", *words)


def test_a_firewall_that_drops_the_reply(net, scene):
    net.router.nft(
        "table arp fw { chain in { type filter hook input priority 0; arp operation reply drop; }; }"
    )
    words = "server answered, but the reply was dropped in router by the firewall"
    unanswered(scene, net.router, "right", SERVER, "reply-lost", words)


def tag(namespace, address):
    namespace.run(
        f"ip link add link eth0 name tagged up type vlan id 20; ip address add {address}/24 dev tagged"
    )


@pytest.mark.parametrize(
    ("member", "subcause", "words"),
    [
        ("right", "request-dropped", "VLAN 20 is not allowed on port left of br0"),
        ("left", "request-dropped", "right is not in VLAN 20"),
    ],
)
def test_a_bridge_port_that_is_not_in_the_vlan(net, scene, member, subcause, words):
    bridge_them(net, "vlan_filtering 1")
    net.router.run(f"bridge vlan add dev {member} vid 20")
    tag(net.client, "10.0.20.1")
    tag(net.server, "10.0.20.2")
    unanswered(scene, net.client, "tagged", "10.0.20.2", subcause, words)


@rare
def test_isolated_bridge_ports(net, scene):
    bridge_them(net)
    net.router.run("bridge link set dev left isolated on; bridge link set dev right isolated on")
    unanswered(scene, net.client, "eth0", "10.0.3.2", "unanswered", "right is isolated, as left is")


@rare
def test_a_bystander_on_the_bridge_does_not_hide_the_owner(net, scene):
    bridge_them(net)
    net.server.sysctl("net.ipv4.conf.all.arp_ignore", 8)
    verdict = unanswered(scene, net.client, "eth0", "10.0.3.2", "request-ignored", "reached server on eth0")
    assert "router" not in verdict["explanation"]


@rare
def test_the_owner_has_no_device_for_the_vlan(net, scene):
    tag(net.client, "10.0.20.1")
    net.router.run("ip address add 10.0.20.2/24 dev left")
    words = "tagged with VLAN 20, and left in router has no device"
    unanswered(scene, net.client, "tagged", "10.0.20.2", "request-ignored", words)


@rare
def test_a_macvlan_device_asks_for_its_parent(net, scene):
    net.router.run("""ip link add wire up arp on type dummy; ip address add 10.0.5.1/24 dev wire
        ip link add link wire name child netns client type macvlan mode bridge""")
    net.client.run("ip link set child up; ip address add 10.0.5.2/24 dev child")
    words = ("left router through wire", "cannot reach its parent")
    unanswered(scene, net.client, "child", "10.0.5.1", "request-sent", *words)
