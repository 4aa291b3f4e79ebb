"""The parts of --kube that need no cluster. tests/field/ has those that do.

samples/shop.pktrace is from the cluster of tests/field/cluster.py on Linux 6.12: the pod `client` asked the
service `front`, which is healthy, `cart`, which selects no pod, and `search`, whose targetPort is wrong.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from pktrace.cli.main import as_kubectl_plugin, main
from pktrace.cli.parser import parse
from pktrace.collect.carriers import BURSTS, carriers_among, find_carriers, notice_of_carriers
from pktrace.collect.request import Fault, Request
from pktrace.errors import CannotTrace
from pktrace.filter.parse import parse as parse_filter
from pktrace.findings.engine import Engine
from pktrace.model import Owner
from pktrace.packets.cluster import Cluster
from pktrace.session.kube.jobs import KEEPER
from pktrace.session.kube.kubectl import Kubectl
from pktrace.session.kube.listing import parse_listing
from pktrace.stream.recording import RecordingReader, RecordingWriter
from pktrace.stream.records import Kind, Names, Record
from tests.unit import builders as b
from tests.unit.stand_ins import TIMEOUT, json_lines, wait_until

SHOP = Path(__file__).with_name("samples") / "shop.pktrace"
# A cluster with any node, on which a pod runs at once.
KUBECTL = """
printf "%s\\n" "$*" >> calls
for word; do case $word in --*) ;; *) verb="$verb $word" ;; esac; done
case $verb in
    " get nodes "*) echo '{"metadata": {"name": "a"},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]}}' ;;
    " create") python3 -c 'import json, subprocess, sys
command = json.load(sys.stdin)["items"][0]["spec"]["template"]["spec"]["containers"][0]["command"]
subprocess.Popen(["sh", "-c", "exec >/dev/null 2>&1; \\"$@\\"; echo $? > pod-ended", "sh", *command])'
        echo '{"metadata": {"namespace": "here"}}' ;;
    " get pods") echo '{"metadata": {"name": "p"}, "spec": {"nodeName": "a"},
        "status": {"containerStatuses": [{"state": {"running": {}}}]}}' ;;
    " get pods,"*) printf 'Pod\\tshop\\tdb\\033[2J\\t\\ta\\t\\tRunning'
        printf '\\t[{"ip":"10.0.2.2"}]\\t\\t\\t\\t\\t\\t\\n' ;;
    " exec p sh") exec sh ;;
