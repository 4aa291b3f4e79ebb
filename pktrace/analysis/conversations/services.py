"""What a cluster's listings add to a trace's conversations and findings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pktrace.analysis.conversations.hosts import Hosts
from pktrace.analysis.conversations.troubles import Trouble
from pktrace.model import Conversation, Finding, Flow, Header, Owner
from pktrace.stream.records import Service
from pktrace.subsystems.wording import quoted

_ADDRESS = re.compile(
    r"(?<![\w.:])(?:(\d+\.\d+\.\d+\.\d+)(?::\d+)?|\[([\da-f:]+)\]:\d+|([\da-f]*:[\da-f:]*:[\da-f]*))(?![\w/]|\.\d)"
)
_NOT_LISTENING = ("no-listener", "closed-port", "other-namespace")
_MAX_UNTRACED = 3


class Naming:
    """`first` is the header that has the listings."""

    def __init__(self, first: Header, hosts: Hosts) -> None:
        self._owners, self._services, self._hosts = first.owners, first.services, hosts
        self._untraced: dict[str, str] = {}  # nodes, each with a pod that a conversation had trouble with

    def add_names(self, conversation: Conversation, troubles: list[Trouble]) -> None:
        flow = conversation.flow
        conversation.names = owners_of(conversation, self._owners)
        called = self._owners.get(flow.dst or "")
        if called and called.kind == "service" and (states := self._services.get(called.name)):
            for trouble in (each for each in troubles if each.is_fatal):
                explain(trouble, flow, translated(conversation), called.name, states)
        for owner in conversation.names.values() if conversation.troubled else ():
            if owner.node and owner.node not in self._hosts and len(self._untraced) < _MAX_UNTRACED:
                self._untraced.setdefault(owner.node, owner.name)

    def with_names(self, finding: Finding) -> Finding:
        return with_names(finding, self._owners)

    def caveats(self) -> list[str]:
        return [
            f"The pod {pod} is on {node}, which was not traced. To see that side too, add --node {node}."
            for node, pod in self._untraced.items()
        ]


def owners_of(conversation: Conversation, owners: Mapping[str, Owner]) -> dict[str, Owner]:
    """Of its ends, and of what NAT made of them."""
    notes = " ".join(stop.note for way in conversation.ways for stop in way.places)
    addresses = (conversation.flow.src, conversation.flow.dst, *_addresses_in(notes))
    return {each: owners[each] for each in addresses if each and each in owners}


def _addresses_in(text: str) -> list[str]:
    return ["".join(groups) for groups in _ADDRESS.findall(text)]


def with_names(finding: Finding, owners: Mapping[str, Owner]) -> Finding:
    """Each address is named where it first stands, except in a command."""
    names: dict[str, Owner] = {}

    def named(found: re.Match[str]) -> str:
        address = "".join(found.groups(""))
        if address in names or address not in owners:
            return found[0]
        names[address] = owners[address]
        return f"{found[0]} ({owners[address]})"

    headline, pieces = _ADDRESS.sub(named, finding.headline), finding.explanation.split("`")
    pieces[::2] = [_ADDRESS.sub(named, piece) for piece in pieces[::2]]
    return replace(finding, headline=headline, explanation="`".join(pieces), names=names)


def translated(conversation: Conversation) -> int | None:
    """The port to which DNAT first sent the client's packets: 0 if they have none, None without DNAT."""
    notes = (stop.note for way in conversation.ways if way.direction == "there" for stop in way.places)
    found = re.search(r"DNAT to (?:(?:[\d.]+|\[[\da-f:]+\]):(\d+)(?![\w:]))?", " ".join(notes))
    return int(found[1] or 0) if found else None


def explain(trouble: Trouble, flow: Flow, to_port: int | None, name: str, states: Sequence[Service]) -> None:
    """For a trouble that made a conversation with that service fail. `to_port` is from `translated`."""
    if to_port is None:
        sentence = _unknown_port(flow, name, states) or _unknown_target(flow, name, states[-1])
        sentence = sentence or _no_endpoints(name, states)
    elif trouble.subcause in _NOT_LISTENING:
        sentence = _target_port(flow, to_port, name, states[-1])
    else:
        return
    if sentence:
        trouble.key = (trouble.key, name, flow.dport)  # another service is another fault
        trouble.sequels = {"service": sentence, **trouble.sequels}


def _kubectl(name: str, *words: str) -> str:
    return f"`kubectl -n {' '.join(map(quoted, (name.partition('/')[0], *words)))}`"


def _unknown_port(flow: Flow, name: str, states: Sequence[Service]) -> str | None:
    if any(port[:2] == (flow.proto, flow.dport) for state in states for port in state.ports):
        return None
    ports = ", ".join(f"{port.proto} {port.port}" for port in states[-1].ports[:8])
    if flow.dport is None:
        return f"A service's address need not answer anything but its ports. Those of {name} are {ports}."
    return f"The service {name} has no port {flow.proto} {flow.dport}, only {ports}."


def _unknown_target(flow: Flow, name: str, service: Service) -> str | None:
    for port in service.ports:
        if port[:2] == (flow.proto, flow.dport) and port.is_unknown and not port.target.isdecimal():
            return (
                f"The service {name} sends its port {port.port} to the targetPort {port.target}, and none of "
                "its pods has a port of that name."
            )
    return None


def _no_endpoints(name: str, states: Sequence[Service]) -> str | None:
    if not (empty := [state for state in states if state.has_ready is False]):
        return None
    state = empty[-1]
    lack = (
        f"The service {name} had no ready endpoints for a part of the trace"
        if any(each.has_ready for each in states)
        else f"The service {name} has no ready endpoints"
    )
    if not state.selector:
        return f"{lack}. It has no selector, so whoever made it must supply its EndpointSlices."
    pods = _kubectl(name, "get", "pods", "-l", state.selector)
    if state.has_endpoints:
        return f"{lack}: none of the pods that it selects is ready. See {pods}."
    return f"{lack}: its selector {state.selector} picks no running pod. See {pods}."


def _target_port(flow: Flow, to_port: int, name: str, service: Service) -> str | None:
    port = next((each for each in service.ports if each[:2] == (flow.proto, flow.dport)), None)
    if port is None or (port.target.isdecimal() and port.target != str(to_port)):
        return None  # something else has translated it
    target = port.target if port.target.isdecimal() else f"{port.target}, which is {to_port} in that pod"
    return (
        f"The service {name} sends its port {port.port} to the targetPort {target}. Unless the pod should "
        f"listen there, correct that: {_kubectl(name, 'edit', 'service', name.partition('/')[2])}."
    )
