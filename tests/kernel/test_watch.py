"""`pktrace watch`, left on while things go wrong, and while they do not."""

import contextlib
import itertools
import json
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest

from pktrace import abi
from pktrace.subsystems.transport._failures import HOOKS
from tests.kernel import keeping
from tests.kernel.support import SERIES, pktrace, wait_until
from tests.kernel.test_rare_drops import hosts_setting
from tests.kernel.watching import Watch

SERVER = "10.0.2.2"


@pytest.fixture
def watch(tmp_path):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    started = []

    def start(*arguments):
        started.append(Watch(tmp_path, arguments))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()


@contextlib.contextmanager
def repeating(*actions, pause=0.25):
    """For five minutes at most."""
    done, deadline = threading.Event(), time.monotonic() + 300

    def repeat():
        while not done.is_set() and time.monotonic() < deadline:
            for action in actions:
                action()
            done.wait(pause)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def sending(sender, port, address=SERVER):
    return lambda: sender.sendto(b"hello", (address, port))


def links():
    def listing():
        """bpftool fails if it meets a link that is just being made or removed."""
        result = subprocess.run(["bpftool", "-j", "link"], stdout=subprocess.PIPE)
        return result.returncode == 0 and result.stdout

    return json.loads(wait_until(listing))


def children_of(running):
    tasks = Path(f"/proc/{running.process.pid}/task").glob("*/children")
    return [pid for task in tasks for pid in task.read_text().split()]


def counted_by_rules(namespace):
    """The packets that nftables' own counters have seen."""
    rules = (
        each["rule"]
        for each in json.loads(namespace.run("nft -j list ruleset"))["nftables"]
        if "rule" in each
    )
    return sum(part["counter"]["packets"] for rule in rules for part in rule["expr"] if "counter" in part)


@pytest.mark.quick_on("7.3")
def test_names_each_rule_and_counts_as_the_rules_do(net, watch):
    net.router.run("ip address add 10.0.1.9/24 dev left")
    net.client.run("ip address add 10.0.1.3/24 dev eth0")
    net.warm_up()
    net.router.nft("""table ip t {
        chain pre { type nat hook prerouting priority -100
            udp dport 8080 dnat to 10.0.2.2:80
        }
        chain through { type filter hook forward priority 0
            ip saddr 10.0.1.2 udp dport 5000 counter drop comment "first"
            ip saddr 10.0.1.3 udp dport 5000 counter drop comment "second"
            udp dport 80 counter drop comment "translated"
            udp sport 53 counter drop comment "replies"
        }
    }""")
    before = links()
    running = watch("--json", "--metrics", "0")
    assert running.records[0]["metrics"].startswith("http://127.0.0.1:")
    at_rest = [each for each in links() if each not in before]
    assert len(at_rest) == 1 + len(HOOKS)
    assert {each["tp_name"] for each in at_rest if each["type"] == "raw_tracepoint"} == {
        *("kfree_skb", "tcp_receive_reset", "inet_sk_error_report")
    }
    one, other, resolver = (
        net.client.bound("10.0.1.2", 0),
        net.client.bound("10.0.1.3", 0),
        net.server.bound(SERVER, 53),
    )

    def look_up():
        with net.client.socket() as asker:
            asker.sendto(b"name?", (SERVER, 53))
            resolver.sendto(*resolver.recvfrom(100))

    with repeating(sending(one, 5000), sending(other, 5000), sending(one, 8080, "10.0.1.9"), look_up):
        found = {
            name: running.finding(f'comment \\"{name}')
            for name in ("first", "second", "translated", "replies")
        }
    assert {(each["cause"], each["netns"], each["estimated"]) for each in found.values()} == {
        ("firewall-rule", "router", True)
    }
    assert "to 10.0.1.9:8080 (after NAT 10.0.2.2:80) was dropped" in found["translated"]["headline"]
    assert "from 10.0.2.2:53 was dropped" in found["replies"]["headline"]
    dropped = counted_by_rules(net.router)
    running.wait_for(
        lambda: round(running.metric("pktrace_drops_total", cause="firewall-rule", netns="router")) == dropped
    )
    assert [each for each in links() if each not in before] == at_rest
    subprocess.run(["promtool", "check", "metrics"], input=running.scrape(), text=True, check=True)
    running.stop()
    assert len(running.findings) == 4
    assert running.records[-1]["causes"] == {"firewall-rule": dropped}


