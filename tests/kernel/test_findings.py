"""Faults without a drop, and healthy traffic that looks like them. They share one trace, a port each.

The pauses here are the faults themselves.
"""

import contextlib
import errno
import itertools
import json
import select
import socket
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from socket import IPPROTO_TCP, SO_LINGER, SOCK_STREAM, SOL_SOCKET

import pytest

from tests.kernel import keeping
from tests.kernel.answers import SERVER, connect
from tests.kernel.outside import FAR, Outside, with_ttl
from tests.kernel.pasting import assert_check_works
from tests.kernel.support import on_one_cpu, pktrace, tracing

pytestmark = pytest.mark.quick_on("7.3", "6.1")  # a default back end, and the module
PAUSE = 4
ABORT = (SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
IP_TRANSPARENT = 19
RESOLVER = "/etc/resolv.conf"
SCENARIOS = {}


def scenario(outcome, cause=None, *words, note=None):
    """`cause` is that of its one finding, with the subcause after a slash; None if it is healthy."""

    def register(play):
        SCENARIOS[play.__name__] = (7000 + len(SCENARIOS), play, outcome, cause, words, note)
        return play

    return register


def assert_fails(error, call, *arguments):
    with pytest.raises(OSError, match=f"Errno {error}"):
        call(*arguments)


def connected(net, port, *, namespace=None, address=SERVER):
    listener = (namespace or net.server).bound(address, port, SOCK_STREAM)
    listener.listen()
    client = net.client.socket(kind=SOCK_STREAM)
    client.connect((address, port))
    server = listener.accept()[0]
    net.kept.append(server)
    return client, server


def afar(net, port):
    return connected(net, port, namespace=net.far, address=FAR)


def exchange(client, server, size=2, pause=0):
    client.sendall(b"?")
    server.recv(1)
    time.sleep(pause)
    server.sendall(b"x" * size)
    server.shutdown(socket.SHUT_WR)
    while client.recv(65536):
        pass
    client.close()
    assert not server.recv(1)


@scenario("reset", "reset/unread", "python", "server", "without reading")
def the_server_closes_without_reading(net, port):
    client, server = connected(net, port)
    client.send(b"?")
    select.select([server], [], [])
    server.close()
    assert_fails(errno.ECONNRESET, client.recv, 1)


@scenario("reset", "reset/application", "python", "server", "SO_LINGER")
def the_server_aborts(net, port):
    client, server = connected(net, port)
    client.send(b"?")
    server.recv(1)
    server.setsockopt(*ABORT)
    server.close()
    assert_fails(errno.ECONNRESET, client.recv, 1)


@scenario("reset", "reset/keepalive", "kernel in client", "keepalives")
def the_peer_vanishes_from_an_idle_connection(net, port):
    client, _ = afar(net, port)
    net.outside.faults[port] = lambda _packet: None
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        client.setsockopt(IPPROTO_TCP, option, 1)
    client.setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    assert_fails(errno.ETIMEDOUT, client.recv, 1)


@scenario("reset", "reset/middlebox", "TTL 250")
def a_reset_comes_from_nearer_than_the_peer(net, port):
    client, server = afar(net, port)
    client.send(b"?")
    server.recv(1)
    net.outside.faults[port] = lambda packet: with_ttl(packet, 250) if packet[33] & 4 else packet
    server.setsockopt(*ABORT)
    server.close()
    assert_fails(errno.ECONNRESET, client.recv, 1)


@scenario("refused", "refused/remote", FAR, "nothing listens")
def nothing_listens_afar(net, port):
    assert_fails(errno.ECONNREFUSED, net.client.socket(kind=SOCK_STREAM).connect, (FAR, port))


@scenario("never-connected", "icmp-error/host-prohibited", FAR)
def a_firewall_afar_rejects(net, port):
    net.far.nft(
        f"table ip t{port} {{ chain c {{ type filter hook input priority 0; "
        f"tcp dport {port} reject with icmp type host-prohibited; }}; }}"
    )
    assert_fails(errno.EHOSTUNREACH, net.client.socket(kind=SOCK_STREAM).connect, (FAR, port))


@scenario("never-connected", "unanswered", "left client through wan0")
def a_syn_leaves_and_nothing_comes_back(net, port):
    net.outside.faults[port] = lambda _packet: None
    connect(net.client, FAR, port)
    time.sleep(PAUSE)


def too_large(packet):
    return packet if len(packet) <= 1300 else None


@scenario("stalled", "full-size-stall", "MTU", "never acknowledged")
def an_upload_meets_a_black_hole(net, port):
    net.outside.faults[port] = too_large
    client, _ = afar(net, port)
    client.send(b"x" * 2896)
    time.sleep(PAUSE)


@scenario("stalled", "full-size-stall", "MTU", "never came")
def a_download_meets_a_black_hole(net, port):
    net.outside.faults[port] = too_large
    _, server = afar(net, port)
    server.setsockopt(IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.send(b"x" * 3000)
    time.sleep(PAUSE)


@scenario("stalled", "stalled", "never acknowledged")
def the_peer_vanishes_from_a_busy_connection(net, port):
    client, _ = afar(net, port)
    net.outside.faults[port] = lambda _packet: None
    client.send(b"?")
    time.sleep(PAUSE)


@scenario("completed", "delay/application", "python", "server", "to reply")
def the_application_is_slow(net, port):
    exchange(*connected(net, port), pause=PAUSE)


@scenario("completed", "delay/application", "acknowledged")
def an_application_afar_is_slow(net, port):
    exchange(*afar(net, port), pause=PAUSE)


@scenario("open", "delay/socket", "python", "server")
def a_datagram_is_read_late(net, port):
    receiver = net.server.bound(SERVER, port)
    net.client.send(SERVER, port)
    time.sleep(PAUSE)
    receiver.recv(100)


@scenario("open", "delay/neighbour", "right", "router")
def the_first_arp_request_is_not_answered(net, port):
    net.router.sysctl("net.ipv4.neigh.right.mcast_solicit", 30)  # a busy guest takes over 3 s to run `ip`
    receiver = net.server.bound("0.0.0.0", port)
    net.client.send("10.0.2.77", port)
    net.server.run("sleep 0.5; ip address add 10.0.2.77/24 dev eth0")
    receiver.recv(100)


@scenario("completed", None, "eth0", "direct", note="asymmetric-route")
def the_replies_take_a_short_cut(net, port):
    net.client.run(
        "ip link add direct up type veth peer name direct netns server; ip address add 10.0.8.1/24 dev direct"
    )
    net.server.run(
        f"""ip link set direct up; ip address add 10.0.8.2/24 dev direct
        ip route add default via 10.0.8.1 table 8; ip rule add sport {port} table 8"""
    )
    exchange(*connected(net, port))


@scenario("completed")
def a_download_goes_well(net, port):
    with on_one_cpu():
        client, server = connected(net, port)
        exchange(client, server, size=30_000)


@scenario("completed")
def the_server_replies_to_a_client_that_has_closed_its_half(net, port):
    client, server = connected(net, port)
    client.shutdown(socket.SHUT_WR)
    assert not server.recv(1)
    server.send(b"ok")
    client.recv(2)
    server.close()
    assert not client.recv(1)


@scenario("completed")
def a_client_that_has_closed_its_half_echoes_congestion(net, port):
    """The server's kernel discards each of those ACKs once it has used it."""
    net.server.run("ip address add 10.0.2.89/24 dev eth0")
    net.client.run("ip route add 10.0.2.89 via 10.0.1.1 features ecn")
    net.router.nft(
        f"table ip t{port} {{ chain c {{ type filter hook forward priority 0; "
        f"tcp sport {port} ip ecn ect0 ip ecn set ce; }}; }}"
    )
    client, server = connected(net, port, address="10.0.2.89")
    client.shutdown(socket.SHUT_WR)
    assert not server.recv(1)
    for _ in range(3):
        server.send(b"ok")
        client.recv(2)
    server.close()
    assert not client.recv(1)


@scenario("completed", None, "1300", note="too-big")
def path_mtu_discovery_works(net, port):
    net.server.run("ip address add 10.0.2.88/24 dev eth0")
    net.router.run("ip route add 10.0.2.88 dev right mtu lock 1300")
    client, server = connected(net, port, address="10.0.2.88")
    exchange(server, client, size=6000)


@scenario("reset")
def a_health_check_only_connects(net, port):
    client, _ = connected(net, port)
    client.setsockopt(*ABORT)
    client.close()


@scenario("open")
def syslog_gets_no_reply(net, port):
    net.far.bound(FAR, port)
    net.client.send(FAR, port)


def transparent_proxy(net, port):
    """It takes what the client sends to the server's port."""
    net.router.nft(
        f"table ip t{port} {{ chain c {{ type filter hook prerouting priority -150; "
        f"iifname left tcp dport {port} meta mark set 1 tproxy to 127.0.0.1:{port + 1000}; }}; }}"
    )
    proxy = net.router.socket(kind=SOCK_STREAM)
    proxy.setsockopt(socket.IPPROTO_IP, IP_TRANSPARENT, 1)
    proxy.bind(("127.0.0.1", port + 1000))
    proxy.listen()
    client = net.client.socket(kind=SOCK_STREAM)
    client.connect((SERVER, port))
    client.send(b"?")
    return client, proxy


@scenario("unanswered", "unanswered/request", "python in router")
def a_transparent_proxy_reads_the_request_and_hangs(net, port):
    client, proxy = transparent_proxy(net, port)
    net.kept.append(taken := proxy.accept()[0])
    taken.recv(1)
    time.sleep(PAUSE)
    client.close()
    time.sleep(PAUSE / 2)


@scenario("open", "delay/socket", "router")
def a_transparent_proxy_never_accepts(net, port):
    transparent_proxy(net, port)
    time.sleep(PAUSE)


@scenario("completed")
def a_log_line_gets_no_reply(net, port):
    client, server = connected(net, port)
    client.send(b"line")
    server.recv(4)
    time.sleep(PAUSE / 2)
    client.close()
    assert not server.recv(1)
    server.close()


@scenario("stalled", "stalled", "never acknowledged")
def a_connection_times_out_after_one_retransmission(net, port):
    client, _ = afar(net, port)
    net.outside.faults[port] = lambda _packet: None
    client.setsockopt(IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 100)
    client.send(b"?")
    assert_fails(errno.ETIMEDOUT, client.recv, 1)
    time.sleep(PAUSE)


@scenario("completed", "unanswered/at-first", "had to be repeated", "wan0")
def the_first_syns_are_lost_afar(net, port):
    lost = iter(range(3))
    net.outside.faults[port] = lambda packet: packet if next(lost, None) is None else None
    exchange(*afar(net, port))


@scenario("reset", None, "after the server had replied", note="reset/application")
def a_client_aborts_once_it_has_its_reply(net, port):
    client, server = connected(net, port)
    client.send(b"?")
    server.send(server.recv(1))
    client.recv(1)
    client.setsockopt(*ABORT)
    client.close()


@scenario("reset", "reset/application", "python in client")
def a_client_aborts_without_its_second_reply(net, port):
    client, server = connected(net, port)
    for is_answered in (True, False):
        client.send(b"?")
        server.recv(1)
        server.send(b"!" * is_answered)
        client.recv(is_answered)
    time.sleep(PAUSE / 2)
    client.setsockopt(*ABORT)
    client.close()


@scenario("completed", "unseen-loss/inbound", FAR, "before it reached wan0", "no drops or errors")
def a_download_loses_segments_before_they_get_here(net, port):
    """The trace never sees the originals, as a router behind the loss does not."""
    seqs, net.lost_again = [], 0

    def lose_every_twelfth(packet):
        if len(packet) <= 1000:
            return packet
        is_lost = len(seqs) % 12 == 5
        net.lost_again += is_lost and packet[24:28] in seqs
        seqs.append(packet[24:28])
        return None if is_lost else packet

    client, server = afar(net, port)
    net.outside.faults[port] = lose_every_twelfth
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (server.sendall(bytes(150_000)), server.shutdown(socket.SHUT_WR)))
        while client.recv(65536):
            pass
    client.close()
    assert not server.recv(1)
    net.resent = struct.unpack_from("I", server.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 104), 100)[0]


