"""An interpreter for classic BPF. Unlike libpcap's, it tells a load past the end from a mismatch."""

from __future__ import annotations

import operator
from collections.abc import Callable

from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf import classic
from pktrace.filter.interpret.dissect import Frame
from pktrace.filter.tree import ClassicCode

_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    ebpf.ADD: operator.add,
    ebpf.SUB: operator.sub,
    ebpf.MUL: operator.mul,
    ebpf.DIV: operator.floordiv,
    ebpf.MOD: operator.mod,
    ebpf.AND: operator.and_,
    ebpf.OR: operator.or_,
    ebpf.XOR: operator.xor,
    ebpf.LSH: lambda value, count: value << min(count, 32),
    ebpf.RSH: operator.rshift,
    ebpf.NEG: lambda value, _: -value,
}
_TESTS: dict[int, Callable[[int, int], int]] = {
    ebpf.JEQ: operator.eq,
    ebpf.JGT: operator.gt,
    ebpf.JGE: operator.ge,
    ebpf.JSET: operator.and_,
}


def run_classic(code: ClassicCode, frame: Frame) -> bool | None:
    """None after a division by zero. Raises NotCaptured."""
    a = x = index = 0
    scratch: dict[int, int] = {}

    def load(opcode: int, constant: int) -> int:
        mode, size = opcode & 0xE0, classic.SIZES[opcode & 0x18]
        if mode in (classic.ABSOLUTE, classic.INDEXED):
            return frame.number(constant + (x if mode == classic.INDEXED else 0), size)
        if mode == classic.HEADER_LENGTH:
            return 4 * (frame.number(constant, 1) & 0xF)
        return {classic.SCRATCH: scratch.get(constant, 0), classic.LENGTH: frame.length}.get(mode, constant)

    while True:
        opcode, if_true, if_false, constant = code[index]
        kind, operation = opcode & 7, opcode & 0xF0
        operand = x if opcode & ebpf.BY_REGISTER else constant
        index += 1
        if kind == ebpf.LD:
            a = load(opcode, constant)
        elif kind == ebpf.LDX:
            x = load(opcode, constant)
        elif kind in (ebpf.ST, ebpf.STX):
            scratch[constant] = a if kind == ebpf.ST else x
        elif kind == ebpf.ALU:
            if operation in (ebpf.DIV, ebpf.MOD) and not operand:
                return None
            a = _ARITHMETIC[operation](a, operand) & classic.WORD
        elif opcode == ebpf.JMP | ebpf.JA:
            index += constant
        elif kind == ebpf.JMP:
            index += if_true if _TESTS[operation](a, operand) else if_false
        elif kind == classic.RET:
            return bool(a if opcode & classic.RETURN_A else constant)
        else:
            a = x = x if opcode & classic.COPY_X_TO_A else a
