"""Frames that a device loses: veth, VLAN devices, bonds, macvlan, ipvlan and tunnels."""

import subprocess

import pytest

from tests.kernel.support import wait_until

MODULES = "8021q bonding macvlan ipvlan vxlan geneve ip_gre"
SERVER = "10.0.2.2"
MAC = "02:00:00:00:00:02"
rare = pytest.mark.quick_on("6.12")


def explained(scene, cause, subcause, netns, *words):
    """The verdict of the first drop, whose check can be pasted."""
    verdict = scene.dropped(cause, netns)["verdict"]
    assert verdict["subcause"] == subcause, verdict
    for expected in words:
        assert expected in verdict["explanation"], verdict
    subprocess.run(["bash", "-ec", verdict["check"]], check=True, capture_output=True)
    return verdict


def apply_remedy(verdict):
    subprocess.run(["bash", "-ec", verdict["explanation"].split("`")[1]], check=True)


def address_of(namespace, dev):
    return namespace.run(f"ip -brief link show dev {dev}").split()[2]


def test_the_two_ends_of_a_veth_have_different_mtus(net, scene):
    net.server.run("ip link set eth0 mtu 1402")
    receiver = net.server.bound(SERVER, scene.port)
    net.client.send(SERVER, scene.port, bytes(1420))

    words = "MTU (1402) of eth0 in server, the other end of right, which has 1500"
    apply_remedy(explained(scene, "peer-refused", "mtu", "router", words))
    net.client.send(SERVER, scene.port, bytes(1420))
    assert len(receiver.recv(2000)) == 1420


def test_the_other_end_of_a_veth_is_down(net, scene):
    net.router.run(f"ip neigh replace {SERVER} lladdr {MAC} dev right")
    net.server.run("ip link set eth0 down")
    wait_until(lambda: "state UP" not in net.router.run("ip link show dev right"))
    net.client.send(SERVER, scene.port)

    explained(scene, "device-down", "peer-down", "router", "eth0 in server, the other end of right, is down")


def test_a_tap_device_that_no_program_has_open(net, scene):
    net.router.run(f"""ip tuntap add tap0 mode tap; ip link set tap0 up; ip address add 10.0.5.1/24 dev tap0
        ip neigh add 10.0.5.2 lladdr {MAC} dev tap0""")
    net.client.send("10.0.5.2", scene.port)

    explained(scene, "device-down", "no-carrier", "router", "tap0 has no carrier: no program has it open")


@rare
def test_the_parent_of_a_macvlan_device_is_down(net, scene):
    net.router.run(f"""ip link add wire up type dummy; ip link add link wire name child up type macvlan
        ip address add 10.0.5.1/24 dev child; ip neigh add 10.0.5.2 lladdr {MAC} dev child
        ip link set wire down""")
    net.client.send("10.0.5.2", scene.port)

    verdict = explained(scene, "device-down", "set-down", "router", "ip link set dev wire up")
    assert verdict["headline"] == "because wire is down"


@pytest.mark.parametrize("has_macvlan", [False, pytest.param(True, marks=rare)])
def test_a_stale_link_address(net, scene, has_macvlan):
    net.router.run(f"ip neigh replace {SERVER} lladdr {MAC} dev right")
    if has_macvlan:
        net.server.run(f"ip link add link eth0 name child address {MAC} type macvlan")
    net.client.send(SERVER, scene.port)

    words = f"The frame is for {MAC}, but eth0 in server has {address_of(net.server, 'eth0')}"
    verdict = explained(scene, "other-host", "wrong-address", "server", words)
    assert ("macvlan" in verdict["explanation"]) == has_macvlan


@pytest.mark.parametrize(
    ("setup", "cause", "subcause"),
    [
        ("", "other-host", "no-vlan-device"),
        pytest.param(
            "ip link add link left name tagged type vlan id 20", "device-down", "vlan-down", marks=rare
        ),
    ],
)
def test_a_tagged_frame_that_no_vlan_device_takes(net, scene, setup, cause, subcause):
    net.router.run(setup)
    net.client.run(f"""ip link add link eth0 name tagged up type vlan id 20
        ip address add 10.0.20.1/24 dev tagged
        ip neigh add 10.0.20.2 lladdr {address_of(net.router, "left")} dev tagged""")
    net.client.send("10.0.20.2", scene.port)

    explained(scene, cause, subcause, "router", "tagged with VLAN 20", "left")


def test_a_frame_on_the_backup_port_of_a_bond(net, scene):
    net.router.run(f"""ip -batch - <<END
        address flush dev left
        link set left down
        link add bond0 address {MAC} type bond mode active-backup
        link add spare type dummy
        link set spare master bond0
        link set left master bond0
        address add 10.0.1.1/24 dev bond0
        link set bond0 up\nEND""")
    net.client.run(f"ip neigh replace 10.0.1.1 lladdr {MAC} dev eth0")
    wait_until(lambda: "state UP" in net.client.run("ip link show dev eth0"))
    net.client.send("10.0.1.1", scene.port)

    words = ("left is an inactive port of bond0", "The active port is spare")
    assert not explained(scene, "bond-inactive-port", None, "router", *words)["routine"]