esac
"""


@pytest.fixture
def kube(cli):
    cli.program("kubectl", KUBECTL)
    cli.argv += ["--kube", "--node", "a", "--image", "i"]
    return cli


def test_a_trace_has_names_that_stay_text_and_ends_by_deleting_its_job(kube):
    result = kube.run("--context", "c", "-n", "here", "--", "true", plan="dropped")
    calls = (kube.folder / "calls").read_text().splitlines()

    assert (result.returncode, "\x1b" in result.stdout) == (0, False), result.stderr
    assert result.stdout.count(r"10.0.1.2 > pod shop/db\x1b[2J") == 2  # the packet, and its conversation
    assert r"10.0.2.2:80 (pod shop/db\x1b[2J)" in result.stdout
    assert all(call.startswith("--context=c --namespace=here ") for call in calls)
    assert len([call for call in calls if " delete jobs pktrace-" in call]) == 1


def test_the_pod_ends_when_pktrace_is_killed(kube):
    ended = kube.folder / "pod-ended"
    with kube.tracing():
        assert not ended.exists()
    wait_until(lambda: ended.exists() and ended.read_text() == "0\n")


def test_the_pod_ends_if_no_collector_comes(tmp_path):
    keeper = [sys.executable, "-ISc", KEEPER, tmp_path / "fifo", "1"]
    result = subprocess.run(keeper, capture_output=True, text=True, timeout=TIMEOUT)
    assert (result.returncode, result.stderr) == (1, "pktrace never connected\n")


def test_without_kubectl_a_command_can_still_run(cli):
    cli.env["PATH"] = str(cli.folder / "bin")
    words = ("--kube", "--node", "a", "--image", "i")
    refused, excused = cli.run(*words), cli.run(*words, "--best-effort", "--", "/bin/echo", "ran")
    assert (refused.returncode, "kubectl, which cannot be run" in refused.stderr) == (3, True)
    assert (excused.returncode, excused.stdout) == (0, "ran\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kube", "Give --pod NAME or --node NAME"),
        ("--node a", "--node needs --kube"),
        ("--kube --node a --ssh b", "cannot add hosts"),
        ("--kube --node a", "give --image REF or set PKTRACE_IMAGE"),
        ("--kube --image i --node=--all", "is no name of a node"),
        ("--kube --image i --pod a/b/c", "is no name of a pod"),
        ("--kube --node a -A", "Write --pod NAMESPACE/NAME"),
        ("--kube --node a -l app=web", "Name one with --pod"),
        ("watch --daemonset", "give --image REF"),
        ("watch --image i", "--image needs --daemonset"),
        ("watch --daemonset --image i --duration 5", "runs for good"),
    ],
)
def test_a_mistake_is_named_before_the_cluster_is_asked(capfd, monkeypatch, line, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("PKTRACE_IMAGE", raising=False)
    assert main(line.split()) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "namespace", "rest"),
    [
        (["--kube", "-n", "shop", "tcp"], "shop", ["tcp"]),
        (["--kube", "-n=shop"], "shop", []),
        (["--kube", "-nshop"], "shop", []),
        (["--kube", "-nistio-system"], "istio-system", []),
        (["--kube", "-nni", "eth0", "tcp"], None, ["tcp"]),
        (["--kube", "-n", "tcp port 80"], None, ["tcp port 80"]),
        (["--kube", "-nn", "tcp"], None, ["tcp"]),
        (["-n", "tcp"], None, ["tcp"]),
    ],
)
def test_n_is_kubectls_only_before_a_name(words, namespace, rest):
    options = parse(["--pod", "p", *words])
    assert (options.namespace, options.words) == (namespace, rest)


def test_the_plugin_alone_prints_its_help(capfd, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kubectl-pktrace"])
    assert as_kubectl_plugin() == 0
    assert "kubectl pktrace --pod" in capfd.readouterr().out


def test_a_fault_through_kubectl_is_never_made_on_this_machine(monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["kubectl-pktrace", "fault", "udp", "--drop", "1"])
    assert as_kubectl_plugin() == 2
    assert "where in the cluster" in capfd.readouterr().err


def test_a_fault_in_a_pod_is_refused_unless_the_carrying_connections_are_found():
    request = Request(filter=parse_filter("tcp"), fellow_streams=1)
    assert "were not found" in notice_of_carriers(request)
    request.fault = Fault(first=1)
    assert "the filter must leave that out" in notice_of_carriers(request)
    request.lifeline = "/run/lifeline"
    with pytest.raises(CannotTrace, match="could cut them"):
        notice_of_carriers(request)
    request.carriers = [("127.0.0.1", 40000, "127.0.0.1", 10250)]
    assert "40000 > 10250" in notice_of_carriers(request)


@pytest.mark.parametrize(("rise", "found"), [(100, None), (10 * BURSTS[-1], [])])
def test_only_a_connection_that_carried_as_much_as_a_burst_leaves_a_doubt(monkeypatch, rise, found):
    counts = ({("10.0.0.1", 9, "10.0.0.2", 8): (0, rise * turn)} for turn in range(3))
    monkeypatch.setattr("pktrace.kernel.connections.bytes_carried", counts.__next__)
    assert find_carriers(lambda _padding: None, 1) == found


def test_the_carriers_are_found_beside_a_busy_connection_and_an_idle_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        pairs = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(4)]
        first, second, busy, _ = pairs

        def relay(pair, data):
            sender = threading.Thread(target=pair[0].sendall, args=(data,))
            sender.start()
            assert not data or pair[1].recv(len(data), socket.MSG_WAITALL) == data
            sender.join()

        def step(padding):
            relay(first, padding)
            relay(second[::-1], padding)
            relay(busy, os.urandom(BURSTS[-1] // 2))

        found = find_carriers(step, 1)
        expected = [{pair[0].getsockname(), server.getsockname()} for pair in (first, second)]
    for end in (end for pair in pairs for end in pair):
        end.close()
    assert sorted(sorted({each[:2], each[2:]}) for each in found) == sorted(map(sorted, expected))


@pytest.mark.parametrize(("streams", "is_found"), [(2, False), (3, True)])
def test_one_connection_may_carry_the_streams_of_several_nodes(streams, is_found):
    connection = ("10.0.0.1", 40000, "10.0.0.2", 8132)
    counts = [{connection: (0, 3 * sum(BURSTS[:number]))} for number in range(3)]
    assert carriers_among(counts, streams) == [connection] * is_found


def row(kind, name, *, service="", host_network="", phase="", pod="", addresses="", ports="", endpoints=""):
    cells = (
        kind,
        "shop",
        name,
        service,
        "",
        host_network,
        phase,
        pod,
        "",
        addresses,
        ports,
        "",
        endpoints,
        "",
    )
    return "\t".join(cells) + "\n"


def test_a_listing_names_only_addresses_that_are_somebodys_own():
    output = row("Pod", "web", phase="Running", pod='[{"ip":"10.1.0.1"},{"ip":"fd00::1"}]')
    output += row("Pod", "gone", phase="Succeeded", pod='[{"ip":"10.1.0.1"}]')
    output += row("Pod", "agent", phase="Running", host_network="true", pod='[{"ip":"10.7.0.1"}]')
    output += row("Service", "headless", addresses='["None"]') + "damaged\n" + row("Pod", "p", pod="[")
    web = Owner("pod", "shop/web")
    assert parse_listing(output, has_all_endpoints=True) == ({"10.1.0.1": web, "fd00::1": web}, {})


@pytest.mark.parametrize(
    ("endpoints", "is_listed", "state"),
    [
        ("null", True, (False, False)),
        ('[{"conditions":{"ready":false}}]', True, (True, False)),
        ('[{"conditions":{"ready":false}},{}]', True, (True, True)),
        ("null", False, (None, None)),
    ],
)
def test_a_service_lacks_endpoints_only_if_they_were_listed(endpoints, is_listed, state):
    output = row("Service", "s", addresses='["10.96.0.9"]', ports='[{"port":80,"protocol":"TCP"}]')
    output += row("EndpointSlice", "s-x", service="s", endpoints=endpoints)
    service = parse_listing(output, has_all_endpoints=is_listed).services["shop/s"]
    assert (service.has_endpoints, service.has_ready) == state


def test_an_address_that_changed_hands_has_both_names():
    cluster = Cluster()
    for name in ("shop/a", "shop/a", "shop/b"):
        cluster.add(Names(owners={"10.1.0.1": Owner("pod", name, "node1")}))
    assert cluster.owners == {"10.1.0.1": Owner("pod", "shop/a or shop/b")}


def test_a_finding_names_whole_addresses_once():
    targets = [("10.1.0.1", 80), ("10.1.0.1", 81)]
    drops = [
        b.dropped(n, flow=b.WEB._replace(dst=dst, dport=port)) for n, (dst, port) in enumerate(targets, 1)
    ]
    owners = dict.fromkeys(("10.1.0.1", "10.1.0.12"), Owner("pod", "a/b"))

    [finding] = b.play(Engine(), [replace(b.header(), owners=owners), *drops]).conclude(b.summary()).findings

    assert "to 10.1.0.1:80 (pod a/b) and 10.1.0.1:81 was" in finding.headline
    assert finding.names == {"10.1.0.1": Owner("pod", "a/b")}


def findings_with(tmp_path, capfd, change):
    """The sample's explanations, if the listing had said something else of each service."""
    with RecordingReader(str(SHOP)) as reader:
        writer = RecordingWriter(str(tmp_path / "r"), reader.settings)
        for source, record in reader.records():
            names = json.loads(record.payload) if record.kind == Kind.NAMES else {}
            for service in names.get("services", {}).values():
                service[:] = change(*service)
            writer.write(source, Record(record.kind, json.dumps(names).encode()) if names else record)
        writer.finish(reader.outcome)
    assert main(["report", str(tmp_path / "r"), "--json"]) == 0
    records = json_lines(capfd.readouterr().out)
    return {each["cause"]: each["explanation"] for each in records if each["type"] == "finding"}


