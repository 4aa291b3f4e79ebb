"""Reads the values of options. Each function raises ValueError with what it wanted instead."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from typing import TYPE_CHECKING, Callable

from pktrace.collect.request import Fault, Limit

if TYPE_CHECKING:
    from pktrace.session.window import When

LOOPBACK = "127.0.0.1"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_MAX_SECONDS = 366 * 24 * 3600


def checked(read: Callable[[str], object]) -> Callable[[str], object]:
    """One of the functions below, as a `type` for argparse."""

    def check(text: str) -> object:
        try:
            return read(text)
        except ValueError as wanted:
            raise ArgumentTypeError(f"takes {wanted}, not {text[:60]!r}") from None

    return check


def seconds(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0.001 <= number <= _MAX_SECONDS:
        raise ValueError("a number of seconds, from 0.001 to a year")
    return number


def when(text: str) -> When:
    from pktrace.session.window import parse_time

    return parse_time(text)


def packet_number(text: str) -> int:
    """Text prints it as #17."""
    if not re.fullmatch("#?[0-9]{1,20}", text):
        raise ValueError("a packet's number, such as 17")
    return int(text.lstrip("#"))


def size(text: str) -> int:
    match = re.fullmatch("([0-9]{1,15})([kmg]?)(?:i?b)?", text.lower())
    number = int(match[1]) * _UNITS[match[2]] if match else 0
    if number < 1 << 16:
        raise ValueError("a size of at least 64K, such as 500K, 100M or 2G")
    return number


def names(text: str) -> list[str]:
    found = [name.strip() for name in text.split(",")]
    if not all(found):
        raise ValueError("one or more names, with commas between them")
    return found


def field_paths(text: str) -> list[str]:
    paths = names(text.replace("->", "."))
    if not all(re.fullmatch(r"skb(\.[A-Za-z_]\w*(\[\d+\])*)+", path, re.ASCII) for path in paths):
        raise ValueError("a field of the skb, such as skb.mark or skb.sk.sk_state")
    return paths


def listening_address(text: str) -> tuple[str, int]:
    import ipaddress

    address, _, port = text.rpartition(":")
    try:
        if ":" in address and not (address.startswith("[") and address.endswith("]")):
            raise ValueError
        address = LOOPBACK if address in ("", "localhost") else str(ipaddress.ip_address(address.strip("[]")))
        return address, Limit(0, 65535).parse(port)
    except ValueError:
        raise ValueError("a port, or an address and a port such as 0.0.0.0:9464 or [::1]:9464") from None


def fault(text: str) -> str:
    Fault.of(text)
    return text


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"a regular expression such as 'ip_.*' ({error})") from None


def not_empty(text: str) -> str:
    """An empty value is nearly always a shell variable that was not set."""
    if not text.strip():
        raise ValueError("a value that is not empty")
    return text
