"""The pods that a trace runs in: one on each node, owned by a Job so that the cluster removes it.

If pktrace dies before the pod runs, the Job's deadline ends it. That is lifted afterwards, and until the
collector has started, the keeper's alarm ends the pod. From then on it ends with the collector.

The records come through `kubectl exec`. What a pod's own command prints would also go into the node's logs.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

from pktrace.errors import CannotTrace, PktraceError
from pktrace.session.kube.kubectl import ANOTHER_NAMESPACE, Forbidden, Kubectl
from pktrace.session.source import Host, Progress

START_SECONDS = 180  # for every pod to run, with the pull of its image
_CONNECT_SECONDS = 30, 5  # after that, for all collectors to start, and more for each node
_REMOVED_AFTER_SECONDS = 15  # long enough to read why a pod has failed
_POLL_SECONDS = 0.5
_DELETE_SECONDS = 30
_RUN_LABEL = "pktrace/run"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_OWN_IMAGE = "Use the image that pktrace's scripts/build-image makes, for the node's architecture."

# The pod's command. It waits for the collector to open the FIFO, and ends when that is closed.
KEEPER = """\
import os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: sys.exit("pktrace never connected"))
signal.alarm(int(sys.argv[2]))
try: os.mkfifo(sys.argv[1])
except FileExistsError: pass
lifeline = open(sys.argv[1])
signal.alarm(0)
os.unlink(sys.argv[1])
lifeline.read()
"""


class Jobs:
    def __init__(self, kubectl: Kubectl, image: str, nodes: Sequence[str], progress: Progress) -> None:
        self._kubectl, self._image, self._progress = kubectl, image, progress
        self._run = os.urandom(4).hex()
        self._nodes = {f"pktrace-{self._run}-{number}": node for number, node in enumerate(nodes, 1)}
        self._patience = START_SECONDS + _CONNECT_SECONDS[0] + _CONNECT_SECONDS[1] * len(nodes)
        self._may_exist = False

    def start(self) -> list[Host]:
        """Returns once every pod runs. Call `delete` afterwards, also if this fails."""
        self._progress(f"Starting a pod on {', '.join(self._nodes.values())}")
        jobs = {"apiVersion": "v1", "kind": "List", "items": [*map(self._job, self._nodes)]}
        self._may_exist = True
        created = self._kubectl.objects("create", "--validate=false", "--filename=-", given=jobs)
        self._kubectl = kubectl = self._kubectl._replace(namespace=created[0]["metadata"]["namespace"])
        pods = self._await_pods()
        lifted = '--patch={"spec": {"activeDeadlineSeconds": null}}'
        kubectl.run("patch", "jobs", *self._nodes, "--type=merge", lifted)
        return [
            Host(node, kubectl.argv("exec", "--stdin", "--container=pktrace", pods[node], "--"))
            for node in self._nodes.values()
        ]

    def lifeline(self, node: str) -> str:
        return "/dev/shm/" + next(job for job, its in self._nodes.items() if its == node)

    def delete(self) -> None:
        """If this fails, the cluster removes them a little later."""
        if self._may_exist:
            self._may_exist = False
            words = ("delete", "jobs", *self._nodes, "--wait=false", "--ignore-not-found")
            self._kubectl.attempt(*words, seconds=_DELETE_SECONDS)

    def _job(self, name: str) -> dict[str, Any]:
        labels = {"app.kubernetes.io/name": "pktrace", _RUN_LABEL: self._run}
        container = {
            "name": "pktrace",
            "image": self._image,
            "command": ["python3", "-ISc", KEEPER, self.lifeline(self._nodes[name]), str(self._patience)],
            "securityContext": {"privileged": True, "runAsUser": 0},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        pod = {
            "nodeName": self._nodes[name],
            "hostPID": True,
            "hostNetwork": True,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [container],
        }
        spec = {
            "backoffLimit": 0,
            "activeDeadlineSeconds": self._patience,
            "ttlSecondsAfterFinished": _REMOVED_AFTER_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        metadata = {"name": name, "labels": labels}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}

    def _await_pods(self) -> dict[str, str]:
        """Their names, by node."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            listed = self._kubectl.objects("get", "pods", f"--selector={_RUN_LABEL}={self._run}")
            pods = {pod["spec"]["nodeName"]: pod for pod in listed}
            running = {node for node, pod in pods.items() if self._is_running(node, pod["status"])}
            late = {job: node for job, node in self._nodes.items() if node not in running}
            if not late:
                return {node: pod["metadata"]["name"] for node, pod in pods.items()}
            if without_pod := next((job for job, node in late.items() if node not in pods), None):
                self._check_admission(without_pod)
            if time.monotonic() > deadline:
                job, node = next(iter(late.items()))
                raise self._too_late(job, node, pods.get(node))
            self._progress(f"Waiting for the pod on {', '.join(late.values())}")
            time.sleep(_POLL_SECONDS)

    def _is_running(self, node: str, status: Any) -> bool:
        """Raises if it never will."""
        state: Any = next((each.get("state", {}) for each in status.get("containerStatuses", ())), {})
        stuck = state.get("waiting") or state.get("terminated") or status
        reason = stuck.get("reason", "")
        why = ": ".join(filter(None, (reason, stuck.get("message", "").strip()[-600:])))
        if reason in _PULL_FAILURES:
            raise CannotTrace(
                f"The node {node} cannot pull the image {self._image}.\n  {why}\nPush it to a registry that "
                "the nodes can reach, and check its name and tag. For a private registry, give the service "
                f"account `default` of the namespace {self._kubectl.namespace} an imagePullSecret."
            )
        if "terminated" in state or reason.endswith("Error"):
            raise CannotTrace(f"The pod on {node} cannot run the image {self._image}.\n  {why}\n{_OWN_IMAGE}")
        if status.get("phase") == "Failed":
            raise CannotTrace(
                f"The node {node} did not take pktrace's pod.\n  {why}\n"
                f"See `kubectl describe node {node}`, or trace it with --ssh."
            )
        return "running" in state

    def _warnings(self, name: str) -> list[str]:
        chosen = f"--field-selector=type=Warning,involvedObject.name={name}"
        return [event.get("message", "") for event in self._kubectl.objects("get", "events", chosen)]

    def _check_admission(self, job: str) -> None:
        """A Job is accepted even if its pod will not be. Only its events, or a dry run, say so."""
        try:
            reasons = self._warnings(job)
        except Forbidden:
            template = self._job(job)["spec"]["template"]
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": job}, "spec": template["spec"]}
            dry_run = ("create", "--dry-run=server", "--validate=false", "--filename=-")
            complaint = self._kubectl.attempt(*dry_run, given=pod)[1]
            reasons = [complaint] if "PodSecurity" in complaint else []
        # A new namespace gets its service account a moment later.
        if refusal := next((each for each in reasons if "looking up service account" not in each), None):
            raise self._not_admitted(refusal)

    def _not_admitted(self, message: str) -> PktraceError:
        namespace = self._kubectl.namespace
        _, is_pod_security, rest = message.partition("violates PodSecurity ")
        if not is_pod_security:
            return CannotTrace(
                f"The cluster refuses pktrace's privileged pod in the namespace {namespace}.\n  {message}\n"
                f"Ask its administrator for an exception. {ANOTHER_NAMESPACE}"
            )
        level = rest.strip('"').partition(":")[0]
        return CannotTrace(
            f"Pod Security refuses pktrace's privileged pod: the namespace {namespace} enforces `{level}`. "
            "Start it in one that allows such pods, with --namespace NAME; a pod elsewhere is then "
            "--pod NAMESPACE/POD. An administrator can make one:\n  kubectl create namespace pktrace\n"
            "  kubectl label namespace pktrace pod-security.kubernetes.io/enforce=privileged"
        )

    def _too_late(self, job: str, node: str, pod: Any) -> PktraceError:
        warnings = []
        with contextlib.suppress(Forbidden):
            warnings = self._warnings(pod["metadata"]["name"] if pod else job)
        return CannotTrace(
            f"pktrace's pod on {node} was not {'running' if pod else 'made'} after {START_SECONDS} seconds."
            + "".join(f"\n  {each}" for each in warnings[-2:])
            + f"\nSee `kubectl --namespace {self._kubectl.namespace} get events`, and check that {node} is a "
            "node and is ready. If the image is slow to pull, try again."
        )
