"""What a filter sees of a packet: `struct view` of bpf/view.h."""

from pktrace.abi import FRAME_MAX, FRAME_SLACK
from pktrace.abi import VIEW as MEMBERS

__all__ = ["FRAME", "FRAME_MAX", "FRAME_SLACK", "MEMBERS"]

FRAME = MEMBERS["frame"].offset
