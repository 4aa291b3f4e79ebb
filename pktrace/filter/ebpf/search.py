"""eBPF that tells whether a number of any width lies in a set, by binary search."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.assembler import R0, Assembler, Label, Register
from pktrace.filter.ranges import Ranges

_LINEAR = 4  # so few ranges are quicker to try in turn


class Word(NamedTuple):
    """Up to 32 bits of a number. `load` emits what puts them in R0."""

    bits: int
    load: Callable[[], None]


def big_endian_words(
    asm: Assembler, base: Register, offset: int, size: int, shift: int = 0, mask: int = -1
) -> list[Word]:
    """The words of `(size bytes at base + offset >> shift) & mask`, the highest first."""

    def load(at: int, width: int, right: int, keep: int) -> None:
        asm.load_big_endian(R0, base, at, width)
        if right:
            asm.alu32(ebpf.RSH, R0, right)
        if keep != (1 << 8 * width - right) - 1:
            asm.alu32(ebpf.AND, R0, keep)

    words = []
    while size:
        width = next(width for width in (4, 2, 1) if width <= size)
        size -= width
        right, below = (0, 8 * size - shift) if size else (shift, 0)
        bits = 8 * width - right
        words.append(Word(bits, partial(load, offset, width, right, mask >> below & (1 << bits) - 1)))
        offset += width
    return words


def emit_search(asm: Assembler, words: Sequence[Word], ranges: Ranges, inside: Label, outside: Label) -> None:
    """Jump to `inside` or `outside`. Only R0 is overwritten."""
    lower_bits = sum(word.bits for word in words[1:])
    lower_mask = (1 << lower_bits) - 1
    whole: list[tuple[int, int, Label]] = []
    partly: dict[int, Ranges] = {}  # values of the first word that leave the answer to the others
    for low, high in ranges:
        first, last = low >> lower_bits, high >> lower_bits
        if low & lower_mask or (first == last and high & lower_mask != lower_mask):
            partly.setdefault(first, []).append((low & lower_mask, min(high, low | lower_mask) & lower_mask))
            first += 1
        if first <= last and high & lower_mask != lower_mask:
            partly.setdefault(last, []).append((0, high & lower_mask))
            last -= 1
        if first <= last:
            whole.append((first, last, inside))
    labels = {value: Label() for value in partly}
    cases = sorted([*whole, *((value, value, label) for value, label in labels.items())], key=lambda c: c[0])
    words[0].load()
    _emit_cases(asm, cases, 0, (1 << words[0].bits) - 1, outside)
    for value, rest in partly.items():
        asm.place(labels[value])
        emit_search(asm, words[1:], rest, inside, outside)


def _emit_cases(
    asm: Assembler, cases: Sequence[tuple[int, int, Label]], lowest: int, highest: int, otherwise: Label
) -> None:
    if len(cases) > _LINEAR:
        middle, upper_half = len(cases) // 2, Label()
        pivot = cases[middle][0]
        asm.jump_if32(R0, ebpf.JGE, pivot, upper_half)
        _emit_cases(asm, cases[:middle], lowest, pivot - 1, otherwise)
        asm.place(upper_half)
        _emit_cases(asm, cases[middle:], pivot, highest, otherwise)
        return
    for low, high, target in cases:
        if low == high:
            asm.jump_if32(R0, ebpf.JEQ, low, target)
            continue
        if low > lowest:
            asm.jump_if32(R0, ebpf.JLT, low, otherwise)
        if high < highest:
            asm.jump_if32(R0, ebpf.JLE, high, target)
        else:
            asm.jump(target)
    asm.jump(otherwise)