def question(name, number):
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    return struct.pack(">6H", number, 0x100, 1, 0, 0, 0) + labels + b"\0\0\x1c\0\x01"


def look_up_names(net):
    """Over one socket, so that only their ids tie the answers to the queries."""
    server, client = net.server.bound("fd00:2::2", 53), net.client.socket(socket.AF_INET6)
    results = {"db.corp.test": 3, "db.test": 0, "typo.test": 3, "broken.test": 2}
    results |= {"api.bad.example": 3, "api.good.example": 0, "wiki.lab.one": 3, "wiki.office.two": 0}
    for number, name in enumerate(results):
        client.sendto(question(name, number), ("fd00:2::2", 53))
    queries = [server.recvfrom(512) for _ in results]
    for (query, sender), result in reversed(list(zip(queries, results.values()))):
        server.sendto(query[:2] + bytes([0x81, result]) + query[4:] + b"SECRET", sender)
        client.recv(512)
    net.outside.faults[53] = lambda _packet: None
    net.client.send(FAR, 53, question("lost.test", 9))
    net.client.run("ping -q -c2 -i0.2 -W1 10.0.7.9", check=False)
    net.server.run(
        """ip address add 10.0.2.66/24 dev eth0; ip link add void up type dummy
        ip route add default dev void table 9; ip rule add from 10.0.2.66 to 10.0.1.2 table 9"""
    )
    net.client.run("ping -q -c1 -W1 10.0.2.66", check=False)