def add_ipvlan(net, namespace, number, options):
    net.router.run(f"ip link add link wire name child netns {namespace.name} type ipvlan {options}")
    namespace.run(f"ip link set child up; ip address add 10.0.5.{number}/24 dev child")


@rare
@pytest.mark.parametrize(
    ("state", "options", "address", "cause", "subcause", "netns"),
    [
        ("up", "mode l3 private", "10.0.5.2", "ipvlan-private", None, "client"),
        ("down", "mode l3", "10.0.5.9", "no-route", "ipvlan-parent", "router"),
    ],
)
def test_ipvlan_in_mode_l3(net, scene, state, options, address, cause, subcause, netns):
    net.router.run(f"ip link add wire {state} type dummy")
    add_ipvlan(net, net.client, 1, options)
    add_ipvlan(net, net.server, 2, options)
    net.client.send(address, scene.port)

    explained(scene, cause, subcause, netns, address, "wire")


def add_vxlan(namespace, number, options):
    """Its address is 10.244.0.NUMBER, and it knows the link address of 10.244.0.2."""
    namespace.run(f"""ip -batch - <<END
        link add vx0 up address 02:00:00:00:00:0{number} type vxlan {options}
        address add 10.244.0.{number}/24 dev vx0
        neigh add 10.244.0.2 lladdr {MAC} dev vx0\nEND""")


@pytest.mark.parametrize(
    ("vni", "address", "cause", "subcause", "words"),
    [
        (
            1,
            "02:00:00:00:00:99",
            "other-host",
            "wrong-address",
            f"The inner frame is for {MAC}, but vx0 in server has 02:00:00:00:00:99",
        ),
        (70000, MAC, "unknown-vni", "other-vni", "It has VNI 1, and on UDP port 4789 vx0 has 70000"),
        (1, "02:00:00:00:00:01", "vxlan-own-address", None, "02:00:00:00:00:01, which is also the address"),
    ],
)
def test_the_two_ends_of_a_vxlan_disagree(net, scene, vni, address, cause, subcause, words):
    add_vxlan(net.client, 1, f"id 1 dstport 4789 remote {SERVER}")
    net.server.run(f"ip link add vx0 up address {address} type vxlan id {vni} dstport 4789")
    net.client.send("10.244.0.2", scene.port)

    explained(scene, cause, subcause, "server", words)


@pytest.mark.parametrize(
    ("remote", "cause", "subcause", "words"),
    [
        ("", "no-target", "no-remote", f"vx0 has no remote for {MAC}"),
        ("remote 10.0.9.9", "no-route", "tunnel-remote", "No route leads to 10.0.9.9, the remote end of vx0"),
        pytest.param("remote 10.244.0.9", "no-route", "tunnel-loop", "leads into vx0 itself", marks=rare),
        pytest.param(
            f"remote {SERVER} local 10.0.9.9",
            "no-route",
            "tunnel-source",
            SERVER,
            marks=[pytest.mark.kernels("7.3")],
        ),
    ],
)
def test_a_vxlan_device_that_cannot_reach_its_remote(net, scene, remote, cause, subcause, words):
    add_vxlan(net.router, 1, f"id 1 dstport 4789 {remote}")
    net.client.send("10.244.0.2", scene.port)

    explained(scene, cause, subcause, "router", words)


@pytest.mark.parametrize(
    ("kind", "cause", "subcause"),
    [("gre", "no-route", "tunnel-remote"), ("geneve id 1", "tunnel-failed", None)],
)
def test_no_route_leads_to_the_remote_of_another_tunnel(net, scene, kind, cause, subcause):
    net.router.run(f"""ip link add far up arp off type {kind} remote 10.0.9.9
        ip address add 10.244.0.1/24 dev far""")
    net.client.send("10.244.0.2", scene.port)

    explained(scene, cause, subcause, "router", "10.0.9.9")


def test_a_packet_that_fits_the_tunnel_but_not_the_way_to_its_remote(net, scene):
    net.router.run(f"""ip link add far up mtu 1500 type gre remote {SERVER}; ip link set far mtu 1500
        ip address add 10.244.0.1/24 dev far""")
    net.client.send("10.244.0.2", scene.port, bytes(1472))

    explained(scene, "too-big", "tunnel", "router", "headers of far")


def test_a_geneve_tunnel_that_works_loses_nothing(net, scene):
    for namespace, number, remote in ((net.client, 1, SERVER), (net.server, 2, "10.0.1.2")):
        namespace.run(f"""ip link add far up type geneve id 1 remote {remote}
            ip address add 10.244.0.{number}/24 dev far""")
    receiver = net.server.bound("10.244.0.2", scene.port)
    net.client.send("10.244.0.2", scene.port)
    receiver.recv(100)

    scene.with_verdict("delivered")
    assert "dropped" not in [packet["verdict"]["kind"] for packet in scene.packets()]
