"""What one traced call costs through the module, with one function attached and with all of them.

    ICOUNT=1 lab/guest 6.12 'python -m bench.trampoline /path/to/pktrace.ko'

Under ICOUNT a nanosecond is an instruction. The module's kernel tests use the BPF helpers here too.
"""

from __future__ import annotations

import argparse
import ctypes
import errno
import fcntl
import mmap
import os
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pktrace import abi
from pktrace.kernel import btf, trampoline
from pktrace.kernel.trampoline import Target, Trampoline

MEASURED = "__x64_sys_getpgid"
CALLS, ROUNDS = 100, 50  # a round is far shorter than a timer tick, so the quickest had none
TOLERANCE = 0.10

_SYS_PERF_EVENT_OPEN, _SYS_BPF = 298, 321
_MAP_CREATE, _PROG_LOAD, _RAW_TRACEPOINT_OPEN, _LINK_CREATE = 0, 5, 17, 28
_ATTACH_FENTRY, _ATTACH_KPROBE_MULTI = 24, 42
_MAP_ARRAY, _MAP_MMAPABLE = 2, 1 << 10
_PERF_ENABLE, _PERF_SET_BPF = 0x2400, 0x40042408
KPROBE, RAW_TRACEPOINT, TRACING = 2, 17, 26

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def system_call(*words: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bpf(command: int, attributes: bytes) -> int:
    buffer = ctypes.create_string_buffer(attributes)
    return system_call(_SYS_BPF, command, ctypes.addressof(buffer), len(attributes))


def instruction(opcode: int, dst: int = 0, src: int = 0, offset: int = 0, immediate: int = 0) -> bytes:
    return struct.pack("=BBhi", opcode, dst | src << 4, offset, immediate)


def returning(value: int) -> bytes:
    return instruction(0xB7, immediate=value) + instruction(0x95)


def owned(stack: ExitStack, descriptor: int) -> int:
    stack.callback(os.close, descriptor)
    return descriptor


def load_program(
    stack: ExitStack, code: bytes, kind: int = RAW_TRACEPOINT, attach_type: int = 0, btf_id: int = 0
) -> int:
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"GPL")
    pointers = ctypes.addressof(text), ctypes.addressof(licence)
    attributes = struct.pack("=IIQQ44xI36xI", kind, len(code) // 8, *pointers, attach_type, btf_id)
    return owned(stack, bpf(_PROG_LOAD, attributes))


def create_map(stack: ExitStack, kind: int, key_size: int, value_size: int, size: int, flags: int = 0) -> int:
    return owned(stack, bpf(_MAP_CREATE, struct.pack("=5I", kind, key_size, value_size, size, flags)))


def shared_words(stack: ExitStack, count: int) -> tuple[int, memoryview]:
    """An array map with one value, and that value as 32-bit words."""
    descriptor = create_map(stack, _MAP_ARRAY, 4, 4 * count, 1, _MAP_MMAPABLE)
    memory = stack.enter_context(mmap.mmap(descriptor, 4 * count))
    return descriptor, stack.enter_context(memoryview(memory).cast("I"))


def attach_fentry(stack: ExitStack, name: str) -> None:
    function = btf.Btf.load("/sys/kernel/btf/vmlinux").find(name, btf.FUNC)
    if not function:
        raise LookupError(f"{name} is not in the kernel's BTF")
    program = load_program(stack, returning(0), TRACING, _ATTACH_FENTRY, function.id)
    owned(stack, bpf(_RAW_TRACEPOINT_OPEN, struct.pack("=QI", 0, program)))


def attach_kprobe_multi(stack: ExitStack, name: str) -> None:
    program = load_program(stack, returning(0), KPROBE, _ATTACH_KPROBE_MULTI)
    names = (ctypes.c_char_p * 1)(name.encode())
    link = struct.pack("=6IQ", program, 0, _ATTACH_KPROBE_MULTI, 0, 0, 1, ctypes.addressof(names))
    owned(stack, bpf(_LINK_CREATE, link))


def attach_kprobe(stack: ExitStack, name: str) -> None:
    program = load_program(stack, returning(0), KPROBE)
    source = int(Path("/sys/bus/event_source/devices/kprobe/type").read_text())
    symbol = ctypes.create_string_buffer(name.encode())
    attributes = ctypes.create_string_buffer(struct.pack("=II48xQQ", source, 72, ctypes.addressof(symbol), 0))
    event = owned(stack, system_call(_SYS_PERF_EVENT_OPEN, ctypes.addressof(attributes), -1, 0, -1, 0))
    fcntl.ioctl(event, _PERF_SET_BPF, program)
    fcntl.ioctl(event, _PERF_ENABLE)


def text_symbols() -> list[tuple[str, int]]:
    with open("/proc/kallsyms") as lines:
        fields = (line.split() for line in lines if line[17] in "tTW" and line[19:25] != "__pfx_")
        return [(name, int(address, 16)) for address, _, name, *_ in fields]


@contextmanager
def module_loaded(path: str) -> Iterator[None]:
    """Leaves the module as it found it."""
    if trampoline.available():
        yield
        return
    subprocess.run(["insmod", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["rmmod", "pktrace"], check=True)


def call_time() -> float:
    """Of one getpgid(), the loop around it included."""

    def one_round() -> int:
        started = time.perf_counter_ns()
        for _ in range(CALLS):
            os.getpgid(0)
        return time.perf_counter_ns() - started

    return min(one_round() for _ in range(ROUNDS)) / CALLS


def through_module(addresses: list[int], *, always: bool, with_exit: bool = False) -> float:
    """Call time with these functions attached in one step. No hint is set, so only `always` reaches BPF."""
    targets = [Target(address, 1, 0, 0, always, with_exit) for address in addresses]
    with ExitStack() as stack:
        program = load_program(stack, returning(1))
        tracer = stack.enter_context(Trampoline())
        tracer.set_hints(shared_words(stack, abi.MODULE_HINTS)[0])
        started = time.perf_counter()
        skipped = tracer.attach(program, program, targets)
        attaching = time.perf_counter() - started
        result = call_time()
        started = time.perf_counter()
    closing = time.perf_counter() - started
    trampoline.settle()
    unpatching = time.perf_counter() - started
    if len(addresses) == 1 and skipped:
        raise LookupError(f"{MEASURED} was skipped: {skipped[addresses[0]]}")
    if len(addresses) > 1:
        print(
            f"{len(addresses) - len(skipped):,} functions ({len(skipped)} skipped): attached in "
            f"{attaching:.2f} s, closed in {closing:.3f} s, unpatched in {unpatching:.2f} s",
            file=sys.stderr,
        )
    return result


def measure() -> bool:
    """Prints the table. Returns whether a call costs no more with all functions attached than with one."""
    with open("/sys/kernel/tracing/available_filter_functions") as lines:
        traceable = {line.split()[0] for line in lines}
    symbols = text_symbols()
    measured = dict(symbols)[MEASURED]
    others = sorted({address for name, address in symbols if name in traceable} - {measured})
    untraced, level = call_time(), True

    print(f"| Added to one call, Linux {os.uname().release} | One function attached | All attached |")
    print("|---|---:|---:|")
    for label, always in (("rejected by the stub", False), ("empty program", True)):
        alone = through_module([measured], always=always) - untraced
        # The system call passes other functions too. Their share is what remains without the measured one.
        among_all = through_module([measured, *others], always=always) - through_module(others, always=always)
        level &= among_all - alone <= TOLERANCE * alone
        print(f"| trampoline, {label} | {alone:.0f} | {among_all:.0f} |", flush=True)
    both = through_module([measured], always=True, with_exit=True) - untraced
    print(f"| trampoline, empty programs on entry and exit | {both:.0f} | |", flush=True)

    peers = {"fentry": attach_fentry, "kprobe_multi": attach_kprobe_multi, "kprobe": attach_kprobe}
    for label, attach in peers.items():
        with ExitStack() as stack:
            try:
                attach(stack, MEASURED)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
                print(f"| {label}, empty program | not in this kernel | |", flush=True)
            else:
                print(f"| {label}, empty program | {call_time() - untraced:.0f} | |", flush=True)
        wait_until_untraced()
    return level


def wait_until_untraced(timeout: float = 30.0) -> None:
    """The kernel takes some links down after their descriptor is closed."""
    deadline = time.monotonic() + timeout
    while MEASURED in Path("/sys/kernel/tracing/enabled_functions").read_text():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{MEASURED} is still traced")
        time.sleep(0.05)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("module", nargs="?", default=os.environ.get("PKTRACE_KMOD"), help="pktrace.ko")
    module = parser.parse_args().module
    if not module and not trampoline.available():
        parser.error("the module is not loaded: give its path")
    with module_loaded(module):
        level = measure()
    print(f"\nAt most {TOLERANCE:.0%} more with all functions than with one: {'yes' if level else 'NO'}")
    return 0 if level else 1


if __name__ == "__main__":
    sys.exit(main())
