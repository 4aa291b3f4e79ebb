"""pktrace doctor: what this host can do, and how to get the rest."""

from __future__ import annotations

import argparse
import contextlib
import os
import textwrap
from collections.abc import Iterator
from typing import Callable, NamedTuple

from pktrace.collect import backends
from pktrace.collect.request import Request
from pktrace.collect.tracer import Tracer
from pktrace.errors import CannotTrace, PktraceError
from pktrace.filter.parse import parse
from pktrace.kernel import host, libbpf, namespaces
from pktrace.kernel.btf import FUNC, Btf
from pktrace.output.safe import printable


class Check(NamedTuple):
    status: str  # ok; no: an extra is missing; FAILED: tracing is impossible
    subject: str
    text: str


def _attempt(subject: str, attempt: Callable[[], object], success: str, failure: str = "FAILED") -> Check:
    try:
        attempt()
    except PktraceError as error:
        return Check(failure, subject, str(error))
    return Check("ok", subject, success)


def _requirements() -> list[Check]:
    system = os.uname()
    kernel = _attempt("kernel", host.require_kernel, f"Linux {system.release} on {system.machine}")
    checks = [
        kernel,
        _attempt("privileges", host.require_privileges, "root of the host"),
        *([Check("ok", "BTF", f"{host.BTF_FOLDER}/vmlinux")] if kernel.status == "ok" else []),
        _attempt("libbpf", libbpf.require, libbpf.LIBRARY),
    ]
    if all(check.status == "ok" for check in checks[:3]):
        takes = "the kernel takes tracing programs"
        checks.append(_attempt("BPF", lambda: host.require_tracing_programs(host.load_btf()), takes))
    return checks


def _trial() -> Check:
    try:
        with contextlib.ExitStack() as stack:
            tracer = Tracer(Request(backend="auto"), stack)
            if tracer.backend.name == "kprobe":  # attaching would take minutes
                return Check("ok", "default", " ".join(["kprobe.", *tracer.notices]))
            tracer.start(lambda _text: None, lambda: False)
            counts = tracer.function_counts()
    except PktraceError as error:
        return Check("FAILED", "trial", str(error))
    attached = f"{counts.attached:,} of {counts.found:,} functions attached through {tracer.backend.name}."
    return Check("ok", "trial", " ".join([attached, *tracer.notices]))


def _abilities(btf: Btf) -> Iterator[Check]:
    for backend in backends.ALL:
        obstacle = backend.obstacle(btf)
        yield Check("no" if obstacle else "ok", backend.name, obstacle or backend.description)
    if btf.find("bpf_rdonly_cast", FUNC):
        yield Check("ok", "direct loads", "packets are read without helper calls")
    else:
        yield Check("no", "direct loads", "they need Linux 6.2; a matching packet costs more without them")
    yield _trial()


def _tools() -> Iterator[Check]:
    for notice in namespaces.container_notices() if host.may_trace() else ():
        yield Check("no", "container", notice)
    yield _attempt("libpcap", lambda: parse("tcp"), "for filters in pcap syntax", failure="no")
    if host.find_tool("nft"):
        yield Check("ok", "nft", "for the text of firewall rules")
    else:
        yield Check("no", "nft", "firewall rules are shown by handle only. Install nftables.")
    if os.path.isdir(f"/lib/modules/{os.uname().release}/build"):
        yield Check("ok", "headers", "for `pktrace kmod build`, and with python3-bpfcc for --where-c")
    else:
        remedy = f"Install linux-headers-{os.uname().release}."
        yield Check("no", "headers", f"only --where-c and `pktrace kmod build` need them. {remedy}")


def main(_options: argparse.Namespace) -> int:
    checks = _requirements()
    if all(check.status == "ok" for check in checks):
        checks += _abilities(host.load_btf())
    checks += _tools()
    for status, subject, text in checks:
        start = f"{status:7}{subject:15}"
        print(
            textwrap.fill(
                printable(text),
                80,
                initial_indent=start,
                subsequent_indent=" " * len(start),
                break_on_hyphens=False,
            )
        )
    if any(check.status == "FAILED" for check in checks):
        print("\nThis host cannot trace. `pktrace report` and `pktrace --ssh HOST` work all the same.")
        print(CannotTrace.INSTEAD)
        return CannotTrace.exit_code
    print("\nThis host can trace.")
    return 0
