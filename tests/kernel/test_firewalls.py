"""Which rule, table or queue has dropped a packet."""

import socket
import struct
import subprocess

import pytest

from tests.kernel.support import wait_until
from tests.kernel.test_fates import SERVER, SERVER6

MODULES = """nft_compat nft_queue nfnetlink_queue xt_NFQUEUE xt_comment xt_tcpudp iptable_filter
    ip6table_filter ipt_REJECT bridge br_netfilter"""
NFQUEUE, CONFIGURE, VERDICT, NF_DROP, NF_ACCEPT = 3 << 8, 2, 1, 0, 1


def rule_of(verdict):
    rule = verdict["rule"]
    return rule["jumps"], rule["number"], rule["text"]


@pytest.mark.parametrize(("tool", "address"), [("iptables-legacy", SERVER), ("ip6tables-legacy", SERVER6)])
@pytest.mark.parametrize("target", ["DROP", "REJECT"])
def test_a_legacy_rule_behind_jumps_that_were_taken_twice(net, scene, tool, address, target):
    rules = f"""-N ZONE; -N ALLOWED; -N EMPTY; -A FORWARD -j ALLOWED; -A FORWARD -j EMPTY; -A FORWARD -j ZONE
        -A ZONE -p udp --dport 1 -j DROP; -A ZONE -m comment --comment ' -j DROP'; -A ALLOWED -j RETURN
        -A ZONE -p udp --dport {scene.port} -j {target}; -A ZONE -j DROP"""
    net.router.run("\n".join(f"{tool} {rule}" for rule in rules.replace("\n", ";").split(";")))
    net.client.send(address, scene.port)

    verdict = scene.dropped("firewall-legacy", "router")["verdict"]
    assert rule_of(verdict) == (["FORWARD", "ZONE"], 3, net.router.run(f"{tool} -S ZONE 3").strip())
    counted = subprocess.check_output(verdict["check"], shell=True, text=True).splitlines()
    assert [line.split()[1] for line in counted[2:]] == ["0", "1", "1", "0"]


def test_a_legacy_policy(net, scene):
    net.router.run("iptables-legacy -A FORWARD -p tcp -j DROP; iptables-legacy -P FORWARD DROP")
    net.client.send(SERVER, scene.port)

    verdict = scene.dropped("firewall-legacy", "router")["verdict"]
    assert rule_of(verdict) == (["FORWARD"], None, None) and verdict["rule"]["policy"]


def test_a_legacy_table_that_changed_before_it_was_read_gives_no_rule(net, scene):
    net.router.run("iptables-legacy -A FORWARD -p udp -j DROP")
    with scene.trace.frozen():
        net.client.send(SERVER, scene.port)
        net.router.run("iptables-legacy -R FORWARD 1 -p tcp -j DROP")

    verdict = scene.dropped("firewall-legacy", "router")["verdict"]
    assert rule_of(verdict) == ([], None, None) and verdict["rule"]["table"] == "filter"


def test_a_rule_keeps_its_set_and_comment_while_other_rules_change(net, scene):
    text = 'ip saddr @blocked drop comment "tenant 7"'
    net.router.nft(f"""table inet fw {{
        set blocked {{ type ipv4_addr; elements = {{ 10.0.1.2 }}; }}
        chain forward {{ type filter hook forward priority 0; {text}; }}
    }}""")
    with scene.trace.frozen():
        for round_number in range(5):
            net.client.send(SERVER, scene.port)
            net.router.nft(f"insert rule inet fw forward tcp dport {round_number + 1} accept")

    assert [packet["verdict"]["rule"]["text"] for packet in scene.at_least(5)] == [text] * 5