def use_the_network(net):
    """With every sort of packet that the kernel frees as a drop although nothing is lost."""
    net.client.run(f"ping -c 2 -i 0.2 {SERVER}; ping -c 2 -i 0.2 fd00:2::2")
    with net.server.bound(SERVER, 7000) as unread, net.client.send(SERVER, 7000):
        unread.recv(1, socket.MSG_PEEK)
    net.client.send("10.0.1.255", 137, b"anybody?", (socket.SOL_SOCKET, socket.SO_BROADCAST, 1)).close()
    with net.server.bound(SERVER, 0, socket.SOCK_STREAM) as listener:
        listener.listen()
        for ending in ("client", "server", "unread", "abort", "half", "keepalive"):
            with net.client.socket(kind=socket.SOCK_STREAM) as client:
                client.connect(listener.getsockname())
                with listener.accept()[0] as server:
                    client.sendall(b"x" * 5000)
                    server.recv(1, socket.MSG_PEEK) if ending == "unread" else server.recv(
                        5000, socket.MSG_WAITALL
                    )
                    if ending == "abort":
                        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    elif ending == "unread":  # were the server to close first, that would be a failure
                        server.sendall(b"y" * 5000)
                        client.recv(1, socket.MSG_PEEK)
                    elif ending == "half":
                        client.shutdown(socket.SHUT_WR)
                        server.sendall(b"y" * 5000)
                        client.recv(5000, socket.MSG_WAITALL)
                    elif ending == "keepalive":
                        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        time.sleep(1.3)
                    if ending in ("client", "unread", "abort"):
                        client.close()


@pytest.mark.quick_on("6.1")
def test_a_healthy_host_prints_nothing(net, watch):
    running = watch("--json", "--metrics", "0")
    net.router.run("""ip link add br0 up type bridge
        for n in 1 2; do ip link add v$n up master br0 type veth peer name w$n netns server; done""")
    net.server.run("ip link set w1 up; ip link set w2 up")
    for _ in range(3):
        use_the_network(net)
    running.wait_for(lambda: running.metric("pktrace_harmless_drops_total") >= 9)
    running.stop()
    assert running.findings == []
    assert running.records[-1]["drops"] == 0


@pytest.mark.quick_on()
def test_a_healthy_host_prints_nothing_once_its_doubts_are_traced(net, watch):
    running = watch("--json", "--metrics", "0", "--budget", "100", "--revisit", "1")
    deadline = time.monotonic() + 25
    while time.monotonic() < deadline:
        use_the_network(net)
    running.stop()
    assert running.findings == []


@pytest.mark.quick_on()
def test_notices_that_the_rule_is_another(net, watch):
    net.warm_up()
    rules = """flush ruleset
        table ip t { chain c { type filter hook input priority 0; udp dport 5000 drop comment "%s"; }; }"""
    net.server.nft(rules % "old")
    running = watch("--revisit", "1", "--budget", "100", "udp port 5000")
    sender = net.client.socket()
    with repeating(sending(sender, 5000), sending(sender, 5001)):
        running.wait_for(lambda: 'comment "old"' in running.text)
        net.server.nft(rules % "new")
        running.wait_for(lambda: 'comment "new"' in running.text)
    running.stop()
    text = " ".join(running.text.split())
    assert text.count("UDP traffic to 10.0.2.2:5000 was dropped in server by the firewall (an estimated") == 2
    assert "5001" not in text


