"""Every `check` can be pasted. The scenarios and the cases paste those of their own drops, too."""

import json
import re
import shlex

import pytest

from pktrace.subsystems.framework import wording
from pktrace.subsystems.framework.declarations import CAUSES
from pktrace.subsystems.link import qdisc
from tests.kernel.pasting import paste, pasted_check
from tests.kernel.test_cases import set_up

MODULES = "nft_compat xt_tcpudp iptable_filter"

# A value for each word that a check has. A new word needs one here, and perhaps what it names in WORLD.
WORDS = {
    **dict.fromkeys(("dev", "dev_setting", "parent"), "spare-peer"),
    **dict.fromkeys(("port", "to"), "spare"),
    **dict.fromkeys(("nat", "home"), "router"),
    **dict.fromkeys(("dst", "remote"), "10.0.3.2"),
    **dict.fromkeys(("vxlan", "tunnel"), "vx0"),
    "src": "10.0.3.3",
    "sport": 80,
    "ip": "ip",
    "ipv": "ipv4",
    "version": "-4",
    "bridge": "br1",
    "bond": "bond1",
    "ipvlan": "iv0",
    "table": "main",
    "setting": "net.ipv4.ip_forward",
    "reassembly_times": wording.Verbatim("net.ipv6.ip6frag_time net.netfilter.nf_conntrack_frag6_timeout"),
    "protocol_handlers": wording.Verbatim("ss -wanp"),
    "denials": wording.Verbatim("dmesg"),
    "folder": "/sys/fs/cgroup",
    "flow": "in_port(1),eth(),eth_type(0x0800),ipv4(src=10.0.1.2,dst=10.0.1.3,proto=17,frag=no)",
    "listing": wording.Verbatim("nft list ruleset"),  # nftables.py makes it, and each form has a scenario
}
# Where a word means something else, by what the command has in it.
OTHER_WORDS = {
    "wg show": {"dev": "wg0"},
    "{tool}": {"tool": "iptables-legacy", "table": "filter", "chain": "INPUT"},
    "--Lc": {"tool": "ebtables-legacy"},
}
WORLD = """modprobe -a nf_conntrack ip_vs nfnetlink_queue
    ip link add br1 up type bridge; ip link add spare up master br1 type veth peer name spare-peer
    ip link set spare-peer up; ip address add 10.0.3.1/24 dev spare-peer
    ip link add bond1 type bond; ip link add vx0 type vxlan id 1 dstport 4789
    ip link add iv0 link spare-peer type ipvlan; ip link add wg0 type wireguard"""

# Each would leave a file behind if the shell read it. A device's name has at most 15 bytes.
DEVICE = ";>a`>b`$(>c)'\x1b"
NAMESPACE = "n; >d `>e` $(>f) '\"\x1b[2J\n>g"
CHAIN = "C;>h`>i`$(>j)'"


def filled_in(command):
    words = dict(WORDS)
    for piece, others in OTHER_WORDS.items():
        words.update(others if piece in command else {})
    return wording.commands(command, words, "router", lambda name: ["ip", "netns", "exec", name])


@pytest.mark.kernels("7.3")
def test_the_check_of_a_cause_that_older_kernels_lack_runs():
    assert not paste(filled_in(qdisc.CONTENDED.check))[1]


@pytest.mark.kernels("6.12")
@pytest.mark.long
def test_the_check_of_every_cause_runs(net):
    """Also of those that no scenario reaches."""
    causes = (cause for cause in CAUSES if cause.check and cause is not qdisc.CONTENDED)
    checks = {filled_in(command) for cause in causes for command in cause.check.split("; ")}
    with set_up("ovs-drop-flow"):  # for its daemon
        net.router.run(WORLD)
        failures = [failure for check in sorted(checks) for failure in paste(check)[1]]

    assert checks and not failures, "\n".join(map(str, failures))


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
