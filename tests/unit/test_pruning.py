"""A pruned function must do what the whole one does, and have no instruction that cannot be reached."""

import random
import struct
from types import SimpleNamespace

import pytest

from pktrace.collect.load.pruning import prune
from tests.unit.filter_machine import ARITHMETIC, EXIT, GOTO, SIGNED_TESTS, UNSIGNED_TESTS, WIDE, Machine

REGISTERS = (0, 6, 7)
NUMBERS = (0, 1, 2, 3, -1, -2, 2**31 - 1, -(2**31))
MOVE, IF_ZERO, LOAD, STORE = 0xB7, 0x15, 0x79, 0x7B


def instruction(opcode, dst=0, src=0, offset=0, number=0):
    return struct.pack("<BBhi", opcode, dst | src << 4, offset, number)


def random_function(rng):
    """It begins with its registers unknown, and ends by storing them."""
    steps, count = [], rng.randrange(4, 24)
    for index in range(count):
        dst, src, number = rng.choice(REGISTERS), rng.choice(REGISTERS), rng.choice(NUMBERS)
        source, target = rng.choice((0, 8)), rng.randint(index + 1, min(index + 6, count))
        test = rng.choice([*UNSIGNED_TESTS, *SIGNED_TESTS]) | source | rng.choice((5, 6))
        action = rng.choice([0xB0, 0x40, 0x50, *ARITHMETIC.keys() - {0x60, 0x70}]) | source
        steps.append(
            rng.choice(
                [(rng.choice((MOVE, 0xB4)), dst, 0, None, number)] * 6
                + [(action | rng.choice((4, 7)), dst, src, None, number)] * 3
                + [(test, dst, src, target, number)] * 5
                + [(GOTO, 0, 0, target, 0), (WIDE, dst, 0, None, number), (LOAD, dst, 1, None, 0)]
            )
        )
    places = [sum(1 + (each[0] == WIDE) for each in steps[:index]) for index in range(count + 1)]
    code = [instruction(LOAD, register, 1, 8 * index) for index, register in enumerate(REGISTERS)]
    for index, (opcode, dst, src, target, number) in enumerate(steps):
        code.append(
            instruction(opcode, dst, src, places[target] - places[index + 1] if target else 0, number)
        )
        code += [instruction(0, number=1)] * (opcode == WIDE)
    code += [instruction(STORE, 10, register, -8 - 8 * index) for index, register in enumerate(REGISTERS)]
    return b"".join([*code, instruction(MOVE), instruction(EXIT)])


def stored_by(code, data):
    machine = Machine.__new__(Machine)  # the whole function may have dead code
    machine.code = list(struct.iter_unpack("<BBhi", code))
    machine.run(data, {})
    return machine._stack


@pytest.mark.parametrize("seed", range(4))
def test_it_does_the_same(seed):
    rng, shorter = random.Random(seed), 0
    for _ in range(500):
        code = random_function(rng)
        pruned, origins = prune(code)
        Machine(SimpleNamespace(code=pruned))  # which refuses dead code
        for _ in range(4):
            data = struct.pack("<3q", *rng.choices(NUMBERS, k=3))
            assert stored_by(pruned, data) == stored_by(code, data)
        assert all(pruned[8 * at] in (code[8 * origin], GOTO) for at, origin in enumerate(origins))
        shorter += len(pruned) < len(code)
    assert shorter > 250


def test_what_a_setting_switches_off_is_gone():
    setting, call, end = instruction(MOVE, 1), instruction(0x85, src=1, number=9), instruction(EXIT)
    assert prune(setting + instruction(IF_ZERO, 1, offset=1) + call + end) == (setting + end, [0, 3])


@pytest.mark.parametrize(
    "change",
    [instruction(0x85, number=5), instruction(0xDB, 6, 0, number=0xE1), instruction(0xDC, number=16)],
    ids=["call", "exchange", "swap"],
)
def test_a_register_that_was_written_is_not_known(change):
    code = instruction(MOVE) + change + instruction(IF_ZERO, offset=1) + instruction(MOVE) + instruction(EXIT)
    assert prune(code)[0] == code


def test_a_loop_keeps_its_test():
    test, step, back = (
        instruction(0x25, offset=2, number=3),
        instruction(0x07, number=1),
        instruction(GOTO, offset=-3),
    )
    code = instruction(MOVE) + test + step + back + instruction(EXIT)
    assert prune(code)[0] == code