@pytest.mark.quick_on()
def test_reports_single_drops_a_scan_and_a_counter(net, watch):
    subprocess.run(["modprobe", "ifb", "numifbs=0"], check=True)
    net.warm_up()
    net.router.run("""sysctl -qw net.ipv6.conf.default.disable_ipv6=1; ip link add sink up type ifb
        ip route add 10.0.3.0/24 dev sink; ip route add prohibit 10.0.4.0/24""")
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; udp dport 5000 drop; }; }")
    running = watch("--json", "--metrics", "0")
    sender = net.client.socket()
    sender.sendto(b"once", (SERVER, 5000))
    for port in range(20000, 23000):
        sender.sendto(b"scan", ("10.0.1.1", port))
    for _ in range(50):
        sender.sendto(b"sunk", ("10.0.3.1", 9))
    visitor = net.add("visitor")
    visitor.send("127.0.0.1", 6000)

    once = running.finding("10.0.2.2:5000")
    assert (once["cause"], once["netns"], once["packets"], once["traced"]) == (
        "firewall-rule",
        "router",
        1,
        False,
    )
    assert once["inferred"] and once["rule"]["text"] == "udp dport 5000 drop"
    assert "lost" not in once["explanation"] and "cannot tell" not in once["explanation"]
    scan = running.finding("many ports of 10.0.1.1")
    assert (scan["cause"], scan["subcause"]) == ("no-socket", "closed-port")
    assert running.finding("127.0.0.1:6000")["netns"] == "visitor"
    counter = running.finding("device-counter")
    assert (counter["netns"], counter["dev"], counter["subcause"]) == ("router", "sink", "rx_dropped")
    running.wait_for(lambda: running.metric("pktrace_drops_total", cause="no-socket", netns="router") == 3000)
    assert running.metric("pktrace_drop_kinds") < 40
    running.stop()
    assert len(running.findings) <= 5


@pytest.mark.quick_on()
@pytest.mark.parametrize("backend", ["kprobe-multi" if SERIES != "6.1" else "kprobe"])
def test_sigkill_during_a_trace_leaves_nothing(net, watch, backend):
    net.warm_up()
    net.server.nft("table ip t { chain c { type filter hook input priority 0; udp dport 5000 drop; }; }")
    before = links()
    running = watch("--json", "--backend", backend, "--revisit", "1", "--budget", "100")
    with repeating(sending(net.client.socket(), 5000)):
        assert running.finding("udp dport 5000 drop")["traced"]
        # The first trace's single kprobes may still be going, so only newer links show the next trace.
        newest = max(each["id"] for each in links())
        running.wait_for(lambda: sum(each["id"] > newest for each in links()) > 5 and children_of(running))
        children = children_of(running)
        running.process.kill()
    assert children
    wait_until(lambda: links() == before, 120)
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/fd/0") for pid in children))


@pytest.mark.quick_on()
def test_scans_that_fill_the_table_are_still_counted_by_cause(net, watch):
    running = watch("--json", "--budget", "0")
    running.process.send_signal(signal.SIGSTOP)
    services = [(f"127.0.0.{address}", port) for address in range(1, 33) for port in range(1, 9)]
    scanners = [net.add(f"scanner{number}").socket() for number in range(10)]
    for scanner in scanners:
        for service in services:
            scanner.sendto(b"", service)
    running.process.send_signal(signal.SIGCONT)
    running.stop()

    summary = running.records[-1]
    assert (summary["causes"], summary["unclassified_drops"]) == ({"no-socket": 10 * len(services)}, 0)


@pytest.mark.quick_on()
def test_the_unit_runs_under_systemd(net, tmp_path):
    """A user's manager for root, since the guest has another init. It applies the same restrictions."""
    net.warm_up()
    net.server.nft("table ip t { chain c { type filter hook input priority 0; udp dport 5000 drop; }; }")
    units, output, ready = Path("/run/systemd/user"), Path("/run/watch-output"), Path("/run/watch-ready")
    for folder in (units / "pktrace-watch.service.d", Path("/run/systemd/system")):
        folder.mkdir(parents=True, exist_ok=True)
    (units / "pktrace-watch.service").write_text(pktrace("watch", "--unit").stdout)
    (units / "pktrace-watch.service.d/output.conf").write_text(f"[Service]\nStandardOutput=file:{output}\n")
    Path("/etc/default/pktrace-watch").write_text(
        f'PKTRACE_WATCH_OPTIONS="--ready-file {ready}"\nPATH={os.environ["PATH"]}\n'
    )
    before = links()
    command = ["/lib/systemd/systemd", "--user", "--unit=pktrace-watch.service"]
    manager = subprocess.Popen(command, env={"XDG_RUNTIME_DIR": str(tmp_path), "HOME": "/root"})
    try:
        wait_until(ready.exists, 120)
        with repeating(sending(net.client.socket(), 5000)):
            wait_until(lambda: "udp dport 5000 drop" in output.read_text(), 120)
    finally:
        manager.terminate()
        manager.wait(120)
    assert " 1 finding" in output.read_text()
    (kept,) = Path("/root").glob(".*/**/pktrace/*.pktrace")
    assert "udp dport 5000 drop" in pktrace("report", kept).stdout
    wait_until(lambda: links() == before)


