"""Frames that a bridge does not pass on."""

import socket

import pytest

from tests.kernel.test_devices import MAC, address_of, apply_remedy, explained, rare
from tests.kernel.test_fates import connect

MODULES = "bridge br_netfilter 8021q nft_nat nft_chain_nat"


def evidence(verdict):
    return {fact["name"]: fact["value"] for fact in verdict["evidence"]}


@pytest.mark.parametrize(
    ("address", "subcause", "words"),
    [
        ("10.0.20.2", None, "VLAN 20 is not allowed on port left of br0"),
        ("10.0.1.3", "no-pvid", "has no PVID"),
    ],
)
def test_a_port_that_is_no_member_of_the_vlan(net, scene, address, subcause, words):
    net.router.run("""ip link add br0 up type bridge vlan_filtering 1
        ip link set left master br0; bridge vlan del dev left vid 1""")
    net.client.run("""ip link add link eth0 name tagged up type vlan id 20
        ip address add 10.0.20.1/24 dev tagged
        ip neigh add 10.0.20.2 lladdr 02:00:00:00:00:02 dev tagged
        ip neigh add 10.0.1.3 lladdr 02:00:00:00:00:02 dev eth0""")
    net.client.send(address, scene.port)

    verdict = scene.dropped("bridge-vlan", "router")["verdict"]
    assert verdict["subcause"] == subcause and words in verdict["explanation"]
    assert (evidence(verdict)["bridge"], evidence(verdict)["port"]) == ("br0", "left")


def test_a_service_whose_back_end_is_the_caller_needs_hairpin_mode(net, scene):
    net.router.run("""ip address flush dev left; ip link add br0 up type bridge; ip link set left master br0
        ip address add 10.0.1.1/24 dev br0; echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables""")
    net.router.nft("""table ip nat {
        chain pre { type nat hook prerouting priority dstnat; ip daddr 10.96.0.10 dnat to 10.0.1.2; }
    }""")
    net.client.run("ip neigh flush all; ping -c1 10.0.1.1")
    connect(net, scene.port, "10.96.0.10")

    verdict = scene.dropped("no-target", "router")["verdict"]
    assert (verdict["subcause"], verdict["headline"]) == ("hairpin-off", "by the bridge br0")
    assert "`ip netns exec router bridge link set dev left hairpin on`" in verdict["explanation"]


PEER = "10.0.3.2"


def bridge_them(net, options="", known=True):
    """The client and the server on one link. If `known`, the bridge need not flood to reach the server."""
    address = address_of(net.server, "eth0")
    net.router.run(f"""ip link add br0 up type bridge {options}
        ip link set left master br0; ip link set right master br0
        {f"bridge fdb replace {address} dev right master static" if known else ""}""")
    net.client.run(f"ip address add 10.0.3.1/24 dev eth0; ip neigh add {PEER} lladdr {address} dev eth0")
    net.server.run(f"ip address add {PEER}/24 dev eth0")


ISOLATE = "bridge link set dev left isolated on; bridge link set dev right isolated on"


@pytest.mark.parametrize(
    ("setup", "cause", "subcause", "words"),
    [
        (
            "bridge link set dev left state 1",
            "no-target",
            "port-state",
            "left of br0, its ingress port, is in the state listening",
        ),
        (ISOLATE, "no-target", "isolated", "Ports left and right of br0 are both isolated"),
        *(
            pytest.param(*each, marks=rare)
            for each in [
                (
                    "bridge link set dev left state 2",
                    "no-target",
                    "port-state",
                    "ingress port, is in the state learning",
                ),
                (
                    "bridge link set dev right state 0",
                    "no-target",
                    "port-state",
                    "right of br0, its egress port, is in the state disabled",
                ),
                (
                    "bridge link set dev left learning off locked on; bridge fdb flush dev br0 dynamic",
                    "bridge-port-locked",
                    None,
                    "left of br0 is locked",
                ),
                (f"{ISOLATE}; ip link set br0 promisc on", "no-target", "isolated", "both isolated"),
            ]
        ),
    ],
)
def test_a_port_that_does_not_forward(net, scene, setup, cause, subcause, words):
    bridge_them(net)
    net.router.run(setup)
    net.client.send(PEER, scene.port)

    assert not explained(scene, cause, subcause, "router", words)["routine"]


@pytest.mark.parametrize("calls_iptables", [0, 1])
def test_the_way_out_has_a_smaller_mtu(net, scene, calls_iptables):
    bridge_them(net)
    net.router.sysctl("net.bridge.bridge-nf-call-iptables", calls_iptables)
    net.router.run("ip link set right mtu 1300")
    net.client.send(PEER, scene.port, bytes(1400))

    verdict = explained(scene, "too-big", "bridge-port", "router", "MTU (1300) of the bridge's port right")
    assert verdict["mtu"] == 1300


def test_the_way_out_is_no_member_of_the_vlan(net, scene):
    bridge_them(net, "vlan_filtering 1", known=False)
    net.router.run(f"""bridge fdb replace {address_of(net.server, "eth0")} dev right master static vlan 1
        bridge vlan del dev right vid 1""")
    net.client.send(PEER, scene.port)

    explained(
        scene,
        "bridge-vlan",
        "egress",
        "router",
        "VLAN 1 is not allowed on port right of br0, its egress port",
    )


@rare
def test_a_vlan_that_is_blocked_on_a_port(net, scene):
    bridge_them(net, "vlan_filtering 1")
    net.router.run("bridge vlan set dev left vid 1 state blocking")
    net.client.send(PEER, scene.port)

    explained(scene, "bridge-vlan", "vlan-state", "router", "VLAN 1 is in the state blocking on port left")


@rare
def test_the_bridge_itself_is_no_member_of_the_vlan(net, scene):
    bridge_them(net, "vlan_filtering 1")
    net.router.run("""bridge vlan add dev left vid 20; bridge vlan add dev right vid 20
        ip link add link br0 name tagged up type vlan id 20; ip address add 10.0.20.1/24 dev tagged""")
    net.router.run(f"ip neigh add 10.0.20.2 lladdr {MAC} dev tagged")
    net.router.send("10.0.20.2", scene.port)

    apply_remedy(explained(scene, "bridge-vlan", "self", "router", "not allowed on the device br0 itself"))
    assert "20" in net.router.run("bridge vlan show dev br0")


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("bridge link set dev right flood off", "right has flood off"),
        pytest.param("ip link set right nomaster", "br0 has no other port", marks=rare),
    ],
)
def test_a_frame_that_is_flooded_to_nobody(net, scene, setup, words):
    bridge_them(net, known=False)
    net.router.run(setup)
    net.client.run(f"ip neigh replace {PEER} lladdr {MAC} dev eth0")
    net.client.send(PEER, scene.port)

    explained(scene, "no-target", "flooded-to-nobody", "router", f"flood this frame for {MAC}", words)


@rare
def test_multicast_that_no_port_has_asked_for(net, scene):
    bridge_them(net, "mcast_query_response_interval 1")
    net.router.run("ip link set br0 type bridge mcast_querier 1")
    net.client.send("239.1.2.3", scene.port, b"hello", (socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0))

    explained(scene, "no-target", "no-listener", "router", "has a listener for 239.1.2.3")
