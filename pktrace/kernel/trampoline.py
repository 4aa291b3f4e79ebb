"""Talks to the global trampoline module through its device."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from pktrace import abi
from pktrace.errors import CannotTrace

DEVICE = "/dev/pktrace"
FTRACE_ENABLED = "/proc/sys/kernel/ftrace_enabled"
VERSION = abi.MODULE_VERSION

REASONS = {
    abi.PKTRACE_NOT_A_FUNCTION: "no function begins at that address",
    abi.PKTRACE_NOT_TRACEABLE: "ftrace cannot trace it",
    abi.PKTRACE_DENIED: "the trampoline itself depends on it",
    abi.PKTRACE_NEVER_RETURNS: "it never returns",
    abi.PKTRACE_BAD_POSITION: "the recorded skb position is beyond its arguments",
    abi.PKTRACE_TOO_MANY_ARGUMENTS: "it has too many arguments for its exit to be traced",
    abi.PKTRACE_DUPLICATE: "it is attached already",
}

_OPEN_FAILURES = {
    errno.ENOENT: "it is not loaded. Run `sudo pktrace kmod build && sudo pktrace kmod load`.",
    errno.ENODEV: "it is not loaded. Run `sudo pktrace kmod load`.",
    errno.EACCES: "only root may use it. Run pktrace with sudo.",
    errno.EPERM: "it needs CAP_SYS_ADMIN, and a kernel that is not locked down for confidentiality. "
    "Run pktrace as root on the host.",
}


class TrampolineBusy(CannotTrace):
    """The module serves as many tracers as it can. Another back end may still work."""


class Target(NamedTuple):
    address: int  # as in kallsyms
    argument_count: int  # in 8-byte slots
    skb_position: int | None  # the slot, from 0
    cookie: int
    always: bool = False  # run the program whatever the hints say; implied without an skb or without hints
    exit: bool = False  # ignored if there is no exit program


def available() -> bool:
    return os.path.exists(DEVICE)


def status() -> abi.ModuleStatus:
    """The state of the module, without taking a tracer's place."""
    descriptor = _open(os.O_RDONLY)
    try:
        return _read_status(descriptor)
    finally:
        os.close(descriptor)


def settle() -> None:
    """Waits until the functions of closed tracers are unpatched, and their programs and maps released."""
    descriptor = _open(os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, abi.MODULE_IOC_SETTLE)
    finally:
        os.close(descriptor)


class Trampoline:
    """One tracer. Closing it, or the death of the process, detaches everything."""

    def __init__(self) -> None:
        _require_ftrace()
        self._descriptor = _open(os.O_RDWR)
        # Attached, but held by another tool: the entry program runs, and the exit program does not.
        self.entry_only: set[int] = set()

    def __enter__(self) -> Trampoline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self._descriptor

    def set_hints(self, map_fd: int) -> None:
        """Once, before any attach(): an array map whose first value begins with the hints."""
        self._request("take the table of hints", abi.MODULE_IOC_SET_HINTS, struct.pack("=i", map_fd))

    def attach(
        self, entry_prog_fd: int, exit_prog_fd: int | None, targets: Iterable[Target]
    ) -> dict[int, str]:
        """Returns why each skipped address was skipped. Of targets with one address, the first counts."""
        unique: dict[int, Target] = {}
        for target in targets:
            unique.setdefault(target.address, target)
        if not unique:
            return {}
        packed = array("B", b"".join(map(pack_target, unique.values())))
        exit_fd = -1 if exit_prog_fd is None else exit_prog_fd
        request = abi.ModuleAttach(
            targets=packed.buffer_info()[0], count=len(unique), entry_fd=entry_prog_fd, exit_fd=exit_fd
        )
        self._request(
            f"attach {len(unique):,} functions", abi.MODULE_IOC_ATTACH, abi.MODULE_ATTACH.pack(request)
        )

        skipped = {}
        outcomes = packed[abi.TARGET_PLACES["outcome"].offset :: abi.MODULE_TARGET.size]
        for address, outcome in zip(unique, outcomes):
            if outcome == abi.PKTRACE_ENTRY_ONLY:
                self.entry_only.add(address)
            elif outcome != abi.PKTRACE_ATTACHED:
                skipped[address] = REASONS[outcome]
        return skipped

    def misses(self) -> int:
        """How many entries and exits were not reported since this tracer was opened, to it or to another."""
        return _read_status(self._descriptor).misses

    def close(self) -> None:
        """No program starts after this. The module unpatches the functions afterwards: see settle()."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _request(self, action: str, command: int, argument: bytes) -> None:
        try:
            fcntl.ioctl(self._descriptor, command, argument)
        except OSError as error:
            raise CannotTrace(
                f"The trampoline module could not {action}: {error.strerror}. "
                "See `dmesg`, or choose another back end with --backend."
            ) from error


def pack_target(target: Target) -> bytes:
    count, position = min(target.argument_count, abi.MODULE_NO_SKB - 1), target.skb_position
    if position is None:
        position = abi.MODULE_NO_SKB
    elif not 0 <= position < count:
        position = count  # so that it is refused, and cannot be taken for abi.MODULE_NO_SKB
    flags = abi.PKTRACE_ALWAYS * target.always | abi.PKTRACE_EXIT * target.exit
    return abi.MODULE_TARGET.pack(
        abi.ModuleTarget(target.address, target.cookie, count, position, flags, outcome=0)
    )


def _open(mode: int) -> int:
    try:
        descriptor = os.open(DEVICE, mode)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise TrampolineBusy(
                f"The trampoline module already serves {abi.MODULE_MAX_TRACERS} tracers, its limit. "
                "Stop one, or choose another back end with --backend."
            ) from None
        why = _OPEN_FAILURES.get(error.errno or 0, f"{DEVICE}: {error.strerror}. See `pktrace kmod status`.")
        raise CannotTrace(f"The trampoline module cannot be used: {why}") from None
    try:
        version = fcntl.ioctl(descriptor, abi.MODULE_IOC_VERSION)
    except OSError:
        version = None
    if version != VERSION:
        os.close(descriptor)
        raise CannotTrace(
            f"The loaded trampoline module is of version {version or 'unknown'}, and this pktrace needs "
            f"{VERSION}. As root, run `pktrace kmod unload && pktrace kmod build && pktrace kmod load`."
        )
    return descriptor


def _read_status(descriptor: int) -> abi.ModuleStatus:
    return abi.MODULE_STATUS.read(
        fcntl.ioctl(descriptor, abi.MODULE_IOC_STATUS, bytes(abi.MODULE_STATUS.size))
    )


def _require_ftrace() -> None:
    """With ftrace switched off, attaching succeeds and nothing is ever called."""
    try:
        with open(FTRACE_ENABLED) as file:
            switched_off = file.read().strip() == "0"
    except OSError:
        return
    if switched_off:
        raise CannotTrace(
            "The trampoline module cannot be used: ftrace is off. Run `sudo sysctl kernel.ftrace_enabled=1`."
        )
