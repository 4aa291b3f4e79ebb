"""A namespace's rules as its tools list them. Reading loads no module and makes no table."""

from __future__ import annotations

import os
import re
from functools import lru_cache

from pktrace.kernel import nftables
from pktrace.kernel.host import find_tool, read_text, run_tool
from pktrace.subsystems.netfilter.netfilter import FAMILIES, HOOKS
from pktrace.subsystems.netfilter.nftables import CHAIN, HARMLESS_NAME, is_of_iptables

UNREAD = "unread: "  # in the place of a listing, and followed by the reason
LARGEST = 4 << 20
_TOOLS = {"ip": "iptables", "ip6": "ip6tables"}
_COUNTERS = re.compile(r"^#.*\n|^(:\S+ \S+) \[\d+:\d+\]$", re.MULTILINE)


def read() -> dict[str, str]:
    """By tool: nft, iptables-nft, ip6tables-legacy, ... For the calling thread's namespace."""
    listings = {}
    for family, tool in _TOOLS.items():
        if read_text(f"/proc/thread-self/net/{family}_tables_names"):
            listings[f"{tool}-legacy"] = _saved(f"{tool}-legacy")
    try:
        return {**listings, **_of_nftables()} if has_nftables() else listings
    except OSError as error:
        return {**listings, "nft": f"{UNREAD}nftables could not be asked: {error.strerror or error}"}


def has_nftables() -> bool:
    """Asking it would load it."""
    return os.path.exists("/sys/module/nf_tables") or _is_built_in()


@lru_cache(maxsize=1)
def _is_built_in() -> bool:
    if not os.path.exists("/proc/modules"):
        return True  # or there is none, and nothing that could load it
    if built_in := read_text(f"/lib/modules/{os.uname().release}/modules.builtin"):
        return "/nf_tables.ko" in built_in
    return any(f" {name}\n" in read_text("/proc/kallsyms") for name in CHAIN)


def _listed(program: str, *arguments: str) -> str:
    if (listing := run_tool(program, *arguments)) is None:
        return f"{UNREAD}{program} {'failed' if find_tool(program) else 'is not installed'}"
    return listing if len(listing) <= LARGEST else f"{UNREAD}{program} lists more than {LARGEST >> 20} MB"


def _saved(tool: str) -> str:
    return _COUNTERS.sub(r"\1", _listed(f"{tool}-save"))


def _of_nftables() -> dict[str, str]:
    """A table is listed by the tool that wrote it. One without a base chain does nothing."""
    tables: dict[tuple[str, str], bool] = {}
    for chain in nftables.base_chains():
        if (family := FAMILIES.get(chain.family, "arp")) != "arp":
            is_usual = is_of_iptables(family, chain.table, chain.name) and _is_as_iptables_makes_it(chain)
            tables[family, chain.table] = tables.get((family, chain.table), True) and is_usual
    if any(tables.values()):
        for number, name in nftables.tables_beyond_iptables():
            if (FAMILIES.get(number), name) in tables:
                tables[FAMILIES[number], name] = False
    listings = {}
    for family, tool in _TOOLS.items():
        if names := [name for (its, name), is_usual in tables.items() if is_usual and its == family]:
            saved = _saved(f"{tool}-nft")
            found = {
                name: re.search(rf"^\*{name}\n.*?^COMMIT\n", saved, re.MULTILINE | re.DOTALL)
                for name in names
            }
            if text := "".join(table[0] for table in found.values() if table):
                listings[f"{tool}-nft"] = text
            elif saved.startswith(UNREAD) and (saved.endswith(" MB") or not find_tool("nft")):
                listings[f"{tool}-nft"] = saved
                continue
            tables.update({(family, name): False for name in names if not found[name]})
    if others := [table for table, is_usual in tables.items() if not is_usual]:
        listings["nft"] = _by_nft(others, are_all=len(others) == len(tables))
    return listings


def _is_as_iptables_makes_it(chain: nftables.BaseChain) -> bool:
    """iptables-nft-save shows neither a chain's hook nor its priority."""
    return chain.name.lower() == HOOKS.get(chain.hook) and chain.priority == iptables_priority(
        "iptables-nft", chain.table, chain.name.lower()
    )


def iptables_priority(tool: str, table: str, hook: str) -> int:
    """Raises KeyError for a table that iptables does not have."""
    if table == "nat":
        return -100 if hook in ("prerouting", "output") else 100
    return {"raw": -300, "mangle": -150, "filter": 0, "security": 50 if tool.endswith("legacy") else 150}[
        table
    ]


def _by_nft(tables: list[tuple[str, str]], are_all: bool) -> str:
    """nft lists one table or all: of several such commands in one run, some versions fail the first."""
    if not are_all and len(tables) == 1 and HARMLESS_NAME.fullmatch(tables[0][1]):
        listing = _listed("nft", "-as", "list", "table", *tables[0])
        if not listing.endswith(" failed"):  # as it does for a name that is one of its keywords
            return listing
    listing = _listed("nft", "-as", "list", "ruleset")
    if are_all or listing.startswith(UNREAD):
        return listing
    heads = tuple(f"table {family} {quote}{name}{quote} {{" for family, name in tables for quote in ("", '"'))
    return "".join(table for table in re.split(r"(?m)^(?=table )", listing) if table.startswith(heads))
