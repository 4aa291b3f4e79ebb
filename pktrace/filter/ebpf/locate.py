"""eBPF that finds a filter's headers in the frame.

Each header is found once, before any test, and its offset is left on the stack. The verifier tracks no
value in a slot that is not 8-byte aligned. That is on purpose: otherwise it would check the rest of the
filter again for every length that the headers before can have.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.filter import protocols
from pktrace.filter.ebpf import assembler as ebpf
from pktrace.filter.ebpf.assembler import R0, R2, R3, R4, R5, STACK, VIEW, Assembler, Label, Register
from pktrace.filter.protocols import ETHER_SIZE, ETHER_TYPE_AT, OUTER_ETHER, PROTOCOLS
from pktrace.filter.tree import Header
from pktrace.filter.view import FRAME, FRAME_MAX

_SLOTS = [at for at in range(-ebpf.STACK_SIZE, -ebpf.SCRATCH_SIZE, 2) if at % 8]
MAX_HEADERS = len(_SLOTS)

# What a slot holds instead of an offset.
_ABSENT, _IN_ANOTHER_FRAGMENT, _UNDECIDED = 0xFFFF, 0xFFFE, 0xFFFD
NUMBER, OFFSET, POINTER = R0, R4, R5


class _Outcomes(NamedTuple):
    found: Label  # with the header's offset in OFFSET
    absent: Label
    in_another_fragment: Label
    undecided: Label


class Locator:
    """`reach` is how many bytes of the frame the code emitted so far can read."""

    def __init__(self, asm: Assembler, headers: Sequence[Header], *, tagged: bool, extensions: bool) -> None:
        """`tagged`: the frame keeps its VLAN tags. `extensions`: step over IPv6 extension headers."""
        self._asm, self._headers, self._tagged = asm, headers, tagged
        self._extensions = extensions
        self._max_start = [0] * len(headers)  # the highest offset at which each header can start
        self.reach = 0

    def find_all(self) -> None:
        for index, header in enumerate(self._headers):
            for parent in header.parents:
                self._max_start[index] = max(self._max_start[index], self._max_payload_start(parent))
            if not self._is_fixed(index):
                self._find(index)

    def enter(
        self, index: int, size: int, absent: Label, undecided: Label, in_another_fragment: Label | None = None
    ) -> tuple[Register, int]:
        """Go on only if the header's first `size` bytes can be read, at the returned register and offset."""
        asm = self._asm
        self.reach = max(self.reach, self._max_start[index] + size if size else ETHER_SIZE)
        if index == OUTER_ETHER:
            return VIEW, FRAME
        if self._is_fixed(index):
            (number,) = protocols.numbers("Ether", self._headers[index].layer)
            asm.load(NUMBER, VIEW, FRAME + ETHER_TYPE_AT, 2)
            asm.jump_if32(NUMBER, ebpf.JNE, int.from_bytes(number.to_bytes(2, "big"), "little"), absent)
            if size:
                asm.load_view(R3, "captured")
                asm.jump_if(R3, ebpf.JLT, ETHER_SIZE + size, undecided)
            return VIEW, FRAME + ETHER_SIZE
        asm.load(OFFSET, STACK, _SLOTS[index], 2)
        if in_another_fragment:
            asm.jump_if(OFFSET, ebpf.JEQ, _IN_ANOTHER_FRAGMENT, in_another_fragment)
        asm.jump_if(OFFSET, ebpf.JGE, _IN_ANOTHER_FRAGMENT, absent)
        if size:
            self._set_pointer(size, undecided)
        else:
            asm.jump_if(OFFSET, ebpf.JEQ, _UNDECIDED, undecided)
        return POINTER, FRAME

    def _is_fixed(self, index: int) -> bool:
        """Whether the header can start at one offset only, and so needs no slot."""
        return index == OUTER_ETHER or (self._headers[index].parents == [OUTER_ETHER] and not self._tagged)

    def _may_have_tags(self, parent: int) -> bool:
        kind = PROTOCOLS[self._headers[parent].layer].next_kind
        return kind == protocols.ETHER_TYPE and (parent != OUTER_ETHER or self._tagged)

    def _max_payload_start(self, parent: int) -> int:
        layer = self._headers[parent].layer
        protocol = PROTOCOLS[layer]
        start = self._max_start[parent] + protocol.size + sum(bits.of(0xFF) for bits in protocol.size_bits)
        if self._may_have_tags(parent):
            start += protocols.MAX_VLAN_TAGS * protocols.VLAN_TAG_SIZE
        elif layer == "IPv6" or protocols.is_extension(layer):
            start += protocols.EXTENSION_BYTES if self._extensions else 0
        else:
            return start
        self.reach = max(self.reach, start)
        return start

    def _set_pointer(self, size: int, undecided: Label) -> None:
        """Set POINTER from OFFSET, if `size` bytes were captured there."""
        asm = self._asm
        asm.jump_if(OFFSET, ebpf.JGE, FRAME_MAX, undecided)
        asm.load_view(R3, "captured")
        asm.alu(ebpf.SUB, R3, OFFSET)
        asm.jump_if(R3, ebpf.JSLT, size, undecided)
        asm.alu(ebpf.MOV, POINTER, VIEW)
        asm.alu(ebpf.ADD, POINTER, OFFSET)

    def _find(self, index: int) -> None:
        asm, outcomes, done = self._asm, _Outcomes(Label(), Label(), Label(), Label()), Label()
        for parent in self._headers[index].parents:
            next_parent = Label()
            self._step(parent, index, outcomes, next_parent)
            asm.place(next_parent)
        for label, value in (
            (outcomes.absent, _ABSENT),
            (outcomes.in_another_fragment, _IN_ANOTHER_FRAGMENT),
            (outcomes.undecided, _UNDECIDED),
            (outcomes.found, OFFSET),
        ):
            asm.place(label)
            asm.store(STACK, _SLOTS[index], 2, value)
            asm.jump(done)
        asm.place(done)

    def _step(self, parent: int, index: int, outcomes: _Outcomes, no_parent: Label) -> None:
        """Look for header `index` in the payload of `parent`, and jump to the outcome."""
        asm, header, name = self._asm, self._headers[index], self._headers[parent].layer
        protocol, wanted = PROTOCOLS[name], protocols.numbers(name, header.layer)
        needed = max(
            [protocol.next_at + protocol.next_size, *(bits.offset + 1 for bits in protocol.size_bits)]
        )
        base, start = self.enter(parent, needed, no_parent, outcomes.undecided)
        if protocols.is_extension(name):
            asm.alu(ebpf.MOV, NUMBER, protocols.numbers("IPv6", name)[0])
            self._skip_extension(index, wanted[0], outcomes)
            self._skip_extensions(index, wanted[0], outcomes)
            return
        if name == "IP":
            asm.load(NUMBER, base, start + protocol.next_at, 1)
            asm.jump_if32(NUMBER, ebpf.JNE, wanted[0], outcomes.absent)
            asm.load_big_endian(NUMBER, base, start + 6, 2)
            asm.alu32(ebpf.AND, NUMBER, 0x1FFF)
            asm.jump_if32(NUMBER, ebpf.JNE, 0, outcomes.in_another_fragment)
        elif name in ("TCP", "UDP"):
            if not header.any_port:
                self._check_ports(start, wanted, header.layer == "DNS", outcomes.absent)
        elif wanted:
            asm.load_big_endian(NUMBER, base, start + protocol.next_at, protocol.next_size)
        self._advance(protocol, base, start)
        if name == "IPv6":
            self._skip_extensions(index, wanted[0], outcomes)
        elif self._may_have_tags(parent):
            self._skip_tags(wanted[0], outcomes)
        elif header.layer == "DNS":
            # A bare TCP acknowledgement has port 53 too.
            asm.load_view(R3, "length")
            asm.alu(ebpf.SUB, R3, OFFSET)
            asm.jump_if(R3, ebpf.JSLT, protocols.DNS_HEADER_SIZE, outcomes.absent)
        asm.jump(outcomes.found)

    def _check_ports(self, start: int, ports: Sequence[int], source_too: bool, otherwise: Label) -> None:
        asm, matched = self._asm, Label()
        for offset in (2, 0) if source_too else (2,):
            asm.load_big_endian(NUMBER, POINTER, start + offset, 2)
            for port in ports:
                asm.jump_if32(NUMBER, ebpf.JEQ, port, matched)
        asm.jump(otherwise)
        asm.place(matched)

    def _advance(self, protocol: protocols.Protocol, base: Register, start: int) -> None:
        """Move OFFSET to the end of the header."""
        asm = self._asm
        if base == VIEW:
            asm.alu(ebpf.MOV, OFFSET, start - FRAME + protocol.size)
        elif protocol.size:
            asm.alu(ebpf.ADD, OFFSET, protocol.size)
        for bits in protocol.size_bits:
            asm.load(R2, base, start + bits.offset, 1)
            asm.alu(ebpf.AND, R2, bits.mask)
            asm.alu(ebpf.LSH if bits.shift > 0 else ebpf.RSH, R2, abs(bits.shift))
            asm.alu(ebpf.ADD, OFFSET, R2)

    def _stop_unless(self, skippable: Sequence[int], wanted: int, outcomes: _Outcomes) -> None:
        asm, skip = self._asm, Label()
        asm.jump_if32(NUMBER, ebpf.JEQ, wanted, outcomes.found)
        for number in skippable:
            if number != wanted:
                asm.jump_if32(NUMBER, ebpf.JEQ, number, skip)
        asm.jump(outcomes.absent)
        asm.place(skip)

    def _skip_tags(self, wanted: int, outcomes: _Outcomes) -> None:
        asm = self._asm
        for _ in range(protocols.MAX_VLAN_TAGS):
            self._stop_unless(protocols.VLAN_TYPES, wanted, outcomes)
            self._set_pointer(protocols.VLAN_TAG_SIZE, outcomes.undecided)
            asm.load_big_endian(NUMBER, POINTER, FRAME + 2, 2)
            asm.alu(ebpf.ADD, OFFSET, protocols.VLAN_TAG_SIZE)
        self._stop_unless(protocols.VLAN_TYPES, wanted, outcomes)
        asm.jump(outcomes.undecided)

    def _skip_extensions(self, index: int, wanted: int, outcomes: _Outcomes) -> None:
        for _ in range(protocols.MAX_EXTENSION_HEADERS if self._extensions else 0):
            self._stop_unless(protocols.EXTENSION_HEADERS, wanted, outcomes)
            self._skip_extension(index, wanted, outcomes)
        self._stop_unless(protocols.EXTENSION_HEADERS, wanted, outcomes)
        self._asm.jump(outcomes.undecided)

    def _skip_extension(self, index: int, wanted: int, outcomes: _Outcomes) -> None:
        """Step over the extension header of kind NUMBER at OFFSET."""
        asm = self._asm
        fragment, in_words, in_double_words = Label(), Label(), Label()
        self._set_pointer(4, outcomes.undecided)
        asm.alu(ebpf.MOV, R2, NUMBER)
        asm.load(NUMBER, POINTER, FRAME, 1)
        asm.load(R3, POINTER, FRAME + 1, 1)
        asm.jump_if32(R2, ebpf.JEQ, protocols.FRAGMENT_HEADER, fragment)
        asm.jump_if32(R2, ebpf.JEQ, protocols.AUTHENTICATION_HEADER, in_words)
        asm.jump(in_double_words)
        asm.place(fragment)
        asm.load_big_endian(R3, POINTER, FRAME + 2, 2)
        asm.alu(ebpf.RSH, R3, 3)
        asm.jump_if(R3, ebpf.JEQ, 0, in_words)
        asm.jump_if32(NUMBER, ebpf.JEQ, wanted, outcomes.in_another_fragment)
        asm.jump(outcomes.absent)
        # The length leaves out the first 8 bytes.
        asm.place(in_double_words)
        asm.alu(ebpf.LSH, R3, 1)
        asm.place(in_words)
        asm.alu(ebpf.LSH, R3, 2)
        asm.alu(ebpf.ADD, OFFSET, R3)
        asm.alu(ebpf.ADD, OFFSET, 8)
        # Storing and loading OFFSET makes the verifier forget its bounds, and so merge the paths above.
        asm.store(STACK, _SLOTS[index], 2, OFFSET)
        asm.load(OFFSET, STACK, _SLOTS[index], 2)
