"""A finding says what changed, if that touches its rule or a decision, and not otherwise."""

import ctypes
import json
import os
import re
import signal
import subprocess
import time

import pytest

from tests.kernel.support import pktrace, tracing, wait_until
from tests.kernel.test_watch import watch  # noqa: F401 (a fixture)

SERVER = "10.0.2.2"
TABLE = "table ip fw { chain c { type filter hook forward priority 0; %s }; }"
SAYS_WHEN = re.compile(r"(?:[\d.]+ \w+ earlier|At about that time), (.*)")
pytestmark = pytest.mark.quick_on()


def changed(finding):
    """Without the numbers of processes."""
    said = SAYS_WHEN.search(finding["explanation"])
    return said and re.sub(r"(?<=\[)\d+|(?<=netlink port )\d+", "N", said[1])


def findings(trace):
    return [each for each in trace.records if each["type"] == "finding"]


def about(found, words):
    [finding] = [each for each in found if words in each["headline"]]
    return finding


def stir(namespace):
    """Changes of each kind that concern nobody."""
    namespace.run("""ip link add idle type veth peer name idle2; ip link set idle up; ip link set idle2 up
        ip address add 10.99.0.1/24 dev idle; ip route add 10.98.0.0/16 dev idle; ip route del 10.98.0.0/16
        ip rule add to 10.97.0.0/16 lookup 7; ip rule del to 10.97.0.0/16 lookup 7
        ip link set idle mtu 1400; ip link set idle down""")
    namespace.nft("""table ip other { chain c { type filter hook forward priority 5
        udp dport 1 accept; udp dport 2 drop; }; }""")
    namespace.nft("flush chain ip other c")


def lose(trace, sender, address, port):
    """Returns when the finding is settled, and so has its survey."""
    settled = len([each for each in trace.records if each["type"] == "finding-update"])
    sender.send(address, port)
    trace.wait_for(
        lambda _: len([each for each in trace.records if each["type"] == "finding-update"]) > settled, 60
    )


@pytest.mark.quick_on("7.3")
def test_a_trace_names_the_change_to_the_firewall_and_no_other(net, tmp_path):
    net.warm_up()
    old = """set banned { type inet_service; }
        chain side { udp dport 5006 drop; }
        chain c { type filter hook forward priority 0
            udp dport 5001 drop; udp dport { 5002, 6002 } drop; udp dport @banned drop; }"""
    net.router.nft(f"table ip fw {{ {old}; }}")
    net.server.nft("""table inet in { chain c { type filter hook input priority 0; policy drop
        udp dport 5005 accept; }; }""")
    with tracing("udp", "-w", tmp_path / "trace") as trace:
        stir(net.router)
        lose(trace, net.client, SERVER, 5001)
        net.router.nft(f"delete table ip fw; table ip fw {{ {old}; }}")
        lose(trace, net.client, SERVER, 5002)
        with net.router.entered():
            writer = subprocess.Popen(["nft", "add rule ip fw c udp dport 5003 drop"])
        writer.wait()
        time.sleep(1)
        lose(trace, net.client, SERVER, 5003)
        net.router.run("iptables-nft -A FORWARD -p udp --dport 5004 -j DROP")
        lose(trace, net.client, SERVER, 5004)
        net.server.nft("flush chain inet in c")
        lose(trace, net.client, SERVER, 5005)
        net.router.nft("add rule ip fw c udp dport 5006 jump side")
        lose(trace, net.client, SERVER, 5006)
        net.router.nft("add element ip fw banned { 5007 }; add element ip fw banned { 7 }")
        lose(trace, net.client, SERVER, 5007)

    replayed = [
        json.loads(each) for each in pktrace("report", "--json", tmp_path / "trace").stdout.splitlines()
    ]
    for found in (findings(trace), [each for each in replayed if each["type"] == "finding"]):
        said = {port: changed(about(found, f":{port} ")) for port in range(5001, 5008)}
        assert {port: text and text.partition(". ")[0].rstrip(".") for port, text in said.items()} == {
            5001: None,
            5002: None,
            5003: "nft[N] added this rule",
            5004: "iptables-nft[N] added this rule",
            5005: "nft[N] deleted the rule 'udp dport 5005 accept' that let it pass",
            5006: "nft[N] added the rule 'udp dport 5006 jump side' that leads there",
            5007: "nft[N] added 5007 to the set banned",
        }
        [(seconds, pid)] = re.findall(
            r"([\d.]+) s earlier, nft\[(\d+)\]", about(found, ":5003 ")["explanation"]
        )
        assert int(pid) == writer.pid and 0.5 <= float(seconds) < 10


