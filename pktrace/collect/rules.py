"""The text of nftables rules, read without changing anything, in the calling thread's namespace."""

from __future__ import annotations

import re
import socket
import struct
import subprocess
from collections.abc import Iterator

from pktrace.kernel.host import find_tool
from pktrace.subsystems.netfilter import FAMILIES

TOOL_SECONDS = 10
IPTABLES_TABLES = ("filter", "nat", "mangle", "raw", "security")
_NETLINK_NETFILTER, _NFTABLES, _GET_RULE, _GET_GENERATION = 12, 10 << 8, 7, 16
_REQUEST, _DUMP, _ERROR, _DONE = 1, 0x300, 2, 3
_RULE_TABLE, _RULE_CHAIN, _RULE_HANDLE, _GENERATION_ID = 1, 2, 3, 1
# nft parses its arguments as commands, so only a name that cannot be one is passed to it.
_HARMLESS = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_RULE_LINE = re.compile(r"\t\t(\S.*) # handle (\d+)")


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


def generation() -> int:
    return next(_ask(_GET_GENERATION, _REQUEST, 0, b"", _GENERATION_ID), 0)


def _output(tool: str, *arguments: str) -> str:
    path = find_tool(tool)
    try:
        result = path and subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TOOL_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return ""
    return result.stdout.decode(errors="backslashreplace") if result and result.returncode == 0 else ""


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


def _from_iptables(family: int, table: str, chain: str) -> dict[int, str]:
    """In the words that it was written in. iptables shows no handles, but the rules in the kernel's order."""
    tool = "ip6tables-nft" if FAMILIES[family] == "ip6" else "iptables-nft"
    lines = [line for line in _output(tool, "-t", table, "-S", chain).split("\n") if line.startswith("-A ")]
    names = _attribute(_RULE_TABLE, table.encode() + b"\0") + _attribute(_RULE_CHAIN, chain.encode() + b"\0")
    handles = list(_ask(_GET_RULE, _REQUEST | _DUMP, family, names, _RULE_HANDLE))
    return dict(zip(handles, lines)) if len(handles) == len(lines) else {}


def chain_texts(wanted_generation: int, family: int, table: str, chain: str) -> dict[int, str]:
    """Empty unless the ruleset is of that generation both before and after it is read."""
    if family not in FAMILIES or generation() != wanted_generation:
        return {}
    name, texts = FAMILIES[family], {}
    if _HARMLESS.fullmatch(table) and _HARMLESS.fullmatch(chain):
        if name in ("ip", "ip6") and table in IPTABLES_TABLES and chain != chain.lower():
            texts = _from_iptables(family, table, chain)
        texts = texts or parse_listing(
            _output("nft", "-as", "list", "chain", name, table, chain), name, table
        )
    texts = texts or parse_listing(_output("nft", "-as", "list", "ruleset", name), name, table)
    return texts if generation() == wanted_generation else {}
