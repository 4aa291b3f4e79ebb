"""What the files on devices and neighbours ask the host: devices, their addresses and routes, namespaces."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

from pktrace.kernel import namespaces
from pktrace.kernel.host import run_tool
from pktrace.subsystems.framework.declarations import question

MAX_LISTED = 3
ODD_OUTPUT = (ValueError, LookupError, TypeError, AttributeError)  # from reading a tool's JSON


def json_of(tool: str, *arguments: str) -> Any:
    """What one of iproute2's tools prints. Raises ValueError if it gives no answer."""
    return json.loads(run_tool(tool, "-j", *arguments) or "")


def rows_of(tool: str, *arguments: str) -> list[dict[str, Any]] | None:
    """What one of iproute2's tools lists; None if it fails."""
    try:
        content = json_of(tool, *arguments)
    except ValueError:
        return None
    return rows_in(content) if isinstance(content, list) else None


def rows_from(listing: str) -> list[dict[str, Any]]:
    """Of what such a tool has printed; none if that is no JSON."""
    try:
        return rows_in(json.loads(listing))
    except (ValueError, RecursionError):
        return []


def rows_in(content: object) -> list[dict[str, Any]]:
    return [row for row in content if isinstance(row, dict)] if isinstance(content, list) else []


def part_of(row: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        row = inner if isinstance(inner := row.get(key), dict) else {}
    return row


def listed(items: Sequence[str]) -> str:
    shown = [*items[:MAX_LISTED], f"{len(items) - MAX_LISTED} more"] if len(items) > MAX_LISTED + 1 else items
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


class Routes(NamedTuple):
    """`devices` are those of the longest match in each table, so the kernel's choice is among them."""

    devices: list[str]
    exist: bool


@question(Routes)
def routes_towards(address: str) -> Routes | None:
    """Not `ip route get`: the kernel drops a made-up packet when that fails."""
    rows = rows_of("ip", "-6" if ":" in address else "-4", "route", "show", "table", "all", "match", address)
    if rows is None:
        return None
    by_table: dict[str, dict[int, list[dict[str, Any]]]] = {}
    for row in rows:
        destination = str(row.get("dst"))
        length = "0" if destination == "default" else destination.partition("/")[2]
        by_length = by_table.setdefault(str(row.get("table")), {})
        by_length.setdefault(int(length) if length.isdecimal() else 128, []).append(row)
    best = [row for by_length in by_table.values() for row in by_length[max(by_length)]]
    usable = [row for row in best if row.get("type") not in ("unreachable", "prohibit", "blackhole", "throw")]
    hops = (hop for row in usable for hop in rows_in(row.get("nexthops")) or [row])
    return Routes(sorted({str(hop["dev"]) for hop in hops if "dev" in hop}), bool(usable))


class Whereabouts(NamedTuple):
    name: str
    way_in: Optional[list[str]]  # noqa: UP045 (typed.py evaluates it)


@question(Whereabouts)
def namespace_of_inode(inode: int) -> Whereabouts:
    """For one that no followed packet has entered."""
    directory = namespaces.Directory()
    return Whereabouts(directory.spoken(inode), directory.way_in(inode))
