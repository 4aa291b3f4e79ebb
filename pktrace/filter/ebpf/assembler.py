"""An assembler for eBPF whose jumps all go forward, which is all that a filter needs."""

from __future__ import annotations

import struct
from typing import NamedTuple

from pktrace.errors import UsageError
from pktrace.filter.view import MEMBERS

# The low three bits of an opcode. These and the operations below are the same in classic BPF.
LD, LDX, ST, STX, ALU, JMP, JMP32, ALU64 = range(8)
ADD, SUB, MUL, DIV, OR, AND, LSH, RSH, NEG, MOD, XOR, MOV, ARSH, END = range(0, 0xE0, 0x10)
JA, JEQ, JGT, JGE, JSET, JNE, JSGT, JSGE, CALL, EXIT, JLT, JLE, JSLT = range(0, 0xD0, 0x10)
BY_REGISTER = 0x08
MEMORY = 0x60
SIZE_BITS = {4: 0x00, 2: 0x08, 1: 0x10, 8: 0x18}
WIDE_CONSTANT = 0x18
PROBE_READ_KERNEL = 113

MAX_INSTRUCTIONS = 32_000  # a jump's offset has 16 bits
MAX_BRANCHES = 8_000  # on one path: the verifier keeps at most 8,192 pending
STACK_SIZE = 128
SCRATCH_SIZE = 64  # the top of the stack, which each test may overwrite

INSTRUCTION = struct.Struct("<BBhi")
_OPPOSITE = {JEQ: JNE, JNE: JEQ, JGT: JLE, JLE: JGT, JGE: JLT, JLT: JGE}


class Register(int):
    """Tells a register from a constant where an operand can be either."""


R0, R1, R2, R3, R4, R5, VIEW, R7, R8, R9, STACK = map(Register, range(11))


class Label:
    """A place to jump to."""

    __slots__ = ("index",)
    index: int


class Instruction(NamedTuple):
    opcode: int
    dst: int = 0
    src: int = 0
    offset: int = 0
    constant: int = 0
    target: Label | None = None


