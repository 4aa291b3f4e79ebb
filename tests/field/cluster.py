"""A cluster of lab/cluster, and what the tests put into it.

`python -m tests.field.cluster FOLDER` fills one outside the guest, where that takes seconds.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAB = Path(os.environ.get("PKTRACE_LAB", "/var/tmp/pktrace-lab"))
TOOLS = LAB / "kubernetes/bin"
# The names say nothing of what is wrong with each service.
HEALTHY, WITHOUT_PODS, WRONG_PORT = "10.96.0.50", "10.96.0.51", "10.96.0.52"


def resource(kind, name, namespace="shop", labels=None, **content):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **content}


def pod(name, *command, namespace="shop", **spec):
    container = {"name": "app", "image": "localhost/box:1", "command": command}
    spec = {"containers": [container], "automountServiceAccountToken": False, **spec}
    return resource("Pod", name, namespace, {"app": name}, spec=spec)


def service(name, address, app, target):
    spec = {"clusterIP": address, "selector": {"app": app}, "ports": [{"port": 80, "targetPort": target}]}
    return resource("Service", name, spec=spec)


def until(condition, seconds=60, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {condition}"
        time.sleep(pause)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)

    def kubectl(self, *words, given=None, check=True):
        """As the administrator."""
        command = [TOOLS / "kubectl", f"--kubeconfig={self.folder}/admin", f"--cache-dir={self.folder}/cache"]
        text = given if isinstance(given, str) else json.dumps(given)
        result = subprocess.run([*command, *words], input=text, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def create(self, *items):
        self.kubectl(
            "create", "--validate=false", "-f-", given={"apiVersion": "v1", "kind": "List", "items": items}
        )

    def open_shop(self):
        self.kubectl("apply", "-f", ROOT / "docs/kubernetes-role.yaml")
        self.create(resource("Namespace", "shop", None, {"pod-security.kubernetes.io/enforce": "baseline"}))
        until(lambda: self.kubectl("get", "serviceaccounts", "-n", "shop", "-oname"))
        self.create(
            pod("web", "httpd", "-f", "-p", "8080", "-h", "/www"),
            pod("client", "sleep", "86400"),
            service("front", HEALTHY, "web", 8080),
            service("cart", WITHOUT_PODS, "cart", 8080),
            service("search", WRONG_PORT, "web", 9090),
        )


@contextlib.contextmanager
def running(mode, folder, *images):
    pipe = subprocess.PIPE
    with subprocess.Popen([ROOT / "lab/cluster", mode, folder, *images], stdin=pipe, stdout=pipe) as process:
        assert process.stdout.readline() == b"ready\n", "lab/cluster has failed"
        yield Cluster(folder)


if __name__ == "__main__":
    with running("control-plane", sys.argv[1]) as started:
        started.open_shop()
