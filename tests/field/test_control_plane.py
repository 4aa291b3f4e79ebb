"""`--kube` against a real API server, controllers and scheduler on loopback: `./check field kubernetes`.

There is no kubelet. A thread runs each pod's command on this machine, `kubectl exec` is a plain shell,
and the collector replays a recording.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pktrace.session.kube.kubectl import Kubectl
from pktrace.session.kube.listing import Lister
from tests.field.cluster import TOOLS, pod, resource, running, service, until
from tests.unit.stand_ins import cli, ended, json_lines, package  # noqa: F401

OURS = ("--all-namespaces", "--selector=app.kubernetes.io/name=pktrace")
CLIENT, SERVER = "10.0.1.2", "10.0.2.2"  # as in the recording
KUBECTL = f"""
case " $* " in
    *" exec "*) [ -n "$REAL_EXEC" ] || {{ export ATTACHED=$ATTACHED-$$; exec ${{RELAY:-sh}}; }} ;;
esac
exec {TOOLS}/kubectl "$@"
"""


def set_status(cluster, kind, name, status, namespace="shop"):
    patch = f"--patch={json.dumps({'status': status})}"
    cluster.kubectl("patch", kind, name, "-n", namespace, "--subresource=status", patch, check=False)


def state_of_container(phase, **state):
    container = {"name": "pktrace", "image": "", "imageID": "", "ready": False, "restartCount": 0}
    return {"phase": phase, "containerStatuses": [{**container, "state": state}]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running("control-plane", tmp_path_factory.mktemp("cluster")) as started:
        started.open_shop()
        for name, ready in (("node1", "True"), ("node2", "True"), ("node3", "False")):
            status = {"conditions": [{"type": "Ready", "status": ready, "message": "the disk is full"}]}
            started.create(resource("Node", name, None, status=status))
        started.create(
            pod("till-0", nodeName="node2"), pod("dns", nodeName="node1"), pod("done", nodeName="node1")
        )
        started.create(service("names", "10.96.0.53", "dns", 53))
        for name, phase, address in (("till-0", "Running", CLIENT), ("dns", "Running", SERVER)):
            set_status(started, "pod", name, {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]})
        set_status(
            started, "pod", "done", {"phase": "Succeeded", "podIP": SERVER, "podIPs": [{"ip": SERVER}]}
        )
        yield started


@contextlib.contextmanager
def kubelets(cluster, status=None):
    """They run pktrace's pods, or report `status` for them. Yields the pods so far, by name."""
    pods, processes, is_over = {}, {}, threading.Event()

    def serve():
        while not is_over.wait(0.2):
            for each in json.loads(cluster.kubectl("get", "pods", *OURS, "-ojson"))["items"]:
                name, namespace = each["metadata"]["name"], each["metadata"]["namespace"]
                if each["metadata"].get("deletionTimestamp"):
                    set_status(cluster, "pod", name, {"phase": "Failed"}, namespace)
                    cluster.kubectl("delete", "pod", name, "-n", namespace, "--force", check=False)
                elif name not in pods:
                    pods[name] = each
                    if not status:
                        processes[name] = subprocess.Popen(each["spec"]["containers"][0]["command"])
                    set_status(
                        cluster, "pod", name, status or state_of_container("Running", running={}), namespace
                    )
                elif name in processes and (code := processes[name].poll()) is not None:
                    end = state_of_container("Failed" if code else "Succeeded", terminated={"exitCode": code})
                    set_status(cluster, "pod", name, end, namespace)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield pods
        until(lambda: not cluster.kubectl("get", "jobs,pods", *OURS, "-oname"))
    finally:
        is_over.set()
        thread.join()
        for process in processes.values():
            process.kill()
            process.wait()
            Path(process.args[3]).unlink(missing_ok=True)


@pytest.fixture
def kube(cli, cluster):  # noqa: F811
    cli.program("kubectl", KUBECTL)
    cli.env.update(
        KUBECONFIG=f"{cluster.folder}/user", PKTRACE_IMAGE="localhost/pktrace:1", HOME=str(cli.folder)
    )
    cli.argv.append("--kube")
    return cli


@contextlib.contextmanager
def without(cluster, kind, rule):
    """Takes the rule with that number out of the user's Role or ClusterRole."""
    role = (kind, "pktrace", "-n", "pktrace")
    rules = json.loads(cluster.kubectl("get", *role, "-ojson"))["rules"]
    cluster.kubectl("patch", *role, f"--patch={json.dumps({'rules': rules[:rule] + rules[rule + 1 :]})}")
    try:
        yield
    finally:
        cluster.kubectl("patch", *role, f"--patch={json.dumps({'rules': rules})}")


