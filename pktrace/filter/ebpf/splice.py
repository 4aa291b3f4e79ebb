"""Makes a compiled C condition the last test of a filter.

The compiler wrote plain loads from kernel memory, which the verifier refuses, as `skb` is only a number
to it. Each becomes a helper call. A read that fails, as through a null pointer, means no match.
"""

from __future__ import annotations

from graphlib import CycleError, TopologicalSorter

from pktrace.errors import UsageError
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.assembler import R0, R1, STACK, Assembler, Instruction, Label, Register
from pktrace.filter.ebpf.classic import SIZES

# The condition keeps the top of the stack. Below are the registers saved around a call, and the value read.
_CLOBBERED = range(6)
_SAVED_AT = -ebpf.STACK_SIZE
_VALUE_AT = _SAVED_AT + 8 * len(_CLOBBERED)
_OWN_STACK = _VALUE_AT + 8
_JUMPS = (ebpf.JMP, ebpf.JMP32)


def emit_condition(asm: Assembler, bytecode: bytes, undecided: Label) -> None:
    """The emitted code returns the condition's value from the filter, or goes to `undecided`."""
    code = [
        Instruction(opcode, registers & 0xF, registers >> 4, offset, constant)
        for opcode, registers, offset, constant in ebpf.INSTRUCTION.iter_unpack(bytecode)
    ]
    for instruction, following in zip(code, code[1:]):
        _check(instruction, following)
    order = _forward_order(code)
    live = _live_registers(code, order)
    labels = {index: Label() for index in order}
    asm.load_view(R1, "skb")
    asm.jump_if(R1, ebpf.JEQ, 0, undecided)
    for index in order:
        instruction, successors = code[index], _successors(code, index)
        asm.place(labels[index])
        if instruction.opcode & 7 == ebpf.LDX and instruction.src != STACK:
            _emit_read(asm, instruction, live[index + 1] - {instruction.dst}, undecided)
        elif instruction.opcode == ebpf.WIDE_CONSTANT:
            asm.emit(instruction)
            asm.emit(code[index + 1])
        elif len(successors) == 2:
            asm.emit(instruction._replace(target=labels[successors[1]]))
        elif instruction.opcode != ebpf.JMP | ebpf.JA:
            asm.emit(instruction)
        if successors:
            asm.jump(labels[successors[0]])


def _refusal(why: str) -> UsageError:
    return UsageError(f"cannot run --where-c in the kernel: {why}")


def _check(instruction: Instruction, following: Instruction) -> None:
    opcode, dst, src, offset, constant, _ = instruction
    kind = opcode & 7
    if opcode == ebpf.JMP | ebpf.CALL:
        raise _refusal("it calls a function. Only macros and inline functions can be used.")
    if kind in (ebpf.ST, ebpf.STX) and dst != STACK:
        raise _refusal("it writes to memory. To compare, write == and not =.")
    is_access = kind in (ebpf.LDX, ebpf.ST, ebpf.STX)
    if (is_access and opcode & 0xE0 != ebpf.MEMORY) or (
        kind == ebpf.LD and opcode not in (0, ebpf.WIDE_CONSTANT)
    ):
        raise _refusal("it needs a special kind of load. Read the fields themselves.")
    # A wide load of a small number is an address that no linker has filled in.
    if opcode == ebpf.WIDE_CONSTANT and (src or (constant >= 0 and not following.constant)):
        raise _refusal("it refers to a global variable or a string. Use only skb and constants.")
    if (src == STACK and kind != ebpf.LDX) or (is_access and STACK in (dst, src) and offset < _OWN_STACK):
        raise _refusal("it needs too much stack, or a local variable's address. Make it simpler.")


def _successors(code: list[Instruction], index: int) -> list[int]:
    """The next instruction first, then where a test jumps to."""
    opcode, offset = code[index].opcode, code[index].offset
    if opcode == ebpf.JMP | ebpf.EXIT:
        return []
    if opcode == ebpf.JMP | ebpf.JA:
        return [index + 1 + offset]
    if opcode & 7 in _JUMPS:
        return [index + 1, index + 1 + offset]
    return [index + 2 if opcode == ebpf.WIDE_CONSTANT else index + 1]


def _forward_order(code: list[Instruction]) -> list[int]:
    """The instructions, so ordered that no jump goes back. The compiler's own order may differ."""
    successors, pending = {}, [0]
    while pending:
        if not 0 <= (index := pending.pop()) < len(code):
            raise _refusal("its behaviour is undefined, as with a division by zero. Correct it.")
        if index not in successors:
            successors[index] = _successors(code, index)
            pending += successors[index]
    try:
        return list(TopologicalSorter(successors).static_order())[::-1]
    except CycleError:
        raise _refusal("it has a loop. Leave out the function that loops.") from None


def _live_registers(code: list[Instruction], order: list[int]) -> dict[int, set[int]]:
    """Before each instruction, the registers whose value is still to be used."""
    live: dict[int, set[int]] = {}
    for index in reversed(order):
        read, written = _registers(code[index])
        later = {register for successor in _successors(code, index) for register in live[successor]}
        live[index] = later - written | read
    return live


def _registers(instruction: Instruction) -> tuple[set[int], set[int]]:
    """The registers that an instruction reads, and those that it writes."""
    opcode, dst, src, _, _, _ = instruction
    kind, operation = opcode & 7, opcode & 0xF0
    if kind in (ebpf.LD, ebpf.LDX):
        return {src} if kind == ebpf.LDX else set(), {dst}
    if kind in (ebpf.ST, ebpf.STX):
        return {dst, src} if kind == ebpf.STX else {dst}, set()
    operand = {src} if opcode & ebpf.BY_REGISTER else set()
    if kind in _JUMPS:
        special: dict[int, set[int]] = {ebpf.JA: set(), ebpf.EXIT: {R0}}
        return special.get(operation, {dst, *operand}), set()
    return {ebpf.MOV: operand, ebpf.END: {dst}}.get(operation, {dst, *operand}), {dst}


def _emit_read(asm: Assembler, load: Instruction, live: set[int], failed: Label) -> None:
    size, saved = SIZES[load.opcode & 0x18], [Register(number) for number in _CLOBBERED if number in live]
    for register in saved:
        asm.store(STACK, _SAVED_AT + 8 * register, 8, register)
    asm.read_kernel(_VALUE_AT, size, Register(load.src), load.offset, failed)
    for register in saved:
        asm.load(register, STACK, _SAVED_AT + 8 * register, 8)
    asm.load(Register(load.dst), STACK, _VALUE_AT, size)
