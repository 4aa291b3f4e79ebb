"""Classic BPF, as libpcap writes it, translated to eBPF over `struct view`."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.assembler import R0, R2, R3, R5, STACK, VIEW, Assembler, Label, Register
from pktrace.filter.tree import ClassicCode
from pktrace.filter.view import FRAME, FRAME_MAX

RET, MISC = 6, 7
IMMEDIATE, ABSOLUTE, INDEXED, SCRATCH, LENGTH, HEADER_LENGTH = range(0, 0xC0, 0x20)
RETURN_A = 0x10
COPY_X_TO_A = 0x80
SIZES = {bits: size for size, bits in ebpf.SIZE_BITS.items()}
WORD = 0xFFFFFFFF

# Linux gives these offsets, far beyond any packet, a meaning of their own.
ANCILLARY = {0xFFFFF004: "pkt_type", 0xFFFFF008: "ifindex"}

A, X = R0, R5


def packet_loads(code: ClassicCode) -> list[tuple[int, int, int]]:
    """The mode, offset and size of each load from the packet."""
    return [
        (opcode & 0xE0, constant, SIZES[opcode & 0x18])
        for opcode, _, _, constant in code
        if opcode & 7 in (ebpf.LD, ebpf.LDX) and opcode & 0xE0 in (ABSOLUTE, INDEXED, HEADER_LENGTH)
    ]


class _Bounds(NamedTuple):
    """What holds on every path to an instruction."""

    captured: int  # at least so many bytes were captured
    highest: dict[int, int]  # the upper bound of each register, and of each (negative) stack offset

    def merged(self, other: _Bounds) -> _Bounds:
        highest = {place: max(value, other.highest[place]) for place, value in self.highest.items()}
        return _Bounds(min(self.captured, other.captured), highest)


def _scratch(number: int) -> int:
    return -4 * (number + 1)


def _highest_result(operation: int, left: int, right: int, exact: bool) -> int:
    """The most that an operation can yield, from the most that its operands can be."""
    either_bits = (1 << max(left, right).bit_length()) - 1
    result = {
        ebpf.ADD: left + right,
        ebpf.MUL: left * right,
        ebpf.DIV: left // right if exact and right else left,
        ebpf.MOD: min(left, right),
        ebpf.AND: min(left, right),
        ebpf.OR: either_bits,
        ebpf.XOR: either_bits,
        ebpf.LSH: left << min(right, 32),
        ebpf.RSH: left >> right if exact else left,
    }.get(operation, WORD)
    return min(result, WORD)


class Translator:
    """The code goes to `undecided` where libpcap gives up: on a load past the end, or a division by zero."""

    def __init__(self, asm: Assembler, accept: Label, reject: Label, undecided: Label) -> None:
        self._asm = asm
        self._accept, self._reject, self._undecided = accept, reject, undecided
        self._bounds = _Bounds(0, {})
        self._reach = 0

    def run(self, code: ClassicCode) -> int:
        """Emit `code`, and return how many bytes of the frame it can read."""
        asm = self._asm
        slots = sorted({_scratch(k) for opcode, _, _, k in code if opcode in (SCRATCH, SCRATCH | ebpf.LDX)})
        asm.alu32(ebpf.MOV, A, 0)
        asm.alu32(ebpf.MOV, X, 0)
        for slot in slots:
            asm.store(STACK, slot, 4, A)
        labels = [Label() for _ in code]
        for index, (opcode, _, _, constant) in enumerate(code):
            if opcode == RET:
                labels[index] = self._accept if constant else self._reject
        pending = {0: _Bounds(0, dict.fromkeys([A, X, *slots], 0))}
        for index, (opcode, if_true, if_false, constant) in enumerate(code):
            if index not in pending:
                continue
            self._bounds = pending.pop(index)
            if opcode == RET:
                asm.jump(labels[index])
                continue
            asm.place(labels[index])
            successors = [index + 1]
            if opcode == ebpf.JMP | ebpf.JA:
                successors = [index + 1 + constant]
                asm.jump(labels[successors[0]])
            elif opcode & 7 == ebpf.JMP:
                successors = [index + 1 + if_true, index + 1 + if_false]
                operand = X if opcode & ebpf.BY_REGISTER else constant
                asm.jump_if32(A, opcode & 0xF0, operand, labels[successors[0]])
                asm.jump(labels[successors[1]])
            elif opcode == RET | RETURN_A:
                successors = []
                asm.jump_if32(A, ebpf.JNE, 0, self._accept)
                asm.jump(self._reject)
            else:
                self._step(opcode, constant)
            for successor in successors:
                pending[successor] = self._bounds.merged(pending.get(successor, self._bounds))
        return min(self._reach, FRAME_MAX)

    def _step(self, opcode: int, constant: int) -> None:
        kind, highest = opcode & 7, self._bounds.highest
        if kind in (ebpf.LD, ebpf.LDX):
            register = A if kind == ebpf.LD else X
            highest[register] = self._load(register, opcode & 0xE0, constant, SIZES[opcode & 0x18])
        elif kind in (ebpf.ST, ebpf.STX):
            register, slot = A if kind == ebpf.ST else X, _scratch(constant)
            if slot in highest:  # otherwise nothing reads it
                self._asm.store(STACK, slot, 4, register)
                highest[slot] = highest[register]
        elif kind == ebpf.ALU:
            self._calculate(opcode & 0xF0, X if opcode & ebpf.BY_REGISTER else constant)
        else:
            to, source = (A, X) if opcode & COPY_X_TO_A else (X, A)
            self._asm.alu32(ebpf.MOV, to, source)
            highest[to] = highest[source]

    def _load(self, register: Register, mode: int, constant: int, size: int) -> int:
        """Returns the most that the register can hold afterwards."""
        asm = self._asm
        if mode == IMMEDIATE:
            asm.alu32(ebpf.MOV, register, constant)
            return constant
        if mode == SCRATCH:
            asm.load(register, STACK, _scratch(constant), 4)
            return self._bounds.highest[_scratch(constant)]
        if mode == LENGTH:
            asm.load_view(register, "length")
            return WORD
        if mode == ABSOLUTE and constant in ANCILLARY:
            asm.load_view(register, ANCILLARY[constant])
            if ANCILLARY[constant] == "ifindex":
                asm.jump_if32(register, ebpf.JEQ, 0, self._undecided)
            return WORD
        if mode == INDEXED:
            self._load_indexed(constant + size, size)
        else:
            self._load_absolute(register, constant, size)
        if mode == HEADER_LENGTH:
            asm.alu32(ebpf.AND, register, 0xF)
            asm.alu32(ebpf.LSH, register, 2)
            return 60
        return (1 << 8 * size) - 1

    def _load_absolute(self, register: Register, offset: int, size: int) -> None:
        end = offset + size
        if end > self._bounds.captured:
            # Loaded anew each time: kept in a register, its bounds would multiply the verifier's states.
            self._asm.load_view(R3, "captured")
            self._asm.jump_if(R3, ebpf.JLT, end, self._undecided)
            self._bounds = self._bounds._replace(captured=end)
        self._asm.load_big_endian(register, VIEW, FRAME + offset, size)
        self._reach = max(self._reach, end)

    def _load_indexed(self, end: int, size: int) -> None:
        asm = self._asm
        asm.alu32(ebpf.MOV, R2, X)
        asm.alu(ebpf.ADD, R2, end)
        asm.jump_if(R2, ebpf.JGT, FRAME_MAX, self._undecided)
        asm.load_view(R3, "captured")
        asm.jump_if(R2, ebpf.JGT, R3, self._undecided)
        asm.alu(ebpf.ADD, R2, VIEW)
        asm.load_big_endian(A, R2, FRAME - size, size)
        self._reach = max(self._reach, self._bounds.highest[X] + end)

    def _calculate(self, operation: int, operand: int) -> None:
        asm, highest = self._asm, self._bounds.highest
        by_x = isinstance(operand, Register)
        if by_x and operation in (ebpf.DIV, ebpf.MOD):
            asm.jump_if32(X, ebpf.JEQ, 0, self._undecided)
        if by_x and operation in (ebpf.LSH, ebpf.RSH):
            # libpcap shifts everything out, where eBPF would take the count modulo 32.
            in_range = Label()
            asm.jump_if32(X, ebpf.JLT, 32, in_range)
            asm.alu32(ebpf.MOV, A, 0)
            asm.place(in_range)
        asm.alu32(operation, A, 0 if operation == ebpf.NEG else operand)
        highest[A] = _highest_result(operation, highest[A], highest[X] if by_x else operand, not by_x)
