"""Every `check` can be pasted. The scenarios and the cases paste those of their own drops, too."""

import json
import re
import shlex

import pytest

from pktrace.subsystems import wording
from pktrace.subsystems.declarations import CAUSES
from tests.kernel.pasting import paste, pasted_check

MODULES = "nft_compat xt_tcpudp iptable_filter"

# A value for each word that a check has. A new word needs one here, and perhaps what it names in WORLD.
WORDS = {
    "dev": "left",
    "dev_setting": "left",
    "src": "10.0.1.2",
    "dst": "10.0.2.2",
    "ip": "ip",
    "ipv": "ipv4",
    "bridge": "br0",
    "port": "spare",
    "iptables": "iptables",
    "table": "filter",
    "setting": "net.ipv4.ip_forward",
}
WORLD = """ip link add br0 up type bridge
    ip link add spare up master br0 type veth peer name spare-peer
    modprobe -a nf_conntrack nfnetlink_queue"""

# Each would leave a file behind if the shell read it. A device's name has at most 15 bytes.
DEVICE = ";>a`>b`$(>c)'\x1b"
NAMESPACE = "n; >d `>e` $(>f) '\"\x1b[2J\n>g"
CHAIN = "C;>h`>i`$(>j)'"


def in_router(_):
    return ["ip", "netns", "exec", "router"]


@pytest.mark.quick_on("6.12")
def test_the_check_of_every_cause_runs(net):
    """Also of those that no scenario reaches."""
    net.router.run(WORLD)
    checks = {
        wording.commands(command, WORDS, "router", in_router): cause.subcause or cause.name
        for cause in CAUSES
        if cause.check
        for command in cause.check.split("; ")
    }

    failed = {(cause, check): failures for check, cause in checks.items() if (failures := paste(check)[1])}
    assert checks and not failed, "\n".join(map(str, failed.items()))


@pytest.mark.quick_on("6.1")
@pytest.mark.parametrize(
    "check",
    [
        "ip link show dev absent; true",
        "ip route get",
        "ip route get 10.0.2.2 by way of left",
        "false | true",
        "absent-program",
        "echo 'open",
    ],
)
def test_a_bad_check_is_noticed(check):
    assert paste(check)[1]


@pytest.fixture
def hostile(net, tmp_path, monkeypatch):
    """A namespace behind `router`, at 10.0.3.2."""
    monkeypatch.chdir(tmp_path)
    made, device = net.add(NAMESPACE), shlex.quote(DEVICE)
    made.run(f"""ip link add {device} up type veth peer name third netns router
        ip address add 10.0.3.2/24 dev {device}; ip route add default via 10.0.3.1""")
    net.router.run("ip link set third up; ip address add 10.0.3.1/24 dev third")
    yield made
    assert not list(tmp_path.iterdir())


def pasted(scene, cause):
    """What the check prints."""
    verdict = scene.dropped(cause, NAMESPACE)["verdict"]
    assert verdict["check"].isprintable()
    return pasted_check(verdict)


@pytest.mark.quick_on("6.12")
def test_hostile_names_of_a_device_and_a_namespace_stay_quoted(net, scene, hostile):
    device = shlex.quote(DEVICE)
    hostile.run(f"ping -c1 10.0.3.1; tc qdisc add dev {device} root pfifo limit 0")
    hostile.send("10.0.3.1", scene.port)

    assert re.search("pfifo .*limit 0p", pasted(scene, "qdisc"))


@pytest.mark.quick_on("6.12")
@pytest.mark.parametrize(
    ("tool", "cause"), [("iptables-nft", "firewall-rule"), ("iptables-legacy", "firewall-legacy")]
)
def test_a_hostile_name_of_a_chain_stays_quoted(net, scene, hostile, tool, cause):
    rules = (
        f"*filter\n:{CHAIN} -\n-A INPUT -j {CHAIN}\n-A {CHAIN} -p udp --dport {scene.port} -j DROP\nCOMMIT\n"
    )
    hostile.run(f"{tool}-restore", input=rules)
    net.client.send("10.0.3.2", scene.port)

    output = pasted(scene, cause)
    assert CHAIN in output and str(scene.port) in output


@pytest.mark.quick_on("6.12")
def test_hostile_names_in_nftables_stay_quoted(net, scene, hostile):
    """nft joins its arguments and parses them again, so quoting for the shell is not enough."""
    name = "t; add table ip injected; list table ip injected #"
    table = {"family": "ip", "table": name}
    hook = {"type": "filter", "hook": "input", "prio": 0}
    match = {"op": "==", "left": {"payload": {"protocol": "udp", "field": "dport"}}, "right": scene.port}
    objects = [
        {"table": {"family": "ip", "name": name}},
        {"chain": {**table, "name": CHAIN, **hook}},
        {"rule": {**table, "chain": CHAIN, "expr": [{"match": match}, {"drop": None}]}},
    ]
    hostile.run("nft -j -f -", input=json.dumps({"nftables": [{"add": each} for each in objects]}))
    net.client.send("10.0.3.2", scene.port)

    assert f"udp dport {scene.port} drop" in pasted(scene, "firewall-rule")
    assert hostile.run("nft list tables").count("\n") == 1
