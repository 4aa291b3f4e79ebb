"""All that the Python side knows of x86-64."""

from __future__ import annotations

MACHINE = "x86_64"
SYS_PERF_EVENT_OPEN, SYS_BPF = 298, 321

PAGE_ARRAY, PAGE_MEMORY = "vmemmap_base", "page_offset_base"  # variables that turn a page into an address
RAW_BYTES = "entry_stack"  # a struct of nothing but 4,096 bytes, to which direct loads cast
PREEMPT_COUNT = "__preempt_count"
HOT_VARIABLES = "pcpu_hot"  # held the preempt count between 6.2 and 6.14

# A function may begin with an endbr64, as compiled or once sealed. The call of ftrace follows.
LANDING_PADS = (b"\xf3\x0f\x1e\xfa", b"\x66\x0f\x1f\x00", b"\x0f\x1f\x40\xd6")
LANDING_PAD_SIZE = 4
IDLE_SITE = b"\x0f\x1f\x44\x00\x00"
BUSY_SITE = (b"\xe8", b"\xe9", b"\xcc")  # in someone's use, or a function that just begins with a call
AT_ENTRY = ("+0x1", "+0x4", "+0x5", "+0x9")  # how a stack shows a function that is stopped at its probe
