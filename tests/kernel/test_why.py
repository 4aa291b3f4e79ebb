"""`pktrace why`, from a host that sees nothing beyond its own card.

client -(cable)- far -+- upper -+- last - target
                      +- lower -+
"""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from pktrace.probe.place import Place
from pktrace.why.attempt import TIMED_OUT, Step
from pktrace.why.conclusions import insight_of
from pktrace.why.path import PORTS, ask_the_path
from tests.kernel.outside import FAR, Outside
from tests.kernel.support import pktrace

pytestmark = pytest.mark.quick_on("7.3")
TARGET, TARGET6, PORT = "10.8.5.2", "fd08:5::2", 8080
UPPER, LOWER = "10.8.1.2", "10.8.2.2"
LINKS = [("far", "upper"), ("far", "lower"), ("upper", "last"), ("lower", "last"), ("last", "target")]
LINKS += [("router", "far")]  # for IPv6, which the cable does not carry
ROUTES = {
    "router": "route add {net}5{any} via {net}6{host}2",
    "far": "route add {net}5{any} nexthop via {net}1{host}2 nexthop via {net}2{host}2",
    "upper": "route add {net}5{any} via {net}3{host}2\nroute add default via {net}1{host}1",
    "lower": "route add {net}5{any} via {net}4{host}2\nroute add default via {net}2{host}1",
    "last": "route add default via {net}3{host}1",
    "target": "route add default via {net}5{host}1",
}
FAMILIES = {
    "-4": {"net": "10.8.", "any": ".0/24", "host": "."},
    "-6": {"net": "fd08:", "any": "::/64", "host": "::"},
}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        body = bytes(20_000)
        self.send_response(503 if self.path == "/broken" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    address_family, request_queue_size = socket.AF_INET6, 64

    def server_bind(self):
        self.socket.bind(self.server_address)  # without looking its own name up

    def handle_error(self, *_):
        pass


@pytest.fixture(scope="module")
def world(module_net):
    net = module_net
    for name in ("far", "upper", "lower", "last", "target"):
        setattr(net, name, namespace := net.add(name))
        for setting in ("ipv4.ip_forward", "ipv6.conf.all.forwarding", "ipv4.fib_multipath_hash_policy"):
            namespace.sysctl(f"net.{setting}", 1)
        # The tests follow each other more closely than a user's runs do.
        for setting in ("ipv4.icmp_ratelimit", "ipv6.icmp.ratelimit", "ipv6.conf.default.accept_dad"):
            namespace.sysctl(f"net.{setting}", 0)
        namespace.sysctl("net.ipv4.icmp_errors_use_inbound_ifaddr", 1)
    batches = {name: [] for name in ROUTES}
    for number, (one, other) in enumerate(LINKS, 1):
        getattr(net, one).run(f"ip link add {other} type veth peer name {one} netns {other}")
        for host, (name, dev) in enumerate(((one, other), (other, one)), 1):
            batches[name] += [f"address add 10.8.{number}.{host}/24 dev {dev}", f"link set {dev} up"]
            batches[name] += [f"address add fd08:{number}::{host}/64 dev {dev} nodad"]
    for name, lines in batches.items():
        routes = [ROUTES[name].format(**words) for words in FAMILIES.values()]
        getattr(net, name).run("ip -batch -", input="\n".join([*lines, *routes]) + "\n")
    with net.target.entered():
        server = Server(("::", PORT), Site)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with contextlib.closing(Outside(net.client, net.far)):
        net.client.run(f"ip route add 10.8.0.0/16 via {FAR}")
        for namespace, address in ((net.client, TARGET), (net.router, TARGET6)):
            ask(namespace, address)  # so that no neighbour is unknown
        yield net
    server.shutdown()
    server.server_close()


@pytest.fixture
def net(world):
    yield world
    for name in ROUTES:
        getattr(world, name).nft("flush ruleset")


def rule(namespace, hook, text):
    namespace.nft(f"table inet t {{ chain {hook} {{ type filter hook {hook} priority 0; {text}; }}; }}")


def ask(namespace, address=TARGET, port=PORT):
    return ask_the_path(Place(namespace.name, "why").socket, address, port, 30, lambda: False)


def insight(path, step="connect"):
    return insight_of(path, Step(step, "", False, "", 0, path.address, TIMED_OUT))


def test_a_whole_path_shows_nothing(net):
    path = ask(net.client)

    assert [each.kind for each in path.attempts] == ["connected"] * PORTS
    assert (path.routes, path.ping.kind, path.sizes[:2]) == ([], "answered", (1500, 1500))


def test_a_dead_host_is_not_laid_to_the_last_router_that_answers(net):
    rule(net.target, "input", "ip protocol { tcp, icmp } drop")
    for silent in (net.upper, net.lower):
        rule(silent, "output", "icmp type time-exceeded drop")

    found = insight(path := ask(net.client))

    assert [each.sender for each in path.routes[0].hops[:2]] == [FAR, None]
    assert "(hop 3), and nothing further answers. Nor does a ping" in found.text
    assert "drop" not in found.text and found.root_cause is None


def test_a_ping_tells_a_filtered_port_from_a_dead_host(net):
    rule(net.target, "input", f"tcp dport {PORT} drop")

    assert insight(ask(net.client)).root_cause == "port-filtered"


def test_a_reset_from_a_router_is_told_from_the_targets_own(net):
    own = insight(ask(net.client, port=PORT + 1))
    rule(net.far, "forward", f"tcp dport {PORT} reject with tcp reset")
    forged = insight(ask(net.client))

    assert (own.root_cause, "hop 4" in own.text) == (None, True)
    assert (forged.root_cause, "hop 2" in forged.text) == ("refused-on-the-way", True)


@pytest.mark.parametrize(
    ("start", "address", "working", "failing"),
    [("client", TARGET, UPPER, LOWER), ("router", TARGET6, "fd08:1::2", "fd08:2::2")],
)
def test_one_of_two_equal_paths_is_broken(net, start, address, working, failing):
    rule(net.lower, "forward", "meta l4proto tcp drop")

    # All eight ports take the same path once in 128 times.
    paths = (ask(getattr(net, start), address) for _ in range(4))
    path = next(each for each in paths if len({attempt.kind for attempt in each.attempts}) > 1)

    found = insight(path)
    assert found.root_cause == "one-path-broken"
    assert f"fail reach {failing} (hop" in found.text and f"work go through {working}" in found.text


@contextlib.contextmanager
def narrow_last_link(net):
    net.last.run("ip link set target mtu 1372")
    yield
    net.last.run("ip link set target mtu 1500")


@pytest.mark.parametrize("is_silent", [True, False])
def test_the_largest_packet_that_passes_is_found(net, is_silent):
    if is_silent:
        rule(net.last, "output", "icmp type destination-unreachable drop")
    with narrow_last_link(net):
        path = ask(net.client)
    net.client.run("ip route flush cache")

    assert (path.sizes.largest, path.sizes.smallest_lost) == (1372, 1373)
    assert insight(path, "request").root_cause == ("path-mtu" if is_silent else None)


def why(*arguments):
    result = pktrace("why", "--json", "--netns", "client", "--filter-netns", "client", *arguments)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert records and records[-1]["type"] == "summary", result.stderr
    kinds = ("step", "path", "finding")
    return result.returncode, *([each for each in records if each["type"] == kind] for kind in kinds)


@pytest.fixture
def named():
    folder = Path("/etc/netns/client")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hosts").write_text(f"{TARGET} shop.test\n")
    yield "shop.test"
    (folder / "hosts").unlink()


def test_a_site_that_works_is_said_to(net, named):
    code, steps, _, findings = why(f"http://user:secret@{named}:{PORT}/?key=hidden")

    assert (code, findings) == (0, [])
    assert [(each["step"], each["ok"]) for each in steps] == [
        ("name", True),
        ("connect", True),
        ("request", True),
    ]
    assert "20,000 bytes" in steps[2]["text"] and not re.search("secret|hidden", json.dumps(steps))


def test_the_path_joins_the_finding_and_its_own_errors_make_none(net):
    rule(net.target, "input", f"tcp dport {PORT} drop")
    rule(net.far, "prerouting", f"iifname wan0 ip daddr != {TARGET} counter")
    rule(net.far, "forward", "iifname wan0 counter")

    code, [step], [path], [finding] = why(f"{TARGET}:{PORT}")

    assert (code, step["error"], path["ping"]["kind"]) == (1, TIMED_OUT, "answered")
    assert (finding["cause"], finding["root_cause"]) == ("unanswered", "port-filtered")
    assert "(hop 3), and nothing further answers" in finding["explanation"]
    counters = json.loads(net.far.run("nft -j list ruleset"))["nftables"]
    elsewhere, in_all = (
        each["rule"]["expr"][-1]["counter"]["packets"] for each in counters if "rule" in each
    )
    assert elsewhere == 0 and PORTS < in_all < 60


@pytest.mark.long
def test_a_black_hole_is_measured(net):
    rule(net.last, "forward", "meta length > 1372 drop")

    code, steps, _, [finding] = why(f"http://{TARGET}:{PORT}/")

    assert (code, steps[-1]["error"], finding["root_cause"]) == (1, TIMED_OUT, "path-mtu")
    assert "1372" in finding["explanation"]


@pytest.mark.long
def test_a_servers_error_fails_and_has_a_finding(net):
    code, _, paths, [finding] = why(f"http://{TARGET}:{PORT}/broken")

    assert (code, paths, finding["cause"]) == (1, [], "attempt-failed") and "503" in finding["headline"]


@pytest.mark.long
def test_a_fault_on_this_host_needs_no_question_to_the_path(net):
    rule(net.client, "output", f"ip daddr {TARGET} drop")
    try:
        code, _, paths, [finding] = why(TARGET)
    finally:
        net.client.nft("flush ruleset")

    assert (code, paths, finding["cause"]) == (1, [], "firewall-rule")


@pytest.mark.long
def test_it_ends_in_its_time(net):
    rule(net.far, "prerouting", f"ip daddr {TARGET} drop")
    command = [
        sys.executable,
        "-m",
        "pktrace",
        "why",
        "--json",
        "--netns",
        "client",
        "--filter-netns",
        "client",
    ]
    with subprocess.Popen([*command, f"{TARGET}:{PORT}"], stdout=subprocess.PIPE, text=True) as process:
        times = {json.loads(line)["type"]: time.monotonic() for line in process.stdout}

    assert process.returncode == 1 and times["path"] - times["header"] <= 15


def test_a_command_gets_only_its_own_conversations_and_its_exit_code(net):
    code = f"import socket; socket.create_connection(('{TARGET}', {PORT + 1}))"
    bystander = subprocess.Popen(
        ["ip", "netns", "exec", "client", "ping", "-qi0.3", TARGET], stdout=subprocess.DEVNULL
    )
    try:
        result = pktrace(
            *("why", "--json", "--filter-netns", "client", "--"),
            *(
                "ip",
                "netns",
                "exec",
                "client",
                "sh",
                "-c",
                '"$0" -Sc "$1" 2>&-; exit 7',
                sys.executable,
                code,
            ),
        )
    finally:
        bystander.kill()
        bystander.wait()

    records = list(map(json.loads, result.stdout.splitlines()))
    assert result.returncode == 7
    assert [
        (each["flow"]["dport"], each["outcome"]) for each in records if each["type"] == "conversation"
    ] == [(PORT + 1, "refused")]
    assert [each["cause"] for each in records if each["type"] in ("finding", "step", "path")] == ["refused"]