def one_rule(hook, comment):
    return f"""flush ruleset
        table inet t {{ chain c {{ type filter hook {hook} priority 0
            udp dport 5000 drop comment "{comment}"
        }}; }}"""


def reported(finding):
    """The findings of its kept recording."""
    lines = pktrace("report", "--json", finding["recording"]).stdout.splitlines()
    return [record for record in map(json.loads, lines) if record["type"] == "finding"]


@pytest.mark.recorded
@pytest.mark.quick_on("6.12")
def test_a_single_drop_gets_its_rule_at_every_hook_and_a_recording(net, watch, tmp_path):
    net.warm_up()
    places = [
        (net.client, "output"),
        (net.client, "postrouting"),
        (net.router, "prerouting"),
        (net.router, "forward"),
        (net.router, "postrouting"),
        (net.server, "input"),
    ]
    for number, (namespace, hook) in enumerate(places):
        namespace.nft(f"""table inet t{number} {{ chain c {{ type filter hook {hook} priority 0
            udp dport {5000 + number} ip saddr 10.9.9.9 drop comment "decoy"
            udp dport {5000 + number} counter drop comment "{hook}"
        }}; }}""")
    running = watch("--json", "--budget", "0", "--keep", tmp_path / "kept")
    for number in range(len(places)):
        with contextlib.suppress(PermissionError):
            net.client.send(SERVER, 5000 + number).close()
    for number, (namespace, hook) in enumerate(places):
        found = running.finding(f"{SERVER}:{5000 + number}")
        assert (found["cause"], found["netns"], found["inferred"]) == ("firewall-rule", namespace.name, True)
        assert found["rule"]["text"].endswith(f'comment "{hook}"')
        keeping.offer(
            found["recording"], f"a_single_drop_gets_its_rule_at_every_hook_and_a_recording[{number}]"
        )
        if hook == "forward":
            assert [(each["netns"], each["rule"]) for each in reported(found)] == [
                (namespace.name, found["rule"])
            ]
    running.stop()
    assert len(running.findings) == len(places) == len(list((tmp_path / "kept").iterdir()))
    assert sum(map(counted_by_rules, (net.client, net.router, net.server))) == len(places)


@pytest.mark.quick_on()
def test_a_finding_is_confirmed_ends_and_comes_back(net, watch, tmp_path):
    net.warm_up()
    net.router.nft(one_rule("forward", "first"))
    running = watch("--json", "--revisit", "1", "--budget", "100", "--keep", tmp_path / "kept")
    send = sending(net.client.socket(), 5000)
    send()
    first = running.finding('comment \\"first')
    assert first["inferred"] and not first["traced"]
    with repeating(send):
        (confirmed,) = running.wait_for(lambda: running.updates("confirmed"))
    assert (confirmed["id"], confirmed["traced"], confirmed["inferred"]) == (first["id"], True, False)
    assert confirmed["time"] == first["time"] and confirmed["rule"]["text"] == first["rule"]["text"]
    assert [each["rule"]["text"] for each in reported(confirmed)] == [first["rule"]["text"]]
    running.wait_for(lambda: running.records[-1].get("change") == "ended")
    told = len(running.records)
    send()
    running.wait_for(lambda: len(running.records) > told)
    assert (running.records[told]["change"], running.records[told]["id"]) == ("came-back", first["id"])
    running.stop()
    assert len(running.findings) == 1


@pytest.mark.quick_on()
def test_a_later_single_drop_of_the_same_kind_gets_its_own_rule(net, watch):
    net.warm_up()
    net.router.nft(one_rule("forward", "monday"))
    running = watch("--json", "--budget", "0")
    send = sending(net.client.socket(), 5000)
    send()
    sent_at = time.monotonic()
    running.finding("monday")
    net.router.nft(one_rule("forward", "tuesday"))
    running.wait_for(lambda: time.monotonic() - sent_at > abi.RESAMPLE_SECONDS + 1)
    send()
    assert running.finding("tuesday")["packets"] == 1
    running.stop()
    assert len(running.findings) == 2


