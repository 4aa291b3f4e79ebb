"""Arranges text for a terminal: trees, filled lines and colour."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pktrace.model import Packet, Rule, Verdict
from pktrace.output.phrases import is_trouble, rule_parts

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "1;31", "1;32", "1;33"
INDENT = "    "
_MAX_TREE_INDENT = 15


class Branch(NamedTuple):
    """A packet's place in its family's tree."""

    packet: Packet
    parent: Packet | None
    root: Packet
    head: str  # what its first line starts with
    body: str  # and its other lines


def tree(packets: Sequence[Packet]) -> Iterator[Branch]:
    children: dict[int | None, list[Packet]] = {}
    roots: list[Packet] = []
    for packet in packets:
        children.get(packet.parent, roots).append(packet)
        children.setdefault(packet.id, [])
    for root in roots:
        stack: list[tuple[Packet, Packet | None, str, str]] = [(root, None, "", "")]
        while stack:
            packet, parent, head, trunk = stack.pop()
            below = children.pop(packet.id, [])
            yield Branch(packet, parent, root, head, trunk + ("│   " if below else INDENT))
            trunk = trunk[:_MAX_TREE_INDENT]
            for child in reversed(below):
                twig, bar = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
                stack.append((child, packet, trunk + twig, trunk + bar))


def fill(pieces: Sequence[str], separator: str, room: int) -> list[str]:
    """Joins `pieces` into lines of `room` columns, breaking only after a separator."""
    lines = [pieces[0]]
    for number, piece in enumerate(pieces[1:], start=2):
        ending = separator.rstrip() if number < len(pieces) else ""
        if len(lines[-1]) + len(separator) + len(piece) + len(ending) <= room:
            lines[-1] += separator + piece
        else:
            lines[-1] += separator.rstrip()
            lines.append(piece)
    return lines


def wrap(text: str, room: int, indent: str = "", hanging: str = "") -> list[str]:
    if len(indent) + len(text) <= room:
        return [indent + text]
    import textwrap

    # A command in backticks stays on one line, so that it can be pasted. The text has no NUL of its own.
    lines = textwrap.wrap(
        re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), text),
        room,
        initial_indent=indent,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def rule_lines(rule: Rule, room: int, indent: str) -> list[str]:
    """Its text is never broken, so that it can be searched for and pasted."""
    where, says = rule_parts(rule)
    line = f"{indent}{where}: {says}"
    return [line] if len(line) <= room else [f"{indent}{where}:", f"{indent}  {says}"]


def indented(text: str, indent: str = INDENT) -> str:
    return "".join(indent + line for line in text.splitlines(keepends=True))


def paint(text: str, color: str | None) -> str:
    return f"\x1b[{color}m{text}\x1b[0m" if color else text


def unpainted(text: str) -> str:
    return re.sub("\x1b\\[[0-9;]*m", "", text)


def verdict_color(verdict: Verdict) -> str:
    if verdict.routine:
        return DIM
    if verdict.kind in ("dropped", "failed"):
        return RED
    if is_trouble(verdict) or verdict.unread:
        return YELLOW
    return GREEN if verdict.kind in ("delivered", "sent") else BOLD
