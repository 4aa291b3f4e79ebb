"""Cuts out of a BPF function the branches that its settings switch off.

The verifier would do the same, but only after it has analysed them and all that they call, and it moves the
whole program for each piece that it removes.
"""

from __future__ import annotations

import operator
import struct
from typing import Callable

INSTRUCTION = struct.Struct("<BBhi")
GOTO, CALL, EXIT, WIDE_LOAD = 0x05, 0x85, 0x95, 0x18

_LOAD, _LOAD_MEMORY, _STORE, _STORE_REGISTER, _ALU32, _JUMP, _JUMP32, _ALU = range(8)
_FROM_REGISTER, _MOVE, _ATOMIC = 0x08, 0xB0, 0xC0
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {0x40: operator.or_, 0x50: operator.and_}
_UNSIGNED: dict[int, Callable[[int, int], object]] = {
    0x10: operator.eq,
    0x20: operator.gt,
    0x30: operator.ge,
    0x40: operator.and_,
    0x50: operator.ne,
    0xA0: operator.lt,
    0xB0: operator.le,
}
_SIGNED = {0x60: operator.gt, 0x70: operator.ge, 0xC0: operator.lt, 0xD0: operator.le}
_BRANCHES = frozenset(
    test | source | kind
    for test in (*_UNSIGNED, *_SIGNED)
    for source in (0, _FROM_REGISTER)
    for kind in (_JUMP, _JUMP32)
)
_JUMPS = _BRANCHES | {GOTO}
_WORD, _HALF = (1 << 64) - 1, (1 << 32) - 1

Instruction = tuple[int, int, int, int]


def prune(code: bytes | bytearray) -> tuple[bytes, list[int]]:
    """Returns what is left, and the index that each of its instructions had."""
    instructions: list[Instruction] = list(INSTRUCTION.iter_unpack(code))
    kept, jumps = _walk(instructions)
    # A jump to the next instruction that is kept does nothing.
    idle = {at for at, following in zip(kept, kept[1:]) if jumps.get(at) == following}
    places, origins = {}, list[int]()
    for at in kept:
        places[at] = len(origins)
        if at not in idle:
            origins.append(at)
    result = bytearray().join([code[8 * at : 8 * at + 8] for at in origins])
    for at in jumps.keys() - idle:
        operation, registers, _, number = instructions[at]
        distance = places[jumps[at]] - places[at] - 1
        INSTRUCTION.pack_into(result, 8 * places[at], operation, registers, distance, number)
    return bytes(result), origins


def _walk(instructions: list[Instruction]) -> tuple[list[int], dict[int, int]]:
    """The instructions that can run, and each jump's target. A branch that is settled becomes a GOTO."""
    joins = {at + 1 + each[2] for at, each in enumerate(instructions) if each[0] in _JUMPS}
    reached: set[int] = set()
    jumps: dict[int, int] = {}
    starts = [0]
    while starts:
        at = starts.pop()
        known: dict[int, int] = {}  # by register, since the last place that a jump leads to
        while at not in reached:
            reached.add(at)
            operation, _, distance, _ = instruction = instructions[at]
            if known and at in joins:
                known.clear()
            if operation in _JUMPS:
                is_taken = operation == GOTO or (_outcome(instruction, known) if known else None)
                jumps[at] = at + 1 + (0 if is_taken is False else distance)
                if is_taken is not None:
                    instructions[at] = (GOTO, 0, 0, 0)
                if is_taken is not False:
                    starts.append(jumps[at])
                if is_taken:
                    break
            elif operation == EXIT:
                break
            elif known or operation & 0xF8 == _MOVE:
                _follow(instruction, known)
            at += 1
    return sorted(reached), jumps


def _operand(instruction: Instruction, known: dict[int, int]) -> int | None:
    operation, registers, _, number = instruction
    return known.get(registers >> 4) if operation & _FROM_REGISTER else number & _WORD


def _follow(instruction: Instruction, known: dict[int, int]) -> None:
    """Forgets whatever it may write, unless the result is plain."""
    operation, registers, variant, _ = instruction
    kind, action, register = operation & 7, operation & 0xF0, registers & 15
    if kind in (_ALU, _ALU32):
        before, operand = known.pop(register, None), _operand(instruction, known)
        if operand is None or variant:
            return
        mask = _WORD if kind == _ALU else _HALF
        if action == _MOVE:
            known[register] = operand & mask
        elif before is not None and action in _ARITHMETIC:
            known[register] = _ARITHMETIC[action](before, operand) & mask
    elif kind in (_LOAD, _LOAD_MEMORY):
        known.pop(register, None)
    elif operation == CALL or operation & 0xE0 == _ATOMIC:
        known.clear()


def _outcome(instruction: Instruction, known: dict[int, int]) -> bool | None:
    """Whether the branch is taken; None if only running it can tell."""
    operation, test = instruction[0], instruction[0] & 0xF0
    left, right = known.get(instruction[1] & 15), _operand(instruction, known)
    if left is None or right is None:
        return None
    mask = _WORD if operation & 7 == _JUMP else _HALF
    if test in _UNSIGNED:
        return bool(_UNSIGNED[test](left & mask, right & mask))
    sign = mask ^ mask >> 1
    return bool(_SIGNED[test](left & mask ^ sign, right & mask ^ sign))
