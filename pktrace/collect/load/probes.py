"""Gives each function its number and its role, and packs its metadata into an attach cookie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace import abi
from pktrace.collect.discover.discovery import Function
from pktrace.errors import CannotTrace
from pktrace.kernel.symbols import VMLINUX
from pktrace.stream.records import Traced
from pktrace.subsystems.core.skb import REPORTING_FREES
from pktrace.subsystems.framework.declarations import ROLES, Role
from pktrace.subsystems.framework.light import runs_for_each_rule
from pktrace.subsystems.ip.routing import NO_SECOND_SKB

MAX_FUNCTIONS = abi.FOR_EACH_RULE - 1
WITH_RETURNS = ("NFT_EXPRESSION", "XTABLES")
_PLAIN, _PASSIVE = Role("PLAIN"), Role("PASSIVE")
_ROLE_NUMBERS: dict[str, int] = {
    name[5:]: number for name, number in vars(abi).items() if name.startswith("ROLE_")
}


class Probe(NamedTuple):
    function: Function
    role: str
    position: int | None
    other: int | None
    cookie: int
    wants_return: bool
    is_plain: bool  # a hop and nothing else, so that a small template will do
    needs_every_call: bool  # the hint of its skb argument does not settle whether the program must run


class Numbering:
    """Every name that can be a hop: functions, tracepoints and BPF programs."""

    def __init__(self, returns: bool, exhaustive: bool, detailed: bool) -> None:
        self._returns, self._exhaustive = returns, exhaustive
        self._always_slow = returns or exhaustive or detailed
        self._count = 0
        self._of_modules: dict[tuple[str, Traced], int] = {}
        self.unsent: dict[int, Traced] = {}

    def cookie(self, role: str, traced: Traced, module: str = VMLINUX) -> int:
        """A module that is loaded again gets its old numbers, or they and their memory would run out."""
        number = self._of_modules.get((module, traced)) or self._new_number(traced)
        if module != VMLINUX:
            self._of_modules[module, traced] = number
        return number | _ROLE_NUMBERS[role] << abi.COOKIE_ROLE

    def _new_number(self, traced: Traced) -> int:
        self._count += 1
        if self._count > MAX_FUNCTIONS:
            raise CannotTrace(
                f"There are more than {MAX_FUNCTIONS:,} functions to trace. Choose modules with --kmods."
            )
        number = self._count | (abi.FOR_EACH_RULE if runs_for_each_rule(traced.name) else 0)
        self.unsent[number] = traced
        return number

    def call_site(self, function: Function, flags: int, evidence: int) -> int:
        """The cookie of a function that connects or sends."""
        return (
            self.cookie("PLAIN", Traced(function.name, function.returns))
            | flags << abi.COOKIE_POSITION
            | evidence << abi.COOKIE_EVIDENCE
        )

    def probe(self, function: Function, role: str = "", *, evidence: int = 0, result: bool = False) -> Probe:
        """`evidence` is the number of its first, and `result` whether its result is among it."""
        name, position, other = function.name, function.position, function.other
        if not role:
            # Arguments that are not trusted are only compared with the skbs that are followed.
            role, positions = ROLES.get(name, _PLAIN) if function.is_trusted else _PASSIVE
            position, other = positions or (position, None if name in NO_SECOND_SKB.exact else other)
        wants_return = role in WITH_RETURNS or result
        wants_return |= (
            self._returns and role not in ("FREE", "FREED", "RESCAN") and name not in REPORTING_FREES
        )
        unusual = function.indirect or other is not None or position is None
        needs_every_call = unusual or self._exhaustive or role.startswith("GATE")
        cookie = (
            self.cookie(role, Traced(name, function.returns), function.module)
            | (position or 0) << abi.COOKIE_POSITION
            | (0 if other is None else other + 1) << abi.COOKIE_OTHER
            | function.indirect << abi.COOKIE_INDIRECT
            | wants_return << abi.COOKIE_RETURN
            | needs_every_call << abi.COOKIE_ALWAYS
            | result << abi.COOKIE_RESULT
            | evidence << abi.COOKIE_EVIDENCE
        )
        is_plain = role in ("PLAIN", "PASSIVE") and not self._always_slow and not evidence
        return Probe(function, role, position, other, cookie, wants_return, is_plain, needs_every_call)


def role_mask(probes: Sequence[Probe]) -> int:
    has_evidence = any(probe.cookie >> abi.COOKIE_EVIDENCE for probe in probes)
    return (
        sum(1 << _ROLE_NUMBERS[role] for role in {probe.role for probe in probes})
        | has_evidence << abi.ROLE_EVIDENCE
    )
