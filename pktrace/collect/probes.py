"""Gives each function its number and its role, and packs its metadata into an attach cookie."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pktrace.collect import roles
from pktrace.collect.discovery import Function
from pktrace.errors import CannotTrace

MAX_FUNCTIONS = 0xFFFF
_INDIRECT, _RETURN, _ALWAYS = 1 << 28, 1 << 29, 1 << 30


class Probe(NamedTuple):
    function: Function
    role: str
    role_number: int
    position: int | None
    other: int | None
    cookie: int
    wants_return: bool
    is_plain: bool  # a hop and nothing else, so that a small template will do
    needs_every_call: bool  # the hint of its skb argument does not settle whether the program must run


class Numbering:
    """Every name that can be a hop: functions, tracepoints and BPF programs."""

    def __init__(self, role_numbers: dict[str, int], returns: bool, exhaustive: bool, detailed: bool) -> None:
        self._role_numbers = role_numbers
        self._returns, self._exhaustive = returns, exhaustive
        self._always_slow = returns or exhaustive or detailed
        self._count = 0
        self._unsent: dict[int, list[str | int]] = {}

    def cookie(self, role: str, name: str, *facts: str | int) -> int:
        """A new number. `facts` are the return type, and for a BPF program its id."""
        self._count += 1
        if self._count > MAX_FUNCTIONS:
            raise CannotTrace(
                f"There are more than {MAX_FUNCTIONS:,} functions to trace. Choose modules with --kmods."
            )
        self._unsent[self._count] = [name, *facts]
        return self._count | self._role_numbers["ROLE_" + role] << 20

    def take_new(self) -> dict[int, list[str | int]]:
        new, self._unsent = self._unsent, {}
        return new

    def probe(self, function: Function, role: str = "") -> Probe:
        name, position, other = function.name, function.position, function.other
        role = role or self._role(function)
        if role != "PASSIVE" and name in roles.BIRTHS:
            _, position, other = roles.BIRTHS[name]
        elif role != "PASSIVE" and name in roles.MERGES:
            position, other = 1, 0
        elif name in roles.NO_SECOND_SKB:
            other = None
        wants_return = role == "NFT_EXPRESSION" or (
            self._returns and role not in ("FREE", "FREED", "RESCAN") and name not in roles.NO_RETURN_PROBE
        )
        indirect = function.indirect
        cookie = self.cookie(role, name, function.returns) | (position or 0) << 16
        cookie |= (0 if other is None else other + 1) << 25 | _INDIRECT * indirect | _RETURN * wants_return
        unusual = indirect or other is not None or position is None
        is_plain = role in ("PLAIN", "PASSIVE") and not self._always_slow
        needs_every_call = unusual or self._exhaustive or name in roles.GATES
        cookie |= _ALWAYS * needs_every_call
        number = self._role_numbers["ROLE_" + role]
        return Probe(
            function, role, number, position, other, cookie, wants_return, is_plain, needs_every_call
        )

    def _role(self, function: Function) -> str:
        # A clone's arguments are only compared with the skbs that are followed, and never trusted.
        if any(symbol.is_clone for symbol in function.symbols):
            return "PASSIVE"
        if function.name in roles.LAST_FREES:
            return "FREED"
        return roles.ROLES.get(function.name, "PLAIN")


def role_mask(probes: Iterable[Probe]) -> int:
    return sum({1 << probe.role_number for probe in probes})
