"""How the surveyed namespaces are wired to each other, whatever state their devices are in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

from pktrace.config.namespace import TUNNELS, Link, Namespace
from pktrace.config.vlans import carries
from pktrace.stream.records import Survey

_ON_A_PARENT = {"veth", "vlan", "macvlan", "macvtap", "ipvlan", "netkit"}
_KNOWN = {*_ON_A_PARENT, "bridge", "bond", "dummy", "loopback", "vrf"}  # all that they lead to is listed
_ETHERNET_TUNNELS = {"vxlan", "geneve", "gretap", "ip6gretap"}


class Segment:
    """The devices that a frame from one could reach, if all were up and no VLAN kept them apart."""

    def __init__(self, network: Network, start: Link) -> None:
        self._previous: dict[Link, Link | None] = {start: None}
        self.links, self.is_open = [start], False  # open: it goes on where pktrace cannot see
        for link in self.links:
            self.is_open |= network.leads_outside(link)
            for other in network.wires.get(link, ()):
                if other not in self._previous:
                    self._previous[other] = link
                    self.links.append(other)

    @property
    def ends(self) -> list[Link]:
        """The others that can have an address."""
        return [link for link in self.links[1:] if not link.is_port]

    def path_to(self, link: Link) -> list[Link]:
        path = [link]
        while previous := self._previous[path[-1]]:
            path.append(previous)
        return path[::-1]


class Network:
    def __init__(self, survey: Survey) -> None:
        every = (Namespace(inode, each) for inode, each in survey.namespaces.items())
        self.namespaces = {each.inode: each for each in every if each.links}
        self._segments: dict[Link, Segment] = {}

    def links(self) -> Iterator[Link]:
        return (link for namespace in self.namespaces.values() for link in namespace.links.values())

    def owners(self, address: str | None) -> list[Link]:
        return [link for link in self.links() if link.has(address)]

    def lower(self, link: Link) -> Link | None:
        """Its veth peer, or its parent."""
        if link.kind not in _ON_A_PARENT:
            return None
        if link.lower_namespace < 0:
            return link.namespace.links.get(link.lower_name)
        there = self.namespaces.get(link.namespace.peers.get(link.lower_namespace, 0))
        links = there.links.values() if there else ()
        return next((each for each in links if each.index == link.lower_index), None)

    def leads_outside(self, link: Link) -> bool:
        if link.kind in _ETHERNET_TUNNELS:
            return not self.remotes(link) or not all(map(self.owners, self.remotes(link)))
        return link.kind not in _KNOWN or (link.kind in _ON_A_PARENT and not self.lower(link))

    @cached_property
    def is_open(self) -> bool:
        """Whether a packet can leave the surveyed namespaces."""
        return any(
            self.leads_outside(link) for link in self.links() if link.is_up and link.kind not in TUNNELS
        )

    @staticmethod
    def remotes(link: Link) -> list[str]:
        """The addresses that a tunnel sends to."""
        namespace = link.namespace
        peers = namespace.wireguards[link.name].peers if link.name in namespace.wireguards else ()
        entries = (each.remote for each in namespace.forwardings if each.dev == link.name)
        return list(
            dict.fromkeys(filter(None, (link.setting("remote"), *entries, *(p.address for p in peers))))
        )

    def far_ends(self, link: Link) -> list[Link]:
        """The tunnels that this one is probably meant to meet: at least one of the two names the other."""
        alike = (
            each for each in self.links() if each.kind == link.kind and each.namespace is not link.namespace
        )
        return [each for each in alike if self._names(link, each) or self._names(each, link)]

    def _names(self, link: Link, other: Link) -> bool:
        mine, its = (each.namespace.wireguards.get(each.name) for each in (link, other))
        if mine and its and mine.peer_with(its.key):
            return True
        is_there = any(map(other.namespace.link_with, self.remotes(link)))
        siblings = [each for each in other.namespace.links.values() if each.kind == link.kind]
        fitting = [each for each in siblings if each.setting("id") == link.setting("id")]
        return other in (fitting or siblings) and (
            is_there or (bool(link.setting("id")) and other in fitting)
        )

    @cached_property
    def wires(self) -> dict[Link, list[Link]]:
        wires: dict[Link, list[Link]] = {}
        for link in self.links():
            others = [self.lower(link), link.namespace.links.get(link.master) if link.is_port else None]
            for other in (
                *filter(None, others),
                *(self.far_ends(link) if link.kind in _ETHERNET_TUNNELS else ()),
            ):
                wires.setdefault(link, []).append(other)
                wires.setdefault(other, []).append(link)
        return wires

    def segment(self, link: Link) -> Segment:
        return self._segments.get(link) or self._segments.setdefault(link, Segment(self, link))

    def neighbours(self, link: Link) -> list[Link]:
        """The devices of other namespaces that a packet can be routed to through this one."""
        if link.kind in TUNNELS - _ETHERNET_TUNNELS:
            return self.far_ends(link)
        segment = self.segment(link)
        others = (each for each in segment.ends if each.namespace is not link.namespace)
        return [each for each in others if carries(segment.path_to(each))]

    def distances(self, address: str | None, allows: Callable[[Link], bool]) -> dict[Namespace, int]:
        """In hops to an owner of the address, through the devices that are allowed."""
        distances = {link.namespace: 0 for link in self.owners(address)}
        reached = list(distances)
        for namespace in reached:
            exits = (link for link in namespace.links.values() if not link.is_port and allows(link))
            for other in (other for link in exits for other in self.neighbours(link)):
                if other.namespace not in distances and allows(other):
                    distances[other.namespace] = distances[namespace] + 1
                    reached.append(other.namespace)
        return distances
