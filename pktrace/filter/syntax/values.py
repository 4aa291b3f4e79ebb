"""The values in an expression, as numbers of the field that they are compared with."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from pktrace.filter.ranges import Ranges
from pktrace.filter.syntax.source import excerpt
from pktrace.filter.syntax.tokens import ParseError

_HOST_NAME = r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}\.?"
_EXAMPLES = {"ip": '"10.0.0.1" or "10.0.0.0/8"', "ipv6": '"fd00::1" or "fd00::/64"'}


class Value(NamedTuple):
    """A number or a text; with `last`, all from `first` to `last`."""

    position: int
    first: int | str
    last: int | str | None = None


class Domain(NamedTuple):
    """What a field can hold."""

    name: str
    bits: int
    format: str = "number"  # or flags, ip, ipv6 or mac
    names: Mapping[str, int] = {}  # of its values, or of its flags

    @property
    def highest(self) -> int:
        return (1 << self.bits) - 1


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = get_close_matches(word.lower()[:64], by_lower_case, 1)
    return f"Did you mean {by_lower_case[close[0]]}?" if close else otherwise


def to_ranges(value: Value, domain: Domain) -> Ranges:
    try:
        first = _literal(value.first, domain)
        if value.last is None:
            return first
        low, high = first[0][0], _literal(value.last, domain)[-1][1]
    except ValueError as error:
        raise ParseError(value.position, str(error)) from None
    if low > high:
        raise ParseError(value.position, "this range is empty. Put its lower end first.")
    return [(low, high)]


def to_text(number: int, format: str) -> str:
    if format in ("ip", "ipv6"):
        return str(ipaddress.IPv4Address(number) if format == "ip" else ipaddress.IPv6Address(number))
    if format == "mac":
        return number.to_bytes(6, "big").hex(":")
    return hex(number) if format == "flags" else str(number)


def _literal(literal: int | str, domain: Domain) -> Ranges:
    if isinstance(literal, int):
        number = literal
    elif domain.format in _EXAMPLES:
        return _addresses(literal, domain)
    elif domain.format == "mac":
        number = _mac(literal)
    elif re.fullmatch(r"[0-9]{1,20}", literal):
        number = int(literal)
    else:
        number = _flags(literal, domain) if domain.format == "flags" else _named(literal, domain)
    if not 0 <= number <= domain.highest:
        raise ValueError(f"{domain.name} is never {number}: it holds 0 to {domain.highest}.")
    return [(number, number)]


def _addresses(text: str, domain: Domain) -> Ranges:
    is_v4 = domain.format == "ip"
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        if re.fullmatch(_HOST_NAME, text.lower()):
            return _resolve(text, socket.AF_INET if is_v4 else socket.AF_INET6)
        example = _EXAMPLES[domain.format]
        raise ValueError(f"{excerpt(text)} is not an address. Write it like {example}.") from None
    if network.max_prefixlen != domain.bits:
        raise ValueError(
            f"{domain.name} holds IPv{4 if is_v4 else 6} addresses, and {excerpt(text)} is not one. "
            f"Use the {'IPv6' if is_v4 else 'IP'} layer."
        )
    return [(int(network.network_address), int(network.broadcast_address))]


def _resolve(host: str, family: int) -> Ranges:
    try:
        answers = socket.getaddrinfo(host, None, family)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot resolve {excerpt(host)}: {error}. Check it, or give an address.") from None
    numbers = sorted(int(ipaddress.ip_address(answer[4][0])) for answer in answers)
    return [(number, number) for number in numbers]


def _mac(text: str) -> int:
    if not re.fullmatch(r"[0-9a-f]{1,2}([:-][0-9a-f]{1,2}){5}", text.lower()):
        raise ValueError(f'{excerpt(text)} is not an Ethernet address. Write it like "02:00:00:00:00:01".')
    return int.from_bytes(bytes(int(part, 16) for part in re.split("[:-]", text)), "big")


def _flags(text: str, domain: Domain) -> int:
    by_letter = all(len(name) == 1 for name in domain.names)
    flags = set(text.replace("+", "") if by_letter else filter(None, text.split("+")))
    unknown = sorted(flags - set(domain.names))
    if unknown:
        raise ValueError(
            f"{domain.name} has no flag {excerpt(unknown[0])}. It has {', '.join(domain.names)}."
        )
    return sum(domain.names[flag] for flag in flags)


def _named(text: str, domain: Domain) -> int:
    def plain(name: str) -> str:
        return re.sub("[_ ]", "-", name.lower())

    if text in domain.names:
        return domain.names[text]
    for name, number in domain.names.items():
        if plain(name) == plain(text):
            return number
    advice = suggestion(text, domain.names, "Give a number.")
    raise ValueError(f"{domain.name} has no value named {excerpt(text)}. {advice}")
