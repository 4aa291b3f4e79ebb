"""`kubectl pktrace` and the DaemonSet on a real node, in a guest: `./check field kubernetes 6.12`."""

import contextlib
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from pktrace.version import VERSION
from tests.field.cluster import HEALTHY, LAB, TOOLS, WITHOUT_PODS, WRONG_PORT, running, until

IMAGE = f"localhost/pktrace:{VERSION}"
KEPT = LAB / "field/kubernetes"
STATE = Path("/run/cluster")
KUBELET_PORT = 10250
ENV = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}:{TOOLS}:{os.environ['PATH']}",
    "KUBECONFIG": str(STATE / "user"),  # who has only the Role of the docs
    "PKTRACE_IMAGE": IMAGE,
}


def patiently(condition, seconds=300):
    return until(condition, seconds, pause=3)


def items(path):
    """Straight from the API server, because kubectl takes seconds to start under emulation."""
    settings = json.loads((STATE / "admin").read_text())
    token, server = settings["users"][0]["user"]["token"], settings["clusters"][0]["cluster"]["server"]
    request = urllib.request.Request(server + path, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(
        request, context=ssl.create_default_context(cafile=STATE / "tls.crt")
    ) as answer:
        return json.load(answer)["items"]


def leftovers():
    """The Jobs and their pods."""
    chosen = "?labelSelector=app.kubernetes.io/name=pktrace"
    return {
        each["metadata"]["name"]
        for path in ("/apis/batch/v1/jobs", "/api/v1/pods")
        for each in items(path + chosen)
    }


def get(url):
    return subprocess.run(["curl", "-sm", "10", url], capture_output=True, text=True).stdout


def tracing_programs():
    programs = json.loads(subprocess.check_output(["bpftool", "-j", "prog"]))
    return [each for each in programs if each["type"] in ("raw_tracepoint", "kprobe", "tracing")]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    shutil.copytree(os.environ["PKTRACE_CLUSTER"], STATE)
    os.environ["LOGS"] = str(KEPT)
    with running("node", STATE, os.environ["PKTRACE_ARCHIVE"]) as started:
        patiently(lambda: all(each["status"]["phase"] == "Running" for each in items("/api/v1/pods")))
        patiently(lambda: "shop/search ->" in subprocess.check_output("iptables-save", text=True), 90)
        patiently(lambda: get(f"http://{HEALTHY}/") == "hello\n", 60)
        yield started


@pytest.fixture(scope="module")
def addresses(cluster):
    return {
        each["metadata"]["name"]: each["status"]["podIP"] for each in items("/api/v1/namespaces/shop/pods")
    }


@contextlib.contextmanager
def started(name, *arguments, ready=None, env=ENV):
    """Its output is kept as NAME.out and NAME.err."""
    command = ["kubectl", "pktrace", "-n", "pktrace", *(["--ready-file", ready] if ready else []), *arguments]
    with (KEPT / f"{name}.out").open("w") as out, (KEPT / f"{name}.err").open("w") as err:
        process = subprocess.Popen(command, env=env, stdout=out, stderr=err, start_new_session=True)
    try:
        if ready:
            until(lambda: ready.exists() or process.poll() is not None, 400)
            assert ready.exists(), said(name)
        yield process
    finally:
        process.kill()
        process.wait()


def said(name, stream="err"):
    return (KEPT / f"{name}.{stream}").read_text()


def run(name, *arguments):
    with started(name, *arguments) as process:
        return process.wait(400)


def in_the_client(script):
    return [
        "kubectl",
        f"--kubeconfig={STATE}/admin",
        "exec",
        "-n",
        "shop",
        "client",
        "--",
        "sh",
        "-c",
        script,
    ]


def reported(recording, *options):
    return subprocess.check_output(["pktrace", "report", recording, *options], env=ENV, text=True)


@pytest.fixture(scope="module")
def abandoned(cluster, tmp_path_factory):
    """The Job and the running pod of a pktrace that was killed just before its stream would have started."""
    folder = tmp_path_factory.mktemp("slow")
    script = f'case " $* " in *" exec "*) touch {folder}/exec; exec cat > /dev/null; esac'
    (folder / "kubectl").write_text(f'#!/bin/sh\n{script}\nexec {TOOLS}/kubectl "$@"\n')
    (folder / "kubectl").chmod(0o755)
    with started("abandoned", "--node", "node1", env={**ENV, "PATH": f"{folder}:{ENV['PATH']}"}) as process:
        until(lambda: (folder / "exec").exists() or process.poll() is not None, 400)
        assert process.poll() is None, said("abandoned")
    return leftovers()


def test_a_pod_is_there_before_its_stream(abandoned):
    """First, so that the other tests run while it waits for its end."""
    assert len(abandoned) == 2


@pytest.fixture(scope="module")
def shopping(cluster):
    """The client asks each service once."""
    script = "; ".join(f"wget -qO- http://{each}/" for each in (HEALTHY, WITHOUT_PODS, WRONG_PORT)) + "; true"
    recording, before = KEPT / "shop.pktrace", leftovers()
    options = ("--pod", "shop/client", "tcp port 80", "-w", recording)
    assert run("shop", *options, "--", *in_the_client(script)) == 0, said("shop")
    assert not [each for each in items("/apis/batch/v1/jobs") if each["metadata"]["name"] not in before]
    return [json.loads(line) for line in reported(recording, "--json").splitlines()]


def about(records, address):
    """The conversation with that address, and its findings."""
    [talk] = [each for each in records if each["type"] == "conversation" and each["flow"]["dst"] == address]
    return talk, [
        each for each in records if each["type"] == "finding" and talk["id"] in each["conversations"]
    ]


def test_a_healthy_service_has_no_finding(shopping, addresses):
    talk, findings = about(shopping, HEALTHY)
    assert (talk["outcome"], findings, shopping[0]["host"], shopping[-1]["findings"]) == (
        "completed",
        [],
        "node1",
        2,
    )
    assert talk["names"] == {
        addresses["client"]: {"kind": "pod", "name": "shop/client", "node": "node1"},
        HEALTHY: {"kind": "service", "name": "shop/front", "node": ""},
        addresses["web"]: {"kind": "pod", "name": "shop/web", "node": "node1"},
    }


def test_a_service_with_no_endpoints(shopping):
    talk, [finding] = about(shopping, WITHOUT_PODS)
    assert (talk["outcome"], finding["cause"]) == ("refused", "firewall-rule")
    assert f"{WITHOUT_PODS}:80 (service shop/cart)" in finding["headline"]
    assert (
        "shop/cart has no ready endpoints: its selector app=cart picks no running pod"
        in finding["explanation"]
    )


def test_a_service_whose_target_port_is_wrong(shopping):
    talk, [finding] = about(shopping, WRONG_PORT)
    assert (talk["outcome"], finding["cause"], finding["netns"]) == ("refused", "no-socket", "shop/web")
    assert "shop/search sends its port 80 to the targetPort 9090" in finding["explanation"]
    assert "the only open port is 8080" in finding["explanation"]


def test_the_recording_has_the_names_that_the_live_trace_showed(shopping):
    live = said("shop", "out").replace("hello\n", "")
    assert "pod shop/client > service shop/front" in live
    assert reported(KEPT / "shop.pktrace") == live


def test_a_pod_survives_an_injected_loss():
    command = ["kubectl", "pktrace", "fault", "-n", "pktrace", "--pod", "shop/client", "tcp src port 80"]
    command += ["--drop", "1", "--light", "--expect", "1 dropped:injected", "--expect", "no-findings"]
    command += ["--", *in_the_client(f"wget -qO- http://{HEALTHY}/")]
    result = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=400)

    assert result.returncode == 0 and "hello\n" in result.stdout, result.stdout + result.stderr


