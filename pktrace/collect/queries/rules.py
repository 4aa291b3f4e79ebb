"""The text of nftables rules, read without changing anything, in the calling thread's namespace."""

from __future__ import annotations

import contextlib
import re
import socket
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Callable

from pktrace import abi
from pktrace.kernel.host import TOOL_SECONDS, find_tool, run_tool
from pktrace.subsystems.netfilter.netfilter import FAMILIES
from pktrace.subsystems.netfilter.nftables import HARMLESS_NAME, Unread, is_of_iptables

_ATTEMPTS, _KEPT = 3, 64
_SINGLY = 3  # so many rules, read one by one, cost what their whole chain does with its handles
_NETLINK_NETFILTER, _NFTABLES, _GET_CHAIN, _GET_RULE, _GET_GENERATION = 12, 10 << 8, 4, 7, 16
_REQUEST, _DUMP, _ERROR, _DONE = 1, 0x300, 2, 3
_RULE_TABLE, _RULE_CHAIN, _RULE_HANDLE, _CHAIN_USE, _GENERATION_ID = 1, 2, 3, 6, 1
_RULE_LINE = re.compile(r"\t\t(\S.*) # handle (\d+)")


class Unreadable(Exception):
    def __init__(self, why: Unread) -> None:
        super().__init__()
        self.why: str = why.value


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("<HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _ask(message: int, flags: int, family: int, attributes: bytes, wanted: int) -> Iterator[int]:
    """One numeric attribute from each of the kernel's answers."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as link:
        link.settimeout(TOOL_SECONDS)
        link.send(
            struct.pack("<IHH8xB3x", 20 + len(attributes), _NFTABLES | message, flags, family) + attributes
        )
        while True:
            data = link.recv(1 << 17)
            while data:
                size, kind = struct.unpack_from("<IH", data)
                if kind in (_ERROR, _DONE):
                    return
                at = 20
                while at < size:
                    length, attribute = struct.unpack_from("<HH", data, at)
                    if attribute == wanted:
                        yield int.from_bytes(data[at + 4 : at + length], "big")
                    at += max(4, length + 3 & ~3)
                data = data[size + 3 & ~3 :]
            if not flags & _DUMP:
                return


def parse_listing(listing: str, family: str, table: str) -> dict[int, str]:
    """The rules of one table in the output of `nft --handle list`, by handle."""
    texts: dict[int, str] = {}
    inside = False
    for line in listing.split("\n"):
        if line.startswith("table "):
            inside = line.startswith((f"table {family} {table} {{", f'table {family} "{table}" {{'))
        elif inside and (rule := _RULE_LINE.fullmatch(line.replace("\t\t\t", "\t\t"))):
            texts.setdefault(int(rule[2]), rule[1])
    return texts


def _handles(family: int, table: str, chain: str) -> list[int]:
    names = _attribute(_RULE_TABLE, table.encode() + b"\0") + _attribute(_RULE_CHAIN, chain.encode() + b"\0")
    return list(_ask(_GET_RULE, _REQUEST | _DUMP, family, names, _RULE_HANDLE))


def _iptables_lines(family: int, table: str, *which: str) -> list[str]:
    tool = "ip6tables-nft" if FAMILIES[family] == "ip6" else "iptables-nft"
    lines = (run_tool(tool, "-t", table, "-S", *which) or "").split("\n")
    return [line for line in lines if line.startswith("-A ")]


def _one_from_iptables(family: int, table: str, chain: str, position: Callable[[], int]) -> str | None:
    """By its number. That was its number all along if it is the same after one change at most."""
    first_generation, number = generation(), position()
    lines = _iptables_lines(family, table, chain, str(number)) if number else []
    is_steady = len(lines) == 1 and position() == number and generation() - first_generation in (0, 1)
    return lines[0] if is_steady else None


def _from_iptables(family: int, table: str, chain: str) -> dict[int, str]:
    """In the words that it was written in. iptables shows no handles, but the rules in the kernel's order.

    If the chain changes once meanwhile, a rule counts that has the same place before and after.
    """
    first_generation, before = generation(), _handles(family, table, chain)
    lines = _iptables_lines(family, table, chain)
    after = _handles(family, table, chain)
    if before == after:
        return dict(zip(before, lines)) if len(before) == len(lines) else {}
    if generation() != first_generation + 1:
        return {}
    from_the_start = takewhile(lambda row: row[0] == row[1], zip(before, after, lines))
    from_the_end = takewhile(lambda row: row[0] == row[1], zip(before[::-1], after[::-1], lines[::-1]))
    return {handle: line for handle, _, line in (*from_the_start, *from_the_end)}


def _from_nft(family: str, table: str, chain: str) -> dict[int, str]:
    texts = {}
    if HARMLESS_NAME.fullmatch(table) and HARMLESS_NAME.fullmatch(chain):
        texts = parse_listing(
            run_tool("nft", "-as", "list", "chain", family, table, chain) or "", family, table
        )
    return texts or parse_listing(run_tool("nft", "-as", "list", "ruleset", family) or "", family, table)


def generation() -> int:
    return next(_ask(_GET_GENERATION, _REQUEST, 0, b"", _GENERATION_ID), 0)


def has_more_than(rules: int) -> bool:
    """By the chains' counts of their uses, which are their rules and the jumps to them."""
    uses = _ask(_GET_CHAIN, _REQUEST | _DUMP, 0, b"", _CHAIN_USE)
    return any(total > rules for total in accumulate(uses))


class Listings:
    """Keeps the last chains that were listed, for as long as their ruleset does not change."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, str, str], tuple[int, dict[int, str]]] = {}
        self._read_singly: Counter[object] = Counter()

    def text(
        self, rule: abi.RuleEvent, table: str, chains: Sequence[str], position: Callable[[], int]
    ) -> str:
        """Raises Unreadable. It must still have a `position` once read: a replaced rule keeps its handle."""
        text = None
        if rule.family in FAMILIES and position():
            with contextlib.suppress(OSError):
                text = self._listed(rule, table, chains, position)
        if not position():
            raise Unreadable(Unread.CHANGED)
        if text is None:
            raise Unreadable(Unread.NOT_LISTED if find_tool("nft") else Unread.NO_NFT)
        return text

    def _listed(
        self, rule: abi.RuleEvent, table: str, chains: Sequence[str], position: Callable[[], int]
    ) -> str | None:
        family, chain = FAMILIES[rule.family], chains[-1]
        key, now = (rule.netns_cookie, rule.family, table, chain), generation()
        then, texts = self._known.get(key, (None, {}))
        if then != now or rule.handle not in texts:
            by_iptables = is_of_iptables(family, table, chains[0]) and not chain.startswith("-")
            singly = by_iptables and self._may_read_singly((key, now))
            if singly and (text := _one_from_iptables(rule.family, table, chain, position)):
                return text
            texts = {}
            for _ in range(_ATTEMPTS if by_iptables else 0):
                if rule.handle in (texts := _from_iptables(rule.family, table, chain)) or generation() == now:
                    break
            texts = texts if rule.handle in texts else _from_nft(family, table, chain)
            if len(self._known) >= _KEPT:
                self._known.clear()
            self._known[key] = now, texts
        return texts.get(rule.handle)

    def _may_read_singly(self, chain: object) -> bool:
        if len(self._read_singly) >= _KEPT:
            self._read_singly.clear()
        self._read_singly[chain] += 1
        return self._read_singly[chain] <= _SINGLY
