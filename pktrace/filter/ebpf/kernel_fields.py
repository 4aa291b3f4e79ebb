"""eBPF for the tests that read kernel memory: `skb.*` paths and the sender's cgroup."""

from __future__ import annotations

import os
from contextlib import suppress

from pktrace.errors import CannotTrace, UsageError
from pktrace.filter import ranges
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.assembler import R0, R2, R7, STACK, Assembler, Label
from pktrace.filter.ebpf.search import Word, big_endian_words, emit_search
from pktrace.filter.tree import Cgroup, SkbField
from pktrace.kernel import roots
from pktrace.kernel.btf import Btf
from pktrace.kernel.fields import Field, resolve_field

MAX_CGROUP_DEPTH = 16
_BUFFER = -ebpf.SCRATCH_SIZE


def emit_skb_test(
    asm: Assembler, btf: Btf, node: SkbField, holds: Label, fails: Label, undecided: Label
) -> None:
    field = resolve_field(btf, node.path)
    _follow(asm, field, undecided)
    if field.kind == "string":
        prefixes = _prefixes(node, field)
        size = min(field.size, max(1, *map(len, prefixes)))
        asm.read_kernel(_BUFFER, size, R7, field.offset, undecided)
        words = big_endian_words(asm, STACK, _BUFFER, size)
        emit_search(asm, words, ranges.starting_with(prefixes, size), holds, fails)
        return
    asm.read_kernel(_BUFFER, field.size, R7, field.offset, undecided)
    (asm.load_big_endian if field.big_endian else asm.load)(R7, STACK, _BUFFER, field.size)
    if field.shift:
        asm.alu(ebpf.RSH, R7, field.shift)
    bits = field.bits or 8 * field.size
    mask = (1 << bits) - 1 & (-1 if node.mask is None else node.mask)
    words = [_word(asm, shift, min(bits - shift, 32), mask) for shift in (32, 0) if shift < bits]
    emit_search(asm, words, number_ranges(node, field), holds, fails)


def _word(asm: Assembler, shift: int, bits: int, mask: int) -> Word:
    def load() -> None:
        asm.alu(ebpf.MOV, R0, R7)
        if shift:
            asm.alu(ebpf.RSH, R0, shift)
        asm.alu32(ebpf.AND, R0, mask >> shift)

    return Word(bits, load)


def _follow(asm: Assembler, field: Field, undecided: Label) -> None:
    """Leave in R7 the address of the struct that holds the field."""
    asm.load_view(R7, "skb")
    asm.jump_if(R7, ebpf.JEQ, 0, undecided)
    for offset in field.pointers:
        _dereference(asm, offset, undecided, undecided)


def _dereference(asm: Assembler, offset: int, null: Label, unreadable: Label) -> None:
    asm.read_kernel(_BUFFER, 8, R7, offset, unreadable)
    asm.load(R7, STACK, _BUFFER, 8)
    asm.jump_if(R7, ebpf.JEQ, 0, null)


def _prefixes(node: SkbField, field: Field) -> list[bytes]:
    path, prefixes = node.path, [ranges.text_prefix(each) for each in node.values if isinstance(each, str)]
    if node.operator != "==" or node.mask is not None or len(prefixes) < len(node.values):
        raise UsageError(f'{path} is a string: compare it as in {path} == "text", or test a byte, {path}[0].')
    room = min(field.size, ebpf.SCRATCH_SIZE - 1)
    if any(len(prefix.rstrip(b"\0")) > room for prefix in prefixes):
        raise UsageError(f"{path} can be compared with {room} bytes at most. Shorten the text.")
    return prefixes


def number_ranges(node: SkbField, field: Field) -> ranges.Ranges:
    """The bit patterns of the field for which the test holds."""
    bits = field.bits or 8 * field.size
    lowest = -(1 << bits - 1) if field.signed and node.mask is None else 0
    highest = lowest + (1 << bits) - 1
    given = [value if isinstance(value, tuple) else _named(node.path, field, value) for value in node.values]
    for number in (number for pair in given for number in pair):
        if not lowest <= number <= highest:
            raise UsageError(f"{node.path} is never {number}: it holds {lowest} to {highest}.")
    selected = ranges.satisfying(node.operator, ranges.normalize(given), lowest, highest)
    negative = [[low + (1 << bits), min(high, -1) + (1 << bits)] for low, high in selected if low < 0]
    return ranges.normalize([*negative, *([max(low, 0), high] for low, high in selected)])


def _named(path: str, field: Field, name: str) -> tuple[int, int]:
    if name in field.names:
        return field.names[name], field.names[name]
    if field.big_endian and field.size == 4:
        from ipaddress import IPv4Network

        with suppress(ValueError):
            network = IPv4Network(name, strict=False)
            return int(network.network_address), int(network.broadcast_address)
    from pktrace.filter.syntax.values import suggestion

    advice = suggestion(name, field.names, "Give a number; --where-c knows the kernel's constants.")
    raise UsageError(f"{path} has no value named {name!r} in this kernel. {advice}")


def emit_cgroup_test(
    asm: Assembler, btf: Btf, node: Cgroup, holds: Label, fails: Label, undecided: Label
) -> None:
    """Whether the sending socket belongs to the cgroup, or to one below it."""
    wanted = cgroup_id(node.text)
    own = resolve_field(btf, "skb.sk.sk_cgrp_data.cgroup.kn.id")
    parent = btf.member("kernfs_node", "__parent") or btf.member("kernfs_node", "parent")  # renamed in 6.15
    if parent is None:
        raise CannotTrace("cannot test cgroups: this kernel's kernfs_node has no parent. Use pid or comm.")
    # An inbound packet's socket is the receiver's, so it says nothing about the sender.
    asm.load_view(R0, "outbound")
    asm.jump_if32(R0, ebpf.JEQ, 0, undecided)
    _follow(asm, own, undecided)
    for _ in range(MAX_CGROUP_DEPTH):
        asm.read_kernel(_BUFFER, 8, R7, own.offset, undecided)
        asm.load(R0, STACK, _BUFFER, 8)
        asm.load_constant(R2, wanted)
        asm.jump_if(R0, ebpf.JEQ, R2, holds)
        _dereference(asm, parent.bit_offset // 8, fails, undecided)
    asm.jump(undecided)


def cgroup_id(text: str) -> int:
    """The id of a cgroup that is given by id, or by its path with or without the mount point."""
    if text.isascii() and text.isdigit() and int(text[:21]) < 2**64:
        return int(text)
    mount, root = next(iter(roots.cgroup_mounts()), (None, ""))
    if mount is None:
        raise CannotTrace(
            "cannot test cgroups: no cgroup2 file system is mounted. Mount one, or give the id."
        )
    path = text if f"{text}/".startswith(f"{mount}/") else os.path.join(mount, text.lstrip("/"))
    if not os.path.isdir(root + path):
        raise UsageError(f"there is no cgroup {path!r}. /proc/PID/cgroup names that of a process.")
    return os.stat(root + path).st_ino