def test_an_iptables_rule_keeps_its_text_under_steady_churn(net, scene):
    rule = '-A SERVICES -p udp -m comment --comment "default/dns has no endpoints" -j DROP'
    net.router.run(
        f"iptables -N SERVICES; iptables -N OTHER; iptables -A FORWARD -j SERVICES; iptables {rule}"
    )
    with net.router.entered():
        churn = subprocess.Popen(
            ["sh", "-c", "while iptables -A OTHER -j RETURN; do iptables -F OTHER; done"]
        )
    try:
        for _ in range(5):
            net.client.send(SERVER, scene.port)
        packets = scene.at_least(5)
    finally:
        churn.kill()
        churn.wait()

    assert [packet["verdict"]["rule"]["text"] for packet in packets] == [rule] * 5
    assert "iptables-nft -t filter -nvL SERVICES" in packets[0]["verdict"]["check"]


@pytest.mark.parametrize("tool", ["iptables-nft", "iptables-legacy"])
def test_br_netfilter_is_named_for_a_bridged_frame_and_not_for_a_routed_one(net, scene, tool):
    net.router.run(f"""ip link add br0 up type bridge; ip link set left master br0; ip address flush dev left
        ip address add 10.0.1.1/24 dev br0; echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables
        ip link add other up master br0 type dummy; {tool} -A FORWARD -j DROP""")
    net.client.run("ip neigh flush all; ping -c1 10.0.1.1; ip neigh add 10.0.1.3 lladdr 2:0:0:0:0:3 dev eth0")
    for address in (SERVER, "10.0.1.3"):
        net.client.send(address, scene.port)

    def explanations(packets):
        found = {p["flow"]["dst"]: p["verdict"]["explanation"] for p in packets if p["verdict"]["rule"]}
        return len(found) == 2 and found

    said = scene.wait(explanations)
    assert "bridge-nf-call-iptables" in said["10.0.1.3"] and "br_netfilter" not in said[SERVER]


def attribute(kind, value):
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def tell_queue(link, message, attributes):
    link.send(struct.pack("=IHH8x", 20 + len(attributes), NFQUEUE | message, 1) + b"\0\0\0\5" + attributes)


def listen_on_queue_5(namespace, length=10):
    link = namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
    tell_queue(link, CONFIGURE, attribute(1, b"\1\0\0\0"))
    tell_queue(link, CONFIGURE, attribute(2, b"\0\0\0\0\1") + attribute(3, struct.pack(">I", length)))
    wait_until(lambda: namespace.run("cat /proc/net/netfilter/nfnetlink_queue"))
    return link


def give_verdict(link, verdict):
    packet_id = link.recv(1000)[24:28]
    tell_queue(link, VERDICT, attribute(2, struct.pack(">I", verdict) + packet_id))


@pytest.mark.parametrize("tool", ["iptables-nft", "iptables-legacy"])
def test_a_queue_that_nobody_listens_on(net, scene, tool):
    rule = "-A FORWARD -j NFQUEUE --queue-num 5"
    net.router.run(f"{tool} {rule}")
    net.client.send(SERVER, scene.port)

    verdict = scene.dropped("nfqueue", "router")["verdict"]
    assert (verdict["subcause"], verdict["rule"]["text"]) == ("no-listener", rule)
    assert "queue 5" in verdict["headline"] and "--queue-bypass" in verdict["explanation"]


def test_a_queue_that_is_full_and_whose_program_refuses(net, scene):
    net.router.nft("table ip fw { chain forward { type filter hook forward priority 0; queue num 5; }; }")
    link = listen_on_queue_5(net.router, length=1)
    for _ in range(2):
        net.client.send(SERVER, scene.port)
    assert scene.dropped("nfqueue", "router")["verdict"]["subcause"] == "full"
    give_verdict(link, NF_DROP)

    refused = scene.at_least(2)[0]["verdict"]
    assert refused["subcause"] == "refused" and f"[{link.getsockname()[0]}]" in refused["explanation"]


def test_a_rule_after_a_queue_is_not_blamed_on_the_queue(net, scene):
    net.router.nft("""table ip fw {
        chain first { type filter hook forward priority 0; queue num 5; }
        chain second { type filter hook forward priority 1; drop; }
    }""")
    link = listen_on_queue_5(net.router)
    net.client.send(SERVER, scene.port)
    give_verdict(link, NF_ACCEPT)

    assert scene.dropped("firewall-rule", "router")["verdict"]["rule"]["chain"] == "second"