@pytest.fixture(scope="module")
def recording(module_net, tmp_path_factory):
    net, path = module_net, tmp_path_factory.mktemp("findings") / "all.pktrace"
    subprocess.run(["modprobe", "-a", "nft_reject_ipv4", "nft_tproxy", "dummy"], check=True)
    net.far, net.kept = net.add("far"), []
    net.warm_up(SERVER, "fd00:2::2")
    net.router.run("ip rule add fwmark 1 table 100; ip route add local default dev lo table 100")
    resolver = path.with_name("resolv.conf")
    resolver.write_text("search lab.one office.two\n")
    subprocess.run(["mount", "--bind", resolver, RESOLVER], check=True)
    with contextlib.closing(Outside(net.client, net.far)) as net.outside:
        with tracing('netns != "far"', "-q", "-w", path) as net.trace, ThreadPoolExecutor(5) as pool:
            look_up_names(net)
            for played in [pool.submit(play, net, port) for port, play, *_ in SCENARIOS.values()]:
                played.result()
            net.live = [each for each in net.trace.records if each["type"] == "finding-update"]
        subprocess.run(["umount", RESOLVER], check=True)
        for each in net.kept:
            each.close()
    net.client.run("ip tuntap add wan0 mode tun")  # it went with its program, and checks name it
    keeping.offer(path, "faults_without_a_drop")
    return path


