"""Compiles a C condition on `skb` with bcc, against the running kernel's headers.

bcc runs in a process of its own, under the system's Python: that is where distributions install it,
and its licence does not mix with scapy's. It only compiles. Nothing is loaded through it.
"""

from __future__ import annotations

import os
import re
import subprocess

from pktrace.errors import CannotTrace, UsageError
from pktrace.filter.syntax.source import error_at

SYSTEM_PYTHON = "/usr/bin/python3"
TIMEOUT_SECONDS = 600  # an emulated machine takes minutes
_FILE_NAME = "--where-c"
_NO_BCC = 3  # the worker's exit code
_INSTALL_BCC = (
    f"--where-c needs bcc, and {SYSTEM_PYTHON} does not have it. Install it: apt install python3-bpfcc, or "
    "dnf install python3-bcc. (PyPI's bcc is something else.) Fields such as skb.len > 1400 need no bcc."
)

_WORKER = f"""
import sys
try:
    from bcc import BPF
except ImportError:
    sys.exit({_NO_BCC})
module = BPF(text=sys.stdin.buffer.read(), cflags=["-w", "-fno-color-diagnostics"])
sys.stdout.buffer.write(module.dump_func("condition"))
"""

# bcc puts its own copy of uapi/linux/bpf.h in place of the kernel's. An old copy lacks structs whose size
# newer headers ask for. No packet leads to one, so any size will do.
_STUBS = "".join(
    f"#define {name} stub_of_{name}\nstruct {name} {{ long opaque; }};\n"
    for name in ("bpf_wq", "bpf_rb_root", "bpf_rb_node", "bpf_refcount", "bpf_task_work")
)

# bcc leaves the first parameter alone, so the loads come out plain, those inside the kernel's inline
# functions too. splice.py turns each into a helper call.
_SOURCE = """
{stubs}
#include <linux/skbuff.h>
#include <linux/netdevice.h>
#include <linux/if_vlan.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <linux/icmp.h>
#include <net/sock.h>
int condition(struct sk_buff *skb) {{ return !!(
#line 1 "{name}"
{text}
); }}
"""


def compile_condition(text: str) -> bytes:
    """The bytecode of `int condition(struct sk_buff *skb)`."""
    _check_is_expression(text)
    _check_headers()
    try:
        done = subprocess.run(
            [SYSTEM_PYTHON, "-I", "-c", _WORKER],
            input=_SOURCE.format(stubs=_STUBS, name=_FILE_NAME, text=text).encode(),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise CannotTrace(_INSTALL_BCC) from None
    except subprocess.TimeoutExpired:
        raise CannotTrace(
            f"bcc did not compile --where-c in {TIMEOUT_SECONDS} seconds. Try skb.* fields."
        ) from None
    if done.returncode == _NO_BCC:
        raise CannotTrace(_INSTALL_BCC)
    if done.returncode:
        raise _failure(text, done.stderr.decode(errors="replace"))
    return done.stdout


def _check_is_expression(text: str) -> None:
    """Statements could define a function, and bcc attaches some functions unasked, by their name."""
    found = re.search(r"[{};#\\]|<%|%>|%:|\?\?", text)
    if found:
        raise _error_at(text, found.start(), f"it must be one expression, without {found[0]}")


def _check_headers() -> None:
    # Without headers on disk, bcc would load the kheaders module unasked.
    release = os.uname().release
    build, source = (f"/lib/modules/{release}/{name}" for name in ("build", "source"))
    is_split = os.path.isdir(build) and os.path.isdir(source)
    headers = os.environ.get("BCC_KERNEL_SOURCE", source if is_split else build)
    if not os.path.isfile(f"{headers}/include/linux/kconfig.h"):
        raise CannotTrace(
            f"--where-c needs this kernel's headers, and {headers} has none. Install them: apt install "
            f"linux-headers-{release}, or dnf install kernel-devel. Fields such as skb.len > 1400 need none."
        )


def _failure(text: str, output: str) -> UsageError | CannotTrace:
    lines = ["".join(filter(str.isprintable, line)) for line in output.splitlines()]
    first = next((line for line in lines if "error: " in line.lower()), lines[-1] if lines else "it crashed")
    own = re.match(rf"{_FILE_NAME}:(\d+):(\d+): (?:fatal )?error: (.*)", first)
    if own:
        line_start = sum(len(line) + 1 for line in text.split("\n")[: int(own[1]) - 1])
        return _error_at(text, min(line_start + int(own[2]) - 1, len(text)), own[3])
    if re.match(r"\S+\.h:\d+:", first):
        return CannotTrace(
            f"bcc cannot compile this kernel's headers: {first}. Install a newer bcc, or use skb.* fields."
        )
    return UsageError(f"bad --where-c: bcc says: {first}. Use only fields, macros and inline functions.")


def _error_at(text: str, position: int, problem: str) -> UsageError:
    return error_at(text, position, problem if problem.endswith("?") else f"{problem}.", what="--where-c")
