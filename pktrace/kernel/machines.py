"""All that the Python side knows of x86-64 and arm64."""

from __future__ import annotations

import os
from typing import NamedTuple


class Machine(NamedTuple):
    elf_number: int
    sys_bpf: int
    sys_perf_event_open: int
    # Registers, by their place among the words of struct pt_regs.
    arguments: tuple[int, ...]
    result: int
    stack: int
    frame: int
    instruction: int
    link: int  # has the return address, if a call pushes none
    call_pushes: int  # bytes
    passes_large_by_pointer: bool  # a struct of over 16 bytes; if not, it lies on the stack
    returns_large_by_argument: bool  # the first, hidden one says where such a result goes
    is_weakly_ordered: bool
    landing_pads: tuple[bytes, ...]  # a function may begin with one, and the entry for ftrace follows
    site_distance: int  # from that entry to the address that ftrace lists
    idle_entry: bytes
    busy_entry: tuple[bytes, ...]  # in someone's use, or a function that just begins so


LANDING_PAD_SIZE = 4
# How a stack shows a function that is stopped at its probe, on either machine.
AT_ENTRY = ("+0x1", "+0x4", "+0x5", "+0x8", "+0x9", "+0xc", "+0xd")

X86_64 = Machine(
    elf_number=62,
    sys_bpf=321,
    sys_perf_event_open=298,
    arguments=(14, 13, 12, 11, 9, 8),  # di, si, dx, cx, r8, r9
    result=10,
    stack=19,
    frame=4,
    instruction=16,
    link=0,
    call_pushes=8,
    passes_large_by_pointer=False,
    returns_large_by_argument=True,
    is_weakly_ordered=False,
    landing_pads=(b"\xf3\x0f\x1e\xfa", b"\x66\x0f\x1f\x00", b"\x0f\x1f\x40\xd6"),  # endbr64, and sealed
    site_distance=0,
    idle_entry=b"\x0f\x1f\x44\x00\x00",
    busy_entry=(b"\xe8", b"\xe9", b"\xcc"),
)
ARM64 = Machine(
    elf_number=183,
    sys_bpf=280,
    sys_perf_event_open=241,
    arguments=tuple(range(8)),
    result=0,
    stack=31,
    frame=29,
    instruction=32,
    link=30,
    call_pushes=0,
    passes_large_by_pointer=True,
    returns_large_by_argument=False,
    is_weakly_ordered=True,
    landing_pads=(b"\x5f\x24\x03\xd5",),  # bti c
    site_distance=4,
    idle_entry=b"\xe9\x03\x1e\xaa",  # mov x9, lr
    busy_entry=(b"\x80\x00\x20\xd4",),  # a kprobe's brk
)
MACHINES = {"x86_64": X86_64, "aarch64": ARM64}
HERE = MACHINES.get(os.uname().machine, X86_64)  # any other is refused before it traces