def report(recording, *options):
    records = [
        json.loads(line)
        for line in pktrace("report", recording, "--json", "--brief", *options).stdout.splitlines()
    ]
    conversations = [each for each in records if each["type"] == "conversation"]
    for each, kind in itertools.product(conversations, ("finding", "note")):
        each[f"{kind}s"] = [it for it in records if it["type"] == kind and each["id"] in it["conversations"]]
    return conversations


@pytest.fixture(scope="module")
def conversations(recording):
    return report(recording)


def causes(conversation, of="findings"):
    return ["/".join(filter(None, (each["cause"], each["subcause"]))) for each in conversation[of]]


def its_data_may_lack_hops(recording, port):
    lines = pktrace("report", recording, "--json", "-f", f"tcp dst port {port}").stdout.splitlines()
    packets = [each for each in map(json.loads, lines) if each["type"] == "packet"]
    [data, *_] = [each for each in packets if each["headers"]["payload_length"]]
    return not data["complete"]


@pytest.mark.recorded
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_conversation_has_its_outcome_and_its_one_finding(recording, conversations, name):
    port, _, outcome, cause, words, note = SCENARIOS[name]
    if cause == "reset/unread" and its_data_may_lack_hops(recording, port):
        # The skipped probe may have been the read, so it must give both.
        cause, words = "reset/application", ("python", "server", "with data unread, or aborted")
    [conversation] = [each for each in conversations if each["flow"]["dport"] == port]

    assert (conversation["outcome"], causes(conversation)) == (outcome, [cause] if cause else []), [
        each["explanation"] for each in conversation["findings"]
    ]
    assert not note or causes(conversation, "notes") == [note], conversation
    for finding in conversation["findings"] + (conversation["notes"] if note else []):
        assert all(word in f"{finding['headline']} {finding['explanation']}" for word in words), finding
        assert_check_works(finding)


