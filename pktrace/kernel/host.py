"""Whether this host lets a process trace, and what to do if not."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import struct
import time
from collections.abc import Iterator

from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import bpf, machines
from pktrace.kernel.btf import FUNC, Btf, BtfError, Index

BTF_FOLDER = "/sys/kernel/btf"
TOOL_SECONDS = 10
LOCKDOWN = "/sys/kernel/security/lockdown"
RETURN_ZERO = bpf.Code(struct.pack("<QQ", 0xB7, 0x95))

_CAP_SYS_ADMIN = 1 << 21
_NICE = 10
_CPUS = os.cpu_count() or 1  # asking reads a file
_tools_seconds = 0.0  # of CPU time
_FIRST_USER_NAMESPACE = 0xEFFFFFFD  # its inode is fixed
_READ_KERNEL = 113
# bpf_probe_read_kernel(stack, 8, 0), which lockdown takes away.
_READING = bpf.Code(
    struct.pack(
        "<7Q", 0xA1BF, 0xFFFFFFF8_00000107, 0x8_000002B7, 0x3B7, _READ_KERNEL << 32 | 0x85, 0xB7, 0x95
    )
)
_HELPERS = ("loop", "get_func_arg", "get_func_ret", "get_attach_cookie", "kallsyms_lookup_name")
_LOOP = "bpf_loop"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CONTAINER_REMEDY = "Start the container with `--privileged`, or run pktrace on the host."


def read_text(path: str) -> str:
    """Empty if it cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def net_sysctl(path: str) -> int:
    """A number below /proc/sys/net, in this thread's namespace. Raises ValueError if there is none."""
    return int(read_text(f"/proc/sys/net/{path}"))


def require_architecture() -> None:
    machine = os.uname().machine
    if machine not in machines.MACHINES:
        raise CannotTrace(
            f"pktrace traces only on x86-64 and arm64, and this host is {machine}. Try tcpdump there."
        )


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:3]))


def _status(field: str) -> str:
    lines = read_text("/proc/self/status").splitlines()
    return next((line.split()[1] for line in lines if line.startswith(field + ":")), "")


def may_trace(*, in_child: bool = False) -> bool:
    """Whether this process has CAP_SYS_ADMIN. With `in_child`, whether a non-root child inherits it."""
    return bool(int(_status("CapAmb" if in_child else "CapEff") or "0", 16) & _CAP_SYS_ADMIN)


def tool_path() -> str:
    """The PATH for tools and their children. A privileged process does not trust its caller's."""
    if os.geteuid() == 0 or may_trace():
        return _SYSTEM_PATH
    return f"{os.environ.get('PATH') or os.defpath}:{_SYSTEM_PATH}"


def find_tool(name: str) -> str | None:
    import shutil  # slow to import, and a plain trace does not need it

    return shutil.which(name, path=tool_path())


def require_privileges() -> None:
    if not _status("CapEff"):
        raise CannotTrace("/proc is not mounted, and pktrace reads it. Run `mount -t proc proc /proc`.")
    if not may_trace():
        if os.geteuid() != 0:
            raise CannotTrace(
                "Tracing the kernel needs root, and this is an ordinary user. Run it with sudo."
            )
        raise CannotTrace(f"This root lacks CAP_SYS_ADMIN, as in an ordinary container. {_CONTAINER_REMEDY}")
    if os.path.exists("/proc/self/ns/user") and os.stat("/proc/self/ns/user").st_ino != _FIRST_USER_NAMESPACE:
        raise CannotTrace(
            "This is root only of a user namespace, as in a rootless container, and tracing needs the "
            "host's own root. Run pktrace on the host, or in a privileged container that root started."
        )


def load_btf(path: str | None = None, index: Index | None = None) -> Btf:
    try:
        return Btf.load(path or f"{BTF_FOLDER}/vmlinux", index=index)
    except (OSError, BtfError) as error:
        why = error.strerror if isinstance(error, OSError) else str(error)
        if path:
            raise UsageError(f"Cannot use {path} as the kernel's BTF: {why}. Give a raw BTF file.") from None
        if (symbols := read_text("/proc/kallsyms")) and f" {_LOOP}\n" not in symbols:
            raise _too_old(["BTF", _LOOP]) from None
        raise CannotTrace(
            f"The kernel's BTF, {BTF_FOLDER}/vmlinux, cannot be read: {why}. pktrace finds functions through "
            "it. Boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, mount /sys, or give --kernel-btf FILE."
        ) from None


def require_features(btf: Btf) -> None:
    """Not a version, since distributions bring features to old kernels."""
    known = btf.enum("bpf_func_id")
    missing = [f"bpf_{name}" for name in _HELPERS if f"BPF_FUNC_{name}" not in known]
    if _LOOP not in missing and not btf.find(_LOOP, FUNC):  # a backport may bring only the helper's number
        missing.insert(0, _LOOP)
    if not btf.enum("skb_drop_reason"):
        missing.append("drop reasons")
    if missing:
        raise _too_old(missing)


