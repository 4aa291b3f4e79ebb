"""A network as a list of set-up steps, and a mistake as a change to that list."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from string import Template
from typing import NamedTuple

BLOCKS = 250  # seeds that differ by less share no address and no port
FIRST_TIMED = 100_000  # from this seed on, a network has a load, and a mistake slows it


class Value(NamedTuple):
    type: str  # says how it can go wrong: see values.py
    text: str


@dataclass(frozen=True)
class Step:
    kind: str  # one of the kinds of a finding's decisions
    netns: str
    tool: str
    template: str  # its command, with $name for each value
    values: dict[str, Value] = field(default_factory=dict)
    # The words by which a text is known to be about it, with | between alternatives. By default all values.
    identity: str | None = None
    device: str | None = None  # that it is about; may be a $name
    table: str | None = None  # of a firewall
    chain: str | None = None
    creates: bool = False  # a device, table or chain, which nobody forgets unnoticed
    is_plumbing: bool = False  # every part has such steps

    def fill(self, template):
        return Template(template).substitute({name: value.text for name, value in self.values.items()})

    @property
    def command(self):
        return self.fill(self.template)

    def with_value(self, name, text):
        return replace(self, values={**self.values, name: self.values[name]._replace(text=text)})

    def __str__(self):
        table = f" -t {self.table}" if self.tool.startswith("iptables") else ""
        return f"{self.netns}: {self.tool}{table} {self.command}"


class Traffic(NamedTuple):
    netns: str
    protocol: str
    address: str
    port: int
    filter: str


class Load(NamedTuple):
    kind: str  # upload, download or requests
    amount: int  # of bytes, or of requests


@dataclass(frozen=True)
class Network:
    name: str  # its namespaces are NAME-ROLE
    seed: int
    part: str
    devices: dict[str, list[str]]  # by namespace
    cables: list[tuple[str, str, str, str]]  # namespace and device of each end
    steps: list[Step]
    traffic: Traffic
    load: Load | None = None  # without one, the traffic is one request

    @property
    def is_ipv6(self):
        return ":" in self.traffic.address

    def digest(self):
        text = repr((self.cables, [str(step) for step in self.steps], self.traffic, *(self.load or ())))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class Changed(NamedTuple):
    step: Step  # as it now is, or as it was if it is left out
    value: str | None = None  # the name of the one that is new
    old: str | None = None


@dataclass(frozen=True)
class Mistake:
    change: str  # leave-out, value, swap, shadow, sysctl or tuning
    network: Network  # with the mistake in it
    changed: list[Changed]
    description: str
