"""`pktrace fault`: attaches the program of bpf/fault.h."""

from __future__ import annotations

import errno
import socket
import time

from pktrace import abi
from pktrace.collect.load.links import Links
from pktrace.collect.load.memory import Shared
from pktrace.collect.load.templates import Templates
from pktrace.collect.request import Fault
from pktrace.errors import CannotTrace
from pktrace.kernel import bpf, host
from pktrace.kernel.btf import FUNC, Btf
from pktrace.subsystems.transport.injection import HOOK, own_program_name

_ENOTSUPP = 524  # the kernel's own number, which the C library does not know


def start_clock(fault: Fault, shared: Shared) -> None:
    """Its time runs from now."""
    if fault.seconds:
        now = time.monotonic_ns() - host.monotonic_shift()
        shared.set("fault_deadline", now + round(fault.seconds * 1e9))


def attach_fault(fault: Fault, templates: Templates, btf: Btf, shared: Shared, links: Links) -> int:
    """Returns the program. It drops nothing until packets are admitted."""
    if not (hook := btf.find(HOOK, FUNC)):
        raise CannotTrace(
            f"pktrace fault drops packets in {HOOK}, and this kernel was built without it "
            "(CONFIG_SECURITY_NETWORK). Use tc's netem here."
        )
    plan = abi.Fault(
        first=fault.first,
        share=round(fault.percent / 100 * 2**32),
        seed=fault.seed,
        collector=templates.bearings(0).process,
    )
    shared.set_item("fault", 0, abi.FAULT.pack(plan))
    target = bpf.Target(bpf.PROG_TRACING, bpf.MODIFY_RETURN, hook.id)
    program = templates.load("before_socket", target, own_program_name())
    try:
        links.add(bpf.link_trampoline(program, bpf.MODIFY_RETURN))
    except OSError as error:
        if error.errno in (_ENOTSUPP, errno.EOPNOTSUPP):
            raise CannotTrace(
                f"pktrace fault needs a BPF trampoline on {HOOK}, and this kernel cannot make one. On arm64 "
                "that takes CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS. Use tc's netem here."
            ) from None
        raise CannotTrace(
            f"The kernel refused to let pktrace fault attach to {HOOK}: {error.strerror}. Another tool "
            "may hold that function, such as a trace through pktrace's module. End that first."
        ) from None
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with sender, receiver:
        sender.send(b"")  # passes the same hook
    if not shared.counter("hook_was_called"):
        raise CannotTrace(
            f"pktrace fault drops packets in {HOOK}, and this kernel never calls it: the compiler has "
            "inlined it, as LTO does. Use tc's netem here."
        )
    return program