def test_each_faulty_service_has_its_finding(tmp_path, capfd):
    found = findings_with(tmp_path, capfd, lambda *same: same)
    assert found.keys() == {"firewall-rule", "no-socket"}
    assert "shop/cart has no ready endpoints: its selector app=cart picks no" in found["firewall-rule"]
    assert "shop/search sends its port 80 to the targetPort 9090." in found["no-socket"]
    assert "the only open port is 8080" in found["no-socket"]


@pytest.mark.parametrize(
    ("change", "cause", "sentence"),
    [
        (lambda ports, by, *_: (ports, by, None, None), "firewall-rule", None),
        (lambda ports, by, *_: (ports, by, True, True), "firewall-rule", None),
        (lambda ports, by, *_: (ports, by, True, False), "firewall-rule", "none of the pods"),
        (lambda ports, _, *rest: (ports, "", *rest), "firewall-rule", "It has no selector"),
        (lambda _, *rest: ([["tcp", 81, "81"]], *rest), "firewall-rule", "has no port tcp 80, only tcp 81"),
        (lambda _, *rest: ([["tcp", 80, "http"]], *rest), "no-socket", "http, which is 9090 in that pod"),
        (lambda _, *rest: ([["tcp", 80, "http", True]], *rest), "firewall-rule", "has a port of that name"),
        (lambda _, *rest: ([["tcp", 80, "7"]], *rest), "no-socket", None),
    ],
)
def test_a_service_is_blamed_only_for_what_its_listing_shows(tmp_path, capfd, change, cause, sentence):
    explanation = findings_with(tmp_path, capfd, change)[cause]
    assert sentence in explanation if sentence else "The service" not in explanation


def test_kubectls_log_is_left_out_of_its_complaint(tmp_path, monkeypatch):
    log = "E1225 22:41:07.101 91 memcache.go:265] couldn't get current server API group list"
    (tmp_path / "kubectl").write_text(f'#!/bin/sh\necho "{log}" >&2; echo "it was refused" >&2; exit 1')
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Kubectl().attempt("get") == ("", "it was refused")
