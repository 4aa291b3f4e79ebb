"""What a Kubernetes cluster's listings add to a finding."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.facts import Endpoint
from pktrace.findings.incident import Incident
from pktrace.findings.rules import annotates
from pktrace.flows.coverage import Doubt
from pktrace.model import Flow
from pktrace.stream.records import Service, ServicePort

_NOT_LISTENING = ("no-listener", "closed-port", "other-namespace")
_PODS = "See `host: kubectl -n {namespace} get pods -l {selector}`."

_NO_PORTS = Sentence(
    "A service's address need not answer anything but its ports. Those of {service} are {ports}."
)
_UNKNOWN_PORT = Sentence("The service {service} has no port {proto} {port}, only {ports}.")
_UNKNOWN_TARGET = Sentence(
    "The service {service} sends its port {port} to the targetPort {target}, and none of its pods has a "
    "port of that name."
)
_LACKS = {
    False: "The service {service} has no ready endpoints",
    True: "The service {service} had no ready endpoints for a part of the trace",
}
_NO_SELECTOR = ". It has no selector, so whoever made it must supply its EndpointSlices."
_NONE_READY = ": none of the pods that it selects is ready. " + _PODS
_NO_PODS = ": its selector {selector} picks no running pod. " + _PODS
_CORRECT = (
    " Unless the pod should listen there, correct that: `host: kubectl -n {namespace} edit service {name}`."
)
_TARGET_PORT = Sentence("The service {service} sends its port {port} to the targetPort {target}." + _CORRECT)
_NAMED_TARGET_PORT = Sentence(
    "The service {service} sends its port {port} to the targetPort {target}, which is {number} in that pod."
    + _CORRECT
)
_SENT_ON = Sentence("NAT sent it on to {backend}.")


def _backend(case: FlowCase) -> Flow | None:
    """Where DNAT first sent the client's packets."""
    return next((each for each in case.translations(case.client) if each[3:] != case.addresses[3:]), None)


@annotates()
def with_the_pod_behind_it(incident: Incident, case: FlowCase) -> Remark | None:
    if not (owners := case.coverage.owners):
        return None
    for owner in case.names().values():
        if owner.node and owner.node not in case.coverage:
            advice = f"The pod {owner.name} is on {owner.node}, which was not traced."
            case.doubts.append(Doubt(f"{advice} To see that side too, add --node {owner.node}.", None))
    backend = _backend(case)
    return (
        _SENT_ON(backend=Endpoint(backend.dst, backend.dport)) if backend and backend.dst in owners else None
    )


@annotates(sets_apart=True)
def with_what_is_wrong_in_the_service(incident: Incident, case: FlowCase) -> Remark | None:
    called = case.coverage.owners.get(case.addresses.dst or "") if incident.failures else None
    states = case.coverage.services.get(called.name) if called and called.kind == "service" else None
    if not called or not states:
        return None
    flow, (namespace, _, name) = case.addresses, called.name.partition("/")
    port = next((each for each in states[-1].ports if each[:2] == (flow.proto, flow.dport)), None)
    if backend := _backend(case):
        remark = _wrong_target(port, backend) if incident.root.kind.subcause in _NOT_LISTENING else None
    else:
        remark = _unknown_port(flow, states) or _unknown_target(port) or _no_endpoints(states)
    words = {"service": called.name, "namespace": namespace, "name": name, "port": flow.dport}
    return remark and Remark(remark.template, {**words, **remark.facts})


def _unknown_port(flow: Flow, states: Sequence[Service]) -> Remark | None:
    if any(port[:2] == (flow.proto, flow.dport) for state in states for port in state.ports):
        return None
    ports = ", ".join(f"{port.proto} {port.port}" for port in states[-1].ports[:8])
    return _NO_PORTS(ports=ports) if flow.dport is None else _UNKNOWN_PORT(proto=flow.proto, ports=ports)


def _unknown_target(port: ServicePort | None) -> Remark | None:
    is_unknown = port and port.is_unknown and not port.target.isdecimal()
    return _UNKNOWN_TARGET(target=port.target) if port and is_unknown else None


def _no_endpoints(states: Sequence[Service]) -> Remark | None:
    if not (empty := [state for state in states if state.has_ready is False]):
        return None
    state, lack = empty[-1], _LACKS[any(each.has_ready for each in states)]
    why = _NO_SELECTOR if not state.selector else _NONE_READY if state.has_endpoints else _NO_PODS
    return Remark(lack + why, {"selector": state.selector})


def _wrong_target(port: ServicePort | None, backend: Flow) -> Remark | None:
    if port is None or (port.target.isdecimal() and port.target != str(backend.dport)):
        return None  # something else has translated it
    return (_TARGET_PORT if port.target.isdecimal() else _NAMED_TARGET_PORT)(
        target=port.target, number=backend.dport
    )
