"""Conditions on a packet. Each holds (True), fails (False), or cannot be evaluated (None)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Callable, NamedTuple, Optional, Union

from pktrace.config.firewall.packet import (
    ALL_BITS,
    PROTOCOLS,
    Bits,
    Packet,
    address_number,
    combine,
)

Truth = Optional[bool]
Test = Callable[[Packet], Truth]
Value = Union[int, Bits, str, None]
# A range of numbers with both its ends, or a name, which may end in WILDCARD.
Pattern = Union[tuple[int, int], str]
WILDCARD = "\0"
ADDRESSES = ("src", "dst", "original_src", "original_dst")
PORTS = ("sport", "dport", "original_sport", "original_dport")


class Operand(NamedTuple):
    """A field of the packet, after some arithmetic."""

    field: str
    version: int | None = None  # the packet has it only with this version of IP
    protocol: int | None = None  # and only with this protocol
    operations: tuple[tuple[str, int], ...] = ()

    def exists(self, packet: Packet) -> Truth:
        if self.version and self.version != packet.version:
            return False
        if self.protocol:
            return None if packet.protocol is None else self.protocol == packet.protocol
        return True

    def of(self, packet: Packet) -> Value:
        value = getattr(packet, self.field)
        if value is not None:
            for operator, number in self.operations:
                value = combine(value, operator, number)
        return value  # type: ignore[no-any-return]


class Condition(NamedTuple):
    text: str
    test: Test
    operands: tuple[Operand, ...] = ()
    rows: Sequence[Sequence[Pattern]] = ()  # what they are compared with, to judge how near a miss is
    is_negated: bool = False


def cannot_tell(text: str) -> Condition:
    return Condition(text, lambda packet: None)


def negation(truth: Truth) -> Truth:
    return None if truth is None else not truth


def all_of(truths: Iterable[Truth]) -> Truth:
    result: Truth = True
    for truth in truths:
        if truth is False:
            return False
        if truth is None:
            result = None
    return result


def any_of(truths: Iterable[Truth]) -> Truth:
    return negation(all_of(map(negation, truths)))


def fits(value: Value, pattern: Pattern) -> Truth:
    if value is None:
        return None
    if isinstance(pattern, str):
        return str(value).startswith(pattern[:-1]) if pattern.endswith(WILDCARD) else value == pattern
    low, high = pattern
    if isinstance(value, int):
        return low <= value <= high
    if isinstance(value, str):
        return None
    least, most = value.value, value.value | value.unknown
    if most < low or least > high or (low == high and low & ~value.unknown != least):
        return False
    return True if low <= least and most <= high else None


class Lookup:
    """A set, or the keys of a map."""

    def __init__(self, operands: Sequence[Operand], rows: Sequence[Sequence[Pattern]]) -> None:
        self.operands, self.rows = tuple(operands), rows
        self._found: dict[tuple[Value, ...], list[int | None]] = {}

    def exists(self, packet: Packet) -> Truth:
        return all_of(operand.exists(packet) for operand in self.operands)

    def find(self, packet: Packet) -> list[int | None]:
        """The rows that may be the packet's, and None if it may have none."""
        if (exists := self.exists(packet)) is False:
            return [None]
        values = tuple(operand.of(packet) for operand in self.operands)
        if (found := self._found.get(values)) is None:
            found = self._found[values] = []
            for number, row in enumerate(self.rows):
                if (truth := all_of(map(fits, values, row))) is not False:
                    found.append(number)
                    if truth:
                        break
            else:
                found.append(None)
        return found if exists or found[-1] is None else [*found, None]

    def condition(self, text: str, is_negated: bool = False) -> Condition:
        def test(packet: Packet) -> Truth:
            found = self.find(packet)
            truth = False if found[0] is None else None if found[-1] is None else True
            return all_of((self.exists(packet), negation(truth))) if is_negated else truth

        return Condition(text, test, self.operands, self.rows, is_negated)


def comparison(
    text: str, operand: Operand, patterns: Sequence[Pattern], is_negated: bool = False
) -> Condition:
    """That the operand fits one of the patterns."""
    if len(patterns) != 1:
        return Lookup([operand], [(pattern,) for pattern in patterns]).condition(text, is_negated)
    [pattern] = patterns

    def test(packet: Packet) -> Truth:
        if (exists := operand.exists(packet)) is False:
            return False
        truth = fits(operand.of(packet), pattern)
        if truth is None or truth == is_negated:
            return None if truth is None else False
        return exists

    return Condition(text, test, (operand,), (patterns,), is_negated)


def masked(text: str, operand: Operand, mask: int, value: int, is_negated: bool = False) -> Condition:
    operand = operand._replace(operations=(*operand.operations, ("&", mask)))
    return comparison(text, operand, [(value, value)], is_negated)


def prefix(value: int, length: int, width: int) -> tuple[int, int]:
    if not 0 <= length <= width:
        raise ValueError(length)
    rest = (1 << width - length) - 1
    # nft prints a comparison that can never hold, as of `& 0xfffffff0` with 1, as a prefix too.
    return (1, 0) if value & rest else (value, value | rest)


def address_range(text: str) -> tuple[int, int]:
    """Of an address, a prefix or a range. Raises ValueError, as do the others that read a word."""
    if "/" in text:
        address, length = text.split("/")
        return prefix(address_number(address), int(length), 128 if ":" in address else 32)
    low, _, high = text.partition("-")
    number = address_number(low)
    return number, address_number(high) if high else number


def number(text: str) -> int:
    if not 0 <= (value := int(text, 0)) <= ALL_BITS:
        raise ValueError(text)
    return value


def protocol_number(text: str) -> int:
    return PROTOCOLS[text] if text in PROTOCOLS else number(text)


def flags(text: str, names: dict[str, int]) -> int:
    """Of names or numbers between commas or bars."""
    value = 0
    for word in text.strip("()").replace("|", ",").lower().split(","):
        value |= names[word.strip()] if word.strip() in names else number(word)
    return value