class Assembler:
    def __init__(self) -> None:
        self._code: list[Instruction] = []

    def emit(self, instruction: Instruction) -> None:
        self._code.append(instruction)

    def place(self, label: Label) -> None:
        label.index = len(self._code)

    def _operate(self, opcode: int, dst: Register, operand: int, target: Label | None = None) -> None:
        if isinstance(operand, Register):
            self.emit(Instruction(opcode | BY_REGISTER, dst, operand, target=target))
        else:
            self.emit(Instruction(opcode, dst, constant=operand, target=target))

    def alu(self, operation: int, dst: Register, operand: int) -> None:
        self._operate(ALU64 | operation, dst, operand)

    def alu32(self, operation: int, dst: Register, operand: int) -> None:
        self._operate(ALU | operation, dst, operand)

    def jump_if(self, dst: Register, test: int, operand: int, target: Label) -> None:
        self._operate(JMP | test, dst, operand, target)

    def jump_if32(self, dst: Register, test: int, operand: int, target: Label) -> None:
        self._operate(JMP32 | test, dst, operand, target)

    def jump(self, target: Label) -> None:
        self.emit(Instruction(JMP | JA, target=target))

    def load(self, dst: Register, base: Register, offset: int, size: int) -> None:
        self.emit(Instruction(LDX | MEMORY | SIZE_BITS[size], dst, base, offset))

    def load_big_endian(self, dst: Register, base: Register, offset: int, size: int) -> None:
        self.load(dst, base, offset, size)
        if size > 1:
            self.emit(Instruction(ALU | END | BY_REGISTER, dst, constant=8 * size))

    def load_constant(self, dst: Register, value: int) -> None:
        self.emit(Instruction(WIDE_CONSTANT, dst, constant=value))
        self.emit(Instruction(0, constant=value >> 32))

    def load_view(self, dst: Register, member: str) -> None:
        self.load(dst, VIEW, *MEMBERS[member])

    def store(self, base: Register, offset: int, size: int, value: int) -> None:
        if isinstance(value, Register):
            self.emit(Instruction(STX | MEMORY | SIZE_BITS[size], base, value, offset))
        else:
            self.emit(Instruction(ST | MEMORY | SIZE_BITS[size], base, 0, offset, value))

    def read_kernel(self, to: int, size: int, base: Register, offset: int, failed: Label) -> None:
        """Copy kernel memory to the stack at offset `to`. Overwrites R0 to R5."""
        self.alu(MOV, R3, base)
        if offset:
            self.alu(ADD, R3, offset)
        self.alu(MOV, R1, STACK)
        self.alu(ADD, R1, to)
        self.alu(MOV, R2, size)
        self.emit(Instruction(JMP | CALL, constant=PROBE_READ_KERNEL))
        self.jump_if32(R0, JNE, 0, failed)

    def exit_with(self, result: int) -> None:
        self.alu(MOV, R0, result)
        self.emit(Instruction(JMP | EXIT))

    def assemble(self) -> bytes:
        """The bytecode, without needless jumps and without the dead code that the verifier refuses."""
        code = self._code
        targets = self._final_targets()
        kept = self._reachable(targets)
        self._shorten(kept, targets)
        addresses, address = [], 0
        for index in range(len(code)):
            addresses.append(address)
            address += index in kept
        if address > MAX_INSTRUCTIONS:
            raise _too_large(f"it takes {address:,} BPF instructions, and the limit is {MAX_INSTRUCTIONS:,}")
        output = bytearray()
        for index in sorted(kept):
            opcode, dst, src, offset, constant, target = code[index]
            if target:
                offset = addresses[targets[index]] - addresses[index] - 1
            output += INSTRUCTION.pack(opcode, src << 4 | dst, offset, (constant + 2**31) % 2**32 - 2**31)
        return bytes(output)

    def _final_targets(self) -> dict[int, int]:
        """Where each jump ends up, once the plain jumps that it lands on are followed."""
        targets: dict[int, int] = {}
        for index in reversed(range(len(self._code))):
            label = self._code[index].target
            if label:
                lands_on_jump = self._code[label.index].opcode == JMP | JA
                targets[index] = targets[label.index] if lands_on_jump else label.index
        return targets

    def _reachable(self, targets: dict[int, int]) -> set[int]:
        branches = {0: 0}  # the most on any path to each instruction
        for index, instruction in enumerate(self._code):
            if index in branches:
                successors = [targets[index]] if index in targets else []
                if instruction.opcode not in (JMP | JA, JMP | EXIT):
                    successors.append(index + 1)
                for successor in successors:
                    passed = branches[index] + len(successors) - 1
                    branches[successor] = max(branches.get(successor, 0), passed)
        most = max(branches.values())
        if most > MAX_BRANCHES:
            raise _too_large(f"a packet could meet {most:,} tests, and the limit is {MAX_BRANCHES:,}")
        return set(branches)

    def _shorten(self, kept: set[int], targets: dict[int, int]) -> None:
        """Drop jumps to the next instruction, and turn a test that skips a jump into its opposite."""
        code = self._code
        later: list[int] = []  # the instructions kept so far, the nearest last
        for index in sorted(kept, reverse=True):
            opcode, target = code[index].opcode, targets.get(index)
            if target is not None and target <= later[-1]:
                kept.remove(index)
                continue
            skips_jump = target is not None and code[later[-1]].opcode == JMP | JA and target <= later[-2]
            if skips_jump and opcode & 0xF0 in _OPPOSITE and later[-1] == index + 1:
                code[index] = code[index]._replace(opcode=opcode & 0x0F | _OPPOSITE[opcode & 0xF0])
                targets[index] = targets[later[-1]]
                kept.remove(later.pop())
            later.append(index)


def _too_large(why: str) -> UsageError:
    return UsageError(
        f"the filter is too large for the kernel: {why}. Use networks and port ranges, or a list such as "
        'IP.src in ["10.0.0.1", "10.0.0.7"], which takes far less room.'
    )
