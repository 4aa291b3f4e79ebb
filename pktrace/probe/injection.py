"""Hands a frame to the kernel as if a device had received it.

BPF_PROG_TEST_RUN with live frames (Linux 5.18) runs an XDP program on bytes from user space. On XDP_PASS it
builds an skb for the chosen device and passes it to the network stack, as a driver does. The program is
attached to nothing, so the device stays as it was.
"""

from __future__ import annotations

import errno
import struct

from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf

MAX_FRAME = 3000  # one page, less the kernel's headroom and tailroom, which differ between versions

_XDP_PASS = 2
_RETURN_PASS = struct.pack("<BBhi", 0xB7, 0, 0, _XDP_PASS) + struct.pack("<BBhi", 0x95, 0, 0, 0)


def check_size(frame: bytes) -> None:
    if len(frame) > MAX_FRAME:
        raise UsageError(f"--inject takes a frame of {MAX_FRAME:,} bytes at most. Use a shorter payload.")


def load_program() -> int:
    try:
        return bpf.load_program("pktrace_inject", bpf.Code(_RETURN_PASS), bpf.Target(bpf.PROG_XDP))
    except OSError as error:
        raise CannotTrace(
            f"--inject needs an XDP program, and the kernel refused it: {error.strerror}. "
            "Run pktrace probe as root, or send from the other end of the link with --netns."
        ) from None


def inject(program: int, ifindex: int, frame: bytes) -> None:
    """The device is looked up in the calling thread's namespace."""
    try:
        bpf.run_on_live_frame(program, ifindex, frame)
    except OSError as error:
        too_old = " It may be older than Linux 5.18." if error.errno == errno.EINVAL else ""
        raise CannotTrace(
            f"The kernel did not inject the frame: {error.strerror}.{too_old} "
            "Send from the other end of the link instead, with --netns."
        ) from None
