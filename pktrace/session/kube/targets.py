"""Which nodes a trace concerns, and what each is asked for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pktrace.collect.request import Request
from pktrace.errors import CannotTrace, UsageError
from pktrace.filter.syntax.pcap_syntax import parse_pcap
from pktrace.filter.syntax.unknown import listing
from pktrace.filter.tree import Group, Namespace, Node, all_of
from pktrace.session.kube.kubectl import Forbidden, Kubectl, NotFound

_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_FULL_NAMES = '--output=jsonpath={range .items[*]}{.metadata.namespace}/{.metadata.name}{"\\n"}{end}'


def requests_by_node(
    kubectl: Kubectl, request: Request, nodes: Sequence[str], pod: str | None, container: str | None
) -> dict[str, Request]:
    """The pod's node comes first. On the others its packets are known by its addresses."""
    for node in nodes:
        if not re.fullmatch(_NAME, node):
            raise UsageError(f"--node: {node[:60]!r} is no name of a node. `kubectl get nodes` lists them.")
    requests = dict.fromkeys(nodes, request)
    if pod:
        found = _find_pod(kubectl, pod)
        name = f"{found['metadata']['namespace']}/{found['metadata']['name']}"
        home, given = _node_of(found, name), Namespace("pod", pod)
        request = replace(request, filter_text=request.filter_text.removesuffix(pod) + name)
        requests = {home: _with(request, Namespace("pod", name), instead_of=[given])}
        for node in (each for each in nodes if each != home):
            local = [given, Namespace("container", container or "")]
            requests[node] = _with(request, _test_of_addresses(found, name), instead_of=local)
    _check_nodes(kubectl, list(requests))
    return {node: replace(each, host_name=node) for node, each in requests.items()}


def _with(request: Request, test: Node, *, instead_of: Sequence[Node]) -> Request:
    assert request.filter and request.filter.test
    old = request.filter.test
    tests = old.args if isinstance(old, Group) and old.op == "and" else [old]
    new = all_of([test, *(each for each in tests if each not in instead_of)])
    return replace(request, filter=request.filter._replace(test=new))


def _test_of_addresses(pod: Any, name: str) -> Node:
    addresses = [each["ip"] for each in pod["status"].get("podIPs", ())]
    if not addresses:
        raise CannotTrace(
            f"The pod {name} has no address yet, by which other nodes could know its packets. "
            "Wait until it runs, or leave out --node."
        )
    return parse_pcap(" or ".join(f"host {address}" for address in addresses))


def _find_pod(kubectl: Kubectl, text: str) -> Any:
    if not re.fullmatch(f"({_NAME}/)?{_NAME}", text):
        raise UsageError(f"--pod: {text[:60]!r} is no name of a pod. Write NAME or NAMESPACE/NAME.")
    namespace, _, name = text.rpartition("/")
    there = kubectl._replace(namespace=namespace or kubectl.namespace)
    with contextlib.suppress(NotFound):
        return there.objects("get", "pods", name)[0]
    names = (there.attempt("get", "pods", "--all-namespaces", _FULL_NAMES)[0]).split()
    names = names or there.attempt("get", "pods", _FULL_NAMES)[0].split()
    where = f"the namespace {there.namespace}" if there.namespace else "the context's namespace"
    # A workload's pods have its name and a suffix.
    alike = [each for each in names if each.partition("/")[2].startswith(name)]
    others = (
        f"{'With such a name there' if alike else 'There'} are: {listing(text, alike or names)}."
        if names
        else "`kubectl get pods` lists them."
    )
    raise UsageError(f"There is no pod {name!r} in {where}. {others}")


def _node_of(pod: Any, name: str) -> str:
    status = pod["status"]
    if status.get("phase") in ("Succeeded", "Failed"):
        raise UsageError(f"The pod {name} has ended ({status['phase']}). Name one that runs.")
    if node := pod["spec"].get("nodeName"):
        return str(node)
    why = next((f" ({each['message']})" for each in status.get("conditions", ()) if each.get("message")), "")
    raise CannotTrace(
        f"The pod {name} is pending, and has no node yet{why}. Trace it once `kubectl get pod` shows a node."
    )


def _check_nodes(kubectl: Kubectl, names: Sequence[str]) -> None:
    try:
        nodes = kubectl.objects("get", "nodes", *names)
    except Forbidden:  # a pod that does not start will tell
        return
    except NotFound:
        known = [each.removeprefix("node/") for each in kubectl.attempt("get", "nodes", "-oname")[0].split()]
        missing = next((name for name in names if name not in known), names[0])
        if not known:
            raise UsageError(f"There is no node {' or no '.join(names)}. Check the name.") from None
        raise UsageError(f"There is no node {missing!r}. There are: {listing(missing, known)}.") from None
    for node in nodes:
        name, status = node["metadata"]["name"], node["status"]
        ready: Any = next((each for each in status.get("conditions", ()) if each["type"] == "Ready"), {})
        if (system := status.get("nodeInfo", {}).get("operatingSystem")) not in (None, "", "linux"):
            raise CannotTrace(f"The node {name} runs {system}, and only Linux can be traced.")
        if ready.get("status") != "True":
            raise CannotTrace(
                f"The node {name} is not ready ({ready.get('message') or 'it has reported nothing'}). "
                f"See `kubectl describe node {name}`, or trace it with --ssh."
            )