BREAKS = {
    "nothing": ("router", "true", "10.0.77.1", None),
    "route-deleted": (
        "router",
        "ip route del 10.0.5.0/24",
        "10.0.5.1",
        "deleted the route 10.0.5.0/24 via 10.0.2.2",
    ),
    "route-added": (
        "router",
        "ip route add blackhole 10.0.5.0/25",
        "10.0.5.1",
        "added the route blackhole 10.0.5.0/25",
    ),
    "rule-added": (
        "router",
        "ip rule add pref 9 to 10.0.5.1 prohibit",
        "10.0.5.1",
        "added the routing rule 9: from all to 10.0.5.1 prohibit",
    ),
    "rule-deleted": (
        "router",
        "ip rule del pref 20",
        "10.0.6.1",
        "deleted the routing rule 20: from all to 10.0.6.0/24 lookup 6",
    ),
    "link-down": ("router", "ip link set right down", "10.0.5.1", "right in router was set down"),
    "peer-down": ("server", "ip link set eth0 down", SERVER, "eth0 in server was set down"),
    "own-address": (
        "router",
        "ip -4 address flush dev right",
        SERVER,
        "the address 10.0.2.1/24 dev right in router",
    ),
    "its-address": (
        "server",
        "ip address del 10.0.2.3/24 dev eth0",
        "10.0.2.3",
        "the address 10.0.2.3/24 dev eth0 in server",
    ),
    "nat-added": (
        "router",
        "iptables-nft -t nat -A PREROUTING -p udp -j DNAT --to 10.0.2.9",
        SERVER,
        "added the rule '-A PREROUTING -p udp -j DNAT --to-destination 10.0.2.9'",
    ),
    "nat-deleted": (
        "router",
        "nft delete table ip published",
        "10.0.1.1",
        "deleted the rule 'udp dport 5000 ip daddr 10.0.1.1 dnat to 10.0.2.2:80' in router",
    ),
    "mtu": (
        "router",
        "ip link set right mtu 1280",
        SERVER,
        "the MTU of right in router was set from 1500 to 1280",
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_trace_names_the_change_to_the_way(net, name):
    place, command, address, expected = BREAKS[name]
    net.server.run("ip address add 10.0.2.3/24 dev eth0")
    net.router.run("""ip route add 10.0.5.0/24 via 10.0.2.2; ip route add 10.0.6.0/24 via 10.0.2.2 table 6
        ip rule add pref 20 to 10.0.6.0/24 lookup 6""")
    net.router.nft("""table ip published { chain c { type nat hook prerouting priority 0
        udp dport 5000 ip daddr 10.0.1.1 dnat to 10.0.2.2:80; }; }""")
    net.warm_up()
    with tracing("--light", "udp") as trace:
        getattr(net, place).run(command)
        stir(net.router)
        net.client.send(address, 5000, bytes(1400))
        trace.wait_for(lambda _: any(each["type"] == "finding-update" for each in trace.records), 60)

    first = findings(trace)[0]
    assert expected in (changed(first) or "") if expected else not changed(first), first


def test_a_flood_of_changes_is_admitted_and_a_later_change_is_named(net):
    net.warm_up()
    net.router.nft(TABLE % "udp dport 5001 drop;")
    with tracing("--light", "udp") as trace:
        with trace.frozen():
            routes = "".join(f"route add blackhole 11.{n >> 8}.{n & 255}.0/24\n" for n in range(20_000))
            net.router.run("ip -batch -", input=f"{routes}route add blackhole 10.0.5.0/24\n")
        lose(trace, net.client, "10.0.5.1", 5000)
        net.router.run("ip route add prohibit 10.0.6.0/24")
        lose(trace, net.client, "10.0.6.1", 5000)

    missed, named = (about(findings(trace), each) for each in ("10.0.5.1", "10.0.6.1"))
    assert "Changes to routes came too fast to follow" in missed["explanation"]
    assert "added the route prohibit 10.0.6.0/24" in changed(named)


def test_a_new_namespace_is_heard_and_is_not_kept_alive(net):
    with tracing("--light", "udp") as trace:
        late = net.add("late")
        net.router.run("ip link add to-late type veth peer name eth0 netns late")
        late.run("ip address add 10.0.9.1/24 dev eth0; ip link set eth0 up")
        lose(trace, late, "127.0.0.1", 5000)
        late.nft("table ip t { chain c { type filter hook input priority 0; udp dport 5001 drop; }; }")
        lose(trace, late, "127.0.0.1", 5001)
        net.remove(late)
        wait_until(lambda: "to-late" not in net.router.run("ip link"))

    assert changed(about(findings(trace), ":5001 ")).startswith("nft[N] added this rule")


@pytest.mark.parametrize(
    ("add", "delete", "text"),
    [
        pytest.param(
            f"nft '{TABLE % 'udp dport { 53, 5000 } drop;'}'",
            "nft flush ruleset",
            "udp dport { 53, 5000 } drop",
            id="nft",
        ),
        pytest.param(
            "iptables-nft -I FORWARD -d 10.0.2.0/24 -p udp --dport 5000 -j DROP",
            "iptables-nft -D FORWARD 1",
            "ip daddr 10.0.2.0/24 udp dport 5000 counter drop",
            id="iptables",
        ),
    ],
)
def test_watch_names_a_rule_that_is_gone_when_it_asks(net, watch, tmp_path, add, delete, text):  # noqa: F811
    net.warm_up()
    net.router.run("iptables-nft -A FORWARD -p udp --dport 6000 -j DROP")
    running = watch("--json", "--budget", "0", "--keep", tmp_path / "kept")
    net.router.run(add)
    time.sleep(0.5)
    # Its history hears the rule come, and it reads the drop only when the rule has gone.
    running.process.send_signal(signal.SIGSTOP)
    net.client.send(SERVER, 5000)
    net.router.run(delete)
    running.process.send_signal(signal.SIGCONT)
    [finding] = wait_until(lambda: [each for each in running.records if each["type"] == "finding"])

    [kept] = os.scandir(tmp_path / "kept")
    replayed = map(json.loads, pktrace("report", "--json", kept.path).stdout.splitlines())
    for each in (finding, *(each for each in replayed if each["type"] == "finding")):
        assert (each["cause"], each["rule"]["text"]) == ("firewall-rule", text)
        assert "inferred" in each["explanation"] and "added this rule. It stood for" in changed(each)


def test_a_running_watch_names_a_rule_that_stood_for_100_ms(net, watch):  # noqa: F811
    net.warm_up()
    running, sender = watch("--json", "--budget", "0"), net.client.socket()
    nft = ctypes.CDLL("libnftables.so.1")  # a start of the tool would take longer than that
    nft.nft_ctx_new.restype = ctypes.c_void_p
    with net.router.entered():
        context = ctypes.c_void_p(nft.nft_ctx_new(0))
    assert not nft.nft_run_cmd_from_buffer(context, (TABLE % "udp dport 5000 drop;").encode())
    sender.sendto(b"hello", (SERVER, 5000))
    time.sleep(0.1)
    assert not nft.nft_run_cmd_from_buffer(context, b"flush ruleset")
    nft.nft_ctx_free(context)

    finding = running.finding("firewall-rule")
    assert finding["rule"]["text"] == "udp dport 5000 drop"
    assert f"[{os.getpid()}] added this rule" in finding["explanation"]
