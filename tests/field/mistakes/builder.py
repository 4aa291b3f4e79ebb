"""The means from which the parts put a network together. Everything that is free is drawn from the seed."""

import random
from ipaddress import ip_interface, ip_network
from typing import NamedTuple

from tests.field.mistakes.steps import BLOCKS, Network, Step, Traffic, Value

FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}


def subnet_of(seed, version, number):
    block = seed % BLOCKS + 1
    return ip_network(f"10.{block}.{number}.0/24" if version == 4 else f"fd00:{block:x}:{number:x}::/64")


def ports_of(seed):
    first = 5000 + seed % BLOCKS * 100
    return range(first, first + 100)


def values(**given):
    """Each is named after its type, with a suffix where a step has several: address, address_to."""
    return {name: Value(name.split("_")[0], str(text)) for name, text in given.items() if text is not None}


class End(NamedTuple):
    netns: str
    device: str
    address: str
    prefix: str


class Builder:
    def __init__(self, seed, name, version=4):
        self.seed, self.name, self.version = seed, name, version
        self.random = random.Random(f"network {seed}")
        self.protocol = self.random.choice(("tcp", "tcp", "udp"))
        self.devices, self.cables, self.steps = {}, [], []
        self._subnets = self.random.sample(range(1, 200), 20)
        self._ports = self.random.sample(ports_of(seed), 20)
        self._numbers = self.random.sample(range(11, 240), 20)

    def chance(self, share=0.5):
        return self.random.random() < share

    def port(self):
        return self._ports.pop()

    def number(self):
        return self._numbers.pop()

    def hosts(self, count):
        """Addresses of a new subnet, with its length."""
        subnet = subnet_of(self.seed, self.version, self._subnets.pop())
        return [f"{subnet[n]}/{subnet.prefixlen}" for n in self.random.sample(range(1, 250), count)]

    def namespaces(self, *roles):
        names = [f"{self.name}-{role}" for role in roles]
        self.devices.update({name: [] for name in names})
        return names

    def new_device(self, netns, *stems):
        name = f"{self.random.choice(stems)}{len(self.devices[netns])}"
        self.devices[netns].append(name)
        return name

    def add(self, kind, netns, tool, template, given=None, **options):
        self.steps.append(Step(kind, netns, tool, template, given or {}, **options))

    def up(self, netns, device):
        template = f"link set {device} up"
        self.add("device", netns, "ip", template, identity=device, device=device, is_plumbing=True)

    def cable(self, one, other):
        ends = [(netns, self.new_device(netns, "eth", "ens", "lan", "net")) for netns in (one, other)]
        self.cables.append((*ends[0], *ends[1]))
        for end in ends:
            self.up(*end)
        return ends[0][1], ends[1][1]

    def address(self, netns, device, interface):
        given = values(interface=interface, device=device)
        template = "address add $interface dev $device"
        self.add("address", netns, "ip", template, given, device="$device", is_plumbing=True)
        parsed = ip_interface(interface)
        return End(netns, device, str(parsed.ip), str(parsed.network))

    def subnet(self, *places):
        return [self.address(*place, host) for place, host in zip(places, self.hosts(len(places)))]

    def link(self, one, other):
        return self.subnet(*zip((one, other), self.cable(one, other)))

    def route(self, netns, prefix, via=None, device=None, table=None):
        given = values(
            prefix=None if prefix == "default" else prefix, address=via, device=device, table=table
        )
        words = {"address": " via $address", "device": " dev $device", "table": " table $table"}
        target = "$prefix" if "prefix" in given else "default"
        template = f"route add {target}" + "".join(words.get(name, "") for name in given)
        identity = " ".join([target, *(f"${name}" for name in given if name != "prefix")])
        self.add("route", netns, "ip", template, given, identity=identity, is_plumbing=table is None)

    def reach(self, netns, prefix, via):
        """For a host with one way out, where a default route does as well."""
        self.route(netns, self.random.choice(("default", prefix)), via.address)

    def rule(self, netns, priority, template, **given):
        template = f"rule add priority {priority} {template}"
        identity = " ".join([str(priority), *(f"${name}" for name in given)])
        self.add("routing-rule", netns, "ip", template, values(**given), identity=identity)

    def sysctl(self, netns, name, value, **options):
        self.add("setting", netns, "sysctl", f"{name}=$switch", values(switch=value), **options)

    def forward(self, *namespaces):
        for netns in namespaces:
            self.sysctl(netns, FORWARDING[self.version], 1, is_plumbing=True)

    def listen(self, end, port, anywhere=False):
        """On its address, or on all."""
        address = None if anywhere or self.chance() else end.address
        given = values(protocol=self.protocol, address=address, port=port)
        template = "$protocol $address $port" if "address" in given else "$protocol * $port"
        self.add("socket", end.netns, "listen", template, given, identity="$port", is_plumbing=True)

    def finish(self, part, client, address, port):
        typed = f"{self.protocol} port {port}" if self.chance(0.7) else f"host {address}"
        traffic = Traffic(client, self.protocol, address, port, typed)
        return Network(self.name, self.seed, part, self.devices, self.cables, self.steps, traffic)
