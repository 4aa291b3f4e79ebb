"""A ruleset of thousands, as on a node of a large cluster."""

import socket
import struct
import subprocess

import pytest

from pktrace import abi
from tests.kernel import keeping
from tests.kernel.support import brief, functions, tracing

SERVER = "10.0.2.2"
MODULES = "nft_compat xt_tcpudp xt_comment xt_multiport"
RULES = 1500


def load_iptables(netns, *last):
    """Every packet is tried against each of these, and a third of them go through a match of iptables."""
    kinds = (
        "-p tcp -m tcp --dport",
        "-m comment --comment x -p tcp --sport",
        "-p udp -m multiport --sports 1,",
    )
    rules = [f"-A FORWARD {kinds[n % 3]} {n + 2} -j DROP".replace(", ", ",") for n in range(RULES)]
    netns.run("iptables-nft-restore", input="\n".join(["*filter", ":LAST -", *rules, *last, "COMMIT\n"]))


JUDGES_TCP = "-A FORWARD -p tcp -m tcp --tcp-option 8 -j ACCEPT"


def send_half_a_tcp_header(net, port):
    """It announces 40 bytes of options, and has none."""
    header = struct.pack(">HH8xB7x", 1, port, 15 << 4)
    net.client.socket(kind=socket.SOCK_RAW, proto=socket.IPPROTO_TCP).sendto(header, (SERVER, 0))


@pytest.mark.recorded
@pytest.mark.quick_on("7.3")
def test_a_light_trace_tells_the_policy_from_a_match_by_its_counter(net, tmp_path):
    net.warm_up()
    net.router.run(f"iptables-nft -P FORWARD DROP; iptables-nft {JUDGES_TCP}")
    net.server.nft("table ip filter { chain INPUT { type filter hook input priority 0; policy drop; }; }")
    keeping.offer(recording := tmp_path / "trace")
    with tracing("udp or tcp", "--light", "-w", recording) as trace:
        send_half_a_tcp_header(net, 1)
        net.client.send(SERVER, 2)
        assert "policy DROP 1 packets" in net.router.run("iptables-nft -nvL FORWARD")
        net.router.run("iptables-nft -P FORWARD ACCEPT")
        send_half_a_tcp_header(net, 3)
        net.client.send(SERVER, 4)
        trace.wait_for(lambda packets: len(packets) == 4)

    verdicts = {each["flow"]["dport"]: each["verdict"] for each in trace.packets}
    assert {port: (each["cause"], each["subcause"]) for port, each in verdicts.items()} == {
        1: ("firewall-rule", "unprobed-match"),
        2: ("firewall-policy", None),
        3: ("firewall-rule", "unprobed-match"),
        4: ("firewall", "policy-or-match"),  # nft made that chain, without a counter
    }
    assert [port for port, each in verdicts.items() if each["rule"]] == [2]


def test_rules_that_are_loaded_during_a_trace_make_a_bounded_path(net, scene):
    rule = f"udp dport {scene.port} drop"
    others = "".join(f"meta l4proto tcp tcp dport {port} drop\n" for port in range(1, RULES))
    net.router.nft(f"""table inet fw {{
        chain last {{ udp dport 1 drop; {rule}; }}
        chain forward {{ type filter hook forward priority 0; {others} jump last; }}
    }}""")
    net.client.send(SERVER, scene.port)

    packet = scene.with_verdict("dropped")[0]
    assert (packet["verdict"]["rule"]["jumps"], packet["verdict"]["rule"]["text"]) == (
        ["forward", "last"],
        rule,
    )
    assert (len(packet["hops"]) > RULES) == scene.trace.header["returns"], "only a return needs its hop"
    is_capped = len(packet["hops"]) in range(abi.LONG_PATH, RULES)
    assert any("so many firewall rules" in notice for notice in scene.trace.notices) == is_capped


@pytest.mark.long
@pytest.mark.parametrize("options", [(), pytest.param(("--light",), marks=pytest.mark.quick_on())], ids=str)
def test_what_runs_for_each_of_many_rules_is_left_out_and_the_rule_is_named(net, options):
    subprocess.run(["modprobe", "-a", *MODULES.split()], check=True)
    net.warm_up()
    load_iptables(
        net.router,
        "-A FORWARD -j LAST",
        "-A LAST -p udp -m udp --dport 6 -m comment --comment six -j DROP",
        "-A LAST -p udp -m multiport --dports 7,9 -j DROP",
        "-A FORWARD -p udp -m udp --dport 8 -j DROP",
        JUDGES_TCP,
        "-P FORWARD DROP",
    )
    with tracing("udp or tcp", *options) as trace:
        for port in (6, 7, 8, 10):
            net.client.send(SERVER, port)
        send_half_a_tcp_header(net, 60000)
        trace.wait_for(lambda packets: len(packets) == 5)

    *packets, cut_short = sorted(trace.packets, key=lambda packet: packet["id"])
    listed = [
        net.router.run(f"iptables-nft -S {where}").strip()
        for where in ("LAST 1", "LAST 2", f"FORWARD {RULES + 2}")
    ]
    assert [packet["verdict"]["rule"]["text"] for packet in packets] == [*listed, None]
    assert packets[-1]["verdict"]["cause"] == "firewall-policy", brief(packets[-1])
    assert cut_short["verdict"]["subcause"] == "unprobed-match", brief(cut_short)
    assert max(len(functions(packet)) for packet in packets) < 100, brief(packets[-1])
    assert any("firewall rules in router" in notice for notice in trace.notices) == (not options)
