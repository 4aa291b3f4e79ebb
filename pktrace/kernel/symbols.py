"""Where functions are, and whether ftrace can probe them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Set
from typing import Callable, NamedTuple

from pktrace.errors import CannotTrace
from pktrace.kernel.host import kernel_version, read_text
from pktrace.kernel.machines import HERE, LANDING_PAD_SIZE

KALLSYMS = "/proc/kallsyms"
FTRACE_LISTS = (
    "/sys/kernel/tracing/available_filter_functions_addrs",
    "/sys/kernel/debug/tracing/available_filter_functions_addrs",
    "/proc/1/root/sys/kernel/tracing/available_filter_functions_addrs",  # the host's, from a container
)
KPTR_RESTRICT = "/proc/sys/kernel/kptr_restrict"
VMLINUX = "vmlinux"
_ADDRESSES_LISTED_SINCE = (6, 5)

# The compiler's copies of a whole function. A .part or .cold is only a piece of one.
# An .isra or .constprop may lack the arguments that BTF states, so only followed packets are known there.
# LTO renames a static function that another file has come to call, and leaves it as it is.
_CLONE = re.compile(rb"\.(?:isra|constprop|llvm)\.")
_PIECE = re.compile(rb"\.(?:part|cold)\b")

ReadMemory = Callable[[int], bytes]


class Symbol(NamedTuple):
    address: int
    is_clone: bool  # its arguments may not be those that BTF states
    traceable: bool = True
    is_renamed: bool = False  # so the kernel does not find it by its name in BTF


Symbols = dict[tuple[str, str], list[Symbol]]  # by module and name


def find_functions(names: Set[str], read: ReadMemory) -> Symbols:
    """ftrace's list is the shorter and the surer, but it needs tracefs and Linux 6.5."""
    wanted = {name.encode() for name in names}
    found: Symbols = {}
    for path in FTRACE_LISTS:
        try:
            for key, site, suffix in _scan(path, wanted, columns=2):
                entry = site - HERE.site_distance
                is_padded = read(entry - LANDING_PAD_SIZE).startswith(HERE.landing_pads)
                found.setdefault(key, []).append(_symbol(entry - LANDING_PAD_SIZE * is_padded, suffix, True))
        except OSError:
            continue
        return found
    listed = None
    for key, address, suffix in _scan(KALLSYMS, wanted, columns=3):
        if not address:
            raise CannotTrace(_how_to_show_addresses())
        code = read(address)
        code = code[LANDING_PAD_SIZE:] if code.startswith(HERE.landing_pads) else code
        traceable = code.startswith(HERE.idle_entry)
        if code.startswith(HERE.busy_entry):
            listed = _ftrace_names() if listed is None else listed
            traceable = not listed or any(f"\n{key[1]}{end}".encode() in listed for end in "\n .")
        found.setdefault(key, []).append(_symbol(address, suffix, traceable))
    return found


def _symbol(address: int, suffix: bytes, traceable: bool) -> Symbol:
    return Symbol(address, bool(suffix) and not suffix.startswith(b"llvm."), traceable, bool(suffix))


def _how_to_show_addresses() -> str:
    if read_text(KPTR_RESTRICT).strip() == "2":
        why, remedies = "kernel.kptr_restrict is 2", ["run `sysctl kernel.kptr_restrict=1`"]
    else:
        why, remedies = "this process lacks CAP_SYSLOG", ["give it that capability"]
    if kernel_version() >= _ADDRESSES_LISTED_SINCE:
        remedies.insert(0, "run `mount -t tracefs none /sys/kernel/tracing`")
    return f"The kernel hides its functions' addresses, because {why}. To trace, {', or '.join(remedies)}."


def sources() -> list[bool]:
    """Which of ftrace's lists can be read. What is found without them is less sure."""
    return [os.path.exists(name) for path in FTRACE_LISTS for name in (path, path.removesuffix("_addrs"))]


def _ftrace_names() -> bytes:
    """Empty without tracefs."""
    for path in FTRACE_LISTS:
        with contextlib.suppress(OSError), open(path.removesuffix("_addrs"), "rb") as file:
            return b"\n" + file.read()
    return b""


def _scan(path: str, wanted: Set[bytes], columns: int) -> Iterator[tuple[tuple[str, str], int, bytes]]:
    """The lists have up to 300,000 lines, so Python code runs only for those that matter."""
    with open(path, "rb") as file:
        while chunk := file.read(1 << 17) + file.readline():
            words = chunk.replace(b"\t[", b"[").replace(b" [", b"[").split()
            if len(words) % columns:  # some name has a space in it
                rows = (
                    line.replace(b"\t[", b"[").replace(b" [", b"[").split() for line in chunk.splitlines()
                )
                words = [word for row in rows for word in (row if len(row) == columns else [b"-"] * columns)]
            names = words[columns - 1 :: columns]
            bare = [name.partition(b"[")[0] for name in names] if b"[" in chunk else names
            rows_found = set(itertools.compress(itertools.count(), map(wanted.__contains__, bare)))
            row = position = 0
            for clone in _CLONE.finditer(chunk):
                row += chunk.count(b"\n", position, clone.start())
                position = clone.start()
                if (
                    row < len(bare)
                    and bare[row].partition(b".")[0] in wanted
                    and not _PIECE.search(bare[row])
                ):
                    rows_found.add(row)
            for row in sorted(rows_found):
                if columns == 3 and words[3 * row + 1] not in b"tTwW":
                    continue
                name, _, suffix = bare[row].partition(b".")
                module = names[row][len(bare[row]) + 1 : -1].decode() or VMLINUX
                yield (module, name.decode()), int(words[columns * row], 16), suffix
