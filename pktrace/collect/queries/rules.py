"""The text of nftables rules, read without changing anything, in the calling thread's namespace."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Callable

from pktrace import abi
from pktrace.kernel.host import find_tool, run_tool
from pktrace.kernel.nftables import generation, handles
from pktrace.subsystems.netfilter.netfilter import FAMILIES
from pktrace.subsystems.netfilter.nftables import HARMLESS_NAME, Unread, is_of_iptables

_ATTEMPTS, _KEPT = 3, 64
_SINGLY = 3  # so many rules, read one by one, cost what their whole chain does with its handles
_RULE_LINE = re.compile(r"\t\t(\S.*) # handle (\d+)")


class Unreadable(Exception):
    def __init__(self, why: Unread) -> None:
        super().__init__()
        self.why: str = why.value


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
    first_generation, before = generation(), handles(family, table, chain)
    lines = _iptables_lines(family, table, chain)
    after = handles(family, table, chain)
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
