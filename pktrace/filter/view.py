"""Python's side of `struct view` in bpf/view.h: what a filter sees of a packet."""

from __future__ import annotations

from typing import NamedTuple

FRAME_MAX = 2048
FRAME_SLACK = 64
PACKET_OUTGOING = 4


class Member(NamedTuple):
    offset: int
    size: int


MEMBERS = {
    "skb": Member(0, 8),
    "length": Member(8, 4),
    "captured": Member(12, 4),
    "outbound": Member(16, 1),
    "has_link": Member(17, 1),
    "pkt_type": Member(18, 1),
    "ifindex": Member(20, 4),
    "netns": Member(24, 4),
    "netns_sets": Member(28, 4),
    "dev": Member(32, 16),
    "comm": Member(48, 16),
    "pid": Member(64, 4),
    "frame": Member(72, FRAME_MAX + FRAME_SLACK),
}
FRAME = MEMBERS["frame"].offset
SIZE = FRAME + MEMBERS["frame"].size