@pytest.mark.quick_on()
def test_a_scan_hides_no_drop_to_a_real_service(net, watch):
    net.warm_up()
    net.server.run("ip address add 10.0.2.59/24 dev eth0")
    net.router.nft("""table ip t { chain c { type filter hook forward priority 0
        udp dport 5432 counter drop comment "database"
        meta l4proto udp counter drop comment "the rest"
    }; }""")
    database, scanner, ports = (
        net.server.bound("10.0.2.59", 5432),
        net.client.socket(),
        itertools.count(20000),
    )
    running = watch("--json")

    def scan():
        for host in range(10, 60):
            scanner.sendto(b"", (f"10.0.2.{host}", next(ports) % 30000 + 10000))

    with database, repeating(scan):
        running.finding("many addresses")
        net.client.send("10.0.2.59", 5432).close()
        found = running.finding("10.0.2.59:5432")
    assert found["headline"].startswith("UDP traffic to 10.0.2.59:5432 was dropped in router")
    assert (found["packets"], found["rule"]["text"].endswith('"database"')) == (1, True)
    running.stop()
    assert len(running.findings) <= 4


@pytest.mark.recorded
@pytest.mark.quick_on()
def test_a_full_table_of_connections_is_not_laid_to_a_rule(net, watch, tmp_path):
    net.warm_up()
    net.router.nft("table ip t { chain c { type filter hook forward priority 0; ct state invalid drop; }; }")
    net.router.run(
        "conntrack -I -p udp -s 10.0.1.2 -d 10.0.2.2 --sport 1 --dport 1 -t 600 -u SEEN_REPLY,ASSURED"
    )
    running = watch("--json", "--budget", "0", "--keep", tmp_path / "kept")
    with hosts_setting("net.netfilter.nf_conntrack_max", 1):
        net.client.send(SERVER, 5000).close()
        found = running.finding("10.0.2.2:5000")
    assert (found["cause"], found["netns"], found["rule"]) == ("conntrack-full", "router", None)
    keeping.offer(found["recording"])


@pytest.mark.quick_on()
@pytest.mark.recorded
def test_a_bridges_drop_without_a_reason_is_explained_once_a_connect_fails(net, watch, tmp_path):
    net.router.run(
        """ip address flush dev left; ip address flush dev right; ip link add br0 up type bridge
        ip link set left master br0; ip link set right master br0"""
    )
    net.server.run("ip address add 10.0.1.3/24 dev eth0")
    net.warm_up("10.0.1.3")
    net.router.run("bridge link set dev left isolated on; bridge link set dev right isolated on")
    running = watch("--json", "--budget", "0", "--keep", tmp_path / "kept")
    with net.client.socket(kind=socket.SOCK_STREAM) as client:
        client.setblocking(False)
        client.connect_ex(("10.0.1.3", 9000))
        found = running.finding("10.0.1.3:9000")
    running.stop()

    assert (found["cause"], found["subcause"], found["netns"]) == ("no-target", "isolated", "router")
    assert "Ports left and right of br0" in found["explanation"] and len(running.findings) == 1
    keeping.offer(found["recording"])


@pytest.mark.quick_on()
def test_a_queue_that_drops_tcp_is_a_finding_once_a_connection_stalls(net, watch):
    net.warm_up()
    running = watch("--json", "--budget", "0")
    with net.server.bound(SERVER, 9000, socket.SOCK_STREAM) as listener:
        listener.listen()
        with net.client.socket(kind=socket.SOCK_STREAM) as client:
            client.connect((SERVER, 9000))
            net.router.run("tc qdisc add dev right root pfifo limit 0")
            client.sendall(b"request")
            found = running.finding("10.0.2.2:9000")
            net.router.run("tc qdisc del dev right root")
    assert (found["cause"], found["netns"]) == ("qdisc", "router")
    assert "qdisc pfifo on right" in found["headline"] and "limit 0" in found["explanation"]
    running.stop()
    assert len(running.findings) == 1
