"""What VLAN devices and bridges that filter do to a frame, along a path of devices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace.config.namespace import Link


class Crossing(NamedTuple):
    """Of a bridge that filters. Its own device stands in for a port where the path begins or ends there."""

    bridge: Link
    way_in: Link
    way_out: Link


def crossings(path: Sequence[Link]) -> Iterator[Crossing]:
    for at, bridge in enumerate(path):
        if bridge.kind == "bridge" and bridge.data.get("vlan_filtering"):
            sides = path[max(at - 1, 0)], path[min(at + 1, len(path) - 1)]
            yield Crossing(bridge, *(each if each.master == bridge.name else bridge for each in sides))


def carries(path: Sequence[Link]) -> bool:
    """Whether an untagged frame from the first device arrives untagged at the last."""
    tags: list[int] = []
    by_bridge = {each.bridge: each for each in crossings(path)}
    for at, link in enumerate(path):
        if link.kind == "vlan" and at and path[at - 1].name == link.lower_name:
            if not tags or tags.pop() != link.data.get("id"):
                return False
        elif link.kind == "vlan":
            tags.append(link.data.get("id", 0))
        elif crossing := by_bridge.get(link):
            tags = tags or [each.first for each in crossing.way_in.vlans if each.is_pvid]
            if not tags or not crossing.way_in.vlan(tags[-1]) or not (out := crossing.way_out.vlan(tags[-1])):
                return False
            tags = tags[:-1] if out.is_untagged else tags
    return not tags
