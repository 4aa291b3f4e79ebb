"""Frames that a bridge does not pass on."""

import pytest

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