def carrying_connections():
    """By who is at their ends, as `ss` sees it. The kubelet has an unused one to the runtime too."""
    names, received = {}, {}
    for row in subprocess.check_output(["ss", "-HOtnpi", "state", "established"], text=True).splitlines():
        ports = frozenset(int(end.rpartition(":")[2]) for end in row.split()[2:4])
        names.setdefault(ports, set()).update(re.findall(r'\("([^"]+)"', row))
        received[ports] = max([received.get(ports, 0), *map(int, re.findall(r"bytes_received:(\d+)", row))])
    return {
        ports
        for ports, its in names.items()
        if (KUBELET_PORT in ports or "kubectl" in its or its == {"kubelet", "containerd"})
        and received[ports] > 100_000
    }


def test_with_no_filter_only_the_carrying_connections_are_left_out_and_ctrl_c_ends_it(tmp_path):
    with started("all", "--node", "node1", "--light", "--json", ready=tmp_path / "ready") as process:
        carriers = carrying_connections()
        get(f"http://{HEALTHY}/")
        items("/api/v1/nodes")
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(300) == 0, said("all")
    records = [json.loads(line) for line in said("all", "out").splitlines()]
    flows = [each["flow"] for each in records if each["type"] == "packet" and each["flow"]]
    [notice] = [each["text"] for each in records if each["type"] == "notice" and "carry" in each["text"]]

    assert len(carriers) == 3
    assert {frozenset(map(int, pair)) for pair in re.findall(r"(\d+) > (\d+)", notice)} == carriers
    assert not carriers & {frozenset((flow["sport"], flow["dport"])) for flow in flows}
    assert {HEALTHY, "127.0.0.1"} <= {flow["dst"] for flow in flows}
    assert records[-1]["stop_reason"] == "signal"