def test_a_pod_and_another_node_make_one_trace_with_names(kube, cluster):
    with kubelets(cluster) as pods:
        where = ("-n", "pktrace", "--pod", "shop/till-0", "--node", "node1", "--node", "node2")
        result = kube.run(*where, "udp", "--json", "-w", "r", "--", "true", plan="dropped")
        assert not cluster.kubectl("get", "jobs", *OURS, "-oname")
    assert result.returncode == 0, result.stderr
    records = json_lines(result.stdout)
    filters = [json.loads(each.read_text())["filter"] for each in kube.folder.glob("attached-*.json")]

    assert sorted(each["spec"]["nodeName"] for each in pods.values()) == ["node1", "node2"]
    assert [each["host"] for each in records if each["type"] in ("header", "host")] == ["node2", "node1"]
    assert sorted(("shop/till-0" in each, f"host {CLIENT}" in each) for each in filters) == [
        (False, True),
        (True, False),
    ]
    assert next(each for each in records if each["type"] == "packet")["names"] == {
        CLIENT: {"kind": "pod", "name": "shop/till-0", "node": "node2"},
        SERVER: {"kind": "pod", "name": "shop/dns", "node": "node1"},
    }
    kube.argv.pop()
    assert kube.run("report", "r", "--json").stdout == result.stdout


def test_each_node_finds_the_connections_that_carry_the_streams(kube, cluster):
    ports, shells = set(), []

    def serve():
        for number in range(2):
            connection, (_, port) = server.accept()
            ports.add((port, server.getsockname()[1]))
            env = {**kube.env, "ATTACHED": f"{kube.attached}-{number}"}
            with connection:
                shells.append(subprocess.Popen("sh", stdin=connection, stdout=connection, env=env))

    with socket.create_server(("127.0.0.1", 0)) as server, kubelets(cluster):
        threading.Thread(target=serve, daemon=True).start()
        kube.env["RELAY"] = f"socat - TCP:127.0.0.1:{server.getsockname()[1]}"
        result = kube.run("-n", "pktrace", "--node", "node1", "--node", "node2", "--", "true")
    found = [json.loads(each.read_text())["carriers"] for each in kube.folder.glob("attached-*.json")]

    assert [shell.wait(60) for shell in shells] == [0, 0], result.stderr
    assert [{frozenset(each[1::2]) for each in its} for its in found] == [set(map(frozenset, ports))] * 2


def test_a_lost_link_ends_the_trace_and_deletes_the_job(kube, cluster):
    with kubelets(cluster), kube.tracing("-n", "pktrace", "--node", "node1", plan="dropped") as process:
        [mark] = kube.folder.glob("attached-*")
        os.kill(int(mark.read_text()), signal.SIGKILL)
        result = ended(process)
        assert not cluster.kubectl("get", "jobs", *OURS, "-oname")
    assert (result.returncode, "The link to node1 dropped" in result.stderr) == (5, True), result.stderr


def test_a_pod_is_looked_for_in_the_contexts_namespace_and_its_peers_node_is_offered(kube, cluster):
    cluster.kubectl(
        "label", "namespace", "shop", "--overwrite", "pod-security.kubernetes.io/enforce=privileged"
    )
    admin = ("--kubeconfig", f"{cluster.folder}/admin", "--context", "shop")
    with kubelets(cluster) as pods:
        result = kube.run(*admin, "--pod", "till-0", "--", "true", plan="dropped")
    cluster.kubectl(
        "label", "namespace", "shop", "--overwrite", "pod-security.kubernetes.io/enforce=baseline"
    )
    text = " ".join(result.stdout.split())

    assert [each["metadata"]["namespace"] for each in pods.values()] == ["shop"]
    assert "pod shop/till-0" in result.stderr
    assert f"UDP traffic to {SERVER}:80 (pod shop/dns) was dropped" in text
    assert "shop/dns is on node1, which was not traced" in text


def test_after_sigkill_the_cluster_removes_everything(kube, cluster):
    with kubelets(cluster), kube.tracing("-n", "pktrace", "--node", "node1"):
        [job] = json.loads(cluster.kubectl("get", "jobs", *OURS, "-ojson"))["items"]
        assert "activeDeadlineSeconds" not in job["spec"]


def test_after_sigkill_a_pod_that_never_starts_is_removed_too(kube, cluster):
    hurry = "from pktrace.session.kube import jobs; jobs.START_SECONDS, jobs._CONNECT_SECONDS = 10, (0, 0)\n"
    argv = [sys.executable, "-c", hurry + kube.argv[2], "--kube", "-n", "pktrace", "--node", "node1"]
    with kubelets(cluster, {"phase": "Pending"}) as pods:
        with kube.started(argv=argv) as process:
            until(lambda: pods)
            assert process.poll() is None
        assert cluster.kubectl("get", "jobs", *OURS, "-oname")