def _too_old(missing: list[str]) -> CannotTrace:
    return CannotTrace(
        f"Linux {os.uname().release} is too old for pktrace, or built without BPF: it lacks "
        f"{', '.join(missing)}. Boot a newer kernel, such as 6.1 or later, or use tcpdump or pwru here."
    )


def require_kernel(btf_path: str | None = None, index: Index | None = None) -> Btf:
    """Comes before all other checks: nobody should fetch root or a library for a kernel that will not do."""
    require_architecture()
    btf = load_btf(btf_path, index)
    require_features(btf)
    return btf


def require_tracing_programs(btf: Btf) -> None:
    """Loads, and drops, the smallest programs that need what pktrace's programs need."""
    function = btf.find("__kfree_skb", FUNC)
    fentry = bpf.Target(bpf.PROG_TRACING, bpf.TRACE_FENTRY, function.id if function else 0)
    for target in (fentry, bpf.Target(bpf.PROG_RAW_TRACEPOINT)):
        try:
            os.close(bpf.load_program("pktrace_check", _READING, target))
        except bpf.Rejected as error:
            # A kernel without BTF of its own cannot have fentry, but may still have kprobes.
            if target != fentry or error.errno == errno.EPERM:
                raise CannotTrace(_explain(error)) from None


def _explain(error: bpf.Rejected) -> str:
    if "[confidentiality]" in read_text(LOCKDOWN) or "bpf_probe_read_kernel" in error.log:
        remedy = (
            "Boot with lockdown=integrity in its place, which allows tracing."
            if "lockdown=confidentiality" in read_text("/proc/cmdline").split()
            else f"If something writes that to {LOCKDOWN}, have it write integrity, and reboot. A kernel "
            "built with CONFIG_LOCK_DOWN_KERNEL_FORCE_CONFIDENTIALITY cannot be lowered: boot another."
        )
        return f"The kernel is in lockdown (confidentiality), which forbids reading its memory. {remedy}"
    if error.errno == errno.EPERM and _status("Seccomp") == "2":
        return f"The kernel refuses BPF tracing programs, likely by seccomp. {_CONTAINER_REMEDY}"
    if error.errno in (errno.EPERM, errno.EACCES):
        why = "a security policy or the sandbox forbids them"
    else:
        why = "it was built without them (CONFIG_BPF_EVENTS), or a sandbox forbids them"
    return (
        f"The kernel refuses BPF tracing programs ({error.strerror}): {why}. "
        "Trace on another host with --ssh, or in a virtual machine."
    )


def monotonic_shift() -> int:
    """How far this time namespace's clock is ahead of the one that BPF reads, in nanoseconds."""
    rows = map(str.split, read_text("/proc/self/timens_offsets").splitlines())
    return next((int(row[1]) * 10**9 + int(row[2]) for row in rows if row[0] == "monotonic"), 0)


def live_modules() -> dict[str, str]:
    """Each module that has finished loading, with a text that changes when it is loaded anew."""
    found = {}
    for name, size, _, _, state, address, *_ in map(str.split, read_text("/proc/modules").splitlines()):
        if state == "Live":
            try:
                found[name] = f"{size} {address} {os.stat(f'/sys/module/{name}').st_ino}"
            except OSError:
                continue
    return found


def modules_are_loading() -> bool:
    return " Loading " in read_text("/proc/modules")


def run_tool(name: str, *arguments: str, script: str = "") -> str | None:
    """Its output; None if it is not installed, fails or hangs. It runs in the calling thread's namespace."""
    import subprocess

    if (path := find_tool(name)) is None:
        return None
    global _tools_seconds
    before = sum(os.times()[2:4])
    try:
        result = subprocess.run(
            [path, *arguments],
            input=script.encode(),
            capture_output=True,
            timeout=TOOL_SECONDS,
            start_new_session=True,
            env={"PATH": tool_path(), "LC_ALL": "C"},
        )
    except (subprocess.TimeoutExpired, ValueError):
        return None
    _tools_seconds += 0 if os.getpriority(os.PRIO_PROCESS, 0) >= _NICE else sum(os.times()[2:4]) - before
    return result.stdout.decode(errors="backslashreplace") if result.returncode == 0 else None


@contextlib.contextmanager
def yielding_the_cpu() -> Iterator[None]:
    """For work of this thread that can wait. It holds up nobody, so share_of_cpus_ns leaves it out."""
    global _tools_seconds
    before, priority = time.thread_time(), os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, max(priority, _NICE))  # Linux keeps it for each thread
    try:
        yield
    finally:
        _tools_seconds -= time.thread_time() - before
        with contextlib.suppress(PermissionError):  # without CAP_SYS_NICE
            os.setpriority(os.PRIO_PROCESS, 0, priority)


def share_of_cpus_ns() -> int:
    """The CPU time of this process and of the tools that it has run, divided among the CPUs."""
    return int((time.process_time() + _tools_seconds) * 1e9) // _CPUS
