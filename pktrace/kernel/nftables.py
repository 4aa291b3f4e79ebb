"""Questions to nf_tables over netlink, in the calling thread's namespace. Each raises OSError."""

from __future__ import annotations

import os
import re
import socket
import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from pktrace.kernel.host import TOOL_SECONDS

_NETLINK_NETFILTER, _NFTABLES = 12, 10 << 8
_GET_TABLE, _GET_CHAIN, _GET_RULE, _GET_SET, _GET_GENERATION = 1, 4, 7, 10, 16
_REQUEST, _DUMP, _ERROR, _DONE = 1, 0x300, 2, 3
_TABLE, _TABLE_FLAGS, _CHAIN_NAME, _CHAIN_HOOK, _HOOK_NUMBER, _HOOK_PRIORITY = 1, 2, 3, 4, 1, 2
_RULE_CHAIN, _RULE_HANDLE, _RULE_EXPRESSIONS, _CHAIN_USE, _GENERATION_ID = 2, 3, 4, 6, 1
# An expression `cmp`, its register, and an operator other than == and !=.
_LESS_OR_GREATER = re.compile(rb"cmp\0.{4}\x08\0\x01\0.{4}\x08\0\x02\0\0\0\0[\x02-\x05]", re.DOTALL)


class BaseChain(NamedTuple):
    family: int
    table: str
    name: str
    hook: int
    priority: int


def _attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at < len(data):
        length, kind = struct.unpack_from("<HH", data, at)
        found[kind & 0x3FFF] = data[at + 4 : at + length]
        at += max(4, length + 3 & ~3)
    return found


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("<HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _dump(
    message: int, family: int = 0, which: bytes = b"", flags: int = _DUMP
) -> Iterator[tuple[int, dict[int, bytes]]]:
    """The family and the attributes of each object."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as link:
        link.settimeout(TOOL_SECONDS)
        link.send(
            struct.pack("<IHH8xB3x", 20 + len(which), _NFTABLES | message, _REQUEST | flags, family) + which
        )
        while True:
            data, at = link.recv(1 << 17), 0
            while at < len(data):
                size, kind = struct.unpack_from("<IH", data, at)
                if kind in (_ERROR, _DONE):
                    if error := -struct.unpack_from("<i", data, at + 16)[0]:
                        raise OSError(error, os.strerror(error))
                    return
                yield data[at + 16], _attributes(data[at + 20 : at + size])
                at += size + 3 & ~3


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="backslashreplace")


def _numbers(objects: Iterable[tuple[int, dict[int, bytes]]], attribute: int) -> Iterator[int]:
    return (int.from_bytes(each[attribute], "big") for _, each in objects if attribute in each)


def generation() -> int:
    return next(_numbers(_dump(_GET_GENERATION, flags=0), _GENERATION_ID), 0)


def handles(family: int, table: str, chain: str) -> list[int]:
    """Of a chain's rules, in their order."""
    which = _attribute(_TABLE, table.encode() + b"\0") + _attribute(_RULE_CHAIN, chain.encode() + b"\0")
    return list(_numbers(_dump(_GET_RULE, family, which), _RULE_HANDLE))


def has_more_than(rules: int) -> bool:
    """By the chains' counts of their uses, which are their rules and the jumps to them."""
    return any(total > rules for total in accumulate(_numbers(_dump(_GET_CHAIN), _CHAIN_USE)))


def chains() -> Iterator[tuple[int, dict[int, bytes]]]:
    """The family and the attributes of each."""
    return _dump(_GET_CHAIN)


def base_chains() -> Iterator[BaseChain]:
    for family, chain in chains():
        if hook := _attributes(chain.get(_CHAIN_HOOK, b"")):
            number, priority = (
                int.from_bytes(hook[key], "big", signed=True) for key in (_HOOK_NUMBER, _HOOK_PRIORITY)
            )
            yield BaseChain(family, _text(chain[_TABLE]), _text(chain[_CHAIN_NAME]), number, priority)


def tables_beyond_iptables() -> set[tuple[int, str]]:
    """By family and name: those with a flag, a set or a rule that iptables cannot have made.

    iptables-nft-save may list such a rule wrongly, and says nothing.
    """
    flagged = [(family, table) for family, table in _dump(_GET_TABLE) if any(table.get(_TABLE_FLAGS, b""))]
    rules = [(family, rule) for family, rule in _dump(_GET_RULE) if not _may_be_of_iptables(rule)]
    return {(family, _text(each[_TABLE])) for family, each in (*flagged, *_dump(_GET_SET), *rules)}


def _may_be_of_iptables(rule: dict[int, bytes]) -> bool:
    expressions = rule.get(_RULE_EXPRESSIONS, b"")
    return b"counter\0" in expressions and not _LESS_OR_GREATER.search(expressions)
