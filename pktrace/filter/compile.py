"""From a filter tree to the body of the BPF function `int filter(struct view *view)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.filter import classic, ebpf
from pktrace.filter.ebpf import R1, VIEW, Assembler, Label
from pktrace.filter.tree import Tree
from pktrace.kernel.btf import Btf


class CompiledFilter(NamedTuple):
    code: bytes
    reach: int
    needs_vlan: bool
    needs_place: bool
    needs_sender: bool
    needs_link: bool
    exhaustive: bool
    namespaces: list[tuple[str, str]]


def compile_filter(
    tree: Tree | None, btf: Btf, *, exclude: Sequence[tuple[str, int, str, int]] = ()
) -> CompiledFilter:
    asm, accept, reject = Assembler(), Label(), Label()
    asm.jump_if(R1, ebpf.JEQ, 0, reject)
    asm.alu(ebpf.MOV, VIEW, R1)
    node = tree["test"] if tree else {}
    reach = classic.translate(asm, node["code"], accept, reject, reject) if node else 0
    asm.place(accept)
    asm.leave(1)
    asm.place(reject)
    asm.leave(0)
    vlan, link, changing = (bool(node.get(name)) for name in ("vlan", "link", "changing"))
    return CompiledFilter(asm.assemble(), reach, vlan, False, False, link, changing, [])