def test_ctrl_c_while_the_pod_starts_deletes_it(kube, cluster):
    with (
        kubelets(cluster, {"phase": "Pending"}) as pods,
        kube.started("-n", "pktrace", "--node", "node1") as process,
    ):
        until(lambda: pods)
        process.terminate()
        assert process.wait(60) == 0
        assert not cluster.kubectl("get", "jobs", *OURS, "-oname")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("--pod web", 2, "no pod 'web' in the context's namespace. With such a name there are: shop/web."),
        ("-n shop --pod till", 2, "in the namespace shop. With such a name there are: shop/till-0."),
        ("--pod shop/x", 2, "There are: shop/client, shop/dns,"),
        ("--pod shop/done", 2, "has ended"),
        ("--pod shop/web", 3, "is pending, and has no node yet ("),
        ("--node node9", 2, "There is no node 'node9'. There are: node1, node2, node3."),
        ("--node node1 --node node9", 2, "There is no node 'node9'"),
        ("--node node3", 3, "node3 is not ready (the disk is full)"),
        ("--node node1", 3, "RBAC does not let the user user create jobs in the namespace default."),
        ("--node node1 --kubeconfig ADMIN -n shop", 3, "the namespace shop enforces `baseline`"),
        ("--node node1 --kubeconfig ADMIN -n icmp", 2, "There is no namespace 'icmp'"),
        ("--node node1 --context other", 3, "other"),
        ("--node node1 --kubeconfig absent", 3, "absent: no such file"),
    ],
)
def test_a_refusal_is_named(kube, cluster, line, code, message):
    result = kube.run(*line.replace("ADMIN", f"{cluster.folder}/admin").split(), "--", "touch", "ran")
    assert (result.returncode, message in result.stderr) == (code, True), result.stderr
    assert not (kube.folder / "ran").exists()
    assert not cluster.kubectl("get", "jobs", *OURS, "-oname")


def test_pod_security_is_named_to_a_user_who_may_not_read_events(kube, cluster):
    cluster.kubectl("-n", "shop", "create", "role", "r", "--verb=create,list,delete", "--resource=jobs,pods")
    cluster.kubectl("-n", "shop", "create", "rolebinding", "r", "--role=r", "--user=user")
    result = kube.run("-n", "shop", "--pod", "dns")
    cluster.kubectl("-n", "shop", "delete", "rolebinding", "r")
    assert (result.returncode, "shop enforces `baseline`" in result.stderr) == (3, True), result.stderr


def test_rbac_that_forbids_exec_is_named(kube, cluster):
    kube.env["REAL_EXEC"] = "yes"
    with without(cluster, "role", 2), kubelets(cluster):
        result = kube.run("-n", "pktrace", "--node", "node1")
    assert result.returncode == 3
    assert "does not let the user user create pods/exec in the namespace pktrace" in result.stderr


@pytest.mark.parametrize(
    ("rule", "notice", "has_names"), [(0, "RBAC", False), (1, "RBAC forbids a listing", True)]
)
def test_a_forbidden_listing_is_a_notice(kube, cluster, rule, notice, has_names):
    with without(cluster, "clusterrole", rule), kubelets(cluster):
        result = kube.run("-n", "pktrace", "--node", "node1", "--", "true", plan="dropped")
    assert (result.returncode, notice in result.stderr) == (0, True), result.stderr
    assert ("1 finding" in result.stdout, "shop/dns" in result.stdout) == (True, has_names)


def test_a_node_that_does_not_take_the_pod_is_named(kube, cluster):
    with kubelets(cluster, {"phase": "Failed", "reason": "OutOfpods", "message": "It is full"}):
        result = kube.run("-n", "pktrace", "--node", "node1")
    assert (result.returncode, "OutOfpods: It is full" in result.stderr) == (3, True), result.stderr


def test_a_listing_tells_what_each_service_lacks(cluster, monkeypatch):
    monkeypatch.setenv("PATH", str(TOOLS))
    monkeypatch.setenv("HOME", str(cluster.folder))
    cluster.create(service("by-name", "10.96.0.54", "dns", "domain"))
    lister = Lister(Kubectl(kubeconfig=f"{cluster.folder}/user"), None)
    until(lambda: lister.first().services["shop/by-name"].has_endpoints)
    services = lister.first().services

    assert services["shop/by-name"] == ([("tcp", 80, "domain", True)], "app=dns", True, False)
    assert services["shop/names"] == ([("tcp", 80, "53", False)], "app=dns", True, False)
    assert services["shop/cart"] == ([("tcp", 80, "8080", False)], "app=cart", False, False)


def test_the_daemonset_is_valid(kube, cluster):
    kube.argv.pop()
    manifest = kube.run("watch", "--daemonset", "--metrics", "9000", "--budget", "5", 'dev == "a$(b)"').stdout
    made = json.loads(cluster.kubectl("create", "--dry-run=server", "-ojson", "-f-", given=manifest))
    [container] = made["spec"]["template"]["spec"]["containers"]
    assert container["args"] == ["watch", "--metrics=0.0.0.0:9000", "--budget=5", 'dev == "a$$(b)"']
    assert (container["image"], container["ports"][0]["containerPort"]) == ("localhost/pktrace:1", 9000)
