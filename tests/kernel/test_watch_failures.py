"""`pktrace watch`, while connections fail once each, and while they end roughly and do no harm."""

import contextlib
import errno
import json
import os
import socket
import subprocess
import time
from datetime import datetime

import pytest

from tests.kernel import failing
from tests.kernel.failing import SERVER
from tests.kernel.outside import Outside
from tests.kernel.support import pktrace, tracing
from tests.kernel.watching import Watch

TCP_REPAIR = 19
ONLY_CLIENT = "netns == 'client'"
FIREWALL = ("firewall-rule", None)
# What each gives where the whole way is on this host, and where only the client is.
FAULTS = {
    7001: (failing.refused, ("no-socket", "no-listener"), ("refused", "remote")),
    7002: (failing.prohibited, FIREWALL, ("icmp-error", "communication-prohibited")),
    7003: (failing.datagram_refused, ("no-socket", "closed-port"), ("icmp-error", "port-unreachable")),
    7004: (failing.unanswered, FIREWALL, ("unanswered", None)),
    7005: (failing.answered_late, FIREWALL, ("unanswered", "at-first")),
    7006: (failing.aborted_request, ("reset", "application"), ("reset", "remote")),
    7007: (failing.unread_request, ("reset", "unread"), ("reset", "remote")),
    7008: (failing.no_reply, ("unanswered", "request"), ("unanswered", "request")),
    7009: (failing.reused_too_late, ("unanswered", "idle-close"), ("unanswered", "idle-close")),
    7010: (failing.stalled, FIREWALL, ("stalled", None)),
    7011: (failing.black_hole, FIREWALL, ("full-size-stall", None)),
    7012: (failing.not_read, ("zero-window", None), ("zero-window", None)),
    7013: (failing.full_listener, ("accept-queue-full", None), ("accept-queue-full", None)),
}
HARMLESS = (
    failing.health_check,
    failing.aborted_download,
    failing.data_after_the_client_left,
    failing.cancelled_request,
    failing.idle_connection_reset,
    failing.idle_client_leaves,
)