def test_each_lookup_has_its_own_result_and_a_search_domain_is_no_fault(conversations, recording):
    lookups = {
        each["dns"]["name"]: (each["dns"]["type"], each["dns"]["result"], causes(each))
        for each in conversations
        if each["dns"]
    }

    assert lookups == {
        "db.corp.test": ("AAAA", "NXDOMAIN", []),
        "db.test": ("AAAA", "NOERROR", []),
        "typo.test": ("AAAA", "NXDOMAIN", ["dns-error/nxdomain"]),
        "broken.test": ("AAAA", "SERVFAIL", ["dns-error/servfail"]),
        "api.bad.example": ("AAAA", "NXDOMAIN", ["dns-error/nxdomain"]),
        "api.good.example": ("AAAA", "NOERROR", []),
        "wiki.lab.one": ("AAAA", "NXDOMAIN", []),  # only the host's answer shows that
        "wiki.office.two": ("AAAA", "NOERROR", []),
        "lost.test": ("AAAA", None, ["unanswered"]),
    }
    assert b"broken" in recording.read_bytes() and b"SECRET" not in recording.read_bytes()


def test_retransmissions_are_counted_as_their_sender_counts_them(conversations, module_net):
    port = SCENARIOS["a_download_loses_segments_before_they_get_here"][0]
    [download] = [each for each in conversations if each["flow"]["dport"] == port]

    assert download["bytes"] == [0, 150_000]
    # One that is lost again never gets here.
    resent, lost_again = module_net.resent, module_net.lost_again
    unseen = max(lost_again, resent // 12 + 1)
    assert 5 < resent - unseen <= download["retransmissions"] <= resent, lost_again


def test_an_ack_that_echoes_congestion_is_delivered(recording):
    port = SCENARIOS["a_client_that_has_closed_its_half_echoes_congestion"][0]
    lines = pktrace(
        "report", recording, "--json", f"tcp dst port {port} and tcp[13] == 0x50"
    ).stdout.splitlines()

    assert {each["verdict"]["kind"] for each in map(json.loads, lines) if each["type"] == "packet"} == {
        "delivered"
    }


def test_a_ping_whose_reply_goes_astray_is_unanswered(conversations):
    [ping] = [each for each in conversations if each["flow"]["dst"] == "10.0.2.66"]

    assert (ping["outcome"], causes(ping)) == ("unanswered", ["unanswered/reply-astray"])
    assert "left server through void" in ping["findings"][0]["explanation"]


def test_a_finding_comes_out_while_the_trace_goes_on_and_keeps_its_id(recording, module_net):
    final = {each["id"]: each["cause"] for each in module_net.trace.records if each["type"] == "finding"}
    live = {each["id"]: each["cause"] for each in module_net.live}

    assert {"reset", "dns-error", "unanswered", "stalled"} <= set(live.values())
    retracted = [
        each for each in module_net.trace.records if each.get("superseded_by") or each.get("withdrawn")
    ]
    assert live.items() - final.items() == {(each["id"], each["cause"]) for each in retracted}
    assert not [each for each in retracted if each.get("withdrawn")]


def test_silence_is_a_finding_only_if_the_filter_would_show_the_reply(conversations, recording):
    def of_the_ping(found):
        [ping] = [each for each in found if each["flow"]["dst"] == "10.0.7.9"]
        return ping["outcome"], causes(ping)

    assert of_the_ping(conversations) == ("unanswered", ["unanswered"])
    assert of_the_ping(report(recording, "dst host 10.0.7.9")) == ("open", [])


@pytest.mark.quick_on("6.1")
def test_the_name_in_a_query_can_be_kept_out(module_net):
    with tracing("--no-dns-names", "udp port 53") as trace:
        module_net.client.send(SERVER, 53, question("private.test", 1))
        [query] = trace.wait_for(lambda _: trace.matched)

    assert query["headers"]["dns"] == {
        "id": 1,
        "name": None,
        "type": None,
        "result": None,
        "answers": 0,
    }
    assert b"private".hex() not in json.dumps(trace.records)
