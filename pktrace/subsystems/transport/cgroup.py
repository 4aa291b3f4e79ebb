"""BPF programs on a cgroup's hooks, such as those behind systemd's IPAddressDeny=."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

from pktrace.kernel import bpf, roots
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import Consulted, Diagnosis, Evidence, question
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.transport.sockets import FILTERED

CALL_HOOK = "__cgroup_bpf_run_filter_sock_addr"
_PACKET_HOOK = "__cgroup_bpf_run_filter_skb"  # called only for a socket whose cgroup has a program
_NODE = "sk.sk_cgrp_data.cgroup.kn"
AT_CALL, AT_PACKET = (
    Evidence(function, hook="atype", cgroup_id=f"{_NODE}.id?", cgroup=f"{_NODE}.name as string?")
    for function in (CALL_HOOK, _PACKET_HOOK)
)
_OWN_FILTER = Evidence(_PACKET_HOOK, own_filter_length="sk.sk_filter.prog.len")
_AFTER_INGRESS = Consulted("security_sock_rcv_skb")
# With bpftool's word for each, and its number in enum bpf_attach_type.
_HOOKS = {
    "CGROUP_INET_INGRESS": ("ingress", 0),
    "CGROUP_INET_EGRESS": ("egress", 1),
    "CGROUP_INET4_CONNECT": ("connect4", 10),
    "CGROUP_INET6_CONNECT": ("connect6", 11),
    "CGROUP_UDP4_SENDMSG": ("sendmsg4", 14),
    "CGROUP_UDP6_SENDMSG": ("sendmsg6", 15),
}

UNNAMED = FILTERED.variant(
    "cgroup",
    "A program on the {hook} hook of its socket's cgroup{name} refused it.",
    "host: bpftool prog show",
    headline="by a cgroup's program",
)
NAMED = FILTERED.variant(
    "cgroup-program",
    "Its socket is in cgroup {path}, and the {hook} hook refused it: {programs}.",
    "host: bpftool cgroup tree {folder} effective",
    headline=UNNAMED.headline,
)


class Attached(NamedTuple):
    id: int
    name: str
    cgroup: str  # the socket's own, or one above it


class Cgroup(NamedTuple):
    path: str
    folder: str
    programs: list[Attached]


def _find(cgroup_id: int) -> tuple[str, str, str] | None:
    """The way to the host's root, the mount and the folder. A cgroup's id is the inode of its folder."""
    for mount, root in roots.cgroup_mounts():
        for folder, _, _ in os.walk(root + mount):
            with contextlib.suppress(FileNotFoundError):
                if os.stat(folder).st_ino == cgroup_id:
                    return root, root + mount, folder
    return None


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _program_ids(folder: str, attach_type: int, *, inherited: bool) -> list[int]:
    with _closing(os.open(folder, os.O_RDONLY)) as cgroup:
        return bpf.cgroup_program_ids(cgroup, attach_type, inherited=inherited)


@question(Cgroup)
def cgroup_programs(cgroup_id: int, attach_type: int) -> Cgroup | None:
    if not (found := _find(cgroup_id)):
        return None
    root, mount, folder = found
    parts = folder[len(mount) :].split("/")
    paths = ["/".join(parts[:depth]) or "/" for depth in range(1, len(parts) + 1)]
    homes = {
        number: path for path in paths for number in _program_ids(mount + path, attach_type, inherited=False)
    }
    programs = []
    for number in _program_ids(folder, attach_type, inherited=True):
        with _closing(bpf.open_program(number)) as program:
            programs.append(Attached(number, bpf.program_info(program).name, homes.get(number, "")))
    return Cgroup(paths[-1], folder.removeprefix(root), programs)


def _by_its_programs(case: Case, seen: SimpleNamespace, *, inferred: bool) -> Diagnosis:
    hook, attach_type = _HOOKS[seen.hook]
    cgroup = case.ask(cgroup_programs, seen.cgroup_id, attach_type) if seen.cgroup_id else None
    if not cgroup or not cgroup.programs:
        return UNNAMED(inferred=inferred, hook=hook, name=f" {seen.cgroup}" if seen.cgroup else "")
    # They all run, and the kernel keeps only their combined result.
    programs = " or ".join(
        f"program {each.name or 'without a name'} (id {each.id})" + (each.cgroup and f" on {each.cgroup}")
        for each in cgroup.programs
    )
    is_unit = any(
        each.cgroup.endswith((".service", ".slice", ".scope", ".socket")) for each in cgroup.programs
    )
    advice = "For a systemd unit, look at IPAddressDeny= and RestrictNetworkInterfaces=."
    return NAMED(
        inferred=inferred,
        more=advice if is_unit and hook in ("ingress", "egress") else "",
        path=cgroup.path,
        folder=cgroup.folder,
        hook=hook,
        programs=programs,
    )


@explains(near=_PACKET_HOOK, reasons="BPF_CGROUP_EGRESS", needs=[AT_PACKET])
def on_its_way_out(case: Case) -> Diagnosis | None:
    seen = case.last(AT_PACKET)
    return (
        _by_its_programs(case, seen, inferred=False) if seen and seen.hook == "CGROUP_INET_EGRESS" else None
    )


@explains(near=_PACKET_HOOK, reasons="SOCKET_FILTER", needs=[AT_PACKET, _AFTER_INGRESS])
def on_its_way_in(case: Case) -> Diagnosis | None:
    """The cgroup's programs come first, then the security modules, then the socket's own filter."""
    if case.last(_OWN_FILTER):  # LTO inlines the hop between them, and keeps its symbol
        return None
    seen = case.last(AT_PACKET)
    if seen and seen.hook == "CGROUP_INET_INGRESS" and case.lacks(_AFTER_INGRESS, seen.at):
        return _by_its_programs(case, seen, inferred=True)
    return None


@explains(calls=True, near=CALL_HOOK)
def at_the_call(case: Case) -> Diagnosis | None:
    seen = case.last(AT_CALL)
    return _by_its_programs(case, seen, inferred=False) if seen and seen.hook in _HOOKS else None
