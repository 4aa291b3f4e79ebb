"""Asks the cluster whose addresses are whose, and what stands behind each service."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pktrace.model import Owner
from pktrace.session.kube.kubectl import Kubectl, refusal_by_rbac
from pktrace.stream.records import Service, ServicePort

LIST_SECONDS = 60.0
_NAMESPACED = "pods,services,endpointslices.discovery.k8s.io"
# Whole objects would be fifty times as much. kubectl prints a list or a map as JSON, and nothing if absent.
_TEXTS = {
    "kind": ".kind",
    "namespace": ".metadata.namespace",
    "name": ".metadata.name",
    "service": r".metadata.labels.kubernetes\.io/service-name",
    "node": ".spec.nodeName",
    "host_network": ".spec.hostNetwork",
    "phase": ".status.phase",
}
_STRUCTURES = {
    "pod_addresses": ".status.podIPs",
    "node_addresses": ".status.addresses",
    "addresses": ".spec.clusterIPs",
    "ports": ".spec.ports",
    "selector": ".spec.selector",
    "endpoints": ".endpoints",
    "served_ports": ".ports",
}
_ROW = '{"\\t"}'.join(f"{{{path}}}" for path in (*_TEXTS.values(), *_STRUCTURES.values()))
_OUTPUT = f'--output=jsonpath={{range .items[*]}}{_ROW}{{"\\n"}}{{end}}'


class Listing(NamedTuple):
    owners: dict[str, Owner]  # by address
    services: dict[str, Service]  # by NAMESPACE/NAME


class Lister:
    """`namespace` is where to look if the whole cluster may not be listed; None is the context's."""

    def __init__(self, kubectl: Kubectl, namespace: str | None) -> None:
        self._kubectl = kubectl._replace(namespace=namespace or kubectl.namespace)
        self._is_confined = False
        self.notice: str | None = None  # what the first listing lacks

    def first(self) -> Listing:
        output, complaint = self._ask()
        if "Pod\t" not in output and refusal_by_rbac(complaint):
            self._is_confined = True
            output, complaint = self._ask()
            self.notice = "RBAC does not let you list the whole cluster, so only one namespace has names."
        if refusal_by_rbac(complaint):
            self.notice = "RBAC forbids a listing, so addresses may lack their pod or service."
        if self.notice:
            self.notice += " For all names, get `list` on pods, services, endpointslices and nodes."
        elif complaint:
            self.notice = f"Addresses may lack their pod or service, as `kubectl get` failed: {complaint}"
        return parse_listing(output, has_all_endpoints=_has_all_endpoints(complaint))

    def again(self) -> Listing:
        output, complaint = self._ask()
        return parse_listing(output, has_all_endpoints=_has_all_endpoints(complaint))

    def _ask(self) -> tuple[str, str]:
        what = (_NAMESPACED,) if self._is_confined else (f"{_NAMESPACED},nodes", "--all-namespaces")
        return self._kubectl.attempt("get", *what, _OUTPUT, seconds=LIST_SECONDS)


def _has_all_endpoints(complaint: str) -> bool:
    """A service has none only if they could be listed."""
    return all(refusal_by_rbac(line) and "endpointslices" not in line for line in complaint.splitlines())


def _rows(output: str) -> Iterator[dict[str, Any]]:
    for line in output.split("\n"):
        cells = line.split("\t")
        try:
            structures = [json.loads(cell or "null") or () for cell in cells[len(_TEXTS) :]]
        except ValueError:
            continue
        if len(structures) == len(_STRUCTURES):
            yield {**dict(zip(_TEXTS, cells)), **dict(zip(_STRUCTURES, structures))}


def parse_listing(output: str, *, has_all_endpoints: bool) -> Listing:
    rows = list(_rows(output))
    slices: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for row in (each for each in rows if each["kind"] == "EndpointSlice" and each["endpoints"]):
        slices[row["namespace"], row["service"]].append(row)
    owners: dict[str, Owner] = {}
    services = {}
    for row in rows:
        name = f"{row['namespace']}/{row['name']}"
        if row["kind"] == "Node":
            addresses = (each["address"] for each in row["node_addresses"] if each["type"].endswith("IP"))
            owners.update(dict.fromkeys(addresses, Owner("node", row["name"])))
        # A pod that has ended still shows the address that it has given back.
        elif (
            row["kind"] == "Pod" and row["host_network"] != "true" and row["phase"] in ("Pending", "Running")
        ):
            addresses = (each["ip"] for each in row["pod_addresses"])
            owners.update(dict.fromkeys(addresses, Owner("pod", name, row["node"])))
        elif row["kind"] == "Service" and row["addresses"] and "None" not in row["addresses"]:
            owners.update(dict.fromkeys(row["addresses"], Owner("service", name)))
            its = slices[row["namespace"], row["name"]] if has_all_endpoints else None
            services[name] = _service(row, its)
    return Listing(owners, services)


def _service(row: dict[str, Any], slices: list[dict[str, Any]] | None) -> Service:
    """`slices` are those of its EndpointSlices that are not empty, or None if they are not known."""
    served = {port.get("name", "") for each in slices or () for port in each["served_ports"]}
    conditions = (endpoint.get("conditions", {}) for each in slices or () for endpoint in each["endpoints"])
    return Service(
        ports=[
            ServicePort(
                proto=each["protocol"].lower(),
                port=each["port"],
                target=str(each.get("targetPort", each["port"])),
                is_unknown=bool(slices and row["selector"]) and each.get("name", "") not in served,
            )
            for each in row["ports"]
        ],
        selector=",".join(f"{key}={value}" for key, value in sorted(dict(row["selector"]).items())),
        has_endpoints=None if slices is None else bool(slices),
        has_ready=None if slices is None else any(each.get("ready", True) for each in conditions),
    )
