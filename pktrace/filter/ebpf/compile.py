"""From a filter tree to the body of the BPF function `int filter(struct view *view)`.

The function is straight-line code whose tests jump forward. Its only helper call reads kernel
memory, for `skb.*`, `cgroup` and C conditions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf import classic
from pktrace.filter.ebpf.assembler import R1, VIEW, Assembler, Label
from pktrace.filter.needs import Needs, needs_of
from pktrace.filter.tree import Connection, Pcap, Tree
from pktrace.filter.view import FRAME_MAX
from pktrace.kernel.btf import Btf


class CompiledFilter(NamedTuple):
    code: bytes
    reach: int  # how much of the frame it can read
    needs: Needs


def compile_filter(parsed: Tree | None, btf: Btf, *, exclude: Sequence[Connection] = ()) -> CompiledFilter:
    """Compile for the kernel that `btf` describes. No packet of the TCP connections in `exclude` matches."""
    parsed = parsed or Tree(test=None, headers=[])
    needs, asm, reject, reach = needs_of(parsed), Assembler(), Label(), 0
    asm.jump_if(R1, ebpf.JEQ, 0, reject)
    asm.alu(ebpf.MOV, VIEW, R1)
    matched, kept = Label(), Label()
    if isinstance(parsed.test, Pcap):
        reach = classic.Translator(asm, matched, reject, reject).run(parsed.test.code)
    elif parsed.test:
        from pktrace.filter.ebpf.emit import Emitter

        reach = Emitter(asm, btf, parsed.headers, needs, extensions=True).run(parsed.test, matched, reject)
    asm.place(matched)
    if exclude:
        from pktrace.filter.ebpf.emit import Emitter, connections_test

        test, headers = connections_test(exclude)
        reach = max(reach, Emitter(asm, btf, headers, needs, extensions=False).run(test, reject, kept))
    asm.place(kept)
    if parsed.where_c:
        from pktrace.filter.ebpf.bcc import compile_condition
        from pktrace.filter.ebpf.splice import emit_condition

        emit_condition(asm, compile_condition(parsed.where_c), reject)
    asm.exit_with(1)
    asm.place(reject)
    asm.exit_with(0)
    return CompiledFilter(code=asm.assemble(), reach=min(reach, FRAME_MAX), needs=needs)
