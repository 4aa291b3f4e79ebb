"""Questions to nf_tables over netlink, in the calling thread's namespace. Each raises OSError."""

from __future__ import annotations

import os
import re
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pktrace.kernel.host import TOOL_SECONDS

_NETLINK_NETFILTER, _NFTABLES = 12, 10 << 8
_GET_TABLE, _GET_CHAIN, _GET_RULE, _GET_SET = 1, 4, 7, 10
_REQUEST, _DUMP, _ERROR, _DONE = 1, 0x300, 2, 3
_TABLE, _TABLE_FLAGS, _CHAIN_NAME, _CHAIN_HOOK, _HOOK_NUMBER, _HOOK_PRIORITY = 1, 2, 3, 4, 1, 2
_RULE_EXPRESSIONS = 4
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


def _dump(message: int) -> Iterator[tuple[int, dict[int, bytes]]]:
    """The family and the attributes of each object."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as link:
        link.settimeout(TOOL_SECONDS)
        link.send(struct.pack("<IHH12x", 20, _NFTABLES | message, _REQUEST | _DUMP))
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


def base_chains() -> Iterator[BaseChain]:
    for family, chain in _dump(_GET_CHAIN):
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
