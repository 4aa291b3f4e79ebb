"""The namespaces, devices, containers and pods that a host had during a trace.

A name that is none of these matches no packet, so it must not be taken for a place where all was well.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pktrace import typed
from pktrace.kernel.containers import Identity, names_of
from pktrace.model import Header, Leg, spoken
from pktrace.stream.records import Names

if TYPE_CHECKING:
    from pktrace.filter.tree import Tree

_MAX_NAMES = 1 << 16


class Places:
    """One host's, from the collector's lists and from the packets' paths."""

    def __init__(self) -> None:
        self.is_listed = False  # if not, a place is known only by its packets
        self.lists_containers = False
        self.has_packets = False
        self.names: set[tuple[str, str]] = set()  # each with its kind: netns, device, container or pod
        self.identities: set[Identity] = set()

    def add(self, names: Names) -> None:
        self.is_listed |= names.places is not None
        self.lists_containers |= names.containers is not None
        for kind, listed in (names.places or {}).items():
            self.note(kind, *listed)
        self.note("netns", *(names.namespaces or {}).values())
        for tenants in (names.containers or {}).values():
            self.note("netns", tenants.netns)
            if len(self.identities) < _MAX_NAMES:
                self.identities.update(Identity(*each) for each in tenants.identities)

    def see(self, legs: Iterable[Leg]) -> None:
        self.has_packets = True
        for leg in legs:
            self.note("netns", leg.netns, spoken(leg.netns))
            self.note("device", leg.dev)

    def note(self, kind: str, *names: str | None) -> None:
        if len(self.names) < _MAX_NAMES:
            self.names.update((kind, name) for name in names if name)


class Absent(NamedTuple):
    kind: str
    name: str
    others: frozenset[str]
    is_listed: bool

    def __str__(self) -> str:
        """A sentence without its start in capitals, and without its last full stop."""
        from pktrace.filter.syntax.unknown import listing

        # An inode is no likely correction of a name.
        others = {name for name in self.others if not name.isdecimal()} or self.others
        text = f"this trace has no {self.kind} {self.name!r}. "
        text += f"It has: {listing(self.name, others)}" if others else f"It has no {self.kind} at all"
        return text if self.is_listed else f"{text}. It knows only those that its packets passed"


def _places(headers: Iterable[Header]) -> list[Places]:
    return [header.places for header in headers if isinstance(header.places, Places)]


def _identities(hosts: Sequence[Places]) -> list[Identity]:
    from pktrace.filter.interpret.recorded_places import identity_behind

    identities = [identity for host in hosts for identity in list(host.identities)]
    for host in hosts:
        if not host.is_listed and not host.lists_containers:  # then only their namespaces' names are known
            identities += [identity_behind(name) for kind, name in list(host.names) if kind == "netns"]
    return identities


def find_absent(
    headers: Iterable[Header], kind: str, name: str, fits: Callable[[str], bool]
) -> Absent | None:
    """None if some host had a place of this kind whose name `fits`."""
    hosts = _places(headers)
    # Copied first, because the API asks while another thread reads the trace.
    known = {each for host in hosts for its_kind, each in list(host.names) if its_kind == kind}
    if not hosts or any(map(fits, known)):
        return None
    if kind in ("container", "pod"):
        known |= names_of(kind, _identities(hosts))
    return Absent(kind, name, frozenset(known), all(host.is_listed for host in hosts))


def absent_from_filters(headers: Sequence[Header], further: Sequence[Tree]) -> list[Absent]:
    """What the hosts' own filters and the `further` ones ask for in vain."""
    own = [header for header in headers if header.filter_tree is not None and _can_tell_of_its_filter(header)]
    if not own and not further:
        return []
    from pktrace.filter.tree import Tree

    trees = list(further)
    for header in own:
        try:
            trees.append(typed.load(Tree, header.filter_tree))
        except typed.Malformed:  # a damaged recording
            continue
    return list(dict.fromkeys(each for tree in trees for each in _absent_from(tree, headers) if each))


def _can_tell_of_its_filter(header: Header) -> bool:
    """Without lists, a packet that the filter has picked is the only sign that its names were right."""
    return any(host.is_listed or not host.has_packets for host in _places([header]))


def _absent_from(tree: Tree, headers: Sequence[Header]) -> Iterator[Absent | None]:
    from pktrace.filter.needs import wanted_places

    identities = _identities(_places(headers))
    for kind, text in wanted_places(tree):
        if kind == "device" or not any(each.is_called(kind, text) for each in identities):
            yield find_absent(headers, kind, text, _as_in_a_filter(kind, text))


def _as_in_a_filter(kind: str, text: str) -> Callable[[str], bool]:
    if kind == "device" and text.endswith("*"):
        return lambda name: name.startswith(text[:-1])
    spellings = {text, re.sub("^((/var)?/run/netns/|inode:)", "", text)} if kind == "netns" else {text}
    return spellings.__contains__