def test_after_sigkill_the_probes_the_pod_and_the_job_go_away(tmp_path):
    before = leftovers()
    with started("killed", "--node", "node1", "--light", "icmp", ready=tmp_path / "ready"):
        its = leftovers() - before
        assert len(its) == 2
        assert tracing_programs()
    patiently(lambda: not tracing_programs(), 60)
    patiently(lambda: not its & leftovers(), 110)  # sooner than a lack of heartbeats would


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("unpullable", "127.0.0.1:1/pktrace:1", "cannot pull the image 127.0.0.1:1/pktrace:1"),
        ("foreign", "localhost/box:1", "cannot run the image localhost/box:1"),
    ],
)
def test_a_bad_image_is_named_and_nothing_stays(name, image, message):
    before = leftovers()
    assert run(name, "--node", "node1", "--image", image) == 3
    assert message in said(name)
    patiently(lambda: leftovers() <= before, 100)


def test_the_daemonset_explains_and_counts_drops_without_being_privileged(cluster, addresses):
    manifest = subprocess.check_output(["pktrace", "watch", "--daemonset", "--json"], env=ENV, text=True)
    cluster.kubectl("create", "-n", "pktrace", "--validate=false", "-f-", given=manifest)

    def running_pods():
        pods = items("/api/v1/pods?labelSelector=app.kubernetes.io/name=pktrace-watch")
        return [each for each in pods if each["status"]["phase"] == "Running"]

    def findings():
        for address in (WITHOUT_PODS, WRONG_PORT):
            get(f"http://{address}/")
        log = "".join(path.read_text() for path in Path("/var/log/pods").glob("*pktrace-watch*/watch/*.log"))
        (KEPT / "daemonset.out").write_text(log)
        records = map(json.loads, re.findall(r" stdout F (.*)\n", log))
        found = {each["cause"]: each for each in records if each["type"] == "finding" and each["traced"]}
        return found if {"firewall-rule", "no-socket"} <= found.keys() else None

    [pod] = patiently(running_pods)
    url = f"http://{pod['status']['podIP']}:9464/metrics"
    patiently(lambda: get(url), 120)
    found = patiently(findings, 180)
    patiently(
        lambda: re.search(r'pktrace_drops_total{cause="no-socket",.*netns="shop/web"} [1-9]', get(url)), 60
    )
    (KEPT / "metrics").write_text(metrics := get(url))

    assert "shop/cart has no endpoints" in found["firewall-rule"]["rule"]["text"]
    assert "Nothing listens on TCP port 9090 in shop/web" in found["no-socket"]["explanation"]
    assert "pktrace_failed_traces_total 0.0" in metrics
    assert "privileged" not in pod["spec"]["containers"][0]["securityContext"]
    assert not pod["spec"].get("hostNetwork")
    assert not [each for each in pod["spec"]["volumes"] if "projected" in each]


def test_a_pod_whose_stream_never_started_goes_away(abandoned):
    patiently(lambda: not abandoned & leftovers())
