"""A strict eBPF interpreter for compiled filters. It shares no code with the compiler.

It fails on what the verifier refuses (dead code, a jump back, an unset register or stack byte, an access
out of bounds), and on a read of frame bytes that were not captured.
"""

import operator
import struct

from pktrace.filter import view

VIEW_AT, STACK_END, STACK_SIZE = 0x10_0000, 0x20_0000, 128
SIZES = {0x00: 4, 0x08: 2, 0x10: 1, 0x18: 8}
ARITHMETIC = {
    0x00: operator.add,
    0x10: operator.sub,
    0x20: operator.mul,
    0x30: lambda a, b: a // b if b else 0,
    0x40: operator.or_,
    0x50: operator.and_,
    0x60: operator.lshift,
    0x70: operator.rshift,
    0x80: lambda a, _: -a,
    0x90: lambda a, b: a % b if b else a,
    0xA0: operator.xor,
}
UNSIGNED_TESTS = {
    0x10: operator.eq,
    0x20: operator.gt,
    0x30: operator.ge,
    0x40: operator.and_,
    0x50: operator.ne,
    0xA0: operator.lt,
    0xB0: operator.le,
}
SIGNED_TESTS = {0x60: operator.gt, 0x70: operator.ge, 0xC0: operator.lt, 0xD0: operator.le}
CALL, EXIT, GOTO, WIDE = 0x85, 0x95, 0x05, 0x18


def without_tags(frame):
    while frame[12:14] in (b"\x81\x00", b"\x88\xa8"):
        frame = frame[:12] + frame[16:]
    return frame


def _signed(value, bits):
    return value - (value >> bits - 1 << bits)


class Machine:
    """Runs a CompiledFilter as the probe does: it gives only what the filter says that it needs."""

    def __init__(self, compiled):
        self.compiled = compiled
        self.code = list(struct.iter_unpack("<BBhi", compiled.code))
        self.steps = 0  # of the last run
        reachable = {0}
        for index, (opcode, _, offset, _) in enumerate(self.code):
            assert index in reachable, f"instruction {index} is dead"
            if opcode & 7 in (5, 6) and opcode not in (CALL, EXIT):
                assert offset >= 0
                reachable.add(index + 1 + offset)
            if opcode not in (GOTO, EXIT):
                reachable.add(index + 1)
        assert max(reachable) < len(self.code)

    def matches(self, frame=bytes(14), *, memory=None, **members):
        """`memory` maps kernel addresses to the bytes there. `members` are those of struct view."""
        compiled = self.compiled
        frame = frame if compiled.needs.vlan else without_tags(frame)
        captured = frame[: compiled.reach]
        members = {"length": len(frame), "captured": len(captured), "has_link": 1, **members}
        unfilled = [] if compiled.needs.place else ["ifindex", "netns", "netns_sets", "dev"]
        unfilled += [] if compiled.needs.sender else ["comm", "pid"]
        data = bytearray(view.FRAME) + captured
        for name, value in members.items():
            offset, size = view.MEMBERS[name]
            if name not in unfilled:
                raw = value.ljust(size, b"\0") if isinstance(value, bytes) else value.to_bytes(size, "little")
                data[offset : offset + size] = raw
        return self.run(data, memory or {})

    def run(self, data, memory):
        self._data, self._memory, self._stack = data, memory, {}
        registers = {1: VIEW_AT if data else 0, 10: STACK_END}
        index = self.steps = 0
        while True:
            opcode, both, offset, constant = self.code[index]
            dst, src, kind = both & 0xF, both >> 4, opcode & 7
            index, self.steps = index + 1, self.steps + 1
            if opcode == EXIT:
                assert registers[0] in (0, 1)
                return bool(registers[0])
            if opcode == CALL:
                assert constant == 113
                result = self._probe_read(registers[1], registers[2], registers[3])
                registers = {0: result, **{n: value for n, value in registers.items() if n > 5}}
            elif opcode == WIDE:
                registers[dst] = constant % 2**32 | self.code[index][3] % 2**32 << 32
                index += 1
            elif kind == 1:
                registers[dst] = self._load(registers[src] + offset, SIZES[opcode & 0x18])
            elif kind in (2, 3):
                size, value = SIZES[opcode & 0x18], registers[src] if kind == 3 else constant
                assert offset % size == 0
                self._store(registers[dst] + offset, (value % 256**size).to_bytes(size, "little"))
            elif kind in (4, 7):
                registers[dst] = self._calculate(opcode, registers, dst, src, constant)
            elif opcode == GOTO or self._test(opcode, registers, dst, src, constant):
                index += offset

    @staticmethod
    def _calculate(opcode, registers, dst, src, constant):
        bits, operation = 32 if opcode & 7 == 4 else 64, opcode & 0xF0
        if opcode == 0xDC:
            return int.from_bytes((registers[dst] % 2**constant).to_bytes(constant // 8, "little"), "big")
        operand = (registers[src] if opcode & 8 else constant) % 2**bits
        if operation == 0xB0:
            return operand
        if operation in (0x60, 0x70, 0xC0):
            assert opcode & 8 or operand < bits
            operand %= bits
        value = registers[dst] % 2**bits
        if operation == 0xC0:
            return (_signed(value, bits) >> operand) % 2**bits
        return ARITHMETIC[operation](value, operand) % 2**bits

    @staticmethod
    def _test(opcode, registers, dst, src, constant):
        bits, operation = 32 if opcode & 7 == 6 else 64, opcode & 0xF0
        left, right = registers[dst] % 2**bits, (registers[src] if opcode & 8 else constant) % 2**bits
        if operation in SIGNED_TESTS:
            return SIGNED_TESTS[operation](_signed(left, bits), _signed(right, bits))
        return UNSIGNED_TESTS[operation](left, right)

    def _load(self, address, size):
        if STACK_END - STACK_SIZE <= address < STACK_END:
            return int.from_bytes(bytes(self._stack[address + n] for n in range(size)), "little")
        assert 0 <= address - VIEW_AT <= len(self._data) - size, f"read at {address:#x}"
        return int.from_bytes(self._data[address - VIEW_AT :][:size], "little")

    def _store(self, address, data):
        assert STACK_END - STACK_SIZE <= address <= STACK_END - len(data)
        self._stack.update(enumerate(data, address))

    def _probe_read(self, to, size, address):
        for start, data in self._memory.items():
            if start <= address <= start + len(data) - size:
                self._store(to, data[address - start :][:size])
                return 0
        self._store(to, bytes(size))
        return -14 % 2**64
