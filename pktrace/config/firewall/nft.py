"""The output of `nft --handle --stateless list`: its tables, chains and sets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile

from pktrace.config.firewall.nft_rules import RuleParser
from pktrace.config.firewall.ruleset import Chain, Table

_TABLE = re.compile(r'table (\w+) "?(.+?)"? \{(?: #.*)?')
_BLOCK = re.compile(r'\t(\w[\w ]*?) "?([^ ]+?)"? \{(?: #.*)?')
_BASE = re.compile(
    r"\t\ttype (\w+) hook (\w+) (?:.* )?priority (-?\w+)(?: ([+-]) (\d+))?;(?: policy (\w+);)?"
)
_ELEMENTS = re.compile(r'^\t\telements = (\{[^{}"]*(?:"[^"]*"[^{}"]*)*\})', re.MULTILINE)
_CHANGING = re.compile(r"^\t\t(?:flags .*(?:dynamic|timeout)|timeout )", re.MULTILINE)
_UPDATED = re.compile(r"\b(?:add|update|delete) @(\S+)")
_PRIORITIES = {
    "raw": -300,
    "mangle": -150,
    "dstnat": -100,
    "filter": 0,
    "security": 50,
    "srcnat": 100,
    "out": 100,
}


def parse(listing: str) -> list[Table]:
    """Raises ValueError or LookupError if it is not such a listing."""
    tables = []
    lines = iter(listing.split("\n"))
    for line in lines:
        if head := _TABLE.fullmatch(line):
            tables += _table(head[1], head[2], _until("}", lines))
        elif line and not line.startswith("#"):
            raise ValueError(line)
    return tables


def _until(end: str, lines: Iterator[str]) -> list[str]:
    inside: list[str] = []
    for line in lines:
        if line == end:
            return inside
        inside.append(line)
    raise ValueError(f"no {end}")


def _table(family: str, name: str, body: list[str]) -> list[Table]:
    """Nothing if it is switched off."""
    sets: dict[str, str] = {}
    table = Table("nft", family, name, RuleParser(family, sets).parse)
    lines = iter(body)
    for line in lines:
        if block := _BLOCK.fullmatch(line):
            inside = _until("\t}", lines)
            if block[1] == "chain":
                table.chains[block[2]] = _chain(Chain(table, block[2]), inside)
            elif block[1] in ("set", "map") and not _CHANGING.search(text := "\n".join(inside)):
                if elements := _ELEMENTS.search(text):
                    sets[block[2]] = elements[1]
                elif "elements" not in text:
                    sets[block[2]] = "{ }"
        elif line.startswith("\tflags ") and "dormant" in line:
            return []
        elif line and not line.startswith(("\tflags ", "\tcomment ")):
            raise ValueError(line)
    # What packets fill may have been otherwise when this one came.
    for updated in _UPDATED.findall("\n".join(body)) if sets else ():
        sets.pop(updated, None)
    return [table]


def _chain(chain: Chain, body: list[str]) -> Chain:
    lines = iter(body)
    for line in lines:
        text, is_rule, handle = line.rpartition(" # handle ")
        if line.endswith(("jump {", "goto {")):
            # A chain without a name, whose rules are not evaluated.
            list(takewhile(lambda inner: not inner.startswith("\t\t}"), lines))
            chain.lines.append((line.strip() + " ... }", None))
        elif is_rule and handle.isdecimal():
            chain.lines.append((text.lstrip("\t"), int(handle)))
        elif base := _BASE.fullmatch(line):
            kind, chain.hook, start, sign, offset, policy = base.groups()
            chain.priority = (_PRIORITIES[start] if start in _PRIORITIES else int(start)) + int(
                sign + offset if sign else 0
            )
            chain.is_nat, chain.policy = kind == "nat", "drop" if policy == "drop" else "accept"
        elif line and not line.startswith(("\t\tcomment ", "\t\tflags ")):
            raise ValueError(line)
    return chain
