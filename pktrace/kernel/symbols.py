"""Where functions are, and whether ftrace can probe them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Set
from typing import Callable, NamedTuple

from pktrace.errors import CannotTrace
from pktrace.kernel import x86

KALLSYMS = "/proc/kallsyms"
FTRACE_LISTS = (
    "/sys/kernel/tracing/available_filter_functions_addrs",
    "/sys/kernel/debug/tracing/available_filter_functions_addrs",
    "/proc/1/root/sys/kernel/tracing/available_filter_functions_addrs",  # the host's, from a container
)
VMLINUX = "vmlinux"

# The compiler's copies of a whole function. A .part or .cold is only a piece of one.
_CLONE = re.compile(rb"\.(?:isra|constprop|llvm)\.")
_PIECE = re.compile(rb"\.(?:part|cold)\b")

ReadMemory = Callable[[int], bytes]


class Symbol(NamedTuple):
    address: int
    is_clone: bool  # its arguments may not be those that BTF states
    traceable: bool = True


Symbols = dict[tuple[str, str], list[Symbol]]  # by module and name


def find_functions(names: Set[str], read: ReadMemory) -> Symbols:
    """ftrace's list is the shorter and the surer, but it needs tracefs and Linux 6.5."""
    wanted = {name.encode() for name in names}
    found: Symbols = {}
    for path in FTRACE_LISTS:
        try:
            for key, site, is_clone in _scan(path, wanted, columns=2):
                padded = site - x86.LANDING_PAD_SIZE
                start = padded if read(padded).startswith(x86.LANDING_PADS) else site
                found.setdefault(key, []).append(Symbol(start, is_clone))
        except OSError:
            continue
        return found
    listed = None
    for key, address, is_clone in _scan(KALLSYMS, wanted, columns=3):
        if not address:
            raise CannotTrace(
                "The kernel hides its functions' addresses. Mount tracefs (`mount -t tracefs none "
                "/sys/kernel/tracing`), or run with CAP_SYSLOG and `sysctl kernel.kptr_restrict=1`."
            )
        code = read(address)
        code = code[x86.LANDING_PAD_SIZE :] if code.startswith(x86.LANDING_PADS) else code
        traceable = code.startswith(x86.IDLE_SITE)
        if code.startswith(x86.BUSY_SITE):
            listed = _ftrace_names() if listed is None else listed
            traceable = not listed or any(f"\n{key[1]}{end}".encode() in listed for end in "\n .")
        found.setdefault(key, []).append(Symbol(address, is_clone, traceable))
    return found


def _ftrace_names() -> bytes:
    """Empty without tracefs."""
    for path in FTRACE_LISTS:
        with contextlib.suppress(OSError), open(path.removesuffix("_addrs"), "rb") as file:
            return b"\n" + file.read()
    return b""


def _scan(path: str, wanted: Set[bytes], columns: int) -> Iterator[tuple[tuple[str, str], int, bool]]:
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
                name, dot, _ = bare[row].partition(b".")
                module = names[row][len(bare[row]) + 1 : -1].decode() or VMLINUX
                yield (module, name.decode()), int(words[columns * row], 16), bool(dot)
