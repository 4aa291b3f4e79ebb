"""Return values in the kernel's own words, by the function's type and by what it is known to return."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from functools import lru_cache

from pktrace.subsystems.framework.declarations import RETURN_CODES
from pktrace.subsystems.link.programs import RESULTS

_MAX_ERRNO = 4095


@lru_cache(maxsize=4096)
def _codes_of(function: str) -> tuple[Mapping[int, str], int] | None:
    return next(((names, mask) for functions, names, mask in RETURN_CODES if function in functions), None)


def _signed(value: int, bits: int) -> int:
    value &= (1 << bits) - 1
    return value - (1 << bits) if value >> bits - 1 else value


def _errno_name(value: int) -> str | None:
    return f"-{errno.errorcode[-value]}" if -value in errno.errorcode else None


def program_result(kind: str, raw: int) -> str:
    value = _signed(raw, 32)
    return RESULTS.get(kind, {}).get(value) or str(value)


def decode(
    function: str, kind: str, raw: int, enums: Mapping[str, Mapping[int, str]]
) -> tuple[int | None, str | None]:
    """The value and its name. `raw` is the whole register, whose unused part is arbitrary."""
    if kind == "bool":
        return (1, "true") if raw & 0xFF else (0, "false")
    if kind == "pointer":
        value = _signed(raw, 64)
        return (
            (value, _errno_name(value)) if -_MAX_ERRNO <= value < 0 else (raw, f"{raw:#x}" if raw else "NULL")
        )
    if kind.startswith("enum "):
        return _signed(raw, 32), enums.get(kind[5:], {}).get(raw & 0xFFFFFFFF)
    if kind not in ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"):
        return None, None
    bits = int(kind[1:])
    value = _signed(raw, bits) if kind[0] == "s" else raw & (1 << bits) - 1
    names, mask = _codes_of(function) or ({}, -1)
    if value < 0:
        return value, names.get(value) or _errno_name(value)
    return value, names.get(value & mask)