@pytest.fixture
def watch(tmp_path):
    """It makes no traces, so all that it says is from first occurrences."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    started = []

    def start(*arguments):
        (folder := tmp_path / str(len(started))).mkdir()
        started.append(Watch(folder, ["--json", "--budget", "0", "--metrics", "0", *arguments]))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()


def about(findings, port):
    return [each for each in findings if f":{port}" in each["headline"]]


def causes(findings, ports):
    return {port: [(each["cause"], each["subcause"]) for each in about(findings, port)] for port in ports}


def cause_faults(net, running, ports):
    net.warm_up(SERVER, failing.SERVER6)
    failing.at_once(net, {port: FAULTS[port][0] for port in ports})
    running.wait_for(lambda: all(about(running.findings, port) for port in ports), 30)


@pytest.mark.quick_on("6.1")
def test_each_fault_is_one_finding_and_a_drop_stands_for_the_failure_that_it_causes(net, watch):
    running = watch()
    cause_faults(net, running, FAULTS)
    subprocess.run(["promtool", "check", "metrics"], input=running.scrape(), text=True, check=True)
    running.stop()

    assert not [each for each in running.records if each["type"] == "notice"]
    found = causes(running.findings, FAULTS)
    # Which rule it was is not always certain from one packet.
    found[7005] = [FIREWALL if each[0] == "firewall" else each for each in found[7005]]
    assert found == {port: [whole] for port, (_, whole, _) in FAULTS.items()}
    [aborted], [unread], [waiting] = (about(running.findings, port) for port in (7006, 7007, 7012))
    assert f"[{os.getpid()}]" in aborted["explanation"] and aborted["netns"] == "server"
    assert f"It had sent {len(failing.REPLY)} bytes" in aborted["explanation"]
    assert f"received {2 * len(failing.REQUEST)}, of which 0 were not read" in aborted["explanation"]
    assert f"of which {len(failing.REQUEST)} were not read" in unread["explanation"]
    assert "in server did not read" in waiting["headline"] and f"[{os.getpid()}]" in waiting["explanation"]
    counted = running.records[-1]["connection_failures"]
    assert (counted["reset"], counted["no-socket"], counted["zero-window"]) == (2, 2, 1)


@pytest.mark.quick_on("7.3")
def test_a_client_alone_names_each_fault_and_its_recording_does_too(net, watch, tmp_path):
    running = watch("--keep", tmp_path / "kept", ONLY_CLIENT)
    began = time.time()
    cause_faults(net, running, FAULTS)
    running.stop()

    assert causes(running.findings, FAULTS) == {port: [alone] for port, (_, _, alone) in FAULTS.items()}
    [stall], [silence] = about(running.findings, 7010), about(running.findings, 7004)
    assert "It had worked until it was idle for" in stall["explanation"]
    assert f"[{os.getpid()}]" in silence["explanation"]
    assert any("via 10.0.1.1" in each["text"] for each in silence["decisions"])
    assert began < datetime.fromisoformat(silence["time"][:26] + "+00:00").timestamp() < time.time() - 7
    replayed = pktrace("report", "--json", stall["recording"]).stdout.splitlines()
    [again] = [each for each in map(json.loads, replayed) if each["type"] == "finding"]
    assert again["headline"] == stall["headline"] and again["explanation"] in stall["explanation"]
    page = tmp_path / "page.html"
    assert "7010 stalled" in pktrace("report", "--html", page, stall["recording"]).stdout
    assert "7010 stalled" in page.read_text()


@pytest.mark.quick_on()
def test_a_trace_of_the_client_gives_the_same_causes(net, watch):
    """A trace follows a packet through a veth, so a program carries them, and only those of IPv4."""
    ports = FAULTS.keys() - {7002, 7007, 7013}  # nor does a trace look at a listener outside its filter
    running = watch(ONLY_CLIENT)
    with (
        contextlib.closing(Outside(net.client, net.router)),
        tracing("--light", "--filter-netns", "client", "portrange 7000-7100") as trace,
    ):
        net.client.run("ip route replace default dev wan0")
        cause_faults(net, running, ports)
    running.stop()

    traced = [each for each in trace.records if each["type"] == "finding"]
    assert causes(running.findings, ports) == causes(traced, ports)


@pytest.mark.quick_on("6.12")
def test_rough_ends_and_a_scan_are_no_finding_at_either_end(net, watch):
    views = [watch(), watch(ONLY_CLIENT), watch("netns == 'server'")]
    net.warm_up()
    failing.at_once(net, dict(enumerate(HARMLESS, 7101)))
    for running in views:
        running.wait_for(lambda: running.metric("pktrace_harmless_connection_failures_total") >= 5)  # noqa: B023
    views[0].stop()  # it would tell of the drops
    views[2].stop()
    failing.one_segment_lost(net, 7200)
    for port in range(20000, 20200):
        failing.refused(net, port)
    views[1].wait_for(lambda: views[1].metric("pktrace_harmless_connection_failures_total") >= 205)
    views[1].stop()

    assert [each.findings for each in views] == [[], [], []]
    assert [each.records[-1]["connection_failures"] for each in views] == [{}, {}, {}]


@pytest.mark.quick_on()
def test_a_flood_of_resets_is_counted_and_hides_no_other_fault(net, watch):
    running = watch()
    net.warm_up()
    listener = failing.listening(net, 7300)
    for number in range(1500):
        with failing.stream(net.client) as client:
            client.connect((SERVER, 7300))
            client.sendall(failing.REQUEST)
            with listener.accept()[0] as server:
                server.recv(1, socket.MSG_PEEK)
        if number == 700:
            failing.aborted_request(net, 7301)
    running.finding("7301")
    running.wait_for(lambda: running.metric("pktrace_connection_failures_total", netns="server") == 1501)
    running.stop()

    assert causes(running.findings, (7300, 7301)) == {
        7300: [("reset", "unread")],
        7301: [("reset", "application")],
    }


@pytest.mark.quick_on()
def test_no_free_port_a_lost_connection_and_a_listener_that_nobody_here_calls(net, watch):
    running = watch()
    net.warm_up()
    client, server = failing.connected(net, 7401)
    failing.exchange(client, server)
    server.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)  # then a socket goes without a word
    server.close()
    client.sendall(failing.REQUEST)

    failing.listening(net, 7402, backlog=1)
    for _ in range(3):
        with failing.stream(net.client) as caller:  # it leaves before it would try again
            caller.settimeout(0.3)
            caller.connect_ex((SERVER, 7402))

    net.client.sysctl("net.ipv4.ip_local_port_range", "50000 50001")
    failing.listening(net, 7403)
    assert errno.EADDRNOTAVAIL in [failing.stream(net.client).connect_ex((SERVER, 7403)) for _ in range(3)]

    running.wait_for(lambda: about(running.findings, 7402), 120)  # a slow host reads the counters seldom
    lost, full, exhausted = (running.finding(f":{port}") for port in (7401, 7402, 7403))
    running.stop()
    assert (lost["cause"], lost["subcause"], lost["netns"]) == ("no-socket", "no-connection", "server")
    assert (full["cause"], full["netns"], full["packets"]) == ("accept-queue-full", "server", 1)
    assert f"[{os.getpid()}]" in full["explanation"]
    assert (exhausted["cause"], exhausted["netns"]) == ("no-free-port", "client")
    assert len(running.findings) == 3


@pytest.mark.quick_on("6.12")
def test_a_connect_without_a_route_is_named_with_the_route_that_was_deleted(net, watch, tmp_path):
    net.client.run("ip route add prohibit 10.0.4.0/24")
    running = watch("--keep", tmp_path / "kept")
    net.client.run("ip route del default")
    for address, error in ((SERVER, errno.ENETUNREACH), ("10.0.4.1", errno.EACCES)):
        with net.client.socket(kind=socket.SOCK_STREAM) as client:
            assert client.connect_ex((address, 5432)) == error
    lacking, rejected = running.finding(f"{SERVER}:5432"), running.finding("10.0.4.1:5432")
    running.stop()

    assert (lacking["cause"], lacking["netns"], lacking["calls"]) == ("no-route", "client", 1)
    assert "ENETUNREACH" in lacking["headline"] and "deleted" in json.dumps(lacking)
    assert rejected["cause"] == "unreachable-route" and "prohibit 10.0.4.0/24" in json.dumps(rejected)
    assert "ENETUNREACH" in pktrace("report", lacking["recording"]).stdout
    assert len(running.findings) == 2


@pytest.mark.quick_on()
@pytest.mark.parametrize(("address", "ip"), [(SERVER, "ip"), (failing.SERVER6, "ip -6")])
def test_a_server_without_a_route_for_its_answer_is_named(net, watch, address, ip):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    net.warm_up(SERVER, failing.SERVER6)
    with net.server.socket(family, socket.SOCK_STREAM) as listener:
        listener.bind((address, 7100))
        listener.listen()
        net.server.run(f"{ip} route del default")
        running = watch()
        with net.client.socket(family, socket.SOCK_STREAM) as client:
            client.setblocking(False)
            client.connect_ex((address, 7100))
            found = running.finding(":7100")
        running.stop()

    assert (found["cause"], found["subcause"], found["netns"]) == ("no-route", "for-the-answer", "server")
    assert len(running.findings) == 1


def connect_errors(net, addresses, port, kind=socket.SOCK_STREAM):
    """As a client tries the addresses of a name, until one works."""
    errors = []
    for address in addresses:
        client = net.client.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        client.setblocking(True)
        errors.append(client.connect_ex((address, port)))
    return errors


@pytest.mark.quick_on("7.3")
def test_a_connect_is_no_fault_if_the_other_ip_version_does_the_job(net, watch):
    net.warm_up()
    net.client.run("ip -6 route del default")
    running = watch()
    failing.listening(net, 7501)
    net.client.bound("127.0.0.1", 7502, socket.SOCK_STREAM).listen()
    assert connect_errors(net, (failing.SERVER6, SERVER), 7501) == [errno.ENETUNREACH, 0]
    assert connect_errors(net, ("::1", "127.0.0.1"), 7502) == [errno.ECONNREFUSED, 0]
    assert connect_errors(net, (failing.SERVER6,), 7503) == [errno.ENETUNREACH]
    assert connect_errors(net, (failing.SERVER6, SERVER), 7504) == [errno.ENETUNREACH, errno.ECONNREFUSED]
    assert connect_errors(net, ("::1", "127.0.0.1"), 7505) == [errno.ECONNREFUSED] * 2
    running.wait_for(lambda: all(about(running.findings, port) for port in (7503, 7504, 7505)), 30)
    running.stop()

    found = causes(running.findings, range(7501, 7505))
    assert found == {7501: [], 7502: [], 7503: [("no-route", None)], 7504: [("no-socket", "no-listener")]}
    [lacking] = about(running.findings, 7503)
    assert "ip -6 " in lacking["check"].replace("-n client ", "")
    assert "127.0.0.1:7505" in json.dumps(running.findings)


@pytest.mark.quick_on()
def test_a_drop_that_was_excused_is_told_once_a_client_has_no_other_way(net, watch):
    running = watch()
    listener = net.client.bound("127.0.0.1", 7510, socket.SOCK_STREAM)
    listener.listen()
    assert connect_errors(net, ("::1", "127.0.0.1"), 7510) == [errno.ECONNREFUSED, 0]
    running.wait_for(lambda: running.metric("pktrace_harmless_connection_failures_total") == 1)
    assert not running.findings

    running.wait_for(lambda: connect_errors(net, ("::1",), 7510) and running.findings, 30)
    running.stop()
    assert [(each["cause"], each["netns"]) for each in running.findings] == [("no-socket", "client")]
    assert "[::1]:7510" in running.findings[0]["headline"]


@pytest.mark.quick_on()
def test_a_udp_connect_without_a_route_is_named_unless_it_only_tests_the_route(net, watch):
    net.client.run("ip route del default")
    running = watch()
    for port in (0, 443, 53):
        assert connect_errors(net, ("10.0.2.9",), port, socket.SOCK_DGRAM) == [errno.ENETUNREACH]
    resolver = net.client.socket()
    resolver.setblocking(False)
    assert resolver.connect_ex((SERVER, 53)) == errno.ENETUNREACH
    found = running.finding(f"{SERVER}:53")
    running.stop()

    assert (found["cause"], found["netns"]) == ("no-route", "client")
    assert len(running.findings) == 1 and "10.0.2.9" not in json.dumps(running.records)


@pytest.mark.quick_on()
def test_an_answer_that_comes_after_its_client_gave_up_is_not_blamed(net, watch):
    net.warm_up()
    failing.listening(net, 7520)
    net.server.run("tc qdisc add dev eth0 root netem delay 2500ms")
    running = watch(ONLY_CLIENT)
    with failing.stream(net.client) as client:
        client.settimeout(1.5)
        with pytest.raises(socket.timeout):
            client.connect((SERVER, 7520))
    running.wait_for(lambda: running.findings and running.metric("pktrace_harmless_drops_total"))
    running.stop()

    assert causes(running.findings, [7520]) == {7520: [("unanswered", None)]}
